"""Between a sharded tensor and plain pieces of it: `from_local`, `.shards` and `from_shards`.

`from_local` and `.shards` are each other's gradient. `from_shards` takes boxes of any size, held by any rank.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch

from shardlang import _torch
from shardlang.core.cuts import axes_of, spread
from shardlang.core.errors import ShardingError, needs_data
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh, as_sizes
from shardlang.core.notation import Part
from shardlang.core.spec import Spec, resolve
from shardlang.plans.steps import Exchange, Plan
from shardlang.runtime import job
from shardlang.runtime.collective_log import format_by_rank
from shardlang.runtime.devices import resolved
from shardlang.runtime.transport import NO_DATA, Transport
from shardlang.tensor import checks, history, observers
from shardlang.tensor.actions import allocate, start
from shardlang.tensor.dispatch import primitive
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta, in_order
from shardlang.tensor.placing import redistribute
from shardlang.tensor.sharded import ShardedTensor, is_differentiated, require_shards, wrap
from shardlang.tensor.write_through import refreshed

MAX_BOXES = 1 << 14


def from_local(
    local: torch.Tensor | Sequence[torch.Tensor],
    spec: Spec | str,
    mesh: Mesh,
    shape: Sequence[int] | None = None,
) -> ShardedTensor:
    """The tensor of which `local` is this rank's shard; on a simulated mesh, a list of all shards.

    Without `shape`, the ranks tell each other their shards' shapes. Contiguous shards are not copied.
    """
    transport = checks.transport(mesh)
    if observers.tracing():
        raise needs_data("from_local", ": call it outside the traced function, or use sharded_op")
    shards: list[Any] = list(local) if isinstance(local, list | tuple) else [local]
    if not all(isinstance(s, torch.Tensor) and not isinstance(s, ShardedTensor) for s in shards):
        raise TypeError("from_local takes a plain tensor, or a list of them on a simulated mesh")
    positions = transport.positions(mesh)
    if len(shards) != len(positions) or not shards:
        raise ShardingError(
            f"from_local got {len(shards)} shards, but this process holds {len(positions)} of {mesh}'s.\n"
            "  A real rank passes its own shard. A simulated mesh takes a list of all, in order of rank."
        )
    layout = _layout(shards, resolve(spec, mesh), mesh, None if shape is None else as_sizes(shape, "shape"), transport)
    return _Assemble.apply(dense_meta(layout, shards[0].device, transport), *shards)


def to_shards(tensor: ShardedTensor) -> list[torch.Tensor]:
    if tensor._local.meta.transport is NO_DATA:
        require_shards(tensor._local.meta, ".shards")
    if is_differentiated(tensor):
        return list(_TakeApart.apply(tensor))
    return _shards(tensor)


def _layout(
    shards: list[torch.Tensor], spec: Spec, mesh: Mesh, shape: tuple[int, ...] | None, transport: Transport
) -> Layout:
    own: list[Any] = [[list(s.shape), str(s.dtype)] for s in shards]
    what = f'from_local as "{spec}" of shape {shape} on {mesh!r}'
    shape, shared = checks.compare_shards(shards[0], spec, _unsized(spec), mesh, shape, transport, what)
    places = [mesh.positions[rank] for rank in sorted(mesh.ranks)] if shared else transport.positions(mesh)
    known = {position: (tuple(sizes), dtype) for position, (sizes, dtype) in zip(places, shared or own, strict=True)}

    def refusal(problem: str, advice: str) -> ShardingError:
        transport.forget(mesh, what)
        given = format_by_rank({mesh.ranks[p]: f"{sizes} {dtype}" for p, (sizes, dtype) in known.items()})
        return ShardingError(f"from_local got shards {problem}\n{given}\n  {advice}")

    if len({(len(sizes), dtype) for sizes, dtype in known.values()}) > 1:
        raise refusal("that differ in dtype or in their number of dimensions", "Give every rank the same.")
    if shape is None:
        cuts = Layout((0,) * shards[0].ndim, _unsized(spec), mesh).cuts
        along = [[mesh.position(coords) for coords in spread(axes_of(cut), mesh.shape)] for cut in cuts]
        shape = tuple(sum(known[p][0][dim] for p in positions) for dim, positions in enumerate(along))
    layout = Layout(shape, spec, mesh, shards[0].dtype)
    for position, (sizes, _) in known.items():
        if sizes != layout.local_shape(position):
            need = f"Rank {mesh.ranks[position]} must hold {layout.local_shape(position)}, as torch.chunk cuts."
            raise refusal(
                f'that are not those of shape {shape} under "{spec}"',
                f"{need} For other cuts, use from_shards.",
            )
    return layout


def _unsized(spec: Spec) -> Spec:
    """The spec with the same axes on each dimension, and no factor sizes."""
    merged = [e if isinstance(e, EllipsisType) else (Part(None, sum((p.axes for p in e), ())),) for e in spec.dims]
    return Spec(tuple(merged))


@primitive
def _from_local(shards: Sequence[torch.Tensor], meta: TensorMeta) -> ShardedTensor:
    seen, own = set(), []
    for shard, stride in zip(shards, meta.local_strides, strict=True):
        shard = in_order(shard.detach().resolve_conj().resolve_neg().to(meta.device), stride)
        start = _torch.storage_id(shard), shard.storage_offset()
        own.append(shard.clone() if start in seen else shard)  # replicas are written to one by one
        seen.add(start)
    local = LocalShards(meta, own)
    local.memory.history = history.of_new_data(meta)
    local.exposed()
    return wrap(local)


def _shards(tensor: ShardedTensor) -> list[torch.Tensor]:
    return [shard.detach() for shard in refreshed(tensor._local).exposed()]


class _Assemble(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, meta: TensorMeta, *shards: torch.Tensor) -> ShardedTensor:
        result = _from_local(shards, meta)
        # One tensor that stands for several replicas gets its gradient once.
        mesh, replicas = meta.layout.mesh, meta.layout.replica_axes
        keys = [(id(shard), mesh.group(p, replicas)) for shard, p in zip(shards, meta.positions, strict=True)]
        ctx.meta, ctx.counts = meta, [keys.index(key) == i for i, key in enumerate(keys)]
        if meta.layout.reduction != "sum":
            ctx.save_for_backward(*shards)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        meta = ctx.meta
        reduced = meta.with_layout(meta.layout.reduced())
        if meta.layout.reduction == "sum":
            shares = _TakeApart.apply(redistribute(grad, reduced))
        else:
            shares = _extreme_shares(_from_local(ctx.saved_tensors, meta), grad)
        return None, *(share if counts else None for share, counts in zip(shares, ctx.counts, strict=True))


def _extreme_shares(pending: ShardedTensor, grad: torch.Tensor) -> list[torch.Tensor]:
    """Each rank's gradient for its term of a pending max or min: the ranks that attain it share it."""
    meta, layout = pending._local.meta, pending.sharding
    reduced = meta.with_layout(layout.reduced())
    pairs = zip(_shards(pending), _shards(redistribute(pending.detach(), reduced)), strict=True)
    hits = [(term == best).to(grad.dtype) for term, best in pairs]
    ties = _from_local(hits, meta.with_layout(layout.with_pending(layout.pending)))
    return [
        hit * share for hit, share in zip(hits, _shards(redistribute(grad / ties.clamp(min=1), reduced)), strict=True)
    ]


