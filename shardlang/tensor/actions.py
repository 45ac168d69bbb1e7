"""The two things that ever happen to shards: a plan moves them, or a task computes on them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.rules.call import dense_stride, leaves
from shardlang.runtime.interpreter import Flight, Move
from shardlang.runtime.transport import DRY, Shards
from shardlang.tensor import watch
from shardlang.tensor.held import Form, Held, form_of, in_order
from shardlang.tensor.task import LocalCall, Slot, Task


def move(
    held: Held,
    plan: Plan,
    form: Form | None = None,
    *,
    into: Held | None = None,
    borrow: bool = False,
    explicit: bool = False,
) -> Held:
    """Run `plan` on `held`. The result has `form`, or is written `into` another tensor's shards.

    A result to `borrow` is only for an op to read: it may alias `held`, and may be contiguous instead.
    """
    return start([(held, plan, into or form or held.form.with_layout(plan.dst))], borrow, explicit)()[0]


def to_layout(held: Held, layout: Layout, **options: Any) -> Held:
    return move(held, plan_between(held.form.layout, layout), **options)


def start(
    jobs: Sequence[tuple[Held, Plan, Form | Held]], borrow: bool = False, explicit: bool = False, early: bool = False
) -> Callable[[], list[Held]]:
    """Start moves on one mesh, as one bucket. Calling the result waits for them.

    Moves that start `early` belong to a later op, which tells the observers of them.
    """
    observers = () if early else watch.observers()
    for observer in observers:
        for _, plan, _ in jobs:
            observer.moving(plan, explicit)
    results = [target if isinstance(target, Held) else Held(target, []) for _, _, target in jobs]
    moves = [
        Move(plan, held.shards, result.form.device, result.shards if result is target else None, borrow)
        for (held, plan, target), result in zip(jobs, results, strict=True)
    ]
    transport = results[0].form.transport
    flight = None if transport is DRY else Flight(transport, moves)

    def wait() -> list[Held]:
        for result, job, shards in zip(results, moves, flight.wait(), strict=True) if flight else ():
            if job.into is None:
                result.shards[:] = fitted(shards, result.form, borrow)
        for observer in observers:
            for (held, plan, target), result in zip(jobs, results, strict=True):
                observer.moved(plan, held, result, result is target, borrow)
        return results

    return wait


def fitted(shards: Shards, form: Form, borrow: bool) -> Shards:
    """What a plan made, with no gaps: some kernels read their saved statistics without looking at strides."""
    pairs = zip(shards, form.local_strides, strict=True)
    return [shard if borrow and shard.is_contiguous() else in_order(shard, stride) for shard, stride in pairs]


def compute(task: Task, operands: Sequence[Held], scalars: Sequence[Any] = ()) -> list[Held]:
    """Run `task` at each position that this process owns."""
    first = task.functions is None
    returned = run_local(task, operands, scalars)
    columns = [returned]
    if task.picks is not None:
        rows = [list(leaves(value)) for value in returned]
        columns = [[row[pick] for row in rows] for pick in task.picks]
    if first:
        _verify(task, columns)
    if task.offsets is None:
        results = [
            Held(form, shards if i in task.unchecked else list(map(in_order, shards, form.local_strides)))
            for i, (form, shards) in enumerate(zip(task.forms, columns, strict=True))
        ]
    else:
        base = operands[0]
        rows_of_views = zip(task.forms, columns, task.offsets, strict=True)
        results = [Held(form, shards, base.clock, base.mirror, base.offset + n) for form, shards, n in rows_of_views]
    for observer in watch.observers():
        observer.computed(task, operands, scalars, results)
    return results


def cast(held: Held, dtype: torch.dtype) -> Held:
    """Each shard in `dtype`, those of a pending sum too."""
    return compute(_casting(held.form, dtype), [held])[0]


@functools.lru_cache(maxsize=1024)
def _casting(form: Form, dtype: torch.dtype) -> Task:
    stride = dense_stride(form.shape, form.stride)
    result = form_of(form.layout.with_dtype(dtype), stride, form.device, form.transport, form.traits)
    return Task("cast", lambda _: LocalCall(torch.ops.aten._to_copy.default, (Slot(0),), {"dtype": dtype}), (result,))


def run_local(task: Task, operands: Sequence[Held], scalars: Sequence[Any]) -> list[Any]:
    """What the task's call returns at each position."""
    if task.functions is None:
        positions = (operands[0].form if operands else task.forms[0]).positions
        task.functions = task.compile(positions, len(operands) + len(scalars))
    return [fn(*[held.shards[i] for held in operands], *scalars) for i, fn in enumerate(task.functions)]


def _verify(task: Task, columns: list[list[torch.Tensor]]) -> None:
    """A wrong rule must not give a wrong value: the first run of each task checks its results."""
    for i, (form, shards) in enumerate(zip(task.forms, columns, strict=True)):
        for shard, shape in zip(shards, form.local_shapes, strict=True) if i not in task.unchecked else ():
            if shard is None or (tuple(shard.shape), shard.dtype) != (shape, form.dtype):
                task.functions = None
                got = shard if shard is None else f"{tuple(shard.shape)} {shard.dtype}"
                raise ShardingError(
                    f"{task.name} gave a shard of {got}, where its rule promises {shape} {form.dtype}.\n"
                    "  The rule's signature does not describe this call: correct it, or gather the operands first."
                )
