"""Gathers that serve more than one op, and those that start before their op.

- An activation that a tensor-parallel layer gathers is kept for the next layers that read it, as q, k and v do.
- A weight that checkpointing gathers again is kept for its backward op, and a tied weight for its second use.
- Weights are gathered ahead of their use, in the order of the last step.

Every rank must send the same messages, so nothing here depends on when memory is freed.
"""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.plans.planner import plan
from shardlang.rules.traits import Phase
from shardlang.runtime.buckets import shares_bucket
from shardlang.tensor import history, observers
from shardlang.tensor.actions import Argument, LocalCall, Task, allocate, cast, compute, move, start
from shardlang.tensor.local_shards import LocalShards, Memory, TensorMeta, meta_of

MAX_AHEAD = 16  # weights
MAX_ORDER = 1 << 16  # gathers that are remembered of one pass


class _Request(NamedTuple):
    """A gather, told by its data: all views, transposes and casts that have the same data make equal requests."""

    memory: weakref.ref[Memory]  # a cast counts as the memory that it was made from
    cast_from: tuple[TensorMeta, int] | None  # the meta and offset of the tensor that was cast
    meta: TensorMeta  # with its dimensions in memory order
    offset: int
    target: Layout


@attrs.define(eq=False)
class _Copy:
    request: _Request
    writes: int
    local: LocalShards
    readers: list[Hashable]  # a reader that comes again is in a new step, and data may have changed unseen since


@attrs.define(eq=False)
class _Order:
    """The weights that one forward or backward pass gathered."""

    backward: bool
    requests: list[_Request] = attrs.Factory(list)
    reliable: bool = True  # false if the pass differed from the one before it


class _Prefetched(NamedTuple):
    request: _Request
    writes: int
    wait: Callable[[], LocalShards]


def note_cast(result: LocalShards, source: LocalShards) -> None:
    """Autocast casts a tensor anew for each op. This lets the casts share a gather."""
    result.memory.cast_of = source.memory, source.memory.writes(), (source.meta, source.offset)


def gather_activation(local: LocalShards, target: Layout, reader: LocalShards) -> LocalShards:
    """`local` in `target`, only to be read, for an op whose other operand is `reader`."""
    gathers = local.meta.transport.owned(_Gathers, target.mesh)
    with gathers.lock:
        return _in_memory_order(local, target, functools.partial(gathers.activation, weakref.ref(_source(reader)[0])))


def gather_weight(local: LocalShards, target: Layout, op: Hashable) -> LocalShards:
    """The weight `local` in `target`, only to be read by `op`."""
    gathers = local.meta.transport.owned(_Gathers, target.mesh)
    with gathers.lock:
        return _in_memory_order(local, target, functools.partial(gathers.weight, op))


def kept_weight(local: LocalShards) -> LocalShards:
    """The gathered copy of a weight that is kept for its next use; or else `local` itself."""
    memory, writes, cast_from = _source(local)
    copy: _Copy | None = memory.gathered
    there, order = _to_memory_order(local.meta)
    if copy is None or not local.meta.traits.role or copy.writes != writes:
        return local
    if copy.request != _Request(weakref.ref(memory), cast_from, there.metas[0], local.offset, copy.request.target):
        return local
    return _from_memory_order(copy.local, order)


def drop_activation(meta: TensorMeta) -> None:
    """Free the kept activation, as its block has ended."""
    meta.transport.owned(_Gathers, meta.layout.mesh).drop_activation()


