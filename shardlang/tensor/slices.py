"""Ops whose operands lie on different slices of one mesh, as the parameters of a pipeline do.

An op on lists, such as an optimizer's, runs once for each slice. Any other brings its operands to one mesh first.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch

from shardlang.core.mesh import Mesh
from shardlang.plans.planner import plan
from shardlang.rules.call import leaves_of, substitute
from shardlang.rules.schemas import is_listwise, written_leaves, written_names
from shardlang.tensor.actions import start
from shardlang.tensor.execution import Decision
from shardlang.tensor.local_shards import LocalShards, dense_meta
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current


def across_slices(op: Any, args: tuple, kwargs: dict, operands: Sequence[Any]) -> Decision | None:
    """How to run such a call; None for any other."""
    meshes = {operand.meta.layout.mesh for operand in operands if isinstance(operand, LocalShards)}
    parents = {mesh.parent for mesh in meshes}
    if len(parents) > 1 or meshes == parents:
        return None
    if len(meshes) == 1 and all(isinstance(target, ShardedTensor) for target in _written(op, args, kwargs)):
        return None
    if is_listwise(op) and len(_groups(args, kwargs)) > 1:
        return _by_slice(op, args, kwargs)
    return lambda args, kwargs, operands, scalars: _on_one_mesh(op, args, kwargs)


def on_mesh(tensors: Sequence[Any], mesh: Mesh) -> list[Any]:
    """The tensors on `mesh`, only to be read. Those from one slice share messages, and plain ones stay plain."""
    results = list(tensors)
    by_source: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
    for i, tensor in enumerate(tensors):
        if isinstance(tensor, ShardedTensor) and tensor.mesh != mesh:
            local = current(tensor._local)
            own = local.meta
            target = dense_meta(own.layout.reduced().on(mesh), own.device, own.transport, own.stride)
            by_source[tensor.mesh, own.device][i] = (
                local,
                plan(own.layout, target.layout),
                target.with_traits(own.traits),
            )
    for jobs in by_source.values():
        for i, local in zip(jobs, start(list(jobs.values()))(), strict=True):
            results[i] = wrap(local)
    return results


def _written(op: Any, args: Sequence[Any], kwargs: dict) -> list[torch.Tensor]:
    return [target for target in written_leaves(op, args, kwargs) if target is not None] if written_names(op) else []


def _mesh_for(tensors: list[Any], written: list[Any]) -> Mesh:
    """That of what the op writes to; or of its weight, or its largest operand. Scalars meet on the parent."""
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    parent = sharded[0].mesh.parent
    if written:
        return written[0].mesh if all(isinstance(target, ShardedTensor) for target in written) else parent

    def preference(tensor: ShardedTensor) -> tuple:
        return tensor._local.meta.traits.role is not None, tensor.mesh != parent, tensor.numel(), tensor.mesh.ranks

    larger = [tensor for tensor in sharded if tensor.numel() > 1]
    return max(larger, key=preference).mesh if larger else parent


def _on_one_mesh(op: Any, args: Sequence[Any], kwargs: dict) -> Any:
    tensors, written = leaves_of((args, kwargs), torch.Tensor), _written(op, args, kwargs)
    moved = dict(zip(map(id, tensors), on_mesh(tensors, _mesh_for(tensors, written)), strict=True))
    args, kwargs = substitute((tuple(args), kwargs), torch.Tensor, lambda tensor: moved[id(tensor)])
    result = op(*args, **kwargs)
    originals = {id(moved[id(target)]): target for target in written if moved[id(target)] is not target}
    for target in originals.values():
        target.copy_(moved[id(target)])
    return substitute(result, torch.Tensor, lambda tensor: originals.get(id(tensor), tensor))


def _groups(args: Sequence[Any], kwargs: dict) -> list[list[int]]:
    """The places in an op's lists, by the mesh of the first sharded tensor at each."""
    lists = [given for given in (*args, *kwargs.values()) if isinstance(given, list | tuple) and given]
    groups: dict[Mesh | None, list[int]] = collections.defaultdict(list)
    for i, column in enumerate(zip(*lists, strict=True)):
        groups[next((x.mesh for x in column if isinstance(x, ShardedTensor)), None)].append(i)
    return list(groups.values())


def _by_slice(op: Any, args: Sequence[Any], kwargs: dict) -> Decision:
    parts = []
    for places in _groups(args, kwargs):
        is_sharded = bool(leaves_of(_entries(places, args, kwargs), ShardedTensor))
        parts.append((places, functools.partial(_dispatched, op) if is_sharded else op))

    def decision(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        results: dict[int, Any] = {}
        for places, run in parts:
            own_args, own_kwargs = _entries(places, args, kwargs)
            results.update(zip(places, run(*own_args, **own_kwargs) or (), strict=False))
        return [results[i] for i in sorted(results)] or None

    return decision


def _dispatched(op: Any, *args: Any, **kwargs: Any) -> Any:
    """As `op(*args, **kwargs)`, without the way through PyTorch's dispatcher."""
    return ShardedTensor.__torch_dispatch__(op, (), args, kwargs)


def _entries(places: list[int], args: Sequence[Any], kwargs: dict) -> tuple[tuple, dict]:
    def part(given: Any) -> Any:
        return [given[i] for i in places] if isinstance(given, list | tuple) and given else given

    return tuple(map(part, args)), {name: part(given) for name, given in kwargs.items()}
