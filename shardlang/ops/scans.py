"""Cumulative ops along a split dimension.

A *run* is an interval of the dimension that one rank holds: one for each rank, or several under a strided spec. Only
each run's total is sent. A rank scans those totals to find what comes before each of its runs, and goes on from there.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core import cuts as cutting
from shardlang.core.cuts import Cut, Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.core.stripes import Holding
from shardlang.ops.indexing import held_indices
from shardlang.ops.reductions import wide
from shardlang.ops.stages import along, locally, made_whole, with_cut
from shardlang.plans.collectives import index_along, standard_pieces, with_size
from shardlang.plans.planner import plan
from shardlang.rules.call import Call
from shardlang.rules.signature import Rule
from shardlang.rules.table import TABLE, implements, rule_for
from shardlang.tensor.actions import allocate, move, to_layout
from shardlang.tensor.dispatch import execute, primitive
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta
from shardlang.tensor.replicas import always_varies, from_first_replica
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current, link_to_source

aten = torch.ops.aten
Tensor = torch.Tensor


@rule_for("cumsum.default cumprod.default cummax.default cummin.default logcumsumexp.default")
def _scan_rule(call: Call) -> Rule:
    return along(call, [call.dim()], lambda x, *args, **kwargs: _scanned(call, x))


@attrs.frozen(cache_hash=True)
class _Scan:
    """One cumulative op on a tensor in `layout`. One that runs `backwards` starts at the end of `dim`."""

    name: str
    layout: Layout
    dim: int
    dtype: torch.dtype  # of the result
    backwards: bool

    @property
    def has_indices(self) -> bool:
        return self.name in ("cummax", "cummin")

    @property
    def total_dtype(self) -> torch.dtype:
        """A run's product may overflow though no result does, as after a zero. So it gets the widest type."""
        if self.has_indices or not (self.dtype.is_floating_point or self.dtype.is_complex):
            return self.dtype
        return torch.promote_types(self.dtype, torch.float64) if self.name == "cumprod" else wide(self.dtype)

    @property
    def identity(self) -> float:
        """What comes before the first run."""
        if not self.has_indices:
            return {"cumsum": 0, "cumprod": 1, "logcumsumexp": -math.inf}[self.name]
        low, high = -math.inf, math.inf
        if self.dtype == torch.bool:
            low, high = False, True
        elif not self.dtype.is_floating_point:
            low, high = torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max
        return low if self.name == "cummax" else high

    @functools.cached_property
    def factors(self) -> tuple[Cut, Factor]:
        """The last factor that is split, each piece of which makes a run; and before it, the factors outside that."""
        cut = self.layout.cuts[self.dim]
        last = max(i for i, factor in enumerate(cut) if factor.axes)
        return cut[:last], cut[last]

    def layouts(self, layout: Layout, dtype: torch.dtype) -> list[Layout]:
        return [layout.with_dtype(dtype), *([layout.with_dtype(torch.int64)] if self.has_indices else [])]

    def runs(self, position: int, shard: Tensor) -> list[Tensor]:
        """The shard and any indices, with `dim` as two dimensions: the runs, and their entries in the scan's order."""
        parts = [shard.to(self.dtype).to(self.total_dtype)]
        if self.has_indices:
            indices = held_indices(self.layout.holdings(position)[self.dim], shard.device)
            parts.append(indices.view(-1, *[1] * (shard.ndim - self.dim - 1)).expand(shard.shape))
        parts = [part.unflatten(self.dim, (self.own_runs(position).length, -1)) for part in parts]
        return [part.flip(self.dim + 1) for part in parts] if self.backwards else parts

    def own_runs(self, position: int) -> Holding:
        mesh = self.layout.mesh
        return cutting.holding(self.factors[0], mesh.shape, mesh.coords(position))

    def apply(self, parts: list[Tensor], dim: int) -> list[Tensor]:
        """The op on plain values, whose indices come with them if it returns any."""
        if not self.has_indices:
            options = {} if self.name == "logcumsumexp" else {"dtype": self.total_dtype}
            return [getattr(torch, self.name)(parts[0], dim, **options)]
        values, places = getattr(torch, self.name)(parts[0], dim)
        return [values, parts[1].gather(dim, places)]


