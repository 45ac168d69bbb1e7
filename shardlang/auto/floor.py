"""What a standard recipe costs at the least, worked out from its layouts alone, with no program lowered.

A pass takes as long as its arithmetic and the sums that it must wait for, or as its busiest link if that is longer.
The links carry the collectives that each product with a weight cannot avoid under `rules.choice`. The memory is that
of the weights, their gradients and the optimizer's state.

The arithmetic is at first taken to be shared evenly. But recipes that differ only in where they store their weights
do the same arithmetic, so an estimate of one of them raises the floor of the others.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from shardlang import _torch
from shardlang.auto.estimates import Figures, Sample
from shardlang.auto.step import neutral_name, streaming_seconds
from shardlang.core.cuts import Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.graph.program import Apply, Value
from shardlang.graph.timeline import background_seconds
from shardlang.jit.simplify import makes_only_zeros, zeros
from shardlang.nn.modules import role_of
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan
from shardlang.rules.schemas import is_view
from shardlang.rules.table import TABLE

TRACED_SHARE = 0.9  # of the trace's arithmetic, since `jit` drops some ops
SHARE = 0.97  # of the time, since it merges some moves


class _Product(NamedTuple):
    """A forward product of an activation and a weight. The activation and the result are matrices, and whole."""

    weight: Value
    contracted: int  # the weight's dimension that is summed over
    activation: Layout
    result: Layout


class _Pass:
    """The least time of forward or of backward: that of the rank's own lane, or of its busiest link."""

    def __init__(self, compute_seconds: float) -> None:
        self._own, self._links = compute_seconds, collections.defaultdict[int, float](float)

    @property
    def seconds(self) -> float:
        return max([self._own, *self._links.values()])

    def send(self, route: Plan, times: float) -> None:
        """A plan that starts early, and shares its latency with others."""
        self.load_links(route, times)
        self._own += times * max(streaming_seconds(route) - background_seconds(route), 0)

    def wait_for(self, route: Plan, times: float) -> None:
        self.load_links(route, times)
        self._own += times * route.seconds

    def load_links(self, route: Plan, times: float) -> None:
        links = route.dst.mesh.links
        for step in (step for step in route.steps if step.communicates):
            for axis in step.axes:
                self._links[axis] += times * step.busiest / min(links[a].bandwidth for a in step.axes)


class Floor:
    def __init__(self, sample: Sample) -> None:
        self.sample, step = sample, sample.step
        self._traced_seconds = [0.0, 0.0]  # of forward's and of backward's arithmetic, on one device
        self._learnt: dict[Hashable, tuple[float, float]] = {}
        self._products: collections.Counter[_Product] = collections.Counter()
        # With a bias, backward makes the input's gradient first, and its sum can hide behind the weight's product.
        self._has_biases = any(neutral_name(op.op) == "addmm" for op in step.trace.forward.body)
        zero = zeros(step.trace, sorted(step.trace.tangents)[1:])
        for op in step.trace.joint.body:
            values = op.reads + op.makes
            if not op.makes or makes_only_zeros(op, zero) or is_view(op.op):
                continue
            if isinstance(op.op, _torch.OpOverload) and all(value.is_sharded for value in values):
                repeats = sample.repeats(op.scope.module)
                work = TABLE.lookup(op.op).work([value.meta.layout for value in values])
                self._traced_seconds[op.backward] += repeats * step.hardware.seconds(work)
                if product := self._product(op):
                    self._products[product] += repeats

    def learn(self, layouts: Mapping[Value, Layout], arithmetic: tuple[float, float]) -> None:
        """Without gradients, a stored weight may stay where it is, and that changes the arithmetic."""
        if self.sample.step.trained:
            self._learnt.setdefault(self._sharing(layouts, self._tensor_axes(layouts)), arithmetic)

    def of(self, layouts: Mapping[Value, Layout]) -> Figures:
        """`layouts` has each of the step's own tensors and inputs."""
        step, repeats = self.sample.step, self.sample.repeats
        tensor = self._tensor_axes(layouts)
        data = sorted({axis for value in step.inputs.values() for axis in _row_axes(layouts[value])} - tensor)
        ranks = step.mesh.count({axis for layout in layouts.values() for axis in layout.split_axes})
        evenly = [TRACED_SHARE * seconds / ranks for seconds in self._traced_seconds]
        forward, backward = map(_Pass, self._learnt.get(self._sharing(layouts, tensor), evenly))
        for product, count in self._products.items():
            weight = layouts[product.weight].with_dtype(product.activation.dtype)
            is_trained = product.weight in step.trained
            if summed := tensor.intersection(axes_of(weight.cuts[product.contracted])):
                # In training, the sum is finished or gathered again. Without that, it may be only scattered.
                result = _rows(product.result, data)
                route = plan(result.with_pending(summed), result)
                forward.wait_for(route, count if step.trained else count / 2)
                (backward.load_links if self._has_biases else backward.wait_for)(route, count if is_trained else 0)
            if is_trained:
                used = weight.without(data)
                gather = plan(weight, used)
                forward.send(gather, count)
                backward.send(gather, count - 1)  # the last block's may be kept
                backward.send(plan(used.with_pending(data), weight), count)
        trained = sum(
            repeats(name) * layouts[value].nbytes for name, value in step.owned.items() if value in step.trained
        )
        state = sum(repeats(name) * step.state_bytes(value, layouts[value]) for name, value in step.owned.items())
        return Figures(SHARE * (forward.seconds + backward.seconds + step.hardware.update_seconds(trained)), state)

    def _tensor_axes(self, layouts: Mapping[Value, Layout]) -> frozenset[int]:
        step = self.sample.step
        parameters = {name: layouts[value] for name, value in step.owned.items() if value in step.trace.parameters}
        return role_of(parameters, step.mesh, None).tensor

    def _sharing(self, layouts: Mapping[Value, Layout], tensor: frozenset[int]) -> Hashable:
        """What decides how the arithmetic is shared out. Experts' weights are not gathered, so their layouts do."""
        step = self.sample.step
        values = [*step.inputs.values(), *(value for value in step.owned.values() if value.meta.ndim > 2)]
        return tensor, *(layouts[value] for value in values)

    def _product(self, op: Apply) -> _Product | None:
        if op.backward or neutral_name(op.op) not in ("mm", "addmm"):
            return None
        step, (activation, weight) = self.sample.step, op.reads[-2:]
        maker = step.trace.forward.makers.get(weight)
        transposed = maker is not None and neutral_name(maker.op) == "t"
        weight = step.trace.forward.makers[weight].reads[0] if transposed else weight
        if weight not in step.trace.parameters or weight not in step.owned.values():
            return None
        return _Product(weight, int(transposed), activation.meta.layout, op.makes[0].meta.layout)


def _row_axes(layout: Layout) -> tuple[int, ...]:
    return axes_of(layout.cuts[0]) if layout.ndim and layout.shape[0] > 1 else ()


def _rows(matrix: Layout, axes: list[int]) -> Layout:
    return matrix.with_cuts([(Factor(matrix.shape[0], tuple(axes)),), matrix.cuts[1]])
