"""Choosing what to recompute, so that a training step meets a memory budget in the least time.

1. Forward is cut into segments, at points where little is live. What crosses a cut is never recomputed, so backward
   holds the recomputed tensors of about one segment at a time.
2. In a segment, the choice that minimises `seconds + price * saved bytes` is a minimum cut of its graph. As the price
   rises, that gives a series of choices, each saving less. Equal segments share their series.
3. The segments take their next choices in the order of seconds for each byte freed, until the step's peak fits.

All figures are whole numbers that follow from the programs alone, so every rank decides alike.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.graph.program import Apply, Compute, Instruction, Program, Reshard, Value
from shardlang.jit.min_cut import Edge, source_side
from shardlang.jit.recompute import Producer, Recomputation
from shardlang.rules.costs import Hardware
from shardlang.rules.table import TABLE

Choice: TypeAlias = frozenset[Producer]
Peak: TypeAlias = Callable[[Choice], int]
NOTHING: Choice = frozenset()
CUTTINGS = 3  # ways to cut forward into segments that are tried before a budget is refused
HOPELESS = 1.25  # times the budget: another cutting will not bring such a peak within it
SHALLOW = 400  # producers, which is about eight transformer blocks
WORTH_FUSING = 16 << 20  # saved bytes. With fewer, a step is bound by its calls and not by memory.
_FUSIBLE = ("_to_copy", "clone", "cat", "mean", "sum", "native_layer_norm", "_fused_rms_norm")
_ONE_RANK = Mesh(1)


def cheapest_within(
    budget: int,
    recomputation: Recomputation,
    backward: Program,
    hardware: Hardware,
    peaks: Sequence[Peak],
    thorough: bool,
) -> tuple[Choice, int]:
    """The producers to run again, and the step's peak. `peaks` are for the ways to run it, the preferred one first.

    If nothing fits, that peak is a budget that can be met. It takes a `thorough` search to make it the smallest.
    """
    if peaks[0](NOTHING) <= budget:
        return NOTHING, peaks[0](NOTHING)
    graph = _Graph(recomputation, backward, hardware)
    series = functools.cache(functools.partial(_Series, graph))
    ways = list(itertools.product(peaks, graph.cuttings()[:CUTTINGS]))

    def within(limit: int) -> tuple[Choice, int] | None:
        for peak, segments in ways:
            if (chosen := series(segments).first_within(limit, peak)) is not None:
                return chosen, peak(chosen)
        return None

    most = series(ways[0][1]).choice(None)
    is_hopeless = not thorough and peaks[0](most) > HOPELESS * budget
    if not is_hopeless and (found := within(budget)):
        return found
    if not thorough:
        return most, peaks[0](most)
    ends = [(peak, series(segments).choice(None)) for peak, segments in ways]
    lowest = min(((chosen, peak(chosen)) for peak, chosen in ends), key=lambda pair: pair[1])
    # In a shallow model, recomputing more can raise the peak, so the end of a series need not be its lowest point.
    while len(recomputation.producers) <= SHALLOW and (lower := within(lowest[1] - 1)):
        lowest = lower
    return lowest


def cheap_when_fused(recomputation: Recomputation, backward: Program, hardware: Hardware) -> Choice:
    """What saves the most memory among pointwise ops and norms, which a compiler runs inside backward's own kernels."""
    if sum(memory.nbytes for memory in recomputation.saved.keys() - recomputation.callers) < WORTH_FUSING:
        return NOTHING
    graph = _Graph(recomputation, backward, hardware, only_fusible=True)
    return _Series(graph, graph.cuttings()[0]).choice(None)


def _is_fusible(step: Instruction) -> bool:
    op = step.op if isinstance(step, Apply) else step.task.op if isinstance(step, Compute) else None
    name = _torch.aten_name(op)
    return bool(name) and (torch.Tag.pointwise in op.tags or name in _FUSIBLE)  # type: ignore[union-attr]


class _Tensor(NamedTuple):
    """Memory that a segment makes or reads."""

    nbytes: int | None  # that saving it adds. None if it cannot be saved.
    maker: int | None  # its producer's place in the segment. None if that is not run again.
    is_needed: bool  # by backward itself


class _Segment(NamedTuple):
    """A segment with nothing but numbers in it, so that those of repeated blocks are equal."""

    tensors: tuple[_Tensor, ...]
    producers: tuple[tuple[int, tuple[int, ...]], ...]  # the picoseconds of each, and the tensors that it reads


class _Option(NamedTuple):
    recomputed: frozenset[int]
    picoseconds: int
    nbytes: int  # that stay saved


