"""Per-shard functions that read or write the rows of a split table, wherever those rows are.

Each rank sorts its indices by owner, and sends each owner its part. The rows follow them, or come back. To size those
messages it reads the counts on the host. Without data, it assumes indices that are uniformly random.

An op that indexes each element by itself, as `gather` may, works on a table whose rows have one element.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.spmd.collectives import axis_index, pmax, ragged_all_to_all

Tensor = torch.Tensor


@attrs.frozen
class Access:
    """How an op indexes a table, whose dimension `dim` is split over `axes`."""

    dim: int
    axes: tuple[int, ...]
    edges: tuple[int, ...]  # where each rank's rows start, and then where the last one's end
    mesh_ndim: int
    like_gather: bool  # whether the index has all the table's dimensions
    by_element: bool  # whether it also varies along the others
    wraps: bool  # whether a negative index counts from the end


def read_rows(shard: Tensor, index: Tensor, access: Access) -> tuple[Tensor]:
    """A row travels to a rank once, however often that rank reads it."""
    table = _as_rows(shard, access, 1)
    route = _route(_keys(index, access), shard, access, merges=True)
    rows, _ = ragged_all_to_all(table.index_select(0, route.own_rows), access.axes, route.received)
    places = index.shape[access.dim : access.dim + 1] if access.like_gather else index.shape
    return (_from_rows(rows.index_select(0, route.order), shard, access, places),)


def add_rows(shard: Tensor, index: Tensor, values: Tensor, access: Access, alpha: float, padding: int) -> tuple[Tensor]:
    """A rank adds up its terms for a row before it sends them. Those for the row `padding` are dropped."""
    keys, terms = _keys(index, access), _as_rows(values, access, values.ndim - shard.ndim + 1)
    route = _route(keys, shard, access, merges=True)
    if padding >= 0:
        terms = terms.masked_fill((keys == padding).unsqueeze(1), 0)
    dtype = torch.promote_types(terms.dtype, torch.float32) if terms.is_floating_point() else terms.dtype
    sums = terms.new_zeros((sum(route.sent), terms.shape[1]), dtype=dtype).index_add_(0, route.order, terms.to(dtype))
    rows, _ = ragged_all_to_all(sums.to(terms.dtype), access.axes, route.sent)
    return (_from_rows(_as_rows(shard, access, 1).index_add(0, route.own_rows, rows, alpha=alpha), shard, access),)


def write_rows(
    shard: Tensor, index: Tensor, values: Tensor, access: Access, reduce: str | None, include_self: bool
) -> tuple[Tensor]:
    """Every row of `values` travels, and the owner gets them in the order of the whole index."""
    route = _route(_keys(index, access), shard, access, merges=False)
    given = _as_rows(values, access, values.ndim - shard.ndim + 1)
    rows, _ = ragged_all_to_all(given.index_select(0, route.order), access.axes, route.sent)
    table, where = _as_rows(shard, access, 1), route.own_rows.unsqueeze(1).expand_as(rows)
    if reduce is None:
        return (_from_rows(table.scatter(0, where, rows), shard, access),)
    return (_from_rows(table.scatter_reduce(0, where, rows, reduce, include_self=include_self), shard, access),)


def fill_rows(shard: Tensor, index: Tensor, value: Tensor, access: Access) -> tuple[Tensor]:
    """Only the indices travel."""
    route, table = _route(_keys(index, access), shard, access, merges=False), _as_rows(shard, access, 1)
    return (_from_rows(table.index_put((route.own_rows,), value), shard, access),)


def index_dtype(rows: int) -> torch.dtype:
    """The dtype in which the indices of so many rows travel."""
    return torch.int32 if rows <= torch.iinfo(torch.int32).max else torch.int64


def distinct_rows(rows: int, count: int) -> int:
    """How many of `rows` to expect among `count` random indices."""
    return round(rows * (1 - (1 - 1 / rows) ** count)) if rows else 0


class _Route(NamedTuple):
    # If equal indices are merged, each index's place among those that are sent. If not, the order to send them in.
    order: Tensor
    sent: list[int]  # how many indices go to each rank
    received: list[int]  # how many come from each
    own_rows: Tensor  # those that came, as rows of this rank's shard


def _route(keys: Tensor, shard: Tensor, access: Access, merges: bool) -> _Route:
    """Tell each owner which of its rows this rank uses. If some rank uses nearly all, none tells, and all take all."""
    width, me = _width(shard, access), axis_index(access.axes)
    edges = [edge * width for edge in access.edges] if access.by_element else list(access.edges)
    lengths, dtype = _differences(edges), index_dtype(access.edges[-1] * (width if access.by_element else 1))
    ids, order, marks = _sorted(keys, edges, merges)
    sent = _differences(marks)
    row_bytes = shard.dtype.itemsize * (1 if access.by_element else width)
    listed, whole = (len(ids) - sent[me]) * (row_bytes + dtype.itemsize), (edges[-1] - lengths[me]) * row_bytes
    # All ranks must take one branch, and raise together.
    share = math.inf if sum(sent) < len(ids) else listed / whole if whole else 0.0
    share = pmax(share, tuple(range(access.mesh_ndim)))
    if share == math.inf:
        error = RuntimeError if access.like_gather else IndexError
        raise error(f"an index is out of bounds for dimension {access.dim} with size {access.edges[-1]}")
    if merges and share > 1:
        own_rows = torch.arange(lengths[me], device=keys.device).repeat(len(lengths))
        return _Route(keys, lengths, [lengths[me]] * len(lengths), own_rows)
    asked, received = ragged_all_to_all(ids.to(dtype), access.axes, sent)
    return _Route(order, sent, received, asked.long() - edges[me])


def _sorted(keys: Tensor, edges: list[int], merges: bool) -> tuple[Tensor, Tensor, list[int]]:
    """The indices to send, a route's `order`, and how many of those indices lie before each edge."""
    if isinstance(keys, _torch.FakeTensor):
        count = distinct_rows(edges[-1], len(keys)) if merges else len(keys)
        return keys.new_empty(count), torch.empty_like(keys), [count * edge // max(edges[-1], 1) for edge in edges]
    ids, order = keys.unique(return_inverse=True) if merges else keys.sort(stable=True)
    return ids, order, torch.searchsorted(ids, torch.tensor(edges, device=ids.device)).tolist()


def _differences(marks: list[int]) -> list[int]:
    return [high - low for low, high in itertools.pairwise(marks)]


def _width(shard: Tensor, access: Access) -> int:
    return math.prod(size for d, size in enumerate(shard.shape) if d != access.dim)


def _keys(index: Tensor, access: Access) -> Tensor:
    """For each row that is read or written, its number in the whole table."""
    if access.like_gather:
        count, width = index.shape[access.dim], _width(index, access)
        index = index.movedim(access.dim, 0).reshape(count, width)
        if access.by_element:
            index = index.long() * width + torch.arange(width, device=index.device)
        else:
            index = index[:, 0] if width else index.new_zeros(count)
    keys = index.flatten().long()
    return torch.where(keys < 0, keys + access.edges[-1], keys) if access.wraps else keys


def _as_rows(x: Tensor, access: Access, count: int) -> Tensor:
    """`x` as a matrix, whose rows are its `count` dimensions from `access.dim` on."""
    x = x.flatten(access.dim, access.dim + count - 1).movedim(access.dim, 0)
    return x.reshape(x.numel(), 1) if access.by_element else x.reshape(len(x), math.prod(x.shape[1:]))


def _from_rows(rows: Tensor, shard: Tensor, access: Access, places: torch.Size | None = None) -> Tensor:
    """The inverse: a tensor like `shard`, with the dimensions `places`, if given, for the indexed one."""
    before, own, after = shard.shape[: access.dim], shard.shape[access.dim], shard.shape[access.dim + 1 :]
    sizes = (own,) if places is None else places
    return rows.view(math.prod(sizes), *before, *after).movedim(0, access.dim).reshape(*before, *sizes, *after)
