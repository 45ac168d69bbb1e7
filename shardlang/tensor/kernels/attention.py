"""A GPU's fused attention on shards. PyTorch aligned the whole tensors for it, and cutting them may undo that."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.rules.placement import Site
from shardlang.runtime.buckets import aligned
from shardlang.tensor.registry import kernel

ROW_MULTIPLE = 8  # elements between the rows of a mask
_DATA = ("query", "key", "value", "out", "grad_out", "grad_out_", "logsumexp")


@kernel("attention")
def _attention(site: Site, *args: Any, **kwargs: Any) -> Any:
    def prepared(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.numel():
            return value
        if name == "attn_bias":
            return _aligned_mask(value) if "efficient" in site.call.op.__name__ else aligned(value)
        return aligned(value) if name in _DATA else value

    return site.call.op(*map(prepared, site.call.named, args), **kwargs)


def _aligned_mask(mask: torch.Tensor) -> torch.Tensor:
    """`mask`, with padding after each row if it needs any. Dimensions that are expanded stay so."""
    *outer, last = mask.stride()
    if last == 1 and not any(step % ROW_MULTIPLE for step in (*outer, mask.storage_offset())):
        return mask
    core, length = mask[tuple(slice(None if step else 1) for step in outer)], mask.shape[-1]
    padded = core.new_zeros(*core.shape[:-1], length + -length % ROW_MULTIPLE)
    return padded[..., :length].copy_(core).expand(mask.shape)
