"""Changes of spec that avoid a move. Each is checked by running the recorded ops again, without data."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardlang.auto.segments import Segment, splits
from shardlang.auto.step import starred
from shardlang.core.cuts import whole
from shardlang.core.layout import Layout
from shardlang.graph.evaluator import Evaluator, in_layout
from shardlang.graph.nodes import Graph, Node
from shardlang.graph.program import Apply, Value
from shardlang.plans.planner import plan
from shardlang.plans.steps import busiest_bytes, received_by_rank
from shardlang.tensor.abstract import abstract_tensor
from shardlang.tensor.actions import to_layout
from shardlang.tensor.write_through import current

MAX_OPS = 15_000  # that are run again for one report
MAX_STEPS_BACK = 24  # from an op to the parameters and inputs that may be its cause
MAX_ROOTS = 3


class Change(NamedTuple):
    tensor: str
    old: Layout
    new: Layout
    before: int  # the bytes that the whole graph sends to its busiest rank
    after: int


class _Traffic(NamedTuple):
    total: int  # the bytes that the whole graph sends to its busiest rank
    by_node: dict[Node, int]


class Adviser:
    """The changes that it gives are to different tensors, and no saving is counted twice."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = [node for node in graph.nodes if node.op != "reduce_gradients"]
        self.makers: dict[Value, Node] = {}
        self.roots: dict[Value, str] = {}  # parameters and inputs, by what to call them
        for node in self.nodes:
            for value in node.step.reads:
                if value.is_sharded and value not in self.makers and not node.backward:
                    name = value.name or f"the {value.meta.shape} tensor first used at {node.line}"
                    self.roots.setdefault(value, name)
            for value in node.step.makes:
                if value not in node.step.reads:
                    self.makers.setdefault(value, node)
        self.gradients = self._gradients()
        self._recorded = max(graph.received, default=0)
        self._allowance = MAX_OPS
        self._advised: dict[Value, Layout] = {}
        self._saved = 0  # by the changes in `_advised`, added up

    def change_for(self, nodes: Sequence[Node]) -> Change | None:
        """A new spec for a parameter or an input, under which these ops move less and the whole graph sends less."""
        if self._exhausted:
            return None
        for root, new in self._promising(nodes[0])[:3]:
            if self._exhausted:
                break
            name, old = self.roots[root], root.meta.layout
            family = [root]
            if root.name:  # the same parameter in each of the repeated blocks
                family = [v for v in self.roots if (starred(v.name), v.meta.layout) == (starred(name), old)]
            changes, unchanged = dict.fromkeys(family, new), self._unchanged
            after = self._traffic(changes)
            # The evaluation is eager, so a graph that was planned as a whole may send less than its own evaluation.
            before = min(self._recorded, unchanged.total)
            if after.total >= before or sum(after.by_node[n] - unchanged.by_node[n] for n in nodes) >= 0:
                continue
            saved = self._saved + before - after.total
            if not self._advised or self._traffic(self._advised | changes).total <= before - saved:
                self._advised, self._saved = self._advised | changes, saved
                return Change(starred(name) if len(family) > 1 else name, old, new, before, after.total)
        return None

    @property
    def _exhausted(self) -> bool:
        """Whether too little is left to evaluate the whole graph with a change and without it."""
        return self._allowance < 2 * len(self.nodes)

    @functools.cached_property
    def _unchanged(self) -> _Traffic:
        return self._traffic({})

    def _promising(self, node: Node) -> list[tuple[Value, Layout]]:
        """The changes under which the ops that lead to this one send less, the best first."""
        near, roots = self._ancestors(node)
        baseline, options = busiest_bytes(_evaluated(near, {})[0].plans), []
        for root in (root for root in roots[:MAX_ROOTS] if root not in self._advised):
            for new in _layouts_like(root.meta.layout):
                weight_outgrows = root.name and new.nbytes > root.nbytes * 1.5
                if node.fallback or not weight_outgrows:
                    sent = busiest_bytes(_evaluated(near, {root: new})[0].plans)
                    if sent < baseline:
                        options.append((new.nbytes > root.nbytes, sent, root, new))
        return [(root, new) for _, _, root, new in sorted(options, key=lambda option: option[:2])]

    def _ancestors(self, node: Node) -> tuple[list[Node], list[Value]]:
        near, roots = [node], []
        for later in near:
            for value in later.step.reads:
                maker = self.makers.get(value)
                if value in self.roots and value not in roots:
                    roots.append(value)
                if maker and maker not in near and len(near) < MAX_STEPS_BACK and len(roots) < MAX_ROOTS:
                    near.append(maker)
        return sorted(near, key=lambda earlier: earlier.id), roots

    def _gradients(self) -> dict[Value, Value]:
        """The values that backward ends in, each with the parameter or input that it is the gradient of."""
        read = {value for node in self.nodes for value in node.step.reads}
        alike: dict[Any, list[Value]] = collections.defaultdict(list)
        for value, name in self.roots.items():
            alike[value.meta.shape].append(value)
            alike[value.meta.shape, name.rpartition(".")[0]].append(value)
        found = {}
        for node in (node for node in self.nodes if node.backward):
            maker = node
            while not maker.module and "detach" in maker.op and maker.step.reads[0] in self.makers:
                maker = self.makers[maker.step.reads[0]]
            for value in node.step.makes:
                owners = alike[value.meta.shape, maker.module] or alike[value.meta.shape]
                if owners and value not in read:
                    found[value] = owners[0]
        return found

    def _traffic(self, changes: Mapping[Value, Layout]) -> _Traffic:
        self._allowance -= len(self.nodes)
        evaluator, by_node = _evaluated(self.nodes, changes)
        plans = list(evaluator.plans)
        for value, root in self.gradients.items():
            have, home = current(evaluator.tensors[value]._local).meta.layout, changes.get(root, root.meta.layout)
            plans.append(plan(have, home.reduced().with_dtype(have.dtype)))
        return _Traffic(max(received_by_rank(plans).values(), default=0), by_node)


