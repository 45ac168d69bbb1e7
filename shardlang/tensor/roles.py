"""Which mesh axes only store a module's weights, as in FSDP, and which split its work, as in Megatron."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from shardlang.core.cuts import axes_of
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.rules.traits import Role

Axes: TypeAlias = int | str | Sequence[int | str]


def role_of(parameters: Mapping[str, Layout], mesh: Mesh, fully_sharded: Axes | None) -> Role:
    """The role of a module whose parameters have these names and layouts."""
    splitting = {axis for layout in parameters.values() for axis in layout.split_axes}
    if fully_sharded is None:
        storage = {axis for axis in splitting if _only_stores(axis, parameters)}
    else:
        storage = set(axis_numbers(fully_sharded, mesh))
    return Role(frozenset(storage), frozenset(splitting - storage))


def _only_stores(axis: int, parameters: Mapping[str, Layout]) -> bool:
    """Tensor parallelism splits some weight's second dimension, and leaves some norm's weight whole."""
    norms = [layout for name, layout in parameters.items() if layout.ndim == 1 and name.split(".")[-1] == "weight"]
    if norms and all(axis in layout.split_axes for layout in norms):
        return True
    return not any(axis in axes_of(cut) for layout in parameters.values() for cut in layout.cuts[1:])


def axis_numbers(axes: Axes, mesh: Mesh) -> tuple[int, ...]:
    known: dict[int | str, int] = {axis: axis for axis in range(mesh.ndim)}
    known |= {name: axis for axis, name in enumerate(mesh.names or ())}
    given = list(axes) if isinstance(axes, Collection) and not isinstance(axes, str) else [axes]
    for axis in given:
        if isinstance(axis, bool) or not isinstance(axis, int | str):
            raise TypeError(f'fully_sharded takes mesh axes, such as 0, "dp" or ("dp", "cp"), not {axis!r}')
        if axis not in known:
            raise ShardingError(f"fully_sharded={axis!r} is no axis of {mesh}: use one of {list(known)}")
    return tuple(sorted({known[axis] for axis in given}))
