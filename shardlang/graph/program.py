"""The one form of a program: a straight line of instructions that read and make values, the same for every rank.

A traced or recorded program has only `Apply` instructions, which are ops on whole tensors. Lowering replaces those
on sharded tensors with what the ranks really do, `Compute` and `Reshard`. A pass is a pure function from one
program to another.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.text import format_bytes
from shardlang.plans.steps import Plan, busiest_bytes
from shardlang.rules.call import leaves, substitute
from shardlang.rules.costs import Work
from shardlang.rules.traits import Phase
from shardlang.tensor.actions import Argument, LocalCall, Task
from shardlang.tensor.local_shards import TensorMeta

if TYPE_CHECKING:
    from shardlang.graph.nodes import Node


class Scope(NamedTuple):
    """Where in the user's model an op runs."""

    module: str = ""  # its path from the outermost module
    line: str = ""
    backward: bool = False


@attrs.frozen(eq=False)
class Value:
    """A sharded or a plain tensor; or a random key or a bucket under way, which have no `meta`."""

    meta: Any  # an `AbstractValue`, or None
    base: Value | None = None  # whose memory it may share: the first operand of a view, or of a write in place
    name: str = ""  # of a parameter or another input

    @property
    def memory(self) -> Value:
        return self if self.base is None else self.base.memory

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.meta, TensorMeta)

    def layout_on(self, mesh: Mesh) -> Layout:
        """Its layout. A plain tensor counts as replicated on `mesh`."""
        return self.meta.layout if self.is_sharded else Layout.whole(self.meta.shape, mesh, self.meta.dtype)

    @property
    def nbytes(self) -> int:
        """On the fullest rank."""
        if isinstance(self.meta, TensorMeta):
            return self.meta.layout.nbytes
        return 0 if self.meta is None else math.prod(self.meta.shape) * self.meta.dtype.itemsize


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
class Apply(Instruction):
    """An op on whole tensors. In `call`, `Argument(i)` stands for `reads[i]`."""

    call: LocalCall
    picks: tuple[int, ...] | None  # where `makes` are among the leaves of what it returns; None if that is one tensor
    phase: Phase = Phase.FORWARD
    # What the tracer knows besides.
    scope: Scope = attrs.Factory(Scope)
    backward: bool = False  # whether it belongs to the function's own backward pass
    keys: tuple[int, ...] = ()  # the random keys that it drew
    differentiates: tuple[Value, ...] = ()  # for a backward op, what its forward op read
    autograd_node: int = attrs.field(default=-1, kw_only=True)  # the number of the one that it made, or runs in

    @property
    def op(self) -> Any:
        return self.call.fn

    @property
    def result(self) -> Value | None:
        """What it makes, if it returns just one tensor."""
        return self.makes[0] if self.picks is None else None

    @functools.cached_property
    def other_arguments(self) -> str:
        """A text that is equal for two calls of an op if all but their tensors are."""
        return repr((self.call.args, self.call.kwargs))

    def arguments(self, operands: Sequence[Any]) -> tuple[tuple, dict]:
        """The call's arguments, given something for each of `reads`."""
        return substitute((self.call.args, self.call.kwargs), Argument, lambda argument: operands[argument.number])

    def picked(self, returned: Any) -> list[Any]:
        """The parts of what the call returned that `makes` stand for."""
        if self.picks is None:
            return [returned]
        found = list(leaves(returned))
        return [found[pick] for pick in self.picks]

    def label(self) -> str:
        return str(self.op)


def results_of(returned: Any, wanted: Callable[[Any], bool]) -> tuple[list[Any], tuple[int, ...] | None]:
    """The leaves of what an op returned that are `wanted`, and the `picks` that find them again."""
    found = {place: leaf for place, leaf in enumerate(leaves(returned)) if wanted(leaf)}
    return list(found.values()), None if found and found.get(0) is returned else tuple(found)


@attrs.frozen(eq=False)
class Compute(Instruction):
    """Each rank runs `task`. It reads the operands, then the keys; a key's place in `scalars` has a `Argument`."""

    task: Task
    scalars: tuple[Any, ...]

    def label(self) -> str:
        return self.task.name

    def work(self) -> Work:
        return self._work

    @functools.cached_property
    def _work(self) -> Work:
        values = [value for value in self.reads + self.makes if value.meta is not None]
        mesh = next(value.meta.layout.mesh for value in values if value.is_sharded)
        return self.task.work([value.layout_on(mesh) for value in values])


