"""Random values as a pure function of a key and the element's global index.

So every spec gives the same tensor, shards are independent, replicas are equal, and a rank computes
only its own elements. The function is SplitMix64's mixer over key + index * gamma.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.ops.indexing import to_global
from shardlang.rules.call import dense_stride
from shardlang.rules.table import implements
from shardlang.tensor.actions import Argument, LocalCall, Task, compute
from shardlang.tensor.random_keys import draw_key, key_tensor
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.write_through import current, record_write, view_in_layout

Tensor = torch.Tensor
Transform = Callable[[Tensor], Tensor]  # from 64 random bits an element to the values
aten = torch.ops.aten

_GAMMA, _MIXERS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_CPU_BLOCK, _GPU_BLOCK = 1 << 15, 1 << 22  # elements at a time, which bounds the scratch memory


def _signed(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def _top(bits: Tensor, count: int) -> Tensor:
    return (bits >> (64 - count)).bitwise_and_((1 << count) - 1)


def _mix(counter: Tensor, zero: int | Tensor) -> Tensor:
    for shift, factor in _MIXERS:
        counter.bitwise_xor_(_top(counter, 64 - shift))
        counter = counter.mul_(zero + _signed(factor)) if factor > 1 else counter
    return counter


def _fill_shard(shard: Tensor, key: int | Tensor, layout: Layout, position: int, transform: Transform) -> None:
    if shard.is_meta:
        return
    holdings, strides = layout.holdings(position), dense_stride(layout.shape)
    block = _CPU_BLOCK if shard.is_cpu else _GPU_BLOCK
    if _torch.is_faking():  # for a compiler, which needs no scratch memory
        block = shard.numel()
    # The products below overflow on purpose. A C++ compiler that can tell drops the code that holds them, so every
    # factor includes a `zero` of which it knows nothing.
    first, zero = (key[0], key[0] ^ key[1]) if isinstance(key, Tensor) else (key_tensor(key, shard.device)[0], 0)
    for part, starts in _blocks(shard, (0,) * shard.ndim, block):
        counter = first.clone()
        for holding, stride, start, size in zip(holdings, strides, starts, part.shape, strict=True):
            index = to_global(holding, torch.arange(start, start + size, device=shard.device))
            counter = counter.unsqueeze(-1) + index * (zero + _signed(stride * _GAMMA))
        part.copy_(transform(_mix(counter, zero)))


def _blocks(part: Tensor, starts: tuple[int, ...], limit: int) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """Views of at most `limit` elements that cover `part`, each with its first index."""
    if part.numel() <= limit:
        yield part, starts
        return
    dim = next(d for d, size in enumerate(part.shape) if size > 1)
    step = max(1, limit * part.shape[dim] // part.numel())
    for i, piece in enumerate(part.split(step, dim)):
        yield from _blocks(piece, (*starts[:dim], starts[dim] + i * step, *starts[dim + 1 :]), limit)


def fill(x: ShardedTensor, transform: Transform, generator: Any, steady: bool = False) -> ShardedTensor:
    local = current(x._local)
    local = view_in_layout(local, local.meta.layout.reduced())
    layout = local.meta.layout
    task = Task(
        "random", lambda at: LocalCall(_fill_shard, (Argument(0), Argument(1), layout, at, transform)), (), (), (0,)
    )
    compute(task, [local], [draw_key(local.meta, generator, steady)])
    record_write(local)
    return x


def _unit(bits: Tensor) -> Tensor:
    """Uniform on the open interval (0, 1), in float64."""
    return _top(bits, 52).double().add_(0.5).mul_(2.0**-52)


def _precision(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _validate(op: Any, x: Tensor, *args: Any) -> None:
    """Let PyTorch refuse what it would refuse, on one element and a generator of its own."""
    _validated(op, x.dtype, args)


@functools.lru_cache(maxsize=256)
def _validated(op: Any, dtype: torch.dtype, args: tuple) -> None:
    with _torch.without_modes():
        op(torch.empty(1, dtype=dtype, device="cpu"), *args, generator=torch.Generator())


@implements("uniform_")
def _uniform(op: Any, x: Any, low: float = 0, high: float = 1, *, generator: Any = None) -> Tensor:
    _validate(op, x, low, high)
    parts = aten.view_as_real(x) if x.is_complex() else x
    dtype, digits = parts.dtype, _precision(parts.dtype)

    def transform(bits: Tensor) -> Tensor:
        values = _top(bits, digits).double().mul_((high - low) * 2.0**-digits).add_(low).to(dtype)
        return values.masked_fill_(values == high, low)

    fill(parts, transform, generator)
    return x


@implements("normal_")
def _normal(op: Any, x: Any, mean: float = 0, std: float = 1, *, generator: Any = None) -> Tensor:
    _validate(op, x, mean, std)
    parts, std = (aten.view_as_real(x), std / math.sqrt(2)) if x.is_complex() else (x, std)
    fill(parts, lambda bits: torch.special.ndtri(_unit(bits)).mul_(std).add_(mean), generator)
    return x


@implements("bernoulli_.float")
def _bernoulli(op: Any, x: ShardedTensor, p: float = 0.5, *, generator: Any = None) -> Tensor:
    _validate(op, x, p)
    limit = round(p * 2**64) - 2**63 - 1
    return fill(x, lambda bits: bits <= limit if limit >= -(2**63) else torch.zeros_like(bits), generator, steady=True)


_QUANTILES: dict[str, Callable[..., Tensor]] = {
    "exponential_": lambda u, rate=1: -u.log() / rate,
    "cauchy_": lambda u, median=0, sigma=1: median + sigma * torch.tan(math.pi * (u - 0.5)),
    "log_normal_": lambda u, mean=1, std=2: (torch.special.ndtri(u) * std + mean).exp(),
    "geometric_": lambda u, p: (u.log() / math.log1p(-p)).ceil(),
}


@implements(" ".join(_QUANTILES))
def _by_quantile(op: Any, x: ShardedTensor, *args: float, generator: Any = None) -> Tensor:
    _validate(op, x, *args)
    return fill(x, lambda bits: _QUANTILES[op.overloadpacket.__name__](_unit(bits), *args), generator)


@implements("random_")
def _integers(op: Any, x: ShardedTensor, *bounds: Any, generator: Any = None) -> Tensor:
    _validate(op, x, *bounds)
    low, high = (0, None, *bounds)[-2:] if len(bounds) == 2 else (0, bounds[0] if bounds else None)
    if high is None:
        exact = 2 ** _precision(x.dtype) if x.is_floating_point() else 1 if x.dtype == torch.bool else None
        high = (exact or torch.iinfo(x.dtype).max) + 1
    span = high - low
    if span > 1 << 62:  # too wide for a remainder to be even, or to fit in 63 bits
        return fill(
            x,
            lambda bits: _top(bits, 63) + low if span == 1 << 63 else _wide_range(bits, low, span),
            generator,
        )
    return fill(x, lambda bits: _top(bits, 63) % span + low, generator)


def _wide_range(bits: Tensor, low: int, span: int) -> Tensor:
    return (_unit(bits) * (span >> 12)).long() * 4096 + (bits & 4095) + low


def _unit_like(x: Tensor, beside: Tensor, dtype: torch.dtype) -> Any:
    """A new tensor of `x`'s shape, on `beside`'s mesh, and cut as `x` is if that is sharded."""
    return torch.empty_like(x, dtype=dtype) if isinstance(x, ShardedTensor) else beside.new_empty(x.shape, dtype=dtype)


@implements("rand_like randn_like randint_like")
def _like(op: Any, x: Any, *bounds: Any, generator: Any = None, **options: Any) -> Tensor:
    bounds = tuple(int(bound) for bound in bounds)
    if not isinstance(x, ShardedTensor):
        return torch.randint_like(x, *bounds, **options)
    method = {"rand_like": "uniform_", "randn_like": "normal_"}.get(op.overloadpacket.__name__, "random_")
    return getattr(aten.empty_like(x, **options), method)(*bounds, generator=generator)


@implements("bernoulli bernoulli_.Tensor")
def _bernoulli_of(op: Any, x: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    if isinstance(p, float) or op is aten.bernoulli.p:
        return torch.empty_like(x).bernoulli_(p, generator=generator)
    chance = x if p is None else p
    aten._assert_async.msg(((chance >= 0) & (chance <= 1)).all(), "bernoulli: probabilities must be in [0, 1]")
    hits = fill(_unit_like(x, chance, torch.float64), _unit, generator, steady=True) < chance
    return x.copy_(hits) if op is aten.bernoulli_.Tensor else hits.to(x.dtype)


@implements("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal_of(op: Any, mean: Any, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    valid = std >= 0
    if isinstance(valid, Tensor):
        aten._assert_async.msg(valid.all(), "normal expects all elements of std >= 0.0")
    elif not valid:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {std}")
    return torch.empty_like(mean + std).normal_(generator=generator) * std + mean


@implements("native_dropout.default")
def _dropout(op: Any, x: ShardedTensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return (x * mask).mul_(0 if p == 1 else 1 / (1 - p)), mask


@implements("multinomial.default")
def _multinomial(
    op: Any, weights: ShardedTensor, count: int, replacement: bool = False, *, generator: Any = None
) -> Any:
    """The largest of weight / Exp(1) falls on each category in proportion to its weight."""
    if (replacement and count > 1) or not 0 < count <= weights.shape[-1] or not weights.is_floating_point():
        return NotImplemented
    valid = ((weights >= 0) & (weights < torch.inf)).all() & (weights.sum(-1) > 0).all()
    aten._assert_async.msg(valid, "probability tensor contains either inf, nan or element < 0, or sums to 0")
    scores = weights / torch.empty_like(weights, dtype=torch.float64).exponential_(generator=generator)
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices
