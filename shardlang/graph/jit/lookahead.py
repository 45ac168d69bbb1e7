"""Choosing layouts by where they are needed, and not only by where they come from.

A sweep from the last op to the first carries each consumer's layout back to its producer, and notes the
ops that could meet it for less. A second lowering leans those ops that way, and is kept if it is cheaper.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from shardlang.core.layout import Layout
from shardlang.graph.jit.lowering import Choice, Lowered
from shardlang.graph.jit.passes import tidy
from shardlang.plans.planner import plan
from shardlang.rules.call import Call
from shardlang.rules.lookup import written_names
from shardlang.rules.strategy import Strategy, choose


def cheapest(lower: Callable[[Mapping[fx.Node, Choice]], Lowered], choices: Mapping[fx.Node, Choice]) -> Lowered:
    """`lower`'s program, tidied. Given `choices` are taken as they are."""
    first = tidy(lower(choices))
    leanings = {} if choices else _leanings(first)
    second = tidy(lower(leanings)) if leanings else first
    return second if second.seconds < first.seconds * (1 - 1e-9) else first


def operands_of(node: fx.Node) -> list[fx.Node]:
    """Its tensor operands, in order, with repeats."""
    found: list[Any] = []
    fx.node.map_arg((node.args, node.kwargs), lambda source: found.append(source) or source)  # type: ignore[func-returns-value]
    return found


def results_of(node: fx.Node) -> list[fx.Node]:
    return [node] if "like" in node.meta else [user for user in node.users if user.target is operator.getitem]


def _leanings(lowered: Lowered) -> dict[fx.Node, Choice]:
    demands: dict[fx.Node, Layout | None] = dict(lowered.targets)
    leanings: dict[fx.Node, Choice] = {}
    known: dict[Any, Strategy] = {}
    for node, (call, strategy) in reversed(lowered.steps.items()):
        wants = tuple(demands.get(result) for result in results_of(node))
        if strategy.placement and len(wants) == len(strategy.results) and not written_names(node.target):
            before = _cost(strategy, wants)
            if before > strategy.seconds:
                key = (strategy.placement.binding, wants)
                strategy = known[key] = known.get(key) or _toward(call, strategy, wants)
                if _cost(strategy, wants) < before * (1 - 1e-9):
                    leanings[node] = Choice((), wants)
        if len(strategy.plans) == len(operands := operands_of(node)):
            for operand, route in zip(operands, strategy.plans, strict=True):
                demands[operand] = route.dst if demands.get(operand, route.dst) == route.dst else None
    return leanings


def _toward(call: Call, strategy: Strategy, wants: tuple[Layout | None, ...]) -> Strategy:
    assert strategy.placement is not None
    return choose(strategy.placement.binding, call, wants)


def _cost(strategy: Strategy, wants: tuple[Layout | None, ...]) -> float:
    return strategy.seconds + sum(
        plan(have, want).seconds for have, want in zip(strategy.results, wants, strict=True) if want
    )
