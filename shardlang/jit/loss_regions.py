"""Finding an output layer whose logits go only into a cross-entropy, and putting one `ChunkedLoss` in its place.

The region is every op that the logits reach, in both passes, up to the loss and to the products that make the head's
gradients. It may view, cast and slice rows, and apply pointwise functions, such as a bias or a soft cap.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.graph.program import Apply, Program, Value
from shardlang.jit.chunked_loss import MIN_CHUNK, ChunkedLoss, RowSlice, scale_gradient
from shardlang.jit.label_smoothing import without_smoothing
from shardlang.jit.simplify import is_pure, makes_only_zeros, zeros
from shardlang.jit.traces import Trace
from shardlang.ops.losses import MEAN, NONE
from shardlang.rules.schemas import overloads
from shardlang.tensor.actions import Argument, LocalCall

aten = torch.ops.aten
_LOSSES = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
_LOSS_GRADIENTS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
_HEADS = (aten.mm.default, aten.addmm.default)
_RESHAPES = frozenset(overloads("view.default _unsafe_view clone alias detach squeeze unsqueeze"))
# The ops that are linear in a gradient, with the operands that may be one. A hook could do anything else to it.
_LINEAR = {"_to_copy": (0,), "neg": (0,), "mul": (0, 1), "div": (0,), "tanh_backward": (0,), "sigmoid_backward": (0,)}


def with_chunked_losses(trace: Trace, unused: Collection[int] = (), may_repeat: bool = False) -> Trace:
    """`trace` itself if it has no such region. Of the `unused` outputs, logits are replaced by the loss.

    A loss that is not reduced has to make its logits again in backward, which it does only if it `may_repeat` them.
    """
    for loss in [step for step in trace.forward.body if step.op in _LOSSES]:
        head = _head_of(loss, trace.forward.makers) if may_repeat or loss.call.args[3] != NONE else None
        if head is not None and _size(head.makes[0]) >= 2 * MIN_CHUNK and not trace.reshapes_in_place:
            region = _Region(*without_smoothing(trace, loss), head, loss, unused)
            trace = region.replaced() if region.is_closed() else trace
    return trace


def _head_of(loss: Apply, makers: Mapping[Value, Apply]) -> Apply | None:
    """The nearest product behind the loss's scores."""
    step = makers.get(loss.reads[0])
    while step is not None and step.op not in _HEADS:
        step = makers.get(max(step.reads, key=_size)) if step.reads else None
    return step if step and all(value.is_sharded for value in step.reads) else None


class _Logits(NamedTuple):
    """How a value of the region holds a matrix of rows by classes. Its other dimensions are the rows, in order."""

    classes: int
    slices: tuple[RowSlice, ...] = ()
    is_gradient: bool = False


