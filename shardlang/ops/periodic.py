"""`roll` and circular padding. A rank's new rows are a window that wraps around, so each is one halo exchange."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.cuts import Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.ops.stencils import placement_of
from shardlang.plans.halos import FetchHalos, ReturnHalos, Runs, Windows, own_rows, plan_halos
from shardlang.plans.steps import Plan
from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Strategy
from shardlang.rules.table import implements, rule_for
from shardlang.tensor.actions import move
from shardlang.tensor.dispatch import primitive
from shardlang.tensor.local_shards import dense_meta, meta_of
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current, view_in_layout

aten = torch.ops.aten
Padding = tuple[int, ...]  # as `torch.nn.functional.pad` takes it


def _wrapped(start: int, count: int, size: int) -> Runs:
    """The `count` rows from `start` on, of a dimension that repeats with period `size`."""
    runs = []
    while count:
        start %= size
        runs.append(range(start, min(start + count, size)))
        start, count = 0, count - len(runs[-1])
    return tuple(runs)


def _windows(source: Layout, result: Layout, shifts: dict[int, int]) -> Windows:
    """Row i of the result is row i - shift of the source."""
    return tuple(
        tuple(_wrapped(rows.start - shifts[d], len(rows), size) for rows in own_rows(result, d))
        if d in shifts
        else None
        for d, size in enumerate(source.shape)
    )


@rule_for("roll")
def _roll_rule(call: Call) -> Rule | None:
    x = call.operands[0]
    if not x.ndim or not (call["dims"] or x.ndim == 1):
        return None
    totals = [0] * x.ndim
    for dim, shift in zip(call["dims"] or [0], call["shifts"], strict=True):
        totals[dim] += shift
    shifts = {d: shift % x.shape[d] for d, shift in enumerate(totals) if 0 not in x.shape and shift % x.shape[d]}
    term = ["_" if d in shifts and not axes_of(x.layout.cuts[d]) else index for d, index in enumerate(names(x.ndim))]
    return Rule(
        spell([term], [term]),
        local=lambda site: {"shifts": list(shifts.values()) or [0], "dims": list(shifts) or [0]},
        stretched={term[d] for d in shifts} - {"_"},
        windowed=functools.partial(_rolling, shifts),
    )


def _rolling(shifts: dict[int, int], call: Call, strategy: Strategy) -> Callable[..., Any]:
    layout = placement_of(strategy).inputs[0]
    plan = plan_halos(FetchHalos, layout, layout, _windows(layout, layout, shifts))

    def roll(x: ShardedTensor, *_: Any) -> ShardedTensor:
        meta = meta_of(layout, call.results[0].stride, x.device, x._local.meta.transport, strategy.traits)
        return wrap(move(x._local, plan, meta))

    return roll


@primitive
def _circular_pad(x: ShardedTensor, pad: Padding) -> ShardedTensor:
    return _padded_or_folded(x, pad, is_backward=False)


@primitive
def _circular_pad_backward(grad: ShardedTensor, pad: Padding) -> ShardedTensor:
    return _padded_or_folded(grad, pad, is_backward=True)


def _padded_or_folded(x: ShardedTensor, pad: Padding, is_backward: bool) -> ShardedTensor:
    local = current(x._local)
    plan = _circular_plan(local.meta.layout, pad, is_backward)
    return wrap(move(view_in_layout(local, plan.src), plan, dense_meta(plan.dst, x.device, local.meta.transport)))


@functools.lru_cache(maxsize=1024)
def _circular_plan(given: Layout, pad: Padding, is_backward: bool) -> Plan:
    """It starts from `given` with no reduction pending, and with one interval of each padded dimension on a rank."""
    old, new, shifts = list(given.cuts), list(given.cuts), {}
    for d, before, after in zip(reversed(range(given.ndim)), pad[::2], pad[1::2], strict=False):
        if before or after:
            size, axes, shifts[d] = given.shape[d], axes_of(given.cuts[d]), before
            old[d] = (Factor(size, axes),)
            new[d] = (Factor(size - before - after if is_backward else size + before + after, axes),)
    source, result = given.reduced().with_cuts(old), given.reduced().with_cuts(new)
    if is_backward:
        return plan_halos(ReturnHalos, source, result, _windows(result, source, shifts))
    return plan_halos(FetchHalos, source, result, _windows(source, result, shifts))


class _CircularPad(torch.autograd.Function):
    """The padding, or its transpose. Each is linear, and the other's derivative."""

    @staticmethod
    def forward(ctx: Any, x: ShardedTensor, pad: Padding, is_backward: bool) -> ShardedTensor:
        ctx.pad, ctx.is_backward = pad, is_backward
        return (_circular_pad_backward if is_backward else _circular_pad)(x, pad)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _applied(grad, ctx.pad, not ctx.is_backward), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        return _applied(tangents[0], ctx.pad, ctx.is_backward)


def _applied(x: torch.Tensor, pad: Padding, is_backward: bool) -> torch.Tensor:
    """The op on a gradient or a tangent. That may be plain, or batched by a transform, and then takes plain ops."""
    if isinstance(x, ShardedTensor) and not _torch.in_transform():
        return _CircularPad.apply(x, pad, is_backward)
    for d, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        size = x.shape[d] - (before + after) * is_backward
        rows = torch.arange(-before, size + after, device=x.device) % size
        x = torch.zeros_like(x.narrow(d, 0, size)).index_add(d, rows, x) if is_backward else x.index_select(d, rows)
    return x


def _pad_circularly(x: torch.Tensor, pad: Sequence[int]) -> torch.Tensor:
    """PyTorch's own version fills a new tensor through views, so no op would show what is to stay split."""
    if isinstance(x, ShardedTensor) and not _torch.in_transform() and _is_valid(x.shape, pad):
        if min(pad) < 0:
            x = aten.constant_pad_nd(x, [min(amount, 0) for amount in pad])
        return _CircularPad.apply(x, tuple(max(amount, 0) for amount in pad), False)
    return _torch.composite(aten._pad_circular.default)(x, pad)


def _is_valid(shape: Sequence[int], pad: Sequence[int]) -> bool:
    """Whether PyTorch accepts the call, and the padding wraps at most once around what a negative amount leaves."""
    if not pad or len(pad) % 2 or len(shape) - len(pad) // 2 not in (1, 2):
        return False
    rows = zip(reversed(shape), pad[::2], pad[1::2], strict=False)
    return all(max(before, after, 1) <= size + min(before, 0) + min(after, 0) for size, before, after in rows)


@implements("_pad_circular")
def _pad_in_inference_mode(op: Any, x: ShardedTensor, pad: Sequence[int]) -> torch.Tensor:
    """There the op arrives whole, below autograd."""
    return _pad_circularly(x, pad)


_KERNEL = _torch.intercept_for_subclasses(aten._pad_circular.default, _pad_circularly)