class _Gathers:
    """What is kept and under way on one mesh. A kept copy belongs to its source's `Memory`, and is freed with it."""

    def __init__(self, mesh: Mesh) -> None:  # the mesh only tells them apart
        self.lock = threading.RLock()
        self._activation: weakref.ref[Memory] | None = None
        self._weights: list[weakref.ref[Memory]] = []
        self._order: _Order | None = None
        self._expected: list[_Request] = []  # the last pass's order, while this one follows it
        self._previous_was_reliable = False
        self._ahead: collections.deque[_Prefetched] = collections.deque()

    def activation(self, reader: Hashable, local: LocalShards, target: Layout) -> LocalShards:
        memory, writes, request = _describe(local, target)
        if (found := _kept(memory, request, writes, reader)) is None:
            self.drop_activation()
            found = _gather(local, target)
            memory.gathered, self._activation = _Copy(request, writes, found, [reader]), request.memory
        return found

    def drop_activation(self) -> None:
        with self.lock:
            _forget(self._activation)
            self._activation = None

    def weight(self, op: Hashable, local: LocalShards, target: Layout) -> LocalShards:
        (memory, writes, request), phase = _describe(local, target), observers.phase()
        found = _kept(memory, request, writes, (op, phase))
        memory.gathered = None  # a kept copy serves one more use
        if found is not None:
            return found
        if observers.tracing() or observers.evaluator() or not _can_prefetch(memory, request):
            found = _gather(local, target)
        else:
            found = self._gather_and_prefetch(
                local, memory, writes, request, phase in (Phase.RECOMPUTE, Phase.BACKWARD)
            )
        role = local.meta.traits.role
        if phase is Phase.RECOMPUTE or (phase is Phase.FORWARD and role and role.tied):
            memory.gathered = _Copy(request, writes, found, [(op, phase)])
            self._weights = [*filter(_has_copy, self._weights), request.memory]
        return found

    def _gather_and_prefetch(
        self, local: LocalShards, memory: Memory, writes: int, request: _Request, backward: bool
    ) -> LocalShards:
        order = self._order
        repeats = order is not None and memory.last_gather == (order, request)
        if order is None or order.backward != backward or repeats or len(order.requests) >= MAX_ORDER:
            order = self._begin(memory, backward)
        place = len(order.requests)
        order.requests.append(request)
        memory.last_gather = order, request
        early = self._ahead[0] if self._ahead else None
        deviates = place < len(self._expected) and self._expected[place] != request
        if deviates or (early and early.writes != writes):
            order.reliable, early = False, None
            self._drop_prefetched()
        wait = self._ahead.popleft().wait if early else _start([(local, request.target)])[0]
        if not self._ahead and order.reliable and self._previous_was_reliable:
            self._prefetch(self._expected[place + 1 : place + 1 + MAX_AHEAD])
        return wait()

    def _begin(self, first: Memory, backward: bool) -> _Order:
        """A pass is known by its first weight."""
        self._drop_prefetched()
        first.orders = first.orders or {}
        previous = first.orders.get(backward) or _Order(backward)
        self._expected, self._previous_was_reliable = previous.requests, previous.reliable
        self._order = first.orders[backward] = _Order(backward)
        if backward:
            _torch.after_backward(self._end_backward)
        return self._order

    def _prefetch(self, requests: list[_Request]) -> None:
        """Start the small weights that come next as one bucket, and then the first weight that does not fit it."""
        count = filled = 0
        while count < len(requests) and shares_bucket(requests[count].target.nbytes, filled):
            filled += requests[count].target.nbytes
            count += 1
        for bucket in (requests[:count], requests[count : count + 1]):
            sources = [_remade(request) for request in bucket]
            # They travel with no past, which a rank that has freed the weight could not know.
            jobs = [(LocalShards(s.meta, s.shards), r.target) for (s, _), r in zip(sources, bucket, strict=True)]
            waits = _start(jobs) if jobs else []
            self._ahead.extend(map(_Prefetched, bucket, (writes for _, writes in sources), waits))

    def _drop_prefetched(self) -> None:
        while self._ahead:
            self._ahead.popleft().wait()

    def _end_backward(self) -> None:
        with self.lock:
            self._drop_prefetched()
            self.drop_activation()
            for memory in self._weights:
                _forget(memory)
            self._order, self._weights = None, []


def _source(local: LocalShards) -> tuple[Memory, int, tuple[TensorMeta, int] | None]:
    memory, writes = local.memory, local.memory.writes()
    return memory.cast_of if memory.cast_of and not writes else (memory, writes, None)


def _describe(local: LocalShards, target: Layout) -> tuple[Memory, int, _Request]:
    memory, writes, cast_from = _source(local)
    return memory, writes, _Request(weakref.ref(memory), cast_from, local.meta, local.offset, target)


