"""State dict entries for the sharded tensors that a module holds as plain attributes."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn

from shardlang.tensor.padding import pad_like, unpad
from shardlang.tensor.sharded import ShardedTensor

M = TypeVar("M", bound=nn.Module)


def register_state_dict_hooks(module: M) -> M:
    """Make `state_dict` and `load_state_dict` cover sharded tensors that are neither parameters nor buffers."""
    for inner in module.modules():
        if not inner.__dict__.get("_shardlang_saves_attributes"):
            inner.__dict__["_shardlang_saves_attributes"] = True
            inner.register_state_dict_post_hook(_save)
            inner.register_load_state_dict_pre_hook(_load)
    return module


def _attributes(module: nn.Module, prefix: str) -> dict[str, ShardedTensor]:
    return {prefix + name: value for name, value in vars(module).items() if isinstance(value, ShardedTensor)}


def _save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state.update({key: unpad(tensor.detach()) for key, tensor in _attributes(module, prefix).items()})


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *report: Any) -> None:
    _, _, missing, _, errors = report
    for key, tensor in _attributes(module, prefix).items():
        if key not in state:
            missing.append(key)
        elif (value := pad_like(state.pop(key), tensor)).shape != tensor.shape:
            errors.append(
                f"size mismatch for {key}: it is {tuple(tensor.shape)}, and the state has {tuple(value.shape)}"
            )
        else:
            with torch.no_grad():
                tensor.copy_(value)
