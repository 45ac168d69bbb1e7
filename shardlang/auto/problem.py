"""A traced step as a choice for each of a few variables, with costs on variables and on pairs of them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from torch import fx

from shardlang.auto.segments import Home, Split, every_split
from shardlang.auto.solver import Costs
from shardlang.auto.space import Space
from shardlang.auto.variables import Candidates, Offer, Table, Variables
from shardlang.core.layout import Layout
from shardlang.jit.policies import OpLayouts
from shardlang.jit.simplify import kept_term
from shardlang.jit.traces import aliasing, operands_of
from shardlang.tensor.local_shards import TensorMeta

_TIE_BREAK = 1e-3  # cutting a whole input is free, but one that arrives cut is better


class Problem:
    """Each variable chooses among the splits that `offer` gives it: by default, all that there are."""

    def __init__(self, space: Space, offer: Offer | None = None) -> None:
        self.space, self.step, self.costs = space, space.step, Costs()
        self._tables: dict[fx.Node, Table] = {}
        self._candidates: dict[fx.Node, Candidates] = {}
        self._edges: collections.Counter[tuple[Table, Table, bool]] = collections.Counter()
        self._known = Variables(space, offer or self._all_splits, self.costs)
        traced, first = self.step.trace, space.differentiated
        for node in traced.inputs:
            self._add_input(node)
        for node in space.nodes:
            if node.meta["backward"] and first is not None and traced.tangents[first] not in self._tables:
                self._add_outputs(first)
            self._add_op(node)
        if first is None or traced.tangents[first] not in self._tables:
            self._add_outputs(first)
        self._add_gradients()
        self._add_work()
        if space.saved is None:
            space.saved = self._saved()
        for node in space.saved:
            self.costs.memory[self._tables[node].variable] += self._tables[node].nbytes
        for (source, target, streaming), count in self._edges.items():
            self.costs.add_pair(source.variable, target.variable, count * self._move_seconds(source, target, streaming))

    def splits(self, chosen: Sequence[int]) -> dict[Hashable, Split]:
        """Each variable's split, by a name that holds in any problem of this space."""
        return {name: splits[x] for (name, splits), x in zip(self._known.choices, chosen, strict=True)}

    def layouts(self, chosen: Sequence[int]) -> dict[fx.Node, Layout]:
        return {node: _at(self._tables[node], chosen) for node in self.step.trace.inputs if node in self._tables}

    def choices(self, chosen: Sequence[int]) -> dict[fx.Node, OpLayouts]:
        """The ops that propagation alone would run in another way."""
        found = {}
        for node, candidates in self._candidates.items():
            kind, wants = self.space.kinds[node], candidates.wants[chosen[candidates.variable]]
            needs = tuple(_at(table, chosen) for table in candidates.needs)
            given = tuple(
                _at(self._tables[o], chosen) if o in self._tables else n.gathered()
                for o, n in zip(operands_of(node), needs, strict=True)
            )
            eager = self.space.trial(kind, given).strategy if given != needs else None
            if wants or (given != needs and (eager is None or tuple(p.dst for p in eager.plans) != needs)):
                found[node] = OpLayouts(needs, wants)
        return found

    def _all_splits(self, name: Hashable, homes: Sequence[Home], any_order: bool) -> Iterable[Split]:
        return every_split(homes, self.step.mesh.shape, any_order)

    def _add_input(self, node: fx.Node) -> None:
        if not isinstance(node.meta["like"], TensorMeta):
            return
        table = self._tables[node] = self._known.of_input(node)
        self.costs.memory[table.variable] += [self.step.state_bytes(node, layout) for layout in table.layouts]
        self.costs.seconds[table.variable] += _TIE_BREAK * table.nbytes / self.step.hardware.bandwidth
        if node in self.step.trained:
            self.costs.seconds[table.variable] += self.step.hardware.update_seconds(1) * table.nbytes

    def _add_op(self, node: fx.Node) -> None:
        if (term := kept_term(node, self.space.zero)) in self._tables:
            self._tables[node] = self._tables[term]
            return
        given = [self._tables.get(operand) for operand in self.space.operands[node]]
        if node not in self.space.kinds or not any(given):
            return
        candidates = self._candidates[node] = self._known.of_op(node, given)
        self._tables.update(zip(node.meta["results"], candidates.gives, strict=False))
        for edge in {(have, need, False): None for have, need in zip(given, candidates.needs, strict=True) if have}:
            self._edges[edge] += 1

    def _add_work(self) -> None:
        counts = collections.Counter(
            (candidates, self.space.kinds[node].is_view) for node, candidates in self._candidates.items()
        )
        for (candidates, is_view), count in counts.items():
            self.costs.seconds[candidates.variable] += count * candidates.seconds
            if not is_view:
                self.costs.add_working_set(
                    candidates.variable, sum(table.nbytes for table in candidates.needs + candidates.gives)
                )

    def _add_outputs(self, first: int | None) -> None:
        """A result is pinned, or else its reduction is paid for. Its gradient arrives in that layout."""
        traced = self.step.trace
        for i, node in enumerate(traced.outputs):
            if table := self._tables.get(node):
                final = self._known.table(table.variable, (traced.pinned.get(i) or x.reduced() for x in table.layouts))
                self._edges[table, final, i not in traced.pinned] += 1
                if i == first:
                    self._tables[traced.tangents[i]] = final

    def _add_gradients(self) -> None:
        for i, node in self.step.trace.grads.items():
            if node in self._tables and (target := self._tables.get(self.step.trace.inputs[i])):
                self._edges[self._tables[node], target, True] += 1

    def _saved(self) -> list[fx.Node]:
        """What backward reads of forward, and of the results. A view counts as its base."""
        traced = self.step.trace
        read = [source for node in traced.nodes(backward=True) for source in node.all_input_nodes]
        bases = set()
        for node in (n for n in read + traced.outputs if n.op == "call_function" and not n.meta["backward"]):
            while op := aliasing(node):
                if op in self._candidates and self._candidates[op].needs[0] is not self._tables.get(operands_of(op)[0]):
                    break  # it may be a view of a moved copy
                node = operands_of(op)[0]
            bases.add(node)
        kept = bases & self._tables.keys() - set(traced.inputs)
        return [node for node in self.space.nodes if node in kept]

    def _move_seconds(self, source: Table, target: Table, streaming: bool) -> np.ndarray:
        """For each pair of choices; within one variable, for each choice."""
        seconds = functools.partial(self.space.move_seconds, streaming=streaming)
        if source.variable == target.variable:
            return np.array(list(map(seconds, source.layouts, target.layouts)))
        known = {(a, b): seconds(a, b) for a in set(source.layouts) for b in set(target.layouts)}
        return np.array([[known[a, b] for b in target.layouts] for a in source.layouts])


def _at(table: Table, chosen: Sequence[int]) -> Layout:
    return table.layouts[chosen[table.variable]]
