"""Sets of indices along one dimension, as periodic windows and strided intervals.

A rank holds index i when i passes one window for each split factor of the dimension. Intersecting
two holdings is then a conjunction of windows, and its cost depends on their periods, not on the
number of elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple


class Window(NamedTuple):
    """Passes i when (i - start) mod period < width."""

    period: int
    start: int
    width: int


class Stripe(NamedTuple):
    """The indices start + k0 * stride0 + k1 * stride1 + ..., for levels of (count, stride)."""

    start: int
    levels: tuple[tuple[int, int], ...]

    @property
    def length(self) -> int:
        return math.prod(count for count, _ in self.levels)


class Holding(NamedTuple):
    """The indices of `range(size)` that pass `windows`, which nest, outermost first."""

    size: int
    windows: tuple[Window, ...]

    @property
    def length(self) -> int:
        return self.below(self.size)

    @property
    def first(self) -> int:
        """Where the held indices start, if they are one interval."""
        return self.windows[0].start if self.windows else 0

    def below(self, index: int) -> int:
        """How many held indices are less than `index`: a held index's place in the shard."""
        if not self.windows:
            return index
        period, start, width = self.windows[0]
        inner = Holding(width, self.windows[1:])
        cycles, rest = divmod(index, period)
        return cycles * inner.length + inner.below(min(max(rest - start, 0), width))

    def mirrored(self) -> Holding:
        """The same elements, once the dimension is flipped."""
        return Holding(self.size, tuple(Window(p, p - s - w, w) for p, s, w in self.windows))

    def locate(self, stripe: Stripe, shift: int = 0) -> Stripe:
        """Where the held indices `stripe + shift` lie in the shard."""
        start = stripe.start + shift
        first = self.below(start)
        return Stripe(first, tuple((n, self.below(start + step) - first) for n, step in stripe.levels))

    def stripes(self) -> list[Stripe]:
        return _passing(self.windows, 0, self.size)

    def count_intervals(self) -> int:
        """How many pairs `intervals` would give, without listing them."""
        return sum(stripe.length // max(stripe.levels[-1][0], 1) for stripe in self.stripes())

    def intervals(self) -> list[tuple[int, int]]:
        """The held indices as (start, stop) pairs, ascending: their order in the shard."""
        found = []
        for start, (*outer, (length, _)) in self.stripes():
            starts = [start]
            for count, stride in outer:
                starts = [s + k * stride for s in starts for k in range(count)]
            found += [(s, s + length) for s in starts]
        return sorted(found)


def common(source: Holding, target: Holding, shift: int = 0) -> list[Stripe]:
    """The indices i that `target` holds and for which `source` holds i + shift."""
    windows = [*target.windows, *(Window(p, s - shift, w) for p, s, w in source.windows)]
    return _passing(sorted(windows, reverse=True), max(0, -shift), min(target.size, source.size - shift))


def _passing(windows: Sequence[Window], low: int, high: int) -> list[Stripe]:
    if low >= high or any(window.width == 0 for window in windows):
        return []
    if not windows:
        return [Stripe(low, ((high - low, 1),))]
    cycle = math.lcm(*(window.period for window in windows))
    repeats = (high - low) // cycle
    if repeats > 1:
        first = _passing(windows, low, low + cycle)
        repeated = [Stripe(start, ((repeats, cycle), *levels)) for start, levels in first]
        return repeated + _passing(windows, low + repeats * cycle, high)
    period, start, width = windows[0]
    return [
        stripe
        for opening in range(low - (low - start) % period, high, period)
        for stripe in _passing(windows[1:], max(opening, low), min(opening + width, high))
    ]
