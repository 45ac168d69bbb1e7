"""Choosing layouts by what follows an op, and not only by what comes before it.

A graph is lowered as eager execution would run it. Then a sweep from the last op to the first carries each
consumer's layout back to its producer, and leans the ops that could meet it for less. The leaning program is
kept only if it is faster, and takes no more bytes, arithmetic or memory.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from shardlang.core.layout import Layout
from shardlang.jit.blanks import AbstractValue
from shardlang.jit.lowering import Lowered, lower_backward, lower_forward
from shardlang.jit.memory import activation_bytes
from shardlang.jit.passes import overlap, tidy
from shardlang.jit.policies import OpLayouts, Policy, propagating
from shardlang.jit.program import Compute
from shardlang.jit.traces import Trace, operands_of
from shardlang.plans.planner import plan
from shardlang.plans.steps import busiest_bytes
from shardlang.rules.choice import choose
from shardlang.rules.costs import USUAL_HARDWARE
from shardlang.rules.schemas import written_names
from shardlang.rules.strategy import Strategy
from shardlang.rules.traits import NO_TRAITS
from shardlang.tensor.local_shards import TensorMeta

WORTH_TRYING = 0.02  # of the communication time, that leaning must promise to save


def plan_forward(trace: Trace, likes: list[AbstractValue], policy: Policy | None) -> Lowered:
    """A forward program is judged together with the backward pass from its first differentiable output."""

    def step(forward: Lowered) -> list[Lowered]:
        if not trace.grads:
            return [forward]
        return [forward, plan_backward(trace, forward, usual_tangent(trace, forward), policy)]

    if policy is not None:  # it was found for bare layouts, and states each op that does not just propagate
        likes = [like.with_traits(NO_TRAITS) if isinstance(like, TensorMeta) else like for like in likes]
    return _best(functools.partial(lower_forward, trace, likes), policy, step, len(trace.outputs))


def usual_tangent(trace: Trace, forward: Lowered) -> dict[int, AbstractValue]:
    """The gradient of the first differentiable output, such as a loss, in that output's layout."""
    like: Any = forward.program.outputs[first := min(trace.tangents)].like
    return {first: like.with_layout(like.layout.reduced()) if isinstance(like, TensorMeta) else like}


def plan_backward(trace: Trace, forward: Lowered, tangents: dict[int, AbstractValue], policy: Policy | None) -> Lowered:
    if (key := tuple(tangents.items())) not in forward.backwards:
        lower = functools.partial(lower_backward, trace, forward, tangents)
        forward.backwards[key] = _best(lower, policy, lambda backward: [forward, backward], len(trace.outputs))
    return forward.backwards[key]


def _best(
    lower: Callable[[Policy], Lowered], policy: Policy | None, step: Callable[[Lowered], list[Lowered]], results: int
) -> Lowered:
    """`step` gives the programs by which a candidate is judged."""
    eager = tidy(lower(policy or propagating))
    leanings = _leanings(eager) if policy is None else {}
    if not leanings:
        return eager
    leaning = tidy(lower(lambda node, call: leanings.get(node, OpLayouts())))
    old, new = (_price(step(lowered), results) for lowered in (eager, leaning))
    return leaning if new.seconds < old.seconds and all(map(operator.le, new, old)) else eager


class _Price(NamedTuple):
    seconds: float
    received: int
    flops: float
    peak: int


def _price(stages: list[Lowered], results: int) -> _Price:
    work = [step.work() for stage in stages for step in stage.program.body if isinstance(step, Compute)]
    plans = [route for stage in stages for route in stage.plans]
    seconds = sum(route.seconds for route in plans) + sum(map(USUAL_HARDWARE.seconds, work))
    peak = activation_bytes([overlap(stage.program) for stage in stages], results)
    return _Price(seconds, busiest_bytes(plans), sum(part.flops for part in work), peak)


def _leanings(lowered: Lowered) -> dict[fx.Node, OpLayouts]:
    demands: dict[fx.Node, Layout | None] = dict(lowered.targets)
    leanings: dict[fx.Node, OpLayouts] = {}
    known: dict[Any, Strategy] = {}
    saved = 0.0
    for node, (call, strategy) in reversed(lowered.steps.items()):
        wants = tuple(demands.get(result) for result in node.meta["results"])
        if strategy.placement and len(wants) == len(strategy.results) and not written_names(node.target):
            before, binding = _cost(strategy, wants), strategy.placement.binding
            if before > strategy.seconds:
                strategy = known[binding, wants] = known.get((binding, wants)) or choose(binding, call, wants)
                if (gain := before - _cost(strategy, wants)) > before * 1e-9:
                    saved += gain
                    leanings[node] = OpLayouts((), wants)
        if len(strategy.plans) == len(operands := operands_of(node)):
            for operand, route in zip(operands, strategy.plans, strict=True):
                if (route.src.shape, route.src.mesh) == (route.dst.shape, route.dst.mesh):
                    demands[operand] = route.dst if demands.get(operand, route.dst) == route.dst else None
    return leanings if saved > WORTH_TRYING * lowered.sending_seconds else {}


def _cost(strategy: Strategy, wants: tuple[Layout | None, ...]) -> float:
    after = (plan(have, want).seconds for have, want in zip(strategy.results, wants, strict=True) if want)
    return strategy.seconds + sum(after)
