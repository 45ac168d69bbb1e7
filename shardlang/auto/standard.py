"""The standard recipes, under every assignment of mesh axes to their roles, and the best of them.

There are hundreds on a mesh of four axes, and one exact price of a deep model takes seconds. So each recipe has a
figure that is refined in turn: its floor, an estimate from a sample of the blocks, and its price. The recipe with the
best figure is always refined next, until none could beat the best solution so far.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import glob
import heapq
import itertools
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from torch import nn

from shardlang import recipes
from shardlang.auto.estimates import Figures, Sample
from shardlang.auto.floor import Floor
from shardlang.auto.solution import Solution
from shardlang.auto.step import TracedStep
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.graph.program import Value
from shardlang.nn.modules import OptionalPattern, first_matches
from shardlang.recipes.models import transformers_model

# An estimate is trusted to be at most this much too high, as a share of the time and of the peak.
TIME_ERROR, PEAK_ERROR = 0.02, 0.05
MAX_OVER_BUDGET = 16  # figures to refine for the sake of an error's advice, once no recipe can fit
MIN_ESTIMATES = 8  # that are made whatever the time limit
CLOSE_CALL_OPS = 10_000  # once so many are priced, a recipe is priced only if its estimate itself beats the best
SMALL_BUFFERS = 0.001  # as a share of a rank's fully sharded weights
_TENSOR, _STORAGE = "tensor_axes", "storage_axes"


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


class Recipes:
    """The standard recipes of one module. They also serve a sample of its blocks."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._megatron = functools.cache(self._find_megatron)

    def all(self, step: TracedStep) -> Iterator[Recipe]:
        allowed = [role for role in AxisUse if role is not AxisUse.TENSOR or self._megatron(False) is not None]
        has_buffers = any(value not in step.trace.parameters for value in step.owned.values())
        for roles in itertools.product(*(allowed if size > 1 else [AxisUse.UNUSED] for size in step.mesh.shape)):
            yield Recipe(roles, False, False)
            if AxisUse.TENSOR in roles:
                yield Recipe(roles, True, False)
            elif AxisUse.FULLY_SHARDED in roles and has_buffers:
                yield Recipe(roles, False, True)

    def layouts(self, recipe: Recipe, step: TracedStep) -> dict[Value, Layout]:
        """For each of the step's own tensors and inputs."""
        tensor, storage = recipe.axes(AxisUse.TENSOR), recipe.axes(AxisUse.FULLY_SHARDED)
        if tensor:
            specs = self._tensor_parallel(tensor, storage)
        else:
            split = [name for name, value in step.owned.items() if recipe.buffers or value in step.trace.parameters]
            specs = {glob.escape(name): _spec([storage], step.owned[name]) for name in split}
        entries = [recipe.axes(AxisUse.DATA, AxisUse.FULLY_SHARDED), tensor if recipe.sequence else []]
        inputs = {name: _spec(entries, value) for name, value in step.inputs.items()}
        return {value: value.meta.layout for value in step.owned.values()} | step.layouts(specs, inputs)

    def _tensor_parallel(self, tensor: list[int], storage: list[int]) -> dict[str, str]:
        specs = self._megatron(bool(storage))
        if specs is None:
            raise ShardingError(f"{type(self._module).__name__} has no tensor-parallel recipe")
        return {
            OptionalPattern(pattern): spec.replace(_TENSOR, _joined(tensor)).replace(_STORAGE, _joined(storage))
            for pattern, spec in specs.items()
        }

    def _find_megatron(self, is_fully_sharded: bool) -> dict[str, str] | None:
        """`specs_for` runs the model, so it is asked once, about axes that stand for any.

        It is given the module itself only if the configuration's specs do not fit, as when that was altered.
        """
        model = transformers_model(self._module)
        if model is None:
            return None
        storage = _STORAGE if is_fully_sharded else None
        experts = storage if recipes.has_experts(model.config) else None
        for subject in (model.config, self._module):
            with contextlib.suppress(ShardingError), warnings.catch_warnings(action="ignore"):
                specs = recipes.specs_for(subject, _TENSOR, storage, experts)
                first_matches(self._module, specs)
                return specs if any(_TENSOR in spec for spec in specs.values()) else None
        return None