class _TakeApart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> tuple[torch.Tensor, ...]:
        ctx.meta = tensor._local.meta
        return tuple(_shards(tensor))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        layout = ctx.meta.layout
        if layout.replica_axes:
            raise ShardingError(
                f'a gradient reached the shards of a tensor whose spec "{layout.spec}" replicates it over mesh axis '
                f"{layout.mesh.label(layout.replica_axes[0])}.\n  It could be a copy of the whole gradient or one "
                "rank's share. Write the local function as a sharded_op, whose signature says which."
            )
        # Each term of a sum has the sum's gradient; the terms of a max share its gradient.
        layout = layout.with_pending(() if layout.reduction == "sum" else layout.pending)
        return _Assemble.apply(dense_meta(layout, ctx.meta.device, ctx.meta.transport), *grads)


def _offsets(offsets: Any) -> tuple[int, ...]:
    return as_sizes(offsets, "a shard's offsets")


@attrs.frozen(eq=False)
class Shard:
    """A plain tensor, and where its first element lies in the whole one."""

    tensor: torch.Tensor = attrs.field(validator=attrs.validators.instance_of(torch.Tensor))
    offsets: tuple[int, ...] = attrs.field(converter=_offsets)


class _Box(NamedTuple):
    rank: int
    offsets: Sequence[int]
    sizes: Sequence[int]
    dtype: str
    requires_grad: bool
    device: str

    def __str__(self) -> str:
        return f"rank {self.rank}'s box {_span(self.offsets, np.add(self.offsets, self.sizes))}"


def from_shards(shards: Iterable[Shard], shape: Sequence[int], spec: Spec | str, mesh: Mesh) -> ShardedTensor:
    """The tensor of `shape` that the ranks' boxes tile. A rank passes any number of them. Differentiable."""
    shards, transport = list(shards), checks.transport(mesh)
    if not all(isinstance(s, Shard) and not isinstance(s.tensor, ShardedTensor) for s in shards):
        raise TypeError("from_shards takes a list of Shard(tensor, offsets), with plain tensors")
    layout = Layout(shape, spec, mesh)
    own = list(map(_described, shards))
    shared = transport.share(mesh, f"from_shards as {layout!r}", lambda: own) or [own]
    boxes = [_Box(rank, *row) for rank, rows in zip(sorted(mesh.ranks), shared, strict=False) for row in rows]
    _check_tiling(boxes, layout.shape)
    dtype = getattr(torch, boxes[0].dtype.removeprefix("torch.")) if boxes else torch.get_default_dtype()
    device = transport.device(mesh) or (torch.device(boxes[0].device) if boxes else job.device(mesh))
    if shards and shards[0].tensor.device.type == device.type and transport.device(mesh) is None:
        device = shards[0].tensor.device
    meta = dense_meta(layout.with_dtype(dtype), resolved(device), transport)
    # A rank with no box of its own must still take part in the backward pass.
    joiner = torch.empty(0, requires_grad=any(box.requires_grad for box in boxes))
    tensors = (shard.tensor.to(meta.device).resolve_conj().resolve_neg() for shard in shards)
    tiled = _Tile.apply(boxes, meta.with_layout(meta.layout.reduced()), joiner, *tensors)
    return redistribute(tiled, meta) if layout.pending else tiled


