"""Fused attention: split over the batch, over groups of heads, and over queries where that is safe."""

from __future__ import annotations

from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, spell
from shardlang.rules.table import rule_for

_QUERY, _KEY, _VALUE = "b (groups heads) q _", "b groups _ _", "b groups _ _"
_TERMS = {
    "query": _QUERY,
    "key": _KEY,
    "value": _VALUE,
    "out": _QUERY,
    "grad_out": _QUERY,
    "attn_mask": "b (groups heads) q _",
    "logsumexp": "b (groups heads) q",
}


def _rule(call: Call, outputs: list[str]) -> Rule:
    inputs = [_TERMS[name] for name, value in call.named.items() if name in _TERMS and value is not None]
    # A causal mask counts from the shard's first query, so those stay together.
    return Rule(spell(inputs, outputs), whole="q" if call["is_causal"] else ())


@rule_for("_scaled_dot_product_flash_attention_for_cpu")
def _forward(call: Call) -> Rule:
    return _rule(call, [_QUERY, _TERMS["logsumexp"]])


@rule_for("_scaled_dot_product_flash_attention_for_cpu_backward")
def _backward(call: Call) -> Rule:
    return _rule(call, [_QUERY, _KEY, _VALUE])
