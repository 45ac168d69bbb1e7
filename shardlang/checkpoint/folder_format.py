"""Checkpoint folders, in the format of `torch.distributed.checkpoint`.

Each rank writes one data file, under a name that no other save has. `.metadata` is then replaced in one
rename, which is the commit. After PyTorch's pickle, where its own reader does not look, that file has:

    index | JSON | JSON's length, 8 bytes | SHA-256 of all before | MAGIC

The JSON is `{"version": 1, "checksums": {file: {offset: CRC-32}}}`. The index is optional, and says nothing
that the pickle and the JSON do not: see `folder_index`.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp

from shardlang import _torch
from shardlang.checkpoint import folder_index
from shardlang.checkpoint.folder_index import Chunk, Place
from shardlang.checkpoint.pieces import Stored
from shardlang.core.errors import ShardingError

VERSION = 1
MAGIC = b"shardlang checkpoint"
PREFIX = "shardlang-"
_NUMPY = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]
_NUMPY += [type(np.dtype(code)) for code in "?bhilBHILefd"]


def encode(key: str, value: Any) -> bytes:
    """A value that is not a tensor. It is refused now if loading would refuse it later."""
    try:
        torch.save(value, file := io.BytesIO())
        decode(file.getvalue())
    except (pickle.PickleError, TypeError, AttributeError):
        raise ShardingError(
            f'"{key}" is or holds a {type(value).__name__}, which could only be loaded by running code.\n'
            "  Save numbers, strings, tensors, and lists and dicts of them."
        ) from None
    return file.getvalue()


def decode(data: bytes) -> Any:
    with torch.serialization.safe_globals(_NUMPY):  # type: ignore[arg-type]
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)


def write_metadata(
    chunks: Mapping[str, list[Chunk]], entries: Mapping[str, Stored | None], paths: Any, ties: Mapping[str, str]
) -> bytes:
    """The contents of `.metadata`. `ties` gives some keys the chunks of others."""
    described: dict[str, Any] = {}
    places: dict[Any, Any] = {}
    checksums: dict[str, dict[int, int | None]] = {}
    storage_info = _torch.storage_info()
    for key, entry in entries.items():
        own = chunks.get(ties.get(key, key), [])
        for offsets, _, (file, start, length, checksum) in own:
            checksums.setdefault(file, {})[start] = checksum
            places[dcp.MetadataIndex(key, offsets if entry else None)] = storage_info(file, start, length)
        if entry:
            boxes = [dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)) for offsets, sizes, _ in own]
            described[key] = dcp.TensorStorageMetadata(
                dcp.TensorProperties(entry.dtype), torch.Size(entry.shape), boxes
            )
        else:
            described[key] = dcp.BytesStorageMetadata()
    pickled = pickle.dumps(dcp.Metadata(described, dict(paths), places, version="1.0.0"), 4)
    extra = json.dumps({"version": VERSION, "checksums": checksums}).encode()
    data = pickled + folder_index.write(len(pickled), chunks, entries, paths, ties) + extra + len(extra).to_bytes(8)
    return data + hashlib.sha256(data).digest() + MAGIC


def read_metadata(data: Any, check_all: bool) -> tuple[folder_index.Index | Pickled, str]:
    """What `.metadata` says, and a name that differs between two saves.

    Where it has an index, only the parts that are used are read and checked, unless `check_all`.
    """
    if data[-len(MAGIC) :] != MAGIC:
        return Pickled(data, None), hashlib.sha256(data).hexdigest()
    digest_at = len(data) - len(MAGIC) - 32
    json_end, digest = digest_at - 8, data[digest_at : digest_at + 32]
    json_at = json_end - int.from_bytes(data[json_end:digest_at])
    expected = folder_index.MAGIC + b'{"version": %d,' % VERSION
    seam = json_at - len(folder_index.MAGIC)
    indexed = seam > 0 and data[seam : seam + len(expected)] == expected
    if (check_all or not indexed) and hashlib.sha256(memoryview(data)[:digest_at]).digest() != digest:
        raise ValueError("its checksum does not match")
    if indexed:
        return folder_index.Index(data, json_at), digest.hex()
    extra = json.loads(data[json_at:json_end])
    if extra["version"] != VERSION:
        raise ShardingError(
            f"the checkpoint has format {extra['version']}, and this release reads {VERSION}: upgrade shardlang"
        )
    return Pickled(data, extra["checksums"]), digest.hex()


class Pickled:
    """What `folder_index.Index` offers, for a checkpoint that has no index. It parses every rank's chunks."""

    def __init__(self, data: Any, checksums: dict[str, dict[str, int]] | None) -> None:
        metadata = Unpickler(io.BytesIO(data)).load()
        self._described, self._places, self._checksums = metadata.state_dict_metadata, metadata.storage_data, checksums
        if checksums is None and any(PREFIX in place.relative_path for place in self._places.values()):
            raise ValueError("its checksum is missing")
        self.entries = {
            key: Stored(tuple(e.size), e.properties.dtype) if hasattr(e, "size") else None
            for key, e in self._described.items()
        }
        self.paths = dict(metadata.planner_data or {key: (key,) for key in self.entries})

    def chunks(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Chunk]:
        if self.entries[key] is None:
            yield Chunk((), (), self._place(dcp.MetadataIndex(key)))
            return
        for chunk in self._described[key].chunks:
            if folder_index.meet(chunk.offsets, chunk.sizes, offsets, sizes):
                place = self._place(dcp.MetadataIndex(key, chunk.offsets))
                yield Chunk(tuple(chunk.offsets), tuple(chunk.sizes), place)

    def _place(self, item: dcp.MetadataIndex) -> Place:
        info = self._places[item]
        if info.transform_descriptors:
            raise ValueError("it is compressed")
        checksum = None if self._checksums is None else self._checksums[info.relative_path][str(info.offset)]
        return Place(info.relative_path, info.offset, info.length, checksum)


class Unpickler(pickle.Unpickler):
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
