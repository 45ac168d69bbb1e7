"""Matching a pytree of specs with a pytree of values. One spec may stand for a whole subtree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.spec import Spec


def specs_for_leaves(specs: Any, tree: Any, what: str) -> list[tuple[str, Any, Any]]:
    """`(path, leaf, spec)` for each leaf of `tree`, in the order of `tree_flatten`.

    `specs` has the structure of `tree`, down to wherever it has a text, a `Spec` or None. Lists and tuples match each
    other, and dicts match by key. A path reads as indexing does, `['layers'][0]`, and is empty for a lone leaf.
    Errors call the specs `what`.
    """
    return list(_matched(specs, tree, what, ""))


def _matched(specs: Any, tree: Any, what: str, path: str) -> Iterator[tuple[str, Any, Any]]:
    children = _children(tree)
    if specs is None or isinstance(specs, str | Spec):
        if children is None:
            yield path, tree, specs
            return
        given = dict.fromkeys(children, specs)
    else:
        given = _specs_of_children(specs, tree, children, f"{what}{path}")
    for key, child in (children or {}).items():
        yield from _matched(given[key], child, what, f"{path}[{key!r}]")


def _children(node: Any) -> dict[Any, Any] | None:
    """What a container holds, by key or by position. None for a leaf."""
    own = id(node)  # `tree_flatten` leaves its `is_leaf` in a reference cycle, which must not keep tensors alive
    values, structure = _torch.tree_flatten(node, is_leaf=lambda value: id(value) != own)
    if structure.is_leaf():
        return None
    if isinstance(node, Mapping) and len(node) == len(values):
        return dict(zip(node, values, strict=True))
    return dict(enumerate(values))


def _specs_of_children(specs: Any, tree: Any, children: dict[Any, Any] | None, where: str) -> dict[Any, Any]:
    given = _children(specs)
    kind, value_kind = type(specs).__name__, type(tree).__name__
    if given is None:
        raise TypeError(f'{where} must be a Spec, its text such as "S0R", or a container of those, not {kind}')
    if children is None or isinstance(specs, Mapping) != isinstance(tree, Mapping):
        raise ShardingError(
            f"{where} is a {kind}, but the value there is a {value_kind}.\n"
            "  Give the specs the structure of the values, or give one spec for all that is there."
        )
    if given.keys() == children.keys():
        return given
    if not isinstance(tree, Mapping):
        raise ShardingError(
            f"{where} has length {len(given)}, but the {value_kind} there has length {len(children)}.\n"
            "  Give an entry for each item, or one spec for all of them."
        )
    problems = []
    if missing := [key for key in children if key not in given]:
        problems.append(f"lacks the keys {missing}")
    if extra := [key for key in given if key not in children]:
        problems.append(f"has the keys {extra}, which the values lack")
    raise ShardingError(f"{where} {', and '.join(problems)}.\n  Give an entry for each key, or one spec for all.")