def _scanned(call: Call, x: ShardedTensor, backwards: bool = False) -> Any:
    scan = _Scan(_torch.aten_name(call.op), x.sharding, call.dim(), call.results[0].dtype, backwards)
    outer, inner = scan.factors
    by_run = with_cut(scan.layout, scan.dim, (*outer, Factor(x.mesh.count(inner.axes), inner.axes)))
    totals = [made_whole(t, scan.dim) for t in locally(_run_totals, [x], scan.layouts(by_run, scan.total_dtype), scan)]
    results = locally(_scan_runs, [x, *totals], scan.layouts(scan.layout, scan.dtype), scan)
    if always_varies(call):
        results = list(map(from_first_replica, results))
    return tuple(results) if scan.has_indices else results[0]


def _run_totals(position: int, shard: Tensor, scan: _Scan) -> list[Tensor]:
    if not shard.numel():  # nobody reads these
        shape = with_size(tuple(shard.shape), scan.dim, scan.own_runs(position).length)
        return [shard.new_zeros(shape, dtype=kind.dtype) for kind in scan.layouts(scan.layout, scan.total_dtype)]
    return [part.select(scan.dim + 1, -1).clone() for part in scan.apply(scan.runs(position, shard), scan.dim + 1)]


def _scan_runs(position: int, shard: Tensor, *rest: Any) -> list[Tensor]:
    *totals, scan = rest
    if not shard.numel():
        return [shard.new_empty(shard.shape, dtype=kind.dtype) for kind in scan.layouts(scan.layout, scan.dtype)]
    dim, pairs = scan.dim + 1, zip(_carries(position, totals, scan), scan.runs(position, shard), strict=True)
    found = scan.apply([torch.cat([carry.unsqueeze(dim), runs], dim) for carry, runs in pairs], dim)
    found = [part.narrow(dim, 1, part.shape[dim] - 1) for part in found]
    found[0] = found[0].to(scan.dtype)
    return [(part.flip(dim) if scan.backwards else part.clone()).flatten(scan.dim, dim) for part in found]


def _carries(position: int, totals: list[Tensor], scan: _Scan) -> list[Tensor]:
    """For each of a rank's runs, the scan of all that comes before it."""
    mesh, dim, (size, axes) = scan.layout.mesh, scan.dim, scan.factors[1]
    lengths = standard_pieces(size, tuple(mesh.shape[axis] for axis in axes))
    used = [i for i, length in enumerate(lengths) if length]
    before = []
    for total, identity in zip(totals, (scan.identity, 0), strict=False):
        if len(used) < len(lengths):
            pieces = total.unflatten(dim, (-1, len(lengths))).unbind(dim + 1)
            total = torch.stack([pieces[i] for i in used], dim + 1).flatten(dim, dim + 1)
        total = total.flip(dim) if scan.backwards else total
        first = torch.full_like(total.narrow(dim, 0, 1), identity)
        before.append(torch.cat([first, total.narrow(dim, 0, total.shape[dim] - 1)], dim))
    carries = [carry.flip(dim) if scan.backwards else carry for carry in scan.apply(before, dim)]
    own = held_indices(scan.own_runs(position), totals[0].device) * len(used)
    return [carry.index_select(dim, own + used.index(index_along(mesh, axes, position))) for carry in carries]


# PyTorch's gradients of these ops scan backwards by a flip, a scan and a flip, and each flip would send a whole shard.
# So there a flip is *deferred*: its result is a stale write-through copy, which is filled only if something reads it.
# A scan does not read it, but scans its source backwards and defers the flip again. The second flip then cancels.
_SCANNING_NODES = ("CumsumBackward0", "CumprodBackward0", "LogcumsumexpBackward0")


