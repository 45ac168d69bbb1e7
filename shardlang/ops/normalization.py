"""Norm layers. Over a split dimension they are made of sums, which exchange only statistics."""

from __future__ import annotations

import math
from typing import Any

import torch

from shardlang.ops.reductions import wide
from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import implements, rule_for

Tensor = torch.Tensor


def _layer_terms(call: Call) -> tuple[list[str], list[str], list[str]]:
    """The terms of the input, of a weight, and of a statistic."""
    dims, count = names(call["input"].ndim), len(call["normalized_shape"])
    return dims, dims[-count:], dims[:-count] + ["_"] * count


@rule_for("native_layer_norm")
def _layer_norm_rule(call: Call) -> Rule:
    x, weight, statistic = _layer_terms(call)
    return Rule(spell([x, weight, weight], [x, statistic, statistic]), across=weight, via=_layer_norm)


@rule_for("native_layer_norm_backward")
def _layer_norm_backward_rule(call: Call) -> Rule:
    x, weight, statistic = _layer_terms(call)
    signature = spell([x, x, statistic, statistic, weight, weight], [x, weight, weight])
    return Rule(signature, across=weight, via=_layer_norm_backward)


@rule_for("_fused_rms_norm")
def _rms_norm_rule(call: Call) -> Rule:
    x, weight, statistic = _layer_terms(call)
    return Rule(spell([x, weight], [x, statistic]), across=weight, via=_rms_norm)


@rule_for("_fused_rms_norm_backward")
def _rms_norm_backward_rule(call: Call) -> Rule:
    x, weight, statistic = _layer_terms(call)
    return Rule(spell([x, x, statistic, weight], [x, weight]), across=weight, via=_rms_norm_backward)


@rule_for("native_group_norm native_group_norm_backward")
def _group_norm_rule(call: Call) -> Rule:
    space, weight = names(call["input"].ndim - 2), f"(groups:{call['group']} c)"
    x, backward = ["b", weight, *space], "grad_out" in call.named

    def local(site: Site) -> dict[str, int]:
        groups = site.length("groups")
        return {"N": site.length("b"), "C": groups * site.size("c"), "group": groups}

    signature = spell([x, weight, weight], [x, "b groups", "b groups"])
    if backward:
        signature = spell([x, x, "b groups", "b groups", weight], [x, weight, weight])
    return Rule(signature, across=["c", *space], via=_group_norm_backward if backward else _group_norm, local=local)


@rule_for("native_batch_norm _native_batch_norm_legit.default native_batch_norm_backward")
def _batch_norm_rule(call: Call) -> Rule:
    """In training, the statistics are those of the whole batch."""
    channels, backward = call["input"].shape[1], "grad_out" in call.named
    x = ["b", "c", *names(call["input"].ndim - 2)]

    def term(tensor: Any) -> list[str]:
        return x if tensor.ndim > 1 else ["c" if tensor.shape == (channels,) else "_"]

    signature = spell(map(term, call.operands), map(term, call.results))
    if call["train" if backward else "training"]:
        return Rule(signature, across=[x[0], *x[2:]], via=_batch_norm_backward if backward else _batch_norm)
    return Rule(signature, across=() if backward else [x[0], *x[2:]])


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


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    out, mean, _, rstd = _normalize(x, _last(shape), eps)
    return _affine(out, weight, bias), mean, rstd


def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Any, mean: Any, rstd: Any, weight: Any, _: Any, mask: Any
) -> Any:
    return _gradients(grad, x, mean, rstd, weight, _last(shape), list(range(x.ndim - len(shape))), mask)


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Any:
    out, _, _, rstd = _normalize(x, _last(shape), torch.finfo(wide(x.dtype)).eps if eps is None else eps, centre=False)
    return _affine(out, weight, None), rstd


def _rms_norm_backward(grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Any, mask: list[bool]) -> Any:
    return _layer_norm_backward(grad, x, shape, None, rstd, weight, None, mask)


def _spread(tensor: Any, lead: list[int], ndim: int) -> Any:
    """`tensor` with the leading sizes `lead`, to broadcast over the rest of `ndim` dimensions."""
    return None if tensor is None else tensor.reshape(lead + [1] * (ndim - len(lead)))


def _group_norm(x: Tensor, weight: Any, bias: Any, rows: int, channels: int, _: int, groups: int, eps: float) -> Any:
    grouped, lead = x.unflatten(1, (groups, channels // groups)), [1, channels]
    out, mean, _variance, rstd = _normalize(grouped, list(range(2, grouped.ndim)), eps)
    out = _affine(out.flatten(1, 2), _spread(weight, lead, x.ndim), _spread(bias, lead, x.ndim))
    return out, mean.view(rows, groups), rstd.view(rows, groups)


def _group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *options: Any) -> Any:
    rows, channels, _, groups, mask = options
    parts, ndim = [groups, channels // groups], x.ndim + 1
    mean, rstd = (_spread(statistic, [rows, groups], ndim) for statistic in (mean, rstd))
    grad, x, weight = grad.unflatten(1, parts), x.unflatten(1, parts), _spread(weight, [1, *parts], ndim)
    found = _gradients(grad, x, mean, rstd, weight, list(range(2, ndim)), [0, *range(3, ndim)], mask)
    return [None if g is None else g.flatten(1, 2) if i == 0 else g.flatten() for i, g in enumerate(found)]


def _batch_norm(x: Tensor, weight: Any, bias: Any, means: Any, variances: Any, _: bool, rate: float, eps: float) -> Any:
    dims, lead = [0, *range(2, x.ndim)], [1, x.shape[1]]
    out, mean, variance, rstd = _normalize(x, dims, eps)
    count = math.prod(x.shape[d] for d in dims)
    for running, value in ((means, mean), (variances, variance * (count / (count - 1) if count > 1 else math.nan))):
        if running is not None:
            running.copy_(running * (1 - rate) + value.flatten() * rate)
    return _affine(out, _spread(weight, lead, x.ndim), _spread(bias, lead, x.ndim)), mean.flatten(), rstd.flatten()


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *options: Any) -> Any:
    _, _, mean, rstd, _, _, mask = options
    mean, rstd, weight = (_spread(t, [1, x.shape[1]], x.ndim) for t in (mean, rstd, weight))
    dims = [0, *range(2, x.ndim)]
    return _gradients(grad, x, mean, rstd, weight, dims, dims, mask)


@implements("cudnn_batch_norm miopen_batch_norm")
def _vendor_batch_norm(op: Any, x: Tensor, *args: Any) -> Any:
    """The vendors' kernels keep private state for their backward, so the native one stands in for both."""
    results = torch.ops.aten.native_batch_norm(x, *args)
    return (*results, x.new_empty(0, dtype=torch.uint8)) if "cudnn" in op.__name__ else results


@implements("cudnn_batch_norm_backward miopen_batch_norm_backward")
def _vendor_batch_norm_backward(op: Any, x: Tensor, grad: Tensor, *args: Any) -> Any:
    return torch.ops.aten.native_batch_norm_backward(grad, x, *args[:5], True, args[5], [True] * 3)
