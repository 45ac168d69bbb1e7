"""The time and memory of a recorded graph, as far as its ops tell them.

A recording sees neither when a collective was waited for, nor who else keeps a tensor alive. So nothing overlaps here,
and a tensor lasts only from the op that makes it to the last op that reads it.
"""

from __future__ import annotations

import itertools

from shardlang.graph.memory import MemoryUse
from shardlang.graph.nodes import Graph, Node
from shardlang.graph.program import Apply, Value
from shardlang.graph.timeline import Timeline, without_overlap
from shardlang.rules.costs import USUAL_HARDWARE, Work, all_bytes
from shardlang.rules.schemas import is_view
from shardlang.rules.table import TABLE


def timeline_of(graph: Graph) -> Timeline:
    return without_overlap((n.plans, USUAL_HARDWARE.seconds(_work(n)), n.module, n.backward) for n in graph.nodes)


def _work(node: Node) -> Work:
    step, strategy = node.step, node.strategy
    if not isinstance(step, Apply) or is_view(step.op):
        return Work()
    layouts = [*(route.dst for route in strategy.plans), *strategy.results]
    if strategy.placement and len(strategy.plans) == len(step.reads):
        return TABLE.lookup(step.op).work(layouts)
    return Work(0, all_bytes(layouts))


def memory_of(graph: Graph) -> list[MemoryUse]:
    """During each op, and then after the last."""
    made_by: dict[Value, int] = {}  # a view counts as made by the op that made its base
    last_read: dict[int, int] = {}
    for place, node in enumerate(graph.nodes):
        sources = [made_by.get(value) for value in node.step.reads]
        last_read.update((source, place) for source in sources if source is not None)
        if node.allocated:
            last_read[place] = place
            made_by.update(dict.fromkeys(node.step.makes, place))
        elif sources and sources[0] is not None:
            made_by.update(dict.fromkeys(node.step.makes, sources[0]))
    changes = [node.allocated for node in graph.nodes] + [0]
    for place, last in last_read.items():
        changes[last + 1] -= graph.nodes[place].allocated
    named = {value.name: value.nbytes for node in graph.nodes for value in node.step.reads if value.name}
    moved = [0 if node.explicit else sum(route.dst.nbytes for route in node.plans) for node in graph.nodes] + [0]
    parameters = sum(named.values())
    return [
        MemoryUse(parameters, activations=alive, communication=copies)
        for alive, copies in zip(itertools.accumulate(changes), moved, strict=True)
    ]
