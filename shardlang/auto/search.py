"""`auto_shard` and `price`."""

from __future__ import annotations

import fnmatch
import functools
import glob
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn

from shardlang.auto import files, solver
from shardlang.auto.descent import Point, searcher
from shardlang.auto.estimates import SAVED_SHARES, Sample
from shardlang.auto.solution import Solution
from shardlang.auto.space import Space
from shardlang.auto.standard import Recipe, Recipes, best_of, rank
from shardlang.auto.step import TracedStep, checked, folded, neutral_name, node_names
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.core.text import format_bytes, read_bytes
from shardlang.graph.evaluator import OpLayouts, without_collection
from shardlang.graph.program import Apply, Value
from shardlang.jit.lowering import refuse
from shardlang.nn.modules import Axes, axis_numbers, tied_names
from shardlang.nn.precision import precision_from
from shardlang.rules.costs import Hardware
from shardlang.runtime.job import runs_here, transport_for

Specs = Mapping[Any, Spec | str]
ROUNDS = 4  # of solving, for the linear model of memory to meet the program's true peak
QUIET_SECONDS = 2.0
WORTH_PRICING = 0.005  # of the time, that a search which counts on recomputation must promise to save


class _Priced(NamedTuple):
    solution: Solution
    recomputes: bool
    is_chunked: bool  # whether its loss runs in chunks


@without_collection()
def auto_shard(
    module: nn.Module,
    args: Any,
    mesh: Mesh,
    *,
    kwargs: Mapping[str, Any] | None = None,
    memory: int | float | str | None = None,
    pins: Specs | None = None,
    inputs: Specs | None = None,
    outputs: Specs | None = None,
    training: bool = True,
    hardware: Hardware | None = None,
    time_limit: float = 60,
    progress: bool | None = None,
    compute_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
) -> Solution:
    """The fastest specs for `module(*args, **kwargs)` on `mesh` that take at most `memory` bytes a rank.

    `pins` fixes parameters by pattern, and `inputs` and `outputs` fix tensors by position or key. An input
    that is already sharded is pinned. Progress goes to stderr: by default, once the search is slow.
    Activations are recomputed where that meets the budget in less time than other specs would.
    `compute_dtype` and `reduce_dtype` are as in `shard_module`, and the solution keeps them.
    """
    solver.require_scipy()
    budget, say = None if memory is None else read_bytes(memory), _reporter(progress)
    say("tracing the model")
    precision = precision_from(compute_dtype, reduce_dtype)
    step = TracedStep(module, args, kwargs, mesh, training, hardware or Hardware(), precision)
    base = Solution(mesh, {}, outputs=checked(outputs or {}, step.outputs, "output"), **precision._asdict())
    base = _with_budget(base, budget, step)
    pinned_outputs = base.constraints(step.trace).outputs
    pinned = step.layouts(pins or {}, inputs or {})
    say(f"pricing the strategies of {len(step.trace.joint.body):,} ops")
    space, standard = Space(step, pinned, pinned_outputs), Recipes(module)

    def search(share: float) -> Callable[[float | None], Point]:
        find = searcher(space if share == 1 else space.saving(share), time_limit)

        @functools.cache
        def point_within(allowed: float | None) -> Point:
            say("searching" + (f" within {format_bytes(allowed)}" if allowed else ""))
            if (point := find(allowed)) is None:
                advice = "raise time_limit, or pin some specs"
                raise ShardingError(f"the search found no specs in {time_limit:.3g} s: {advice}")
            return point

        return point_within

    @functools.cache
    def price_solution(stated: Solution) -> _Priced:
        found = _priced(step, stated)
        say(str(found.solution).splitlines()[0])
        return found

    def price_point(point: Point) -> _Priced:
        layouts, choices = point.problem.layouts(point.chosen), point.problem.choices(point.chosen)
        return price_solution(_stated(step, base, layouts, choices))

    def price_recipe(recipe: Recipe) -> Solution:
        stated = _stated(step, base, standard.layouts(recipe, step) | pinned, {})
        return price_solution(attrs.evolve(stated, nodes=None)).solution

    solution = _searched(budget, search, price_point, bool(step.trained))
    say("comparing with the standard recipes")
    solution = best_of(solution, standard, Sample(step, pinned, pinned_outputs), budget, price_recipe, time_limit)
    if budget is not None and solution.peak > budget:
        raise ShardingError(
            f"no specs fit the model in {format_bytes(budget)} a rank on {mesh}: "
            f"the smallest budget that does is {solution.peak} bytes ({format_bytes(solution.peak)}).\n"
            "  Raise memory, or use more ranks or a smaller batch."
        )
    solution = _with_results_that_fit(step, solution, price_solution(attrs.evolve(solution, estimate=None, gap=None)))
    if runs_here(mesh):  # a time limit can stop the ranks at different answers
        text = transport_for(mesh).broadcast(mesh, "auto_shard", solution.text())
        if text != solution.text():
            first = Solution(**files.read(text, "the first rank's solution", mesh))
            solution = attrs.evolve(first, graph=_priced(step, first).solution.graph)
    return solution


