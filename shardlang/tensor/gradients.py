"""How gradients reach `.grad`.

A leaf's gradient may arrive with a sum pending, or in any layout. Each leaf keeps it in a `Gradient`, and not in
PyTorch's own slot. The job's `GradientReducer` brings it to the leaf's layout, in buckets that travel while backward
goes on, and waits for them when backward ends or when a `.grad` is read. Under a sharded optimizer, that layout is
split further.

A hook takes each gradient out of PyTorch's slot as soon as it is there. That only serves overlap: reading `.grad`
takes whatever is still in the slot.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.core.cuts import split_further
from shardlang.core.layout import Layout
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan
from shardlang.runtime.buckets import shares_bucket
from shardlang.tensor import observers
from shardlang.tensor.actions import cast, move, start
from shardlang.tensor.dispatch import primitive
from shardlang.tensor.local_shards import LocalShards, TensorMeta
from shardlang.tensor.placing import redistribute
from shardlang.tensor.sharded import ShardedTensor, local_of, wrap
from shardlang.tensor.write_through import current, write_through_copy

IN_FLIGHT_BYTES = (
    32 << 20
)  # unreduced gradients under way take at most this much, unless they are of one bucket or group
_DEFERRING = "shardlang.deferring"
_pytorch_grad: Any = torch.Tensor.grad


@attrs.define(eq=False)
class Gradient:
    """A leaf's gradient: `total`, plus the `unreduced` terms, plus whatever the reducer has under way."""

    total: torch.Tensor | None = None
    meta: Any = None  # the layout and dtype that the unreduced terms are bound for
    unreduced: list[ShardedTensor] = attrs.Factory(list)
    queued: bool = False  # whether the reducer has any of it

    def add(self, term: LocalShards) -> None:
        tensor = wrap(LocalShards(term.meta, term.shards).with_past_of(term))
        if self.total is None:
            self.total = tensor
        else:
            with torch.no_grad():
                self.total.add_(tensor)


def gradient_meta(leaf: ShardedTensor, given: torch.dtype) -> TensorMeta:
    """The layout and dtype in which the leaf keeps its gradient. With no `grad_dtype`, that is the `given` one."""
    meta = slice_meta(leaf)
    dtype = (leaf.grad_dtype if leaf.is_leaf else None) or given
    if dtype is meta.layout.dtype and not meta.layout.pending:
        return meta
    return meta.with_layout(meta.layout.reduced().with_dtype(dtype))


def slice_meta(leaf: ShardedTensor) -> TensorMeta:
    """The leaf's meta, split as its gradient is."""
    return split_meta(leaf._local.meta, leaf._gradient_axes) if leaf._gradient_axes else leaf._local.meta


def split_gradient(leaf: ShardedTensor, axes: tuple[int, ...]) -> None:
    """From now on, the leaf's gradient is split over `axes` too."""
    if leaf._gradient_axes != axes:
        grad, leaf._gradient_axes = read(leaf), axes
        if grad is not None and not _is_in_layout(leaf, grad):
            write(leaf, _in_layout(leaf, grad))


@functools.lru_cache(maxsize=4096)
def split_meta(meta: TensorMeta, axes: tuple[int, ...]) -> TensorMeta:
    return meta if meta.layout.pending else meta.with_layout(split_layout(meta.layout, axes))


@functools.lru_cache(maxsize=4096)
def split_layout(layout: Layout, axes: tuple[int, ...]) -> Layout:
    """`layout`, split over each of `axes` that it is replicated over, in the dimension that gives the smallest shards.

    An axis that would leave half of its ranks idle is passed over, as gathering would cost more than scattering saved.
    """
    grid = layout.mesh.shape
    for axis in axes:
        if axis in layout.replica_axes:
            cuts = layout.cuts
            splits = ((*cuts[:d], split_further(cut, axis, grid), *cuts[d + 1 :]) for d, cut in enumerate(cuts))
            best = min(map(layout.with_cuts, splits), key=lambda split: split.nbytes, default=layout)
            if best.nbytes * grid[axis] < 2 * layout.nbytes:
                layout = best
    return layout


def reduction_plan(term: Layout, target: TensorMeta) -> Plan:
    """The way of a gradient's term to `target`. A sum travels in the `reduce_dtype` of the parameter, if it has one."""
    role, dtype = target.traits.role, target.dtype
    if role and role.precision.reduce_dtype and term.pending and dtype.is_floating_point:
        dtype = role.precision.reduce_dtype
    return plan(term.with_dtype(dtype), target.layout.with_dtype(dtype))


def _in_dtype(term: LocalShards, dtype: torch.dtype) -> LocalShards:
    return term if term.meta.dtype is dtype else cast(term, dtype)


class _Bucket(NamedTuple):
    """Reductions that are under way together."""

    gradients: list[Gradient]
    wait: Callable[[], list[LocalShards]]
    nbytes: int
    group: Hashable


