"""Choosing layouts by what follows an op, and not only by what comes before it.

A trace is lowered as eager execution would run it. Then a sweep from the last op to the first carries each
consumer's layout back to its producer, and changes the ops that could meet it for less. The changed program is
kept only if it is faster, and takes no more bytes, arithmetic or memory.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from shardlang.core.layout import Layout
from shardlang.graph.evaluator import OpLayouts
from shardlang.graph.memory import activation_bytes
from shardlang.graph.program import Apply, Compute, Value
from shardlang.jit.lowering import Constraints, Lowered, lower_backward, lower_forward
from shardlang.jit.passes import drop_dead, merge_moves
from shardlang.jit.traces import Trace
from shardlang.plans.planner import plan
from shardlang.plans.steps import busiest_bytes
from shardlang.rules.choice import choose
from shardlang.rules.costs import USUAL_HARDWARE
from shardlang.rules.schemas import written_names
from shardlang.rules.strategy import Strategy
from shardlang.rules.traits import NO_TRAITS
from shardlang.tensor.abstract import AbstractValue
from shardlang.tensor.local_shards import TensorMeta

WORTH_TRYING = 0.02  # of the communication time, that the changes must promise to save


class Lookahead:
    """A trace, lowered in the best layouts that are found for inputs with these `metas`."""

    def __init__(self, trace: Trace, metas: Sequence[AbstractValue], constraints: Constraints) -> None:
        self.trace, self._ops = trace, constraints.ops
        self._starts = trace.differentiable if constraints.stage_peak else sorted(trace.differentiable)[:1]
        self._backwards: dict[Hashable, Lowered] = {}
        if constraints.ops is not None:  # they were found without traits, so they hold only without
            metas = [meta.with_traits(NO_TRAITS) if isinstance(meta, TensorMeta) else meta for meta in metas]
        self.forward = self._best(functools.partial(lower_forward, trace, metas, constraints.outputs), self._usual_step)

    def backward(self, tangents: Mapping[int, AbstractValue], retained: tuple[int, ...]) -> Lowered:
        return self._backward(self.forward, tangents, retained)

    def usual_step(self) -> list[Lowered]:
        """Forward; and in training, backward from the first differentiable output, such as a loss."""
        return self._usual_step(self.forward)

    def _usual_step(self, forward: Lowered) -> list[Lowered]:
        if not self.trace.trained:
            return [forward]
        outputs = {i: forward.program.outputs[i] for i in self._starts}
        metas = {i: v.meta.with_layout(v.meta.layout.reduced()) if v.is_sharded else v.meta for i, v in outputs.items()}
        return [forward, self._backward(forward, metas, ())]

    def _backward(self, forward: Lowered, tangents: Mapping[int, AbstractValue], retained: tuple[int, ...]) -> Lowered:
        key = (forward, retained, *tangents.items())
        if key not in self._backwards:
            lower = functools.partial(lower_backward, self.trace, forward, tangents, retained)
            self._backwards[key] = self._best(lower, lambda backward: [forward, backward])
        return self._backwards[key]

    def _best(
        self, lower: Callable[[Mapping[Apply, OpLayouts]], Lowered], step: Callable[[Lowered], list[Lowered]]
    ) -> Lowered:
        """`step` gives the programs by which a candidate is judged."""
        eager = _tidied(lower(self._ops or {}))
        changes = _better_layouts(eager) if self._ops is None else {}
        if not changes:
            return eager
        changed = _tidied(lower(changes))
        old, new = (_price(step(lowered), len(self.trace.forward.outputs)) for lowered in (eager, changed))
        return changed if new.seconds < old.seconds and all(map(operator.le, new, old)) else eager


def _tidied(lowered: Lowered) -> Lowered:
    return attrs.evolve(lowered, program=drop_dead(merge_moves(drop_dead(lowered.program))))


class _Price(NamedTuple):
    seconds: float
    received: int
    flops: float
    peak: int


def _price(stages: list[Lowered], results: int) -> _Price:
    work = [step.work() for stage in stages for step in stage.program.body if isinstance(step, Compute)]
    plans = [route for stage in stages for route in stage.plans]
    seconds = sum(route.seconds for route in plans) + sum(map(USUAL_HARDWARE.seconds, work))
    peak = activation_bytes([stage.overlapped for stage in stages], results)
    return _Price(seconds, busiest_bytes(plans), sum(part.flops for part in work), peak)


def _better_layouts(lowered: Lowered) -> dict[Apply, OpLayouts]:
    demands: dict[Value, Layout | None] = dict(lowered.targets)
    changes: dict[Apply, OpLayouts] = {}
    known: dict[Any, Strategy] = {}
    saved = 0.0
    for step, (call, strategy) in reversed(list(lowered.strategies.items())):
        wants = tuple(demands.get(result) for result in step.makes)
        if strategy.placement and len(wants) == len(strategy.results) and not written_names(step.op):
            before, binding = _cost(strategy, wants), strategy.placement.binding
            if before > strategy.seconds:
                strategy = known[binding, wants] = known.get((binding, wants)) or choose(binding, call, wants)
                if (gain := before - _cost(strategy, wants)) > before * 1e-9:
                    saved += gain
                    changes[step] = OpLayouts((), wants)
        if len(strategy.plans) == len(step.reads):
            for operand, route in zip(step.reads, strategy.plans, strict=True):
                if (route.src.shape, route.src.mesh) == (route.dst.shape, route.dst.mesh):
                    demands[operand] = route.dst if demands.get(operand, route.dst) == route.dst else None
    return changes if saved > WORTH_TRYING * lowered.sending_seconds else {}


def _cost(strategy: Strategy, wants: tuple[Layout | None, ...]) -> float:
    after = (plan(have, want).seconds for have, want in zip(strategy.results, wants, strict=True) if want)
    return strategy.seconds + sum(after)
