"""Fused attention. Its rule splits the batch, groups of heads, and queries where that is safe.

A call whose sequence is split goes to `attention_ways.py` instead.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.cuts import Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.ops.attention_kernels import KERNELS, Kernel, aligned_mask
from shardlang.ops.attention_schedule import CAUSAL, EVERYTHING
from shardlang.ops.attention_ways import SplitAttention, is_split, keeps_mask_in_rows
from shardlang.rules.call import Call, Result, leaves
from shardlang.rules.signature import Rule, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import rule_for
from shardlang.rules.traits import Phase
from shardlang.runtime.buckets import aligned
from shardlang.tensor import observers
from shardlang.tensor.actions import to_layout
from shardlang.tensor.kept_copies import forget_copy, keep_copy, kept_copy
from shardlang.tensor.replicas import always_varies, from_first_replica
from shardlang.tensor.sharded import wrap
from shardlang.tensor.write_through import current

_QUERY, _KEY = "b (groups heads) q _", "b groups _ _"
# By the names that the kernels' schemas give. The rest is each kernel's own state, such as its random seed.
_TERMS = {
    **dict.fromkeys(["query", "out", "output", "grad_out", "grad_out_", "attn_mask", "attn_bias"], _QUERY),
    **dict.fromkeys(["key", "value"], _KEY),
}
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
    instead = None
    if _can_stay_split(call, queries_are_free=not whole):
        instead = functools.partial(_backward if "out" in given else _forward, call)
        if keeps_mask_in_rows(call["query"], call["key"], call["value"], _mask(call.named)):
            # Split keys must move, so `instead` does run. The rule only tells `jit` which rows of the mask to make.
            whole, anchor = (), given.index("query")
    elif (grouped := _layout_by_groups(call["query"].layout, call["key"].layout)) is not None:
        instead = functools.partial(_with_queries_in, grouped, call)
    if _shares_one_key_head(call["query"].layout, call["key"].layout):
        whole = f"{whole or ''} groups"
    return Rule(spell(inputs, outputs), whole=whole, anchor=anchor, kernel=kernel, always_kernel=True, instead=instead)


def _shares_one_key_head(query: Layout, key: Layout) -> bool:
    """Then the queries stay split, even if the one key head lies on a single rank."""
    return key.ndim == query.ndim == 4 and key.shape[1] == 1 and any(f.axes and f.size > 1 for f in query.cuts[1])


def _layout_by_groups(query: Layout, key: Layout) -> Layout | None:
    """Queries that are sliced from a fused projection are dealt out in turns. This puts each with its key head."""
    if not key.ndim == query.ndim == 4 or not key.shape[1] or query.shape[1] % key.shape[1]:
        return None
    heads, groups = query.cuts[1], key.cuts[1]
    if heads[0].axes or not groups[0].axes or axes_of(heads) != axes_of(groups):
        return None
    by_groups = (*groups, Factor(query.shape[1] // key.shape[1]))
    return query.reduced().with_cuts((query.cuts[0], by_groups, *query.cuts[2:]))


def _with_queries_in(layout: Layout, call: Call, *args: Any, **kwargs: Any) -> Any:
    """The op, with its queries moved once for both passes."""
    named = call.named | dict(zip(call.named, args, strict=False)) | kwargs
    local = named["query"]._local
    moved = to_layout(current(kept_copy(local)), layout, borrow=True)
    if "out" in named:
        forget_copy(local)
    elif observers.phase() is not Phase.INFERENCE:
        keep_copy(local, moved)
    return _with(call, named, ["query"], wrap(moved))


def _mask(named: dict[str, Any]) -> Any:
    return named.get("attn_mask", named.get("attn_bias"))


def _can_stay_split(call: Call, queries_are_free: bool) -> bool:
    """Whether the sequence is split, in a call that `SplitAttention` takes and that the rule would serve worse."""
    query, key, value, mask = call["query"], call["key"], call["value"], _mask(call.named)
    sequences = [x.layout for x in (query, key, call.get("out")) if x is not None]
    if any(x.ndim != 4 or 0 in x.shape for x in (query, key, value)) or not is_split(*sequences):
        return False
    if call["dropout_p"] or call.get("return_debug_mask") or call.get("grad_input_mask", [False])[-1]:
        return False
    if key.shape[:3] != value.shape[:3] or key.shape[0] != query.shape[0] or query.shape[1] % key.shape[1]:
        return False
    if mask is not None and ((call["is_causal"] and call.on_gpu) or mask.ndim not in (2, 4)):
        return False
    return not queries_are_free or is_split(key.layout) or not is_split(query.layout)


def _split_attention(call: Call, args: tuple, kwargs: dict) -> tuple[SplitAttention, dict[str, Any]]:
    """The call on these tensors, and its arguments by name."""
    named = call.named | dict(zip(call.named, args, strict=False)) | kwargs
    kernel = Kernel(_torch.aten_name(call.op).removesuffix("_backward"), named["scale"])
    band = CAUSAL if named["is_causal"] else EVERYTHING
    return SplitAttention(kernel, band, named["query"], named["key"], named["value"], _mask(named)), named


def _with(call: Call, named: dict[str, Any], names: list[str], *tensors: torch.Tensor) -> list[Any]:
    """The op's results that are tensors or None, with these tensors for the arguments `names`."""
    returned = call.op(**named | dict(zip(names, tensors, strict=True)))
    return [result for result in returned if not isinstance(result, int)]


