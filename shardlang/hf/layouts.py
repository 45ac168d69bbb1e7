"""Keeps a model sharded through code that replaces or adds tensors, as resizing and PEFT's methods do."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardlang.core.cuts import Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.hf.seeds import first_ranks_random_numbers
from shardlang.nn.adapters import unwrapped_name
from shardlang.nn.modules import named_tensors, replace_tensors, tied_names
from shardlang.nn.precision import compute_in
from shardlang.rules.traits import Role, Traits
from shardlang.tensor.local_shards import TensorMeta, dense_meta
from shardlang.tensor.placing import redistribute
from shardlang.tensor.sharded import ShardedTensor, rebind

_SET_DATA = inspect.getattr_static(torch.Tensor, "data").__set__


@contextlib.contextmanager
def keeping_layouts(model: nn.Module) -> Iterator[None]:
    """After the block, each of `model`'s tensors is split as the one of its name was, and new ones are replicated.

    A model that is not sharded is left alone, and so is one that lies on several meshes, as a pipeline does.
    """
    tensors = {unwrapped_name(name): x for name, x in named_tensors(model) if not x.is_meta}
    before = {name: x._local.meta if isinstance(x, ShardedTensor) else None for name, x in tensors.items()}
    del tensors
    metas = [meta for meta in before.values() if meta is not None]
    if len({meta.layout.mesh for meta in metas}) != 1:
        yield
        return
    with first_ranks_random_numbers(metas[0].layout.mesh), _GatheringAssignments():
        yield
    with torch.no_grad():
        _restore(model, before, next((meta for meta in metas if meta.traits.role), metas[0]))


class _GatheringAssignments(TorchFunctionMode):
    """Makes `plain.data = sharded` gather, where PyTorch would leave a tensor without memory.

    PEFT does that when it computes an adapter from its base weight.
    """

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA and isinstance(args[1], ShardedTensor) and not isinstance(args[0], ShardedTensor):
            args = args[0], args[1].full().detach()
        return func(*args, **kwargs or {})


def _restore(model: nn.Module, before: Mapping[str, TensorMeta | None], usual: TensorMeta) -> None:
    """`before` has None for the tensors that were plain. `usual` gives new ones their mesh and their role."""
    tensors, plain = dict(named_tensors(model)), {}
    for name, aliases in tied_names(model).items():
        tensor = tensors[name]
        olds = [before[key] for key in map(unwrapped_name, aliases) if key in before]
        if tensor.is_meta or None in olds:
            continue
        meta = _meta_after(tensor, olds[0], len(aliases) > 1) if olds else meta_of_new(tensor, usual)
        if not isinstance(tensor, ShardedTensor):
            plain[name] = meta
        elif tensor._local.meta != meta:  # it stays the object that an optimizer may hold
            same_shards = tensor._local.meta.with_traits(meta.traits) == meta
            rebind(tensor, tensor._local.alias(meta) if same_shards else redistribute(tensor.detach(), meta)._local)
    del tensors
    replace_tensors(model, plain)
    if usual.traits.role:
        compute_in(model, usual.traits.role.precision.compute_dtype)


def _meta_after(tensor: torch.Tensor, old: Any, tied: bool) -> TensorMeta:
    """A dimension of another size is cut plainly, over the axes that it had."""
    layout, role = old.layout, old.traits.role
    if tensor.ndim != layout.ndim:
        return meta_of_new(tensor, old)
    sizes = zip(tensor.shape, layout.shape, layout.cuts, strict=True)
    cuts = [cut if size == old_size else (Factor(size, axes_of(cut)),) for size, old_size, cut in sizes]
    meta = dense_meta(layout.with_cuts(cuts).with_dtype(tensor.dtype), old.device, old.transport, old.stride)
    return meta.with_traits(old.traits._replace(role=role and role._replace(tied=tied)))


def meta_of_new(tensor: torch.Tensor, usual: TensorMeta) -> TensorMeta:
    meta = dense_meta(Layout.whole(tensor.shape, usual.layout.mesh, tensor.dtype), usual.device, usual.transport)
    role: Role | None = usual.traits.role if isinstance(tensor, nn.Parameter) else None
    return meta.with_traits(Traits(role._replace(tied=False))) if role else meta
