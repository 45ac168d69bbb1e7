"""The graph of a sharded program: its ops, and what each one sent."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from collections.abc import Sequence

import attrs

from shardlang.core.layout import Layout
from shardlang.core.text import aligned, format_bytes
from shardlang.graph.memory import MemoryUse
from shardlang.graph.program import Instruction
from shardlang.graph.timeline import Timeline
from shardlang.plans.collectives import CalledCollective
from shardlang.plans.steps import Plan, received_by_rank
from shardlang.rules.strategy import Strategy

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
    step: Instruction = attrs.Factory(lambda: Instruction((), ()))  # an `Apply`, if it can be evaluated again

    def cause(self, plan: Plan) -> str:
        """Why one of its plans ran."""
        if self.fallback and plan.moves:
            return "no rule: gathered"
        if self.explicit or any(isinstance(step, CalledCollective) and step.asked_for for step in plan.steps):
            return "asked for"
        if self.op == "reduce_gradients":
            return "gradient to its parameter's layout"
        return "operand not in place" if plan.moves else "pending reduction finished"

    def __repr__(self) -> str:
        return f"Node({self.id}, {self.op}: {self.strategy.name})"


@attrs.define(eq=False, repr=False)
class Graph:
    nodes: list[Node] = attrs.Factory(list)
    # A graph that was priced also has these. The memory is that up to each of the timeline's `ends`.
    timeline: Timeline | None = None
    memory: Sequence[MemoryUse] = ()

    @property
    def received(self) -> tuple[int, ...]:
        """The bytes that each rank received: by mesh position, or by rank if there are several meshes."""
        meshes = {layout.mesh for node in self.nodes for layout in (*node.inputs, *node.strategy.results)}
        order = (
            next(iter(meshes)).ranks if len(meshes) == 1 else range(max((max(m.ranks) + 1 for m in meshes), default=0))
        )
        totals = received_by_rank(plan for node in self.nodes for plan in node.plans)
        return tuple(totals[rank] for rank in order)

    @property
    def seconds(self) -> float:
        """The cost model's time for all its plans, one after another."""
        return sum((plan.seconds for node in self.nodes for plan in node.plans), 0.0)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a report (`.html`), the op graph (`.dot`) or the data (`.json`)."""
        from shardlang.display import save

        save(self, path)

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
        if len(sizes) > MAX_ROWS:
            lines.append(f"and {len(sizes) - MAX_ROWS} smaller kinds of move")
        most = format_bytes(max(self.received, default=0))
        return "\n".join([f"{len(self.nodes)} ops, {counts.total()} moves, {most} into the busiest rank", *lines])


@functools.lru_cache(maxsize=4096)
def block_of(module: str) -> str | None:
    """The repeated block that a module is in: its path up to the first number, as `layers.3` of `layers.3.mlp`."""
    found = re.match(r"(?:[^.]*\.)*?[0-9]+(?=\.|$)", module)
    return found[0] if found else None


def relinked(copies: dict[Node, Node]) -> list[Node]:
    """The copies of some nodes, numbered, and linked as their originals are."""
    for i, (node, copy) in enumerate(copies.items()):
        copy.id, copy.prev, copy.post = i, [], []
        for earlier in node.prev:
            if earlier in copies:
                link(copies[earlier], copy)
    return list(copies.values())


def link(earlier: Node, later: Node) -> None:
    if earlier not in later.prev:
        later.prev.append(earlier)
        earlier.post.append(later)
