"""From a traced graph to a program: each op runs without data, as eager execution would, and is watched."""

from __future__ import annotations

import contextlib
import itertools
import operator
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch
from torch import fx

from shardlang import _torch
from shardlang.core.errors import FallbackWarning
from shardlang.core.layout import Layout
from shardlang.graph.jit import simplify
from shardlang.graph.jit.program import Compute, Draw, Emit, Instruction, Plain, Program, Transfer, Unwrap, Value
from shardlang.graph.jit.tracing import Like, Trace, blank, like_of, spare_generators, without_data
from shardlang.graph.recording import Node, Recorder
from shardlang.graph.scopes import Scope
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.rules.call import Call, dense_stride, leaves, leaves_of, same_strides, substitute
from shardlang.rules.lookup import is_view, written_leaves, written_names
from shardlang.rules.strategy import Strategy
from shardlang.runtime.transport import DRY
from shardlang.tensor import dispatch, placing, watch
from shardlang.tensor.actions import move
from shardlang.tensor.decide import describe
from shardlang.tensor.factories import allocate
from shardlang.tensor.held import Form, Held, dense_form
from shardlang.tensor.keys import Key
from shardlang.tensor.mirrors import current, relaid
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.task import LocalCall, Slot, Task

aten = torch.ops.aten


class Choice(NamedTuple):
    """The layouts for an op's tensor operands and results. None leaves one to propagation."""

    inputs: tuple[Layout | None, ...] = ()
    outputs: tuple[Layout | None, ...] = ()


Policy: TypeAlias = Callable[[fx.Node, Call], Choice]


def propagating(node: fx.Node, call: Call) -> Choice:
    return Choice()


@attrs.frozen(eq=False)
class Lowered:
    program: Program
    nodes: list[Node]  # what `record` would have seen
    steps: dict[fx.Node, tuple[Call, Strategy]]  # for the ops on sharded tensors
    targets: dict[fx.Node, Layout]  # the layouts that gradients are bound for
    owed: dict[int, Plan]  # by input, the plans that take them there
    saved: dict[Any, Hashable]  # a forward program's further outputs, nodes and keys, and what `record` calls them
    detached: frozenset[int] = frozenset()  # outputs that are copies of views of inputs
    backwards: dict[Any, Lowered] = attrs.Factory(dict)  # those planned for it, by their tangents

    @property
    def seconds(self) -> float:
        return sum(p.seconds for p in (*(t.plan for t in self.program.transfers()), *self.owed.values()))


def lower_forward(trace: Trace, likes: Sequence[Like], policy: Policy) -> Lowered:
    """The program from the inputs to the outputs, and to the values that backward needs."""
    lowering = _Lowering(policy, backward=False)
    with lowering.running():
        given = [lowering.given(node, like) for node, like in zip(trace.inputs, likes, strict=True)]
        for node in trace.nodes(backward=False):
            lowering.replay(node)
        later = trace.nodes(backward=True)
        read = [source for node in later for source in node.all_input_nodes] + [*trace.grads.values()]
        saved: list[Any] = [node for node in dict.fromkeys(read) if node in lowering.env]
        keys = [key for key in dict.fromkeys(k for node in later for k in node.meta["keys"]) if key in lowering.keys]
        clocks = {id(t._held.clock) for t in given if isinstance(t, ShardedTensor)}
        detached = [i for i, node in enumerate(trace.outputs) if _mirrors(lowering.env[node], clocks)]
        recorded = {n: lowering.recorder.values.get(getattr(lowering.env[n], "_held", n)) for n in saved}
        results = [lowering.pinned(node, trace.pinned.get(i)) for i, node in enumerate(trace.outputs)]
        outputs = list(map(lowering.value_of, results + [lowering.env[node] for node in saved]))
    lowered = lowering.finish(outputs + [lowering.keys[key] for key in keys])
    return attrs.evolve(lowered, saved=recorded | dict.fromkeys(keys), detached=frozenset(detached))


def lower_backward(trace: Trace, forward: Lowered, tangents: Mapping[int, Like], policy: Policy) -> Lowered:
    """The program from the saved values, and the gradients of some outputs, to those of the inputs."""
    tables = _table_layouts(trace, [value.like for value in forward.program.inputs])

    def with_tables(node: fx.Node, call: Call) -> Choice:
        choice = policy(node, call)
        return Choice((), (tables[node],)) if node in tables and choice == Choice() else choice

    lowering, made = _Lowering(with_tables, backward=True), forward.program.outputs
    zero = simplify.zeros(trace, trace.tangents.keys() - tangents.keys())
    wanted = {i: node for i, node in trace.grads.items() if node not in zero}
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
        written = simplify.written(trace.nodes(backward=True))
        for node in trace.nodes(backward=True):
            lowering.replay(node, zero)
            if simplify.base(node) not in written:
                emit(node)
        for node in list(inputs_of):
            emit(node)
    return lowering.finish([])


