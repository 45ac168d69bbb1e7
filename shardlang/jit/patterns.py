"""Exact values of large, regular tensors, such as an attention mask, in memory that is linear in their sides.

A `Pattern` is a vector, read with a signed step for each dimension:

    tensor[i0, i1, ...] == values[offset + steps[0] * i0 + steps[1] * i1 + ...]

A constant has no steps, `arange(n)` has the steps (1,), and an n x n causal mask has (-1, 1) and a value for each
of its 2n - 1 diagonals. `evaluate` gives an op's result as a pattern exactly, or not at all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang.rules.call import leaves_of, substitute
from shardlang.rules.schemas import overloads
from shardlang.tensor.abstract import AbstractValue

aten = torch.ops.aten

MAX_VALUES = 1 << 24
_MAX_TERM = 1 << 31  # of a progression, so that sums of terms are exact in int64 and in float64


class IrregularError(Exception):
    """A tensor is not known to be a pattern."""


@attrs.frozen(eq=False)
class Pattern:
    """Made by `pattern`, so the steps have no common factor, the last that is not 0 is positive, and a
    constant has one value."""

    shape: tuple[int, ...]
    values: torch.Tensor
    steps: tuple[int, ...]

    @property
    def offset(self) -> int:
        return -_reach(self.shape, self.steps)[0]

    @property
    def is_constant(self) -> bool:
        return not any(self.steps)

    def steps_in(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The steps after broadcasting to `shape`."""
        return (0,) * (len(shape) - len(self.steps)) + self.steps


