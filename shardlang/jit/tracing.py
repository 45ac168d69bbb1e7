"""Tracing a function's forward and backward pass into one fx graph, on tensors without data."""

from __future__ import annotations

import collections
import contextlib
import functools
import heapq
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from shardlang import _torch
from shardlang.core.errors import ShardingError, user_line
from shardlang.graph.scopes import Scopes
from shardlang.jit import trees
from shardlang.jit.attention import DropMasks
from shardlang.jit.blanks import AbstractValue, abstract_tensor, abstract_value, spare_generators, without_data
from shardlang.jit.captures import Captures
from shardlang.jit.traces import Trace
from shardlang.rules.call import dense_stride, leaves, leaves_of, substitute
from shardlang.rules.traits import Phase
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import dispatch, gradient_layouts, observers, padding
from shardlang.tensor.local_shards import TensorMeta, meta_of
from shardlang.tensor.random_keys import fresh_key
from shardlang.tensor.sharded import ShardedTensor

_NODES = "shardlang.node"
_SEED = 0x5EED_0F_7ACE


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
    except (*_torch.NEEDS_DATA[:3], ShardingError) as error:
        if isinstance(error, ShardingError) and "needs data" not in str(error):
            raise
        what = getattr(error, "func", None) or str(error).partition(" needs data")[0]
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


