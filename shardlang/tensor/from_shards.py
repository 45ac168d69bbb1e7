"""Between a sharded tensor and plain pieces of it: `from_local`, `.shards` and `from_shards`.

`from_local` and `.shards` are each other's gradient. `from_shards` takes boxes of any size, held by any rank.
All are linear, so a tangent takes the way of its value, and under `vmap` the batch is one more whole dimension.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch

from shardlang import _torch
from shardlang.core.cuts import Cut, axes_of, spread, whole
from shardlang.core.errors import ShardingError, needs_data
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh, as_sizes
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
from shardlang.tensor.sharded import ShardedTensor, require_shards, wrap
from shardlang.tensor.wrappers import innermost, is_transformed, require_movable, visible_meta
from shardlang.tensor.write_through import refreshed

MAX_BOXES = 1 << 14


def from_local(
    local: torch.Tensor | Sequence[torch.Tensor],
    spec: Spec | str,
    mesh: Mesh,
    shape: Sequence[int] | None = None,
) -> ShardedTensor:
    """The tensor of which `local` is this rank's shard; on a simulated mesh, a list of all shards.

    Contiguous shards of the standard cut are not copied. Those of other sizes are joined in rank order, and cut anew.

    Without `shape`, the ranks tell each other their shards' sizes. With it, they stop doing so once the shards have
    been of the standard cut, so leave it out where the sizes change from call to call.
    """
    transport = checks.transport(mesh)
    if observers.tracing():
        raise needs_data("from_local", ": call it outside the traced function, or use sharded_op")
    shards: list[Any] = list(local) if isinstance(local, list | tuple) else [local]
    if not all(isinstance(s, torch.Tensor) and not isinstance(innermost(s), ShardedTensor) for s in shards):
        raise TypeError("from_local takes a plain tensor, or a list of them on a simulated mesh")
    positions = transport.positions(mesh)
    if len(shards) != len(positions) or not shards:
        raise ShardingError(
            f"from_local got {len(shards)} shards, but this process holds {len(positions)} of {mesh}'s.\n"
            "  A real rank passes its own shard. A simulated mesh takes a list of all, in order of rank."
        )
    require_movable(shards[0])
    joined = _layout(shards, resolve(spec, mesh), mesh, None if shape is None else as_sizes(shape, "shape"), transport)
    return _Assemble.apply(dense_meta(joined.layout, shards[0].device, transport), joined.boxes, *shards)


def from_known_sizes(
    shards: Sequence[torch.Tensor], sizes: dict[int, tuple[int, ...]], spec: Spec, mesh: Mesh
) -> ShardedTensor:
    """As `from_local`, for ranks that all know the `sizes` at each position, and have checked that they form a grid."""
    first = shards[0]
    shape, boxes = _in_rank_order(sizes, Layout((0,) * first.ndim, spec, mesh))
    layout = Layout(shape, spec, mesh, first.dtype)
    is_standard = all(size == layout.local_shape(position) for position, size in sizes.items())
    meta = dense_meta(layout, first.device, checks.transport(mesh))
    return _Assemble.apply(meta, None if is_standard else boxes, *shards)


def to_shards(tensor: ShardedTensor) -> list[torch.Tensor]:
    if tensor._local.meta.transport is NO_DATA:
        require_shards(tensor._local.meta, ".shards")
    if is_transformed(tensor):
        return list(_TakeApart.apply(tensor, None))
    return _shards(tensor)


@attrs.frozen
class _Box:
    """A block of the whole tensor, and the rank that has it. `from_shards` also needs to know what kind of tensor."""

    rank: int
    offsets: Sequence[int]
    sizes: Sequence[int]
    dtype: str = ""
    requires_grad: bool = False
    device: str = ""

    def __str__(self) -> str:
        return f"rank {self.rank}'s box {_span(self.offsets, np.add(self.offsets, self.sizes))}"


class _Joined(NamedTuple):
    """What the ranks' shards make together."""

    layout: Layout
    boxes: list[_Box] | None  # where the shards lie, by mesh position. None if they are the layout's own.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape


