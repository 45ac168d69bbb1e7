"""Making the mean of the micro-batches' losses equal the whole batch's loss, as a pass over a micro-batch's trace.

A trace of the whole batch shows which tensors grow with the rows, and which constants depend on them. The loss is
followed back through sums and constant factors to its *terms*: the ops that reduce over rows. With m micro-batches,
a sum is multiplied by m, and a mean by m times its share of the rows. A summary of the inputs alone, such as the
count of the labels that are not ignored, is replaced by the whole batch's: a *total*, which is found first.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.graph.program import Apply, Program, Value
from shardlang.jit.traces import Trace
from shardlang.ops.losses import MEAN, SUM
from shardlang.pipelines.mixing import grown, mixing_ops, name_of, twins_of
from shardlang.pipelines.programs import (
    MOVES,
    argument,
    aten,
    computed_from,
    dense,
    is_copy,
    needed_for,
    op_beside,
    renamed,
)
from shardlang.rules.call import Result, dense_stride
from shardlang.rules.schemas import is_view
from shardlang.rules.traits import Phase
from shardlang.tensor.actions import LocalCall
from shardlang.tensor.resharding import unshard

_SUMS, _MEANS = ("sum", "nansum", "dot"), ("mean",)
_LINEAR = ("add", "sub", "rsub", "neg", "stack", "cat")
_OVER_LABELS = ("nll_loss_forward", "nll_loss2d_forward")


class Total(NamedTuple):
    """A new input of the trace: `fn` of some `values` of the whole batch's trace, which `body` computes."""

    value: Value
    body: Sequence[Apply]
    values: Sequence[Value]
    fn: Callable[..., torch.Tensor]

    def compute(self, tensors: Mapping[Value, torch.Tensor]) -> torch.Tensor:
        """`tensors` has the inputs of the whole batch's trace."""
        known = dict(tensors)
        for step in self.body:
            args, kwargs = step.arguments([known[value] for value in step.reads])
            made = [args[0]] if step.op in MOVES else step.picked(step.op(*args, **kwargs))
            known.update(zip(step.makes, made, strict=True))
        return unshard(self.fn(*map(known.__getitem__, self.values))).to(self.value.meta.dtype).contiguous()


class Weighted(NamedTuple):
    trace: Trace  # its last inputs are the totals
    totals: Sequence[Total] = ()
    mixing: Apply | None = None  # the first op that combines rows, other than the terms


def weighted(trace: Trace, whole: Trace, batch: Collection[Value], ratio: float, count: int, strict: bool) -> Weighted:
    """`whole` has `ratio` times the rows of `trace`, in `count` micro-batches. `batch` has the inputs with rows.

    An output that has no rows counts as a loss. If `strict`, one that has no known form is refused.
    """
    finder = _Finder(trace, whole, batch, ratio, count, strict)
    for value, twin in zip(trace.forward.outputs, whole.forward.outputs, strict=True):
        if strict and value.meta.shape == twin.meta.shape and value.meta.dtype.is_floating_point:
            terms, unknown = len(finder.factors), len(finder.unknown)
            finder.follow(value, 1.0)
            if len(finder.unknown) > unknown and len(finder.factors) == terms:
                raise _unknown_loss(finder.unknown[-1])
    if strict:
        finder.scale_by_whole_counts()
    totals = [*finder.counts.values(), *finder.totals.values()]
    return Weighted(
        _rewritten(trace, finder, totals), totals, finder.first_mixing() or next(iter(finder.unknown), None)
    )


def _unknown_loss(step: Apply) -> ShardingError:
    return ShardingError(
        f"pipeline cannot tell how micro-batches add up to this loss: it comes from {step.op} at {step.scope.line}, "
        "and not from a mean or a sum over rows, or a mean over labels that the batch gives.\n"
        '  Pass weights="rows", or a function from a micro-batch\'s arguments to its weight in the mean.'
    )


