"""What a standard recipe costs at the least, worked out from its layouts alone, with no program lowered.

The time is that of the step's arithmetic, shared evenly; the optimizer; and the collectives that each product with a
weight cannot avoid under `rules.choice`. The memory is that of the weights, their gradients and the optimizer's state.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import NamedTuple

from shardlang import _torch
from shardlang.auto.naming import neutral_name
from shardlang.auto.sample import Figures, Sample
from shardlang.auto.step import streaming_seconds
from shardlang.core.cuts import Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.graph.program import Apply, Value
from shardlang.jit.simplify import makes_only_zeros, zeros
from shardlang.nn.modules import role_of
from shardlang.plans.planner import plan
from shardlang.rules.schemas import is_view
from shardlang.rules.table import TABLE

SHARE = 0.9  # of the time, since `jit` drops some ops and merges some moves


class _Product(NamedTuple):
    """A forward product of an activation and a weight. The activation and the result are matrices, and whole."""

    weight: Value
    contracted: int  # the weight's dimension that is summed over
    activation: Layout
    result: Layout


class Floor:
    def __init__(self, sample: Sample) -> None:
        self.sample, step = sample, sample.step
        self._compute_seconds = 0.0
        self._products: collections.Counter[_Product] = collections.Counter()
        zero = zeros(step.trace, sorted(step.trace.tangents)[1:])
        for op in step.trace.joint.body:
            values = op.reads + op.makes
            if not op.makes or makes_only_zeros(op, zero) or is_view(op.op):
                continue
            if isinstance(op.op, _torch.OpOverload) and all(value.is_sharded for value in values):
                repeats = sample.repeats(op.scope.module)
                work = TABLE.lookup(op.op).work([value.meta.layout for value in values])
                self._compute_seconds += repeats * step.hardware.seconds(work)
                if product := self._product(op):
                    self._products[product] += repeats

    def of(self, layouts: Mapping[Value, Layout]) -> Figures:
        """`layouts` has each of the step's own tensors and inputs."""
        step, repeats = self.sample.step, self.sample.repeats
        parameters = {name: layouts[value] for name, value in step.owned.items() if value in step.trace.parameters}
        role = role_of(parameters, step.mesh, None)
        data = {axis for value in step.inputs.values() for axis in _row_axes(layouts[value])} - role.tensor
        slowest_first = sorted(data, key=lambda axis: step.mesh.links[axis].bandwidth)
        seconds = self._compute_seconds / step.mesh.count({a for x in layouts.values() for a in x.split_axes})
        for product, count in self._products.items():
            seconds += count * self._sending_seconds(product, layouts[product.weight], slowest_first, role.tensor)
        trained = sum(
            repeats(name) * layouts[value].nbytes for name, value in step.owned.items() if value in step.trained
        )
        state = sum(repeats(name) * step.state_bytes(value, layouts[value]) for name, value in step.owned.items())
        return Figures(SHARE * (seconds + step.hardware.update_seconds(trained)), state)

    def _sending_seconds(self, product: _Product, weight: Layout, data: list[int], tensor: frozenset[int]) -> float:
        step, seconds = self.sample.step, 0.0
        if summed := tensor.intersection(axes_of(weight.cuts[product.contracted])):
            # In training, backward sends as much again. Without it, the sum may be only scattered.
            result = _rows(product.result, data)
            seconds += plan(result.with_pending(summed), result).seconds * (1 if step.trained else 0.5)
        if product.weight not in step.trained:
            return seconds
        used = weight.without(data)

        def gradient_seconds(count: int) -> float:
            """Over the `count` slowest axes, the operands of the gradient's product are gathered instead."""
            rest = data[count:]
            smaller = min(product.activation, product.result, key=lambda layout: layout.nbytes)
            gather = plan(_rows(smaller, rest + data[:count]), _rows(smaller, rest))
            reduce = plan(used.with_pending(rest), weight)
            return streaming_seconds(reduce) + streaming_seconds(gather) / step.mesh.count(tensor)

        return seconds + plan(weight, used).seconds + min(map(gradient_seconds, range(len(data) + 1)))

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
