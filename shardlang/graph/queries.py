"""`propagate` and `strategies`: what an op would do with given layouts, found by running it without data."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core import cuts as cutting
from shardlang.core.cuts import Cut, Factor, axes_of
from shardlang.core.errors import FallbackWarning, ShardingError
from shardlang.core.layout import Layout
from shardlang.graph.recording import Recorder
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan
from shardlang.rules.binding import Binding
from shardlang.rules.call import Call, leaves_of, substitute
from shardlang.rules.schemas import functional_twin
from shardlang.rules.strategy import Hints, Placement, Strategy, hints_from, open_indices, place, placed
from shardlang.tensor import observers
from shardlang.tensor.abstract import without_data
from shardlang.tensor.decide import describe
from shardlang.tensor.factories import abstract
from shardlang.tensor.sharded import ShardedTensor


def propagate(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Strategy:
    """The strategy that eager execution takes for `op`, with a `Layout` in place of each tensor."""
    query = _Query(op, args, kwargs)
    run = query.run(query.given)
    if run.single:
        return run.as_called(run.graph.nodes[0].strategy)
    if not run.exact:
        same = (s for s in _composite(query) if s.results == run.results)
        return next(same, query.strategy(query.given, run))
    return query.strategy(query.given, run)


def strategies(op: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Strategy]:
    """Every valid strategy for `op`, cheapest first, with a `Layout` in place of each tensor."""
    query = _Query(op, args, kwargs)
    run = query.run(query.given)
    placement = run.graph.nodes[0].strategy.placement if run.single else None
    if placement is None:
        return _composite(query)
    call = run.calls[0][0]
    in_place = bool(functional_twin(call.op))
    return list(dict.fromkeys(map(run.as_called, _ranked(placement.binding, call, in_place=in_place))))


class _QueryRun(Recorder):
    """One call of the op, on tensors without data."""

    def __init__(self, inputs: list[ShardedTensor]) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs: list[ShardedTensor] = []
        self.calls: list[tuple[Call, list[Any], list[Any]]] = []
        self.plans: list[Plan] = []

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        outermost, result = self._open is None, super().call(op, args, kwargs, proceed)
        tensors = leaves_of((args, kwargs), torch.Tensor)
        if outermost and any(isinstance(t, ShardedTensor) for t in tensors):
            call = describe(op, args, kwargs, [getattr(t, "_local", t) for t in tensors])
            self.calls.append((call, tensors, leaves_of(result, ShardedTensor)))
        return result

    def moving(self, plan: Plan, explicit: bool) -> None:
        super().moving(plan, explicit)
        self.plans.append(plan)

    @property
    def results(self) -> tuple[Layout, ...]:
        return tuple(output.sharding for output in self.outputs)

    @property
    def exact(self) -> bool:
        """Whether the inputs were in place: nothing was gathered, exchanged or cut."""
        return not any(p.moves or p.src.cuts != p.dst.cuts for p in self.plans)

    @property
    def single(self) -> bool:
        """Whether the op was one dispatched op, on just these tensors."""
        if len(self.calls) != 1 or len(self.graph.nodes) != 1:
            return False
        _, operands, results = self.calls[0]
        placed = len(self.graph.nodes[0].strategy.plans) == len(operands)
        return (
            placed
            and {*map(id, self.inputs)} <= {*map(id, operands)}
            and {*map(id, self.outputs)} <= {*map(id, results)}
        )

    def as_called(self, strategy: Strategy) -> Strategy:
        """A strategy of the one dispatched op, in terms of the function's own arguments and results."""
        operands, results = (list(map(id, tensors)) for tensors in self.calls[0][1:])
        plans = tuple(strategy.plans[operands.index(id(tensor))] for tensor in self.inputs)
        return Strategy(plans, tuple(strategy.results[results.index(id(t))] for t in self.outputs), strategy.placement)


@attrs.define
class _Query:
    op: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    given: list[Layout] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.args, self.kwargs = substitute((self.args, self.kwargs), ShardedTensor, lambda t: t.sharding)
        self.given = leaves_of((self.args, self.kwargs), Layout)
        if not callable(self.op) or not self.given:
            raise TypeError("pass an op and its arguments, with a Layout for each tensor: (torch.mm, a, b)")

    def run(self, layouts: Sequence[Layout]) -> _QueryRun:
        run = _QueryRun([abstract(layout) for layout in layouts])
        tensors = iter(run.inputs)
        args, kwargs = substitute((self.args, self.kwargs), Layout, lambda _: next(tensors))
        with without_data(run), warnings.catch_warnings(action="ignore", category=FallbackWarning):
            try:
                result = self.op(*args, **kwargs)
            except (RuntimeError, IndexError, AssertionError) as error:
                shapes = ", ".join(str(layout.shape) for layout in layouts)
                raise ShardingError(
                    f"{getattr(self.op, '__name__', self.op)} cannot take shapes {shapes}: {error}"
                ) from error
        run.outputs = [leaf for leaf in _torch.tree_leaves(result) if isinstance(leaf, ShardedTensor)]
        return run

    def strategy(self, layouts: Sequence[Layout], run: _QueryRun) -> Strategy:
        return Strategy(tuple(map(plan, self.given, layouts)), run.results)


