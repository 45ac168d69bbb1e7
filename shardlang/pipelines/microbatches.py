"""Cutting a batch into micro-batches by rows, and joining their outputs again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

from shardlang import _torch
from shardlang.core.cuts import axes_of
from shardlang.core.errors import ShardingError
from shardlang.pipelines.schedules import even_parts
from shardlang.tensor.sharded import ShardedTensor

T = TypeVar("T")
MAX_READINGS = 16


class Rows(NamedTuple):
    """The batch's rows are `groups` equal runs, one for each data-parallel rank. A micro-batch takes a part of each.

    So no row changes its rank. Rows that do not divide evenly over those ranks are one group, and do move.
    """

    total: int
    groups: int
    parts: tuple[range, ...]
    uncut: frozenset[int] = frozenset()  # the places in the batch of tensors that only happen to be as long as it

    @staticmethod
    def of(tensors: Sequence[torch.Tensor], microbatches: int) -> Rows:
        """The first tensor with the most dimensions, up to two, gives the number of rows."""
        first = _leading(tensors)
        if first is None or not first.ndim or not len(first):
            raise ShardingError("a pipeline cuts its batch along dimension 0, and no argument has any rows: pass some")
        total, sharded = len(first), [x for x in tensors if isinstance(x, ShardedTensor) and x.ndim]
        ranks = max((x.mesh.count(axes_of(x.sharding.cuts[0])) for x in sharded if len(x) == total), default=1)
        groups = 1 if total % ranks else ranks
        return Rows(total, groups, tuple(even_parts(total // groups, min(microbatches, total // groups))))

    @property
    def sizes(self) -> list[int]:
        return [len(part) * self.groups for part in self.parts]

    def other_readings(self, batch: Sequence[torch.Tensor]) -> Iterator[Rows]:
        """With some tensors left whole: a vector may be the classes' weights, and a square an attention mask."""
        places = [i for i, x in enumerate(batch) if self.are_in(batch, i) and x is not _leading(batch)]
        doubtful = [i for i in reversed(places) if set(batch[i].shape) == {self.total} and batch[i].ndim < 3]
        choices = (uncut for n in range(len(doubtful)) for uncut in itertools.combinations(doubtful, n + 1))
        return (self._replace(uncut=frozenset(uncut)) for uncut in itertools.islice(choices, MAX_READINGS))

    def are_in(self, batch: Sequence[torch.Tensor], place: int) -> bool:
        return batch[place].ndim > 0 and len(batch[place]) == self.total and place not in self.uncut

    def cut(self, batch: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        """The tensors of each micro-batch. One without the rows is the same for all."""
        columns = [(x, self.are_in(batch, place)) for place, x in enumerate(batch)]
        return [[self._take(x, i) if has_rows else x for x, has_rows in columns] for i in range(len(self.parts))]

    def _take(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        part = self.parts[index]
        if self.groups == 1 and not isinstance(tensor, ShardedTensor):
            return tensor[part.start : part.stop]
        rows = tensor.unflatten(0, (self.groups, -1))[:, part.start : part.stop].flatten(0, 1)
        if isinstance(tensor, ShardedTensor) and isinstance(rows, ShardedTensor):
            return rows.reshard(tensor.spec.unsized())
        return rows

    def join(self, parts: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
        """The inverse of `cut`, for outputs that have the rows along `dim`."""
        return torch.cat([part.unflatten(dim, (self.groups, -1)) for part in parts], dim + 1).flatten(dim, dim + 1)


def _leading(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    return max(tensors, key=lambda tensor: min(tensor.ndim, 2), default=None)


def best_reading(
    rows: Rows, batch: Sequence[torch.Tensor], attempt: Callable[[Rows], T], is_good: Callable[[T], bool] = bool
) -> tuple[Rows, T]:
    """The first of `rows` and its other readings whose `attempt` is good; or else `rows` after all.

    A tensor that is cut by mistake makes the model raise; or with one row left, it is broadcast along the rows.
    """
    found, errors = [], []
    for reading in itertools.chain([rows], rows.other_readings(batch)):
        try:
            with _torch.without_logged_failures():
                found.append((reading, attempt(reading)))
        except Exception as error:  # each model has its own way to refuse a shape
            errors.append(error)
            continue
        if is_good(found[-1][1]):
            return found[-1]
    if not found or found[0][0] is not rows:
        raise errors[0]
    return found[0]
