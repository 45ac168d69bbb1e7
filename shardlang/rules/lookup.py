"""Finds an op's rule: its own, that of its functional twin, or the one that its tags imply."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

import shardlang.rules.ops  # noqa: F401  (fills the table)
from shardlang import _torch
from shardlang.rules.lists import is_listwise
from shardlang.rules.ops.pointwise import pointwise
from shardlang.rules.table import RULES, VALUE_BLIND, Builder, overloads

# These ops update running statistics, though their schemas do not say so.
_STATISTICS = ["running_mean", "running_var"]
_UNDECLARED = set(overloads("native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats"))
_UNDECLARED_VIEWS = set(overloads("_unsafe_view unsafe_split unsafe_split_with_sizes"))


def builder_of(op: Any) -> Builder | None:
    """The function that makes the rule for a call of `op`. An in-place op has its twin's."""
    if not isinstance(op, _torch.OpOverload):
        return op.rule
    if op in RULES:
        return RULES[op]
    if _torch.schema(op).is_mutable:
        twin = functional_twin(op)
        return builder_of(twin) if twin and not out_names(op) else None
    aliases = any(result.alias_info for result in _torch.schema(op).returns)
    return pointwise if torch.Tag.pointwise in op.tags and not aliases else None


def is_value_blind(op: Any) -> bool:
    """Whether calls that differ only in the values of their numbers can share a decision."""
    return op in VALUE_BLIND or functional_twin(op) in VALUE_BLIND or builder_of(op) is pointwise or is_listwise(op)


def out_names(op: _torch.OpOverload) -> list[str]:
    return [argument.name for argument in _torch.schema(op).arguments if argument.is_out]


def written_names(op: Any) -> list[str]:
    """The arguments that `op` writes to."""
    formal = _torch.schema(op).arguments if isinstance(op, _torch.OpOverload) else ()
    written = [argument.name for argument in formal if argument.alias_info and argument.alias_info.is_write]
    return written + _STATISTICS if op in _UNDECLARED else written


def written_leaves(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """What a call writes to."""
    if not (names := written_names(op)):
        return []
    named = dict(zip((formal.name for formal in _torch.schema(op).arguments), args, strict=False)) | kwargs
    values = [named.get(name) for name in names]
    return [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])]


def is_view(op: Any) -> bool:
    return isinstance(op, _torch.OpOverload) and (op.is_view or op in _UNDECLARED_VIEWS)


@functools.cache
def functional_twin(op: Any) -> _torch.OpOverload | None:
    """For `add_` or `add.out`, `add`: the op that returns what this one writes."""
    written = written_names(op)
    if not written or not (out_names(op) or written == [_torch.schema(op).arguments[0].name]):
        return None
    name = op.overloadpacket.__name__
    if not out_names(op):
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)

    def takes(overload: _torch.OpOverload) -> list[tuple[str, bool]]:
        return [(str(a.type), a.kwarg_only) for a in _torch.schema(overload).arguments if not a.is_out]

    twins = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((t for t in twins if not _torch.schema(t).is_mutable and takes(t) == takes(op)), None)
