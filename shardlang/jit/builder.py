"""An evaluator that writes down all that happens to its tensors, as the instructions of a lowered program."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.graph.evaluator import Evaluator
from shardlang.graph.program import Apply, Compute, Draw, Instruction, Reshard, Scope, Unwrap, Value, results_of
from shardlang.graph.recording import Recorder
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.rules.call import leaves_of
from shardlang.rules.schemas import is_view, written_leaves
from shardlang.rules.traits import Phase
from shardlang.tensor.abstract import AbstractValue, abstract_tensor, abstract_value
from shardlang.tensor.actions import Argument, LocalCall, Task, move
from shardlang.tensor.local_shards import LocalShards
from shardlang.tensor.random_keys import Key
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.write_through import current


class ProgramBuilder(Evaluator):
    """A `Value` stands for a list of shards, which aliases of a `LocalShards` share, or for a fake plain tensor."""

    def __init__(self, backward: bool) -> None:
        super().__init__()
        self.backward, self.recorder = backward, Recorder()
        self.phase = Phase.BACKWARD if backward else Phase.FORWARD
        self.keys: dict[int, Value] = {}  # by the key that the trace drew, so that a replayed draw is the same
        self.to_draw: Iterator[int] = iter(())  # the keys that the trace drew for the running op
        self.inputs: list[Value] = []
        self.body: list[Instruction] = []
        self._values: dict[int, tuple[Any, Value]] = {}

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        self.recorder.scopes.forced = Scope(backward=self.backward)
        with self.running(self.recorder, plain=True), _PlainOps(self):
            yield

    def add_input(self, meta: AbstractValue) -> torch.Tensor:
        tensor = abstract_tensor(meta)
        self.inputs.append(
            self._name(tensor._local.shards if isinstance(tensor, ShardedTensor) else tensor, Value(meta))
        )
        return tensor

    def add_key(self, traced: int) -> None:
        self.inputs.append(self.keys.setdefault(traced, Value(None)))

    def value_of(self, tensor: torch.Tensor) -> Value:
        """A value with exactly this tensor's meta."""
        if not isinstance(tensor, ShardedTensor):
            return self._values[id(tensor)][1]
        local = current(tensor._local)
        if self._value(local).meta is not local.meta:
            local = move(local, plan_between(local.meta.layout, local.meta.layout), borrow=local.plain is None)
        return self._value(local)

    def moved(self, plan: Plan, source: LocalShards, result: LocalShards, into: bool, borrow: bool) -> None:
        read = self._value(source)
        if into:
            self._add(Reshard, (read, self._value(result)), (), plan, False, writes=(1,))
        else:
            made = Value(result.meta, read if borrow and not plan.communicates else None)
            self._add(Reshard, (read,), (self._name(result.shards, made),), plan, borrow)

    def computed(
        self, task: Task, operands: Sequence[LocalShards], scalars: Sequence[Any], results: Sequence[LocalShards]
    ) -> None:
        reads = [*map(self._value, operands), *(self._values[id(s)][1] for s in scalars if isinstance(s, Key))]
        numbers, base = itertools.count(len(operands)), None if task.offsets is None else reads[0]
        makes = tuple(self._name(local.shards, Value(local.meta, base)) for local in results)
        others = tuple(Argument(next(numbers)) if isinstance(s, Key) else s for s in scalars)
        self._add(Compute, tuple(reads), makes, task, others, writes=task.writes)

    def became_plain(self, local: LocalShards, tensor: Any) -> None:
        read = self._value(local)
        self._add(Unwrap, (read,), (self._name(tensor, Value(abstract_value(tensor), read)),))

    def drew(self, key: int, *how: Any) -> None:
        traced = next(self.to_draw)
        if traced not in self.keys:
            self.keys[traced] = Value(None)
            self._add(Draw, (), (self.keys[traced],), *how)
        self._name(key, self.keys[traced])

    def plain(self, op: Any, args: tuple, kwargs: dict, result: Any) -> None:
        tensors = leaves_of((args, kwargs), _torch.FakeTensor)
        targets = list(map(id, written_leaves(op, args, kwargs)))
        reads = tuple(self._values[id(tensor)][1] for tensor in tensors)
        new, picks = results_of(result, lambda leaf: isinstance(leaf, torch.Tensor) and id(leaf) not in targets)
        makes = tuple(self._name(t, Value(abstract_value(t), reads[0] if is_view(op) else None)) for t in new)
        writes = tuple(i for i, tensor in enumerate(tensors) if id(tensor) in targets)
        self._add(Apply, reads, makes, LocalCall.of(op, args, kwargs, _torch.FakeTensor), picks, writes=writes)

    def _value(self, local: LocalShards) -> Value:
        return self._values[id(local.shards if local.plain is None else local.plain)][1]

    def _name(self, thing: Any, value: Value) -> Value:
        self._values[id(thing)] = thing, value
        return value

    def _add(self, kind: Any, *fields: Any, writes: tuple[int, ...] = ()) -> None:
        self.body.append(kind(*fields, writes=writes, node=self.recorder.latest))


class _PlainOps(_torch.TorchDispatchMode):
    def __init__(self, builder: ProgramBuilder) -> None:
        super().__init__()
        self.builder = builder

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, ShardedTensor) for kind in types):
            return NotImplemented
        result = op(*args, **kwargs or {})
        # These ask about a tensor's type, and not its data.
        asks = op.namespace == "prim" or op is torch.ops.aten.promote_types.default or isinstance(result, torch.dtype)
        if not asks:
            self.builder.plain(op, args, kwargs or {}, result)
        return result
