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


def _chunks(factor: Factor, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """`chunk` for every rank, as arrays that broadcast over the axes that do not split `factor`."""
    start = np.zeros((1,) * len(grid), dtype=np.int64)
    length = start + factor.size
    for axis in factor.axes:
        coords = np.arange(grid[axis]).reshape([-1 if a == axis else 1 for a in range(len(grid))])
        step = -(-length // grid[axis])
        skipped = np.minimum(step * coords, length)
        start, length = start + skipped, np.minimum(step, length - skipped)
    return start, length


@functools.lru_cache(maxsize=1 << 14)
def lengths(cut: Cut, grid: Grid) -> np.ndarray:
    """How many indices each rank holds."""
    return functools.reduce(np.multiply, (_chunks(factor, grid)[1] for factor in cut))


@functools.lru_cache(maxsize=1 << 14)
def digits(cut: Cut, grid: Grid) -> dict[int, tuple]:
    """For each axis that splits, a key that is equal in two cuts of a dimension only if it selects the same indices."""
    found: dict[int, tuple] = {}
    period = size_of(cut)
    for size, axes in cut:
        pieces = 1
        for i, axis in enumerate(axes):
            pieces *= grid[axis]
            if grid[axis] > 1:
                found[axis] = (period // pieces,) if size % pieces == 0 else (period, size, axes[: i + 1])
        period //= max(size, 1)
    return found


def _refines(inner: Cut, outer: Cut, grid: Grid) -> bool:
    """Whether `inner` splits as `outer` does, and perhaps further."""
    return digits(outer, grid).items() <= digits(inner, grid).items()


@functools.lru_cache(maxsize=1 << 14)
def overlaps(first: Cut, second: Cut, grid: Grid) -> np.ndarray:
    """How many indices each rank holds under both cuts."""
    if _refines(first, second, grid):
        return lengths(first, grid)
    if _refines(second, first, grid):
        return lengths(second, grid)
    if [factor.size for factor in first] == [factor.size for factor in second]:
        count = np.ones((), dtype=np.int64)
        for one, other in zip(first, second, strict=True):
            (a, m), (b, n) = _chunks(one, grid), _chunks(other, grid)
            count = count * np.maximum(np.minimum(a + m, b + n) - np.maximum(a, b), 0)
        return count
    if (periods := _periods(first, second, grid)) is not None:
        return _overlaps_of_even_cuts(first, second, periods, grid)

    def shared(coords: tuple[int, ...]) -> int:
        return sum(s.length for s in common(holding(first, grid, coords), holding(second, grid, coords)))

    return tabulate(shared, axes_of(first + second), grid)


def _periods(first: Cut, second: Cut, grid: Grid) -> list[int] | None:
    """The strides at which two even cuts change rank, largest first, if each divides the one before."""
    keys = [(axis, key) for cut in (first, second) for axis, key in digits(cut, grid).items()]
    if not size_of(first) or any(len(key) > 1 for _, key in keys):
        return None
    ends = {1, size_of(first), *(key[0] * n for axis, key in keys for n in (1, grid[axis]))}
    periods = sorted(ends, reverse=True)
    return periods if all(high % low == 0 for high, low in itertools.pairwise(periods)) else None


def _overlaps_of_even_cuts(first: Cut, second: Cut, periods: list[int], grid: Grid) -> np.ndarray:
    """An index is a number with a digit between each two periods. A rank's coordinates fix some of its digits."""
    count = np.ones((1,) * len(grid), dtype=np.int64)
    for high, low in itertools.pairwise(periods):
        fixed = [
            _chunks(Factor(grid[axis], (axis,)), grid)[0] // (low // stride) % (high // low)
            for cut in (first, second)
            for axis, (stride,) in digits(cut, grid).items()
            if stride <= low < stride * grid[axis]
        ]
        count = count * (fixed[0] == fixed[-1] if fixed else high // low)
    return count


@functools.lru_cache(maxsize=1 << 14)
def within(inner: Cut, outer: Cut, grid: Grid) -> bool:
    """Whether every rank's indices under `inner` are among its indices under `outer`."""
    return _refines(inner, outer, grid) or bool((overlaps(inner, outer, grid) == lengths(inner, grid)).all())


def same_indices(first: Cut, second: Cut, grid: Grid) -> bool:
    return first == second or (within(first, second, grid) and within(second, first, grid))


def split_further(cut: Cut, axis: int, grid: Grid, first: bool = False) -> Cut:
    """`cut`, with each piece of its longest factor, or of its `first`, split over `axis` too."""
    at = 0 if first else max(range(len(cut)), key=lambda i: chunk(cut[i], grid, (0,) * len(grid))[1])
    return (*cut[:at], Factor(cut[at].size, (*cut[at].axes, axis)), *cut[at + 1 :])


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
