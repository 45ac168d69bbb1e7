"""Writing and reading a checkpoint folder in the format of `torch.distributed.checkpoint` (DCP).

Each rank writes one data file, under a name that no other save has. The first rank then replaces `.metadata`.

DCP's writer is not used, because it overwrites the previous save's data files in place and records no checksums.
Nor is its reader, which loads a whole chunk for any slice of it, and changes the state before it has checked it all.
"""

from __future__ import annotations

import contextlib
import io
import math
import mmap
import pickle
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from shardlang import _torch
from shardlang.checkpoint.commit import SaveFiles, commit
from shardlang.checkpoint.coordinator import Coordinator
from shardlang.checkpoint.dcp_metadata import FILE_PREFIX, Chunk, FileRange, Manifest, read_metadata, write_metadata
from shardlang.checkpoint.storage import Box, Progress, Reader, durable_open, reporting_damage
from shardlang.core.errors import ShardingError

METADATA = ".metadata"
CHUNK_BYTES = 8 << 20  # a rank that needs a part of a chunk checks all of it
_NUMPY_CLASSES = (np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bhilBHILefd"))
_NUMPY_CONSTRUCTORS = (np.empty(0).__reduce__()[0], np.float64().__reduce__()[0])


def encode(key: str, value: Any) -> bytes:
    """A value that is not a tensor. It is refused now if loading would refuse it later."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
        _decode(file.getvalue())
    except (pickle.PickleError, TypeError, AttributeError):
        raise ShardingError(
            f'"{key}" is or holds a {type(value).__name__}, which could only be loaded by running code.\n'
            "  Save numbers, strings, tensors, and lists and dicts of them."
        ) from None
    return file.getvalue()


def _decode(data: bytes) -> Any:
    with torch.serialization.safe_globals([*_NUMPY_CLASSES, *_NUMPY_CONSTRUCTORS]):  # type: ignore[list-item]
        return _safe_load(io.BytesIO(data))


def _safe_load(file: Any) -> Any:
    try:
        return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError("it holds an object that only code could make") from error


def write(folder: Path, coordinator: Coordinator, manifest: Manifest, parts: Mapping[str, bytes | list[Box]]) -> None:
    """`parts` has, by key, the encoded values and the boxes that this rank writes."""
    files = SaveFiles(folder / METADATA, FILE_PREFIX, coordinator.run_id)

    def write_draft(listings: Iterator[Any]) -> None:
        chunks: dict[str, list[Chunk]] = defaultdict(list)
        for rank, rows in zip(coordinator.ranks, listings, strict=True):
            name = files.data(rank).name
            for key, offsets, sizes, *place in rows:
                chunks[key].append(Chunk(tuple(offsets), tuple(sizes), FileRange(name, *place)))
        with durable_open(files.draft) as file:
            file.write(write_metadata(manifest, chunks))

    own = files.data(coordinator.rank)
    commit(files, coordinator, lambda: _write_data(own, parts, coordinator.is_first), write_draft)
    if coordinator.is_first:
        for old in list(folder.glob("__*_*.distcp")):  # of a save by PyTorch
            with contextlib.suppress(OSError):
                old.unlink()


def _write_data(path: Path, parts: Mapping[str, Any], show_progress: bool) -> list[list]:
    """Write a data file, and return the list of its chunks."""
    total = sum(box.data.nbytes for part in parts.values() if isinstance(part, list) for box in part)
    progress, rows = Progress(f"saving {path.parent}", total, show_progress), []
    with durable_open(path) as file:
        for key, part in parts.items():
            for offsets, data in [((), part)] if isinstance(part, bytes) else _split_into_chunks(part):
                start, stream = file.tell(), _ChecksumWriter(file)
                if isinstance(data, bytes):
                    stream.write(data)
                else:
                    torch.save(data, stream)  # type: ignore[arg-type]
                rows.append([key, offsets, getattr(data, "shape", ()), start, file.tell() - start, stream.crc])
                progress.advance(getattr(data, "nbytes", 0))
    return rows


class _ChecksumWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.crc, self.flush = file, 0, file.flush

    def write(self, data: Any) -> int:
        self.crc = zlib.crc32(data, self.crc)
        return self.file.write(data)


def _split_into_chunks(boxes: list[Box]) -> Iterator[Box]:
    """Dense tensors on the CPU. `torch.save` writes a whole storage, so each has one of just its own size."""
    for offsets, data in boxes:
        dim = next((d for d, size in enumerate(data.shape) if size > 1), None)
        if dim is not None and data.nbytes > CHUNK_BYTES:
            rows = max(1, CHUNK_BYTES * data.shape[dim] // data.nbytes)
            for i, part in enumerate(data.split(rows, dim)):
                yield from _split_into_chunks(
                    [Box((*offsets[:dim], offsets[dim] + i * rows, *offsets[dim + 1 :]), part)]
                )
        else:
            dense = data.resolve_conj().resolve_neg().cpu().contiguous()
            start = int(dense.storage_offset()) * dense.itemsize
            storage = dense.untyped_storage()[start : start + dense.nbytes]
            chunk = torch.empty(0, dtype=dense.dtype, device="cpu")
            yield Box(offsets, chunk.set_(storage, 0, dense.shape, dense.stride()))


class FolderReader(Reader):
    """A checkpoint that shardlang or PyTorch wrote. One rank should `check_all` of its metadata."""

    def __init__(self, folder: Path, check_all: bool) -> None:
        super().__init__()
        self._folder = folder
        self._verified: set[FileRange] = set()
        with reporting_damage(folder / METADATA), (folder / METADATA).open("rb") as file:
            # A map reads only the pages that are used, and keeps this file if a later save replaces it.
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._metadata, self.identity = read_metadata(data, check_all)
        self.entries, self.paths = self._metadata.entries, self._metadata.paths

    def verify(self, key: str, offsets: tuple[int, ...], shape: tuple[int, ...]) -> None:
        covered = 0
        for chunk, _, in_box in self._overlaps(key, offsets, shape):
            covered += math.prod(part.stop - part.start for part in in_box)
            with reporting_damage(self._folder / chunk.place.file, key):
                newly_verified = self._verify(chunk.place)
                if newly_verified and chunk.place.checksum is None and self._tensor(key, chunk).shape != chunk.sizes:
                    raise ValueError("a chunk has the wrong shape")
        if covered != math.prod(shape):
            raise ShardingError(
                f'{self._folder} is damaged: its chunks do not cover "{key}". Load an earlier checkpoint.'
            )

    def read(self, key: str, box: Box) -> None:
        for chunk, in_chunk, in_box in self._overlaps(key, box.offsets, box.data.shape):
            box.data[in_box].copy_(self._tensor(key, chunk)[in_chunk])

    def value(self, key: str) -> Any:
        chunk, _, _ = next(self._overlaps(key, (), ()))
        with reporting_damage(self._folder / chunk.place.file, key):
            self._verify(chunk.place)
            return _decode(self._bytes(chunk.place).read())

    def _overlaps(self, key: str, offsets: Any, shape: Any) -> Iterator[tuple[Chunk, tuple, tuple]]:
        """Each chunk that overlaps the box, with the slices of the chunk and of the box that are common to both."""
        with reporting_damage(self._folder / METADATA, key):
            chunks = list(self._metadata.chunks(key, offsets, shape))
        for chunk in chunks:
            in_chunk, in_box = [], []
            for chunk_at, chunk_size, box_at, box_size in zip(chunk.offsets, chunk.sizes, offsets, shape, strict=True):
                low, high = max(chunk_at, box_at), min(chunk_at + chunk_size, box_at + box_size)
                in_chunk.append(slice(low - chunk_at, high - chunk_at))
                in_box.append(slice(low - box_at, high - box_at))
            yield chunk, tuple(in_chunk), tuple(in_box)

    def _verify(self, place: FileRange) -> bool:
        """Check an item, or return False if that is done. PyTorch's own have only their zip records' checksums."""
        if place in self._verified:
            return False
        if Path(place.file).name != place.file:
            raise ValueError("it lies outside the folder")
        if place.checksum is None:
            with zipfile.ZipFile(self._bytes(place)) as archive:
                intact = not any(record.CRC for record in archive.infolist()) or archive.testzip() is None
        else:
            intact = zlib.crc32(self._bytes(place).view) == place.checksum
        if not intact:
            raise ValueError("its checksum does not match")
        self._verified.add(place)
        return True

    def _bytes(self, place: FileRange) -> _MemoryFile:
        return _MemoryFile(self.bytes_at(self._folder / place.file, place.start, place.length))

    def _tensor(self, key: str, chunk: Chunk) -> torch.Tensor:
        item, entry = self._bytes(chunk.place), self.entries[key]
        if chunk.place.checksum is None:
            return _safe_load(item)
        assert entry is not None
        count, offset = math.prod(chunk.sizes), _torch.storage_record_offset(item)
        return torch.frombuffer(item.view, dtype=entry.dtype, count=count, offset=offset).view(chunk.sizes)


class _MemoryFile(io.RawIOBase):
    """A file over some bytes, without a copy of them."""

    def __init__(self, view: memoryview) -> None:
        self.view, self._at = view, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, len(self.view))[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        part = self.view[self._at : self._at + len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)
