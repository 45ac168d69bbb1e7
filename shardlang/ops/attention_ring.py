"""What each rank runs when attention's sequence stays split: the keys come to the queries, or the results merge.

The log-sum-exp, `total`, is a column: (batch, heads, queries, 1). A mask has 4 dimensions.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.ops.attention_blocks import Backward, Block, Forward, attend, blocks, gradients, moved, rows_of, take
from shardlang.ops.attention_kernels import Kernel
from shardlang.ops.attention_schedule import (
    EVERYTHING,
    NOTHING,
    Band,
    Portion,
    Schedule,
    Seen,
    Split,
    hull,
    schedule,
    schedule_of_band,
)
from shardlang.ops.reductions import wide
from shardlang.plans.collectives import Pattern, index_along
from shardlang.spmd.collectives import axis_index, communicate, pmax, ppermute, psum
from shardlang.spmd.ranks import current_rank

Tensor = torch.Tensor
HIDDEN_BELOW = 1e8  # a key whose mask is so far below its row's best has no weight


@attrs.frozen
class Setup:
    """All of a call but its tensors."""

    kernel: Kernel
    band: Band
    split: Split
    reads_mask: bool = False


def seen_through(mask: Tensor, rows: range, keys: Sequence[range]) -> Seen:
    """Of each range of `keys`, the part outside which the mask hides all from these of its `rows`."""
    if not rows or not mask.numel():
        return (NOTHING,) * len(keys)
    mask = rows_of(mask, rows)
    floor = mask.amax(3, keepdim=True).to(wide(mask.dtype)) - HIDDEN_BELOW
    hidden = ((mask < floor) | (mask == -math.inf)).flatten(0, 2).all(0).expand(keys[-1].stop).tolist()

    def trimmed(own: range) -> range:
        visible = [key for key in own if not hidden[key]]
        return range(visible[0], visible[-1] + 1) if visible else NOTHING

    return tuple(map(trimmed, keys))


class _Ring:
    """One rank's part in a schedule. Keys travel beside their values, as (length, batch, heads, both sizes)."""

    def __init__(self, setup: Setup, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
        self.setup, self.split, self.key_size = setup, setup.split, key.shape[3]
        rank = current_rank()
        assert rank is not None
        self.rank, self.index, self.mask = rank, axis_index(self.split.axes), mask
        self.first_row = 0 if self.split.may_fold else self.split.queries[self.index].start  # of the mask
        self.schedule = self._read() if setup.reads_mask and not _torch.is_faking() else self._by_shapes()
        self.portions, self.held = self.schedule.portions[self.index], self.split.held(self.index)
        self.pairs = torch.cat([key.permute(2, 0, 1, 3), value.permute(2, 0, 1, 3)], 3).contiguous()

    def _by_shapes(self) -> Schedule:
        return schedule_of_band(self.split, self.setup.band)

    def _read(self) -> Schedule:
        """The ranks tell each other what their rows of the mask show. The whole mesh takes one schedule."""
        split, mesh = self.split, self.rank.team.mesh
        assert self.mask is not None
        halves = [
            seen_through(self.mask, moved(rows, -self.first_row), split.keys) for rows in split.halves(self.index)
        ]

        def settle(told: list[Any]) -> Schedule:
            seen = [[(NOTHING,) * len(split.keys)] * 2 for _ in split.keys]
            for position, own in enumerate(told):
                both = seen[index_along(mesh, split.axes, position)]
                for half, bounds in enumerate(own):
                    both[half] = tuple(hull([old, range(*new)]) for old, new in zip(both[half], bounds, strict=True))
            return schedule(split, seen)

        bounds = tuple(tuple((keys.start, keys.stop) for keys in half) for half in halves)
        return self.rank.agree("the keys that attention's mask shows", bounds, settle)

    def shared_out(self, x: Tensor) -> list[Tensor]:
        """The rows of each portion, from this rank's own rows."""
        middle = len(self.portions[0].rows)
        first, second = x[:, :, :middle], x[:, :, middle:]
        lent = second if self.schedule.lends(self.index) else second[:, :, :0]
        return [first, second, self.swapped(lent)]

    def swapped(self, x: Tensor) -> Tensor:
        if not self.schedule.is_folded:
            return x
        return ppermute(x, self.split.axes, [(i, self.schedule.partner(i)) for i in range(len(self.split.keys))])

    def apart(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the keys and of the values, as the kernels take them."""
        both = pairs.permute(1, 2, 0, 3)
        return both[..., : self.key_size], both[..., self.key_size :]

    def blocks(self, query: Tensor, portion: Portion, turn: int | None) -> Iterator[Block]:
        """Over the keys of one round, or with None over those that this rank holds."""
        mask, present, seen = self.mask, [self.held], [portion.seen[self.index]]
        if turn is not None:
            present, seen = self.schedule.arriving(self.index, turn), list(portion.seen)
        elif self.split.has_all_keys:
            present, seen = list(self.split.keys), list(portion.seen)
        if mask is not None:
            mask = rows_of(mask, moved(portion.rows, -self.first_row)).expand(-1, -1, -1, self.split.keys[-1].stop)
        return blocks(query, portion.rows, present, seen, self.setup.band, mask)

    def fetch(self, turn: int) -> Tensor:
        leaving = self.schedule.leaving(self.index, turn)
        piece = functools.cache(lambda keys: take(self.pairs, moved(keys, -self.held.start), 0))
        copies = [piece(keys).repeat(count, 1, 1, 1) for keys, count in _runs(leaving)]
        return self._exchange(torch.cat(copies) if len(copies) > 1 else (copies or [piece(NOTHING)])[0], leaving)

    def give_back(self, turn: int, grads: Tensor, into: Tensor) -> None:
        """Send the gradients of a round's keys to their owners, who add them `into` their own."""
        terms, start = self._exchange(grads, self.schedule.arriving(self.index, turn)), 0
        for keys, count in _runs(self.schedule.leaving(self.index, turn)):
            stacked = terms.narrow(0, start, count * len(keys)).unflatten(0, (count, len(keys)))
            take(into, moved(keys, -self.held.start), 0).add_(stacked.sum(0, dtype=into.dtype))
            start += count * len(keys)

    def _exchange(self, x: Tensor, pieces: Sequence[range]) -> Tensor:
        return communicate(self.rank, Pattern(self.split.axes, 0, 0), x, tuple(map(len, pieces)))


def _runs(pieces: Sequence[range]) -> list[tuple[range, int]]:
    """The pieces that are not empty, each with the number of times that it comes in a row."""
    return [(keys, len(list(same))) for keys, same in itertools.groupby(filter(None, pieces))]


def ring_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, setup: Setup) -> tuple[Tensor, ...]:
    ring = _Ring(setup, key, value, mask)
    first, second, guest = running = [Forward(setup.kernel, rows, value.shape[3]) for rows in ring.shared_out(query)]
    for turn in (None, *range(ring.schedule.rounds)):
        key, value = ring.apart(ring.pairs if turn is None else ring.fetch(turn))
        for own, portion in zip(running, ring.portions, strict=True):
            for block in ring.blocks(own.query, portion, turn):
                own.add(block, key, value, mask is not None)
        del key, value
    if ring.schedule.is_folded:
        # A mask may leave a weight of 0, or one that its log-sum-exp is too large to show.
        statistics = [guest.top + guest.weight.log()] if mask is None else [guest.top, guest.weight]
        out, returned = ring.swapped(guest.result()[0]), ring.swapped(torch.cat(statistics, 3))
        second.merge(range(out.shape[2]), out, *returned.split(1, 3))
    return tuple(torch.cat(halves, 2) for halves in zip(first.result(), second.result(), strict=True))


def ring_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    total: Tensor,
    mask: Tensor | None,
    setup: Setup,
) -> tuple[Tensor, ...]:
    ring = _Ring(setup, key, value, mask)
    saved = zip(*map(ring.shared_out, (grad, query, out, total)), strict=True)
    first, second, guest = running = [Backward(setup.kernel, *tensors) for tensors in saved]

    def by_pairs(pairs: Tensor, turn: int | None) -> Tensor:
        grads = pairs.new_zeros(pairs.shape, dtype=wide(pairs.dtype))
        tensors = (*ring.apart(pairs), *ring.apart(grads))
        for own, portion in zip(running, ring.portions, strict=True):
            for block in ring.blocks(own.query, portion, turn):
                own.add(block, *tensors)
        return grads

    by_own = by_pairs(ring.pairs, None)
    for turn in range(ring.schedule.rounds):
        ring.give_back(turn, by_pairs(ring.fetch(turn), turn).to(key.dtype), by_own)
    returned = ring.swapped(guest.by_query.to(query.dtype))
    second.by_query[:, :, : returned.shape[2]].add_(returned)
    return torch.cat([first.by_query, second.by_query], 2).to(query.dtype), *ring.apart(by_own.to(key.dtype))