@without_collection()
def price(
    module: nn.Module,
    args: Any,
    mesh: Mesh,
    specs: Specs | Solution,
    *,
    kwargs: Mapping[str, Any] | None = None,
    inputs: Specs | None = None,
    training: bool = True,
    hardware: Hardware | None = None,
    fully_sharded: Axes | None = None,
    compute_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    optimizer_axis: Axes | None = None,
    memory: int | float | str | None = None,
) -> Solution:
    """What a step costs under `specs`, by the model that `auto_shard` uses. Inputs not named are replicated.

    `fully_sharded`, `compute_dtype` and `reduce_dtype` are as in `shard_module`, and `memory` is as in `jit`. They
    replace a solution's own. `optimizer_axis` is the `axis` of `shard_optimizer`.
    """
    given = specs if isinstance(specs, Solution) else Solution(mesh, specs)
    budget = given.memory if memory is None else read_bytes(memory)
    precision = precision_from(compute_dtype or given.compute_dtype, reduce_dtype or given.reduce_dtype)
    step = TracedStep(module, args, kwargs, mesh, training, hardware or Hardware(), precision)
    step.optimizer_axes = axis_numbers(() if optimizer_axis is None else optimizer_axis, mesh, "optimizer_axis")
    given = attrs.evolve(given, **precision._asdict())
    if fully_sharded is not None:
        given = attrs.evolve(given, mesh=mesh, fully_sharded=fully_sharded)
    named = step.given | given.inputs | dict(checked(inputs or {}, step.inputs, "input"))
    given = _with_budget(attrs.evolve(given, mesh=mesh, inputs=named, gap=None), budget, step)
    priced = _priced(step, given, must_fit=memory is not None)
    return _with_results_that_fit(step, priced.solution, priced)


def _searched(
    budget: int | None,
    search: Callable[[float], Callable[[float | None], Point]],
    price: Callable[[Point], _Priced],
    training: bool,
) -> Solution:
    """The best of a few searches. The integer program knows nothing of recomputation, so each takes another share of
    the saved activations to stay, and the exact price then recomputes what is needed.
    """
    everything, *fewer = SAVED_SHARES
    first = search(everything)
    found = _tightening(budget, first, price)
    bound = first(budget).bound  # what later tries prove holds only for their tighter budgets

    def best() -> tuple[Solution, Point]:
        return min(((price(point).solution, point) for point in found), key=lambda pair: rank(pair[0], budget))

    is_tight = budget is not None and (best()[0].peak > budget or first(None).memory > budget)
    for share in reversed(fewer) if is_tight and training else ():
        find, (solution, point) = search(share), best()
        if share == fewer[-1]:
            bound = find(budget).bound
        if solution.peak <= budget and find(budget).seconds > (1 - WORTH_PRICING) * point.seconds:
            break
        found += _tightening(budget, find, price)
        if best()[0].peak > budget:
            break
    solution, point = best()
    return attrs.evolve(solution, gap=None if bound is None else max(point.seconds - bound, 0) / (point.seconds or 1))


