"""Where the largest or smallest value lies along split dimensions: the first such place, counted globally."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardlang.rules.call import Call, Result, dense_stride
from shardlang.rules.ops.lanes import lanes
from shardlang.rules.ops.reductions import reduced_dims
from shardlang.rules.placement import Site
from shardlang.rules.signature import Rule, names, spell
from shardlang.tensor.kernels.indices import held_indices
from shardlang.tensor.primitive import Primitive
from shardlang.tensor.registry import expansion

Tensor = torch.Tensor


def _local_first(site: Site, x: Tensor, best: Tensor, dims: list[int]) -> Tensor:
    holdings = site.placement.inputs[0].holdings(site.position)
    place = x.new_zeros((), dtype=torch.int64)
    for dim in dims:
        index = held_indices(holdings[dim], x.device).view(-1, *[1] * (x.ndim - dim - 1))
        place = place * holdings[dim].size + index
    return torch.where((x == best) | (x != x), place, torch.iinfo(torch.int64).max).amin(dims, True)


def _first_rule(call: Call) -> Rule:
    kept = lanes(call.operands[0].ndim, call.args[2])
    return Rule(spell([names(len(kept)), kept], [kept]), reduction="min")


def _first_result(call: Call) -> Result:
    best = call.operands[1]
    return Result(best.shape, dense_stride(best.shape), torch.int64, best.device)


_first = Primitive("first_place", local=_local_first, rule=_first_rule, infer=_first_result)


def _extreme(name: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = reduced_dims(x.ndim, dim)
    best = x.amax(dims, True) if "max" in name else x.amin(dims, True)
    place = _first(x, best, dims)
    if not keepdim:
        best, place = best.squeeze(dims), place.squeeze(dims)
    return place if name.startswith("arg") else (best, place)


for _name in ("argmax", "argmin", "max", "min"):
    expansion(_name)(functools.partial(_extreme, _name))