def _ranked(binding: Binding, call: Call, in_place: bool = False) -> list[Strategy]:
    """Every strategy of `call`, by the time that its operands take to move, in the same order on every rank."""
    given = [operand.layout for operand in call.operands]
    used = {axis for layout in given for axis in layout.split_axes}
    found: dict[tuple, tuple[tuple, Strategy]] = {}
    anchor = binding.rule.anchor
    for placement in _placements(binding, call, hints_from(binding, binding.inputs, given)):
        inputs, outputs = placement.inputs, placement.outputs
        if (in_place and inputs[0] != outputs[0]) or (anchor is not None and inputs[anchor] != given[anchor]):
            continue
        strategy = placed(call, placement, used, outputs)
        back = [plan(inputs[0], given[0])] if in_place else []
        order = (
            sum(p.seconds for p in (*strategy.plans, *back)),
            sum(p.src != p.dst for p in back),
            sum(p.src != p.dst for p in strategy.plans),
            sum(bool(out.pending) for out in outputs),
            len(set(placement.axes) - used),
            -len(placement.axes),
        )
        found.setdefault((inputs, outputs), (order, strategy))
    return [strategy for _, strategy in sorted(found.values(), key=lambda pair: pair[0])]


def _placements(binding: Binding, call: Call, hints: Hints) -> Iterator[Placement]:
    """Every placement. Factored cuts come only from `hints`."""
    mesh = call.operands[0].layout.mesh
    hinted = {index: {axis for cut in hints.get(index, ()) for axis in axes_of(cut)} for index in binding.free}
    fresh = open_indices(binding)
    homes = [[None, *(i for i in binding.free if i in fresh or axis in hinted[i])] for axis in range(mesh.ndim)]
    for choice in itertools.product(*homes):
        split = [index for index in binding.free if index in choice]
        options = [
            _cuts(
                tuple(a for a, home in enumerate(choice) if home == i),
                binding.sizes[i],
                hints.get(i, []),
                i in fresh,
                mesh.shape,
            )
            for i in split
        ]
        for cuts in itertools.product(*options):
            yield from place(binding, call, dict(zip(split, cuts, strict=True)))


def _cuts(axes: tuple[int, ...], size: int, hints: list[Cut], plain: bool, grid: tuple[int, ...]) -> list[Cut]:
    """The cuts of one index over exactly `axes`."""
    found = [
        cutting.without(cut, set(axes_of(cut)) - set(axes), grid) for cut in hints if set(axes) <= set(axes_of(cut))
    ]
    if plain:
        found += [(Factor(size, order),) for order in itertools.permutations(axes)]
    return list(dict.fromkeys(found))


def _composite(query: _Query) -> list[Strategy]:
    """The strategies of a function made of several ops: the input layouts under which all are in place."""
    found = {}
    for layouts in itertools.chain([query.given], _candidates(query)):
        if tuple(layouts) not in found and (run := query.run(layouts)).exact:
            found[tuple(layouts)] = query.strategy(layouts, run)

    def order(s: Strategy) -> tuple:
        changed, splits = sum(p.src != p.dst for p in s.plans), sum(len(p.dst.split_axes) for p in s.plans)
        return s.seconds, changed, sum(bool(result.pending) for result in s.results), splits

    return sorted(found.values(), key=order)


def _candidates(query: _Query) -> Iterator[list[Layout]]:
    """Each mesh axis takes one of the ways to split the inputs that works for a single axis."""
    mesh = query.given[0].mesh

    def layouts(splits: dict[int, tuple[int | None, ...]]) -> list[Layout]:
        return [
            Layout.of(
                [(Factor(n, tuple(a for a in splits if splits[a][i] == d)),) for d, n in enumerate(g.shape)],
                mesh,
                g.dtype,
            )
            for i, g in enumerate(query.given)
        ]

    widest = max(range(mesh.ndim), key=mesh.shape.__getitem__)
    choices = itertools.product(*([None, *range(layout.ndim)] for layout in query.given))
    works = [split for split in choices if query.run(layouts({widest: split})).exact]
    for chosen in itertools.product(works, repeat=mesh.ndim):
        groups = [[a for a in range(mesh.ndim) if chosen[a] == split] for split in dict.fromkeys(chosen)]
        for orders in itertools.product(*map(itertools.permutations, groups)):
            yield layouts({axis: chosen[axis] for order in orders for axis in order})
