"""An output layer and its cross-entropy, run on a few rows at a time, so that the logits never exist whole.

Each row of the logits has its own term of the loss, and the loss's gradient is one number, which only scales the
others. So a chunk's gradients can be made in forward, while its logits are there, and backward just multiplies them
by that number. No product runs twice, unless the loss is not reduced: backward then runs the chunks again.

`loss_regions.py` finds the ops, and this file runs them during lowering.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from shardlang.core import cuts
from shardlang.core.layout import Layout
from shardlang.graph.evaluator import OpLayouts
from shardlang.graph.program import Apply, Value
from shardlang.ops.losses import MEAN, NONE, SUM
from shardlang.ops.reductions import wide
from shardlang.plans.planner import plan
from shardlang.rules.choice import choose
from shardlang.rules.strategy import Strategy
from shardlang.rules.traits import NO_TRAITS, Traits
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import dispatch, observers
from shardlang.tensor.actions import Argument, LocalCall, Task, allocate, borrow, cast, compute, to_layout
from shardlang.tensor.decide import binding_of, describe
from shardlang.tensor.dispatch import primitive
from shardlang.tensor.execution import PlacedOperands
from shardlang.tensor.local_shards import TensorMeta, dense_meta
from shardlang.tensor.sharded import local_of, wrap
from shardlang.tensor.write_through import current

aten = torch.ops.aten
Tensor = Any  # a sharded tensor without data
USUAL_CHUNKS = 8  # up to this many, a weight's gradient is summed in its own dtype
MIN_CHUNK, MAX_CHUNK = 1 << 15, 1 << 27  # a rank's logits in one chunk
MAX_CHUNKS = 64


class NotWorthChunking(Exception):
    """Only lowering knows a rank's share of the logits. It raises this if chunks would save nothing."""


class RowSlice(NamedTuple):
    """Rows that are left out of the loss by a slice, such as each sequence's last."""

    shape: tuple[int, ...]  # of the rows before it
    dim: int
    start: int
    stop: int


