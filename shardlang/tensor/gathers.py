"""Gathers that serve more than one op, and those that start before their op.

- An activation that a tensor-parallel layer gathers is kept for the next layers that read it, as q, k and v do.
- A weight that checkpointing gathers again is kept for its backward op, and a tied weight for its second use.
- Weights are gathered ahead of their use, in the order of the last step.

Every rank must send the same messages, so nothing here depends on when memory is freed.
"""

from __future__ import annotations

import collections
import functools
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
from shardlang.runtime.transport import Transport
from shardlang.tensor import watch
from shardlang.tensor.actions import cast, compute, move, start
from shardlang.tensor.factories import allocate
from shardlang.tensor.held import Clock, Form, Held, form_of
from shardlang.tensor.task import LocalCall, Slot, Task

LARGE_BYTES = 1 << 20  # prefetching runs ahead to the next weight of this size; smaller ones share a message
MAX_AHEAD = 16  # weights
MAX_ORDER = 1 << 16  # gathers that are remembered of one pass


class _Request(NamedTuple):
    """A gather, told by its data: all views, transposes and casts that have the same data make equal requests."""

    memory: weakref.ref[Clock]  # a cast counts as the memory that it was made from
    cast_from: tuple[Form, int] | None  # the form and offset of the tensor that was cast
    form: Form  # with its dimensions in memory order
    offset: int
    target: Layout


@attrs.define(eq=False)
class _Copy:
    request: _Request
    writes: int
    held: Held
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
    wait: Callable[[], Held]


def note_cast(result: Held, source: Held) -> None:
    """Autocast casts a tensor anew for each op. This lets the casts share a gather."""
    result.clock.cast_of = source.clock, source.clock.writes(), (source.form, source.offset)


def gather_activation(held: Held, target: Layout, reader: Held) -> Held:
    """`held` in `target`, only to be read, for an op whose other operand is `reader`."""
    gathers = _gathers(target.mesh, held.form.transport)
    return _in_memory_order(held, target, functools.partial(gathers.activation, weakref.ref(_source(reader)[0])))


def gather_weight(held: Held, target: Layout, op: Hashable) -> Held:
    gathers = _gathers(target.mesh, held.form.transport)
    return _in_memory_order(held, target, functools.partial(gathers.weight, op))


def kept_weight(held: Held) -> Held:
    """The gathered copy of a weight that is kept for its next use; or else `held` itself."""
    memory, writes, cast_from = _source(held)
    copy: _Copy | None = memory.gathered
    there, order = _to_memory_order(held.form)
    if copy is None or not held.form.traits.role or copy.writes != writes:
        return held
    if copy.request != _Request(weakref.ref(memory), cast_from, there.forms[0], held.offset, copy.request.target):
        return held
    return _from_memory_order(copy.held, order)


def drop_activation(form: Form) -> None:
    """Free the kept activation, as its block has ended."""
    _gathers(form.layout.mesh, form.transport).drop_activation()


class _Gathers:
    """What is kept and under way on one mesh. A kept copy belongs to its source's clock, and is freed with it."""

    def __init__(self) -> None:
        self._activation: weakref.ref[Clock] | None = None
        self._weights: list[weakref.ref[Clock]] = []
        self._order: _Order | None = None
        self._expected: list[_Request] = []  # the last pass's order, while this one follows it
        self._previous_was_reliable = False
        self._ahead: collections.deque[_Prefetched] = collections.deque()

    def activation(self, reader: Hashable, held: Held, target: Layout) -> Held:
        memory, writes, request = _describe(held, target)
        if (found := _kept(memory, request, writes, reader)) is None:
            self.drop_activation()
            found = _gather(held, target)
            memory.gathered, self._activation = _Copy(request, writes, found, [reader]), request.memory
        return found

    def drop_activation(self) -> None:
        _forget(self._activation)
        self._activation = None

    def weight(self, op: Hashable, held: Held, target: Layout) -> Held:
        (memory, writes, request), phase = _describe(held, target), watch.phase()
        found, memory.gathered = _kept(memory, request, writes, (op, phase)), None
        if found is not None:
            return found
        if watch.tracing() or watch.replayer() or not _can_prefetch(memory, request):
            found = _gather(held, target)
        else:
            found = self._in_order(held, memory, writes, request, phase in (Phase.RECOMPUTE, Phase.BACKWARD))
        role = held.form.traits.role
        if phase is Phase.RECOMPUTE or (phase is Phase.FORWARD and role and role.tied):
            memory.gathered = _Copy(request, writes, found, [(op, phase)])
            self._weights = [*filter(_has_copy, self._weights), request.memory]
        return found

    def _in_order(self, held: Held, memory: Clock, writes: int, request: _Request, backward: bool) -> Held:
        order = self._order
        repeats = order is not None and memory.last_gather == (order, request)
        if order is None or order.backward != backward or repeats or len(order.requests) >= MAX_ORDER:
            order = self._begin(memory, backward)
        place = len(order.requests)
        order.requests.append(request)
        memory.last_gather = order, request
        early = self._ahead[0] if self._ahead else None
        if self._expected[place : place + 1] not in ([], [request]) or (early and early.writes != writes):
            order.reliable, early = False, None
            self._drop_prefetched()
        wait = self._ahead.popleft().wait if early else _start([(held, request.target)])[0]
        if not self._ahead and order.reliable and self._previous_was_reliable:
            self._prefetch(self._expected[place + 1 : place + 1 + MAX_AHEAD])
        return wait()

    def _begin(self, first: Clock, backward: bool) -> _Order:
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
        count = next((i for i, r in enumerate(requests) if r.target.nbytes >= LARGE_BYTES), len(requests))
        for bucket in (requests[:count], requests[count : count + 1]):
            sources = [_remade(request) for request in bucket]
            waits = _start([(held, r.target) for (held, _), r in zip(sources, bucket, strict=True)]) if bucket else []
            self._ahead.extend(map(_Prefetched, bucket, (writes for _, writes in sources), waits))

    def _drop_prefetched(self) -> None:
        while self._ahead:
            self._ahead.popleft().wait()

    def _end_backward(self) -> None:
        self._drop_prefetched()
        self.drop_activation()
        for memory in self._weights:
            _forget(memory)
        self._order, self._weights = None, []


