"""PyTorch's four fused attention kernels, called alike on plain tensors of shape (batch, heads, length, size)."""

from __future__ import annotations

import math
from typing import Any

import attrs
import torch
import torch.nn.functional as F

from shardlang import _torch

Tensor = torch.Tensor
CPU, FLASH, EFFICIENT, CUDNN = KERNELS = tuple(
    f"_scaled_dot_product_{name}"
    for name in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
)
ROW_MULTIPLE = 8  # elements between the rows of a mask
STATISTICS_MULTIPLE = 32  # to which the efficient kernel pads the queries' log-sum-exp


@attrs.frozen
class Kernel:
    """One of the kernels, without dropout. A `causal` call must be square, as they align other ones differently."""

    name: str
    scale: float | None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """The result, and the log-sum-exp of each query's scores, as a column."""
        named = self._arguments(query, key, value, mask, causal)
        out, total, *_ = _call(self.name, named | {"compute_log_sumexp": True})
        return out, total if total.ndim == 4 else total[:, :, : query.shape[2], None]

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        total: Tensor,
        mask: Tensor | None,
        causal: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What these keys add to the three gradients. `out` and `total` are those over all keys."""
        if self.name != CUDNN:
            total = total.squeeze(3)
        if self.name == EFFICIENT:
            total = F.pad(total, (0, -query.shape[2] % STATISTICS_MULTIPLE), value=math.inf)
        grad, out = (_aligned(by_token(x)) for x in (grad, out))
        named = self._arguments(query, key, value, mask, causal) | self._unused_state(query)
        named |= {"grad_out": grad, "grad_out_": grad, "out": out, "logsumexp": _aligned(total.contiguous())}
        named |= {"max_q": query.shape[2], "max_k": key.shape[2], "grad_input_mask": [True, True, True, False]}
        by_query, by_key, by_value, *_ = _call(f"{self.name}_backward", named)
        if by_key.shape != key.shape:
            by_key, by_value = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (by_key, by_value))
        return by_query, by_key, by_value

    def _arguments(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> dict:
        if self.name == EFFICIENT and key.shape[1] != query.shape[1]:  # it takes no groups
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        if mask is not None and self.name != CPU:
            mask = aligned_mask(mask.expand(*query.shape[:3], key.shape[2]))
        named = {"query": _aligned(query), "key": _aligned(key), "value": _aligned(value), "scale": self.scale}
        return named | {"attn_mask": mask, "attn_bias": mask, "dropout_p": 0.0, "is_causal": causal}

    def _unused_state(self, query: Tensor) -> dict[str, Any]:
        """What a GPU's backward kernel reads only for dropout and for nested tensors."""
        if self.name == CPU:
            return {}
        device = "cpu" if self.name == EFFICIENT else query.device
        shape, dtype = ((2,), torch.uint64) if self.name == FLASH else ((), torch.int64)
        seed = torch.zeros(shape, dtype=dtype, device=device)
        return {"philox_seed": seed, "philox_offset": seed, "cum_seq_q": None, "cum_seq_k": None}


def _call(name: str, named: dict[str, Any]) -> Any:
    """The op, on those of the arguments that its schema has."""
    op = getattr(torch.ops.aten, name).default
    return op(**{formal.name: named[formal.name] for formal in _torch.schema(op).arguments if formal.name in named})


def _aligned(x: Tensor) -> Tensor:
    """A run without data cannot know where a shard will start, only that it is at the start of some row."""
    is_aligned = x.device.type == "cpu" or not any(n * x.itemsize % 16 for n in (x.storage_offset(), x.shape[-1]))
    return x if is_aligned and x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def by_token(x: Tensor) -> Tensor:
    """`x`, with all heads of a token side by side in memory, as the kernels leave their results."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def aligned_mask(mask: Tensor) -> Tensor:
    """`mask`, with padding after each row if it needs any. Dimensions that are expanded stay so."""
    *outer, last = mask.stride()
    if last == 1 and not any(step % ROW_MULTIPLE for step in (*outer, mask.storage_offset())):
        return mask
    core, length = mask[tuple(slice(None if step else 1) for step in outer)], mask.shape[-1]
    padded = core.new_zeros(*core.shape[:-1], length + -length % ROW_MULTIPLE)
    return padded[..., :length].copy_(core).expand(mask.shape)