def filled(arguments: Any, value: Callable[[fx.Node], Any]) -> Any:
    """A node's arguments, in ordinary lists and dicts, with the `value` of each node among them."""
    if isinstance(arguments, fx.Node):
        return value(arguments)
    if isinstance(arguments, dict):
        return {key: filled(item, value) for key, item in arguments.items()}
    if isinstance(arguments, list) or type(arguments) is tuple:
        return (list if isinstance(arguments, list) else tuple)([filled(item, value) for item in arguments])
    return arguments


def _mirrors(tensor: torch.Tensor, clocks: Collection[int]) -> bool:
    link = tensor._held.mirror if isinstance(tensor, ShardedTensor) else None
    while link is not None and id(link.source.clock) not in clocks:
        link = link.source.mirror
    return link is not None


class _PlainOps(_torch.TorchDispatchMode):
    def __init__(self, lowering: _Lowering) -> None:
        super().__init__()
        self.lowering = lowering

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, ShardedTensor) for kind in types):
            return NotImplemented
        result = op(*args, **kwargs or {})
        if op.namespace != "prim":
            self.lowering.plain(op, args, kwargs or {}, result)
        return result


class _Lowering(watch.Observer):
    """A `Value` stands for a list of shards, which aliases of a `Held` share, or for a fake plain tensor."""

    def __init__(self, policy: Policy, backward: bool) -> None:
        self.policy, self.backward, self.recorder = policy, backward, Recorder()
        self.env: dict[Any, Any] = {}
        self.keys: dict[int, Value] = {}  # by the key that the trace drew, so that a replayed draw is the same
        self.inputs: list[Value] = []
        self.body: list[Instruction] = []
        self.steps: dict[fx.Node, tuple[Call, Strategy]] = {}
        self.targets: dict[fx.Node, Layout] = {}
        self.owed: dict[int, Plan] = {}
        self._values: dict[int, tuple[Any, Value]] = {}
        self._emitted: set[Value] = set()
        self._to_draw: Iterator[int] = iter(())

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.recorder.scopes.forced = Scope(backward=self.backward)
        quiet = warnings.catch_warnings(action="ignore", category=FallbackWarning)  # the trace has warned
        with (
            without_data(self.recorder, self) as self._stack,
            torch.no_grad(),
            _torch.without_autocast(),
            quiet,
            _PlainOps(self),
        ):
            yield

    def finish(self, outputs: list[Value]) -> Lowered:
        program = Program(tuple(self.inputs), tuple(self.body), tuple(outputs))
        return Lowered(program, self.recorder.graph.nodes, self.steps, self.targets, self.owed, {})

    def given(self, item: Any, like: Like | None, recorded: Hashable = None) -> Any:
        self.inputs.append(Value(like))
        if like is None:
            self.keys[item] = self.inputs[-1]
            return None
        tensor = self.env[item] = blank(like)
        self._name(tensor._held.shards if isinstance(tensor, ShardedTensor) else tensor, self.inputs[-1])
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
        args, kwargs = filled(node.args, self.env.__getitem__), filled(node.kwargs, self.env.__getitem__)
        if op is operator.getitem:
            self.env[node] = list(leaves(args[0]))[args[1]]
        elif term := simplify.kept_term(node, zero):
            self.env[node] = self.env[term]
        else:
            self.recorder.scopes.forced, self._to_draw = node.meta["scope"], iter(node.meta["keys"])
            spare_generators((args, kwargs), self._stack)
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
            self.targets[node] = like.layout.reduced()
            self.owed[index] = plan_between(value.like.layout, self.targets[node])
        self._emitted.add(value.memory)
        self.body.append(Emit((value,), (), index))

    def value_of(self, tensor: torch.Tensor) -> Value:
        """A value with exactly this tensor's form."""
        if not isinstance(tensor, ShardedTensor):
            return self._values[id(tensor)][1]
        held = current(tensor._held)
        if self._value(held).like is not held.form:
            held = move(held, plan_between(held.form.layout, held.form.layout), borrow=held.plain is None)
        return self._value(held)

    def moved(self, plan: Plan, source: Held, result: Held, into: bool, borrow: bool) -> None:
        read = self._value(source)
        if into:
            self._add(Transfer, (read, self._value(result)), (), plan, False, writes=(1,))
        else:
            made = Value(result.form, read if borrow and not plan.communicates else None)
            self._add(Transfer, (read,), (self._name(result.shards, made),), plan, borrow)

    def computed(self, task: Task, operands: Sequence[Held], scalars: Sequence[Any], results: Sequence[Held]) -> None:
        reads = [*map(self._value, operands), *(self._values[id(s)][1] for s in scalars if isinstance(s, Key))]
        slots, base = itertools.count(len(operands)), None if task.offsets is None else reads[0]
        makes = tuple(self._name(held.shards, Value(held.form, base)) for held in results)
        others = tuple(Slot(next(slots)) if isinstance(s, Key) else s for s in scalars)
        self._add(Compute, tuple(reads), makes, task, others, writes=task.writes)

    def became_plain(self, held: Held, tensor: Any) -> None:
        read = self._value(held)
        self._add(Unwrap, (read,), (self._name(tensor, Value(like_of(tensor), read)),))

    def drew(self, key: int, *how: Any) -> None:
        traced = next(self._to_draw)
        if traced not in self.keys:
            self.keys[traced] = Value(None)
            self._add(Draw, (), (self.keys[traced],), *how)
        self._name(key, self.keys[traced])

    def plain(self, op: Any, args: tuple, kwargs: dict, result: Any) -> None:
        tensors = leaves_of((args, kwargs), _torch.FakeTensor)
        targets = list(map(id, written_leaves(op, args, kwargs)))
        reads, slots = tuple(self._values[id(t)][1] for t in tensors), itertools.count()
        new = {i: t for i, t in enumerate(leaves(result)) if isinstance(t, torch.Tensor) and id(t) not in targets}
        makes = tuple(self._name(t, Value(like_of(t), reads[0] if is_view(op) else None)) for t in new.values())
        call = LocalCall(op, *substitute((args, kwargs), _torch.FakeTensor, lambda _: Slot(next(slots))))
        picks = None if new.get(0) is result and result is not None else tuple(new)
        self._add(Plain, reads, makes, call, picks, writes=tuple(i for i, t in enumerate(tensors) if id(t) in targets))

    def _execute(self, node: fx.Node, args: tuple, kwargs: dict) -> Any:
        tensors = leaves_of((args, kwargs), torch.Tensor)
        call = describe(
            node.target, args, kwargs, [current(t._held) if isinstance(t, ShardedTensor) else t for t in tensors]
        )
        choice = self.policy(node, call)

        def proceed(op: Any, args: tuple, kwargs: dict) -> Any:
            if choice.inputs:
                layouts = iter(choice.inputs)
                args, kwargs = substitute((args, kwargs), torch.Tensor, lambda t: _placed(op, t, next(layouts)))
            return dispatch.execute(op, args, kwargs, choice.outputs)

        result = watch.through(proceed, node.target, args, kwargs)
        self.steps[node] = call, self.recorder.graph.nodes[-1].strategy
        return result

    def _value(self, held: Held) -> Value:
        return self._values[id(held.shards if held.plain is None else held.plain)][1]

    def _name(self, thing: Any, value: Value) -> Value:
        self._values[id(thing)] = thing, value
        return value

    def _add(self, kind: Any, *fields: Any, writes: tuple[int, ...] = ()) -> None:
        self.body.append(kind(*fields, writes=writes, node=self.recorder.latest))


