"""A whole training step: a function that calls `backward()`, uses `.grad` or steps an optimizer.

A step is a program over whole tensors, with two kinds of instruction. A `Segment` is all that the function computes
between two calls of the other kind, planned like any jitted function. A `Call` runs PyTorch's own code: a backward
pass, a read or a write of `.grad`, a method of an optimizer or a schedule, or arithmetic on `host_numbers`. So any
optimizer works, with its hooks, and it reads its learning rate when it runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang.core.errors import EagerOnlyError, ShardingError
from shardlang.graph.program import Instruction, Program
from shardlang.jit import trees
from shardlang.jit.captures import Captures
from shardlang.jit.running import Compiled, guard_of
from shardlang.jit.traces import Trace, constants_text
from shardlang.tensor.abstract import abstract_value
from shardlang.tensor.gradients import has_gradient


@attrs.frozen(eq=False)
class Segment(Instruction):
    """It reads the trace's inputs. What it makes lies at `Trace.places`, and comes first if a backward pass follows."""

    trace: Trace
    on_gradients: bool  # whether it only works on gradients, which may share memory in ways that a compiler mistakes

    def label(self) -> str:
        return f"{len(self.trace.forward.body)} ops "


@attrs.frozen(eq=False)
class Call(Instruction):
    """`fn` takes the tensors and numbers that it reads, and returns the one that it makes, if any."""

    name: str
    fn: Callable[..., Any]
    line: str

    def label(self) -> str:
        return self.name


@attrs.frozen(eq=False)
class Step:
    """A traced step. The fields that a `Trace` has too mean the same."""

    program: Program
    captures: Captures
    fixed: tuple[torch.Tensor, ...]
    skeleton: trees.Skeleton
    assigned: tuple[tuple[Any, Any], ...]
    assigned_numbers: tuple[tuple[Any, Any], ...]  # those of the `assigned` that are Python numbers
    written: tuple[int, ...]  # the inputs that its segments write to
    found_gradients: tuple[tuple[int, bool], ...]  # the inputs whose `.grad` it read as it came, and if there was one
    optimizers: tuple[tuple[Any, list[int]], ...]  # each with the sizes of its groups

    @property
    def places(self) -> range:
        return range(len(self.program.outputs))

    def lines(self) -> Iterator[tuple[str, str]]:
        numbers = self.program.numbers()
        for step in self.program.body:
            if isinstance(step, Segment):
                yield from step.trace.lines()
            yield f"{step.label()}{[numbers[value] for value in step.reads]}", getattr(step, "line", "")
        yield f"returning {[numbers[value] for value in self.program.outputs]} {constants_text(self.skeleton)}", ""


def group_sizes(optimizer: torch.optim.Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


class CompiledStep:
    """A step, ready to run. `compile_segment(segment, metas)` is called when a segment first meets its inputs."""

    def __init__(self, step: Step, compile_segment: Callable[[Segment, list[Any]], Compiled]) -> None:
        self.trace, self.written, self._compile_segment = step, step.written, compile_segment
        self._rows = list(zip(step.program.body, step.program.last_uses(), strict=True))
        self._compiled: dict[Any, Compiled] = {}
        self._latest: dict[Segment, Compiled] = {}

    def accepts(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Whether the gradients and the optimizers are as they were for the trace."""
        if any(has_gradient(inputs[i]) != found for i, found in self.trace.found_gradients):
            return False
        return all(group_sizes(optimizer) == sizes for optimizer, sizes in self.trace.optimizers)

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = dict(zip(self.trace.program.inputs, inputs, strict=True))
        for step, dead in self._rows:
            run = step.fn if isinstance(step, Call) else functools.partial(self._run, step)
            made: Any = run(*[tensors[value] for value in step.reads])
            if step.makes:
                tensors.update(zip(step.makes, made if isinstance(step, Segment) else [made], strict=True))
            del made
            for value in dead:
                del tensors[value]
        return [tensors[value] for value in self.trace.program.outputs]

    def _run(self, segment: Segment, *inputs: torch.Tensor) -> list[torch.Tensor]:
        key = (segment, *map(guard_of, inputs))
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._compiled[key] = self._compile_segment(segment, list(map(abstract_value, inputs)))
        self._latest[segment] = compiled
        try:
            with torch.set_grad_enabled(bool(segment.trace.differentiable)):
                made = compiled(list(inputs))
        except EagerOnlyError as error:
            raise ShardingError(f"{error}, and a part of the step has run: call it without jit") from error
        return [made[place] for place in segment.trace.places]

    def listings(self) -> Iterator[tuple[str, Program]]:
        yield "step", self.trace.program
        for compiled in self._latest.values():
            yield from compiled.listings()
