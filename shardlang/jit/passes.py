"""Pure passes over a lowered program: no dead work, fewer moves and views, and less new memory."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeGuard

import attrs
import torch

from shardlang.core.layout import Layout
from shardlang.graph.program import (
    Apply,
    Compute,
    Draw,
    Emit,
    Instruction,
    Program,
    Reshard,
    Value,
)
from shardlang.ops.embedding import add_rows, add_rows_
from shardlang.plans.planner import plan
from shardlang.plans.steps import Exchange
from shardlang.tensor.actions import Argument, LocalCall, Task
from shardlang.tensor.local_shards import TensorMeta

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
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


def spare_memory(program: Program) -> Program:
    """These change no value and no message, so they run last."""
    return overwrite_operands(join_table_gradients(program))


def merge_reshapes(program: Program) -> Program:
    """Make a view in another shape from the start of a chain of those, and drop the links that nothing else reads."""
    if any(isinstance(step, Apply) and torch.Tag.inplace_view in step.op.tags for step in program.body):
        return program
    starts: dict[Value, Value] = {}
    body: list[Instruction] = []
    for step in program.body:
        if _is_reshape(step):
            (source,), (result,) = step.reads, step.makes
            starts[result] = starts.get(source, source)
            task = attrs.evolve(step.task, call_at=functools.partial(_viewing, result.meta.layout))
            step = attrs.evolve(step, reads=(starts[result],), task=task)
        body.append(step)
    unread = starts.keys() - {*program.outputs, *(value for step in body for value in step.reads)}
    return attrs.evolve(program, body=tuple(step for step in body if unread.isdisjoint(step.makes)))


def _is_reshape(step: Instruction) -> TypeGuard[Compute]:
    if not isinstance(step, Compute) or step.task.op not in _RESHAPES or step.task.offsets != (0,):
        return False
    ends = step.reads + step.makes
    return len(ends) == 2 and all(value.is_sharded and value.meta.layout.counts().min() > 0 for value in ends)


def _viewing(layout: Layout, position: int) -> LocalCall:
    sizes = layout.local_shape(position) or ((),)  # separate sizes are parsed faster than a list
    return LocalCall(aten.view.default, (Argument(0), *sizes))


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
