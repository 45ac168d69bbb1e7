"""Writing a checkpoint folder: a data file from each rank, and then the commit.

Each rank lists its chunks for the first rank in a draft beside its data. The lists of a large job are too long
for the store.
"""

from __future__ import annotations

import contextlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from shardlang.checkpoint.durable import publish, writing
from shardlang.checkpoint.folder_format import PREFIX, write_metadata
from shardlang.checkpoint.folder_index import Chunk, Place
from shardlang.checkpoint.pieces import Box, Stored
from shardlang.checkpoint.progress import Progress
from shardlang.checkpoint.team import Team
from shardlang.core.errors import RankError, ShardingError

CHUNK_BYTES = 8 << 20  # a rank that needs a part of a chunk checks all of it


def write(
    folder: Path, team: Team, parts: Mapping[str, Any], entries: Mapping[str, Stored | None], paths: Any, ties: Any
) -> None:
    """`parts` has this rank's boxes or bytes by key, and `ties` gives some keys the data of others."""
    data_files = {rank: folder / f"{PREFIX}{team.name}-{rank}.distcp" for rank in team.ranks}
    own, draft = data_files[team.rank], folder / f"{PREFIX}{team.name}.draft"

    def commit(_: bool) -> None:
        chunks: dict[str, list[Chunk]] = defaultdict(list)
        for path in data_files.values():
            for key, chunk in _listed_chunks(path):
                chunks[key].append(chunk)
        with writing(draft) as file:
            file.write(write_metadata(chunks, entries, paths, ties))
        publish(draft, folder / ".metadata")
        for old in [*folder.glob(f"{PREFIX}*.distcp"), *folder.glob(f"{PREFIX}*.draft"), *folder.glob("__*_*.distcp")]:
            if team.name not in old.name or old.suffix == ".draft":
                old.unlink(missing_ok=True)

    try:
        team.together(lambda: _write_data(own, parts, team.leads), commit)
    except RankError:  # the first rank may yet commit, so the data stays until the next save
        raise
    except ShardingError:
        with contextlib.suppress(OSError):  # the failure may have come after the commit
            if not (folder / ".metadata").exists() or team.name.encode() not in (folder / ".metadata").read_bytes():
                own.unlink()
        raise
    finally:
        with contextlib.suppress(OSError):
            own.with_suffix(".draft").unlink()  # if there was no commit


def _write_data(path: Path, parts: Mapping[str, Any], show_progress: bool) -> None:
    """Write a data file, and the list of its chunks."""
    total = sum(box.data.nbytes for part in parts.values() if isinstance(part, list) for box in part)
    progress, rows = Progress(f"saving {path.parent}", total, show_progress), []
    with writing(path) as file:
        for key, part in parts.items():
            for offsets, data in [((), part)] if isinstance(part, bytes) else _chunks(part):
                start, stream = file.tell(), _Summing(file)
                stream.write(data) if isinstance(data, bytes) else torch.save(data, stream)  # type: ignore[arg-type]
                rows.append([key, offsets, getattr(data, "shape", ()), start, file.tell() - start, stream.sum])
                progress.advance(getattr(data, "nbytes", 0))
    with writing(path.with_suffix(".draft")) as file:
        file.write(zlib.compress(json.dumps(rows).encode()))  # for zlib's checksum


def _listed_chunks(path: Path) -> list[tuple[str, Chunk]]:
    """The chunks in a data file, each with its key."""
    if not (path.exists() and path.with_suffix(".draft").exists()):
        raise ShardingError(f"{path} is not seen by the first rank: save to a shared file system")
    rows, name = json.loads(zlib.decompress(path.with_suffix(".draft").read_bytes())), path.name
    return [(key, Chunk(tuple(offsets), tuple(sizes), Place(name, *place))) for key, offsets, sizes, *place in rows]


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
