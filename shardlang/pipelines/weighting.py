"""Making the mean of the micro-batches' losses equal the whole batch's loss, as a pass over a micro-batch's trace.

A trace of the whole batch shows which tensors grow with the rows, and which constants depend on them. The loss is
followed back through sums and constant factors to its *terms*: the ops that reduce over rows. With m micro-batches,
a sum is multiplied by m, and a mean by m times its share of the rows. A count in a denominator, such as that of
the labels that are not ignored, is replaced by the whole batch's, which needs only the inputs, and is found first.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.graph.program import Apply, Program, Value
from shardlang.jit.traces import Trace
from shardlang.ops.losses import MEAN, SUM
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
_ALONG = ("_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp", "roll", "flip", "sort")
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
    finder = _Finder(trace, whole, batch, ratio, count)
    for value, twin in zip(trace.forward.outputs, whole.forward.outputs, strict=True):
        if strict and value.meta.shape == twin.meta.shape and value.meta.dtype.is_floating_point:
            terms, unknown = len(finder.factors), len(finder.unknown)
            finder.follow(value, 1.0)
            if len(finder.unknown) > unknown and len(finder.factors) == terms:
                raise _unknown_loss(finder.unknown[-1])
    rewritten, totals = _rewritten(trace, finder), list(finder.totals.values())
    return Weighted(rewritten, totals, finder.first_mixing(strict) or next(iter(finder.unknown), None))


def _unknown_loss(step: Apply) -> ShardingError:
    return ShardingError(
        f"pipeline cannot tell how micro-batches add up to this loss: it comes from {step.op} at {step.scope.line}, "
        "and not from a mean or a sum over rows, or a mean over labels that the batch gives.\n"
        '  Pass weights="rows", or a function from a micro-batch\'s arguments to its weight in the mean.'
    )


def _name(step: Apply) -> str:
    return _torch.aten_name(step.op).rstrip("_")


def _size(value: Value) -> int:
    return math.prod(value.meta.shape)


def _grown(value: Value, twin: Value) -> list[int]:
    """The dimensions that have the rows, counted from the right."""
    pairs = itertools.zip_longest(reversed(value.meta.shape), reversed(twin.meta.shape), fillvalue=1)
    return [-1 - dim for dim, (own, whole) in enumerate(pairs) if own != whole]


def _works_along_rows(step: Apply, twin: Apply, ratio: float) -> bool:
    """Whether an op that keeps the rows makes each of them from others."""
    name, first, result = _name(step), step.reads[0], step.makes[0]
    rows, growth = _grown(first, twin.reads[0]), _size(twin.makes[0]) / max(_size(result), 1)
    if "batch_norm" in name:  # instance norm calls it with the rows among the channels
        return bool(argument(step, "training", "with_update" in name)) and rows == [-first.meta.ndim]
    if name in _ALONG:
        dims = argument(step, "dims", argument(step, "dim"))
        return any(
            dim % first.meta.ndim - first.meta.ndim in rows for dim in (dims if isinstance(dims, list) else [dims])
        )
    if "attention" in name:
        return -2 in _grown(step.reads[1], twin.reads[1])
    if name == "mkldnn_rnn_layer":  # its input has time first
        return -first.meta.ndim in rows
    if name == "slice":
        return bool(rows) and growth != 0 and not math.isclose(growth, ratio)
    if torch.Tag.pointwise in getattr(step.op, "tags", ()):  # an argument that was cut though it has no rows
        return not {dim for pair in zip(step.reads, twin.reads, strict=True) for dim in _grown(*pair)} <= set(
            _grown(result, twin.makes[0])
        )
    return len(step.makes) != len(twin.makes) or math.isclose(growth, ratio**2)


def _twins(first: Program, second: Program) -> dict[Apply, Apply]:
    """For the ops of one trace, the same ops of another. Views and copies may differ with the shapes."""
    groups: list[dict[Any, list[Apply]]] = [collections.defaultdict(list), collections.defaultdict(list)]
    for group, program in zip(groups, (first, second), strict=True):
        for step in program.body:
            group[step.scope, step.op].append(step)
    pairs = [(own, groups[1][key]) for key, own in groups[0].items() if len(own) == len(groups[1][key])]
    return {a: b for own, other in pairs for a, b in zip(own, other, strict=True) if len(a.reads) == len(b.reads)}


class _Finder:
    """Finds the `factors` of the terms, the `totals` by the op that divides by them, and the `unknown` ops."""

    def __init__(self, trace: Trace, whole: Trace, batch: Collection[Value], ratio: float, count: int) -> None:
        self.forward, self.whole, self.ratio, self.count = trace.forward, whole.forward, ratio, count
        self.twins = _twins(trace.forward, whole.forward)
        self.factors: dict[Apply, float] = {}
        self.totals: dict[Apply, Total] = {}
        self.unknown: list[Apply] = []
        self.backward_of: dict[int, list[Apply]] = collections.defaultdict(list)
        for step in trace.backward.body:
            if step.phase is not Phase.RECOMPUTE:
                self.backward_of[step.autograd_node].append(step)
        self._recomputed = {v for step in trace.backward.body if step.phase is Phase.RECOMPUTE for v in step.makes}
        self._ops_of_node = collections.Counter(step.autograd_node for step in trace.forward.body)
        self._from_inputs = computed_from(whole.forward, set(whole.forward.inputs) - whole.parameters)
        self._varying = set(batch)  # the memory whose values differ between micro-batches, or from the whole batch's
        for step in trace.forward.body:
            differs = self.twins.get(step, step).other_arguments != step.other_arguments
            if differs or step.keys or any(map(self._varies, step.reads)):
                self._varying.update(step.written, (value.memory for value in step.makes))

    def follow(self, value: Value, factor: float) -> None:
        """`factor` is the ratio of the constants that `value` is multiplied by: the whole batch's to this one's."""
        if not self._varies(value) or value not in self.forward.makers:
            return
        step = self.forward.makers[value]
        name, twin = _name(step), self.twins.get(step)
        in_custom_function = step.autograd_node >= 0 and self._ops_of_node[step.autograd_node] > 1
        if in_custom_function or self._is_changed_later(value, step):
            self.unknown.append(step)
        elif twin and self._reduces_rows(step):
            self._add_term(step, twin, factor)
        elif is_copy(step) or step.op in MOVES or (twin and name in (*_SUMS[:2], *_MEANS)):
            self.follow(step.reads[0], factor)
        elif twin and name in _LINEAR and step.other_arguments == twin.other_arguments:
            for operand in step.reads:
                self.follow(operand, factor)
        elif twin and name in ("mul", "div") and argument(step, "rounding_mode") is None:
            self._follow_product(step, twin, factor)
        else:
            self.unknown.append(step)

    def first_mixing(self, for_loss: bool) -> Apply | None:
        """Without `for_loss`, the user has said how the loss is reduced, and so no reduction counts."""
        replaced = {step.reads[1] for step in self.totals if _name(step) == "div"}
        for step in needed_for([s for s in self.forward.body if replaced.isdisjoint(s.makes)], self.forward.outputs):
            twin = self.twins.get(step)
            if twin is None or step in self.factors or not step.makes or not any(map(_grown, step.reads, twin.reads)):
                continue
            is_summary = for_loss and self._reduces_rows(step) and not is_view(step.op)
            is_float = step.makes[0].meta.dtype.is_floating_point and not _name(step).startswith("new_")
            if is_float and (is_summary or _works_along_rows(step, twin, self.ratio)):
                return step
        return None

    def gradient_of(self, term: Apply) -> Value:
        """The first value that the term's backward ops read, and that is neither their own nor one of forward's."""
        ops = self.backward_of[term.autograd_node]
        others = self._recomputed.union(self.forward.inputs, self.forward.makers, *(op.makes for op in ops))
        return next(value for op in ops for value in op.reads if value not in others)

    def _varies(self, value: Value) -> bool:
        return value.memory in self._varying

    def _reduces_rows(self, step: Apply) -> bool:
        twin = self.twins[step]
        return any(map(_grown, step.reads, twin.reads)) and not _grown(step.makes[0], twin.makes[0])

    def _is_changed_later(self, value: Value, maker: Apply) -> bool:
        """Whether it is read after a write that did not go through it, as in `losses[0] = x`."""
        body = self.forward.body
        last = max(map(body.index, self.forward.readers.get(value) or body[-1:]))
        return any(value.memory in step.written for step in body[body.index(maker) + 1 : last])

    def _add_term(self, step: Apply, twin: Apply, factor: float) -> None:
        name, reduction = _name(step), argument(step, "reduction")
        if name in _OVER_LABELS and reduction == MEAN:
            operands = [value for value in (argument(twin, "target"), argument(twin, "weight")) if value]
            if not self._add_total(
                step, step.makes[0], operands, functools.partial(_count, argument(step, "ignore_index"))
            ):
                return
        elif name in _MEANS or reduction == MEAN:
            factor /= self.ratio
        elif name not in _SUMS and reduction != SUM:
            return self.unknown.append(step)
        if not math.isclose(self.factors.setdefault(step, factor * self.count), factor * self.count):
            self.unknown.append(step)

    def _follow_product(self, step: Apply, twin: Apply, factor: float) -> None:
        power, varying = -1 if _name(step) == "div" else 1, list(map(self._varies, step.reads))
        backward_reads = {value for op in self.backward_of[step.autograd_node] for value in op.reads}
        if len(step.reads) == 1:
            own, whole = step.call.args[1], twin.call.args[1]
            self.follow(step.reads[0], factor * (1 if own == whole else (whole / own) ** power))
        elif not self._recomputed.isdisjoint(backward_reads):  # backward would not see a new operand
            self.unknown.append(step)
        elif varying == [True, False] or (varying == [False, True] and power == 1):
            self.follow(step.reads[varying.index(True)], factor)
        elif power == 1 or varying == [False, True] or step.reads[1].meta.shape != twin.reads[1].meta.shape:
            self.unknown.append(step)
        elif self._add_total(step, step.reads[1], twin.reads[1:], torch.clone):
            self.follow(step.reads[0], factor)

    def _add_total(self, step: Apply, like: Value, operands: Sequence[Value], fn: Callable[..., torch.Tensor]) -> bool:
        if not self._from_inputs.issuperset(operands):
            self.unknown.append(step)
            return False
        meta = like.meta
        value = Value(Result(meta.shape, dense_stride(meta.shape), meta.dtype, meta.device), name="a total")
        self.totals.setdefault(step, Total(value, needed_for(self.whole.body, operands), operands, fn))
        return True


def _count(ignored: int, labels: torch.Tensor, weight: torch.Tensor | None = None) -> torch.Tensor:
    """What `nll_loss` divides by."""
    counted = labels != ignored
    return counted.sum() if weight is None else (weight[labels.long() * counted] * counted).sum()


def _rewritten(trace: Trace, finder: _Finder) -> Trace:
    """A term is scaled after its op, and its gradient before that op's backward."""
    names: dict[Value, Value] = {}
    body: list[Apply] = []

    def scaled(term: Apply, beside: Apply, value: Value) -> Value:
        if term in finder.totals:
            body.append(op_beside(beside, aten.div.Tensor, dense(value), value, finder.totals[term].value))
            value = body[-1].makes[0]
        if not math.isclose(finder.factors[term], 1):
            body.append(op_beside(beside, aten.mul.Tensor, dense(value), value, finder.factors[term]))
            value = body[-1].makes[0]
        return value

    term_of = {op: term for term in finder.factors for op in finder.backward_of[term.autograd_node]}
    for_one_op: dict[Apply, dict[Value, Value]] = collections.defaultdict(dict)
    for step, total in finder.totals.items():
        for op in (step, *finder.backward_of[step.autograd_node]) if step not in finder.factors else ():
            for_one_op[op][step.reads[1]] = total.value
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
        body.append(_as_sum(new) if term in finder.totals and _name(step).startswith("nll_loss") else new)
        if step is term and (result := scaled(term, step, new.makes[0])) is not new.makes[0]:
            names[step.makes[0]] = result
    inputs = (*trace.forward.inputs, *(total.value for total in finder.totals.values()))
    forward, backward = (
        Program(given, tuple(s for s in body if s.backward == is_backward), tuple(names.get(v, v) for v in old.outputs))
        for given, old, is_backward in ((inputs, trace.forward, False), (trace.backward.inputs, trace.backward, True))
    )
    return attrs.evolve(trace, forward=forward, backward=backward)


def _as_sum(step: Apply) -> Apply:
    place = [formal.name for formal in _torch.schema(step.op).arguments].index("reduction")
    args = [SUM if i == place else given for i, given in enumerate(step.call.args)]
    return attrs.evolve(step, call=LocalCall(step.op, args, step.call.kwargs))
