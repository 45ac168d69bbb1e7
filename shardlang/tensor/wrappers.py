"""Layouts as a function under `torch.func` sees them.

Each transform puts a wrapper around a tensor, and `vmap`'s hides one dimension. A spec in such a function describes the
dimensions that it sees. Data moves on the *innermost* tensor, which has them all, so this module converts both ways.
"""

from __future__ import annotations

from collections.abc import Mapping

import attrs
import torch

from shardlang import _torch
from shardlang.core import cuts as cutting
from shardlang.core.cuts import Cut
from shardlang.core.errors import ShardingError
from shardlang.rules.call import dense_stride
from shardlang.tensor.local_shards import TensorMeta, meta_of
from shardlang.tensor.sharded import ShardedTensor, is_differentiated


@attrs.frozen
class VisibleMeta:
    """The meta of the dimensions that a function sees, and the cuts of those that `vmap` hides, by its level."""

    meta: TensorMeta
    batch: Mapping[int, Cut] = attrs.Factory(dict)


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside all wrappers."""
    return _torch.unwrapped(tensor)[0] if _torch.is_wrapper(tensor) else tensor


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether autograd or a transform must see an op on it, which takes an `autograd.Function`."""
    return is_differentiated(tensor) or _torch.in_transform() or _torch.is_wrapper(tensor)


def visible_meta(tensor: torch.Tensor) -> VisibleMeta | None:
    """None for a plain tensor."""
    inner, levels = _torch.unwrapped(tensor)
    if not isinstance(inner, ShardedTensor):
        return None
    meta = inner._local.meta
    if inner.ndim == tensor.ndim:
        return VisibleMeta(meta)
    cuts, visible = meta.layout.cuts, [dim for dim, level in enumerate(levels) if level is None]
    layout = meta.layout.with_cuts(cuts[dim] for dim in visible)
    stride = dense_stride(layout.shape, tuple(meta.stride[dim] for dim in visible))
    batch = {level: cut for level, cut in zip(levels, cuts, strict=True) if level is not None}
    return VisibleMeta(meta_of(layout, stride, meta.device, meta.transport, meta.traits), batch)


def innermost_meta(tensor: torch.Tensor, target: VisibleMeta) -> TensorMeta:
    """The meta in which the innermost tensor makes `tensor` look like `target`.

    A batch dimension takes the cut that `target` has for it, or else keeps its own. It gives up the mesh axes that
    are taken.
    """
    meta, layout = target.meta, target.meta.layout
    if innermost(tensor).ndim == tensor.ndim:
        return meta
    (inner, levels), own = _torch.unwrapped(tensor), visible_meta(tensor)
    own_batch = own.batch if own and own.meta.layout.mesh == layout.mesh else {}
    taken, visible = {*layout.split_axes, *layout.pending}, iter(layout.cuts)
    cuts = []
    for size, level in zip(inner.shape, levels, strict=True):
        if level is None:
            cuts.append(next(visible))
            continue
        cut = target.batch.get(level)
        if cut is None or cutting.size_of(cut) != size:  # a later `vmap` may have the level of one that has ended
            cut = own_batch.get(level, cutting.whole(size))
        cuts.append(cutting.without(cut, taken, layout.mesh.shape))
        taken.update(cutting.axes_of(cut))
    stride = dense_stride(inner.shape, inner.stride())
    return meta_of(layout.with_cuts(cuts), stride, meta.device, meta.transport, meta.traits)


def batch_axes(visible: VisibleMeta) -> set[int]:
    """The mesh axes that split the hidden dimensions."""
    return {axis for cut in visible.batch.values() for axis in cutting.axes_of(cut)}


def require_movable(tensor: torch.Tensor) -> None:
    """Refuse to move `tensor` under a transform that would lose the move, or fail on it."""
    if name := _torch.unsupported_transform(tensor):
        raise ShardingError(
            f"{name} cannot follow a tensor as it moves between ranks.\n"
            "  Give it plain tensors, or use torch.func's vmap, jvp, vjp or jacrev, which can."
        )
