"""`Spec`: where a tensor's pieces lie, before it is bound to a shape and a mesh."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import EllipsisType

import attrs

from shardlang.core.mesh import Mesh
from shardlang.core.notation import Axis, Entry, Parser, Part, write


def _sorted_axes(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: (isinstance(axis, str), axis)))


@attrs.frozen(repr=False, cache_hash=True)
class Spec:
    """One entry per tensor dimension, and the mesh axes over which a reduction is pending.

    Make one with `Spec.parse`. `str(spec)` is the compact form and parses back.
    """

    dims: tuple[Entry, ...]
    pending: tuple[Axis, ...] = attrs.field(default=(), converter=_sorted_axes)
    reduction: str = "sum"

    def __attrs_post_init__(self) -> None:
        if not self.pending:
            object.__setattr__(self, "reduction", "sum")
        Parser(str(self), None).parse()  # the grammar is the one definition of a well-formed spec

    @staticmethod
    def parse(text: str | Spec) -> Spec:
        """The spec that `text` spells, such as `"S0R"`, `"S{dp}..."` or `"R(3*S1*64)+P0"`."""
        return text if isinstance(text, Spec) else resolve(text, None)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The mesh axes that it names."""
        entries = [entry for entry in self.dims if not isinstance(entry, EllipsisType)]
        return (*(axis for entry in entries for part in entry for axis in part.axes), *self.pending)

    def unsized(self) -> Spec:
        """The spec with the same axes on each dimension, no factor sizes and nothing pending. It fits any sizes."""
        return _unsized(self)

    def __str__(self) -> str:
        return write(self.dims, self.pending, self.reduction)

    def __repr__(self) -> str:
        return f"Spec.parse({str(self)!r})"


@functools.lru_cache(maxsize=4096)
def _unsized(spec: Spec) -> Spec:
    merged = [e if isinstance(e, EllipsisType) else (Part(None, sum((p.axes for p in e), ())),) for e in spec.dims]
    return Spec(tuple(merged))


def resolve(spec: str | Spec, mesh: Mesh | None) -> Spec:
    """`spec`, with its axes checked against `mesh` and their names replaced by numbers."""
    if not isinstance(spec, str | Spec):
        raise TypeError(f'a spec is a Spec or its text, such as "S0R", not {type(spec).__name__}')
    return _resolve(spec, mesh)


@functools.lru_cache(maxsize=4096)
def _resolve(spec: str | Spec, mesh: Mesh | None) -> Spec:
    return Spec(*Parser(str(spec), mesh).parse())
