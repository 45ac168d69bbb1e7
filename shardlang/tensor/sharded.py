"""`ShardedTensor`: a `torch.Tensor` with its global shape, whose data lies in shards.

It sits below autograd, so hooks, custom functions and checkpointing are PyTorch's own. Every op on it
goes to `dispatch`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from shardlang import _dynamo, _torch
from shardlang.core.errors import ShardingError, needs_data
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.rules.traits import Precision, Role, Traits
from shardlang.runtime.job import transport_for
from shardlang.tensor import observers
from shardlang.tensor.local_shards import LocalShards, TensorMeta, meta_of, plain_meta
from shardlang.tensor.write_through import refreshed

_Base: Any = torch.Tensor
_make_wrapper, _STRIDED = _torch.make_wrapper, torch.strided  # `wrap` runs for every result
_OWN = ("_local", "_gradient", "_gradient_axes")
_ROLE = "_shardlang_role"  # in a pickle's attributes


class _HiddenFromDynamo:
    """A method that a tensor seems to lack while Dynamo compiles."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, tensor: Any, owner: Any = None) -> Callable[..., Any]:
        if tensor is not None and _dynamo.in_dynamo():
            raise AttributeError(self._method.__name__)
        return self._method.__get__(tensor, owner)


class ShardedTensor(torch.Tensor):
    """A tensor whose pieces lie on the ranks of a mesh. Make one with `shard`, `from_local` or a factory."""

    _local: LocalShards
    _gradient: Any = None  # a leaf's `gradients.Gradient`
    _gradient_axes: tuple[int, ...] = ()  # the further mesh axes that split its gradient, for a sharded optimizer
    __torch_function__ = _torch.no_torch_function

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardedTensor:
        raise TypeError("make a ShardedTensor with shard(tensor, spec, mesh), from_local or a factory")

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch.dispatch(op, args, kwargs or {})

    @property
    def sharding(self) -> Layout:
        """Its `Layout`. (`.layout` is PyTorch's.)"""
        return self._local.meta.layout

    @property
    def spec(self) -> Spec:
        return self.sharding.spec

    @property
    def mesh(self) -> Mesh:
        return self.sharding.mesh

    def reshard(self, spec: Spec | str) -> ShardedTensor:
        """A new tensor with the same value under `spec`. Differentiable."""
        return placing.shard(self, spec, self.mesh)

    def full(self) -> torch.Tensor:
        """The plain, whole tensor. Every rank of the mesh must call it. Differentiable."""
        return placing.full(self)

    @property
    def shards(self) -> list[torch.Tensor]:
        """This process's shards, in order of mesh position. They share the tensor's memory."""
        return from_shards.to_shards(self)

    @property
    def local(self) -> torch.Tensor:
        """The first of `shards`: on real ranks, this rank's."""
        require_shards(self._local.meta, ".local")
        return self.shards[0]

    @property
    def grad(self) -> torch.Tensor | None:
        """Always reduced, and in this tensor's layout, which `shard_optimizer` splits further."""
        if _dynamo.DYNAMO_THREAD.describes_tensor:  # a rank must not reduce a gradient just because it compiles
            return None
        return gradients.read(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        gradients.write(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> ShardedTensor:
        _Base.requires_grad_(self, requires_grad)
        gradients.track(self)
        return self

    requires_grad = property(_Base.requires_grad.__get__, requires_grad_)  # type: ignore[arg-type]

    def _set_data(self, value: torch.Tensor) -> None:
        if observers.tracing():
            raise needs_data("setting .data", ": in a traced function, use copy_")
        if not isinstance(value, ShardedTensor):
            spec = self.spec if value.shape == self.shape else "..."
            value = placing.shard(value.detach(), spec, self.mesh)
        meta = value._local.meta
        same_place = (meta.layout.mesh, meta.layout.cuts) == (self.mesh, self.sharding.cuts)
        rebind(self, value._local.alias(meta.with_traits(self._local.meta.traits) if same_place else meta))

    data = property(_Base.data.__get__, _set_data)

    def tolist(self) -> Any:
        return placing.full(self.detach()).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """The whole value, as a read-only array: a write to it could not reach the shards."""
        array = self.full().numpy(force=force)
        array.flags.writeable = False
        return array

    def storage(self) -> Any:
        """safetensors asks for it, when it has found no address behind `untyped_storage()`."""
        raise ShardingError(
            "a sharded tensor has no single storage, so safetensors cannot write it.\n"
            "  On every rank, call shardlang.hf.save_pretrained(model, folder) or "
            'shardlang.save(state, "name.safetensors"); or gather it with .full().'
        )

    def is_pinned(self, device: Any = None) -> bool:
        return bool(self._local.shards) and all(shard.is_pinned() for shard in self._local.shards)

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.ndim == 0 and format_spec else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """Never communicates, so that one rank may print."""
        local, parts = self._local, [f"shape={tuple(self.shape)}", f"spec={str(self.spec)!r}", f"mesh={self.mesh}"]
        parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True")
        if local.shards and local.write_through is None:
            parts.append(f"{'value' if self.sharding.replicated else 'local'}={local.shards[0]!r}")
        return f"ShardedTensor({', '.join(parts)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy")
        local = refreshed(self._local)
        twin = memo[id(self)] = wrap(LocalShards(local.meta, [shard.clone() for shard in local.shards]), type(self))
        twin._local.with_past_of(local)
        twin.__dict__.update(copy.deepcopy(own_attributes(self), memo))
        twin.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        local = refreshed(self._local)
        shards = dict(zip(local.meta.positions, (shard.clone() for shard in local.shards), strict=True))
        role = local.meta.traits.role
        state = (
            type(self),
            self.sharding,
            self.stride(),
            self.device,
            shards,
            self.requires_grad,
            own_attributes(self)
            | ({_ROLE: (sorted(role.storage), sorted(role.tensor), role.tied, *role.precision)} if role else {}),
        )
        return _unpickle, state

    @_HiddenFromDynamo
    def __tensor_flatten__(self) -> tuple[list[str], TensorMeta]:
        """`nn.Module.to` needs this method. Dynamo would take it as leave to trace the shards."""
        return [f"_shard_{i}" for i in range(len(refreshed(self._local).shards))], self._local.meta

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], meta: TensorMeta, size: Any, stride: Any) -> ShardedTensor:
        shards = [inner[f"_shard_{i}"] for i in range(len(inner))]
        dtype, device = (shards[0].dtype, shards[0].device) if shards else (meta.dtype, meta.device)
        layout = meta.layout.with_dtype(dtype)
        return wrap(LocalShards(meta_of(layout, meta.stride, device, meta.transport, meta.traits), shards))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_shard_") and name[7:].isdigit():
            return self._local.shards[int(name[7:])]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _may_take_data_of(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """`plain.data = sharded` would leave a tensor without memory, whose first use ends the process."""
    if isinstance(source, ShardedTensor) and not isinstance(tensor, ShardedTensor):
        return False
    return _torch.composite(_SHALLOW_COPY)(tensor, source)


_SHALLOW_COPY = torch.ops.aten._has_compatible_shallow_copy_type.default
_KERNEL = _torch.intercept_for_subclasses(_SHALLOW_COPY, _may_take_data_of)
_torch.allow_foreach(ShardedTensor)


def wrap(local: LocalShards, kind: type = ShardedTensor) -> ShardedTensor:
    shape, stride, dtype, device = local.meta.of_whole
    offset = local.offset // dtype.itemsize if local.offset else None
    tensor = _make_wrapper(kind, shape, stride, offset, None, dtype, _STRIDED, device)
    tensor._local = local
    return tensor


def rebind(tensor: ShardedTensor, local: LocalShards) -> None:
    """Make `tensor` stand for other shards, perhaps of another shape or dtype."""
    with torch.inference_mode(tensor.is_inference()):
        _Base.data.__set__(tensor, wrap(local))
    tensor._local = local


def local_of(tensor: torch.Tensor, beside: TensorMeta) -> LocalShards:
    """The shards of an operand. A plain tensor is replicated on the mesh of the operand `beside` it."""
    return tensor._local if isinstance(tensor, ShardedTensor) else replicated_shards(tensor, plain_meta(tensor, beside))


def replicated_shards(tensor: torch.Tensor, meta: TensorMeta) -> LocalShards:
    local = LocalShards(meta, [tensor] * len(meta.positions))
    local.plain = tensor
    return local


def is_differentiated(tensor: torch.Tensor) -> bool:
    """Whether autograd must see an op on it, for its gradient or for its tangent."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or _torch.in_forward_mode()


def require_shards(meta: TensorMeta, what: str) -> None:
    if not meta.positions:
        raise needs_data(
            what,
            ", and this process holds no shard of the tensor.\n  It is being traced, "
            f"or this rank is not in {meta.layout.mesh!r}: shard it to a mesh that has this rank.",
        )


def own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in tensor.__dict__.items() if name not in _OWN}


def _unpickle(
    kind: type,
    layout: Layout,
    stride: Any,
    device: Any,
    shards: dict[int, torch.Tensor],
    grad: bool,
    attributes: dict,
) -> ShardedTensor:
    device = next((shard.device for shard in shards.values()), device)
    meta = meta_of(layout, stride, device, transport_for(layout.mesh))
    if _ROLE in attributes:
        storage, tensor_axes, tied, *dtypes = attributes.pop(_ROLE)  # older pickles have no dtypes
        meta = meta.with_traits(Traits(Role(frozenset(storage), frozenset(tensor_axes), tied, Precision(*dtypes))))
    if not set(meta.positions) <= shards.keys():
        raise ShardingError(
            f"this pickle has the shards at positions {list(shards)} of {layout.mesh}, and this process needs others.\n"
            "  Pickle x.full() or x.local, or use shardlang.save to change ranks."
        )
    tensor = wrap(LocalShards(meta, [shards[position] for position in meta.positions]), kind)
    tensor.__dict__.update(attributes)
    return tensor.requires_grad_(grad)


# The methods above call these modules, which make sharded tensors, and so need this one to be complete.
from shardlang.tensor import dispatch, from_shards, gradients, placing  # noqa: E402