def _placed(op: Any, tensor: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    if layout is None or not isinstance(tensor, ShardedTensor):
        return tensor
    held = current(tensor._held)
    if held.form.layout == layout:
        return tensor
    if is_view(op) or written_names(op) or (held.form.layout.pending and not layout.pending):
        return wrap(relaid(held, layout))
    return wrap(move(held, plan_between(held.form.layout, layout), borrow=True))


def _zeros(like: Like) -> torch.Tensor:
    return wrap(allocate(like, 0)) if isinstance(like, Form) else blank(like).zero_()


def _is_dense(tensor: torch.Tensor) -> bool:
    return same_strides(tensor.shape, tensor.stride(), dense_stride(tuple(tensor.shape), tensor.stride()))


def _table_layouts(trace: Trace, likes: Sequence[Any]) -> dict[fx.Node, Layout]:
    """An embedding's gradient is not given the table, so it is told the layout of the input that it ends in."""
    found, ends = {}, [(node, likes[i]) for i, node in trace.grads.items() if isinstance(likes[i], Form)]
    while ends:
        node, like = ends.pop()
        if node.target is aten.embedding_dense_backward.default and node.meta["like"].shape == like.shape:
            found[node] = like.layout.reduced().with_dtype(node.meta["like"].dtype)
        elif node.target in (aten.add.Tensor, aten._to_copy.default):
            ends += [(source, like) for source in node.all_input_nodes]
    return found