@attrs.frozen(eq=False)
class Reshard(Instruction):
    """Runs `plan` on the first value that it reads, into the second if there is one."""

    plan: Plan
    borrow: bool

    def label(self) -> str:
        return f"[{'; '.join(map(str, self.plan.steps)) or 'copy'}]"


@attrs.frozen(eq=False)
class StartBucket(Instruction):
    """Starts a bucket of transfers. It makes a value that only its `WaitBucket` reads."""

    transfers: tuple[Reshard, ...]

    def label(self) -> str:
        counts = collections.Counter(transfer.label() for transfer in self.transfers)
        size = format_bytes(busiest_bytes(transfer.plan for transfer in self.transfers))
        labels = [f"{count} x {label}" if count > 1 else label for label, count in counts.items()]
        return f"start {' '.join(labels)} of {size} "


@attrs.frozen(eq=False)
class WaitBucket(Instruction):
    transfers: tuple[Reshard, ...]

    def label(self) -> str:
        return "wait"


def bucket_of(transfers: Sequence[Reshard]) -> tuple[StartBucket, WaitBucket]:
    """The two instructions that take the place of these moves."""
    in_flight, together = Value(None), tuple(transfers)
    sources, results = tuple(t.reads[0] for t in together), tuple(t.makes[0] for t in together)
    start = StartBucket(sources, (in_flight,), together, node=together[0].node)
    return start, WaitBucket((in_flight, *sources), results, together)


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
    group: int | None = None  # the same for those that leave together, and so must not wait for one another

    def label(self) -> str:
        return f"gradient of input {self.index} = "


def together(emits: Sequence[Emit]) -> list[Emit]:
    """Copies of them, as one group."""
    return [attrs.evolve(emit, group=emits[0].index) for emit in emits]


@attrs.frozen(eq=False, repr=False)
class Program:
    inputs: tuple[Value, ...]
    body: tuple[Any, ...]  # of `Instruction`s
    outputs: tuple[Value, ...]

    def transfers(self) -> Iterator[Reshard]:
        for instruction in self.body:
            if isinstance(instruction, Reshard | StartBucket):
                yield from instruction.transfers if isinstance(instruction, StartBucket) else [instruction]

    def collectives(self, estimates: bool = True) -> Iterator[tuple[Compute, Plan]]:
        """Those that run inside its per-shard functions."""
        for step in self.body:
            if isinstance(step, Compute) and (joint := step.task.joint) and (estimates or not joint.reports_itself):
                yield from ((step, plan) for plan in joint.plans)

    def plans(self) -> list[Plan]:
        return [*(transfer.plan for transfer in self.transfers()), *(plan for _, plan in self.collectives())]

    def written(self) -> set[Value]:
        """The memory that it writes to."""
        return {memory for instruction in self.body for memory in instruction.written}

    @functools.cached_property
    def makers(self) -> dict[Value, Any]:
        return {value: step for step in self.body for value in step.makes}

    @functools.cached_property
    def readers(self) -> dict[Value, list[Any]]:
        found = collections.defaultdict(list)
        for step in self.body:
            for value in dict.fromkeys(step.reads):
                found[value].append(step)
        return found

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
            return ", ".join(f"v{numbers[value]}{_type(value) if typed else ''}" for value in values)

        lines = [f"given {listed([value], True)}" for value in self.inputs]
        for instruction, dead in zip(self.body, self.last_uses(), strict=True):
            line = f"{instruction.label()}({listed(instruction.reads)})"
            if instruction.makes:
                line = f"{listed(instruction.makes, True)} = {line}"
            notes = [instruction.node.module] if instruction.node and instruction.node.module else []
            if dead:
                notes.append(f"frees {listed(dead)}")
            lines.append(f"{line}  # {'; '.join(notes)}" if notes else line)
        return "\n".join([*lines, f"return {listed(self.outputs)}".strip()])


def _type(value: Value) -> str:
    if value.meta is None:
        return ""
    return f": {list(value.meta.shape)} {value.meta.layout.spec if value.is_sharded else ''}".rstrip()
