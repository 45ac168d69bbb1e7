"""The ways to run a call of a bound rule.

In a placement each mesh axis splits one index, or none, and the op needs no communication. A strategy is a placement
with the plans that bring the operands into it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import torch

from shardlang.core import cuts as cutting
from shardlang.core.cuts import Cut, axes_of
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.core.stripes import Holding
from shardlang.plans.planner import chain, plan
from shardlang.plans.steps import Plan
from shardlang.rules.binding import Binding, Dims
from shardlang.rules.call import Call, Operand
from shardlang.rules.traits import NO_TRAITS, Traits

Hints: TypeAlias = dict[str, list[Cut]]


@attrs.frozen(eq=False)
class Placement:
    """A way to run a call with no communication: the cuts of its split indices, and all its layouts."""

    binding: Binding
    cuts: dict[str, Cut]
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]

    @functools.cached_property
    def split(self) -> frozenset[str]:
        """The indices of which some rank holds less than all."""
        return frozenset(i for i, cut in self.cuts.items() if self.inputs[0].mesh.count(axes_of(cut)) > 1)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for cut in self.cuts.values() for axis in axes_of(cut))


@attrs.frozen(eq=False)
class Site:
    """One rank's part in a call: what a local function needs to know about its shards."""

    call: Call
    placement: Placement
    position: int

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The local shape of the first result."""
        return self.placement.outputs[0].local_shape(self.position)

    def size(self, index: str) -> int:
        """The global size of `index`."""
        return self.placement.binding.sizes[index]

    def length(self, index: str) -> int:
        """How many of its values this rank holds."""
        return self.holding(index).length

    def offset(self, index: str) -> int:
        """The first of its values that this rank holds, under a `contiguous` rule."""
        return self.holding(index).first

    def holding(self, index: str) -> Holding:
        mesh, cut = self.placement.inputs[0].mesh, self.placement.cuts.get(index, cutting.whole(self.size(index)))
        return cutting.holding(cut, mesh.shape, mesh.coords(self.position))

    @functools.cached_property
    def idle(self) -> bool:
        """Whether this rank holds nothing of some split index, and so has nothing to compute."""
        binding = self.placement.binding
        if all(0 not in layout.local_shape(self.position) for layout in self.placement.inputs):
            return False
        matters = binding.read if binding.rule.reduction else ()
        return any(not self.length(index) for index in self.placement.split if index in matters)


def index_cuts(binding: Binding, dims: Dims, layout: Layout) -> dict[str, Cut]:
    """The cuts that `layout` gives to the indices of a term, where the rule can use them."""
    found: dict[str, Cut] = {}
    for dim, cut in zip(dims, layout.cuts, strict=True):
        if dim and axes_of(cut) and dim[0] in binding.rule.stretched:
            found[dim[0]] = (cutting.Factor(binding.sizes[dim[0]], axes_of(cut)),)
        elif dim and axes_of(cut):
            parts = cutting.divide(cut, tuple(binding.sizes[index] for index in dim), layout.mesh.shape)
            for index, part in zip(dim, parts or (), strict=False):
                if axes_of(part) and not (binding.rule.contiguous and axes_of(part[1:])):
                    found[index] = part
    return found


def hints_from(binding: Binding, terms: Sequence[Dims], layouts: Iterable[Layout]) -> Hints:
    """The cuts that `layouts` give to each index."""
    hints: Hints = {}
    for dims, layout in zip(terms, layouts, strict=True):
        for index, cut in index_cuts(binding, dims, layout).items():
            if cut not in hints.setdefault(index, []):
                hints[index].append(cut)
    return hints


def cut_options(binding: Binding, index: str, axes: tuple[int, ...], hints: Hints, mesh: Mesh) -> list[Cut]:
    """The cuts of `index` over exactly `axes` that keep the most of an operand's cut."""
    own = [cutting.without(cut, set(axes_of(cut)) - set(axes), mesh.shape) for cut in hints.get(index, ())]
    own = [cut for cut in own if axes_of(cut)] or [cutting.whole(binding.sizes[index])]
    most = max(len(axes_of(cut)) for cut in own)
    found = []
    for cut in (cut for cut in own if len(axes_of(cut)) == most):
        for axis in (axis for axis in axes if axis not in axes_of(cut)):
            cut = cutting.split_further(cut, axis, mesh.shape, first=binding.rule.contiguous)
        found.append(cut)
    return list(dict.fromkeys(found))


