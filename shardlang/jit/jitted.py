"""`jit`: the callable, and its cache of compiled functions."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from shardlang import _torch
from shardlang.core.errors import EagerOnlyError, FallbackWarning, ShardingError
from shardlang.core.text import read_bytes
from shardlang.graph.evaluator import without_collection
from shardlang.jit import trees
from shardlang.jit.admission import Admission
from shardlang.jit.aliases import share_memory
from shardlang.jit.captures import Guards
from shardlang.jit.compiler import compiler_for
from shardlang.jit.counters import ArgumentCounters, counter_read, for_any_counts
from shardlang.jit.holders import changes_a_shared_holder, holders_in
from shardlang.jit.lowering import Constraints
from shardlang.jit.running import Compiled, guard_of
from shardlang.jit.simplify import simplify
from shardlang.jit.step_tracing import NotAStepError, trace_step
from shardlang.jit.steps import CompiledStep, Segment, Step
from shardlang.jit.traces import Trace, first_difference
from shardlang.jit.tracing import TrainingStepError, trace
from shardlang.rules.table import TABLE
from shardlang.runtime.devices import autocast_kinds
from shardlang.runtime.environment import check_everything
from shardlang.runtime.transport import NO_DATA
from shardlang.spmd.op import NeedsExampleError
from shardlang.spmd.tracing import with_examples
from shardlang.tensor import observers
from shardlang.tensor.wrappers import innermost

MAX_CACHED = 32
Runnable: TypeAlias = Compiled | CompiledStep


def jit(
    fn: Callable[..., Any],
    *,
    compile: bool | str = False,
    cuda_graph: bool = False,
    memory: float | str | None = None,
) -> Jitted:
    """The same function or module, planned whole and run without dispatch. Differentiable.

    It may be a whole training step, with `backward()` and the optimizer inside.
    With `compile`, the local compute goes to `torch.compile`; a string names its backend.
    With `cuda_graph`, the local compute on a GPU is replayed from CUDA graphs.
    `memory` is a rank's budget for a training step, such as `"50GiB"`, which is met by recomputing activations.
    """
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not {type(fn).__name__}")
    constraints = Constraints(memory=None if memory is None else read_bytes(memory))
    return Jitted(fn, compile, None if memory is None else lambda trace: constraints, cuda_graph)


class _Entry(NamedTuple):
    """A compiled function, and when it may run. Without one, the function itself runs."""

    key: Any  # the arguments but for their tensors, and the modes
    assumed: Any  # of the tensors
    guards: Guards | None
    compiled: Runnable | None
    returns_holders: bool = False  # whether it returns or changes a list, a dict or an object that it is given
    counters: ArgumentCounters | None = None


class Jitted:
    """Printed, it gives the programs of its latest call. Its other attributes are the function's or module's."""

    def __init__(
        self,
        fn: Callable[..., Any],
        compile: bool | str = False,
        constrain: Callable[[Trace], Constraints] | None = None,
        cuda_graph: bool = False,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._constrain = fn, constrain or (lambda trace: Constraints())
        self._compiler = compiler_for(compile, cuda_graph)
        # Op by op, a call would not keep to a budget or to chosen layouts.
        self._admission = Admission() if constrain is None else None
        self._is_step = False
        self._cache: tuple[_Entry, ...] = ()  # the latest first
        self._latest: Runnable | None = None
        self._examples: dict[Any, Any] = {}  # what the per-shard functions that need data have returned
        self.traces = 0  # how often it has compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given, skeleton = trees.flatten_call(args, kwargs)
        if observers.tracing() or any(getattr(guard_of(t), "transport", None) is NO_DATA for t in given):
            return self._fn(*args, **kwargs)
        transformed = _torch.in_transform()
        if transformed and (reason := _obstacle_in_transform(given)):
            return self._eagerly(reason, args, kwargs)
        if _torch.in_forward_mode():
            return self._eagerly("forward-mode differentiation is on", args, kwargs)
        key = (skeleton, current_modes(), transformed)
        found = self._find(given, key, (args, kwargs))
        if found is None and self._admission and not self._admission.admits(skeleton, given):
            return self._fn(*args, **kwargs)
        if found and found[0].compiled and not found[0].counters and check_everything():
            self._check_against_a_new_trace(found[0].compiled.trace, args, kwargs)
        try:
            entry, inputs = found or self._compile(given, key, args, kwargs)
        except NeedsExampleError as error:
            return self._as_example(error.args[0], given, key, args, kwargs)
        if (compiled := entry.compiled) is None:
            return self._fn(*args, **kwargs)
        holders = holders_in((args, kwargs)) if entry.returns_holders else ()
        if reason := _obstacle(compiled, inputs, holders, transformed):
            return self._eagerly(reason, args, kwargs)
        try:
            self._latest, tensors = compiled, compiled(inputs)
        except EagerOnlyError as error:  # from an opaque step, which has found that the program does not fit the data
            self._give_up(given, key)
            if compiled.written:
                raise ShardingError(f"{error}, and it may have written to its inputs: call it without jit") from error
            return self._eagerly(error.args[0], args, kwargs)
        traced = compiled.trace
        result, values, changes = trees.unflatten(traced.skeleton, [tensors[i] for i in traced.places], holders)
        for (home, name), value in zip(traced.assigned, values, strict=True):
            home[name] = value
        for change in entry.counters.resolved(changes, holders) if entry.counters else changes:
            change.apply()
        return result

    def _as_example(self, reason: str, given: list[torch.Tensor], key: Any, args: tuple, kwargs: dict) -> Any:
        """Run the function itself, so that the next trace knows what its opaque steps return."""
        known = len(self._examples)
        with with_examples(self._examples):
            result = self._fn(*args, **kwargs)
        if len(self._examples) == known:
            _warn_of_eager(reason)
            self._give_up(given, key)
        return result

    def _find(self, given: list[torch.Tensor], key: Any, arguments: Any) -> tuple[_Entry, list[torch.Tensor]] | None:
        for entry in self._cache:
            captured = None if entry.key != key else entry.guards.tensors() if entry.guards else []
            if captured is not None and (entry.counters is None or entry.counters.hold(holders_in(arguments))):
                inputs, found = _inputs(given + captured, entry.compiled.trace.fixed if entry.compiled else ())
                if found == entry.assumed and (entry.compiled is None or entry.compiled.accepts(inputs)):
                    if entry is not self._cache[0]:
                        self._remember(entry)
                    return entry, inputs
        return None

    def _remember(self, entry: _Entry) -> None:
        self._cache = (entry, *(other for other in self._cache if other is not entry))[:MAX_CACHED]

    def _give_up(self, given: list[torch.Tensor], key: Any) -> _Entry:
        """From now on, such a call runs the function itself."""
        self._remember(entry := _Entry(key, _inputs(given, ())[1], None, None))
        return entry

    @without_collection()
    def _compile(self, given: list[torch.Tensor], key: Any, args: tuple, kwargs: dict) -> tuple[_Entry, list]:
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
            return self._give_up(given, key), given
        traced, counters = for_any_counts(traced, args, kwargs, self._trace_once)
        key = key if counters is None else (counters.skeleton, *key[1:])
        compiled: Runnable
        if isinstance(traced, Step):
            compiled = CompiledStep(traced, self._compile_segment)
        else:
            with _torch.outside_transforms():
                compiled = Compiled(traced, self._constrain(traced), self._compiler)
        inputs, assumed = _inputs(given + [place.before for place in traced.captures.tensors], traced.fixed)
        entry = _Entry(key, assumed, traced.captures.guards(), compiled, trees.has_known(traced.skeleton), counters)
        if reusable:
            self._remember(entry)
        traced.captures.release()
        self.traces += 1
        if self.traces == MAX_CACHED:
            advice = "Pad inputs to a few shapes, and pass numbers that change as tensors."
            warnings.warn(f"jit has traced this function {MAX_CACHED} times. {advice}", stacklevel=4)
        return entry, inputs

    @without_collection()
    def _compile_segment(self, segment: Segment, metas: list[Any]) -> Compiled:
        compiler = None if segment.on_gradients else self._compiler
        return Compiled(segment.trace, self._constrain(segment.trace), compiler, metas)

    def _trace(self, args: tuple, kwargs: dict) -> tuple[Trace | Step, bool]:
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
        except Exception:  # it misses a tensor that the first call is yet to assign, as a lazily made cache does
            return first, False
        second.captures.undo_effects()
        if first_difference(second.lines(), first.lines()):
            return first, False
        if name := counter_read(second, lambda: self._trace_once(args, kwargs)):
            first.captures.undo_effects()
            raise EagerOnlyError(f"it counts its calls in {name}, and reads the count: pass in what follows from that")
        for place in second.captures.changed:
            if isinstance(place.before, int | float) and isinstance(place.home, dict) and "training" in place.home:
                text = f"under jit, a module's forward changes {place.key} only while it is traced: make it a buffer"
                warnings.warn(text, stacklevel=5)
        return second, True

    def _trace_once(self, args: tuple, kwargs: dict) -> Trace | Step:
        with with_examples(self._examples):
            if not (self._is_step and torch.is_grad_enabled()):
                try:
                    return simplify(trace(self._fn, args, kwargs))
                except TrainingStepError:
                    self._is_step = True
            try:
                return trace_step(self._fn, args, kwargs)
            except NotAStepError:
                return simplify(trace(self._fn, args, kwargs))

    def _check_against_a_new_trace(self, in_use: Trace | Step, args: tuple, kwargs: dict) -> None:
        if difference := first_difference(self._trace_once(args, kwargs).lines(), in_use.lines()):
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
        listings = (f"{name}:\n{program}".replace("\n", "\n  ") for name, program in self._latest.listings())
        return "\n".join([title, *listings])


def _obstacle(compiled: Runnable, inputs: list[torch.Tensor], holders: Sequence[Any], transformed: bool) -> str | None:
    """Why the program cannot stand for this call."""
    if transformed:
        if isinstance(compiled, CompiledStep):
            return "it is a training step inside a function transform"
        if reason := _obstacle_in_transform([inputs[i] for i in compiled.trace.trained], compiled):
            return reason
    if compiled.written and share_memory(inputs, compiled.written):
        return "it writes to an input that shares memory with another"
    if holders and changes_a_shared_holder(compiled.trace.skeleton, holders):
        return "it changes an object that its arguments hold in two places"
    return None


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


def current_modes() -> tuple:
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
