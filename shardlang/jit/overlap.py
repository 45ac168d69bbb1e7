"""The pass that hides communication behind compute: each move starts early, and is waited for late.

The gathers of weights depend on nothing that the step computes, so they run ahead in groups, as a `Prefetch` says.
Any other move starts when its source exists and the one before it has landed, and is waited for at its first use.
A place is an index in the program's body, and what happens at a place comes just before that instruction.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from shardlang.graph.nodes import block_of
from shardlang.graph.program import Compute, Emit, Instruction, Program, Reshard, Value, bucket_of, together
from shardlang.runtime.buckets import shares_bucket


class Prefetch(NamedTuple):
    """How weights are gathered ahead of their use. Small weights always travel with others."""

    ahead: int = 1  # the groups that are under way while one is in use
    by_block: bool = False  # whether a repeated block's weights are one group, and its gradients leave together


ONE_WEIGHT_AHEAD = Prefetch()


@attrs.define
class _Group:
    """Moves that start at one place, and are waited for at one place."""

    transfers: list[Reshard]
    start: int
    wait: int
    preparation: list[Instruction] = attrs.Factory(list)  # the views and casts that make their sources

    @property
    def nbytes(self) -> int:
        return sum(map(_size, self.transfers))

    @property
    def is_small(self) -> bool:
        return all(shares_bucket(_size(transfer)) for transfer in self.transfers)

    def took(self, later: _Group) -> bool:
        """Add the moves of `later`, if some place suits them all."""
        firsts = self.transfers[0], later.transfers[0]
        ends = {(first.plan.src.mesh, first.plan.dst.mesh, first.makes[0].meta.device) for first in firsts}
        made = {transfer.makes[0] for transfer in self.transfers}
        start, wait = max(self.start, later.start), min(self.wait, later.wait)
        if len(ends) > 1 or start > wait or any(transfer.reads[0].memory in made for transfer in later.transfers):
            return False
        self.transfers += later.transfers
        self.preparation += later.preparation
        self.start, self.wait = start, wait
        return True


def overlap(program: Program, prefetch: Prefetch = ONE_WEIGHT_AHEAD) -> Program:
    """`program`, with a start and a wait in the place of each move that communicates."""
    preparations = weight_gathers(program)
    body = _views_first(program.body, {step for step in program.body if _sends(step) and step not in preparations})
    waits = _first_uses(body)
    gathers = _gather_groups(body, preparations, waits, prefetch)
    others = _other_groups(body, waits, gathers)
    emits = _emits_by_block(body, program, gathers) if prefetch.by_block else {}
    return attrs.evolve(program, body=tuple(_woven(body, gathers, others, emits)))


def weight_gathers(program: Program) -> dict[Reshard, list[Instruction]]:
    """The moves of weights, each with the views and casts that make its source, in order."""
    found = {}
    for step in program.body:
        if _sends(step) and _is_weight(step.reads[0]) and not step.plan.src.pending:
            chain: list[Instruction] = []
            maker = program.makers.get(step.reads[0])
            while maker is not None and _only_converts(maker):
                chain.insert(0, maker)
                maker = program.makers.get(maker.reads[0])
            if not isinstance(maker, Reshard):
                found[step] = chain
    return found


def _sends(step: Instruction) -> bool:
    return isinstance(step, Reshard) and step.plan.communicates and not step.writes


def _is_weight(value: Value) -> bool:
    return value.is_sharded and value.meta.traits.role is not None


def _is_view(step: Instruction) -> bool:
    return isinstance(step, Compute) and step.task.offsets is not None


def _only_converts(step: Instruction) -> bool:
    """Whether it makes something of one tensor with no message, as a view or a cast does."""
    is_local_op = isinstance(step, Compute) and step.task.joint is None
    is_local_move = isinstance(step, Reshard) and not step.plan.communicates
    return (is_local_op or is_local_move) and not step.writes and len(step.reads) == 1 and _is_weight(step.reads[0])


def _may_give_up(step: Instruction) -> bool:
    """No move may be under way when a program is abandoned."""
    return isinstance(step, Compute) and step.task.joint is not None and step.task.joint.may_give_up


def _size(step: Reshard) -> int:
    return max(step.plan.src.nbytes, step.plan.dst.nbytes)


def _block(step: Instruction | None) -> str | None:
    return block_of(step.node.module) if step and step.node else None


def _views_first(body: Sequence[Instruction], moves: set[Instruction]) -> list[Instruction]:
    """Take the views that `moves` send as soon as their operands exist."""
    sent = {step.reads[0] for step in moves}
    for step in reversed(body):
        if _is_view(step) and not sent.isdisjoint(step.makes):
            sent.update(step.reads)
    made: dict[Value, int] = {}
    places = []
    for place, step in enumerate(body):
        early = _is_view(step) and not sent.isdisjoint(step.makes)
        places.append(max(made.get(value, -1) for value in step.reads) if early else place)
        made.update(dict.fromkeys(step.makes, places[-1]))
    return [body[i] for i in sorted(range(len(body)), key=places.__getitem__)]


def _first_uses(body: Sequence[Instruction]) -> dict[Instruction, int]:
    """For each move, the place at which its result is read, or its source is overwritten."""
    read: dict[Value, int] = {}
    written: dict[Value, int] = {}
    found, latest = {}, len(body)
    for place, step in reversed(list(enumerate(body))):
        if _sends(step):
            found[step] = min(latest, read.get(step.makes[0], latest), written.get(step.reads[0].memory, latest))
        read.update(dict.fromkeys(step.reads, place))
        written.update(dict.fromkeys(step.written, place))
        latest = place if _may_give_up(step) else latest
    return found


def _gather_groups(
    body: Sequence[Instruction],
    preparations: dict[Reshard, list[Instruction]],
    waits: dict[Instruction, int],
    prefetch: Prefetch,
) -> list[_Group]:
    groups = list(_single_gathers(body, preparations, waits))
    if prefetch.by_block:
        groups = _joined(groups, _are_of_one_block)
        for group in groups:  # a wait in the middle of the block's first ops would keep them from being fused
            group.wait = _start_of_block(body, group)
    groups = _joined(groups, _fit_one_bucket)
    # A norm's weight alone would take the turn of the matrix that follows it.
    groups = _joined(groups, lambda first, later: shares_bucket(first.nbytes))
    for earlier, group in zip(groups, groups[prefetch.ahead :], strict=False):
        group.start = max(group.start, min(earlier.wait, group.wait))
    return groups


def _start_of_block(body: Sequence[Instruction], group: _Group) -> int:
    block, found = _block(group.transfers[0]), group.wait
    for place in reversed(range(group.start, group.wait)):
        if isinstance(body[place], Emit):
            continue
        if block is None or _block(body[place]) != block:
            break
        found = place
    return found


def _single_gathers(
    body: Sequence[Instruction], preparations: dict[Reshard, list[Instruction]], waits: dict[Instruction, int]
) -> Iterator[_Group]:
    """Each with the earliest start that is right."""
    made: dict[Value, int] = {}
    written: dict[Value, int] = {}
    earliest = 0
    for place, step in enumerate(body):
        if isinstance(step, Reshard) and step in preparations:
            sources = [part.reads[0] for part in (*preparations[step], step)]
            start = max(earliest, made.get(sources[0], 0), *(written.get(value.memory, 0) for value in sources))
            yield _Group([step], start, waits[step], list(preparations[step]))
        made.update(dict.fromkeys(step.makes, place + 1))
        written.update(dict.fromkeys(step.written, place + 1))
        earliest = place + 1 if _may_give_up(step) else earliest


def _joined(groups: list[_Group], belong_together: Callable[[_Group, _Group], bool]) -> list[_Group]:
    joined: list[_Group] = []
    for group in groups:
        if not (joined and belong_together(joined[-1], group) and joined[-1].took(group)):
            joined.append(group)
    return joined


def _are_of_one_block(first: _Group, later: _Group) -> bool:
    """A block that runs twice in a row gathers its weights twice, and that makes two groups."""

    def weights(group: _Group) -> set[tuple[Value, Any]]:
        return {(step.reads[0], step.reads[0].meta) for step in (*group.preparation, *group.transfers)}

    block = _block(later.transfers[0])
    return block is not None and block == _block(first.transfers[0]) and weights(first).isdisjoint(weights(later))


def _fit_one_bucket(first: _Group, later: _Group) -> bool:
    return first.is_small and later.is_small and shares_bucket(0, first.nbytes + later.nbytes)


def _other_groups(body: Sequence[Instruction], waits: dict[Instruction, int], gathers: list[_Group]) -> list[_Group]:
    gathered = {transfer: group.wait for group in gathers for transfer in group.transfers}
    groups: list[_Group] = []
    ready: dict[Value, int] = {}  # where each value exists, and where each memory was last written
    earliest = 0
    for place, step in enumerate(body):
        earliest = place + 1 if _may_give_up(step) else earliest
        if not isinstance(step, Reshard) or not _sends(step):
            ready.update(dict.fromkeys((*step.makes, *step.written), place + 1))
            continue
        ready[step.makes[0]] = gathered.get(step, waits[step])
        if step not in gathered:
            source = step.reads[0]
            group = _Group([step], max(earliest, ready.get(source, 0), ready.get(source.memory, 0)), waits[step])
            if not (groups and _fit_one_bucket(groups[-1], group) and groups[-1].took(group)):
                group.start = max(group.start, min(groups[-1].wait, place) if groups else 0)
                groups.append(group)
    return groups


def _emits_by_block(body: Sequence[Instruction], program: Program, gathers: list[_Group]) -> dict[int, list[Emit]]:
    """By place, the gradients that are handed over together: where the next block begins, if it waits for weights."""
    emits = [(place, step) for place, step in enumerate(body) if isinstance(step, Emit)]
    runs = [
        list(run) for _, run in itertools.groupby(emits, lambda e: _block(program.makers.get(e[1].reads[0])) or e[0])
    ]
    waits, found = {group.wait for group in gathers}, {}
    for run, following in itertools.zip_longest(runs, runs[1:]):
        after = run[-1][0] + 1
        place = next((p for p in range(after, following[0][0] if following else after) if p in waits), after)
        found[place] = together([emit for _, emit in run])
    return found


def _buckets(group: _Group) -> list[list[Reshard]]:
    """The small moves share messages. A large one is not worth copying, so it is a bucket by itself."""
    small = [_Group([transfer], 0, 0) for transfer in group.transfers if shares_bucket(_size(transfer))]
    large = [[transfer] for transfer in group.transfers if not shares_bucket(_size(transfer))]
    return [bucket.transfers for bucket in _joined(small, _fit_one_bucket)] + large


def _woven(
    body: Sequence[Instruction], gathers: list[_Group], others: list[_Group], emits: dict[int, list[Emit]]
) -> Iterator[Instruction]:
    """At each place: views and casts; waits; gradients; and then starts, of what is needed soonest first."""
    preparing, waiting, starting = (collections.defaultdict[int, list[Instruction]](list) for _ in range(3))
    at_once = [group for group in gathers if group.start == group.wait]
    for group in (*at_once, *others, *(group for group in gathers if group.start < group.wait)):
        starts, waits = zip(*map(bucket_of, _buckets(group)), strict=True)
        preparing[group.start] += group.preparation
        starting[group.start] += starts
        (starting if group.start == group.wait else waiting)[group.wait] += waits
    done: set[Instruction] = {transfer for group in (*gathers, *others) for transfer in group.transfers}
    done.update(step for step in body if emits and isinstance(step, Emit))
    for place in range(len(body) + 1):
        events = (*preparing[place], *waiting[place], *emits.get(place, ()), *starting[place])
        for step in (*events, *body[place : place + 1]):
            if step not in done:
                done.add(step)
                yield step
