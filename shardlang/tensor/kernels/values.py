"""Ops that turn tensors into Python values. Every rank gets the same one."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.tensor.actions import compute
from shardlang.tensor.mirrors import current, relaid
from shardlang.tensor.registry import handler
from shardlang.tensor.sharded import ShardedTensor, require_shards
from shardlang.tensor.task import LocalCall, Slot, Task


@handler("_local_scalar_dense")
def _item(op: Any, x: ShardedTensor) -> Any:
    require_shards(x._held.form, "item()")
    return relaid(current(x._held), x.sharding.gathered()).shards[0].item()


@handler("equal")
def _equal(op: Any, x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.shape == y.shape and bool((x == y).all())


@handler("allclose")
def _allclose(op: Any, *args: Any, **kwargs: Any) -> bool:
    return bool(torch.ops.aten.isclose(*args, **kwargs).all())


@handler("_assert_async")
def _assert(op: Any, x: ShardedTensor, *message: str) -> None:
    """Every rank checks the whole condition, so that all fail alike."""
    held = relaid(current(x._held), x.sharding.gathered())
    compute(Task("assert", lambda _: LocalCall(op, (Slot(0), *message)), (), ()), [held])
