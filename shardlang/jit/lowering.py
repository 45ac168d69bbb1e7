"""From a traced graph to a program: each op runs without data, as eager execution would, and is watched."""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import fx

from shardlang.core.layout import Layout
from shardlang.graph.nodes import Node
from shardlang.jit import simplify
from shardlang.jit.blanks import AbstractValue, abstract_tensor, spare_generators
from shardlang.jit.parts import Parts
from shardlang.jit.policies import OpLayouts, Policy
from shardlang.jit.program import Emit, Program, Value
from shardlang.jit.traces import Trace, base, operands_of, written
from shardlang.jit.transcript import Transcript
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.rules.call import Call, dense_stride, leaves, leaves_of, same_strides, substitute
from shardlang.rules.schemas import is_view, written_names
from shardlang.rules.strategy import Strategy
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import dispatch, observers, placing
from shardlang.tensor.actions import allocate, borrow
from shardlang.tensor.decide import describe
from shardlang.tensor.gathers import kept_weight
from shardlang.tensor.local_shards import TensorMeta, dense_meta
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current, view_in_layout

aten = torch.ops.aten


@attrs.frozen(eq=False)
class Lowered:
    program: Program
    nodes: list[Node]  # what `record` would have seen
    steps: dict[fx.Node, tuple[Call, Strategy]]  # for the ops on sharded tensors
    targets: dict[fx.Node, Layout]  # the layouts that gradients are bound for
    owed: dict[int, Plan]  # by input, the plans that take them there
    saved: dict[Any, Hashable]  # a forward program's further outputs, nodes and keys, and what `record` calls them
    detached: frozenset[int] = frozenset()  # outputs that are copies of views of inputs
    metas: dict[fx.Node, TensorMeta] = attrs.Factory(dict)  # of its sharded tensors
    backwards: dict[Any, Lowered] = attrs.Factory(dict)  # those planned for it, by their tangents

    @property
    def plans(self) -> list[Plan]:
        return [*(transfer.plan for transfer in self.program.transfers()), *self.owed.values()]

    @property
    def sending_seconds(self) -> float:
        return sum(route.seconds for route in self.plans)


def lower_forward(trace: Trace, likes: Sequence[AbstractValue], policy: Policy) -> Lowered:
    """The program from the inputs to the outputs, and to the values that backward needs."""
    lowering = _Lowering(trace, policy, backward=False)
    with lowering.running():
        given = [lowering.given(node, like) for node, like in zip(trace.inputs, likes, strict=True)]
        for node in trace.nodes(backward=False):
            lowering.replay(node)
        later = trace.nodes(backward=True)
        read = [source for node in later for source in node.all_input_nodes] + [*trace.grads.values()]
        saved: list[Any] = lowering.parts.to_save(read)
        keys = [key for key in dict.fromkeys(k for node in later for k in node.meta["keys"]) if key in lowering.keys]
        memories = {id(t._local.memory) for t in given if isinstance(t, ShardedTensor)}
        detached = [i for i, node in enumerate(trace.outputs) if _mirrors(lowering.env[node], memories)]
        recorded = {n: lowering.recorder.values.get(getattr(lowering.env[n], "_local", n)) for n in saved}
        results = [lowering.pinned(node, trace.pinned.get(i)) for i, node in enumerate(trace.outputs)]
        outputs = list(map(lowering.value_of, results + [_to_save(lowering.env[node]) for node in saved]))
    lowered = lowering.finish(outputs + [lowering.keys[key] for key in keys])
    return attrs.evolve(lowered, saved=recorded | dict.fromkeys(keys), detached=frozenset(detached))


