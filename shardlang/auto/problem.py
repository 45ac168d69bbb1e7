"""A traced step as a choice for each of a few variables, with costs on variables and on pairs of them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from shardlang.auto.segments import Home, Split, every_split
from shardlang.auto.solver import Costs
from shardlang.auto.space import Space
from shardlang.auto.variables import Candidates, Offer, Table, Variables
from shardlang.core.layout import Layout
from shardlang.graph.evaluator import OpLayouts
from shardlang.graph.program import Apply, Value
from shardlang.jit.simplify import kept_term
from shardlang.rules.schemas import is_view

_TIE_BREAK = 1e-3  # cutting a whole input is free, but one that arrives cut is better


class Problem:
    """Each variable chooses among the splits that `offer` gives it: by default, all that there are."""

    def __init__(self, space: Space, offer: Offer | None = None) -> None:
        self.space, self.step, self.costs = space, space.step, Costs()
        self._tables: dict[Value, Table] = {}
        self._candidates: dict[Apply, Candidates] = {}
        self._edges: collections.Counter[tuple[Table, Table, bool]] = collections.Counter()
        self._variables = Variables(space, offer or self._all_splits, self.costs)
        traced, first = self.step.trace, space.differentiated
        for value in traced.forward.inputs:
            self._add_input(value)
        for op in space.ops:
            if op.backward and first is not None and traced.tangents[first] not in self._tables:
                self._add_outputs(first)
            self._add_op(op)
        if first is None or traced.tangents[first] not in self._tables:
            self._add_outputs(first)
        self._add_gradients()
        self._add_work()
        if space.saved is None:
            space.saved = self._saved()
        for value in space.saved:
            self.costs.memory[self._tables[value].variable] += self._tables[value].nbytes
        for (source, target, streaming), count in self._edges.items():
            self.costs.add_pair(source.variable, target.variable, count * self._move_seconds(source, target, streaming))

    def splits(self, chosen: Sequence[int]) -> dict[Hashable, Split]:
        """Each variable's split, by a name that holds in any problem of this space."""
        return {name: splits[x] for (name, splits), x in zip(self._variables.choices, chosen, strict=True)}

    def layouts(self, chosen: Sequence[int]) -> dict[Value, Layout]:
        return {
            value: _at(self._tables[value], chosen) for value in self.step.trace.forward.inputs if value in self._tables
        }

    def choices(self, chosen: Sequence[int]) -> dict[Apply, OpLayouts]:
        """The ops that propagation alone would run in another way."""
        found = {}
        for op, candidates in self._candidates.items():
            kind, wants = self.space.kinds[op], candidates.wants[chosen[candidates.variable]]
            needs = tuple(_at(table, chosen) for table in candidates.needs)
            given = tuple(
                _at(self._tables[o], chosen) if o in self._tables else n.gathered()
                for o, n in zip(op.reads, needs, strict=True)
            )
            eager = self.space.outcome(kind, given).strategy if given != needs else None
            if wants or (given != needs and (eager is None or tuple(p.dst for p in eager.plans) != needs)):
                found[op] = OpLayouts(needs, wants)
        return found

    def _all_splits(self, name: Hashable, homes: Sequence[Home], any_order: bool) -> Iterable[Split]:
        return every_split(homes, self.step.mesh.shape, any_order)

    def _add_input(self, value: Value) -> None:
        if not value.is_sharded:
            return
        table = self._tables[value] = self._variables.of_input(value)
        self.costs.memory[table.variable] += [self.step.state_bytes(value, layout) for layout in table.layouts]
        self.costs.seconds[table.variable] += _TIE_BREAK * table.nbytes / self.step.hardware.bandwidth
        if value in self.step.trained:
            self.costs.seconds[table.variable] += self.step.hardware.update_seconds(1) * table.nbytes

    def _add_op(self, op: Apply) -> None:
        term = kept_term(self.step.trace, op, self.space.zero)
        if term is not None and term in self._tables:
            self._tables[op.makes[0]] = self._tables[term]
            return
        given = [self._tables.get(operand) for operand in op.reads]
        if op not in self.space.kinds or not any(given):
            return
        found = self._candidates[op] = self._variables.of_op(op, given)
        self._tables.update(zip(op.makes, found.gives, strict=False))
        for edge in {(have, need, False): None for have, need in zip(given, found.needs, strict=True) if have}:
            self._edges[edge] += 1

    def _add_work(self) -> None:
        counts = collections.Counter((found, is_view(op.op)) for op, found in self._candidates.items())
        for (found, only_views), count in counts.items():
            self.costs.seconds[found.variable] += count * found.seconds
            if not only_views:
                self.costs.add_working_set(found.variable, sum(table.nbytes for table in found.needs + found.gives))

    def _add_outputs(self, first: int | None) -> None:
        """A result is pinned, or else its reduction is paid for. Its gradient arrives in that layout."""
        traced = self.step.trace
        for i, value in enumerate(traced.forward.outputs):
            if table := self._tables.get(value):
                final = self._variables.table(
                    table.variable, (self.space.outputs.get(i) or x.reduced() for x in table.layouts)
                )
                self._edges[table, final, i not in self.space.outputs] += 1
                if i == first:
                    self._tables[traced.tangents[i]] = final

    def _add_gradients(self) -> None:
        for i, value in self.step.trace.grads.items():
            if value in self._tables and (target := self._tables.get(self.step.trace.forward.inputs[i])):
                self._edges[self._tables[value], target, True] += 1

    def _saved(self) -> list[Value]:
        """What backward reads of forward, and of the results. A view counts as its base."""
        forward, backward = self.step.trace.forward, self.step.trace.backward
        bases = set()
        for value in {*backward.readers, *forward.outputs} & forward.makers.keys():
            while value.base is not None:
                found = self._candidates.get(forward.makers[value])
                if found and found.needs[0] is not self._tables.get(value.base):
                    break  # it may be a view of a moved copy
                value = value.base
            bases.add(value)
        return [value for op in self.space.ops for value in op.makes if value in bases and value in self._tables]

    def _move_seconds(self, source: Table, target: Table, streaming: bool) -> np.ndarray:
        """For each pair of choices; within one variable, for each choice."""
        seconds = functools.partial(self.space.move_seconds, streaming=streaming)
        if source.variable == target.variable:
            return np.array(list(map(seconds, source.layouts, target.layouts)))
        known = {(a, b): seconds(a, b) for a in set(source.layouts) for b in set(target.layouts)}
        return np.array([[known[a, b] for b in target.layouts] for a in source.layouts])


def _at(table: Table, chosen: Sequence[int]) -> Layout:
    return table.layouts[chosen[table.variable]]
