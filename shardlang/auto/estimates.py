"""A deep model's price, from a sample of its repeated blocks: the first, and a second that stands for all the rest."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from shardlang.auto.step import Estimate, TracedStep, neutral_name, starred
from shardlang.core.layout import Layout
from shardlang.graph.memory import MemoryUse, added
from shardlang.graph.nodes import Graph
from shardlang.graph.program import Compute, Emit, Instruction, Value
from shardlang.graph.timeline import COMPUTE, WAITING, Timeline, background_seconds
from shardlang.jit.lowering import Constraints, Lowered
from shardlang.jit.overlap import weight_gathers
from shardlang.rules.schemas import is_view

KEPT_BLOCKS = 2
# About what stays of the saved activations when backward recomputes nothing, the pointwise ops, and everything.
SAVED_SHARES = (1.0, 0.45, 0.05)
FORWARD_SHARE = 1 / 3  # of a step's arithmetic


class Figures(NamedTuple):
    seconds: float
    peak: float


class Sampled(NamedTuple):
    figures: Figures
    arithmetic: tuple[float, float]  # the seconds of forward's and of backward's, without the casts of weights


class Sample:
    """`step` is that of the shortened model, or the whole one if its blocks, or their pins, are not all alike."""

    def __init__(self, whole: TracedStep, pinned: Mapping[Value, Layout], outputs: Mapping[int, Layout]) -> None:
        self.whole_ops = len(whole.trace.joint.body)
        self.step, self._repeats = whole, dict[str, int]()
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
        self._constraints = self.step.using_only_the_loss(Constraints(outputs=outputs))
        self.pinned = {value: pins[name] for name, value in self.step.owned.items() if name in pins}
        self.pinned |= {
            self.step.inputs[name]: pinned[value] for name, value in whole.inputs.items() if value in pinned
        }

    def repeats(self, path: str) -> int:
        """How many of the whole model's modules or tensors the one at `path` stands for."""
        return next((count for block, count in self._repeats.items() if f"{path}.".startswith(block)), 1)

    def estimate(self, layouts: Mapping[Value, Layout], budget: int | None = None) -> Sampled:
        """About what `price` gives for the whole model. `layouts` has each of the step's own tensors."""
        whole, own, graph = self._whole_and_own(layouts)
        figures = Figures(whole.seconds, whole.peak)
        if budget is not None and figures.peak > budget and self.step.trained:
            figures = self._recomputing(figures, own, whole.peak - whole.state, budget)
        arithmetic = [0.0, 0.0]
        for node in graph.nodes:
            if not (node.params and neutral_name(node.op) == "_to_copy"):
                arithmetic[node.backward] += self.repeats(node.module) * node.compute_seconds
        return Sampled(figures, (arithmetic[0], arithmetic[1]))

    def extrapolated(self, layouts: Mapping[Value, Layout]) -> Estimate:
        """All of the whole model's figures, with no budget."""
        return self._whole_and_own(layouts)[0]

    def _whole_and_own(self, layouts: Mapping[Value, Layout]) -> tuple[Estimate, Estimate, Graph]:
        """The whole model's figures, and the sample's own with its graph."""
        step = self.step
        stages = step.plan(layouts, self._constraints).usual_step()
        own, graph = step.estimate(layouts, stages)
        further = MemoryUse()  # the state of the blocks that were left out
        for name, value in step.owned.items():
            count = self.repeats(name) - 1
            further = added([further, MemoryUse(*(count * size for size in step.state_of(value, layouts[value])))])
        updating = step.hardware.update_seconds(further.gradients)
        seconds = own.seconds + updating
        assert graph.timeline is not None
        for block, (number, stage) in itertools.product(self._repeats, enumerate(stages)):
            seconds += (self._repeats[block] - 1) * _steady_seconds(graph.timeline, block, number > 0, stage)
        # Their saved activations are there until their backward passes, and their gradients from then on.
        totals, repeated = [use.total for use in graph.memory], self._repeated_backward(stages)
        peak = max(
            max(totals[: repeated.stop]) + self._further_saved_bytes(stages[0]),
            max(totals[repeated.start :]) + further.gradients,
        )
        others = Graph([node for node in graph.nodes for _ in range(self.repeats(node.module) - 1)])
        compute = own.compute_seconds + updating + sum(node.compute_seconds for node in others.nodes)
        received = Graph(graph.nodes + others.nodes).received or own.received
        peak, state = peak + further.total - further.gradients, own.state + further.total
        return Estimate(seconds, compute, peak, state, received), own, graph

    def _recomputing(self, figures: Figures, own: Estimate, activations: float, budget: int) -> Figures:
        """Hopeful figures for meeting the budget by recomputation, as only a price can tell the true ones.

        Backward still holds about one block. What is freed must be written again, and beyond what pointwise ops can
        free, a part of forward's products runs again too.
        """
        _, pointwise, least = SAVED_SHARES
        kept = max(least * activations, (own.peak - own.state) / (KEPT_BLOCKS + 1))
        freed = max(min(figures.peak - budget, activations - kept), 0)
        repeated = max(freed / (activations or 1) - (1 - pointwise), 0) * FORWARD_SHARE
        seconds = freed / self.step.hardware.bandwidth + repeated * own.compute_seconds
        return Figures(figures.seconds + seconds, figures.peak - freed)

    def _repeated_backward(self, stages: list[Lowered]) -> range:
        """The instructions of the step in which a block that stands for others computes its backward pass."""
        body = [instruction for stage in stages for instruction in stage.as_priced().body]
        places = [
            place
            for place, instruction in enumerate(body)
            if isinstance(instruction, Compute)
            and instruction.node
            and instruction.node.backward
            and self._further(instruction)
        ]
        return range(places[0], places[-1] + 1) if places else range(len(body), len(body) + 1)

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


