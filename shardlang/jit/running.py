"""A compiled function: its programs, run as one autograd node."""

from __future__ import annotations

import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.graph.nodes import relinked
from shardlang.graph.program import Emit, Program, Value
from shardlang.jit import codegen
from shardlang.jit.aliases import private_copy
from shardlang.jit.call_history import CallHistory
from shardlang.jit.lowering import Constraints, Lowered
from shardlang.jit.passes import merge_reshapes, spare_memory
from shardlang.jit.planner import Planner
from shardlang.jit.traces import Trace
from shardlang.tensor import observers
from shardlang.tensor.abstract import AbstractValue, abstract_value
from shardlang.tensor.gradients import is_final, reducer_of
from shardlang.tensor.local_shards import LocalShards, TensorMeta
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.wrappers import innermost
from shardlang.tensor.write_through import current, record_write


def guard_of(tensor: torch.Tensor) -> Any:
    """What a program assumes of a tensor."""
    if isinstance(tensor, ShardedTensor):
        local = tensor._local
        return (local if local.write_through is None and local.reduced is None else current(local)).meta
    if _torch.is_wrapper(tensor):
        return guard_of(innermost(tensor))
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


class ReadyProgram:
    """One program, ready to run."""

    def __init__(self, lowered: Lowered, compiler: Any, inputs: Sequence[Value] = ()) -> None:
        self.nodes, self.program = relinked(lowered.recorded(estimates=False)), lowered.overlapped
        self.code = codegen.generate(self.program if compiler else merge_reshapes(spare_memory(self.program)), compiler)
        self.read = {value.memory for step in self.program.body for value in step.reads}
        self.emitted = {s.index: _real(s.reads[0]) for s in self.program.body if isinstance(s, Emit)}
        for i, value in enumerate(inputs):
            if value.is_sharded and (meta := self.emitted.get(i)) and is_final(meta, own := _real(value)):
                self.emitted[i] = own

    def __call__(self, shards: list[Any], call: CallHistory, emit: Any = None) -> list[Any]:
        for observer in observers.active():
            observer.replayed(self.nodes)
        with _torch.below_autograd(), _torch.without_autocast():
            return self.code(shards, emit, call)


