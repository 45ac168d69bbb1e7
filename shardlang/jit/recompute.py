"""Recomputation: backward runs some of forward's instructions again, so that their results need not be saved.

It is a pass over the lowered programs. So what is made again has the same layout, the same random key and the same
kernel as the first time, and a collective that it repeats is in plain sight. `budget.py` chooses what to recompute.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.graph.nodes import Node
from shardlang.graph.program import Apply, Compute, Emit, Instruction, Program, Reshard, Value
from shardlang.jit.passes import drop_dead
from shardlang.tensor.random_keys import draws

_CAST = torch.ops.aten._to_copy.default


@attrs.frozen(eq=False)
class Producer:
    """An instruction of forward that makes new memory, and then those that write to that memory."""

    steps: tuple[Instruction, ...]
    reads: tuple[Value, ...]  # the other memory that they read
    is_repeatable: bool  # whether running them again in backward gives the same values, and changes nothing else

    @property
    def makes(self) -> tuple[Value, ...]:
        return self.steps[0].makes


class Recomputation:
    """What can be recomputed of `forward`, whose first `results` outputs go to the caller, and the rest to backward.

    Of the inputs that are not saved anyway, only `weights` may be read again, as the caller may overwrite the others
    before backward. `overwritten` is the saved memory that a backward program writes to.
    """

    def __init__(
        self, forward: Program, results: int, weights: Collection[Value], overwritten: Collection[Value] = ()
    ) -> None:
        self.forward, self._results, self.weights = forward, results, weights
        self.saved = dict.fromkeys(value.memory for value in forward.outputs[results:])
        # The memory that stays whether or not it is saved.
        self.callers = {value.memory for value in forward.inputs + forward.outputs[:results]}
        self._written = forward.written() | set(overwritten)
        stable = {value for value in weights if value not in self._written}
        # The memory that may have changed by the time that it would be read again.
        self.unreadable = (self.callers - self.saved.keys() - stable) | set(overwritten)
        self._places = {step: place for place, step in enumerate(forward.body)}
        self.producers = list(self._find_producers(overwritten))
        self.repeated_moves = functools.cache(self._repeated_moves)
        self.producer_of = {memory: producer for producer in self.producers for memory in producer.makes}

    def _repeated_moves(self, backward: Program) -> dict[Reshard, Reshard]:
        """Backward's moves that forward made too, such as a weight's gather, each with forward's own."""
        origins = self._origins(backward)
        makers = self.forward.makers | backward.makers
        changing = self._written | backward.written()
        changing |= {step.reads[0].memory for step in backward.body if isinstance(step, Emit)}

        def contents(value: Value) -> tuple[Hashable, int]:
            """What a sharded value's memory holds, and where in that the value starts."""
            value = origins.get(value, value)
            step = makers.get(value)
            if isinstance(step, Compute) and step.reads and _is_comparable(step.reads[0], changing):
                source = step.reads[0]
                if step.task.offsets is not None:
                    held, offset = contents(source)
                    return held, offset + step.task.offsets[step.makes.index(value)]
                if step.task.op is _CAST:
                    return (contents(source), _placing(source), _placing(value)), 0
            return value, 0

        def moves(program: Program) -> Iterator[tuple[Hashable, Reshard]]:
            for step in program.transfers():
                ends = step.reads + step.makes
                if step.makes and step.plan.communicates and all(_is_comparable(end, changing) for end in ends):
                    yield (contents(step.reads[0]), *map(_placing, ends), step.plan, step.borrow), step

        earlier = collections.defaultdict(list)
        for key, step in moves(self.forward):
            earlier[key].append(step)
        # Backward meets the uses of a shared weight in the opposite order.
        return {step: earlier[key].pop() for key, step in moves(backward) if earlier[key]}

    def applied(self, chosen: Collection[Producer], backward: Program) -> tuple[Program, Program]:
        """Both programs, with the `chosen` producers run again just before backward first needs what they make.

        The forward program does not depend on which `backward` is given.
        """
        forward, origins = self.forward, self._origins(backward)
        dropped = {memory for producer in chosen for memory in producer.makes}
        kept = {own: value for own, value in origins.items() if value.memory not in dropped}
        copies = {value: own for own, value in kept.items()}
        for producer in self.producers:
            for value in (value for step in producer.steps for value in step.reads) if producer in chosen else ():
                if value.memory not in dropped and value not in copies:
                    copies[value] = Value(value.meta)
                    kept[copies[value]] = value
        replay = _Replay(self, copies)
        stands_for = {own: value for own, value in origins.items() if own not in kept}
        shared = {own: move for own, move in self.repeated_moves(backward).items() if move.makes[0] in dropped}
        stands_for |= {own.makes[0]: move.makes[0] for own, move in shared.items()}
        renamed: dict[Value, Value] = {}
        for step in backward.body:
            if step not in shared:
                needed = {own: stands_for[own] for own in step.reads if own in stands_for}
                replay.make(needed.values())
                renamed |= {own: copies[value] for own, value in needed.items()}
                replay.body.append(step if renamed.keys().isdisjoint(step.reads) else _renamed(step, renamed))
        outputs = (*forward.outputs[: self._results], *kept.values())
        inputs = (*kept, *backward.inputs[len(origins) :])
        return (
            drop_dead(attrs.evolve(forward, outputs=outputs)),
            drop_dead(Program(inputs, tuple(replay.body), backward.outputs)),
        )

    def steps_for(self, value: Value) -> Iterable[tuple[int, Instruction]]:
        """The instructions that make and fill a value, with their places in forward."""
        steps = self.producer_of[value].steps if value.base is None else [self.forward.makers[value]]
        return [(self._places[step], step) for step in steps]

    def _origins(self, backward: Program) -> dict[Value, Value]:
        """For each input of backward that was saved, forward's output."""
        return dict(zip(backward.inputs, self.forward.outputs[self._results :], strict=False))

    def _find_producers(self, overwritten: Collection[Value]) -> Iterator[Producer]:
        writers = collections.defaultdict(list)
        for step in self.forward.body:
            for memory in dict.fromkeys(step.written):
                writers[memory].append(step)
        inputs = set(self.forward.inputs)

        def finds_the_same(step: Instruction, memory: Value) -> bool:
            is_final = all(self._places[writer] < self._places[step] for writer in writers.get(memory, ()))
            return is_final and not (memory in inputs and memory in self.unreadable)

        for maker in self.forward.body:
            if maker.makes and all(value.base is None for value in maker.makes):
                own = set(maker.makes)
                later = sorted(
                    {step for memory in own for step in writers.get(memory, ())}, key=self._places.__getitem__
                )
                steps = (maker, *later)
                reads = [(step, value.memory) for step in steps for value in step.reads if value.memory not in own]
                is_repeatable = (
                    all(_is_repeatable(step) and own.issuperset((*step.makes, *step.written)) for step in steps)
                    and all(finds_the_same(step, memory) and memory not in overwritten for step, memory in reads)
                    and own.isdisjoint(overwritten)
                )
                yield Producer(steps, tuple(dict.fromkeys(memory for _, memory in reads)), is_repeatable)


