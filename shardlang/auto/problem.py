"""A traced step as a choice for each of a few variables, with costs on variables and on pairs of them.

A variable is the layout of a parameter or an input, or the strategy of an op with a real choice. Any other
op follows one of its operands, so each tensor's layout is a table over one variable's choices. Ops at the
same place in repeated blocks share their variable.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from shardlang.auto.segments import Home, Split, cuts_of, every_split
from shardlang.auto.solver import Costs
from shardlang.auto.space import Freedom, Kind, Space, job_of
from shardlang.auto.step import neutral_name
from shardlang.core.cuts import Cut, whole
from shardlang.core.layout import Layout
from shardlang.graph.evaluator import OpLayouts
from shardlang.graph.program import Apply, Value
from shardlang.jit.simplify import kept_term
from shardlang.rules.schemas import is_view, written_names
from shardlang.rules.strategy import operand_layouts, place
from shardlang.rules.table import TABLE
from shardlang.spmd.derived import Gradient
from shardlang.spmd.work import Work
from shardlang.tensor.actions import JointCall

# The splits to offer a variable, given its name, its homes, and whether the axes in a home may come in any order.
Offer: TypeAlias = Callable[[Hashable, Sequence[Home], bool], Iterable[Split]]
_TIE_BREAK = 1e-3  # cutting a whole input is free, but one that arrives cut is better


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
    joints: tuple[JointCall | None, ...]
    unread: int = 0  # how many of its first operands it leaves where they are, as it has them from its forward op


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

    def of_gradient(self, op: Apply, forward: Candidates, work: Gradient) -> Candidates:
        """The backward op of a per-shard op is placed as that was."""

        def make() -> Candidates:
            rows = []
            tables = (*forward.needs, *(forward.gives[i] for i in work.given), forward.gives[-1])
            for layouts in zip(*(table.layouts for table in tables), strict=True):
                needs = tuple(layout.reduced() for layout in layouts)
                rows.append((needs, (), self.space.outcome(self.space.kinds[op], needs)))
            return attrs.evolve(self._tabulated(forward.variable, rows), unread=work.unread)

        return self._cached((self.space.kinds[op], forward), make)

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
            if kind.binding.rule.exchanged:
                found.setdefault((operand_layouts(kind.binding, kind.call, cuts), ()), split)
                continue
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
        return Candidates(variable, given, made, wants, np.array(seconds), tuple(o.joint for o in outcomes))

    def _cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def table(self, variable: int, layouts: Any) -> Table:
        layouts = tuple(layouts)
        return self._cached((variable, layouts), lambda: Table(variable, layouts))


def _is_heavy(op: Any) -> bool:
    return TABLE.lookup(op).is_product or neutral_name(op) in ("embedding", "embedding_dense_backward")


def _beside(kind: Kind, lead: int, layout: Layout) -> tuple[Layout, ...]:
    """The operands' layouts with one given: those of its shape are alike, and the rest are whole."""
    operands = kind.call.operands
    return tuple(layout.with_dtype(o.dtype) if o.shape == layout.shape else o.layout for o in operands)


class Problem:
    """Each variable chooses among the splits that `offer` gives it: by default, all that there are."""

    def __init__(self, space: Space, offer: Offer | None = None) -> None:
        self.space, self.step, self.costs = space, space.step, Costs()
        self._tables: dict[Value, Table] = {}
        self._candidates: dict[Apply, Candidates] = {}
        self._chosen_for: dict[Work, Candidates] = {}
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
            self.costs.memory[self._tables[value].variable] += space.saved_share * self._tables[value].nbytes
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
            if candidates.unread:
                continue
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
        found = self._candidates[op] = self._like_forward(op) or self._variables.of_op(op, given)
        if (job := job_of(op)) and _is_heavy(op.op):
            self._chosen_for[job.work] = found
        self._tables.update(zip(op.makes, found.gives, strict=False))
        moved = list(zip(given, found.needs, strict=True))[found.unread :]
        for edge in {(have, need, False): None for have, need in moved if have}:
            self._edges[edge] += 1

    def _like_forward(self, op: Apply) -> Candidates | None:
        """Those of `op`, if it differentiates a per-shard op that chooses its strategy."""
        job = job_of(op)
        if job is None or not isinstance(job.work, Gradient):
            return None
        forward = self._chosen_for.get(job.work.inner)
        if forward is None:
            return None
        found = self._variables.of_gradient(op, forward, job.work)
        # Only its backward op shows what the forward op keeps.
        kept = np.array([joint.kept_bytes() if joint else 0 for joint in forward.joints])
        self.costs.memory[forward.variable] += self.space.saved_share * kept
        return found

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
