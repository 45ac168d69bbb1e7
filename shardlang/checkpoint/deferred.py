"""Tensors that are computed only when a part of them is asked for, and then from just the parts that it needs.

transformers fuses, splits and transposes stored tensors by running PyTorch code on them. Run on `Deferred` tensors,
that code reads nothing, and its results can then be read shard by shard. The ops in `_OPS` only rearrange elements, so
a region of the result is traced back to regions of the operands. Any other op reads its operands whole.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from shardlang import _torch

Region: TypeAlias = Sequence[range]  # a range of indices in each dimension
Read: TypeAlias = Callable[[str, Region], torch.Tensor]  # gives a region of the source that has this key
Fetch: TypeAlias = Callable[[Region, Read], torch.Tensor]
aten = torch.ops.aten


class Deferred(torch.Tensor):
    """`fetch(region, read)` computes a region of it. `key` is set if it is one of the sources, unchanged."""

    fetch: Fetch
    key: str | None
    __torch_function__ = _torch.no_torch_function

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, fetch: Fetch, key: str | None = None) -> Deferred:
        tensor = _torch.make_wrapper(cls, tuple(shape), dtype=dtype, device="cpu")
        tensor.fetch, tensor.key = fetch, key
        return tensor

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in _OPS:
            return _OPS[op](*args, **kwargs)
        result = op.decompose(*args, **kwargs)
        return _from_whole_operands(op, args, kwargs) if result is NotImplemented else result


def source(key: str, shape: Sequence[int], dtype: torch.dtype) -> Deferred:
    return Deferred(shape, dtype, lambda region, read: read(key, region), key)


def whole(shape: Sequence[int]) -> list[range]:
    return [range(size) for size in shape]


def region_at(offsets: Sequence[int], shape: Sequence[int]) -> Region:
    return [range(start, start + size) for start, size in zip(offsets, shape, strict=True)]


def part(tensor: torch.Tensor, region: Region) -> torch.Tensor:
    for dim, span in enumerate(region):
        if len(span) != tensor.shape[dim]:
            tensor = tensor.narrow(dim, span.start, len(span))
    return tensor


def scaled(x: Deferred, scales: Deferred, block: Sequence[int]) -> Deferred:
    """In float32, each block of `x` times its element of `scales`."""

    def fetch(region: Region, read: Read) -> torch.Tensor:
        blocks = [_covering(span, size) for span, size in zip(region, block, strict=True)]
        factors = scales.fetch(blocks, read).float()
        for dim, (span, size) in enumerate(zip(region, block, strict=True)):
            index = torch.arange(span.start, span.stop, device=factors.device) // size - blocks[dim].start
            factors = factors.index_select(dim, index)
        return x.fetch(region, read).float() * factors

    return Deferred(x.shape, torch.float32, fetch)


def _covering(span: range, size: int) -> range:
    """The blocks of `size` that `span` touches."""
    return range(span.start // size, -(-span.stop // size))


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _replaced(items: Sequence[Any], dim: int, item: Any) -> list[Any]:
    return [item if other == dim else old for other, old in enumerate(items)]


def _same(x: Deferred, **_: Any) -> Deferred:
    return Deferred(x.shape, x.dtype, x.fetch, x.key)


def _cast(x: Deferred, dtype: torch.dtype | None = None, **_: Any) -> Deferred:
    result = dtype or x.dtype
    return Deferred(x.shape, result, lambda region, read: x.fetch(region, read).to(result))


def _slice(x: Deferred, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Deferred:
    dim %= x.ndim
    kept = range(x.shape[dim])[start:end:step]

    def fetch(region: Region, read: Read) -> torch.Tensor:
        wanted = kept[region[dim].start : region[dim].stop]
        data = x.fetch(_replaced(region, dim, range(wanted.start, wanted[-1] + 1) if wanted else range(0)), read)
        return data if step == 1 else aten.slice(data, dim, None, None, step)

    return Deferred(_replaced(x.shape, dim, len(kept)), x.dtype, fetch)


def _select(x: Deferred, dim: int, index: int) -> torch.Tensor:
    index %= x.shape[dim]
    return _slice(x, dim, index, index + 1).squeeze(dim)


def _split(x: Deferred, sizes: int | Sequence[int], dim: int = 0) -> list[Deferred]:
    sizes = [sizes] * -(-x.shape[dim] // sizes) if isinstance(sizes, int) else sizes
    return [_slice(x, dim, *ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _permute(x: Deferred, dims: Sequence[int]) -> Deferred:
    order = [dim % x.ndim for dim in dims]

    def fetch(region: Region, read: Read) -> torch.Tensor:
        return x.fetch([region[order.index(dim)] for dim in range(x.ndim)], read).permute(order)

    return Deferred([x.shape[dim] for dim in order], x.dtype, fetch)


def _transpose(x: Deferred, first: int = 0, second: int = -1) -> Deferred:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(x, order)


def _cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> Deferred:
    if not all(isinstance(x, Deferred) for x in tensors):
        return _from_whole_operands(aten.cat.default, (tensors, dim), {})
    dim %= tensors[0].ndim
    if len({tuple(_replaced(x.shape, dim, 0)) for x in tensors}) > 1:
        raise ValueError(f"tensors of shapes {sorted({tuple(x.shape) for x in tensors})} cannot be joined")
    *starts, length = itertools.accumulate((x.shape[dim] for x in tensors), initial=0)
    dtype = functools.reduce(torch.promote_types, {x.dtype for x in tensors})
    operands: Sequence[Any] = tensors

    def fetch(region: Region, read: Read) -> torch.Tensor:
        pieces = []
        for x, start in zip(operands, starts, strict=True):
            wanted = _shifted(region[dim], -start)
            if overlap := range(max(wanted.start, 0), min(wanted.stop, x.shape[dim])):
                pieces.append(x.fetch(_replaced(region, dim, overlap), read).to(dtype))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)

    return Deferred(_replaced(tensors[0].shape, dim, length), dtype, fetch)


def _reshaping(op: Any) -> Callable[..., Deferred]:
    """For an op that changes only the shape."""
    return lambda x, *args: _reshape(x, op(torch.empty(x.shape, device="meta"), *args).shape)


def _reshape(x: Deferred, shape: Sequence[int]) -> Deferred:
    """Within each group of dimensions that are merged or split, only the first is read in part."""

    def fetch(region: Region, read: Read) -> torch.Tensor:
        if list(region) == whole(shape):
            return x.fetch(whole(x.shape), read).reshape(shape)
        needed, covered, flat_sizes, flat_region = whole(x.shape), whole(shape), [], []
        for (old, *old_rest), (new, *new_rest) in _groups(x.shape, shape):
            old_step, new_step = math.prod(x.shape[d] for d in old_rest), math.prod(shape[d] for d in new_rest)
            flat = range(region[new].start * new_step, region[new].stop * new_step)
            needed[old], covered[new] = _covering(flat, old_step), region[new]
            flat_sizes.append(len(needed[old]) * old_step)
            flat_region.append(_shifted(flat, -needed[old].start * old_step))
        data = part(x.fetch(needed, read).reshape(flat_sizes), flat_region).reshape([len(span) for span in covered])
        return part(data, [_shifted(span, -outer.start) for span, outer in zip(region, covered, strict=True)])

    return Deferred(shape, x.dtype, fetch)


def _groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that have the same number of elements in both shapes, less those of size 1."""
    products = [list(itertools.accumulate(shape, lambda a, b: a * b)) for shape in (old, new)]
    ends = sorted({1, *(set(products[0]) & set(products[1]))})

    def between(shape: Sequence[int], sizes: list[int], low: int, high: int) -> list[int]:
        return [dim for dim, size in enumerate(sizes) if low < size <= high and shape[dim] > 1]

    return [(between(old, products[0], *pair), between(new, products[1], *pair)) for pair in itertools.pairwise(ends)]


