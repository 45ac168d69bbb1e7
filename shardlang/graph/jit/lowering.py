"""From a traced graph to a program: each op runs without data, as eager execution would, and is watched."""

from __future__ import annotations

import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import fx

from shardlang.core.layout import Layout
from shardlang.graph.jit import simplify
from shardlang.graph.jit.blanks import Like, blank, spare_generators
from shardlang.graph.jit.parts import Parts
from shardlang.graph.jit.policies import Choice, Policy
from shardlang.graph.jit.program import Emit, Program, Value
from shardlang.graph.jit.traces import Trace, base, operands_of, written
from shardlang.graph.jit.transcript import Transcript
from shardlang.graph.nodes import Node
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.rules.call import Call, dense_stride, leaves, leaves_of, same_strides, substitute
from shardlang.rules.lookup import is_view, written_names
from shardlang.rules.strategy import Strategy
from shardlang.runtime.transport import DRY
from shardlang.tensor import dispatch, placing, watch
from shardlang.tensor.borrowing import borrow
from shardlang.tensor.decide import describe
from shardlang.tensor.factories import allocate
from shardlang.tensor.gathers import kept_weight
from shardlang.tensor.held import Form, dense_form
from shardlang.tensor.mirrors import current, relaid
from shardlang.tensor.sharded import ShardedTensor, wrap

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
    forms: dict[fx.Node, Form] = attrs.Factory(dict)  # of its sharded tensors
    backwards: dict[Any, Lowered] = attrs.Factory(dict)  # those planned for it, by their tangents

    @property
    def plans(self) -> list[Plan]:
        return [*(transfer.plan for transfer in self.program.transfers()), *self.owed.values()]

    @property
    def sending_seconds(self) -> float:
        return sum(route.seconds for route in self.plans)


def lower_forward(trace: Trace, likes: Sequence[Like], policy: Policy) -> Lowered:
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
        clocks = {id(t._held.clock) for t in given if isinstance(t, ShardedTensor)}
        detached = [i for i, node in enumerate(trace.outputs) if _mirrors(lowering.env[node], clocks)]
        recorded = {n: lowering.recorder.values.get(getattr(lowering.env[n], "_held", n)) for n in saved}
        results = [lowering.pinned(node, trace.pinned.get(i)) for i, node in enumerate(trace.outputs)]
        outputs = list(map(lowering.value_of, results + [_to_save(lowering.env[node]) for node in saved]))
    lowered = lowering.finish(outputs + [lowering.keys[key] for key in keys])
    return attrs.evolve(lowered, saved=recorded | dict.fromkeys(keys), detached=frozenset(detached))


def lower_backward(trace: Trace, forward: Lowered, tangents: Mapping[int, Like], policy: Policy) -> Lowered:
    """The program from the saved values, and the gradients of some outputs, to those of the inputs."""
    lowering, made = _Lowering(trace, policy, backward=True), forward.program.outputs
    lowering.forms |= forward.forms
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
    return wrap(kept_weight(tensor._held)) if isinstance(tensor, ShardedTensor) else tensor


def _mirrors(tensor: torch.Tensor, clocks: Collection[int]) -> bool:
    link = tensor._held.mirror if isinstance(tensor, ShardedTensor) else None
    while link is not None and id(link.source.clock) not in clocks:
        link = link.source.mirror
    return link is not None


