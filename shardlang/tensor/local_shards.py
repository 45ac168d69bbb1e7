"""What is behind a `ShardedTensor`: its metadata, and the shards that this process holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.cuts import axes_of
from shardlang.core.layout import Layout
from shardlang.rules.call import Operand, dense_stride, same_strides
from shardlang.rules.traits import NO_TRAITS, Traits
from shardlang.runtime.transport import Shards, Transport


@attrs.frozen(eq=False)
class TensorMeta(Operand):
    """All that a decision needs to know of a tensor. They are interned, so they hash by identity.

    Shards keep their dimensions in the order of `stride`, so a view that one device can take of the
    whole tensor can be taken of each shard.
    """

    transport: Transport

    @functools.cached_property
    def positions(self) -> Sequence[int]:
        return self.transport.positions(self.layout.mesh)

    @functools.cached_property
    def local_shapes(self) -> list[tuple[int, ...]]:
        return [self.layout.local_shape(position) for position in self.positions]

    @functools.cached_property
    def local_strides(self) -> list[tuple[int, ...]]:
        return [dense_stride(shape, self.stride) for shape in self.local_shapes]

    @functools.cached_property
    def of_whole(self) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]:
        """The shape, strides, dtype and device, in one look-up."""
        return self.shape, self.stride, self.dtype, self.device

    @functools.cached_property
    def expanded_dims(self) -> list[int]:
        """The dimensions that every rank has whole, and whose entries are all the same memory."""
        rows = enumerate(zip(self.shape, self.stride, self.layout.cuts, strict=True))
        return [
            d for d, (size, step, cut) in rows if size > 1 and not step and not axes_of(cut) and 0 not in self.shape
        ]

    def with_layout(self, layout: Layout) -> TensorMeta:
        return meta_of(layout, self.stride, self.device, self.transport, self.traits)

    def with_traits(self, traits: Traits) -> TensorMeta:
        return meta_of(self.layout, self.stride, self.device, self.transport, traits)

    def on(self, transport: Transport) -> TensorMeta:
        return meta_of(self.layout, self.stride, self.device, transport, self.traits)


def meta_of(
    layout: Layout, stride: tuple[int, ...], device: torch.device, transport: Transport, traits: Traits = NO_TRAITS
) -> TensorMeta:
    return _interned(layout, stride, device, transport, traits if traits is NO_TRAITS else _valid_for(traits, layout))


_valid_for = functools.lru_cache(maxsize=1 << 12)(Traits.valid_for)


@functools.lru_cache(maxsize=1 << 14)
def _interned(
    layout: Layout, stride: tuple[int, ...], device: torch.device, transport: Transport, traits: Traits
) -> TensorMeta:
    return TensorMeta(layout, stride, device, transport, traits=traits)


def dense_meta(
    layout: Layout, device: torch.device, transport: Transport, like: tuple[int, ...] | None = None
) -> TensorMeta:
    """The meta of a new tensor: contiguous, or with its dimensions in the order of the strides `like`."""
    return meta_of(layout, dense_stride(layout.shape, like), device, transport)


def plain_meta(tensor: torch.Tensor, beside: TensorMeta) -> TensorMeta:
    """The meta of a plain tensor among sharded operands: replicated."""
    layout = Layout.whole(tensor.shape, beside.layout.mesh, tensor.dtype)
    return meta_of(layout, tensor.stride(), tensor.device, beside.transport)


class Memory:
    """What the tensors that share one storage have in common: a tensor, its views and its aliases."""

    version = 0  # counts the writes to it
    owner: tuple[TensorMeta, Shards] | None = None  # a weight's own meta and shards, of which the others are views
    exposed: dict[tuple[TensorMeta, int], tuple[Shards, int]] | None = None  # handed to the user, at what version
    # For `history`: a hash of the ops that made its data, and the plain operands of those that are yet to be compared.
    history = 0
    plain_uses: frozenset[Any] = frozenset()
    trained = False  # whether it is a parameter's that has had a gradient, so that all ranks update it together
    # For `gathers`: what this memory is a cast of, a gathered copy of it, and its place in the order of a pass.
    cast_of: Any = None
    gathered: Any = None
    last_gather: Any = None
    orders: Any = None
    kept: Any = None  # for `kept_copies`

    def writes(self) -> int:
        """All writes so far. Those through `.local` are not dispatched, but they raise the shards' own versions."""
        handed_out = (self.exposed or {}).values()
        return self.version + sum(sum(map(_torch.version, shards)) - start for shards, start in handed_out)


class LocalShards:
    """The shards of one tensor. Tensors that share memory share `memory`."""

    __slots__ = ("__weakref__", "memory", "meta", "offset", "plain", "reduced", "shards", "view", "write_through")

    def __init__(
        self,
        meta: TensorMeta,
        shards: Shards,
        memory: Memory | None = None,
        write_through: WriteThrough | None = None,
        offset: int = 0,
        view: int = 0,
    ) -> None:
        if memory is None:
            memory = Memory()
            if meta.traits.role:
                memory.owner = meta, shards
        self.meta, self.shards, self.memory, self.write_through = meta, shards, memory, write_through
        self.offset = offset  # the bytes before its first element in one device's storage
        self.view = view  # a hash of the view ops that lead to it from its memory
        self.reduced: tuple[LocalShards, int] | None = None  # a pending tensor's value, and the writes before it
        self.plain: torch.Tensor | None = None  # the plain tensor that all shards are

    @property
    def history(self) -> int:
        return self.memory.history + self.view

    def with_past_of(self, source: LocalShards) -> LocalShards:
        """Itself, which has new memory, now known to have the value of `source`."""
        self.memory.history, self.memory.plain_uses = source.history, source.memory.plain_uses
        return self

    def alias(self, meta: TensorMeta | None = None) -> LocalShards:
        """The same memory, under a meta with the same shards."""
        twin = LocalShards(meta or self.meta, self.shards, self.memory, self.write_through, self.offset, self.view)
        twin.plain = self.plain
        return twin

    def exposed(self) -> Shards:
        """The shards, for code that may write to them directly."""
        memory = self.memory
        memory.exposed = memory.exposed or {}
        start = sum(map(_torch.version, self.shards))
        return memory.exposed.setdefault((self.meta, self.offset), (self.shards, start))[0]


@attrs.define(eq=False)
class WriteThrough:
    """Keeps a copy in step with the tensor that it stands for, as if it were a view of it.

    `pull(copy, source)` runs before the copy is read, if the source was written to.
    `push(copy, source)` runs after the copy is written to.
    """

    copy: LocalShards
    source: LocalShards
    pull: Callable[[LocalShards, LocalShards], object]
    push: Callable[[LocalShards, LocalShards], object]
    seen: int


def in_order(shard: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
    """`shard` with these dense strides: itself if it has them, or else a copy."""
    have = shard.stride()
    if have == stride or same_strides(shard.shape, have, stride):
        return shard
    return shard.new_empty_strided(shard.shape, stride).copy_(shard)
