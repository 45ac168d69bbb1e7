"""The reshard planner.

Invariant: no rank receives an element that it already holds or does not need. So a plan is at most
one reduction, over all its axes together, followed by at most one exchange. The exchange takes the
name of a collective when that collective sends exactly the same blocks.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from shardlang.core.cuts import Cut, axes_of, digits, lengths, same_indices, split_further, within
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.plans.routes import Route
from shardlang.plans.steps import (
    AllGather,
    AllReduce,
    AllToAll,
    Exchange,
    Pad,
    Plan,
    ReduceScatter,
    Slice,
    Step,
    Unpad,
)


def plan_reshard(
    shape: Sequence[int], src: Spec | str, dst: Spec | str, mesh: Mesh, dtype: torch.dtype = torch.float32
) -> Plan:
    """The plan that takes a tensor of `shape` from spec `src` to spec `dst`."""
    return plan(Layout(shape, src, mesh, dtype), Layout(shape, dst, mesh, dtype))


@functools.lru_cache(maxsize=1 << 14)
def plan(src: Layout, dst: Layout) -> Plan:
    """The plan between two layouts of one shape and dtype, whose meshes may differ."""
    one_mesh = src.mesh == dst.mesh
    kept = [a for a in src.pending if a in dst.pending and src.reduction == dst.reduction and one_mesh]
    axes = tuple(a for a in src.pending if a not in kept and src.mesh.shape[a] > 1)
    now = src.with_pending(kept, src.reduction)
    steps: list[Step] = []
    if axes and 0 not in src.shape:
        steps = _reduce(src, dst if one_mesh else now, axes, kept)
        now = steps[-1].dst
    return Plan(src, dst, (*steps, *_move(now, dst)))


@functools.lru_cache(maxsize=1024)
def plan_window(src: Layout, dst: Layout, shift: tuple[int, ...], mirrored: tuple[int, ...] = ()) -> Plan:
    """The plan that sets `dst[i] = src[i + shift]` wherever both exist: a slice, a pad or a part of a cat.

    Neither layout has a reduction pending. Along `mirrored`, the source shards are already flipped.
    """
    if not Route(src, dst, shift, mirrored).lacking.any():
        return Plan(src, dst, (Slice(src, dst, (), shift, mirrored),))
    moved = [d for d in range(src.ndim) if shift[d] or d in mirrored]
    axes = {*_crossed(src, dst), *(a for d in moved for a in axes_of(src.cuts[d]))}
    return Plan(src, dst, (Exchange(src, dst, tuple(sorted(axes)), shift, mirrored),))


def chain(first: Plan, second: Plan) -> Plan:
    return Plan(first.src, second.dst, first.steps + second.steps)


def _move(src: Layout, dst: Layout) -> list[Step]:
    route, grid = Route(src, dst), dst.mesh.shape
    if src.mesh != dst.mesh:
        sends = route.lacking.any()
        return [Exchange(src, dst, tuple(range(len(grid)))) if sends else Slice(src, dst)]
    opens = dst.mesh.count(route.opened) > 1
    if not opens and all(same_indices(a, b, grid) for a, b in zip(src.cuts, dst.cuts, strict=True)):
        return []
    if not route.lacking.any():
        return [Slice(src, dst)]
    kind = Exchange if opens else _collective(src, dst)
    return [kind(src, dst, _crossed(src, dst))]


def _collective(src: Layout, dst: Layout) -> type[Exchange]:
    grid = src.mesh.shape
    pairs = list(zip(src.cuts, dst.cuts, strict=True))
    if any(lengths(cut, grid).min() != lengths(cut, grid).max() for cut in src.cuts + dst.cuts):
        return Exchange
    before, after = _digits(src), _digits(dst)
    moved = {axis for axis in after if after[axis] != before.get(axis)}
    if not moved:
        return AllGather
    crossed = set(_crossed(src, dst))
    apart = all(not (crossed & set(axes_of(a)) and crossed & set(axes_of(b))) for a, b in pairs)
    nested = all(within(a, b, grid) or within(b, a, grid) for a, b in pairs)
    return AllToAll if moved == crossed and before.keys() == after.keys() and apart and nested else Exchange


def _crossed(src: Layout, dst: Layout) -> tuple[int, ...]:
    """The mesh axes along which a sender and its receiver may differ."""
    after = _digits(dst)
    changed = [axis for axis, digit in _digits(src).items() if after.get(axis) != digit]
    return tuple(sorted({*changed, *Route(src, dst).rotated}))


def _digits(layout: Layout) -> dict[int, tuple]:
    """For each axis that splits, a key that is equal only where it selects the same indices."""
    grid = layout.mesh.shape
    return {axis: (dim, key) for dim, cut in enumerate(layout.cuts) for axis, key in digits(cut, grid).items()}


def _reduce(src: Layout, dst: Layout, axes: tuple[int, ...], kept: list[int]) -> list[Step]:
    """Steps that finish the reduction over `axes`, and leave the tensor as near `dst` as is free."""
    grid = src.mesh.shape
    if set(axes) & set(dst.split_axes):
        cuts = _refined(src, dst, barred=())
        for axis in sorted(axes, key=lambda a: a not in dst.split_axes):
            if axis not in axes_of(sum(cuts, ())):
                dim = _dim_for(axis, cuts, dst)
                cuts[dim] = split_further(cuts[dim], axis, grid)
        pieces = Layout.of(cuts, src.mesh, src.dtype, kept, src.reduction)
        counts = pieces.counts()
        widest = counts.max(axis=axes, keepdims=True)
        if (counts == widest).all():
            return [ReduceScatter(src, pieces, axes)]
        if widest.max() * src.mesh.count(axes) <= 2 * src.counts().max():  # else padding costs more than it saves
            scatter = ReduceScatter(src, pieces, axes, padded=True)
            return [Pad(src, pieces, axes), scatter, Unpad(src, pieces, axes)]
    waiting = Layout.of(_refined(src, dst, barred=axes), src.mesh, src.dtype, (*kept, *axes), src.reduction)
    done = waiting.with_pending(kept, src.reduction)
    return [*_move(src.with_pending(waiting.pending, src.reduction), waiting), AllReduce(waiting, done, axes)]


def _refined(src: Layout, dst: Layout, barred: tuple[int, ...]) -> list[Cut]:
    """The source's cuts, each replaced by the target's where that only drops elements."""
    cuts = []
    for old, new in zip(src.cuts, dst.cuts, strict=True):
        added = set(axes_of(new)) - set(axes_of(old))
        finer = set(axes_of(old)) <= set(axes_of(new)) and not added & {*src.split_axes, *barred}
        cuts.append(new if finer and within(new, old, src.mesh.shape) else old)
    return cuts


def _dim_for(axis: int, cuts: list[Cut], dst: Layout) -> int:
    """The dimension to scatter over `axis`: the target's own, or else the longest."""
    grid = dst.mesh.shape
    return max(range(len(cuts)), key=lambda d: (axis in axes_of(dst.cuts[d]), lengths(cuts[d], grid).max()))
