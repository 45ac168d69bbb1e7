"""Average pooling, interpolation, and padding by reflection or replication.

Each multiplies every dimension of an image by a sparse matrix from `taps.py`, and its backward op by the transpose.
A rank either fetches the input rows under its own outputs, or works out what its own input rows add to any output
and sends that. It takes the way that sends less, so a wide average travels as partial sums.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
import torch

from shardlang.ops import taps
from shardlang.ops.reductions import wide
from shardlang.ops.stencils import Part, Stencil, per_dimension, placement_of, planewise_rule, split_rows
from shardlang.ops.taps import Taps
from shardlang.rules.call import Call
from shardlang.rules.signature import Rule
from shardlang.rules.strategy import Strategy
from shardlang.rules.table import rule_for

Tensor = torch.Tensor


class _Dimension(NamedTuple):
    """One of the `ndim` dimensions of an image, with its sizes before and after the forward op."""

    number: int
    ndim: int
    size: int
    new_size: int


Matrix: TypeAlias = Callable[[Call, _Dimension], Taps | None]  # None: the op must run on whole images


def _padding(make: Callable[[int, int, int], Taps], call: Call, dim: _Dimension) -> Taps:
    return make(dim.size, dim.new_size, call["padding"][2 * (dim.ndim - 1 - dim.number)])


def _average(call: Call, dim: _Dimension) -> Taps:
    given = (call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"])
    window, stride, padding = (per_dimension(values, dim.ndim)[dim.number] for values in given)
    divisor = call["divisor_override"]
    if divisor is not None and dim.number:  # the first dimension divides for all
        divisor = 1
    return taps.average(dim.size, dim.new_size, window, stride, padding, call["count_include_pad"], divisor)


def _adaptive_average(call: Call, dim: _Dimension) -> Taps:
    return taps.adaptive_average(dim.size, dim.new_size)


def _scale(call: Call, dim: _Dimension) -> float | None:
    scale = call["scales" if dim.ndim == 1 else f"scales_{'dhw'[dim.number - dim.ndim]}"]
    return scale if scale and scale > 0 else None


def _precision(call: Call) -> Any:
    return np.float64 if call.operands[0].dtype == torch.float64 else np.float32


def _nearest(is_exact: bool, call: Call, dim: _Dimension) -> Taps | None:
    return taps.nearest(dim.size, dim.new_size, _scale(call, dim), is_exact, _precision(call))


def _smooth(call: Call, dim: _Dimension, is_cubic: bool = False, antialias: bool = False) -> Taps | None:
    precision, aligns_corners = _precision(call), call["align_corners"]
    spacing = taps.step(dim.size, dim.new_size, _scale(call, dim), aligns_corners, precision)
    if dim.size == dim.new_size:  # some kernels then copy, whatever the scale, and others do not
        return taps.copying(np.arange(dim.size)) if spacing == 1 or dim.size == 1 else None
    if antialias:
        return taps.antialiased(dim.size, dim.new_size, spacing, is_cubic, precision)
    return taps.interpolated(dim.size, dim.new_size, spacing, aligns_corners, is_cubic, precision)


def _matrices(matrix: Matrix, count: int, is_backward: bool, call: Call) -> dict[int, Taps] | None:
    """By dimension, the matrices from the first operand to the result; None if they would not give the op's values."""
    source, result = call.operands[0], call.results[0]
    if 0 in source.shape + result.shape:
        return None
    image, resampled = (result, source) if is_backward else (source, result)
    rounds = not (source.dtype.is_floating_point or source.dtype.is_complex)
    found = {}
    for number, d in enumerate(range(source.ndim - count, source.ndim)):
        made = matrix(call, _Dimension(number, count, image.shape[d], resampled.shape[d]))
        if made is None or (rounds and (is_backward or made.weights is not None)):
            return None
        found[d] = made.transposed() if is_backward else made
    return found


def _rule(matrix: Matrix, count: int, is_backward: bool, call: Call) -> Rule:
    if _matrices(matrix, count, is_backward, call) is None:
        return planewise_rule(call, count)
    return planewise_rule(call, count, functools.partial(_windowed, matrix, count, is_backward))