def _described(shard: Shard) -> list[Any]:
    """The fields of its `_Box`, less the rank."""
    tensor = shard.tensor
    return [shard.offsets, tensor.shape, str(tensor.dtype), tensor.requires_grad, tensor.device.type]


def _alone(box: _Box, meta: TensorMeta) -> TensorMeta:
    layout = Layout.whole(box.sizes, Mesh(1, ranks=[box.rank]), meta.dtype)
    return dense_meta(layout, meta.device, meta.transport)


def _window(src: TensorMeta, dst: TensorMeta, shift: Iterable[int]) -> Plan:
    axes = tuple(range(dst.layout.mesh.ndim))
    return Plan(src.layout, dst.layout, (Exchange(src.layout, dst.layout, axes, tuple(shift)),))


@primitive
def _from_shards(boxes: list[_Box], meta: TensorMeta, *tensors: torch.Tensor) -> ShardedTensor:
    result, own, jobs = allocate(meta), iter(tensors), []
    for box in boxes:
        source = _alone(box, meta)
        local = LocalShards(source, [next(own) for _ in source.positions])
        jobs.append((local, _window(source, meta, (-offset for offset in box.offsets)), result))
    if jobs:
        start(jobs, explicit=True)()
    return wrap(result)


class _Tile(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, boxes: list[_Box], meta: TensorMeta, joiner: torch.Tensor, *tensors: torch.Tensor
    ) -> ShardedTensor:
        ctx.boxes, ctx.meta = boxes, meta
        return _from_shards(boxes, meta, *tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        local, targets = redistribute(grad, ctx.meta)._local, [_alone(box, ctx.meta) for box in ctx.boxes]
        jobs = [(local, _window(ctx.meta, t, box.offsets), t) for box, t in zip(ctx.boxes, targets, strict=True)]
        return None, None, None, *(shard for part in start(jobs, explicit=True)() for shard in part.shards)


def _span(low: Iterable[int], high: Iterable[int]) -> str:
    return "[" + ", ".join(f"{a}:{b}" for a, b in zip(low, high, strict=True)) + "]"


def _check_tiling(boxes: list[_Box], shape: tuple[int, ...]) -> None:
    advice = f"The boxes must cover shape {shape} exactly once."
    if len(boxes) > MAX_BOXES:
        raise ShardingError(f"from_shards takes at most {MAX_BOXES:,} boxes, not {len(boxes):,}: join neighbours first")
    for box in boxes:
        if not len(box.offsets) == len(box.sizes) == len(shape):
            raise ShardingError(
                f"rank {box.rank} has a box of shape {tuple(box.sizes)} at {tuple(box.offsets)}: "
                f"give each one a size and an offset for every dimension of {shape}"
            )
        if not all(0 <= at <= n - size for at, size, n in zip(box.offsets, box.sizes, shape, strict=True)):
            raise ShardingError(f"{box} reaches outside the tensor. {advice}")
        if box.dtype != boxes[0].dtype:
            raise ShardingError(f"{box} is {box.dtype}, and {boxes[0]} is {boxes[0].dtype}: give all one dtype")
    lows = np.array([box.offsets for box in boxes], dtype=np.int64).reshape(len(boxes), len(shape))
    highs = lows + np.array([box.sizes for box in boxes], dtype=np.int64).reshape(lows.shape)

    def shares(low: Any, high: Any, count: int) -> np.ndarray:
        """How many elements of that region each of the first `count` boxes has."""
        return (np.minimum(highs[:count], high) - np.maximum(lows[:count], low)).clip(0).prod(axis=1)

    for i, box in enumerate(boxes):
        for j in shares(lows[i], highs[i], i).nonzero()[0].tolist():
            both = _span(np.maximum(lows[i], lows[j]), np.minimum(highs[i], highs[j]))
            raise ShardingError(f"{boxes[j]} and {box} overlap in {both}. {advice}")
    low, high = np.zeros(len(shape), dtype=np.int64), np.array(shape, dtype=np.int64)
    if shares(low, high, len(boxes)).sum() == math.prod(shape):
        return
    while (inside := shares(low, high, len(boxes))).any():  # cut at a box's edge, and keep a side with a gap
        i = int(inside.argmax())
        dim, edge = next((d, e) for d in range(len(shape)) for e in (lows[i, d], highs[i, d]) if low[d] < e < high[d])
        middle = np.where(np.arange(len(shape)) == dim, edge, high)
        if shares(low, middle, len(boxes)).sum() < (middle - low).prod():
            high = middle
        else:
            low[dim] = edge
    raise ShardingError(f"the boxes leave a gap: none covers {_span(low, high)}. {advice}")
