"""The standard recipes side by side, for one model, batch and mesh.

Of all the ways to give the axes their roles, only the usual ones are compared: from the outermost axis inwards, data
parallel, then fully sharded, then tensor parallel. A deep model's figures come from a `Sample` of its blocks.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardlang.auto.estimates import Sample
from shardlang.auto.standard import AxisUse, Recipe, Recipes
from shardlang.auto.step import Estimate, TracedStep
from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.graph.evaluator import without_collection
from shardlang.jit.lowering import Constraints

_NAMES = {AxisUse.DATA: "data parallel", AxisUse.FULLY_SHARDED: "fully sharded", AxisUse.TENSOR: "tensor parallel"}


class Compared(NamedTuple):
    name: str
    estimate: Estimate
    recomputes: bool = False


@without_collection()
def compare_recipes(step: TracedStep, outer_first: Sequence[int], budget: int | None) -> list[Compared]:
    """`outer_first` has the mesh's axes. A recipe that recomputation might fit in `budget` is priced whole, with that.

    One is left out if the model has no such specs, or cannot run under them.
    """
    sample, standard, rows = Sample(step, {}, {}), Recipes(step.module), []
    for recipe in _usual_recipes(step, outer_first):
        try:
            with warnings.catch_warnings(action="ignore"):
                rows.append(_compared(recipe, standard, step, sample, budget))
        except ShardingError:
            continue
    return rows


def _compared(recipe: Recipe, standard: Recipes, step: TracedStep, sample: Sample, budget: int | None) -> Compared:
    name, estimate = _name(recipe, step.mesh), sample.extrapolated(standard.layouts(recipe, sample.step))
    if budget is None or not estimate.state <= budget < estimate.peak:
        return Compared(name, estimate)
    layouts, constraints = standard.layouts(recipe, step), Constraints(memory=budget, over_budget=lambda reason: None)
    planner = step.plan(layouts, step.using_only_the_loss(constraints))
    return Compared(name, step.estimate(layouts, planner.usual_step())[0], planner.recomputes)


def _usual_recipes(step: TracedStep, outer_first: Sequence[int]) -> Iterator[Recipe]:
    axes = [axis for axis in outer_first if step.mesh.shape[axis] > 1]
    has_sequence = all(value.meta.ndim <= 2 for value in step.inputs.values())
    for roles in itertools.combinations_with_replacement(_NAMES, len(axes)):
        by_axis = dict(zip(axes, roles, strict=True))
        recipe = Recipe(tuple(by_axis.get(axis, AxisUse.UNUSED) for axis in range(step.mesh.ndim)), False, False)
        yield recipe
        if has_sequence and AxisUse.TENSOR in roles:
            yield recipe._replace(sequence=True)


def _name(recipe: Recipe, mesh: Mesh) -> str:
    parts = []
    for role, name in _NAMES.items():
        if axes := recipe.axes(role):
            name = "tensor and sequence parallel" if recipe.sequence and role is AxisUse.TENSOR else name
            parts.append(f"{name} over {','.join(map(mesh.label, axes))}")
    return "; ".join(parts) or "one device"
