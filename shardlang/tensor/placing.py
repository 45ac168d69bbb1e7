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
from shardlang.runtime.transport import DRY, SIMULATED, Transport
from shardlang.tensor import checks, padding, watch
from shardlang.tensor.actions import move
from shardlang.tensor.held import Form, Held, dense_form, form_of
from shardlang.tensor.mirrors import current, mirror
from shardlang.tensor.primitive import primitive
from shardlang.tensor.sharded import ShardedTensor, lend, require_shards, wrap


def shard(tensor: torch.Tensor, spec: Spec | str, mesh: Mesh, *, source: int | None = None) -> ShardedTensor:
    """`tensor`, laid out on `mesh` under `spec`, in new memory. Differentiable.

    Every rank passes the same tensor and keeps a copy of its own part. With `source`, that rank's
    data is sent, and the others' tensors give only the shape and dtype. A sharded tensor is resharded.
    """
    form = form_for(tensor, spec, mesh, source)
    if not isinstance(tensor, ShardedTensor) and source is None and not _torch.is_faking():
        checks.same_data({"the tensor": (tensor, form.layout)}, form.transport, once=True)
    return relay(tensor, form, source)


def form_for(tensor: torch.Tensor, spec: Spec | str, mesh: Mesh, source: int | None = None) -> Form:
    """The form that `shard` gives its result. Raises whatever `shard` would refuse."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"shard takes a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ShardingError("only dense tensors can be sharded: call to_dense() or dequantize() first")
    transport, device = checks.transport(mesh), tensor.device
    asked = (tensor.shape, tensor.stride(), tensor.dtype, resolve(spec, mesh), mesh)
    if source is not None and (isinstance(tensor, ShardedTensor) or source not in mesh.positions):
        raise ShardingError(f"source={source} must be a rank of {mesh!r} that has the whole, plain tensor")
    own = tensor._held.form.transport if isinstance(tensor, ShardedTensor) else transport
    if own is not transport and own is not DRY:
        raise ShardingError("a tensor cannot move between a simulated and a real mesh: shard its full()")
    if isinstance(tensor, ShardedTensor) and (tensor.mesh == mesh or (own is DRY and not watch.tracing())):
        return _form(*asked, device, own)
    if source is not None and transport is not SIMULATED:  # the ranks' tensors may be on different devices
        device = job.device(mesh)
    elif device.type != "meta" or source is not None:
        device = transport.device(mesh) or device
    return _form(*asked, resolved(device), own)


@functools.lru_cache(maxsize=4096)
def _form(
    shape: tuple[int, ...],
    like: tuple[int, ...],
    dtype: torch.dtype,
    spec: Spec,
    mesh: Mesh,
    device: torch.device,
    transport: Transport,
) -> Form:
    return dense_form(Layout(shape, spec, mesh, dtype), device, transport, like)


def relay(tensor: torch.Tensor, form: Form, source: int | None = None) -> ShardedTensor:
    """`tensor` in `form`, unchecked."""
    move_it = _Relay.apply if tensor.requires_grad and torch.is_grad_enabled() else reshard
    return padding.carry(tensor, move_it(padding.bare(tensor).resolve_conj().resolve_neg(), form, source))


def full(tensor: ShardedTensor) -> torch.Tensor:
    gather_it = _Full.apply if tensor.requires_grad and torch.is_grad_enabled() else gather
    return padding.carry(tensor, gather_it(tensor))


@primitive
def reshard(tensor: torch.Tensor, form: Form, source: int | None) -> ShardedTensor:
    held = current(tensor._held) if isinstance(tensor, ShardedTensor) else _plain(tensor, form, source)
    return wrap(_moved(held, form))


@primitive
def gather(tensor: ShardedTensor) -> torch.Tensor:
    form = tensor._held.form
    if form.transport is not DRY:
        require_shards(form, "full()")
    held, whole = current(tensor._held), form.layout.gathered()
    result = _moved(held, dense_form(whole, form.device, form.transport, form.stride))
    return result.shards[0] if result.shards else _stand_in(result)


def _stand_in(held: Held) -> torch.Tensor:
    """The plain tensor of a run without data: fake under a `FakeTensorMode`, which such a run needs."""
    form = held.form
    if not _torch.is_faking():
        require_shards(form, "full()")
    tensor = torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device=form.device)
    for observer in watch.observers():
        observer.became_plain(held, tensor)
    return tensor


def _moved(held: Held, form: Form) -> Held:
    layout = held.form.layout
    if layout.pending and layout.reduced() == form.layout:
        held = mirror(held, plan(layout, form.layout))  # so that its other uses do not reduce it again
    return move(held, plan(held.form.layout, form.layout), form, explicit=True)


def _plain(tensor: torch.Tensor, form: Form, source: int | None) -> Held:
    mesh, transport = form.layout.mesh, form.transport
    if source is not None:
        mesh = Mesh(1, ranks=[source])
        tensor = tensor.to(form.device) if transport.positions(mesh) else tensor
    whole = Layout.whole(tensor.shape, mesh, tensor.dtype)
    return lend(tensor, form_of(whole, tensor.stride(), tensor.device, transport))


class _Relay(torch.autograd.Function):
    @staticmethod
    def forward(tensor: torch.Tensor, form: Form, source: int | None) -> ShardedTensor:
        return reshard(tensor, form, source)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        tensor = inputs[0]
        ctx.form, ctx.device = tensor._held.form if isinstance(tensor, ShardedTensor) else None, tensor.device

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if ctx.form is None:
            return (full(grad) if isinstance(grad, ShardedTensor) else grad).to(ctx.device), None, None
        return _as_gradient_of(ctx.form, grad), None, None


class _Full(torch.autograd.Function):
    @staticmethod
    def forward(tensor: ShardedTensor) -> torch.Tensor:
        return gather(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.form = inputs[0]._held.form

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _as_gradient_of(ctx.form, grad)


def _as_gradient_of(form: Form, grad: torch.Tensor) -> ShardedTensor:
    """`grad`, cut as `form` is. A sum that is pending over other axes is left for whoever needs it."""
    layout, transport = form.layout.reduced(), form.transport
    if isinstance(grad, ShardedTensor):
        transport = DRY if grad._held.form.transport is DRY else transport
        if grad.mesh == layout.mesh:
            layout = layout.with_pending(set(grad.sharding.pending) - set(layout.split_axes), grad.sharding.reduction)
    return relay(grad, dense_form(layout, form.device, transport, form.stride))
