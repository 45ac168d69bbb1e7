"""What the file formats have in common: how they describe tensors, durable writes, and progress reports."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from shardlang.core.errors import ShardingError
from shardlang.core.text import format_bytes

QUIET_SECONDS = 3.0  # before the first report of progress, and between two


class Box(NamedTuple):
    """A rectangular part of a tensor. `data` is a view of a shard."""

    offsets: tuple[int, ...]
    data: torch.Tensor


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Reader:
    """Files that are open for reading. Every failure is a `ShardingError`."""

    identity: str  # differs between two saves
    entries: dict[str, TensorInfo | None]  # None for a value that is not a tensor
    paths: dict[str, tuple]  # where each key lay in the nested state

    def verify(self, key: str, offsets: tuple[int, ...], shape: tuple[int, ...]) -> None:
        """Check a box's data, if the format has checksums."""

    def read(self, key: str, box: Box) -> None:
        raise NotImplementedError

    def value(self, key: str) -> Any:
        raise ShardingError(f'"{key}" is not a tensor, and this format holds only those')


@contextlib.contextmanager
def durable_open(path: Path, flags: int = os.O_TRUNC) -> Iterator[IO[bytes]]:
    """A file that is on the disk when the block ends."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o666), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:  # torch.save turns the first into the second
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        with contextlib.suppress(OSError):
            path.unlink()
        raise ShardingError(
            f"cannot write {path}: {getattr(cause, 'strerror', cause)}. What was saved there before is whole."
        ) from error


def atomic_replace(draft: Path, path: Path) -> None:
    draft.replace(path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Progress:
    """Says on stderr how far a save or load is, once it has proved slow."""

    def __init__(self, title: str, total: int, shown: bool) -> None:
        self.title, self.total, self.done = title, max(total, 1), 0
        self._next = time.monotonic() + QUIET_SECONDS if shown else math.inf

    def advance(self, nbytes: int) -> None:
        self.done += nbytes
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + QUIET_SECONDS
            share = f"{self.done / self.total:.0%} of this rank's {format_bytes(self.total)}"
            print(f"{self.title}: {share}", file=sys.stderr, flush=True)
