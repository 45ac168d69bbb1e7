"""The sum of a tensor's gradients from its several uses."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.plans.planner import plan
from shardlang.tensor.actions import to_layout
from shardlang.tensor.mirrors import current
from shardlang.tensor.registry import expansion
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.watch import in_backward


@expansion("add_gradients")
def _add_gradients(x: Any, y: Any, *, alpha: Any = 1) -> Any:
    """In backward, more terms tend to follow, so a final gradient joins a pending one and the sum is reduced once."""
    if not (in_backward() and isinstance(x, ShardedTensor) and isinstance(y, ShardedTensor)):
        return NotImplemented
    terms = [current(x._held), current(y._held)]
    final, pending = sorted((held.form.layout for held in terms), key=lambda layout: len(layout.pending))
    if pending.reduction != "sum" or not set(final.pending) < set(pending.pending) or plan(final, pending).communicates:
        return NotImplemented
    x, y = (wrap(held if held.form.layout == pending else to_layout(held, pending, borrow=True)) for held in terms)
    return torch.ops.aten.add.Tensor(x, y, alpha=alpha)
