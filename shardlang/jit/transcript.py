"""Notes all that happens to tensors without data, as the instructions of a program."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.errors import FallbackWarning
from shardlang.graph.recording import Recorder
from shardlang.graph.scopes import Scope
from shardlang.jit.blanks import AbstractValue, abstract_tensor, abstract_value, without_data
from shardlang.jit.program import Compute, Draw, Instruction, Plain, Reshard, Unwrap, Value
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.rules.call import leaves, leaves_of, substitute
from shardlang.rules.schemas import is_view, written_leaves
from shardlang.rules.traits import Phase
from shardlang.tensor import observers
from shardlang.tensor.actions import Argument, LocalCall, Task, move
from shardlang.tensor.local_shards import LocalShards
from shardlang.tensor.random_keys import Key
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.write_through import current


class Transcript(observers.Observer):
    """A `Value` stands for a list of shards, which aliases of a `LocalShards` share, or for a fake plain tensor."""

    def __init__(self, backward: bool) -> None:
        self.backward, self.recorder = backward, Recorder()
        self.phase = Phase.BACKWARD if backward else Phase.FORWARD
        self.keys: dict[int, Value] = {}  # by the key that the trace drew, so that a replayed draw is the same
        self.to_draw: Iterator[int] = iter(())  # the keys that the trace drew for the running op
        self.inputs: list[Value] = []
        self.body: list[Instruction] = []
        self._values: dict[int, tuple[Any, Value]] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.recorder.scopes.forced = Scope(backward=self.backward)
        with (
            without_data(self.recorder, self) as self.stack,
            torch.no_grad(),
            _torch.without_autocast(),
            warnings.catch_warnings(action="ignore", category=FallbackWarning),  # the trace has warned
            _PlainOps(self),
        ):
            yield

    def add_input(self, like: AbstractValue) -> torch.Tensor:
        tensor = abstract_tensor(like)
        self.inputs.append(
            self._name(tensor._local.shards if isinstance(tensor, ShardedTensor) else tensor, Value(like))
        )
        return tensor

    def add_key(self, traced: int) -> None:
        self.inputs.append(self.keys.setdefault(traced, Value(None)))

    def value_of(self, tensor: torch.Tensor) -> Value:
        """A value with exactly this tensor's form."""
        if not isinstance(tensor, ShardedTensor):
            return self._values[id(tensor)][1]
        local = current(tensor._local)
        if self._value(local).like is not local.meta:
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
        slots, base = itertools.count(len(operands)), None if task.offsets is None else reads[0]
        makes = tuple(self._name(local.shards, Value(local.meta, base)) for local in results)
        others = tuple(Argument(next(slots)) if isinstance(s, Key) else s for s in scalars)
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
        reads, slots = tuple(self._values[id(t)][1] for t in tensors), itertools.count()
        new = {i: t for i, t in enumerate(leaves(result)) if isinstance(t, torch.Tensor) and id(t) not in targets}
        makes = tuple(self._name(t, Value(abstract_value(t), reads[0] if is_view(op) else None)) for t in new.values())
        call = LocalCall(op, *substitute((args, kwargs), _torch.FakeTensor, lambda _: Argument(next(slots))))
        picks = None if new.get(0) is result and result is not None else tuple(new)
        self._add(Plain, reads, makes, call, picks, writes=tuple(i for i, t in enumerate(tensors) if id(t) in targets))

    def _value(self, local: LocalShards) -> Value:
        return self._values[id(local.shards if local.plain is None else local.plain)][1]

    def _name(self, thing: Any, value: Value) -> Value:
        self._values[id(thing)] = thing, value
        return value

    def _add(self, kind: Any, *fields: Any, writes: tuple[int, ...] = ()) -> None:
        self.body.append(kind(*fields, writes=writes, node=self.recorder.latest))


class _PlainOps(_torch.TorchDispatchMode):
    def __init__(self, transcript: Transcript) -> None:
        super().__init__()
        self.transcript = transcript

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, ShardedTensor) for kind in types):
            return NotImplemented
        result = op(*args, **kwargs or {})
        asks = op.namespace == "prim" or isinstance(result, torch.dtype)  # about a tensor's type, and not its data
        if not asks:
            self.transcript.plain(op, args, kwargs or {}, result)
        return result