def _layout(
    shards: list[torch.Tensor], spec: Spec, mesh: Mesh, shape: tuple[int, ...] | None, transport: Transport
) -> _Joined:
    own: list[Any] = [[list(s.shape), str(s.dtype)] for s in shards]
    what = f'from_local as "{spec}" of shape {shape} on {mesh!r}'
    shape, shared = checks.compare_shards(shards[0], spec, spec.unsized(), mesh, shape, transport, what)
    places = [mesh.positions[rank] for rank in sorted(mesh.ranks)] if shared else transport.positions(mesh)
    known = {position: (tuple(sizes), dtype) for position, (sizes, dtype) in zip(places, shared or own, strict=True)}
    sizes = {position: row[0] for position, row in known.items()}

    def refusal(problem: str, advice: str) -> ShardingError:
        transport.forget(mesh, what)
        given = format_by_rank({mesh.ranks[p]: f"{sizes} {dtype}" for p, (sizes, dtype) in known.items()})
        return ShardingError(f"from_local got shards {problem}\n{given}\n  {advice}")

    if len({(len(sizes), dtype) for sizes, dtype in known.values()}) > 1:
        raise refusal("that differ in dtype or in their number of dimensions", "Give every rank the same.")
    boxes = joined = None
    if len(sizes) == mesh.size:
        joined, boxes = _in_rank_order(sizes, Layout((0,) * shards[0].ndim, spec.unsized(), mesh))
    layout = Layout(joined if shape is None else shape, spec, mesh, shards[0].dtype)  # type: ignore[arg-type]
    if all(sizes[position] == layout.local_shape(position) for position in sizes):
        return _Joined(layout, None)
    problem = f'that are not those of shape {layout.shape} under "{spec}"'
    if boxes is None or joined != layout.shape or any(map(_is_strided, layout.cuts)):
        odd = next(position for position in sizes if sizes[position] != layout.local_shape(position))
        advice = f"Rank {mesh.ranks[odd]} must hold {layout.local_shape(odd)}, as torch.chunk cuts. "
        if boxes is None:
            advice += "The ranks compare sizes only until they fit once: leave out `shape` for sizes that change."
        elif joined != layout.shape:
            advice += f"Joined in rank order they make {joined}."
        else:
            advice += "Strided shards have no order to be joined in: use from_shards."
        raise refusal(problem, advice)
    for position, box in enumerate(boxes):
        if box.sizes != sizes[position]:
            advice = f"Rank {box.rank} must hold {box.sizes}, to line up with the others."
            raise refusal(problem, f"{advice} For boxes that form no grid, use from_shards.")
    transport.forget(mesh, what)  # the next call's sizes may differ
    return _Joined(layout, boxes)


def _in_rank_order(sizes: dict[int, tuple[int, ...]], unsized: Layout) -> tuple[tuple[int, ...], list[_Box]]:
    """The whole shape, and each position's box. Along a dimension, the line of ranks through position 0 decides."""
    mesh, shape = unsized.mesh, []
    spans: list[dict[tuple[int, ...], tuple[int, int]]] = []  # by a rank's coordinates on the dimension's axes
    for dim, axes in enumerate(map(axes_of, unsized.cuts)):
        line = {tuple(coords[axis] for axis in axes): mesh.position(coords) for coords in spread(axes, mesh.shape)}
        lengths = [sizes[line[key]][dim] for key in sorted(line)]
        starts = itertools.accumulate(lengths, initial=0)
        spans.append(dict(zip(sorted(line), zip(starts, lengths, strict=False), strict=True)))
        shape.append(sum(lengths))
    boxes = []
    for position, rank in enumerate(mesh.ranks):
        coords = mesh.coords(position)
        own = [
            span[tuple(coords[axis] for axis in axes_of(cut))] for span, cut in zip(spans, unsized.cuts, strict=True)
        ]
        boxes.append(_Box(rank, tuple(start for start, _ in own), tuple(length for _, length in own)))
    return tuple(shape), boxes


def _is_strided(cut: Cut) -> bool:
    return bool(axes_of(cut[1:]))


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


def _copies(meta: TensorMeta) -> dict[tuple[int, ...], TensorMeta]:
    """The groups of positions that hold the whole tensor once, or one term of it, each as a mesh of its own.

    Only those in which this process has a rank.
    """
    layout, mesh, found = meta.layout, meta.layout.mesh, {}
    shape = [size if axis in layout.split_axes else 1 for axis, size in enumerate(mesh.shape)]
    for group in dict.fromkeys(tuple(sorted(mesh.group(position, layout.split_axes))) for position in meta.positions):
        ranks = [mesh.ranks[position] for position in group]
        part = Mesh(shape, mesh.names, ranks=ranks, device=mesh.device, simulate=mesh.simulate, links=mesh.links)
        found[group] = dense_meta(Layout.of(layout.cuts, part, layout.dtype), meta.device, meta.transport)
    return found


