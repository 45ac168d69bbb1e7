"""Attention as an op that takes a window's edges and the keys' padding, where PyTorch's takes a square mask.

`jit` puts it in where it proves a mask to be just those. Its memory is linear in the sequence, and it skips what lies
outside the window. Where the sequence is split, a rank gets only the keys in its queries' windows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from shardlang import _torch
from shardlang.ops.attention_blocks import Backward, Block, attend, blocks, gradients
from shardlang.ops.attention_kernels import CPU, EFFICIENT, ROW_MULTIPLE, Kernel
from shardlang.ops.attention_schedule import Band
from shardlang.ops.attention_ways import SplitAttention, is_split
from shardlang.ops.reductions import wide
from shardlang.rules.call import Call, Result, dense_stride
from shardlang.rules.signature import Rule, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import Definition, Determinism
from shardlang.tensor.dispatch import Primitive
from shardlang.tensor.sharded import ShardedTensor

Tensor = torch.Tensor
_QUERY, _KEY = "b (groups heads) _ _", "b groups _ _"


def window_attention(
    query: Tensor, key: Tensor, value: Tensor, shown: Tensor | None, band: Band, scale: float | None
) -> Tensor | None:
    """Differentiable. `shown` is a boolean mask with one row for all queries.

    It gives None if the tensors are not sharded, or if no fused kernel that takes a mask suits them.
    """
    operands, device = [query, key, value], query.device.type
    if not all(isinstance(x, ShardedTensor) and x.ndim == 4 and x.numel() and x.stride(3) == 1 for x in operands):
        return None
    if key.shape != value.shape or query.shape[::3] != key.shape[::3] or query.shape[1] % key.shape[1]:
        return None
    dtypes = {x.dtype for x in operands}
    if torch.is_autocast_enabled(device):
        dtypes = {torch.get_autocast_dtype(device) if _is_cast(dtype) else dtype for dtype in dtypes}
    dtype = dtypes.pop()
    if device == "cpu":
        is_fused = dtype.is_floating_point and torch.backends.cuda.flash_sdp_enabled()
    else:
        is_fused = _is_cast(dtype) and torch.backends.cuda.mem_efficient_sdp_enabled()
        is_fused = is_fused and not query.shape[3] % ROW_MULTIPLE
    if dtypes or not is_fused or _torch.in_transform() or _torch.in_forward_mode():
        return None
    kernel = Kernel(CPU if device == "cpu" else EFFICIENT, scale)
    mask = None if shown is None else torch.where(shown, 0.0, -math.inf).to(dtype)[(None,) * (4 - shown.ndim)]
    return _WindowAttention.apply(*(x.to(dtype) for x in operands), mask, kernel, band)


def _is_cast(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16, torch.float32)


class _WindowAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, kernel: Kernel, band: Band
    ) -> Tensor:
        out, total = _ops(band)[0](query, key, value, mask, kernel, band)
        ctx.save_for_backward(query, key, value, out, total, mask)
        ctx.kernel, ctx.band = kernel, band
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *_ops(ctx.band)[1](grad, *ctx.saved_tensors, ctx.kernel, ctx.band), None, None, None


@functools.lru_cache(maxsize=64)
def _ops(band: Band) -> tuple[Primitive, Primitive]:
    """Forward and backward. Each window has ops of its own, since their cost depends on it."""

    def flops(shapes: list[tuple[int, ...]]) -> float:
        query, key = shapes[:2]
        return 4 * math.prod(query) * min(key[2], band.high - band.low + 1)

    forward = Definition(rule=_forward_rule, flops=flops, is_product=True)
    backward = Definition(
        rule=_backward_rule,
        flops=lambda shapes: 2.5 * flops(shapes[1:]),
        is_product=True,
        determinism=lambda call: Determinism.ON_REQUEST if call.on_gpu else Determinism.ALWAYS,
    )
    return Primitive("window_attention", forward, _results), Primitive("window_attention_backward", backward, _grads)


def _like(operand: Any) -> Result:
    """PyTorch's kernels too give their results the order of the operands' dimensions."""
    return Result(operand.shape, dense_stride(operand.shape, operand.stride), operand.dtype, operand.device)


def _results(call: Call) -> tuple[Result, Result]:
    query = call.operands[0]
    column = (*query.shape[:3], 1)
    return _like(query), Result(column, dense_stride(column), wide(query.dtype), query.device)


def _grads(call: Call) -> tuple[Result, ...]:
    return tuple(map(_like, call.operands[1:4]))


def _signature(call: Call, first_key: int, results: list[str]) -> str:
    """All operands are shaped like the query, but for the key and the value."""
    return spell([_KEY if i - first_key in (0, 1) else _QUERY for i in range(len(call.operands))], results)


def _forward_rule(call: Call) -> Rule:
    instead = _split_forward if is_split(*(x.layout for x in call.operands[:2])) else None
    return Rule(_signature(call, 1, [_QUERY] * 2), kernel=_forward, always_kernel=True, instead=instead)


def _backward_rule(call: Call) -> Rule:
    _, query, key, _, out, *_ = call.operands
    instead = _split_backward if is_split(query.layout, key.layout, out.layout) else None
    return Rule(_signature(call, 2, [_QUERY, _KEY, _KEY]), kernel=_backward, always_kernel=True, instead=instead)


def _blocks(query: Tensor, key: Tensor, mask: Tensor | None, band: Band) -> Iterator[Block]:
    keys = [range(key.shape[2])]
    return blocks(query, range(query.shape[2]), keys, keys, band, mask)


def _forward(site: Site, *args: Any) -> tuple[Tensor, ...]:
    query, key, value, mask, kernel, band = args
    return attend(kernel, query, key, value, _blocks(query, key, mask, band), mask is not None).result()


def _backward(site: Site, *args: Any) -> tuple[Tensor, ...]:
    grad, query, key, value, out, total, mask, kernel, band = args
    running = Backward(kernel, grad, query, out, total)
    by_query, *others = gradients(running, key, value, _blocks(query, key, mask, band))
    return by_query.to(query.dtype), *others


def _split_forward(*args: Any) -> tuple[Tensor, ...]:
    query, key, value, mask, kernel, band = args
    attention = SplitAttention(kernel, band, query, key, value, mask)
    return attention.forward(lambda *moved: _ops(band)[0](*moved, mask, kernel, band))


def _split_backward(*args: Any) -> tuple[Tensor, ...]:
    grad, query, key, value, out, total, mask, kernel, band = args
    attention = SplitAttention(kernel, band, query, key, value, mask)
    return attention.backward(grad, out, lambda: total, lambda *moved: _ops(band)[1](*moved, total, mask, kernel, band))
