"""When a gather or a scatter moves only the rows that it uses, by `row_exchange`.

It can if the table's rows and the indices are split over the same mesh axis. No placement of a rule keeps both splits,
so a strategy moves all of the table, or all of the rows. But the exchange makes the host wait for the device, so it is
taken only if that strategy sends at least `MIN_BYTES`, and never for a module's weight, whose role has its own plans.
Bytes are compared for random indices, and up to a result that is split as the indices are, or as the table is:

- An exchange that merges equal indices never sends more than a gather of the table, and sends far less when most
  indices are local, as in a partitioned graph. It is taken unless the strategy is cheaper.
- Any other must save half of the bytes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang.core import cuts as cutting
from shardlang.core.cuts import Cut, Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.ops import row_exchange
from shardlang.ops.row_exchange import Access
from shardlang.plans.collectives import groups_along
from shardlang.plans.planner import plan
from shardlang.plans.steps import busiest_bytes
from shardlang.rules.call import Call
from shardlang.rules.choice import Want
from shardlang.rules.strategy import Strategy
from shardlang.spmd.kernels import per_shard
from shardlang.tensor.actions import allocate
from shardlang.tensor.gradient_layouts import value_meta
from shardlang.tensor.local_shards import TensorMeta, dense_meta
from shardlang.tensor.replicas import always_varies
from shardlang.tensor.sharded import wrap

MIN_BYTES = 4096
Tensor = torch.Tensor
Shortcut = Callable[..., Any] | None  # takes the op's tensors
aten = torch.ops.aten


@attrs.frozen
class _Exchange:
    """The layouts in which an exchange runs."""

    access: Access
    table: Layout
    index: Layout
    rows: Layout  # those that are read or written


def reading(call: Call, strategy: Strategy, wants: Sequence[Want]) -> Shortcut:
    """For `index_select`, `index`, `gather` and `embedding`."""
    found = _exchange(call, call.operands[0].layout)
    if found is None or not _is_cheaper(call, strategy, found, [found.table, found.index], found.rows, merges=True):
        return None
    return functools.partial(_run, row_exchange.read_rows, [found.table, found.index], found.rows, [found.access])


def writing(call: Call, strategy: Strategy, wants: Sequence[Want]) -> Shortcut:
    """For `index_put`, `scatter`, `index_add` and their kin."""
    values = call.operands[-1] if len(call.operands) > 2 else None
    adds = "_add" in call.op.__name__ or bool(call.get("accumulate"))
    fills = (values is None or not values.ndim) and not adds
    if always_varies(call) or (call.get("reduce") and "include_self" not in call.named):
        return None
    found = _exchange(call, call.operands[0].layout, writes=True, adds=adds)
    if found is None or (values and values.dtype != found.table.dtype):
        return None
    if not fills and (values is None or values.shape != found.rows.shape):
        return None
    layouts = [found.table, found.index, Layout.whole((), found.table.mesh, found.table.dtype) if fills else found.rows]
    if not _is_cheaper(call, strategy, found, layouts, found.table, merges=adds, sends_rows=not fills):
        return None
    fn: Callable[..., Any] = row_exchange.write_rows
    options = [call.get("reduce"), call.get("include_self", True)]
    if adds:
        fn, options = row_exchange.add_rows, [call.get("alpha", 1), -1]
    elif fills:
        fn, options = row_exchange.fill_rows, []

    def write(table: Tensor, index: Tensor, given: Tensor | None = None) -> Any:
        differentiated = value_meta(call)
        if differentiated is not None and differentiated.traits.role:  # it makes the gradient of `weight[ids]`
            return NotImplemented
        if given is None:
            given = aten.new_full(table, [], call["value"])
        return _run(fn, layouts, found.table, [found.access, *options], table, index, given)

    return write


def embedding_gradient(call: Call, strategy: Strategy, wants: Sequence[Want]) -> Shortcut:
    """For `embedding_dense_backward`, when it knows the table whose gradient it makes."""
    table = wants[0] if wants else None
    if not isinstance(table, TensorMeta) or table.traits.role or call["scale_grad_by_freq"]:
        return None
    found = _exchange(call, table.layout, writes=True, adds=True)
    if found is None or not _is_cheaper(call, strategy, found, [found.rows, found.index], found.table, merges=True):
        return None
    layouts, constants = [found.table, found.index, found.rows], [found.access, 1, call["padding_idx"]]
    transport = call.operands[0].transport  # type: ignore[attr-defined]

    def gradient(grad: Tensor, index: Tensor) -> Any:
        zeros = wrap(allocate(dense_meta(found.table, grad.device, transport), 0))
        return _run(row_exchange.add_rows, layouts, found.table, constants, zeros, index, grad)

    return gradient


def _run(fn: Callable[..., Any], layouts: list[Layout], result: Layout, constants: list[Any], *tensors: Tensor) -> Any:
    return per_shard(fn, tensors, layouts, [result.spec], *constants, needs_data=True)[0]


def _exchange(call: Call, table: Layout, writes: bool = False, adds: bool = False) -> _Exchange | None:
    """None unless one index, the second operand, is split over an axis that cuts the table's rows into intervals."""
    indexed = [d for d, index in enumerate(call.get("indices")) if index] if _takes_a_list(call) else [0]
    if len(indexed) != 1 or not table.ndim or not _are_data(call):
        return None
    index, mesh, name = call.operands[1], table.mesh, call.op.__name__
    dim, like_gather = call.dim() if "dim" in call.named else indexed[0], "gather" in name or "scatter" in name
    others = [d for d in range(table.ndim) if d != dim]
    if like_gather and any(index.shape[d] != table.shape[d] for d in others):
        return None
    axes, places = axes_of(table.cuts[dim]), index.layout.cuts[dim : dim + 1] if like_gather else index.layout.cuts
    if len(table.cuts[dim]) > 1 or mesh.count(set(axes) & set(axes_of(sum(places, ())))) == 1:
        return None

    places = tuple(cutting.without(cut, set(table.split_axes) - set(axes), mesh.shape) for cut in places)
    table = table.reduced()
    if adds:
        places = _split_over(places, axes, mesh.shape)
        table = table.with_pending(set(axes_of(sum(places, ()))) - set(axes))
    elif writes:  # each row then reaches each replica of its owner once, and in order, so that the last write wins
        sizes = list(map(cutting.size_of, places))
        places = ((Factor(sizes[0], axes),), *map(cutting.whole, sizes[1:]))
    rows = Layout.of((*table.cuts[:dim], *places, *table.cuts[dim + 1 :]), mesh, table.dtype)
    starts = [cutting.chunk(table.cuts[dim][0], mesh.shape, mesh.coords(p))[0] for p in groups_along(mesh, axes)[0]]
    by_element = like_gather and any(index.stride[d] and index.shape[d] > 1 for d in others)
    wraps = _takes_a_list(call) or "fill" in name
    access = Access(dim, axes, (*starts, table.shape[dim]), mesh.ndim, like_gather, by_element, wraps)
    return _Exchange(access, table, Layout.of(rows.cuts if like_gather else places, mesh, index.dtype), rows)


