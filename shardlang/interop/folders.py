"""Checkpoint folders, in the format of `torch.distributed.checkpoint`.

Each rank writes one data file, under a name that no other save has. `.metadata` is then replaced in one
rename, which is the commit. After PyTorch's pickle, where its own reader does not look, that file has:

    JSON {"version": 1, "checksums": {file: {offset: CRC-32}}} | JSON length, 8 bytes | SHA-256 of all before | MAGIC
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import math
import mmap
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.interop.pieces import Box, Progress, Stored
from shardlang.interop.team import Team

VERSION = 1
MAGIC = b"shardlang checkpoint"
PREFIX = "shardlang-"
CHUNK_BYTES = 8 << 20  # a rank that needs a part of a chunk checks all of it

_NUMPY = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]
_NUMPY += [type(np.dtype(code)) for code in "?bhilBHILefd"]


def encode(key: str, value: Any) -> bytes:
    """A value that is not a tensor. It is refused now if loading would refuse it later."""
    try:
        torch.save(value, file := io.BytesIO())
        _decode(file.getvalue())
    except (pickle.PickleError, TypeError, AttributeError):
        raise ShardingError(
            f'"{key}" is or holds a {type(value).__name__}, which could only be loaded by running code.\n'
            "  Save numbers, strings, tensors, and lists and dicts of them."
        ) from None
    return file.getvalue()


def _decode(data: bytes) -> Any:
    with torch.serialization.safe_globals(_NUMPY):  # type: ignore[arg-type]
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)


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
            file.write(_metadata(records, entries, paths, ties))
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


def _metadata(records: list[Any], entries: Mapping[str, Stored | None], paths: Any, ties: Mapping[str, str]) -> bytes:
    described: dict[str, Any] = {
        key: dcp.TensorStorageMetadata(dcp.TensorProperties(entry.dtype), torch.Size(entry.shape), [])
        if entry
        else dcp.BytesStorageMetadata()
        for key, entry in entries.items()
    }
    aliases: dict[str, list[str]] = {}
    for alias, key in ties.items():
        aliases.setdefault(key, []).append(alias)
    places: dict[Any, Any] = {}
    checksums: dict[str, dict[int, int]] = {}
    for first, offsets, sizes, file, start, length, checksum in records:
        checksums.setdefault(file, {})[start] = checksum
        for key in (first, *aliases.get(first, ())):
            places[dcp.MetadataIndex(key, offsets)] = _torch.storage_info()(file, start, length)
            if offsets is not None:
                described[key].chunks.append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
    extra = json.dumps({"version": VERSION, "checksums": checksums}).encode()
    data = (
        pickle.dumps(dcp.Metadata(described, dict(paths), places, version="1.0.0"), 4) + extra + len(extra).to_bytes(8)
    )
    return data + hashlib.sha256(data).digest() + MAGIC


class _Unpickler(pickle.Unpickler):
    """Makes only the classes that describe a checkpoint."""

    def find_class(self, module: str, name: str) -> Any:
        known = vars(torch).get(name) if module == "torch" else vars(dcp).get(name) if module == dcp.__name__ else None
        if (
            known is torch.Size
            or isinstance(known, torch.dtype)
            or (isinstance(known, type) and known.__module__ == dcp.__name__)
        ):
            return known
        if (module, name) in _torch.CHECKPOINT_GLOBALS or (module.startswith("pathlib") and name.endswith("Path")):
            return (
                (lambda *parts: os.path.join("", *parts)) if name.endswith("Path") else super().find_class(module, name)
            )
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and loading runs no code")


class Folder:
    """A checkpoint that shardlang or PyTorch wrote."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._verified: set[tuple[str, int]] = set()
        with _reading(folder / ".metadata"):
            data = (folder / ".metadata").read_bytes()
            self.identity, self._checksums = hashlib.sha256(data).hexdigest(), _trailer(data)
            metadata = _Unpickler(io.BytesIO(data)).load()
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
            return _decode(self._bytes(place).read())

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


def _trailer(data: bytes) -> dict[str, dict[str, int]] | None:
    if not data.endswith(MAGIC):
        return None
    body, digest = data[: -len(MAGIC) - 32], data[-len(MAGIC) - 32 : -len(MAGIC)]
    if hashlib.sha256(body).digest() != digest:
        raise ValueError("its checksum does not match")
    extra = json.loads(body[-8 - int.from_bytes(body[-8:]) : -8])
    if extra["version"] != VERSION:
        raise ShardingError(
            f"the checkpoint has format {extra['version']}, and this release reads {VERSION}: upgrade shardlang"
        )
    return extra["checksums"]


@contextlib.contextmanager
def _reading(path: Path, key: str | None = None) -> Iterator[None]:
    try:
        yield
    except ShardingError:
        raise
    except FileNotFoundError:
        raise ShardingError(f"{path} is missing: name a folder that a save has finished") from None
    except Exception as error:
        where, cause = (
            f' at "{key}"' if key else "",
            "it holds an object that only code could make" if "Weights only" in str(error) else error,
        )
        raise ShardingError(
            f"{path} is damaged or cannot be read{where}: {cause}. Load an earlier checkpoint."
        ) from error
