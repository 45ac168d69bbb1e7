"""Tracing a function's forward and backward pass into programs of ops on whole tensors, without data.

A dispatch mode notes each op. `make_fx` could not also hold shardlang's own ops, and keep views and writes as they are.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import heapq
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.checkpoint import CheckpointFunction

from shardlang import _torch
from shardlang.core.errors import NeedsDataError, ShardingError, user_line
from shardlang.graph.program import Apply, Program, Value, results_of
from shardlang.graph.recording import Scopes
from shardlang.jit import trees
from shardlang.jit.captures import Captures
from shardlang.jit.masks import DropMasks
from shardlang.rules.call import dense_stride, leaves_of, substitute
from shardlang.rules.schemas import functional_twin, is_view, out_names, written_leaves
from shardlang.rules.traits import Phase
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import dispatch, gradient_layouts, observers, padding
from shardlang.tensor.abstract import AbstractValue, abstract_tensor, abstract_value, spare_generators, without_data
from shardlang.tensor.actions import LocalCall
from shardlang.tensor.local_shards import TensorMeta, meta_of
from shardlang.tensor.random_keys import fresh_key
from shardlang.tensor.sharded import ShardedTensor

_VALUES = "shardlang.value"
_SEED = 0x5EED_0F_7ACE


@attrs.frozen(eq=False)
class Trace:
    """The result of a view, or of an op that writes to its first operand, has that operand as its `base`."""

    forward: Program  # its inputs are the distinct tensors among: the arguments, the captures, and `fixed`
    backward: Program  # from the outputs' gradients to the inputs'. It also reads forward's values.
    differentiable: tuple[int, ...]  # the outputs that backward's inputs are the gradients of
    trained: tuple[int, ...]  # the inputs that its outputs are the gradients of
    feeds: Mapping[int, set[int]]  # by input, the outputs whose gradients can reach it
    parameters: frozenset[Value]
    captures: Captures
    fixed: tuple[torch.Tensor, ...]  # tensors that the function reached by some other way
    skeleton: trees.Skeleton  # of what it returns, and then of the values that it assigns
    places: tuple[int, ...]  # for each tensor in the skeleton, its place among the inputs and then the outputs
    assigned: tuple[tuple[Any, Any], ...]

    @functools.cached_property
    def joint(self) -> Program:
        """Both passes as one program."""
        forward, backward = self.forward, self.backward
        return Program(
            forward.inputs + backward.inputs, forward.body + backward.body, forward.outputs + backward.outputs
        )

    @functools.cached_property
    def tangents(self) -> dict[int, Value]:
        """The outputs' gradients, by output."""
        return dict(zip(self.differentiable, self.backward.inputs, strict=True))

    @functools.cached_property
    def grads(self) -> dict[int, Value]:
        """The inputs' gradients, by input."""
        return dict(zip(self.trained, self.backward.outputs, strict=True))

    @functools.cached_property
    def changing(self) -> set[Value]:
        """The memory that the function or its caller may write to."""
        return {value.memory for value in self.joint.outputs} | self.joint.written()

    @property
    def reshapes_in_place(self) -> bool:
        """If so, values may share memory in ways that their bases do not tell."""
        return any(torch.Tag.inplace_view in getattr(step.op, "tags", ()) for step in self.joint.body)


def trace(
    fn: Callable[..., Any],
    args: tuple,
    kwargs: dict,
    describe: Callable[[torch.Tensor], AbstractValue] = abstract_value,
) -> Trace:
    """Run `fn`, and the backward pass from all its results, on a stand-in for each tensor."""
    tracer = _Tracer(describe, drop_masks=True)
    try:
        try:
            return tracer.run(fn, args, kwargs)
        except RuntimeError:
            # Without its mask, attention saves other tensors, and autograd may object: to a later write to the keys,
            # or to a checkpoint whose second run could not see where the mask came from.
            if not tracer.masks.dropped:
                raise
        return _Tracer(describe, drop_masks=False).run(fn, args, kwargs)
    except (*_torch.NEEDS_DATA[:3], NeedsDataError) as error:
        what = error.what if isinstance(error, NeedsDataError) else getattr(error, "func", "an op")
        raise untraceable(f"{what} needs the data", "Use torch.where, or jit the parts around it.", error) from error


