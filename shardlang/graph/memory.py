"""The memory that a step takes besides its parameters, gradients and optimizer state."""

from __future__ import annotations

from typing import Any

from shardlang.graph.program import Compute, Emit, Program, StartBucket, Value
from shardlang.plans.steps import busiest_bytes
from shardlang.tensor.gradients import IN_FLIGHT_BYTES


def activation_bytes(programs: list[Program], results: int) -> int:
    """The most memory that the programs' own values take at once. The caller keeps the results."""
    forward = programs[0]
    home = dict(zip(programs[-1].inputs, forward.outputs[results:], strict=False)) if len(programs) > 1 else {}
    counted_apart = {*forward.inputs, *(s.reads[0].memory for s in programs[-1].body if _is_kept_gradient(s))}
    users: dict[Value, int] = {}
    staging: dict[Value, int] = {}
    now = peak = 0

    def count(value: Value, change: int) -> None:
        nonlocal now, peak
        memory = home.get(value.memory, value).memory
        users[memory] = users.get(memory, 0) + change
        if users[memory] == (change > 0) and memory not in counted_apart:
            now += change * staging.get(memory, memory.nbytes)
            peak = max(peak, now)

    for program in programs:
        for step, dead in zip(program.body, program.last_uses(), strict=True):
            early = []
            if isinstance(step, StartBucket):  # a bucket or a reduction also has buffers, on both ends, while in flight
                early = [*step.makes, *(t.makes[0] for t in step.transfers)]
                copies = 2 if len(step.transfers) > 1 else bool(step.transfers[0].plan.src.pending)
                staging[step.makes[0]] = copies * busiest_bytes(t.plan for t in step.transfers)
            if joint := isinstance(step, Compute) and step.task.joint:
                peak = max(peak, now + joint.peak_bytes())
                if kept := joint.kept_bytes():
                    staging[step.makes[-1]] = kept
            for value in early or [value for value in step.makes if value not in users or value.base is not None]:
                count(value, 1)
            for value in dead:
                if value.memory in users or value in home or value.memory in home:
                    count(value, -1)
    return peak


def staging_bytes(gradients: list[int]) -> int:
    """About the most memory that gradients take on their way: those in flight, their buffers, and the next."""
    largest, second, *_ = *sorted(gradients, reverse=True), 0, 0
    return min(2 * sum(gradients), 2 * max(IN_FLIGHT_BYTES, largest) + second)


def _is_kept_gradient(step: Any) -> bool:
    return isinstance(step, Emit) and not getattr(getattr(step.reads[0].meta, "layout", None), "pending", ())
