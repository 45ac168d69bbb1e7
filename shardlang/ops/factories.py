"""Ops that make a tensor after the pattern of another, whose values they do not read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang.rules.call import Call, dense_stride
from shardlang.rules.choice import Want
from shardlang.rules.signature import ANY_REDUCTION, Rule, names, spell
from shardlang.rules.strategy import Site, Strategy
from shardlang.rules.table import TABLE, rule_for
from shardlang.tensor.actions import allocate
from shardlang.tensor.local_shards import TensorMeta, dense_meta
from shardlang.tensor.sharded import wrap


@rule_for("empty_like zeros_like ones_like full_like", value_blind=True)
def _like_rule(call: Call) -> Rule:
    return Rule("... -> ...", reduction=None, flows=ANY_REDUCTION)


@rule_for("new_empty new_zeros new_ones new_full new_empty_strided")
def _new_rule(call: Call) -> Rule:
    """A tensor of the same shape takes the same cuts."""
    source, result, strided = call.operands[0], call.results[0], "stride" in call.named

    def local(site: Site) -> dict[str, object]:
        return {
            "size": site.shape,
            **({"stride": dense_stride(site.shape, result.stride)} if strided else {}),
        }

    if source.shape != result.shape:
        signature = spell([names(source.ndim)], [names(result.ndim, "new")])
        return Rule(signature, reduction=None, flows=ANY_REDUCTION, local=local, shortcut=_zeros_like_their_value)
    # Autograd copies a gradient into a new_empty_strided, and that must not force its reduction.
    return Rule("... -> ...", reduction="sum" if strided else None, flows=ANY_REDUCTION, local=local)


def _zeros_like_their_value(call: Call, strategy: Strategy, wants: Sequence[Want]) -> Callable[..., Any] | None:
    """The zeros that an activation's gradient starts from are split as it is, also where the operand has that axis."""
    value = wants[0] if wants else None
    if call.op is not torch.ops.aten.new_zeros.default or not isinstance(value, TensorMeta) or value.traits.role:
        return None
    if value.layout == strategy.results[0]:
        return None
    meta = dense_meta(value.layout, call.results[0].device, call.operands[0].transport)  # type: ignore[attr-defined]
    return lambda source: wrap(allocate(meta, 0))


TABLE.define("empty_like new_empty new_empty_strided", traffic=lambda layouts: 0)