def _own_blocks(query: Tensor, key: Tensor, mask: Tensor | None, setup: Setup) -> Iterator[Block]:
    """All queries, over this rank's keys. A mask has just their columns."""
    keys, band = range(key.shape[2]), setup.band
    if band != EVERYTHING:
        first = setup.split.keys[axis_index(setup.split.axes)].start
        band = Band(band.low - first, band.high - first)
    mask = None if mask is None else mask.expand(-1, -1, -1, len(keys))
    return blocks(query, range(query.shape[2]), [keys], [keys], band, mask)


def merged_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, setup: Setup
) -> tuple[Tensor, ...]:
    """Every rank has all the queries, and its keys stay where they are."""
    running = attend(setup.kernel, query, key, value, _own_blocks(query, key, mask, setup), mask is not None)
    top = pmax(running.top, setup.split.axes)
    terms = torch.cat([running.sums, running.weight], 3) * (running.top - top).exp()
    running.sums, running.weight = psum(terms, setup.split.axes).split([value.shape[3], 1], 3)
    running.top = top
    return running.result()


def merged_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    total: Tensor,
    mask: Tensor | None,
    setup: Setup,
) -> tuple[Tensor, ...]:
    running = Backward(setup.kernel, grad, query, out, total)
    by_query, by_key, by_value = gradients(running, key, value, _own_blocks(query, key, mask, setup))
    return psum(by_query, setup.split.axes).to(query.dtype), by_key, by_value
