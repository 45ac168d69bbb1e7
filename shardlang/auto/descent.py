"""The search over all mesh axes: one integer program for up to two, and a descent over small ones for more.

A variable's choices are a product over the axes, and the size of the program is their square. So with more axes,
each program offers a variable only a few splits near the one that it has: those that move one axis, or those that
swap two. All variables still choose together, so a single program can turn an axis from data to tensor parallelism.
The descent ends when no program improves on the answer. That is a local optimum, with no proven gap.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from shardlang.auto import solver
from shardlang.auto.problem import Problem
from shardlang.auto.segments import Home, Split
from shardlang.auto.space import Space

EXACT_AXES = 2
MIN_GAIN = 1e-3  # as a share of the time or the memory; a smaller one does not keep the descent going
_KEPT_SAVING = 0.1  # while over the budget, a program may leave this share of the memory that it could save

# The splits near a variable's own, given its homes, and whether the axes in a home may come in any order.
Move: TypeAlias = Callable[[Split, Sequence[Home], bool], Iterator[Split]]


class Point(NamedTuple):
    """A choice for each variable, with its figures by the search's own model."""

    problem: Problem
    chosen: Sequence[int]
    seconds: float
    memory: float
    bound: float | None  # no choice within the budget takes less time, if that was proven

    @staticmethod
    def of(problem: Problem, chosen: Sequence[int], gap: float | None = None) -> Point:
        seconds, memory = float(problem.costs.time_of(chosen)), float(problem.costs.memory_of(chosen))
        return Point(problem, chosen, seconds, memory, None if gap is None else seconds * (1 - gap))


def searcher(space: Space, time_limit: float) -> Callable[[float | None], Point | None]:
    """A function from a budget to the fastest point within it, or else the smallest; None if time ran out first."""
    if sum(size > 1 for size in space.step.mesh.shape) <= EXACT_AXES:
        return functools.partial(_exact, Problem(space), time_limit)
    return Descent(space, time_limit).search


def _exact(problem: Problem, time_limit: float, budget: float | None) -> Point | None:
    allowed = None if budget is None else max(budget, solver.smallest(problem.costs))
    answer = solver.solve(problem.costs, allowed, time_limit)
    return answer and Point.of(problem, answer.chosen, answer.gap)


class Descent:
    """All its searches share one `time_limit`, which is checked between programs."""

    def __init__(self, space: Space, time_limit: float) -> None:
        self.space, self._seconds_left, mesh = space, time_limit, space.step.mesh
        axes = [axis for axis, size in enumerate(mesh.shape) if size > 1]
        self._axes = sorted(axes, key=lambda axis: (mesh.links[axis].bandwidth, -mesh.shape[axis]))
        self._moves: list[Move] = [functools.partial(_moving, axis) for axis in self._axes]
        self._moves.append(functools.partial(_swapping, axes))
        # The first problem settles which ops are variables, so it is the one in which most can be split.
        first = self._near({}, functools.partial(_moving, min(axes, key=mesh.shape.__getitem__)))
        self._replicated = Point.of(first, [0] * len(first.costs.seconds))
        self._fastest: Point | None = None

    def search(self, budget: float | None) -> Point:
        if self._fastest is None:
            self._fastest = self._descend(self._replicated, None)
        if budget is None or self._fastest.memory <= budget:
            return self._fastest
        return self._descend(self._fastest, budget)

    def _descend(self, point: Point, budget: float | None) -> Point:
        deadline, failures = time.monotonic() + self._seconds_left, 0
        for move in itertools.cycle(self._moves):
            if failures == len(self._moves) or time.monotonic() >= deadline:
                break
            found = self._improved(point, move, budget, deadline)
            failures = failures + 1 if found is None else 0
            point = found or point
        self._seconds_left = deadline - time.monotonic()
        return point

    def _improved(self, point: Point, move: Move, budget: float | None, deadline: float) -> Point | None:
        problem = self._near(point.problem.splits(point.chosen), move)
        allowed = budget
        if budget is not None and (least := solver.smallest(problem.costs)) > budget:
            allowed = least + _KEPT_SAVING * max(point.memory - least, 0)
        answer = solver.solve(problem.costs, allowed, max(deadline - time.monotonic(), 0), MIN_GAIN)
        if answer is None:
            return None
        found = Point.of(problem, answer.chosen)
        if budget is not None and point.memory > budget:
            better = found.memory <= max(budget, point.memory * (1 - MIN_GAIN))
        else:
            better = found.seconds < point.seconds * (1 - MIN_GAIN) and (budget is None or found.memory <= budget)
        return found if better else None

    def _near(self, splits: dict[Hashable, Split], move: Move) -> Problem:
        def offer(name: Hashable, homes: Sequence[Home], any_order: bool) -> list[Split]:
            own = splits.get(name, {})
            return [own, *move(own, homes, any_order)]

        return Problem(self.space, offer)


def _moving(axis: int, split: Split, homes: Sequence[Home], any_order: bool) -> Iterator[Split]:
    """`axis` takes any home, or none."""
    rest = {home: tuple(a for a in axes if a != axis) for home, axes in split.items() if axes != (axis,)}
    yield rest
    for home in homes:
        others = rest.get(home, ())
        if any_order:
            yield from (rest | {home: (*others[:i], axis, *others[i:])} for i in reversed(range(len(others) + 1)))
        else:
            yield rest | {home: tuple(sorted((*others, axis)))}


def _swapping(axes: Sequence[int], split: Split, homes: Sequence[Home], any_order: bool) -> Iterator[Split]:
    """Any two of `axes` take each other's places."""
    for a, b in itertools.combinations(axes, 2):
        swapped = {home: tuple({a: b, b: a}.get(axis, axis) for axis in on) for home, on in split.items()}
        in_order = {home: tuple(sorted(on)) for home, on in swapped.items()}
        yield from (swapped, in_order) if any_order else (in_order,)
