"""Slices, cats, pads and flips along a split dimension. Only the elements that change rank are sent."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from shardlang.core.cuts import Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.plans.planner import plan_window
from shardlang.rules.ops.slicing import slice_bounds
from shardlang.tensor.actions import compute, move
from shardlang.tensor.factories import allocate
from shardlang.tensor.held import Form, Held, dense_form
from shardlang.tensor.mirrors import current, mirror, relaid
from shardlang.tensor.registry import expansion
from shardlang.tensor.sharded import ShardedTensor, held_of, wrap
from shardlang.tensor.task import LocalCall, Slot, Task

aten = torch.ops.aten


def _settled(x: torch.Tensor, beside: Form) -> Held:
    held = current(held_of(x, beside))
    return relaid(held, held.form.layout.reduced())


def _resized(layout: Layout, shape: Sequence[int]) -> Layout:
    """The layout for another shape, with each dimension split over the same axes."""
    pairs = zip(layout.cuts, layout.shape, shape, strict=True)
    return layout.with_cuts(cut if old == new else (Factor(new, axes_of(cut)),) for cut, old, new in pairs)


def _along(dim: int, amount: int, ndim: int) -> tuple[int, ...]:
    return tuple(amount if d == dim else 0 for d in range(ndim))


def _window(x: ShardedTensor, dim: int, start: int, length: int, split: bool = True) -> ShardedTensor:
    """`x.narrow(dim, start, length)`, as a view."""
    held, dim = _settled(x, x._held.form), dim % x.ndim
    source = held.form.layout
    cut = (Factor(length, axes_of(source.cuts[dim]) if split else ()),)
    layout = source.with_cuts((*source.cuts[:dim], cut, *source.cuts[dim + 1 :]))
    there, back = _along(dim, start, x.ndim), _along(dim, -start, x.ndim)
    view = mirror(held, plan_window(source, layout, there), plan_window(layout, source, back))
    view.offset += start * x.stride(dim) * x.dtype.itemsize
    return wrap(view)


def _pasted(parts: Sequence[tuple[Held, tuple[int, ...]]], shape: Sequence[int], fill: Any) -> ShardedTensor:
    """A tensor of `shape`, with each part at its offsets and `fill` elsewhere."""
    model = max((held.form for held, _ in parts), key=lambda f: (len(f.layout.split_axes), f.layout.nbytes))
    layout = _resized(model.layout, shape)
    result = allocate(dense_form(layout, model.device, model.transport), fill)
    for held, offsets in parts:
        move(held, plan_window(held.form.layout, layout, tuple(-offset for offset in offsets)), into=result)
    return wrap(result)


@expansion("slice")
def _slice(x: ShardedTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    start, end = slice_bounds(x.shape[dim], start, end)
    if step == 1:
        return _window(x, dim, start, end - start)
    return (
        NotImplemented
        if end - start == x.shape[dim]
        else aten.slice(_window(x, dim, start, end - start), dim, step=step)
    )


@expansion("select")
def _select(x: ShardedTensor, dim: int, index: int) -> torch.Tensor:
    return aten.select(_window(x, dim, index % x.shape[dim], 1, split=False), dim, 0)


@expansion("split")
def _split(x: ShardedTensor, sizes: int | list[int], dim: int = 0) -> list[ShardedTensor]:
    total = x.shape[dim]
    sizes = [min(sizes, total - at) for at in range(0, total, sizes)] if isinstance(sizes, int) else sizes
    return [_window(x, dim, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


@expansion("slice_backward")
def _slice_backward(grad: ShardedTensor, shape: list[int], dim: int, start: int, end: int, step: int) -> Any:
    if step != 1:
        return NotImplemented
    offsets = _along(dim % len(shape), slice_bounds(shape[dim], start, end)[0], len(shape))
    return _pasted([(_settled(grad, grad._held.form), offsets)], shape, 0)


@expansion("pad")
def _pad(x: ShardedTensor, pad: list[int], value: Any = 0) -> ShardedTensor:
    amounts = [*pad, *[0] * (2 * x.ndim - len(pad))]
    before, after = amounts[-2::-2], amounts[::-2]
    shape = [size + a + b for size, a, b in zip(x.shape, before, after, strict=True)]
    return _pasted([(_settled(x, x._held.form), tuple(before))], shape, value)


@expansion("cat")
def _cat(tensors: list[torch.Tensor], dim: int = 0) -> Any:
    beside = next(t._held.form for t in tensors if isinstance(t, ShardedTensor))
    if len({(t.dtype, t.ndim) for t in tensors}) > 1:
        return NotImplemented
    dim %= tensors[0].ndim
    starts = list(itertools.accumulate((t.shape[dim] for t in tensors), initial=0))
    shape = [starts[-1] if d == dim else size for d, size in enumerate(tensors[0].shape)]
    parts = [(_settled(t, beside), _along(dim, at, t.ndim)) for t, at in zip(tensors, starts, strict=False)]
    return _pasted(parts, shape, None)


@expansion("flip")
def _flip(x: ShardedTensor, dims: list[int]) -> ShardedTensor:
    held = _settled(x, x._held.form)
    layout, flipped = held.form.layout, tuple(sorted(d % x.ndim for d in dims))
    form = dense_form(layout, x.device, held.form.transport, x.stride())
    turned = compute(Task("flip", lambda _: LocalCall(aten.flip.default, (Slot(0), dims)), (form,)), [held])[0]
    return wrap(move(turned, plan_window(layout, layout, (0,) * x.ndim, flipped), form))
