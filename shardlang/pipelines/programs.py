"""What the passes over a pipeline's trace share: renaming values, making new ops, and finding what feeds what."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.graph.program import Apply, Instruction, Program, Value
from shardlang.jit.simplify import kept_term, makes_only_zeros, zeros
from shardlang.jit.traces import Trace
from shardlang.rules.call import Result, dense_stride
from shardlang.rules.schemas import is_view
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import placing
from shardlang.tensor.abstract import AbstractValue
from shardlang.tensor.actions import Argument, LocalCall
from shardlang.tensor.local_shards import dense_meta

aten = torch.ops.aten
MOVES = (placing.reshard, placing.gather)


def dense(value: Value) -> AbstractValue:
    """The form in which a value is sent: with no gaps in memory, and no reduction pending."""
    meta = value.meta
    if value.is_sharded:
        return dense_meta(meta.layout.reduced(), meta.device, NO_DATA, meta.stride).with_traits(meta.traits)
    return Result(meta.shape, dense_stride(meta.shape, meta.stride), meta.dtype, meta.device)


def is_copy(step: Apply) -> bool:
    """Whether its result has its operand's values: a view, a cast or a clone."""
    return is_view(step.op) or step.op in (aten._to_copy.default, aten.clone.default)


def renamed(step: Apply, names: dict[Value, Value]) -> Apply:
    """The op on the values that `names` gives. A result that shares memory with one of those is added to `names`."""
    if names.keys().isdisjoint((*step.reads, *step.differentiates)):
        return step
    names |= {value: attrs.evolve(value, base=names[value.base]) for value in step.makes if value.base in names}
    reads, makes, noted = (
        tuple(names.get(value, value) for value in values) for values in (step.reads, step.makes, step.differentiates)
    )
    return attrs.evolve(step, reads=reads, makes=makes, differentiates=noted)


def op_beside(step: Apply, op: Any, result: AbstractValue, *args: Any, **kwargs: Any) -> Apply:
    """A new op in the same place of the model as `step`. Its `Value` arguments are what it reads."""
    reads = tuple(value for value in args if isinstance(value, Value))
    call = LocalCall.of(op, args, kwargs, Value)
    return Apply(reads, (Value(result),), call, None, step.phase, step.scope, step.backward)


def argument(step: Apply, name: str, default: Any = None) -> Any:
    """One of an aten op's arguments by its name, with a `Value` for a tensor."""
    formals = _torch.schema(step.op).arguments if isinstance(step.op, _torch.OpOverload) else ()
    given = dict(zip((formal.name for formal in formals), step.call.args, strict=False)) | step.call.kwargs
    defaults = {formal.name: formal.default_value for formal in formals}
    found = given.get(name, defaults.get(name, default))
    return step.reads[found.number] if isinstance(found, Argument) else found


def needed_for(body: Sequence[Any], values: Iterable[Value], kept: Collection[Instruction] = ()) -> list[Any]:
    """The steps, in order, that `values` and the steps `kept` depend on, those that write to their memory included."""
    needed, found = set(values), []
    memory = {value.memory for value in needed}
    for step in reversed(body):
        if step in kept or not needed.isdisjoint(step.makes) or not memory.isdisjoint(step.written):
            found.append(step)
            needed.update(step.reads)
            memory.update(value.memory for value in step.reads)
    return found[::-1]


def computed_from(forward: Program, sources: Collection[Value], weights: Collection[Value] = ()) -> set[Value]:
    """`sources`, what ops that give the same result each time make of them alone, and the copies of `weights`."""
    changed = forward.written() & set(forward.inputs)
    while True:
        data, copies, spoilt = set(sources) - changed, set(weights) - changed, set()
        for step in forward.body:
            if changed.isdisjoint(value.memory for value in step.makes):
                if is_copy(step) and step.reads[0] in copies:
                    copies.update(step.makes)
                    continue
                if step.makes and _is_deterministic(step) and data.issuperset(step.reads):
                    data.update(step.makes)
                    continue
            spoilt.update(step.written)
        if spoilt <= changed:
            return data | copies
        changed |= spoilt


def _is_deterministic(step: Apply) -> bool:
    return step.op in MOVES or (bool(_torch.aten_name(step.op)) and not is_random(step))


def is_random(step: Apply) -> bool:
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(step.op, "tags", ())
    return bool(step.keys) or (is_tagged and argument(step, "dropout_p") != 0)


def only(trace: Trace, outputs: Sequence[int]) -> Trace:
    """The trace with just these outputs, and with the backward pass from the first of them alone."""
    forward = attrs.evolve(trace.forward, outputs=tuple(trace.forward.outputs[i] for i in outputs))
    wanted = [i for i in outputs[:1] if i in trace.tangents]
    zero, names, body = zeros(trace, trace.tangents.keys() - wanted), dict[Value, Value](), []
    for step in trace.backward.body if wanted else ():
        if makes_only_zeros(step, zero):
            continue
        if term := kept_term(trace, step, zero):
            names[step.makes[0]] = names.get(term, term)
            continue
        for value in (value for value in step.reads if value in zero and value not in names):
            meta = value.meta
            body.append(
                op_beside(
                    step,
                    aten.zeros.default,
                    Result(meta.shape, dense_stride(meta.shape), meta.dtype, meta.device),
                    list(meta.shape),
                    dtype=meta.dtype,
                    device=meta.device,
                )
            )
            names[value] = body[-1].makes[0]
        body.append(renamed(step, names))
    grads = {
        i: names.get(g, g) for i, g in trace.grads.items() if g not in zero and not trace.feeds[i].isdisjoint(wanted)
    }
    backward = Program(tuple(trace.tangents[i] for i in wanted), tuple(body), tuple(grads.values()))
    return with_programs(trace, forward, backward, [0] * len(wanted), list(grads))


def with_programs(
    trace: Trace, forward: Program, backward: Program, differentiable: Sequence[int], trained: Sequence[int]
) -> Trace:
    """A trace that is only for planning: it says nothing of the structure of the function's results."""
    return attrs.evolve(
        trace,
        forward=forward,
        backward=backward,
        differentiable=tuple(differentiable),
        trained=tuple(trained),
        feeds={i: set(differentiable) for i in trained},
        inner=(),
        rewritten={},
        views=(),
        read_inside=(),
    )
