"""The sum of a tensor's gradients from its several uses."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardlang.core.cuts import within
from shardlang.core.layout import Layout
from shardlang.plans.planner import plan
from shardlang.plans.routes import Route, Transfer
from shardlang.rules.traits import Origin, Phase, Traits
from shardlang.runtime import regions
from shardlang.tensor import watch
from shardlang.tensor.actions import compute, to_layout
from shardlang.tensor.held import Form, Held, dense_form
from shardlang.tensor.mirrors import current
from shardlang.tensor.registry import expansion
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.task import LocalCall, Slot, Task


@expansion("add_gradients")
def _add_gradients(x: Any, y: Any, *, alpha: Any = 1) -> Any:
    """In backward, more terms tend to follow, so a final gradient joins a pending one and the sum is reduced once."""
    if not (watch.phase() is Phase.BACKWARD and isinstance(x, ShardedTensor) and isinstance(y, ShardedTensor)):
        return NotImplemented
    terms = [current(x._held), current(y._held)]
    final, pending = sorted(terms, key=lambda held: len(held.form.layout.pending))
    joined = _as_pending(final, pending.form.layout)
    if joined is None:
        return NotImplemented
    x, y = (wrap(joined if held is final else held) for held in terms)
    return torch.ops.aten.add.Tensor(x, y, alpha=alpha)


def _as_pending(held: Held, target: Layout) -> Held | None:
    """`held` in the layout of a pending sum, if that takes no message."""
    layout = held.form.layout
    if target.reduction != "sum" or layout.reduction != "sum" or not set(layout.pending) < set(target.pending):
        return None
    split = frozenset(layout.split_axes).intersection(target.pending)
    if split:
        if not all(
            within(own, wide, layout.mesh.shape)
            for own, wide in zip(layout.cuts, layout.without(split).cuts, strict=True)
        ):
            return None
        held = compute(_among_zeros(held.form, split), [held])[0]
    route = plan(held.form.layout, target)
    if route.communicates:
        return None
    return to_layout(held, target, borrow=True) if route.steps else held


@functools.lru_cache(maxsize=1024)
def _among_zeros(form: Form, axes: frozenset[int]) -> Task:
    """A tensor that is split over `axes` is also the sum of its shards, each with zeros around it."""
    layout = form.layout
    whole = layout.without(axes)
    traits = Traits(origin=Origin.of(layout, axes))
    result = dense_form(whole.with_pending({*layout.pending, *axes}), form.device, form.transport).with_traits(traits)

    def local(position: int) -> LocalCall:
        own = Route(layout, whole).between(position, position)
        return LocalCall(_padded, (Slot(0), whole.local_shape(position), own))

    return Task("among_zeros", local, (result,))


def _padded(shard: torch.Tensor, shape: tuple[int, ...], own: Transfer | None) -> torch.Tensor:
    result = shard.new_zeros(shape)
    if own is not None:
        regions.copy(result, own.put, shard, own.taken)
    return result
