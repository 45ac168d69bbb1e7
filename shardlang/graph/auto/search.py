"""`auto_shard` and `price`."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
from torch import fx, nn

from shardlang import recipes
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.reading import read_bytes
from shardlang.core.spec import Spec
from shardlang.core.units import format_bytes
from shardlang.graph.auto import files, solver
from shardlang.graph.auto.naming import folded, node_names
from shardlang.graph.auto.problem import Problem
from shardlang.graph.auto.solution import Solution
from shardlang.graph.auto.step import Step, checked
from shardlang.graph.garbage import without_collection
from shardlang.graph.jit.policies import Choice
from shardlang.rules.costs import Hardware, neutral_name
from shardlang.runtime.job import runs_here, transport_for
from shardlang.tensor.modules import tied_names

Specs = Mapping[Any, Spec | str]
ROUNDS = 4  # of solving, for the linear model of memory to meet the program's true peak
QUIET_SECONDS = 2.0
SMALL_GRAPH = 3000  # ops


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
) -> Solution:
    """The fastest specs for `module(*args, **kwargs)` on `mesh` that take at most `memory` bytes a rank.

    `pins` fixes parameters by pattern, and `inputs` and `outputs` fix tensors by position or key. An input
    that is already sharded is pinned. Progress goes to stderr: by default, once the search is slow.
    """
    solver.require_scipy()
    budget, say = None if memory is None else read_bytes(memory), _reporter(progress)
    say("tracing the model")
    step = Step(module, args, kwargs, mesh, training, hardware or Hardware())
    base = Solution(mesh, {}, outputs=checked(outputs or {}, step.outputs, "output"))
    base.policy(step.trace)
    pinned = step.layouts(pins or {}, inputs or {})
    say(f"pricing the strategies of {len(step.trace.graph.nodes):,} ops")
    problem = Problem(step, pinned)

    def attempt(allowed: float | None) -> tuple[Solution, float]:
        say(f"solving for {len(problem.costs.seconds)} variables" + (f" in {format_bytes(allowed)}" if allowed else ""))
        answer = solver.solve(problem.costs, allowed, time_limit)
        found = _stated(step, base, problem.layouts(answer.chosen), problem.choices(answer.chosen))
        found = _priced(step, attrs.evolve(found, gap=answer.gap))
        say(str(found).splitlines()[0])
        return found, problem.costs.memory_of(answer.chosen)

    candidates = [_within(budget, solver.smallest(problem.costs), attempt)]
    # The search's model of memory is linear, so near the budget it can miss a plan that fits.
    if budget and (
        candidates[0].peak > budget or (candidates[0].peak > budget / 2 and len(step.trace.graph.nodes) < SMALL_GRAPH)
    ):
        say("pricing the standard plans")
        candidates += _standard(step, base, pinned)
    solution = _best(candidates, budget)
    if runs_here(mesh):  # a time limit can stop the ranks at different answers
        text = transport_for(mesh).broadcast(mesh, "auto_shard", solution.text())
        if text != solution.text():
            first = Solution(**files.read(text, "the first rank's solution", mesh))
            solution = attrs.evolve(first, graph=_priced(step, first).graph)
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
) -> Solution:
    """What a step costs under `specs`, by the model that `auto_shard` uses. Inputs not named are replicated."""
    step = Step(module, args, kwargs, mesh, training, hardware or Hardware())
    given = specs if isinstance(specs, Solution) else Solution(mesh, specs)
    named = step.given | given.inputs | dict(checked(inputs or {}, step.inputs, "input"))
    return _priced(step, attrs.evolve(given, mesh=mesh, inputs=named, gap=None))


def _within(budget: int | None, least: float, attempt: Callable[[float | None], tuple[Solution, float]]) -> Solution:
    """Solve, and tighten the model's budget by as much as the true peak is over. The last try takes the least."""
    allowed = budget and max(budget, least)
    for remaining in reversed(range(ROUNDS)):
        solution, modelled = attempt(allowed)
        if budget is None or solution.peak <= budget or allowed == least:
            break
        allowed = max(modelled - (solution.peak - budget) - budget / 100, least) if remaining > 1 else least
    return solution


