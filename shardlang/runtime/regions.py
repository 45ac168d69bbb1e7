"""Reading and writing a region of a shard, through strided views."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import torch

from shardlang.plans.routes import Region, size_of


class _Block(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def views(shard: torch.Tensor, region: Region) -> list[torch.Tensor]:
    """The region's blocks. Both ends of a transfer list blocks of the same shapes in the same order."""
    start = shard.storage_offset()
    return [shard.as_strided(sizes, strides, start + at) for sizes, strides, at in _blocks(region, shard.stride())]


def direct(shard: torch.Tensor, region: Region) -> torch.Tensor | None:
    """The region as one contiguous view, if it is one."""
    blocks = views(shard, region)
    return blocks[0] if len(blocks) == 1 and blocks[0].is_contiguous() else None


def pack(shard: torch.Tensor, region: Region, into: torch.Tensor | None = None) -> torch.Tensor:
    """The region's elements, contiguous; a view of the shard where that is possible."""
    blocks = views(shard, region)
    if into is None:
        if len(blocks) == 1:
            return blocks[0].contiguous()
        into = shard.new_empty(size_of(region))
    for block, part in _beside(blocks, into):
        part.copy_(block)
    return into


def unpack(shard: torch.Tensor, region: Region, flat: torch.Tensor) -> None:
    for block, part in _beside(views(shard, region), flat):
        block.copy_(part)


def copy(target: torch.Tensor, put: Region, source: torch.Tensor, taken: Region) -> None:
    for to, block in zip(views(target, put), views(source, taken), strict=True):
        to.copy_(block)


def _beside(blocks: list[torch.Tensor], flat: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    ends = itertools.accumulate(block.numel() for block in blocks)
    return [(b, flat[end - b.numel() : end].view(b.shape)) for b, end in zip(blocks, ends, strict=True)]


@functools.lru_cache(maxsize=1 << 13)
def _blocks(region: Region, stride: tuple[int, ...]) -> list[_Block]:
    found = []
    for block in itertools.product(*region):
        levels = [
            (count, step * unit) for unit, stripe in zip(stride, block, strict=True) for count, step in stripe.levels
        ]
        offset = sum(stripe.start * unit for unit, stripe in zip(stride, block, strict=True))
        found.append(_Block(tuple(count for count, _ in levels), tuple(step for _, step in levels), offset))
    return found
