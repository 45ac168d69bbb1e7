"""Ops that reduce dimensions."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.cuts import axes_of
from shardlang.core.layout import Layout
from shardlang.ops.along_dims import term_with_whole
from shardlang.ops.indexing import held_indices
from shardlang.ops.pointwise import widens
from shardlang.rules.call import Call, Result, dense_stride, fake_run
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import Definition, implements, rule_for
from shardlang.runtime.transport import identity
from shardlang.tensor import history
from shardlang.tensor.actions import Argument, LocalCall, Task, compute
from shardlang.tensor.dispatch import Primitive
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current

aten = torch.ops.aten
Tensor = torch.Tensor


def reduced_dims(ndim: int, dim: Any) -> list[int]:
    """The dimensions that a `dim` argument names. None or an empty list names all."""
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return sorted({d % ndim for d in dims}) if ndim else []


def reducing(call: Call, via: Callable[..., Any] | None = None, **options: Any) -> Rule:
    """The rule of a reduction over `dim`. With `via`, that function runs when `dim` is split."""
    dims = names(call.operands[0].ndim)
    gone = [dims[d] for d in reduced_dims(len(dims), call.get("dim"))]
    kept = ["_" if d in gone else d for d in dims if d not in gone or call.results[0].ndim == len(dims)]
    return Rule(spell([dims], [kept] * len(call.results)), across=gone if via else (), via=via, **options)


def _flows(call: Call) -> tuple[str, ...]:
    return ("sum",) if widens(call.operands[0].dtype, call.results[0].dtype) else ()


@rule_for("sum")
def _sum_rule(call: Call) -> Rule:
    return reducing(call, flows=_flows(call))


@rule_for("nansum count_nonzero")
def _total_rule(call: Call) -> Rule:
    return reducing(call)


@rule_for("mean")
def _mean_rule(call: Call) -> Rule:
    return reducing(call, flows=_flows(call), kernel=_mean)


@rule_for("amax max.default")
def _max_rule(call: Call) -> Rule:
    return reducing(call, reduction="max")


@rule_for("amin min.default")
def _min_rule(call: Call) -> Rule:
    return reducing(call, reduction="min")


@rule_for("any all")
def _logical_rule(call: Call) -> Rule:
    reduction = "max" if call.op.overloadpacket.__name__ == "any" else "min"
    return Rule("... -> ...") if call.get("dim") == [] else reducing(call, reduction=reduction)


@rule_for("linalg_vector_norm")
def _norm_rule(call: Call) -> Rule:
    return reducing(call, via=_norm)


@rule_for("argmax argmin max.dim min.dim")
def _extreme_rule(call: Call) -> Rule:
    return reducing(call, via=functools.partial(_extreme, _torch.aten_name(call.op)))


@rule_for("var.correction std.correction var_mean.correction std_mean.correction")
def _moments_rule(call: Call) -> Rule:
    name = _torch.aten_name(call.op)
    return reducing(call, via=functools.partial(_moments, "std" in name, "mean" in name))


@rule_for("aminmax")
def _aminmax_rule(call: Call) -> Rule:
    return reducing(call, via=_aminmax)


@rule_for("logsumexp.default")
def _logsumexp_rule(call: Call) -> Rule:
    return reducing(call, via=_logsumexp)


@rule_for("prod.default prod.dim_int")
def _product_rule(call: Call) -> Rule:
    return reducing(call, via=_prod)


@rule_for("kthvalue.default median.dim nanmedian.dim mode.default")
def _order_statistic_rule(call: Call) -> Rule:
    return reducing(call, whole=f"d{call.dim()}")


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which one device would add up values of `dtype`."""
    return torch.promote_types(dtype, torch.float32)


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
    reduction = {math.inf: "max", -math.inf: "min"}.get(ord, "sum")
    return Rule(spell([dims], [kept]), reduction=reduction, kernel=_local_power, always_kernel=True)


# A norm before its root, which is a plain sum, max or min of the ranks' terms.
_power = Primitive(
    "norm_power", Definition(rule=_power_rule), lambda call: fake_run(_local_power, (None, *call.args), {})
)


def _root(power: torch.Tensor, ord: float) -> torch.Tensor:
    return power * 1 if ord in (0, 1) or math.isinf(ord) else power.sqrt() if ord == 2 else power ** (1 / ord)


