"""Changes of spec that avoid a move. Each is checked by running the recorded ops again, without data."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from shardlang.auto.naming import starred
from shardlang.auto.segments import Segment, splits
from shardlang.core.cuts import whole
from shardlang.core.layout import Layout
from shardlang.graph.nodes import Graph, Node
from shardlang.graph.trial import Outcome, abstract_arguments
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan, busiest_bytes, received_by_rank
from shardlang.rules.call import leaves_of
from shardlang.rules.traits import NO_TRAITS, Phase, Traits
from shardlang.tensor import dispatch
from shardlang.tensor.actions import to_layout
from shardlang.tensor.factories import abstract
from shardlang.tensor.local_shards import LocalShards
from shardlang.tensor.sharded import ShardedTensor, wrap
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


class Adviser:
    def __init__(self, graph: Graph) -> None:
        self.nodes = [node for node in graph.nodes if node.op != "reduce_gradients"]
        self.makers = {v: node for node in reversed(self.nodes) for v in node.makes if v not in node.reads}
        self.roots: dict[Hashable, tuple[str, Layout]] = {}  # parameters and inputs
        for node in self.nodes:
            for value, layout in zip(node.reads, node.inputs, strict=False):
                if value not in self.makers and not node.backward:
                    name = value if isinstance(value, str) else f"the {layout.shape} tensor first used at {node.line}"
                    self.roots.setdefault(value, (name, layout))
        self.gradients = self._gradients()
        self._recorded = max(graph.received, default=0)
        self._allowance = MAX_OPS

    def change_for(self, node: Node) -> Change | None:
        """A new spec for a parameter or an input, under which this op moves less and the whole graph sends less."""
        if self._exhausted:
            return None
        near, roots = self._ancestors(node)
        baseline, options = busiest_bytes(self._replay(near, {})), []
        for root in roots[:MAX_ROOTS]:
            old = self.roots[root][1]
            for new in _layouts_like(old):
                if (
                    new.nbytes <= old.nbytes * 1.5 or node.fallback or not isinstance(root, str)
                ):  # a weight must still fit
                    sent = busiest_bytes(self._replay(near, {root: new}))
                    options += [(new.nbytes > old.nbytes, sent, root, new)] * (sent < baseline)
        for _, _, root, new in sorted(options, key=lambda option: option[:2])[:3]:
            if self._exhausted:
                break
            name, old = self.roots[root]
            family = {
                value: new
                for value, (other, layout) in self.roots.items()
                if value == root or (isinstance(value, str) and (starred(other), layout) == (starred(name), old))
            }
            # A replay is eager, so a graph that was planned as a whole may send less than its own replay.
            if (after := self._whole(family)) < self._recorded and after < self._unchanged:
                before = min(self._recorded, self._unchanged)
                return Change(starred(name) if len(family) > 1 else name, old, new, before, after)
        return None

    @property
    def _exhausted(self) -> bool:
        """Whether too little is left to replay the whole graph with a change and without it."""
        return self._allowance < 2 * len(self.nodes)

    @functools.cached_property
    def _unchanged(self) -> int:
        return self._whole({})

    def _ancestors(self, node: Node) -> tuple[list[Node], list[Hashable]]:
        near, roots = [node], []
        for later in near:
            for value in later.reads:
                maker = self.makers.get(value)
                roots += [value] * (value in self.roots and value not in roots)
                if maker and maker not in near and len(near) < MAX_STEPS_BACK and len(roots) < MAX_ROOTS:
                    near.append(maker)
        return sorted(near, key=lambda earlier: earlier.id), roots

    def _gradients(self) -> dict[Hashable, Hashable]:
        """The values that backward ends in, each with the parameter or input that it is the gradient of."""
        read = {value for node in self.nodes for value in node.reads}
        alike: dict[Any, list[Hashable]] = collections.defaultdict(list)
        for value, (name, layout) in self.roots.items():
            alike[layout.shape].append(value)
            alike[layout.shape, name.rpartition(".")[0]].append(value)
        found = {}
        for node in (node for node in self.nodes if node.backward):
            for value, layout in zip(node.makes, node.strategy.results, strict=False):
                maker = node
                while not maker.module and maker.reads and maker.reads[0] in self.makers and "detach" in maker.op:
                    maker = self.makers[maker.reads[0]]
                if value not in read and (owners := alike[layout.shape, maker.module] or alike[layout.shape]):
                    found[value] = owners[0]
        return found

    def _whole(self, changes: Mapping[Hashable, Layout]) -> int:
        self._allowance -= len(self.nodes)
        env: dict[Hashable, ShardedTensor] = {}
        plans = self._replay(self.nodes, changes, env)
        for value, root in self.gradients.items():
            have, home = current(env[value]._local).meta.layout, changes.get(root, self.roots[root][1])
            plans.append(plan(have, home.reduced().with_dtype(have.dtype)))
        return max(received_by_rank(plans).values(), default=0)

    def _replay(self, nodes: Sequence[Node], changes: Mapping[Hashable, Layout], env: dict | None = None) -> list[Plan]:
        env, outcome = {} if env is None else env, Outcome(Phase.FORWARD)
        with outcome.observing():
            for node in nodes:
                outcome.phase = node.call.phase if node.call else Phase.FORWARD
                for value, layout, traits in zip(node.reads, node.inputs, _traits(node), strict=False):
                    if value not in env:
                        meta = abstract(changes.get(value, layout))._local.meta
                        env[value] = wrap(LocalShards(meta.with_traits(traits), []))
                operands = [current(env[value]._local) for value in node.reads]
                if node.call is None or not node.makes:  # it is taken to need the layouts that it had
                    for local, route in zip(operands, node.strategy.plans, strict=False):
                        to_layout(local, route.dst) if local.meta.shape == route.dst.shape else None
                    results = list(map(abstract, node.strategy.results))
                else:
                    returned = dispatch.execute(
                        node.call.op, *abstract_arguments(node.call, _in_place_of(node, operands))
                    )
                    results = leaves_of(returned, ShardedTensor)
                env.update(zip(node.makes, results, strict=False))
        return outcome.plans


def _traits(node: Node) -> list[Traits]:
    """Those of its sharded operands."""
    if node.call is None:
        return [NO_TRAITS] * len(node.reads)
    return [operand.traits for i, operand in enumerate(node.call.operands) if i not in node.plain]


def _in_place_of(node: Node, operands: list) -> list:
    """For each operand of the call, its held shards; or, where it was plain or has other strides, its layout."""
    assert node.call is not None
    sharded = iter(operands)
    rows = [
        (operand, operand.layout if i in node.plain else next(sharded)) for i, operand in enumerate(node.call.operands)
    ]
    return [x if isinstance(x, Layout) or x.meta.stride == operand.stride else x.meta.layout for operand, x in rows]


def _layouts_like(layout: Layout) -> list[Layout]:
    ways = splits([(dim, Segment(1, size, 1)) for dim, size in enumerate(layout.shape)], layout.mesh.shape)
    found = (layout.reduced().with_cuts(way.get(d, whole(n)) for d, n in enumerate(layout.shape)) for way in ways)
    return [new for new in found if new != layout][:32]
