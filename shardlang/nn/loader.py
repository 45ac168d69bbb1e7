"""`DataLoader`: global batches, of which each rank reads only its own rows.

All ranks know the order of an epoch, and cut it into the same global batches. So the batches do not depend on the
mesh, and a place in the data is just an epoch and a count of rows.
"""

from __future__ import annotations

import contextlib
import math
import random
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch.utils import data

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec, resolve
from shardlang.nn.batches import rows_of, shard_batch
from shardlang.runtime.transport import SIMULATED
from shardlang.tensor import checks

_OURS = {"sampler": "shuffle=", "batch_sampler": "shuffle=", "generator": "seed="}


class DataLoader:
    """Gives sharded batches of `batch_size` rows in all. `options`, such as `num_workers`, are PyTorch's loader's.

    No row is dropped or repeated: the last batch is short, and some ranks may have none of it. `spec` and `pad` are
    those of `shard_batch`. Put the loader in the state that `save` and `load` get, and its next pass continues where
    the saved one stopped, on any mesh. `epoch` counts the passes that have ended.
    """

    def __init__(
        self,
        dataset: Any,
        spec: Spec | str,
        mesh: Mesh,
        *,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[list], Any] | None = None,
        pad: Mapping[Any, float] | None = None,
        **options: Any,
    ) -> None:
        self._is_stream = isinstance(dataset, data.IterableDataset)
        if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
            raise ShardingError(f"batch_size is the number of rows on all ranks together, and not {batch_size!r}")
        if not self._is_stream and not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise TypeError(f"a dataset has rows and a length, or is an IterableDataset: not {type(dataset).__name__}")
        if self._is_stream and shuffle:
            raise ShardingError("an IterableDataset cannot be shuffled from outside: shuffle inside it")
        for name in options.keys() & _OURS.keys():
            raise ShardingError(f"all ranks must read in one order, so there is no {name}=: use {_OURS[name]}")
        if not options.get("in_order", True):
            raise ShardingError("all ranks must read in one order: leave out in_order=False")
        self.dataset, self.spec, self.mesh, self.pad = dataset, spec, mesh, pad
        self.batch_size, self.shuffle, self.seed, self.drop_last = batch_size, shuffle, seed, drop_last
        self.epoch = 0
        self._rows_done = 0  # in this epoch
        self._resumes = False  # whether the next pass starts after those rows
        self._gave_last = False  # whether the pass under way has given its last batch
        self._reader = RowReader.of(dataset, collate_fn or data.default_collate, spec, mesh)
        self._generator = torch.Generator()  # for the workers' seeds, which must not draw from the model's generator
        self._requests: list[Request] = []  # of the pass under way
        if self._is_stream:
            options |= {"batch_size": batch_size, "drop_last": drop_last, "collate_fn": self._reader.of_examples}
        else:
            options |= {"batch_size": None, "sampler": self._requests, "collate_fn": _unchanged}
        source: Any = dataset if self._is_stream else self._reader
        self._loader = data.DataLoader(source, generator=self._generator, **options)

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return (math.floor if self.drop_last else math.ceil)(len(self.dataset) / self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A pass that runs to its end does this itself."""
        if epoch != self.epoch or not self._resumes:
            self.epoch, self._rows_done, self._gave_last = epoch, 0, False

    def __iter__(self) -> Iterator[Any]:
        if self._gave_last:  # a caller that counts batches, as Lightning does, never asks for one more
            self.set_epoch(self.epoch + 1)
        start = self._rows_done = self._rows_done if self._resumes else 0
        self._resumes = False
        self._check_same_order(start)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        self._generator.manual_seed(mixed(self.seed, self.epoch))
        parts = self._from_stream(start) if self._is_stream else self._from_indices(start)
        for count, own in enumerate(parts, 1):
            batch = own.joined(self.spec, self.mesh, self.pad)
            self._rows_done += own.total
            self._gave_last = count == len(self._requests)
            yield batch
        self.set_epoch(self.epoch + 1)

    def _from_indices(self, start: int) -> Iterator[OwnRows]:
        count = len(self.dataset)
        order = torch.randperm(count, generator=self._generator, device="cpu").numpy() if self.shuffle else range(count)
        end = count - self.batch_size + 1 if self.drop_last else count
        self._requests[:] = (
            Request(order[at : at + self.batch_size], mixed(self.seed, self.epoch, at))
            for at in range(start, end, self.batch_size)
        )
        return iter(self._loader)

    def _from_stream(self, start: int) -> Iterator[OwnRows]:
        """Every rank reads the whole stream, with the same random numbers. A resumed one is read up to `start`."""
        with seeded(mixed(self.seed, self.epoch)):
            batches = iter(self._loader)
        seen = 0
        while True:
            with seeded(mixed(self.seed, self.epoch, seen)):
                own = next(batches, None)
            if own is None:
                return
            if seen < start < seen + own.total:
                raise ShardingError(
                    f"this stream was saved after row {start}, which is inside a batch of {self.batch_size}.\n"
                    "  Resume it with the batch_size and num_workers that it had."
                )
            if seen >= start:
                yield own
            seen += own.total

    def _check_same_order(self, start: int) -> None:
        place = self.state_dict() | {"rows done": start, "batch_size": self.batch_size, "drop_last": self.drop_last}
        if not checks.transport(self.mesh).all_equal(self.mesh, "the start of a pass over a dataset", lambda: place):
            raise ShardingError(
                f"the ranks' loaders differ. This one has {place}.\n"
                "  Give every rank the whole dataset and the same arguments: the loader picks each rank's rows."
            )

    def state_dict(self) -> dict[str, Any]:
        rows = None if self._is_stream else len(self.dataset)
        order = {"rows": rows, "shuffle": self.shuffle, "seed": self.seed}
        return {"epoch": self.epoch, "rows done": self._rows_done, **order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self.state_dict()
        for name in ("rows", "shuffle") if state["rows done"] else ():
            if state[name] != own[name]:
                raise ShardingError(
                    f"the loader was saved during an epoch with {name}={state[name]}, and now has {name}={own[name]}.\n"
                    "  Resume with the same dataset, or leave the loader out of the state to start its epoch again."
                )
        self.epoch, self._rows_done, self.seed = state["epoch"], state["rows done"], state["seed"]
        self._resumes, self._gave_last = True, False


class Request(NamedTuple):
    """One global batch, as a worker is asked for it."""

    indices: Any
    seed: int


class OwnRows(NamedTuple):
    """This process's part of one global batch."""

    batches: list[Any]  # for each mesh position that it holds; None where that has no rows
    total: int  # the rows on all ranks

    def joined(self, spec: Any, mesh: Mesh, pad: Mapping[Any, float] | None) -> Any:
        is_simulated = checks.transport(mesh) is SIMULATED
        return shard_batch(list(self.batches) if is_simulated else self.batches[0], spec, mesh, pad=pad)


@attrs.frozen(eq=False)
class RowReader:
    """Reads and collates the rows that some mesh positions have of a global batch. It may run in a worker."""

    dataset: Any
    collate: Callable[[list], Any]
    rows: Spec
    mesh: Mesh
    positions: Sequence[int]

    @staticmethod
    def of(dataset: Any, collate: Callable[[list], Any], spec: Spec | str, mesh: Mesh) -> RowReader:
        positions = checks.transport(mesh).positions(mesh)
        if not positions:
            raise ShardingError(f"this rank is not in {mesh!r}: only a mesh's ranks load its batches")
        return RowReader(dataset, collate, rows_of(resolve(spec, mesh)), mesh, tuple(positions))

    def __getitem__(self, request: Request) -> OwnRows:
        return self._collated(len(request.indices), lambda rows: self._read(request.indices[rows]), request.seed)

    def of_examples(self, examples: list) -> OwnRows:
        """From a global batch that has been read whole."""
        return self._collated(len(examples), examples.__getitem__, random.getrandbits(32))

    def _read(self, indices: Sequence[int]) -> list:
        indices = list(map(int, indices))
        read_many = getattr(self.dataset, "__getitems__", None)
        return read_many(indices) if read_many else [self.dataset[index] for index in indices]

    def _collated(self, total: int, read: Callable[[slice], list], seed: int) -> OwnRows:
        layout, batches = Layout((total,), self.rows, self.mesh), {}
        spans = [next(iter(layout.holdings(position)[0].intervals()), (0, 0)) for position in self.positions]
        for start, stop in dict.fromkeys(spans):
            with seeded(mixed(seed, start)):
                batches[start, stop] = self.collate(read(slice(start, stop))) if stop > start else None
        return OwnRows([batches[span] for span in spans], total)


def _unchanged(own: OwnRows) -> OwnRows:
    return own


def mixed(*numbers: int) -> int:
    """A seed that depends on all the numbers."""
    return zlib.crc32(repr(tuple(map(int, numbers))).encode())


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """In the block, the CPU's generators start from `seed`. Afterwards they are as they were.

    So ranks that read the same rows augment them alike, and the generator that dropout uses stays equal on all ranks.
    """
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
