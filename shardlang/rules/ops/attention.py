"""Fused attention: split over the batch, over groups of heads, and over queries where that is safe."""

from __future__ import annotations

from typing import Any

from shardlang import _torch
from shardlang.rules.call import Call, Result, leaves
from shardlang.rules.signature import Rule, spell
from shardlang.rules.table import rule_for

_QUERY, _KEY = "b (groups heads) q _", "b groups _ _"
# By the names that the kernels' schemas give. The rest is each kernel's own state, such as its random seed.
_TERMS = {
    **dict.fromkeys(["query", "out", "output", "grad_out", "grad_out_", "attn_mask", "attn_bias"], _QUERY),
    **dict.fromkeys(["key", "value"], _KEY),
}
_KERNELS = ["flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"]


def _term(name: str, tensor: Any, on_cpu: bool) -> str:
    if name in ("logsumexp", "log_sumexp") and tensor.ndim > 2:
        return "b (groups heads)" + (" q" if on_cpu else " _" * (tensor.ndim - 2))
    return _TERMS.get(name, "*")


def _rule(call: Call, result_names: list[str]) -> Rule:
    on_cpu = "for_cpu" in call.op.__name__
    given = [name for name, value in call.named.items() if any(value is operand for operand in call.operands)]
    inputs = [_term(name, call[name], on_cpu) for name in given]
    returned = zip(result_names, leaves(call.returned), strict=False)
    outputs = [_term(name, result, on_cpu) for name, result in returned if isinstance(result, Result)]
    # A causal mask counts from the shard's first query, and CUDA kernels pad each query's statistics.
    whole = () if on_cpu and not call["is_causal"] else "q"
    # The backward kernel draws its mask again, which takes the forward kernel's shards.
    anchor = given.index("out") if call["dropout_p"] and "out" in given else None
    kernel = None if on_cpu else "attention"
    return Rule(spell(inputs, outputs), whole=whole, anchor=anchor, kernel=kernel, always_kernel=True)


@rule_for([f"_scaled_dot_product_{kernel}" for kernel in _KERNELS])
def _forward(call: Call) -> Rule:
    return _rule(call, [result.name for result in _torch.schema(call.op).returns])


@rule_for([f"_scaled_dot_product_{kernel}_backward" for kernel in _KERNELS])
def _backward(call: Call) -> Rule:
    return _rule(call, ["query", "key", "value", "attn_bias"])