class Compiled:
    """A function compiled for inputs of one kind. Its backward pass is compiled when it first runs."""

    def __init__(
        self, trace: Trace, constraints: Constraints, compiler: Any, metas: Sequence[AbstractValue] | None = None
    ) -> None:
        self.trace, self._compiler = trace, compiler
        constraints = attrs.evolve(constraints, fuses=compiler is not None and compiler.fuses)
        self._planner = Planner(trace, metas or [value.meta for value in trace.forward.inputs], constraints)
        self.forward = ReadyProgram(self._planner.forward, compiler)
        self.backwards: dict[Any, tuple[ReadyProgram, list[int]]] = {}
        program, count = self.forward.program, len(trace.forward.outputs)
        self._memories = [value.memory for value in program.inputs + program.outputs[:count]]
        self._saved = [value.memory for value in program.outputs[count:]]
        self._outputs = [(_real(v), self._memories.index(v.memory)) for v in program.outputs[:count]]
        changed = trace.forward.written() | program.written()
        written = {
            i for i, pair in enumerate(zip(trace.forward.inputs, program.inputs, strict=True)) if changed & {*pair}
        }
        self.written = sorted(written | trace.rewritten.keys())
        # Autograd does not count batch norm's writes to its statistics, and saves those without needing them.
        counted = {m for step in trace.forward.body if not _torch.undeclared_writes(step.op) for m in step.written}
        uncounted = trace.forward.written() - counted
        self._uncounted = {i for i in written if trace.forward.inputs[i] in uncounted}
        self.watched = self._holding(self._saved)  # the inputs and outputs that are also saved for backward

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """The call's tensors, as `Trace` numbers them."""
        trace = self.trace
        # After a write, autograd sends an older view's gradient straight to the base, past an input that is a view.
        older = [view for view in trace.views if view.before_write and view.source < len(inputs)]
        early = {view: view.taken(inputs, view.before_write) for view in older}
        if _torch.in_transform():
            node: Any = types.SimpleNamespace()
            outputs = _CallInGrad.apply(node, self, inputs, *[inputs[i] for i in trace.trained])
        elif trace.differentiable:
            outputs = _JittedCall.apply(self, inputs, *[inputs[i] for i in trace.trained])
            node = outputs[trace.differentiable[0]].grad_fn
            outputs = [_OwnNode.apply(x) if i and x.requires_grad else x for i, x in enumerate(outputs)]
        else:
            outputs = self.run_forward(inputs, CallHistory(inputs))[0]
        tensors = [*inputs, *outputs]
        for i, output in trace.rewritten.items():
            inputs[i].copy_(outputs[output])
        for view in trace.views:
            tensors.append(view.completed(early[view]) if view in early else view.taken(tensors))
        if trace.differentiable:
            node.read_inside = [(i, weakref.ref(tensors[i]), _torch.version(tensors[i])) for i in trace.read_inside]
        return tensors

    def run_forward(self, inputs: Sequence[torch.Tensor], call: CallHistory) -> tuple[list[torch.Tensor], list[Any]]:
        """The outputs, and the values that backward needs."""
        tensors = list(inputs)
        for i in self.trace.rewritten:
            tensors[i] = private_copy(tensors[i])
        shards, at = self.forward(_shards(tensors), call), 0
        for i, (meta, owner) in enumerate(self._outputs):
            count = 1 if meta is None else len(meta.positions)
            own, at = shards[at : at + count], at + count
            base = getattr(tensors[owner], "_local", None) if owner < len(tensors) else None
            local = meta and call.made(LocalShards(meta, own, base and base.memory), i)
            tensors.append(wrap(local) if local else own[0].detach())
        for i in self.written:
            if i not in self._uncounted:
                torch.autograd.graph.increment_version(tensors[i])
            if isinstance(tensor := tensors[i], ShardedTensor):
                record_write(call.wrote(current(tensor._local), i))
        return tensors[len(inputs) :], shards[at:]

    def backward_for(self, tangents: Sequence[Any], retained: tuple[int, ...]) -> tuple[ReadyProgram, list[int]]:
        """The program, and the inputs and outputs whose memory it reads."""
        key = (retained, *[tangent if tangent is None else guard_of(tangent) for tangent in tangents])
        if key not in self.backwards:
            metas = {i: abstract_value(tangent) for i, tangent in enumerate(tangents) if tangent is not None}
            stage = ReadyProgram(self._planner.backward(metas, retained), self._compiler, self.forward.program.inputs)
            pairs = zip(self._saved, stage.program.inputs, strict=False)
            self.backwards[key] = stage, self._holding([saved for saved, value in pairs if value in stage.read])
        return self.backwards[key]

    def accepts(self, inputs: Sequence[torch.Tensor]) -> bool:
        """It assumes nothing of them but what `guard_of` gives."""
        return True

    def listings(self) -> Iterator[tuple[str, Program]]:
        yield "forward", self.forward.program
        for stage, _ in self.backwards.values():
            yield "backward", stage.program

    def _holding(self, memories: Iterable[Value]) -> list[int]:
        """The inputs and outputs that the caller could change these through."""
        wanted = set(memories) - {self._memories[i] for i in self.trace.rewritten}
        return [i for i, memory in enumerate(self._memories) if memory in wanted]


class _JittedCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, compiled: Compiled, inputs: list[torch.Tensor], *trained: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        outputs = _forward(ctx, compiled, inputs, trained)
        _mark_outputs(ctx, compiled.trace, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        if torch.is_grad_enabled():
            raise _no_second_derivative()
        if _torch.in_transform() or any(_torch.unsupported_transform(t) for t in tangents if t is not None):
            raise _no_transformed_backward()
        return None, None, *_backward(ctx, tangents)


class _CallInGrad(torch.autograd.Function):
    """The same inside `torch.func.grad`, which gives `forward` no context. `state` keeps what backward needs."""

    @staticmethod
    def forward(state: Any, compiled: Compiled, inputs: list[torch.Tensor], *trained: torch.Tensor) -> Any:
        return _forward(state, compiled, inputs, trained)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, outputs: tuple) -> None:
        ctx.state, compiled, _, *ctx.trained = inputs
        _mark_outputs(ctx, compiled.trace, outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        if _torch.transforms() != ["grad"]:
            raise _no_transformed_backward()
        with _torch.outside_transforms(), torch.no_grad():
            grads = _backward(ctx.state, [None if tangent is None else innermost(tangent) for tangent in tangents])
        # `grad` always asks for a graph of the gradients, and seldom uses it. So only its use is refused.
        return None, None, None, *_LastDerivative.apply(grads, *ctx.trained, *tangents)


class _LastDerivative(torch.autograd.Function):
    """Makes `grads` depend on the tensors that they were computed from, by a node that refuses to run."""

    @staticmethod
    def forward(grads: list[Any], *sources: Any) -> tuple:
        return tuple(None if grad is None else grad.detach() for grad in grads)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, outputs: tuple) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise _no_second_derivative()


