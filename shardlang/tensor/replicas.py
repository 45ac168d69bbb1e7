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
from shardlang.rules.strategy import Strategy
from shardlang.rules.table import TABLE, Determinism
from shardlang.runtime.transport import identity
from shardlang.tensor.actions import Argument, LocalCall, Task, compute
from shardlang.tensor.local_shards import TensorMeta
from shardlang.tensor.sharded import ShardedTensor, wrap


def _determinism(call: Call) -> Determinism:
    if call.on_gpu and not _torch.aten_name(call.op):  # a custom op's kernels are unknown
        return Determinism.ON_REQUEST
    return TABLE.lookup(call.op).determinism(call)


def always_varies(call: Call) -> bool:
    """Whether the call may give other bits on each rank, whatever PyTorch is asked."""
    return _determinism(call) is Determinism.NEVER


def must_be_deterministic(call: Call, strategy: Strategy) -> bool:
    """Whether several ranks do the same work, and could disagree."""
    mesh, placement = call.operands[0].layout.mesh, strategy.placement
    return _determinism(call) is Determinism.ON_REQUEST and mesh.count(placement.axes if placement else ()) < mesh.size


def deterministically(warn_only: bool, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.are_deterministic_algorithms_enabled():
        return fn(*args, **kwargs)
    with _torch.deterministic(warn_only):
        return fn(*args, **kwargs)


def from_first_replica(tensor: ShardedTensor) -> ShardedTensor:
    """The same value as a pending sum, of the first replica's data and zeros. Reducing it makes equal replicas."""
    local = tensor._local
    if not local.meta.layout.replica_axes:
        return tensor
    return wrap(compute(_keeping_first(local.meta), [local])[0])


@functools.lru_cache(maxsize=1024)
def _keeping_first(meta: TensorMeta) -> Task:
    layout = meta.layout

    def call_at(position: int) -> LocalCall:
        if any(layout.mesh.coords(position)[axis] for axis in layout.replica_axes):
            return LocalCall(torch.ops.aten.full_like.default, (Argument(0), identity(layout.reduction, layout.dtype)))
        return LocalCall(torch.ops.aten.alias.default, (Argument(0),))

    pending = layout.with_pending(layout.pending + layout.replica_axes, layout.reduction)
    return Task("first_replica", call_at, (meta.with_layout(pending),))
