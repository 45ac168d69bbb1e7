"""Reading and checking a checkpoint folder."""

from __future__ import annotations

import contextlib
import io
import math
import mmap
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from shardlang import _torch
from shardlang.checkpoint.folder_format import decode, read_metadata
from shardlang.checkpoint.folder_index import Chunk, Place
from shardlang.checkpoint.pieces import Box
from shardlang.core.errors import ShardingError


class Folder:
    """A checkpoint that shardlang or PyTorch wrote. One rank should `check_all` of its metadata."""

    def __init__(self, folder: Path, check_all: bool) -> None:
        self._folder = folder
        self._verified: set[Place] = set()
        with _reading(folder / ".metadata"), (folder / ".metadata").open("rb") as file:
            # A map reads only the pages that are used, and keeps this file if a later save replaces it.
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._metadata, self.identity = read_metadata(data, check_all)
        self.entries, self.paths = self._metadata.entries, self._metadata.paths

    def verify(self, key: str, offsets: tuple[int, ...], shape: tuple[int, ...]) -> None:
        covered = 0
        for chunk, _, within in self._overlaps(key, offsets, shape):
            covered += math.prod(part.stop - part.start for part in within)
            with _reading(self._folder / chunk.place.file, key):
                theirs = self._verify(chunk.place) and chunk.place.checksum is None
                if theirs and self._tensor(key, chunk).shape != chunk.sizes:
                    raise ValueError("a chunk has the wrong shape")
        if covered != math.prod(shape):
            raise ShardingError(
                f'{self._folder} is damaged: its chunks do not cover "{key}". Load an earlier checkpoint.'
            )

    def read(self, key: str, box: Box) -> None:
        for chunk, taken, put in self._overlaps(key, box.offsets, box.data.shape):
            box.data[put].copy_(self._tensor(key, chunk)[taken])

    def value(self, key: str) -> Any:
        place = self._chunks(key, (), ())[0].place
        with _reading(self._folder / place.file, key):
            self._verify(place)
            return decode(self._bytes(place).read())

    def _chunks(self, key: str, offsets: Any, shape: Any) -> list[Chunk]:
        with _reading(self._folder / ".metadata", key):
            return list(self._metadata.chunks(key, offsets, shape))

    def _overlaps(self, key: str, offsets: Any, shape: Any) -> Iterator[tuple[Chunk, tuple, tuple]]:
        """Each chunk that meets the box, and where they meet in each."""
        for chunk in self._chunks(key, offsets, shape):
            spans = [
                (max(a, b), min(a + m, b + n))
                for a, m, b, n in zip(chunk.offsets, chunk.sizes, offsets, shape, strict=True)
            ]
            taken, put = (
                tuple(slice(low - at, high - at) for (low, high), at in zip(spans, origin, strict=True))
                for origin in (chunk.offsets, offsets)
            )
            yield chunk, taken, put

    def _verify(self, place: Place) -> bool:
        """Check an item, unless that is done. PyTorch's own have only the checksums of their zip records."""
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

    def _bytes(self, place: Place) -> _Window:
        with (self._folder / place.file).open("rb") as file:
            if os.fstat(file.fileno()).st_size < place.start + place.length:
                raise ValueError("it is cut short")
            lead = place.start % mmap.ALLOCATIONGRANULARITY  # a map of its own leaves memory with the window
            mapped = mmap.mmap(file.fileno(), lead + place.length, access=mmap.ACCESS_COPY, offset=place.start - lead)
        return _Window(memoryview(mapped)[lead:])

    def _tensor(self, key: str, chunk: Chunk) -> torch.Tensor:
        window, entry = self._bytes(chunk.place), self.entries[key]
        if chunk.place.checksum is None:
            return torch.load(window, "cpu", weights_only=True)  # type: ignore[arg-type]
        assert entry is not None
        count, offset = math.prod(chunk.sizes), _torch.storage_record_offset(window)
        return torch.frombuffer(window.view, dtype=entry.dtype, count=count, offset=offset).view(chunk.sizes)


class _Window(io.RawIOBase):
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


@contextlib.contextmanager
def _reading(path: Path, key: str | None = None) -> Iterator[None]:
    try:
        yield
    except ShardingError:
        raise
    except FileNotFoundError:
        raise ShardingError(f"{path} is missing: name a folder that a save has finished") from None
    except Exception as error:
        where = f' at "{key}"' if key else ""
        cause = "it holds an object that only code could make" if "Weights only" in str(error) else error
        raise ShardingError(
            f"{path} is damaged or cannot be read{where}: {cause}. Load an earlier checkpoint."
        ) from error