def _norm(x: ShardedTensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _root(_power(x, ord, dim, keepdim, wide(dtype or x.dtype)), ord)


@implements("_foreach_norm.Scalar")
def _norms(op: Any, tensors: list[torch.Tensor], ord: float = 2, dtype: Any = None) -> list[torch.Tensor]:
    """All the norms, for one local call and one collective."""
    groups: dict[Any, dict[int, LocalShards]] = defaultdict(dict)
    for i, t in enumerate(tensors):
        if isinstance(t, ShardedTensor) and t.numel() and (t.is_floating_point() or t.is_complex()):
            local = current(t._local)
            layout = local.meta.layout
            if not layout.pending:
                groups[layout.mesh, local.meta.device, layout.dtype, layout.replicated][i] = local
    norms: dict[int, torch.Tensor] = {}
    for (_, _, own_dtype, is_whole), group in groups.items():
        kind, operands = dtype or own_dtype, list(group.values())
        terms = wrap(compute(_stacking_norms(tuple(x.meta for x in operands), ord, wide(kind)), operands)[0])
        norms.update(zip(group, (terms if is_whole else _root(terms, ord)).to(kind.to_real()).unbind(), strict=True))
    return [norms[i] if i in norms else torch.linalg.vector_norm(t, ord, dtype=dtype) for i, t in enumerate(tensors)]


@functools.lru_cache(maxsize=256)
def _stacking_norms(metas: tuple[TensorMeta, ...], ord: float, dtype: torch.dtype) -> Task:
    """A vector of the norms of whole tensors; or of split ones' `_power`s, pending over the axes of any."""
    mesh, device = metas[0].layout.mesh, metas[0].device
    axes = set() if metas[0].layout.replicated else {axis for meta in metas for axis in meta.layout.split_axes}
    reduction = {math.inf: "max", -math.inf: "min"}.get(ord, "sum")
    layout = Layout.whole((len(metas),), mesh, dtype.to_real()).with_pending(axes, reduction)
    exponent = 1 if not axes or ord == 0 or math.isinf(ord) else ord

    def call_at(position: int) -> LocalCall:
        away = {axis for axis in axes if mesh.coords(position)[axis]}  # of replicas, only the first has a term
        shards = [
            Argument(i) if away <= set(meta.layout.split_axes) and 0 not in meta.layout.local_shape(position) else None
            for i, meta in enumerate(metas)
        ]
        return LocalCall(_stacked_norms, (shards, ord, exponent, dtype, identity(reduction, layout.dtype), device))

    result = dense_meta(layout, device, metas[0].transport)
    return Task("norms", call_at, (result,), seed=history.seed_of("norms", ord))


def _stacked_norms(shards: list, ord: float, exponent: float, dtype: torch.dtype, absent: float, device: Any) -> Tensor:
    given = [shard for shard in shards if shard is not None]
    if not given:
        return torch.full((len(shards),), absent, dtype=dtype.to_real(), device=device)
    norms = iter(torch._foreach_norm(given, ord, dtype=dtype))
    filler = torch.full((), absent if exponent > 0 else math.inf, dtype=dtype.to_real(), device=device)
    stacked = torch.stack([filler if shard is None else next(norms) for shard in shards])
    return stacked if exponent == 1 else stacked**exponent


def _moments(
    root: bool, with_mean: bool, x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    dims, x = reduced_dims(x.ndim, dim), x.to(wide(x.dtype))
    mean = x.mean(dims, True) + 0
    count = math.prod(x.shape[d] for d in dims) - (1 if correction is None else correction)
    variance = (x - mean).abs().square().sum(dims, keepdim) / max(count, 0)
    spread = variance.sqrt() if root else variance
    return (spread, mean.view(spread.shape)) if with_mean else spread


def _aminmax(x: torch.Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = reduced_dims(x.ndim, dim)
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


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
    kept = ["_" if d in call.args[1] else name for d, name in enumerate(dims)]
    return Rule(spell([dims], [[*kept, "_"]]), anchor=0, kernel=_local_products, always_kernel=True)


# Each rank's product, in a place of its own along a new last dimension: their sum holds all of them.
_products = Primitive(
    "partial_products", Definition(rule=_products_rule), lambda call: fake_run(_local_products, (None, *call.args), {})
)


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


@implements("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(op: Any, tensors: list[torch.Tensor], found: torch.Tensor, inverse: torch.Tensor) -> None:
    """`GradScaler`'s check, for one collective: every rank must skip the step if any saw an overflow."""
    largest = _norms(op, [t for t in tensors if t.numel()], math.inf, torch.float64)
    found.copy_(torch.stack(largest).isfinite().all().logical_not().logical_or(found))
    torch._foreach_mul_(tensors, inverse.view(()))


def _local_first(site: Site, x: Tensor, best: Tensor, dims: list[int]) -> Tensor:
    holdings = site.placement.inputs[0].holdings(site.position)
    place = x.new_zeros((), dtype=torch.int64)
    for dim in dims:
        index = held_indices(holdings[dim], x.device).view(-1, *[1] * (x.ndim - dim - 1))
        place = place * holdings[dim].size + index
    return torch.where((x == best) | (x != x), place, torch.iinfo(torch.int64).max).amin(dims, True)


def _first_rule(call: Call) -> Rule:
    kept = term_with_whole(call.operands[0].ndim, call.args[2])
    return Rule(spell([names(len(kept)), kept], [kept]), reduction="min", kernel=_local_first, always_kernel=True)


def _first_result(call: Call) -> Result:
    best = call.operands[1]
    return Result(best.shape, dense_stride(best.shape), torch.int64, best.device)


# The first place along `dims` that holds the best value, counted in the whole tensor.
_first = Primitive("first_place", Definition(rule=_first_rule), _first_result)


def _extreme(name: str, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = reduced_dims(x.ndim, dim)
    best = x.amax(dims, True) if "max" in name else x.amin(dims, True)
    place = _first(x, best, dims)
    if not keepdim:
        best, place = best.squeeze(dims), place.squeeze(dims)
    return place if name.startswith("arg") else (best, place)