def must_wait(in_flight: Sequence[Any], nbytes: int, group: Hashable) -> bool:
    """Whether the oldest bucket under way has to arrive before one of `nbytes` leaves."""
    if not in_flight or (group is not None and in_flight[0].group == group):
        return False
    return nbytes + sum(bucket.nbytes for bucket in in_flight) > IN_FLIGHT_BYTES


class GradientReducer:
    """Reduces the gradients of one job. Every rank gives it the same terms in the same order, so they send alike."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._filling: dict[Hashable, list[Gradient]] = {}  # by mesh and device, the bucket that has not left
        self._filled_bytes = 0
        self._in_flight: collections.deque[_Bucket] = collections.deque()
        self._passes: set[int] = set()  # the backward passes that will end with `wait`

    def accumulate(self, leaf: ShardedTensor, term: LocalShards, group: Hashable = None) -> None:
        """Add `term` to the leaf's gradient. Its shards become the gradient's.

        The terms of one `group` are given one right after another, so none of them waits for another to arrive.
        """
        gradient, meta = leaf._gradient, gradient_meta(leaf, term.meta.layout.dtype)
        leaf._local.memory.trained = True
        with self._lock:
            if gradient.total is None and term.meta is meta and term.plain is None and term.write_through is None:
                gradient.total = wrap(term)
                return None
            term = _in_dtype(term, meta.dtype)
            if _has_same_shards(term.meta, meta) and term.plain is None:
                return gradient.add(term.alias(meta))
            route = plan(term.meta.layout, meta.layout)
            if not route.communicates:
                return gradient.add(move(term, route, meta))
            gradient.meta, tensor = meta, wrap(LocalShards(term.meta, term.shards).with_past_of(term))
            alike = [old for old in gradient.unreduced if old.sharding == tensor.sharding]
            if alike:
                alike[0].add_(tensor)
            else:
                gradient.unreduced.append(tensor)
            if not is_deferring():
                self._enqueue(gradient, group)
                self._wait_after_backward()

    def finish(self, gradient: Gradient) -> None:
        """Make `gradient.total` the whole gradient."""
        with self._lock:
            if gradient.unreduced and not gradient.queued:
                self._enqueue(gradient)
            self.wait()

    def wait(self) -> None:
        """Finish every reduction that is queued or under way."""
        with self._lock:
            self._passes.clear()
            self._send_filling()
            while self._in_flight:
                self._wait_for_oldest()

    def _wait_after_backward(self) -> None:
        number = _torch.backward_id()
        if number >= 0 and number not in self._passes:
            self._passes.add(number)
            _torch.after_backward(self.wait)

    def _enqueue(self, gradient: Gradient, group: Hashable = None) -> None:
        gradient.queued = True
        nbytes = gradient.unreduced[-1].sharding.nbytes
        if not shares_bucket(nbytes):
            return self._send([gradient], group)
        if not shares_bucket(nbytes, self._filled_bytes):
            self._send_filling(group)
        self._filling.setdefault((gradient.meta.layout.mesh, gradient.meta.device), []).append(gradient)
        self._filled_bytes += nbytes

    def _send_filling(self, group: Hashable = None) -> None:
        self._filled_bytes = 0
        while self._filling:
            self._send(self._filling.popitem()[1], group)

    def _send(self, gradients: list[Gradient], group: Hashable) -> None:
        owners, terms = [], []
        for gradient in gradients:
            owners += [gradient for _ in gradient.unreduced]
            terms += gradient.unreduced
            gradient.unreduced = []
        if not terms:
            return
        nbytes = sum(term.sharding.nbytes for term in terms)
        while must_wait(self._in_flight, nbytes, group):
            self._wait_for_oldest()
        for gradient in owners:
            gradient.queued = True
        wait = _reduce_gradients(terms, [owner.meta for owner in owners])
        self._in_flight.append(_Bucket(owners, wait, nbytes, group))

    def _wait_for_oldest(self) -> None:
        bucket = self._in_flight.popleft()
        for gradient, term in zip(bucket.gradients, bucket.wait(), strict=True):
            gradient.add(_in_dtype(term, gradient.meta.dtype))
            gradient.queued = any(gradient in other.gradients for other in self._in_flight) or any(
                gradient in waiting for waiting in self._filling.values()
            )


@primitive
def _reduce_gradients(terms: list[ShardedTensor], metas: list[TensorMeta]) -> Callable[[], list[LocalShards]]:
    jobs = []
    for term, meta in zip(terms, metas, strict=True):
        route = reduction_plan(term.sharding, meta)
        jobs.append((_in_dtype(term._local, route.src.dtype), route, meta.with_layout(route.dst)))
    return start(jobs)


def reducer_of(leaf: ShardedTensor) -> GradientReducer:
    return leaf._local.meta.transport.owned(GradientReducer)


@contextlib.contextmanager
def defer_gradients() -> Iterator[None]:
    """Backward passes in this block send no gradient of a parameter: they add up on each rank.

    The next backward pass outside it reduces the sum. So does reading `.grad`.
    """
    with deferring(True):
        yield


def deferring(on: bool) -> contextlib.AbstractContextManager:
    """A block inside `defer_gradients`, or outside it."""
    return _torch.in_thread_cell(_DEFERRING, on)


def is_deferring() -> bool:
    return bool(_torch.thread_cell(_DEFERRING)[0])


def has_gradient(tensor: torch.Tensor) -> bool:
    """Whether `.grad` is not None. Unlike reading it, this sends nothing."""
    gradient = getattr(tensor, "_gradient", None)
    if gradient is not None and (gradient.total is not None or gradient.queued or gradient.unreduced):
        return True
    with _torch.without_function_modes():
        return _pytorch_grad.__get__(tensor) is not None


def track(leaf: ShardedTensor) -> None:
    """From now on, the reducer handles this tensor's gradient, if it is a leaf that needs one."""
    if leaf.requires_grad and leaf.is_leaf:
        if leaf._gradient is None:
            with _torch.without_function_modes():
                leaf._gradient = Gradient(_pytorch_grad.__get__(leaf))
                _pytorch_grad.__set__(leaf, None)
        _torch.set_accumulate_hook(leaf, _collect)