class _Replay:
    """Writes a backward program's `body`. `copies` has the values of forward that backward has so far."""

    def __init__(self, recomputation: Recomputation, copies: dict[Value, Value]) -> None:
        self._recomputation, self._copies = recomputation, copies
        self._node = functools.cache(_in_backward)
        self.body: list[Instruction] = []

    def make(self, values: Iterable[Value]) -> None:
        """Add the instructions that these still need, in forward's order."""
        waiting, steps = list(values), dict[int, Instruction]()
        while waiting:
            value = waiting.pop()
            for place, step in () if value in self._copies else self._recomputation.steps_for(value):
                if place not in steps:
                    steps[place] = step
                    waiting += step.reads
        for place in sorted(steps):
            self.body.append(_renamed(steps[place], self._copies, node=self._node(steps[place].node)))


def _in_backward(node: Node | None) -> Node | None:
    return node and attrs.evolve(node, backward=True)


def _renamed(step: Any, names: dict[Value, Value], **changes: Any) -> Instruction:
    """`step` on the values that `names` gives. It makes new ones, which `names` gains."""
    reads = tuple(names.get(value, value) for value in step.reads)
    for value in step.makes:
        names[value] = Value(value.meta, value.base and names.get(value.base, value.base))
    return attrs.evolve(step, reads=reads, makes=tuple(names[value] for value in step.makes), **changes)


def _is_repeatable(step: Instruction) -> bool:
    if isinstance(step, Reshard):
        return True
    if isinstance(step, Apply):
        if draws(step.op, step.call.args, step.call.kwargs) or torch.Tag.inplace_view in step.op.tags:
            return False  # a plain tensor draws from PyTorch's generator, and has no key
    elif not isinstance(step, Compute) or (step.task.joint and step.task.joint.may_give_up):
        return False
    if _torch.aten_name(step.op if isinstance(step, Apply) else step.task.op) == "mkldnn_rnn_layer":
        return False  # it fills its workspace only while gradients are enabled
    # A compiler may round the second run differently, and an index such as `topk`'s would then disagree with what
    # was saved.
    reads_floats = any(value.meta and value.meta.dtype.is_floating_point for value in step.reads)
    makes_indices = any(value.meta.dtype is torch.int64 and value.meta.ndim for value in step.makes)
    return not (reads_floats and makes_indices)


def _is_comparable(value: Value, changing: Collection[Value]) -> bool:
    """Whether its memory, offset and strides say what it holds. A complex view may also be a conjugate."""
    return value.is_sharded and value.memory not in changing and not value.memory.meta.dtype.is_complex


def _placing(value: Value) -> Hashable:
    return value.meta.layout, value.meta.stride, value.meta.device
