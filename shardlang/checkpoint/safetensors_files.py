"""safetensors: one file, or the files of a Hugging Face index.

The `safetensors` library writes only whole tensors, and PyTorch's Hugging Face writer makes a file for each rank and
joins them afterwards, so the ranks here write their rows into one file. The library checks a file's header for us. Its
reader is not used, because it gives back memory only when it is closed, and then the name may be another save's.

The format has no checksums, so ours are two strings in `__metadata__`:

    shardlang.blocks   "1", a space, and 8 hex digits of CRC-32 for each block of each tensor, in order of key
    shardlang.header   the CRC-32 of that string and of the tensors' keys, shapes and dtypes; see `_header_checksum`

A third, `shardlang.keys`, marks a file whose tensors were converted to those that transformers stores.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch

from shardlang.checkpoint.commit import SaveFiles, commit
from shardlang.checkpoint.coordinator import Coordinator
from shardlang.checkpoint.storage import Box, Progress, Reader, TensorInfo, durable_open, reporting_damage
from shardlang.core.errors import ShardingError
from shardlang.runtime.buckets import as_bytes

_NAMES = "BOOL U8 I8 U16 I16 U32 I32 U64 I64 F16 BF16 F32 F64 C64 F8_E4M3 F8_E5M2"
_TYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 "
_TYPES += "float16 bfloat16 float32 float64 complex64 float8_e4m3fn float8_e5m2"
DTYPES = {name: getattr(torch, kind) for name, kind in zip(_NAMES.split(), _TYPES.split(), strict=True)}
INDEX_SUFFIX = ".safetensors.index.json"
VERSION, BLOCKS_KEY, HEADER_KEY = "1", "shardlang.blocks", "shardlang.header"
EXPORTED_KEY = "shardlang.keys"
BLOCK_BYTES, PAGE_BYTES = 256 << 10, 4096  # both are part of the version
_ONES = 0xFFFFFFFF
_MISMATCH = 'its checksum does not match (if it was edited, remove the "shardlang." entries from its metadata)'


class _Blocks(NamedTuple):
    """A tensor as a matrix of bytes whose rows are its last dimension, cut into blocks that are numbered row by row.

    A block is about a page wide, so that a rank which holds some columns need not read the others.
    """

    rows: int
    columns: int
    height: int
    width: int

    @staticmethod
    def of(entry: TensorInfo) -> _Blocks:
        rows, columns = math.prod(entry.shape[:-1]), math.prod(entry.shape[-1:]) * entry.dtype.itemsize
        width = max(1, min(columns, max(PAGE_BYTES, BLOCK_BYTES // max(rows, 1))))
        return _Blocks(rows, columns, BLOCK_BYTES // width, width)

    @property
    def across(self) -> int:
        return -(-self.columns // self.width)

    @property
    def total(self) -> int:
        return -(-self.rows // self.height) * self.across

    def bounds(self, number: int) -> tuple[int, int, int, int]:
        """Top, bottom, left and right."""
        top, left = number // self.across * self.height, number % self.across * self.width
        return top, min(top + self.height, self.rows), left, min(left + self.width, self.columns)


def _blocks_under(entry: TensorInfo, offsets: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """The numbers of the blocks that a box touches."""
    blocks, rows = _Blocks.of(entry), np.zeros(1, np.int64)
    for length, at, size in zip(entry.shape[:-1], offsets, sizes, strict=False):
        rows = np.add.outer(rows * length, np.arange(at, at + size)).ravel()
    left = sum(offsets[-1:]) * entry.dtype.itemsize
    right = left + math.prod(sizes[-1:]) * entry.dtype.itemsize
    across = range(left // blocks.width, -(-right // blocks.width))
    return [row * blocks.across + column for row in np.unique(rows // blocks.height).tolist() for column in across]


def _first_blocks(entries: Mapping[str, TensorInfo]) -> tuple[dict[str, int], int]:
    """Where each tensor's blocks start among those of the file, and how many the file has."""
    keys = sorted(entries)
    *firsts, total = itertools.accumulate((_Blocks.of(entries[key]).total for key in keys), initial=0)
    return dict(zip(keys, firsts, strict=True)), total


