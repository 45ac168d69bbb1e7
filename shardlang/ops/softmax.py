"""Softmax over a split dimension. Only each row's maximum and sum are sent.

Logits are a model's largest tensor, so the float32 arithmetic runs on a block of rows at a time, and
nothing but the result is as large as they are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardlang import _torch
from shardlang.ops.reductions import wide
from shardlang.rules.call import Call, Result, dense_stride
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import Definition, rule_for
from shardlang.tensor.dispatch import Primitive

Tensor = torch.Tensor
BLOCK_ELEMENTS = 1 << 22


def _in_blocks(site: Site, fn: Callable[..., Tensor], dim: int, summed: bool, dtype: torch.dtype, *xs: Tensor) -> Any:
    result, first = xs[0].new_empty(site.shape, dtype=dtype), xs[0]
    rows = max((d for d in range(first.ndim) if d != dim), key=first.size, default=None)
    blocks: Any = [(result, *xs)]
    if rows is not None and first.numel() > BLOCK_ELEMENTS:
        count = max(BLOCK_ELEMENTS * first.size(rows) // first.numel(), 1)
        blocks = zip(*(x.split(count, rows) for x in (result, *xs)), strict=True)
    for out, *parts in blocks:
        value = fn(*(part.to(wide(part.dtype)) for part in parts))
        out.copy_(value.sum(dim, keepdim=True) if summed else value)
    return result


def _rowwise_rule(call: Call) -> Rule:
    dims, (_, dim, summed) = names(call.operands[0].ndim), call.args[:3]
    return Rule(
        spell([dims] * len(call.operands), [[*dims[:dim], "_", *dims[dim + 1 :]] if summed else dims]),
        kernel=_in_blocks,
        always_kernel=True,
    )


def _rowwise_result(call: Call) -> Result:
    first, (_, dim, summed, dtype) = call.operands[0], call.args[:4]
    shape = (*first.shape[:dim], 1, *first.shape[dim + 1 :]) if summed else first.shape
    return Result(shape, dense_stride(shape), dtype, first.device)


# An elementwise function of tensors and their rows' statistics; with `summed`, its sum along `dim`.
_rowwise = Primitive("softmax_rows", Definition(rule=_rowwise_rule), _rowwise_result)


def _row_sums(fn: Callable[..., Tensor], dim: int, *xs: Tensor) -> Tensor:
    return _rowwise(fn, dim % xs[0].ndim, True, wide(xs[0].dtype), *xs)


def _elements(fn: Callable[..., Tensor], dim: int, dtype: torch.dtype, *xs: Tensor) -> Tensor:
    return _rowwise(fn, dim % xs[0].ndim, False, dtype, *xs)


def _weight(x: Tensor, top: Tensor) -> Tensor:
    return (x - top).exp_()


def _probability(x: Tensor, top: Tensor, total: Tensor) -> Tensor:
    return _weight(x, top).div_(total)


def _probability_or_zero(x: Tensor, top: Tensor, total: Tensor) -> Tensor:
    return _probability(x, top, total).masked_fill_(top == -torch.inf, 0)


def _log_probability(x: Tensor, top: Tensor, total: Tensor) -> Tensor:
    return (x - top).sub_(total.log())


def _gradient(grad: Tensor, out: Tensor, total: Tensor) -> Tensor:
    return (grad - total).mul_(out)


def _log_gradient(grad: Tensor, out: Tensor, total: Tensor) -> Tensor:
    return out.exp().mul_(-total).add_(grad)


def _normalized(fn: Callable[..., Tensor], x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    top = x.amax(dim, keepdim=True)
    return _elements(fn, dim, torch.float32 if half_to_float else x.dtype, x, top, _row_sums(_weight, dim, x, top))


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _normalized(_probability, x, dim, half_to_float)


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row that is masked throughout gives zeros."""
    return _normalized(_probability_or_zero, x.to(dtype or x.dtype), dim)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _normalized(_log_probability, x, dim, half_to_float)


def _softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return _elements(_gradient, dim, dtype, grad, out, _row_sums(torch.mul, dim, grad, out))


def _log_softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return _elements(_log_gradient, dim, dtype, grad, out, _row_sums(torch.positive, dim, grad))


_DECOMPOSITIONS: dict[str, Callable[..., Tensor]] = {
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_safe_softmax": _safe_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
}


@rule_for(list(_DECOMPOSITIONS))
def _softmax_rule(call: Call) -> Rule:
    dims = names(call.operands[0].ndim)
    across = dims[call.dim() : call.dim() + 1]
    return Rule(
        spell([dims] * len(call.operands), [dims]), across=across, via=_DECOMPOSITIONS[_torch.aten_name(call.op)]
    )
