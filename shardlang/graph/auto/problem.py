"""A traced step as a choice for each of a few variables, with costs on variables and on pairs of them.

A variable is the layout of a parameter or an input, or the strategy of an op with a real choice. Any other
op follows one of its operands, so each tensor's layout is a table over one variable's choices. Ops at the
same place in repeated blocks share their variable.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from torch import fx

from shardlang.core.cuts import whole
from shardlang.core.layout import Layout
from shardlang.graph.auto.naming import node_names, starred
from shardlang.graph.auto.slots import Slot, Slots, Use, splits
from shardlang.graph.auto.solver import Costs
from shardlang.graph.auto.step import Step, streaming_seconds
from shardlang.graph.costs import PRODUCTS, neutral_name
from shardlang.graph.jit.lowering import Choice, filled
from shardlang.graph.jit.simplify import kept_term, zeros
from shardlang.graph.jit.tracing import operands_of, other_arguments
from shardlang.graph.trial import Outcome, trial
from shardlang.plans.planner import plan
from shardlang.rules.binding import Binding
from shardlang.rules.call import Call
from shardlang.rules.lookup import is_view, written_names
from shardlang.rules.placement import place
from shardlang.runtime.transport import DRY
from shardlang.tensor.decide import binding_of
from shardlang.tensor.held import Form, form_of

_TIE_BREAK = 1e-3  # cutting a whole input is free, but one that arrives cut is better
_FEW_OPS = 150  # in so small a graph, each layer may as well choose for itself
_HEAVY: tuple[str, ...] = (*PRODUCTS, "attention", "attention_backward", "convolution", "convolution_backward")
_HEAVY += ("embedding", "embedding_dense_backward")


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


class _Kind(NamedTuple):
    """What the calls of one op with the same arguments and shapes have in common."""

    call: Call
    binding: Binding | None
    backward: bool


@attrs.frozen(eq=False)
class _Way:
    """How an op runs under each choice of a variable."""

    variable: int
    needs: tuple[Table, ...]
    gives: tuple[Table, ...]
    wants: tuple[tuple[Layout, ...], ...]
    seconds: np.ndarray


class Problem:
    def __init__(self, step: Step, pinned: Mapping[fx.Node, Layout]) -> None:
        self.step, self.costs = step, Costs()
        self._tables: dict[fx.Node, Table] = {}
        self._ways: dict[fx.Node, _Way] = {}
        self._memo: dict[Hashable, Any] = {}
        self._edges: collections.Counter[tuple[Table, Table, bool]] = collections.Counter()
        traced = step.trace
        first = min(traced.tangents, default=None)
        self._zero = zeros(traced, traced.tangents.keys() - {first})
        self._nodes = [n for n in traced.graph.nodes if n.op == "call_function" and n not in self._zero]
        names = node_names(traced) | {node: node.meta["name"] for node in traced.inputs}
        self._classes = {node: starred(name) for node, name in names.items()} if len(names) > _FEW_OPS else names
        self._kinds = {n: self._kind(n) for n in self._nodes if n in self._classes and _is_sharded(n)}
        self._slots = self._find_slots()
        for node in traced.inputs:
            self._add_input(node, pinned.get(node))
        for node in self._nodes:
            if node.meta["backward"] and first is not None and traced.tangents[first] not in self._tables:
                self._add_outputs(first)
            self._add_op(node)
        if first is None or traced.tangents[first] not in self._tables:
            self._add_outputs(first)
        self._add_gradients()
        self._add_saved()
        for (source, target, streaming), count in self._edges.items():
            self.costs.add_pair(source.variable, target.variable, count * _move_seconds(source, target, streaming))

    def layouts(self, chosen: Sequence[int]) -> dict[fx.Node, Layout]:
        return {node: _at(self._tables[node], chosen) for node in self.step.trace.inputs if node in self._tables}

    def choices(self, chosen: Sequence[int]) -> dict[fx.Node, Choice]:
        """The ops that propagation alone would run in another way."""
        found = {}
        for node, way in self._ways.items():
            kind, wants = self._kinds[node], way.wants[chosen[way.variable]]
            needs = tuple(_at(table, chosen) for table in way.needs)
            given = tuple(
                _at(self._tables[o], chosen) if o in self._tables else n.gathered()
                for o, n in zip(operands_of(node), needs, strict=True)
            )
            eager = self._trial(kind, given, ()).strategy if given != needs else None
            if wants or (given != needs and (eager is None or tuple(p.dst for p in eager.plans) != needs)):
                found[node] = Choice(needs, wants)
        return found

    def _cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def _table(self, variable: int, layouts: Any) -> Table:
        layouts = tuple(layouts)
        return self._cached((variable, layouts), lambda: Table(variable, layouts))

    def _kind(self, node: fx.Node) -> _Kind:
        def form(source: fx.Node) -> Form:
            like = source.meta["like"]
            return form_of(Layout.whole(like.shape, self.step.mesh, like.dtype), like.stride, like.device, DRY)

        def make() -> _Kind:
            call = Call(node.target, filled(node.args, form), filled(node.kwargs, form))
            return _Kind(call, binding_of(call), node.meta["backward"])

        others = other_arguments(node)
        return self._cached((node.target, others, node.meta["backward"], *map(form, operands_of(node))), make)

    def _name(self, node: Any) -> Hashable:
        """The same for the tensors at one place in repeated blocks."""
        if node.target is operator.getitem:
            return self._name(node.args[0]), node.args[1]
        return self._classes.get(node, node), getattr(node.meta.get("like"), "shape", None)

    def _use(self, node: fx.Node) -> Use:
        binding, seeds = (
            self._kinds[node].binding,
            neutral_name(node.target) in ("attention", "_softmax", "_safe_softmax"),
        )
        assert binding is not None
        return Use(binding, tuple(map(self._name, operands_of(node) + node.meta["results"])), seeds)

    def _find_slots(self) -> Slots:
        uses = dict.fromkeys(self._use(node) for node, kind in self._kinds.items() if kind.binding)
        return Slots(uses, [(self._name(node), node.meta["like"].shape) for node in self.step.inputs.values()])

    def _add_input(self, node: fx.Node, pinned: Layout | None) -> None:
        like, free = node.meta["like"], node.meta["parameter"] or node in self.step.inputs.values()
        if not isinstance(like, Form):
            return

        def make() -> Table:
            layouts = [pinned or like.layout]
            if free and pinned is None:
                slots = [
                    self._slots.of_dimension(self._name(node), d) | {Slot(1, n, 1)} for d, n in enumerate(like.shape)
                ]
                homes = [(dim, slot) for dim, found in enumerate(slots) for slot in sorted(found)]
                ways = splits(homes, self.step.mesh.shape, any_order=True)
                cuts = ([way.get(d, whole(n)) for d, n in enumerate(like.shape)] for way in ways)
                layouts = list(dict.fromkeys(map(like.layout.with_cuts, cuts)))
            return self._table(self.costs.add_variable(len(layouts)), layouts)

        table = self._tables[node] = self._cached((self._name(node), pinned, like, free), make)
        self.costs.memory[table.variable] += [self.step.state_bytes(node, layout) for layout in table.layouts]
        self.costs.seconds[table.variable] += _TIE_BREAK * table.nbytes / self.step.hardware.bandwidth
        if node in self.step.trained:
            self.costs.seconds[table.variable] += self.step.hardware.update_seconds(1) * table.nbytes

    def _add_op(self, node: fx.Node) -> None:
        if (term := kept_term(node, self._zero)) in self._tables:
            self._tables[node] = self._tables[term]
            return
        given = [self._tables.get(operand) for operand in operands_of(node)]
        if node not in self._kinds or not any(given):
            return
        way = self._ways[node] = self._way(node, given)
        self.costs.seconds[way.variable] += way.seconds
        self._tables.update(zip(node.meta["results"], way.gives, strict=False))
        self._edges.update({(have, need, False): 1 for have, need in zip(given, way.needs, strict=True) if have})
        if not is_view(node.target):
            self.costs.add_working_set(way.variable, sum(table.nbytes for table in way.needs + way.gives))

    def _way(self, node: fx.Node, given: list[Table | None]) -> _Way:
        kind, name = self._kinds[node], neutral_name(node.target)
        operands = kind.call.operands

        def weight(i: int) -> tuple:
            """An op follows its largest operand that has a layout of its own."""
            table, operand = given[i], operands[i]
            flows = name == "add" and kind.backward and table is not None and table.pending
            size = np.prod([n for n, step in zip(operand.shape, operand.stride, strict=True) if step])
            return table is not None, size, flows, table and not table.pending, table and table.variety, -i

        lead = 0 if written_names(node.target) and given[0] else max(range(len(given)), key=weight)
        table = given[lead]
        assert table is not None
        if (
            kind.binding
            and not written_names(node.target)
            and operands[lead].ndim
            and self._has_a_choice(node, lead, given)
        ):
            return self._cached((self._name(node), kind.call), lambda: self._decide(node))
        return self._cached((kind.call, lead, table), lambda: self._follow(kind, lead, table))

    def _has_a_choice(self, node: fx.Node, lead: int, given: list[Any]) -> bool:
        """Heavy ops choose; so do those that finish a reduction, and views that several ops would each move."""
        kind, name = self._kinds[node], neutral_name(node.target)
        if name in _HEAVY:
            return True
        if is_view(node.target):
            users = [
                user
                for user in node.users
                if user.meta["backward"] == kind.backward and user.target is not operator.getitem
            ]
            return len(users) > 1 and any(neutral_name(user.target) in _HEAVY for user in users)
        if name == "add":
            return not kind.backward and any(table and table.pending for table in given)
        waiting = next((layout for layout in given[lead].layouts if layout.pending), None)
        return waiting is not None and bool(self._trial(kind, _beside(kind, lead, waiting), ()).plans)

    def _decide(self, node: fx.Node) -> _Way:
        kind, use = self._kinds[node], self._use(node)
        binding, slots = use.binding, self._slots.of_indices(use)
        homes = [(i, slot) for i in binding.free for slot in sorted(slots[i]) or [Slot(1, binding.sizes[i], 1)]]
        rows = {}
        for cuts in splits(homes, self.step.mesh.shape):
            placement = next(place(binding, kind.call, cuts))  # type: ignore[arg-type]
            wants = () if cuts.keys() <= binding.read else placement.outputs
            rows[placement.inputs, wants] = self._trial(kind, placement.inputs, wants)
        return self._tabulated(self.costs.add_variable(len(rows)), [(*key, outcome) for key, outcome in rows.items()])

    def _follow(self, kind: _Kind, lead: int, table: Table) -> _Way:
        rows = []
        for layout in table.layouts:
            needs = _beside(kind, lead, layout)
            outcome = self._trial(kind, needs, ())
            routes = outcome.strategy.plans if outcome.strategy else ()
            if tuple(route.src for route in routes) == needs:
                needs = tuple(r.src if i == lead or r.communicates else r.dst for i, r in enumerate(routes))
            rows.append((needs, (), outcome))
        return self._tabulated(table.variable, rows)

    def _trial(self, kind: _Kind, layouts: tuple[Layout, ...], wants: tuple[Layout, ...]) -> Outcome:
        return self._cached((kind.call, layouts, wants), lambda: trial(kind.call, layouts, wants, kind.backward))

    def _tabulated(self, variable: int, rows: list[Any]) -> _Way:
        needs, wants, outcomes = zip(*rows, strict=True)
        seconds = [sum(p.seconds for p in o.plans) + sum(map(self.step.hardware.seconds, o.work)) for o in outcomes]
        sides = (needs, [outcome.results for outcome in outcomes])
        given, made = (tuple(self._table(variable, column) for column in zip(*side, strict=True)) for side in sides)
        return _Way(variable, given, made, wants, np.array(seconds))

    def _add_outputs(self, first: int | None) -> None:
        """A result is pinned, or else its reduction is paid for. Its gradient arrives in that layout."""
        traced = self.step.trace
        for i, node in enumerate(traced.outputs):
            if table := self._tables.get(node):
                final = self._table(table.variable, (traced.pinned.get(i) or x.reduced() for x in table.layouts))
                self._edges[table, final, i not in traced.pinned] += 1
                if i == first:
                    self._tables[traced.tangents[i]] = final

    def _add_gradients(self) -> None:
        for i, node in self.step.trace.grads.items():
            if node in self._tables and (target := self._tables.get(self.step.trace.inputs[i])):
                self._edges[self._tables[node], target, True] += 1

    def _add_saved(self) -> None:
        """The memory of what backward reads of forward, and of the results. A view counts as its base."""
        traced = self.step.trace
        read = [source for node in traced.nodes(backward=True) for source in node.all_input_nodes]
        bases = set()
        for node in (n for n in read + traced.outputs if n.op == "call_function" and not n.meta["backward"]):
            while _shares_memory(op := node.all_input_nodes[0] if node.target is operator.getitem else node):
                if op in self._ways and self._ways[op].needs[0] is not self._tables.get(operands_of(op)[0]):
                    break  # it may be a view of a moved copy
                node = operands_of(op)[0]
            bases.add(node)
        for node in bases & self._tables.keys() - set(traced.inputs):
            self.costs.memory[self._tables[node].variable] += self._tables[node].nbytes


def _shares_memory(node: Any) -> bool:
    return is_view(node.target) or (len(written_names(node.target)) == 1 and "like" in node.meta)


def _is_sharded(node: fx.Node) -> bool:
    results = node.meta["results"]
    return (
        bool(results)
        and all(isinstance(result.meta["like"], Form) for result in results)
        and bool(node.all_input_nodes)
    )


def _at(table: Table, chosen: Sequence[int]) -> Layout:
    return table.layouts[chosen[table.variable]]


def _beside(kind: _Kind, lead: int, layout: Layout) -> tuple[Layout, ...]:
    """The operands' layouts with one given: those of its shape are alike, and the rest are whole."""
    operands = kind.call.operands
    return tuple(layout.with_dtype(o.dtype) if o.shape == layout.shape else o.layout for o in operands)


def _move_seconds(source: Table, target: Table, streaming: bool) -> np.ndarray:
    """For each pair of choices; within one variable, for each choice."""

    def seconds(have: Layout, need: Layout) -> float:
        return 0.0 if have is need else streaming_seconds(plan(have, need)) if streaming else plan(have, need).seconds

    if source.variable == target.variable:
        return np.array(list(map(seconds, source.layouts, target.layouts)))
    known = {(a, b): seconds(a, b) for a in set(source.layouts) for b in set(target.layouts)}
    return np.array([[known[a, b] for b in target.layouts] for a in source.layouts])
