"""`record`: making the graph of the sharded ops that run."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.graph.nodes import Graph, Node, link, relinked
from shardlang.graph.scopes import Scope, Scopes
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.rules.call import leaves_of
from shardlang.rules.schemas import is_view, written_names
from shardlang.rules.strategy import Strategy
from shardlang.tensor import observers
from shardlang.tensor.decide import describe
from shardlang.tensor.local_shards import LocalShards, Memory
from shardlang.tensor.sharded import ShardedTensor


@contextlib.contextmanager
def record() -> Iterator[Graph]:
    """Record the ops on sharded tensors in the block, those of a backward pass included."""
    recorder = Recorder()
    with recorder.scopes.following(), observers.observing(recorder):
        yield recorder.graph


class Recorder(observers.Observer):
    """Makes a node of each outermost op. The parts of an op that is made of others count toward it."""

    def __init__(self) -> None:
        self.graph, self.scopes = Graph(), Scopes()
        self.values: weakref.WeakKeyDictionary[LocalShards, Hashable] = weakref.WeakKeyDictionary()
        self._open: Node | None = None
        self._depth = 0
        self._chosen: Strategy | None = None
        self._local: list[Plan] = []
        self._makers: weakref.WeakKeyDictionary[LocalShards, Node] = weakref.WeakKeyDictionary()
        self._writers: dict[int, tuple[Memory, Node]] = {}  # by memory, so that views see each other's writes

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        outermost = self._open is None
        if outermost:
            operands = leaves_of((args, kwargs), ShardedTensor)
            before = [(tensor._local, tensor._local.memory.version) for tensor in operands]
            node = self._open = self._node(str(op), self.scopes.here())
            self._chosen, self._local = None, []
            self._describe(node, op, args, kwargs)
        self._depth += 1
        try:
            result = proceed(op, args, kwargs)
        finally:
            self._depth -= 1
            self._open = None if outermost else self._open
        if outermost:
            self._finish(node, op, operands, before, result)
        return result

    def chose(self, strategy: Strategy) -> None:
        if self._depth == 1:
            self._chosen = strategy

    def fell_back(self, op: Any) -> None:
        if self._open:
            self._open.fallback = True

    def moving(self, plan: Plan, explicit: bool) -> None:
        self._local.append(plan)
        if plan.communicates:
            node = self._open or self._add(self._node("refresh_view", self.scopes.here()))
            node.plans.append(plan)
            node.explicit |= explicit
            if node is not self._open:
                node.inputs, node.strategy = (plan.src,), Strategy((plan,), (plan.dst,))

    def replayed(self, nodes: Sequence[Node]) -> None:
        for copy in relinked({node: attrs.evolve(node, plans=list(node.plans)) for node in nodes}):
            self._add(copy)

    @property
    def latest(self) -> Node | None:
        """The op that is running, or else the last one."""
        return self._open or next(reversed(self.graph.nodes), None)

    def _describe(self, node: Node, op: Any, args: tuple, kwargs: dict) -> None:
        tensors = leaves_of((args, kwargs), torch.Tensor)
        homes = {(t.mesh, t._local.meta.transport) for t in tensors if isinstance(t, ShardedTensor)}
        if isinstance(op, _torch.OpOverload) and len(homes) == 1 and all(t.layout == torch.strided for t in tensors):
            call = describe(op, args, kwargs, [getattr(tensor, "_local", tensor) for tensor in tensors])
            node.call = attrs.evolve(call, phase=observers.phase())
            node.plain = tuple(i for i, tensor in enumerate(tensors) if not isinstance(tensor, ShardedTensor))

    def _node(self, op: str, scope: Scope) -> Node:
        return Node(-1, op, *scope)

    def _add(self, node: Node) -> Node:
        node.id = len(self.graph.nodes)
        self.graph.nodes.append(node)
        return node

    def _finish(
        self, node: Node, op: Any, operands: list[Any], before: list[tuple[LocalShards, int]], result: Any
    ) -> None:
        results = [leaf._local for leaf in leaves_of(result, ShardedTensor)]
        names = self.scopes.names
        read = [
            names.get(local) or t.__dict__.get("_shardlang_name")
            for t, (local, _) in zip(operands, before, strict=True)
        ]
        node.params = tuple(dict.fromkeys(filter(None, read)))
        node.inputs = tuple(local.meta.layout for local, _ in before)
        node.reads = tuple(
            self.values.setdefault(local, name or object()) for name, (local, _) in zip(read, before, strict=True)
        )
        node.makes = tuple(self.values.setdefault(local, object()) for local in results)
        layouts = tuple(local.meta.layout for local in results)
        plans = self._chosen.plans if self._chosen else tuple(map(self._plan_from, node.inputs))
        node.strategy = Strategy(plans, layouts, self._chosen.placement if self._chosen else None)
        if not is_view(op) and not written_names(op):
            node.allocated = sum(layout.nbytes for layout in layouts)
        for local, time in before:
            for earlier in (self._makers.get(local), self._writers.get(id(local.memory), (None, None))[1]):
                if earlier is not None and earlier is not node:
                    link(earlier, node)
            if local.memory.version != time:
                self._writers[id(local.memory)] = local.memory, node
        for local in results:
            self._makers[local] = node
            if is_view(op) and read[0]:
                names[local] = read[0]
        self._add(node)

    def _plan_from(self, layout: Layout) -> Plan:
        """For an op with no rule of its own: the first plan that it ran on an operand in `layout`."""
        for i, plan in enumerate(self._local):
            if plan.src == layout:
                return self._local.pop(i)
        return plan_between(layout, layout)
