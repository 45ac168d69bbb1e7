"""Choosing layouts by what follows an op, and not only by what comes before it.

A graph is lowered as eager execution would run it and, where that sends anything, in two more ways. The
cheapest program is kept, so none costs more than eager execution.

- *Leaning*: a sweep from the last op to the first carries each consumer's layout back to its producer,
  and leans the ops that could meet it for less.
- *Thrift*: an op that must move an operand also counts the reduction that it would leave pending, and
  splits over no mesh axis that its operands do not use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from shardlang.core.layout import Layout
from shardlang.graph.jit.blanks import Like
from shardlang.graph.jit.lowering import Lowered, lower_backward, lower_forward
from shardlang.graph.jit.passes import tidy
from shardlang.graph.jit.policies import Choice, Policy, propagating
from shardlang.graph.jit.traces import Trace, operands_of, other_arguments
from shardlang.plans.planner import plan
from shardlang.rules.binding import Binding
from shardlang.rules.call import Call
from shardlang.rules.lookup import is_view, written_names
from shardlang.rules.strategy import Strategy, choose, ranked
from shardlang.tensor.decide import binding_of
from shardlang.tensor.held import Form

WORTH_TRYING = 0.02  # of the communication time, that leaning must promise to save


def plan_forward(trace: Trace, likes: list[Like], policy: Policy | None) -> Lowered:
    """A forward program is judged together with the backward pass from its first differentiable output."""

    def seconds(forward: Lowered) -> float:
        return forward.seconds + (
            plan_backward(trace, forward, usual_tangent(trace, forward), policy).seconds if trace.grads else 0
        )

    found = list(_candidates(functools.partial(lower_forward, trace, likes), policy))
    return min(found, key=seconds) if len(found) > 1 else found[0]


def usual_tangent(trace: Trace, forward: Lowered) -> dict[int, Like]:
    """The gradient of the first differentiable output, such as a loss, in that output's layout."""
    like: Any = forward.program.outputs[first := min(trace.tangents)].like
    return {first: like.with_layout(like.layout.reduced()) if isinstance(like, Form) else like}


def plan_backward(trace: Trace, forward: Lowered, tangents: dict[int, Like], policy: Policy | None) -> Lowered:
    if (key := tuple(tangents.items())) not in forward.backwards:
        found = _candidates(functools.partial(lower_backward, trace, forward, tangents), policy)
        forward.backwards[key] = min(found, key=lambda lowered: lowered.seconds)
    return forward.backwards[key]


def _candidates(lower: Callable[[Policy], Lowered], policy: Policy | None) -> Iterator[Lowered]:
    eager = tidy(lower(policy or propagating))
    yield eager
    if policy is None:
        if leanings := _leanings(eager):
            yield tidy(lower(lambda node, call: leanings.get(node, Choice())))
        thrift = _Thrift()
        if any(strategy.seconds and thrift(node, call).inputs for node, (call, strategy) in eager.steps.items()):
            yield tidy(lower(thrift))


class _Thrift:
    def __init__(self) -> None:
        self._known: dict[Any, Choice] = {}

    def __call__(self, node: fx.Node, call: Call) -> Choice:
        if is_view(call.op) or written_names(call.op):
            return Choice()
        key = (call.op, call.operands, other_arguments(node))
        if key not in self._known:
            binding = binding_of(call)
            self._known[key] = Choice() if binding is None else self._choose(binding, call)
        return self._known[key]

    def _choose(self, binding: Binding, call: Call) -> Choice:
        eager = choose(binding, call)
        if binding.rule.instead or not any(route.moves for route in eager.plans):
            return Choice()
        used = {axis for operand in call.operands for axis in operand.layout.split_axes}
        options = [s for s in ranked(binding, call, near=True) if s.placement and used >= set(s.placement.axes)]
        best = min(options, key=lambda s: _cost(s, tuple(result.reduced() for result in s.results)))
        return Choice() if best == eager else Choice(tuple(route.dst for route in best.plans), best.results)


def _leanings(lowered: Lowered) -> dict[fx.Node, Choice]:
    demands: dict[fx.Node, Layout | None] = dict(lowered.targets)
    leanings: dict[fx.Node, Choice] = {}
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
                    leanings[node] = Choice((), wants)
        if len(strategy.plans) == len(operands := operands_of(node)):
            for operand, route in zip(operands, strategy.plans, strict=True):
                if (route.src.shape, route.src.mesh) == (route.dst.shape, route.dst.mesh):
                    demands[operand] = route.dst if demands.get(operand, route.dst) == route.dst else None
    return leanings if saved > WORTH_TRYING * lowered.seconds else {}


def _cost(strategy: Strategy, wants: tuple[Layout | None, ...]) -> float:
    after = (plan(have, want).seconds for have, want in zip(strategy.results, wants, strict=True) if want)
    return strategy.seconds + sum(after)
