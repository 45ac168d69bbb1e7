"""`embedding_bag` on a split table. Each rank pools the rows that it has, so only ids and pooled bags travel.

Over an axis that splits the table's rows the bags are pending, and over one that splits its columns they are split
alike. Over any other axis that splits the ids, the bags are split. Only the offsets tell which bag an id is in, so
there each rank reads a few on the host, and sends on the ids of other ranks' bags: none, if the bags have one length.

The results after the first are for PyTorch's backward kernels, which run when the gradient is sparse or scaled by
frequency. They have one device's values wherever those read them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.core import cuts as cutting
from shardlang.core.cuts import Cut, Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.core.stripes import Holding
from shardlang.ops.indexing import to_local
from shardlang.ops.row_exchange import index_dtype
from shardlang.plans.collectives import groups_along
from shardlang.plans.planner import plan
from shardlang.plans.steps import busiest_bytes
from shardlang.rules.call import Call, Operand
from shardlang.rules.choice import Want
from shardlang.rules.costs import all_bytes_but_the_first
from shardlang.rules.signature import Rule
from shardlang.rules.strategy import Strategy
from shardlang.rules.table import rule_for
from shardlang.spmd.collectives import axis_index, pmax, pmin, ragged_all_to_all
from shardlang.spmd.kernels import per_shard
from shardlang.tensor.actions import to_layout
from shardlang.tensor.replicas import always_varies, from_first_replica
from shardlang.tensor.sharded import wrap

SUM, MEAN, MAX = range(3)
Tensor = torch.Tensor
aten = torch.ops.aten


@rule_for("_embedding_bag.default _embedding_bag_forward_only.default", traffic=all_bytes_but_the_first)
def _forward_rule(call: Call) -> Rule | None:
    if call["indices"].ndim != 1 or not _has_elements(call):
        return None
    return Rule("rows d, n, _, n -> _ d, *, *, *", lookup=True, shortcut=_forward)


@rule_for("_embedding_bag_backward.default")
def _backward_rule(call: Call) -> Rule | None:
    if call["sparse"] or call["scale_grad_by_freq"] or call["indices"].ndim != 1 or not _has_elements(call):
        return None
    return Rule("bags d, n, _, *, *, *, n -> rows d", lookup=True, shortcut=_table_gradient)


@rule_for("_embedding_bag_per_sample_weights_backward.default")
def _weights_backward_rule(call: Call) -> Rule | None:
    return Rule("bags d, rows d, n, _, * -> n", shortcut=_weights_gradient) if _has_elements(call) else None


def _has_elements(call: Call) -> bool:
    return all(0 not in x.shape for x in (call.operands[0], call["indices"], call.results[0]))


@attrs.frozen
class _Split:
    """The layouts in which the ops run, and all that a rank must know of the call."""

    table: Layout
    ids: Layout
    bags: Layout  # of the result, with nothing pending
    mode: int
    padding: int

    @property
    def row_axes(self) -> tuple[int, ...]:
        return axes_of(self.table.cuts[0])

    @property
    def bag_axes(self) -> tuple[int, ...]:
        return axes_of(self.bags.cuts[0])

    @property
    def weights(self) -> Layout:
        return self.ids.with_dtype(self.table.dtype)

    def holdings(self, cut: Cut) -> list[Holding]:
        """What each rank along the axes of `cut` holds."""
        mesh = self.table.mesh
        return [cutting.holding(cut, mesh.shape, mesh.coords(p)) for p in groups_along(mesh, axes_of(cut))[0]]

    def edges(self, cut: Cut) -> list[int]:
        return list(itertools.accumulate((holding.length for holding in self.holdings(cut)), initial=0))

    def own_rows(self) -> Holding:
        return self.holdings(self.table.cuts[0])[axis_index(self.row_axes)]

    def narrowed(self, ids: Tensor) -> tuple[Tensor, Layout]:
        """The ids in the dtype that they travel in, and their layout. One that is out of range stays so."""
        if ids.dtype != self.ids.dtype:
            ids = aten._to_copy(aten.clamp(ids, -1, self.table.shape[0]), dtype=self.ids.dtype)
        return ids, self.ids

    def run(self, fn: Callable[..., Any], given: list[tuple[Any, Layout]], results: list[Layout], *options: Any) -> Any:
        """`fn(self, *options, *shards)` on each rank. The last tensor may be None."""
        tensors, layouts = zip(*((tensor, layout) for tensor, layout in given if tensor is not None), strict=True)
        specs, reads_offsets = [result.spec for result in results], bool(self.bag_axes)
        return per_shard(_on_shards, tensors, layouts, specs, fn, self, options, needs_data=reads_offsets)


def _on_shards(*arguments: Any) -> Any:
    *shards, fn, split, options = arguments
    return fn(split, *options, *shards)


def _split(call: Call, table: Layout, count: int) -> _Split:
    """For `count` bags. Where ids and table share an axis the ids are gathered, or the table, if that sends less."""
    given, mesh = call["indices"].layout, table.mesh
    if set(given.split_axes) & set(table.split_axes):
        given = given.with_dtype(index_dtype(table.shape[0]))

    def beside(table: Layout) -> _Split:
        ids = given.reduced().without(table.split_axes)
        axes = tuple(axis for axis in axes_of(ids.cuts[0]) if mesh.shape[axis] > 1)
        if axes != axes_of(ids.cuts[0][:1]) or axes_of(ids.cuts[0][1:]):  # each rank needs one interval of the ids
            ids = ids.with_cuts([(Factor(ids.shape[0], axes),)])
        bags = Layout.of([(Factor(count, axes),), table.cuts[1]], mesh, table.dtype)
        return _Split(table, ids, bags, call["mode"], call["padding_idx"])

    def received(split: _Split) -> int:
        pooled = plan(split.bags.with_pending(split.row_axes), _like_the_ids(split, given).reduced())
        return busiest_bytes([plan(table, split.table), plan(given, split.ids), pooled])

    table = table.reduced()
    return min(beside(table), beside(table.without(given.split_axes)), key=received)


def _like_the_ids(split: _Split, ids: Layout, reduction: str = "sum") -> Layout:
    """The result's layout: its sum is scattered over the axes that split both the ids and the table's rows."""
    scattered = set(split.row_axes) & set(ids.split_axes)
    axes = tuple(axis for axis in axes_of(ids.cuts[0]) if axis in scattered or axis in split.bag_axes)
    bags = split.bags.with_cuts([(Factor(split.bags.shape[0], axes),), split.bags.cuts[1]])
    return bags.with_pending(set(split.row_axes) - scattered, reduction)


def _forward(call: Call, strategy: Strategy, wants: Sequence[Want]) -> Callable[..., Any] | None:
    if not any(layout.split_axes for route in strategy.plans for layout in (route.src, route.dst)):
        return None
    split = _split(call, call["weight"].layout, call.results[0].shape[0])
    differentiable, dtype = "forward_only" not in call.op.__name__, split.ids.dtype
    finds_rows, reduction = split.mode == MAX and differentiable, "max" if split.mode == MAX else "sum"
    pooled = split.bags if finds_rows else split.bags.with_pending(split.row_axes, reduction)
    final = _like_the_ids(split, call["indices"].layout, reduction)
    sizes = Layout.of(split.bags.cuts[:1], split.table.mesh, dtype)
    made = [pooled, split.ids, sizes, *([split.bags.with_dtype(dtype)] if finds_rows else [])]

    def forward(table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Any:
        given = [(table, split.table), split.narrowed(ids), (offsets, _whole_offsets(call)), (weights, split.weights)]
        result, *others = split.run(_pool, given, made, finds_rows)
        result = wrap(to_layout(result._local, final.reduced() if finds_rows else final))
        if differentiable and split.mode != SUM and others[1].shape != call.results[2].shape:
            others[1] = aten.constant_pad_nd(others[1], [0, 1])  # some kernels keep a place for the last offset
        pairs = itertools.zip_longest(others, call.results[1:])
        return result, *(
            x if x is not None and x.shape == like.shape else aten.new_zeros(others[0], like.shape) for x, like in pairs
        )

    return forward


def _table_gradient(call: Call, strategy: Strategy, wants: Sequence[Want]) -> Callable[..., Any] | None:
    want, grad = wants[0] if wants else None, call["grad"].layout
    table = want.layout if isinstance(want, Operand) else want
    if table is None:
        if not any(operand.layout.split_axes for operand in call.operands):
            return None
        table = grad.with_cuts([cutting.whole(call["num_weights"]), grad.cuts[1]])
    split = _split(call, table, grad.shape[0])
    result = split.table.with_pending(split.bag_axes)

    def gradient(grad: Tensor, ids: Tensor, offsets: Tensor, *others: Tensor) -> Any:
        _, _, winners, *weights = others
        given = [(grad, split.bags), split.narrowed(ids), (offsets, _whole_offsets(call))]
        if split.mode == MAX:
            (made,) = split.run(_to_winners, [*given, (winners, split.bags.with_dtype(winners.dtype))], [result])
        else:
            (made,) = split.run(_to_rows, [*given, *((x, split.weights) for x in weights)], [result])
        return from_first_replica(made) if always_varies(call) else made

    return gradient


def _weights_gradient(call: Call, strategy: Strategy, wants: Sequence[Want]) -> Callable[..., Any] | None:
    if not any(layout.split_axes for route in strategy.plans for layout in (route.src, route.dst)):
        return None
    split = _split(call, call["weight"].layout, call["grad"].shape[0])

    def gradient(grad: Tensor, table: Tensor, ids: Tensor, offsets: Tensor, bag_of_each_id: Tensor) -> Any:
        given = [(grad, split.bags), (table, split.table), split.narrowed(ids), (offsets, _whole_offsets(call))]
        return split.run(_to_weights, given, [split.weights.with_pending(split.table.split_axes)])[0]

    return gradient


def _whole_offsets(call: Call) -> Layout:
    return call["offsets"].layout.gathered()


class _Bags(NamedTuple):
    """A rank's own bags."""

    ids: Tensor
    weights: Tensor | None
    bag: Tensor  # of each id, counted from this rank's first
    counted: Tensor  # the ids that are not padding
    sizes: Tensor  # how many of those each bag has
    received: list[int]  # how many of the ids came from each rank