def _kept(memory: Memory, request: _Request, writes: int, reader: Hashable) -> LocalShards | None:
    copy: _Copy | None = memory.gathered
    if copy is None or (copy.request, copy.writes) != (request, writes) or reader in copy.readers:
        return None
    copy.readers.append(reader)
    return copy.local


def _has_copy(memory: weakref.ref[Memory]) -> bool:
    return getattr(memory(), "gathered", None) is not None


def _forget(reference: weakref.ref[Memory] | None) -> None:
    if reference is not None and (memory := reference()) is not None:
        memory.gathered = None


def _gather(local: LocalShards, target: Layout) -> LocalShards:
    return move(local, plan(local.meta.layout, target), borrow=True)


def _start(jobs: list[tuple[LocalShards, Layout]]) -> list[Callable[[], LocalShards]]:
    """Start gathers as one bucket. Observers hear of each when it is waited for, by the op that it is for."""
    plans = [plan(local.meta.layout, target) for local, target in jobs]
    moves = [(local, route, local.meta.with_layout(route.dst)) for (local, _), route in zip(jobs, plans, strict=True)]
    results = functools.cache(start(moves, borrow=True, early=True))

    def wait(i: int) -> LocalShards:
        for observer in observers.active():
            observer.moving(plans[i], False)
        return results()[i]

    return [functools.partial(wait, i) for i in range(len(jobs))]


def _can_prefetch(memory: Memory, request: _Request) -> bool:
    """Whether the request is for a whole weight, so that it can be made again from the weight's shards."""
    if memory.owner is None or request.offset or request.cast_from not in (None, (memory.owner[0], 0)):
        return False
    own, asked = _to_memory_order(memory.owner[0])[0].metas[0], request.meta
    return (own.layout.cuts, own.stride) == (asked.layout.cuts, asked.stride) and not own.layout.pending


def _remade(request: _Request) -> tuple[LocalShards, int]:
    """The tensor to gather, and its writes so far. A weight that is gone here may live on at another rank."""
    memory = request.memory()
    if memory is None or memory.owner is None:
        return allocate(request.meta), -1
    with observers.observing(alone=True):
        local = LocalShards(*memory.owner, memory)
        local = cast(local, request.meta.dtype) if request.cast_from else local
        return _viewed(local, _to_memory_order(local.meta)[0]), memory.writes()


def _in_memory_order(
    local: LocalShards, target: Layout, gather: Callable[[LocalShards, Layout], LocalShards]
) -> LocalShards:
    """Gather with the dimensions in the order of their strides, which also spares packing a transpose."""
    there, order = _to_memory_order(local.meta)
    return _from_memory_order(gather(_viewed(local, there), _reordered(target, order)).with_past_of(local), order)


def _from_memory_order(local: LocalShards, order: tuple[int, ...]) -> LocalShards:
    return _viewed(local, _permuting(local.meta, tuple(map(order.index, range(len(order))))))


def _viewed(local: LocalShards, task: Task) -> LocalShards:
    return local if task.metas[0] is local.meta else compute(task, [local])[0]


@functools.lru_cache(maxsize=4096)
def _to_memory_order(meta: TensorMeta) -> tuple[Task, tuple[int, ...]]:
    order = tuple(sorted(range(meta.ndim), key=lambda dim: -meta.stride[dim]))
    return _permuting(meta, order), order


@functools.lru_cache(maxsize=4096)
def _reordered(layout: Layout, order: tuple[int, ...]) -> Layout:
    return layout.with_cuts(layout.cuts[dim] for dim in order)


@functools.lru_cache(maxsize=4096)
def _permuting(meta: TensorMeta, order: tuple[int, ...]) -> Task:
    stride = tuple(meta.stride[dim] for dim in order)
    result = meta_of(_reordered(meta.layout, order), stride, meta.device, meta.transport, meta.traits)
    call = LocalCall(torch.ops.aten.permute.default, (Argument(0), order))
    return Task("permute", lambda _: call, (result,), offsets=(0,), seed=history.SAME_VALUE)  # as each is undone
