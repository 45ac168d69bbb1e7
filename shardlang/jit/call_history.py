"""The histories of a jitted call's moves and results, and its plain operands: see `tensor/history.py`.

What depends on the program is found once, for each value, from just the instructions that the value depends on. So
an op that only one rank's program has changes nothing else. A run mixes that with the histories of its inputs.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch

from shardlang.core.mesh import Mesh
from shardlang.graph.program import Apply, Compute, Emit, Program, Reshard, Value, WaitBucket
from shardlang.tensor import checks, history
from shardlang.tensor.local_shards import LocalShards, Memory, meta_of
from shardlang.tensor.sharded import ShardedTensor

PlainRead: TypeAlias = tuple[Value, history.PlainOperand]
_MESH_OF = operator.attrgetter("meta.layout.mesh")


class Ancestry(NamedTuple):
    """What is behind a value: a hash of the instructions, and the plain operands."""

    seed: int
    plain: frozenset[PlainRead] = frozenset()


class ProgramHistory:
    """`lines` has the user's line for each operand that a plain value is."""

    def __init__(self, program: Program) -> None:
        gradients = {step.index: step.reads[0] for step in program.body if isinstance(step, Emit)}
        # The inputs of a backward program are in no order of the user's.
        self.ancestry = {value: Ancestry(0 if gradients else i) for i, value in enumerate(program.inputs)}
        self.lines: dict[Value, dict[history.PlainOperand, str]] = collections.defaultdict(dict)
        self._steps: dict[Any, Ancestry] = {}
        self._unread = _uninitialised(program)
        for instruction in program.body:
            for step in instruction.transfers if isinstance(instruction, WaitBucket) else [instruction]:
                self._add(step)
        self.inputs = [self.ancestry[value] for value in program.inputs]
        self.results = {i: self.of([value]) for i, value in (gradients or dict(enumerate(program.outputs))).items()}

    def of(self, values: Iterable[Value], seed: int = 0) -> Ancestry:
        """A write to a value's memory counts as well."""
        found = [self.ancestry[v] for value in values for v in (value, value.memory) if v in self.ancestry]
        return _joined([Ancestry(seed), *found])

    def of_moves(self, transfers: Iterable[Reshard]) -> Ancestry:
        return _joined([self._steps[transfer] for transfer in transfers])

    def _add(self, step: Any) -> None:
        if isinstance(step, Compute):
            seed = history.mix_scalars(step.task.seed, step.scalars)
        elif isinstance(step, Apply):
            seed = history.seed_of(step.op, (step.call.args, step.call.kwargs))
        else:
            seed = history.effect_of(step.plan).seed if isinstance(step, Reshard) else 0
        seed, plain = self.of(step.reads, seed)
        if isinstance(step, Compute | Reshard):
            plain = plain.union(self._plain_reads(step))
        self._steps[step] = Ancestry(seed, plain)
        self.ancestry.update((value, Ancestry(seed + i, plain)) for i, value in enumerate([*step.makes, *step.written]))

    def _plain_reads(self, step: Compute | Reshard) -> Iterator[PlainRead]:
        for i, value in enumerate(step.reads):
            if value.is_sharded or value.meta is None or value.memory in self._unread:
                continue
            if isinstance(step, Reshard):
                mesh, seed = step.plan.src.mesh, hash((self.ancestry[value].seed, *value.meta.shape))
            else:
                mesh = next(v.meta.layout.mesh for v in step.makes + step.reads if v.is_sharded)
                seed = step.task.seed + i
            meta = meta_of(value.layout_on(mesh), value.meta.stride, value.meta.device, checks.transport(mesh))
            op, line = (step.node.op, step.node.line) if step.node else (step.label(), "")
            if operand := history.plain_operand(meta, seed, f"a plain operand of {op}"):
                self.lines[value].setdefault(operand, line)
                yield value, operand


def _joined(parts: list[Ancestry]) -> Ancestry:
    return Ancestry(hash(tuple(part.seed for part in parts)), frozenset().union(*(part.plain for part in parts)))


def _uninitialised(program: Program) -> set[Value]:
    """The plain memory that need not hold values: what shards are written to, and what nothing is written to."""
    made = {v for step in program.body if isinstance(step, Apply) and "empty" in step.label() for v in step.makes}
    targets = {memory for step in program.body if not isinstance(step, Apply) for memory in step.written}
    return (made - program.written()) | targets


class CallHistory:
    """One run of a program on `inputs`. A backward run continues its `forward` one."""

    program: ProgramHistory  # the generated code sets it

    def __init__(self, inputs: Iterable[torch.Tensor | None], forward: CallHistory | None = None) -> None:
        every = [*(forward._inputs.values() if forward else ())]
        every += [tensor._local for tensor in inputs if isinstance(tensor, ShardedTensor)]
        # Each mesh has its own, because a rank that is not in a mesh may have stand-ins for the tensors on it.
        groups: dict[Mesh, list[LocalShards]] = collections.defaultdict(list)
        for mesh, neighbours in itertools.groupby(every, _MESH_OF):
            groups[mesh] += neighbours
        self._inputs: dict[Mesh, LocalShards] = {mesh: LocalShards(group[0].meta, []) for mesh, group in groups.items()}
        for mesh, group in groups.items():
            history.derive(self._inputs[mesh].memory, 1, group)
        self._noted: dict[PlainRead, Memory] = {}

    def note(self, value: Value, tensor: torch.Tensor) -> None:
        """The plain `value` is about to be read by sharded ops."""
        for operand, line in self.program.lines[value].items():
            operand.note(memory := Memory(), tensor, line)
            if memory.plain_uses:
                self._noted[value, operand] = memory

    def past(self, ancestry: Ancestry, mesh: Mesh) -> Memory:
        """The history and the plain uses of a value on `mesh`."""
        past, inputs = Memory(), self._inputs.get(mesh)
        history.derive(past, ancestry.seed or 1, [inputs] if inputs else [])
        for read in ancestry.plain & self._noted.keys() if self._noted else ():
            if read[1].mesh == mesh:
                past.plain_uses |= history.due(self._noted[read])
        return past

    def made(self, local: LocalShards, index: int) -> LocalShards:
        """`local`, with the past of output `index`; or in backward, of the gradient of input `index`."""
        ancestry, inputs = self.program.results[index], self._inputs.get(local.meta.layout.mesh)
        if inputs and not (self._noted or inputs.memory.plain_uses or local.memory.history):
            local.memory.history = hash((ancestry.seed or 1, inputs.memory.history))  # as `past` gives, but sooner
            return local
        past = self.past(ancestry, local.meta.layout.mesh)
        if local.memory.history:  # a view of an input or of an earlier output
            local.view = past.history
        else:
            local.memory.history, local.memory.plain_uses = past.history, past.plain_uses
        return local

    def wrote(self, local: LocalShards, index: int) -> LocalShards:
        """`local`, which is input `index`, with the program's writes in its past."""
        past = self.past(self.program.inputs[index], local.meta.layout.mesh)
        history.computed(1, [local, LocalShards(local.meta, [], past)], (), (), (0,))
        return local
