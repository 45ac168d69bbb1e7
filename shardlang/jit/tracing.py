"""Tracing a function's forward and backward pass into programs of ops on whole tensors, without data.

A dispatch mode notes each op. `make_fx` could not also hold shardlang's own ops, and keep views and writes as they are.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import heapq
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from shardlang import _torch
from shardlang.core.errors import EagerOnlyError, NeedsDataError, ShardingError, needs_data, user_line
from shardlang.core.layout import Layout
from shardlang.graph.program import Apply, Program, Scope, Value, results_of
from shardlang.graph.recording import Scopes
from shardlang.jit import buffers, effects, trees
from shardlang.jit.aliases import Aliases
from shardlang.jit.captures import Captures
from shardlang.jit.holders import Change, Holders
from shardlang.jit.masks import DropMasks
from shardlang.jit.traces import Trace
from shardlang.rules.call import dense_stride, leaves_of, substitute
from shardlang.rules.schemas import functional_twin, is_view, out_names, written_leaves
from shardlang.rules.table import TABLE
from shardlang.rules.traits import Phase
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import dispatch, gradient_layouts, observers, padding
from shardlang.tensor.abstract import (
    AbstractValue,
    EscapedTensor,
    abstract_tensor,
    abstract_value,
    escaped_error,
    mark_escaped,
    profiled,
    spare_generators,
    without_data,
)
from shardlang.tensor.actions import LocalCall
from shardlang.tensor.local_shards import TensorMeta, meta_of
from shardlang.tensor.random_keys import fresh_key
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.wrappers import innermost

_VALUES = "shardlang.value"
_SEED = 0x5EED_0F_7ACE
_HOOKING = (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook)


def trace(
    fn: Callable[..., Any],
    args: tuple,
    kwargs: dict,
    describe: Callable[[torch.Tensor], AbstractValue] = abstract_value,
) -> Trace:
    """Run `fn`, and the backward pass from all its results, on a stand-in for each tensor.

    Its effects on Python's state stay, unless this raises.
    """
    return trace_with(functools.partial(Tracer, describe), fn, args, kwargs)


def trace_with(make_tracer: Callable[..., Tracer], fn: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    tracer = make_tracer(True, {})
    try:
        try:
            traced = tracer.run(fn, args, kwargs)
        except (RuntimeError, EagerOnlyError):
            # Without its mask, attention saves other tensors, and autograd may object: to a later write to the keys,
            # or to a checkpoint whose second run could not see where the mask came from.
            if not tracer.masks.dropped:
                raise
            tracer = make_tracer(False, {})
            traced = tracer.run(fn, args, kwargs)
        if not tracer.buffers.better:
            return traced
        traced.captures.undo_effects()
        return make_tracer(tracer.masks.dropped, tracer.buffers.better).run(fn, args, kwargs)
    except (*_torch.NEEDS_DATA, NeedsDataError) as error:
        raise _lacks_data(error) from error


def what_needs_data(error: BaseException) -> str:
    what = error.what if isinstance(error, NeedsDataError) else getattr(error, "func", "an op")
    return f"{what} needs the data"


def _lacks_data(error: BaseException) -> ShardingError:
    return untraceable(what_needs_data(error), "Use torch.where, or jit the parts around it.", error)


def untraceable(problem: str, advice: str, error: BaseException | None = None) -> ShardingError:
    return ShardingError(f"jit cannot trace {user_line(error)}: {problem}.\n  {advice}")


class TrainingStepError(ShardingError):
    """The function calls `backward()` or uses `.grad`, so it is not one forward pass. `step_tracing` can trace it."""


def _trains(what: str) -> TrainingStepError:
    return TrainingStepError(str(untraceable(f"the function {what}", "Return the loss, and leave that to the caller.")))


class _Mode(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with profiled(None):
            if _torch.is_higher_order(op):
                raise EagerOnlyError(f"it calls {op.name()}, which takes functions as arguments, at {user_line()}")
            if op.namespace in ("prim", "profiler"):
                return op(*args, **kwargs or {})
            definition = TABLE.lookup(op)
            if definition.reads_autograd and definition.implementation and leaves_of(args, ShardedTensor):
                result = definition.implementation(op, *args, **kwargs or {})
                if result is not NotImplemented:
                    return result
            return self.tracer.call(op, args, kwargs or {}, _run)


def _run(op: Any, args: tuple, kwargs: dict) -> Any:
    sharded = leaves_of((args, kwargs), ShardedTensor)
    return dispatch.execute(op, args, kwargs) if sharded else op(*args, **kwargs)


class _Attributes(TorchFunctionMode):
    """Catches what would change a stand-in, and so never reach the real tensor: its gradient, data or hooks."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, fn: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        attribute = getattr(fn, "__self__", None)
        if attribute is torch.Tensor.grad and not self.tracer.busy:
            if fn.__name__ == "__get__":
                return self.tracer.read_gradient(args[0])
            return self.tracer.write_gradient(args[0], args[1] if fn.__name__ == "__set__" else None)
        if fn in (torch.Tensor.backward, torch.autograd.backward) and not self.tracer.busy:
            return self.tracer.backward(*args, **kwargs or {})
        if fn is torch.Tensor.item and not self.tracer.busy:
            return self.tracer.item(args[0])
        if attribute is torch.Tensor.data and fn.__name__ == "__set__" and not self.tracer.busy:
            raise needs_data("setting .data", ": in a traced function, use copy_")
        if fn in _HOOKING and any(args[0] is row.stand_in for row in self.tracer.inputs.values()):
            raise EagerOnlyError(f"it sets a hook on an input, at {user_line()}")
        result = fn(*args, **kwargs or {})
        if fn in buffers.FACTORIES and self.tracer.is_traced(result) and not self.tracer.busy:
            result = self.tracer.buffers.made(result)
        only_asks = getattr(fn, "__name__", "") == "__get__" and not isinstance(result, torch.Tensor)
        if self.tracer.in_transform and not self.tracer.busy and not only_asks:
            for tensor in leaves_of((args, kwargs), torch.Tensor):
                if _torch.is_wrapper(tensor) and not self.tracer.wraps_traced(tensor):  # it would pass for a constant
                    raise EagerOnlyError(f"it reads a tensor of torch.func that it was not given, at {user_line()}")
        return result


