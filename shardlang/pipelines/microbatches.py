"""Cutting a batch into micro-batches by rows, and joining their outputs again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardlang.core.cuts import axes_of
from shardlang.core.errors import ShardingError
from shardlang.pipelines.schedules import even_parts
from shardlang.tensor.sharded import ShardedTensor


class Rows(NamedTuple):
    """The batch's rows are `groups` equal runs, one for each data-parallel rank. A micro-batch takes a part of each.

    So no row changes its rank. Rows that do not divide evenly over those ranks are one group, and do move.
    """

    total: int
    groups: int
    parts: tuple[range, ...]

    @staticmethod
    def of(tensors: Sequence[torch.Tensor], microbatches: int) -> Rows:
        """The first tensor with the most dimensions, up to two, gives the number of rows."""
        first = max(tensors, key=lambda tensor: min(tensor.ndim, 2), default=None)
        if first is None or not first.ndim or not len(first):
            raise ShardingError("a pipeline cuts its batch along dimension 0, and no argument has any rows: pass some")
        total, sharded = len(first), [x for x in tensors if isinstance(x, ShardedTensor) and x.ndim]
        ranks = max((x.mesh.count(axes_of(x.sharding.cuts[0])) for x in sharded if len(x) == total), default=1)
        groups = 1 if total % ranks else ranks
        return Rows(total, groups, tuple(even_parts(total // groups, min(microbatches, total // groups))))

    @property
    def sizes(self) -> list[int]:
        return [len(part) * self.groups for part in self.parts]

    def are_in(self, tensor: torch.Tensor) -> bool:
        return tensor.ndim > 0 and len(tensor) == self.total

    def take(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        """One micro-batch of a tensor. A tensor without the rows is the same for each."""
        if not self.are_in(tensor):
            return tensor
        part = self.parts[index]
        if self.groups == 1 and not isinstance(tensor, ShardedTensor):
            return tensor[part.start : part.stop]
        rows = tensor.unflatten(0, (self.groups, -1))[:, part.start : part.stop].flatten(0, 1)
        if isinstance(tensor, ShardedTensor) and isinstance(rows, ShardedTensor):
            return rows.reshard(tensor.spec.unsized())
        return rows

    def join(self, parts: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
        """The inverse of `take`, for outputs that have the rows along `dim`."""
        return torch.cat([part.unflatten(dim, (self.groups, -1)) for part in parts], dim + 1).flatten(dim, dim + 1)
