"""Writing one tensor's value into another."""

from __future__ import annotations

import torch

from shardlang.plans.planner import plan
from shardlang.tensor.actions import move, to_layout
from shardlang.tensor.held import dense_form
from shardlang.tensor.mirrors import current, refreshed, wrote
from shardlang.tensor.sharded import ShardedTensor, held_of, rebind, wrap

aten = torch.ops.aten


def copy(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`target.copy_(value)`, where at least one is sharded. The target keeps its layout."""
    if value.dtype != target.dtype:
        value = aten._to_copy(value, dtype=target.dtype)
    if value.shape != target.shape:
        value = aten.expand(value, target.shape)
    if any(stride == 0 and size > 1 for stride, size in zip(target.stride(), target.shape, strict=True)):
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
    beside = (target if isinstance(target, ShardedTensor) else value)._held.form  # type: ignore[attr-defined]
    source, into = current(held_of(value, beside)), refreshed(held_of(target, beside))
    if source.clock is into.clock or source.form.device != into.form.device:
        source = to_layout(source, into.form.layout)
        source = source.alias(source.form.with_layout(into.form.layout))
    if into.form.device.type != "meta":
        move(source, plan(source.form.layout, into.form.layout), into=into)
    wrote(into)
    return target


def assign(target: torch.Tensor, value: torch.Tensor, resizes: bool) -> None:
    """Give `target` the result of an op. An `out=` tensor of another shape is resized."""
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(f"result type {value.dtype} can't be cast to the desired output type {target.dtype}")
    if target.shape != value.shape:
        if not resizes:
            raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the result's {list(value.shape)}")
        if not isinstance(target, ShardedTensor):
            target.resize_(value.shape)
        else:
            source = current(held_of(value, target._held.form))
            own, layout = source.form, source.form.layout.reduced()
            fresh = wrap(move(source, plan(own.layout, layout), dense_form(layout, own.device, own.transport)))
            rebind(target, (fresh if fresh.dtype == target.dtype else aten._to_copy(fresh, dtype=target.dtype))._held)
            return
    target.copy_(value)
