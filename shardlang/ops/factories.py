"""Ops that make a tensor after the pattern of another, whose values they do not read."""

from __future__ import annotations

from shardlang.rules.call import Call, dense_stride
from shardlang.rules.signature import ANY_REDUCTION, Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import TABLE, rule_for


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
        return Rule(signature, reduction=None, flows=ANY_REDUCTION, local=local)
    # Autograd copies a gradient into a new_empty_strided, and that must not force its reduction.
    return Rule("... -> ...", reduction="sum" if strided else None, flows=ANY_REDUCTION, local=local)


TABLE.define("empty_like new_empty new_empty_strided", traffic=lambda layouts: 0)