class _Lowering(Transcript):
    """Replays a trace's nodes, each in the layouts that `policy` chooses."""

    def __init__(self, trace: Trace, policy: Policy, backward: bool) -> None:
        super().__init__(backward)
        self.policy = policy
        self.forms: dict[fx.Node, Form] = {}
        self.env: dict[Any, Any] = {}
        self.parts = Parts(trace, self.env)
        self.steps: dict[fx.Node, tuple[Call, Strategy]] = {}
        self.targets: dict[fx.Node, Layout] = {}
        self.owed: dict[int, Plan] = {}
        self._emitted: set[Value] = set()

    def finish(self, outputs: list[Value]) -> Lowered:
        program = Program(tuple(self.inputs), tuple(self.body), tuple(outputs))
        return Lowered(program, self.recorder.graph.nodes, self.steps, self.targets, self.owed, {}, forms=self.forms)

    def given(self, item: Any, like: Like | None, recorded: Hashable = None) -> Any:
        if like is None:
            return self.add_key(item)
        tensor = self.env[item] = self.add_input(like)
        if isinstance(tensor, ShardedTensor) and "name" in item.meta:
            self.recorder.scopes.names[tensor._held] = item.meta["name"]
        elif isinstance(tensor, ShardedTensor):
            self.recorder.values[tensor._held] = recorded or object()
        return tensor

    def tangent(self, node: fx.Node, like: Like | None, output: Any) -> None:
        """Bring an output's gradient to what the trace assumed: dense, and sharded if the output is."""
        form = node.meta["like"]
        if isinstance(form, Form):
            form = form.with_layout(output.layout.reduced())
        if like is None:
            self.env[node] = _zeros(form)
            return
        tensor = self.given(node, like)
        if not isinstance(form, Form):
            self.env[node] = (placing.gather(tensor) if isinstance(like, Form) else tensor).contiguous()
            return
        if isinstance(like, Form) and plan_between(like.layout, form.layout).communicates:
            form = form.with_layout(like.layout)
        self.env[node] = tensor if like is form else placing.reshard(tensor, form, None)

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
        return placing.reshard(tensor, dense_form(layout, tensor.device, DRY, tensor.stride()), None)

    def emit(self, index: int, node: fx.Node, like: Any) -> None:
        """A gradient's memory becomes its input's, so it must be dense and shared with nothing."""
        grad = self.env[node]
        if isinstance(grad, ShardedTensor) and not isinstance(like, Form):
            grad = placing.gather(grad)
        value = self.value_of(grad)
        if value.memory in self._emitted or value.memory in self.inputs or not _is_dense(grad):
            value = self.value_of(grad.clone(memory_format=torch.contiguous_format))
        if isinstance(value.like, Form) and isinstance(like, Form):
            self.owed[index] = plan_between(value.like.layout, like.layout.reduced())
            if like.traits.role is None:  # a weight's role decides how its gradient is made
                self.targets[node] = like.layout.reduced()
        self._emitted.add(value.memory)
        self.body.append(Emit((value,), (), index))

    def _execute(self, node: fx.Node, args: tuple, kwargs: dict) -> Any:
        tensors = leaves_of((args, kwargs), torch.Tensor)
        call = describe(
            node.target, args, kwargs, [current(t._held) if isinstance(t, ShardedTensor) else t for t in tensors]
        )
        for operand, tensor in zip(operands_of(node), tensors, strict=True):
            if isinstance(tensor, ShardedTensor):
                self.forms[operand] = current(tensor._held).form
        call = attrs.evolve(call, phase=node.meta["phase"])
        self.phase = call.phase
        choice = self.policy(node, call)
        read = node.meta.get("differentiates", ()) if choice == Choice() else ()
        self.differentiated = [self.forms[value] for value in read if value in self.forms]
        args, kwargs = self.parts.sliced(node, call, choice, args, kwargs)

        def proceed(op: Any, args: tuple, kwargs: dict) -> Any:
            if choice.inputs:
                layouts = iter(choice.inputs)
                args, kwargs = substitute((args, kwargs), torch.Tensor, lambda t: _placed(op, t, next(layouts)))
            return dispatch.execute(op, args, kwargs, choice.outputs)

        result = watch.through(proceed, node.target, args, kwargs)
        self.steps[node] = call, self.recorder.graph.nodes[-1].strategy
        return result


def _placed(op: Any, tensor: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    if layout is None or not isinstance(tensor, ShardedTensor):
        return tensor
    held = current(tensor._held)
    if held.form.layout == layout:
        return tensor
    if is_view(op) or written_names(op) or (held.form.layout.pending and not layout.pending):
        return wrap(relaid(held, layout))
    return wrap(borrow(held, plan_between(held.form.layout, layout)))


def _zeros(like: Like) -> torch.Tensor:
    return wrap(allocate(like, 0)) if isinstance(like, Form) else blank(like).zero_()


def _is_dense(tensor: torch.Tensor) -> bool:
    return same_strides(tensor.shape, tensor.stride(), dense_stride(tuple(tensor.shape), tensor.stride()))
