"""`jit`: the callable, its cache of planned functions, and running one of those as a single autograd node."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.graph.evaluator import without_collection
from shardlang.graph.nodes import relinked
from shardlang.graph.program import Emit, Value
from shardlang.jit import codegen, trees
from shardlang.jit.call_history import CallHistory
from shardlang.jit.lookahead import Planner
from shardlang.jit.lowering import Constraints, Lowered
from shardlang.jit.passes import overlap, spare_memory
from shardlang.jit.simplify import simplify
from shardlang.jit.tracing import Trace, trace
from shardlang.rules.table import TABLE
from shardlang.runtime.devices import autocast_kinds
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import observers
from shardlang.tensor.abstract import abstract_value
from shardlang.tensor.gradients import reducer_of
from shardlang.tensor.local_shards import LocalShards, TensorMeta, WriteThrough
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current, record_write

MAX_PLANS = 32


def jit(fn: Callable[..., Any], *, compile: bool | str = False) -> Jitted:
    """The same function or module, planned whole and run without dispatch. Differentiable.

    With `compile`, the local compute goes to `torch.compile`; a string names its backend.
    """
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not {type(fn).__name__}")
    return Jitted(fn, compile)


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
        self._plans: list[tuple[Any, Any, Planned]] = []  # the latest first
        self.traces = 0  # how often it has traced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given, skeleton = trees.flatten((args, kwargs))
        if observers.tracing() or any(getattr(signature(t), "transport", None) is NO_DATA for t in given):
            return self._fn(*args, **kwargs)
        planned, inputs = self._find(given, (skeleton, _modes())) or self._plan(given, skeleton, args, kwargs)
        tensors = (*inputs, *planned(inputs))
        result, values = trees.unflatten(planned.trace.skeleton, [tensors[i] for i in planned.trace.places])
        for (home, key), value in zip(planned.trace.assigned, values, strict=True):
            home[key] = value
        return result

    def _find(self, given: list[torch.Tensor], key: Any) -> tuple[Planned, list[torch.Tensor]] | None:
        for i, (own, assumed, planned) in enumerate(self._plans):
            if own == key and (captured := planned.trace.captures.tensors()) is not None:
                inputs, found = _inputs(given + captured, planned.trace)
                if found == assumed:
                    self._plans.insert(0, self._plans.pop(i))
                    return planned, inputs
        return None

    @without_collection()
    def _plan(self, given: list[torch.Tensor], skeleton: Any, args: tuple, kwargs: dict) -> tuple[Planned, list[Any]]:
        try:
            hash(tuple(trees.constants(skeleton)))
        except TypeError as error:
            raise ShardingError(f"jit takes tensors and constants, and got an {error}: make it a tensor") from None
        traced = simplify(trace(self._fn, args, kwargs))
        planned = Planned(traced, self._constrain(traced), self._compiler)
        inputs, assumed = _inputs(given + traced.captures.originals(), traced)
        self._plans = [((skeleton, _modes()), assumed, planned), *self._plans[: MAX_PLANS - 1]]
        self.traces += 1
        if self.traces == MAX_PLANS:
            advice = "Pad inputs to a few shapes, and pass numbers that change as tensors."
            warnings.warn(f"jit has traced this function {MAX_PLANS} times. {advice}", stacklevel=3)
        return planned, inputs

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fn, name)

    def __repr__(self) -> str:
        title = f"jit({getattr(self._fn, '__name__', type(self._fn).__name__)})"
        if not self._plans:
            return f"{title}, not called yet"
        planned = self._plans[0][2]
        stages = [("forward", planned.forward), *(("backward", stage) for stage in planned.backwards.values())]
        return "\n".join([title, *(f"{name}:\n{stage.program}".replace("\n", "\n  ") for name, stage in stages)])


def _modes() -> tuple:
    casts = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in autocast_kinds()]
    return torch.is_grad_enabled(), torch.get_default_dtype(), casts, TABLE.revision


def _inputs(tensors: list[torch.Tensor], traced: Trace) -> tuple[list[torch.Tensor], Any]:
    """The distinct tensors, and all that a program assumes of them, down to which are the same tensor."""
    ids = list(map(id, tensors))
    inputs = [*dict(zip(ids, tensors, strict=True)).values(), *traced.fixed]
    places: dict[int, int] = {}
    ties = len(inputs) - len(traced.fixed) < len(ids) and [places.setdefault(i, len(places)) for i in ids]
    return inputs, (list(map(signature, inputs)), [tensor.requires_grad for tensor in inputs], ties)


def signature(tensor: torch.Tensor) -> Any:
    """What a program assumes of a tensor."""
    if isinstance(tensor, ShardedTensor):
        local = tensor._local
        return (local if local.write_through is None and local.reduced is None else current(local)).meta
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj()


class _Stage:
    """One program, ready to run."""

    def __init__(self, lowered: Lowered, compiler: Any) -> None:
        self.nodes, self.program = relinked(lowered.recorded()), overlap(lowered.program)
        self.code = codegen.generate(self.program if compiler else spare_memory(self.program), compiler)
        self.emitted = {s.index: _real(s.reads[0]) for s in self.program.body if isinstance(s, Emit)}

    def __call__(self, shards: list[Any], call: CallHistory, emit: Any = None) -> list[Any]:
        for observer in observers.active():
            observer.replayed(self.nodes)
        with _torch.below_autograd(), _torch.without_autocast():
            return self.code(shards, emit, call)


class Planned:
    """A function planned for one signature of its inputs. Backward is planned when it first runs."""

    def __init__(self, trace: Trace, constraints: Constraints, compiler: Any) -> None:
        self.trace, self._compiler = trace, compiler
        self._planner = Planner(trace, [value.meta for value in trace.forward.inputs], constraints)
        self.forward = _Stage(self._planner.forward, compiler)
        self.backwards: dict[Any, _Stage] = {}
        program, count = self.forward.program, len(trace.forward.outputs)
        memories = [value.memory for value in program.inputs + program.outputs[:count]]
        saved, written = {value.memory for value in program.outputs[count:]}, program.written()
        self.watched = [i for i, memory in enumerate(memories) if memory in saved]
        self._written = [i for i, value in enumerate(program.inputs) if value in written]
        self._outputs = [(_real(v), memories.index(v.memory)) for v in program.outputs[:count]]

    def __call__(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self._written:
            _check_apart(inputs, self._written)
        if not self.trace.grads:
            return self.run_forward(inputs, CallHistory(inputs))[0]
        return _JittedCall.apply(self, inputs, *[inputs[i] for i in self.trace.grads])

    def run_forward(self, inputs: Sequence[torch.Tensor], call: CallHistory) -> tuple[list[torch.Tensor], list[Any]]:
        """The outputs, and the values that backward needs."""
        shards, at = self.forward(_shards(inputs), call), 0
        tensors = list(inputs)
        for i, (meta, owner) in enumerate(self._outputs):
            count = 1 if meta is None else len(meta.positions)
            own, at = shards[at : at + count], at + count
            base = getattr(tensors[owner], "_local", None) if owner < len(tensors) else None
            local = meta and LocalShards(meta, own, base and base.memory, base and base.write_through)
            if local and i in self._planner.forward.detached:
                local.write_through = WriteThrough(
                    local.alias(), LocalShards(meta, []), _refuse_write, _refuse_write, 0
                )
            tensors.append(wrap(call.made(local, i)) if local else own[0].detach())
        for i in self._written:
            torch.autograd.graph.increment_version(inputs[i])
            if isinstance(tensor := inputs[i], ShardedTensor):
                record_write(call.wrote(current(tensor._local), i))
        return tensors[len(inputs) :], shards[at:]

    def backward_for(self, tangents: Sequence[torch.Tensor | None]) -> _Stage:
        key = tuple([tangent if tangent is None else signature(tangent) for tangent in tangents])
        if key not in self.backwards:
            metas = {i: abstract_value(tangent) for i, tangent in enumerate(tangents) if tangent is not None}
            self.backwards[key] = _Stage(self._planner.backward(metas), self._compiler)
        return self.backwards[key]


class _JittedCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, planned: Planned, inputs: list[torch.Tensor], *trained: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.call = CallHistory(inputs)
        with torch.enable_grad():  # some kernels keep what their backward needs only then
            outputs, ctx.saved = planned.run_forward(inputs, ctx.call)
        ctx.planned = planned
        ctx.leaves = {i: t for i, t in zip(planned.trace.grads, trained, strict=True) if getattr(t, "_gradient", None)}
        tensors = (*inputs, *outputs)
        ctx.save_for_backward(*[tensors[i] for i in planned.watched])  # so that autograd notices a write to one
        ctx.mark_non_differentiable(*[t for i, t in enumerate(outputs) if i not in planned.trace.tangents])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise ShardingError(
                "a jitted function has no second derivative: for create_graph=True, call it without jit"
            )
        ctx.saved_tensors  # noqa: B018
        if ctx.saved is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        stage, leaves = ctx.planned.backward_for(tangents), ctx.leaves
        shards = ctx.saved + _shards([tangent for tangent in tangents if tangent is not None])
        if not _torch.keeps_graph():
            ctx.saved = None
        found: dict[int, Any] = dict.fromkeys(ctx.planned.trace.grads)
        direct = _torch.fills_every_grad()
        call = CallHistory(tangents, ctx.call)

        def emit(index: int, shards: list[torch.Tensor]) -> None:
            """A parameter's gradient goes to the reducer at once, so that its reduction overlaps the rest."""
            meta, leaf = stage.emitted[index], leaves.get(index)
            if meta is None:
                found[index] = shards[0]
            elif direct and leaf is not None and not _torch.count_hooks(leaf):
                reducer_of(leaf).accumulate(leaf, call.made(LocalShards(meta, shards), index))
            else:
                found[index] = wrap(call.made(LocalShards(meta, shards), index))

        stage(shards, call, emit)
        return None, None, *found.values()


def _real(value: Value) -> Any:
    return codegen.real(value.meta) if isinstance(value.meta, TensorMeta) else None


def _shards(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    shards: list[torch.Tensor] = []
    for tensor in tensors:
        if isinstance(tensor, ShardedTensor):
            local = tensor._local
            shards += (local if local.reduced is None else current(local)).shards
        else:
            shards.append(tensor)
    return shards


def _check_apart(inputs: list[torch.Tensor], written: list[int]) -> None:
    owners = [id(t._local.memory) if isinstance(t, ShardedTensor) else _torch.storage_id(t) for t in inputs]
    if any(inputs[i].numel() and owners.count(owners[i]) > 1 for i in written):
        raise ShardingError("a jitted function writes to an input that shares memory with another: clone one of them")


def _refuse_write(*_: LocalShards) -> None:
    raise ShardingError("this result of a jitted function is a view that had to move: a write cannot reach its base")