def untraceable(problem: str, advice: str, error: BaseException | None = None) -> ShardingError:
    return ShardingError(f"jit cannot trace {user_line(error)}: {problem}.\n  {advice}")


class _Mode(_torch.TorchDispatchMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs or {})
        return self.tracer.call(op, args, kwargs or {}, _run)


def _run(op: Any, args: tuple, kwargs: dict) -> Any:
    sharded = leaves_of((args, kwargs), ShardedTensor)
    return dispatch.execute(op, args, kwargs) if sharded else op(*args, **kwargs)


class _Input(NamedTuple):
    real: torch.Tensor
    stand_in: torch.Tensor
    value: Value


class _Tracer(observers.Observer):
    """Aten ops reach `call` through a dispatch mode, and shardlang's own through the observer's hook."""

    traces = True

    def __init__(self, describe: Callable[[torch.Tensor], AbstractValue], drop_masks: bool) -> None:
        self.scopes, self.describe = Scopes(), describe
        self.body: list[Apply] = []
        self.values: dict[int, tuple[torch.Tensor, Value]] = {}  # by a traced tensor's id, it and its latest value
        self.inputs: dict[int, _Input] = {}  # by the real tensor's id
        self.fixed: dict[int, _Input] = {}
        self.captures = Captures(self.stand_in)
        self.masks = DropMasks(self.body, self.values if drop_masks else {})
        self.busy = self.in_backward = False
        self.outer_node = _torch.backward_node()
        self.keys: list[int] = []
        self.plain_keys: set[int] = set()

    def run(self, fn: Callable[..., Any], args: tuple, kwargs: dict) -> Trace:
        given, skeleton = trees.flatten((args, kwargs))
        metas = [self.describe(tensor) for tensor in given]  # this may refresh a view, which takes data
        with without_data(self, plain=True) as self.stack, _torch.as_compiling(), _torch.without_cast_cache():
            torch.default_generator.manual_seed(_SEED)
            stand_ins = [self.stand_in(tensor, f"input {i}", metas[i]) for i, tensor in enumerate(given)]
            arguments = trees.unflatten(skeleton, stand_ins)
            try:
                for value in (fn, *trees.constants(skeleton)):
                    self.captures.add(value)
                found = register_module_forward_pre_hook(lambda module, _: self.captures.add(module))
                with found, self.scopes.following(), self.masks, _Mode(self):
                    result = fn(*arguments[0], **arguments[1])
                    self._check(arguments, stand_ins, skeleton)
                    assigned = self.captures.assignments(self.is_traced)
                    return self._finish(result, assigned)
            finally:
                self.captures.restore(self.is_traced)

    def is_traced(self, value: Any) -> bool:
        return id(value) in self.values

    def stand_in(self, real: torch.Tensor, name: str, meta: Any = None, is_fixed: bool = False) -> torch.Tensor:
        table = self.fixed if is_fixed else self.inputs
        if self.is_traced(real):
            return real
        if id(real) not in table:
            with self._aside():
                with _torch.without_modes(), observers.observing(alone=True):
                    meta = meta or self.describe(real)
                tensor = abstract_tensor(meta)
                tensor = padding.carry(real, tensor) if isinstance(meta, TensorMeta) else tensor
                tensor.requires_grad_(real.requires_grad and not is_fixed)
            tensor._is_param = isinstance(real, nn.Parameter)
            table[id(real)] = _Input(real, tensor, self._bind(tensor, name=name))
        return table[id(real)].stand_in

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        if self.busy:
            return proceed(op, args, kwargs)
        node = None if self.in_backward or not isinstance(op, _torch.OpOverload) else _torch.backward_node()
        if hasattr(node, "variable") and node is not self.outer_node:  # the node that sets a leaf's .grad
            raise untraceable("the function calls backward()", "Return the loss, and call backward() on that.")
        if op is torch.ops.aten.lift_fresh.default:  # `torch.tensor(data)`, whose data the program keeps
            call, operands = LocalCall(torch.ops.aten.lift_fresh_copy.default, tuple(args)), []
        else:
            args, kwargs = substitute((args, kwargs), torch.Tensor | TensorMeta, self._traced)
            call, operands = LocalCall.of(op, args, kwargs, torch.Tensor), leaves_of((args, kwargs), torch.Tensor)
        spare_generators((args, kwargs), self.stack)
        self.keys = []
        with self._aside():
            returned = proceed(op, args, kwargs)
            if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
                self._note_plain_draw(args)
        if returned is None or leaves_of(returned, torch.Tensor):
            self._add(call, operands, returned)
        return returned

    def drew(self, key: int, *how: Any) -> None:
        self.keys.append(int(key))

    def _add(self, call: LocalCall, operands: list[torch.Tensor], returned: Any) -> None:
        op, reads = call.fn, tuple(map(self._value, operands))
        for tensor, value in zip(operands, reads, strict=True):
            if isinstance(tensor, ShardedTensor):
                gradient_layouts.note(tensor, _VALUES, value)
        phase, differentiates = observers.phase(), []
        if not self.in_backward and phase is not Phase.INFERENCE:
            phase = Phase.FORWARD
        elif phase is Phase.BACKWARD:
            differentiates = gradient_layouts.noted(_VALUES, lambda t: self._value(t) if self.is_traced(t) else None)
        aliases = is_view(op) or (functional_twin(op) and not out_names(op))
        results, picks = results_of(returned, lambda leaf: isinstance(leaf, torch.Tensor))
        makes = tuple(self._bind(tensor, reads[0] if aliases else None) for tensor in results)
        writes = tuple(target.number for target in written_leaves(op, call.args, call.kwargs) if target is not None)
        known = (phase, self.scopes.here(), self.in_backward, tuple(self.keys), tuple(differentiates))
        self.body.append(Apply(reads, makes, call, picks, *known, writes=writes))

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Ops in the block are not traced."""
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    def _bind(self, tensor: torch.Tensor, base: Value | None = None, name: str = "") -> Value:
        value = Value(tensor._local.meta if isinstance(tensor, ShardedTensor) else abstract_value(tensor), base, name)
        self.values[id(tensor)] = tensor, value
        return value

    def _value(self, tensor: torch.Tensor) -> Value:
        return self.values[id(tensor)][1]

    def _traced(self, value: Any) -> Any:
        if isinstance(value, TensorMeta):
            return value.on(NO_DATA)
        if not self.is_traced(value) and value.requires_grad and (not value.is_leaf or _torch.count_hooks(value)):
            raise untraceable("a tensor with a history or hooks comes from outside the function", "Pass it in.")
        return self.stand_in(value, "a constant", is_fixed=True)

    def _note_plain_draw(self, args: tuple) -> None:
        if not leaves_of(args, ShardedTensor):
            if (key := fresh_key()) in self.plain_keys:
                raise untraceable("checkpointing replays a random draw of a plain tensor", "Shard that tensor.")
            self.plain_keys.add(key)

    def _check(self, arguments: Any, stand_ins: list[torch.Tensor], skeleton: trees.Skeleton) -> None:
        now, shape = trees.flatten(arguments)
        reshaped = any(row.stand_in.shape != row.real.shape for row in self.inputs.values())
        if reshaped or shape != skeleton or any(map(operator.is_not, now, stand_ins)):
            raise untraceable("the function changes what an argument holds, such as a cache", "Return the new value.")
        if torch.initial_seed() != _SEED:
            raise untraceable("the function seeds the random generator", "Seed it before the call.")

    def _finish(self, result: Any, assigned: list[tuple[Any, Any, torch.Tensor]]) -> Trace:
        returned, skeleton = trees.flatten((result, [value for _, _, value in assigned]))
        returned = [tensor if self.is_traced(tensor) else tensor.view_as(tensor) for tensor in returned]
        inputs = [*self.inputs.values(), *self.fixed.values()]
        places = {id(row.stand_in): i for i, row in enumerate(inputs)}
        outputs = list({id(tensor): tensor for tensor in returned if id(tensor) not in places}.values())
        places |= {id(tensor): len(inputs) + i for i, tensor in enumerate(outputs)}
        output_values = tuple(map(self._value, outputs))
        sources = [row.stand_in for row in self.inputs.values()] + [row.real for row in self.fixed.values()]
        reached = _reached_from(outputs)
        tangents, grads = self._backward(outputs, sources, reached)
        if len(inputs) != len(self.inputs) + len(self.fixed):
            raise untraceable("its backward pass reads a tensor that its forward pass does not", "Pass it in.")
        body = self.masks.without_repeats({*output_values, *grads.values()})
        by_leaf = {id(node.variable): found for node, found in reached.items() if hasattr(node, "variable")}
        return Trace(
            Program(tuple(row.value for row in inputs), tuple(s for s in body if not s.backward), output_values),
            Program(tuple(tangents.values()), tuple(s for s in body if s.backward), tuple(grads.values())),
            differentiable=tuple(tangents),
            trained=tuple(grads),
            feeds={i: by_leaf.get(id(tensor), set()) for i, tensor in enumerate(sources)},
            parameters=frozenset(row.value for row in inputs if isinstance(row.real, nn.Parameter)),
            captures=self.captures,
            fixed=tuple(row.real for row in self.fixed.values()),
            skeleton=skeleton,
            places=tuple(places[id(tensor)] for tensor in returned),
            assigned=tuple((home, key) for home, key, _ in assigned),
        )

    def _backward(
        self, outputs: list[Any], inputs: list[Any], nodes: Iterable[Any]
    ) -> tuple[dict[int, Value], dict[int, Value]]:
        """The gradients of the outputs and of the inputs, by place. `nodes` are those of autograd's graph."""
        live, wanted = ({i: t for i, t in enumerate(tensors) if t.requires_grad} for tensors in (outputs, inputs))
        if not live or not wanted:
            return {}, {}
        if any(_torch.function_of(node) is CheckpointFunction for node in nodes):
            raise untraceable("it has a reentrant checkpoint", "Pass use_reentrant=False.")
        self.in_backward = True
        with self._aside():
            tangents = [abstract_tensor(_dense(self._value(output).meta)) for output in live.values()]
        given = dict(zip(live, map(self._bind, tangents), strict=True))
        with _torch.without_autocast():
            found = _torch.grad_under_modes([*live.values()], [*wanted.values()], tangents)
        return given, {i: self._value(grad) for i, grad in zip(wanted, found, strict=True) if grad is not None}


def _reached_from(outputs: list[torch.Tensor]) -> dict[Any, set[int]]:
    """For each node of autograd's graph, the outputs that lead to it. Late nodes go first, so most are visited once."""
    reached: dict[Any, set[int]] = collections.defaultdict(set)
    waiting: list[tuple[int, int, Any]] = []

    def reach(node: Any, places: set[int]) -> None:
        if node is not None and not places <= reached[node]:
            reached[node] |= places
            heapq.heappush(waiting, (-_torch.node_number(node), id(node), node))

    for i, output in enumerate(outputs):
        reach(output.grad_fn, {i})
    while waiting:
        node = heapq.heappop(waiting)[2]
        for earlier, _ in node.next_functions:
            reach(earlier, reached[node])
    return reached


def _dense(meta: AbstractValue) -> AbstractValue:
    stride = dense_stride(meta.shape)
    if isinstance(meta, TensorMeta):
        return meta_of(meta.layout.reduced(), stride, meta.device, NO_DATA)
    return meta._replace(stride=stride)
