"""Where a dimension can be split so that the split survives the graph's views: between heads, or rows.

A segment `(outer, size, inner)` sees a dimension as outer x size x inner, and splits the middle factor. The
dimensions of the inputs and the free indices of attention are the first segments. Each op's signature
passes segments between its tensors, in both directions, until none is new.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from shardlang.core.cuts import Cut, Factor, Grid, normal
from shardlang.rules.binding import Binding, Dims


class Segment(NamedTuple):
    outer: int
    size: int
    inner: int


Home: TypeAlias = tuple[Hashable, Segment]  # a tensor's dimension or an op's index, and a segment in it
Split: TypeAlias = dict[Home, tuple[int, ...]]  # the mesh axes that split each home, the major one first


class Together(NamedTuple):
    """In the place of an index: an axis with this home splits all these `homes`, as in a dispatch to experts."""

    homes: tuple[Home, ...]


class Use(NamedTuple):
    """An op: its binding, and a name for each of its operands and results."""

    binding: Binding
    tensors: tuple[Hashable, ...]
    seeds: bool


class Segments:
    def __init__(self, uses: Iterable[Use], inputs: Iterable[tuple[Hashable, Sequence[int]]]) -> None:
        self._found: dict[tuple[Hashable, int], set[Segment]] = collections.defaultdict(set)
        for name, shape in inputs:
            for dim, size in enumerate(shape):
                self._found[name, dim].add(Segment(1, size, 1))
        uses, count = list(uses), -1
        while count < (count := sum(map(len, self._found.values()))):
            for use in uses + uses[::-1]:
                self._spread(use)

    def of_dimension(self, name: Hashable, dim: int) -> set[Segment]:
        return self._found[name, dim]

    def of_indices(self, use: Use) -> dict[str, set[Segment]]:
        sizes = use.binding.sizes
        found = {index: {Segment(1, sizes[index], 1)} if use.seeds else set() for index in use.binding.free}
        for name, dim, index, before, after in _places(use):
            for outer, size, inner in self._found[name, dim] if index in found else ():
                part = math.gcd(size, before * sizes[index] // outer) if before * sizes[index] % outer == 0 else 1
                if outer % before == 0 and part > 1:  # of a segment that spans several indices, the major part
                    found[index].add(Segment(outer // before, part, size * inner // part // after))
        return found

    def _spread(self, use: Use) -> None:
        found = self.of_indices(use)
        for name, dim, index, before, after in _places(use):
            self._found[name, dim] |= {Segment(o * before, n, i * after) for o, n, i in found.get(index, ()) if n > 1}


def _places(use: Use) -> Iterator[tuple[Hashable, int, str, int, int]]:
    terms: tuple[Dims, ...] = use.binding.inputs + use.binding.outputs
    for name, dims in zip(use.tensors, terms, strict=False):
        for dim, indices in enumerate(dims):
            sizes = [use.binding.sizes[index] for index in indices]
            for i, index in enumerate(indices if 0 not in sizes else ()):
                if index not in use.binding.rule.stretched:  # its size varies, so it is split only as a whole
                    yield name, dim, index, math.prod(sizes[:i]), math.prod(sizes[i + 1 :])


def splits(homes: Sequence[Home], grid: Grid, any_order: bool = False) -> Iterator[dict[Any, Cut]]:
    """Each way for every mesh axis to take one of `homes`, or none, that leaves no rank empty."""
    found = (cuts_of(split, grid) for split in every_split(homes, grid, any_order))
    return (cuts for cuts in found if cuts is not None)


def every_split(homes: Sequence[Home], grid: Grid, any_order: bool) -> Iterator[Split]:
    """Without `any_order`, the axes that share a home are in the mesh's order."""
    axes = [axis for axis, size in enumerate(grid) if size > 1]
    for choice in itertools.product([None, *homes], repeat=len(axes)):
        taken = {home: tuple(a for a, c in zip(axes, choice, strict=True) if c == home) for home in choice if home}
        for orders in itertools.product(*(itertools.permutations(on) if any_order else [on] for on in taken.values())):
            yield dict(zip(taken, orders, strict=True))


def cuts_of(split: Split, grid: Grid) -> dict[Any, Cut] | None:
    """The cut of each dimension or index that is split; None if a rank is left empty, or two segments overlap."""
    parts = collections.defaultdict(list)
    for (key, segment), axes in sorted(_apart(split).items(), key=lambda pair: pair[0][1]):
        if math.prod(grid[axis] for axis in axes) > segment.size:
            return None
        parts[key].append((segment, axes))
    cuts = {key: _cut(segments, grid) for key, segments in parts.items()}
    return cuts if all(cuts.values()) else None


def _apart(split: Split) -> Split:
    """The same split, with each home that stands for several replaced by those."""
    found = {home: axes for home, axes in split.items() if not isinstance(home[0], Together)}
    for (key, _), axes in split.items():
        for home in key.homes if isinstance(key, Together) else ():
            found[home] = tuple(sorted(found.get(home, ()) + axes))
    return found


def _cut(segments: list[tuple[Segment, tuple[int, ...]]], grid: Grid) -> Cut:
    """The cut with these segments split; empty if they overlap."""
    factors, covered = [], 1
    for (outer, size, _), axes in segments:
        if outer % covered:
            return ()
        factors += [Factor(outer // covered), Factor(size, axes)]
        covered = outer * size
    return normal((*factors, Factor(segments[-1][0].inner)), grid)