def _forward(call: Call, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    attention, named = _split_attention(call, args, kwargs)
    out, total, *state = attention.forward(functools.partial(_with, call, named, ["query", "key", "value"]))
    if attention.way.split is None:
        return out, total, *state
    _, like, *others = (result for result in call.returned if not isinstance(result, int))
    if like is not None and like.ndim == 3:  # the efficient kernel pads it, or leaves it empty
        total, padding = total.squeeze(3), like.shape[2] - total.shape[2]
        total = torch.constant_pad_nd(total, (0, padding), math.inf) if padding else total
    # The rest is for dropout and for nested tensors.
    return out, total, *(x and out.new_zeros(x.shape, dtype=x.dtype, device=x.device) for x in others)


def _backward(call: Call, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    attention, named = _split_attention(call, args, kwargs)
    names = [next(iter(named)), "query", "key", "value", "out"]

    def column() -> torch.Tensor:
        total, length = named["logsumexp"], named["query"].shape[2]
        total = total if total.shape[2] == length else total[:, :, :length]
        return total if total.ndim == 4 else total.unsqueeze(3)

    grads: tuple[Any, ...] = attention.backward(
        named[names[0]], named["out"], column, functools.partial(_with, call, named, names)
    )
    if attention.way.split is not None and always_varies(call):
        grads = tuple(map(from_first_replica, grads))
    return *grads, None  # the efficient kernel has a place for the mask's


def _flops(shapes: list[tuple[int, ...]]) -> float:
    """Two products, each of all queries with all keys."""
    query, key = shapes[:2]
    return 4 * math.prod(query) * key[-2]


def _backward_flops(shapes: list[tuple[int, ...]]) -> float:
    """Five such products. The first operand is the result's gradient."""
    return 2.5 * _flops(shapes[1:])


@rule_for(list(KERNELS), flops=_flops, is_product=True)
def _forward_rule(call: Call) -> Rule:
    return _rule(call, [result.name for result in _torch.schema(call.op).returns])


@rule_for([f"{kernel}_backward" for kernel in KERNELS], flops=_backward_flops, is_product=True)
def _backward_rule(call: Call) -> Rule:
    return _rule(call, ["query", "key", "value", "attn_bias"])


def _attention(site: Site, *args: Any, **kwargs: Any) -> Any:
    """A GPU's kernel on shards. PyTorch aligned the whole tensors for it, and cutting them may undo that."""

    def prepared(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.numel():
            return value
        if name == "attn_bias":
            return aligned_mask(value) if "efficient" in site.call.op.__name__ else aligned(value)
        return aligned(value) if name in _DATA else value

    return site.call.op(*map(prepared, site.call.named, args), **kwargs)
