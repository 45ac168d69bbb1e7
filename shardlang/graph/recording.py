"""`record`: the graph of the sharded ops that ran, and what each one sent."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import attrs
import torch

import shardlang
from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.core.units import aligned, format_bytes
from shardlang.graph.scopes import Scope, Scopes
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.rules.call import Call, leaves_of
from shardlang.rules.lookup import is_view, written_names
from shardlang.rules.strategy import Strategy
from shardlang.tensor import watch
from shardlang.tensor.decide import describe
from shardlang.tensor.held import Held
from shardlang.tensor.sharded import ShardedTensor

MAX_ROWS = 30


@attrs.define(eq=False, repr=False)
class Node:
    """One op on sharded tensors. It holds layouts and plans, and never a tensor."""

    id: int
    op: str
    module: str  # the path of the innermost module; for a backward op, that of its forward op
    line: str  # the user's `file:line`
    backward: bool
    prev: list[Node] = attrs.Factory(list)
    post: list[Node] = attrs.Factory(list)
    params: tuple[str, ...] = ()  # the parameters that it read, directly or through views
    inputs: tuple[Layout, ...] = ()  # of its sharded operands, as they came
    strategy: Strategy = attrs.Factory(lambda: Strategy((), ()))
    plans: list[Plan] = attrs.Factory(list)  # all that ran for it and communicated
    explicit: bool = False  # whether the user asked for the move, with `shard`, `reshard` or `full`
    fallback: bool = False
    allocated: int = 0  # the bytes of its new results, on the fullest rank
    compute_seconds: float = 0.0  # by the roofline, in a graph that was priced
    # Enough to run it again without data. A parameter's value is its name, and any other is just an identity.
    call: Call | None = None
    plain: tuple[int, ...] = ()  # the operands that were plain tensors
    reads: tuple[Hashable, ...] = ()
    makes: tuple[Hashable, ...] = ()

    def cause(self, plan: Plan) -> str:
        """Why one of its plans ran."""
        if self.fallback and plan.moves:
            return "no rule: gathered"
        if self.explicit:
            return "asked for"
        if self.op == "reduce_gradients":
            return "gradient to its parameter's layout"
        return "operand not in place" if plan.moves else "pending reduction finished"

    def __repr__(self) -> str:
        return f"Node({self.id}, {self.op}: {self.strategy.name})"


@attrs.define(eq=False, repr=False)
class Graph:
    nodes: list[Node] = attrs.Factory(list)

    @property
    def received(self) -> tuple[int, ...]:
        """The bytes that each rank received: by mesh position, or by rank if there are several meshes."""
        meshes = {layout.mesh for node in self.nodes for layout in (*node.inputs, *node.strategy.results)}
        order = (
            next(iter(meshes)).ranks if len(meshes) == 1 else range(max((max(m.ranks) + 1 for m in meshes), default=0))
        )
        totals: Counter[int] = Counter()
        for plan, count in Counter(plan for node in self.nodes for plan in node.plans).items():
            for step in plan.steps:
                totals.update(
                    {rank: size * count for rank, size in zip(step.dst.mesh.ranks, step.received, strict=True)}
                )
        return tuple(totals[rank] for rank in order)

    @property
    def seconds(self) -> float:
        """The cost model's time for all its plans, one after another."""
        return sum((plan.seconds for node in self.nodes for plan in node.plans), 0.0)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a report (`.html`), the op graph (`.dot`) or the data (`.json`)."""
        shardlang.display.save(self, path)

    def __repr__(self) -> str:
        counts: Counter[tuple[str, ...]] = Counter()
        sizes: Counter[tuple[str, ...]] = Counter()
        for node in self.nodes:
            for plan in node.plans:
                steps = ", ".join(str(step) for step in plan.steps if step.communicates)
                row = (steps, node.op, node.cause(plan), os.path.basename(node.line))
                counts[row] += 1
                sizes[row] += max(plan.received)
        rows = [("bytes a rank", "times", "what", "op", "why", "where")]
        rows += [(format_bytes(size), str(counts[row]), *row) for row, size in sizes.most_common(MAX_ROWS)]  # type: ignore[misc]
        lines = [aligned(rows)] if sizes else []
        lines += [f"and {len(sizes) - MAX_ROWS} smaller kinds of move"] * (len(sizes) > MAX_ROWS)
        most = format_bytes(max(self.received, default=0))
        return "\n".join([f"{len(self.nodes)} ops, {counts.total()} moves, {most} into the busiest rank", *lines])


@contextlib.contextmanager
def record() -> Iterator[Graph]:
    """Record the ops on sharded tensors in the block, those of a backward pass included."""
    recorder = Recorder()
    with recorder.scopes.following(), watch.watching(recorder):
        yield recorder.graph


class Recorder(watch.Observer):
    """Makes a node of each outermost op. The parts of an op that is made of others count toward it."""

    def __init__(self) -> None:
        self.graph, self.scopes = Graph(), Scopes()
        self.values: weakref.WeakKeyDictionary[Held, Hashable] = weakref.WeakKeyDictionary()
        self._open: Node | None = None
        self._depth = 0
        self._chosen: Strategy | None = None
        self._local: list[Plan] = []
        self._makers: weakref.WeakKeyDictionary[Held, Node] = weakref.WeakKeyDictionary()
        self._writers: dict[int, tuple[list[int], Node]] = {}  # by clock, so that views see each other's writes

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: watch.Proceed) -> Any:
        outermost = self._open is None
        if outermost:
            operands = leaves_of((args, kwargs), ShardedTensor)
            before = [(tensor._held, tensor._held.clock[0]) for tensor in operands]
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
        homes = {(t.mesh, t._held.form.transport) for t in tensors if isinstance(t, ShardedTensor)}
        if isinstance(op, _torch.OpOverload) and len(homes) == 1 and all(t.layout == torch.strided for t in tensors):
            node.call = describe(op, args, kwargs, [getattr(tensor, "_held", tensor) for tensor in tensors])
            node.plain = tuple(i for i, tensor in enumerate(tensors) if not isinstance(tensor, ShardedTensor))

    def _node(self, op: str, scope: Scope) -> Node:
        return Node(-1, op, *scope)

    def _add(self, node: Node) -> Node:
        node.id = len(self.graph.nodes)
        self.graph.nodes.append(node)
        return node

    def _finish(self, node: Node, op: Any, operands: list[Any], before: list[tuple[Held, int]], result: Any) -> None:
        results = [leaf._held for leaf in leaves_of(result, ShardedTensor)]
        names = self.scopes.names
        read = [
            names.get(held) or t.__dict__.get("_shardlang_name") for t, (held, _) in zip(operands, before, strict=True)
        ]
        node.params = tuple(dict.fromkeys(filter(None, read)))
        node.inputs = tuple(held.form.layout for held, _ in before)
        node.reads = tuple(
            self.values.setdefault(held, name or object()) for name, (held, _) in zip(read, before, strict=True)
        )
        node.makes = tuple(self.values.setdefault(held, object()) for held in results)
        layouts = tuple(held.form.layout for held in results)
        plans = self._chosen.plans if self._chosen else tuple(map(self._plan_from, node.inputs))
        node.strategy = Strategy(plans, layouts, self._chosen.placement if self._chosen else None)
        if not is_view(op) and not written_names(op):
            node.allocated = sum(layout.nbytes for layout in layouts)
        for held, time in before:
            for earlier in (self._makers.get(held), self._writers.get(id(held.clock), (None, None))[1]):
                if earlier is not None and earlier is not node:
                    _link(earlier, node)
            if held.clock[0] != time:
                self._writers[id(held.clock)] = held.clock, node
        for held in results:
            self._makers[held] = node
            if is_view(op) and read[0]:
                names[held] = read[0]
        self._add(node)

    def _plan_from(self, layout: Layout) -> Plan:
        """For an op with no rule of its own: the first plan that it ran on an operand in `layout`."""
        for i, plan in enumerate(self._local):
            if plan.src == layout:
                return self._local.pop(i)
        return plan_between(layout, layout)


def relinked(copies: dict[Node, Node]) -> list[Node]:
    """The copies of some nodes, numbered, and linked as their originals are."""
    for i, (node, copy) in enumerate(copies.items()):
        copy.id, copy.prev, copy.post = i, [], []
        for earlier in node.prev:
            if earlier in copies:
                _link(copies[earlier], copy)
    return list(copies.values())


def _link(earlier: Node, later: Node) -> None:
    if earlier not in later.prev:
        later.prev.append(earlier)
        earlier.post.append(later)