class _Region:
    def __init__(self, trace: Trace, smoothing: float, head: Apply, loss: Apply, unused: Collection[int]) -> None:
        self._smoothing = smoothing
        self._trace, self._head, self._loss, self._unused = trace, head, loss, unused
        self._zero = zeros(trace, trace.tangents.keys() & set(unused))
        self._values = {head.makes[0]: _Logits(1)}
        self._steps: dict[Apply, Value | None] = {}
        self._others = dict.fromkeys(loss.reads[2:])  # the numbers and vectors that it reads
        self._gradients: list[Apply] = []
        self._of_rows: set[Apply] = set()
        self._loss_gradient: Value | None = None

    def is_closed(self) -> bool:
        """Whether nothing else sees the logits, and what the region reads is the same all along it."""
        trace, body = self._trace, self._trace.joint.body
        for step in body[body.index(self._head) + 1 :]:
            is_reader = not self._values.keys().isdisjoint(step.reads) and not makes_only_zeros(step, self._zero)
            if is_reader and not self._add(step):
                return False
        used = [value for i, value in enumerate(trace.forward.outputs) if i not in self._unused]
        if self._loss not in self._steps or not self._values.keys().isdisjoint([*used, *trace.grads.values()]):
            return False
        read = {value.memory for value in (*self._head.reads, *self._others)}
        made_later = {value for step in body[body.index(self._loss) :] for value in step.makes}
        written = {memory for step in body[body.index(self._head) :] for memory in step.written}
        return read.isdisjoint(written) and made_later.isdisjoint(self._others)

    def replaced(self) -> Trace:
        head, loss, trace = self._head, self._loss, self._trace
        new = self._repeated_in_backward() if loss.call.args[3] == NONE else self._scaled_in_backward()

        def without_region(program: Program) -> Program:
            body = (new.get(s, s) for s in program.body if s in new or not (s is head or s in self._steps))
            return attrs.evolve(program, body=tuple(body))

        outputs = tuple(loss.makes[0] if value in self._values else value for value in trace.forward.outputs)
        forward = attrs.evolve(without_region(trace.forward), outputs=outputs)
        return attrs.evolve(trace, forward=forward, backward=without_region(trace.backward))

    def _scaled_in_backward(self) -> dict[Apply, Apply]:
        """The ops that take the places of the loss, and of the gradients' products and sums."""
        loss = self._loss
        unscaled = {step: Value(step.makes[0].meta) for step in self._gradients}
        new = {loss: self._chunked(self._steps, (*loss.makes, *unscaled.values()), self._head)}
        for step, value in unscaled.items():
            assert self._loss_gradient is not None
            operands = (value, self._loss_gradient, *(loss.makes[1:] if loss.call.args[3] == MEAN else ()))
            arguments = (Argument(0), value.meta.dtype, *map(Argument, range(1, len(operands))))
            new[step] = attrs.evolve(step, reads=operands, call=LocalCall(scale_gradient, arguments), differentiates=())
        return new

    def _repeated_in_backward(self) -> dict[Apply, Apply]:
        """The same, for a loss whose gradient differs by row."""
        loss, steps = self._loss, list(self._steps)
        new = {loss: self._chunked(steps[: steps.index(loss) + 1], loss.makes, self._head)}
        if self._gradients and self._loss_gradient:
            first, makes = self._gradients[0], tuple(step.makes[0] for step in self._gradients)
            new[first] = self._chunked([step for step in steps if step is not loss], makes, first, self._loss_gradient)
        return new

    def _chunked(self, steps: Iterable[Apply], makes: tuple[Value, ...], like: Apply, *row_gradients: Value) -> Apply:
        """The op that runs these of the region's steps, in the pass and the module of `like`."""
        head, loss, sources = self._head, self._loss, {step: self._steps[step] for step in steps}
        gradients = tuple(step for step in self._gradients if step in sources)
        slices, others = self._values[loss.reads[0]].slices, tuple(self._others)
        op = ChunkedLoss(head, loss, sources, slices, gradients, frozenset(self._of_rows), others, self._smoothing)
        reads = (*head.reads, loss.reads[1], *others, *row_gradients)
        call = LocalCall(op, tuple(map(Argument, range(len(reads)))))
        return Apply(reads, makes, call, tuple(range(len(makes))), like.phase, like.scope, like.backward)

    def _add(self, step: Apply) -> bool:
        """Take in an op that reads the region's values; false if it cannot run on a chunk."""
        source = next(value for value in step.reads if value in self._values)
        given, same = self._values[source], None
        if step is self._loss:
            self._steps[step] = None
            return given.classes == 1 and source is step.reads[0] and not given.is_gradient
        if step.op in (aten.mm.default, aten.sum.dim_IntList):
            self._steps[step] = None
            self._gradients.append(step)
            return given.is_gradient and not given.slices and self._is_gradient_of_head(step, source)
        if step.result is None or not is_pure(step.op):
            return False
        if step.op in _LOSS_GRADIENTS:
            made = given._replace(is_gradient=True) if self._starts_backward(step) else None
        elif made := self._viewed(step, given):
            same = source
        else:
            made = self._computed(step, given)
        if made is not None:
            self._values[step.result], self._steps[step] = made, same
        return made is not None

    def _starts_backward(self, step: Apply) -> bool:
        loss, is_first = self._loss, self._loss_gradient is None
        self._loss_gradient = step.reads[0]
        return (
            is_first and step.reads[1:] == (*loss.reads, loss.makes[1]) and step.call.args[4:6] == loss.call.args[3:5]
        )

    def _viewed(self, step: Apply, given: _Logits) -> _Logits | None:
        """If the op leaves the matrix as it is, how its result holds that."""
        before, after, classes = step.reads[0].meta.shape, step.makes[0].meta.shape, given.classes
        name, args = _torch.aten_name(step.op), step.call.args
        if name == "add" and not step.call.kwargs and sum(value in self._zero for value in step.reads) == 1:
            return given if len({(v.meta.shape, v.meta.dtype) for v in step.reads + step.makes}) == 1 else None
        if step.op in _RESHAPES:
            place = math.prod(before[:classes]), before[classes]
            dims = [dim for dim, size in enumerate(after) if (math.prod(after[:dim]), size) == place]
            return given._replace(classes=dims[0]) if dims else None
        if name in ("t", "transpose", "permute"):
            order = _permutation(step)
            rows = [dim for dim in order if dim != classes and before[dim] > 1]
            return given._replace(classes=order.index(classes)) if rows == sorted(rows) else None
        if name in ("slice", "slice_backward") and before == after:
            return given
        if name == "slice" and not given.is_gradient and (kept := _row_slice(before, classes, *args[1:])):
            return given._replace(slices=(*given.slices, kept))
        if (
            name == "slice_backward"
            and given.is_gradient
            and given.slices[-1:] == (_row_slice(after, classes, *args[2:]),)
        ):
            return given._replace(slices=given.slices[:-1])
        return None

    def _computed(self, step: Apply, given: _Logits) -> _Logits | None:
        """The same, for an op that works on each row by itself."""
        name, shape = _torch.aten_name(step.op), step.makes[0].meta.shape
        inside = [value for value in step.reads if value in self._values]
        if any((value.meta.shape, self._values[value][:2]) != (shape, given[:2]) for value in inside):
            return None
        gradients = [i for i, value in enumerate(step.reads) if value in inside and self._values[value].is_gradient]
        if name in ("_log_softmax", "_log_softmax_backward_data"):
            fits = step.call.args[-2] % len(shape) == given.classes and len(inside) == len(step.reads)
            fits = fits and gradients in ([], [0])
        elif torch.Tag.pointwise in step.op.tags or name == "_to_copy":
            others = [value for value in step.reads if value not in inside]
            self._others.update(dict.fromkeys(others))
            fits = all(_is_by_class(value, shape, given.classes) for value in others)
            fits = fits and step.makes[0].meta.device == inside[0].meta.device and _is_linear(step, gradients)
        else:
            return None
        return given._replace(is_gradient=bool(gradients)) if fits else None

    def _is_gradient_of_head(self, step: Apply, grad: Value) -> bool:
        classes, shape = self._values[grad].classes, grad.meta.shape
        if step.op is not aten.mm.default:
            summed = {dim % len(shape) for dim in step.call.args[1] or range(len(shape))}
            rows = {dim for dim, size in enumerate(shape) if size > 1 and dim != classes}
            return classes not in summed and rows <= summed and not step.call.kwargs
        x, weight = map(self._untransposed, self._head.reads[-2:])
        left, right = map(self._untransposed, step.reads)
        if step.reads[1] is grad:
            return classes == 1 and left == (x[0], not x[1])
        if classes == 0:
            return right == x
        self._of_rows.add(step)
        return right == (weight[0], not weight[1])

    def _untransposed(self, value: Value) -> tuple[Value, bool]:
        """The matrix behind any transposes, and whether their number is odd."""
        maker, is_odd = self._trace.joint.makers.get(value), False
        while maker is not None and maker.op is aten.t.default:
            value, is_odd = maker.reads[0], not is_odd
            maker = self._trace.joint.makers.get(value)
        return value, is_odd


