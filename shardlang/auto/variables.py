"""The variables of the search, and how each op runs under their choices.

A variable is the layout of a parameter or an input, or the strategy of an op with a real choice. Any other
op follows one of its operands, so each tensor's layout is a table over one variable's choices. Ops at the
same place in repeated blocks share their variable.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from shardlang.auto.naming import neutral_name
from shardlang.auto.segments import Home, Split, cuts_of
from shardlang.auto.solver import Costs
from shardlang.auto.space import Freedom, Kind, Space
from shardlang.core.cuts import Cut, whole
from shardlang.core.layout import Layout
from shardlang.graph.program import Apply, Value
from shardlang.rules.placement import place
from shardlang.rules.schemas import is_view, written_names
from shardlang.rules.table import TABLE

# The splits to offer a variable, given its name, its homes, and whether the axes in a home may come in any order.
Offer: TypeAlias = Callable[[Hashable, Sequence[Home], bool], Iterable[Split]]


@attrs.frozen(eq=False)
class Table:
    """A tensor's layout under each choice of a variable. Tables are interned."""

    variable: int
    layouts: tuple[Layout, ...]

    @functools.cached_property
    def nbytes(self) -> np.ndarray:
        return np.array([layout.nbytes for layout in self.layouts], dtype=float)

    @functools.cached_property
    def pending(self) -> bool:
        return any(layout.pending for layout in self.layouts)

    @functools.cached_property
    def variety(self) -> int:
        return len(set(self.layouts))


@attrs.frozen(eq=False)
class Candidates:
    """How an op runs under each choice of a variable."""

    variable: int
    needs: tuple[Table, ...]
    gives: tuple[Table, ...]
    wants: tuple[tuple[Layout, ...], ...]
    seconds: np.ndarray


