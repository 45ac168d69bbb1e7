"""`record` makes the graph of the sharded ops that run, and `strict` refuses those that would move data."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from shardlang import _torch
from shardlang.core.cuts import whole
from shardlang.core.errors import ShardingError, user_line
from shardlang.core.layout import Layout
from shardlang.graph.nodes import Graph, Node, link, relinked
from shardlang.graph.program import Apply, Instruction, Scope, Value, results_of
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.rules.call import Result, leaves_of, substitute
from shardlang.rules.schemas import is_view, written_leaves, written_names
from shardlang.rules.strategy import Strategy
from shardlang.rules.traits import Phase
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import observers
from shardlang.tensor.abstract import abstract_tensor, spare_generators, without_data
from shardlang.tensor.actions import LocalCall
from shardlang.tensor.dispatch import dispatch
from shardlang.tensor.local_shards import LocalShards, Memory, dense_meta
from shardlang.tensor.sharded import ShardedTensor


@contextlib.contextmanager
def record() -> Iterator[Graph]:
    """Record the ops on sharded tensors in the block, those of a backward pass included."""
    recorder = Recorder()
    with recorder.scopes.following(), observers.observing(recorder):
        yield recorder.graph


class Recorder(observers.Observer):
    """Makes a node of each outermost op. The parts of an op that is made of others count toward it."""

    def __init__(self) -> None:
        self.graph, self.scopes = Graph(), Scopes()
        self.values: weakref.WeakKeyDictionary[LocalShards, Value] = weakref.WeakKeyDictionary()
        self._parameters: dict[str, Value] = {}
        self._open: Node | None = None
        self._depth = 0
        self._chosen: Strategy | None = None
        self._local: list[Plan] = []
        self._makers: weakref.WeakKeyDictionary[LocalShards, Node] = weakref.WeakKeyDictionary()
        self._writers: dict[int, tuple[Memory, Node]] = {}  # by memory, so that views see each other's writes

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        outermost = self._open is None
        if outermost:
            operands = leaves_of((args, kwargs), ShardedTensor)
            before = [(tensor._local, tensor._local.memory.version) for tensor in operands]
            node = self._open = self._node(str(op), self.scopes.here())
            self._chosen, self._local = None, []
            reads, phase = tuple(map(self._value, leaves_of((args, kwargs), torch.Tensor))), observers.phase()
        self._depth += 1
        try:
            result = proceed(op, args, kwargs)
        finally:
            self._depth -= 1
            self._open = None if outermost else self._open
        if outermost:
            node.step = self._instruction(op, args, kwargs, reads, phase, result)
            self._finish(node, op, operands, before, result)
        return result

    def chose(self, strategy: Strategy) -> None:
        if self._depth == 1:
            self._chosen = strategy

    def fell_back(self, op: Any) -> None:
        if self._open:
            self._open.fallback = True

    def moving(self, plan: Plan, explicit: bool) -> None:
        self._local.append(plan)
        if plan.communicates:
            node = self._open or self._add(self._node("refresh_view", self.scopes.here()))
            node.plans.append(plan)
            node.explicit |= explicit
            if node is not self._open:
                node.inputs, node.strategy = (plan.src,), Strategy((plan,), (plan.dst,))

    def replayed(self, nodes: Sequence[Node]) -> None:
        for copy in relinked({node: attrs.evolve(node, plans=list(node.plans)) for node in nodes}):
            self._add(copy)

    @property
    def latest(self) -> Node | None:
        """The op that is running, or else the last one."""
        return self._open or next(reversed(self.graph.nodes), None)

    def _parameter_of(self, tensor: ShardedTensor, local: LocalShards) -> str:
        """The name of the parameter that the tensor is, or is a view of."""
        return self.scopes.names.get(local) or tensor.__dict__.get("_shardlang_name", "")

    def _value(self, tensor: torch.Tensor) -> Value:
        if not isinstance(tensor, ShardedTensor):
            stride = tensor.stride() if tensor.layout == torch.strided else ()
            return Value(Result(tuple(tensor.shape), stride, tensor.dtype, tensor.device))
        local = tensor._local
        if local not in self.values:
            value = Value(local.meta.on(NO_DATA), name=self._parameter_of(tensor, local))
            self.values[local] = self._parameters.setdefault(value.name, value) if value.name else value
        return self.values[local]

    def _instruction(self, op: Any, args: tuple, kwargs: dict, reads: tuple, phase: Phase, result: Any) -> Instruction:
        """Only aten's ops on one mesh are kept to be run again. The arguments of others may hold on to data."""
        results, picks = results_of(result, lambda leaf: isinstance(leaf, ShardedTensor))
        makes = tuple(self.values.setdefault(t._local, Value(t._local.meta.on(NO_DATA))) for t in results)
        meshes = {value.meta.layout.mesh for value in reads if value.is_sharded}
        dense = all(len(value.meta.stride) == value.meta.ndim for value in reads)
        if isinstance(op, _torch.OpOverload) and len(meshes) == 1 and dense and makes:
            return Apply(reads, makes, LocalCall.of(op, args, kwargs, torch.Tensor), picks, phase)
        return Instruction(reads, makes)

    def _node(self, op: str, scope: Scope) -> Node:
        return Node(-1, op, *scope)

    def _add(self, node: Node) -> Node:
        node.id = len(self.graph.nodes)
        self.graph.nodes.append(node)
        return node

    def _finish(
        self, node: Node, op: Any, operands: list[Any], before: list[tuple[LocalShards, int]], result: Any
    ) -> None:
        results = [leaf._local for leaf in leaves_of(result, ShardedTensor)]
        read = [self._parameter_of(tensor, local) for tensor, (local, _) in zip(operands, before, strict=True)]
        node.params = tuple(dict.fromkeys(filter(None, read)))
        node.inputs = tuple(local.meta.layout for local, _ in before)
        layouts = tuple(local.meta.layout for local in results)
        plans = self._chosen.plans if self._chosen else tuple(map(self._plan_from, node.inputs))
        node.strategy = Strategy(plans, layouts, self._chosen.placement if self._chosen else None)
        if not is_view(op) and not written_names(op):
            node.allocated = sum(layout.nbytes for layout in layouts)
        for local, time in before:
            for earlier in (self._makers.get(local), self._writers.get(id(local.memory), (None, None))[1]):
                if earlier is not None and earlier is not node:
                    link(earlier, node)
            if local.memory.version != time:
                self._writers[id(local.memory)] = local.memory, node
        for local in results:
            self._makers[local] = node
            if is_view(op) and read[0]:
                self.scopes.names[local] = read[0]
        self._add(node)

    def _plan_from(self, layout: Layout) -> Plan:
        """For an op with no rule of its own: the first plan that it ran on an operand in `layout`."""
        for i, plan in enumerate(self._local):
            if plan.src == layout:
                return self._local.pop(i)
        return plan_between(layout, layout)


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """In this block, an implicit move of data raises before it starts. Finishing a reduction is allowed."""
    with observers.observing(_Strict()):
        yield