def open_indices(binding: Binding) -> list[str]:
    """The indices that may take a split that no operand suggests."""
    allowed = binding.rule.unprompted
    joined = {index for dims in binding.inputs + binding.outputs for dim in dims if len(dim) > 1 for index in dim}
    return [i for i in binding.free if (allowed is None or i in allowed) and (binding.sizes[i] > 1 or i not in joined)]


def place(binding: Binding, call: Call, cuts: dict[str, Cut]) -> Iterator[Placement]:
    """The placement with these cuts; and a second one, if a pending reduction can flow through it."""
    rule, given = binding.rule, [operand.layout for operand in call.operands]
    mesh, kind = given[0].mesh, given[0].reduction

    def layout(dims: Dims, shape: Sequence[int], dtype: torch.dtype, pending: Iterable[int], kind: str) -> Layout:
        joined = [
            sum((cuts.get(i) or cutting.whole(binding.sizes[i]) for i in dim), ())
            if not cuts.keys().isdisjoint(dim)
            else cutting.whole(size)
            for dim, size in zip(dims, shape, strict=True)
        ]
        for d, dim in enumerate(dims if rule.stretched else ()):
            if dim and dim[0] in rule.stretched:
                joined[d] = (cutting.Factor(shape[d], axes_of(joined[d])),)
        return Layout.of(joined, mesh, dtype, pending, kind)

    results = [(result.shape, result.dtype) for result in call.results]
    if call.returned is NotImplemented:  # a stand-in, until the op has run
        shapes = [[math.prod(binding.sizes.get(i, 1) for i in dim) for dim in dims] for dims in binding.outputs]
        results = [(tuple(shape), given[0].dtype) for shape in shapes]
    summed = [[axis for i in missing if i in cuts for axis in axes_of(cuts[i])] for missing in binding.missing]
    flowing: set[int] = set()
    if kind in rule.flows and all(g.reduction == kind for g in given) and (kind == rule.reduction or not any(summed)):
        flowing = set(given[0].pending).intersection(*(g.pending for g in given))
        flowing -= {axis for cut in cuts.values() for axis in axes_of(cut)}
    for kept in ([*flowing], []) if flowing else ([],):
        own = kind if kept else rule.reduction or "sum"
        inputs = tuple(
            layout(dims, g.shape, g.dtype, kept + (summed[0] if i in rule.added else []), own)
            for i, (dims, g) in enumerate(zip(binding.inputs, given, strict=True))
        )
        outputs = tuple(
            layout(dims, shape, dtype, kept + axes if rule.reduction else (), own)
            for dims, (shape, dtype), axes in zip(binding.outputs, results, summed, strict=True)
        )
        yield Placement(binding, cuts, inputs, outputs)


class MadeWhole(NamedTuple):
    """An operand that is gathered along `dim`, because the op's rule cannot work with that split."""

    operand: Operand
    dim: int


def operand_layouts(binding: Binding, call: Call, cuts: dict[str, Cut]) -> tuple[Layout, ...]:
    """The operands' layouts under these cuts. Indices that no operand has together may share a mesh axis."""
    found = []
    for i, dims in enumerate(binding.inputs):
        own = {index: cuts[index] for dim in dims for index in dim if index in cuts}
        found.append(next(place(binding, call, own)).inputs[i])
    return tuple(found)


