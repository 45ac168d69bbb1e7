"""Writing a checkpoint folder: a data file from each rank, and then the commit."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from shardlang.core.errors import ShardingError
from shardlang.interop.durable import publish, writing
from shardlang.interop.folder_format import (
    PREFIX,
    write_metadata,
)
from shardlang.interop.pieces import Box, Stored
from shardlang.interop.progress import Progress
from shardlang.interop.team import Team

CHUNK_BYTES = 8 << 20  # a rank that needs a part of a chunk checks all of it


def write(
    folder: Path, team: Team, parts: Mapping[str, Any], entries: Mapping[str, Stored | None], paths: Any, ties: Any
) -> None:
    """`parts` has this rank's boxes or bytes by key, and `ties` gives some keys the data of others."""
    name = f"{PREFIX}{team.name}-{team.rank}.distcp"

    def own() -> list[Any]:
        total = sum(box.data.nbytes for part in parts.values() if isinstance(part, list) for box in part)
        progress, records = Progress(f"saving {folder}", total, team.leads), []
        with writing(folder / name) as file:
            for key, part in parts.items():
                for offsets, data in [(None, part)] if isinstance(part, bytes) else _chunks(part):
                    start, stream = file.tell(), _Summing(file)
                    stream.write(data) if offsets is None else torch.save(data, stream)  # type: ignore[arg-type]
                    records.append(
                        [key, offsets, getattr(data, "shape", None), name, start, file.tell() - start, stream.sum]
                    )
                    progress.advance(getattr(data, "nbytes", 0))
        return records

    def commit(by_rank: list[list[Any]]) -> None:
        records = [record for rows in by_rank for record in rows]
        if missing := [file for file in {record[3] for record in records} if not (folder / file).exists()]:
            raise ShardingError(f"{folder / missing[0]} is not seen by the first rank: save to a shared file system")
        with writing(draft := folder / f"{PREFIX}{team.name}.draft") as file:
            file.write(write_metadata(records, entries, paths, ties))
        publish(draft, folder / ".metadata")
        for old in [*folder.glob(f"{PREFIX}*.distcp"), *folder.glob(f"{PREFIX}*.draft"), *folder.glob("__*_*.distcp")]:
            if team.name not in old.name:
                old.unlink(missing_ok=True)

    try:
        team.together(own, commit)
    except ShardingError:
        with contextlib.suppress(OSError):  # a rank that only timed out cannot know that there was no commit
            if not (folder / ".metadata").exists() or team.name.encode() not in (folder / ".metadata").read_bytes():
                (folder / name).unlink()
        raise


class _Summing:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.sum, self.flush = file, 0, file.flush

    def write(self, data: Any) -> int:
        self.sum = zlib.crc32(data, self.sum)
        return self.file.write(data)


def _chunks(boxes: list[Box]) -> Iterator[Box]:
    """Dense tensors on the CPU. `torch.save` writes a whole storage, so each has one of just its own size."""
    for offsets, data in boxes:
        dim = next((d for d, size in enumerate(data.shape) if size > 1), None)
        if dim is not None and data.nbytes > CHUNK_BYTES:
            step = max(1, CHUNK_BYTES * data.shape[dim] // data.nbytes)
            for i, part in enumerate(data.split(step, dim)):
                yield from _chunks([Box((*offsets[:dim], offsets[dim] + i * step, *offsets[dim + 1 :]), part)])
        else:
            dense = data.resolve_conj().resolve_neg().cpu().contiguous()
            start = int(dense.storage_offset()) * dense.itemsize
            storage = dense.untyped_storage()[start : start + dense.nbytes]
            yield Box(
                offsets, torch.empty(0, dtype=dense.dtype, device="cpu").set_(storage, 0, dense.shape, dense.stride())
            )
