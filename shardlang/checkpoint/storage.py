"""What the file formats have in common: how they describe tensors, durable writes, and progress reports."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import torch

from shardlang.core.errors import ShardingError
from shardlang.core.text import format_bytes, some_of

QUIET_SECONDS = 3.0  # before the first report of progress, and between two
MAX_DESCRIPTORS = 128  # that one load keeps open


class Box(NamedTuple):
    """A rectangular part of a tensor. `data` is a view of a shard."""

    offsets: tuple[int, ...]
    data: torch.Tensor


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Reader:
    """Files that are open for reading. Every failure is a `ShardingError`.

    A file stays open from its first use, so what was checked can still be read after a save has removed it.
    """

    identity: str  # differs between two saves
    holds_state_as_given = False  # whether `save` wrote it, which converts no keys

    def __init__(self) -> None:
        self.entries: dict[str, TensorInfo | None] = {}  # None for a value that is not a tensor
        self.paths: dict[str, tuple] = {}  # where each key lay in the nested state, if the format says
        self._files: dict[Path, IO[bytes] | memoryview] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for file in self._files.values():
            if not isinstance(file, memoryview):
                file.close()
        self._files.clear()

    def bytes_at(self, path: Path, start: int, length: int) -> memoryview:
        """Only the pages that are used are read, and they are given back when the result is dropped."""
        if path not in self._files:
            if len(self._files) < MAX_DESCRIPTORS:
                self._files[path] = path.open("rb")
            else:  # this map needs no descriptor, but keeps its pages until the load ends
                whole = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8, device="cpu")
                self._files[path] = whole.numpy().data
        file = self._files[path]
        if (len(file) if isinstance(file, memoryview) else os.fstat(file.fileno()).st_size) < start + length:
            raise ValueError("it is cut short")
        if isinstance(file, memoryview):
            return file[start : start + length]
        lead = start % mmap.ALLOCATIONGRANULARITY
        return memoryview(mmap.mmap(file.fileno(), lead + length, access=mmap.ACCESS_COPY, offset=start - lead))[lead:]

    def verify(self, key: str, offsets: tuple[int, ...], shape: tuple[int, ...]) -> None:
        """Check a box's data, if the format has checksums."""

    def read(self, key: str, box: Box) -> None:
        raise NotImplementedError

    def value(self, key: str) -> Any:
        raise ShardingError(f'"{key}" is not a tensor, and this format holds only those')


@contextlib.contextmanager
def reporting_damage(path: Path, key: str | None = None) -> Iterator[None]:
    try:
        yield
    except ShardingError:
        raise
    except FileNotFoundError:
        raise ShardingError(f"{path} is missing: name a checkpoint that a save or a download has finished") from None
    except Exception as error:
        if _is_lfs_pointer(path):
            raise ShardingError(f"{path} is a Git LFS pointer, and not the file: run git lfs pull there") from None
        where = f' at "{key}"' if key else ""
        raise ShardingError(
            f"{path} is damaged or cannot be read{where}: {error}. Load an earlier checkpoint."
        ) from error


def _is_lfs_pointer(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(64).startswith(b"version https://git-lfs")
    return False


def subfolders_with(folder: Path, *patterns: str) -> str:
    """The end of an error about a folder that lacks such files, which names any of its subfolders that have one."""
    names = sorted({file.parent.name for pattern in patterns for file in folder.glob(f"*/{pattern}")})
    return f", such as its subfolder {some_of(names)}" if names else ""


@contextlib.contextmanager
def reporting_write_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save turns the first into the second
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise ShardingError(
            f"cannot write {path}: {getattr(cause, 'strerror', cause)}. What was saved there before is whole."
        ) from error


@contextlib.contextmanager
def durable_open(path: Path, flags: int = os.O_TRUNC) -> Iterator[IO[bytes]]:
    """A file that is on the disk when the block ends."""
    with reporting_write_failure(path), open(os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o666), "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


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

    def close(self) -> None:
        pass