@functools.cache
def _gathers(mesh: Mesh, transport: Transport) -> _Gathers:
    return _Gathers()


def _source(held: Held) -> tuple[Clock, int, tuple[Form, int] | None]:
    clock, writes = held.clock, held.clock.writes()
    return clock.cast_of if clock.cast_of and not writes else (clock, writes, None)


def _describe(held: Held, target: Layout) -> tuple[Clock, int, _Request]:
    memory, writes, cast_from = _source(held)
    return memory, writes, _Request(weakref.ref(memory), cast_from, held.form, held.offset, target)


def _kept(memory: Clock, request: _Request, writes: int, reader: Hashable) -> Held | None:
    copy: _Copy | None = memory.gathered
    if copy is None or (copy.request, copy.writes) != (request, writes) or reader in copy.readers:
        return None
    copy.readers.append(reader)
    return copy.held


def _has_copy(memory: weakref.ref[Clock]) -> bool:
    return getattr(memory(), "gathered", None) is not None


def _forget(memory: weakref.ref[Clock] | None) -> None:
    if memory is not None and (clock := memory()) is not None:
        clock.gathered = None


def _gather(held: Held, target: Layout) -> Held:
    return move(held, plan(held.form.layout, target), borrow=True)


def _start(jobs: list[tuple[Held, Layout]]) -> list[Callable[[], Held]]:
    """Start gathers as one bucket. Observers hear of each when it is waited for, by the op that it is for."""
    plans = [plan(held.form.layout, target) for held, target in jobs]
    moves = [(held, route, held.form.with_layout(route.dst)) for (held, _), route in zip(jobs, plans, strict=True)]
    results = functools.cache(start(moves, borrow=True, early=True))

    def wait(i: int) -> Held:
        for observer in watch.observers():
            observer.moving(plans[i], False)
        return results()[i]

    return [functools.partial(wait, i) for i in range(len(jobs))]


def _can_prefetch(memory: Clock, request: _Request) -> bool:
    """Whether the request is for a whole weight, so that it can be made again from the weight's shards."""
    if memory.owner is None or request.offset or request.cast_from not in (None, (memory.owner[0], 0)):
        return False
    own, asked = _to_memory_order(memory.owner[0])[0].forms[0], request.form
    return (own.layout.cuts, own.stride) == (asked.layout.cuts, asked.stride) and not own.layout.pending


def _remade(request: _Request) -> tuple[Held, int]:
    """The tensor to gather, and its writes so far. A weight that is gone here may live on at another rank."""
    memory = request.memory()
    if memory is None or memory.owner is None:
        return allocate(request.form), -1
    with watch.watching(alone=True):
        held = Held(*memory.owner, memory)
        held = cast(held, request.form.dtype) if request.cast_from else held
        return _viewed(held, _to_memory_order(held.form)[0]), memory.writes()


def _in_memory_order(held: Held, target: Layout, gather: Callable[[Held, Layout], Held]) -> Held:
    """Gather with the dimensions in the order of their strides, which also spares packing a transpose."""
    there, order = _to_memory_order(held.form)
    return _from_memory_order(gather(_viewed(held, there), _reordered(target, order)), order)


def _from_memory_order(held: Held, order: tuple[int, ...]) -> Held:
    return _viewed(held, _permuting(held.form, tuple(map(order.index, range(len(order))))))


def _viewed(held: Held, task: Task) -> Held:
    return held if task.forms[0] is held.form else compute(task, [held])[0]


@functools.lru_cache(maxsize=4096)
def _to_memory_order(form: Form) -> tuple[Task, tuple[int, ...]]:
    order = tuple(sorted(range(form.ndim), key=lambda dim: -form.stride[dim]))
    return _permuting(form, order), order


@functools.lru_cache(maxsize=4096)
def _reordered(layout: Layout, order: tuple[int, ...]) -> Layout:
    return layout.with_cuts(layout.cuts[dim] for dim in order)


@functools.lru_cache(maxsize=4096)
def _permuting(form: Form, order: tuple[int, ...]) -> Task:
    stride = tuple(form.stride[dim] for dim in order)
    result = form_of(_reordered(form.layout, order), stride, form.device, form.transport, form.traits)
    return Task(
        "permute", lambda _: LocalCall(torch.ops.aten.permute.default, (Slot(0), order)), (result,), offsets=(0,)
    )
