"""Max pooling. A rank pools the rows under its own outputs, and turns the indices into those of the whole image.

Average pooling is linear, and is in `resampling.py`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang.core.layout import Layout
from shardlang.ops.stencils import (
    Box,
    Part,
    Rows,
    Sliding,
    Stencil,
    per_dimension,
    placement_of,
    planewise_rule,
    split_rows,
)
from shardlang.rules.call import Call
from shardlang.rules.strategy import Strategy
from shardlang.rules.table import rule_for
from shardlang.runtime.transport import identity

Tensor = torch.Tensor


def _slidings(call: Call, count: int) -> list[Sliding]:
    given = (call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"], call["dilation"])
    return list(map(Sliding, *(per_dimension(values, count) for values in given)))


def _adaptive_rows(outputs: range, size: int, pooled_size: int) -> range:
    """The input rows under these output rows of an adaptive pool."""
    return range(outputs.start * size // pooled_size, -(-outputs.stop * size // pooled_size)) if outputs else range(0)


def _rows_read(call: Call, count: int, image: Layout, pooled: Layout) -> Rows:
    own = split_rows(pooled, count)
    if "kernel_size" not in call.named:
        return {d: [_adaptive_rows(rows, image.shape[d], pooled.shape[d]) for rows in own[d]] for d in own}
    slidings = _slidings(call, count)
    return {d: list(map(slidings[d - image.ndim].read_by, own[d])) for d in own}


def _coordinates(indices: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Flat indices into a plane of `sizes`, as an index for each dimension."""
    return [indices // math.prod(sizes[d + 1 :]) % size for d, size in enumerate(sizes)]


def _flat(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        flat = flat * size + coordinate
    return flat


def _forward(count: int, call: Call, strategy: Strategy) -> Callable[..., Any]:
    placement = placement_of(strategy)
    image, pooled = placement.inputs[0], placement.outputs[0]
    source = Part(image, _rows_read(call, count, image, pooled), fill=identity("max", image.dtype))
    target = Part(pooled, split_rows(pooled, count))

    def kernel_at(position: int) -> Callable[..., Any]:
        if "kernel_size" in call.named:
            return functools.partial(_max_pool, call, _slidings(call, count), source.box(position))
        return functools.partial(_adaptive_max_pool, call, count, source.box(position), target.box(position))

    results = list(zip(map(Part, placement.outputs), call.results, strict=True))
    stencil = Stencil(call, strategy, [source], results, kernel_at)
    return lambda x, *_, **__: stencil(x)


def _max_pool(call: Call, slidings: list[Sliding], box: Box, x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` has the rows `box`, with the lowest value as their padding."""
    count, first = len(slidings), x.ndim - len(slidings)
    size, stride, padding, dilation = zip(*slidings, strict=True)
    padding = tuple(0 if first + d in box else amount for d, amount in enumerate(padding))
    values, indices = call.op(x, size, stride, padding, dilation, call["ceil_mode"])
    coordinates = _coordinates(indices, x.shape[-count:])
    for dim, rows in box.items():
        found = coordinates[dim - first] + rows.start
        # Where a whole window has the lowest value, its first row wins. On one device that is never padding.
        coordinates[dim - first] = torch.where(found < 0, found % dilation[dim - first], found)
    return values, _flat(coordinates, call.operands[0].shape[-count:])


def _adaptive_max_pool(call: Call, count: int, box: Box, own: Box, x: Tensor) -> tuple[Tensor, Tensor]:
    """The windows are laid end to end, and each repeats its last row until all have one length."""
    first, shape, pooled_shape = x.ndim - count, call.operands[0].shape, call.results[0].shape
    picked = {}
    for dim, outputs in own.items():
        size, pooled_size = shape[dim], pooled_shape[dim]
        output = torch.arange(outputs.start, outputs.stop, device=x.device)[:, None]
        longest = size // pooled_size if size % pooled_size == 0 else size // pooled_size + 2
        rows = output * size // pooled_size + torch.arange(longest, device=x.device)
        picked[dim] = torch.minimum(rows, ((output + 1) * size - 1) // pooled_size).flatten()
        x = x.index_select(dim, picked[dim] - box[dim].start)
    values, indices = call.op(x, [len(own[d]) if d in own else pooled_shape[d] for d in range(first, x.ndim)])
    coordinates = _coordinates(indices, x.shape[first:])
    for dim, rows in picked.items():
        coordinates[dim - first] = rows[coordinates[dim - first]]
    return values, _flat(coordinates, shape[first:])


def _backward(count: int, call: Call, strategy: Strategy) -> Callable[..., Any]:
    placement = placement_of(strategy)
    (pooled, _, indices), (image,) = placement.inputs, placement.outputs
    target = Part(image, _rows_read(call, count, image, pooled))

    def kernel_at(position: int) -> Callable[..., Any]:
        return functools.partial(_unpool, image.shape[-count:], target.box(position))

    stencil = Stencil(call, strategy, [Part(pooled), Part(indices)], [(target, call.results[0])], kernel_at)
    return lambda grad, *others: stencil(grad, others[-1])[0]


def _unpool(sizes: Sequence[int], box: Box, grad: Tensor, indices: Tensor) -> tuple[Tensor]:
    """The gradient of the rows `box` of an image whose planes have `sizes`."""
    first = grad.ndim - len(sizes)
    coordinates, lengths = _coordinates(indices, sizes), list(sizes)
    for dim, rows in box.items():
        coordinates[dim - first], lengths[dim - first] = coordinates[dim - first] - rows.start, len(rows)
    planes = grad.new_zeros(*grad.shape[:first], math.prod(lengths))
    planes.scatter_add_(first, _flat(coordinates, lengths).flatten(first), grad.flatten(first))
    return (planes.unflatten(first, lengths),)


def _has_empty_windows(call: Call, count: int) -> bool:
    """Whether a dilated window may step over a whole dimension. Its index then points outside the plane."""
    sizes = call["self"].shape[-count:]
    return "dilation" in call.named and any(s.dilation > n for s, n in zip(_slidings(call, count), sizes, strict=True))


def _rule(count: int, windowed: Callable[..., Any], call: Call) -> Any:
    stays_split = not _has_empty_windows(call, count) and 0 not in call.results[0].shape
    return planewise_rule(call, count, functools.partial(windowed, count) if stays_split else None)


for _count in (2, 3):
    for _name in (f"max_pool{_count}d_with_indices", f"adaptive_max_pool{_count}d"):
        rule_for(f"{_name}.default")(functools.partial(_rule, _count, _forward))
        rule_for(f"{_name}_backward.default")(functools.partial(_rule, _count, _backward))
    rule_for(f"max_unpool{_count}d.default")(functools.partial(planewise_rule, count=_count))
