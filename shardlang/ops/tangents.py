"""The ops with which forward-mode differentiation fits a tangent to its value. None of them reads data."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.core import cuts as cutting
from shardlang.ops.pointwise import pointwise
from shardlang.rules.call import dense_stride
from shardlang.rules.table import implements, rule_for
from shardlang.tensor.actions import allocate
from shardlang.tensor.local_shards import meta_of
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.wrappers import require_movable


@implements("_has_same_storage_numel")
def _fits(op: Any, tangent: torch.Tensor, value: torch.Tensor) -> bool:
    """If not, PyTorch copies the tangent into new zeros. So a plain tangent of a sharded value gets its layout."""
    require_movable(value)  # every tangent comes this way, and `linearize` would trace the ops on its shards
    return isinstance(tangent, ShardedTensor) and isinstance(value, ShardedTensor)


@implements("_new_zeros_with_same_feature_meta")
def _zero_tangent(op: Any, tangent: torch.Tensor, value: torch.Tensor, self_num_batch_dims: int = 0) -> torch.Tensor:
    """Zeros like `value`, after the leading dimensions of `tangent` that belong to `vmap`."""
    batch = tangent.shape[:self_num_batch_dims]
    if not isinstance(value, ShardedTensor):
        model = torch.empty_strided(batch, dense_stride(batch), dtype=tangent.dtype, device=tangent.device)
        return op(model, value, self_num_batch_dims=self_num_batch_dims)
    meta, layout = value._local.meta, value.sharding.reduced().with_dtype(tangent.dtype)
    leading = [cutting.whole(size) for size in batch]
    if isinstance(tangent, ShardedTensor) and tangent.mesh == value.mesh:
        own = tangent.sharding.cuts[: len(batch)]
        leading = [cutting.without(cut, layout.split_axes, layout.mesh.shape) for cut in own]
    inner = dense_stride(meta.shape, meta.stride) if 0 in meta.stride else meta.stride
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(meta.shape, inner, strict=True))
    stride = (*(step * span for step in dense_stride(batch)), *inner)
    zeros = allocate(meta_of(layout.with_cuts((*leading, *layout.cuts)), stride, meta.device, meta.transport), 0)
    zeros.offset = value._local.offset
    return wrap(zeros)


# For the shape of a result when a tangent is known to be zero, PyTorch runs these on the meta device.
for _op in (torch.ops.prims.add, torch.ops.prims.sub, torch.ops.prims.mul, torch.ops.prims.div):
    rule_for(_op)(pointwise)