class _Finder:
    """Finds the `factors` of the terms, their `counts` of labels, the other `totals`, and the `unknown` ops."""

    def __init__(
        self, trace: Trace, whole: Trace, batch: Collection[Value], ratio: float, count: int, strict: bool
    ) -> None:
        self.forward, self.whole, self.ratio, self.count = trace.forward, whole.forward, ratio, count
        self.twins, self.batch, self.strict = twins_of(trace.forward, whole.forward), batch, strict
        self.factors: dict[Apply, float] = {}
        self.counts: dict[Apply, Total] = {}
        self.totals: dict[tuple[Apply, Value], Total] = {}  # by the op that reads it, and what that read before
        self.unknown: list[Apply] = []
        self.backward_of: dict[int, list[Apply]] = collections.defaultdict(list)
        again = [step for step in trace.backward.body if step.phase is Phase.RECOMPUTE]
        for step in trace.backward.body:
            if step.phase is not Phase.RECOMPUTE and step.autograd_node >= 0:
                self.backward_of[step.autograd_node].append(step)
        self._recomputed = {value for step in again for value in step.makes}
        self._recomputed_ops = {(step.scope.line, step.op) for step in again}
        self._ops_of_node = collections.Counter(step.autograd_node for step in trace.forward.body)
        trained = {trace.forward.inputs[i] for i in trace.trained}
        data = [
            twin
            for value, twin in zip(trace.forward.inputs, whole.forward.inputs, strict=False)
            if value not in trained
        ]
        self._from_inputs = computed_from(whole.forward, set(data) - whole.parameters)
        self._followed: set[Apply] = set()
        self._varying = set(batch)  # the memory whose values differ between micro-batches, or from the whole batch's
        for step in trace.forward.body:
            if strict:
                self._read_totals(step)
            differs = self.twins.get(step, step).other_arguments != step.other_arguments
            if differs or step.keys or (any(self._varying_reads(step)) and not name_of(step).startswith("new_")):
                self._varying.update(step.written, (value.memory for value in step.makes))

    def follow(self, value: Value, factor: float) -> None:
        """`factor` is the ratio of the constants that `value` is multiplied by: the whole batch's to this one's."""
        if not self._varies(value) or value not in self.forward.makers:
            return
        step = self.forward.makers[value]
        self._followed.add(step)
        name, twin = name_of(step), self.twins.get(step)
        if self._is_in_custom_function(step) or self._is_changed_later(value, step):
            self.unknown.append(step)
        elif twin and self._reduces_rows(step):
            self._add_term(step, twin, factor)
        elif is_copy(step) or step.op in MOVES or (twin and name in (*_SUMS[:2], *_MEANS)):
            self.follow(step.reads[0], factor)
        elif twin and name in _LINEAR and step.other_arguments == twin.other_arguments:
            for operand in itertools.compress(step.reads, self._varying_reads(step)):
                self.follow(operand, factor)
        elif twin and name in ("mul", "div") and argument(step, "rounding_mode") is None:
            self._follow_product(step, twin, factor)
        else:
            self.unknown.append(step)

    def scale_by_whole_counts(self) -> None:
        """Correct what is divided by a number of rows before its reduction, as in `(x / len(x)).sum()`."""
        for step, twin in self.twins.items():
            if step in self._followed or not _has_other_constant(step, twin):
                continue
            is_scaling = name_of(step) in ("mul", "div") and argument(step, "rounding_mode") is None
            if is_scaling and step.makes[0].meta.dtype.is_floating_point and not step.writes and self._can_change(step):
                self.factors[step] = _constants_ratio(step, twin)

    def first_mixing(self) -> Apply | None:
        """Unless `strict`, the user has said how the loss is reduced, and so no reduction counts."""
        readers = self.forward.readers
        replaced = {value for _, value in self.totals if all((step, value) in self.totals for step in readers[value])}
        mixing = mixing_ops(self.forward, self.twins, self.batch, self.ratio)
        for step in needed_for([s for s in self.forward.body if replaced.isdisjoint(s.makes)], self.forward.outputs):
            if step in mixing:
                return step
            twin = self.twins.get(step)
            if twin is None or step in self.factors or step in self._followed or not step.makes:
                continue
            is_float = step.makes[0].meta.dtype.is_floating_point
            is_summary = self._reduces_rows(step) and not (is_view(step.op) or name_of(step).startswith("new_"))
            if self.strict and is_float and (is_summary or _has_other_constant(step, twin)):
                return step
        return None

    def gradient_of(self, term: Apply) -> Value:
        """The first value that the term's backward ops read, and that is neither their own nor one of forward's."""
        ops = self.backward_of[term.autograd_node]
        others = self._recomputed.union(self.forward.inputs, self.forward.makers, *(op.makes for op in ops))
        return next(value for op in ops for value in op.reads if value not in others)

    def _varies(self, value: Value) -> bool:
        return value.memory in self._varying

    def _varying_reads(self, step: Apply) -> list[bool]:
        return [self._varies(value) and (step, value) not in self.totals for value in step.reads]

    def _is_in_custom_function(self, step: Apply) -> bool:
        return step.autograd_node >= 0 and self._ops_of_node[step.autograd_node] > 1

    def _can_change(self, step: Apply) -> bool:
        """Whether its backward would follow suit. A checkpoint runs its own copy of the op."""
        reads = {value for op in self.backward_of[step.autograd_node] for value in op.reads}
        is_recomputed = (step.scope.line, step.op) in self._recomputed_ops or not self._recomputed.isdisjoint(reads)
        return not is_recomputed and not self._is_in_custom_function(step)

    def _read_totals(self, step: Apply) -> None:
        """Give an op the whole batch's value of each summary that it reads, unless it only makes another."""
        twin = self.twins.get(step)
        if twin is None or not name_of(step) or all(map(self._is_summary, step.makes, twin.makes)):
            return
        for value, whole in zip(step.reads, twin.reads, strict=True):
            is_written = value.memory in step.written
            if self._varies(value) and self._is_summary(value, whole) and not is_written and self._can_change(step):
                self.totals[step, value] = self._total(twin, value, [whole], torch.clone)

    def _is_summary(self, value: Value, twin: Value) -> bool:
        return twin in self._from_inputs and value.meta.shape == twin.meta.shape

    def _total(self, twin: Apply, like: Value, operands: Sequence[Value], fn: Callable[..., torch.Tensor]) -> Total:
        meta, before = like.meta, self.whole.body[: self.whole.body.index(twin)]
        value = Value(Result(meta.shape, dense_stride(meta.shape), meta.dtype, meta.device), name="a total")
        return Total(value, needed_for(before, operands), operands, fn)

    def _reduces_rows(self, step: Apply) -> bool:
        twin = self.twins[step]
        return any(map(grown, step.reads, twin.reads)) and not grown(step.makes[0], twin.makes[0])

    def _is_changed_later(self, value: Value, maker: Apply) -> bool:
        """Whether it is read after a write that did not go through it, as in `losses[0] = x`."""
        body = self.forward.body
        last = max(map(body.index, self.forward.readers.get(value) or body[-1:]))
        return any(value.memory in step.written for step in body[body.index(maker) + 1 : last])

    def _add_term(self, step: Apply, twin: Apply, factor: float) -> None:
        name, reduction = name_of(step), argument(step, "reduction")
        if name in _OVER_LABELS and reduction == MEAN:
            operands = [value for value in (argument(twin, "target"), argument(twin, "weight")) if value]
            if not self._from_inputs.issuperset(operands):
                return self.unknown.append(step)
            count = functools.partial(_count, argument(step, "ignore_index"))
            self.counts.setdefault(step, self._total(twin, step.makes[0], operands, count))
        elif name in _MEANS or reduction == MEAN:
            factor /= self.ratio
        elif name not in _SUMS and reduction != SUM:
            return self.unknown.append(step)
        if not math.isclose(self.factors.setdefault(step, factor * self.count), factor * self.count):
            self.unknown.append(step)

    def _follow_product(self, step: Apply, twin: Apply, factor: float) -> None:
        varying = self._varying_reads(step)
        if len(step.reads) == 1:
            self.follow(step.reads[0], factor * _constants_ratio(step, twin))
        elif varying == [True, False] or (varying == [False, True] and name_of(step) == "mul"):
            self.follow(step.reads[varying.index(True)], factor)
        else:
            self.unknown.append(step)


