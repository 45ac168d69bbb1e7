"""`jit`: the callable, and its cache of compiled functions."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from shardlang import _torch
from shardlang.core.errors import EagerOnlyError, FallbackWarning, ShardingError
from shardlang.core.text import read_bytes
from shardlang.graph.evaluator import without_collection
from shardlang.jit import trees
from shardlang.jit.aliases import share_memory
from shardlang.jit.captures import Guards
from shardlang.jit.lowering import Constraints
from shardlang.jit.running import Compiled, guard_of
from shardlang.jit.simplify import simplify
from shardlang.jit.tracing import Trace, trace
from shardlang.rules.table import TABLE
from shardlang.runtime.devices import autocast_kinds
from shardlang.runtime.environment import check_everything
from shardlang.runtime.transport import NO_DATA
from shardlang.spmd.op import NeedsExampleError
from shardlang.spmd.tracing import with_examples
from shardlang.tensor import observers
from shardlang.tensor.wrappers import innermost

MAX_CACHED = 32


def jit(fn: Callable[..., Any], *, compile: bool | str = False, memory: float | str | None = None) -> Jitted:
    """The same function or module, planned whole and run without dispatch. Differentiable.

    With `compile`, the local compute goes to `torch.compile`; a string names its backend.
    `memory` is a rank's budget for a training step, such as `"50GiB"`, which is met by recomputing activations.
    """
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not {type(fn).__name__}")
    constraints = Constraints(memory=None if memory is None else read_bytes(memory))
    return Jitted(fn, compile, lambda trace: constraints)


class _Entry(NamedTuple):
    """A compiled function, and when it may run. Without one, the function itself runs."""

    key: Any  # the arguments but for their tensors, and the modes
    assumed: Any  # of the tensors
    guards: Guards | None
    compiled: Compiled | None


class Jitted:
    """Printed, it gives the programs of its latest call. Its other attributes are the function's or module's."""

    def __init__(
        self,
        fn: Callable[..., Any],
        compile: bool | str = False,
        constrain: Callable[[Trace], Constraints] = lambda trace: Constraints(),
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        backend = "inductor" if compile is True else compile
        self._fn, self._constrain = fn, constrain
        self._compiler = functools.partial(torch.compile, backend=backend, dynamic=False) if backend else None
        self._cache: tuple[_Entry, ...] = ()  # the latest first
        self._latest: Compiled | None = None
        self._examples: dict[Any, Any] = {}  # what the per-shard functions that need data have returned
        self.traces = 0  # how often it has compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given, skeleton = trees.flatten((args, kwargs))
        if observers.tracing() or any(getattr(guard_of(t), "transport", None) is NO_DATA for t in given):
            return self._fn(*args, **kwargs)
        transformed = _torch.in_transform()
        if transformed and (reason := _obstacle_in_transform(given)):
            return self._eagerly(reason, args, kwargs)
        if _torch.in_forward_mode():
            return self._eagerly("forward-mode differentiation is on", args, kwargs)
        key = (skeleton, _modes(), transformed)
        found = self._find(given, key)
        if found and found[0] and check_everything():
            self._check_against_a_new_trace(found[0].trace, args, kwargs)
        try:
            compiled, inputs = found or self._compile(given, key, args, kwargs)
        except NeedsExampleError as error:
            return self._as_example(error.args[0], given, key, args, kwargs)
        if compiled is None:
            return self._fn(*args, **kwargs)
        if transformed and (reason := _obstacle_in_transform([inputs[i] for i in compiled.trace.trained], compiled)):
            return self._eagerly(reason, args, kwargs)
        if compiled.written and share_memory(inputs, compiled.written):
            return self._eagerly("it writes to an input that shares memory with another", args, kwargs)
        try:
            self._latest, tensors = compiled, compiled(inputs)
        except EagerOnlyError as error:  # from an opaque step, which has found that the program does not fit the data
            self._remember(_Entry(key, _inputs(given, ())[1], None, None))
            if compiled.written:
                raise ShardingError(f"{error}, and it may have written to its inputs: call it without jit") from error
            return self._eagerly(error.args[0], args, kwargs)
        result, values = trees.unflatten(compiled.trace.skeleton, [tensors[i] for i in compiled.trace.places])
        for (home, name), value in zip(compiled.trace.assigned, values, strict=True):
            home[name] = value
        return result

    def _as_example(self, reason: str, given: list[torch.Tensor], key: Any, args: tuple, kwargs: dict) -> Any:
        """Run the function itself, so that the next trace knows what its opaque steps return."""
        known = len(self._examples)
        with with_examples(self._examples):
            result = self._fn(*args, **kwargs)
        if len(self._examples) == known:
            _warn_of_eager(reason)
            self._remember(_Entry(key, _inputs(given, ())[1], None, None))
        return result

    def _find(self, given: list[torch.Tensor], key: Any) -> tuple[Compiled | None, list[torch.Tensor]] | None:
        for entry in self._cache:
            captured = None if entry.key != key else entry.guards.tensors() if entry.guards else []
            if captured is not None:
                inputs, found = _inputs(given + captured, entry.compiled.trace.fixed if entry.compiled else ())
                if found == entry.assumed:
                    if entry is not self._cache[0]:
                        self._remember(entry)
                    return entry.compiled, inputs
        return None

    def _remember(self, entry: _Entry) -> None:
        self._cache = (entry, *(other for other in self._cache if other is not entry))[:MAX_CACHED]

    @without_collection()
    def _compile(self, given: list[torch.Tensor], key: Any, args: tuple, kwargs: dict) -> tuple[Compiled | None, list]:
        try:
            hash(tuple(trees.constants(key[0])))
        except TypeError as error:
            raise ShardingError(f"jit takes tensors and constants, and got an {error}: make it a tensor") from None
        try:
            traced, reusable = self._trace(args, kwargs)
        except NeedsExampleError:
            raise
        except EagerOnlyError as error:
            _warn_of_eager(error.args[0])
            self._remember(_Entry(key, _inputs(given, ())[1], None, None))
            return None, given
        with _torch.outside_transforms():
            compiled = Compiled(traced, self._constrain(traced), self._compiler)
        inputs, assumed = _inputs(given + [place.before for place in traced.captures.tensors], traced.fixed)
        if reusable:
            self._remember(_Entry(key, assumed, traced.captures.guards(), compiled))
        traced.captures.release()
        self.traces += 1
        if self.traces == MAX_CACHED:
            advice = "Pad inputs to a few shapes, and pass numbers that change as tensors."
            warnings.warn(f"jit has traced this function {MAX_CACHED} times. {advice}", stacklevel=4)
        return compiled, inputs

    def _trace(self, args: tuple, kwargs: dict) -> tuple[Trace, bool]:
        """The trace, and whether it will do for later calls.

        If the function changed Python's state, a second trace shows whether that changes what it computes.
        """
        first = self._trace_once(args, kwargs)
        if not first.captures.has_effects:
            return first, True
        try:
            second = self._trace_once(args, kwargs)
        except ShardingError:  # as when it reads a tensor that it kept. A call that needs a new trace will say so.
            return first, True
        second.captures.undo_effects()
        if second.first_difference(first):
            return first, False
        for place in second.captures.changed:
            if isinstance(place.before, int | float) and isinstance(place.home, dict) and "training" in place.home:
                text = f"under jit, a module's forward changes {place.key} only while it is traced: make it a buffer"
                warnings.warn(text, stacklevel=5)
        return second, True

    def _trace_once(self, args: tuple, kwargs: dict) -> Trace:
        with with_examples(self._examples):
            return simplify(trace(self._fn, args, kwargs))

    def _check_against_a_new_trace(self, in_use: Trace, args: tuple, kwargs: dict) -> None:
        if difference := self._trace_once(args, kwargs).first_difference(in_use):
            raise ShardingError(
                f"jit's program is stale: the function now runs {difference}\n"
                "  It depends on something that jit does not follow: pass that as an argument."
            )

    def _eagerly(self, reason: str, args: tuple, kwargs: dict) -> Any:
        _warn_of_eager(reason)
        return self._fn(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fn, name)

    def __repr__(self) -> str:
        title = f"jit({getattr(self._fn, '__name__', type(self._fn).__name__)})"
        if self._latest is None:
            return f"{title}, with no program yet"
        stages = [("forward", self._latest.forward), *(("backward", s) for s, _ in self._latest.backwards.values())]
        return "\n".join([title, *(f"{name}:\n{stage.program}".replace("\n", "\n  ") for name, stage in stages)])


def _obstacle_in_transform(inputs: list[torch.Tensor], compiled: Compiled | None = None) -> str | None:
    """A program has one backward pass, and no rule for batches or tangents. That is all that a lone `grad` needs."""
    calls = observers.differentiations()
    if _torch.transforms() != ["grad"] or not calls or not calls[-1].once:
        return "it is inside a transform other than one torch.func.grad: jit the transformed function instead"
    if calls[-1].outer_grad and any(innermost(tensor).requires_grad for tensor in inputs):
        return "autograd may differentiate the result of torch.func.grad: detach the inputs, or use torch.no_grad()"
    return "it writes to an input inside torch.func.grad" if compiled and compiled.written else None


def _warn_of_eager(reason: str) -> None:
    text = f"jit runs this call op by op, because {reason}. The result is right, but slower."
    warnings.warn(text, FallbackWarning, stacklevel=4)


def _modes() -> tuple:
    casts = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in autocast_kinds()]
    return torch.is_grad_enabled(), torch.get_default_dtype(), casts, TABLE.revision, _torch.global_module_hooks()


def _inputs(tensors: list[torch.Tensor], fixed: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
    """The distinct tensors, and all that a program assumes of them, down to which are the same tensor."""
    ids = list(map(id, tensors))
    distinct = dict(zip(ids, tensors, strict=True))
    places = None
    if len(distinct) < len(ids):
        places = list(map({key: place for place, key in enumerate(distinct)}.get, ids))
    inputs = [*distinct.values(), *fixed]
    return inputs, (list(map(guard_of, inputs)), [tensor.requires_grad for tensor in inputs], places)
