"""Which operands a function of shards writes to.

A shard may be a gathered copy, or stand for several ranks, so the function never writes to one. It gets a copy of
each operand that it writes to, and returns that as a further result, which `copy_` takes to the caller's tensor.
So views, version counters, autograd and `jit` see an ordinary write. Any other write is refused before it happens.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from shardlang import _torch
from shardlang.rules.binding import Binding
from shardlang.rules.schemas import written_leaves, written_names
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.wrappers import innermost


class Write(NamedTuple):
    operand: int
    tracked: bool = False  # whether autograd records it
    result: int | None = None  # the result that is this operand
    dispatched: bool = True  # if not, a kernel wrote to the memory itself
    visible: bool = True  # false if one device writes to a temporary, such as that of `contiguous()`


def merged(seen: Iterable[Sequence[Any]]) -> list[Write]:
    """One write for each operand, from those that the ranks saw."""
    found: dict[int, Write] = {}
    for new in map(Write._make, seen):
        old = found.get(new.operand, new)
        found[new.operand] = new._replace(
            tracked=old.tracked or new.tracked,
            result=new.result if new.result == old.result else None,
            dispatched=old.dispatched and new.dispatched,
        )
    return [found[operand] for operand in sorted(found)]


class BeforeWrites(_torch.QuietMode):
    """Calls `notify` with the place of one of `tensors`, before an op writes to it or to a view of it."""

    def __init__(self, tensors: Sequence[torch.Tensor], notify: Callable[[int], None]) -> None:
        super().__init__()
        self.storages, self.notify = list(map(_torch.storage_id, tensors)), notify
        self.saw_random_op = False

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        writes, is_seeded = _effects(op)
        self.saw_random_op |= is_seeded
        # A batch norm writes its statistics only in training.
        if writes and not (_torch.undeclared_writes(op) and args[5:6] == (False,)):
            for target in written_leaves(op, args, kwargs or {}):
                storage = _torch.storage_id(target) if target is not None and target.layout == torch.strided else None
                for place in (place for place, own in enumerate(self.storages) if own == storage):
                    self.notify(place)
        return op(*args, **kwargs or {})


@functools.cache
def _effects(op: Any) -> tuple[bool, bool]:
    return bool(written_names(op)), torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def splittable(binding: Binding, written: Iterable[int]) -> set[str]:
    """The indices that may still be split. If a written operand lacks one, its replicas would get different writes."""
    return set(binding.free).intersection(*(itertools.chain(*binding.inputs[i]) for i in written))


def changed(copy: torch.Tensor, original: torch.Tensor) -> bool:
    """Whether the values differ, as they do after a write that PyTorch does not see: Triton's, or NumPy's."""
    if copy.is_meta or isinstance(copy, _torch.FakeTensor):
        return False
    return bool(((copy != original) & ((copy == copy) | (original == original))).any())


def may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether both would lie in one storage on one device, with neither wholly before the other."""
    (storage, start, end), (other, other_start, other_end) = _extent(first), _extent(second)
    return storage == other and max(start, other_start) < min(end, other_end)


def _extent(tensor: torch.Tensor) -> tuple[int, int, int]:
    tensor = innermost(tensor)
    if isinstance(tensor, ShardedTensor):
        local = tensor._local
        while local.write_through is not None:
            local = local.write_through.source
        storage = id(local.memory)
    else:
        storage = _torch.storage_id(tensor)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, length = int(tensor.storage_offset()), last + 1 if tensor.numel() else 0
    return storage, start * tensor.itemsize, (start + length) * tensor.itemsize
