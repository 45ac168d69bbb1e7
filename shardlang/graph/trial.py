"""One op, run without data on other layouts: what it would send, compute and return."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import FallbackWarning
from shardlang.core.layout import Layout
from shardlang.plans.steps import Plan
from shardlang.rules.call import Call, Operand, leaves_of, substitute
from shardlang.rules.costs import Work
from shardlang.rules.strategy import Strategy
from shardlang.rules.traits import Phase
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import dispatch, observers
from shardlang.tensor.actions import Task
from shardlang.tensor.local_shards import LocalShards, meta_of
from shardlang.tensor.sharded import ShardedTensor, wrap


@attrs.define(eq=False)
class Outcome(observers.Observer):
    phase: Phase
    results: tuple[Layout, ...] = ()
    plans: list[Plan] = attrs.Factory(list)  # those that communicate
    work: list[Work] = attrs.Factory(list)
    strategy: Strategy | None = None  # the first that was chosen

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """A block that nobody else sees, that warns of no fallback, and that leaves the random stream as it was."""
        with (
            observers.observing(self, alone=True),
            _torch.without_modes(),
            torch.no_grad(),
            torch.random.fork_rng([]),
            warnings.catch_warnings(action="ignore", category=FallbackWarning),
        ):
            yield

    def chose(self, strategy: Strategy) -> None:
        self.strategy = self.strategy or strategy

    def moving(self, plan: Plan, explicit: bool) -> None:
        self.plans += [plan] * plan.communicates

    def computed(
        self, task: Task, operands: Sequence[LocalShards], scalars: Sequence[Any], results: Sequence[LocalShards]
    ) -> None:
        self.work.append(task.work([local.meta.layout for local in (*operands, *results)]))


def abstract_arguments(call: Call, operands: Sequence[Layout | LocalShards]) -> tuple[tuple, dict]:
    """The call's arguments, with a tensor without data for each operand."""
    given = iter(operands)

    def abstract_tensor(operand: Operand) -> ShardedTensor:
        x = next(given)
        return wrap(
            x if isinstance(x, LocalShards) else LocalShards(meta_of(x, operand.stride, operand.device, NO_DATA), [])
        )

    return substitute((call.args, call.kwargs), Operand, abstract_tensor)


def trial(
    call: Call, layouts: Sequence[Layout], wants: tuple[Layout | None, ...] = (), phase: Phase = Phase.FORWARD
) -> Outcome:
    outcome = Outcome(phase)
    args, kwargs = abstract_arguments(call, layouts)
    with outcome.observing():
        result = dispatch.execute(call.op, args, kwargs, wants)
    outcome.results = tuple(leaf.sharding for leaf in leaves_of(result, ShardedTensor))
    return outcome
