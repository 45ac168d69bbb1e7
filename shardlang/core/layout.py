"""`Layout`: a spec bound to a shape, a mesh and a dtype. A tensor without its data."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from types import EllipsisType

import attrs
import numpy as np
import torch

from shardlang.core import cuts as cutting
from shardlang.core.cuts import Cut, Factor
from shardlang.core.errors import ShardingError, pointing
from shardlang.core.mesh import Mesh, as_sizes
from shardlang.core.notation import Entry, Part, write
from shardlang.core.spec import Spec, resolve
from shardlang.core.stripes import Holding

MAX_ELEMENTS = 1 << 56  # leaves room to count bytes in 64 bits


@attrs.frozen(init=False, repr=False)
class Layout:
    """Which indices of a tensor each rank holds.

    It is kept in a normal form: axis names are resolved, neighbouring whole factors are merged, and
    `(S1*64)` is `S1` when the cut is even. Ranks are counted by mesh position, row by row.
    """

    cuts: tuple[Cut, ...]
    pending: tuple[int, ...]
    reduction: str
    mesh: Mesh
    dtype: torch.dtype

    def __init__(self, shape: Sequence[int], spec: Spec | str, mesh: Mesh, dtype: torch.dtype = torch.float32) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a Mesh, such as Mesh((2, 4)), not {type(mesh).__name__}")
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
        bound = resolve(spec, mesh)
        if bound.reduction != "sum" and dtype.is_complex:
            raise ShardingError(f'spec "{spec}" orders values, which {dtype} cannot do: use a pending sum')
        cuts = _bind(as_sizes(shape, "a tensor's shape"), bound, mesh)
        self.__attrs_init__(cuts, tuple(map(int, bound.pending)), bound.reduction, mesh, dtype)

    @staticmethod
    def of(
        cuts: Iterable[Cut],
        mesh: Mesh,
        dtype: torch.dtype,
        pending: Iterable[int] = (),
        reduction: str = "sum",
    ) -> Layout:
        """The layout with these cuts, which must use each mesh axis at most once."""
        axes = tuple(sorted(pending))
        return _of(tuple(cuts), mesh, dtype, axes, reduction if axes else "sum")

    @staticmethod
    def whole(shape: Iterable[int], mesh: Mesh, dtype: torch.dtype) -> Layout:
        return Layout.of(map(cutting.whole, shape), mesh, dtype)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(cutting.size_of, self.cuts))

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(tuple(map(_entry, self.cuts)), self.pending, self.reduction)

    @functools.cached_property
    def split_axes(self) -> tuple[int, ...]:
        """The mesh axes that split some dimension."""
        return tuple(sorted(axis for cut in self.cuts for axis in cutting.axes_of(cut)))

    @functools.cached_property
    def replica_axes(self) -> tuple[int, ...]:
        """The mesh axes along which several ranks hold the same data."""
        used = self.split_axes + self.pending
        return tuple(a for a, size in enumerate(self.mesh.shape) if size > 1 and a not in used)

    @functools.cached_property
    def replicated(self) -> bool:
        """Whether every rank holds the whole, final value."""
        return self.mesh.count(self.split_axes + self.pending) == 1

    @functools.cached_property
    def nbytes(self) -> int:
        """The bytes of the largest shard."""
        return math.prod(self.local_shape(0)) * self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.cuts)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        """The shape of the shard at mesh position `rank`."""
        return tuple([_length(cut, self.mesh, rank) for cut in self.cuts])

    def holdings(self, rank: int) -> tuple[Holding, ...]:
        """The indices that mesh position `rank` holds, by dimension."""
        coords = self.mesh.coords(rank)
        return tuple(cutting.holding(cut, self.mesh.shape, coords) for cut in self.cuts)

    def counts(self) -> np.ndarray:
        """The elements in each shard, as an array of the mesh's shape."""
        tables = (cutting.lengths(cut, self.mesh.shape) for cut in self.cuts)
        return functools.reduce(np.multiply, tables, np.ones(self.mesh.shape, dtype=np.int64))

    def with_cuts(self, cuts: Iterable[Cut]) -> Layout:
        return Layout.of(cuts, self.mesh, self.dtype, self.pending, self.reduction)

    def with_dtype(self, dtype: torch.dtype) -> Layout:
        return Layout.of(self.cuts, self.mesh, dtype, self.pending, self.reduction)

    def on(self, mesh: Mesh) -> Layout:
        """The same cuts on another mesh with the same axes, such as a slice of this one."""
        return Layout.of(self.cuts, mesh, self.dtype, self.pending, self.reduction)

    def with_pending(self, axes: Iterable[int], reduction: str = "sum") -> Layout:
        return Layout.of(self.cuts, self.mesh, self.dtype, axes, reduction)

    def without(self, axes: Iterable[int]) -> Layout:
        """No longer split over `axes`."""
        gone = set(axes)
        return self.with_cuts(cutting.without(cut, gone, self.mesh.shape) for cut in self.cuts)

    def broadcast_from(self, shape: Sequence[int]) -> Layout | None:
        """The layout in which a tensor of `shape` broadcasts to this one, shard by shard; None if it cannot."""
        pairs = list(zip(reversed(shape), reversed(self.cuts), strict=False))[::-1]
        if len(shape) > self.ndim or any(size not in (1, cutting.size_of(cut)) for size, cut in pairs):
            return None
        return self.with_cuts(cut if size == cutting.size_of(cut) else cutting.whole(1) for size, cut in pairs)

    def reduced(self) -> Layout:
        """The same cuts, with no reduction pending."""
        return self.with_pending(())

    def gathered(self) -> Layout:
        """The whole value on every rank."""
        return Layout.whole(self.shape, self.mesh, self.dtype)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.cuts, self.pending, self.reduction, self.mesh, self.dtype))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {str(self.spec)!r}, {self.mesh!r}, {self.dtype})"


