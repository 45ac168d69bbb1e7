"""Making only the part of a large tensor that a rank reads, such as its rows of an attention mask.

Lowering first makes every tensor as eager execution would. Where an op then only slices a tensor that grew out of
small ones, the ops that made that tensor run again, in the slice's layout, each by its own sharding rule. If nothing
else reads the whole tensor, `drop_dead` removes it. Backward is given the small tensors, and does the same.

Nor is a weight's cast to its `compute_dtype` saved: backward is given the weight, and casts it again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from shardlang.core.layout import Layout
from shardlang.graph.evaluator import OpLayouts
from shardlang.graph.program import Apply, Value
from shardlang.jit.masks import fill_value
from shardlang.jit.simplify import is_pure
from shardlang.jit.traces import Trace
from shardlang.plans.planner import plan
from shardlang.rules.call import Call
from shardlang.rules.choice import choose
from shardlang.rules.schemas import functional_twin, is_view, written_names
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
    """`tensors` is the lowering's table of the traced values' tensors."""

    def __init__(self, trace: Trace, tensors: dict[Value, Any]) -> None:
        self._tensors, self._makers, self._grown = tensors, trace.joint.makers, _grown(trace)
        self._casts = _casts(trace)
        self._made: dict[tuple[Value, Layout], torch.Tensor | None] = {}

    def operands(self, step: Apply, call: Call | None, layouts: OpLayouts) -> list[torch.Tensor]:
        """The op's operands, with a part in the place of each grown tensor that it would only slice."""
        tensors = [self._tensors[value] for value in step.reads]
        if self._grown.isdisjoint(step.reads):
            return tensors
        if step.op is placing.reshard:  # it has no rule, and names the layout itself
            _, target, source = step.call.args
            needed: Sequence[Layout | None] = [
                target.layout if source is None and tensors[0].device == target.device else None
            ]
        else:
            needed = () if call is None else _needed(call, layouts)
        return self._with_parts(step.reads, tensors, needed)

    def to_save(self, read: Iterable[Value]) -> list[Value]:
        """What forward saves for backward to read these: for a tensor that was made in parts, what it grew out of."""
        in_parts = {value for (value, _), part in self._made.items() if part is not None}
        read = [value for value in read if value in self._tensors]
        read = [self._casts[value] if self._is_cast_again(value) else value for value in read]
        saved, waiting, seen = [], read[::-1], set()
        while waiting:
            value = waiting.pop()
            if value not in seen:
                seen.add(value)
                if value in in_parts:
                    waiting += self._makers[value].reads
                else:
                    saved.append(value)
        for value in saved:
            if value.memory not in self._makers and value not in read:
                # Autograd would not have saved this input, so the caller is free to change it before backward.
                self._tensors[value] = self._tensors[value].clone()
        return saved

    def with_unsaved(self, steps: Iterable[Apply]) -> list[Apply]:
        """Backward's ops, each after the forward ops that it needs and whose results `to_save` left out."""
        found: dict[Apply, None] = {}

        def add(step: Apply) -> None:
            for source in step.reads:
                is_remade = source in self._grown or source in self._casts
                if is_remade and source not in self._tensors and self._makers[source] not in found:
                    add(self._makers[source])
            found[step] = None

        for step in steps:
            add(step)
        return list(found)

    def _is_cast_again(self, value: Value) -> bool:
        weight = self._tensors[self._casts[value]] if value in self._casts else None
        role = weight._local.meta.traits.role if isinstance(weight, ShardedTensor) else None
        return role is not None and role.precision.compute_dtype is value.meta.dtype

    def _with_parts(
        self, values: Sequence[Value], tensors: Sequence[torch.Tensor], layouts: Sequence[Layout | None]
    ) -> list[torch.Tensor]:
        found = list(tensors)
        for i, (value, layout) in enumerate(zip(values, layouts, strict=False)):
            if layout is None or value not in self._grown or not _is_slice(tensors[i], layout):
                continue
            if (value, layout) not in self._made:
                self._made[value, layout] = self._make(value, layout)
            if (part := self._made[value, layout]) is not None:
                found[i] = part
        return found

    def _make(self, value: Value, layout: Layout) -> torch.Tensor | None:
        """The value's tensor in `layout`, or as near to that as its rule can make it without communication."""
        step, whole = self._makers[value], self._tensors[value]
        if not step.reads:
            return wrap(allocate(meta_of(layout, whole.stride(), whole.device, NO_DATA), fill_value(step)))
        if not all(source in self._tensors for source in step.reads):
            return None  # forward saved the tensor itself
        tensors = [_sharded(self._tensors[source], layout) for source in step.reads]
        args, kwargs = step.arguments(tensors)
        call = describe(step.op, args, kwargs, [current(tensor._local) for tensor in tensors])
        binding = binding_of(call)
        if binding is None or any(binding.missing) or binding.rule.via:
            return None  # a product or a reduction costs too much to run again
        strategy = choose(binding, call, (layout,))
        (result,) = strategy.results
        if strategy.placement and strategy.placement.split & binding.rule.stretched:
            return None  # its ranks would exchange halos
        if any(route.communicates for route in (*strategy.plans, plan(result, layout))) or not _is_slice(whole, result):
            return None
        parts = self._with_parts(step.reads, tensors, [route.dst for route in strategy.plans])
        return observers.through(functools.partial(dispatch.execute, wants=(result,)), step.op, *step.arguments(parts))


def _grown(trace: Trace) -> set[Value]:
    """The large tensors that come from a factory or from much smaller ones, and that can be made again later."""
    if trace.reshapes_in_place:
        return set()
    depths: dict[Value, int] = {}
    for step in trace.joint.body:
        value = step.result
        if value is None or _size(value) < MIN_ELEMENTS or not is_pure(step.op):
            continue
        grows = all(source in depths or 2 * _size(source) <= _size(value) for source in step.reads)
        if not grows or (not step.reads and fill_value(step) is None):
            continue
        depth = 1 + max((depths.get(source, 0) for source in step.reads), default=0)
        if depth <= MAX_DEPTH and trace.changing.isdisjoint(used.memory for used in (value, *step.reads)):
            depths[value] = depth
    return set(depths)


def _casts(trace: Trace) -> dict[Value, Value]:
    """Forward's casts of parameters that nothing writes to, and the views of those, each with its parameter."""
    found: dict[Value, Value] = {}
    for step in () if trace.reshapes_in_place else trace.forward.body:
        value = step.result
        if value is None or len(step.reads) != 1 or not trace.changing.isdisjoint((value.memory, step.reads[0].memory)):
            continue
        if step.op is torch.ops.aten._to_copy.default and step.reads[0] in trace.parameters:
            found[value] = step.reads[0]
        elif step.reads[0] in found and is_view(step.op):
            found[value] = found[step.reads[0]]
    return found


def _size(value: Value) -> int:
    return math.prod(value.meta.shape)


def _needed(call: Call, layouts: OpLayouts) -> Sequence[Layout | None]:
    """The layouts that an op will bring its operands to."""
    if layouts.inputs:
        return layouts.inputs
    binding = binding_of(call)
    if binding is None or (written_names(call.op) and not functional_twin(call.op)):
        return ()
    return [route.dst for route in choose(binding, call, layouts.outputs, bool(written_names(call.op))).plans]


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
