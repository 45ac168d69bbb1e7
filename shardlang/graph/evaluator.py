"""The one evaluator: it runs a program's ops on tensors without data, through the same dispatch as eager execution.

So what `jit` lowers, what `price` and `auto_shard` count and what the report advises cannot disagree with that.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardlang import _torch
from shardlang.core.errors import FallbackWarning
from shardlang.core.layout import Layout
from shardlang.graph.program import Apply, Value
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan
from shardlang.rules.call import substitute
from shardlang.rules.costs import Work
from shardlang.rules.schemas import is_view, written_names
from shardlang.rules.strategy import Strategy
from shardlang.rules.traits import Phase
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import dispatch, observers
from shardlang.tensor.abstract import abstract_tensor, spare_generators, without_data
from shardlang.tensor.actions import JointCall, Task, borrow
from shardlang.tensor.local_shards import LocalShards, meta_of
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current, view_in_layout


class OpLayouts(NamedTuple):
    """The layouts for an op's tensor operands and results. None leaves one to propagation."""

    inputs: tuple[Layout | None, ...] = ()
    outputs: tuple[Layout | None, ...] = ()


PROPAGATE = OpLayouts()


class Evaluator(observers.Observer):
    """It keeps a tensor for each value, and notes what the ops that it has run would send and compute."""

    def __init__(self) -> None:
        self.tensors: dict[Value, Any] = {}
        self.plans: list[Plan] = []  # those that communicate
        self.work: list[Work] = []
        self.strategy: Strategy | None = None  # the first that was chosen
        self.joint: JointCall | None = None  # the last per-shard function that was planned
        self.phase = Phase.FORWARD

    @contextlib.contextmanager
    def running(self, *others: observers.Observer, plain: bool = False) -> Iterator[None]:
        """The block in which it runs ops. It warns of no fallback, as the ops have run or been traced before."""
        with (
            without_data(*others, self, plain=plain) as self._stack,
            torch.no_grad(),
            _torch.without_autocast(),
            warnings.catch_warnings(action="ignore", category=FallbackWarning),
        ):
            yield

    def run(self, step: Apply, layouts: OpLayouts = PROPAGATE, operands: Sequence[Any] | None = None) -> list[Any]:
        """The op's results. Its `operands` are by default the tensors of the values that it reads."""
        operands = [self.tensors[value] for value in step.reads] if operands is None else operands
        args, kwargs = step.arguments(operands)
        self.phase = step.phase
        spare_generators((args, kwargs), self._stack)
        if any(isinstance(operand, ShardedTensor) for operand in operands):
            returned = observers.through(functools.partial(_execute, layouts), step.op, args, kwargs)
        else:
            returned = step.op(*args, **kwargs)
        results = step.picked(returned)
        self.tensors.update(zip(step.makes, results, strict=True))
        return results

    def chose(self, strategy: Strategy) -> None:
        self.strategy = self.strategy or strategy

    def moving(self, plan: Plan, explicit: bool) -> None:
        if plan.communicates:
            self.plans.append(plan)

    def computed(
        self, task: Task, operands: Sequence[LocalShards], scalars: Sequence[Any], results: Sequence[LocalShards]
    ) -> None:
        self.work.append(task.work([local.meta.layout for local in (*operands, *results)]))
        self.joint = task.joint or self.joint


def in_layout(value: Value, layout: Layout) -> torch.Tensor:
    """A sharded tensor without data for `value`, with no traits."""
    return abstract_tensor(meta_of(layout, value.meta.stride, value.meta.device, NO_DATA))


def _execute(layouts: OpLayouts, op: Any, args: tuple, kwargs: dict) -> Any:
    if layouts.inputs:
        needed = iter(layouts.inputs)
        args, kwargs = substitute((args, kwargs), torch.Tensor, lambda tensor: _placed(op, tensor, next(needed)))
    return dispatch.execute(op, args, kwargs, layouts.outputs)


def _placed(op: Any, tensor: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    if layout is None or not isinstance(tensor, ShardedTensor):
        return tensor
    local = current(tensor._local)
    if local.meta.layout == layout:
        return tensor
    if is_view(op) or written_names(op) or (local.meta.layout.pending and not layout.pending):
        return wrap(view_in_layout(local, layout))
    return wrap(borrow(local, plan(local.meta.layout, layout)))


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Planning makes millions of small objects that stay alive, and looking for cycles among them is slow."""
    resume = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if resume:
            gc.enable()