class _Strict(observers.Observer):
    forbids_moves = True

    def __init__(self, advises: bool = True) -> None:
        self.advises = advises
        self.calls: list[tuple[Any, tuple, dict]] = []
        self.strategy: Strategy | None = None  # of the outermost call

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        if not self.calls:
            self.strategy = None
        self.calls.append((op, args, kwargs))
        try:
            return proceed(op, args, kwargs)
        finally:
            self.calls.pop()

    def chose(self, strategy: Strategy) -> None:
        if len(self.calls) == 1:
            self.strategy = strategy

    def moving(self, plan: Plan, explicit: bool) -> None:
        if plan.moves and not explicit:
            # The user cannot reshard the operands of a backward op.
            advises = self.advises and self.calls and _torch.backward_node() is None
            advice = _advice(*self.calls[0], self.strategy) if advises else ""
            raise _refusal(plan, self.calls[0][0] if self.calls else "a view", user_line(), advice)

    def replayed(self, nodes: Sequence[Any]) -> None:
        for node in nodes:
            for plan in node.plans:
                if plan.moves and not node.explicit:
                    raise _refusal(plan, node.op, node.line)


def _refusal(plan: Plan, op: Any, line: str, advice: str = "") -> ShardingError:
    return ShardingError(f"{op} at {line} would move data, which strict() forbids\n  {plan!r}{advice}")


