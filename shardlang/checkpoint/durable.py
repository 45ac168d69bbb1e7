"""Files that survive a crash once they are written."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from shardlang.core.errors import ShardingError


@contextlib.contextmanager
def writing(path: Path, mode: int = os.O_TRUNC) -> Iterator[IO[bytes]]:
    """A file that is on the disk when the block ends."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | mode, 0o666), "wb") as file:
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


def publish(draft: Path, path: Path) -> None:
    draft.replace(path)
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
