"""Where a dimension can be split so that the split survives the graph's views: between heads, or rows.

A slot `(outer, size, inner)` sees a dimension as outer x size x inner, and splits the middle factor. The
dimensions of the inputs and the free indices of attention are the first slots. Each op's signature
passes slots between its tensors, in both directions, until none is new.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from shardlang.core.cuts import Cut, Factor, normal
from shardlang.rules.binding import Binding, Dims


class Slot(NamedTuple):
    outer: int
    size: int
    inner: int


class Use(NamedTuple):
    """An op: its binding, and a name for each of its operands and results."""

    binding: Binding
    tensors: tuple[Hashable, ...]
    seeds: bool


class Slots:
    def __init__(self, uses: Iterable[Use], inputs: Iterable[tuple[Hashable, Sequence[int]]]) -> None:
        self._found: dict[tuple[Hashable, int], set[Slot]] = collections.defaultdict(set)
        for name, shape in inputs:
            for dim, size in enumerate(shape):
                self._found[name, dim].add(Slot(1, size, 1))
        uses, count = list(uses), -1
        while count < (count := sum(map(len, self._found.values()))):
            for use in uses + uses[::-1]:
                self._spread(use)

    def of_dimension(self, name: Hashable, dim: int) -> set[Slot]:
        return self._found[name, dim]

    def of_indices(self, use: Use) -> dict[str, set[Slot]]:
        sizes = use.binding.sizes
        found = {index: {Slot(1, sizes[index], 1)} if use.seeds else set() for index in use.binding.free}
        for name, dim, index, before, after in _places(use):
            for outer, size, inner in self._found[name, dim] if index in found else ():
                part = math.gcd(size, before * sizes[index] // outer) if before * sizes[index] % outer == 0 else 1
                if outer % before == 0 and part > 1:  # of a slot that spans several indices, the major part
                    found[index].add(Slot(outer // before, part, size * inner // part // after))
        return found

    def _spread(self, use: Use) -> None:
        found = self.of_indices(use)
        for name, dim, index, before, after in _places(use):
            self._found[name, dim] |= {Slot(o * before, n, i * after) for o, n, i in found.get(index, ()) if n > 1}


def _places(use: Use) -> Iterator[tuple[Hashable, int, str, int, int]]:
    terms: tuple[Dims, ...] = use.binding.inputs + use.binding.outputs
    for name, dims in zip(use.tensors, terms, strict=False):
        for dim, indices in enumerate(dims):
            sizes = [use.binding.sizes[index] for index in indices]
            for i, index in enumerate(indices if 0 not in sizes else ()):
                yield name, dim, index, math.prod(sizes[:i]), math.prod(sizes[i + 1 :])


def splits(
    homes: Sequence[tuple[Hashable, Slot]], grid: tuple[int, ...], any_order: bool = False
) -> Iterator[dict[Hashable, Cut]]:
    """Each way for every mesh axis to take one of `homes`, or none, that leaves no rank empty."""
    axes = [axis for axis, size in enumerate(grid) if size > 1]
    for choice in itertools.product([None, *homes], repeat=len(axes)):
        taken = {home: tuple(a for a, c in zip(axes, choice, strict=True) if c == home) for home in choice if home}
        if all(math.prod(grid[a] for a in on) <= slot.size for (_, slot), on in taken.items()):
            for orders in itertools.product(
                *(itertools.permutations(on) if any_order else [on] for on in taken.values())
            ):
                parts = collections.defaultdict(list)
                for (key, slot), on in sorted(zip(taken, orders, strict=True), key=lambda pair: pair[0][1]):
                    parts[key].append((slot, on))
                cuts = {key: _cut(slots, grid) for key, slots in parts.items()}
                if all(cuts.values()):
                    yield cuts


def _cut(slots: list[tuple[Slot, tuple[int, ...]]], grid: tuple[int, ...]) -> Cut:
    """The cut with these slots split; empty if they overlap."""
    factors, covered = [], 1
    for (outer, size, _), axes in slots:
        if outer % covered:
            return ()
        factors += [Factor(outer // covered), Factor(size, axes)]
        covered = outer * size
    return normal((*factors, Factor(slots[-1][0].inner)), grid)
