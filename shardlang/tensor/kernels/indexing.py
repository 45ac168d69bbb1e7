"""Reads and writes by index, along dimensions that may be split."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardlang.rules.placement import Site
from shardlang.tensor.kernels.indices import to_local
from shardlang.tensor.registry import handler, kernel

Tensor = torch.Tensor
aten = torch.ops.aten


def _own(site: Site, dim: int, index: Tensor) -> tuple[Tensor, Tensor | None]:
    """`index` as places in this rank's shard along `dim`, and which of them it holds; None if it holds all."""
    held = site.placement.inputs[0].holdings(site.position)[dim]
    if not held.windows:
        return index, None
    index = index.to(site.call.operands[0].device)  # a GPU's tensor may be indexed by a list or a CPU tensor
    if "indices" in site.call.named or "fill" in site.call.op.__name__:  # the ops that count back from the end
        index = torch.where(index < 0, index + held.size, index)
    return to_local(held, index)


def _indexed(site: Site, where: Any, rest: tuple[Any, ...]) -> dict[int, tuple[Tensor, Tensor | None]]:
    """By dimension, the local index. An op takes a list of indices, or a dimension and then an index."""
    if isinstance(where, int):
        return {site.call.dim(): _own(site, site.call.dim(), rest[0])} if site.call.operands[0].ndim else {}
    return {d: _own(site, d, index) for d, index in enumerate(where) if index is not None}


def _call(site: Site, x: Tensor, where: Any, indices: dict[int, Tensor], rest: tuple[Any, ...], **kwargs: Any) -> Any:
    if isinstance(where, int):
        return site.call.op(x, where, *(indices.values() or rest[:1]), *rest[1:], **kwargs)
    return site.call.op(x, [indices.get(d) for d in range(len(where))], *rest, **kwargs)


@kernel("read_at")
def _read_at(site: Site, x: Tensor, where: Any, *rest: Any, **kwargs: Any) -> Tensor:
    found = _indexed(site, where, rest)
    result = _call(site, x, where, {d: index for d, (index, _) in found.items()}, rest, **kwargs)
    masks = [mine for _, mine in found.values() if mine is not None]
    if not masks:
        return result
    mine = functools.reduce(torch.logical_and, masks)
    kept = [bool(dims) and dims[0].startswith("d") for dims in site.placement.binding.outputs[0]]
    trailing = 0 if site.call.op is aten.gather.default else (kept[::-1] + [False]).index(False)
    return result.masked_fill_(~mine.view([*mine.shape, *[1] * trailing]), 0)


@kernel("write_at")
def _write_at(site: Site, x: Tensor, where: Any, *rest: Any, **kwargs: Any) -> Tensor:
    """Writes to other ranks' entries go to one extra entry, which is then dropped."""
    shape, indices = x.shape, {}
    for dim, (index, mine) in _indexed(site, where, rest).items():
        indices[dim] = index
        if mine is not None:
            indices[dim] = torch.where(mine, index + (index == shape[dim]), shape[dim])
            x = torch.cat([x, x.new_zeros(*x.shape[:dim], 1, *x.shape[dim + 1 :])], dim)
    return _call(site, x, where, indices, rest, **kwargs)[tuple(map(slice, shape))]


@handler("index_put.default index_put_.default _index_put_impl_")
def _put(op: Any, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Any:
    """`x[mask] = value` is element by element, so it needs no positions."""
    used = [d for d, index in enumerate(indices) if index is not None]
    mask = indices[used[0]] if len(used) == 1 else None
    if mask is None or mask.dtype != torch.bool or values.numel() != 1 or accumulate:
        return aten.index_put_(x, indices, values, accumulate) if "impl" in op.__name__ else NotImplemented
    if mask.shape != x.shape[used[0] : used[0] + mask.ndim]:
        return NotImplemented
    fill = aten.masked_fill if op is aten.index_put.default else aten.masked_fill_
    mask = mask if mask.device == x.device else aten._to_copy(mask, device=x.device)
    return fill(x, mask.view([*mask.shape, *[1] * (x.ndim - used[0] - mask.ndim)]), values.view(()))