def _standard(step: Step, base: Solution, pinned: Mapping[fx.Node, Layout]) -> Iterator[Solution]:
    """The usual hand-written plans: data parallel, fully sharded, and Megatron's for a known family."""
    axes, config = list(range(step.mesh.ndim)), getattr(step.module, "config", None)

    def rows(tensors: Mapping[str, fx.Node], over: list[int]) -> dict[str, str]:
        spec = f"S{{{','.join(map(str, over))}}}..."
        return {glob.escape(name): spec for name, node in tensors.items() if over and node.meta["like"].ndim}

    weights = {name: node for name, node in step.owned.items() if node.meta["parameter"]}
    plans = [({}, axes), (rows(weights, axes), axes), (rows(step.owned, axes), axes)]
    if getattr(config, "model_type", None) in recipes.FAMILIES:
        plans += [(recipes.specs_for(config, axes[-1], other), axes[:-1]) for other in (None, *axes[:-1][:1])]
    for specs, over in plans:
        with contextlib.suppress(ShardingError):  # a recipe may not fit an altered model
            layouts = {node: node.meta["like"].layout for node in (*step.owned.values(), *step.inputs.values())}
            layouts |= step.layouts(specs, rows(step.inputs, over)) | dict(pinned)
            yield _priced(step, attrs.evolve(_stated(step, base, layouts, {}), nodes=None))


def _best(candidates: list[Solution], budget: int | None) -> Solution:
    if fitting := [found for found in candidates if budget is None or found.peak <= budget]:
        return attrs.evolve(min(fitting, key=lambda found: found.seconds), gap=candidates[0].gap)
    least = min(found.peak for found in candidates)
    raise ShardingError(
        f"no specs fit the model in {format_bytes(budget or 0)} a rank on {candidates[0].mesh}: "
        f"the smallest budget that does is {least} bytes ({format_bytes(least)}).\n"
        "  Raise memory, or use more ranks or a smaller batch."
    )


def _stated(
    step: Step, base: Solution, layouts: Mapping[fx.Node, Layout], choices: Mapping[fx.Node, Choice]
) -> Solution:
    """The layouts and choices by name, with repeated blocks folded."""
    exact = {name: str(layouts[node].spec) for name, node in step.owned.items()}
    specs = folded({glob.escape(name): spec for name, spec in exact.items()}, map(glob.escape, exact))
    aliases = tied_names(step.module)
    for name, spec in exact.items():  # a * may also match a longer path
        if next(specs[p] for p in specs if any(fnmatch.fnmatchcase(alias, p) for alias in aliases[name])) != spec:
            specs = {glob.escape(name): spec} | {p: s for p, s in specs.items() if p != glob.escape(name)}
    names, texts = node_names(step.trace), {}
    for node, choice in choices.items():
        shared = {"attention": 3, "attention_backward": 4}.get(neutral_name(node.target))  # by all devices' kernels
        texts[names[node]] = files.write_node(choice.inputs[:shared], choice.outputs)
    inputs = {name: layouts[node].spec for name, node in step.inputs.items()}
    return attrs.evolve(base, specs=specs, inputs=inputs, nodes=folded(texts, names.values()))


def _priced(step: Step, solution: Solution) -> Solution:
    estimate, graph = step.price(step.layouts(solution.specs, solution.inputs), solution.policy(step.trace))
    return attrs.evolve(solution, estimate=estimate, graph=graph)


def _reporter(progress: bool | None) -> Callable[[str], None]:
    began = time.monotonic()

    def say(text: str) -> None:
        elapsed = time.monotonic() - began
        if progress or (progress is None and elapsed > QUIET_SECONDS):
            print(f"auto_shard, {elapsed:4.1f} s: {text}", file=sys.stderr, flush=True)

    return say