def lower_backward(trace: Trace, forward: Lowered, tangents: Mapping[int, AbstractValue], policy: Policy) -> Lowered:
    """The program from the saved values, and the gradients of some outputs, to those of the inputs."""
    lowering, made = _Lowering(trace, policy, backward=True), forward.program.outputs
    lowering.metas |= forward.metas
    zero = simplify.zeros(trace, trace.tangents.keys() - tangents.keys())
    wanted = {
        i: node for i, node in trace.grads.items() if node not in zero and not trace.feeds[i].isdisjoint(tangents)
    }
    inputs_of: dict[fx.Node, list[int]] = {}
    for i, node in wanted.items():
        inputs_of.setdefault(node, []).append(i)

    def emit(node: fx.Node) -> None:
        for i in inputs_of.pop(node, ()):
            lowering.emit(i, node, forward.program.inputs[i].like)

    with lowering.running():
        for (item, recorded), value in zip(forward.saved.items(), made[len(trace.outputs) :], strict=True):
            lowering.given(item, value.like, recorded)
        for i, node in trace.tangents.items():
            lowering.tangent(node, tangents.get(i), made[i].like)
        changed = written(trace.nodes(backward=True))
        for node in lowering.parts.with_unsaved(trace.nodes(backward=True)):
            lowering.replay(node, zero)
            if base(node) not in changed:
                emit(node)
        for node in list(inputs_of):
            emit(node)
    return lowering.finish([])


def _to_save(tensor: torch.Tensor) -> torch.Tensor:
    return wrap(kept_weight(tensor._local)) if isinstance(tensor, ShardedTensor) else tensor


def _mirrors(tensor: torch.Tensor, memories: Collection[int]) -> bool:
    link = tensor._local.write_through if isinstance(tensor, ShardedTensor) else None
    while link is not None and id(link.source.memory) not in memories:
        link = link.source.write_through
    return link is not None


