"""The pass that hides communication behind compute: each move starts early, and is waited for late."""

from __future__ import annotations

import collections
from typing import Any

import attrs

from shardlang.graph.program import Compute, Instruction, Program, Reshard, Value, bucket_of
from shardlang.runtime.buckets import shares_bucket


@attrs.define
class _Bucket:
    transfers: list[Reshard]
    start: int  # it starts, and is waited for, just before the instructions at these places
    wait: int
    nbytes: int


def overlap(program: Program) -> Program:
    """Put small moves in buckets, start each as soon as the one before has landed, and wait at its first use."""
    body = _views_first(program.body)
    buckets: list[_Bucket] = []
    ready: dict[Value, int] = {}  # where each value exists, and where each memory was last written
    earliest = 0
    for place, step in enumerate(body):
        earliest = place + 1 if _may_give_up(step) else earliest
        if isinstance(step, Reshard) and step.plan.communicates and not step.writes:
            source, last = step.reads[0], buckets[-1] if buckets else None
            start, wait = max(earliest, ready.get(source, 0), ready.get(source.memory, 0)), _first_use(body, place)
            if last and start <= last.wait and _fits(last, step):
                last.transfers.append(step)
                last.start, last.wait, last.nbytes = (
                    max(last.start, start),
                    min(last.wait, wait),
                    last.nbytes + _size(step),
                )
            else:
                buckets.append(_Bucket([step], max(start, min(last.wait, place) if last else 0), wait, _size(step)))
            ready[step.makes[0]] = wait
        else:
            ready.update(dict.fromkeys((*step.makes, *step.written), place + 1))
    return attrs.evolve(program, body=tuple(_woven(body, buckets)))


def _size(step: Reshard) -> int:
    return max(step.plan.src.nbytes, step.plan.dst.nbytes)


def _fits(bucket: _Bucket, step: Reshard) -> bool:
    ends: Any = [(t.plan.src.mesh, t.plan.dst.mesh, t.makes[0].meta.device) for t in (bucket.transfers[0], step)]
    independent = all(step.reads[0].memory is not other.makes[0] for other in bucket.transfers)
    small = shares_bucket(_size(bucket.transfers[0])) and shares_bucket(_size(step), bucket.nbytes)
    return ends[0] == ends[1] and independent and small


def _first_use(body: list[Instruction], place: int) -> int:
    source, result = body[place].reads[0].memory, body[place].makes[0]
    later = range(place + 1, len(body))
    uses = (i for i in later if result in body[i].reads or source in body[i].written or _may_give_up(body[i]))
    return next(uses, len(body))


def _may_give_up(step: Instruction) -> bool:
    """No move may be under way when a program is abandoned."""
    return isinstance(step, Compute) and step.task.joint is not None and step.task.joint.may_give_up


def _views_first(body: tuple[Instruction, ...]) -> list[Instruction]:
    """Take the views that are sent, such as a weight's transpose, as soon as their operands exist."""
    sent = {step.reads[0] for step in body if isinstance(step, Reshard) and step.plan.communicates}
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


def _is_view(step: Instruction) -> bool:
    return isinstance(step, Compute) and step.task.offsets is not None


def _woven(body: list[Instruction], buckets: list[_Bucket]) -> list[Instruction]:
    events: dict[int, list[Instruction]] = collections.defaultdict(list)
    for bucket in buckets:
        start, wait = bucket_of(bucket.transfers)
        events[bucket.start].append(start)
        events[bucket.wait].append(wait)
    bucketed = {transfer for bucket in buckets for transfer in bucket.transfers}
    woven = []
    for place, step in enumerate(body):
        woven += events[place]
        if step not in bucketed:
            woven.append(step)
    return woven + events[len(body)]