class _Computed(torch.autograd.Function):
    """Stands for the history of an input that is not a leaf, so that the function may write to it."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, meta: AbstractValue) -> torch.Tensor:
        return abstract_tensor(meta)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, None


class _Input(NamedTuple):
    real: torch.Tensor
    stand_in: torch.Tensor
    value: Value
    leaf: torch.Tensor | None  # where its gradient is taken
    history: Any  # the stand-in's first `grad_fn`


class Tracer(observers.Observer):
    """Aten ops reach `call` through a dispatch mode, and shardlang's own through the observer's hook."""

    traces = True

    def __init__(
        self, describe: Callable[[torch.Tensor], AbstractValue], drop_masks: bool, buffer_layouts: Mapping[int, Layout]
    ) -> None:
        self.scopes, self.describe = Scopes(), describe
        self.body: list[Apply] = []
        self.values: dict[int, tuple[torch.Tensor, Value]] = {}  # by a traced tensor's id, it and its latest value
        self.tensors: dict[Value, torch.Tensor] = {}
        self.inputs: dict[int, _Input] = {}  # by the real tensor's id
        self.fixed: dict[int, _Input] = {}
        self.captures = Captures(self.stand_in, self.takes_over)
        self.buffers = buffers.Buffers(buffer_layouts)
        self.masks = DropMasks(self.body, self.values if drop_masks else {})
        self.busy = self.in_backward = False
        self.outer_node, self.in_transform = _torch.backward_node(), _torch.in_transform()
        self.latest_node = _torch.next_node_number() - 1
        self.keys: list[int] = []
        self.plain_keys: set[int] = set()

    def run(self, fn: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        given, skeleton = trees.flatten((args, kwargs))
        metas = [self.describe(tensor) for tensor in given]  # this may refresh a view, which takes data
        roots = (fn, *trees.constants(skeleton), *_torch.global_module_hooks())
        traced, draws = None, effects.generator_states()
        try:
            with without_data(self, plain=True) as self.stack, _torch.as_compiling(), _torch.without_cast_cache():
                torch.default_generator.manual_seed(_SEED)
                stand_ins = [self.stand_in(tensor, f"input {i}", metas[i]) for i, tensor in enumerate(given)]
                arguments = trees.unflatten(skeleton, stand_ins)
                holders = Holders(arguments)
                with (
                    self.captures.following(roots),
                    self.scopes.following(),
                    self.masks,
                    _Attributes(self),
                    _Mode(self),
                ):
                    result = fn(*arguments[0], **arguments[1])
                    with self._aside():
                        changes = holders.take_changes()
                    self._check(arguments, stand_ins, skeleton)
                    traced = self._finish(*self._results(result, changes, holders))
            effects.warn_of_draws(draws)
            return traced
        finally:
            self.captures.finish(self.is_traced, self.wraps_traced)
            if traced is None:
                self.captures.undo_effects()
            for tensor in self.tensors.values():
                mark_escaped(tensor)

    def is_traced(self, value: Any) -> bool:
        return id(value) in self.values

    def takes_over(self, value: Any) -> bool:
        """Whether the tracer itself answers for an object that the function can reach."""
        return False

    def backward(self, *args: Any, **kwargs: Any) -> None:
        raise _trains("calls backward()")

    def read_gradient(self, tensor: torch.Tensor) -> torch.Tensor | None:
        raise _trains("reads .grad")

    def write_gradient(self, tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
        raise _trains("sets .grad")

    def item(self, tensor: torch.Tensor) -> Any:
        """Only a step can put off reading it."""
        try:
            return tensor.item()
        except (*_torch.NEEDS_DATA, NeedsDataError) as error:
            raise TrainingStepError(str(_lacks_data(error))) from error

    def wraps_traced(self, value: Any) -> bool:
        """Whether it is a traced tensor, or a wrapper of `torch.func` around one."""
        return isinstance(value, torch.Tensor) and self.is_traced(innermost(value))

    def stand_in(self, real: torch.Tensor, name: str, meta: Any = None, is_fixed: bool = False) -> torch.Tensor:
        table = self.fixed if is_fixed else self.inputs
        if self.wraps_traced(real):
            return real
        if id(real) not in table:
            with self._aside(), _torch.outside_transforms():
                with _torch.without_modes(), observers.observing(alone=True):
                    meta = meta or self.describe(real)
                tensor = leaf = abstract_tensor(meta).requires_grad_(real.requires_grad and not is_fixed)
                if leaf.requires_grad and not real.is_leaf:
                    with torch.enable_grad():
                        tensor = _Computed.apply(leaf, meta)
                tensor = padding.carry(real, tensor) if isinstance(meta, TensorMeta) else tensor
            tensor._is_param = isinstance(real, nn.Parameter)
            source = (real if is_fixed else leaf) if real.requires_grad else None
            table[id(real)] = _Input(real, tensor, self._bind(tensor, name=name), source, tensor.grad_fn)
        return table[id(real)].stand_in

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        if self.busy:
            return proceed(op, args, kwargs)
        node = None if self.in_backward or not isinstance(op, _torch.OpOverload) else _torch.backward_node()
        if hasattr(node, "variable") and node is not self.outer_node:  # the node that sets a leaf's .grad
            raise untraceable("it calls backward() out of jit's sight", "Call loss.backward() in the function itself.")
        if op is torch.ops.aten.lift_fresh.default:  # `torch.tensor(data)`, whose data the program keeps
            call, operands = LocalCall(torch.ops.aten.lift_fresh_copy.default, tuple(args)), []
        else:
            args, kwargs = substitute((args, kwargs), torch.Tensor | TensorMeta, self._traced)
            call, operands = LocalCall.of(op, args, kwargs, torch.Tensor), leaves_of((args, kwargs), torch.Tensor)
        spare_generators((args, kwargs), self.stack)
        # The scope is noted first, since a per-shard op makes autograd nodes of its own as it runs.
        self.keys, scope, number = [], self.scopes.here(), self._autograd_node(operands)
        with self._aside():
            returned = proceed(op, args, kwargs)
            if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
                self._note_plain_draw(args)
        if returned is None or leaves_of(returned, torch.Tensor):
            self._add(call, operands, returned, scope, number)
        return returned

    def drew(self, key: int, *how: Any) -> None:
        self.keys.append(int(key))

    def _autograd_node(self, operands: list[torch.Tensor]) -> int:
        """Autograd makes an op's node just before the op runs, and a custom function's before all of its ops."""
        if (running := _torch.backward_node()) is not None and self.in_backward:
            return _torch.node_number(running)
        before, self.latest_node = self.latest_node, _torch.next_node_number() - 1
        is_own = self.latest_node != before and any(tensor.requires_grad for tensor in operands)
        return self.latest_node if is_own or _torch.in_custom_forward() else -1

    def _add(self, call: LocalCall, operands: list[torch.Tensor], returned: Any, scope: Scope, node: int) -> None:
        op, reads = call.fn, tuple(map(self._value, operands))
        for tensor, value in zip(operands, reads, strict=True):
            if isinstance(tensor, ShardedTensor):
                gradient_layouts.note(tensor, _VALUES, value)
        phase, differentiates = observers.phase(), []
        in_backward = self.in_backward or _torch.backward_node() is not self.outer_node  # as in `torch.func.grad`
        if not in_backward and phase is not Phase.INFERENCE:
            phase = Phase.FORWARD
        elif phase is Phase.BACKWARD:
            differentiates = gradient_layouts.noted(_VALUES, lambda t: self._value(t) if self.is_traced(t) else None)
        aliases = is_view(op) or (functional_twin(op) and not out_names(op))
        results, picks = results_of(returned, lambda leaf: isinstance(leaf, torch.Tensor))
        makes = tuple(self._bind(tensor, reads[0] if aliases else None) for tensor in results)
        writes = tuple(target.number for target in written_leaves(op, call.args, call.kwargs) if target is not None)
        known = (phase, scope, self.in_backward, tuple(self.keys), tuple(differentiates))
        self.body.append(Apply(reads, makes, call, picks, *known, writes=writes, autograd_node=node))

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """Ops in the block are not traced."""
        before, self.busy = self.busy, True
        try:
            with profiled(None):
                yield
        finally:
            self.busy = before

    def _bind(self, tensor: torch.Tensor, base: Value | None = None, name: str = "") -> Value:
        value = Value(tensor._local.meta if isinstance(tensor, ShardedTensor) else abstract_value(tensor), base, name)
        self.values[id(tensor)], self.tensors[value] = (tensor, value), tensor
        return value

    def _value(self, tensor: torch.Tensor) -> Value:
        return self.values[id(tensor)][1]

    def _traced(self, value: Any) -> Any:
        if isinstance(value, TensorMeta):
            return value.on(NO_DATA)
        if isinstance(value, EscapedTensor):
            raise escaped_error()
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
        if shape != skeleton or any(map(operator.is_not, now, stand_ins)):
            raise EagerOnlyError("it changes an argument that is not a list, a dict or an ordinary object")
        if torch.initial_seed() != _SEED:
            raise untraceable("the function seeds the random generator", "Seed it before the call.")
        self._check_reshapes()
        for row in self.inputs.values():
            tensor = row.stand_in
            unfrozen_or_frozen = tensor.is_leaf and tensor.requires_grad != row.real.requires_grad
            if unfrozen_or_frozen or (row.history and tensor.is_leaf):
                raise EagerOnlyError(f"it changes whether {row.value.name} needs a gradient")
        for row in self.fixed.values():
            if not row.real.is_leaf:
                row.real.detach_()  # the history is the trace's
                raise EagerOnlyError("it writes a differentiable value to a tensor that it was not given")

    def _check_reshapes(self) -> None:
        made = {value for step in self.body for value in step.makes}
        for step in self.body:
            reshapes = torch.Tag.inplace_view in getattr(step.op, "tags", ())
            if reshapes and (step.reads[0].memory not in made or _torch.aten_name(step.op) == "set_"):
                raise EagerOnlyError(f"it changes a tensor's shape or storage in place, at {step.scope.line}")

    def _results(
        self, result: Any, changes: list[Change], holders: Holders
    ) -> tuple[list[torch.Tensor], trees.Skeleton, tuple[tuple[Any, Any], ...]]:
        """The tensors that the caller gets, `Trace.skeleton` and `Trace.assigned`."""
        with self._aside():
            assigned = self.captures.assignments(self.is_traced)
        kept = [tensor for tensor in trees.flatten(changes, holders.items)[0] if self.is_traced(tensor)]
        self.buffers.find_better(self.body, {self._value(tensor).memory for tensor in kept}, self._value)
        returned, skeleton = self._flatten((result, [value for _, _, value in assigned], changes), holders.items)
        return returned, skeleton, tuple((home, key) for home, key, _ in assigned)

    def _flatten(self, value: Any, known: Sequence[Any]) -> tuple[list[Any], trees.Skeleton]:
        tensors, skeleton = trees.flatten(value, known)
        return list(map(self._traced, tensors)), skeleton

    def _finish(self, returned: list[torch.Tensor], skeleton: trees.Skeleton, assigned: tuple) -> Any:
        inputs = [*self.inputs.values(), *self.fixed.values()]
        rewritten = [i for i, row in enumerate(inputs) if row.stand_in.grad_fn is not row.history]
        outputs, views = Aliases(self.body, self.tensors).outputs_and_views(
            self.values, [row.value for row in inputs], returned, [inputs[i].stand_in for i in rewritten]
        )
        tensors = [*(row.stand_in for row in inputs), *outputs, *(tensor for tensor, _ in views)]
        places = {id(tensor): place for place, tensor in reversed(list(enumerate(tensors)))}
        output_values = tuple(map(self._value, outputs))
        reached = reached_from(outputs)
        hooked = [i for i, output in enumerate(outputs) if _torch.count_hooks(output)]
        inner = [i for i, output in enumerate(outputs) if reached.get(output.grad_fn, set()) - {i} and i not in hooked]
        read_inside = [places[id(outputs[i])] for i in inner + hooked]
        read_inside += [places[id(tensor)] for tensor, _ in views if tensor.grad_fn in reached]
        if any(tensor.retains_grad for tensor in tensors):
            raise EagerOnlyError("it calls retain_grad() on an input or a result")
        leaves = {i: row.leaf for i, row in enumerate(inputs) if row.leaf is not None}
        tangents, grads, inner_grads = self._backward(outputs, leaves, inner, reached)
        if len(inputs) != len(self.inputs) + len(self.fixed):
            raise untraceable("its backward pass reads a tensor that its forward pass does not", "Pass it in.")
        gradients = (*grads.values(), *inner_grads.values())
        body = self.masks.without_repeats({*output_values, *gradients}, self.body)
        by_leaf = {id(node.variable): found for node, found in reached.items() if hasattr(node, "variable")}
        return Trace(
            Program(tuple(row.value for row in inputs), tuple(s for s in body if not s.backward), output_values),
            Program(tuple(tangents.values()), tuple(s for s in body if s.backward), gradients),
            differentiable=tuple(tangents),
            trained=tuple(grads),
            inner=tuple(inner_grads),
            feeds={i: by_leaf.get(id(leaf), set()) for i, leaf in leaves.items()},
            parameters=frozenset(row.value for row in inputs if isinstance(row.real, nn.Parameter)),
            optimizer_axes={row.value: getattr(row.real, "_gradient_axes", ()) for row in inputs},
            captures=self.captures,
            fixed=tuple(row.real for row in self.fixed.values()),
            rewritten={i: len(outputs) - len(rewritten) + n for n, i in enumerate(rewritten)},
            views=tuple(view for _, view in views),
            read_inside=tuple(read_inside),
            skeleton=skeleton,
            places=tuple(places[id(tensor)] for tensor in returned),
            assigned=assigned,
        )

    def _backward(
        self,
        outputs: list[Any],
        leaves: dict[int, torch.Tensor],
        inner: list[int],
        nodes: Iterable[Any],
        retain_graph: bool = False,
    ) -> tuple[dict[int, Value], dict[int, Value], dict[int, Value]]:
        """The gradients that arrive, by output; those of the inputs' `leaves`; and those of the `inner` outputs."""
        live = {i: output for i, output in enumerate(outputs) if output.requires_grad}
        if not live:
            return {}, {}, {}
        if any(_torch.function_of(node) is CheckpointFunction for node in nodes):
            raise untraceable("it has a reentrant checkpoint", "Pass use_reentrant=False.")
        if any(output.grad_fn is None for output in live.values()) or not leaves:
            raise EagerOnlyError("it makes a leaf that needs a gradient")
        self.in_backward = True
        with self._aside():
            tangents = [abstract_tensor(_dense(self._value(output).meta)) for output in live.values()]
        given = dict(zip(live, map(self._bind, tangents), strict=True))
        try:
            with _torch.without_autocast():
                wanted = [*leaves.values(), *(outputs[i] for i in inner)]
                found = _torch.grad_under_modes([*live.values()], wanted, tangents, retain_graph)
        except _torch.NEEDS_DATA:
            raise
        except RuntimeError as error:  # the caller may never differentiate the result that it comes from
            raise EagerOnlyError(f"the backward pass from one of its results fails: {error}") from error
        grads = {i: self._value(grad) for i, grad in zip(leaves, found, strict=False) if grad is not None}
        return given, grads, dict(zip(inner, map(self._value, found[len(leaves) :]), strict=True))


def reached_from(outputs: list[torch.Tensor]) -> dict[Any, set[int]]:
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
