"""How one dimension is cut: a row-major product of factors, each whole or split over mesh axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from shardlang.core.stripes import Holding, Window, common

Grid: TypeAlias = tuple[int, ...]  # a mesh's shape


class Factor(NamedTuple):
    size: int
    axes: tuple[int, ...] = ()


Cut: TypeAlias = tuple[Factor, ...]


def whole(size: int) -> Cut:
    return (Factor(size),)


def size_of(cut: Cut) -> int:
    return math.prod(factor.size for factor in cut)


def axes_of(cut: Iterable[Factor]) -> tuple[int, ...]:
    return tuple(axis for factor in cut for axis in factor.axes)


@functools.lru_cache(maxsize=1 << 14)
def normal(cut: Cut, grid: Grid) -> Cut:
    """`cut` with each whole factor merged into a neighbour before it that is whole or evenly cut."""
    if size_of(cut) == 0:
        return (Factor(0, axes_of(cut)),)
    merged: list[Factor] = []
    for factor in cut:
        if merged and not factor.axes and merged[-1].size % math.prod(grid[a] for a in merged[-1].axes) == 0:
            merged[-1] = Factor(merged[-1].size * factor.size, merged[-1].axes)
        elif factor != Factor(1):
            merged.append(factor)
    return tuple(merged) or whole(1)


def without(cut: Cut, axes: Iterable[int], grid: Grid) -> Cut:
    """`cut`, no longer split over `axes`."""
    gone = set(axes)
    return normal(tuple(Factor(size, tuple(a for a in kept if a not in gone)) for size, kept in cut), grid)


def chunk(factor: Factor, grid: Grid, coords: Sequence[int]) -> tuple[int, int]:
    """The start and length of a rank's piece: `torch.chunk`'s rule, one axis after another."""
    start, length = 0, factor.size
    for axis in factor.axes:
        step = -(-length // grid[axis])
        skipped = min(step * coords[axis], length)
        start, length = start + skipped, min(step, length - skipped)
    return start, length


def holding(cut: Cut, grid: Grid, coords: Sequence[int]) -> Holding:
    windows, stride = [], 1
    for factor in reversed(cut):
        start, length = chunk(factor, grid, coords)
        if length != factor.size:
            windows.append(Window(factor.size * stride, start * stride, length * stride))
        stride *= factor.size
    return Holding(stride, tuple(reversed(windows)))


def spread(axes: Iterable[int], grid: Grid) -> list[tuple[int, ...]]:
    """All coordinates along `axes`, with 0 on the other axes."""
    chosen = set(axes)
    return list(itertools.product(*(range(n if a in chosen else 1) for a, n in enumerate(grid))))


def tabulate(value: Callable[[tuple[int, ...]], int], axes: tuple[int, ...], grid: Grid) -> np.ndarray:
    """`value` of each coordinate, as an array that broadcasts over the axes it does not depend on."""
    shape = [n if a in axes else 1 for a, n in enumerate(grid)]
    return np.array([value(coords) for coords in spread(axes, grid)], dtype=np.int64).reshape(shape)


@functools.lru_cache(maxsize=1 << 14)
def lengths(cut: Cut, grid: Grid) -> np.ndarray:
    """How many indices each rank holds."""
    return tabulate(lambda coords: math.prod(chunk(f, grid, coords)[1] for f in cut), axes_of(cut), grid)


@functools.lru_cache(maxsize=1 << 14)
def overlaps(first: Cut, second: Cut, grid: Grid) -> np.ndarray:
    """How many indices each rank holds under both cuts."""
    if first == second or not axes_of(second):
        return lengths(first, grid)
    if not axes_of(first):
        return lengths(second, grid)

    def shared(coords: tuple[int, ...]) -> int:
        return sum(s.length for s in common(holding(first, grid, coords), holding(second, grid, coords)))

    return tabulate(shared, axes_of(first + second), grid)


@functools.lru_cache(maxsize=1 << 14)
def within(inner: Cut, outer: Cut, grid: Grid) -> bool:
    """Whether every rank's indices under `inner` are among its indices under `outer`."""
    return bool((overlaps(inner, outer, grid) == lengths(inner, grid)).all())


def same_indices(first: Cut, second: Cut, grid: Grid) -> bool:
    return first == second or (within(first, second, grid) and within(second, first, grid))


@functools.lru_cache(maxsize=1 << 14)
def divide(cut: Cut, sizes: tuple[int, ...], grid: Grid) -> tuple[Cut, ...] | None:
    """The cuts of a dimension viewed as `sizes`, or None if no cuts hold the same elements."""
    if len(sizes) == 1:
        return (normal(cut, grid),)
    if 0 in sizes:
        return None
    head: list[Factor] = []
    rest, missing = list(cut), sizes[0]
    # A split factor of size 1 goes to the first dimension of size 1 that it meets.
    while rest and missing % rest[0].size == 0 and (missing > 1 or (sizes[0] == 1 and not head)):
        missing //= rest[0].size
        head.append(rest.pop(0))
    if missing > 1:
        halves = _halve(rest[0], missing, grid)
        if halves is None:
            return None
        head.append(halves[0])
        rest[0] = halves[1]
    tail = divide(tuple(rest), sizes[1:], grid)
    return None if tail is None else (normal(tuple(head), grid), *tail)


def _halve(factor: Factor, major: int, grid: Grid) -> Cut | None:
    if factor.size % major:
        return None
    for count in range(len(factor.axes), -1, -1):
        halves = (Factor(major, factor.axes[:count]), Factor(factor.size // major, factor.axes[count:]))
        if same_indices(halves, (factor,), grid):
            return halves
    return None
