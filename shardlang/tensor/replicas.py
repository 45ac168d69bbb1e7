"""Keeps replicas equal where each rank computes its own copy with a kernel that is not deterministic.

A difference in the last bit of a gradient grows with every optimizer step. So such an op runs its
deterministic kernel; if it has none, only the first replica's result counts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardlang import _torch
from shardlang.rules.call import Call
from shardlang.rules.determinism import can_be_deterministic
from shardlang.rules.strategy import Strategy
from shardlang.runtime.reductions import identity
from shardlang.tensor.actions import compute
from shardlang.tensor.held import Form
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.task import LocalCall, Slot, Task


def must_be_deterministic(call: Call, strategy: Strategy) -> bool:
    """Whether several ranks do the same work, and could disagree."""
    mesh, placement = call.operands[0].layout.mesh, strategy.placement
    return can_be_deterministic(call) and mesh.count(placement.axes if placement else ()) < mesh.size


def deterministically(warn_only: bool, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.are_deterministic_algorithms_enabled():
        return fn(*args, **kwargs)
    with _torch.deterministic(warn_only):
        return fn(*args, **kwargs)


def from_first_replica(tensor: ShardedTensor) -> ShardedTensor:
    """The same value as a pending sum, of the first replica's data and zeros. Reducing it makes equal replicas."""
    held = tensor._held
    if not held.form.layout.replica_axes:
        return tensor
    return wrap(compute(_keeping_first(held.form), [held])[0])


@functools.lru_cache(maxsize=1024)
def _keeping_first(form: Form) -> Task:
    layout = form.layout

    def local(position: int) -> LocalCall:
        if any(layout.mesh.coords(position)[axis] for axis in layout.replica_axes):
            return LocalCall(torch.ops.aten.full_like.default, (Slot(0), identity(layout.reduction, layout.dtype)))
        return LocalCall(torch.ops.aten.alias.default, (Slot(0),))

    pending = layout.with_pending(layout.pending + layout.replica_axes, layout.reduction)
    return Task("first_replica", local, (form.with_layout(pending),))
