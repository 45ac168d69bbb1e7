"""Attention on one rank, a block of scores at a time. Blocks that nothing sees are left out.

Forward merges the blocks' results by their log-sum-exp, in float32. Backward needs no merge: given the result and the
log-sum-exp over all keys, a kernel's gradients for some of the keys are terms of the true ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from shardlang.ops.attention_kernels import Kernel, by_token
from shardlang.ops.attention_schedule import Band, overlap
from shardlang.ops.reductions import wide

Tensor = torch.Tensor
MIN_STRIP, MAX_STRIP = 128, 2048  # queries that share one mask at an edge of the band
MAX_DRAWN = 1 << 24  # entries of such a mask


class Block(NamedTuple):
    """One call of a kernel. Its ranges count from the start of the tensors at hand."""

    rows: range
    keys: range
    mask: Tensor | None = None
    causal: bool = False


def take(x: Tensor, span: range, dim: int = 2) -> Tensor:
    return x if len(span) == x.shape[dim] else x.narrow(dim, span.start if span else 0, len(span))


def rows_of(mask: Tensor, rows: range) -> Tensor:
    return take(mask, rows) if mask.shape[2] > 1 else mask


def moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def blocks(
    query: Tensor, rows: range, present: Sequence[range], seen: Sequence[range], band: Band, mask: Tensor | None
) -> Iterator[Block]:
    """The calls that take `query`, which is `rows` of the sequence, over the keys that are `seen`.

    The keys at hand are the ranges `present`, end to end, and `seen` has an entry for each. `mask` has a row for each
    of these queries or one for all, and a column for every key of the sequence.
    """
    if not query.numel():
        return
    runs: list[tuple[range, list[range]]] = []  # neighbours at hand that need no edge of the band share a call
    start = 0
    for segment, wanted in zip(present, seen, strict=True):
        keys, shift = overlap(segment, wanted), start - segment.start
        start += len(segment)
        if keys and not band.covers(rows, keys):
            for block in _at_an_edge(query, rows, keys, band, may_be_causal=mask is None):
                own_rows, drawn = moved(block.rows, -rows.start), block.mask
                if mask is not None:
                    given = take(rows_of(mask, own_rows), block.keys, 3)
                    drawn = given.clone() if drawn is None else given + drawn
                yield Block(own_rows, moved(block.keys, shift), drawn, block.causal)
        elif keys and runs and runs[-1][0].stop == keys.start + shift:
            at_hand, columns = runs.pop()
            runs.append((range(at_hand.start, keys.stop + shift), [*columns, keys]))
        elif keys:
            runs.append((moved(keys, shift), [keys]))
    for at_hand, columns in runs:
        yield Block(range(len(rows)), at_hand, None if mask is None else _columns(mask, columns))


def _at_an_edge(query: Tensor, rows: range, keys: range, band: Band, may_be_causal: bool) -> Iterator[Block]:
    """Blocks, counted along the whole sequence, in which every query sees some key."""
    rows = overlap(rows, band.rows_of(keys))
    keys = overlap(keys, band.keys_of(rows))
    if not keys:
        return
    if may_be_causal and keys[0] - rows[-1] >= band.low:  # only the upper edge cuts it, as a causal kernel does
        diagonal = overlap(keys, moved(rows, band.high))
        before = range(keys.start, diagonal.start if diagonal else keys.stop)
        if before:
            yield Block(rows, before)
        if diagonal:
            yield Block(rows[: len(diagonal)], diagonal, causal=True)
        if diagonal and len(rows) > len(diagonal):
            yield Block(rows[len(diagonal) :], diagonal)
        return
    height = min(max(min(band.high - band.low + 1, len(keys)) // 4, MIN_STRIP), MAX_STRIP)
    for first in range(0, len(rows), height):
        strip = rows[first : first + height]
        columns = overlap(keys, band.keys_of(strip))
        # The sides of the middle keep one column that every row sees.
        middle = overlap(columns, range(strip[-1] + band.low, strip[0] + band.high + 1))[1:-1]
        if not middle or len(strip) * len(columns) <= MAX_DRAWN:
            yield _drawn(query, strip, columns, band)
        else:
            yield _drawn(query, strip, range(columns.start, middle.start), band)
            yield Block(strip, middle)
            yield _drawn(query, strip, range(middle.stop, columns.stop), band)


def _drawn(query: Tensor, rows: range, keys: range, band: Band) -> Block:
    """The block, with the band as its mask."""
    shift = rows.start - keys.start
    visible = query.new_ones(1, 1, len(rows), len(keys), dtype=torch.bool)
    visible.tril_(min(band.high + shift, len(keys))).triu_(max(band.low + shift, -len(rows)))
    return Block(rows, keys, query.new_full(visible.shape, -math.inf).masked_fill_(visible, 0))


def _columns(mask: Tensor, spans: Sequence[range]) -> Tensor:
    """These columns, side by side. Spans that are equally long and equally far apart are one view."""
    views, first = [], 0
    while first < len(spans):
        length, last = len(spans[first]), first
        step = spans[first + 1].start - spans[first].start if first + 1 < len(spans) else length
        while last + 1 < len(spans) and spans[last + 1] == moved(spans[last], step):
            last += 1
        views.append(mask[..., spans[first].start : spans[last].stop].unfold(3, length, step).flatten(3))
        first = last + 1
    return torch.cat(views, 3)


class Forward:
    """The running result of some queries: `sums / weight`, where both are scaled by `exp(-top)`."""

    def __init__(self, kernel: Kernel, query: Tensor, value_size: int) -> None:
        self.kernel, self.query, dtype = kernel, query, wide(query.dtype)
        self.sums = query.new_zeros(*query.shape[:3], value_size, dtype=dtype)
        self.weight = query.new_zeros(*query.shape[:3], 1, dtype=dtype)
        self.top = torch.full_like(self.weight, torch.finfo(dtype).min)

    def add(self, block: Block, key: Tensor, value: Tensor, is_users_mask: bool = False) -> None:
        query, key, value = take(self.query, block.rows), take(key, block.keys), take(value, block.keys)
        out, total = self.kernel.forward(query, key, value, block.mask, block.causal)
        if block.mask is None or not is_users_mask:
            return self.merge(block.rows, out, total)
        # The kernels disagree on a row that is wholly hidden. In one that is wholly at a huge penalty, such as the
        # dtype's minimum, rounding has made all scores equal, and has lost their number from the log-sum-exp.
        highest = block.mask.amax(3, keepdim=True)
        is_hidden, is_rounded = highest == -math.inf, highest < -8 / torch.finfo(self.top.dtype).eps
        weight = torch.where(is_rounded, (block.mask == highest).sum(3, keepdim=True), 1)
        self.merge(block.rows, out.masked_fill(is_hidden, 0), total.masked_fill(is_hidden, -math.inf), weight)

    def merge(self, rows: range, out: Tensor, top: Tensor, weight: Tensor | None = None) -> None:
        """Take in the result for other keys, whose exponentials add up to `weight * exp(top)`."""
        own = take(self.top, rows)
        highest = torch.maximum(own, top)
        old, new = (own - highest).exp_(), (top - highest).exp_()
        new = new if weight is None else new * weight
        take(self.sums, rows).mul_(old).addcmul_(out, new)
        take(self.weight, rows).mul_(old).add_(new)
        own.copy_(highest)

    def result(self) -> tuple[Tensor, Tensor]:
        """The result and the log-sum-exp. Both are 0 for a query that saw no key, as the kernels have it."""
        is_empty = self.weight == 0
        out = self.sums / self.weight.masked_fill(is_empty, 1)
        return out.to(self.query.dtype), (self.top + self.weight.log()).masked_fill_(is_empty, 0)


class Backward:
    """The running gradient of some queries."""

    def __init__(self, kernel: Kernel, grad: Tensor, query: Tensor, out: Tensor, total: Tensor) -> None:
        self.kernel, self.query, self.saved = kernel, query, (by_token(grad), query, by_token(out), total.contiguous())
        self.by_query = query.new_zeros(query.shape, dtype=wide(query.dtype))

    def add(self, block: Block, key: Tensor, value: Tensor, by_key: Tensor, by_value: Tensor) -> None:
        """It adds the block's terms to `by_key` and `by_value` too."""
        grad, query, out, total = (take(x, block.rows) for x in self.saved)
        key, value = take(key, block.keys), take(value, block.keys)
        terms = self.kernel.backward(grad, query, key, value, out, total, block.mask, block.causal)
        take(self.by_query, block.rows).add_(terms[0])
        take(by_key, block.keys).add_(terms[1])
        take(by_value, block.keys).add_(terms[2])


def attend(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, found: Iterator[Block], masked: bool) -> Forward:
    running = Forward(kernel, query, value.shape[3])
    for block in found:
        running.add(block, key, value, masked)
    return running


def gradients(running: Backward, key: Tensor, value: Tensor, found: Iterator[Block]) -> tuple[Tensor, Tensor, Tensor]:
    """The three gradients over these blocks. That of the queries is still in float32."""
    by_key, by_value = (x.new_zeros(x.shape, dtype=wide(x.dtype)) for x in (key, value))
    for block in found:
        running.add(block, key, value, by_key, by_value)
    return running.by_query, by_key.to(key.dtype), by_value.to(value.dtype)