def _advice(op: Any, args: tuple, kwargs: dict, strategy: Strategy | None) -> str:
    """Reshards of the operands after which the op was seen to move nothing; empty if none is found."""
    tensors = leaves_of((args, kwargs), torch.Tensor)
    metas = {i: tensor._local.meta for i, tensor in enumerate(tensors) if isinstance(tensor, ShardedTensor)}
    written = set(map(id, written_leaves(op, args, kwargs)))  # a reshard is a copy, which would take the write
    given = {i: meta.layout for i, meta in metas.items() if id(tensors[i]) not in written}

    def passes(changes: dict[int, Layout]) -> bool:
        with contextlib.suppress(Exception), without_data(_Strict(advises=False)) as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            spare_generators((args, kwargs), stack)
            operands = list(tensors)
            for i, meta in metas.items():
                new = dense_meta(changes[i], meta.device, NO_DATA, meta.stride) if i in changes else meta.on(NO_DATA)
                operands[i] = abstract_tensor(new)
            remaining = iter(operands)
            dispatch(op, *substitute((args, kwargs), torch.Tensor, lambda _: next(remaining)))
            return True
        return False

    if passes({}):  # what moves is not an operand, but the tensor that one is a view of
        return ""
    for layouts in _candidates(given, strategy):
        changes = {i: layout for i, layout in layouts.items() if layout != given[i]}
        if changes and passes(changes):
            asked = [
                f'operand {i}, {new.shape} as "{given[i].spec}", with .reshard("{new.spec}")'
                for i, new in changes.items()
            ]
            return f"\n  If the move is meant, ask for it first: {'; '.join(asked)}."
    return ""


def _candidates(given: dict[int, Layout], strategy: Strategy | None) -> Iterator[dict[int, Layout]]:
    """The layouts that the op chose; then one operand with one dimension gathered; then all gathered."""
    if strategy is not None:
        yield {i: plan.dst for i, plan in enumerate(strategy.plans) if i in given and plan.moves}
    for i, layout in given.items():
        for dim, size in enumerate(layout.shape):
            yield {i: layout.with_cuts(whole(size) if d == dim else cut for d, cut in enumerate(layout.cuts))}
    yield {i: layout.gathered() for i, layout in given.items()}


class Scopes:
    """Where in the user's model each op runs. A backward op belongs to the forward op that it differentiates."""

    def __init__(self) -> None:
        self.names: weakref.WeakKeyDictionary[LocalShards, str] = weakref.WeakKeyDictionary()  # of parameters
        self.forced: Scope | None = None  # set while a traced op is evaluated
        self._paths: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._stack: list[str] = []
        self._forward: dict[int, Scope] = {}  # by the number of autograd's node
        # A reentrant checkpoint makes nodes during one backward pass, and runs them in another. On a GPU it does so
        # on backward's thread, whose numbers may be those of other nodes.
        self._recomputed: dict[int, tuple[int, Scope]] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def here(self) -> Scope:
        if self.forced is not None:
            return self.forced
        node = _torch.backward_node()
        if node is not None and not self._stack:
            return (self._made_by(_torch.node_number(node)) or Scope(line=user_line()))._replace(backward=True)
        scope = Scope(self._stack[-1] if self._stack else "", user_line(), node is not None)
        number = _torch.next_node_number() - 1
        if node is None:
            self._recomputed.clear()
            self._forward.setdefault(number, scope)
        elif torch.is_grad_enabled():
            self._recomputed.setdefault(number, (_torch.backward_id(), scope))
        return scope

    def _made_by(self, number: int) -> Scope | None:
        made_in, scope = self._recomputed.get(number, (None, None))
        return scope if scope and made_in != _torch.backward_id() else self._forward.get(number)

    def _enter(self, module: nn.Module, args: Any) -> None:
        if module not in self._paths:
            prefix = self._stack[-1] if self._stack else ""
            for path, inner in module.named_modules(prefix=prefix):
                self._paths.setdefault(inner, path)
            for name, parameter in module.named_parameters(prefix):
                if isinstance(parameter, ShardedTensor):
                    self.names.setdefault(parameter._local, name)
        # A module that several layers share counts toward the one that calls it.
        path, caller = self._paths[module], self._stack[-1] if self._stack else ""
        self._stack.append(path if not caller or path.startswith(f"{caller}.") else caller)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._stack:
            self._stack.pop()