@attrs.frozen
class _FlipInto:
    """Fills `target` with the flip of `origin`."""

    dim: int

    def __call__(self, target: LocalShards, origin: LocalShards) -> None:
        flipped = execute(aten.flip.default, (wrap(origin), [self.dim]), {}, by_rule=True)._local
        move(flipped, plan(flipped.meta.layout, target.meta.layout), into=target)

    def push(self, copy: LocalShards, source: LocalShards) -> None:
        self(source, copy)


def _with_deferred_flip(source: LocalShards, dim: int) -> ShardedTensor:
    """The flip of `source`, which nothing else may write to."""
    copy = link_to_source(allocate(source.meta), source, _FlipInto(dim), _FlipInto(dim).push)
    assert copy.write_through is not None
    copy.write_through.seen -= 1
    return wrap(copy)


def _before_deferred_flip(x: Tensor, dim: int) -> LocalShards | None:
    """The tensor of which `x` is the deferred flip along `dim`, if it is one."""
    if not isinstance(x, ShardedTensor) or (link := x._local.write_through) is None:
        return None
    if link.copy.shards is not x._local.shards or x._local.memory.exposed:  # a view, or open to unseen writes
        return None
    return link.source if link.pull in (_FlipInto(dim), _FlipInto(dim + x.ndim)) else None


@primitive
def _deferred_flip(x: ShardedTensor, dim: int) -> Tensor:
    source = _before_deferred_flip(x, dim)
    local = source or current(x._local)
    meta = dense_meta(local.meta.layout.reduced(), x.device, local.meta.transport)
    copy = move(local, plan(local.meta.layout, meta.layout), meta)
    return wrap(copy) if source else _with_deferred_flip(copy, dim)


def _flip_in_a_gradient(op: Any, x: ShardedTensor, dims: list[int]) -> Any:
    node = _torch.backward_node()
    if node is None or node.name() not in _SCANNING_NODES or len(dims) != 1 or not -x.ndim <= dims[0] < x.ndim:
        return NotImplemented
    layout, dim = x.sharding, dims[0] % x.ndim
    return _deferred_flip(x, dim) if layout.mesh.count(axes_of(layout.cuts[dim])) > 1 else NotImplemented


TABLE.define("flip.default", implementation=_flip_in_a_gradient, reads_autograd=True)


@implements("cumsum.default logcumsumexp.default")
def _scan_of_a_flip(op: Any, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    source = _before_deferred_flip(x, dim)
    call = None if source is None or dtype is not None else _split_scan(op, source.meta, dim)
    if source is None or call is None:
        return NotImplemented
    result = _scanned(call, wrap(source), backwards=True)._local
    if result.meta.layout.pending:
        result = to_layout(result, result.meta.layout.reduced())
    return _with_deferred_flip(result, call.dim())


@functools.lru_cache(maxsize=256)
def _split_scan(op: Any, meta: TensorMeta, dim: int) -> Call | None:
    """The call of `op` on such a tensor, if it is best run with `dim` split."""
    call = Call(op, (meta, dim), {})
    rule = _scan_rule(call)
    return call if axes_of(meta.layout.cuts[dim]) and rule and rule.via else None


def _scatter_in_a_gradient(op: Any, target: Tensor, dim: int, index: Tensor, terms: Tensor) -> Any:
    """The gradient of `cummax` is added into plain zeros. Once those are split too, few terms leave their rank."""
    node = _torch.backward_node()
    if node is None or node.name() not in ("CummaxBackward0", "CumminBackward0") or isinstance(target, ShardedTensor):
        return NotImplemented
    if not isinstance(index, ShardedTensor) or index.shape != target.shape:
        return NotImplemented
    return op(torch.zeros_like(index, dtype=target.dtype) + target, dim, index, terms)


TABLE.define("scatter_add.default", implementation=_scatter_in_a_gradient, reads_autograd=True)
