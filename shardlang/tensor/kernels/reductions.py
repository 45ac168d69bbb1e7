"""Means and norms over split dimensions."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch

from shardlang.rules.call import Call, fake_run
from shardlang.rules.ops.reductions import reduced_dims
from shardlang.rules.placement import Site
from shardlang.rules.signature import Rule, names, spell
from shardlang.tensor.actions import to_layout
from shardlang.tensor.primitive import Primitive
from shardlang.tensor.registry import expansion, handler, kernel
from shardlang.tensor.sharded import ShardedTensor, wrap

aten = torch.ops.aten


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which one device would add up values of `dtype`."""
    return torch.promote_types(dtype, torch.float32)


@kernel("mean")
def _mean(site: Site, x: torch.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> torch.Tensor:
    """This rank's term of the mean: its sum over the global count."""
    result = site.call.results[0]
    count = math.prod(site.call.operands[0].shape) // max(math.prod(result.shape), 1)
    return (torch.sum(x, dim, keepdim, dtype=wide(result.dtype)) / count).to(result.dtype)


def _local_power(site: Site | None, x: torch.Tensor, ord: float, dim: Any, keepdim: bool, dtype: torch.dtype) -> Any:
    norm = torch.linalg.vector_norm(x, ord, dim, keepdim, dtype=dtype)
    return norm if ord in (0, 1) or math.isinf(ord) else norm**ord


def _power_rule(call: Call) -> Rule:
    x, ord, dim = call.args[:3]
    dims = names(x.ndim)
    gone = [dims[d] for d in reduced_dims(x.ndim, dim)]
    kept = ["_" if d in gone else d for d in dims if d not in gone or call.args[3]]
    return Rule(spell([dims], [kept]), reduction={math.inf: "max", -math.inf: "min"}.get(ord, "sum"))


# A norm before its root, which is a plain sum, max or min of the ranks' terms.
_power = Primitive(
    "norm_power",
    local=_local_power,
    rule=_power_rule,
    infer=lambda c: fake_run(_local_power, (None, *c.args), {}),
)


def _root(power: torch.Tensor, ord: float) -> torch.Tensor:
    return power * 1 if ord in (0, 1) or math.isinf(ord) else power.sqrt() if ord == 2 else power ** (1 / ord)


@expansion("vector_norm")
def _norm(x: ShardedTensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _root(_power(x, ord, dim, keepdim, wide(dtype or x.dtype)), ord)


@handler("_foreach_norm.Scalar")
def _norms(op: Any, tensors: list[torch.Tensor], ord: float = 2, dtype: Any = None) -> list[torch.Tensor]:
    """All the norms, for one collective: each is made pending over the axes of any, and they are stacked."""
    groups: dict[Any, dict[int, ShardedTensor]] = defaultdict(dict)
    for i, t in enumerate(tensors):
        if isinstance(t, ShardedTensor) and t.sharding.split_axes:
            groups[t.mesh, dtype or t.dtype][i] = _power(t, ord, None, False, wide(dtype or t.dtype))
    norms: dict[int, torch.Tensor] = {}
    for (_, kind), powers in groups.items():
        first = next(iter(powers.values())).sharding
        layout = first.with_pending({a for p in powers.values() for a in p.sharding.pending}, first.reduction)
        terms = torch.stack([wrap(to_layout(power._held, layout, borrow=True)) for power in powers.values()])
        norms.update(zip(powers, _root(terms, ord).to(kind.to_real()).unbind(), strict=True))
    return [norms[i] if i in norms else torch.linalg.vector_norm(t, ord, dtype=dtype) for i, t in enumerate(tensors)]
