"""Attention with its sequence split: the choice among the ways to run it, by the time that their bytes take.

    trade   an all-to-all gives each rank the whole sequence for some heads, or some rows of the batch
    ring    the queries stay, and the keys come to them: at once if there is room, and else in rounds
    merge   the keys stay, and every rank runs all queries against its own

Where several mesh axes split the sequence, the last may be traded while the first make a ring. Only those ways count
that keep the ranks equally busy, and a rank's memory near that of its shards. Forward and backward choose apart, and
any way's backward takes any way's results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.core import cuts as cutting
from shardlang.core.cuts import Cut, Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.ops import attention_ring
from shardlang.ops.attention_kernels import Kernel
from shardlang.ops.attention_ring import Setup, seen_through
from shardlang.ops.attention_schedule import EVERYTHING, Band, Schedule, Split, schedule, schedule_of_band
from shardlang.plans.collectives import standard_pieces
from shardlang.plans.planner import plan
from shardlang.rules.call import Operand
from shardlang.rules.traits import Phase
from shardlang.spmd.kernels import per_shard
from shardlang.tensor import observers
from shardlang.tensor.actions import to_layout
from shardlang.tensor.kept_copies import forget_copy, keep_copy, kept_copy
from shardlang.tensor.local_shards import TensorMeta, plain_meta
from shardlang.tensor.sharded import ShardedTensor, local_of, wrap
from shardlang.tensor.write_through import current

Tensor = torch.Tensor
MAX_IMBALANCE = 1.15  # the busiest rank's share of the heads, over an equal share
MIN_SCORES_TO_READ = 1 << 26  # a head's, on a rank. Reading a GPU's mask makes the host wait, which takes less.
MIN_ROUND_BYTES = 1 << 16
SHARDS_OF_ROOM = 2  # a rank may hold a whole tensor that is so many times its shards of the queries and the keys


class Shapes(NamedTuple):
    """The operands' layouts. A mask has 4 dimensions."""

    query: Layout
    key: Layout
    value: Layout
    mask: Layout | None

    @property
    def room(self) -> int:
        return max(SHARDS_OF_ROOM * (self.query.nbytes + self.key.nbytes), MIN_ROUND_BYTES)

    @property
    def mask_is_large(self) -> bool:
        """Whether it has rows, and too many for a rank to hold them all."""
        mask = self.mask
        return mask is not None and mask.shape[2] > 1 and mask.without(_along(mask)).nbytes > self.room


@attrs.frozen
class Way:
    layouts: Shapes  # in which it runs
    split: Split | None  # None if the sequence is whole in those
    merges: bool = False

    def trades(self, given: Shapes) -> bool:
        """Whether queries and keys both give up some of their split of the sequence."""
        axes = _along(given.query)
        return not self.merges and axes == _along(given.key) and axes != _along(self.layouts.query)

    def of_query(self, size: int, dtype: torch.dtype) -> Layout:
        """The layout of a tensor with `size` numbers for each query."""
        query = self.layouts.query
        return query.with_cuts((*query.cuts[:3], cutting.whole(size))).with_dtype(dtype)

    def of_gradient(self, key: Layout) -> Layout:
        """Ranks that hold the same keys and different queries each have a term."""
        return key.with_pending(set(self.layouts.query.split_axes) - set(key.split_axes))


def _along(layout: Layout) -> tuple[int, ...]:
    """The mesh axes that split the sequence."""
    return tuple(axis for axis in axes_of(layout.cuts[2]) if layout.mesh.shape[axis] > 1)


def is_split(*layouts: Layout) -> bool:
    """Whether the sequence of any is."""
    return any(map(_along, layouts))


def keeps_mask_in_rows(query: Operand, key: Operand, value: Operand, mask: Operand | None) -> bool:
    """Whether queries and keys are split as a ring has them, and a rank has no room for all rows of the mask."""
    if mask is None or not _along(key.layout) or _along(key.layout) != _along(query.layout):
        return False
    sizes = [size if step else 1 for size, step in zip(mask.shape, mask.stride, strict=True)]
    core = Layout.whole((*[1] * (4 - mask.ndim), *sizes), mask.layout.mesh, mask.dtype)
    given, axes = Shapes(query.layout, key.layout, value.layout, core), _along(query.layout)
    return given.mask_is_large and _placed(given, _outer_cuts(given, axes), axes, axes).query == query.layout


