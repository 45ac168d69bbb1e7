"""`ShardedTensor`: a `torch.Tensor` with its global shape, whose data lies in shards.

It sits below autograd, so hooks, custom functions and checkpointing are PyTorch's own. Its methods
call the modules that build on it, through the package, because those import this one.
"""

from __future__ import annotations

import copy
from typing import Any

import torch

import shardlang
from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.rules.traits import Role, Traits
from shardlang.runtime.job import transport_for
from shardlang.tensor import watch
from shardlang.tensor.held import Form, Held, form_of, plain_form
from shardlang.tensor.mirrors import refreshed

_Base: Any = torch.Tensor
_OWN = ("_held", "_account")
_ROLE = "_shardlang_role"  # in a pickle's attributes


class ShardedTensor(torch.Tensor):
    """A tensor whose pieces lie on the ranks of a mesh. Make one with `shard`, `from_local` or a factory."""

    _held: Held
    _account: Any = None  # a leaf's gradient: see `grads`
    __torch_function__ = _torch.no_torch_function

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardedTensor:
        raise TypeError("make a ShardedTensor with shard(tensor, spec, mesh), from_local or a factory")

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise AssertionError("importing shardlang.tensor.dispatch replaces this")

    @property
    def sharding(self) -> Layout:
        """Its `Layout`. (`.layout` is PyTorch's.)"""
        return self._held.form.layout

    @property
    def spec(self) -> Spec:
        return self.sharding.spec

    @property
    def mesh(self) -> Mesh:
        return self.sharding.mesh

    def reshard(self, spec: Spec | str) -> ShardedTensor:
        """A new tensor with the same value under `spec`. Differentiable."""
        return shardlang.tensor.placing.shard(self, spec, self.mesh)

    def full(self) -> torch.Tensor:
        """The plain, whole tensor. Every rank of the mesh must call it. Differentiable."""
        return shardlang.tensor.placing.full(self)

    @property
    def shards(self) -> list[torch.Tensor]:
        """This process's shards, in order of mesh position. They share the tensor's memory."""
        return shardlang.tensor.pieces.to_shards(self)

    @property
    def local(self) -> torch.Tensor:
        """The first of `shards`: on real ranks, this rank's."""
        require_shards(self._held.form, ".local")
        return self.shards[0]

    @property
    def grad(self) -> torch.Tensor | None:
        """Always reduced, and in this tensor's layout."""
        return shardlang.tensor.grads.read(self)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        shardlang.tensor.grads.write(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> ShardedTensor:
        _Base.requires_grad_(self, requires_grad)
        shardlang.tensor.grads.open_account(self)
        return self

    requires_grad = property(_Base.requires_grad.__get__, requires_grad_)  # type: ignore[arg-type]

    def _set_data(self, value: torch.Tensor) -> None:
        if watch.tracing():
            raise ShardingError("setting .data needs data: in a traced function, use copy_")
        if not isinstance(value, ShardedTensor):
            spec = self.spec if value.shape == self.shape else "..."
            value = shardlang.tensor.placing.shard(value.detach(), spec, self.mesh)
        form = value._held.form
        same_place = (form.layout.mesh, form.layout.cuts) == (self.mesh, self.sharding.cuts)
        rebind(self, value._held.alias(form.with_traits(self._held.form.traits) if same_place else form))

    data = property(_Base.data.__get__, _set_data)

    def tolist(self) -> Any:
        return self.detach().full().tolist()  # type: ignore[attr-defined]

    def numpy(self, *, force: bool = False) -> Any:
        """The whole value, as a read-only array: a write to it could not reach the shards."""
        array = self.full().numpy(force=force)
        array.flags.writeable = False
        return array

    def is_pinned(self, device: Any = None) -> bool:
        return bool(self._held.shards) and all(shard.is_pinned() for shard in self._held.shards)

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.ndim == 0 and format_spec else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """Never communicates, so that one rank may print."""
        held, parts = self._held, [f"shape={tuple(self.shape)}", f"spec={str(self.spec)!r}", f"mesh={self.mesh}"]
        parts += [f"dtype={self.dtype}"] + ["requires_grad=True"] * self.requires_grad
        if held.shards and held.mirror is None:
            parts.append(f"{'value' if self.sharding.replicated else 'local'}={held.shards[0]!r}")
        return f"ShardedTensor({', '.join(parts)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy")
        held = refreshed(self._held)
        twin = memo[id(self)] = wrap(Held(held.form, [shard.clone() for shard in held.shards]), type(self))
        twin.__dict__.update(copy.deepcopy(own_attributes(self), memo))
        twin.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        held = refreshed(self._held)
        shards = dict(zip(held.form.positions, (shard.clone() for shard in held.shards), strict=True))
        role = held.form.traits.role
        state = (
            type(self),
            self.sharding,
            self.stride(),
            self.device,
            shards,
            self.requires_grad,
            own_attributes(self) | ({_ROLE: (sorted(role.storage), sorted(role.tensor), role.tied)} if role else {}),
        )
        return _unpickle, state

    def __tensor_flatten__(self) -> tuple[list[str], Form]:
        return [f"_shard_{i}" for i in range(len(refreshed(self._held).shards))], self._held.form

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], form: Form, size: Any, stride: Any) -> ShardedTensor:
        shards = [inner[f"_shard_{i}"] for i in range(len(inner))]
        dtype, device = (shards[0].dtype, shards[0].device) if shards else (form.dtype, form.device)
        layout = form.layout.with_dtype(dtype)
        return wrap(Held(form_of(layout, form.stride, device, form.transport, form.traits), shards))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_shard_") and name[7:].isdigit():
            return self._held.shards[int(name[7:])]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


