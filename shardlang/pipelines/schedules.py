"""Schedules, as data: what each rank does and in which order, and what that costs in idle time and memory.

With p ranks and v chunks a rank there are p v stages, and stage s is on rank s mod p. A "rank" here is a whole
slice of the mesh.

Messages are added by sorting all actions by the time at which they end in a simulation, each just before what it
sends. Every rank's list is its part of that one order. So the first action that has not happened is always next on
all the ranks that it needs, and nothing deadlocks, even if messages have no tags and a send waits for its receive.
"""

from __future__ import annotations

import collections
import enum
import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import attrs

from shardlang.core.errors import ShardingError

NAMES = ("gpipe", "1f1b", "interleaved", "zero-bubble")


class Pass(enum.Enum):
    FORWARD = "F"
    BACKWARD = "B"  # all of it, unless the schedule has `WEIGHTS` too: then only what earlier stages wait for
    WEIGHTS = "W"  # the parameters' gradients


class Action(NamedTuple):
    """One pass of one stage over one micro-batch."""

    kind: Pass
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind.value}{self.microbatch}@{self.stage}"


class Message(NamedTuple):
    """What `source` made for the same pass of stage `target`. One rank's list sends it, and another's receives it."""

    source: Action
    target: int


class Span(NamedTuple):
    start: float
    end: float


def read_name(name: str) -> str:
    """A schedule's name, in any case and with any separators."""
    known = {known.replace("-", ""): known for known in NAMES}
    key = "".join(filter(str.isalnum, name)).lower() if isinstance(name, str) else None
    if key not in known:
        raise ShardingError(f"there is no schedule {name!r}: use one of {', '.join(map(repr, NAMES))}")
    return known[key]