def _permutation(step: Apply) -> list[int]:
    ndim, args = step.reads[0].meta.ndim, step.call.args
    if step.op is aten.permute.default:
        return [dim % ndim for dim in args[1]]
    order, (first, second) = list(range(ndim)), args[1:] or (0, 1)
    order[first], order[second] = order[second], order[first]
    return order


def _row_slice(
    shape: tuple[int, ...], classes: int, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> RowSlice | None:
    dim %= len(shape)
    kept = range(shape[dim])[start:stop:step]
    if dim == classes or step != 1 or not kept:
        return None
    return RowSlice((*shape[:classes], *shape[classes + 1 :]), dim - (dim > classes), kept.start, kept.stop)


def _is_by_class(value: Value, shape: tuple[int, ...], classes: int) -> bool:
    """Whether it broadcasts to `shape` with the same entries for every row."""
    own = (1,) * (len(shape) - value.meta.ndim) + tuple(value.meta.shape)
    return _size(value) == own[classes]


def _is_linear(step: Apply, gradients: list[int]) -> bool:
    """Whether scaling the operands at `gradients` scales the result."""
    name = _torch.aten_name(step.op)
    if name in ("add", "sub") and gradients:
        return gradients == [0, 1]
    if len(gradients) != 1 or "rounding_mode" in step.call.kwargs:
        return not gradients
    is_first = step.call.args[0] == Argument(0)
    return gradients[0] in _LINEAR.get(name, ()) and is_first and step.makes[0].meta.dtype.is_floating_point


def _size(value: Value) -> int:
    return math.prod(value.meta.shape)
