"""`topk` and `sort` along a split dimension.

`topk` gathers each rank's best few. `sort` is a sample sort: the ranks agree on values that cut each row into nearly
equal ranges, each element travels once to the rank of its range, and the few that overflow a shard move on.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.cuts import axes_of, whole
from shardlang.core.layout import Layout
from shardlang.ops.indexing import to_global
from shardlang.ops.stages import along, each_holding, in_intervals, locally, made_whole, with_cut
from shardlang.plans.collectives import groups_along, standard_pieces, with_size
from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.table import rule_for
from shardlang.spmd.collectives import all_gather, axis_index, psum_scatter, ragged_all_to_all
from shardlang.spmd.kernels import per_shard
from shardlang.tensor.sharded import ShardedTensor

Tensor = torch.Tensor
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_SORTABLE = {torch.bool, torch.uint8, torch.int8, *_INTEGERS.values()}
_SORTABLE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


@rule_for("topk")
def _topk_rule(call: Call) -> Rule:
    return along(call, [call.dim()], _topk)


def _topk(x: ShardedTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    layout, dim = x.sharding, dim % x.ndim
    count = min(k, layout.local_shape(0)[dim])
    offered, chosen = each_holding(layout, dim, count), with_cut(layout, dim, whole(k))
    candidates = locally(_own_best, [x], _with_indices(offered), layout, dim, count, largest)
    gathered = [made_whole(part, dim) for part in candidates]
    return tuple(locally(_best_of_all, gathered, _with_indices(chosen), layout, dim, count, k, largest, sorted))


def _with_indices(layout: Layout) -> list[Layout]:
    return [layout, layout.with_dtype(torch.int64)]


def _own_best(position: int, shard: Tensor, layout: Layout, dim: int, count: int, largest: bool) -> list[Tensor]:
    """A rank's best `count` values and their global indices. A short shard's are padded."""
    values, places = shard.topk(min(count, shard.shape[dim]), dim, largest, sorted=False)
    padding = with_size(tuple(shard.shape), dim, count - values.shape[dim])
    parts = values, to_global(layout.holdings(position)[dim], places)
    return [torch.cat([part, part.new_zeros(padding)], dim) for part in parts]


def _best_of_all(
    position: int, values: Tensor, indices: Tensor, layout: Layout, dim: int, count: int, k: int, *order: bool
) -> list[Tensor]:
    group = groups_along(layout.mesh, axes_of(layout.cuts[dim]))[position]
    lengths = [min(count, layout.local_shape(member)[dim]) for member in group]
    if min(lengths) < count:
        values, indices = (
            torch.cat([part.narrow(dim, i * count, length) for i, length in enumerate(lengths)], dim)
            for part in (values, indices)
        )
    best, places = values.topk(k, dim, *order)
    return [best, indices.gather(dim, places)]


@rule_for("sort.default sort.stable")
def _sort_rule(call: Call) -> Rule:
    x, dim = call.operands[0], call.dim()
    if x.dtype not in _SORTABLE:
        return Rule(spell([names(x.ndim)], [names(x.ndim)] * 2), whole=f"d{dim}")

    def via(x: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
        layout = in_intervals(x.sharding, dim)
        sort = _Sort(layout, dim, bool(call["descending"]))
        return tuple(per_shard(_sample_sort, [x], [layout], [layout.spec] * 2, sort, needs_data=True))

    # On two or three ranks the indices make it send about as much as a gather, but no rank has to hold everything.
    return along(call, [dim], via, sends=functools.partial(_sort_bytes, dim), margin=2)


@attrs.frozen(cache_hash=True)
class _Sort:
    """The sizes in a sort along `dim`, of which each rank holds an interval. Ranks are counted along `axes`."""

    layout: Layout
    dim: int
    descending: bool

    @property
    def axes(self) -> tuple[int, ...]:
        return axes_of(self.layout.cuts[self.dim])

    @property
    def size(self) -> int:
        return self.layout.shape[self.dim]

    @functools.cached_property
    def lengths(self) -> tuple[int, ...]:
        return standard_pieces(self.size, tuple(self.layout.mesh.shape[axis] for axis in self.axes))

    @functools.cached_property
    def starts(self) -> list[int]:
        return list(itertools.accumulate(self.lengths[:-1], initial=0))

    @functools.cached_property
    def step(self) -> int:
        """Between a rank's samples. A short one sends more samples, and a long one leaves more elements to move on."""
        return min(max(math.isqrt(self.size) // 2, 1), self.lengths[0])

    def sampled(self, index: int) -> range:
        """The places of a rank's samples in its sorted shard. They are staggered, as shards tend to be alike."""
        return range((2 * index + 1) * self.step // (2 * len(self.lengths)), self.lengths[index], self.step)

    @property
    def tag_dtype(self) -> torch.dtype:
        """An element travels with a tag: its row times `size`, plus its index."""
        count = math.prod(with_size(self.layout.local_shape(0), self.dim, self.size))
        return torch.int32 if count < 2**31 else torch.int64


def _sort_bytes(dim: int, layouts: Sequence[Layout]) -> float:
    """For values in random order."""
    given, layout = layouts[0], in_intervals(layouts[0], dim)
    sort, itemsize = _Sort(layout, dim, False), layout.dtype.itemsize
    ranks, rows = len(sort.lengths), math.prod(with_size(layout.local_shape(0), dim, 1))
    elements = sort.lengths[0] * (itemsize + sort.tag_dtype.itemsize)
    samples = sort.size / sort.step * itemsize
    return (rows * (elements + samples) + (layout.nbytes if given != layout else 0)) * (ranks - 1) / ranks


def _keys(values: Tensor, descending: bool) -> Tensor:
    """Integers that ascend as the values are to be sorted. NaN is the largest value, and the two zeros are equal."""
    keys = values.to(torch.uint8) if values.dtype == torch.bool else values
    if values.is_floating_point():
        magnitudes = values.abs().view(_INTEGERS[values.dtype.itemsize])
        keys = torch.where(values < 0, -magnitudes, magnitudes)
        keys = keys.masked_fill(values.isnan(), torch.iinfo(keys.dtype).max)
    return ~keys if descending else keys


def _sample_sort(shard: Tensor, sort: _Sort) -> tuple[Tensor, Tensor]:
    me, device, turned = axis_index(sort.axes), shard.device, shard.movedim(sort.dim, -1)
    count, length = math.prod(turned.shape[:-1]), turned.shape[-1]
    rows, row_numbers = turned.reshape(count, length).contiguous(), torch.arange(count, device=device)
    keys, order = _keys(rows, sort.descending).sort(stable=True)
    tags = (order + sort.starts[me] + row_numbers.unsqueeze(1) * sort.size).to(sort.tag_dtype)

    edges = _edges(keys, sort, me)
    places = torch.arange(length, device=device).repeat(count, 1)
    targets = torch.searchsorted(edges, places, right=True) - 1
    typical = [0 if i == me else count * length * other // sort.size for i, other in enumerate(sort.lengths)]
    values, tags = _sent(sort, targets.flatten(), typical, rows.gather(1, order).flatten(), tags.flatten())
    # They arrive in the order of their senders, so stable sorts leave equal values in the order of their indices.
    values, tags = _ordered_by(_keys(values, sort.descending), values, tags)
    values, tags = _ordered_by(tags // sort.size, values, tags)

    row = (tags // sort.size).long()
    on_earlier_ranks = psum_scatter(edges, sort.axes, dim=1).flatten()
    places = torch.arange(len(row), device=device) + (on_earlier_ranks - torch.searchsorted(row, row_numbers))[row]
    targets = torch.searchsorted(torch.tensor(sort.starts, device=device), places, right=True) - 1
    values, tags = _sent(sort, targets, [0] * len(sort.lengths), values, tags)
    values, tags = _ordered_by(tags // sort.size, values, tags)
    values, indices = (part.view(turned.shape).movedim(-1, sort.dim) for part in (values, (tags % sort.size).long()))
    return values, indices


def _edges(keys: Tensor, sort: _Sort, me: int) -> Tensor:
    """For each sorted row and each rank, the place in the row at which that rank's range starts.

    A range starts at a sample. Among equal keys an earlier rank's come first, so ties too are spread evenly.
    """
    own = sort.sampled(me)
    samples, numbers = all_gather(keys[:, own.start :: own.step], sort.axes, dim=1).sort(stable=True)
    picks = [min(start // sort.step, samples.shape[1] - 1) for start in sort.starts[1:]]
    chosen = torch.tensor(picks, device=keys.device)
    splitters = samples[:, chosen].contiguous()
    among_own = numbers[:, chosen] - sum(len(sort.sampled(i)) for i in range(me))
    edges = torch.where(among_own < 0, torch.searchsorted(keys, splitters), own.start + among_own * own.step)
    edges = torch.where(among_own >= len(own), torch.searchsorted(keys, splitters, right=True), edges)
    return torch.cat([edges.new_zeros(len(keys), 1), edges], 1)


def _ordered_by(keys: Tensor, *parts: Tensor) -> list[Tensor]:
    order = keys.argsort(stable=True)
    return [part[order] for part in parts]


def _sent(sort: _Sort, targets: Tensor, typical: list[int], *parts: Tensor) -> list[Tensor]:
    """What arrives when each element goes to its target. Without data, the other ranks get `typical` counts."""
    if _torch.is_faking() or targets.is_meta:
        counts = list(typical)
        counts[axis_index(sort.axes)] = len(targets) - sum(typical)
    else:
        counts = torch.bincount(targets, minlength=len(typical)).tolist()
    return [ragged_all_to_all(part, sort.axes, counts)[0] for part in _ordered_by(targets, *parts)]
