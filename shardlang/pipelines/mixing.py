"""Finding the ops that make a row from other rows, or from its place in the batch, which micro-batches would change.

An op is compared with its *twin*, the same op in a trace of the whole batch: the dimensions that differ have the rows.
Such a dimension may go through the rows several times, as after `cat([x, y])`, and each time is a *run*.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from shardlang import _torch
from shardlang.graph.program import Apply, Program, Value
from shardlang.pipelines.programs import MOVES, argument, is_copy

_SOFTMAXES, _SCANS = ("_softmax", "_safe_softmax", "_log_softmax"), ("cumsum", "cumprod", "cummax", "cummin")
_ALONG = (*_SOFTMAXES, *_SCANS, "logcumsumexp", "roll", "flip", "sort", "topk")
_RESHAPES = ("view", "_unsafe_view")
_PARTS = ("select", "slice", "split", "split_with_sizes", "unsafe_split")
_INDEXED = ("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put")
_SCATTERS = ("scatter", "scatter_add", "scatter_reduce")
_INDEXED_ALONG = (*_SCATTERS, "index_select", "index_add", "index_copy", "index_fill", "index_reduce", "gather")


def name_of(step: Apply) -> str:
    return _torch.aten_name(step.op).rstrip("_")


def grown(value: Value, twin: Value) -> list[int]:
    """The dimensions that have the rows, counted from the right."""
    pairs = itertools.zip_longest(reversed(value.meta.shape), reversed(twin.meta.shape), fillvalue=1)
    return [-1 - dim for dim, (own, whole) in enumerate(pairs) if own != whole]


def twins_of(first: Program, second: Program) -> dict[Apply, Apply]:
    """For the ops of one trace, the same ops of another. Views and copies may differ with the shapes."""
    groups: list[dict[Any, list[Apply]]] = [collections.defaultdict(list), collections.defaultdict(list)]
    for group, program in zip(groups, (first, second), strict=True):
        for step in program.body:
            group[step.scope, step.op].append(step)
    pairs = [(own, groups[1][key]) for key, own in groups[0].items() if len(own) == len(groups[1][key])]
    return {a: b for own, other in pairs for a, b in zip(own, other, strict=True) if len(a.reads) == len(b.reads)}


def mixing_ops(forward: Program, twins: Mapping[Apply, Apply], batch: Collection[Value], ratio: float) -> set[Apply]:
    """Reductions over the rows are not among them. The whole batch has `ratio` times the rows."""
    runs, found = dict.fromkeys(batch, 1), set()
    ranges: set[Value] = set()  # from 0. One value may count both the rows and a length that is the same by chance.
    numbers: set[Value] = set()  # the rows' own numbers, by which each may index itself
    for step in forward.body:
        twin = twins.get(step)
        if not step.makes:
            continue
        read = numbers.intersection(step.reads)
        if twin:
            pairs = zip(step.reads, twin.reads, strict=True)
            read = {value for value, whole in pairs if (value in ranges or value in numbers) and grown(value, whole)}
        if name_of(step) == "arange" and _is_integer(step.makes[0]) and not argument(step, "start"):
            ranges.update(step.makes)
            if twin and grown(step.makes[0], twin.makes[0]):
                numbers.update(step.makes)
        elif read and _keeps_row_numbers(step):
            numbers.update(step.makes)
        elif twin is None:
            continue
        elif _uses_row_numbers(step, twin, read) or _works_along_rows(step, twin, ratio):
            found.add(step)
        elif (count := _runs_after(step, twin, runs)) is not None:
            runs |= dict.fromkeys(step.makes, count)
            if count % 1:
                found.add(step)
    return found


def _is_integer(value: Value) -> bool:
    return not value.meta.dtype.is_floating_point and value.meta.dtype is not torch.bool


def _keeps_row_numbers(step: Apply) -> bool:
    """Whether it only copies them, or makes them offsets into flattened rows."""
    name = name_of(step)
    is_offset = name == "mul" or (name in ("add", "sub") and len(step.reads) == 2)
    return _is_integer(step.makes[0]) and (
        is_copy(step) or step.op in MOVES or name in (*_RESHAPES, "repeat") or is_offset
    )


def _uses_row_numbers(step: Apply, twin: Apply, numbers: Collection[Value]) -> bool:
    """Whether it indexes rows by anything but their own numbers, or takes those for data."""
    if name_of(step) in ("arange", "linspace"):
        return bool(grown(step.makes[0], twin.makes[0])) and step.makes[0].meta.dtype.is_floating_point
    rows = grown(step.reads[0], twin.reads[0]) if step.reads else []
    of_rows = [index for dim, index in _indices(step) if dim in rows]
    if any(index not in numbers and index.meta.dtype is not torch.bool for index in of_rows):
        return True
    return any(value in numbers and value not in of_rows for value in step.reads)


def _indices(step: Apply) -> Iterator[tuple[int, Value]]:
    """Each tensor that indexes the first operand, with its dimension from the right."""
    name = name_of(step)
    if name in _INDEXED:
        dim = -len(step.reads[0].meta.shape)
        for index in step.arguments(step.reads)[0][1]:
            if index is not None:
                yield dim, index
            dim += len(index.meta.shape) if index is not None and index.meta.dtype is torch.bool else 1
    elif name in _INDEXED_ALONG:
        yield _from_the_right(argument(step, "dim"), step.reads[0]), argument(step, "index")
    elif name == "embedding":
        yield -2, step.reads[1]


def _from_the_right(dim: int, value: Value) -> int:
    count = max(len(value.meta.shape), 1)
    return dim % count - count


def _works_along_rows(step: Apply, twin: Apply, ratio: float) -> bool:
    """Whether an op that keeps the rows makes each of them from others."""
    if not any(map(grown, step.reads, twin.reads)):
        return False
    name, first, result = name_of(step), step.reads[0], step.makes[0]
    rows, ndim = grown(first, twin.reads[0]), len(first.meta.shape)
    growth = math.prod(twin.makes[0].meta.shape) / max(math.prod(result.meta.shape), 1)
    if "batch_norm" in name:  # instance norm calls it with the rows among the channels
        return bool(argument(step, "training", "with_update" in name)) and rows == [-ndim]
    if name in _ALONG:
        dims = argument(step, "dims", argument(step, "dim"))
        return dims == [] or any(
            _from_the_right(d, first) in rows for d in (dims if isinstance(dims, list) else [dims])
        )
    if "attention" in name:
        return -2 in grown(step.reads[1], twin.reads[1])
    if name == "mkldnn_rnn_layer":  # its input has time first
        return -ndim in rows
    if name == "slice":
        return bool(rows) and growth != 0 and not math.isclose(growth, ratio)
    if torch.Tag.pointwise in getattr(step.op, "tags", ()):  # an argument that was cut though it has no rows
        read = {dim for pair in zip(step.reads, twin.reads, strict=True) for dim in grown(*pair)}
        return not read <= set(grown(result, twin.makes[0]))
    return len(step.makes) != len(twin.makes) or (math.isclose(growth, ratio**2) and not name.startswith("new_"))


def _runs_after(step: Apply, twin: Apply, runs: Mapping[Value, float]) -> float | None:
    """The number of runs in its results, if that is known. It is a fraction if the op cuts a run, or misaligns two."""
    pairs = [(value, whole, grown(value, whole)) for value, whole in zip(step.reads, twin.reads, strict=True)]
    known = [
        (runs[value], whole.meta.shape, dims[0]) for value, whole, dims in pairs if value in runs and len(dims) == 1
    ]
    if not known:
        return None
    name, (count, shape, dim), result = name_of(step), known[0], twin.makes[0].meta.shape
    if name in _PARTS and _from_the_right(argument(step, "dim"), step.reads[0]) == dim:
        if argument(step, "step", 1) != 1:  # it pairs neighbours, which stay together
            return None
        lengths = [1] if name == "select" else [part.meta.shape[dim] for part in twin.makes]
        return count * lengths[0] / shape[dim] if len(set(lengths)) == 1 else None
    dims = grown(step.makes[0], twin.makes[0])
    if len(dims) != 1:
        return None
    if name in _RESHAPES:
        return count * math.prod(shape[:dim]) / max(math.prod(result[: dims[0]]), 1)
    if name in ("cat", "repeat") and result[dims[0]] != shape[dim]:
        is_regular = len(known) == len(pairs) and len({own[d] / n for n, own, d in known}) == 1
        return count * result[dims[0]] / shape[dim] if is_regular else None
    counts = {n for n, own, d in known if own[d] == result[dims[0]]}
    return min(counts) / max(counts) if len(counts) > 1 else next(iter(counts), None)