def _rebalanced(shards: Sequence[torch.Tensor], boxes: list[_Box], meta: TensorMeta) -> list[torch.Tensor]:
    """The shards of `meta`, from those that lie in `boxes`. Each copy of the tensor sends only within itself."""
    held = {
        p: s.detach().resolve_conj().resolve_neg().to(meta.device) for p, s in zip(meta.positions, shards, strict=True)
    }
    for group, part in _copies(meta).items():
        own = [position for position in group if position in held]
        tiled = _from_shards([boxes[position] for position in group], part, *(held[position] for position in own))
        held.update(zip(own, tiled._local.shards, strict=True))
    return list(held.values())


def _unbalanced(shards: Sequence[torch.Tensor], boxes: list[_Box], meta: TensorMeta) -> list[torch.Tensor]:
    """The inverse of `_rebalanced`."""
    held = dict(zip(meta.positions, shards, strict=True))
    for group, part in _copies(meta).items():
        own = [position for position in group if position in held]
        tensor = wrap(LocalShards(part, [held[position].contiguous() for position in own]))
        held.update(zip(own, _to_boxes(tensor, [boxes[position] for position in group]), strict=True))
    return list(held.values())


def _batch_first(info: Any, in_dims: Sequence[int | None], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For a rule of `vmap`: each tensor with the batch as its first dimension. One that is given twice stays one."""
    moved = {}
    for tensor, dim in zip(tensors, in_dims, strict=True):
        moved[id(tensor)] = tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return [moved[id(tensor)] for tensor in tensors]


def _batched_meta(size: int, meta: TensorMeta) -> TensorMeta:
    return dense_meta(meta.layout.with_cuts((whole(size), *meta.layout.cuts)), meta.device, meta.transport)


def _batched_boxes(size: int, boxes: list[_Box] | None) -> list[_Box] | None:
    return boxes and [attrs.evolve(box, offsets=(0, *box.offsets), sizes=(size, *box.sizes)) for box in boxes]


def _with_whole_batch(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """For a rule of `vmap`: a sharded tensor with the batch as its first dimension, and not split."""
    tensor = tensor.movedim(dim, 0)
    meta = _meta_of(tensor)
    axes = axes_of(meta.layout.cuts[0])
    return redistribute(tensor, meta.with_layout(meta.layout.without(axes))) if axes else tensor


def _meta_of(tensor: torch.Tensor) -> TensorMeta:
    visible = visible_meta(tensor)
    assert visible is not None
    return visible.meta


class _Assemble(torch.autograd.Function):
    @staticmethod
    def forward(meta: TensorMeta, boxes: list[_Box] | None, *shards: torch.Tensor) -> ShardedTensor:
        return _from_local(shards if boxes is None else _rebalanced(shards, boxes, meta), meta)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        meta, ctx.boxes, *shards = inputs
        # One tensor that stands for several replicas gets its gradient once.
        mesh, replicas = meta.layout.mesh, meta.layout.replica_axes
        keys = [(id(shard), mesh.group(p, replicas)) for shard, p in zip(shards, meta.positions, strict=True)]
        ctx.meta, ctx.counts = meta, [keys.index(key) == i for i, key in enumerate(keys)]
        if meta.layout.reduction != "sum":
            ctx.save_for_backward(*shards)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        meta, boxes = ctx.meta, ctx.boxes
        if meta.layout.reduction == "sum":
            shares = _TakeApart.apply(redistribute(grad, meta.with_layout(meta.layout.reduced())), boxes)
        elif _torch.in_transform() or _torch.is_wrapper(ctx.saved_tensors[0]):
            raise _not_linear(meta)
        else:
            shares = _extreme_shares(_Assemble.forward(meta, boxes, *ctx.saved_tensors), grad)
            shares = shares if boxes is None else _unbalanced(shares, boxes, meta)
        return None, None, *(share if counts else None for share, counts in zip(shares, ctx.counts, strict=True))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> ShardedTensor:
        if ctx.meta.layout.reduction != "sum":
            raise _not_linear(ctx.meta)
        return _Assemble.apply(ctx.meta, ctx.boxes, *tangents[2:])

    @staticmethod
    def vmap(info: Any, in_dims: tuple, meta: TensorMeta, boxes: list[_Box] | None, *shards: torch.Tensor) -> Any:
        size, batched = info.batch_size, _batch_first(info, in_dims[2:], shards)
        return _Assemble.apply(_batched_meta(size, meta), _batched_boxes(size, boxes), *batched), 0


def _not_linear(meta: TensorMeta) -> ShardingError:
    return ShardingError(
        f"from_local with a pending {meta.layout.reduction} has a gradient only in backward(), and no tangent.\n"
        f"  Give the terms a split dimension of their own, and reduce that with a{meta.layout.reduction}."
    )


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
    def forward(tensor: ShardedTensor, boxes: list[_Box] | None) -> tuple[torch.Tensor, ...]:
        shards = _shards(tensor)
        return tuple(shards if boxes is None else _unbalanced(shards, boxes, tensor._local.meta))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, outputs: Any) -> None:
        ctx.meta, ctx.boxes = _meta_of(inputs[0]), inputs[1]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        if ctx.meta.layout.pending:
            raise ShardingError("the terms of a pending reduction have no tangents of their own: reshard it first")
        return _TakeApart.apply(redistribute(tangents[0], ctx.meta), ctx.boxes)

    @staticmethod
    def vmap(info: Any, in_dims: tuple, tensor: torch.Tensor, boxes: list[_Box] | None) -> Any:
        return _TakeApart.apply(_with_whole_batch(tensor, in_dims[0]), _batched_boxes(info.batch_size, boxes)), 0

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
        return _Assemble.apply(dense_meta(layout, ctx.meta.device, ctx.meta.transport), ctx.boxes, *grads), None


def _offsets(offsets: Any) -> tuple[int, ...]:
    return as_sizes(offsets, "a shard's offsets")


@attrs.frozen(eq=False)
class Shard:
    """A plain tensor, and where its first element lies in the whole one."""

    tensor: torch.Tensor = attrs.field(validator=attrs.validators.instance_of(torch.Tensor))
    offsets: tuple[int, ...] = attrs.field(converter=_offsets)


def from_shards(shards: Iterable[Shard], shape: Sequence[int], spec: Spec | str, mesh: Mesh) -> ShardedTensor:
    """The tensor of `shape` that the ranks' boxes tile. A rank passes any number of them. Differentiable."""
    shards, transport = list(shards), checks.transport(mesh)
    if not all(isinstance(s, Shard) and not isinstance(innermost(s.tensor), ShardedTensor) for s in shards):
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


@primitive
def _to_boxes(tensor: ShardedTensor, boxes: list[_Box]) -> list[torch.Tensor]:
    """The inverse of `_from_shards`: the parts of `tensor` in this process's boxes."""
    local, jobs = tensor._local, []
    for box in boxes:
        target = _alone(box, local.meta)
        jobs.append((local, _window(local.meta, target, box.offsets), target))
    return [shard for part in start(jobs, explicit=True)() for shard in part.shards]


class _Tile(torch.autograd.Function):
    @staticmethod
    def forward(boxes: list[_Box], meta: TensorMeta, joiner: torch.Tensor, *tensors: torch.Tensor) -> ShardedTensor:
        return _from_shards(boxes, meta, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.boxes, ctx.meta = inputs[:2]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None, None, None, *_Untile.apply(redistribute(grad, ctx.meta), ctx.boxes)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> ShardedTensor:
        return _Tile.apply(ctx.boxes, ctx.meta, *tangents[2:])

    @staticmethod
    def vmap(info: Any, in_dims: tuple, boxes: list[_Box], meta: TensorMeta, *tensors: torch.Tensor) -> Any:
        size, batched = info.batch_size, _batch_first(info, in_dims[2:], tensors)
        return _Tile.apply(_batched_boxes(size, boxes), _batched_meta(size, meta), *batched), 0


class _Untile(torch.autograd.Function):
    """The gradient of `_Tile`."""

    @staticmethod
    def forward(tensor: ShardedTensor, boxes: list[_Box]) -> tuple[torch.Tensor, ...]:
        return tuple(_to_boxes(tensor, boxes))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, outputs: Any) -> None:
        ctx.meta, ctx.boxes = _meta_of(inputs[0]), inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return _Tile.apply(ctx.boxes, ctx.meta, torch.empty(0), *grads), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _Untile.apply(redistribute(tangents[0], ctx.meta), ctx.boxes)

    @staticmethod
    def vmap(info: Any, in_dims: tuple, tensor: torch.Tensor, boxes: list[_Box]) -> Any:
        return _Untile.apply(_with_whole_batch(tensor, in_dims[0]), _batched_boxes(info.batch_size, boxes)), 0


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
