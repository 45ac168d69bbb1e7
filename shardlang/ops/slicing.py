"""Slices, splits and cats.

Along their dimension they move whole blocks of some unit, so the dimension is `(blocks unit)` and the
unit may stay split: a fused `(3*S1*64)` weight falls into three `S1*64` parts with nothing sent.
Under any other split, `instead` exchanges just the elements that change rank.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang.core.cuts import Cut, Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.plans.planner import plan_window
from shardlang.rules.call import Call
from shardlang.rules.signature import ANY_REDUCTION, Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import rule_for
from shardlang.tensor import history
from shardlang.tensor.actions import Argument, LocalCall, Task, allocate, compute, move
from shardlang.tensor.gradient_layouts import value_meta
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta, meta_of
from shardlang.tensor.sharded import ShardedTensor, local_of, wrap
from shardlang.tensor.write_through import current, view_in_layout, write_through_copy

aten = torch.ops.aten


def _blocks(
    call: Call,
    dim: int,
    marks: Sequence[int],
    local: Callable[[Site, Callable[[int], int]], dict[str, Any]],
    **options: Any,
) -> Rule:
    """The rule of an op that cuts dimension `dim` only at `marks`. `local` can scale a mark to a rank."""
    tensors: tuple[Any, ...] = (*call.operands, *call.results)
    ndim = call.results[0].ndim
    lengths = [tensor.shape[dim] for tensor in tensors if tensor.ndim == ndim]
    unit = math.gcd(*marks, *lengths) if all(lengths) else 1
    dims = names(ndim)

    def term(i: int) -> list[str] | str:
        along = f"(blocks{i} unit:{unit})" if unit > 1 else "_"
        return [*dims[:dim], along, *dims[dim + 1 :]] if tensors[i].ndim == ndim else "*"

    def arguments(site: Site) -> dict[str, Any]:
        return local(site, lambda mark: mark // unit * site.length("unit") if unit > 1 else mark)

    terms, count = [term(i) for i in range(len(tensors))], len(call.operands)
    signature = spell(terms[:count], terms[count:])
    return Rule(signature, whole=names(len(tensors), "blocks"), local=arguments, unprompted=dims, **options)


def slice_bounds(size: int, start: int | None, end: int | None) -> tuple[int, int]:
    start, end, _ = slice(start, end).indices(size)
    return start, max(start, end)


@rule_for("slice.Tensor")
def _slice_rule(call: Call) -> Rule:
    dim = call.dim()
    start, end = slice_bounds(call.operands[0].shape[dim], call["start"], call["end"])
    marks = (start, end) if call["step"] == 1 else (1,)
    return _blocks(
        call,
        dim,
        marks,
        lambda _, scale: {"start": scale(start), "end": scale(end)},
        flows=ANY_REDUCTION,
        instead=_slice,
    )


@rule_for("slice_backward")
def _slice_backward_rule(call: Call) -> Rule:
    dim = call.dim()
    start, end = slice_bounds(call["input_sizes"][dim], call["start"], call["end"])

    def local(site: Site, scale: Callable[[int], int]) -> dict[str, Any]:
        return {"input_sizes": site.shape, "start": scale(start), "end": scale(end)}

    marks = (start, end) if call["step"] == 1 else (1,)
    return _blocks(call, dim, marks, local, instead=functools.partial(_slice_backward, call))


@rule_for("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")
def _split_rule(call: Call) -> Rule | None:
    if not call.results:
        return None
    sizes = [result.shape[call.dim()] for result in call.results]

    def local(site: Site, scale: Callable[[int], int]) -> dict[str, Any]:
        return (
            {"split_sizes": list(map(scale, sizes))} if "split_sizes" in call.named else {"split_size": scale(sizes[0])}
        )

    return _blocks(call, call.dim(), (), local, flows=ANY_REDUCTION, instead=_split)


@rule_for("cat.default")
def _cat_rule(call: Call) -> Rule:
    dim, instead = call.dim(ndim=call.results[0].ndim), functools.partial(_cat, call)
    return _blocks(call, dim, (), lambda *_: {}, flows=_flows_if_alike(call), instead=instead)


def _flows_if_alike(call: Call) -> tuple[str, ...]:
    return ANY_REDUCTION if len({operand.dtype for operand in call.operands}) == 1 else ()


@rule_for("stack")
def _stack_rule(call: Call) -> Rule:
    dims, at = names(call.operands[0].ndim), call.dim(ndim=call.results[0].ndim)
    return Rule(spell([dims] * len(call.operands), [[*dims[:at], "_", *dims[at:]]]), flows=_flows_if_alike(call))


@rule_for("select.int unbind.int")
def _select_rule(call: Call) -> Rule | None:
    dims, at = names(call.operands[0].ndim), call.dim()
    signature = spell([[*dims[:at], "_", *dims[at + 1 :]]], [dims[:at] + dims[at + 1 :]] * len(call.results))
    return (
        Rule(signature, flows=ANY_REDUCTION, instead=_select if "index" in call.named else None)
        if call.results
        else None
    )


@rule_for("select_backward")
def _select_backward_rule(call: Call) -> Rule:
    dims, at = names(call.operands[0].ndim), call.dim(ndim=call.results[0].ndim)
    return Rule(spell([dims], [[*dims[:at], "_", *dims[at:]]]), local=lambda site: {"input_sizes": site.shape})


@rule_for("constant_pad_nd")
def _pad_rule(call: Call) -> Rule:
    dims = names(call.operands[0].ndim)
    for i, amount in enumerate(call["pad"]):
        if amount:
            dims[-1 - i // 2] = "_"
    return Rule(spell([dims], [dims]), instead=_pad)


@rule_for("flip")
def _flip_rule(call: Call) -> Rule:
    dims = names(call.operands[0].ndim)
    return Rule(spell([dims], [dims]), whole=[dims[d] for d in call["dims"] if dims], instead=_flip)


def _settled(x: torch.Tensor, beside: TensorMeta) -> LocalShards:
    local = current(local_of(x, beside))
    return view_in_layout(local, local.meta.layout.reduced())


def _resized(layout: Layout, shape: Sequence[int]) -> Layout:
    """The layout for another shape, with each dimension split over the same axes."""
    pairs = zip(layout.cuts, layout.shape, shape, strict=True)
    return layout.with_cuts(cut if old == new else (Factor(new, axes_of(cut)),) for cut, old, new in pairs)


def _along(dim: int, amount: int, ndim: int) -> tuple[int, ...]:
    return tuple(amount if d == dim else 0 for d in range(ndim))


def _window(x: ShardedTensor, dim: int, start: int, length: int, split: bool = True) -> ShardedTensor:
    """`x.narrow(dim, start, length)`, as a view."""
    dim %= x.ndim
    if expanded := [d for d in x._local.meta.expanded_dims if d != dim]:  # its entries must stay the same memory
        window = _window(aten.slice(x, expanded[0], 0, 1), dim, start, length, split)
        return aten.expand(window, [length if d == dim else size for d, size in enumerate(x.shape)])
    local = _settled(x, x._local.meta)
    source = local.meta.layout
    cut = _cut_of_window(source.cuts[dim], start, length) if split else (Factor(length),)
    layout = source.with_cuts((*source.cuts[:dim], cut, *source.cuts[dim + 1 :]))
    there, back = _along(dim, start, x.ndim), _along(dim, -start, x.ndim)
    view = write_through_copy(local, plan_window(source, layout, there), plan_window(layout, source, back))
    view.offset += start * x.stride(dim) * x.dtype.itemsize
    return wrap(view)


def _cut_of_window(cut: Cut, start: int, length: int) -> Cut:
    """A window of whole units, such as heads, is cut only between them, as its source is."""
    unit = cut[-1].size
    if len(cut) == 2 and not cut[-1].axes and length and start % unit == length % unit == 0:
        return Factor(length // unit, cut[0].axes), cut[-1]
    return (Factor(length, axes_of(cut)),)


def _factored_value(call: Call, dim: int) -> TensorMeta | None:
    """The tensor whose gradient `call` joins, if its cut along `dim` has factors. No part shows that cut."""
    meta = value_meta(call)
    return meta if meta is not None and len(meta.layout.cuts[dim]) > 1 else None


def _pasted(
    parts: Sequence[tuple[LocalShards, tuple[int, ...]]],
    shape: Sequence[int],
    fill: Any,
    like: TensorMeta | None = None,
) -> ShardedTensor:
    """A tensor of `shape`, with each part at its offsets and `fill` elsewhere. By default it is split `like` a part."""
    model = like or max((local.meta for local, _ in parts), key=lambda f: (len(f.layout.split_axes), f.layout.nbytes))
    layout = _resized(model.layout, shape)
    result = allocate(dense_meta(layout, model.device, model.transport), fill)
    for local, offsets in parts:
        move(local, plan_window(local.meta.layout, layout, tuple(-offset for offset in offsets)), into=result)
    return wrap(result)


def _slice(x: ShardedTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    start, end = slice_bounds(x.shape[dim], start, end)
    if step == 1:
        return _window(x, dim, start, end - start)
    if start < end and axes_of(x._local.meta.layout.cuts[dim]) and not x._local.meta.expanded_dims:
        return _every_nth(x, dim % x.ndim, range(start, end, step))
    return (
        NotImplemented
        if end - start == x.shape[dim]
        else aten.slice(_window(x, dim, start, end - start), dim, step=step)
    )


def _in_groups(layout: Layout, dim: int, rows: range) -> tuple[Layout, Layout]:
    """The layout of these rows of a dimension; and that in which each is one of a group of `rows.step`."""
    cut = (Factor(len(rows), axes_of(layout.cuts[dim])),)
    before, after = layout.cuts[:dim], layout.cuts[dim + 1 :]
    return layout.with_cuts((*before, cut, *after)), layout.with_cuts((*before, (*cut, Factor(rows.step)), *after))


def _every_nth(x: ShardedTensor, dim: int, rows: range) -> ShardedTensor:
    """A view. Each rank gets the groups that its rows are in, and slices those."""
    local, place = _settled(x, x._local.meta), rows.start % rows.step
    source, first = local.meta.layout, rows.start - place
    layout, groups = _in_groups(source, dim, rows)
    there, back = _along(dim, first, x.ndim), _along(dim, -first, x.ndim)
    window = write_through_copy(local, plan_window(source, groups, there), plan_window(groups, source, back))
    stride = tuple(step * rows.step if d == dim else step for d, step in enumerate(x.stride()))
    meta = meta_of(layout, stride, x.device, local.meta.transport, local.meta.traits)
    sliced = LocalCall(aten.slice.Tensor, (Argument(0), dim, place, None, rows.step))
    offset, seed = rows.start * x.stride(dim) * x.dtype.itemsize, history.seed_of("slice", (dim, place, rows.step))
    return wrap(compute(Task("slice", lambda _: sliced, (meta,), offsets=(offset,), seed=seed), [window])[0])


def _select(x: ShardedTensor, dim: int, index: int) -> torch.Tensor:
    return aten.select(_window(x, dim, index % x.shape[dim], 1, split=False), dim, 0)


def _split(x: ShardedTensor, sizes: int | list[int], dim: int = 0) -> list[ShardedTensor]:
    total = x.shape[dim]
    sizes = [min(sizes, total - at) for at in range(0, total, sizes)] if isinstance(sizes, int) else sizes
    # A little that is left beside one large part, as one key head is beside many queries, tends to be read everywhere.
    layout, longest = x._local.meta.layout, max(sizes, default=0)
    little = longest / layout.mesh.count(axes_of(layout.cuts[dim])) if 3 * longest >= 2 * total else 0
    parts = zip(sizes, itertools.accumulate(sizes), strict=True)
    return [_window(x, dim, end - size, size, split=not 0 < size <= little or size == longest) for size, end in parts]


def _slice_backward(
    call: Call, grad: ShardedTensor, shape: list[int], dim: int, start: int, end: int, step: int
) -> Any:
    dim, (start, end) = dim % len(shape), slice_bounds(shape[dim], start, end)
    if step != 1 and (start == end or not axes_of(grad._local.meta.layout.cuts[dim])):
        return NotImplemented
    local = _settled(grad, grad._local.meta)
    if step == 1:
        return _pasted([(local, _along(dim, start, len(shape)))], shape, 0, like=_factored_value(call, dim))
    groups = _spread_out(local, dim, range(start, end, step))
    return _pasted([(groups, _along(dim, start - start % step, len(shape)))], shape, 0, like=local.meta)


def _spread_out(local: LocalShards, dim: int, rows: range) -> LocalShards:
    """Each row at its place in a group of zeros."""
    layout, groups = _in_groups(local.meta.layout, dim, rows)

    def call_at(position: int) -> LocalCall:
        shape, place = groups.local_shape(position), rows.start % rows.step
        return LocalCall(aten.slice_backward.default, (Argument(0), shape, dim, place, shape[dim], rows.step))

    meta = dense_meta(groups, local.meta.device, local.meta.transport)
    return compute(Task("slice_backward", call_at, (meta,)), [view_in_layout(local, layout)])[0]


def _pad(x: ShardedTensor, pad: list[int], value: Any = 0) -> ShardedTensor:
    amounts = [*pad, *[0] * (2 * x.ndim - len(pad))]
    before, after = amounts[-2::-2], amounts[::-2]
    shape = [size + a + b for size, a, b in zip(x.shape, before, after, strict=True)]
    return _pasted([(_settled(x, x._local.meta), tuple(before))], shape, value)


def _cat(call: Call, tensors: list[torch.Tensor], dim: int = 0) -> Any:
    beside = next(t._local.meta for t in tensors if isinstance(t, ShardedTensor))
    if len({(t.dtype, t.ndim) for t in tensors}) > 1:
        return NotImplemented
    dim %= tensors[0].ndim
    starts = list(itertools.accumulate((t.shape[dim] for t in tensors), initial=0))
    shape = [starts[-1] if d == dim else size for d, size in enumerate(tensors[0].shape)]
    parts = [(_settled(t, beside), _along(dim, at, t.ndim)) for t, at in zip(tensors, starts, strict=False)]
    return _pasted(parts, shape, None, like=_factored_value(call, dim))


def _flip(x: ShardedTensor, dims: list[int]) -> Any:
    if not x.ndim:
        return NotImplemented
    local = _settled(x, x._local.meta)
    layout, flipped = local.meta.layout, tuple(sorted(d % x.ndim for d in dims))
    meta = dense_meta(layout, x.device, local.meta.transport, x.stride())
    turned = compute(Task("flip", lambda _: LocalCall(aten.flip.default, (Argument(0), dims)), (meta,)), [local])[0]
    return wrap(move(turned, plan_window(layout, layout, (0,) * x.ndim, flipped), meta))
