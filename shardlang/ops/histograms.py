"""`bincount` and `histc`. Each rank counts its own elements, which leaves a sum pending."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.core.layout import Layout
from shardlang.ops.stages import locally, moved, split_or_whole
from shardlang.rules.call import Call, Result
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import Definition, implements, rule_for
from shardlang.tensor.dispatch import Primitive
from shardlang.tensor.replicas import from_first_replica
from shardlang.tensor.sharded import ShardedTensor

Tensor = torch.Tensor
_COUNTABLE = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_HAS_NEGATIVES = torch.iinfo(torch.int64).max


@rule_for("histc.default")
def _histc_rule(call: Call) -> Rule:
    dims = names(call.operands[0].ndim)
    if call["min"] != call["max"]:
        return Rule(spell([dims], ["_"]))
    return split_or_whole(call, Rule(spell([dims], ["_"]), across=dims, via=_histc_over_its_range))


def _histc_over_its_range(x: ShardedTensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    scalar = Layout.whole((), x.mesh, x.dtype)
    ends: list[Any] = [x.amin(), x.amax()]
    counts = Layout.whole((bins,), x.mesh, x.dtype).with_pending(x.sharding.split_axes)
    return locally(_count_between, [x, *(moved(end, scalar) for end in ends)], [counts], bins)[0]


def _count_between(position: int, shard: Tensor, low: Tensor, high: Tensor, bins: int) -> tuple[Tensor]:
    """Counting the two ends too gives each rank the same bins, and the host need not read them."""
    ends = torch.stack([low, high])
    return (torch.cat([shard.flatten(), ends]).histc(bins) - ends.histc(bins),)


@implements("bincount.default")
def _bincount(op: Any, x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """The result's length is read from the data. Arguments that one device would refuse are left to it."""
    if x.ndim != 1 or x.dtype not in _COUNTABLE or minlength < 0 or (weights is not None and weights.shape != x.shape):
        return NotImplemented
    if not len(x) or not isinstance(x, ShardedTensor):
        return NotImplemented
    largest = int(x.long().masked_fill(x < 0, _HAS_NEGATIVES).amax())
    if largest == _HAS_NEGATIVES:
        return NotImplemented
    counts = _counts(max(largest + 1, minlength), x, *([] if weights is None else [weights]))
    adds_in_any_order = weights is not None and x.device.type != "cpu"
    return from_first_replica(counts) if adds_in_any_order else counts


def _own_counts(site: Site, bins: int, x: Tensor, weights: Tensor | None = None) -> Tensor:
    return torch.bincount(x, weights, bins)


def _counts_rule(call: Call) -> Rule:
    """With many more bins than elements, it is cheaper to gather the elements than to add up the counts."""
    counts, elements = call.results[0], call.operands[0].shape[0]
    sparse = 2 * counts.shape[0] * counts.dtype.itemsize > elements * sum(o.dtype.itemsize for o in call.operands)
    signature = spell(["n"] * len(call.operands), ["_"])
    return Rule(signature, whole="n" if sparse else "", kernel=_own_counts, always_kernel=True)


def _counts_result(call: Call) -> Result:
    x, *weights = call.operands
    dtype = torch.int64 if not weights else torch.float32 if weights[0].dtype == torch.float32 else torch.float64
    return Result((call.args[0],), (1,), dtype, x.device)


# `bincount`, once its length is known.
_counts = Primitive("count_in_bins", Definition(rule=_counts_rule), _counts_result)
