"""Strategies: placements, with the plans that bring the operands into them."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from shardlang.core.layout import Layout
from shardlang.core.spec import Spec
from shardlang.plans.planner import chain, plan
from shardlang.plans.steps import Plan
from shardlang.rules.binding import Binding
from shardlang.rules.call import Call
from shardlang.rules.placement import Placement, hints_from, placements
from shardlang.rules.traits import NO_TRAITS, Traits


@attrs.frozen(repr=False)
class Strategy:
    """A way to run an op: the plans that bring its operands into place, and its results' layouts."""

    plans: tuple[Plan, ...]
    results: tuple[Layout, ...]
    placement: Placement | None = attrs.field(default=None, eq=False)
    traits: Traits = attrs.field(default=NO_TRAITS, eq=False)  # of the results

    @property
    def after(self) -> tuple[Plan, ...]:
        """The plans that move results from where they are computed."""
        made = self.placement.outputs if self.placement else ()
        return tuple(plan(old, new) for old, new in zip(made, self.results, strict=False) if old != new)

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return tuple(p.dst.spec for p in self.plans)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return tuple(layout.spec for layout in self.results)

    @property
    def seconds(self) -> float:
        return sum((p.seconds for p in self.plans), 0.0)

    @property
    def name(self) -> str:
        sides = [[str(spec) or "()" for spec in side] for side in (self.outputs, self.inputs)]
        return f"{', '.join(sides[0])} = {' x '.join(sides[1])}"

    def __repr__(self) -> str:
        return f"Strategy({self.name})"


def placed(
    call: Call, placement: Placement, used: set[int], results: tuple[Layout, ...], traits: Traits = NO_TRAITS
) -> Strategy:
    """The strategy that runs `call` in `placement`. `used` are the mesh axes that split some operand."""
    pairs = zip(call.operands, placement.inputs, strict=True)
    return Strategy(tuple(_input_plan(o.layout, new, used) for o, new in pairs), results, placement, traits)


def ranked(binding: Binding, call: Call, in_place: bool = False) -> list[Strategy]:
    """Every strategy of `call`, by the time that its operands take to move, in the same order on every rank."""
    given = [operand.layout for operand in call.operands]
    used = {axis for layout in given for axis in layout.split_axes}
    found: dict[tuple, tuple[tuple, Strategy]] = {}
    anchor = binding.rule.anchor
    for placement in placements(binding, call, hints_from(binding, binding.inputs, given)):
        inputs, outputs = placement.inputs, placement.outputs
        if (in_place and inputs[0] != outputs[0]) or (anchor is not None and inputs[anchor] != given[anchor]):
            continue
        strategy = placed(call, placement, used, outputs)
        back = [plan(inputs[0], given[0])] if in_place else []
        order = (
            sum(p.seconds for p in (*strategy.plans, *back)),
            sum(p.src != p.dst for p in back),
            sum(p.src != p.dst for p in strategy.plans),
            sum(bool(out.pending) for out in outputs),
            len(set(placement.axes) - used),
            -len(placement.axes),
        )
        found.setdefault((inputs, outputs), (order, strategy))
    return [strategy for _, strategy in sorted(found.values(), key=lambda pair: pair[0])]


def imposed(call: Call, inputs: Iterable[Layout], outputs: Iterable[Layout]) -> Strategy:
    """The strategy that runs `call` in the given layouts."""
    return Strategy(tuple(plan(o.layout, new) for o, new in zip(call.operands, inputs, strict=True)), tuple(outputs))


def gathering(call: Call) -> Strategy:
    """The strategy that suits any op: every rank runs it whole."""
    mesh = call.operands[0].layout.mesh
    outputs = [Layout.whole(result.shape, mesh, result.dtype) for result in call.results]
    return imposed(call, (operand.layout.gathered() for operand in call.operands), outputs)


def _input_plan(given: Layout, needed: Layout, used: set[int]) -> Plan:
    """A pending operand is scattered only over axes that another operand is split over.

    Otherwise it is reduced where it lies, and the tensor keeps that value for its other uses.
    """
    finished = set(given.pending) - set(needed.pending)
    if finished and not set(needed.split_axes) <= used:
        reduced = given.with_pending(set(given.pending) - finished, given.reduction)
        return chain(plan(given, reduced), plan(reduced, needed))
    return plan(given, needed)