class Variables:
    """Makes the tables of a step's tensors and ops. A new variable is added to `costs`."""

    def __init__(self, space: Space, offer: Offer, costs: Costs) -> None:
        self.space, self.step, self.offer, self.costs = space, space.step, offer, costs
        self.choices: list[tuple[Hashable, list[Split]]] = []  # each variable's name, and the split of each choice
        self._memo: dict[Hashable, Any] = {}

    def of_input(self, value: Value) -> Table:
        """A parameter or an argument is free to choose, unless it is pinned."""
        meta, free = value.meta, value in self.step.trace.parameters or value in self.step.inputs.values()
        pinned = self.space.pinned.get(value)
        name = (self.space.name(value), pinned, meta, free)

        def make() -> Table:
            if pinned or not free:
                return self.table(self._add_variable(name, [{}]), [pinned or meta.layout])
            found: dict[Layout, Split] = {}
            for split, cuts in self._offered(name, self.space.homes_of_input(value), any_order=True):
                found.setdefault(meta.layout.with_cuts(cuts.get(d, whole(n)) for d, n in enumerate(meta.shape)), split)
            return self.table(self._add_variable(name, found.values()), found)

        return self._cached(name, make)

    def of_op(self, op: Apply, given: list[Any]) -> Candidates:
        """`given` has each operand's table, or None for a plain tensor."""
        kind, freedoms = self.space.kinds[op], self.space.freedoms
        if op not in freedoms:
            freedoms[op] = self._freedom(op, given)
        chooses, lead = freedoms[op]
        if chooses:
            name = (self.space.name(op.makes[0]), kind)
            return self._cached(name, lambda: self._decide(op, name))
        return self._cached((kind, lead, given[lead]), lambda: self._follow(kind, lead, given[lead]))

    def _freedom(self, op: Apply, given: list[Table | None]) -> Freedom:
        kind, name = self.space.kinds[op], neutral_name(op.op)
        operands, writes = kind.call.operands, written_names(op.op)

        def weight(i: int) -> tuple:
            """An op follows its largest operand that has a layout of its own."""
            table, operand = given[i], operands[i]
            flows = name == "add" and op.backward and table is not None and table.pending
            size = np.prod([n for n, step in zip(operand.shape, operand.stride, strict=True) if step])
            return table is not None, size, flows, table and not table.pending, table and table.variety, -i

        lead = 0 if writes and given[0] else max(range(len(given)), key=weight)
        may_choose = bool(kind.binding and not writes and operands[lead].ndim)
        return Freedom(may_choose and self._has_a_choice(op, lead, given), lead)

    def _has_a_choice(self, op: Apply, lead: int, given: list[Any]) -> bool:
        """Heavy ops choose; so do those that finish a reduction, and views that several ops would each move."""
        kind, name = self.space.kinds[op], neutral_name(op.op)
        if _is_heavy(op.op):
            return True
        if is_view(op.op):
            program = self.step.trace.backward if op.backward else self.step.trace.forward
            users = program.readers[op.result] if op.result else []
            return len(users) > 1 and any(_is_heavy(user.op) for user in users)
        if name == "add":
            return not op.backward and any(table and table.pending for table in given)
        waiting = next((layout for layout in given[lead].layouts if layout.pending), None)
        return waiting is not None and bool(self.space.outcome(kind, _beside(kind, lead, waiting)).plans)

    def _decide(self, op: Apply, name: Hashable) -> Candidates:
        kind = self.space.kinds[op]
        assert kind.binding is not None
        found: dict[tuple, Split] = {}
        for split, cuts in self._offered(name, self.space.homes_of_op(op), any_order=False):
            placement = next(place(kind.binding, kind.call, cuts))
            wants = () if cuts.keys() <= kind.binding.read else placement.outputs
            found.setdefault((placement.inputs, wants), split)
        rows = [(needs, wants, self.space.outcome(kind, needs, wants)) for needs, wants in found]
        return self._tabulated(self._add_variable(name, found.values()), rows)

    def _offered(self, name: Hashable, homes: list[Home], any_order: bool) -> Iterator[tuple[Split, dict[Any, Cut]]]:
        for split in self.offer(name, homes, any_order):
            if (cuts := cuts_of(split, self.step.mesh.shape)) is not None:
                yield split, cuts

    def _add_variable(self, name: Hashable, splits: Iterable[Split]) -> int:
        self.choices.append((name, list(splits)))
        return self.costs.add_variable(len(self.choices[-1][1]))

    def _follow(self, kind: Kind, lead: int, table: Table) -> Candidates:
        rows = []
        for layout in table.layouts:
            needs = _beside(kind, lead, layout)
            outcome = self.space.outcome(kind, needs)
            routes = outcome.strategy.plans if outcome.strategy else ()
            if tuple(route.src for route in routes) == needs:
                needs = tuple(r.src if i == lead or r.communicates else r.dst for i, r in enumerate(routes))
            rows.append((needs, (), outcome))
        return self._tabulated(table.variable, rows)

    def _tabulated(self, variable: int, rows: list[Any]) -> Candidates:
        needs, wants, outcomes = zip(*rows, strict=True)
        seconds = [sum(p.seconds for p in o.plans) + sum(map(self.step.hardware.seconds, o.work)) for o in outcomes]
        sides = (needs, [outcome.results for outcome in outcomes])
        given, made = (tuple(self.table(variable, column) for column in zip(*side, strict=True)) for side in sides)
        return Candidates(variable, given, made, wants, np.array(seconds))

    def _cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def table(self, variable: int, layouts: Any) -> Table:
        layouts = tuple(layouts)
        return self._cached((variable, layouts), lambda: Table(variable, layouts))


def _is_heavy(op: Any) -> bool:
    return TABLE.lookup(op).flops is not None or neutral_name(op) in ("embedding", "embedding_dense_backward")


def _beside(kind: Kind, lead: int, layout: Layout) -> tuple[Layout, ...]:
    """The operands' layouts with one given: those of its shape are alike, and the rest are whole."""
    operands = kind.call.operands
    return tuple(layout.with_dtype(o.dtype) if o.shape == layout.shape else o.layout for o in operands)
