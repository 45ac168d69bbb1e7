"""What this process holds of a sharded tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.rules.call import Operand, dense_stride, same_strides
from shardlang.rules.traits import NO_TRAITS, Traits
from shardlang.runtime.transport import Shards, Transport


@attrs.frozen(eq=False)
class Form(Operand):
    """All that a decision needs to know of a tensor. Forms are interned, so they hash by identity.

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

    def with_layout(self, layout: Layout) -> Form:
        return form_of(layout, self.stride, self.device, self.transport, self.traits)

    def with_traits(self, traits: Traits) -> Form:
        return form_of(self.layout, self.stride, self.device, self.transport, traits)

    def on(self, transport: Transport) -> Form:
        return form_of(self.layout, self.stride, self.device, transport, self.traits)


def form_of(
    layout: Layout, stride: tuple[int, ...], device: torch.device, transport: Transport, traits: Traits = NO_TRAITS
) -> Form:
    return _interned(layout, stride, device, transport, traits if traits is NO_TRAITS else _fitted(traits, layout))


_fitted = functools.lru_cache(maxsize=1 << 12)(Traits.fitted)


@functools.lru_cache(maxsize=1 << 14)
def _interned(
    layout: Layout, stride: tuple[int, ...], device: torch.device, transport: Transport, traits: Traits
) -> Form:
    return Form(layout, stride, device, transport, traits=traits)


def dense_form(layout: Layout, device: torch.device, transport: Transport, like: tuple[int, ...] | None = None) -> Form:
    """The form of a new tensor: contiguous, or with its dimensions in the order of the strides `like`."""
    return form_of(layout, dense_stride(layout.shape, like), device, transport)


def plain_form(tensor: torch.Tensor, beside: Form) -> Form:
    """The form of a plain tensor among sharded operands: replicated."""
    layout = Layout.whole(tensor.shape, beside.layout.mesh, tensor.dtype)
    return form_of(layout, tensor.stride(), tensor.device, beside.transport)


class Clock(list[int]):
    """What the tensors that share one memory have in common. Its one item counts the writes to that memory."""

    owner: tuple[Form, Shards] | None = None  # a weight's own form and shards, of which the others are views
    exposed: dict[tuple[Form, int], tuple[Shards, int]] | None = None  # shards that the user has, and their version
    # For `gathers`: what this memory is a cast of, a gathered copy of it, and its place in the order of a pass.
    cast_of: Any = None
    gathered: Any = None
    last_gather: Any = None
    orders: Any = None

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore[assignment]

    def writes(self) -> int:
        """All writes so far. Those through `.local` pass no clock, but they raise the shards' own versions."""
        handed_out = (self.exposed or {}).values()
        return self[0] + sum(sum(map(_torch.version, shards)) - start for shards, start in handed_out)


class Held:
    """The shards of one tensor. Tensors that share memory share `clock`."""

    __slots__ = ("__weakref__", "clock", "form", "mirror", "offset", "plain", "reduced", "shards")

    def __init__(
        self,
        form: Form,
        shards: Shards,
        clock: Clock | None = None,
        mirror: Mirror | None = None,
        offset: int = 0,
    ) -> None:
        if clock is None:
            clock = Clock((0,))
            if form.traits.role:
                clock.owner = form, shards
        self.form, self.shards, self.clock, self.mirror = form, shards, clock, mirror
        self.offset = offset  # the bytes before its first element in one device's storage
        self.reduced: tuple[Held, int] | None = None  # a pending tensor's value, and the writes before it
        self.plain: torch.Tensor | None = None  # the plain tensor that all shards are

    def alias(self, form: Form | None = None) -> Held:
        """The same memory, under a form with the same shards."""
        twin = Held(form or self.form, self.shards, self.clock, self.mirror, self.offset)
        twin.plain = self.plain
        return twin

    def exposed(self) -> Shards:
        """The shards, for code that may write to them directly."""
        clock = self.clock
        clock.exposed = clock.exposed or {}
        start = sum(map(_torch.version, self.shards))
        return clock.exposed.setdefault((self.form, self.offset), (self.shards, start))[0]


@attrs.define(eq=False)
class Mirror:
    """Keeps a copy in step with the tensor that it stands for, as if it were a view of it.

    `pull(copy, source)` runs before the copy is read, if the source was written to.
    `push(copy, source)` runs after the copy is written to.
    """

    copy: Held
    source: Held
    pull: Callable[[Held, Held], object]
    push: Callable[[Held, Held], object]
    seen: int


def in_order(shard: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
    """`shard` with these dense strides: itself if it has them, or else a copy."""
    have = shard.stride()
    if have == stride or same_strides(shard.shape, have, stride):
        return shard
    return shard.new_empty_strided(shard.shape, stride).copy_(shard)
