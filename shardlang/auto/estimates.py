"""Two cheap figures for a standard recipe, so that few recipes need an exact price.

A `Sample` prices a deep model from two of its repeated blocks: the first, and a second that stands for all the rest.

A `Floor` is what a recipe costs at the least, worked out from its layouts alone, with no program lowered. The time is
that of the step's arithmetic, shared evenly; the optimizer; and the collectives that each product with a weight cannot
avoid under `rules.choice`. The memory is that of the weights, their gradients and the optimizer's state.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from shardlang import _torch
from shardlang.auto.step import TracedStep, neutral_name, starred, streaming_seconds
from shardlang.core.cuts import Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.graph.program import Apply, Compute, Instruction, Reshard, Value
from shardlang.jit.lowering import Constraints, Lowered
from shardlang.jit.simplify import makes_only_zeros, zeros
from shardlang.nn.modules import role_of
from shardlang.plans.planner import plan
from shardlang.rules.schemas import is_view
from shardlang.rules.table import TABLE

KEPT_BLOCKS = 2
SHARE = 0.9  # of the time, since `jit` drops some ops and merges some moves


class Figures(NamedTuple):
    seconds: float
    peak: float


class Sample:
    """`step` is that of the shortened model, or the whole one if its blocks, or their pins, are not all alike."""

    def __init__(self, whole: TracedStep, pinned: Mapping[Value, Layout], outputs: Mapping[int, Layout]) -> None:
        self.step, self._repeats, self._constraints = whole, dict[str, int](), Constraints(outputs=outputs)
        pins = {name: pinned[value] for name, value in whole.owned.items() if value in pinned}
        try:
            repeats: dict[str, int] = {}
            module = _shortened(whole.module, "", repeats)
            if repeats:
                self.step, self._repeats = whole.of_module(module), repeats
        except Exception:  # the model may need all its blocks, and can fail in any way without them
            pass
        if self._repeats and self._contents(self.step, pins, True) != self._contents(whole, pins, False):
            self.step, self._repeats = whole, {}
        self.pinned = {value: pins[name] for name, value in self.step.owned.items() if name in pins}
        self.pinned |= {
            self.step.inputs[name]: pinned[value] for name, value in whole.inputs.items() if value in pinned
        }

    def repeats(self, path: str) -> int:
        """How many of the whole model's modules or tensors the one at `path` stands for."""
        return next((count for block, count in self._repeats.items() if f"{path}.".startswith(block)), 1)

    def estimate(self, layouts: Mapping[Value, Layout]) -> Figures:
        """About what `price` gives for the whole model. `layouts` has each of the step's own tensors."""
        step = self.step
        stages = step.lower(layouts, self._constraints)
        seconds, peak = (own := step.estimate(layouts, stages)[0]).seconds, own.peak
        for name, value in step.owned.items():
            further = self.repeats(name) - 1
            peak += further * step.state_bytes(value, layouts[value])
            seconds += further * step.hardware.update_seconds(layouts[value].nbytes) * (value in step.trained)
        for index, route in stages[-1].reductions.items():
            seconds += (self.repeats(step.trace.forward.inputs[index].name) - 1) * streaming_seconds(route)
        for instruction in (instruction for stage in stages for instruction in stage.program.body):
            if isinstance(instruction, Reshard):
                seconds += self._further(instruction) * instruction.plan.seconds
            elif isinstance(instruction, Compute):
                seconds += self._further(instruction) * step.hardware.seconds(instruction.work())
        return Figures(seconds, peak + self._further_saved_bytes(stages[0]))

    def _further(self, instruction: Instruction) -> int:
        return 0 if instruction.node is None else self.repeats(instruction.node.module) - 1

    def _further_saved_bytes(self, forward: Lowered) -> int:
        """What the blocks that were left out would keep for backward."""
        saved = {value.memory for value in forward.program.outputs}
        made = ((i, value) for i in forward.program.body for value in i.makes if value in saved)
        return sum(self._further(instruction) * value.nbytes for instruction, value in made)

    def _contents(self, step: TracedStep, pins: Mapping[str, Layout], repeated: bool) -> collections.Counter:
        """Counts a step's tensors and its ops that compute. With `repeated`, it counts what they stand for."""
        found: collections.Counter = collections.Counter()
        for name, value in step.owned.items():
            key = starred(name), value.meta, value in step.trained, pins.get(name)
            found[key] += self.repeats(name) if repeated else 1
        for op in step.trace.joint.body:
            for value in op.makes:
                if value.is_sharded and not is_view(op.op):
                    found[op.op, value.meta.shape] += self.repeats(op.scope.module) if repeated else 1
        return found


def _shortened(module: nn.Module, prefix: str, repeats: dict[str, int]) -> nn.Module:
    """A copy that shares its tensors, with each stack of blocks cut short. `repeats` gains each last block's count."""
    children = {name: child for name, child in module._modules.items() if child is not None}
    if _is_stack(children):
        repeats[f"{prefix}{KEPT_BLOCKS - 1}."] = len(children) - KEPT_BLOCKS + 1
        kept = dict(list(children.items())[:KEPT_BLOCKS])
    else:
        kept = {name: _shortened(child, f"{prefix}{name}.", repeats) for name, child in children.items()}
    if kept == children:
        return module
    shortened = copy.copy(module)
    shortened._modules = {name: None for name, child in module._modules.items() if child is None} | kept
    return shortened


def _is_stack(children: Mapping[str, nn.Module]) -> bool:
    """Whether they are numbered, and all but the first have the same parameters."""
    if len(children) <= KEPT_BLOCKS or list(children) != list(map(str, range(len(children)))):
        return False
    later = list(children.values())[1:]
    return len({(type(block), *(p.shape for p in block.parameters())) for block in later}) == 1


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
