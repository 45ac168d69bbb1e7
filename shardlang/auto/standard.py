"""The standard recipes, under every assignment of mesh axes to their roles, and the best of them.

There are hundreds on a mesh of four axes, and one exact price of a deep model takes seconds. So each recipe has a
figure that is refined in turn: its floor, an estimate from a sample of the blocks, and its price. The recipe with the
best figure is always refined next, until none could beat the best solution so far.
"""

from __future__ import annotations

import collections
import enum
import glob
import heapq
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from shardlang import recipes
from shardlang.auto.estimates import Figures, Floor, Sample
from shardlang.auto.solution import Solution
from shardlang.auto.step import TracedStep
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.graph.program import Value

# An estimate is trusted to be at most this much too high, as a share of the time and of the peak.
TIME_ERROR, PEAK_ERROR = 0.02, 0.05
MAX_OVER_BUDGET = 16  # figures to refine for the sake of an error's advice, once no recipe can fit


class AxisUse(enum.Enum):
    """What a recipe does with one mesh axis."""

    DATA = enum.auto()
    FULLY_SHARDED = enum.auto()
    TENSOR = enum.auto()
    UNUSED = enum.auto()


class Recipe(NamedTuple):
    roles: tuple[AxisUse, ...]  # by mesh axis
    sequence: bool  # whether the tensor axes also split the inputs' second dimension
    buffers: bool  # whether the fully sharded axes also split the buffers

    def axes(self, *roles: AxisUse) -> list[int]:
        return [axis for axis, role in enumerate(self.roles) if role in roles]

    def layouts(self, step: TracedStep) -> dict[Value, Layout]:
        """For each of the step's own tensors and inputs."""
        tensor, storage = self.axes(AxisUse.TENSOR), self.axes(AxisUse.FULLY_SHARDED)
        if tensor:
            config = step.module.config
            specs = family_specs(config, tensor, storage, storage if recipes.has_experts(config) else ())
        else:
            split = [name for name, value in step.owned.items() if self.buffers or value in step.trace.parameters]
            specs = {glob.escape(name): _spec([storage], step.owned[name]) for name in split}
        entries = [self.axes(AxisUse.DATA, AxisUse.FULLY_SHARDED), tensor if self.sequence else []]
        inputs = {name: _spec(entries, value) for name, value in step.inputs.items()}
        return {value: value.meta.layout for value in step.owned.values()} | step.layouts(specs, inputs)


def family_specs(
    config: Any, tensor: Collection[int], fully_sharded: Collection[int], experts: Collection[int] = ()
) -> dict[str, str]:
    """`recipes.specs_for`, with any number of axes in each role."""
    return recipes.specs_for(config, *(tuple(sorted(axes)) or None for axes in (tensor, fully_sharded, experts)))


def all_recipes(step: TracedStep) -> Iterator[Recipe]:
    known = getattr(getattr(step.module, "config", None), "model_type", None) in recipes.FAMILIES
    allowed = [role for role in AxisUse if known or role is not AxisUse.TENSOR]
    has_buffers = any(value not in step.trace.parameters for value in step.owned.values())
    for roles in itertools.product(*(allowed if size > 1 else [AxisUse.UNUSED] for size in step.mesh.shape)):
        yield Recipe(roles, False, False)
        if AxisUse.TENSOR in roles:
            yield Recipe(roles, True, False)
        elif AxisUse.FULLY_SHARDED in roles and has_buffers:
            yield Recipe(roles, False, True)


def rank(figures: Figures | Solution, budget: int | None) -> tuple[float, float]:
    """Lower is better: those within the budget by their time, and then the others by their peak."""
    return (0 if budget is None else max(figures.peak, budget)), figures.seconds


class _Candidate(NamedTuple):
    rank: tuple[float, float]
    number: int  # breaks ties
    recipe: Recipe
    estimate: Figures | None
    twins: list[Recipe]  # the same but for a permutation of like axes. They wait until this one looks promising.


def best_of(best: Solution, sample: Sample, budget: int | None, price: Callable[[Recipe], Solution]) -> Solution:
    """The recipe that ranks lowest, if any ranks below `best`; or else `best`. `price` gives exact figures."""
    queue: list[_Candidate] = []
    numbers, floor = itertools.count(), Floor(sample)
    for recipe, *twins in _groups(sample.step):
        try:
            figures = floor.of(recipe.layouts(sample.step) | sample.pinned)
        except ShardingError:  # a family's recipe may not fit an altered model
            continue
        heapq.heappush(queue, _Candidate(rank(figures, budget), next(numbers), recipe, None, twins))
    priced: set[tuple[str, float]] = set()
    over_budget = 0
    while queue and queue[0].rank < rank(best, budget) and over_budget < MAX_OVER_BUDGET:
        first = heapq.heappop(queue)
        over_budget += first.rank[0] > (budget or 0)
        if first.estimate is None:
            estimate = sample.estimate(first.recipe.layouts(sample.step) | sample.pinned, budget)
            least = Figures(estimate.seconds * (1 - TIME_ERROR), estimate.peak * (1 - PEAK_ERROR))
            heapq.heappush(queue, first._replace(rank=rank(least, budget), estimate=estimate))
            continue
        for twin in first.twins:
            heapq.heappush(queue, _Candidate(first.rank, next(numbers), twin, None, []))
        if (key := (f"{first.estimate.seconds:.12g}", round(first.estimate.peak))) not in priced:  # as for most twins
            priced.add(key)
            best = min(best, price(first.recipe), key=lambda solution: rank(solution, budget))
    return best


def _groups(step: TracedStep) -> list[list[Recipe]]:
    """The recipes, with those together that differ only in the roles of axes of one size and link."""
    groups = collections.defaultdict(list)
    for recipe in all_recipes(step):
        axes = collections.Counter(zip(step.mesh.shape, step.mesh.links, recipe.roles, strict=True))
        groups[frozenset(axes.items()), recipe.sequence, recipe.buffers].append(recipe)
    return list(groups.values())


def _spec(entries: list[list[int]], value: Value) -> str:
    """The spec that splits a tensor's leading dimensions, as far as it has them, over these axes."""
    return "".join(f"S{{{_joined(axes)}}}" if axes else "R" for axes in entries[: value.meta.ndim]) + "..."


def _joined(axes: Collection[int]) -> str:
    return ",".join(map(str, sorted(axes)))
