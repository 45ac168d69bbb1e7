"""Strategies: placements priced from the layouts that the operands have, and the choice among them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from shardlang.core.layout import Layout
from shardlang.core.spec import Spec
from shardlang.plans.planner import chain, plan
from shardlang.plans.steps import Plan
from shardlang.rules.binding import Binding
from shardlang.rules.call import Call
from shardlang.rules.placement import Placement, hints_from, open_indices, placements

MAX_SEARCH = 4096  # past this many ways to give axes to indices, only the operands' own cuts are tried


@attrs.frozen(repr=False)
class Strategy:
    """A way to run an op: the plans that bring its operands into place, and its results' layouts."""

    plans: tuple[Plan, ...]
    results: tuple[Layout, ...]
    placement: Placement | None = attrs.field(default=None, eq=False)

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


def ranked(
    binding: Binding,
    call: Call,
    wants: Sequence[Layout | None] = (),
    in_place: bool = False,
    near: bool = False,
) -> list[Strategy]:
    """The strategies of `call`, cheapest first, in an order that is the same on every rank.

    `wants` are layouts that the results will be needed in. An op `in_place` writes to its first operand.
    """
    given = [operand.layout for operand in call.operands]
    wants = wants or [None] * len(binding.outputs)
    hints = hints_from(binding, binding.inputs + binding.outputs, [*given, *wants])
    used = {axis for layout in (*given, *wants) if layout for axis in layout.split_axes}
    found: dict[tuple, tuple[tuple, Strategy]] = {}
    anchor = binding.rule.anchor
    for placement in placements(binding, call, hints, near):
        inputs, outputs = placement.inputs, placement.outputs
        if (in_place and inputs[0] != outputs[0]) or (anchor is not None and inputs[anchor] != given[anchor]):
            continue
        plans = tuple(_input_plan(old, new, used) for old, new in zip(given, inputs, strict=True))
        after = [plan(inputs[0], given[0])] if in_place else []
        after += [plan(out, want) for out, want in zip(outputs, wants, strict=True) if want]
        order = (
            sum(p.seconds for p in (*plans, *after)),
            sum(p.src != p.dst for p in after),
            sum(p.src != p.dst for p in plans),
            sum(bool(out.pending) for out in outputs),
            len(set(placement.axes) - used),
            -len(placement.axes),
        )
        found.setdefault((inputs, outputs), (order, Strategy(plans, outputs, placement)))
    return [strategy for _, strategy in sorted(found.values(), key=lambda pair: pair[0])]


def choose(binding: Binding, call: Call, wants: Sequence[Layout | None] = (), in_place: bool = False) -> Strategy:
    """The strategy that eager execution takes: the first of `ranked`."""
    best = ranked(binding, call, wants, in_place, near=True)[0]
    ways = (len(open_indices(binding)) + 1) ** call.operands[0].layout.mesh.ndim
    met = all(want in (None, result) for want, result in zip(wants, best.results, strict=False))
    settled = not best.seconds and met and (not in_place or best.plans[0].src == best.plans[0].dst)
    return best if settled or ways > MAX_SEARCH else ranked(binding, call, wants, in_place)[0]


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