def _no_second_derivative() -> ShardingError:
    return ShardingError("a jitted function has no second derivative: for create_graph=True, call it without jit")


def _no_transformed_backward() -> ShardingError:
    return ShardingError(
        "a jitted function's backward pass cannot take a batch of gradients, or run under another transform.\n"
        "  Apply torch.func.jacrev or torch.func.vjp to the function instead."
    )


def _forward(ctx: Any, compiled: Compiled, inputs: list[torch.Tensor], trained: tuple) -> tuple[torch.Tensor, ...]:
    """The outputs. It leaves in `ctx` what `_backward` needs."""
    ctx.call = CallHistory(inputs)
    with torch.enable_grad():  # some kernels keep what their backward needs only then
        outputs, ctx.saved = compiled.run_forward(inputs, ctx.call)
    ctx.compiled, ctx.read_inside, trace = compiled, (), compiled.trace
    ctx.leaves = {i: t for i, t in zip(trace.trained, trained, strict=True) if getattr(t, "_gradient", None)}
    # An output would hold on to this node. Its detached alias does not, and has the same version counter.
    watched = {i: inputs[i] if i < len(inputs) else outputs[i - len(inputs)].detach() for i in compiled.watched}
    ctx.versions = {i: (tensor, _torch.version(tensor)) for i, tensor in watched.items()}
    return tuple(outputs)


def _mark_outputs(ctx: Any, trace: Trace, outputs: tuple[torch.Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*[t for i, t in enumerate(outputs) if i not in trace.tangents])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, tangents: Sequence[Any]) -> list[Any]:
    """The gradients of the trained inputs. One that went straight to the reducer is None."""
    if ctx.saved is None:
        raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
    trace, leaves, retained = ctx.compiled.trace, ctx.leaves, _retained(ctx)
    stage, read = ctx.compiled.backward_for(tangents, tuple(retained))
    for tensor, version in map(ctx.versions.get, read):
        if _torch.version(tensor) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a jitted function's input or result of shape {tuple(tensor.shape)}"
            )
    shards = ctx.saved + _shards([tangent for tangent in tangents if tangent is not None])
    if not _torch.keeps_graph():
        ctx.saved = ctx.versions = None
    found: dict[int, Any] = {}
    direct, call = _torch.fills_every_grad(), CallHistory(tangents, ctx.call)

    def emit(index: int, shards: list[torch.Tensor], group: int | None) -> None:
        """A parameter's gradient goes to the reducer at once, so that its reduction overlaps the rest."""
        meta, leaf = stage.emitted[index], leaves.get(index)
        if meta is None:
            found[index] = shards[0]
        elif direct and leaf is not None and leaf.requires_grad and not _torch.count_hooks(leaf):
            term = call.made(LocalShards(meta, shards), index)
            reducer_of(leaf).accumulate(leaf, term, None if group is None else (call, group))
        else:
            found[index] = wrap(call.made(LocalShards(meta, shards), index))

    stage(shards, call, emit)
    for i, output in retained.items():
        if (whole := found.get(len(trace.forward.inputs) + i)) is not None:  # autograd has kept what arrived
            rest = whole if tangents[i] is None else whole - tangents[i]
            output.grad = rest if output.grad is None else output.grad + rest
    return list(map(found.get, trace.trained))


class _OwnNode(torch.autograd.Function):
    """Gives a result a node of its own. PyTorch fails on a write to a node's later result that retains its gradient."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad


def _retained(ctx: Any) -> dict[int, torch.Tensor]:
    """The results that the function also read itself, and whose gradients the caller wants kept. By output."""
    found, trace = {}, ctx.compiled.trace
    for place, reference, version in ctx.read_inside:
        tensor, output = reference(), place - len(trace.forward.inputs)
        if tensor is None or _torch.version(tensor) != version:
            continue
        if _torch.count_hooks(tensor) or (tensor.retains_grad and output not in trace.inner):
            raise ShardingError(
                f"a hook or retain_grad() cannot see all the gradient of a jitted function's result of shape "
                f"{tuple(tensor.shape)}, because the function also uses it, or hooks it.\n"
                "  Jit the parts before and after that tensor by themselves."
            )
        if tensor.retains_grad:
            found[output] = tensor
    return found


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
