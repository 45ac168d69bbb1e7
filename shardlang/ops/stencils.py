"""What convolutions, pools and resampling share: running a kernel on the rows that each rank's part depends on.

An op says which rows of each tensor a rank's kernel works on. Of an operand, the rank fetches those that it lacks.
Of a result, it sends those that it does not own to their owners, which add them up. See `plans/halos.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch

from shardlang.core.cuts import axes_of
from shardlang.core.layout import Layout
from shardlang.plans.halos import FetchHalos, ReturnHalos, Windows, overlap, own_rows, piece_at, plan_halos, stacked
from shardlang.plans.steps import Plan, busiest_bytes
from shardlang.rules.call import Call, Operand, Result, dense_stride
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Placement, Strategy
from shardlang.tensor.actions import Argument, LocalCall, Task, compute, move
from shardlang.tensor.local_shards import TensorMeta, meta_of
from shardlang.tensor.replicas import deterministically
from shardlang.tensor.sharded import ShardedTensor, wrap

Tensor = torch.Tensor
Rows: TypeAlias = dict[int, list[range]]  # by split dimension, some rows for each piece of it
Box: TypeAlias = dict[int, range]  # the same for one rank
Windowed: TypeAlias = Callable[[Call, Strategy], Callable[..., Any]]


def space_term(call: Call, count: int) -> list[str]:
    """The indices of an image's last `count` dimensions. Those of an empty image stay whole."""
    tensors: tuple[Any, ...] = (*call.operands, *call.results)
    return ["_"] * count if any(0 in tensor.shape for tensor in tensors) else names(count, "space")


def planewise_rule(call: Call, count: int, windowed: Windowed | None = None) -> Rule:
    """The rule of an op that works along the last `count` dimensions. They stay whole unless it can run `windowed`.

    Space is split only where a tensor has it so, because the choice of a strategy does not price halos.
    """
    planes, space = names(call.operands[0].ndim - count), space_term(call, count) if windowed else ["_"] * count
    return Rule(
        spell([planes + space] * len(call.operands), [planes + space] * len(call.results)),
        local=(lambda site: {"input_size": site.shape}) if "input_size" in call.named else None,
        unprompted=planes,
        stretched=set(space) - {"_"},
        windowed=windowed,
    )


def placement_of(strategy: Strategy) -> Placement:
    assert strategy.placement is not None
    return strategy.placement


def per_dimension(values: Sequence[int], count: int) -> list[int]:
    """An argument such as `stride`, in which one number may stand for all dimensions."""
    return list(values) * count if len(values) == 1 else list(values)


def split_rows(layout: Layout, count: int) -> Rows:
    """The ranks' own rows, along those of the last `count` dimensions that are split."""
    return {d: own_rows(layout, d) for d in range(layout.ndim - count, layout.ndim) if axes_of(layout.cuts[d])}


def as_windows(rows: Rows, ndim: int) -> Windows:
    return tuple(tuple((run,) for run in rows[dim]) if dim in rows else None for dim in range(ndim))


