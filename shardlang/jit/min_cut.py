"""The minimum cut of a small graph. `jit` needs one, and does not depend on SciPy."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable
from typing import TypeAlias

Edge: TypeAlias = tuple[Hashable, Hashable, int | None]  # from, to, and its capacity. None cannot be cut.


def source_side(edges: Iterable[Edge], source: Hashable, sink: Hashable) -> set[Hashable]:
    """The smallest set with `source` and without `sink` among those whose outgoing edges cost the least."""
    edges = list(edges)
    unbounded = 1 + sum(capacity or 0 for _, _, capacity in edges)
    spare: dict[Hashable, dict[Hashable, int]] = collections.defaultdict(dict)
    for start, end, capacity in edges:
        spare[start][end] = spare[start].get(end, 0) + (unbounded if capacity is None else capacity)
        spare[end].setdefault(start, 0)
    while True:
        parents = _reached(spare, source, sink)
        if sink not in parents:
            return set(parents)
        for last in [node for node in spare[sink] if node in parents]:  # one search finds a path through each
            path = [(last, sink)]
            while path[-1][0] != source:
                path.append((parents[path[-1][0]], path[-1][0]))
            flow = min(spare[start][end] for start, end in path)
            for start, end in path:
                spare[start][end] -= flow
                spare[end][start] += flow


def _reached(spare: dict[Hashable, dict[Hashable, int]], source: Hashable, sink: Hashable) -> dict:
    """The nodes that more flow could get to, each with the one before it on a shortest path."""
    parents, waiting = {source: source}, collections.deque([source])
    while waiting:
        node = waiting.popleft()
        for other, capacity in spare[node].items():
            if capacity and other not in parents:
                parents[other] = node
                if other != sink:
                    waiting.append(other)
    return parents
