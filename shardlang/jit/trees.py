"""Taking the tensors out of arguments and results: pytrees, and ordinary objects such as a KV cache."""

from __future__ import annotations

import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError

MAX_DEPTH = 64  # of objects inside objects


class Skeleton(NamedTuple):
    """All of a value but its tensors. It compares by value."""

    tree: Any  # PyTorch's description of the containers
    leaves: tuple[_Constant | _Object | None, ...]  # None stands for a tensor


class _Constant(NamedTuple):
    value: Any
    kind: type  # 1 is not True
    text: str  # and 0.0 is not -0.0


class _Object(NamedTuple):
    kind: Any
    attributes: Skeleton


def flatten(value: Any) -> tuple[list[torch.Tensor], Skeleton]:
    tensors: list[torch.Tensor] = []
    try:
        return tensors, _skeleton(value, tensors, MAX_DEPTH)
    except RecursionError:
        raise ShardingError(
            f"jit cannot look more than {MAX_DEPTH} levels into an argument or a result: pass its tensors"
        ) from None


def unflatten(skeleton: Skeleton, tensors: Iterable[Any]) -> Any:
    remaining, built = iter(tensors), []
    for leaf in skeleton.leaves:
        if isinstance(leaf, _Object):
            built.append(leaf.kind.__new__(leaf.kind))
            vars(built[-1]).update(unflatten(leaf.attributes, remaining))
        else:
            built.append(next(remaining) if leaf is None else leaf.value)
    return _torch.tree_unflatten(built, skeleton.tree)


def constants(skeleton: Skeleton) -> Iterator[Any]:
    """The leaves that are not tensors."""
    for leaf in skeleton.leaves:
        if isinstance(leaf, _Object):
            yield from constants(leaf.attributes)
        elif leaf is not None:
            yield leaf.value


def paths(skeleton: Skeleton) -> Iterator[str]:
    """Where each tensor lies, such as `0.logits`."""
    for path, leaf in zip(_torch.tree_paths(skeleton.tree), skeleton.leaves, strict=True):
        if isinstance(leaf, _Object):
            yield from (".".join([*path, inner]) for inner in paths(leaf.attributes))
        elif leaf is None:
            yield ".".join(path)


def _skeleton(value: Any, tensors: list[torch.Tensor], depth: int) -> Skeleton:
    if not depth:
        raise RecursionError
    found, tree = _torch.tree_flatten(value)
    leaves: list[_Constant | _Object | None] = []
    for leaf in found:
        kind = type(leaf)
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            leaves.append(None)
        elif hasattr(leaf, "__dict__") and not callable(leaf) and _is_ordinary(kind):
            leaves.append(_Object(kind, _skeleton(vars(leaf), tensors, depth - 1)))
        else:
            leaves.append(_Constant(leaf, kind, repr(leaf) if kind is float else ""))
    return Skeleton(tree, tuple(leaves))


def _is_ordinary(kind: type) -> bool:
    return kind.__new__ is object.__new__ or kind is types.SimpleNamespace