class _Tracer(observers.Observer):
    """Aten ops reach `call` through a dispatch mode, and shardlang's own through the observer's hook."""

    traces = True

    def __init__(self, describe: Callable[[torch.Tensor], AbstractValue], drop_masks: bool) -> None:
        self.graph, self.scopes, self.describe = fx.Graph(), Scopes(), describe
        self.nodes: dict[int, tuple[torch.Tensor, fx.Node]] = {}
        self.twins: dict[int, tuple[torch.Tensor, torch.Tensor, fx.Node]] = {}  # by the real tensor's id
        self.fixed: dict[int, tuple[torch.Tensor, torch.Tensor, fx.Node]] = {}
        self.captures = Captures(self.stand_in)
        self.masks = DropMasks(self.graph, self.nodes if drop_masks else {})
        self.busy = self.in_backward = False
        self.outer_node = _torch.backward_node()
        self.keys: list[int] = []
        self.plain_keys: set[int] = set()

    def run(self, fn: Callable[..., Any], args: tuple, kwargs: dict) -> Trace:
        given, skeleton = trees.flatten((args, kwargs))
        likes = [self.describe(tensor) for tensor in given]  # this may refresh a view, which takes data
        with without_data(self) as self.stack, _torch.as_compiling(), _torch.without_cast_cache():
            torch.default_generator.manual_seed(_SEED)
            twins = [self.stand_in(t, f"input {i}", like) for i, (t, like) in enumerate(zip(given, likes, strict=True))]
            arguments = trees.unflatten(skeleton, twins)
            try:
                for value in (fn, *trees.constants(skeleton)):
                    self.captures.add(value)
                found = register_module_forward_pre_hook(lambda module, _: self.captures.add(module))
                with found, self.scopes.following(), self.masks, _Mode(self):
                    result = fn(*arguments[0], **arguments[1])
                    self._check(arguments, twins, skeleton)
                    assigned = self.captures.assignments(self.is_traced)
                    return self._finish(result, assigned)
            finally:
                self.captures.restore(self.is_traced)

    def is_traced(self, value: Any) -> bool:
        return id(value) in self.nodes

    def stand_in(
        self, real: torch.Tensor, name: str, like: AbstractValue | None = None, table: Any = None
    ) -> torch.Tensor:
        table = self.twins if table is None else table
        if self.is_traced(real):
            return real
        if id(real) not in table:
            with self._aside():
                with _torch.without_modes(), observers.observing(alone=True):
                    like = like or self.describe(real)
                twin = (
                    padding.carry(real, abstract_tensor(like))
                    if isinstance(like, TensorMeta)
                    else abstract_tensor(like)
                )
                twin.requires_grad_(real.requires_grad and table is self.twins)
            twin._is_param = isinstance(real, nn.Parameter)
            node = self._bind(twin, self.graph.placeholder(f"input_{len(self.twins) + len(self.fixed)}"))
            node.meta.update(name=name, parameter=isinstance(real, nn.Parameter))
            table[id(real)] = real, twin, node
        return table[id(real)][1]

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        if self.busy:
            return proceed(op, args, kwargs)
        node = None if self.in_backward or not isinstance(op, _torch.OpOverload) else _torch.backward_node()
        if hasattr(node, "variable") and node is not self.outer_node:  # the node that sets a leaf's .grad
            raise untraceable("the function calls backward()", "Return the loss, and call backward() on that.")
        constant = op is torch.ops.aten.lift_fresh.default
        if not constant:
            args, kwargs = substitute((args, kwargs), torch.Tensor | TensorMeta, self._traced)
        operands = substitute((args, kwargs), torch.Tensor, lambda t: t if constant else self.nodes[id(t)][1])
        spare_generators((args, kwargs), self.stack)
        self.keys = []
        with self._aside():
            result = proceed(op, args, kwargs)
            if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
                self._note_plain_draw(args)
        if result is None or leaves_of(result, torch.Tensor):
            notes = {"scope": self.scopes.here(), "backward": self.in_backward, "keys": self.keys}
            notes |= self._place_in_step(args, kwargs)
            node = self.graph.call_function(torch.ops.aten.lift_fresh_copy.default if constant else op, *operands)
            node.meta.update(notes, results=[])
            for i, leaf in enumerate(leaves(result)):
                if isinstance(leaf, torch.Tensor):
                    part = node if leaf is result else self.graph.call_function(operator.getitem, (node, i))
                    self._bind(leaf, part).meta.update(notes)
                    node.meta["results"].append(part)
        return result

    def _place_in_step(self, args: tuple, kwargs: dict) -> dict[str, Any]:
        """The op's phase; and for a backward op, the nodes of the tensors that its forward op read."""
        for tensor in leaves_of((args, kwargs), ShardedTensor):
            gradient_layouts.note(tensor, _NODES, self.nodes[id(tensor)][1])
        phase = observers.phase()
        if not self.in_backward:
            return {"phase": phase if phase is Phase.INFERENCE else Phase.FORWARD}
        read = gradient_layouts.noted(_NODES, lambda leaf: self.nodes.get(id(leaf), (None, None))[1])
        return {"phase": phase, "differentiates": read if phase is Phase.BACKWARD else []}

    def drew(self, key: int, *how: Any) -> None:
        self.keys.append(int(key))

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    def _bind(self, tensor: torch.Tensor, node: fx.Node) -> fx.Node:
        self.nodes[id(tensor)] = tensor, node
        node.meta["like"] = tensor._local.meta if isinstance(tensor, ShardedTensor) else abstract_value(tensor)
        return node

    def _traced(self, value: Any) -> Any:
        if isinstance(value, TensorMeta):
            return value.on(NO_DATA)
        if not self.is_traced(value) and value.requires_grad and (not value.is_leaf or _torch.count_hooks(value)):
            raise untraceable("a tensor with a history or hooks comes from outside the function", "Pass it in.")
        return self.stand_in(value, "a constant", table=self.fixed)

    def _note_plain_draw(self, args: tuple) -> None:
        if not leaves_of(args, ShardedTensor):
            if (key := fresh_key()) in self.plain_keys:
                raise untraceable("checkpointing replays a random draw of a plain tensor", "Shard that tensor.")
            self.plain_keys.add(key)

    def _check(self, arguments: Any, twins: list[torch.Tensor], skeleton: Hashable) -> None:
        now, shape = trees.flatten(arguments)
        reshaped = any(twin.shape != real.shape for real, twin, _ in self.twins.values())
        if reshaped or shape != skeleton or any(map(operator.is_not, now, twins)):
            raise untraceable("the function changes what an argument holds, such as a cache", "Return the new value.")
        if torch.initial_seed() != _SEED:
            raise untraceable("the function seeds the random generator", "Seed it before the call.")

    def _finish(self, result: Any, assigned: list[tuple[Any, Any, torch.Tensor]]) -> Trace:
        returned, skeleton = trees.flatten((result, [value for _, _, value in assigned]))
        returned = [tensor if self.is_traced(tensor) else tensor.view_as(tensor) for tensor in returned]
        rows = [*self.twins.values(), *self.fixed.values()]
        places = {id(twin): i for i, (_, twin, _) in enumerate(rows)}
        outputs = list({id(tensor): tensor for tensor in returned if id(tensor) not in places}.values())
        places |= {id(tensor): len(rows) + i for i, tensor in enumerate(outputs)}
        nodes = [self.nodes[id(tensor)][1] for tensor in outputs]
        leaves = [twin for _, twin, _ in self.twins.values()] + [real for real, _, _ in self.fixed.values()]
        feeds, (tangents, grads) = _feeds(outputs, leaves), self._backward(outputs, leaves)
        if len(rows) != len(self.twins) + len(self.fixed):
            raise untraceable("its backward pass reads a tensor that its forward pass does not", "Pass it in.")
        self.masks.erase_repeats({*nodes, *grads.values()})
        fixed, order = [real for real, _, _ in self.fixed.values()], [places[id(tensor)] for tensor in returned]
        inputs, targets = [node for _, _, node in rows], [(home, key) for home, key, _ in assigned]
        return Trace(self.graph, inputs, self.captures, fixed, nodes, skeleton, order, targets, tangents, grads, feeds)

    def _backward(self, outputs: list[Any], inputs: list[Any]) -> tuple[dict[int, fx.Node], dict[int, fx.Node]]:
        live, wanted = ({i: t for i, t in enumerate(tensors) if t.requires_grad} for tensors in (outputs, inputs))
        if not live or not wanted:
            return {}, {}
        self.in_backward = True
        with self._aside():
            tangents = [abstract_tensor(_dense(self.nodes[id(output)][1].meta["like"])) for output in live.values()]
        nodes = {i: self._bind(t, self.graph.placeholder(f"tangent_{i}")) for i, t in zip(live, tangents, strict=True)}
        try:
            with _torch.without_autocast():
                found = _torch.grad_under_modes([*live.values()], [*wanted.values()], tangents)
        except RuntimeError as error:
            if "use_reentrant" not in str(error):
                raise
            raise untraceable("it has a reentrant checkpoint", "Pass use_reentrant=False.", error) from error
        return nodes, {i: self.nodes[id(g)][1] for i, g in zip(wanted, found, strict=True) if g is not None}


def _feeds(outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> dict[int, set[int]]:
    """By input, the outputs that autograd's graph links to it. Late nodes go first, so most are visited once."""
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
    by_leaf = {id(node.variable): places for node, places in reached.items() if hasattr(node, "variable")}
    return {i: by_leaf.get(id(tensor), set()) for i, tensor in enumerate(inputs)}


@functools.lru_cache(maxsize=1024)
def _dense(like: AbstractValue) -> AbstractValue:
    stride = dense_stride(like.shape)
    return (
        meta_of(like.layout.reduced(), stride, like.device, NO_DATA)
        if isinstance(like, TensorMeta)
        else like._replace(stride=stride)
    )
