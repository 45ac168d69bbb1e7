"""Reading and checking a checkpoint folder."""

from __future__ import annotations

import contextlib
import hashlib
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
from torch.distributed.checkpoint import metadata as dcp

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.interop.folder_format import (
    PREFIX,
    Unpickler,
    decode,
    read_trailer,
)
from shardlang.interop.pieces import Box, Stored


class Folder:
    """A checkpoint that shardlang or PyTorch wrote."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._verified: set[tuple[str, int]] = set()
        with _reading(folder / ".metadata"):
            data = (folder / ".metadata").read_bytes()
            self.identity, self._checksums = hashlib.sha256(data).hexdigest(), read_trailer(data)
            metadata = Unpickler(io.BytesIO(data)).load()
            self._described, self._places = metadata.state_dict_metadata, metadata.storage_data
            if self._checksums is None and PREFIX in "".join(place.relative_path for place in self._places.values()):
                raise ValueError("its checksum is missing")
            self.entries = {
                key: Stored(tuple(e.size), e.properties.dtype) if hasattr(e, "size") else None
                for key, e in self._described.items()
            }
            self.paths = dict(metadata.planner_data or {key: (key,) for key in self.entries})

    def verify(self, key: str, offsets: tuple[int, ...], shape: tuple[int, ...]) -> None:
        covered = 0
        for chunk, _, within in self._overlaps(key, offsets, shape):
            covered += math.prod(part.stop - part.start for part in within)
            place = self._places[dcp.MetadataIndex(key, chunk.offsets)]
            with _reading(self._folder / place.relative_path, key):
                if self._verify(place) and self._checksums is None and self._tensor(key, chunk).shape != chunk.sizes:
                    raise ValueError("a chunk has the wrong shape")
        if covered != math.prod(shape):
            raise ShardingError(
                f'{self._folder} is damaged: its chunks do not cover "{key}". Load an earlier checkpoint.'
            )

    def read(self, key: str, box: Box) -> None:
        for chunk, taken, put in self._overlaps(key, box.offsets, box.data.shape):
            box.data[put].copy_(self._tensor(key, chunk)[taken])

    def value(self, key: str) -> Any:
        place = self._places[dcp.MetadataIndex(key)]
        with _reading(self._folder / place.relative_path, key):
            self._verify(place)
            return decode(self._bytes(place).read())

    def _overlaps(self, key: str, offsets: Any, shape: Any) -> Iterator[tuple[Any, tuple, tuple]]:
        """Each chunk that meets the box, and where they meet in each."""
        for chunk in self._described[key].chunks:
            spans = [
                (max(a, b), min(a + m, b + n))
                for a, m, b, n in zip(chunk.offsets, chunk.sizes, offsets, shape, strict=True)
            ]
            if all(low < high for low, high in spans):
                taken, put = (
                    tuple(slice(low - at, high - at) for (low, high), at in zip(spans, origin, strict=True))
                    for origin in (chunk.offsets, offsets)
                )
                yield chunk, taken, put

    def _verify(self, place: Any) -> bool:
        """Check an item, unless that is done. PyTorch's own have only the checksums of their zip records."""
        if (place.relative_path, place.offset) in self._verified:
            return False
        if place.transform_descriptors or Path(place.relative_path).name != place.relative_path:
            raise ValueError("it is compressed, or lies outside the folder")
        if self._checksums is None:
            with zipfile.ZipFile(self._bytes(place)) as archive:
                intact = not any(record.CRC for record in archive.infolist()) or archive.testzip() is None
        else:
            intact = zlib.crc32(self._bytes(place).view) == self._checksums[place.relative_path][str(place.offset)]
        if not intact:
            raise ValueError("its checksum does not match")
        self._verified.add((place.relative_path, place.offset))
        return True

    def _bytes(self, place: Any) -> _Window:
        with (self._folder / place.relative_path).open("rb") as file:
            if os.fstat(file.fileno()).st_size < place.offset + place.length:
                raise ValueError("it is cut short")
            lead = place.offset % mmap.ALLOCATIONGRANULARITY  # a map of its own leaves memory with the window
            mapped = mmap.mmap(file.fileno(), lead + place.length, access=mmap.ACCESS_COPY, offset=place.offset - lead)
        return _Window(memoryview(mapped)[lead:])

    def _tensor(self, key: str, chunk: Any) -> torch.Tensor:
        window = self._bytes(self._places[dcp.MetadataIndex(key, chunk.offsets)])
        if self._checksums is None:
            return torch.load(window, "cpu", weights_only=True)  # type: ignore[arg-type]
        dtype, offset = self._described[key].properties.dtype, _torch.storage_record_offset(window)
        return torch.frombuffer(window.view, dtype=dtype, count=chunk.sizes.numel(), offset=offset).view(chunk.sizes)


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