@attrs.frozen(repr=False)
class Strategy:
    """A way to run an op: the plans that bring its operands into place, and its results' layouts."""

    plans: tuple[Plan, ...]
    results: tuple[Layout, ...]
    placement: Placement | None = attrs.field(default=None, eq=False)
    traits: Traits = attrs.field(default=NO_TRAITS, eq=False)  # of the results
    made_whole: tuple[MadeWhole, ...] = attrs.field(default=(), eq=False)

    @property
    def after(self) -> tuple[Plan, ...]:
        """The plans that move results from where they are computed."""
        made = self.placement.outputs if self.placement else ()
        return tuple(plan(old, new) for old, new in zip(made, self.results, strict=False) if old != new)

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return tuple(p.dst.spec for p in self.plans)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return tuple(layout.spec for layout in self.results)

    @property
    def seconds(self) -> float:
        return sum((p.seconds for p in self.plans), 0.0)

    @property
    def name(self) -> str:
        sides = [[str(spec) or "()" for spec in side] for side in (self.outputs, self.inputs)]
        return f"{', '.join(sides[0])} = {' x '.join(sides[1])}"

    def __repr__(self) -> str:
        return f"Strategy({self.name})"


def placed(
    call: Call, placement: Placement, used: set[int], results: tuple[Layout, ...], traits: Traits = NO_TRAITS
) -> Strategy:
    """The strategy that runs `call` in `placement`. `used` are the mesh axes that split some operand."""
    pairs = zip(call.operands, placement.inputs, strict=True)
    plans = tuple(_input_plan(o.layout, new, used) for o, new in pairs)
    return Strategy(plans, results, placement, traits, tuple(_made_whole(call, placement)))


def _made_whole(call: Call, placement: Placement) -> Iterator[MadeWhole]:
    """A split that the rule could use is given up only for another operand's, which is how parallelisms work.

    Nor does a split count that moves to another dimension, or one over which a weight is merely stored.
    """
    binding = placement.binding
    for operand, dims, needed in zip(call.operands, binding.inputs, placement.inputs, strict=True):
        given, role = operand.layout, operand.traits.role
        if given.cuts == needed.cuts:
            continue
        usable = [cut for index, cut in index_cuts(binding, dims, given).items() if index in binding.free]
        kept = [cut for cut, size in zip(needed.cuts, needed.shape, strict=True) if size > 1]
        harmless = {*axes_of(sum(usable + kept, ())), *(role.storage if role else ())}
        for dim, cut in enumerate(given.cuts):
            lost = [axis for axis in axes_of(cut) if axis not in harmless]
            if given.mesh.count(lost) > 1 and given.shape[dim] > 1 and operand.stride[dim] and 0 not in given.shape:
                yield MadeWhole(operand, dim)


def imposed(call: Call, inputs: Iterable[Layout], outputs: Iterable[Layout]) -> Strategy:
    """The strategy that runs `call` in the given layouts."""
    return Strategy(tuple(plan(o.layout, new) for o, new in zip(call.operands, inputs, strict=True)), tuple(outputs))


def gathering(call: Call) -> Strategy:
    """The strategy that suits any op: every rank runs it whole."""
    mesh = call.operands[0].layout.mesh
    outputs = [Layout.whole(result.shape, mesh, result.dtype) for result in call.results]
    return imposed(call, (operand.layout.gathered() for operand in call.operands), outputs)


def _input_plan(given: Layout, needed: Layout, used: set[int]) -> Plan:
    """A pending operand is scattered only over axes that another operand is split over.

    Otherwise it is reduced where it lies, and the tensor keeps that value for its other uses.
    """
    finished = set(given.pending) - set(needed.pending)
    if finished and not set(needed.split_axes) <= used:
        reduced = given.with_pending(set(given.pending) - finished, given.reduction)
        return chain(plan(given, reduced), plan(reduced, needed))
    return plan(given, needed)