def _evaluated(nodes: Sequence[Node], changes: Mapping[Value, Layout]) -> tuple[Evaluator, dict[Node, int]]:
    """The evaluator that has run the ops with these changes, and the bytes that each op sent."""
    evaluator, sent = Evaluator(), {}
    tensors = evaluator.tensors
    with evaluator.running():
        for node in nodes:
            earlier = len(evaluator.plans)
            sharded = [value for value in node.step.reads if value.is_sharded]
            for value in sharded:
                if value not in tensors:
                    tensors[value] = abstract_tensor(value.meta.with_layout(changes.get(value, value.meta.layout)))
            if isinstance(node.step, Apply):
                mesh = sharded[0].meta.layout.mesh
                operands = [tensors[v] if v.is_sharded else in_layout(v, v.layout_on(mesh)) for v in node.step.reads]
                evaluator.run(node.step, operands=operands)
            else:  # it needs the layouts that it had
                for value, route in zip(sharded, node.strategy.plans, strict=False):
                    if value.meta.shape == route.dst.shape:
                        to_layout(current(tensors[value]._local), route.dst)
                tensors.update({value: abstract_tensor(value.meta) for value in node.step.makes})
            sent[node] = busiest_bytes(evaluator.plans[earlier:])
    return evaluator, sent


def _layouts_like(layout: Layout) -> list[Layout]:
    homes = [(dim, Segment(1, size, 1)) for dim, size in enumerate(layout.shape)]
    found = []
    for cuts in splits(homes, layout.mesh.shape):
        found.append(layout.reduced().with_cuts(cuts.get(dim, whole(size)) for dim, size in enumerate(layout.shape)))
    return [new for new in found if new != layout][:32]
