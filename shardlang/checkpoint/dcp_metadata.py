"""The `.metadata` file of a checkpoint folder, in the format of `torch.distributed.checkpoint` (DCP).

DCP's own reader is not used, because it unpickles any class, and makes every rank parse the chunks of all ranks.
After DCP's pickle, where that reader does not look, the file has:

    index | JSON | JSON's length, 8 bytes | SHA-256 of all before | MAGIC

The JSON is `{"version": 1, "checksums": {file: {offset: CRC-32}}}`.

The index is optional. It repeats the pickle and the JSON so that a rank can find its own chunks and parse no others.
It is made of *nodes*: JSON, each named by a pointer `[start in the file, length, CRC-32]`. The last node is the
table of keys, and the index ends with the pointer to that. A key's chunks are the leaves of a tree. Each of its
nodes is a list of `[offsets, sizes, target]`. The target is a chunk's `[file, start, length, CRC-32]`, or the
pointer to a node whose chunks all lie inside that box. A value that is not a tensor is one chunk with no dimensions.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import pickle
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp

from shardlang import _torch
from shardlang.checkpoint.storage import TensorInfo
from shardlang.core.errors import ShardingError

VERSION = 1
MAGIC = b"shardlang checkpoint"
INDEX_MAGIC = b"shardlang index 1"
FILE_PREFIX = "shardlang-"
FAN_OUT = 8
_POINTER = struct.Struct(">QQI")


class Manifest(NamedTuple):
    """The keys of a state."""

    entries: Mapping[str, TensorInfo | None]  # None for a value that is not a tensor
    paths: Mapping[str, tuple]  # where each key lies in the nested state
    ties: Mapping[str, str]  # for a tied weight, the key whose chunks it shares


class FileRange(NamedTuple):
    """Where an item's bytes are. PyTorch's own checkpoints have no `checksum`."""

    file: str
    start: int
    length: int
    checksum: int | None


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    place: FileRange


def overlaps(offsets: Sequence[int], sizes: Sequence[int], other: Sequence[int], other_sizes: Sequence[int]) -> bool:
    """Whether two boxes have an element in common."""
    spans = zip(offsets, sizes, other, other_sizes, strict=True)
    return all(max(a, b) < min(a + m, b + n) for a, m, b, n in spans)


def write_metadata(manifest: Manifest, chunks: Mapping[str, list[Chunk]]) -> bytes:
    """The contents of `.metadata`."""
    described: dict[str, Any] = {}
    places: dict[Any, Any] = {}
    checksums: dict[str, dict[int, int | None]] = {}
    storage_info = _torch.storage_info()
    for key, entry in manifest.entries.items():
        own = chunks.get(manifest.ties.get(key, key), [])
        for offsets, _, (file, start, length, checksum) in own:
            checksums.setdefault(file, {})[start] = checksum
            places[dcp.MetadataIndex(key, offsets if entry else None)] = storage_info(file, start, length)
        if entry:
            boxes = [dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)) for offsets, sizes, _ in own]
            properties = dcp.TensorProperties(entry.dtype)
            described[key] = dcp.TensorStorageMetadata(properties, torch.Size(entry.shape), boxes)
        else:
            described[key] = dcp.BytesStorageMetadata()
    pickled = pickle.dumps(dcp.Metadata(described, dict(manifest.paths), places, version="1.0.0"), protocol=4)
    trailer = json.dumps({"version": VERSION, "checksums": checksums}).encode()
    data = pickled + _write_index(len(pickled), manifest, chunks) + trailer + len(trailer).to_bytes(8)
    return data + hashlib.sha256(data).digest() + MAGIC


def _write_index(start: int, manifest: Manifest, chunks: Mapping[str, list[Chunk]]) -> bytearray:
    """The index, to be written `start` bytes into its file."""
    entries, paths, ties = manifest
    data = bytearray()

    def add(node: Any) -> tuple[int, int, int]:
        text = json.dumps(node, separators=(",", ":")).encode()
        data.extend(text)
        return start + len(data) - len(text), len(text), zlib.crc32(text)

    roots = {}
    for key in entries:
        if key not in ties:
            level: list[Any] = sorted(chunks.get(key, ()))
            while len(level) > FAN_OUT:
                nodes = [level[at : at + FAN_OUT] for at in range(0, len(level), FAN_OUT)]
                level = [(*_bounds(node), add(node)) for node in nodes]
            roots[key] = add(level)
    table = {
        key: {
            "tensor": entry and [entry.shape, str(entry.dtype).removeprefix("torch.")],
            "path": paths[key],
            "root": roots[ties.get(key, key)],
        }
        for key, entry in entries.items()
    }
    pointer = add(table)
    data.extend(_POINTER.pack(*pointer) + INDEX_MAGIC)
    return data


def _bounds(node: list[Any]) -> tuple[list[int], list[int]]:
    """The offsets and sizes of the least box around those of `node`."""
    dims = range(len(node[0][0]))
    low = [min(offsets[d] for offsets, _, _ in node) for d in dims]
    return low, [max(offsets[d] + sizes[d] for offsets, sizes, _ in node) - low[d] for d in dims]


def read_metadata(data: Any, check_all: bool) -> tuple[IndexedMetadata | PickledMetadata, str]:
    """What `.metadata` says, and a name that differs between two saves.

    Where it has an index, only the parts that are used are read and checked, unless `check_all`.
    """
    if data[-len(MAGIC) :] != MAGIC:
        return PickledMetadata(data, None), hashlib.sha256(data).hexdigest()
    digest_at = len(data) - len(MAGIC) - 32
    json_end, digest = digest_at - 8, data[digest_at : digest_at + 32]
    json_at = json_end - int.from_bytes(data[json_end:digest_at])
    expected = INDEX_MAGIC + b'{"version": %d,' % VERSION
    magic_at = json_at - len(INDEX_MAGIC)
    indexed = magic_at > 0 and data[magic_at : magic_at + len(expected)] == expected
    if (check_all or not indexed) and hashlib.sha256(memoryview(data)[:digest_at]).digest() != digest:
        raise ValueError("its checksum does not match")
    if indexed:
        return IndexedMetadata(data, json_at), digest.hex()
    trailer = json.loads(data[json_at:json_end])
    if trailer["version"] != VERSION:
        raise ShardingError(
            f"the checkpoint has format {trailer['version']}, and this release reads {VERSION}: upgrade shardlang"
        )
    return PickledMetadata(data, trailer["checksums"]), digest.hex()


class IndexedMetadata:
    """The index that ends at `end` in `data`. A node is parsed and checked when it is first needed."""

    def __init__(self, data: Any, end: int) -> None:
        self._data = data
        self._nodes: dict[int, Any] = {}
        table = self._node(*_POINTER.unpack(data[end - len(INDEX_MAGIC) - _POINTER.size : end - len(INDEX_MAGIC)]))
        self.entries = {key: _tensor_info(*row["tensor"]) if row["tensor"] else None for key, row in table.items()}
        self.paths = {key: tuple(row["path"]) for key, row in table.items()}
        self._roots = {key: row["root"] for key, row in table.items()}

    def chunks(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Chunk]:
        """The chunks of `key` that overlaps the box."""
        pointers = [self._roots[key]]
        while pointers:
            for at, extent, target in self._node(*pointers.pop()):
                if not overlaps(at, extent, offsets, sizes):
                    continue
                if isinstance(target[0], str):
                    yield Chunk(tuple(at), tuple(extent), FileRange(*target))
                else:
                    pointers.append(target)

    def _node(self, start: int, length: int, checksum: int) -> Any:
        if start not in self._nodes:
            text = self._data[start : start + length]
            if zlib.crc32(text) != checksum:
                raise ValueError("its checksum does not match")
            self._nodes[start] = json.loads(text)
        return self._nodes[start]


def _tensor_info(shape: list[int], name: str) -> TensorInfo:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this PyTorch has no dtype {name}")
    return TensorInfo(tuple(shape), dtype)


class PickledMetadata:
    """What `IndexedMetadata` offers, for a checkpoint that has no index. It parses every rank's chunks."""

    def __init__(self, data: Any, checksums: dict[str, dict[str, int]] | None) -> None:
        metadata = RestrictedUnpickler(io.BytesIO(data)).load()
        self._described, self._places, self._checksums = metadata.state_dict_metadata, metadata.storage_data, checksums
        if checksums is None and any(FILE_PREFIX in place.relative_path for place in self._places.values()):
            raise ValueError("its checksum is missing")
        self.entries = {
            key: TensorInfo(tuple(e.size), e.properties.dtype) if hasattr(e, "size") else None
            for key, e in self._described.items()
        }
        self.paths = dict(metadata.planner_data or {key: (key,) for key in self.entries})

    def chunks(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Chunk]:
        if self.entries[key] is None:
            yield Chunk((), (), self._place(dcp.MetadataIndex(key)))
            return
        for chunk in self._described[key].chunks:
            if overlaps(chunk.offsets, chunk.sizes, offsets, sizes):
                place = self._place(dcp.MetadataIndex(key, chunk.offsets))
                yield Chunk(tuple(chunk.offsets), tuple(chunk.sizes), place)

    def _place(self, item: dcp.MetadataIndex) -> FileRange:
        info = self._places[item]
        if info.transform_descriptors:
            raise ValueError("it is compressed")
        checksum = None if self._checksums is None else self._checksums[info.relative_path][str(info.offset)]
        return FileRange(info.relative_path, info.offset, info.length, checksum)


class RestrictedUnpickler(pickle.Unpickler):
    """Makes only the classes that describe a checkpoint."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        own_class = vars(dcp).get(name) if module == dcp.__name__ else None
        if isinstance(own_class, type) and own_class.__module__ == dcp.__name__:
            return own_class
        if module.startswith("pathlib") and name.endswith("Path"):
            return lambda *parts: os.path.join("", *parts)
        if (module, name) in _torch.CHECKPOINT_GLOBALS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and loading runs no code")