def rank(figures: Figures | Solution, budget: int | None) -> tuple[float, float]:
    """Lower is better: those within the budget by their time, and then the others by their peak."""
    return (0 if budget is None else max(figures.peak, budget)), figures.seconds


class _Candidate(NamedTuple):
    rank: tuple[float, float]
    number: int  # breaks ties
    recipe: Recipe
    estimate: Figures | None
    twins: list[Recipe]  # nearly the same. They wait until this one looks promising.


def best_of(
    best: Solution,
    standard: Recipes,
    sample: Sample,
    budget: int | None,
    price: Callable[[Recipe], Solution],
    time_limit: float,
) -> Solution:
    """The recipe that ranks lowest, if any ranks below `best`; or else `best`. `price` gives exact figures.

    After `time_limit`, it chooses among the recipes that have an estimate.
    """
    deadline, estimates = time.monotonic() + time_limit, 0
    close_calls = max(CLOSE_CALL_OPS // max(sample.whole_ops, 1), 1)
    queue: list[_Candidate] = []
    numbers, floor = itertools.count(), Floor(sample)
    layouts = functools.cache(lambda recipe: standard.layouts(recipe, sample.step) | sample.pinned)
    for recipe, *twins in _groups(standard, sample.step):
        with contextlib.suppress(ShardingError):  # a recipe may not fit an altered model
            least = rank(floor.of(layouts(recipe)), budget)
            heapq.heappush(queue, _Candidate(least, next(numbers), recipe, None, twins))
    priced: set[tuple[str, float]] = set()
    over_budget = 0
    while queue and queue[0].rank < rank(best, budget) and over_budget < MAX_OVER_BUDGET:
        first = heapq.heappop(queue)
        if first.estimate is None:
            if estimates >= MIN_ESTIMATES and time.monotonic() > deadline:
                continue
            if (least := rank(floor.of(layouts(first.recipe)), budget)) > first.rank:  # the floor has risen since
                heapq.heappush(queue, first._replace(rank=least))
                continue
        over_budget += first.rank[0] > (budget or 0)
        if first.estimate is None:
            estimate, arithmetic = sample.estimate(layouts(first.recipe), budget)
            estimates += 1
            floor.learn(layouts(first.recipe), arithmetic)
            least = rank(Figures(estimate.seconds * (1 - TIME_ERROR), estimate.peak * (1 - PEAK_ERROR)), budget)
            heapq.heappush(queue, first._replace(rank=least, estimate=estimate))
            continue
        if len(priced) >= close_calls and first.estimate.seconds >= best.seconds and best.peak <= (budget or best.peak):
            continue
        for twin in first.twins:
            heapq.heappush(queue, _Candidate(first.rank, next(numbers), twin, None, []))
        if (key := (f"{first.estimate.seconds:.12g}", round(first.estimate.peak))) not in priced:  # as for most twins
            priced.add(key)
            best = min(best, price(first.recipe), key=lambda solution: rank(solution, budget))
    return best


def _groups(standard: Recipes, step: TracedStep) -> list[list[Recipe]]:
    """The recipes, with those together that only permute axes of one size and link, or only split small buffers."""
    sizes = {value: value.nbytes for value in step.owned.values()}
    buffers = sum(size for value, size in sizes.items() if value not in step.trace.parameters)
    buffers_matter = buffers * step.mesh.size > SMALL_BUFFERS * sum(sizes.values())
    groups = collections.defaultdict(list)
    for recipe in standard.all(step):
        axes = collections.Counter(zip(step.mesh.shape, step.mesh.links, recipe.roles, strict=True))
        groups[frozenset(axes.items()), recipe.sequence, recipe.buffers and buffers_matter].append(recipe)
    return list(groups.values())


def _spec(entries: list[list[int]], value: Value) -> str:
    """The spec that splits a tensor's leading dimensions, as far as it has them, over these axes."""
    return "".join(f"S{{{_joined(axes)}}}" if axes else "R" for axes in entries[: value.meta.ndim]) + "..."


def _joined(axes: Collection[int]) -> str:
    return ",".join(map(str, sorted(axes)))
