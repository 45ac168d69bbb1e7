"""The pass that gathers all the local compute between two collectives into one `Region`, for a compiler.

A region returns no view, and is given no two views of memory that it writes to, so it is a function that a compiler
or a CUDA graph can run on copies. A large stretch is cut where the model's repeated blocks begin, so that the blocks
become equal regions, and so that gradients leave while backward goes on.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang.graph.nodes import block_of
from shardlang.graph.program import Apply, Compute, Draw, Emit, Instruction, Program, Reshard, Unwrap, Value, together
from shardlang.plans.steps import Exchange, Plan
from shardlang.runtime.transport import identity
from shardlang.tensor import checks
from shardlang.tensor.gradients import IN_FLIGHT_BYTES

MAX_UNCUT = 1000  # instructions


@attrs.frozen(eq=False)
class Region(Instruction):
    """Runs `program`, which communicates nothing."""

    program: Program
    worth_compiling: bool = True


def with_regions(program: Program, takes: Callable[[Any], bool], kept: Collection[Value] = ()) -> Program:
    """`takes` says if a region may hold a `Compute` or an `Apply`. Its region returns a value of `kept` in any case."""

    def is_local(step: Instruction) -> bool:
        if isinstance(step, Reshard):
            return only_slices(step)
        return takes(step) if isinstance(step, Compute | Apply) else isinstance(step, Draw | Emit | Unwrap)

    stretches: list[tuple[bool, list[Instruction]]] = []
    for local, steps in itertools.groupby(program.body, is_local):
        stretches += [(True, part) for part in _cut(list(steps))] if local else [(False, list(steps))]
    needed, parts = {*program.outputs, *kept}, []
    for local, stretch in reversed(stretches):
        parts.append(_around_region(stretch, needed, program.makers) if local else stretch)
        needed.update(value for step in parts[-1] for value in step.reads)
    body: list[Any] = [step for part in reversed(parts) for step in part]
    if sum(isinstance(step, Region) for step in body) > 1:  # there a lone op would gain nothing
        body = [attrs.evolve(step, worth_compiling=False) if _is_lone_op(step) else step for step in body]
    return attrs.evolve(program, body=tuple(body))


def local_part(plan: Plan, position: int) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """What makes a rank's new shard from its old one, if that is one box of it or takes nothing from it."""
    if not plan.steps:
        return operator.itemgetter(...)
    step, *others = plan.steps
    if others or not isinstance(step, Exchange) or step.mirrored or any(step.shift):
        return None
    transfers, shape = step.route.incoming(position), plan.dst.local_shape(position)
    if not transfers:  # an empty shard, or a term that adds nothing to a pending reduction
        fill = identity(plan.dst.reduction, plan.dst.dtype) if plan.dst.pending else 0
        return operator.methodcaller("new_full", shape, fill)
    if len(transfers) != 1 or transfers[0].sender != position:
        return None
    slices = []
    for stripes, size in zip(transfers[0].taken, shape, strict=True):
        levels = [level for level in stripes[0].levels if level[0] != 1]
        if len(stripes) != 1 or levels != ([] if size == 1 else [(size, 1)]):
            return None
        slices.append(slice(stripes[0].start, stripes[0].start + size))
    return operator.itemgetter((*slices, ...))


def only_slices(step: Reshard) -> bool:
    """Whether each rank of this process has a `local_part` for the move."""
    mesh, ends = step.plan.dst.mesh, (*step.reads, *step.makes)
    if step.writes or step.plan.communicates or step.plan.src.mesh != mesh or len({v.meta.device for v in ends}) > 1:
        return False
    return all(local_part(step.plan, position) for position in checks.transport(mesh).positions(mesh))


def _cut(stretch: list[Instruction]) -> Iterator[list[Instruction]]:
    gradients = [step.reads[0] for step in stretch if isinstance(step, Emit)]
    unreduced = sum(value.nbytes for value in gradients if value.is_sharded and value.meta.layout.pending)
    if len(stretch) <= MAX_UNCUT and unreduced <= IN_FLIGHT_BYTES:
        yield stretch
        return
    start, block = 0, None
    for place, step in enumerate(stretch):
        if step.node is not None and not _is_view(step):
            before, block = block, block_of(step.node.module)
            if block != before and place > start:
                yield stretch[start:place]
                start = place
    yield stretch[start:]


def _around_region(stretch: list[Instruction], needed: set[Value], makers: dict[Value, Any]) -> list[Instruction]:
    """The keys that the stretch draws, its region, the views that are `needed` later, and its gradients."""
    draws = [step for step in stretch if isinstance(step, Draw)]
    emits = together([step for step in stretch if isinstance(step, Emit)])
    steps = [step for step in stretch if not isinstance(step, Draw | Emit)]
    if all(map(_is_view, steps)):
        return stretch
    made = {value for step in steps for value in step.makes}
    wanted = made & needed | {step.reads[0] for step in emits}
    after = []
    for step in reversed(steps):
        if _is_view(step) and not wanted.isdisjoint(step.makes):
            after.append(step)
            wanted.difference_update(step.makes)
            wanted.update(step.reads)
    steps = _with_written_views(_without_unread_views(steps), makers)
    made = {value for step in steps for value in step.makes}
    reads = tuple(dict.fromkeys(value for step in steps for value in step.reads if value not in made))
    makes = tuple(value for step in steps for value in step.makes if value in wanted)
    written = {memory for step in steps for memory in step.written}
    writes = tuple(i for i, value in enumerate(reads) if value.memory in written)
    return [*draws, Region(reads, makes, Program(reads, tuple(steps), makes), writes=writes), *after[::-1], *emits]


def _without_unread_views(steps: Sequence[Instruction]) -> list[Instruction]:
    read, kept = set[Value](), []
    for step in reversed(steps):
        if not _is_view(step) or not read.isdisjoint(step.makes):
            kept.append(step)
            read.update(step.reads)
    return kept[::-1]


def _with_written_views(steps: Sequence[Instruction], makers: dict[Value, Any]) -> list[Instruction]:
    """The steps, after those that take their earlier views of memory that they write to."""
    written, found = {memory for step in steps for memory in step.written}, dict[Instruction, None]()

    def add(step: Instruction) -> None:
        for value in step.reads:
            if value.base is not None and value.memory in written and _is_view(makers[value]):
                add(makers[value])
        found[step] = None

    for step in steps:
        add(step)
    return list(found)


def _is_view(step: Instruction) -> bool:
    if isinstance(step, Reshard) and not (only_slices(step) and step.plan.src.pending == step.plan.dst.pending):
        return False
    return bool(step.makes) and not step.writes and all(value.base is not None for value in step.makes)


def _is_lone_op(step: Instruction) -> bool:
    return isinstance(step, Region) and sum(not _is_view(inner) for inner in step.program.body) == 1
