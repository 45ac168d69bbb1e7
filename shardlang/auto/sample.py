"""A deep model priced from two of its repeated blocks: the first, and a second that stands for all the rest."""

from __future__ import annotations

import collections
import copy
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from shardlang.auto.naming import starred
from shardlang.auto.step import TracedStep, streaming_seconds
from shardlang.core.layout import Layout
from shardlang.graph.program import Compute, Instruction, Reshard, Value
from shardlang.jit.lowering import Constraints, Lowered
from shardlang.rules.schemas import is_view

KEPT_BLOCKS = 2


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
