"""Softmax and the norm layers. Over a split dimension they exchange only statistics."""

from __future__ import annotations

from typing import Any

from shardlang.rules.call import Call
from shardlang.rules.placement import Site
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


@rule_for("_fused_rms_norm")
def _rms_norm(call: Call) -> Rule:
    x, weight, statistic = _layer_terms(call)
    return Rule(spell([x, weight], [x, statistic]), across=weight, via="rms_norm")


@rule_for("_fused_rms_norm_backward")
def _rms_norm_backward(call: Call) -> Rule:
    x, weight, statistic = _layer_terms(call)
    return Rule(spell([x, x, statistic, weight], [x, weight]), across=weight, via="rms_norm_backward")


@rule_for("native_group_norm native_group_norm_backward")
def _group_norm(call: Call) -> Rule:
    space, weight = names(call["input"].ndim - 2), f"(groups:{call['group']} c)"
    x, name = ["b", weight, *space], call.op.overloadpacket.__name__

    def local(site: Site) -> dict[str, int]:
        groups = site.length("groups")
        return {"N": site.length("b"), "C": groups * site.size("c"), "group": groups}

    signature = spell([x, weight, weight], [x, "b groups", "b groups"])
    if "grad_out" in call.named:
        signature = spell([x, x, "b groups", "b groups", weight], [x, weight, weight])
    return Rule(signature, across=["c", *space], via=name, local=local)


@rule_for("native_batch_norm _native_batch_norm_legit.default native_batch_norm_backward")
def _batch_norm(call: Call) -> Rule:
    """In training, the statistics are those of the whole batch."""
    channels, backward = call["input"].shape[1], "grad_out" in call.named
    x = ["b", "c", *names(call["input"].ndim - 2)]

    def term(tensor: Any) -> list[str]:
        return x if tensor.ndim > 1 else ["c" if tensor.shape == (channels,) else "_"]

    signature = spell(map(term, call.operands), map(term, call.results))
    if call["train" if backward else "training"]:
        return Rule(signature, across=[x[0], *x[2:]], via="batch_norm_backward" if backward else "batch_norm")
    return Rule(signature, across=() if backward else [x[0], *x[2:]])
