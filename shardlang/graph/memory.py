"""A rank's memory over a step, by kind. Its maximum is the peak that `price` reports.

A value takes memory from the instruction that makes it to the last that reads it or a view of it. The result of a
move does so from the start of its bucket. A gradient stays once it is made, as after `zero_grad()`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardlang.graph.program import Compute, Emit, Instruction, Program, Reshard, StartBucket, Value
from shardlang.runtime.nccl import adds_exactly


class MemoryUse(NamedTuple):
    """The bytes that the fullest rank holds at one moment."""

    parameters: int = 0  # and buffers
    gradients: int = 0  # reduced or not
    optimizer_state: int = 0
    activations: int = 0  # and their gradients
    communication: int = 0  # gathered or cast copies of weights, and the buffers of messages

    @property
    def total(self) -> int:
        return sum(self)


def added(uses: Iterable[MemoryUse]) -> MemoryUse:
    return MemoryUse(*map(sum, zip(*uses, strict=True)))


def memory_over_step(
    programs: Sequence[Program], results: int, held: MemoryUse | None = None, accumulates: bool = False
) -> list[MemoryUse]:
    """The memory during each instruction of a forward program, and then of its backward one, if there is one.

    The first `results` outputs of forward stay with the caller, and the rest are saved for backward. `held` is there
    all the time, and stands for forward's inputs. For the gradients on their way, see `with_reductions`. If the step
    `accumulates`, they are added to those in `held`, and so do not stay.
    """
    ledger, uses = _Ledger(programs, results, held or MemoryUse(), accumulates), []
    for program in programs:
        for step, dead in zip(program.body, program.last_uses(), strict=True):
            uses.append(ledger.run(step))
            ledger.release(dead)
    return uses


def activation_bytes(programs: Sequence[Program], results: int) -> int:
    """The most that activations, gathered weights and messages take at once."""
    return max((use.activations + use.communication for use in memory_over_step(programs, results)), default=0)


class _Ledger:
    """Counts the live values that share each memory, and the bytes of each kind."""

    def __init__(self, programs: Sequence[Program], results: int, held: MemoryUse, accumulates: bool) -> None:
        forward, last = programs[0], programs[-1]
        self._saved = dict(zip(last.inputs, forward.outputs[results:], strict=False)) if len(programs) > 1 else {}
        self._inputs = set(forward.inputs)
        emitted = {step.reads[0] for step in last.body if isinstance(step, Emit)}
        unreduced = {transfer.reads[0] for transfer in last.transfers() if not emitted.isdisjoint(transfer.makes)}
        reduced = {value.memory for value in emitted if not (value.is_sharded and value.meta.layout.pending)}
        self._kept = set() if accumulates else reduced
        self._gradients = {value.memory for value in emitted | unreduced}
        self._users: dict[Value, int] = {}
        self._buffers: dict[Value, tuple[str, int]] = {}  # the kind and size of what is not just a tensor
        self._bytes = held._asdict()

    def run(self, step: Instruction) -> MemoryUse:
        """The memory while `step` runs."""
        made = [value for value in step.makes if value not in self._users or value.base is not None]
        inside, passing = None, 0
        if isinstance(step, StartBucket):
            made += [transfer.makes[0] for transfer in step.transfers]
            self._buffers[step.makes[0]] = "communication", _buffer_bytes(step)
            passing = _packed_bytes(step)
        elif isinstance(step, Compute) and (joint := step.task.joint):
            inside = added([MemoryUse(**self._bytes), MemoryUse(activations=joint.peak_bytes())])
            if kept := joint.kept_bytes():
                self._buffers[step.makes[-1]] = "activations", kept
        for value in made:
            self._count(value, 1)
        after = MemoryUse(**self._bytes)
        after = after._replace(communication=after.communication + passing) if passing else after
        return inside if inside and inside.total > after.total else after

    def release(self, values: Iterable[Value]) -> None:
        for value in values:
            if value.memory not in self._kept and (value.memory in self._users or value.memory in self._saved):
                self._count(value, -1)

    def _count(self, value: Value, change: int) -> None:
        memory = self._saved.get(value.memory, value).memory
        self._users[memory] = self._users.get(memory, 0) + change
        if self._users[memory] == (change > 0) and memory not in self._inputs:
            kind, nbytes = self._buffers.get(memory) or (self._kind(memory), memory.nbytes)
            self._bytes[kind] += change * nbytes

    def _kind(self, memory: Value) -> str:
        if memory in self._gradients:
            return "gradients"
        return "communication" if memory.is_sharded and memory.meta.traits.role else "activations"


def _buffer_bytes(bucket: StartBucket) -> int:
    """What the backend's own collectives need besides the moves' sources and results."""
    return sum(_staging_bytes(transfer, len(bucket.transfers) > 1) for transfer in bucket.transfers)


def _packed_bytes(bucket: StartBucket) -> int:
    """Tensors that share an all-reduce are joined, and that is copied into their results at once."""
    plans = [transfer.plan for transfer in bucket.transfers] if len(bucket.transfers) > 1 else []
    return sum(route.src.nbytes for route in plans if route.src.pending and route.src.cuts == route.dst.cuts)


def _staging_bytes(transfer: Reshard, shares_messages: bool) -> int:
    source, target = transfer.plan.src, transfer.plan.dst
    total = source.nbytes if source.dtype != transfer.reads[0].meta.dtype else 0  # it is cast before it travels
    if source.pending and not adds_exactly(source.reduction, source.dtype, source.mesh.count(source.pending)):
        total += source.nbytes  # the terms arrive first, and are added in float32
    if source.pending and source.cuts == target.cuts:  # gloo, and NCCL in 16 bits, sum a rank's own part first
        total += source.nbytes // source.mesh.count(source.pending)
    # A collective takes one row for each rank. Only even parts of the first dimension lie so already.
    larger, smaller = sorted((source, target), key=lambda layout: -layout.nbytes)
    is_in_rows = source.cuts[1:] == target.cuts[1:] and larger.nbytes % max(smaller.nbytes, 1) == 0
    if source.cuts != target.cuts and (shares_messages or not is_in_rows):
        total += larger.nbytes
    return total
