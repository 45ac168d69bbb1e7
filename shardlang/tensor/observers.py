"""Observers of sharded programs: `record`, `strict`, the tracer and `jit` are all built on these hooks."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import torch

from shardlang import _torch
from shardlang.rules.traits import Phase

if TYPE_CHECKING:
    from shardlang.plans.steps import Plan
    from shardlang.rules.strategy import Strategy
    from shardlang.tensor.actions import Task
    from shardlang.tensor.local_shards import LocalShards, TensorMeta

Proceed: TypeAlias = Callable[[Any, tuple, dict], Any]


class Observer:
    """Override what you need. Ops that are made of other ops make `call` nest."""

    traces = False  # true if it is making a graph, to be run later
    forbids_moves = False
    phase: Phase | None = None  # that of the op that it is evaluating
    differentiated: Sequence[TensorMeta] = ()  # while it evaluates a backward op, the operands of its forward op

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: Proceed) -> Any:
        """Wraps an op on sharded tensors."""
        return proceed(op, args, kwargs)

    def chose(self, strategy: Strategy) -> None:
        """The current op runs by `strategy`."""

    def fell_back(self, op: Any) -> None:
        """`op` has no rule, and is about to gather its operands."""

    def moving(self, plan: Plan, explicit: bool) -> None:
        """A plan is about to run. It is `explicit` if the user asked for it."""

    def moved(self, plan: Plan, source: LocalShards, result: LocalShards, into: bool, borrow: bool) -> None:
        """A plan made `result`, or wrote `into` it."""

    def computed(
        self, task: Task, operands: Sequence[LocalShards], scalars: Sequence[Any], results: Sequence[LocalShards]
    ) -> None:
        """Each rank ran `task` on its shards."""

    def became_plain(self, local: LocalShards, tensor: Any) -> None:
        """In a run without data, `tensor` stands for the first of `local`'s shards."""

    def replayed(self, nodes: Sequence[Any]) -> None:
        """A jitted program is about to run. `nodes` are what `record` saw when it was planned."""

    def drew(self, key: int, *how: Any) -> None:
        """A random op took a key, with `draw_key(*how)`."""


class _Registry:
    """What the process knows of observers. Those of a block are kept by its thread."""

    def __init__(self) -> None:
        self.count = 0  # of open blocks on all threads: at 0, dispatch need not look for observers
        self.everywhere: tuple[Observer, ...] = ()
        self._lock = threading.Lock()

    def add(self, blocks: int, *everywhere: Observer) -> None:
        with self._lock:
            self.count += blocks
            self.everywhere += everywhere


REGISTRY = _Registry()
_NAME = "shardlang.observers"
_DIFFERENTIATIONS = "shardlang.differentiations"


def active() -> tuple[Observer, ...]:
    """Those of this thread, outermost first. Autograd's worker threads inherit them."""
    if not REGISTRY.count:
        return ()
    own = _torch.thread_cell(_NAME)[0]
    return REGISTRY.everywhere if own is None else own


@contextlib.contextmanager
def observing(*added: Observer, alone: bool = False) -> Iterator[None]:
    """Add observers for the block. With `alone`, hide those that are there."""
    cell = _torch.thread_cell(_NAME)
    before, cell[0] = cell[0], added if alone else (*active(), *added)
    REGISTRY.add(1)
    try:
        yield
    finally:
        REGISTRY.add(-1)
        cell[0] = before


def observe_forever(observer: Observer) -> None:
    REGISTRY.add(1, observer)


def through(proceed: Proceed, op: Any, args: tuple, kwargs: dict) -> Any:
    """`proceed(op, args, kwargs)`, inside every observer's `call`."""
    for observer in active():
        proceed = functools.partial(observer.call, proceed=proceed)
    return proceed(op, args, kwargs)


def evaluator() -> Observer | None:
    """The observer that runs traced or recorded ops again, if there is one. Autograd knows nothing of those."""
    return next((observer for observer in active() if observer.phase), None)


@attrs.frozen(eq=False)
class Differentiation:
    """A call of `torch.func.grad` or `vjp` whose function is running. Its ops see neither its graph nor its mode."""

    once: bool  # whether backward follows at once, and only once
    outer_grad: bool  # the grad mode around the call, which is the one that its ops see
    thread: int = attrs.Factory(threading.get_ident)
    notes: list[Any] = attrs.Factory(list)  # for `gradient_layouts`


def differentiations() -> tuple[Differentiation, ...]:
    """Those of this thread, outermost first."""
    return _torch.thread_cell(_DIFFERENTIATIONS)[0] or ()


def differentiating(*calls: Differentiation) -> contextlib.AbstractContextManager:
    """Make these the thread's `differentiations` for the block."""
    return _torch.in_thread_cell(_DIFFERENTIATIONS, calls)


def phase() -> Phase:
    if (observer := evaluator()) and observer.phase:
        return observer.phase
    node = _torch.backward_node()
    if node is None:
        if torch.is_grad_enabled() or _torch.in_custom_forward():
            return Phase.FORWARD
        return Phase.INFERENCE if all(call.outer_grad for call in differentiations()) else Phase.FORWARD
    if not torch.is_grad_enabled():
        return Phase.BACKWARD
    # With `create_graph`, backward's own ops have gradients too. A checkpoint differs from that by its hooks, or,
    # if it is reentrant, by being a custom function in a pass that does not keep the graph.
    reentrant = issubclass(_torch.function_of(node) or object, torch.autograd.Function) and not _torch.keeps_graph()
    return Phase.RECOMPUTE if reentrant or _torch.saving_is_hooked() else Phase.BACKWARD


def tracer() -> Any:
    """The observer that is making a graph, if there is one. It answers for every `.grad`."""
    return next((observer for observer in active() if observer.traces), None)


def tracing() -> bool:
    return bool(REGISTRY.count) and tracer() is not None