@functools.lru_cache(maxsize=1 << 16)
def _of(cuts: tuple[Cut, ...], mesh: Mesh, dtype: torch.dtype, pending: tuple[int, ...], kind: str) -> Layout:
    layout = object.__new__(Layout)
    cuts = tuple(cutting.normal(cut, mesh.shape) for cut in cuts)
    layout.__attrs_init__(cuts, pending, kind, mesh, dtype)
    return layout


@functools.lru_cache(maxsize=1 << 16)
def _length(cut: Cut, mesh: Mesh, rank: int) -> int:
    return cutting.holding(cut, mesh.shape, mesh.coords(rank)).length


def _entry(cut: Cut) -> Entry:
    """A lone split factor leaves its size open, so that the spec fits other lengths too."""
    if len(cut) == 1:
        return (Part(None, cut[0].axes),)
    lone = sum(bool(factor.axes) for factor in cut) == 1
    return tuple(Part(None if lone and axes else size, axes) for size, axes in cut)


@functools.lru_cache(maxsize=4096)
def _bind(shape: tuple[int, ...], spec: Spec, mesh: Mesh) -> tuple[Cut, ...]:
    if min(shape, default=0) < 0 or math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise ShardingError(f"shape {shape} is not a tensor's: sizes are 0 or more, and 2**56 elements in all")
    written = [(i, entry) for i, entry in enumerate(spec.dims) if not isinstance(entry, EllipsisType)]
    missing = len(shape) - len(written)
    if missing < 0 or (missing and ... not in spec.dims):
        raise _wrong_count(shape, spec, len(written))
    if missing:
        gap = spec.dims.index(...)
        written[gap:gap] = [(gap, (Part(None, ()),))] * missing
    cuts = []
    for dim, (size, (place, parts)) in enumerate(zip(shape, written, strict=True)):
        stated = math.prod(part.size for part in parts if part.size)
        is_open = any(part.size is None for part in parts)
        if size % stated if is_open else size != stated:
            raise pointing(
                f'spec "{spec}" does not fit dimension {dim} of shape {shape}',
                str(spec),
                len(write(spec.dims[:place], (), "sum")),
                f"these factors make {'a multiple of ' if is_open else ''}{stated}, not {size}",
                f"State sizes that divide {size}, and leave one factor's size open.",
            )
        cut = tuple(Factor(part.size or size // stated, tuple(map(int, part.axes))) for part in parts)
        cuts.append(cutting.normal(cut, mesh.shape))
    return tuple(cuts)


def _wrong_count(shape: tuple[int, ...], spec: Spec, count: int) -> ShardingError:
    entries = [entry for entry in spec.dims if entry is not ...][: len(shape)]
    kept = write(tuple(entries), (), "sum")
    fixed = write((*entries, *[(Part(None, ()),)] * (len(shape) - count)), spec.pending, spec.reduction)
    return pointing(
        f'spec "{spec}" describes {count} dimension{"s" * (count != 1)}, but shape {shape} has {len(shape)}',
        str(spec),
        len(kept),
        "too many" if count > len(shape) else "too few",
        f'A spec has one entry per tensor dimension, and "..." stands for any number of R: try "{fixed}".',
    )