class _Lowering(Transcript):
    """Replays a trace's nodes, each in the layouts that `policy` chooses."""

    def __init__(self, trace: Trace, policy: Policy, backward: bool) -> None:
        super().__init__(backward)
        self.policy = policy
        self.metas: dict[fx.Node, TensorMeta] = {}
        self.env: dict[Any, Any] = {}
        self.parts = Parts(trace, self.env)
        self.steps: dict[fx.Node, tuple[Call, Strategy]] = {}
        self.targets: dict[fx.Node, Layout] = {}
        self.owed: dict[int, Plan] = {}
        self._emitted: set[Value] = set()

    def finish(self, outputs: list[Value]) -> Lowered:
        program = Program(tuple(self.inputs), tuple(self.body), tuple(outputs))
        return Lowered(program, self.recorder.graph.nodes, self.steps, self.targets, self.owed, {}, metas=self.metas)

    def given(self, item: Any, like: AbstractValue | None, recorded: Hashable = None) -> Any:
        if like is None:
            return self.add_key(item)
        tensor = self.env[item] = self.add_input(like)
        if isinstance(tensor, ShardedTensor) and "name" in item.meta:
            self.recorder.scopes.names[tensor._local] = item.meta["name"]
        elif isinstance(tensor, ShardedTensor):
            self.recorder.values[tensor._local] = recorded or object()
        return tensor

    def tangent(self, node: fx.Node, like: AbstractValue | None, output: Any) -> None:
        """Bring an output's gradient to what the trace assumed: dense, and sharded if the output is."""
        meta = node.meta["like"]
        if isinstance(meta, TensorMeta):
            meta = meta.with_layout(output.layout.reduced())
        if like is None:
            self.env[node] = _zeros(meta)
            return
        tensor = self.given(node, like)
        if not isinstance(meta, TensorMeta):
            self.env[node] = (placing.gather(tensor) if isinstance(like, TensorMeta) else tensor).contiguous()
            return
        if isinstance(like, TensorMeta) and plan_between(like.layout, meta.layout).communicates:
            meta = meta.with_layout(like.layout)
        self.env[node] = tensor if like is meta else placing.reshard(tensor, meta, None)

    def replay(self, node: fx.Node, zero: Collection[fx.Node] = ()) -> None:
        op: Any = node.target
        args, kwargs = self.parts.arguments(node)
        if op is operator.getitem:
            self.env[node] = list(leaves(args[0]))[args[1]]
        elif term := simplify.kept_term(node, zero):
            self.env[node] = self.env[term]
        else:
            self.recorder.scopes.forced, self.to_draw = node.meta["scope"], iter(node.meta["keys"])
            spare_generators((args, kwargs), self.stack)
            sharded = leaves_of((args, kwargs), ShardedTensor)
            self.env[node] = self._execute(node, args, kwargs) if sharded else op(*args, **kwargs)

    def pinned(self, node: fx.Node, layout: Layout | None) -> torch.Tensor:
        tensor = self.env[node]
        if layout is None or getattr(tensor, "sharding", None) == layout:
            return tensor
        return placing.reshard(tensor, dense_meta(layout, tensor.device, NO_DATA, tensor.stride()), None)

    def emit(self, index: int, node: fx.Node, like: Any) -> None:
        """A gradient's memory becomes its input's, so it must be dense and shared with nothing."""
        grad = self.env[node]
        if isinstance(grad, ShardedTensor) and not isinstance(like, TensorMeta):
            grad = placing.gather(grad)
        value = self.value_of(grad)
        if value.memory in self._emitted or value.memory in self.inputs or not _is_dense(grad):
            value = self.value_of(grad.clone(memory_format=torch.contiguous_format))
        if isinstance(value.like, TensorMeta) and isinstance(like, TensorMeta):
            self.owed[index] = plan_between(value.like.layout, like.layout.reduced())
            if like.traits.role is None:  # a weight's role decides how its gradient is made
                self.targets[node] = like.layout.reduced()
        self._emitted.add(value.memory)
        self.body.append(Emit((value,), (), index))

    def _execute(self, node: fx.Node, args: tuple, kwargs: dict) -> Any:
        tensors = leaves_of((args, kwargs), torch.Tensor)
        call = describe(
            node.target, args, kwargs, [current(t._local) if isinstance(t, ShardedTensor) else t for t in tensors]
        )
        for operand, tensor in zip(operands_of(node), tensors, strict=True):
            if isinstance(tensor, ShardedTensor):
                self.metas[operand] = current(tensor._local).meta
        call = attrs.evolve(call, phase=node.meta["phase"])
        self.phase = call.phase
        choice = self.policy(node, call)
        read = node.meta.get("differentiates", ()) if choice == OpLayouts() else ()
        self.differentiated = [self.metas[value] for value in read if value in self.metas]
        args, kwargs = self.parts.sliced(node, call, choice, args, kwargs)

        def proceed(op: Any, args: tuple, kwargs: dict) -> Any:
            if choice.inputs:
                layouts = iter(choice.inputs)
                args, kwargs = substitute((args, kwargs), torch.Tensor, lambda t: _placed(op, t, next(layouts)))
            return dispatch.execute(op, args, kwargs, choice.outputs)

        result = observers.through(proceed, node.target, args, kwargs)
        self.steps[node] = call, self.recorder.graph.nodes[-1].strategy
        return result


def _placed(op: Any, tensor: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    if layout is None or not isinstance(tensor, ShardedTensor):
        return tensor
    local = current(tensor._local)
    if local.meta.layout == layout:
        return tensor
    if is_view(op) or written_names(op) or (local.meta.layout.pending and not layout.pending):
        return wrap(view_in_layout(local, layout))
    return wrap(borrow(local, plan_between(local.meta.layout, layout)))


def _zeros(like: AbstractValue) -> torch.Tensor:
    return wrap(allocate(like, 0)) if isinstance(like, TensorMeta) else abstract_tensor(like).zero_()


def _is_dense(tensor: torch.Tensor) -> bool:
    return same_strides(tensor.shape, tensor.stride(), dense_stride(tuple(tensor.shape), tensor.stride()))
