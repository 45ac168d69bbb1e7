"""Who attends to what, when queries and keys are both split along the sequence. Nothing here touches a tensor.

Each rank's queries are two halves. Under a causal mask the late ranks have the most to do, so the schedule is
*folded*: rank r does the second half of rank n-1-r, against all keys but that rank's own. Every rank then has the
work of n/2 blocks, and the keys stay in order.

Keys travel in rounds, so that a rank never holds many. Each round brings a slice of every block that the rank needs,
and not one whole block, so that the ranks have equal work in each round too.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import attrs

Seen: TypeAlias = tuple[range, ...]  # of each rank's keys, those that some queries attend to

UNBOUNDED = 1 << 60
NOTHING = range(0)
WORTH_FOLDING = 1.1  # the busiest rank's work, over what it would be


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop)) or NOTHING


def hull(ranges: Iterable[range]) -> range:
    """The shortest range that covers them all."""
    filled = [own for own in ranges if own]
    return range(min(own.start for own in filled), max(own.stop for own in filled)) if filled else NOTHING


def part(whole: range, index: int, count: int) -> range:
    """One of `count` nearly equal parts."""
    return whole[len(whole) * index // count : len(whole) * (index + 1) // count]


@attrs.frozen
class Band:
    """Query i sees key j if `low <= j - i <= high`."""

    low: int = -UNBOUNDED
    high: int = UNBOUNDED

    def keys_of(self, rows: range) -> range:
        """The keys that any of these queries sees."""
        return range(rows.start + self.low, rows.stop + self.high) if rows else NOTHING

    def rows_of(self, keys: range) -> range:
        return range(keys.start - self.high, keys.stop - self.low) if keys else NOTHING

    def covers(self, rows: range, keys: range) -> bool:
        return self.low <= keys[0] - rows[-1] and keys[-1] - rows[0] <= self.high


EVERYTHING, CAUSAL = Band(), Band(high=0)


class Portion(NamedTuple):
    """Some queries, and the keys against which one rank runs them."""

    rows: range
    seen: Seen

    @property
    def work(self) -> int:
        return len(self.rows) * sum(map(len, self.seen))


@attrs.frozen(eq=False)
class Schedule:
    portions: Sequence[tuple[Portion, Portion, Portion]]  # by rank: its halves, and its partner's second half
    fetched: Sequence[Seen]  # by rank, the keys that it gets from each other rank
    rounds: int

    @functools.cached_property
    def is_folded(self) -> bool:
        return any(guest.rows for _, _, guest in self.portions)

    def partner(self, rank: int) -> int:
        return len(self.portions) - 1 - rank

    def lends(self, rank: int) -> bool:
        """Whether its partner works on its second half."""
        return bool(self.portions[self.partner(rank)][2].rows)

    def arriving(self, rank: int, turn: int) -> list[range]:
        """The keys that a rank gets in one round, from each rank."""
        return [part(keys, turn, self.rounds) for keys in self.fetched[rank]]

    def leaving(self, rank: int, turn: int) -> list[range]:
        return [part(wanted[rank], turn, self.rounds) for wanted in self.fetched]


@attrs.frozen(cache_hash=True)
class Split:
    """The sequence, as the ranks along `axes` hold it."""

    axes: tuple[int, ...]
    queries: tuple[range, ...]
    keys: tuple[range, ...]
    room: int  # for keys that a rank has fetched
    has_all_keys: bool = False  # whether each rank holds the others' too
    may_fold: bool = True

    def halves(self, rank: int) -> list[range]:
        return [part(self.queries[rank], half, 2) for half in range(2)]

    def held(self, rank: int) -> range:
        return hull(self.keys) if self.has_all_keys else self.keys[rank]


@functools.lru_cache(maxsize=64)
def schedule_of_band(split: Split, band: Band) -> Schedule:
    def seen(rows: range) -> Seen:
        visible = band.keys_of(rows)
        return tuple(overlap(visible, keys) for keys in split.keys)

    return schedule(split, [list(map(seen, split.halves(rank))) for rank in range(len(split.keys))])


def schedule(split: Split, seen: Sequence[Sequence[Seen]]) -> Schedule:
    """`seen` has, for each rank, what each half of its queries sees."""
    count = len(seen)
    halves = [list(map(Portion, split.halves(rank), seen[rank])) for rank in range(count)]
    nobody = Portion(NOTHING, (NOTHING,) * count)

    def divided(rank: int) -> tuple[Portion, Portion]:
        """Its second half: what stays, and what its partner does."""
        rows, all_keys = second = halves[rank][1]
        home = Portion(rows, tuple(keys if source == rank else NOTHING for source, keys in enumerate(all_keys)))
        away = Portion(rows, tuple(NOTHING if source == rank else keys for source, keys in enumerate(all_keys)))
        return (home, away) if away.work and 2 * rank + 1 != count else (second, nobody)

    def busiest(portions: Sequence[Sequence[Portion]]) -> int:
        return max(sum(portion.work for portion in own) for own in portions)

    portions = [(first, second, nobody) for first, second in halves]
    if split.may_fold:
        seconds = list(map(divided, range(count)))
        folded = [(halves[rank][0], seconds[rank][0], seconds[count - 1 - rank][1]) for rank in range(count)]
        if busiest(portions) > WORTH_FOLDING * busiest(folded):
            portions = folded
    fetched = [
        tuple(
            NOTHING if source == rank or split.has_all_keys else hull(portion.seen[source] for portion in own)
            for source in range(count)
        )
        for rank, own in enumerate(portions)
    ]
    most = max(sum(map(len, wanted)) for wanted in fetched)
    return Schedule(portions, fetched, -(-most // split.room))
