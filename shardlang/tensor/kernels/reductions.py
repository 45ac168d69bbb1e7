"""Means, norms, variances and products over split dimensions."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from typing import Any

import torch

from shardlang.core.cuts import axes_of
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


def _moments(
    root: bool, with_mean: bool, x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    dims, x = reduced_dims(x.ndim, dim), x.to(wide(x.dtype))
    mean = x.mean(dims, True) + 0
    count = math.prod(x.shape[d] for d in dims) - (1 if correction is None else correction)
    variance = (x - mean).abs().square().sum(dims, keepdim) / max(count, 0)
    spread = variance.sqrt() if root else variance
    return (spread, mean.view(spread.shape)) if with_mean else spread


for _name in ("var", "std", "var_mean", "std_mean"):
    expansion(_name)(functools.partial(_moments, "std" in _name, "mean" in _name))


@expansion("aminmax")
def _aminmax(x: torch.Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = reduced_dims(x.ndim, dim)
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


@expansion("logsumexp")
def _logsumexp(x: torch.Tensor, dim: list[int], keepdim: bool = False) -> torch.Tensor:
    x = x.to(wide(x.dtype))
    top = (x.real if x.is_complex() else x).amax(dim, True)
    top = top.masked_fill(top.isinf(), 0)
    total = (x - top).exp_().sum(dim, keepdim)
    return total.log() + top.view(total.shape)


def _local_products(site: Site | None, x: torch.Tensor, dims: list[int], dtype: torch.dtype, places: int) -> Any:
    for dim in dims:
        x = x.prod(dim, True, dtype=dtype)
    terms = x.new_zeros(*x.shape, places)
    if site is not None:
        mesh = site.placement.inputs[0].mesh
        group = mesh.group(site.position, site.placement.outputs[0].pending)
        terms[..., group.index(site.position)] = x
    return terms


def _products_rule(call: Call) -> Rule:
    dims = names(call.operands[0].ndim)
    return Rule(spell([dims], [[*("_" if d in call.args[1] else n for d, n in enumerate(dims)), "_"]]), anchor=0)


# Each rank's product, in a place of its own along a new last dimension: their sum holds all of them.
_products = Primitive(
    "partial_products",
    local=_local_products,
    rule=_products_rule,
    infer=lambda c: fake_run(_local_products, (None, *c.args), {}),
)


@expansion("prod")
def _prod(x: Any, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> torch.Tensor:
    dims, mesh, cuts = reduced_dims(x.ndim, dim), x.mesh, x.sharding.cuts
    axes = tuple(sorted(axis for d in dims for axis in axes_of(cuts[d])))
    x = x.to(dtype or x.dtype)
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    terms = _products(x, dims, dtype, mesh.count(axes))
    # A rank that holds nothing leaves its place at 0, so only the others' places count.
    used = [i for i, p in enumerate(mesh.group(0, axes)) if all(x.sharding.local_shape(p)[d] for d in dims)]
    whole = terms + 0 if dtype != torch.bool else terms | False
    product = functools.reduce(torch.mul, (whole.select(-1, i) for i in used))
    return product if keepdim else product.squeeze(dims)


@handler("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(op: Any, tensors: list[torch.Tensor], found: torch.Tensor, inverse: torch.Tensor) -> None:
    """`GradScaler`'s check, for one collective: every rank must skip the step if any saw an overflow."""
    largest = _norms(op, [t for t in tensors if t.numel()], math.inf, torch.float64)
    found.copy_(torch.stack(largest).isfinite().all().logical_not().logical_or(found))
    torch._foreach_mul_(tensors, inverse.view(()))
