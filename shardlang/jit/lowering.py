"""From a traced program to a lowered one: each op is evaluated without data, and what it does is written down."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.graph.evaluator import PROPAGATE, OpLayouts
from shardlang.graph.nodes import Node
from shardlang.graph.program import Apply, Emit, Program, Value
from shardlang.graph.reductions import with_reductions
from shardlang.jit.builder import ProgramBuilder
from shardlang.jit.chunked_loss import ChunkedLoss
from shardlang.jit.overlap import ONE_WEIGHT_AHEAD, Prefetch, overlap
from shardlang.jit.parts import Parts
from shardlang.jit.simplify import kept_term, makes_only_zeros, zeros
from shardlang.jit.traces import Trace
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan
from shardlang.rules.call import Call, dense_stride, same_strides
from shardlang.rules.costs import USUAL_HARDWARE, Hardware
from shardlang.rules.strategy import Strategy
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import placing
from shardlang.tensor.abstract import AbstractValue, abstract_tensor
from shardlang.tensor.actions import allocate
from shardlang.tensor.decide import describe
from shardlang.tensor.gathers import kept_weight
from shardlang.tensor.gradients import reduction_plan
from shardlang.tensor.kept_copies import kept_copy
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current


def refuse(reason: str) -> None:
    raise ShardingError(reason)


@attrs.frozen
class Constraints:
    """What a caller, such as a solution of `auto_shard`, sets for a traced program."""

    ops: Mapping[Apply, OpLayouts] | None = None  # the other ops propagate. None leaves all of them to `lookahead`.
    outputs: Mapping[int, Layout] = attrs.Factory(dict)
    memory: int | None = None  # a rank's budget in bytes, with its parameters, gradients and optimizer state
    hardware: Hardware = USUAL_HARDWARE  # for the size of that state, and the cost of recomputing
    # Is told why a budget cannot be met. Unless it raises, the step then takes as little memory as it can.
    over_budget: Callable[[str], object] | None = refuse
    unused: frozenset[int] = frozenset()  # the outputs that need not be made
    fuses: bool = False  # whether a compiler will fuse its ops. Without a budget, the cheapest are then recomputed.
    # For a pipeline's stage: all outputs get gradients, and this gives the peak of its forward and backward programs.
    stage_peak: Callable[[Sequence[Lowered]], int] | None = None


@attrs.frozen(eq=False)
class Lowered:
    """A lowered program, and how it came from the traced one, whose ops and values are the keys here."""

    program: Program
    nodes: list[Node]  # what `record` would have seen
    strategies: Mapping[Apply, tuple[Call, Strategy]]  # for the ops on sharded tensors
    metas: Mapping[Value, TensorMeta]  # of the sharded tensors
    targets: Mapping[Value, Layout]  # the layouts that gradients are bound for
    reductions: Mapping[int, Plan]  # by input, the plans that take them there
    # A forward program's further outputs, which are values and random keys, and what `record` calls them.
    saved: Mapping[Value | int, Value | None] = attrs.Factory(dict)
    prefetch: Prefetch = ONE_WEIGHT_AHEAD

    @functools.cached_property
    def overlapped(self) -> Program:
        """The program as it runs, with its moves started early."""
        return overlap(self.program, self.prefetch)

    def as_priced(self, prefetch: Prefetch | None = None) -> Program:
        """The same, with what the gradient reducer sends meanwhile; perhaps under another `prefetch`."""
        program = self.overlapped if prefetch in (None, self.prefetch) else overlap(self.program, prefetch)
        return with_reductions(program, self.reductions)

    @property
    def plans(self) -> list[Plan]:
        return [*self.program.plans(), *self.reductions.values()]

    @property
    def sending_seconds(self) -> float:
        return sum(route.seconds for route in self.plans)

    def recorded(self, estimates: bool = True) -> dict[Node, Node]:
        """Copies of the nodes whose instructions the passes kept, each with the plans that really run for it.

        Without `estimates`, it leaves out the collectives whose sizes depend on the data.
        """
        kept = {step.node for step in self.program.body}
        copies = {node: attrs.evolve(node, plans=[]) for node in self.nodes if node in kept}
        moves = [(transfer, transfer.plan) for transfer in self.program.transfers()]
        for step, route in (*moves, *self.program.collectives(estimates)):
            if route.communicates and step.node is not None:
                copies[step.node].plans.append(route)
        return copies


def lower_forward(
    trace: Trace, metas: Sequence[AbstractValue], outputs: Mapping[int, Layout], ops: Mapping[Apply, OpLayouts]
) -> Lowered:
    """The program from inputs with these `metas` to the outputs, and to the values that backward needs."""
    lowering, forward, backward = _Lowering(trace, ops, backward=False), trace.forward, trace.backward
    with lowering.building():
        for value, meta in zip(forward.inputs, metas, strict=True):
            lowering.given(value, meta)
        for step in forward.body:
            lowering.lower(step)
        saved = lowering.parts.to_save([*(value for step in backward.body for value in step.reads), *backward.outputs])
        keys = [key for key in dict.fromkeys(k for step in backward.body for k in step.keys) if key in lowering.keys]
        recorded: dict[Value | int, Value | None] = {value: lowering.recorded(value) for value in saved}
        results = [lowering.output(value, outputs.get(i)) for i, value in enumerate(forward.outputs)]
        made = list(map(lowering.value_of, results + [_to_save(lowering.tensors[value]) for value in saved]))
    lowered = lowering.finish(made + [lowering.keys[key] for key in keys])
    return attrs.evolve(lowered, saved=recorded | dict.fromkeys(keys))


def lower_backward(
    trace: Trace,
    forward: Lowered,
    tangents: Mapping[int, AbstractValue],
    retained: Collection[int],
    ops: Mapping[Apply, OpLayouts],
) -> Lowered:
    """The program from the saved values, and the gradients of some outputs, to those of the inputs.

    It also gives the whole gradients of the `retained` outputs. It numbers those after the inputs.
    """
    lowering, made = _Lowering(trace, ops, backward=True), forward.program.outputs
    lowering.metas |= forward.metas
    zero, written = zeros(trace, trace.tangents.keys() - tangents.keys()), trace.backward_writes
    inputs_of: dict[Value, list[int]] = collections.defaultdict(list)
    for i, grad in trace.grads.items():
        if grad not in zero and not trace.feeds[i].isdisjoint(tangents):
            inputs_of[grad].append(i)
    for i in retained:
        if trace.inner_grads[i] not in zero:
            inputs_of[trace.inner_grads[i]].append(len(forward.program.inputs) + i)

    def emit(grads: Iterable[Value]) -> None:
        for grad in grads:
            for i in inputs_of.pop(grad, ()):
                lowering.emit(i, grad, (*forward.program.inputs, *made)[i].meta)

    with lowering.building():
        for (item, recorded), value in zip(forward.saved.items(), made[len(trace.forward.outputs) :], strict=True):
            if isinstance(item, Value):
                lowering.given(item, value.meta, recorded)
            else:
                lowering.add_key(item)
        for i, tangent in trace.tangents.items():
            if i in tangents:
                lowering.tangent(tangent, tangents[i], made[i].meta)
        for step in lowering.parts.with_unsaved(trace.backward.body):
            if makes_only_zeros(step, zero):
                continue
            if term := kept_term(trace, step, zero):
                lowering.tensors[step.makes[0]] = lowering.tensors[term]
            else:
                lowering.make_zeros(step, zero)
                lowering.lower(step)
            emit(value for value in step.makes if value.memory not in written)
        emit(list(inputs_of))
    return lowering.finish([])


def _to_save(tensor: torch.Tensor) -> torch.Tensor:
    return wrap(kept_copy(kept_weight(tensor._local))) if isinstance(tensor, ShardedTensor) else tensor


class _Lowering(ProgramBuilder):
    """Evaluates a trace's ops, those of `ops` in the layouts given there."""

    def __init__(self, trace: Trace, ops: Mapping[Apply, OpLayouts], backward: bool) -> None:
        super().__init__(backward)
        self.ops, self.parts = ops, Parts(trace, self.tensors)
        self.metas: dict[Value, TensorMeta] = {}
        self.strategies: dict[Apply, tuple[Call, Strategy]] = {}
        self.targets: dict[Value, Layout] = {}
        self.reductions: dict[int, Plan] = {}
        self._emitted: set[Value] = set()

    def finish(self, outputs: list[Value]) -> Lowered:
        program = Program(tuple(self.inputs), tuple(self.body), tuple(outputs))
        return Lowered(program, self.recorder.graph.nodes, self.strategies, self.metas, self.targets, self.reductions)

    def given(self, value: Value, meta: AbstractValue, recorded: Value | None = None) -> torch.Tensor:
        tensor = self.tensors[value] = self.add_input(meta)
        if isinstance(tensor, ShardedTensor) and value.name:
            self.recorder.scopes.names[tensor._local] = value.name
        if isinstance(tensor, ShardedTensor) and recorded:
            self.recorder.values[tensor._local] = recorded
        return tensor

    def recorded(self, value: Value) -> Value | None:
        tensor = self.tensors[value]
        return self.recorder.values.get(tensor._local) if isinstance(tensor, ShardedTensor) else None

    def tangent(self, value: Value, given: AbstractValue, output: Any) -> None:
        """Bring an output's gradient to what the trace assumed: dense, and sharded if the output is."""
        meta = value.meta.with_layout(output.layout.reduced()) if value.is_sharded else value.meta
        tensor = self.given(value, given)
        if not value.is_sharded:
            self.tensors[value] = (placing.gather(tensor) if isinstance(given, TensorMeta) else tensor).contiguous()
            return
        if isinstance(given, TensorMeta) and plan(given.layout, meta.layout).communicates:
            meta = meta.with_layout(given.layout)
        self.tensors[value] = tensor if given is meta else placing.reshard(tensor, meta, None)

    def make_zeros(self, step: Apply, zero: Collection[Value]) -> None:
        """Make the op's operands that are `zero`, each laid out as another operand of its shape is."""
        others = [self.tensors[value] for value in step.reads if value not in zero and value.is_sharded]
        for value in step.reads:
            if value in zero and not value.is_sharded:
                meta = value.meta._replace(stride=dense_stride(value.meta.shape, value.meta.stride))
                self.tensors[value] = abstract_tensor(meta).zero_()
            elif value in zero:
                alike = [t.sharding for t in others if isinstance(t, ShardedTensor) and t.shape == value.meta.shape]
                layout = (alike[0] if alike else value.meta.layout).reduced().with_dtype(value.meta.dtype)
                self.tensors[value] = wrap(
                    allocate(dense_meta(layout, value.meta.device, NO_DATA, value.meta.stride), 0)
                )

    def lower(self, step: Apply) -> None:
        self.recorder.scopes.forced, self.to_draw, self.phase = step.scope, iter(step.keys), step.phase
        if isinstance(step.op, ChunkedLoss):
            self.differentiated, operands = [], [self.tensors[value] for value in step.reads]
            results = step.op.run(operands, self.ops.get(step.op.head, PROPAGATE))
            return self.tensors.update(zip(step.makes, results, strict=True))
        layouts, call = self.ops.get(step, PROPAGATE), self._described(step)
        read = step.differentiates if layouts == PROPAGATE else ()
        self.differentiated = [self.metas[value] for value in read if value in self.metas]
        self.run(step, layouts, self.parts.operands(step, call, layouts))
        if call is not None:
            self.strategies[step] = call, self.recorder.graph.nodes[-1].strategy

    def output(self, value: Value, layout: Layout | None) -> torch.Tensor:
        tensor = self.tensors[value]
        if layout is None or getattr(tensor, "sharding", None) == layout:
            return tensor
        return placing.reshard(tensor, dense_meta(layout, tensor.device, NO_DATA, tensor.stride()), None)

    def emit(self, index: int, traced: Value, leaf: AbstractValue) -> None:
        """A gradient's memory becomes its input's, so it must be dense and shared with nothing."""
        grad = self.tensors[traced]
        if isinstance(grad, ShardedTensor) and not isinstance(leaf, TensorMeta):
            grad = placing.gather(grad)
        value = self.value_of(grad)
        if value.memory in self._emitted or value.memory in self.inputs or not _is_dense(grad):
            value = self.value_of(grad.clone(memory_format=torch.contiguous_format))
        if value.is_sharded and isinstance(leaf, TensorMeta):
            self.reductions[index] = reduction_plan(value.meta.layout, leaf.with_layout(leaf.layout.reduced()))
            if leaf.traits.role is None:  # a weight's role decides how its gradient is made
                self.targets[traced] = leaf.layout.reduced()
        self._emitted.add(value.memory)
        self.body.append(Emit((value,), (), index))

    def _described(self, step: Apply) -> Call | None:
        """The op's call as it stands now; None if all its operands are plain."""
        tensors = [self.tensors[value] for value in step.reads]
        operands = [current(tensor._local) if isinstance(tensor, ShardedTensor) else tensor for tensor in tensors]
        metas = {v: local.meta for v, local in zip(step.reads, operands, strict=True) if isinstance(local, LocalShards)}
        if not metas:
            return None
        self.metas |= metas
        return attrs.evolve(describe(step.op, *step.arguments(tensors), operands), phase=step.phase)


def _is_dense(tensor: torch.Tensor) -> bool:
    return same_strides(tensor.shape, tensor.stride(), dense_stride(tuple(tensor.shape), tensor.stride()))