def _takes_a_list(call: Call) -> bool:
    return isinstance(call.get("indices"), list | tuple)


def _are_data(call: Call) -> bool:
    """Whether the operands are activations with elements, on one device."""
    devices = {operand.device for operand in call.operands}
    if len(devices) > 1 or devices.pop().type == "meta" or 0 in call.results[0].shape:
        return False
    return not any(operand.traits.role or 0 in operand.shape for operand in call.operands)


def _split_over(places: tuple[Cut, ...], axes: tuple[int, ...], grid: tuple[int, ...]) -> tuple[Cut, ...]:
    """Ranks that hold the same indices share them out, so that no term is added twice."""
    first = places[0]
    for axis in axes:
        if axis not in axes_of(sum(places, ())):
            first = cutting.split_further(first, axis, grid)
    return (first, *places[1:])


def _is_cheaper(
    call: Call,
    strategy: Strategy,
    found: _Exchange,
    inputs: list[Layout],
    result: Layout,
    merges: bool,
    sends_rows: bool = True,
) -> bool:
    end = result.reduced()
    usual = busiest_bytes([*strategy.plans, *strategy.after, plan(strategy.results[0], end)])
    moves = [plan(operand.layout, needed) for operand, needed in zip(call.operands, inputs, strict=False)]
    exchanged = busiest_bytes([*moves, plan(result, end)]) + _exchanged_bytes(found, merges, sends_rows)
    margin = 1 if merges and not found.access.by_element else 2
    return usual >= MIN_BYTES and margin * exchanged <= usual


def _exchanged_bytes(found: _Exchange, merges: bool, sends_rows: bool) -> int:
    """What the first rank receives if the indices are random."""
    access, shard = found.access, found.table.local_shape(0)
    own, width = shard[access.dim], math.prod(shard) // shard[access.dim]
    rows, count = access.edges[-1], math.prod(found.rows.local_shape(0)) // width
    if access.by_element:
        rows, count, own, width = rows * width, count * width, own * width, 1
    row_bytes = width * found.table.dtype.itemsize if sends_rows else 0
    if merges:
        count = row_exchange.distinct_rows(rows, count)
    listed = count * (rows - own) // rows * (row_bytes + row_exchange.index_dtype(rows).itemsize)
    return min(listed, (rows - own) * row_bytes) if merges else listed
