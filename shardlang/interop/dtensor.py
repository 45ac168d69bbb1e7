"""Conversions to and from PyTorch's DTensor and DeviceMesh, on real ranks."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from shardlang.core.cuts import Cut, Factor, axes_of
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.notation import REDUCTIONS
from shardlang.runtime.distributed import Distributed
from shardlang.runtime.job import current, device, transport_for
from shardlang.tensor import checks
from shardlang.tensor.local_shards import LocalShards, dense_meta, in_order
from shardlang.tensor.placing import shard
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import refreshed


def to_device_mesh(mesh: Mesh) -> DeviceMesh:
    """Every rank of the job must call it, as it makes process groups the first time."""
    if not isinstance(transport_for(mesh), Distributed):
        raise ShardingError(f"{mesh} is simulated, and DTensor needs real ranks: run under torchrun or launch")
    known = current().owned(_DeviceMeshes)
    if mesh not in known:
        ranks = torch.tensor(mesh.ranks).view(mesh.shape)
        known[mesh] = DeviceMesh(device(mesh).type, ranks, mesh_dim_names=mesh.names)
    return known[mesh]


def from_device_mesh(device_mesh: DeviceMesh) -> Mesh:
    if not isinstance(device_mesh, DeviceMesh):
        raise TypeError(f"from_device_mesh takes a DeviceMesh, not {type(device_mesh).__name__}")
    ranks = device_mesh.mesh.flatten().tolist()
    make = functools.partial(Mesh, device_mesh.shape, device_mesh.mesh_dim_names)
    if ranks != list(range(dist.get_world_size())):
        make = functools.partial(make, ranks=ranks)
    mesh = make() if device(make()).type == device_mesh.device_type else make(device=device_mesh.device_type)
    current().owned(_DeviceMeshes)[mesh] = device_mesh
    return mesh


def to_dtensor(x: ShardedTensor) -> DTensor:
    """Differentiable. It shares `x`'s memory, unless the spec is one that DTensor lacks, such as `S10`."""
    if not isinstance(x, ShardedTensor):
        raise TypeError(f"to_dtensor takes a ShardedTensor, not {type(x).__name__}")
    layout, mesh = x.sharding, x.mesh
    if list(mesh.ranks) != sorted(mesh.ranks):  # DTensor's collectives take a group's ranks in ascending order
        mesh = Mesh(mesh.shape, mesh.names, ranks=sorted(mesh.ranks), device=mesh.device, simulate=mesh.simulate)
    to_device_mesh(mesh)
    cuts = [(Factor(size, tuple(sorted(axes_of(cut)))),) for size, cut in zip(layout.shape, layout.cuts, strict=True)]
    nearest = Layout.of(cuts, mesh, x.dtype, layout.pending, layout.reduction)
    return _ToDTensor.apply(x if nearest == layout else shard(x, nearest.spec, mesh))


def from_dtensor(d: DTensor) -> ShardedTensor:
    """Differentiable. It shares `d`'s memory, unless a placement is one that specs lack, such as a pending mean."""
    if not isinstance(d, DTensor):
        raise TypeError(f"from_dtensor takes a DTensor, not {type(d).__name__}")
    if _layout_of(d) is None:
        sums = [p if type(p) is Partial and p.reduce_op == "sum" else Replicate() for p in d.placements]
        d = d.redistribute(placements=[p if type(p) is Shard else q for p, q in zip(d.placements, sums, strict=True)])
    return _FromDTensor.apply(d)


class _DeviceMeshes(dict[Mesh, DeviceMesh]):
    """The `DeviceMesh` of each mesh that has been converted. The job's transport owns it."""


def _layout_of(d: DTensor) -> Layout | None:
    mesh, placements = from_device_mesh(d.device_mesh), list(enumerate(d.placements))
    pending = {axis: p for axis, p in placements if isinstance(p, Partial)}
    kinds = {p.reduce_op if type(p) is Partial else None for p in pending.values()} or {"sum"}
    splits = [
        [(axis, p) for axis, p in placements if getattr(p, "dim", None) in (dim, dim - d.ndim)] for dim in range(d.ndim)
    ]
    cuts: list[Any] = [_cut_of(size, along, mesh) for size, along in zip(d.shape, splits, strict=True)]
    if None in cuts or len(kinds) > 1 or not kinds <= set(REDUCTIONS):
        return None
    return Layout.of(cuts, mesh, d.dtype, pending, str(kinds.pop()))


def _cut_of(size: int, splits: list[tuple[int, Any]], mesh: Mesh) -> Cut | None:
    """A strided shard, as FSDP2 puts before a tensor-parallel one, is a factor or the minor of two axes."""
    axes = tuple(axis for axis, _ in splits)
    first, *rest = [getattr(placement, "split_factor", 1) for _, placement in splits] or [1]
    if first == 1 and set(rest) <= {1}:
        return (Factor(size, axes),)
    if size % (first * mesh.shape[axes[0]]) or set(rest) - {1} or mesh.count(axes[1:]) not in (1, first):
        return None
    return Factor(first, axes[1:]), Factor(size // first, axes[:1])


class _ToDTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor) -> DTensor:
        layout, shards = x.sharding, refreshed(x._local).shards
        dims = {axis: dim for dim, cut in enumerate(layout.cuts) for axis in axes_of(cut)}
        others = [Partial(layout.reduction) if axis in layout.pending else Replicate() for axis in range(x.mesh.ndim)]
        placements = [Shard(dims[axis]) if axis in dims else other for axis, other in enumerate(others)]
        local = shards[0].detach() if shards else torch.empty(0, dtype=x.dtype, device=x.device)
        return DTensor.from_local(local, to_device_mesh(x.mesh), placements, shape=x.shape, stride=x.stride())

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> ShardedTensor:
        return from_dtensor(grad)


class _FromDTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, d: DTensor) -> ShardedTensor:
        layout, local = _layout_of(d), d.to_local().detach()
        assert layout is not None
        local = local.wait() if hasattr(local, "wait") else local
        meta = dense_meta(layout, local.device, checks.transport(layout.mesh), d.stride())
        if meta.positions and local.shape != meta.local_shapes[0]:
            raise ShardingError(
                f"this DTensor's shard has shape {tuple(local.shape)}, "
                f"where its placements give {meta.local_shapes[0]}: use from_shards"
            )
        return wrap(LocalShards(meta, [in_order(local, stride) for stride in meta.local_strides]))

    @staticmethod
    def backward(ctx: Any, grad: ShardedTensor) -> DTensor:
        return to_dtensor(grad)