def pattern(shape: Sequence[int], values: torch.Tensor, steps: Sequence[int], offset: int = 0) -> Pattern:
    """The pattern that reads `values` with these steps, in its normal form."""
    if 0 in shape:
        raise IrregularError
    steps = [step if size > 1 else 0 for size, step in zip(shape, steps, strict=True)]
    (low, high), factor = _reach(shape, steps), math.gcd(*steps) or 1
    values = values[offset + low : offset + high + 1 : factor].contiguous()
    bits = values.view(-1, 1).view(torch.uint8)  # `==` would take -0.0 for 0.0
    if (bits == bits[0]).all():
        return Pattern(tuple(shape), values[:1], (0,) * len(shape))
    if [step for step in steps if step][-1] < 0:
        values, factor = values.flip(0), -factor
    return Pattern(tuple(shape), values, tuple(step // factor for step in steps))


def constant(shape: Sequence[int], value: Any, dtype: torch.dtype) -> Pattern:
    return pattern(shape, torch.full((1,), value, dtype=dtype, device="cpu"), [0] * len(shape))


def lower_triangle(rows: int, columns: int, diagonal: int = 0) -> Pattern:
    """True where `tril` keeps an element."""
    return pattern((rows, columns), torch.arange(1 - rows, columns, device="cpu") <= diagonal, (-1, 1), rows - 1)


def can_evaluate(op: Any) -> bool:
    tags = getattr(op, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return op in _EVALUATORS or (is_pointwise and op.namespace == "aten")


def evaluate(op: Any, args: tuple, kwargs: dict, meta: AbstractValue) -> Pattern:
    """The result of `op`, which has the shape and dtype of `meta`. The arguments have a pattern for each tensor."""
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cpu")}
    try:
        return _EVALUATORS.get(op, _pointwise)(op, args, kwargs, meta)
    except RuntimeError as error:  # such as a view that merges dimensions whose steps do not line up
        raise IrregularError from error


def _reach(shape: Sequence[int], steps: Sequence[int]) -> tuple[int, int]:
    """The lowest and the highest place that is read, counted from that of the first element."""
    ends = [step * (size - 1) for size, step in zip(shape, steps, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)


def _arange(op: Any, args: tuple, kwargs: dict, meta: AbstractValue) -> Pattern:
    if meta.shape[0] > MAX_VALUES:
        raise IrregularError
    return pattern(meta.shape, op(*args, **kwargs | {"dtype": meta.dtype}), [1])


def _literal(op: Any, args: tuple, kwargs: dict, meta: AbstractValue) -> Pattern:
    """`torch.tensor(number)`. One with dimensions may share its memory with an array that changes."""
    if meta.shape:
        raise IrregularError
    return pattern((), args[0].cpu().view(1), ())


def _view(op: Any, args: tuple, kwargs: dict, meta: AbstractValue) -> Pattern:
    """Views act linearly on strides, which cannot be negative: so view the steps of each sign, and subtract."""
    source = args[0]

    def viewed(sign: int) -> torch.Tensor:
        stride = [max(sign * step, 0) for step in source.steps]
        return op(torch.empty_strided(source.shape, stride, device="meta"), *args[1:], **kwargs)

    up, down = viewed(1), viewed(-1)
    steps = [a - b for a, b in zip(up.stride(), down.stride(), strict=True)]
    return pattern(meta.shape, source.values, steps, source.offset + up.storage_offset() - down.storage_offset())


def _repeat(op: Any, args: tuple, kwargs: dict, meta: AbstractValue) -> Pattern:
    source, steps = args[0], args[0].steps_in(meta.shape)
    if any(step and count > 1 for step, count in zip(steps, args[1], strict=True)):
        raise IrregularError
    return pattern(meta.shape, source.values, steps, source.offset)


def _shared_steps(operands: Sequence[Pattern], shape: Sequence[int]) -> tuple[int, ...] | None:
    """The steps of the operands that are not constant, if they all have the same. Their values then line up."""
    found = {operand.steps_in(shape) for operand in operands if not operand.is_constant}
    return None if len(found) > 1 else next(iter(found), (0,) * len(shape))


def _pointwise(op: Any, args: tuple, kwargs: dict, meta: AbstractValue) -> Pattern:
    operands = leaves_of((args, kwargs), Pattern)
    steps = _shared_steps(operands, meta.shape)
    if steps is None:
        return _across(op, args, kwargs, meta)
    length = max(len(operand.values) for operand in operands)

    def values(operand: Pattern) -> torch.Tensor:
        return (
            operand.values.expand(length).clone() if operand.shape else operand.values[0]
        )  # promotion tells them apart

    args, kwargs = substitute((args, kwargs), Pattern, values)
    return pattern(meta.shape, op(*args, **kwargs).to(meta.dtype).view(-1), steps, -_reach(meta.shape, steps)[0])


_COMPARISONS = set(overloads("eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor"))


def _across(op: Any, args: tuple, kwargs: dict, meta: AbstractValue) -> Pattern:
    """Subtract or compare two arithmetic progressions that run in different directions, as `column <= row` does."""
    if kwargs or not (op is aten.sub.Tensor or op in _COMPARISONS) or args[0].values.dtype != args[1].values.dtype:
        raise IrregularError
    (first, first_steps), (second, second_steps) = (_progression(operand, meta.shape) for operand in args)
    steps = [a - b for a, b in zip(first_steps, second_steps, strict=True)]
    low, high = _reach(meta.shape, steps)
    if high - low > MAX_VALUES:
        raise IrregularError
    difference = torch.arange(low, high + 1, device="cpu") + (first - second)
    values = op(difference, torch.zeros_like(difference)).to(meta.dtype)
    return pattern(meta.shape, values, steps, -low)


def _progression(operand: Pattern, shape: Sequence[int]) -> tuple[int, list[int]]:
    """The first element, and what each dimension's index adds to it. All must be whole numbers."""
    terms = operand.values.double()
    first, second = terms[:2].tolist()
    expected = first + (second - first) * torch.arange(len(terms), dtype=torch.float64, device="cpu")
    if not (torch.equal(terms, expected.round()) and torch.equal(terms, expected) and terms.abs().max() < _MAX_TERM):
        raise IrregularError
    return int(terms[operand.offset]), [step * int(second - first) for step in operand.steps_in(shape)]


def _triangle(op: Any, args: tuple, kwargs: dict, meta: AbstractValue) -> Pattern:
    source, diagonal = args[0], args[1] if len(args) > 1 else 0
    zero = constant((), 0, meta.dtype)
    rows, columns = meta.shape[-2:]
    if op is aten.tril.default:
        return _pointwise(aten.where.self, (lower_triangle(rows, columns, diagonal), source, zero), {}, meta)
    return _pointwise(aten.where.self, (lower_triangle(rows, columns, diagonal - 1), zero, source), {}, meta)


def _along_a_dimension(op: Any, args: tuple, kwargs: dict, meta: AbstractValue) -> Pattern:
    """Run an op that works along one dimension on a single line, if the operands vary along no other."""
    if not meta.shape or max(meta.shape) > MAX_VALUES:
        raise IrregularError
    dim = (args[1] if len(args) > 1 else 0) % len(meta.shape)
    steps = tuple(int(d == dim) for d in range(len(meta.shape)))

    def line(operand: Pattern) -> torch.Tensor:
        if not operand.is_constant and operand.steps != steps:
            raise IrregularError
        return operand.values.expand(operand.shape[dim])

    return pattern(meta.shape, op(substitute(args[0], Pattern, line), 0, **kwargs), steps)


def _index(op: Any, args: tuple, kwargs: dict, meta: AbstractValue) -> Pattern:
    """`source[i0, i1, ...]`, with a tensor of indices in range for every dimension."""
    source, indices = args
    if len(indices) != len(source.shape):
        raise IrregularError
    for index, size in zip(indices, source.shape, strict=True):
        if index is None or index.values.dtype != torch.int64 or index.values.min() < 0 or index.values.max() >= size:
            raise IrregularError
    used = [(index, step) for index, step in zip(indices, source.steps, strict=True) if step]
    steps = _shared_steps([index for index, _ in used], meta.shape)
    if steps is None:
        raise IrregularError
    places = source.offset + sum(step * index.values for index, step in used)
    return pattern(meta.shape, source.values[places].view(-1), steps, -_reach(meta.shape, steps)[0])


_EVALUATORS: dict[Any, Callable[[Any, tuple, dict, AbstractValue], Pattern]] = {
    op: evaluator
    for names, evaluator in [
        ("arange.default arange.start arange.start_step", _arange),
        ("lift_fresh_copy.default", _literal),
        ("alias detach expand permute select.int slice.Tensor squeeze t.default transpose.int unsqueeze", _view),
        ("view.default _unsafe_view.default", _view),
        ("repeat.default", _repeat),
        ("_to_copy.default copy.default fill.Scalar fill.Tensor zero.default floor_divide.default", _pointwise),
        ("masked_fill.Scalar masked_fill.Tensor rsub.Scalar", _pointwise),
        ("tril.default triu.default", _triangle),
        ("cat.default cumsum.default", _along_a_dimension),
        ("index.Tensor", _index),
    ]
    for op in overloads(names)
}
