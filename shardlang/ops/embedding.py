"""Table lookups. Over a split vocabulary, each rank answers for its own rows and zeros for the rest."""

from __future__ import annotations

from typing import Any

import torch

from shardlang import _torch
from shardlang.core.stripes import Holding
from shardlang.ops.indexing import to_local
from shardlang.ops.used_rows import embedding_gradient, reading
from shardlang.rules.call import Call, Result, dense_stride
from shardlang.rules.costs import all_bytes_but_the_first
from shardlang.rules.signature import Rule
from shardlang.rules.strategy import Site
from shardlang.rules.table import TABLE, Definition, rule_for
from shardlang.tensor.dispatch import Primitive
from shardlang.tensor.replicas import deterministically

Tensor = torch.Tensor
aten = torch.ops.aten


@rule_for("embedding", traffic=all_bytes_but_the_first)
def _embedding_rule(call: Call) -> Rule:
    return Rule("rows d, ... -> ... d", kernel=_embedding, lookup=True, shortcut=reading)


@rule_for("embedding_dense_backward")
def _embedding_backward_rule(call: Call) -> Rule:
    whole = "..." if call["scale_grad_by_freq"] else ()
    return Rule(
        "... d, ... -> rows d", whole=whole, kernel=_embedding_backward, lookup=True, shortcut=embedding_gradient
    )


def _embedding(site: Site, table: Tensor, ids: Tensor, *options: Any) -> Tensor:
    if "rows" not in site.placement.split:
        return aten.embedding(table, ids)
    local, mine = to_local(site.holding("rows"), ids)
    return aten.embedding(table, local).masked_fill_(~mine.unsqueeze(-1), 0)


def _embedding_backward(site: Site, grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    if "rows" not in site.placement.split:
        return aten.embedding_dense_backward(grad, ids, rows, padding, by_frequency)
    # Other ranks' ids go to one extra row, which is marked as padding and then dropped.
    holding = site.holding("rows")
    local = _own_rows(holding, ids, padding)
    return aten.embedding_dense_backward(grad, local, holding.length + 1, holding.length, by_frequency)[:-1]


def _backward_under_vmap(op: Any, grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool) -> Any:
    """`vmap` stacks a table for each sample, and shifts the sample's ids to its own.

    The op's rule would leave the whole stack pending over the batch's axes. This one leaves each table with its sample.
    """
    own_rows = _torch.embedding_rows(_torch.backward_node())
    if not own_rows or rows == own_rows or not ids.ndim or by_frequency or padding >= 0:
        return NotImplemented
    return _stacked_tables(grad, ids, rows // len(ids))


def _stacked_tables_rule(call: Call) -> Rule:
    signature = f"sample ... d, sample ... -> (sample rows:{call.args[2]}) d"
    return Rule(signature, whole="rows", kernel=_local_tables, always_kernel=True)


def _stacked_tables_result(call: Call) -> Result:
    grad, _, rows = call.args
    shape = (grad.shape[0] * rows, grad.shape[-1])
    return Result(shape, dense_stride(shape), grad.dtype, grad.device)


def _local_tables(site: Site, grad: Tensor, ids: Tensor, rows: int) -> Tensor:
    starts = torch.arange(len(ids), device=ids.device).view(-1, *[1] * (ids.ndim - 1)) * rows
    return aten.embedding_dense_backward(grad, ids % rows + starts, len(ids) * rows, -1, False)


_stacked_tables = Primitive(
    "embedding_backward_by_sample", Definition(rule=_stacked_tables_rule), _stacked_tables_result
)
TABLE.define("embedding_dense_backward.default", implementation=_backward_under_vmap, reads_autograd=True)


def _own_rows(holding: Holding, ids: Tensor, padding: int) -> Tensor:
    local, mine = to_local(holding, ids)
    return torch.where(mine & (ids != padding), local, holding.length)


def add_rows_(total: Tensor, grad: Tensor, ids: Tensor, holding: Holding, padding: int, by_frequency: bool) -> Tensor:
    """Add the table's gradient to `total`, a shard with the rows `holding`.

    A repeated id's terms are added up first, so each row gets one term, and replicas get the same bits.
    """
    local = _own_rows(holding, ids, padding).flatten()
    rows = local.sort().values
    places = torch.searchsorted(rows, local)
    terms = grad.reshape(len(local), -1)
    sums = deterministically(True, aten.embedding_dense_backward, terms, places, len(local), -1, by_frequency)
    sums.masked_fill_((rows == holding.length).unsqueeze(1), 0)
    return deterministically(True, total.index_add_, 0, rows.clamp(max=holding.length - 1), sums)


def add_rows(total: Tensor, *args: Any) -> Tensor:
    return add_rows_(total.clone(), *args)
