"""A plain tensor among sharded operands gets a plain gradient."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from shardlang import _torch
from shardlang.tensor.sharded import ShardedTensor


def guard_plain(values: Iterable[Any]) -> None:
    """See that plain tensors among sharded operands get plain gradients."""
    for value in values:
        if isinstance(value, torch.Tensor) and value.requires_grad and not isinstance(value, ShardedTensor):
            node: Any = value.grad_fn
            if node is not None:
                if not node.metadata.get("shardlang"):
                    node.metadata["shardlang"] = node.register_prehook(lambda grads: tuple(map(_plain, grads)))
            elif not _torch.has_hook(value, _plain):
                value.register_hook(_plain)


@unserializable_hook
def _plain(grad: Any) -> Any:
    return grad.full() if isinstance(grad, ShardedTensor) else grad