def _has_other_constant(step: Apply, twin: Apply) -> bool:
    """Whether it computes with a number that depends on the batch's size."""
    if torch.Tag.pointwise in getattr(step.op, "tags", ()):
        return step.other_arguments != twin.other_arguments
    return repr(argument(step, "fill_value")) != repr(argument(twin, "fill_value"))


def _constants_ratio(step: Apply, twin: Apply) -> float:
    """What makes a product with a number, or a quotient, the twin's."""
    own, whole = step.call.args[1], twin.call.args[1]
    return 1 if own == whole else (whole / own) ** (-1 if name_of(step) == "div" else 1)


def _count(ignored: int, labels: torch.Tensor, weight: torch.Tensor | None = None) -> torch.Tensor:
    """What `nll_loss` divides by."""
    counted = labels != ignored
    return counted.sum() if weight is None else (weight[labels.long() * counted] * counted).sum()


def _rewritten(trace: Trace, finder: _Finder, totals: Sequence[Total]) -> Trace:
    """A term is scaled after its op, and its gradient before that op's backward."""
    names: dict[Value, Value] = {}
    body: list[Apply] = []

    def scaled(term: Apply, beside: Apply, value: Value) -> Value:
        if term in finder.counts:
            body.append(op_beside(beside, aten.div.Tensor, dense(value), value, finder.counts[term].value))
            value = body[-1].makes[0]
        if not math.isclose(finder.factors[term], 1):
            body.append(op_beside(beside, aten.mul.Tensor, dense(value), value, finder.factors[term]))
            value = body[-1].makes[0]
        return value

    term_of = {op: term for term in finder.factors for op in finder.backward_of[term.autograd_node]}
    for_one_op: dict[Apply, dict[Value, Value]] = collections.defaultdict(dict)
    for (step, value), total in finder.totals.items():
        for op in (step, *finder.backward_of[step.autograd_node]):
            for_one_op[op][value] = total.value
    for step in trace.joint.body:
        term = step if step in finder.factors else term_of.get(step)
        if term and step.backward and step is finder.backward_of[term.autograd_node][0]:
            arriving = finder.gradient_of(term)
            gradient = scaled(term, step, names.get(arriving, arriving))
            for op in finder.backward_of[term.autograd_node]:
                for_one_op[op][arriving] = gradient
        own = names | for_one_op[step] if step in for_one_op else names
        new = renamed(step, own)
        names |= {old: value for old, value in zip(step.makes, new.makes, strict=True) if old is not value}
        body.append(_as_sum(new) if term in finder.counts and name_of(step).startswith("nll_loss") else new)
        if step is term and (result := scaled(term, step, new.makes[0])) is not new.makes[0]:
            names[step.makes[0]] = result
    inputs = (*trace.forward.inputs, *(total.value for total in totals))
    forward, backward = (
        Program(given, tuple(s for s in body if s.backward == is_backward), tuple(names.get(v, v) for v in old.outputs))
        for given, old, is_backward in ((inputs, trace.forward, False), (trace.backward.inputs, trace.backward, True))
    )
    return attrs.evolve(trace, forward=forward, backward=backward)


def _as_sum(step: Apply) -> Apply:
    place = [formal.name for formal in _torch.schema(step.op).arguments].index("reduction")
    args = [SUM if i == place else given for i, given in enumerate(step.call.args)]
    return attrs.evolve(step, call=LocalCall(step.op, args, step.call.kwargs))