class _Graph:
    """Forward's producers, with what each costs to run again, and what its results cost to save."""

    def __init__(
        self, recomputation: Recomputation, backward: Program, hardware: Hardware, only_fusible: bool = False
    ) -> None:
        self._recomputation, self._hardware, self._only_fusible = recomputation, hardware, only_fusible
        self._moved_anyway = set(recomputation.repeated_moves(backward).values())
        self._order = _in_order_of_use(recomputation)
        self._last_read = {memory: place for place, producer in enumerate(self._order) for memory in producer.reads}
        self._picoseconds = functools.cache(self._time_of)
        self.options = functools.cache(_options)

    def cuttings(self) -> list[tuple[range, ...]]:
        """Ways to cut forward into segments, by the least that each would let a step hold at once."""
        ends = list(itertools.accumulate(map(self._held_bytes, self._order), initial=0))
        counts = sorted({round(1.4**power) for power in range(20) if 1.4**power <= len(self._order)})
        found: dict[tuple[range, ...], int] = {}
        for count in counts:
            segments, crossing = self._cut(ends, math.ceil(ends[-1] / count))
            found[segments] = crossing + max(ends[segment.stop] - ends[segment.start] for segment in segments)
        return sorted(found, key=found.__getitem__)

    def producers(self, places: range) -> list[Producer]:
        return self._order[places.start : places.stop]

    def segment(self, places: range) -> _Segment:
        recomputation, producers = self._recomputation, self.producers(places)
        tensors: dict[Value, _Tensor] = {}
        for number, producer in enumerate(producers):
            is_read_later = any(self._last_read.get(memory, 0) >= places.stop for memory in producer.makes)
            maker = number if self._may_repeat(producer) and not is_read_later else None
            for memory in producer.makes:
                is_needed = memory in recomputation.saved and maker is not None
                tensors[memory] = _Tensor(self._added_bytes(memory, maker is None), maker, is_needed)
            for memory in producer.reads:
                tensors.setdefault(memory, _Tensor(self._added_bytes(memory, True), None, False))
        numbers = {memory: number for number, memory in enumerate(tensors)}
        rows = ((self._picoseconds(p), tuple(numbers[memory] for memory in p.reads)) for p in producers)
        return _Segment(tuple(tensors.values()), tuple(rows))

    def _may_repeat(self, producer: Producer) -> bool:
        if self._only_fusible and not all(_is_fusible(step) or step in self._moved_anyway for step in producer.steps):
            return False
        return producer.is_repeatable

    def _added_bytes(self, memory: Value, stays_saved: bool) -> int | None:
        recomputation = self._recomputation
        if memory in recomputation.unreadable:
            return None
        if memory in recomputation.callers or (stays_saved and memory in recomputation.saved):
            return 0
        return self._nbytes(memory)

    def _nbytes(self, memory: Value) -> int:
        """A per-shard op's last result stands for all that the op keeps."""
        step = self._recomputation.forward.makers[memory]
        joint = step.task.joint if isinstance(step, Compute) and memory is step.makes[-1] else None
        return (joint and joint.kept_bytes()) or memory.nbytes

    def _held_bytes(self, producer: Producer) -> int:
        """What backward would hold of its results, from when it is run again until they are used."""
        if not producer.is_repeatable:
            return 0
        is_gather = producer.steps[0] in self._moved_anyway
        return sum(self._nbytes(m) for m in producer.makes if is_gather or m in self._recomputation.saved)

    def _time_of(self, producer: Producer) -> int:
        steps = [step for step in producer.steps if producer.is_repeatable and step not in self._moved_anyway]
        return 1 + round(1e12 * sum(_seconds(step, self._hardware) for step in steps))

    def _cut(self, ends: Sequence[int], limit: int) -> tuple[tuple[range, ...], int]:
        """Segments that each hold from half of `limit` to all of it, and the bytes that cross their cuts."""
        segments, crossing, start = [], 0, 0
        while ends[-1] - ends[start] > limit:
            last = max(bisect.bisect_right(ends, ends[start] + limit) - 1, start + 1)
            first = min(max(bisect.bisect_left(ends, ends[start] + limit // 2), start + 1), last)
            # Among equal cuts, the one after the slowest producer spares the most time.
            nbytes, _, stop = min(
                (nbytes, -self._picoseconds(self._order[stop - 1]), stop)
                for stop, nbytes in self._crossing(start, last)
                if stop >= first
            )
            segments.append(range(start, stop))
            crossing, start = crossing + nbytes, stop
        return (*segments, range(start, len(self._order))), crossing

    def _crossing(self, start: int, last: int) -> Iterator[tuple[int, int]]:
        """For each place where a segment from `start` could stop, the bytes that it makes and later ones read."""
        live, ending = 0, collections.Counter[int]()
        for place in range(start, last):
            for memory in self._order[place].makes:
                if self._last_read.get(memory, 0) > place:
                    live += memory.nbytes
                    ending[self._last_read[memory]] += memory.nbytes
            live -= ending[place]
            yield place + 1, live


def _in_order_of_use(recomputation: Recomputation) -> list[Producer]:
    """Forward's producers. One that works on weights alone, such as a cast, goes with the first that reads it."""
    of_weights = set(recomputation.weights)
    for producer in recomputation.producers:
        if of_weights.issuperset(producer.reads):
            of_weights.update(producer.makes)
    places: dict[Producer, int] = {}
    first_read: dict[Value, int] = {}
    for place, producer in reversed(list(enumerate(recomputation.producers))):
        if producer.makes[0] in of_weights:
            place = min((first_read[memory] for memory in producer.makes if memory in first_read), default=place)
        places[producer] = place
        for memory in producer.reads:
            first_read[memory] = min(place, first_read.get(memory, place))
    return sorted(recomputation.producers, key=places.__getitem__)


def _seconds(step: Instruction, hardware: Hardware) -> float:
    if isinstance(step, Compute):
        sending = sum(route.seconds for route in step.task.joint.plans) if step.task.joint else 0.0
        return sending + hardware.seconds(step.work())
    layouts: list[Layout] = [value.layout_on(_ONE_RANK) for value in step.reads + step.makes]
    if isinstance(step, Apply):
        return hardware.seconds(TABLE.lookup(step.op).work(layouts))
    assert isinstance(step, Reshard)
    return step.plan.seconds + sum(layout.nbytes for layout in layouts) / hardware.bandwidth


def _options(segment: _Segment) -> list[_Option]:
    """The choices that are best at some price of a byte, from the one that recomputes nothing."""

    def between(more: _Option, less: _Option) -> list[_Option]:
        """Those after `more`, up to `less`. A third choice beats these two at the price at which they tie."""
        if less.nbytes >= more.nbytes:
            return []
        price = Fraction(less.picoseconds - more.picoseconds, more.nbytes - less.nbytes)
        middle = _best_at(segment, price)
        if middle.picoseconds + price * middle.nbytes >= more.picoseconds + price * more.nbytes:
            return [less]
        return between(more, middle) + between(middle, less)

    nothing = _best_at(segment, Fraction(0))
    return [nothing, *between(nothing, _best_at(segment, Fraction(1 + sum(time for time, _ in segment.producers))))]


def _best_at(segment: _Segment, price: Fraction) -> _Option:
    """The source's side of the cut has the tensors that backward reads, and the producers that it runs again."""
    edges: list[Edge] = []
    for number, (nbytes, maker, is_needed) in enumerate(segment.tensors):
        if is_needed:
            edges.append(("source", ("tensor", number), None))
        saving = None if nbytes is None else nbytes * price.numerator
        edges.append((("tensor", number), "sink" if maker is None else ("producer", maker), saving))
    for number, (picoseconds, reads) in enumerate(segment.producers):
        edges.append((("producer", number), "sink", picoseconds * price.denominator))
        edges += [(("producer", number), ("tensor", read), None) for read in reads]
    side = source_side(edges, "source", "sink")
    recomputed = frozenset(n for n in range(len(segment.producers)) if ("producer", n) in side)
    saved = (t for n, t in enumerate(segment.tensors) if ("tensor", n) in side and t.maker not in recomputed)
    return _Option(recomputed, sum(segment.producers[n][0] for n in recomputed), sum(t.nbytes or 0 for t in saved))


class _Series:
    """The choices of a whole step. Each differs from the one before it in one segment, and saves less."""

    def __init__(self, graph: _Graph, segments: Collection[range]) -> None:
        changes = []
        for places in segments:
            producers = graph.producers(places)
            for more, less in itertools.pairwise(graph.options(graph.segment(places))):
                freed = more.nbytes - less.nbytes
                price = Fraction(less.picoseconds - more.picoseconds, freed)
                changes.append((price, places.start, freed, [producers[number] for number in less.recomputed]))
        # At the same price an early segment goes first, since it would hold its tensors for longest.
        self._changes = sorted(changes, key=lambda change: change[:2])
        self._freed = list(itertools.accumulate((freed for _, _, freed, _ in self._changes), initial=0))

    def choice(self, count: int | None) -> Choice:
        """After the first `count` changes, or after all."""
        by_segment = {start: producers for _, start, _, producers in self._changes[:count]}
        return frozenset(itertools.chain.from_iterable(by_segment.values()))

    def first_within(self, budget: int, peak: Peak) -> Choice | None:
        """The one with the fewest changes that fits. The peak falls by at most the bytes freed, so few need a price."""
        count = least = 0
        for tries in itertools.count():
            excess = peak(self.choice(count)) - budget
            if excess <= 0:
                break
            if count == len(self._changes):
                return None
            least = bisect.bisect_left(self._freed, self._freed[count] + excess)
            # It goes ever further past that, since the bytes that were freed may not be there at the peak.
            count = min(least + 3**tries // 3, len(self._changes))
        fewest = bisect.bisect_left(range(count), True, min(least, count), key=lambda n: peak(self.choice(n)) <= budget)
        return self.choice(fewest)