def _own_bags(split: _Split, ids: Tensor, offsets: Tensor, weights: Tensor | None = None) -> _Bags:
    axes, me = split.bag_axes, axis_index(split.bag_axes)
    id_edges, bag_edges = split.edges(split.ids.cuts[0]), split.edges(split.bags.cuts[0])
    total, count = id_edges[-1], bag_edges[me + 1] - bag_edges[me]
    starts = torch.cat([offsets[: bag_edges[-1]].long(), offsets.new_full((1,), total, dtype=torch.int64)])
    first, received = 0, [total]
    if axes:
        marks = [total * edge // bag_edges[-1] for edge in bag_edges]
        if not isinstance(starts, _torch.FakeTensor):
            marks = starts[bag_edges].tolist()
        if marks[0] or marks != sorted(marks):
            raise RuntimeError(f"the offsets of embedding_bag must start at 0, and rise to at most {total}")
        sent = [max(min(high, id_edges[me + 1]) - max(low, id_edges[me]), 0) for low, high in itertools.pairwise(marks)]
        first, (ids, received) = marks[me], ragged_all_to_all(ids, axes, sent)
        weights = None if weights is None else ragged_all_to_all(weights, axes, sent)[0]
    places = torch.arange(first, first + len(ids), device=ids.device)
    bag = torch.searchsorted(starts[bag_edges[me] + 1 : bag_edges[me + 1] + 1], places, right=True)
    # Bad offsets make the ids bad, which the kernels refuse, with no wait for the device.
    ids = ids.long().masked_fill((starts[0] != 0) | (offsets[-1] > total), split.table.shape[0])
    counted = ids != split.padding if split.padding >= 0 else torch.ones_like(ids, dtype=torch.bool)
    if len(offsets) > bag_edges[-1]:
        counted = counted & (places < offsets[-1])
    return _Bags(ids, weights, bag, counted, bag.new_zeros(count).index_add_(0, bag, counted.long()), received)


def _pool(
    split: _Split, finds_rows: bool, table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The pooled rows, the bag of each id that was given, the bags' sizes, and perhaps the row of each maximum."""
    bags = _own_bags(split, ids, offsets, weights)
    first = split.edges(split.ids.cuts[0])[axis_index(split.bag_axes)]
    places = torch.arange(first, first + len(ids), device=ids.device)
    bag_of_each = torch.searchsorted(offsets[1 : split.bags.shape[0]].long().contiguous(), places, right=True)
    others = (bag_of_each.to(ids.dtype), bags.sizes.to(ids.dtype))
    if split.mode == MAX:
        largest, *winners = _largest(split, table, bags, finds_rows)
        return largest, *others, *(rows.to(ids.dtype) for rows in winners)
    sums = _sums(split, table, bags)
    return sums / bags.sizes.clamp(min=1).unsqueeze(1) if split.mode == MEAN else sums, *others


def _sums(split: _Split, table: Tensor, bags: _Bags) -> Tensor:
    """The ids of a bag that this rank does not count form a second bag after it, which is dropped."""
    count = len(bags.sizes)
    if not table.numel() or not len(bags.ids):
        return table.new_zeros(count, table.shape[1])
    local, mine = to_local(split.own_rows(), bags.ids)
    halves, order = (2 * bags.bag + ~(mine & bags.counted)).sort(stable=True)
    starts = torch.searchsorted(halves, torch.arange(2 * count, device=halves.device))
    weights = None if bags.weights is None else bags.weights[order]
    return aten._embedding_bag_forward_only(table, local[order], starts, False, SUM, False, weights)[0][::2]


def _largest(split: _Split, table: Tensor, bags: _Bags, finds_rows: bool) -> tuple[Tensor, ...]:
    """As on one device, the first of equal values wins, and so does a NaN that is first in its bag, but no other."""
    count, length, columns = len(bags.sizes), len(bags.ids), table.shape[1]
    local, mine = to_local(split.own_rows(), bags.ids)
    rows = table.index_select(0, local) if table.numel() else table.new_zeros(length, columns)
    mine, where = (mine & bags.counted).unsqueeze(1), bags.bag.unsqueeze(1).expand(length, columns)
    before = bags.sizes.cumsum(0) - bags.sizes
    is_first = (bags.counted.cumsum(0) == before[bags.bag] + 1).unsqueeze(1)
    rows.masked_fill_(~mine | (rows.isnan() & ~is_first), -torch.inf)
    largest = rows.new_full((count, columns), -torch.inf).scatter_reduce_(0, where, rows, "amax")
    is_empty = (bags.sizes == 0).unsqueeze(1)
    largest.masked_fill_(is_empty, 0)
    if not finds_rows:
        return (largest,)
    largest = pmax(largest, split.row_axes)
    places = torch.arange(length, dtype=index_dtype(split.ids.shape[0]), device=rows.device).unsqueeze(1)
    places = torch.where(mine & ((rows == largest[bags.bag]) | rows.isnan()), places, length)
    firsts = pmin(places.new_full((count, columns), length).scatter_reduce_(0, where, places, "amin"), split.row_axes)
    # For an empty bag the CPU's kernel gives row 0, and a GPU's gives -1.
    nothing = bags.ids.new_full((1,), -1 if rows.is_cuda else 0)
    return largest, torch.cat([bags.ids, nothing])[firsts.long()]


def _to_rows(split: _Split, grad: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None = None) -> tuple[Tensor]:
    """The ids that this rank does not count go to one extra row, which is marked as padding and then dropped."""
    bags, holding = _own_bags(split, ids, offsets, weights), split.own_rows()
    if not grad.numel() or not len(bags.ids):
        return (grad.new_zeros(holding.length, grad.shape[1]),)
    if split.mode == MEAN:
        grad = grad / bags.sizes.clamp(min=1).unsqueeze(1)
    local, mine = to_local(holding, bags.ids)
    local, extra = torch.where(mine & bags.counted, local, holding.length), holding.length
    made = aten._embedding_bag_dense_backward(
        grad.contiguous(), local, bags.bag, bags.sizes, bags.sizes, extra + 1, False, SUM, bags.weights, extra
    )
    return (made[:-1],)


def _to_winners(split: _Split, grad: Tensor, ids: Tensor, offsets: Tensor, winners: Tensor) -> tuple[Tensor]:
    bags, holding = _own_bags(split, ids, offsets), split.own_rows()
    local, mine = to_local(holding, winners.long())
    local = torch.where(mine & (bags.sizes > 0).unsqueeze(1), local, holding.length)
    return (grad.new_zeros(holding.length + 1, grad.shape[1]).scatter_add_(0, local, grad)[:-1],)


def _to_weights(split: _Split, grad: Tensor, table: Tensor, ids: Tensor, offsets: Tensor) -> tuple[Tensor]:
    bags = _own_bags(split, ids, offsets)
    made = grad.new_zeros(len(bags.ids))
    if table.numel() and len(bags.ids):
        local, mine = to_local(split.own_rows(), bags.ids)
        starts = torch.searchsorted(bags.bag, torch.arange(len(grad), device=grad.device))
        made = aten._embedding_bag_per_sample_weights_backward(grad.contiguous(), table, local, starts, bags.bag, SUM)
        made = made.masked_fill(~(mine & bags.counted), 0)
    return (ragged_all_to_all(made, split.bag_axes, bags.received)[0] if split.bag_axes else made,)