def _from_whole_operands(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    def run(operand: Callable[[Deferred], torch.Tensor]) -> Any:
        given, named = _torch.tree_map_only(Deferred, operand, (args, kwargs))
        return op(*given, **named)

    like = run(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"))
    if not isinstance(like, torch.Tensor) or op.overloadpacket.__name__.endswith("_"):
        raise NotImplementedError(f"{op} needs the tensors' values at once")
    return Deferred(
        like.shape, like.dtype, lambda region, read: part(run(lambda x: x.fetch(whole(x.shape), read)), region)
    )


_SHAPE_ONLY = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze)
_OPS: dict[Any, Callable[..., Any]] = {
    **{op: _reshaping(op) for op in (*(op.default for op in _SHAPE_ONLY), aten.squeeze.dim, aten.squeeze.dims)},
    **dict.fromkeys([aten.alias.default, aten.clone.default, aten.detach.default], _same),
    **dict.fromkeys([aten.split.Tensor, aten.split_with_sizes.default], _split),
    **dict.fromkeys([aten.t.default, aten.transpose.int], _transpose),
    aten._to_copy.default: _cast,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.unbind.int: lambda x, dim=0: [_select(x, dim, index) for index in range(x.shape[dim])],
    aten.permute.default: _permute,
    aten.cat.default: _cat,
    aten.stack.default: lambda tensors, dim=0: _cat([x.unsqueeze(dim) for x in tensors], dim),
}
