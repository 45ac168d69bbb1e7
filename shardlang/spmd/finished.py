"""Which results of a `sharded_op` its own collectives have finished.

A signature leaves a sum pending wherever a result lacks a split index. A function that has already taken that sum, with
`psum`, would then have it counted once for each rank. So each tensor is followed through the function's ops. It is
*finished* along an axis if a collective over that axis went into it, and since then nothing that varies along it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.plans.collectives import Pattern
from shardlang.rules.call import leaves_of
from shardlang.rules.schemas import written_leaves
from shardlang.tensor.random_keys import draws
from shardlang.tensor.wrappers import innermost


class _Past(NamedTuple):
    varies: frozenset[int] = frozenset()
    reduced: frozenset[int] = frozenset()


class FinishedSums(_torch.QuietMode):
    def __init__(self, shards: Sequence[torch.Tensor], layouts: Sequence[Layout]) -> None:
        super().__init__()
        self._pasts: weakref.WeakKeyDictionary[Any, _Past] = weakref.WeakKeyDictionary()  # by storage
        self._all = frozenset(range(layouts[0].mesh.ndim))
        for shard, layout in zip(shards, layouts, strict=True):
            self._note([shard], _Past(frozenset(layout.split_axes)))

    def axes(self, result: torch.Tensor) -> frozenset[int]:
        past = self._past([result])
        return past.reduced - past.varies

    def on_result(self, pattern: Pattern, given: torch.Tensor, result: torch.Tensor) -> None:
        (varies, reduced), axes = self._past([given]), frozenset(pattern.axes)
        self._note(
            [result], _Past(varies - axes, reduced | axes) if pattern.gives_all_the_same else _Past(varies | axes)
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        returned = op(*args, **kwargs)
        past = _Past(self._all) if draws(op, args, kwargs) else self._past(leaves_of((args, kwargs), torch.Tensor))
        self._note(leaves_of((returned, list(written_leaves(op, args, kwargs))), torch.Tensor), past)
        return returned

    def _past(self, tensors: Iterable[torch.Tensor]) -> _Past:
        pasts = [self._pasts.get(storage, _Past()) for storage in _storages(tensors)]
        return _Past(*(frozenset().union(*column) for column in zip(*pasts, strict=True)))

    def _note(self, tensors: Iterable[torch.Tensor], past: _Past) -> None:
        self._pasts.update(dict.fromkeys(_storages(tensors), past))


def _storages(tensors: Iterable[torch.Tensor]) -> list[Any]:
    return [innermost(tensor).untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
