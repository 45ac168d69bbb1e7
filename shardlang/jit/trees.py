"""Taking the tensors out of arguments and results: pytrees, and ordinary objects such as a KV cache."""

from __future__ import annotations

import types
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError

MAX_DEPTH = 64
_ATOMS = {type(None), bool, int, str, torch.dtype, torch.device}


def flatten(value: Any) -> tuple[list[torch.Tensor], Hashable]:
    """The tensors in `value`, and all the rest of it as a skeleton that compares by value."""
    tensors: list[torch.Tensor] = []
    return tensors, _skeleton(value, tensors, MAX_DEPTH)


def unflatten(skeleton: Any, tensors: Sequence[Any]) -> Any:
    return _built(skeleton, iter(tensors))


def constants(skeleton: Any) -> Iterator[Any]:
    """The leaves that are not tensors."""
    if skeleton is not None:
        how, detail, parts = skeleton
        yield from [detail] if how == "constant" else (leaf for part in parts for leaf in constants(part))


def paths(skeleton: Any) -> Iterator[str]:
    """Where each tensor lies, such as `0.logits`."""
    if skeleton is None:
        yield ""
    elif skeleton[0] != "constant":
        how, detail, parts = skeleton
        keys = detail if how == "dict" else detail.context if how == "pytree" else None
        if not isinstance(keys, list | tuple) or len(keys) != len(parts):
            keys = [""] if how == "object" else range(len(parts))
        for key, part in zip(keys, parts, strict=True):
            yield from (f"{key}.{path}".strip(".") for path in paths(part))


def _skeleton(value: Any, tensors: list[torch.Tensor], depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return None
    kind, how = type(value), "constant"
    if not depth:
        raise ShardingError(f"jit cannot look more than {MAX_DEPTH} levels into a {kind.__name__}: pass its tensors")
    detail: Any = kind
    if kind is tuple or kind is list:
        how, parts = "sequence", value
    elif kind is dict:
        how, detail, parts = "dict", tuple(value), value.values()
    elif kind not in _ATOMS and (opened := _torch.tree_open(value)):
        how, (parts, detail) = "pytree", opened
    elif hasattr(value, "__dict__") and not callable(value) and _is_ordinary(kind):
        how, parts = "object", [vars(value)]
    else:
        return how, value, (kind, repr(value)) if kind is float else (kind,)  # 1 is not True, and 0.0 not -0.0
    return how, detail, tuple([_skeleton(part, tensors, depth - 1) for part in parts])


def _is_ordinary(kind: type) -> bool:
    return kind.__new__ is object.__new__ or kind is types.SimpleNamespace


def _built(skeleton: Any, tensors: Iterator[Any]) -> Any:
    if skeleton is None:
        return next(tensors)
    how, detail, parts = skeleton
    if how == "constant":
        return detail
    parts = [_built(part, tensors) for part in parts]
    if how == "object":
        made = detail.__new__(detail)
        vars(made).update(parts[0])
        return made
    if how == "pytree":
        return _torch.tree_unflatten(parts, detail)
    return dict(zip(detail, parts, strict=True)) if how == "dict" else detail(parts)
