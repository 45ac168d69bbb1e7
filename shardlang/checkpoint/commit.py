"""How a save in either format takes effect: in one rename, whatever other saves are under way.

A save's files have its run id in their names. Each rank writes its data, and lists what it wrote in a file, since the
lists of a large job are too long for the store. The first rank reads all the lists, which also proves that the ranks
share a disk. It completes the draft, renames that over the target, and removes the files of other saves.

It spares two kinds: the save that the target now names, and any whose `.lock` file is locked, as it is by every rank
until the save ends. Where locks do not reach, a running save may be removed. That takes its lock file and its draft
first, so that it fails and does not commit without its data.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import mmap
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

from shardlang.checkpoint.coordinator import Coordinator
from shardlang.checkpoint.storage import durable_open, reporting_write_failure
from shardlang.core.errors import RankError, ShardingError

DATA_SUFFIX = ".distcp"


@attrs.frozen
class SaveFiles:
    """The files of one save. They lie beside `target`, and their names start with `prefix`."""

    target: Path
    prefix: str
    run_id: str

    @property
    def draft(self) -> Path:
        return self._named(".draft")

    @property
    def lock(self) -> Path:
        return self._named(".lock")

    def data(self, rank: int) -> Path:
        return self._named(f"-{rank}{DATA_SUFFIX}")

    def listing(self, rank: int) -> Path:
        return self._named(f"-{rank}.draft")

    def _named(self, ending: str) -> Path:
        return self.target.with_name(f"{self.prefix}{self.run_id}{ending}")

    def remove(self, paths: list[Path]) -> None:
        """Stop this save from committing, and remove those of `paths` that the target does not need."""
        for path in (self.lock, self.draft):
            path.unlink(missing_ok=True)
        needed = any(path.suffix == DATA_SUFFIX and path.exists() for path in paths) and self._is_committed()
        for path in paths:
            if not (needed and path.suffix == DATA_SUFFIX):
                path.unlink(missing_ok=True)

    def _is_committed(self) -> bool:
        try:
            with self.target.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return data.find(self.run_id.encode()) >= 0
        except (FileNotFoundError, ValueError):  # no file, or an empty one
            return False


def commit(
    files: SaveFiles,
    coordinator: Coordinator,
    write_own: Callable[[], Any],
    complete_draft: Callable[[Iterator[Any]], None],
    after_own: Callable[[], None] = lambda: None,
) -> None:
    """Each rank calls `write_own`, which returns JSON. The first passes those, in order, to `complete_draft`.

    `after_own` is called even if this rank could not write.
    """
    rank, lock = coordinator.rank, -1

    def on_each() -> None:
        nonlocal lock
        try:
            with reporting_write_failure(files.target):
                files.target.parent.mkdir(parents=True, exist_ok=True)
                lock = held.enter_context(_locked(files.lock, fcntl.LOCK_SH, os.O_CREAT))
            listing = zlib.compress(json.dumps(write_own()).encode())  # for zlib's checksum
        finally:
            after_own()
        with durable_open(files.listing(rank)) as file:
            file.write(listing)

    def check_not_removed() -> None:
        if not _names(files.lock, lock):
            raise ShardingError(
                f"another save to {files.target.parent} removed this one's files, and is whole: "
                "save one at a time, or to a file system whose locks reach every machine"
            )

    def listings() -> Iterator[Any]:
        for other in coordinator.ranks:
            try:
                yield json.loads(zlib.decompress(files.listing(other).read_bytes()))
            except FileNotFoundError:
                check_not_removed()
                raise ShardingError(
                    f"what rank {other} wrote in {files.target.parent} is not seen by the first rank: "
                    "save to a shared file system. What was saved there before is whole."
                ) from None

    def on_first(_: bool) -> None:
        complete_draft(listings())
        check_not_removed()
        with reporting_write_failure(files.target):
            _durable_replace(files.draft, files.target)
        with contextlib.suppress(OSError):  # the save is complete, and the next one tries again
            files.lock.unlink()
            _remove_ended_saves(files)

    with contextlib.ExitStack() as held:
        try:
            coordinator.run(on_each, on_first)
        except RankError:  # the first rank may yet commit, so the files stay until the next save
            raise
        except BaseException:
            with contextlib.suppress(OSError):
                files.remove([files.listing(rank), files.data(rank)])
            raise


def _remove_ended_saves(own: SaveFiles) -> None:
    pattern = re.compile(rf"{re.escape(own.prefix)}([0-9a-f]{{12}})(-[0-9]+)?(\.lock|\.draft|\{DATA_SUFFIX})")
    by_run = defaultdict(list)
    for path in list(own.target.parent.iterdir()):
        if match := pattern.fullmatch(path.name):
            by_run[match[1]].append(path)
    for run_id, paths in by_run.items():
        files = attrs.evolve(own, run_id=run_id)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:  # locking fails if that save is running
            with contextlib.suppress(FileNotFoundError):
                held.enter_context(_locked(files.lock, fcntl.LOCK_EX | fcntl.LOCK_NB))
            files.remove(paths)


@contextlib.contextmanager
def _locked(path: Path, operation: int, flags: int = 0) -> Iterator[int]:
    """The descriptor of a locked file. The system frees the lock of a process that is killed."""
    while True:
        with open(os.open(path, os.O_RDWR | flags, 0o666), "rb") as file:
            try:
                fcntl.flock(file, operation)
            except BlockingIOError:
                raise
            except OSError:  # this file system has no locks
                pass
            if _names(path, file.fileno()):  # it may have been removed before the lock was granted
                yield file.fileno()
                return


def _names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _durable_replace(draft: Path, path: Path) -> None:
    draft.replace(path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