class Sliding(NamedTuple):
    """A sliding window: output row `o` reads the input rows `o * stride - padding + k * dilation`."""

    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def read_by(self, outputs: range) -> range:
        """The input rows, padding included, under these output rows."""
        if not outputs:
            return range(0)
        return range(outputs[0] * self.stride - self.padding, outputs[-1] * self.stride - self.padding + self.extent)

    def reading(self, inputs: range) -> range:
        """The output rows whose windows reach these input rows. They may lie beyond the output's ends."""
        if not inputs:
            return range(0)
        first = (inputs[0] + self.padding - self.extent) // self.stride + 1
        return range(first, (inputs[-1] + self.padding) // self.stride + 1)

    def covering(self, inputs: range) -> range:
        """Those, and one more at either end if the input rows start or stop in a gap between windows."""
        if not inputs:
            return range(0)
        rows = self.reading(inputs)
        first = (inputs[0] + self.padding) // self.stride
        last = (inputs[-1] + self.padding - self.extent) // self.stride + 1
        return range(min(rows.start, first), max(rows.stop, last + 1))


@attrs.frozen(eq=False)
class Part:
    """The rows of one tensor that each rank's kernel works on. Without `rows`, that is its shard."""

    layout: Layout
    rows: Rows = attrs.Factory(dict)
    """They may reach beyond the tensor's ends."""
    needed: Rows = attrs.Factory(lambda part: part.rows, takes_self=True)
    """Those that matter, and so travel."""
    fill: float = 0
    """What the kernel may see in the others."""

    def box(self, position: int) -> Box:
        return {dim: rows[piece_at(self.layout, dim, position)] for dim, rows in self.rows.items()}

    def plan(self, kind: type[FetchHalos | ReturnHalos]) -> Plan | None:
        """The exchange, or None if each rank owns all that it needs."""
        if not self._windows:
            return None
        windows = as_windows(self._windows, self.layout.ndim)
        room = stacked(self.layout, windows)
        ends = (self.layout, room) if kind is FetchHalos else (room, self.layout)
        return plan_halos(kind, *ends, windows)

    def held(self, position: int) -> Box:
        """The rows that a rank has after fetching, or before returning."""
        rows = {dim: self._windows.get(dim) or own_rows(self.layout, dim) for dim in self.rows}
        return {dim: pieces[piece_at(self.layout, dim, position)] for dim, pieces in rows.items()}

    @functools.cached_property
    def _windows(self) -> Rows:
        """The needed rows that exist, along the dimensions in which some rank needs another's."""
        found = {}
        for dim, pieces in self.needed.items():
            windows = [overlap(rows, range(self.layout.shape[dim])) or range(0) for rows in pieces]
            if any(overlap(rows, own) != rows for rows, own in zip(windows, own_rows(self.layout, dim), strict=True)):
                found[dim] = windows
        return found


class Stencil:
    """Fetches the operands' halos, runs each rank's kernel, and returns the results' halos.

    `kernel_at(position)` maps the operands' parts to a sequence with the results' parts.
    """

    def __init__(
        self,
        call: Call,
        strategy: Strategy,
        operands: Sequence[Part],
        results: Sequence[tuple[Part, Result]],
        kernel_at: Callable[[int], Callable[..., Sequence[Tensor]]],
    ) -> None:
        self._call, self._strategy, self._kernel_at = call, strategy, kernel_at
        self._operands, self._results = operands, results
        self._fetches = [part.plan(FetchHalos) for part in operands]
        self._returns = [part.plan(ReturnHalos) for part, _ in results]
        self._metas = [self._meta(part.layout, like).with_traits(strategy.traits) for part, like in results]
        rows = zip(self._returns, self._metas, strict=True)
        made = tuple(self._meta(plan.src, meta) if plan else meta for plan, meta in rows)
        self._task = Task(str(call.op), self._call_at, made, tuple(range(len(made))), op=call.op)

    @property
    def received(self) -> int:
        """The bytes that its busiest ranks receive."""
        return busiest_bytes(filter(None, (*self._fetches, *self._returns)))

    def __call__(self, *tensors: Any) -> list[ShardedTensor]:
        operands = [
            move(tensor._local, plan, self._meta(plan.dst, tensor._local.meta)) if plan else tensor._local
            for tensor, plan in zip(tensors, self._fetches, strict=True)
        ]
        rows = zip(compute(self._task, operands), self._returns, self._metas, strict=True)
        return [wrap(move(made, plan, meta) if plan else made) for made, plan, meta in rows]

    def _meta(self, layout: Layout, like: Operand | Result) -> TensorMeta:
        first: Any = self._call.operands[0]
        return meta_of(layout, dense_stride(layout.shape, like.stride), like.device, first.transport)

    def _call_at(self, position: int) -> LocalCall:
        boxes = [part.box(position) for part in (*self._operands, *(part for part, _ in self._results))]
        layouts = [*(part.layout for part in self._operands), *(meta.layout for meta in self._metas)]
        shapes = [meta.layout.local_shape(position) for meta in self._task.metas]
        if any(0 in _resized(layout.local_shape(position), box) for layout, box in zip(layouts, boxes, strict=True)):
            return LocalCall(_zeros, (shapes, self._task.metas))
        before = [_Refit(part.held(position), part.box(position), part.fill) for part in self._operands]
        after = []
        for (part, _), shape in zip(self._results, shapes, strict=True):
            room = {dim: range(rows.start, rows.start + shape[dim]) for dim, rows in part.held(position).items()}
            after.append(_Refit(part.box(position), room, 0))
        made = LocalCall(_run, (self._kernel_at(position), before, after, *map(Argument, range(len(before)))))
        mesh = layouts[0].mesh
        if self._call.on_gpu and mesh.count(placement_of(self._strategy).axes) < mesh.size:  # replicas must stay equal
            return made.through(deterministically, False, made.fn)
        return made


def _resized(shape: Sequence[int], box: Box) -> list[int]:
    return [len(box[dim]) if dim in box else size for dim, size in enumerate(shape)]


@attrs.frozen(eq=False)
class _Refit:
    """Crops and pads a tensor that starts with the rows `have`, so that it has the rows `want`."""

    have: Box
    want: Box
    fill: float

    def __call__(self, tensor: Tensor) -> Tensor:
        kept = {dim: overlap(rows, self.want[dim]) for dim, rows in self.have.items()}
        if kept == self.want:
            return _narrowed(tensor, self.have, kept)
        padded = tensor.new_full(_resized(tensor.shape, self.want), self.fill)
        if all(kept.values()):
            _narrowed(padded, self.want, kept).copy_(_narrowed(tensor, self.have, kept))
        return padded


def _narrowed(tensor: Tensor, have: Box, want: Box) -> Tensor:
    for dim, rows in want.items():
        tensor = tensor.narrow(dim, rows.start - have[dim].start if rows else 0, len(rows))
    return tensor


def _run(kernel: Callable[..., Any], before: list[_Refit], after: list[_Refit], *shards: Tensor) -> list[Tensor]:
    made = kernel(*(refit(shard) for refit, shard in zip(before, shards, strict=True)))
    results = [refit(result) for refit, result in zip(after, made, strict=True)]
    return [result.clone() if result.storage_offset() else result for result in results]


def _zeros(shapes: Sequence[tuple[int, ...]], metas: Sequence[TensorMeta]) -> list[Tensor]:
    """The results of a rank with no part in the work."""
    return [torch.zeros(shape, dtype=meta.dtype, device=meta.device) for shape, meta in zip(shapes, metas, strict=True)]
