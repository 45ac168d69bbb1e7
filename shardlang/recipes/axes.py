"""The mesh axes that a recipe is given, and their text in a spec."""

from __future__ import annotations

from typing import TypeAlias

from shardlang.core.errors import ShardingError
from shardlang.core.spec import Spec

Axis: TypeAlias = int | str | tuple[int | str, ...] | None


def axis_names(axis: Axis) -> list[str]:
    given = () if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    if any(isinstance(name, bool) or not isinstance(name, int | str) for name in given):
        raise TypeError(f'a mesh axis is a number or a name, such as 1 or "tp", not {axis!r}')
    return list(map(str, given))


def besides(axis: Axis, taken: Axis) -> Axis:
    return tuple(name for name in axis_names(axis) if name not in axis_names(taken))


def split(*axes: Axis) -> str:
    """The entry of a dimension that is split over these axes."""
    used = [name for axis in axes for name in axis_names(axis)]
    return f"S{{{','.join(used)}}}" if used else "R"


def check_distinct(tensor: Axis, fully_sharded: Axis) -> None:
    if set(axis_names(tensor)) & set(axis_names(fully_sharded)):
        raise ShardingError(f"tensor and fully_sharded are both mesh axis {tensor!r}: give each its own, or drop one")


def normalized(specs: dict[str, str]) -> dict[str, str]:
    return {pattern: str(Spec.parse(spec)) for pattern, spec in specs.items()}
