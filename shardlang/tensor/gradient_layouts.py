"""A gradient is made in the layout of its value.

Most backward ops have an operand that tells them that layout. Those that make new dimensions do not: the
backward of a mean, or of a lookup in a table. So a reduction or a lookup leaves a note of its
operand's meta in autograd's graph, and such a backward op reads the notes of the nodes that it feeds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch

from shardlang import _torch
from shardlang.rules.call import Call
from shardlang.rules.traits import Phase
from shardlang.tensor import observers
from shardlang.tensor.local_shards import TensorMeta

METAS = "shardlang.meta"


def note(tensor: torch.Tensor, key: Hashable, value: Any) -> None:
    # Autograd refuses to renew the node of some views whose base was written to. Then the op has no gradient.
    with contextlib.suppress(RuntimeError):
        if tensor.requires_grad and torch.is_grad_enabled() and (node := _torch.node_inside_op(tensor)) is not None:
            node.metadata[key, tensor.output_nr] = value  # type: ignore[index]


def noted(key: Hashable, of_leaf: Callable[[torch.Tensor], Any]) -> list[Any]:
    """The notes on the tensors whose gradients the running backward node makes. A leaf has none but itself."""
    found = []
    for node, number in getattr(_torch.backward_node(), "next_functions", ()):
        if node is not None:
            found.append(of_leaf(node.variable) if hasattr(node, "variable") else node.metadata.get((key, number)))
    return [value for value in found if value is not None]


def value_meta(call: Call) -> TensorMeta | None:
    """If `call` makes the gradient of a split tensor, that tensor's meta, in the gradient's dtype."""
    if evaluator := observers.evaluator():
        metas = evaluator.differentiated
    else:
        metas = noted(METAS, _meta) if observers.phase() is Phase.BACKWARD else ()
    result, mesh = call.results[0], call.operands[0].layout.mesh
    for meta in metas:
        if meta.shape == result.shape and meta.layout.mesh == mesh and (meta.layout.split_axes or meta.traits.role):
            return meta.with_layout(meta.layout.reduced().with_dtype(result.dtype))
    return None


def _meta(leaf: torch.Tensor) -> TensorMeta | None:
    local = getattr(leaf, "_local", None)
    return local and local.meta
