"""Softmax and norm layers over a split dimension, from sums and maxima that only exchange statistics."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.tensor.kernels.reductions import wide
from shardlang.tensor.registry import expansion

Tensor = torch.Tensor


def _shifted(x: Tensor, dim: int) -> Tensor:
    x = x.to(wide(x.dtype))
    return x - x.amax(dim, keepdim=True)


@expansion("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = _shifted(x, dim).exp_()
    return weights.div_(weights.sum(dim, keepdim=True))


@expansion("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row that is masked throughout gives zeros."""
    x = x.to(dtype or x.dtype)
    x = x.to(wide(x.dtype))
    top = x.amax(dim, keepdim=True)
    weights = (x - top).exp_()
    return weights.div_(weights.sum(dim, keepdim=True)).masked_fill_(top == -torch.inf, 0)


@expansion("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _shifted(x, dim)
    return shifted.sub_(shifted.exp().sum(dim, keepdim=True).log())


@expansion("_softmax_backward_data")
def _softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    product = grad.to(wide(grad.dtype)) * out
    return product.addcmul_(out, product.sum(dim, keepdim=True), value=-1)


@expansion("_log_softmax_backward_data")
def _log_softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    total = grad.sum(dim, keepdim=True, dtype=wide(grad.dtype))
    return out.to(total.dtype).exp().mul_(-total).add_(grad)


@expansion("layer_norm")
def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    dims, x = list(range(-len(shape), 0)), x.to(wide(x.dtype))
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    rstd = (centred.square().mean(dims, keepdim=True) + eps).rsqrt()
    out = centred.mul_(rstd)
    out = out if weight is None else out.mul_(weight)
    return out if bias is None else out.add_(bias), mean + 0, rstd


@expansion("layer_norm_backward")
def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Any,
    bias: Any,
    mask: list[bool],
) -> Any:
    dims, rows = list(range(-len(shape), 0)), list(range(x.ndim - len(shape)))
    grad = grad.to(wide(grad.dtype))
    normed = (x.to(grad.dtype) - mean) * rstd
    scaled, of_x = grad if weight is None else grad * weight, None
    if mask[0]:
        of_x = (scaled - scaled.mean(dims, True) - normed * (scaled * normed).mean(dims, True)) * rstd
    terms = (grad * normed if mask[1] else None, grad if mask[2] else None)
    return of_x, *(term.sum(rows) if term is not None and rows else term for term in terms)
