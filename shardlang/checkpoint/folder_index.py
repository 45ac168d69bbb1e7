"""The index in `.metadata`, with which a rank finds its own chunks and parses no other rank's.

It is made of *nodes*: JSON, each named by a pointer `[start in the file, length, CRC-32]`. The last node is the
table of keys, and the index ends with the pointer to that. A key's chunks are the leaves of a tree. Each of its
nodes is a list of `[offsets, sizes, target]`. The target is a chunk's `[file, start, length, CRC-32]`, or the
pointer to a node whose chunks all lie inside that box. A value that is not a tensor is one chunk with no dimensions.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardlang.checkpoint.pieces import Stored

FAN_OUT = 8
MAGIC = b"shardlang index 1"
_POINTER = struct.Struct(">QQI")


class Place(NamedTuple):
    """Where an item's bytes are. PyTorch's own checkpoints have no `checksum`."""

    file: str
    start: int
    length: int
    checksum: int | None


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    place: Place


def meet(offsets: Sequence[int], sizes: Sequence[int], other: Sequence[int], other_sizes: Sequence[int]) -> bool:
    """Whether two boxes have an element in common."""
    spans = zip(offsets, sizes, other, other_sizes, strict=True)
    return all(max(a, b) < min(a + m, b + n) for a, m, b, n in spans)


def write(
    start: int,
    chunks: Mapping[str, list[Chunk]],
    entries: Mapping[str, Stored | None],
    paths: Mapping[str, tuple],
    ties: Mapping[str, str],
) -> bytearray:
    """The index, for a place `start` bytes into its file. `ties` gives some keys the chunks of others."""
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
    data.extend(_POINTER.pack(*pointer) + MAGIC)
    return data


def _bounds(node: list[Any]) -> tuple[list[int], list[int]]:
    """The offsets and sizes of the least box around those of `node`."""
    dims = range(len(node[0][0]))
    low = [min(offsets[d] for offsets, _, _ in node) for d in dims]
    return low, [max(offsets[d] + sizes[d] for offsets, sizes, _ in node) - low[d] for d in dims]


class Index:
    """The index that ends at `end` in `data`. A node is parsed and checked when it is first needed."""

    def __init__(self, data: Any, end: int) -> None:
        self._data = data
        self._nodes: dict[int, Any] = {}
        table = self._node(*_POINTER.unpack(data[end - len(MAGIC) - _POINTER.size : end - len(MAGIC)]))
        self.entries = {key: _stored(*row["tensor"]) if row["tensor"] else None for key, row in table.items()}
        self.paths = {key: tuple(row["path"]) for key, row in table.items()}
        self._roots = {key: row["root"] for key, row in table.items()}

    def chunks(self, key: str, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Chunk]:
        """The chunks of `key` that meet the box."""
        pointers = [self._roots[key]]
        while pointers:
            for at, extent, target in self._node(*pointers.pop()):
                if not meet(at, extent, offsets, sizes):
                    continue
                if isinstance(target[0], str):
                    yield Chunk(tuple(at), tuple(extent), Place(*target))
                else:
                    pointers.append(target)

    def _node(self, start: int, length: int, checksum: int) -> Any:
        if start not in self._nodes:
            text = self._data[start : start + length]
            if zlib.crc32(text) != checksum:
                raise ValueError("its checksum does not match")
            self._nodes[start] = json.loads(text)
        return self._nodes[start]


def _stored(shape: list[int], name: str) -> Stored:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this PyTorch has no dtype {name}")
    return Stored(tuple(shape), dtype)
