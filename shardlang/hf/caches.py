"""Splits the buffers of transformers' static caches as the states that fill them are split.

A cache makes them with `torch.zeros`, which gives a plain tensor. Every rank would then hold all the heads, and gather
them at each write. `jit` finds such buffers by itself, so this is for eager calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardlang import _torch
from shardlang.core.cuts import whole
from shardlang.tensor.factories import zeros
from shardlang.tensor.sharded import ShardedTensor


def with_split_buffers(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a cache layer's `lazy_initialization`, which is given its first states."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        states = [x for x in (*args, *kwargs.values()) if isinstance(x, ShardedTensor)]
        if torch.compiler.is_compiling() or not states:
            return original(self, *args, **kwargs)
        with _ZerosLike(states[0]):
            return original(self, *args, **kwargs)

    return _torch.outside_the_package(method)  # Dynamo must still trace the caches of other models


def without_early_buffers(original: Callable[..., Any]) -> Callable[..., Any]:
    """For the model's method that gives the sizes of a cache that is made before any state. None puts that off."""

    def method(self: Any) -> Any:
        return None if any(isinstance(x, ShardedTensor) for x in self.parameters()) else original(self)

    return method


class _ZerosLike(TorchFunctionMode):
    """`torch.zeros` gives a tensor that is cut as `state` is, in each dimension that has the same size in both."""

    def __init__(self, state: ShardedTensor) -> None:
        super().__init__()
        self._layout = state.sharding.reduced()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        shape = args[0] if func is torch.zeros and len(args) == 1 else None
        if isinstance(shape, Sequence) and len(shape) == self._layout.ndim:
            sizes = zip(self._layout.cuts, self._layout.shape, shape, strict=True)
            layout = self._layout.with_cuts(cut if own == size else whole(size) for cut, own, size in sizes)
            if layout.split_axes:
                return zeros(shape, layout.spec, layout.mesh, **kwargs or {})
        return func(*args, **kwargs or {})