def _steady_seconds(times: Timeline, block: str, backward: bool, stage: Lowered) -> float:
    """About what one more block like `block` adds to a pass: the time of the rank, or of its busiest link.

    The blocks at the ends of a pass also wait for their neighbours' weights and gradients. So it takes the lesser wait
    of the two, and no more than the collectives that cannot hide.
    """
    first = f"{block.removesuffix(f'{KEPT_BLOCKS - 1}.')}0."
    lanes: dict[str, float] = collections.defaultdict(float)
    waits = dict.fromkeys((first, block), 0.0)
    for span in times.spans:
        owner = next((name for name in waits if f"{span.module}.".startswith(name)), None)
        if owner and span.backward == backward and span.what == WAITING:
            waits[owner] += span.seconds
        elif owner == block and span.backward == backward:
            for lane in [COMPUTE] if span.lane == COMPUTE else span.lane.partition(" ")[2].split(","):
                lanes[lane] += span.seconds
    lanes[COMPUTE] += min(*waits.values(), _blocking_seconds(stage, block))
    return max(lanes.values())


def _blocking_seconds(stage: Lowered, block: str) -> float:
    """Of a weight's gather or a gradient's reduction, only the first collective hides behind other blocks."""
    program, gathers = stage.program, weight_gathers(stage.program)
    moves = [(step.node, step.plan, step in gathers) for step in program.transfers()]
    moves += [(step.node, route, False) for step, route in program.collectives(estimates=True)]
    for emit in (step for step in program.body if isinstance(step, Emit) and step.index in stage.reductions):
        maker = program.makers.get(emit.reads[0])
        moves.append((maker and maker.node, stage.reductions[emit.index], True))
    seconds = 0.0
    for node, route, runs_ahead in moves:
        if node is not None and f"{node.module}.".startswith(block) and route.communicates:
            seconds += route.seconds - (background_seconds(route) if runs_ahead else 0)
    return seconds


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
