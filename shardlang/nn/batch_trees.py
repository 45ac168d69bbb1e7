"""The containers of a batch: pytrees, any mapping, such as a tokenizer's `BatchEncoding`, and dataclasses.

A container with no tensor inside, such as a list of texts, is one leaf, so that its length may differ by rank.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeAlias

import numpy as np
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.spec import Spec

Path: TypeAlias = tuple[Any, ...]  # the keys and positions that lead to a leaf


def is_array(value: Any) -> bool:
    """Whether it is a tensor, or a NumPy array that can be one."""
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def leaves_by_path(batch: Any, path: Path = ()) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    for key, child in _opened(batch)[0].items():
        found |= leaves_by_path(child, (*path, key))
    return found if any(map(is_array, found.values())) else {path: batch}


def with_leaves(batch: Any, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """New containers like those of `batch`. `leaves` has every path that `leaves_by_path` gives."""
    if path in leaves:
        return leaves[path]
    children, rebuild = _opened(batch)
    return rebuild({key: with_leaves(child, leaves, (*path, key)) for key, child in children.items()})


def path_text(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def spec_at(specs: Any, path: Path) -> Spec | str | None:
    """The spec of one leaf. One spec may stand for a whole subtree."""
    for depth, key in enumerate(path):
        children = _opened(specs)[0]
        if not children:
            break
        if key not in children:
            raise ShardingError(
                f"the specs have no entry for {path_text(path[: depth + 1])}.\n"
                "  Give an entry for each tensor, or one spec for all."
            )
        specs = children[key]
    return specs


def _opened(node: Any) -> tuple[dict[Any, Any], Callable[[dict[Any, Any]], Any]]:
    """A container's children, by key or position, and a function that makes one like it. A leaf has no children."""
    if isinstance(node, Mapping):
        return dict(node), lambda children: _mapping_like(node, children)
    own = id(node)  # `tree_flatten` leaves its `is_leaf` in a reference cycle, which must not keep tensors alive
    values, structure = _torch.tree_flatten(node, is_leaf=lambda value: id(value) != own)
    if not structure.is_leaf():
        return dict(enumerate(values)), lambda children: _torch.tree_unflatten(children.values(), structure)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node) if field.init}
        return fields, lambda children: dataclasses.replace(node, **children)
    return {}, lambda children: node


def _mapping_like(mapping: Mapping, items: dict) -> Mapping:
    if not isinstance(mapping, MutableMapping):
        return items
    result = copy.copy(mapping)
    for key, value in items.items():
        result[key] = value
    return result
