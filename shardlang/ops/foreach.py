"""Ops that work element by element on lists of tensors: `_foreach_*` and the fused optimizers.

The i-th tensors of all lists take one layout, and each rank makes one call on its shards.
"""

from __future__ import annotations

from typing import Any

from shardlang.core.layout import Layout
from shardlang.rules.call import Call, Operand, leaves_of
from shardlang.rules.schemas import is_listwise
from shardlang.rules.strategy import Strategy, imposed
from shardlang.rules.table import TABLE


def _listwise(call: Call) -> Strategy:
    arguments = [*call.args, *call.kwargs.values()]
    lists = [a for a in arguments if isinstance(a, list | tuple) and a and isinstance(a[0], Operand)]
    columns = [_shared(column) for column in zip(*lists, strict=True)]
    inputs: list[Layout] = []
    for argument in arguments:
        models = columns if any(argument is tensors for tensors in lists) else None
        operands = leaves_of(argument, Operand)
        inputs += [
            _like(o.shape, o.dtype, models[i] if models else o.layout.gathered()) for i, o in enumerate(operands)
        ]
    outputs = [_like(r.shape, r.dtype, columns[i % len(columns)]) for i, r in enumerate(call.results)]
    return imposed(call, inputs, outputs)


def _shared(column: tuple[Operand, ...]) -> Layout:
    """The layout of the first tensor that the others broadcast to; or whole, if there is none."""
    for model in column:
        if all(o.shape == model.shape or model.layout.broadcast_from(o.shape) for o in column):
            return model.layout.reduced()
    return column[0].layout.gathered()


def _like(shape: tuple[int, ...], dtype: Any, model: Layout) -> Layout:
    return (model.broadcast_from(shape) or Layout.whole(shape, model.mesh, dtype)).with_dtype(dtype)


TABLE.define_default(is_listwise, strategy=_listwise, value_blind=True)
