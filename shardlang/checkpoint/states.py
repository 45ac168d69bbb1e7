"""A nested state as flat keys, named as `torch.distributed.checkpoint` names them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch

from shardlang.core.errors import ShardingError
from shardlang.rules.call import leaves_of
from shardlang.tensor.padding import unpad, unpad_like
from shardlang.tensor.sharded import ShardedTensor

MAX_DEPTH = 64
Path = tuple[str | int, ...]


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def contents(value: Any) -> Any:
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


def walk(value: Any, opened: Callable[[Any, Path], Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each tensor and each other value, with its path. `opened` gives the contents of a stateful object."""
    if len(path) > MAX_DEPTH:
        raise ShardingError(f'the state is nested more than {MAX_DEPTH} deep, or holds itself, at "{key_of(path[:8])}"')
    if is_stateful(value) or isinstance(value, torch.Generator):
        value = opened(value, path)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from walk(item, opened, (*path, str(key)))
    elif not path:
        raise TypeError(f'the state is a dict such as {{"model": model}}, or a module, not {type(value).__name__}')
    elif _is_branch(value, MAX_DEPTH):
        for i, item in enumerate(value):
            yield from walk(item, opened, (*path, i))
    else:
        yield path, _ours(value) if isinstance(value, torch.Tensor) else value


def flatten(state: Any, opened: Callable[[Any, Path], Any]) -> tuple[dict[str, Any], dict[str, Path]]:
    values, paths = {}, {}
    for path, value in walk(state, opened):
        if (key := key_of(path)) in values:
            raise ShardingError(f'two entries of the state are both named "{key}": rename one')
        values[key], paths[key] = value, path
    return values, paths


def _is_branch(value: Any, depth: int) -> bool:
    if isinstance(value, tuple):
        return bool(leaves_of(tuple(value), ShardedTensor))
    inner = Mapping | torch.Tensor | torch.Generator
    return isinstance(value, list) and (
        not depth or any(isinstance(v, inner) or is_stateful(v) or _is_branch(v, depth - 1) for v in value)
    )


def _ours(tensor: Any) -> torch.Tensor:
    """A plain or sharded tensor with the same memory, less any padding."""
    if isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        from shardlang.interop.dtensor import from_dtensor  # slow to import, but already imported here

        return from_dtensor(cast(Any, tensor).detach())
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise ShardingError("a checkpoint holds only dense tensors: call to_dense() or dequantize() first")
    return unpad(tensor)