def _reached(matrix: Taps, pieces: Sequence[range]) -> list[range]:
    """For each piece of the output, the span of the input rows that it has terms of."""
    piece = np.searchsorted([rows.stop for rows in pieces], matrix.outputs, side="right")
    starts, stops = np.full(len(pieces), matrix.inputs.max(initial=0)), np.zeros(len(pieces), dtype=np.int64)
    np.minimum.at(starts, piece, matrix.inputs)
    np.maximum.at(stops, piece, matrix.inputs + 1)
    return [range(start, stop) or range(0) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def _windowed(matrix: Matrix, count: int, is_backward: bool, call: Call, strategy: Strategy) -> Callable[..., Any]:
    placement, matrices = placement_of(strategy), _matrices(matrix, count, is_backward, call)
    assert matrices is not None
    only_copies = not is_backward and all(terms.weights is None for terms in matrices.values())
    given, made = placement.inputs[0], placement.outputs[0]

    def stencil(source: Part, target: Part) -> Stencil:
        def kernel_at(position: int) -> Callable[..., Any]:
            inputs, outputs = source.box(position), target.box(position)
            blocks = [
                _Block(d, terms, inputs.get(d, range(given.shape[d])), outputs.get(d, range(made.shape[d])))
                for d, terms in matrices.items()
            ]
            blocks.sort(key=lambda block: len(block.outputs) / len(block.inputs))  # shrink first, and grow last
            return functools.partial(_multiply, blocks, only_copies)

        return Stencil(call, strategy, [source], [(target, call.results[0])], kernel_at)

    own_inputs, own_outputs = split_rows(given, count), split_rows(made, count)
    read = {d: _reached(matrices[d], pieces) for d, pieces in own_outputs.items()}
    best = stencil(Part(given, read), Part(made, own_outputs))
    if not only_copies:
        written = {d: _reached(matrices[d].transposed(), pieces) for d, pieces in own_inputs.items()}
        best = min(best, stencil(Part(given, own_inputs), Part(made, written)), key=lambda way: way.received)
    return lambda x, *_, **__: best(x)[0]


@attrs.frozen(eq=False)
class _Block:
    """The part of a dimension's matrix that maps the rows `inputs` to the rows `outputs`."""

    dim: int
    matrix: Taps
    inputs: range
    outputs: range
    _on_device: dict[Any, list[Any]] = attrs.field(factory=dict, init=False)

    def _entries(self, x: Tensor) -> list[Any]:
        """Its output rows, input rows and weights, as tensors beside `x`."""
        if x.device not in self._on_device:
            outputs, inputs, weights = self.matrix
            outputs, inputs = outputs - self.outputs.start, inputs - self.inputs.start
            mine = (outputs >= 0) & (outputs < len(self.outputs)) & (inputs >= 0) & (inputs < len(self.inputs))
            entries: list[Any] = [torch.from_numpy(rows[mine]).to(x.device) for rows in (outputs, inputs)]
            entries.append(None if weights is None else torch.from_numpy(weights[mine]).to(x.dtype).to(x.device))
            self._on_device[x.device] = entries
        return self._on_device[x.device]

    def copied(self, x: Tensor) -> Tensor:
        return x.index_select(self.dim, self._entries(x)[1])

    def summed(self, x: Tensor) -> Tensor:
        outputs, inputs, weights = self._entries(x)
        total = x.new_zeros([len(self.outputs) if d == self.dim else size for d, size in enumerate(x.shape)])
        batch = max(len(self.inputs), len(self.outputs))  # so that the terms take no more memory than the image
        for start in range(0, len(inputs), batch):
            some = slice(start, start + batch)
            terms = x.index_select(self.dim, inputs[some])
            if weights is not None:
                terms.mul_(weights[some].view(-1, *[1] * (x.ndim - 1 - self.dim)))
            total.index_add_(self.dim, outputs[some], terms)
        return total


def _multiply(blocks: Sequence[_Block], only_copies: bool, x: Tensor) -> tuple[Tensor]:
    result = x if only_copies else x.to(wide(x.dtype))
    for block in blocks:
        result = block.copied(result) if only_copies else block.summed(result)
    return (result.to(x.dtype),)


def _define(name: str, count: int, matrix: Matrix) -> None:
    rule_for(f"{name}.default")(functools.partial(_rule, matrix, count, False))
    rule_for(f"{name}_backward.default")(functools.partial(_rule, matrix, count, True))


for _count, _linear in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    _define(f"reflection_pad{_count}d", _count, functools.partial(_padding, taps.reflected))
    _define(f"replication_pad{_count}d", _count, functools.partial(_padding, taps.replicated))
    _define(f"upsample_nearest{_count}d", _count, functools.partial(_nearest, False))
    _define(f"_upsample_nearest_exact{_count}d", _count, functools.partial(_nearest, True))
    _define(f"upsample_{_linear}{_count}d", _count, _smooth)
for _count in (2, 3):  # PyTorch pools one dimension as two
    _define(f"avg_pool{_count}d", _count, _average)
    _define(f"_adaptive_avg_pool{_count}d", _count, _adaptive_average)
_define("upsample_bicubic2d", 2, functools.partial(_smooth, is_cubic=True))
_define("_upsample_bilinear2d_aa", 2, functools.partial(_smooth, antialias=True))
_define("_upsample_bicubic2d_aa", 2, functools.partial(_smooth, is_cubic=True, antialias=True))
