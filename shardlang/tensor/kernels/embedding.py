"""Lookups in a table whose rows are split."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.core.stripes import Holding
from shardlang.rules.placement import Site
from shardlang.tensor.kernels.indices import to_local
from shardlang.tensor.registry import kernel
from shardlang.tensor.replicas import deterministically

Tensor = torch.Tensor
aten = torch.ops.aten


@kernel("embedding")
def _embedding(site: Site, table: Tensor, ids: Tensor, *options: Any) -> Tensor:
    if "rows" not in site.placement.split:
        return aten.embedding(table, ids)
    local, mine = to_local(site.holding("rows"), ids)
    return aten.embedding(table, local).masked_fill_(~mine.unsqueeze(-1), 0)


@kernel("embedding_backward")
def _embedding_backward(site: Site, grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    if "rows" not in site.placement.split:
        return aten.embedding_dense_backward(grad, ids, rows, padding, by_frequency)
    # Other ranks' ids go to one extra row, which is marked as padding and then dropped.
    held = site.holding("rows")
    local = _own_rows(held, ids, padding)
    return aten.embedding_dense_backward(grad, local, held.length + 1, held.length, by_frequency)[:-1]


def _own_rows(held: Holding, ids: Tensor, padding: int) -> Tensor:
    local, mine = to_local(held, ids)
    return torch.where(mine & (ids != padding), local, held.length)


def add_rows_(total: Tensor, grad: Tensor, ids: Tensor, held: Holding, padding: int, by_frequency: bool) -> Tensor:
    """Add the table's gradient to `total`, a shard with the rows `held`.

    A repeated id's terms are added up first, so each row gets one term, and replicas get the same bits.
    """
    local = _own_rows(held, ids, padding).flatten()
    rows = local.sort().values
    places = torch.searchsorted(rows, local)
    terms = grad.reshape(len(local), -1)
    sums = deterministically(True, aten.embedding_dense_backward, terms, places, len(local), -1, by_frequency)
    sums.masked_fill_((rows == held.length).unsqueeze(1), 0)
    return deterministically(True, total.index_add_, 0, rows.clamp(max=held.length - 1), sums)


def add_rows(total: Tensor, *args: Any) -> Tensor:
    return add_rows_(total.clone(), *args)
