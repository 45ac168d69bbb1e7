"""Making only the part of a large tensor that a rank reads, such as its rows of an attention mask.

Lowering first makes every tensor as eager execution would. Where an op then only slices a tensor that grew out of
small ones, the ops that made that tensor run again, in the slice's layout, each by its own sharding rule. If nothing
else reads the whole tensor, `drop_dead` removes it. Backward is given the small tensors, and does the same.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.jit.constants import fill_value
from shardlang.jit.policies import OpLayouts
from shardlang.jit.traces import Trace, base, filled, operands_of, written
from shardlang.plans.planner import plan
from shardlang.rules.call import Call, leaves_of
from shardlang.rules.choice import choose
from shardlang.rules.schemas import functional_twin, written_names
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import dispatch, observers, placing
from shardlang.tensor.actions import allocate
from shardlang.tensor.decide import binding_of, describe
from shardlang.tensor.local_shards import meta_of
from shardlang.tensor.sharded import ShardedTensor, replicated_shards, wrap
from shardlang.tensor.write_through import current

MIN_ELEMENTS = 1 << 14  # a smaller tensor is cheaper to slice than to make again
MAX_DEPTH = 64  # of the chain of ops that is run again


class Parts:
    """`env` is the lowering's table of the nodes' tensors."""

    def __init__(self, trace: Trace, env: dict[Any, Any]) -> None:
        self._env, self._grown = env, _grown(trace)
        self._made: dict[tuple[fx.Node, Layout], torch.Tensor | None] = {}

    def arguments(self, node: Any) -> tuple[tuple, dict]:
        """The node's arguments. `shard(x, spec)` has no rule, so it is given its part of a grown `x` here."""
        args, kwargs = filled((node.args, node.kwargs), self._env.__getitem__)
        if node.target is placing.reshard and args[2] is None and args[0].device == args[1].device:
            args = (*self._with_parts(node.args[:1], args[:1], [args[1].layout]), *args[1:])
        return args, kwargs

    def sliced(self, node: fx.Node, call: Call, choice: OpLayouts, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        """These arguments, with a part in the place of each grown tensor that the op would only slice."""
        operands = operands_of(node)
        if self._grown.isdisjoint(operands):
            return args, kwargs
        return _filled(node, self._with_parts(operands, leaves_of((args, kwargs), torch.Tensor), _needed(call, choice)))

    def to_save(self, read: Iterable[fx.Node]) -> list[fx.Node]:
        """What forward saves for backward to read these: for a tensor that was made in parts, what it grew out of."""
        in_parts = {node for (node, _), part in self._made.items() if part is not None}
        read = [node for node in read if node in self._env]
        saved, waiting, seen = [], read[::-1], set()
        while waiting:
            node = waiting.pop()
            if node not in seen:
                seen.add(node)
                if node in in_parts:
                    waiting += node.all_input_nodes
                else:
                    saved.append(node)
        for node in [node for node in saved if base(node).op == "placeholder" and node not in read]:
            # Autograd would not have saved this input, so the caller is free to change it before backward.
            self._env[node] = self._env[node].clone()
        return saved

    def with_unsaved(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """Backward's nodes, each after the forward nodes that it needs and that `to_save` left out."""
        found: dict[fx.Node, None] = {}

        def add(node: fx.Node) -> None:
            for source in node.all_input_nodes:
                if source in self._grown and source not in self._env and source not in found:
                    add(source)
            found[node] = None

        for node in nodes:
            add(node)
        return list(found)

    def _with_parts(
        self, operands: Sequence[fx.Node], tensors: Sequence[torch.Tensor], layouts: Sequence[Layout | None]
    ) -> list[torch.Tensor]:
        found = list(tensors)
        for i, (operand, layout) in enumerate(zip(operands, layouts, strict=False)):
            if layout is None or operand not in self._grown or not _is_slice(tensors[i], layout):
                continue
            if (operand, layout) not in self._made:
                self._made[operand, layout] = self._make(operand, layout)
            if (part := self._made[operand, layout]) is not None:
                found[i] = part
        return found

    def _make(self, node: fx.Node, layout: Layout) -> torch.Tensor | None:
        """The node's tensor in `layout`, or as near to that as its rule can make it without communication."""
        op, operands, whole = node.target, operands_of(node), self._env[node]
        if not operands:
            return wrap(allocate(meta_of(layout, whole.stride(), whole.device, NO_DATA), fill_value(node)))
        if not all(operand in self._env for operand in operands):
            return None  # forward saved the tensor itself
        tensors = [_sharded(self._env[operand], layout) for operand in operands]
        call = describe(op, *_filled(node, tensors), [current(tensor._local) for tensor in tensors])
        binding = binding_of(call)
        if binding is None or any(binding.missing) or binding.rule.via:
            return None  # a product or a reduction costs too much to run again
        strategy = choose(binding, call, (layout,))
        (result,) = strategy.results
        if any(route.communicates for route in (*strategy.plans, plan(result, layout))) or not _is_slice(whole, result):
            return None
        parts = self._with_parts(operands, tensors, [route.dst for route in strategy.plans])
        return observers.through(functools.partial(dispatch.execute, wants=(result,)), op, *_filled(node, parts))


def _grown(trace: Trace) -> set[fx.Node]:
    """The large tensors that come from a factory or from much smaller ones, and that can be made again later."""
    if any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in trace.graph.nodes):
        return set()
    changing = {base(node) for node in (*trace.outputs, *trace.grads.values())} | written(trace.graph.nodes)
    depths: dict[fx.Node, int] = {}
    for node in trace.graph.nodes:
        if _size(node) < MIN_ELEMENTS or not _is_pure(node.target):
            continue
        sources = node.all_input_nodes
        grows = all(source in depths or 2 * _size(source) <= _size(node) for source in sources)
        if not grows or (not sources and fill_value(node) is None):
            continue
        depth = 1 + max((depths.get(source, 0) for source in sources), default=0)
        if depth <= MAX_DEPTH and changing.isdisjoint(map(base, [node, *sources])):
            depths[node] = depth
    return set(depths)


def _size(node: fx.Node) -> int:
    return math.prod(node.meta["like"].shape) if "like" in node.meta else 0


def _is_pure(op: Any) -> bool:
    if not isinstance(op, _torch.OpOverload) or op.namespace != "aten":
        return False
    return not written_names(op) and torch.Tag.nondeterministic_seeded not in op.tags


def _needed(call: Call, choice: OpLayouts) -> Sequence[Layout | None]:
    """The layouts that an op will bring its operands to."""
    if choice.inputs:
        return choice.inputs
    binding = binding_of(call)
    if binding is None or (written_names(call.op) and not functional_twin(call.op)):
        return ()
    return [route.dst for route in choose(binding, call, choice.outputs, bool(written_names(call.op))).plans]


def _is_slice(tensor: torch.Tensor, layout: Layout) -> bool:
    """Whether every rank has its shard under `layout` already, as a part of something larger."""
    own = current(_sharded(tensor, layout)._local).meta.layout
    if (own.mesh, own.shape, own.dtype) != (layout.mesh, layout.shape, layout.dtype) or own.pending or layout.pending:
        return False
    return layout.nbytes < own.nbytes and not plan(own, layout).communicates


def _sharded(tensor: torch.Tensor, beside: Layout) -> ShardedTensor:
    if isinstance(tensor, ShardedTensor):
        return tensor
    whole = Layout.whole(tensor.shape, beside.mesh, tensor.dtype)
    return wrap(replicated_shards(tensor, meta_of(whole, tensor.stride(), tensor.device, NO_DATA)))


def _filled(node: fx.Node, tensors: Iterable[torch.Tensor]) -> tuple[tuple, dict]:
    remaining = iter(tensors)
    return filled((node.args, node.kwargs), lambda _: next(remaining))
