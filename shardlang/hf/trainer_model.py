"""What the trainer does to a model, and reads from it: its mesh, its late additions, and its data-parallel axes."""

from __future__ import annotations

import torch
from torch import nn

from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.core.notation import Part
from shardlang.core.spec import Spec
from shardlang.nn.adapters import base_tensors
from shardlang.nn.modules import named_tensors, shard_module, tied_names
from shardlang.rules.traits import Role
from shardlang.tensor.sharded import ShardedTensor


def mesh_of(model: nn.Module, given: Mesh | None) -> Mesh:
    """The one mesh of all the model's sharded parameters."""
    if given is not None and not isinstance(given, Mesh):
        raise TypeError(f"mesh must be a Mesh, such as Mesh((2, 4)), not {type(given).__name__}")
    mesh = given
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ShardingError(f'"{name}" is on the meta device: load or initialise the model before training it')
        if isinstance(parameter, ShardedTensor):
            mesh = mesh or parameter.mesh
            if parameter.mesh != mesh:
                raise ShardingError(
                    f'"{name}" is on {parameter.mesh!r}, and the trainer on {mesh!r}.\n'
                    "  Give the trainer the mesh that the whole model is sharded on. It does not run pipelines."
                )
    if mesh is None:
        raise ShardingError("the model is not sharded, and there is no mesh: pass mesh=, or use transformers.Trainer")
    return mesh


def shard_plain_tensors(model: nn.Module, mesh: Mesh) -> dict[torch.Tensor, torch.Tensor]:
    """Shard what is still plain, with the first rank's values. Returns the new tensor for each old one.

    An adapter that was added after sharding is split as its base layer is. The rest is replicated.
    """
    tensors, aliases = dict(named_tensors(model)), tied_names(model)
    plain = [name for name in aliases if not isinstance(tensors[name], ShardedTensor)]
    if len(plain) == len(aliases):
        shard_module(model, {}, mesh, source=min(mesh.ranks))
        return {tensors[name]: new for name, new in named_tensors(model)}

    bases = base_tensors(model, tensors)
    base_specs = {
        base.name: tensor.spec
        for name, base in bases.items()
        if base.dims is None and isinstance(tensor := tensors[name], ShardedTensor)
    }
    holder, specs = nn.Module(), {}  # sharding the model itself again would copy all its weights
    for key, name in enumerate(plain):
        is_parameter = isinstance(tensors[name], nn.Parameter)
        (holder.register_parameter if is_parameter else holder.register_buffer)(str(key), tensors[name])  # type: ignore[arg-type]
        if name in bases and bases[name].name in base_specs:
            specs[str(key)] = bases[name].follow(base_specs[bases[name].name])
    storage = {axis for parameter in model.parameters() for axis in _role(parameter).storage}
    shard_module(holder, specs, mesh, source=min(mesh.ranks), fully_sharded=sorted(storage))
    replaced = {}
    for key, name in enumerate(plain):
        new = replaced[tensors[name]] = getattr(holder, str(key))
        new._shardlang_name = name
        for alias in aliases[name]:
            path, _, attribute = alias.rpartition(".")
            setattr(model.get_submodule(path), attribute, new)
    return replaced


def default_batch_spec(model: nn.Module, mesh: Mesh) -> Spec:
    """Rows are split over every mesh axis but those of tensor parallelism, which splits matrices and leaves them there.

    An axis that splits only a mixture's stacks of experts is a data axis too.
    """
    matrices = [x for x in model.parameters() if isinstance(x, ShardedTensor) and x.ndim != 3]
    tensor_axes = {axis for x in matrices for axis in _role(x).tensor.intersection(x.sharding.split_axes)}
    data_axes = tuple(axis for axis in range(mesh.ndim) if axis not in tensor_axes)
    return Spec(((Part(None, data_axes),), ...))


def _role(parameter: torch.Tensor) -> Role:
    role = parameter._local.meta.traits.role if isinstance(parameter, ShardedTensor) else None
    return role or Role(frozenset(), frozenset())
