"""`shard` and `full`: the moves that the user asks for, with their gradients, tangents and rules for `vmap`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, overload

import attrs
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
from shardlang.tensor.sharded import ShardedTensor, replicated_shards, require_shards, wrap
from shardlang.tensor.spec_trees import specs_for_leaves
from shardlang.tensor.wrappers import (
    VisibleMeta,
    batch_axes,
    innermost,
    innermost_meta,
    is_transformed,
    require_movable,
    visible_meta,
)
from shardlang.tensor.write_through import current, write_through_copy


@overload
def shard(tensor: torch.Tensor, spec: Spec | str, mesh: Mesh, *, source: int | None = None) -> ShardedTensor: ...
@overload
def shard(tensor: Any, spec: Any, mesh: Mesh, *, source: int | None = None) -> Any: ...
def shard(tensor: Any, spec: Any, mesh: Mesh, *, source: int | None = None) -> Any:
    """`tensor`, laid out on `mesh` under `spec`, in new memory. Differentiable.

    Every rank passes the same tensor and keeps a copy of its own part. With `source`, that rank's
    data is sent, and the others' tensors give only the shape and dtype. A sharded tensor is resharded.

    `tensor` may be a pytree. Then `spec` is one too, in which one spec may stand for a whole subtree. Leaves that are
    not tensors, and those whose spec is None, are returned as they are.
    """
    if not isinstance(tensor, torch.Tensor):
        return _shard_tree(checked_tree(tensor, "shard"), spec, mesh, source)
    meta = meta_for(tensor, spec, mesh, source)
    if source is None:
        _check_same_data({"the tensor": (tensor, meta)})
    return redistribute(tensor, meta, source)


def _shard_tree(tree: Any, specs: Any, mesh: Mesh, source: int | None) -> Any:
    """Nothing moves until every leaf has been checked. A tensor that appears twice with one layout stays one."""
    rows, chosen = specs_for_leaves(specs, tree, "spec"), {}
    for path, leaf, spec in rows:
        if isinstance(leaf, torch.Tensor) and spec is not None:
            with naming(path):
                chosen[path] = leaf, meta_for(leaf, spec, mesh, source)
    if source is None:
        _check_same_data(chosen)
    distinct = {(id(leaf), meta): leaf for leaf, meta in chosen.values()}
    made = {key: redistribute(leaf, key[1], source) for key, leaf in distinct.items()}
    leaves = [made[id(leaf), chosen[path][1]] if path in chosen else leaf for path, leaf, _ in rows]
    return _torch.tree_unflatten(leaves, _torch.tree_flatten(tree)[1])


def checked_tree(tree: Any, name: str) -> Any:
    """`tree`, unless it looks meant for a tensor and is none: an array, say, or a list of numbers."""
    leaves, structure = _torch.tree_flatten(tree)
    numbers = isinstance(tree, list | tuple) and leaves and all(isinstance(x, int | float | complex) for x in leaves)
    if numbers or (structure.is_leaf() and not isinstance(tree, torch.Tensor)):
        raise TypeError(f"{name} takes a torch.Tensor or a pytree of them, not {type(tree).__name__}")
    return tree


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """A refusal in the block names the leaf of a pytree that it is about."""
    try:
        yield
    except ShardingError as error:
        if not path:
            raise
        raise ShardingError(f"the tensor at {path}: {error}") from None


def _check_same_data(tensors: dict[str, tuple[torch.Tensor, TensorMeta]]) -> None:
    plain = {}
    for name, (tensor, meta) in tensors.items():
        if not isinstance(inner := innermost(tensor), ShardedTensor):
            plain[name], transport = (inner, meta.layout), meta.transport
    if plain and not _torch.is_faking():
        with _torch.outside_transforms():
            checks.same_data(plain, transport, once=True)


def meta_for(tensor: torch.Tensor, spec: Spec | str, mesh: Mesh, source: int | None = None) -> TensorMeta:
    """The meta that `shard` gives its result. Raises whatever `shard` would refuse."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"shard takes a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ShardingError("only dense tensors can be sharded: call to_dense() or dequantize() first")
    transport, device, inner = checks.transport(mesh), tensor.device, innermost(tensor)
    asked = (tensor.shape, tensor.stride(), tensor.dtype, resolve(spec, mesh), mesh)
    if source is not None and (isinstance(inner, ShardedTensor) or source not in mesh.positions):
        raise ShardingError(f"source={source} must be a rank of {mesh!r} that has the whole, plain tensor")
    own = inner._local.meta.transport if isinstance(inner, ShardedTensor) else transport
    if own is not transport and own is not NO_DATA:
        raise ShardingError("a tensor cannot move between a simulated and a real mesh: shard its full()")
    if isinstance(inner, ShardedTensor) and (inner.mesh == mesh or (own is NO_DATA and not observers.tracing())):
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
    return laid_out(tensor, VisibleMeta(meta), source)


