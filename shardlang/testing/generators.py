"""Hypothesis strategies for meshes, shapes, specs and layouts. Each shrinks toward the small and the whole."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from hypothesis import strategies as st

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.notation import REDUCTIONS, Part
from shardlang.core.spec import Spec

SIZES = (1, 2, 3, 0, 4, 5, 6, 7, 8, 11, 12, 13)
_PENDING = -1  # a mesh axis's home, if it is not a dimension or None


@st.composite
def meshes(draw: st.DrawFn, *, min_axes: int = 1, max_axes: int = 3, max_ranks: int = 12) -> Mesh:
    """Simulated meshes. An axis has 1 to 5 ranks, and the ranks may come in any order."""
    if not 1 <= min_axes <= max_axes or max_ranks < 1:
        raise ShardingError(f"no mesh has {min_axes} to {max_axes} axes and at most {max_ranks} ranks")
    shape: list[int] = []
    for _ in range(draw(st.integers(min_axes, max_axes))):
        shape.append(draw(st.sampled_from([n for n in (2, 3, 1, 4, 5) if n * math.prod(shape) <= max_ranks])))
    shuffled = draw(st.integers(0, 3)) == 3
    return Mesh(shape, ranks=draw(st.permutations(range(math.prod(shape)))) if shuffled else None, simulate=True)


def shapes(*, min_dims: int = 0, max_dims: int = 3, min_size: int = 0) -> st.SearchStrategy[tuple[int, ...]]:
    """Small shapes, with 0, 1 and primes among their sizes."""
    sizes = st.sampled_from([size for size in SIZES if size >= min_size] or [min_size])
    return st.integers(min_dims, max_dims).flatmap(lambda ndim: st.tuples(*[sizes] * ndim))


@st.composite
def specs(
    draw: st.DrawFn,
    ndim: int,
    mesh: Mesh,
    *,
    pending: bool | Sequence[str] = False,
    factored: bool = False,
    shape: Sequence[int] | None = None,
) -> Spec:
    """Specs for `ndim` dimensions on `mesh`, with any number of axes on a dimension, in any order.

    `pending` allows pending reductions: all kinds, or those listed. The specs fit every shape, unless
    they may be `factored`, which needs the `shape`.
    """
    if (factored and shape is None) or (shape is not None and len(shape) != ndim):
        raise ShardingError(f"specs got shape={shape}: factored specs need a shape, of {ndim} dimensions")
    kinds = REDUCTIONS if pending is True else (pending,) if isinstance(pending, str) else tuple(pending or ())
    places = st.sampled_from([None, *range(ndim), *([_PENDING] if kinds else [])])
    homes = {axis: draw(places) for axis in draw(st.permutations(range(mesh.ndim)))}

    def axes(home: int) -> tuple[int, ...]:
        return tuple(axis for axis in homes if homes[axis] == home)

    dims = [_entry(draw, axes(dim), shape[dim] if factored and shape else 0) for dim in range(ndim)]
    return Spec(tuple(dims), axes(_PENDING), draw(st.sampled_from(kinds)) if axes(_PENDING) else "sum")


def _entry(draw: st.DrawFn, axes: tuple[int, ...], size: int) -> tuple[Part, ...]:
    """A dimension that is split over `axes`; perhaps in up to three factors, if it has a `size`."""
    if not (axes and size > 1 and draw(st.booleans())):
        return (Part(None, axes),)
    sizes = []
    for _ in range(2):
        sizes.append(draw(st.sampled_from([n for n in range(1, min(size, 256) + 1) if size % n == 0])))
        size //= sizes[-1]
    homes = {axis: draw(st.integers(0, 2)) for axis in axes}
    return tuple(Part(n, tuple(a for a in axes if homes[a] == i)) for i, n in enumerate([*sizes, size]))


@st.composite
def layouts(
    draw: st.DrawFn,
    *,
    shape: Sequence[int] | st.SearchStrategy[tuple[int, ...]] | None = None,
    mesh: Mesh | st.SearchStrategy[Mesh] | None = None,
    dtypes: Sequence[torch.dtype] = (torch.float32,),
    pending: bool | Sequence[str] = False,
    factored: bool = False,
) -> Layout:
    """Layouts, most of them uneven, and many with empty shards. `shape` and `mesh` are values or strategies."""
    mesh = mesh if isinstance(mesh, Mesh) else draw(meshes() if mesh is None else mesh)
    shape = shapes() if shape is None else shape
    sizes = draw(shape) if isinstance(shape, st.SearchStrategy) else tuple(shape)
    dtype = draw(st.sampled_from(dtypes))
    pending = ["sum"] if pending is True and dtype.is_complex else pending
    return Layout(sizes, draw(specs(len(sizes), mesh, pending=pending, factored=factored, shape=sizes)), mesh, dtype)
