"""What the gradient reducer sends during a backward program, written as instructions, so that it can be priced."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from shardlang.graph.nodes import Node
from shardlang.graph.program import Emit, Instruction, Program, Reshard, Value, bucket_of
from shardlang.plans.steps import Plan
from shardlang.runtime.buckets import shares_bucket
from shardlang.tensor.gradients import must_wait


def with_reductions(program: Program, reductions: Mapping[int, Plan]) -> Program:
    """`program` with the buckets of `GradientReducer`. `reductions` has the plan for the gradient of each input.

    The result emits only reduced gradients. It is for the models of time and memory, and is never run.
    """
    reducer = _Reducer()
    for step in program.body:
        if isinstance(step, Emit) and step.index in reductions and reductions[step.index].steps:
            maker = program.makers.get(step.reads[0])
            reducer.enqueue(step, reductions[step.index], maker and maker.node)
        else:
            reducer.body.append(step)
    reducer.finish()
    return attrs.evolve(program, body=tuple(reducer.body))


class _Bucket(NamedTuple):
    ending: list[Instruction]  # its wait, and then its gradients
    nbytes: int
    group: int | None


class _Reducer:
    def __init__(self) -> None:
        self.body: list[Instruction] = []
        self._filling: list[Reshard] = []
        self._in_flight: collections.deque[_Bucket] = collections.deque()
        self._emits: dict[Reshard, Emit] = {}

    def enqueue(self, emit: Emit, route: Plan, node: Node | None) -> None:
        term = emit.reads[0]
        reduced = Value(term.meta.with_layout(route.dst.with_dtype(term.meta.dtype)))
        transfer = Reshard(emit.reads, (reduced,), route, False, node=node)
        self._emits[transfer] = attrs.evolve(emit, reads=(reduced,))
        if not route.communicates:
            return self.body.extend([transfer, self._emits[transfer]])
        if not shares_bucket(term.nbytes):
            return self._send([transfer], emit.group)
        if not shares_bucket(term.nbytes, _unreduced_bytes(self._filling)):
            self._send_filling(emit.group)
        self._filling.append(transfer)

    def finish(self) -> None:
        self._send_filling()
        self.body += [step for bucket in self._in_flight for step in bucket.ending]

    def _send_filling(self, group: int | None = None) -> None:
        if self._filling:
            self._send(self._filling, group)
        self._filling = []

    def _send(self, transfers: list[Reshard], group: int | None) -> None:
        nbytes = _unreduced_bytes(transfers)
        while must_wait(self._in_flight, nbytes, group):
            self.body += self._in_flight.popleft().ending
        start, wait = bucket_of(transfers)
        self.body.append(start)
        self._in_flight.append(_Bucket([wait, *(self._emits[transfer] for transfer in transfers)], nbytes, group))


def _unreduced_bytes(transfers: list[Reshard]) -> int:
    return sum(transfer.reads[0].nbytes for transfer in transfers)
