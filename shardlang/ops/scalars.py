"""Ops that turn tensors into Python values. Every rank gets the same one."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.rules.table import implements
from shardlang.tensor.actions import Argument, LocalCall, Task, compute
from shardlang.tensor.placing import about_to_read, gather
from shardlang.tensor.sharded import ShardedTensor, require_shards
from shardlang.tensor.write_through import current, view_in_layout


@implements("_local_scalar_dense")
def _item(op: Any, x: ShardedTensor) -> Any:
    if x.mesh.parent is not x.mesh:
        return gather(x).item()
    require_shards(x._local.meta, "item()")
    about_to_read(current(x._local))
    return view_in_layout(current(x._local), x.sharding.gathered()).shards[0].item()


@implements("equal")
def _equal(op: Any, x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.shape == y.shape and bool((x == y).all())


@implements("allclose")
def _allclose(op: Any, *args: Any, **kwargs: Any) -> bool:
    return bool(torch.ops.aten.isclose(*args, **kwargs).all())


@implements("_assert_async")
def _assert(op: Any, x: ShardedTensor, *message: str) -> None:
    """Every rank checks the whole condition, so that all fail alike."""
    local = view_in_layout(current(x._local), x.sharding.gathered())
    compute(Task("assert", lambda _: LocalCall(op, (Argument(0), *message)), (), ()), [local])
