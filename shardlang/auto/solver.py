"""The integer program.

    minimise    sum_v seconds[v][x_v] + sum_(u,v) pairs[u,v][x_u, x_v]
    subject to  sum_v memory[v][x_v] + max_w working_sets[w][x_v(w)] <= budget

Each x_v is a one-hot vector. A pair's term is a continuous matrix whose margins are x_u and x_v, which
makes the linear relaxation nearly exact.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

GAP = 0.005  # the search stops once it is proven to be this near the optimum


@attrs.define(eq=False)
class Costs:
    seconds: list[np.ndarray] = attrs.Factory(list)
    memory: list[np.ndarray] = attrs.Factory(list)
    pairs: dict[tuple[int, int], np.ndarray] = attrs.Factory(dict)
    working_sets: dict[int, np.ndarray] = attrs.Factory(dict)

    def add_variable(self, choices: int) -> int:
        self.seconds.append(np.zeros(choices))
        self.memory.append(np.zeros(choices))
        return len(self.seconds) - 1

    def add_pair(self, u: int, v: int, seconds: np.ndarray) -> None:
        if u == v:
            self.seconds[u] += seconds
        elif seconds.any():
            key = min(u, v), max(u, v)
            self.pairs[key] = self.pairs.get(key, 0) + (seconds if u < v else seconds.T)

    def add_working_set(self, variable: int, nbytes: Any) -> None:
        self.working_sets[variable] = np.maximum(self.working_sets.get(variable, 0), nbytes)

    def time_of(self, chosen: Sequence[int]) -> float:
        own = sum(row[x] for row, x in zip(self.seconds, chosen, strict=True))
        return own + sum(table[chosen[u], chosen[v]] for (u, v), table in self.pairs.items())

    def memory_of(self, chosen: Sequence[int]) -> float:
        working = max((row[chosen[v]] for v, row in self.working_sets.items()), default=0)
        return working + sum(row[x] for row, x in zip(self.memory, chosen, strict=True))


class Answer(NamedTuple):
    chosen: list[int]
    gap: float  # how far below its time the optimum may still be, as a share of it


def require_scipy() -> Any:
    try:
        import scipy.optimize
        import scipy.sparse
    except ImportError as error:
        raise ImportError('auto_shard needs SciPy: pip install "shardlang[auto]"') from error
    return scipy


def smallest(costs: Costs) -> float:
    """The least memory that any choice takes."""
    sets = [costs.working_sets.get(v, 0 * row) for v, row in enumerate(costs.memory)]
    floor = max((row.min() for row in sets), default=0)
    caps = np.unique(np.concatenate([[floor], *(row[row >= floor] for row in sets)]))
    return min(cap + sum(row[work <= cap].min() for row, work in zip(costs.memory, sets, strict=True)) for cap in caps)


def solve(costs: Costs, budget: float | None, time_limit: float, gap: float = GAP) -> Answer | None:
    """The fastest choice within `budget`, which is at least `smallest(costs)`; None if none is found in time."""
    scipy = require_scipy()
    starts = np.cumsum([0, *map(len, costs.seconds)])
    count, objective = int(starts[-1]), [*costs.seconds, np.zeros(1)]  # the last is the largest working set
    entries: list[tuple[Any, Any, Any]] = []  # rows, columns and values
    low: list[float] = []
    high: list[float] = []

    def constrain(lower: float, upper: float, rows: int = 1) -> int:
        low.extend([lower] * rows)
        high.extend([upper] * rows)
        return len(low) - rows

    columns = [np.arange(a, b) for a, b in itertools.pairwise(starts)]
    entries += [(constrain(1, 1), own, 1.0) for own in columns]
    width = count + 1
    for (u, v), table in costs.pairs.items():  # choices with equal rows or columns share their part of the matrix
        table, of_u = np.unique(table, axis=0, return_inverse=True)
        table, of_v = np.unique(table, axis=1, return_inverse=True)
        cells = width + np.arange(table.size)
        for own, groups, margin in zip((u, v), (of_u, of_v), np.indices(table.shape), strict=True):
            first = constrain(0, 0, margin.max() + 1)
            entries += [(first + margin.ravel(), cells, 1.0), (first + groups.ravel(), columns[own], -1.0)]
        objective.append(table.ravel())
        width += table.size
    if budget is not None:
        entries.append(
            (constrain(0, 1 + 1e-9), np.arange(count + 1), np.append(np.concatenate(costs.memory) / budget, 1))
        )
        for v, row in costs.working_sets.items():
            entries.append((constrain(-np.inf, 0), np.append(columns[v], count), np.append(row / budget, -1)))
    rows, places, values = map(np.concatenate, zip(*(np.broadcast_arrays(*entry) for entry in entries), strict=True))
    unit = sum(row.min() for row in costs.seconds) / 1e3 or 1e-9  # the solver's tolerances are absolute
    result = scipy.optimize.milp(
        np.concatenate(objective) / unit,
        integrality=np.arange(width) < count,
        bounds=(0, 1),
        constraints=(scipy.sparse.csr_array((values, (rows, places)), shape=(len(low), width)), low, high),
        options={"time_limit": time_limit, "mip_rel_gap": gap},
    )
    if result.x is None:
        return None
    return Answer([int(result.x[own].argmax()) for own in columns], float(result.mip_gap))
