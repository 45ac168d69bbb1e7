"""`shard` and `full`: the moves that the user asks for, and their gradients."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec, resolve
from shardlang.plans.planner import plan
from shardlang.runtime import job
from shardlang.runtime.devices import resolved
from shardlang.runtime.transport import NO_DATA, SIMULATED, Transport
from shardlang.tensor import checks, history, observers, padding
from shardlang.tensor.actions import move
from shardlang.tensor.dispatch import primitive
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta, meta_of
from shardlang.tensor.sharded import ShardedTensor, is_differentiated, replicated_shards, require_shards, wrap
from shardlang.tensor.write_through import current, write_through_copy


def shard(tensor: torch.Tensor, spec: Spec | str, mesh: Mesh, *, source: int | None = None) -> ShardedTensor:
    """`tensor`, laid out on `mesh` under `spec`, in new memory. Differentiable.

    Every rank passes the same tensor and keeps a copy of its own part. With `source`, that rank's
    data is sent, and the others' tensors give only the shape and dtype. A sharded tensor is resharded.
    """
    meta = meta_for(tensor, spec, mesh, source)
    if not isinstance(tensor, ShardedTensor) and source is None and not _torch.is_faking():
        checks.same_data({"the tensor": (tensor, meta.layout)}, meta.transport, once=True)
    return redistribute(tensor, meta, source)


def meta_for(tensor: torch.Tensor, spec: Spec | str, mesh: Mesh, source: int | None = None) -> TensorMeta:
    """The meta that `shard` gives its result. Raises whatever `shard` would refuse."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"shard takes a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ShardingError("only dense tensors can be sharded: call to_dense() or dequantize() first")
    transport, device = checks.transport(mesh), tensor.device
    asked = (tensor.shape, tensor.stride(), tensor.dtype, resolve(spec, mesh), mesh)
    if source is not None and (isinstance(tensor, ShardedTensor) or source not in mesh.positions):
        raise ShardingError(f"source={source} must be a rank of {mesh!r} that has the whole, plain tensor")
    own = tensor._local.meta.transport if isinstance(tensor, ShardedTensor) else transport
    if own is not transport and own is not NO_DATA:
        raise ShardingError("a tensor cannot move between a simulated and a real mesh: shard its full()")
    if isinstance(tensor, ShardedTensor) and (tensor.mesh == mesh or (own is NO_DATA and not observers.tracing())):
        return _meta(*asked, device, own)
    if source is not None and transport is not SIMULATED:  # the ranks' tensors may be on different devices
        device = job.device(mesh)
    elif device.type != "meta" or source is not None:
        device = transport.device(mesh) or device
    return _meta(*asked, resolved(device), own)


@functools.lru_cache(maxsize=4096)
def _meta(
    shape: tuple[int, ...],
    like: tuple[int, ...],
    dtype: torch.dtype,
    spec: Spec,
    mesh: Mesh,
    device: torch.device,
    transport: Transport,
) -> TensorMeta:
    return dense_meta(Layout(shape, spec, mesh, dtype), device, transport, like)


def redistribute(tensor: torch.Tensor, meta: TensorMeta, source: int | None = None) -> ShardedTensor:
    """`tensor` in `meta`, unchecked."""
    move_it = _Redistribute.apply if is_differentiated(tensor) else reshard
    return padding.carry(tensor, move_it(padding.bare(tensor).resolve_conj().resolve_neg(), meta, source))


def full(tensor: ShardedTensor) -> torch.Tensor:
    gather_it = _Full.apply if is_differentiated(tensor) else gather
    return padding.carry(tensor, gather_it(tensor))


@primitive
def reshard(tensor: torch.Tensor, meta: TensorMeta, source: int | None) -> ShardedTensor:
    local = current(tensor._local) if isinstance(tensor, ShardedTensor) else _plain(tensor, meta, source)
    return wrap(_moved(local, meta))


@primitive
def gather(tensor: ShardedTensor) -> torch.Tensor:
    meta = tensor._local.meta
    if meta.transport is not NO_DATA:
        require_shards(meta, "full()")
    local, whole = current(tensor._local), meta.layout.gathered()
    about_to_read(local)
    result = _moved(local, dense_meta(whole, meta.device, meta.transport, meta.stride))
    return result.shards[0] if result.shards else _stand_in(result)


def about_to_read(local: LocalShards) -> None:
    """If the whole value has to be sent, have the ranks make sure that they all mean this tensor."""
    layout = local.meta.layout
    if plan(layout, layout.gathered()).communicates and local.meta.device.type != "meta":
        local.meta.transport.check_next(layout.mesh)


def _stand_in(local: LocalShards) -> torch.Tensor:
    """The plain tensor of a run without data: fake under a `FakeTensorMode`, which such a run needs."""
    meta = local.meta
    if not _torch.is_faking():
        require_shards(meta, "full()")
    tensor = torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=meta.device)
    for observer in observers.active():
        observer.became_plain(local, tensor)
    return tensor


def _moved(local: LocalShards, meta: TensorMeta) -> LocalShards:
    layout = local.meta.layout
    if layout.pending and layout.reduced() == meta.layout:
        local = write_through_copy(local, plan(layout, meta.layout))  # so that its other uses do not reduce it again
    return move(local, plan(local.meta.layout, meta.layout), meta, explicit=True)


def _plain(tensor: torch.Tensor, meta: TensorMeta, source: int | None) -> LocalShards:
    mesh, transport = meta.layout.mesh, meta.transport
    if source is not None:
        mesh = Mesh(1, ranks=[source])
        tensor = tensor.to(meta.device) if transport.positions(mesh) else tensor
    whole = Layout.whole(tensor.shape, mesh, tensor.dtype)
    local = replicated_shards(tensor, meta_of(whole, tensor.stride(), tensor.device, transport))
    local.memory.history = history.of_new_data(meta)
    return local


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(tensor: torch.Tensor, meta: TensorMeta, source: int | None) -> ShardedTensor:
        return reshard(tensor, meta, source)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        tensor, ctx.target, ctx.source = inputs
        ctx.meta, ctx.device = tensor._local.meta if isinstance(tensor, ShardedTensor) else None, tensor.device

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if ctx.meta is None:
            return (full(grad) if isinstance(grad, ShardedTensor) else grad).to(ctx.device), None, None
        return _as_gradient_of(ctx.meta, grad), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> ShardedTensor:
        return redistribute(tangents[0], ctx.target, ctx.source)


class _Full(torch.autograd.Function):
    @staticmethod
    def forward(tensor: ShardedTensor) -> torch.Tensor:
        return gather(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.meta = inputs[0]._local.meta

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _as_gradient_of(ctx.meta, grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        return full(tangents[0]) if isinstance(tangents[0], ShardedTensor) else tangents[0]


def _as_gradient_of(meta: TensorMeta, grad: torch.Tensor) -> ShardedTensor:
    """`grad`, cut as `meta` is. A sum that is pending over other axes is left for whoever needs it."""
    layout, transport = meta.layout.reduced(), meta.transport
    if isinstance(grad, ShardedTensor):
        transport = NO_DATA if grad._local.meta.transport is NO_DATA else transport
        if grad.mesh == layout.mesh:
            layout = layout.with_pending(set(grad.sharding.pending) - set(layout.split_axes), grad.sharding.reduction)
    return redistribute(grad, dense_meta(layout, meta.device, transport, meta.stride))
