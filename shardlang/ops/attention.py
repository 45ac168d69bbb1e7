"""Fused attention: split over the batch, over groups of heads, and over queries where that is safe."""

from __future__ import annotations

import math
from typing import Any

import torch

from shardlang import _torch
from shardlang.rules.call import Call, Result, leaves
from shardlang.rules.signature import Rule, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import rule_for
from shardlang.runtime.buckets import aligned

_QUERY, _KEY = "b (groups heads) q _", "b groups _ _"
# By the names that the kernels' schemas give. The rest is each kernel's own state, such as its random seed.
_TERMS = {
    **dict.fromkeys(["query", "out", "output", "grad_out", "grad_out_", "attn_mask", "attn_bias"], _QUERY),
    **dict.fromkeys(["key", "value"], _KEY),
}
_KERNELS = ["flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"]
ROW_MULTIPLE = 8  # elements between the rows of a mask
_DATA = ("query", "key", "value", "out", "grad_out", "grad_out_", "logsumexp")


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
    kernel = None if on_cpu else _attention
    return Rule(spell(inputs, outputs), whole=whole, anchor=anchor, kernel=kernel, always_kernel=True)


def _flops(shapes: list[tuple[int, ...]]) -> float:
    """Two products, each of all queries with all keys."""
    query, key = shapes[:2]
    return 4 * math.prod(query) * key[-2]


def _backward_flops(shapes: list[tuple[int, ...]]) -> float:
    """Five such products. The first operand is the result's gradient."""
    return 2.5 * _flops(shapes[1:])


@rule_for([f"_scaled_dot_product_{kernel}" for kernel in _KERNELS], flops=_flops, is_product=True)
def _forward_rule(call: Call) -> Rule:
    return _rule(call, [result.name for result in _torch.schema(call.op).returns])


@rule_for([f"_scaled_dot_product_{kernel}_backward" for kernel in _KERNELS], flops=_backward_flops, is_product=True)
def _backward_rule(call: Call) -> Rule:
    return _rule(call, ["query", "key", "value", "attn_bias"])


def _attention(site: Site, *args: Any, **kwargs: Any) -> Any:
    """A GPU's kernel on shards. PyTorch aligned the whole tensors for it, and cutting them may undo that."""

    def prepared(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.numel():
            return value
        if name == "attn_bias":
            return _aligned_mask(value) if "efficient" in site.call.op.__name__ else aligned(value)
        return aligned(value) if name in _DATA else value

    return site.call.op(*map(prepared, site.call.named, args), **kwargs)


def _aligned_mask(mask: torch.Tensor) -> torch.Tensor:
    """`mask`, with padding after each row if it needs any. Dimensions that are expanded stay so."""
    *outer, last = mask.stride()
    if last == 1 and not any(step % ROW_MULTIPLE for step in (*outer, mask.storage_offset())):
        return mask
    core, length = mask[tuple(slice(None if step else 1) for step in outer)], mask.shape[-1]
    padded = core.new_zeros(*core.shape[:-1], length + -length % ROW_MULTIPLE)
    return padded[..., :length].copy_(core).expand(mask.shape)
