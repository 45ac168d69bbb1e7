"""The memory of a slice while one of its stages runs. `price` reports it, and `memory=` keeps it within a budget."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from shardlang.graph.memory import MemoryUse, added, memory_over_step
from shardlang.graph.program import Emit, Instruction, Program, Value
from shardlang.pipelines.cutting import Cut
from shardlang.pipelines.schedules import Schedule
from shardlang.rules.costs import Hardware
from shardlang.tensor.gradients import split_meta


def resident(cut: Cut, schedule: Schedule, rank: int, hardware: Hardware) -> MemoryUse:
    """What a slice holds all through a step. Its gradients are not reduced before the end, so they may be large."""
    stages, state = cut.stages[rank :: schedule.ranks], set(cut.whole.forward.inputs) - set(cut.batch)
    read = {value for stage in stages for value in stage.inputs if value in state}
    terms = {value: stage.trace.grads[i] for stage in stages for i, value in stage.terms.items() if value in state}
    return MemoryUse(
        parameters=sum(value.nbytes for value in read),
        gradients=sum(max(value.nbytes, term.nbytes) for value, term in terms.items()),
        optimizer_state=sum(round(updated(cut, value).nbytes * hardware.optimizer_states) for value in terms),
        activations=schedule.microbatches * sum(value.nbytes for value in cut.batch),
    )


def updated(cut: Cut, parameter: Value) -> Value:
    """The part of a parameter that a rank's optimizer works on, which `shard_optimizer` makes smaller."""
    axes = cut.whole.optimizer_axes.get(parameter)
    return Value(split_meta(parameter.meta, axes)) if axes else parameter


def peak(cut: Cut, index: int, programs: Sequence[Program], schedule: Schedule, hardware: Hardware) -> MemoryUse:
    """The most while a micro-batch goes through stage `index`, and as many as can be wait between their passes.

    `programs` are forward and backward, or forward and backward's two halves.
    """
    stage, rank = cut.stages[index], index % schedule.ranks
    forward, results, held = programs[0], len(stage.outputs), resident(cut, schedule, rank, hardware)
    pairs = list(zip(stage.inputs, forward.inputs, strict=True))
    given = {own for value, own in pairs if value in cut.whole.forward.inputs}
    waiting = _bytes(forward.outputs[results:], given)
    backward = [_joined(programs[1:])] if programs[1:] else []
    if programs[2:]:
        saved = dict(zip(programs[1].inputs, forward.outputs[results:], strict=False))
        waiting = max(waiting, _bytes([saved.get(value.memory, value) for value in programs[1].outputs], given))
    # What arrives is in no program's memory, and nor is what is still being sent.
    arrived = sum(own.nbytes for _, own in pairs if own not in given)
    messages = sum(value.nbytes for value in forward.outputs[:results])
    held = added([held, MemoryUse(activations=(schedule.live[rank] - 1) * waiting + arrived, communication=messages)])
    return max([held, *memory_over_step([forward, *backward], results, held)], key=sum)


def _bytes(values: Sequence[Value], but: set[Value]) -> int:
    return sum(memory.nbytes for memory in {value.memory for value in values} - but)


def _joined(halves: Sequence[Program]) -> Program:
    """A gradient is added to its sum as soon as it is made, and so is freed like any other value."""
    steps = (step for half in halves for step in half.body)
    body = tuple(Instruction(step.reads, ()) if isinstance(step, Emit) else step for step in steps)
    return attrs.evolve(halves[0], body=body, outputs=())
