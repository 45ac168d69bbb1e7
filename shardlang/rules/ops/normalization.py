"""Softmax and the norm layers. Over a split dimension they exchange only statistics."""

from __future__ import annotations

from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.table import rule_for


@rule_for("_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data")
def _softmax(call: Call) -> Rule:
    dims = names(call.operands[0].ndim)
    across = dims[call.dim() : call.dim() + 1]
    return Rule(spell([dims] * len(call.operands), [dims]), across=across, via=call.op.overloadpacket.__name__)


def _layer_terms(call: Call) -> tuple[list[str], list[str], list[str]]:
    """The terms of the input, of a weight, and of a statistic."""
    dims, count = names(call["input"].ndim), len(call["normalized_shape"])
    return dims, dims[-count:], dims[:-count] + ["_"] * count


@rule_for("native_layer_norm")
def _layer_norm(call: Call) -> Rule:
    x, weight, statistic = _layer_terms(call)
    return Rule(spell([x, weight, weight], [x, statistic, statistic]), across=weight, via="layer_norm")


@rule_for("native_layer_norm_backward")
def _layer_norm_backward(call: Call) -> Rule:
    x, weight, statistic = _layer_terms(call)
    signature = spell([x, x, statistic, statistic, weight, weight], [x, weight, weight])
    return Rule(signature, across=weight, via="layer_norm_backward")
