"""Lets a rank's autograd graph read an operand without keeping it, such as a weight that was gathered for one use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from shardlang import _torch

Tensor = torch.Tensor
_ALIGNMENT = 16  # bytes, which some kernels need


class _Part(NamedTuple):
    """What is saved in the place of a view of an operand."""

    operand: int
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class Loan:
    """The operands from `first` on. Forward saves only which parts of them it read, and backward gets them again."""

    def __init__(self, first: int, count: int) -> None:
        self._operands = range(first, count)
        self._shards: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def lending(self, shards: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """A block for either pass. It gives the shards to use, which lie in memory the same way both times."""
        self._shards = {i: _dense(shards[i]) for i in self._operands}
        try:
            yield [self._shards.get(i, shard) for i, shard in enumerate(shards)]
        finally:
            self._shards = {}

    def saving(self) -> contextlib.AbstractContextManager:
        """The block in which the graph is made."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def release(self, leaves: Sequence[Tensor | None]) -> None:
        """The graph also holds its leaves, of which it needs only the shapes."""
        for leaf in (leaves[i] for i in self._operands):
            if leaf is not None and not _torch.is_faking():
                leaf.data = leaf.new_empty(()).expand(leaf.shape)

    def _pack(self, tensor: Tensor) -> Tensor | _Part:
        for i, shard in self._shards.items():
            offset = int(tensor.storage_offset() - shard.storage_offset())
            is_same_memory = _torch.storage_id(tensor) == _torch.storage_id(shard) and tensor.dtype == shard.dtype
            if is_same_memory and 0 <= offset < shard.numel():
                return _Part(i, tensor.shape, tensor.stride(), offset)
        return tensor.detach()

    def _unpack(self, saved: Tensor | _Part) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        shard = self._shards[saved.operand]
        return shard.as_strided(saved.shape, saved.stride, shard.storage_offset() + saved.offset)


def _dense(shard: Tensor) -> Tensor:
    is_aligned = not shard.storage_offset() * shard.itemsize % _ALIGNMENT
    return shard.contiguous() if is_aligned else shard.clone(memory_format=torch.contiguous_format)
