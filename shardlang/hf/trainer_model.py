"""What the trainer does to a model, and reads from it: its mesh, its plain tensors, and its data-parallel axes."""

from __future__ import annotations

import torch
from torch import nn

from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.core.notation import Part
from shardlang.core.spec import Spec
from shardlang.hf.layouts import meta_of_new
from shardlang.nn.modules import named_tensors, replace_tensors, shard_module
from shardlang.tensor.sharded import ShardedTensor


def mesh_of(model: nn.Module, given: Mesh | None) -> Mesh:
    """The one mesh of all the model's sharded parameters."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"the trainer takes a module, not a {type(model).__name__}: load a name with shardlang.hf.from_pretrained, "
            "and in the place of a jitted model pass the model and jit=True"
        )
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


def replicate_plain_tensors(model: nn.Module, mesh: Mesh) -> dict[torch.Tensor, torch.Tensor]:
    """Give what is still plain, such as a new head, the first rank's values. Returns the new tensor for each old."""
    plain = {name: x for name, x in named_tensors(model) if not isinstance(x, ShardedTensor)}
    sharded = next((x for x in model.parameters() if isinstance(x, ShardedTensor)), None)
    if sharded is None:
        shard_module(model, {}, mesh, source=min(mesh.ranks))
    else:
        metas = {name: meta_of_new(x, sharded._local.meta) for name, x in plain.items()}
        replace_tensors(model, metas, source=min(mesh.ranks))
    return {plain[name]: x for name, x in named_tensors(model) if name in plain}


def default_batch_spec(model: nn.Module, mesh: Mesh) -> Spec:
    """Rows are split over every mesh axis but those of tensor parallelism, which splits matrices and leaves them there.

    An axis that splits only a mixture's stacks of experts is a data axis too.
    """
    matrices = [x for x in model.parameters() if isinstance(x, ShardedTensor) and x.ndim != 3]
    tensor_axes = {axis for x in matrices for axis in _tensor_parallel_axes(x)}
    data_axes = tuple(axis for axis in range(mesh.ndim) if axis not in tensor_axes)
    return Spec(((Part(None, data_axes),), ...))


def _tensor_parallel_axes(parameter: ShardedTensor) -> frozenset[int]:
    role = parameter._local.meta.traits.role
    return role.tensor.intersection(parameter.sharding.split_axes) if role else frozenset()
