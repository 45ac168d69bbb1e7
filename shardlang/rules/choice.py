"""The strategy that an op takes. Each mesh axis is decided by itself: it splits one of the op's indices, or none.

1. An axis on which the operands agree is left alone.
2. Where a weight and an activation clash, the axis's role decides. On a storage axis the weight is gathered.
   On any other it stays, the activation is gathered, and the next pending sum is scattered back to its split.
3. Otherwise the cheapest round trip wins: operands in, local work, and the result reduced.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from shardlang import _torch
from shardlang.core.cuts import Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.plans.planner import plan
from shardlang.rules.binding import Binding, Dims
from shardlang.rules.call import Call, Operand, Result
from shardlang.rules.costs import USUAL_HARDWARE
from shardlang.rules.schemas import is_view
from shardlang.rules.strategy import (
    Placement,
    Strategy,
    cut_options,
    hints_from,
    index_cuts,
    open_indices,
    place,
    placed,
)
from shardlang.rules.table import TABLE
from shardlang.rules.traits import NO_TRAITS, Origin, Phase, Role, Traits

IndexByAxis: TypeAlias = tuple[str | None, ...]  # for each mesh axis, the index that it splits
Want: TypeAlias = Layout | Operand | None  # a result's layout, or the tensor whose gradient it is

# A weight's gather overlaps other work and an activation's move cannot, so that must be this many times cheaper.
MARGIN = 8
SMALL_WEIGHT = 16  # a weight this many times smaller than the result does not get to split it
LARGE_BYTES = 1 << 20


def choose(binding: Binding, call: Call, wants: Sequence[Want] = (), in_place: bool = False) -> Strategy:
    """`wants` are layouts that the results will be needed in. An op `in_place` writes to its first operand."""
    search = _Search(binding, call, wants, in_place)
    options = [search.options(axis) for axis in range(search.mesh.ndim)]
    indices = search.cheapest(options)
    best = search.placement(indices)
    if best is None:
        best = search.placement((None,) * len(indices))
    assert best is not None
    final = search.scattered_back(best)
    moving = search.moving_the_activation(indices)
    ends = search.wants or final
    if moving is not None and MARGIN * search.seconds(moving, ends) < search.seconds(best, ends):
        best, final = moving, moving.outputs if search.wants else final
    return placed(call, best, search.used, final, search.traits(best, final))


class _Side:
    """An operand or a wanted result, and the index that each of its mesh axes splits."""

    def __init__(self, binding: Binding, dims: Dims, layout: Layout, traits: Traits) -> None:
        self.layout, self.role, self.origin = layout, traits.role, traits.origin
        self.indices = {index for dim in dims for index in dim}
        cuts = index_cuts(binding, dims, layout) if layout.split_axes else {}
        self.splits = {axis: index for index, cut in cuts.items() if index in binding.free for axis in axes_of(cut)}
        # The axes that split it in a way that the op cannot use. A dimension of size 1 is merely sent.
        long = (cut for cut, size in zip(layout.cuts, layout.shape, strict=True) if size > 1)
        self.unusable = {axis for cut in long for axis in axes_of(cut)} - self.splits.keys()


class _Search:
    def __init__(self, binding: Binding, call: Call, wants: Sequence[Want], in_place: bool) -> None:
        self.binding, self.call, self.in_place = binding, call, in_place
        self.mesh = call.operands[0].layout.mesh
        operands = call.operands
        if binding.rule.lookup:
            operands = (operands[0], *map(_as_indices, operands[1:]))
        self.role: Role | None = next((o.traits.role for o in operands if o.traits.role), None)
        self.operands = [
            _Side(binding, dims, self._expected(operand), operand.traits)
            for dims, operand in zip(binding.inputs, operands, strict=True)
        ]
        self.wants = tuple(want.layout if isinstance(want, Operand) else want for want in wants)
        wanted = [(dims, want) for dims, want in zip(binding.outputs, wants, strict=False) if want]
        self.wanted = [
            _Side(binding, dims, *((want.layout, want.traits) if isinstance(want, Operand) else (want, NO_TRAITS)))
            for dims, want in wanted
        ]
        sides = self.operands + self.wanted
        self.weights = [side for side in sides if side.role]
        self.activations = [side for side in self.operands if not side.role]
        self.used = {axis for side in sides for axis in side.layout.split_axes}
        terms = [*binding.inputs, *(dims for dims, _ in wanted)]
        self.hints = hints_from(binding, terms, [side.layout for side in sides]) if self.used else {}
        self.stored: dict[int, str] = {}  # the storage axes over which a weight is gathered, with its own index
        self.kept: set[int] = set()  # the axes on which a weight stays, though an activation is split otherwise
        self._placements: dict[IndexByAxis, Placement | None] = {}

    def _expected(self, operand: Operand) -> Layout:
        """The operand's layout, or the split that it stands in for."""
        layout, origin = operand.layout, operand.traits.origin
        if origin and origin.axes <= set(layout.pending) and not self._flows(origin.axes):
            return origin.applied(layout) or layout
        if self.role and not operand.traits.role and operand.ndim and operand.stride[0] == 0 and layout.replicated:
            # One row that is expanded to the batch's size, such as default token types, belongs where the batch is.
            axes = tuple(axis for axis in range(self.mesh.ndim) if axis not in self.role.tensor)
            if self._result_bytes >= LARGE_BYTES and operand.shape[0] >= self.mesh.count(axes):
                return layout.with_cuts(((Factor(operand.shape[0], axes),), *layout.cuts[1:]))
        return layout

    def _flows(self, axes: Iterable[int]) -> bool:
        layouts = [operand.layout for operand in self.call.operands]
        return all(x.reduction in self.binding.rule.flows and set(axes) <= set(x.pending) for x in layouts)

    @functools.cached_property
    def _result_bytes(self) -> int:
        return sum(math.prod(result.shape) * result.dtype.itemsize for result in self.call.results)

    def options(self, axis: int) -> list[str | None]:
        """What `axis` may split. With one option, it is not priced."""
        if axis not in self.used:
            return [None]
        anchor, target = self.binding.rule.anchor, self.operands[0]
        if anchor is not None:
            return [self.operands[anchor].splits.get(axis)]
        if not (self.in_place and target.role) and (by_role := self._by_role(axis)):
            return by_role
        splits = _split_by(self.operands, axis)
        preferred = [side.splits.get(axis) for side in ([*self.wanted, target] if self.in_place else self.wanted)]
        must_move = [side for side in self.operands if axis in side.unusable]
        if must_move and not splits and all(side.role and axis in side.role.storage for side in must_move):
            return [None]
        if must_move or len(splits) > 1:
            return list(dict.fromkeys([*splits, *preferred, None, *open_indices(self.binding)]))
        return list(dict.fromkeys(splits + preferred)) or [None]

    def _by_role(self, axis: int) -> list[str | None] | None:
        by_activations = _split_by(self.activations, axis)
        weight = next((side for side in self.weights if axis in side.layout.split_axes), None)
        if weight is None or not self.activations:
            return self._without_a_split_weight(axis, by_activations)
        own = weight.splits.get(axis)
        assert weight.role is not None
        if axis not in weight.role.storage:
            if own is not None and set(by_activations) - {own}:
                self.kept.add(axis)
            return None if own is None else [own]
        if not by_activations:
            small = SMALL_WEIGHT * math.prod(weight.layout.shape) * weight.layout.dtype.itemsize <= self._result_bytes
            return [None] if small and not TABLE.lookup(self.call.op).is_product else None
        if by_activations == [own] or len(by_activations) > 1:
            return None
        if by_activations[0] in weight.indices and all(
            by_activations[0] in missing for missing in self.binding.missing
        ):
            return None  # they are summed over it, so the result could not keep the activation's split
        if own is not None:
            self.stored[axis] = own
        return [by_activations[0]]

    def _without_a_split_weight(self, axis: int, splits: list[str]) -> list[str | None] | None:
        """A weight's gradient is left pending. In a tensor-parallel block, an activation stays as the weight did."""
        if len(splits) == 1 and any(side.role for side in self.wanted):
            return [splits[0]]
        inside = _split_by([side for side in self.activations if side.origin and axis in side.origin.axes], axis)
        others = [side for side in self.activations if side.splits.get(axis) not in (None, *inside)]
        if len(inside) == 1 and others and not any(inside[0] in side.indices for side in others):
            self.kept.add(axis)
            return [inside[0]]
        return None

    def cheapest(self, options: list[list[str | None]]) -> IndexByAxis:
        """Start from the best way to leave one operand where it is, and improve one axis at a time."""
        if all(len(choices) == 1 for choices in options):
            return tuple(choices[0] for choices in options)
        starts = [
            tuple(side.splits[a] if side.splits.get(a, "") in c else c[0] for a, c in enumerate(options))
            for side in self.operands + self.wanted
        ]
        gathered = tuple(None if None in choices else choices[0] for choices in options)
        order = functools.cache(lambda indices: self._order(self.placement(indices)))
        best = min([*starts, gathered], key=order)
        for axis, choices in enumerate(options):
            best = min([best, *((*best[:axis], choice, *best[axis + 1 :]) for choice in choices)], key=order)
        return best

    def placement(self, indices: IndexByAxis) -> Placement | None:
        """The cheapest placement in which the axes split these indices; None if the op allows none."""
        if indices not in self._placements:
            split = [index for index in self.binding.free if index in indices]
            axes = [tuple(axis for axis, choice in enumerate(indices) if choice == index) for index in split]
            cuts = [cut_options(self.binding, *pair, self.hints, self.mesh) for pair in zip(split, axes, strict=True)]
            ways = (place(self.binding, self.call, dict(zip(split, c, strict=True))) for c in itertools.product(*cuts))
            found = [first for way in ways if (first := next(filter(self._is_allowed, way), None))]
            self._placements[indices] = found[0] if len(found) == 1 else min(found, key=self._order, default=None)
        return self._placements[indices]

    def _is_allowed(self, placement: Placement) -> bool:
        anchor = self.binding.rule.anchor
        if anchor is not None and placement.inputs[anchor] != self.call.operands[anchor].layout:
            return False
        return not self.in_place or placement.inputs[0] == placement.outputs[0]

    def seconds(self, placement: Placement, ends: Sequence[Layout | None]) -> float:
        """The round trip. A result with no layout to end in is reduced, unless it came pending."""
        given = [operand.layout for operand in self.call.operands]
        total = sum(plan(old, new).seconds for old, new in zip(given, placement.inputs, strict=True))
        for result, end in itertools.zip_longest(placement.outputs, [given[0]] if self.in_place else ends):
            total += plan(result, end or result.with_pending(placement.inputs[0].pending, result.reduction)).seconds
        if not is_view(self.call.op):
            total += USUAL_HARDWARE.seconds(TABLE.lookup(self.call.op).work(placement.inputs + placement.outputs))
        return total

    def _order(self, placement: Placement | None) -> tuple:
        if placement is None:
            return (math.inf,)
        return (
            self.seconds(placement, self.wants),
            sum(want not in (None, result) for want, result in zip(self.wants, placement.outputs, strict=False)),
            sum(o.layout != new for o, new in zip(self.call.operands, placement.inputs, strict=True)),
            -len(placement.axes),
        )

    @functools.cached_property
    def _may_move_results(self) -> bool:
        """Whether the op makes one new tensor of a known shape."""
        known = isinstance(self.call.op, _torch.OpOverload) and isinstance(self.call.returned, Result)
        return known and not (self.in_place or is_view(self.call.op) or self.binding.rule.via)

    def moving_the_activation(self, indices: IndexByAxis) -> Placement | None:
        """The other way over storage axes, which is open to a lookup in a table and to a pass without gradients."""
        if not self.stored or not self._may_move_results:
            return None
        in_training = self.binding.rule.lookup and not any(side.role.tied for side in self.wanted if side.role)
        if not (in_training or self.call.phase is Phase.INFERENCE):
            return None
        return self.placement(tuple(self.stored.get(axis, choice) for axis, choice in enumerate(indices)))

    def scattered_back(self, placement: Placement) -> tuple[Layout, ...]:
        """The results' layouts. In backward a sum stays pending for now, as more terms tend to join it."""
        if self.role:
            origin = None if self.call.phase is Phase.BACKWARD else self._origin(placement)
        else:
            origin = self._rows_read()
        if not self._may_move_results:
            return placement.outputs
        (result,) = placement.outputs
        if origin is None:
            return (self._looked_up(result),)
        return ((origin.applied(result) if origin.axes <= set(result.pending) else None) or result,)

    def _looked_up(self, result: Layout) -> Layout:
        """A tensor-parallel embedding finishes its sum at once. Else each view of it, or write to it, would do so."""
        if not self.role or not self.binding.rule.lookup or self.call.phase is Phase.BACKWARD or not self.activations:
            return result
        return result.with_pending(set(result.pending) - self.role.tensor, result.reduction)

    def _rows_read(self) -> Origin | None:
        """A lookup of as many rows as a split activation has, such as `mask[arange(batch)]`, returns to its split."""
        source = self.call.operands[0].layout
        if not self.binding.rule.lookup or self.binding.makes_dimensions or not source.ndim:
            return None
        axes = frozenset(axes_of(source.cuts[0]))
        return Origin.of(source, axes) if axes else None

    def _origin(self, placement: Placement) -> Origin | None:
        for side in self.activations:
            if side.origin:
                return side.origin
        for side, needed in zip(self.operands, placement.inputs, strict=True):
            gathered = frozenset(axis for axis in self.kept & side.splits.keys() if axis not in needed.split_axes)
            if gathered and not side.role:
                return Origin.of(side.layout, gathered)
        return None

    def traits(self, placement: Placement, results: tuple[Layout, ...]) -> Traits:
        operands = self.call.operands
        if self.role and not any(side.layout.ndim for side in self.activations):
            return Traits(self.role)
        dtypes = {operand.traits.travels_as for operand in operands}
        if self.role and results and results[0].pending and self.role.tensor.issuperset(results[0].pending):
            dtypes = {results[0].dtype}
        elif not placement.inputs[0].pending:
            dtypes = set()
        return Traits(None, self._origin(placement), dtypes.pop() if len(dtypes) == 1 else None)


def _as_indices(operand: Operand) -> Operand:
    """Indices that a module keeps as a buffer are data. How they are stored says nothing of the result."""
    role = operand.traits.role
    return Operand(operand.layout.without(role.storage), operand.stride, operand.device) if role else operand


def _split_by(sides: Iterable[_Side], axis: int) -> list[str]:
    return list(dict.fromkeys(side.splits[axis] for side in sides if axis in side.splits))
