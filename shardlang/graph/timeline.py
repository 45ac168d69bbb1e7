"""When a rank computes, and when its links are busy. A step takes as long as its timeline.

The rank runs its instructions in order. Each mesh axis has one link, which carries one collective at a time, in the
order of their starts, while the rank computes. A collective over several axes takes all their links. A wait for one
that has not ended stalls the rank: that time is *exposed*, and the rest of the communication is hidden. The first
`LAUNCH_SECONDS` of a collective's latency are always exposed, as the rank spends them on starting it.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from shardlang.graph.program import Compute, Instruction, Program, Reshard, StartBucket, Value, WaitBucket
from shardlang.plans.steps import AllReduce, Plan, Step
from shardlang.rules.costs import USUAL_HARDWARE, Hardware
from shardlang.runtime.nccl import adds_exactly

COMPUTE = "compute"  # the rank's own lane. The others are named for their mesh axes.
WAITING = "waiting"
LAUNCH_SECONDS = 5e-6


class Span(NamedTuple):
    lane: str
    start: float
    end: float
    what: str  # "forward", "backward", "optimizer" or "waiting"; or on a link, the kind of collective
    module: str
    backward: bool

    @property
    def seconds(self) -> float:
        return self.end - self.start


@attrs.frozen
class Timeline:
    spans: tuple[Span, ...]
    ends: tuple[float, ...]  # when each instruction is done, and last the optimizer

    @property
    def seconds(self) -> float:
        return self.ends[-1]

    @property
    def communication_seconds(self) -> float:
        """Of all the collectives, hidden or not."""
        return sum((span.seconds for span in self.spans if span.lane != COMPUTE), 0.0)

    @property
    def exposed_seconds(self) -> float:
        return sum((span.seconds for span in self.spans if span.what == WAITING), 0.0)


def timeline(
    programs: Sequence[Program], hardware: Hardware, finishing: Iterable[Plan] = (), optimizer_seconds: float = 0.0
) -> Timeline:
    """The programs one after another; then the plans that finish the results' sums; and then the optimizer."""
    rank, ends = _Rank(hardware), []
    for number, program in enumerate(programs):
        for step in program.body:
            rank.run(step, in_backward=number > 0)
            ends.append(rank.now)
    for route in finishing:
        rank.block_on(_rounds([route]), _Owner("", False))
    rank.busy(optimizer_seconds, "optimizer", _Owner("", False))
    return Timeline(tuple(rank.spans), (*ends, rank.now))


def without_overlap(ops: Iterable[tuple[Sequence[Plan], float, str, bool]]) -> Timeline:
    """Each op's plans, and then its seconds of compute. An op also has its module, and whether it is of backward."""
    rank, ends = _Rank(USUAL_HARDWARE), []
    for plans, seconds, module, backward in ops:
        owner = _Owner(module, backward)
        rank.block_on(_rounds(plans), owner)
        rank.busy(seconds, owner.phase, owner)
        ends.append(rank.now)
    return Timeline(tuple(rank.spans), (*ends, rank.now))


def background_seconds(route: Plan) -> float:
    """How much of a plan that starts early can hide behind compute. The rank blocks on all but its first collective."""
    first = next(_collectives(route), None)
    return first.seconds - min(first.latency, LAUNCH_SECONDS) if first else 0.0


class _Owner(NamedTuple):
    module: str
    backward: bool

    @property
    def phase(self) -> str:
        return "backward" if self.backward else "forward"


class _Collective(NamedTuple):
    kind: str
    axes: tuple[int, ...]
    lane: str
    seconds: float
    latency: float  # the part of `seconds` that does not depend on its size


def _rounds(plans: Sequence[Plan]) -> list[list[_Collective]]:
    """The collectives of a bucket. Its plans' first ones travel together and pay one latency, then their second."""
    rounds: dict[int, dict[tuple, _Collective]] = collections.defaultdict(dict)
    for route in plans:
        for number, collective in enumerate(_collectives(route)):
            key = collective.kind, collective.axes
            if shared := rounds[number].get(key):
                collective = shared._replace(seconds=shared.seconds + collective.seconds - collective.latency)
            rounds[number][key] = collective
    return [list(collectives.values()) for collectives in rounds.values()]


def _collectives(route: Plan) -> Iterator[_Collective]:
    for step in route.steps:
        if step.communicates:
            mesh, parts = step.dst.mesh, 2 if _adds_between_halves(step) else 1
            lane = f"over {','.join(map(mesh.label, step.axes))}"
            latency = max(mesh.links[axis].latency for axis in step.axes)
            yield from [_Collective(step.kind, step.axes, lane, step.seconds / parts, latency / parts)] * parts


def _adds_between_halves(step: Step) -> bool:
    """A sum that NCCL would round at each hop is an all-to-all, a local sum and an all-gather."""
    if not isinstance(step, AllReduce) or step.src.reduction != "sum":
        return False
    return not adds_exactly("sum", step.src.dtype, step.src.mesh.count(step.axes))


class _Rank:
    def __init__(self, hardware: Hardware) -> None:
        self.now, self.spans, self._hardware = 0.0, list[Span](), hardware
        self._link_free: dict[int, float] = collections.defaultdict(float)  # by axis, from when
        self._in_flight: dict[Value, tuple[float, list[list[_Collective]], _Owner]] = {}

    def run(self, step: Instruction, in_backward: bool) -> None:
        owner = _Owner(step.node.module if step.node else "", in_backward)
        match step:
            case Compute():
                for route in step.task.joint.plans if step.task.joint else ():
                    self.block_on(_rounds([route]), owner)
                self.busy(self._hardware.seconds(step.work()), owner.phase, owner)
            case Reshard():
                self.block_on(_rounds([step.plan]), owner)
            case StartBucket():
                first, *later = _rounds([transfer.plan for transfer in step.transfers])
                self._in_flight[step.makes[0]] = self._send(first, owner), later, owner
            case WaitBucket():  # a plan's later collectives start only when the rank has waited for its first
                end, later, owner = self._in_flight.pop(step.reads[0])
                self.busy(end - self.now, WAITING, owner)
                self.block_on(later, owner)

    def busy(self, seconds: float, what: str, owner: _Owner) -> None:
        if seconds > 0:
            self.spans.append(Span(COMPUTE, self.now, self.now + seconds, what, *owner))
            self.now += seconds

    def block_on(self, rounds: list[list[_Collective]], owner: _Owner) -> None:
        for collectives in rounds:
            self.busy(self._send(collectives, owner) - self.now, WAITING, owner)

    def _send(self, collectives: list[_Collective], owner: _Owner) -> float:
        """When the last of them ends."""
        end = self.now
        for kind, axes, lane, seconds, latency in collectives:
            start = max(self.now, *(self._link_free[axis] for axis in axes))
            self._link_free.update(dict.fromkeys(axes, start + seconds))
            self.spans.append(Span(lane, start, start + seconds, kind, *owner))
            self.busy(min(latency, LAUNCH_SECONDS), WAITING, owner)
            end = max(end, start + seconds)
        return end