def _checksum_shares(entry: TensorInfo, box: Box, start: int, data: np.ndarray) -> Iterator[tuple[int, int]]:
    """A number and a share for each block under `box`, whose bytes are `data`, from `start` in the tensor.

    Ranks may each write a part of one block. CRC-32 is linear, apart from its initial and final values, so the
    checksum of a block is the XOR of what its parts give with zeros in place of the others.
    """
    blocks, zeros = _Blocks.of(entry), memoryview(bytes(BLOCK_BYTES))
    row, column = divmod(start, blocks.columns)
    matrix = data.reshape(-1, min(data.size, blocks.columns))
    for number in _blocks_under(entry, box.offsets, box.data.shape):
        top, bottom, left, right = blocks.bounds(number)
        part = matrix[max(top - row, 0) : bottom - row, max(left - column, 0) : right - column]
        before = max(row - top, 0) * (right - left) + max(column - left, 0)
        after = (bottom - top) * (right - left) - before - part.size
        share = zlib.crc32(zeros[:after], zlib.crc32(np.ascontiguousarray(part).data, _ONES if before else 0))
        yield number, share ^ _ONES if before else share


def _header_checksum(entries: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> str:
    """It leaves out where the tensors lie, so it holds for a copy that the library has written in its own order."""
    tensors = sorted((key, shape, str(dtype)) for key, (shape, dtype) in entries.items())
    return f"{zlib.crc32(json.dumps([tensors, metadata.get('format'), metadata.get(BLOCKS_KEY)]).encode()):08x}"


def check_entries(entries: Mapping[str, TensorInfo | None]) -> None:
    for key, entry in entries.items():
        if entry is None or entry.dtype not in DTYPES.values() or key == "__metadata__":
            raise ShardingError(f'safetensors cannot hold "{key}": leave it out, or save to a folder')


def _header(entries: Mapping[str, TensorInfo], checksums: np.ndarray, exported: bool) -> tuple[bytes, dict[str, int]]:
    """The start of the file, and where each tensor's data goes. Wider dtypes come first, to keep all aligned."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    described, starts, end = {}, {}, 0
    for key, entry in sorted(entries.items(), key=lambda pair: -pair[1].dtype.itemsize):
        starts[key] = end
        end += entry.nbytes
        described[key] = {"dtype": names[entry.dtype], "shape": entry.shape, "data_offsets": [starts[key], end]}
    metadata = {"format": "pt", BLOCKS_KEY: f"{VERSION} {checksums.astype('>u4').tobytes().hex()}"}
    metadata[HEADER_KEY] = _header_checksum(entries, metadata)
    if exported:
        metadata[EXPORTED_KEY] = "transformers"
    text = json.dumps({"__metadata__": metadata, **described}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    prefix = len(text).to_bytes(8, "little") + text
    return prefix, {key: len(prefix) + start for key, start in starts.items()}


def write(
    path: Path,
    coordinator: Coordinator,
    parts: Iterable[tuple[str, list[Box]]],
    entries: Mapping[str, Any],
    exported: bool = False,
) -> None:
    """Each rank writes its boxes, which are whole rows, into one draft. The first rank then adds the header."""
    files = SaveFiles(path, f".{path.name}.", coordinator.run_id)
    firsts, count = _first_blocks(entries)
    checksums = np.zeros(count, np.uint32)
    _, starts = _header(entries, checksums, exported)
    total = sum(entry.nbytes for entry in entries.values())

    def write_own_rows() -> list[tuple[int, int]]:
        progress = Progress(f"saving {path}", total // len(coordinator.ranks), coordinator.is_first)
        shares = []
        with durable_open(files.draft, flags=0) as file:
            for key, boxes in parts:
                for box in boxes:
                    data = as_bytes(box.data.resolve_conj().resolve_neg().cpu().contiguous()).numpy()
                    start = sum(box.offsets[:1]) * math.prod(box.data.shape[1:]) * box.data.itemsize
                    file.seek(starts[key] + start)
                    progress.advance(file.write(data.data))
                    shares += [(firsts[key] + n, crc) for n, crc in _checksum_shares(entries[key], box, start, data)]
        return shares

    def write_header(listings: Iterator[Any]) -> None:
        for number, share in itertools.chain.from_iterable(listings):
            checksums[number] ^= share
        with durable_open(files.draft, flags=0) as file:
            file.write(_header(entries, checksums, exported)[0])

    def help_with_parts() -> None:
        for _ in parts:  # making a part takes all ranks, so one that has failed still helps
            pass

    commit(files, coordinator, write_own_rows, write_header, help_with_parts)


def read_index(path: Path) -> dict[str, Path]:
    """The file of each key."""
    try:
        return {key: path.with_name(name) for key, name in json.loads(path.read_bytes())["weight_map"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ShardingError(f"{path} is not an index of weights: {error!r}") from None


class _Stored(NamedTuple):
    file: Path
    start: int
    checksums: np.ndarray | None  # of its blocks


class SafetensorsReader(Reader):
    """Some files, or an index of files."""

    def __init__(self, path: Path, *others: Path) -> None:
        super().__init__()
        self._stored: dict[str, _Stored] = {}
        self._verified: set[tuple[str, int]] = set()
        homes = read_index(path) if path.name.endswith(INDEX_SUFFIX) else {}
        identity = hashlib.sha256()
        for file in sorted(set(homes.values())) or [path, *others]:
            with reporting_damage(file):
                identity.update(self._add(file, homes))
        self.identity = identity.hexdigest()

    def _add(self, path: Path, homes: Mapping[str, Path]) -> bytes:
        """Add a file's tensors, except those whose home is another. Returns what tells it from other saves."""
        length = int.from_bytes(self.bytes_at(path, 0, 8), "little")
        with safetensors.safe_open(path, "np"):
            text = bytes(self.bytes_at(path, 8, length))
        described = json.loads(text)
        metadata = described.pop("__metadata__", None) or {}
        if unknown := {row["dtype"] for row in described.values()} - DTYPES.keys():
            raise ShardingError(f"{path} holds tensors of type {min(unknown)}, which cannot be read: convert them")
        entries = {key: TensorInfo(tuple(row["shape"]), DTYPES[row["dtype"]]) for key, row in described.items()}
        checksums, (firsts, _) = _checksums_in(path, entries, metadata), _first_blocks(entries)
        self.holds_state_as_given = checksums is not None and EXPORTED_KEY not in metadata
        starts = {key: 8 + length + row["data_offsets"][0] for key, row in described.items()}
        for key, entry in entries.items():
            if homes.get(key, path) == path:
                self.entries[key] = entry
                self._stored[key] = _Stored(path, starts[key], None if checksums is None else checksums[firsts[key] :])
            elif checksums is not None:
                raise ShardingError(
                    f'{path} was saved with "{key}", which the index puts in {homes[key].name}: name the file to load'
                )
        if checksums is None:  # the headers of two saves of one model are equal, so take some of the data too
            keys = [key for key, entry in entries.items() if entry.nbytes]
            for key in keys[:: len(keys) // 16 + 1]:
                text += self.bytes_at(path, starts[key], min(entries[key].nbytes, 64))
        return text

    def verify(self, key: str, offsets: tuple[int, ...], shape: tuple[int, ...]) -> None:
        entry, (path, _, checksums) = self.entries[key], self._stored[key]
        if entry is None or checksums is None:
            return
        blocks = _Blocks.of(entry)
        with reporting_damage(path, key):
            matrix = np.frombuffer(self._bytes(key), np.uint8).reshape(blocks.rows, blocks.columns)
            for number in _blocks_under(entry, offsets, shape):
                if (key, number) not in self._verified:
                    top, bottom, left, right = blocks.bounds(number)
                    if zlib.crc32(np.ascontiguousarray(matrix[top:bottom, left:right]).data) != checksums[number]:
                        raise ValueError(_MISMATCH)
                    self._verified.add((key, number))

    def read(self, key: str, box: Box) -> None:
        entry = self.entries[key]
        assert entry is not None
        spans = tuple(slice(at, at + size) for at, size in zip(box.offsets, box.data.shape, strict=True))
        box.data.copy_(torch.frombuffer(self._bytes(key), dtype=entry.dtype).view(entry.shape)[spans])

    def _bytes(self, key: str) -> memoryview:
        entry, (path, start, _) = self.entries[key], self._stored[key]
        assert entry is not None
        return self.bytes_at(path, start, entry.nbytes)


def _checksums_in(path: Path, entries: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> np.ndarray | None:
    if BLOCKS_KEY not in metadata and HEADER_KEY not in metadata:
        return None
    version, _, digits = metadata.get(BLOCKS_KEY, "").partition(" ")
    if version.isdecimal() and version != VERSION:
        raise ShardingError(
            f"{path} has checksums of version {version[:20]}, and this release reads {VERSION}: upgrade shardlang"
        )
    if metadata.get(HEADER_KEY) != _header_checksum(entries, metadata):
        raise ValueError(_MISMATCH)
    return np.frombuffer(bytes.fromhex(digits), ">u4")
