"""Max pooling. A rank pools the rows under its own outputs, and turns the indices into those of the whole image.

Average pooling is linear, and is in `resampling.py`.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from shardlang.core.layout import Layout
from shardlang.ops.stencils import (
    Box,
    Part,
    Rows,
    Sliding,
    Stencil,
    as_windows,
    per_dimension,
    placement_of,
    planewise_rule,
    split_rows,
)
from shardlang.plans.halos import overlap, own_rows, piece_at, stacked
from shardlang.rules.call import Call, Result
from shardlang.rules.signature import Rule
from shardlang.rules.strategy import Strategy
from shardlang.rules.table import rule_for
from shardlang.runtime.transport import identity

Tensor = torch.Tensor
WIDE = 3  # a pool that shrinks a dimension this many times may send its candidates for less than its halo


def _coordinates(indices: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Flat indices into a plane of `sizes`, as an index for each dimension."""
    return [indices // math.prod(sizes[d + 1 :]) % size for d, size in enumerate(sizes)]


def _flat(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        flat = flat * size + coordinate
    return flat


def _slidings(call: Call, count: int) -> list[Sliding]:
    given = (call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"], call["dilation"])
    return list(map(Sliding, *(per_dimension(values, count) for values in given)))


def _scaled(rows: range, size: int, new_size: int) -> range:
    """Under adaptive pooling, the input rows that these outputs read; or the outputs that read these inputs."""
    return range(rows.start * new_size // size, -(-rows.stop * new_size // size)) if rows else range(0)


def _rows_read(call: Call, count: int, image: Layout, pooled: Layout) -> Rows:
    """The input rows under each rank's outputs."""
    own = split_rows(pooled, count)
    if "kernel_size" not in call.named:
        return {d: [_scaled(rows, pooled.shape[d], image.shape[d]) for rows in own[d]] for d in own}
    slidings = _slidings(call, count)
    return {d: list(map(slidings[d - image.ndim].read_by, own[d])) for d in own}


def _rows_reading(call: Call, count: int, image: Layout, pooled: Layout) -> Rows:
    """The output rows that read each rank's inputs."""
    own = split_rows(image, count)
    if "kernel_size" not in call.named:
        return {d: [_scaled(rows, image.shape[d], pooled.shape[d]) for rows in own[d]] for d in own}
    slidings = _slidings(call, count)
    return {
        d: [overlap(slidings[d - image.ndim].reading(rows), range(pooled.shape[d])) for rows in own[d]] for d in own
    }


def _forward(count: int, call: Call, strategy: Strategy) -> Callable[..., Any]:
    placement = placement_of(strategy)
    image, pooled = placement.inputs[0], placement.outputs[0]
    source = Part(image, _rows_read(call, count, image, pooled), fill=identity("max", image.dtype))
    target = Part(pooled, split_rows(pooled, count))

    def kernel_at(position: int) -> Callable[..., Any]:
        if "kernel_size" in call.named:
            return functools.partial(_max_pool, call, _slidings(call, count), source.box(position))
        return functools.partial(_pool_listed, call, count, source.box(position), target.box(position))

    stencil = Stencil(call, strategy, [source], _results(call, pooled), kernel_at)
    is_wide = any(image.shape[d] >= WIDE * pooled.shape[d] for d in source.rows)
    if stencil.received and is_wide and set(call.get("dilation", [1])) == {1}:
        pool, merge = _in_two_stages(count, call, strategy)
        if merge.received < stencil.received:
            return lambda x, *_: merge(*pool(x))
    return lambda x, *_: stencil(x)


def _results(call: Call, layout: Layout) -> list[tuple[Part, Result]]:
    """The values and the indices, both cut as `layout` is."""
    return [(Part(layout.with_dtype(result.dtype)), result) for result in call.results]


def _in_two_stages(count: int, call: Call, strategy: Strategy) -> tuple[Stencil, Stencil]:
    """For wide windows: each rank pools what it has of each, and a window's owner picks among those candidates."""
    image, pooled = placement_of(strategy).inputs[0], placement_of(strategy).outputs[0]
    own, reading = Part(image, split_rows(image, count)), Part(pooled, _rows_reading(call, count, image, pooled))
    room = stacked(pooled, as_windows(reading.rows, pooled.ndim))
    places = {d: _places_of_candidates(reading.rows[d], own_rows(room, d), own_rows(pooled, d)) for d in own.rows}
    spans = {d: [range(int(t.min()), int(t.max()) + 1) if t.size else range(0) for t in places[d]] for d in places}
    candidates = [Part(room.with_dtype(result.dtype), spans) for result in call.results]

    def pool_at(position: int) -> Callable[..., Any]:
        shape = room.local_shape(position)
        outputs = {d: range(rows.start, rows.start + shape[d]) for d, rows in reading.box(position).items()}
        return functools.partial(_pool_listed, call, count, own.box(position), outputs)

    def merge_at(position: int) -> Callable[..., Any]:
        box = candidates[0].box(position)
        return functools.partial(_merged, {d: places[d][piece_at(pooled, d, position)] - box[d].start for d in box})

    return (
        Stencil(call, strategy, [own], _results(call, room), pool_at),
        Stencil(call, strategy, candidates, _results(call, pooled), merge_at),
    )


def _places_of_candidates(outputs: list[range], room: list[range], owned: list[range]) -> list[np.ndarray]:
    """For each piece, a table with a line for each row that it owns. Shorter lines repeat their last place."""
    places = collections.defaultdict(list)
    for rows, slots in zip(outputs, room, strict=True):
        for row, slot in zip(rows, slots, strict=False):
            places[row].append(slot)
    most = max(map(len, places.values()))
    return [np.array([places[row] + places[row][-1:] * (most - len(places[row])) for row in rows]) for rows in owned]


def _merged(places: dict[int, np.ndarray], values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """As on one device, the last NaN wins, or else the first of the largest values."""
    for dim, table in places.items():
        picked = torch.from_numpy(table).flatten().to(values.device)
        candidates, found = (t.index_select(dim, picked).unflatten(dim, table.shape) for t in (values, indices))
        values = candidates.amax(dim + 1)
        first = found.masked_fill(candidates != values.unsqueeze(dim + 1), torch.iinfo(found.dtype).max).amin(dim + 1)
        indices = torch.where(values.isnan(), found.masked_fill(~candidates.isnan(), -1).amax(dim + 1), first)
    return values, indices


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


def _pool_listed(call: Call, count: int, box: Box, own: Box, x: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs `own`, as far as the rows `box` tell them.

    The windows are laid end to end, and each repeats its last row until all have one length.
    """
    first, shape, pooled_shape = x.ndim - count, call.operands[0].shape, call.results[0].shape
    slidings = dict(enumerate(_slidings(call, count), first)) if "kernel_size" in call.named else {}
    picked = {}
    for dim, outputs in own.items():
        output = torch.arange(outputs.start, outputs.stop, device=x.device)[:, None]
        if slidings:
            longest, start = slidings[dim].size, output * slidings[dim].stride - slidings[dim].padding
            last = start + longest - 1
        else:
            size, pooled_size = shape[dim], pooled_shape[dim]
            longest = size // pooled_size if size % pooled_size == 0 else size // pooled_size + 2
            start, last = output * size // pooled_size, ((output + 1) * size - 1) // pooled_size
        length = min(longest, len(box[dim]))
        rows = torch.minimum(start.clamp(min=box[dim].start) + torch.arange(length, device=x.device), last)
        picked[dim] = rows.clamp(box[dim][0], box[dim][-1]).flatten()
        x = x.index_select(dim, picked[dim] - box[dim].start)
        if slidings:
            slidings[dim] = Sliding(length, length, 0, 1)
    if slidings:
        values, indices = call.op(x, *zip(*slidings.values(), strict=True), call["ceil_mode"])
    else:
        values, indices = call.op(x, [len(own[d]) if d in own else pooled_shape[d] for d in range(first, x.ndim)])
    coordinates = _coordinates(indices, x.shape[first:])
    for dim, rows in picked.items():
        coordinates[dim - first] = rows[coordinates[dim - first]]
    return values, _flat(coordinates, shape[first:])


def _backward(count: int, call: Call, strategy: Strategy) -> Callable[..., Any]:
    """Either the ranks return the halos of the input's gradient, or they fetch those of the output's, with indices."""
    placement = placement_of(strategy)
    (pooled, _, indices), (image,) = placement.inputs, placement.outputs

    def stencil(inputs: Rows, outputs: Rows) -> Stencil:
        def kernel_at(position: int) -> Callable[..., Any]:
            return functools.partial(_unpool, image.shape[-count:], target.box(position))

        target, operands = Part(image, inputs), [Part(pooled, outputs), Part(indices, outputs)]
        return Stencil(call, strategy, operands, [(target, call.results[0])], kernel_at)

    returning = stencil(_rows_read(call, count, image, pooled), {})
    fetching = stencil(split_rows(image, count), _rows_reading(call, count, image, pooled))
    best = min(returning, fetching, key=lambda way: way.received)
    return lambda grad, *others: best(grad, others[-1])[0]


def _unpool(sizes: Sequence[int], box: Box, grad: Tensor, indices: Tensor) -> tuple[Tensor]:
    """The gradient of the rows `box` of an image whose planes have `sizes`. Indices of other rows add nothing."""
    first = grad.ndim - len(sizes)
    coordinates, lengths = _coordinates(indices, sizes), list(sizes)
    for dim, rows in box.items():
        found = coordinates[dim - first] - rows.start
        coordinates[dim - first], lengths[dim - first] = found.clamp(0, len(rows) - 1), len(rows)
        grad = grad.masked_fill(found != coordinates[dim - first], 0)
    planes = grad.new_zeros(*grad.shape[:first], math.prod(lengths))
    planes.scatter_add_(first, _flat(coordinates, lengths).flatten(first), grad.flatten(first))
    return (planes.unflatten(first, lengths),)


def _has_empty_windows(call: Call, count: int) -> bool:
    """Whether a dilated window may step over a whole dimension. Its index then points outside the plane."""
    sizes = call["self"].shape[-count:]
    return "dilation" in call.named and any(s.dilation > n for s, n in zip(_slidings(call, count), sizes, strict=True))


def _rule(count: int, windowed: Callable[..., Any], call: Call) -> Rule:
    return planewise_rule(call, count, None if _has_empty_windows(call, count) else functools.partial(windowed, count))


for _count in (2, 3):
    for _name in (f"max_pool{_count}d_with_indices", f"adaptive_max_pool{_count}d"):
        rule_for(f"{_name}.default")(functools.partial(_rule, _count, _forward))
        rule_for(f"{_name}_backward.default")(functools.partial(_rule, _count, _backward))
    rule_for(f"max_unpool{_count}d.default")(functools.partial(planewise_rule, count=_count))