def _ranges(size: int, grid: tuple[int, ...]) -> tuple[range, ...]:
    found = [range(0)]
    for length in standard_pieces(size, grid):
        found.append(range(found[-1].stop, found[-1].stop + length))
    return tuple(found[1:])


def _outer_cuts(given: Shapes, taken: Sequence[int]) -> list[Cut]:
    """The cuts of the batch, the groups, and the heads of a group, as the operands have them on the other axes."""
    query, key, grid = given.query, given.key, given.query.mesh.shape
    sizes = (key.shape[1], query.shape[1] // key.shape[1])
    groups, heads = cutting.divide(query.without(taken).cuts[1], sizes, grid) or map(cutting.whole, sizes)
    found, used = [], set(taken)
    for options in ((query.cuts[0], key.cuts[0]), (key.cuts[1], groups), (heads,)):
        cuts = [cutting.without(cut, used, grid) for cut in options]
        found.append(next(filter(axes_of, cuts), cuts[0]))
        used.update(axes_of(found[-1]))
    return found


def _placed(given: Shapes, outer: Sequence[Cut], of_queries: tuple[int, ...], of_keys: tuple[int, ...]) -> Shapes:
    batch, groups, heads = outer

    def layout(like: Layout, by_head: Cut, axes: tuple[int, ...]) -> Layout:
        cuts = (batch, by_head, (Factor(like.shape[2], axes),), cutting.whole(like.shape[3]))
        return like.reduced().with_cuts(cuts)

    query = layout(given.query, groups + heads, of_queries)
    key, value, mask = layout(given.key, groups, of_keys), layout(given.value, groups, of_keys), given.mask
    if mask is not None:
        columns = (Factor(key.shape[2], () if of_queries else of_keys),)
        rows = query.cuts[2] if {*mask.split_axes} & {*of_queries} else cutting.whole(mask.shape[2])
        pairs = zip(mask.shape, (*query.cuts[:2], rows, columns), strict=True)
        mask = mask.reduced().with_cuts(cut if size > 1 else cutting.whole(1) for size, cut in pairs)
    return Shapes(query, key, value, mask)


def _with_split(layouts: Shapes, axes: tuple[int, ...], merges: bool = False) -> Way:
    query, key, value, mask = layouts
    grid = tuple(query.mesh.shape[axis] for axis in axes)
    pair_bytes = (key.nbytes + value.nbytes) // key.local_shape(0)[2]
    queries, keys = _ranges(query.shape[2], grid), _ranges(key.shape[2], grid)
    may_fold = mask is None or not _along(mask)  # a rank needs the mask's rows for its partner's queries
    return Way(
        layouts, Split(axes, queries, keys, max(layouts.room // pair_bytes, 1), not _along(key), may_fold), merges
    )


def _traded(outer: Sequence[Cut], axes: Sequence[int], grid: tuple[int, ...]) -> Iterator[list[Cut]]:
    """The ways to split the groups, the batch or the heads of a group over these axes too."""
    if not axes:
        yield list(outer)
        return
    for dim in (1, 0, 2):
        further = [cutting.split_further(cut, axes[0], grid) if d == dim else cut for d, cut in enumerate(outer)]
        before, after = (int(cutting.lengths(cuts[dim], grid).max()) for cuts in (outer, further))
        if after * grid[axes[0]] <= MAX_IMBALANCE * before:
            yield from _traded(further, axes[1:], grid)


@functools.lru_cache(maxsize=256)
def _ways(given: Shapes) -> list[Way]:
    axes, found = _along(given.query) or _along(given.key), []
    outer = _outer_cuts(given, axes)
    for count in range(len(axes) + 1):
        ring = axes[:count]
        for cuts in _traded(outer, axes[count:], given.query.mesh.shape):
            layouts = _placed(given, cuts, ring, ring if _along(given.key) else ())
            found.append(_with_split(layouts, ring) if ring else Way(layouts, None))
    if axes := _along(given.key):
        layouts = _placed(given, _outer_cuts(given, axes), (), axes)
        if layouts.query.nbytes <= given.room:
            found.append(_with_split(layouts, axes, merges=True))
    return found


def _seconds(way: Way, given: Shapes, scheduled: Callable[[Split], Schedule]) -> float:
    """Of the forward pass, for the rank that receives most. Latency is left out, as long sequences dwarf it."""
    query, key, value, _ = way.layouts
    links = query.mesh.links
    moves = [plan(old, new) for old, new in zip(given, way.layouts, strict=True) if old and new]
    if _along(given.query):
        moves.append(plan(query, given.query.reduced()))
    if way.merges:
        moves.append(plan(query.with_pending(_along(key)), query))
    steps = [step for move in moves for step in move.steps if step.communicates]
    seconds = sum(step.busiest / min(links[axis].bandwidth for axis in step.axes) for step in steps)
    if way.split is None or way.merges:
        return seconds
    found = scheduled(way.split)
    keys = max(sum(map(len, wanted)) for wanted in found.fetched)
    received = (key.nbytes + value.nbytes) * keys / key.local_shape(0)[2] + (query.nbytes if found.is_folded else 0)
    return seconds + received / min(links[axis].bandwidth for axis in way.split.axes)


@functools.lru_cache(maxsize=256)
def _by_shapes(given: Shapes, band: Band) -> Way:
    ways = _ways(given)
    if given.mask_is_large:  # its rows stay split
        ways = [way for way in ways if way.merges or _along(way.layouts.query) == _along(given.query)] or ways
    return min(ways, key=lambda way: _seconds(way, given, lambda split: schedule_of_band(split, band)))


def _by_mask(given: Shapes, mask: Tensor) -> Way:
    """For a mask that every rank holds on the host, and that may show a ring to need few keys."""

    def scheduled(split: Split) -> Schedule:
        ranks = range(len(split.keys))
        return schedule(split, [[seen_through(mask, rows, split.keys) for rows in split.halves(i)] for i in ranks])

    ways = _ways(given)
    return ways[0] if len(ways) == 1 else min(ways, key=lambda way: _seconds(way, given, scheduled))


class SplitAttention:
    """One call, on sharded or plain tensors of which one is sharded."""

    def __init__(
        self, kernel: Kernel, band: Band, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> None:
        self.kernel, self.band, self.operands = kernel, band, (query, key, value)
        self.beside: TensorMeta = next(x._local.meta for x in self.operands if isinstance(x, ShardedTensor))
        self.mask = None if mask is None else _unexpanded(mask)
        of_mask = None if self.mask is None else self._layout(self.mask)
        self.given = Shapes(self._layout(query), self._layout(key), self._layout(value), of_mask)
        on_host = self.mask is not None and self.mask.device.type == "cpu" and bool(self.beside.positions)
        if self.mask is not None and of_mask and of_mask.replicated and on_host and band == EVERYTHING:
            shard = current(local_of(self.mask, self.beside)).shards[0]
            with _torch.bare_kernels():
                self.way = _by_mask(self.given, shard)
        else:
            self.way = _by_shapes(self.given, band)

    def forward(self, whole: Callable[..., Sequence[Tensor]]) -> tuple[Tensor, ...]:
        """The result and the log-sum-exp. `whole` takes the query, the key and the value, with a whole sequence."""
        way, (query, _, value) = self.way, self.operands
        layouts = way.layouts[:3]
        operands = list(map(self._moved, self.operands, layouts))
        if way.trades(self.given) and observers.phase() is not Phase.INFERENCE:
            for operand, copy in zip(self.operands, operands, strict=True):
                if copy is not operand and isinstance(operand, ShardedTensor) and isinstance(copy, ShardedTensor):
                    keep_copy(operand._local, copy._local)
        if way.split is None:
            out, *rest = whole(*operands)
        else:
            fn = attention_ring.merged_attention if way.merges else attention_ring.ring_attention
            results = [way.of_query(size, query.dtype) for size in (value.shape[3], 1)]
            out, *rest = self._per_shard(fn, operands, layouts, results)
        return self._returned(out, self.given.query), *rest

    def backward(
        self, grad: Tensor, out: Tensor, total: Callable[[], Tensor], whole: Callable[..., Sequence[Tensor]]
    ) -> tuple[Tensor, ...]:
        """The three gradients. `whole` takes `grad`, the three operands and `out`, with a whole sequence."""
        way, (query, key, value, _) = self.way, self.way.layouts
        operands = [wrap(kept_copy(x._local)) if isinstance(x, ShardedTensor) else x for x in self.operands]
        for operand in self.operands:
            if isinstance(operand, ShardedTensor):
                forget_copy(operand._local)
        of_out = way.of_query(out.shape[3], out.dtype)
        tensors, layouts = [grad, *operands, out], [of_out, query, key, value, of_out]
        if way.split is None:
            grads = whole(*map(self._moved, tensors, layouts))
        else:
            fn = attention_ring.merged_attention_backward if way.merges else attention_ring.ring_attention_backward
            tensors.append(total())
            layouts.append(way.of_query(1, tensors[-1].dtype))
            grads = self._per_shard(fn, tensors, layouts, [query, way.of_gradient(key), way.of_gradient(value)])
        likes, axes = [self.given.query, self.given.key, self.given.value], _along(self._layout(out))
        if set(_along(self.given.query)) < set(axes):  # `jit` saved the traded operands, and `out` shows their split
            likes = [_split_over(like, axes) for like in likes]
        return tuple(map(self._returned, grads[:3], likes))

    def _per_shard(
        self, fn: Callable, tensors: Sequence[Tensor], layouts: Sequence, results: Sequence[Layout]
    ) -> Sequence[Tensor]:
        way, specs = self.way, [layout.spec for layout in results]
        assert way.split is not None
        if self.mask is None or way.layouts.mask is None:
            return per_shard(fn, tensors, layouts, specs, None, Setup(self.kernel, self.band, way.split))
        scores = len(way.split.queries[0]) * way.split.keys[-1].stop
        may_read = self.mask.device.type == "cpu" or scores >= MIN_SCORES_TO_READ
        reads = may_read and not way.merges and self.band == EVERYTHING
        setup = Setup(self.kernel, self.band, way.split, reads)
        return per_shard(fn, [*tensors, self.mask], [*layouts, way.layouts.mask], specs, setup, needs_data=reads)

    def _layout(self, x: Tensor) -> Layout:
        return (current(x._local).meta if isinstance(x, ShardedTensor) else plain_meta(x, self.beside)).layout

    def _moved(self, x: Tensor, layout: Layout | None) -> Tensor:
        if layout is None or not isinstance(x, ShardedTensor) or self._layout(x) == layout:
            return x  # the op slices a plain tensor itself
        return wrap(to_layout(current(x._local), layout))

    def _returned(self, x: Tensor, like: Layout) -> Tensor:
        """A result, split along the sequence if the operand was. The layers around attention expect that."""
        if not _along(like):
            return x
        last = like.cuts[3] if like.shape[3] == x.shape[3] else cutting.whole(x.shape[3])
        return self._moved(x, like.reduced().with_cuts((*like.cuts[:3], last)))


def _split_over(layout: Layout, axes: tuple[int, ...]) -> Layout:
    batch, heads, _, size = layout.without(axes).cuts
    return layout.reduced().with_cuts((batch, heads, (Factor(layout.shape[2], axes),), size))


def _unexpanded(mask: Tensor) -> Tensor:
    """The mask with 4 dimensions, and one entry along each that is only expanded."""
    for dim, (size, step) in enumerate(zip(mask.shape, mask.stride(), strict=True)):
        if size > 1 and not step:
            mask = mask.narrow(dim, 0, 1)
    return mask if mask.ndim == 4 else mask[(None,) * (4 - mask.ndim)]
