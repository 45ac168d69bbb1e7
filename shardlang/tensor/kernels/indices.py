"""Between global indices and a shard's own, for kernels that take or give indices."""

from __future__ import annotations

import torch

from shardlang.core.stripes import Holding


def held_indices(holding: Holding, device: torch.device) -> torch.Tensor:
    """The global index of each element of a shard, along one dimension."""
    return to_global(holding, torch.arange(holding.length, device=device))


def to_global(holding: Holding, local: torch.Tensor) -> torch.Tensor:
    if not holding.windows:
        return local
    period, start, width = holding.windows[0]
    inner = Holding(width, holding.windows[1:])
    each = max(inner.length, 1)
    return local // each * period + start + to_global(inner, local % each)


def to_local(holding: Holding, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Where global indices lie in a shard (0 if it lacks them), and which of them it holds.

    An index outside the dimension comes out just past the shard's end, so that every rank's kernel
    refuses it as one device's would, with no wait for the device.
    """
    local, mine = _place(holding, index)
    outside = (index < 0) | (index >= holding.size)
    return torch.where(outside, holding.length, torch.where(mine, local, 0)), mine | outside


def _place(holding: Holding, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if not holding.windows:
        return index, torch.ones_like(index, dtype=torch.bool)
    period, start, width = holding.windows[0]
    inner, rest = Holding(width, holding.windows[1:]), index % period - start
    local, mine = _place(inner, rest)
    return index // period * inner.length + local, mine & (rest >= 0) & (rest < width)