def laid_out(tensor: torch.Tensor, target: VisibleMeta, source: int | None = None) -> ShardedTensor:
    """As `redistribute`, with a say in how the batch dimensions of `vmap` are cut."""
    require_movable(tensor)
    move_it = _Redistribute.apply if is_transformed(tensor) else reshard
    given = padding.bare(tensor).resolve_conj().resolve_neg()
    return _padded_like(tensor, move_it(given, innermost_meta(given, target), source))


def full(tensor: torch.Tensor) -> torch.Tensor:
    """The plain, whole tensor. One that is plain already is returned."""
    if not isinstance(innermost(tensor), ShardedTensor):
        return tensor
    require_movable(tensor)
    gather_it = _Full.apply if is_transformed(tensor) else gather
    return _padded_like(tensor, gather_it(tensor))


def _padded_like(tensor: torch.Tensor, result: Any) -> Any:
    return result if _torch.is_wrapper(result) else padding.carry(tensor, result)


@primitive
def reshard(tensor: torch.Tensor, meta: TensorMeta, source: int | None) -> ShardedTensor:
    local = current(tensor._local) if isinstance(tensor, ShardedTensor) else plain_shards(tensor, meta, source)
    return wrap(_moved(local, meta))


@primitive
def gather(tensor: ShardedTensor) -> torch.Tensor:
    meta = tensor._local.meta
    whole = dense_meta(meta.layout.gathered().on(meta.layout.mesh.parent), meta.device, meta.transport, meta.stride)
    if meta.transport is not NO_DATA:
        require_shards(whole, "full()")
    local = current(tensor._local)
    about_to_read(local)
    result = _moved(local, whole)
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


def plain_shards(tensor: torch.Tensor, meta: TensorMeta, source: int | None) -> LocalShards:
    """A plain tensor that is bound for `meta`, as whole shards: on every rank of that mesh, or on `source` alone."""
    mesh, transport = meta.layout.mesh, meta.transport
    if source is not None:
        mesh = Mesh(1, ranks=[source])
        tensor = tensor.to(meta.device) if transport.positions(mesh) else tensor
    whole = Layout.whole(tensor.shape, mesh, tensor.dtype)
    local = replicated_shards(tensor, meta_of(whole, tensor.stride(), tensor.device, transport))
    local.memory.history = history.of_new_data(meta)
    return local


class _Redistribute(torch.autograd.Function):
    """`meta` is for the innermost tensor, batch dimensions included, so the rule for `vmap` has nothing to add."""

    @staticmethod
    def forward(tensor: torch.Tensor, meta: TensorMeta, source: int | None) -> ShardedTensor:
        return reshard(padding.bare(tensor), meta, source)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        tensor, _, ctx.source = inputs
        ctx.origin, ctx.target, ctx.device = visible_meta(tensor), visible_meta(output), tensor.device

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if ctx.origin is None:
            require_movable(grad)  # autograd's own batches do not show whether they are sharded
            return full(grad).to(ctx.device), None, None
        return _as_gradient_of(ctx.origin, grad), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> ShardedTensor:
        return laid_out(tangents[0], ctx.target, ctx.source)

    @staticmethod
    def vmap(info: Any, in_dims: tuple, tensor: torch.Tensor, meta: TensorMeta, source: int | None) -> Any:
        return _Redistribute.apply(tensor, meta, source), in_dims[0]


class _Full(torch.autograd.Function):
    @staticmethod
    def forward(tensor: ShardedTensor) -> torch.Tensor:
        return gather(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        ctx.origin = visible_meta(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _as_gradient_of(ctx.origin, grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        return full(tangents[0])

    @staticmethod
    def vmap(info: Any, in_dims: tuple, tensor: torch.Tensor) -> Any:
        return _Full.apply(tensor), in_dims[0]


def _as_gradient_of(value: VisibleMeta, grad: torch.Tensor) -> ShardedTensor:
    """`grad`, cut as `value` is. A sum that is pending over other axes is left for whoever needs it."""
    meta, own = value.meta, visible_meta(grad)
    layout, transport = meta.layout.reduced(), meta.transport
    if own is not None:
        given = own.meta.layout
        transport = NO_DATA if own.meta.transport is NO_DATA else transport
        if given.mesh == layout.mesh:
            free = set(given.pending) - set(layout.split_axes) - batch_axes(value)
            layout = layout.with_pending(free, given.reduction)
    return laid_out(grad, attrs.evolve(value, meta=dense_meta(layout, meta.device, transport, meta.stride)))
