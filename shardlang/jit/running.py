"""A planned function: its programs, run as one autograd node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.graph.nodes import Node, relinked
from shardlang.jit import codegen
from shardlang.jit.allocations import spare_memory
from shardlang.jit.blanks import abstract_value
from shardlang.jit.lookahead import plan_backward, plan_forward
from shardlang.jit.lowering import Lowered
from shardlang.jit.passes import overlap
from shardlang.jit.policies import Policy
from shardlang.jit.program import Emit, Value
from shardlang.jit.traces import Trace
from shardlang.tensor import observers
from shardlang.tensor.gradients import reducer_of
from shardlang.tensor.local_shards import LocalShards, TensorMeta, WriteThrough
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current, record_write


def recorded(lowered: Lowered) -> list[Node]:
    """The nodes of the ops that the passes kept, each with the plans that really run for it."""
    kept = {step.node for step in lowered.program.body}
    nodes = {node: attrs.evolve(node, plans=[]) for node in lowered.nodes if node in kept}
    for transfer in lowered.program.transfers():
        if transfer.plan.communicates and transfer.node is not None:
            nodes[transfer.node].plans.append(transfer.plan)
    return relinked(nodes)


def signature(tensor: torch.Tensor) -> Any:
    """What a program assumes of a tensor."""
    if isinstance(tensor, ShardedTensor):
        local = tensor._local
        return (local if local.write_through is None and local.reduced is None else current(local)).meta
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj()


class _Stage:
    """One program, ready to run."""

    def __init__(self, lowered: Lowered, compiler: Any) -> None:
        self.nodes, self.program = recorded(lowered), overlap(lowered.program)
        self.code = codegen.generate(self.program if compiler else spare_memory(self.program), compiler)
        self.emitted = {s.index: _real(s.reads[0]) for s in self.program.body if isinstance(s, Emit)}

    def __call__(self, shards: list[Any], emit: Any = None) -> list[Any]:
        for observer in observers.active():
            observer.replayed(self.nodes)
        with _torch.below_autograd(), _torch.without_autocast():
            return self.code(shards, emit)


class Planned:
    """A function planned for one signature of its inputs. Backward is planned when it first runs."""

    def __init__(self, trace: Trace, policy: Policy | None, compiler: Any) -> None:
        self.trace, self._policy, self._compiler = trace, policy, compiler
        likes = [node.meta["like"] for node in trace.inputs]
        self._lowered = plan_forward(trace, likes, policy)
        self.forward = _Stage(self._lowered, compiler)
        self.backwards: dict[Any, _Stage] = {}
        program, count = self.forward.program, len(trace.outputs)
        memories = [value.memory for value in program.inputs + program.outputs[:count]]
        saved, written = {value.memory for value in program.outputs[count:]}, program.written()
        self.watched = [i for i, memory in enumerate(memories) if memory in saved]
        self._written = [i for i, value in enumerate(program.inputs) if value in written]
        self._outputs = [(_real(v), memories.index(v.memory)) for v in program.outputs[:count]]

    def __call__(self, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self._written:
            _check_apart(inputs, self._written)
        if not self.trace.grads:
            return self.run_forward(inputs)[0]
        return _JittedCall.apply(self, inputs, *[inputs[i] for i in self.trace.grads])

    def run_forward(self, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[Any]]:
        """The outputs, and the values that backward needs."""
        shards, at = self.forward(_shards(inputs)), 0
        tensors = list(inputs)
        for i, (meta, owner) in enumerate(self._outputs):
            count = 1 if meta is None else len(meta.positions)
            own, at = shards[at : at + count], at + count
            base = getattr(tensors[owner], "_local", None) if owner < len(tensors) else None
            local = meta and LocalShards(meta, own, base and base.memory, base and base.write_through)
            if local and i in self._lowered.detached:
                local.write_through = WriteThrough(
                    local.alias(), LocalShards(meta, []), _refuse_write, _refuse_write, 0
                )
            tensors.append(wrap(local) if local else own[0].detach())
        for i in self._written:
            torch.autograd.graph.increment_version(inputs[i])
            if isinstance(tensor := inputs[i], ShardedTensor):
                record_write(current(tensor._local))
        return tensors[len(inputs) :], shards[at:]

    def backward_for(self, tangents: Sequence[torch.Tensor | None]) -> _Stage:
        key = tuple([tangent if tangent is None else signature(tangent) for tangent in tangents])
        if key not in self.backwards:
            likes = {i: abstract_value(tangent) for i, tangent in enumerate(tangents) if tangent is not None}
            self.backwards[key] = _Stage(plan_backward(self.trace, self._lowered, likes, self._policy), self._compiler)
        return self.backwards[key]


class _JittedCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, planned: Planned, inputs: list[torch.Tensor], *trained: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        with torch.enable_grad():  # some kernels keep what their backward needs only then
            outputs, ctx.saved = planned.run_forward(inputs)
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

        def emit(index: int, shards: list[torch.Tensor]) -> None:
            """A parameter's gradient goes to the reducer at once, so that its reduction overlaps the rest."""
            meta, leaf = stage.emitted[index], leaves.get(index)
            if meta is None:
                found[index] = shards[0]
            elif direct and leaf is not None and not _torch.count_hooks(leaf):
                reducer_of(leaf).accumulate(leaf, LocalShards(meta, shards))
            else:
                found[index] = wrap(LocalShards(meta, shards))

        stage(shards, emit)
        return None, None, *found.values()


def _real(value: Value) -> Any:
    return codegen.real(value.like) if isinstance(value.like, TensorMeta) else None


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
