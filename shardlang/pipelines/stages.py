"""A stage's programs: lowered by `jit`'s planner, with backward in two halves if the schedule wants that."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.graph.nodes import Node
from shardlang.graph.program import Emit, Program, Value
from shardlang.jit.lowering import Constraints, Lowered
from shardlang.jit.planner import Planner
from shardlang.pipelines import memory
from shardlang.pipelines.cutting import Cut
from shardlang.pipelines.schedules import Pass, Schedule
from shardlang.plans.steps import Plan


def lower(cut: Cut, index: int, schedule: Schedule, budget: Constraints) -> dict[Pass, Lowered]:
    """The program of each pass. A stage that no gradient reaches has only forward."""
    stage = cut.stages[index]
    sent = {value for (sender, _), values in cut.crossing.items() if sender == index for value in values}
    layouts = {i: v.meta.layout.reduced() for i, v in enumerate(stage.outputs) if v and v in sent and v.is_sharded}

    def passes(step: Sequence[Lowered]) -> list[Lowered]:
        if not (step[1:] and schedule.splits_backward):
            return list(step)
        return [step[0], *(attrs.evolve(step[1], program=half) for half in halves(step[1].program, stage.sent_back))]

    def peak(step: Sequence[Lowered]) -> int:
        return memory.peak(cut, index, [own.overlapped for own in passes(step)], schedule, budget.hardware).total

    def refuse(reason: str) -> None:
        raise ShardingError(f"stage {index} of the pipeline: {reason.replace('a smaller batch', 'more micro-batches')}")

    constraints = attrs.evolve(budget, outputs=layouts, over_budget=budget.over_budget and refuse, stage_peak=peak)
    planner = Planner(stage.trace, [value.meta for value in stage.trace.forward.inputs], constraints)
    return dict(zip(Pass, passes(planner.usual_step()), strict=False))


def halves(program: Program, urgent: Collection[int]) -> tuple[Program, Program]:
    """A backward program as one that gives just the `urgent` gradients, and one that goes on from its outputs."""
    needed, read, written, early = set[Value](), set[Value](), set[Value](), set()
    for step in reversed(program.body):
        memories = {value.memory for value in step.reads}
        is_urgent = isinstance(step, Emit) and step.index in urgent
        keeps_order = not read.isdisjoint(step.written) or not written.isdisjoint(memories)
        if is_urgent or keeps_order or not needed.isdisjoint(step.makes):
            early.add(step)
            needed.update(step.reads)
            read |= memories
            written.update(step.written)
    late = tuple(step for step in program.body if step not in early)
    made_late = {value for step in late for value in step.makes}
    carried = tuple(dict.fromkeys(value for step in late for value in step.reads if value not in made_late))
    return Program(program.inputs, tuple(s for s in program.body if s in early), carried), Program(carried, late, ())


def move_to(node: Node, mesh: Mesh) -> None:
    """Make a recorded op one of the slice `mesh`. All stages are planned on one slice, as they have one shape."""

    def layouts(given: Collection[Layout]) -> tuple[Layout, ...]:
        return tuple(layout.on(mesh) for layout in given)

    node.inputs, node.plans = layouts(node.inputs), [plan_on(plan, mesh) for plan in node.plans]
    plans = tuple(plan_on(plan, mesh) for plan in node.strategy.plans)
    node.strategy = attrs.evolve(node.strategy, plans=plans, results=layouts(node.strategy.results))


@functools.lru_cache(maxsize=1 << 13)
def plan_on(plan: Plan, mesh: Mesh) -> Plan:
    def moved(part: Any, **changes: Any) -> Any:
        return attrs.evolve(part, src=part.src.on(mesh), dst=part.dst.on(mesh), **changes)

    return moved(plan, steps=tuple(map(moved, plan.steps)))
