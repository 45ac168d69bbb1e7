"""Norm layers over a split dimension, from sums that only exchange statistics."""

from __future__ import annotations

import math
from typing import Any

import torch

from shardlang.tensor.kernels.reductions import wide
from shardlang.tensor.registry import expansion, handler

Tensor = torch.Tensor


def _normalize(x: Tensor, dims: list[int], eps: float, centre: bool = True) -> tuple[Tensor, Any, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over `dims`; and that mean, variance and reciprocal deviation."""
    x = x.to(wide(x.dtype))
    mean = x.mean(dims, keepdim=True) + 0 if centre else None
    centred = x if mean is None else x - mean
    variance = centred.square().mean(dims, keepdim=True)
    rstd = (variance + eps).rsqrt()
    return centred * rstd, mean, variance, rstd


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x.mul_(weight)
    return x if bias is None else x.add_(bias)


def _gradients(
    grad: Tensor, x: Tensor, mean: Any, rstd: Tensor, weight: Any, dims: list[int], rows: list[int], mask: list[bool]
) -> list[Any]:
    """The gradients of the input, weight and bias, for statistics over `dims` and a weight shared along `rows`."""
    grad = grad.to(wide(grad.dtype))
    normed = (x.to(grad.dtype) if mean is None else x.to(grad.dtype) - mean) * rstd
    scaled, of_x = grad if weight is None else grad * weight, None
    if mask[0]:
        centred = scaled if mean is None else scaled - scaled.mean(dims, True)
        of_x = (centred - normed * (scaled * normed).mean(dims, True)) * rstd
    terms = [(grad * normed if i == 0 else grad) if wanted else None for i, wanted in enumerate(mask[1:])]
    return [of_x, *(term.sum(rows) if term is not None and rows else term for term in terms)]


def _last(shape: list[int]) -> list[int]:
    return list(range(-len(shape), 0))


@expansion("layer_norm")
def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    out, mean, _, rstd = _normalize(x, _last(shape), eps)
    return _affine(out, weight, bias), mean, rstd


@expansion("layer_norm_backward")
def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Any, mean: Any, rstd: Any, weight: Any, _: Any, mask: Any
) -> Any:
    return _gradients(grad, x, mean, rstd, weight, _last(shape), list(range(x.ndim - len(shape))), mask)


@expansion("rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Any:
    out, _, _, rstd = _normalize(x, _last(shape), torch.finfo(wide(x.dtype)).eps if eps is None else eps, centre=False)
    return _affine(out, weight, None), rstd


@expansion("rms_norm_backward")
def _rms_norm_backward(grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Any, mask: list[bool]) -> Any:
    return _layer_norm_backward(grad, x, shape, None, rstd, weight, None, mask)


def _spread(tensor: Any, lead: list[int], ndim: int) -> Any:
    """`tensor` with the leading sizes `lead`, to broadcast over the rest of `ndim` dimensions."""
    return None if tensor is None else tensor.reshape(lead + [1] * (ndim - len(lead)))


@expansion("native_group_norm")
def _group_norm(x: Tensor, weight: Any, bias: Any, rows: int, channels: int, _: int, groups: int, eps: float) -> Any:
    grouped, lead = x.unflatten(1, (groups, channels // groups)), [1, channels]
    out, mean, _variance, rstd = _normalize(grouped, list(range(2, grouped.ndim)), eps)
    out = _affine(out.flatten(1, 2), _spread(weight, lead, x.ndim), _spread(bias, lead, x.ndim))
    return out, mean.view(rows, groups), rstd.view(rows, groups)


@expansion("native_group_norm_backward")
def _group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *options: Any) -> Any:
    rows, channels, _, groups, mask = options
    parts, ndim = [groups, channels // groups], x.ndim + 1
    mean, rstd = (_spread(statistic, [rows, groups], ndim) for statistic in (mean, rstd))
    grad, x, weight = grad.unflatten(1, parts), x.unflatten(1, parts), _spread(weight, [1, *parts], ndim)
    found = _gradients(grad, x, mean, rstd, weight, list(range(2, ndim)), [0, *range(3, ndim)], mask)
    return [None if g is None else g.flatten(1, 2) if i == 0 else g.flatten() for i, g in enumerate(found)]


@expansion("batch_norm")
def _batch_norm(x: Tensor, weight: Any, bias: Any, means: Any, variances: Any, _: bool, rate: float, eps: float) -> Any:
    dims, lead = [0, *range(2, x.ndim)], [1, x.shape[1]]
    out, mean, variance, rstd = _normalize(x, dims, eps)
    count = math.prod(x.shape[d] for d in dims)
    for running, value in ((means, mean), (variances, variance * (count / (count - 1) if count > 1 else math.nan))):
        if running is not None:
            running.copy_(running * (1 - rate) + value.flatten() * rate)
    return _affine(out, _spread(weight, lead, x.ndim), _spread(bias, lead, x.ndim)), mean.flatten(), rstd.flatten()


@expansion("batch_norm_backward")
def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *options: Any) -> Any:
    _, _, mean, rstd, _, _, mask = options
    mean, rstd, weight = (_spread(t, [1, x.shape[1]], x.ndim) for t in (mean, rstd, weight))
    dims = [0, *range(2, x.ndim)]
    return _gradients(grad, x, mean, rstd, weight, dims, dims, mask)


@handler("cudnn_batch_norm miopen_batch_norm")
def _vendor_batch_norm(op: Any, x: Tensor, *args: Any) -> Any:
    """The vendors' kernels keep private state for their backward, so the native one stands in for both."""
    results = torch.ops.aten.native_batch_norm(x, *args)
    return (*results, x.new_empty(0, dtype=torch.uint8)) if "cudnn" in op.__name__ else results


@handler("cudnn_batch_norm_backward miopen_batch_norm_backward")
def _vendor_batch_norm_backward(op: Any, x: Tensor, grad: Tensor, *args: Any) -> Any:
    return torch.ops.aten.native_batch_norm_backward(grad, x, *args[:5], True, args[5], [True] * 3)
