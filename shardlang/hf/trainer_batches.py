"""The trainer's loaders: those of one process with the global batch, whose batches are then sharded."""

from __future__ import annotations

import copy
import functools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, IterableDataset
from transformers import DefaultDataCollator, default_data_collator
from transformers.trainer_pt_utils import find_batch_size

from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.nn.batches import shard_whole_batch
from shardlang.nn.loader import OwnRows, Request, RowReader, mixed
from shardlang.runtime import job


@attrs.frozen
class Batching:
    """How batches are laid out. With `pad`, the user has said that the collator pads each row on the right."""

    spec: Spec
    mesh: Mesh
    pad: Mapping[str, float] | None

    def prepare(self, loader: DataLoader, config: Any) -> ShardedBatches:
        """`config` is accelerate's for loaders, whose order of rows this keeps."""
        loader = copy.copy(loader)
        if "rank" in getattr(loader.worker_init_fn, "keywords", ()):  # all ranks' workers must draw alike
            loader.worker_init_fn = functools.partial(loader.worker_init_fn, rank=0)  # type: ignore[arg-type, call-arg, misc]
        if self._reads_own_rows(loader):
            reader = RowReader.of(loader.dataset, loader.collate_fn, self.spec, self.mesh)
            vars(loader).update(dataset=_OwnRowsOf(reader), collate_fn=_as_collated)
        options = {"use_seedable_sampler": config.use_seedable_sampler, "data_seed": config.data_seed}
        return ShardedBatches(prepare_data_loader(loader, num_processes=1, process_index=0, **options), self)

    def _reads_own_rows(self, loader: DataLoader) -> bool:
        """In general a collator needs all the rows to give one process's batch: to pad on the left, or to mask."""
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            return False
        collator = getattr(loader.collate_fn, "data_collator", loader.collate_fn)
        return self.pad is not None or collator is default_data_collator or type(collator) is DefaultDataCollator


class ShardedBatches:
    """A loader of accelerate's that gives global, sharded batches."""

    def __init__(self, loader: Any, batching: Batching) -> None:
        self.loader, self.batching = loader, batching

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        spec, mesh = self.batching.spec, self.batching.mesh
        for number, batch in enumerate(self.loader):
            if isinstance(self.loader.dataset, _OwnRowsOf):
                own, order = batch
                if number == 0:
                    self._check_same_order(order)
                yield own.joined(spec, mesh, self.batching.pad)
                continue
            if isinstance(self.loader.dataset, IterableDataset) and self.loader.end_of_dataloader:
                self.loader.remainder = find_batch_size(batch) or -1  # by which evaluation weights the last loss
            yield shard_whole_batch(batch, spec, mesh)

    def _check_same_order(self, order: int) -> None:
        mesh, rows = self.batching.mesh, len(self.loader.dataset)
        if not job.transport_for(mesh).all_equal(mesh, "the first batch of a pass", lambda: [rows, order]):
            raise ShardingError(
                f"the ranks differ in the length or the order of a dataset, which has {rows} rows on this one.\n"
                "  Give every rank the whole dataset and the same seed. The trainer picks each rank's rows."
            )


@attrs.frozen(eq=False)
class _OwnRowsOf:
    """A dataset that is asked for a global batch, and reads this rank's part of it."""

    reader: RowReader

    def __len__(self) -> int:
        return len(self.reader.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.reader.dataset[index]

    def __getitems__(self, indices: list[int]) -> tuple[OwnRows, int]:
        """The rows, and a digest of the batch's indices."""
        return self.reader[Request(indices, random.getrandbits(32))], mixed(*indices)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.reader.dataset, "set_epoch"):
            self.reader.dataset.set_epoch(epoch)


def _as_collated(batch: Any) -> Any:
    return batch