@attrs.frozen
class Schedule:
    """The order of a pipeline's passes on each of `ranks`. Only "interleaved" has several `chunks` a rank."""

    name: str = attrs.field(converter=read_name)
    ranks: int
    microbatches: int
    chunks: int = attrs.Factory(lambda self: 2 if self.name == "interleaved" else 1, takes_self=True)

    def __attrs_post_init__(self) -> None:
        for field in ("ranks", "microbatches", "chunks"):
            count = getattr(self, field)
            if isinstance(count, bool) or not isinstance(count, int) or count < 1:
                raise ShardingError(f"{field}={count!r} must be a whole number, 1 or more")
        if self.chunks > 1 and self.name != "interleaved":
            raise ShardingError(f'"{self.name}" runs one stage a rank, not {self.chunks}: use schedule="interleaved"')

    @property
    def stages(self) -> int:
        return self.ranks * self.chunks

    @property
    def splits_backward(self) -> bool:
        return self.name == "zero-bubble"

    @functools.cached_property
    def actions(self) -> tuple[tuple[Action, ...], ...]:
        """Each rank's passes, in order."""
        return tuple(tuple(self._actions_of(rank)) for rank in range(self.ranks))

    @property
    def idle_share(self) -> float:
        """The share of a step in which a rank waits, if stages are equal and messages take no time."""
        spans = self.timeline()
        busy = sum(end - start for start, end in spans.values())
        return 1 - busy / (self.ranks * max(span.end for span in spans.values()))

    @property
    def live(self) -> tuple[int, ...]:
        """For each rank, the most forward passes whose activations it keeps at once."""
        last = Pass.WEIGHTS if self.splits_backward else Pass.BACKWARD
        changes = {Pass.FORWARD: 1, last: -1}
        return tuple(max(itertools.accumulate(changes.get(a.kind, 0) for a in own)) for own in self.actions)

    def units(self, action: Action) -> float:
        """The usual model of time: each of a layer's three products takes as long as the others."""
        return 2 if action.kind is Pass.BACKWARD and not self.splits_backward else 1

    def timeline(
        self,
        seconds: Callable[[Action], float] | None = None,
        delay: Callable[[Action], float] = lambda action: 0,
        training: bool = True,
    ) -> dict[Action, Span]:
        """When each action runs. `delay` is the time that its result takes to reach the next stage."""
        seconds = seconds or self.units
        queues = [collections.deque(a for a in own if training or a.kind is Pass.FORWARD) for own in self.actions]
        spans: dict[Action, Span] = {}
        free = [0.0] * self.ranks
        while any(queues):
            known = len(spans)
            for rank, queue in enumerate(queues):
                while queue and all(earlier in spans for earlier in self._needs(queue[0])):
                    action = queue.popleft()
                    arrivals = [spans[a].end + delay(a) * (a.stage != action.stage) for a in self._needs(action)]
                    start = max([free[rank], *arrivals])
                    spans[action] = Span(start, start + seconds(action))
                    free[rank] = spans[action].end
            assert len(spans) > known, f"{self} deadlocks"
        return spans

    def with_messages(self, links: Collection[tuple[int, int]], training: bool = True) -> list[Action | Message]:
        """All ranks' actions and messages in one order. `links` has each `(sender, receiver)` pair of stages."""
        spans, order = self.timeline(training=training), list[Action | Message]()
        for action in sorted(spans, key=lambda action: (spans[action].end, action.stage)):
            order.append(action)
            if action.kind is not Pass.WEIGHTS:
                onward = action.kind is Pass.FORWARD
                targets = [to for sender, to in links if sender == action.stage and (to > sender) == onward]
                order += [Message(action, target) for target in sorted(targets, reverse=not onward)]
        return order

    def part_of(self, order: Iterable[Action | Message], ranks: Collection[int]) -> list[Action | Message]:
        """What `ranks` do of `order`."""

        def stages(item: Action | Message) -> tuple[int, ...]:
            return (item.stage,) if isinstance(item, Action) else (item.source.stage, item.target)

        return [item for item in order if any(stage % self.ranks in ranks for stage in stages(item))]

    def _needs(self, action: Action) -> list[Action]:
        kind, stage, microbatch = action
        if kind is Pass.FORWARD:
            return [Action(kind, stage - 1, microbatch)] if stage else []
        if kind is Pass.WEIGHTS:
            return [Action(Pass.BACKWARD, stage, microbatch)]
        later = [Action(kind, stage + 1, microbatch)] if stage + 1 < self.stages else []
        return [Action(Pass.FORWARD, stage, microbatch), *later]

    def _actions_of(self, rank: int) -> list[Action]:
        """Some forward passes, then forward and backward in turn, then the remaining backward passes."""
        rounds, stages, later = self._rounds(), range(rank, self.stages, self.ranks), self.ranks - 1 - rank
        forwards = [Action(Pass.FORWARD, s, i) for group in rounds for s in stages for i in group]
        backwards = [Action(Pass.BACKWARD, s, i) for group in rounds for s in reversed(stages) for i in group]
        if self.name == "gpipe":
            return forwards + backwards
        ahead = later if self.chunks == 1 else 2 * later + (self.chunks - 1) * len(rounds[0])
        order = forwards[:ahead]
        for i, backward in enumerate(backwards):
            order += [*forwards[ahead + i : ahead + i + 1], backward]
            if self.splits_backward and i >= rank:  # a later rank puts off more, to fill the time after its last pass
                order.append(Action(Pass.WEIGHTS, rank, i - rank))
        if self.splits_backward:
            order += [Action(Pass.WEIGHTS, rank, i) for i in range(max(self.microbatches - rank, 0), self.microbatches)]
        return order

    def _rounds(self) -> list[range]:
        """Groups of at least `ranks` micro-batches, which pass through a rank's chunks together."""
        return even_parts(self.microbatches, max(1, self.microbatches // self.ranks))


def even_parts(total: int, count: int) -> list[range]:
    """`range(total)` in `count` parts, the longer ones first."""
    size, extra = divmod(total, count)
    ends = [i * size + min(i, extra) for i in range(count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(ends)))