def _tightening(
    budget: int | None,
    find: Callable[[float | None], Point],
    price: Callable[[Point], _Priced],
) -> list[Point]:
    """Search, and tighten the model's budget by as much as the true peak is over. The last try takes the least."""
    points, allowed = [find(budget)], float(budget or 0)
    for remaining in reversed(range(ROUNDS - 1)):
        point, priced = points[-1], price(points[-1])
        if budget is None or allowed <= 0 or priced.solution.peak <= budget:
            break
        tighter = point.memory - (priced.solution.peak - budget) - budget / 100
        allowed = max(tighter, 0) if remaining and point.memory <= allowed else 0
        points.append(find(allowed))
    return points


def _with_budget(solution: Solution, budget: int | None, step: TracedStep) -> Solution:
    return attrs.evolve(solution, memory=budget, hardware=None if budget is None else step.hardware, loss_only=False)


def _with_results_that_fit(step: TracedStep, solution: Solution, priced: _Priced) -> Solution:
    """`apply` returns the logits too, unless the budget has no room for them."""
    if solution.memory is None or not priced.is_chunked:
        return solution
    if priced.recomputes:
        return attrs.evolve(solution, loss_only=True)
    layouts, constraints = step.layouts(solution.specs, solution.inputs), solution.constraints(step.trace)
    whole = step.plan(layouts, attrs.evolve(constraints, memory=None), solution.fully_sharded).usual_step()
    return attrs.evolve(solution, loss_only=step.estimate(layouts, whole)[0].peak > solution.memory)


def _stated(
    step: TracedStep, base: Solution, layouts: Mapping[Value, Layout], choices: Mapping[Apply, OpLayouts]
) -> Solution:
    """The layouts and choices by name, with repeated blocks folded."""
    exact = {name: str(layouts[value].spec) for name, value in step.owned.items()}
    specs = folded({glob.escape(name): spec for name, spec in exact.items()}, map(glob.escape, exact))
    aliases = tied_names(step.module)
    for name, spec in exact.items():  # a * may also match a longer path
        if next(specs[p] for p in specs if any(fnmatch.fnmatchcase(alias, p) for alias in aliases[name])) != spec:
            specs = {glob.escape(name): spec} | {p: s for p, s in specs.items() if p != glob.escape(name)}
    names, texts = node_names(step.trace), {}
    for op, choice in choices.items():
        shared = {"attention": 3, "attention_backward": 4}.get(neutral_name(op.op))  # by all devices' kernels
        texts[names[op]] = files.write_node(choice.inputs[:shared], choice.outputs)
    inputs = {name: layouts[value].spec for name, value in step.inputs.items()}
    return attrs.evolve(base, specs=specs, inputs=inputs, nodes=folded(texts, names.values()))


def _priced(step: TracedStep, solution: Solution, must_fit: bool = False) -> _Priced:
    layouts = step.layouts(solution.specs, solution.inputs)
    constraints = step.using_only_the_loss(solution.constraints(step.trace))
    constraints = attrs.evolve(constraints, over_budget=refuse if must_fit else None)
    planner = step.plan(layouts, constraints, solution.fully_sharded)
    estimate, graph = step.estimate(layouts, planner.usual_step())
    return _Priced(attrs.evolve(solution, estimate=estimate, graph=graph), planner.recomputes, planner.is_chunked)


def _reporter(progress: bool | None) -> Callable[[str], None]:
    began = time.monotonic()

    def say(text: str) -> None:
        elapsed = time.monotonic() - began
        if progress or (progress is None and elapsed > QUIET_SECONDS):
            print(f"auto_shard, {elapsed:4.1f} s: {text}", file=sys.stderr, flush=True)

    return say
