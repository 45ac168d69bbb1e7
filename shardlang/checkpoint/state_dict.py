"""A nested state as flat keys, named as `torch.distributed.checkpoint` names them, and its tensors as boxes."""

from __future__ import annotations

import itertools
import math
import sys
import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from shardlang.checkpoint.storage import Box
from shardlang.core.cuts import Factor, axes_of
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.rules.call import leaves_of
from shardlang.tensor.padding import unpad, unpad_like
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.write_through import refreshed

MAX_DEPTH = 64
MAX_BOXES = 64  # a shard in more boxes than this is first resharded to a plain cut
EXTRA_STATE = "_extra_state"  # how the key of a module's `get_extra_state()` ends
KeyPath = tuple[str | int, ...]


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def _is_stateful(value: Any) -> bool:
    return isinstance(value, torch.Generator) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict"))


def is_free_form(value: Any) -> bool:
    """Whether a stateful object's state dict can have any form."""
    return not isinstance(value, nn.Module | torch.optim.Optimizer | torch.Generator)


def _state_dict_of(value: Any) -> Any:
    """What stands for a module, an optimizer or a generator in a checkpoint."""
    if isinstance(value, torch.Generator):
        return value.get_state()
    state = value.state_dict()
    if isinstance(value, torch.optim.Optimizer):
        owners = parameters_of(value)
        state["state"] = {
            i: {name: unpad_like(x, owners[i]) for name, x in own.items()} for i, own in state["state"].items()
        }
    return state


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class FlatState(NamedTuple):
    values: dict[str, Any]  # each tensor and each other value, by key
    paths: dict[str, KeyPath]
    stateful: dict[KeyPath, tuple[Any, Any]]  # each stateful object, and its state dict
    containers: dict[KeyPath, Any]
    saveable: dict[int, torch.Tensor]  # the value that stands for each of the state's tensors, by its id


def flatten(state: Any) -> FlatState:
    flat = FlatState({}, {}, {}, {}, {})
    _walk(state, (), flat)
    return flat


def _walk(value: Any, path: KeyPath, flat: FlatState) -> None:
    if len(path) > MAX_DEPTH:
        raise ShardingError(f'the state is nested more than {MAX_DEPTH} deep, or holds itself, at "{key_of(path[:8])}"')
    if _is_stateful(value):
        flat.stateful[path] = value, _state_dict_of(value)
        _, value = flat.stateful[path]
    if isinstance(value, Mapping):
        flat.containers[path] = value
        for key, item in value.items():
            _walk(item, (*path, str(key)), flat)
    elif not path:
        raise TypeError(f'the state is a dict such as {{"model": model}}, or a module, not {type(value).__name__}')
    elif is_branch(value):
        flat.containers[path] = value
        for i, item in enumerate(value):
            _walk(item, (*path, i), flat)
    elif (key := key_of(path)) in flat.values:
        raise ShardingError(f'two entries of the state are both named "{key}": rename one')
    else:
        if isinstance(value, torch.Tensor):
            flat.saveable[id(value)] = _saveable(value)
        flat.values[key], flat.paths[key] = flat.saveable.get(id(value), value), path


def is_branch(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Whether a tuple or list gets a key for each item, and is not saved as one value."""
    if isinstance(value, tuple):
        return bool(leaves_of(tuple(value), ShardedTensor))
    return isinstance(value, list) and (
        not depth
        or any(isinstance(v, Mapping | torch.Tensor) or _is_stateful(v) or is_branch(v, depth - 1) for v in value)
    )


def _saveable(tensor: Any) -> torch.Tensor:
    """A plain or sharded tensor with the same memory, less any padding."""
    if isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        from shardlang.interop.dtensor import from_dtensor  # slow to import, but already imported here

        return from_dtensor(cast(Any, tensor).detach())
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise ShardingError("a checkpoint holds only dense tensors: call to_dense() or dequantize() first")
    return unpad(tensor)


def boxed_layout(layout: Layout) -> Layout:
    """The nearest layout whose shards are final values, in few boxes."""
    count = math.prod(holding.count_intervals() for holding in layout.holdings(0))
    plain = [(Factor(size, axes_of(cut)),) for size, cut in zip(layout.shape, layout.cuts, strict=True)]
    return layout.reduced().with_cuts(plain if count > MAX_BOXES else layout.cuts)


def local_boxes(tensor: torch.Tensor, dedup_key: str | None = None) -> Iterator[Box]:
    """The boxes that this process holds. A `dedup_key` picks one of each box's replicas, and only that one gives it."""
    if not isinstance(tensor, ShardedTensor):
        if tensor.numel():
            yield Box((0,) * tensor.ndim, tensor.detach())
        return
    local, layout = refreshed(tensor._local), tensor.sharding
    for position, shard in zip(local.meta.positions, local.shards, strict=True):
        replicas = layout.mesh.group(position, layout.replica_axes)
        if dedup_key is not None and position != replicas[zlib.crc32(dedup_key.encode()) % len(replicas)]:
            continue
        spans = [  # for each dimension: where each interval starts in the tensor, and its slice of the shard
            [(a, slice(holding.below(a), holding.below(a) + b - a)) for a, b in holding.intervals() if b > a]
            for holding in layout.holdings(position)
        ]
        for box in itertools.product(*spans):
            yield Box(tuple(start for start, _ in box), shard[tuple(within for _, within in box)])


def alias_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements, as the entries of tied weights are."""
    if isinstance(tensor, ShardedTensor):
        return id(tensor._local.memory), tensor._local.meta, tensor._local.offset
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