_torch.allow_foreach(ShardedTensor)


def wrap(held: Held, kind: type = ShardedTensor) -> ShardedTensor:
    layout, offset = held.form.layout, held.offset // held.form.layout.dtype.itemsize if held.offset else None
    tensor = _torch.make_wrapper(
        kind, layout.shape, held.form.stride, offset, None, layout.dtype, torch.strided, held.form.device
    )
    tensor._held = held
    return tensor


def rebind(tensor: ShardedTensor, held: Held) -> None:
    """Make `tensor` stand for other shards, perhaps of another shape or dtype."""
    with torch.inference_mode(tensor.is_inference()):
        _Base.data.__set__(tensor, wrap(held))
    tensor._held = held


def held_of(tensor: torch.Tensor, beside: Form) -> Held:
    """The shards of an operand. A plain tensor is replicated on the mesh of the operand `beside` it."""
    return tensor._held if isinstance(tensor, ShardedTensor) else lend(tensor, plain_form(tensor, beside))


def lend(tensor: torch.Tensor, form: Form) -> Held:
    held = Held(form, [tensor] * len(form.positions))
    held.plain = tensor
    return held


def require_shards(form: Form, what: str) -> None:
    if not form.positions:
        raise ShardingError(
            f"{what} needs data, and this process holds no shard of the tensor.\n"
            f"  It is being traced, or this rank is not in {form.layout.mesh!r}: shard it to a mesh that has this rank."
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
    form = form_of(layout, stride, device, transport_for(layout.mesh))
    if _ROLE in attributes:
        storage, tensor_axes, tied = attributes.pop(_ROLE)
        form = form.with_traits(Traits(Role(frozenset(storage), frozenset(tensor_axes), tied)))
    if not set(form.positions) <= shards.keys():
        raise ShardingError(
            f"this pickle has the shards at positions {list(shards)} of {layout.mesh}, and this process needs others.\n"
            "  Pickle x.full() or x.local, or use shardlang.save to change ranks."
        )
    tensor = wrap(Held(form, [shards[position] for position in form.positions]), kind)
    tensor.__dict__.update(attributes)
    return tensor.requires_grad_(grad)
