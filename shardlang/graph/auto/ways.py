"""The variables of the search, and how each op runs under their choices.

A variable is the layout of a parameter or an input, or the strategy of an op with a real choice. Any other
op follows one of its operands, so each tensor's layout is a table over one variable's choices. Ops at the
same place in repeated blocks share their variable.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from torch import fx

from shardlang.core.cuts import whole
from shardlang.core.layout import Layout
from shardlang.graph.auto.naming import node_names, starred
from shardlang.graph.auto.slots import Slot, Slots, Use, splits
from shardlang.graph.auto.solver import Costs
from shardlang.graph.auto.step import Step
from shardlang.graph.jit.traces import filled, operands_of, other_arguments
from shardlang.graph.trial import Outcome, trial
from shardlang.rules.binding import Binding
from shardlang.rules.call import Call
from shardlang.rules.costs import PRODUCTS, neutral_name
from shardlang.rules.lookup import is_view, written_names
from shardlang.rules.placement import place
from shardlang.runtime.transport import DRY
from shardlang.tensor.decide import binding_of
from shardlang.tensor.held import Form, form_of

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
class Way:
    """How an op runs under each choice of a variable."""

    variable: int
    needs: tuple[Table, ...]
    gives: tuple[Table, ...]
    wants: tuple[tuple[Layout, ...], ...]
    seconds: np.ndarray


class Ways:
    """Makes the tables of a step's tensors and ops. A new variable is added to `costs`."""

    def __init__(self, step: Step, nodes: Sequence[fx.Node], costs: Costs) -> None:
        self.step, self.costs, traced = step, costs, step.trace
        self._memo: dict[Hashable, Any] = {}
        names = node_names(traced) | {node: node.meta["name"] for node in traced.inputs}
        self._classes = {node: starred(name) for node, name in names.items()} if len(names) > _FEW_OPS else names
        self.kinds = {n: self._kind(n) for n in nodes if n in self._classes and _is_sharded(n)}
        self._slots = self._find_slots()

    def of_input(self, node: fx.Node, pinned: Layout | None) -> Table:
        """A parameter or an argument is free to choose, unless it is pinned."""
        like, free = node.meta["like"], node.meta["parameter"] or node in self.step.inputs.values()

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
            return self.table(self.costs.add_variable(len(layouts)), layouts)

        return self._cached((self._name(node), pinned, like, free), make)

    def of_op(self, node: fx.Node, given: list[Table | None]) -> Way:
        kind, name = self.kinds[node], neutral_name(node.target)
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
        kind, name = self.kinds[node], neutral_name(node.target)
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
        return waiting is not None and bool(self.trial(kind, _beside(kind, lead, waiting), ()).plans)

    def _decide(self, node: fx.Node) -> Way:
        kind, use = self.kinds[node], self._use(node)
        binding, slots = use.binding, self._slots.of_indices(use)
        homes = [(i, slot) for i in binding.free for slot in sorted(slots[i]) or [Slot(1, binding.sizes[i], 1)]]
        rows = {}
        for cuts in splits(homes, self.step.mesh.shape):
            placement = next(place(binding, kind.call, cuts))  # type: ignore[arg-type]
            wants = () if cuts.keys() <= binding.read else placement.outputs
            rows[placement.inputs, wants] = self.trial(kind, placement.inputs, wants)
        return self._tabulated(self.costs.add_variable(len(rows)), [(*key, outcome) for key, outcome in rows.items()])

    def _follow(self, kind: _Kind, lead: int, table: Table) -> Way:
        rows = []
        for layout in table.layouts:
            needs = _beside(kind, lead, layout)
            outcome = self.trial(kind, needs, ())
            routes = outcome.strategy.plans if outcome.strategy else ()
            if tuple(route.src for route in routes) == needs:
                needs = tuple(r.src if i == lead or r.communicates else r.dst for i, r in enumerate(routes))
            rows.append((needs, (), outcome))
        return self._tabulated(table.variable, rows)

    def trial(self, kind: _Kind, layouts: tuple[Layout, ...], wants: tuple[Layout, ...]) -> Outcome:
        return self._cached((kind.call, layouts, wants), lambda: trial(kind.call, layouts, wants, kind.backward))

    def _tabulated(self, variable: int, rows: list[Any]) -> Way:
        needs, wants, outcomes = zip(*rows, strict=True)
        seconds = [sum(p.seconds for p in o.plans) + sum(map(self.step.hardware.seconds, o.work)) for o in outcomes]
        sides = (needs, [outcome.results for outcome in outcomes])
        given, made = (tuple(self.table(variable, column) for column in zip(*side, strict=True)) for side in sides)
        return Way(variable, given, made, wants, np.array(seconds))

    def _cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def table(self, variable: int, layouts: Any) -> Table:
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
        binding = self.kinds[node].binding
        seeds = neutral_name(node.target) in ("attention", "_softmax", "_safe_softmax")
        assert binding is not None
        return Use(binding, tuple(map(self._name, operands_of(node) + node.meta["results"])), seeds)

    def _find_slots(self) -> Slots:
        uses = dict.fromkeys(self._use(node) for node, kind in self.kinds.items() if kind.binding)
        return Slots(uses, [(self._name(node), node.meta["like"].shape) for node in self.step.inputs.values()])


def _is_sharded(node: fx.Node) -> bool:
    results = node.meta["results"]
    return (
        bool(results)
        and all(isinstance(result.meta["like"], Form) for result in results)
        and bool(node.all_input_nodes)
    )


def _beside(kind: _Kind, lead: int, layout: Layout) -> tuple[Layout, ...]:
    """The operands' layouts with one given: those of its shape are alike, and the rest are whole."""
    operands = kind.call.operands
    return tuple(layout.with_dtype(o.dtype) if o.shape == layout.shape else o.layout for o in operands)
