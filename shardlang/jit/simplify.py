"""Passes over a traced program that hold under any specs, and what can be said of its gradients."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.graph.program import Apply, Program, Value
from shardlang.jit.traces import Trace
from shardlang.rules.schemas import is_view, written_names

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)


def simplify(trace: Trace) -> Trace:
    """Drop the views that change nothing, and make equal values one.

    Those are equal views and casts, so that their moves can be shared, and equal tensors that no activation goes
    into, such as the mask that each layer makes.
    """
    if trace.reshapes_in_place:
        return trace
    renamed: dict[Value, Value] = {}
    makers: dict[Value, Apply] = {}
    seen: dict[Hashable, Value] = {}
    body = []

    def latest(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(renamed.get(value, value) for value in values)

    for old in trace.joint.body:
        reads = latest(old.reads)
        makes = tuple(v if v.base in (None, *reads[:1]) else attrs.evolve(v, base=reads[0]) for v in old.makes)
        step = attrs.evolve(old, reads=reads, makes=makes, differentiates=latest(old.differentiates))
        if step.result and (is_view(step.op) or _is_repeatable(step, trace.changing)):
            key = (step.op, reads, step.other_arguments, step.backward)
            same = _original(step, makers) or seen.setdefault(key, step.result)
            if same is not step.result:
                renamed[old.makes[0]] = same
                continue
        renamed.update(zip(old.makes, makes, strict=True))
        makers.update(dict.fromkeys(makes, step))
        body.append(step)
    body = _without_unread_views(body, latest(trace.joint.outputs))
    forward, backward = (
        Program(program.inputs, tuple(s for s in body if s.backward == is_backward), latest(program.outputs))
        for program, is_backward in ((trace.forward, False), (trace.backward, True))
    )
    return attrs.evolve(trace, forward=forward, backward=backward)


def is_pure(op: Any) -> bool:
    """Whether running the op again gives the same result, and changes nothing."""
    return bool(_torch.aten_name(op)) and not written_names(op) and torch.Tag.nondeterministic_seeded not in op.tags


def _is_repeatable(step: Apply, changing: set[Value]) -> bool:
    if not is_pure(step.op) or step.op is aten.lift_fresh_copy.default:
        return False
    dtypes = [value.meta.dtype for value in step.reads if value.is_sharded]
    reads_activation = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    if reads_activation and step.op is not aten._to_copy.default:
        return False
    return changing.isdisjoint(value.memory for value in step.reads + step.makes)


def _original(step: Apply, makers: Mapping[Value, Apply]) -> Value | None:
    """The earlier value that a view is just another name for."""
    if not is_view(step.op):
        return None
    source = step.reads[0]
    if step.op in (aten.detach.default, aten.alias.default):
        return source
    if step.op is aten.t.default and source in makers and makers[source].op is aten.t.default:
        return makers[source].reads[0]
    return source if step.op in _RESHAPES and step.makes[0].meta.shape == source.meta.shape else None


def _without_unread_views(body: list[Apply], outputs: Iterable[Value]) -> list[Apply]:
    needed, kept = set(outputs), []
    for step in reversed(body):
        if not (is_view(step.op) and needed.isdisjoint(step.makes)):
            kept.append(step)
            needed.update(step.reads)
    return kept[::-1]


def zeros(trace: Trace, absent: Collection[int]) -> set[Value]:
    """The backward values that only the gradients of the outputs `absent` flow into.

    Autograd would not compute those. They count as zeros, and are not worked out from zeros, which could give NaN.
    """
    live = _flows_from(trace.backward, [value for i, value in trace.tangents.items() if i not in absent])
    zero = _flows_from(trace.backward, [value for i, value in trace.tangents.items() if i in absent]) - live
    made = (value for step in trace.backward.body for value in step.makes)
    return {value for value in (*trace.backward.inputs, *made) if value.memory in zero}


def _flows_from(program: Program, sources: Iterable[Value]) -> set[Value]:
    """The memory that the data of `sources` reaches. A buffer is reached from the start, whenever it is written."""
    reached, count = set(sources), 0
    while len(reached) > count:
        count = len(reached)
        for step in program.body:
            name = _torch.aten_name(step.op)
            reads_only_shapes = name.endswith("_like") or name.startswith("new_")
            if not reads_only_shapes and any(value.memory in reached for value in step.reads):
                reached.update(step.written, (value.memory for value in step.makes))
    return reached


def makes_only_zeros(step: Apply, zero: Collection[Value]) -> bool:
    results = [*step.makes, *step.written]
    return bool(results) and all(value in zero for value in results)


def kept_term(trace: Trace, step: Apply, zero: Collection[Value]) -> Value | None:
    """For a sum of which one term is zero, the other term, if that can stand for it."""
    if step.op is not aten.add.Tensor or len(step.reads) != 2 or step.call.kwargs:
        return None
    terms, total = [term for term in step.reads if term not in zero], step.makes[0]
    if len(terms) != 1 or not trace.backward_writes.isdisjoint([total, terms[0].memory]):
        return None
    a, b = terms[0].meta, total.meta
    return terms[0] if (type(a), a.shape, a.stride, a.dtype) == (type(b), b.shape, b.stride, b.dtype) else None