@attrs.frozen(eq=False)
class ChunkedLoss:
    """The op that stands for the others.

    It reads the head's operands, the labels, the `others`, and perhaps a gradient for each row's loss, which is 1
    otherwise. It makes the loss and the labels' total weight, if `steps` has the loss, and then the `gradients`.
    """

    head: Apply  # the product that makes the logits
    loss: Apply
    steps: Mapping[Apply, Value | None]  # from the head on. One that only views or copies names its source.
    slices: tuple[RowSlice, ...]
    gradients: tuple[Apply, ...]  # the products and sums that take the logits' gradient to the head's operands
    of_rows: frozenset[Apply]  # those of them that have a row for each row of the logits
    others: tuple[Value, ...]  # the numbers and vectors that the steps read, such as a bias
    smoothing: float  # a counted row's loss is lowered by this times the sum of its log-probabilities

    def __repr__(self) -> str:
        return "chunked_loss"

    def run(self, operands: Sequence[Tensor], layouts: OpLayouts) -> list[Tensor]:
        """`layouts` are the head's."""
        count, options = len(self.head.reads), self.head.call.kwargs
        (*bias, x, weight), strategy = _place_head(self.head, layouts, *operands[:count])
        (logits,), (labels, *rest) = strategy.results, operands[count:]
        chunks, others, row_gradients = _chunks(logits, x.shape[1]), rest[: len(self.others)], rest[len(self.others) :]
        vectors = [_placed_as(t.reshape(-1) if t.ndim else t, x, logits.cuts[1:]) for t in others]
        given = dict(zip(self.others, vectors, strict=True))
        columns = [(self._by_row(labels.long(), self._ignored), self._ignored)]
        columns += [(self._by_row(grad, 0), 0) for grad in row_gradients]
        columns = [(_placed_as(column, x, logits.cuts[:1]), fill) for column, fill in columns]
        is_exact = logits.dtype is not torch.float16 and len(chunks) <= USUAL_CHUNKS
        sums = _Sums(self, weight, logits.dtype if is_exact else wide(logits.dtype))
        for rows in chunks:
            own = _take_rows(x, rows, 0)
            made = given | {self.head.makes[0]: self.head.op(*bias, own, weight, **options)}
            self._run_chunk(made, sums, own, *(_take_rows(column, rows, fill) for column, fill in columns))
        role, origin = operands[count - 1]._local.meta.traits.role, strategy.traits.origin
        traits = Traits(None, origin, logits.dtype if role else None)
        gradients = [sums.gradient(step, x.sharding, traits) for step in self.gradients]
        if self.loss not in self.steps:
            return [_cast_terms(g, step.makes[0].meta.dtype) for g, step in zip(gradients, self.gradients, strict=True)]
        if self.reduction != NONE:
            return [*sums.loss(), *gradients]
        losses, total = sums.row_losses(x.sharding)
        return [self._as_labels(losses), total]

    @property
    def reduction(self) -> int:
        return self.loss.call.args[3]

    @property
    def _ignored(self) -> int:
        return self.loss.call.args[4]

    def _by_row(self, tensor: Tensor, fill: int) -> Tensor:
        """From an entry for each label to one for each of the head's rows. Rows that were sliced away get `fill`."""
        for shape, dim, start, stop in reversed(self.slices):
            kept = tensor.reshape(*shape[:dim], stop - start, *shape[dim + 1 :])
            tensor = aten.constant_pad_nd(kept, [0, 0] * (len(shape) - 1 - dim) + [start, shape[dim] - stop], fill)
        return tensor.reshape(-1)

    def _as_labels(self, tensor: Tensor) -> Tensor:
        """The reverse."""
        for shape, dim, start, stop in self.slices:
            tensor = tensor.view(shape).narrow(dim, start, stop - start).contiguous()
        return tensor.view(self.loss.makes[0].meta.shape).clone()

    def _run_chunk(
        self, made: dict[Value, Tensor], sums: _Sums, x: Tensor, labels: Tensor, grad: Tensor = None
    ) -> None:
        """`made` has a matrix of rows by classes for each value, whatever the shape of the value itself."""
        class_weights = made[self.loss.reads[2]] if len(self.loss.reads) > 2 else None
        options = labels, class_weights, NONE if self.reduction == NONE else SUM, self._ignored
        for step, source in self.steps.items():
            if source is not None:
                made[step.makes[0]] = made[source]
            elif step is self.loss:
                loss, total = aten.nll_loss_forward(made[step.reads[0]], *options)
                sums.add_loss(self._smoothed(loss, made[step.reads[0]], labels), total)
            elif step.op in (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default):
                one, scores = _one(x, step.reads[0].meta.dtype), made[step.reads[1]]
                made[step.makes[0]] = aten.nll_loss_backward(one if grad is None else grad, scores, *options, one)
                if self.smoothing:
                    is_counted = (labels != self._ignored).unsqueeze(1)
                    made[step.makes[0]].sub_(is_counted.to(scores.dtype), alpha=self.smoothing)
            elif step in self.gradients:
                sums.add_gradient(step, [made.get(value) for value in step.reads], x)
            else:
                args, kwargs = step.arguments([made[value] for value in step.reads])
                if step.op in (aten._log_softmax.default, aten._log_softmax_backward_data.default):
                    args = (*args[:-2], 1, args[-1])
                made[step.makes[0]] = step.op(*args, **kwargs)

    def _smoothed(self, loss: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        if not self.smoothing:
            return loss
        rows = scores.sum(1, dtype=wide(scores.dtype)).masked_fill(labels == self._ignored, 0)
        return _cast_terms(loss, rows.dtype) - self.smoothing * rows.sum()


class _Sums:
    """What the chunks add up to. A weight's gradient is summed in `dtype`."""

    def __init__(self, op: ChunkedLoss, weight: Tensor, dtype: torch.dtype) -> None:
        self._op, self._weight, self._dtype = op, weight, dtype
        self._losses: list[tuple[Tensor, Tensor]] = []
        self._terms: dict[Apply, list[Tensor]] = {step: [] for step in op.gradients}

    def add_loss(self, loss: Tensor, total: Tensor) -> None:
        self._losses.append((loss, total))

    def add_gradient(self, step: Apply, operands: Sequence[Tensor], x: Tensor) -> None:
        """Of `operands`, only the logits' gradient is not None."""
        terms, grad = self._terms[step], next(operand for operand in operands if operand is not None)
        if step in self._op.of_rows:
            terms.append(grad @ self._weight.t())
        elif step.op is not aten.mm.default:
            terms.append(grad.sum(0, dtype=wide(grad.dtype)))
        else:
            left, right = (grad.t(), x) if operands[0] is grad else (x.t(), grad)
            if not terms:
                terms.append(_cast_terms(left @ right, self._dtype))
            elif self._dtype is grad.dtype:  # `record` shows it as `addmm`, among the other products
                observers.through(_add_product, aten.addmm.default, (terms[0], left, right), {})
            else:
                _add_terms(terms[0], left @ right)

    def loss(self) -> list[Tensor]:
        columns = map(torch.stack, zip(*self._losses, strict=True))
        loss, total = (_cast_terms(column, wide(column.dtype)).sum() for column in columns)
        if self._op.reduction == MEAN:
            loss, total = torch.stack([loss, total]).mul(1).unbind()
            loss = loss / total
        return [_cast_terms(tensor, self._op.loss.makes[0].meta.dtype) for tensor in (loss, total)]

    def row_losses(self, rows: Layout) -> tuple[Tensor, Tensor]:
        """And the total weight, which is zero for a loss that is not reduced."""
        losses, totals = zip(*self._losses, strict=True)
        return _join_rows(list(losses), rows, NO_TRAITS), totals[0]

    def gradient(self, step: Apply, rows: Layout, traits: Traits) -> Tensor:
        terms = self._terms[step]
        if step in self._op.of_rows:
            return _join_rows(terms, rows, traits)
        return terms[0] if step.op is aten.mm.default else torch.stack(terms).sum(0).view(step.makes[0].meta.shape)


def _chunks(logits: Layout, width: int) -> list[range]:
    """Each chunk's rows, among those of the fullest rank."""
    rows, classes = logits.local_shape(0)
    count = max(USUAL_CHUNKS, min(math.ceil(rows * classes / MAX_CHUNK), MAX_CHUNKS))
    # Each chunk reads the weight again, so one that is much smaller than the weight would only be slower.
    count = min(count, rows, rows * classes // MIN_CHUNK, 8 * rows // max(width, 1))
    # At their peak the logits take at least two float32 copies. The gradients now wait for backward instead.
    if count < 2 or 8 * rows * classes * (1 - 1 / count) <= (rows + classes) * width * logits.dtype.itemsize:
        raise NotWorthChunking
    size = math.ceil(rows / count)
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]


@primitive
def _place_head(head: Apply, layouts: OpLayouts, *operands: Tensor) -> tuple[list[Tensor], Strategy]:
    """The head's operands, moved once as its product would move them. They lose their traits, and so stay there."""
    shards = [current(operand._local) for operand in operands]
    for i, layout in enumerate(layouts.inputs):
        if layout not in (None, shards[i].meta.layout):
            shards[i] = borrow(shards[i], plan(shards[i].meta.layout, layout))
    call = attrs.evolve(describe(head.op, *head.arguments(operands), shards), phase=head.phase)
    binding = binding_of(call)
    strategy = binding and choose(binding, call, layouts.outputs)
    if not strategy or strategy.after or strategy.results[0].pending:
        raise NotWorthChunking
    placed = PlacedOperands(call, strategy, ()).place(shards)
    metas = [local.meta.with_layout(route.dst) for local, route in zip(placed, strategy.plans, strict=True)]
    return [wrap(local.alias(meta.with_traits(NO_TRAITS))) for local, meta in zip(placed, metas, strict=True)], strategy


def _placed_as(tensor: torch.Tensor, beside: Tensor, wanted: Sequence[cuts.Cut] = ()) -> Tensor:
    """A vector with the `wanted` cut; or a single number, whole."""
    layout = Layout.whole(tensor.shape, beside.mesh, tensor.dtype)
    if tensor.shape == tuple(map(cuts.size_of, wanted)):
        layout = layout.with_cuts(wanted)
    return _move(tensor, dense_meta(layout, tensor.device, NO_DATA))


@primitive
def _move(tensor: torch.Tensor, meta: TensorMeta) -> Tensor:
    return wrap(to_layout(current(local_of(tensor, meta)), meta.layout, meta=meta))


@primitive
def _take_rows(tensor: Tensor, rows: range, fill: int) -> Tensor:
    """These of each rank's own rows, as one evenly split tensor. A rank that has too few makes them up with `fill`."""
    layout = tensor.sharding
    axes = cuts.axes_of(layout.cuts[0])
    chunk = layout.with_cuts([(cuts.Factor(len(rows) * layout.mesh.count(axes), axes),), *layout.cuts[1:]])

    def call_at(position: int) -> LocalCall:
        own, *rest = layout.local_shape(position)
        if own <= rows.start:
            return LocalCall(aten.new_full.default, (Argument(0), [len(rows), *rest], fill))
        padding = [0, 0] * len(rest) + [-rows.start, rows.stop - own]
        return LocalCall(aten.constant_pad_nd.default, (Argument(0), padding, fill))

    meta = _dense(chunk, tensor)
    return wrap(compute(_RowsTask("take_rows", call_at, (meta,)), [tensor._local])[0])


class _RowsTask(Task):
    """It reads only as much as it makes."""

    def work(self, layouts: Sequence[Layout]) -> Any:
        return super().work([layouts[-1]] * 2)


@primitive
def _join_rows(chunks: list[Tensor], rows: Layout, traits: Traits) -> Tensor:
    """The reverse of `_take_rows`, for a tensor whose rows were split as in `rows`."""
    layout = chunks[0].sharding.with_cuts([rows.cuts[0], *chunks[0].sharding.cuts[1:]])
    parts = [Argument(i) for i in range(len(chunks))]
    meta = _dense(layout, chunks[0]).with_traits(traits)
    return _on_shards("join_rows", lambda at: LocalCall(_joined, (parts, layout.local_shape(at)[0])), meta, *chunks)


def _joined(chunks: list[torch.Tensor], count: int) -> torch.Tensor:
    return torch.cat(chunks)[:count]


@primitive
def _cast_terms(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that leaves a pending sum pending."""
    return tensor if tensor.dtype is dtype else wrap(cast(current(tensor._local), dtype))


@primitive
def _add_terms(total: Tensor, term: Tensor) -> None:
    call = LocalCall(aten.add_.Tensor, (Argument(0), Argument(1)))
    compute(Task("add_", lambda _: call, picks=(), writes=(0,)), [total._local, term._local])


def _add_product(op: Any, args: tuple, kwargs: dict) -> Tensor:
    return dispatch.execute(aten.addmm_.default, args, kwargs)


@primitive
def _one(beside: Tensor, dtype: torch.dtype) -> Tensor:
    return wrap(allocate(_dense(Layout.whole((), beside.mesh, dtype), beside), 1))


@primitive
def scale_gradient(unscaled: Tensor, dtype: torch.dtype, *factors: Tensor) -> Tensor:
    """`factors` are the loss's gradient, and for a mean the labels' total weight."""
    meta = unscaled._local.meta
    whole = [_placed_as(factor, unscaled) for factor in factors]
    call = LocalCall(_scaled, (Argument(0), dtype, *map(Argument, range(1, 1 + len(factors)))))
    return _on_shards("scale", lambda _: call, meta.with_layout(meta.layout.with_dtype(dtype)), unscaled, *whole)


def _scaled(unscaled: torch.Tensor, dtype: torch.dtype, grad: torch.Tensor, total: Any = None) -> torch.Tensor:
    factor = grad.to(wide(dtype))
    # If every label is ignored the gradient is zero, though the loss is divided by a count of zero.
    if total is not None:
        factor = factor / torch.where(total == 0, 1, total)
    limits = torch.finfo(factor.dtype)
    factor = factor.clamp(limits.min, limits.max)
    # Off the CPU, a factor with no dimension would be rounded to the gradient's dtype first.
    factor = factor if factor.device.type == "cpu" else factor.view(1)
    return torch.mul(unscaled, factor, out=torch.empty_like(unscaled, dtype=dtype))


def _on_shards(name: str, call_at: Callable[[int], LocalCall], meta: TensorMeta, *operands: Tensor) -> Tensor:
    return wrap(compute(Task(name, call_at, (meta,)), [operand._local for operand in operands])[0])


def _dense(layout: Layout, beside: Tensor) -> TensorMeta:
    return dense_meta(layout, beside.device, NO_DATA)
