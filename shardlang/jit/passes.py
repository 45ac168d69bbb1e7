"""Pure passes over a program: fewer moves, no dead work, and communication that overlaps."""

from __future__ import annotations

import collections
from typing import Any

import attrs
import torch

from shardlang.jit.lowering import Lowered
from shardlang.jit.program import Compute, Draw, Instruction, Plain, Program, Reshard, StartBucket, Value, WaitBucket
from shardlang.plans.planner import plan
from shardlang.plans.steps import Exchange
from shardlang.runtime.buckets import shares_bucket
from shardlang.tensor.local_shards import TensorMeta


def tidy(lowered: Lowered) -> Lowered:
    return attrs.evolve(lowered, program=drop_dead(merge_moves(drop_dead(lowered.program))))


def drop_dead(program: Program) -> Program:
    """Keep what the outputs, the inputs' memory, a check or the random stream depends on."""
    needed, kept = set(program.outputs), []
    memory = {value.memory for value in program.inputs + program.outputs}
    for instruction in reversed(program.body):
        has_effect = isinstance(instruction, Draw) or not (instruction.makes or instruction.writes)
        has_effect |= isinstance(instruction, Plain) and torch.Tag.nondeterministic_seeded in instruction.call.fn.tags
        if has_effect or not needed.isdisjoint(instruction.makes) or not memory.isdisjoint(instruction.written):
            kept.append(instruction)
            needed.update(instruction.reads)
            memory.update(value.memory for value in instruction.reads)
    return attrs.evolve(program, body=tuple(reversed(kept)))


def merge_moves(program: Program) -> Program:
    """Make each reshard from the nearest copy of its value, and skip a copy that was only a stop on the way."""
    written, body = program.written(), []
    uses = collections.Counter([*program.outputs, *(value for i in program.body for value in i.reads)])
    copies: dict[Value, list[tuple[Value, Any]]] = {}  # each value's family: all its copies, with their layouts
    for step in program.body:
        if (
            isinstance(step, Reshard)
            and _is_reshard(step)
            and written.isdisjoint(v.memory for v in step.reads + step.makes)
        ):
            (source,), (result,), target = step.reads, step.makes, step.plan.dst
            family = copies[result] = copies.setdefault(source, [(source, step.plan.src)])
            if uses[source] == 1 and family[0][0] is not source:
                family[:] = [pair for pair in family if pair[0] is not source]
            nearest, layout = min(family, key=lambda pair: (plan(pair[1], target).seconds, pair[0] is not source))
            if nearest is not source:
                uses[nearest] += 1
                step = attrs.evolve(step, reads=(nearest,), plan=plan(layout, target))
            family.append((result, target))
        body.append(step)
    return attrs.evolve(program, body=tuple(body))


def _is_reshard(step: Reshard) -> bool:
    shifts = any(isinstance(part, Exchange) and (part.shift or part.mirrored) for part in step.plan.steps)
    # A weight's gathered copy is as large as the weight, so it is made for each use, as in eager execution.
    source = step.reads[0].like
    of_weight = isinstance(source, TensorMeta) and source.traits.role is not None and step.plan.communicates
    return not (step.writes or shifts or of_weight) and step.plan.src.mesh == step.plan.dst.mesh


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
    for place, step in enumerate(body):
        if isinstance(step, Reshard) and step.plan.communicates and not step.writes:
            source, last = step.reads[0], buckets[-1] if buckets else None
            start, wait = max(ready.get(source, 0), ready.get(source.memory, 0)), _first_use(body, place)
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
    ends: Any = [(t.plan.src.mesh, t.plan.dst.mesh, t.makes[0].like.device) for t in (bucket.transfers[0], step)]  # type: ignore[union-attr]
    independent = all(step.reads[0].memory is not other.makes[0] for other in bucket.transfers)
    small = shares_bucket(_size(bucket.transfers[0])) and shares_bucket(_size(step), bucket.nbytes)
    return ends[0] == ends[1] and independent and small


def _first_use(body: list[Instruction], place: int) -> int:
    source, result = body[place].reads[0].memory, body[place].makes[0]
    later = range(place + 1, len(body))
    return next((i for i in later if result in body[i].reads or source in body[i].written), len(body))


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
        flight, transfers = Value(None), tuple(bucket.transfers)
        sources, results = (tuple(getattr(t, side)[0] for t in transfers) for side in ("reads", "makes"))
        events[bucket.start].append(StartBucket(sources, (flight,), transfers, node=transfers[0].node))
        events[bucket.wait].append(WaitBucket((flight, *sources), results, transfers))
    bucketed = {transfer for bucket in buckets for transfer in bucket.transfers}
    woven = []
    for place, step in enumerate(body):
        woven += events[place] + [step] * (step not in bucketed)
    return woven + events[len(body)]
