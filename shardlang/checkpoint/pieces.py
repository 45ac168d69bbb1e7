"""A tensor as boxes that files can hold, and what all file formats have in common."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from shardlang.core.cuts import Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.write_through import refreshed

MAX_BOXES = 64  # a shard in more pieces than this goes through a plain cut


class Box(NamedTuple):
    offsets: tuple[int, ...]
    data: torch.Tensor  # a view of a shard


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Source(Protocol):
    """Files that are open for reading. Every failure is a `ShardingError`."""

    identity: str  # differs between two saves
    entries: dict[str, Stored | None]  # None for a value that is not a tensor
    paths: dict[str, tuple]  # where each key lay in the nested state

    def verify(self, key: str, offsets: tuple[int, ...], shape: tuple[int, ...]) -> None: ...
    def read(self, key: str, box: Box) -> None: ...
    def value(self, key: str) -> Any: ...


def in_boxes(layout: Layout) -> Layout:
    """The nearest layout whose shards are final values, in few boxes."""
    pieces = math.prod(holding.count_intervals() for holding in layout.holdings(0))
    plain = [(Factor(size, axes_of(cut)),) for size, cut in zip(layout.shape, layout.cuts, strict=True)]
    return layout.reduced().with_cuts(plain if pieces > MAX_BOXES else layout.cuts)


def boxes(tensor: torch.Tensor, once: str | None = None) -> Iterator[Box]:
    """The boxes that this process holds. With `once`, which is a key, only one of a box's replicas gives it."""
    if not isinstance(tensor, ShardedTensor):
        yield from [Box((0,) * tensor.ndim, tensor.detach())] * bool(tensor.numel())
        return
    local, layout = refreshed(tensor._local), tensor.sharding
    for position, shard in zip(local.meta.positions, local.shards, strict=True):
        replicas = layout.mesh.group(position, layout.replica_axes)
        if once is None or position == replicas[zlib.crc32(once.encode()) % len(replicas)]:
            spans = [[(a, h.below(a), b - a) for a, b in h.intervals() if b > a] for h in layout.holdings(position)]
            for box in itertools.product(*spans):
                yield Box(tuple(start for start, _, _ in box), shard[tuple(slice(at, at + n) for _, at, n in box)])


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements, as the entries of tied weights are."""
    if isinstance(tensor, ShardedTensor):
        return id(tensor._local.memory), tensor._local.meta, tensor._local.offset
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