def read(tensor: ShardedTensor) -> torch.Tensor | None:
    if observers.tracing():
        return observers.tracer().read_gradient(tensor)
    gradient = tensor._gradient
    if gradient is None:  # such as a tensor with `retain_grad`
        grad = _pytorch_grad.__get__(tensor)
        if grad is not None and not _is_in_layout(tensor, grad):
            grad = _in_layout(tensor, grad)
            _pytorch_grad.__set__(tensor, grad)
        return grad
    _collect(tensor)
    if gradient.queued or gradient.unreduced:
        reducer_of(tensor).finish(gradient)
    return gradient.total


def write(tensor: ShardedTensor, grad: torch.Tensor | None) -> None:
    if observers.REGISTRY.count and observers.tracing():
        return observers.tracer().write_gradient(tensor, grad)
    _pytorch_grad.__set__(tensor, grad)  # PyTorch checks its shape, dtype and device
    if grad is not None and not _is_in_layout(tensor, grad):
        grad = _in_layout(tensor, grad) if grad.requires_grad else _view_in_layout(tensor, grad)
    gradient = tensor._gradient
    if grad is not None:
        _pytorch_grad.__set__(tensor, grad if gradient is None else None)
    if gradient is not None and (gradient.queued or gradient.unreduced):
        tensor._gradient = Gradient(grad)  # whatever is under way ends in the old one
    elif gradient is not None:
        gradient.total = grad


def _collect(leaf: Any) -> None:
    """Move what autograd has put in PyTorch's slot to the leaf's `Gradient`."""
    grad, gradient = _pytorch_grad.__get__(leaf), leaf._gradient
    if grad is None or gradient is None:
        return
    _pytorch_grad.__set__(leaf, None)
    own = slice_meta(leaf)
    term: Any = getattr(grad, "_local", None)
    leaf._local.memory.trained = True
    is_current = term is not None and term.write_through is None and term.reduced is None
    if is_current and gradient.total is None and is_final(term.meta, own) and not grad.requires_grad:
        if term.meta.layout is not own.layout:
            grad._local = term.alias(own)
        gradient.total = grad  # what `accumulate` would do, without making another tensor
        return
    if grad.layout != torch.strided:
        grad = grad.to_dense()
    if grad.requires_grad:  # backward(create_graph=True): stay differentiable
        grad, before = _in_layout(leaf, grad), read(leaf)
        gradient.total = grad if before is None else before + grad
        return
    reducer_of(leaf).accumulate(leaf, current(local_of(grad, own)))


@functools.lru_cache(maxsize=1 << 13)
def is_final(term: TensorMeta, leaf: TensorMeta) -> bool:
    """Whether a term's shards can be the leaf's gradient as they are."""
    return _has_same_shards(term, leaf) and not leaf.layout.pending


@functools.lru_cache(maxsize=1 << 13)
def _has_same_shards(first: TensorMeta, second: TensorMeta) -> bool:
    """Whether they differ only in traits, or along mesh axes of size 1."""
    alike = [(m.of_whole, m.layout.mesh, m.transport) for m in (first, second)]
    return alike[0] == alike[1] and not plan(first.layout, second.layout).steps


def _is_in_layout(tensor: ShardedTensor, grad: torch.Tensor) -> bool:
    return isinstance(grad, ShardedTensor) and grad.sharding == gradient_meta(tensor, grad.dtype).layout


def _view_in_layout(tensor: ShardedTensor, grad: torch.Tensor) -> torch.Tensor:
    """A given gradient may be part of a larger buffer, so it stays in step with the one in the tensor's layout."""
    meta = gradient_meta(tensor, grad.dtype)
    given = current(local_of(grad.to_dense(), meta))
    return wrap(write_through_copy(given, plan(given.meta.layout, meta.layout)))


def _in_layout(tensor: ShardedTensor, grad: torch.Tensor) -> torch.Tensor:
    return redistribute(grad, gradient_meta(tensor, grad.dtype))
