"""Taking the tensors out of arguments and results: pytrees, and ordinary objects such as a KV cache."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shardlang import _torch
from shardlang.core.errors import ShardingError

MAX_DEPTH = 64  # of objects inside objects


class Skeleton(NamedTuple):
    """All of a value but its tensors. It compares by value."""

    tree: Any  # PyTorch's description of the containers
    leaves: tuple[_Constant | _Object | _Known | None, ...]  # None stands for a tensor


class _Constant(NamedTuple):
    value: Any
    kind: type  # 1 is not True
    text: str  # and 0.0 is not -0.0


class _Object(NamedTuple):
    kind: Any
    attributes: Skeleton


class _Known(NamedTuple):
    """An object that the caller has, such as an argument that is also a result."""

    number: int


class AnyInteger:
    """In the place of an integer, it makes a skeleton equal to those with any integer there."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return type(other) is int


def flatten(value: Any, known: Sequence[Any] = ()) -> tuple[list[torch.Tensor], Skeleton]:
    """It does not look into the `known` objects. `unflatten` is given others for their places."""
    tensors: list[torch.Tensor] = []
    try:
        return tensors, _skeleton(value, tensors, MAX_DEPTH, {id(item): i for i, item in enumerate(known)})
    except RecursionError:
        raise ShardingError(
            f"jit cannot look more than {MAX_DEPTH} levels into an argument or a result: pass its tensors"
        ) from None


def flatten_call(args: tuple, kwargs: dict) -> tuple[list[torch.Tensor], Skeleton]:
    """`flatten((args, kwargs))`, which for the usual call with only tensors is known from their count and names."""
    given = [*args, *kwargs.values()]
    if all(map(isinstance, given, itertools.repeat(torch.Tensor))):
        return given, _of_tensors(len(args), *kwargs)
    return flatten((args, kwargs))


@functools.lru_cache(maxsize=256)
def _of_tensors(count: int, *names: str) -> Skeleton:
    tree = _torch.tree_flatten(((0,) * count, dict.fromkeys(names, 0)))[1]
    return Skeleton(tree, (None,) * (count + len(names)))


def unflatten(skeleton: Skeleton, tensors: Iterable[Any], known: Sequence[Any] = ()) -> Any:
    remaining, built = iter(tensors), []
    for leaf in skeleton.leaves:
        if leaf is None:
            built.append(next(remaining))
        elif isinstance(leaf, _Object):
            built.append(leaf.kind.__new__(leaf.kind))
            vars(built[-1]).update(unflatten(leaf.attributes, remaining, known))
        else:
            built.append(known[leaf.number] if isinstance(leaf, _Known) else leaf.value)
    return _torch.tree_unflatten(built, skeleton.tree)


def has_known(skeleton: Skeleton) -> bool:
    inner = [leaf.attributes for leaf in skeleton.leaves if isinstance(leaf, _Object)]
    return any(isinstance(leaf, _Known) for leaf in skeleton.leaves) or any(map(has_known, inner))


def is_object(value: Any) -> bool:
    """Whether it is all in its attributes, so that it can be made again from them."""
    kind = type(value)
    ordinary = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    return ordinary and hasattr(value, "__dict__") and not _is_given_by_identity(value)


def constants(skeleton: Skeleton) -> Iterator[Any]:
    """The leaves that are not tensors."""
    for leaf in skeleton.leaves:
        if isinstance(leaf, _Object):
            yield from constants(leaf.attributes)
        elif isinstance(leaf, _Constant):
            yield leaf.value


def paths(skeleton: Skeleton) -> Iterator[str]:
    """Where each tensor lies, such as `0.logits`."""
    for path, leaf in zip(_torch.tree_paths(skeleton.tree), skeleton.leaves, strict=True):
        if isinstance(leaf, _Object):
            yield from (".".join([*path, inner]) for inner in paths(leaf.attributes))
        elif leaf is None:
            yield ".".join(path)


def _skeleton(value: Any, tensors: list[torch.Tensor], depth: int, known: Mapping[int, int]) -> Skeleton:
    if not depth:
        raise RecursionError
    found, tree = _torch.tree_flatten(value, (lambda item: id(item) in known) if known else None)
    leaves: list[_Constant | _Object | _Known | None] = []
    for leaf in found:
        kind = int if isinstance(leaf, AnyInteger) else type(leaf)
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            leaves.append(None)
        elif id(leaf) in known:
            leaves.append(_Known(known[id(leaf)]))
        elif is_object(leaf):
            leaves.append(_Object(kind, _skeleton(vars(leaf), tensors, depth - 1, known)))
        elif _is_given_by_identity(leaf):
            leaves.append(_Constant(leaf, object, ""))
        else:
            leaves.append(_Constant(leaf, kind, repr(leaf) if kind is float else ""))
    return Skeleton(tree, tuple(leaves))


def _is_given_by_identity(value: Any) -> bool:
    """An optimizer or a schedule is called, as a module is, so a copy would not do."""
    return callable(value) or isinstance(value, Optimizer | LRScheduler)
