"""A lowered program: a straight line of local calls and plan steps, the same for every rank."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from shardlang.core.layout import Layout
from shardlang.core.units import format_bytes
from shardlang.graph.nodes import Node
from shardlang.jit.blanks import AbstractValue
from shardlang.plans.steps import Plan, busiest_bytes
from shardlang.rules.costs import Work
from shardlang.tensor.actions import LocalCall, Task
from shardlang.tensor.local_shards import TensorMeta


@attrs.define(eq=False)
class Value:
    """A sharded tensor's shards, a plain tensor, or, with no `like`, a random key."""

    like: AbstractValue | None
    base: Value | None = None  # the value whose memory it may share

    @property
    def memory(self) -> Value:
        return self if self.base is None else self.base.memory

    @property
    def nbytes(self) -> int:
        """On the fullest rank."""
        if isinstance(self.like, TensorMeta):
            return self.like.layout.nbytes
        return 0 if self.like is None else math.prod(self.like.shape) * self.like.dtype.itemsize


@attrs.frozen(eq=False)
class Instruction:
    reads: tuple[Value, ...]
    makes: tuple[Value, ...]
    writes: tuple[int, ...] = attrs.field(default=(), kw_only=True)  # places in `reads`
    node: Node | None = attrs.field(default=None, kw_only=True)  # the op that it is a part of

    @property
    def written(self) -> list[Value]:
        return [self.reads[i].memory for i in self.writes]

    def label(self) -> str:
        return type(self).__name__.lower()


@attrs.frozen(eq=False)
class Compute(Instruction):
    """Each rank runs `task`. It reads the operands, then the keys; a key's place in `scalars` has a `Argument`."""

    task: Task
    scalars: tuple[Any, ...]

    def label(self) -> str:
        return self.task.name

    def work(self) -> Work:
        likes = [value.like for value in self.reads + self.makes if value.like is not None]
        mesh = next(like.layout.mesh for like in likes if isinstance(like, TensorMeta))
        return self.task.work(
            [x.layout if isinstance(x, TensorMeta) else Layout.whole(x.shape, mesh, x.dtype) for x in likes]
        )


@attrs.frozen(eq=False)
class Plain(Instruction):
    """An op on plain tensors, whose results are the leaves `picks` of what it returns, or else all of it."""

    call: LocalCall
    picks: tuple[int, ...] | None

    def label(self) -> str:
        return str(self.call.fn)


@attrs.frozen(eq=False)
class Reshard(Instruction):
    """Runs `plan` on the first value that it reads, into the second if there is one."""

    plan: Plan
    borrow: bool

    def label(self) -> str:
        return f"[{'; '.join(map(str, self.plan.steps)) or 'copy'}]"


@attrs.frozen(eq=False)
class StartBucket(Instruction):
    """Starts a bucket of transfers. It makes the flight, which a `WaitBucket` reads."""

    transfers: tuple[Reshard, ...]

    def label(self) -> str:
        counts = collections.Counter(transfer.label() for transfer in self.transfers)
        size = format_bytes(busiest_bytes(transfer.plan for transfer in self.transfers))
        return f"start {' '.join(f'{n} x ' * (n > 1) + label for label, n in counts.items())} of {size} "


@attrs.frozen(eq=False)
class WaitBucket(Instruction):
    transfers: tuple[Reshard, ...]


@attrs.frozen(eq=False)
class Unwrap(Instruction):
    """A replicated tensor's first shard, as a plain tensor."""


@attrs.frozen(eq=False)
class Draw(Instruction):
    """Takes a random key, as `draw_key` does with these arguments."""

    meta: TensorMeta
    generator: Any
    steady: bool


@attrs.frozen(eq=False)
class Emit(Instruction):
    """Hands over the gradient of input `index`."""

    index: int

    def label(self) -> str:
        return f"gradient of input {self.index} = "


@attrs.frozen(eq=False, repr=False)
class Program:
    inputs: tuple[Value, ...]
    body: tuple[Instruction, ...]
    outputs: tuple[Value, ...]

    def transfers(self) -> Iterator[Reshard]:
        for instruction in self.body:
            if isinstance(instruction, Reshard | StartBucket):
                yield from instruction.transfers if isinstance(instruction, StartBucket) else [instruction]

    def written(self) -> set[Value]:
        """The memory that it writes to."""
        return {memory for instruction in self.body for memory in instruction.written}

    def last_uses(self) -> list[list[Value]]:
        """For each instruction, the values that are not needed after it."""
        needed, found = set(self.outputs), []
        for instruction in reversed(self.body):
            found.append([v for v in dict.fromkeys(instruction.reads + instruction.makes) if v not in needed])
            needed.update(instruction.reads)
        return found[::-1]

    def numbers(self) -> dict[Value, int]:
        made = (value for instruction in self.body for value in instruction.makes)
        return {value: i for i, value in enumerate((*self.inputs, *made))}

    def __repr__(self) -> str:
        numbers = self.numbers()

        def listed(values: Sequence[Value], typed: bool = False) -> str:
            return ", ".join(f"v{numbers[value]}" + (_type(value.like) if typed else "") for value in values)

        lines = [f"given {listed([value], True)}" for value in self.inputs]
        for instruction, dead in zip(self.body, self.last_uses(), strict=True):
            made = listed(instruction.makes, True) + " = " * bool(instruction.makes)
            notes = [instruction.node.module] if instruction.node and instruction.node.module else []
            notes += [f"frees {listed(dead)}"] * bool(dead)
            lines.append(
                f"{made}{instruction.label()}({listed(instruction.reads)})" + f"  # {'; '.join(notes)}" * bool(notes)
            )
        return "\n".join([*lines, f"return {listed(self.outputs)}".strip()])


def _type(like: AbstractValue | None) -> str:
    return (
        ""
        if like is None
        else f": {list(like.shape)}" + (f" {like.layout.spec}" if isinstance(like, TensorMeta) else "").rstrip()
    )
