"""Pure passes over a lowered program: no dead work, fewer moves, communication that overlaps, and less new memory."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch

from shardlang.graph.program import (
    Apply,
    Compute,
    Draw,
    Emit,
    Instruction,
    Program,
    Reshard,
    StartBucket,
    Value,
    WaitBucket,
)
from shardlang.ops.embedding import add_rows, add_rows_
from shardlang.plans.planner import plan
from shardlang.plans.steps import Exchange
from shardlang.runtime.buckets import shares_bucket
from shardlang.tensor.actions import Argument, LocalCall, Task
from shardlang.tensor.local_shards import TensorMeta

aten = torch.ops.aten
_IN_PLACE: dict[Any, Any] = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.sub.Tensor: aten.sub_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.div.Tensor: aten.div_.Tensor,
    aten.exp.default: aten.exp_.default,
    aten.tanh.default: aten.tanh_.default,
    aten.neg.default: aten.neg_.default,
    add_rows: add_rows_,
}


def drop_dead(program: Program) -> Program:
    """Keep what the outputs, the inputs' memory, a check or the random stream depends on."""
    needed, kept = set(program.outputs), []
    memory = {value.memory for value in program.inputs + program.outputs}
    for instruction in reversed(program.body):
        has_effect = isinstance(instruction, Draw) or not (instruction.makes or instruction.writes)
        has_effect |= isinstance(instruction, Apply) and torch.Tag.nondeterministic_seeded in instruction.op.tags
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
    source = step.reads[0].meta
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
        in_flight, transfers = Value(None), tuple(bucket.transfers)
        sources, results = (tuple(getattr(t, side)[0] for t in transfers) for side in ("reads", "makes"))
        events[bucket.start].append(StartBucket(sources, (in_flight,), transfers, node=transfers[0].node))
        events[bucket.wait].append(WaitBucket((in_flight, *sources), results, transfers))
    bucketed = {transfer for bucket in buckets for transfer in bucket.transfers}
    woven = []
    for place, step in enumerate(body):
        woven += events[place]
        if step not in bucketed:
            woven.append(step)
    return woven + events[len(body)]


def spare_memory(program: Program) -> Program:
    """These change no value and no message, so they run last."""
    return overwrite_operands(join_table_gradients(program))


def join_table_gradients(program: Program) -> Program:
    """Add an embedding's gradient to another, as tied weights do, without first making a table of zeros for it."""
    uses = collections.Counter([*program.outputs, *(value for step in program.body for value in step.reads)])
    written = program.written()
    tables = {
        step.makes[0]: step
        for step in program.body
        if _runs(step, aten.embedding_dense_backward.default)
        and uses[step.makes[0]] == 1
        and written.isdisjoint(value.memory for value in step.reads)
        and _is_sparse(step)
    }
    body: list[Instruction] = []
    for step in program.body:
        terms: Any = step.reads if _runs(step, aten.add.Tensor) and not step.scalars else ()
        if (
            len(terms) == 2
            and terms[0].meta is terms[1].meta is step.makes[0].meta
            and not tables.keys().isdisjoint(terms)
        ):
            other, rows = terms if terms[1] in tables else terms[::-1]
            lookup: Any = tables[rows]
            body.remove(lookup)
            task = Task("add_rows", functools.partial(_adding_rows, lookup.task), lookup.task.metas)
            step = Compute((other, *lookup.reads), step.makes, task, (), node=step.node)
        body.append(step)
    return attrs.evolve(program, body=tuple(body))


def _runs(step: Instruction, op: Any) -> bool:
    return isinstance(step, Compute) and step.task.op is op


def _is_sparse(lookup: Instruction) -> bool:
    """Whether every rank has a part in it, and far fewer ids than rows."""
    grad, table = lookup.reads[0].meta, lookup.makes[0].meta
    if not (isinstance(grad, TensorMeta) and isinstance(table, TensorMeta)):
        return False
    return grad.layout.counts().min() > 0 and 2 * grad.layout.counts().max() <= table.layout.counts().min()


def _adding_rows(lookup: Task, position: int) -> LocalCall:
    rows, options = lookup.metas[0].layout.holdings(position)[0], lookup.call_at(position).args[-2:]
    return LocalCall(add_rows, (Argument(0), Argument(1), Argument(2), rows, *options))


def overwrite_operands(program: Program) -> Program:
    """Let arithmetic overwrite an operand that the program made and no longer needs."""
    last = {value.memory: place for place, step in enumerate(program.body) for value in step.reads}
    own = {v for step in program.body if isinstance(step, Compute) and not step.task.unchecked for v in step.makes}
    own -= {value.memory for value in program.inputs + program.outputs}
    own -= {step.reads[0].memory for step in program.body if isinstance(step, Emit)}
    own -= {transfer.reads[0].memory for transfer in program.transfers() if transfer.borrow}  # its result may alias it

    def is_spare(value: Value, place: int) -> bool:
        return value.memory in own and last[value.memory] == place and value.nbytes == value.memory.nbytes

    body = []
    for place, step in enumerate(program.body):
        if isinstance(step, Compute) and step.reads and len(step.makes) == 1:
            first, *others = step.reads
            alone = all(other.memory is not first.memory for other in others)
            if alone and first.meta is step.makes[0].meta and is_spare(first, place):
                step = attrs.evolve(
                    step, task=attrs.evolve(step.task, call_at=functools.partial(_in_place, step.task.call_at))
                )
        body.append(step)
    return attrs.evolve(program, body=tuple(body))


def _in_place(call_at: Callable[[int], LocalCall], position: int) -> LocalCall:
    call = call_at(position)
    writable = call.fn in _IN_PLACE and isinstance(call.args[0], Argument) and call.args[0].number == 0
    return call._replace(fn=_IN_PLACE[call.fn]) if writable else call
