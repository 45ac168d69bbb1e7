"""`.reshard`, `.full()` and `.sharding` as functions, for the wrappers of `torch.func` and for plain tensors too."""

from __future__ import annotations

from typing import Any

import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.core.spec import resolve
from shardlang.tensor import placing
from shardlang.tensor.spec_trees import specs_for_leaves
from shardlang.tensor.wrappers import visible_meta


def layout_of(x: torch.Tensor) -> Layout | None:
    """The layout of `x`, or None if it is plain. Under `vmap`, that of the dimensions which the function sees."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"layout_of takes a torch.Tensor, not {type(x).__name__}")
    visible = visible_meta(x)
    return None if visible is None else visible.meta.layout


def reshard(x: Any, spec: Any) -> Any:
    """A new tensor with the value of `x` under `spec`, on the same mesh. Differentiable. A plain tensor is returned.

    It takes pytrees as `shard` does. Under `vmap`, the batch stays split over the axes that `spec` leaves free.
    """
    leaves = []
    for path, leaf, own in specs_for_leaves(spec, placing.checked_tree(x, "reshard"), "spec"):
        if isinstance(leaf, torch.Tensor) and (own is not None or not path):
            with placing.naming(path):
                layout, parsed = layout_of(leaf), resolve(own, None)
                leaf = leaf if layout is None else placing.shard(leaf, parsed, layout.mesh)
        leaves.append(leaf)
    return _torch.tree_unflatten(leaves, _torch.tree_flatten(x)[1])


def unshard(x: Any) -> Any:
    """The plain, whole tensor, or a pytree of them. Every rank of the mesh must call it. Differentiable."""
    return _torch.tree_map_only(torch.Tensor, placing.full, placing.checked_tree(x, "unshard"))
