"""safetensors: one file, or a Hugging Face folder. The format has no checksums.

The `safetensors` library writes only whole tensors, and PyTorch's Hugging Face writer makes a file for each rank and
joins them afterwards, so the ranks here write their rows into one file. PyTorch's reader takes only whole folders.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from shardlang.checkpoint.coordinator import Coordinator
from shardlang.checkpoint.storage import Box, Progress, Reader, TensorInfo, atomic_replace, durable_open
from shardlang.core.errors import ShardingError
from shardlang.runtime.buckets import as_bytes
from shardlang.runtime.collective_log import digest

_NAMES = "BOOL U8 I8 U16 I16 U32 I32 U64 I64 F16 BF16 F32 F64 C64 F8_E4M3 F8_E5M2"
_TYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 "
_TYPES += "float16 bfloat16 float32 float64 complex64 float8_e4m3fn float8_e5m2"
DTYPES = {name: getattr(torch, kind) for name, kind in zip(_NAMES.split(), _TYPES.split(), strict=True)}


def header(entries: Mapping[str, TensorInfo | None]) -> tuple[bytes, dict[str, int]]:
    """The start of the file, and where each tensor's data goes. Wider dtypes come first, to keep all aligned."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    tensors = {key: entry for key, entry in entries.items() if entry and entry.dtype in names}
    if others := [key for key in entries if key not in tensors]:
        raise ShardingError(f'safetensors cannot hold "{others[0]}": leave it out, or save to a folder')
    described, starts, end = {}, {}, 0
    for key, (shape, dtype) in sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize):
        starts[key] = end
        end += math.prod(shape) * dtype.itemsize
        described[key] = {"dtype": names[dtype], "shape": shape, "data_offsets": [starts[key], end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **described}).encode()
    text += b" " * (-len(text) % 8)
    prefix = len(text).to_bytes(8, "little") + text
    return prefix, {key: len(prefix) + start for key, start in starts.items()}


def write(
    path: Path, coordinator: Coordinator, parts: Iterable[tuple[str, list[Box]]], entries: Mapping[str, Any]
) -> None:
    """Each rank writes its boxes, which are whole rows, into one draft."""
    prefix, starts = header(entries)
    draft = path.with_name(f".{path.name}.{coordinator.run_id}.draft")
    total = sum(math.prod(shape) * dtype.itemsize for shape, dtype in entries.values())

    def write_own_rows() -> None:
        progress = Progress(f"saving {path}", total // len(coordinator.ranks), coordinator.is_first)
        try:
            with durable_open(draft, flags=0) as file:
                if coordinator.is_first:
                    file.write(prefix)
                for key, boxes in parts:
                    for offsets, data in boxes:
                        first_row = offsets[0] if offsets else 0
                        file.seek(starts[key] + first_row * math.prod(data.shape[1:]) * data.itemsize)
                        progress.advance(file.write(as_bytes(data.resolve_conj().cpu().contiguous()).numpy().data))
        finally:
            for _ in parts:  # making a part takes all ranks, so one that has failed still helps
                pass

    try:
        coordinator.run(write_own_rows, lambda _: atomic_replace(draft, path))
    finally:
        draft.unlink(missing_ok=True)


def files_in(path: Path) -> list[Path]:
    """The safetensors files that `path` stands for; none if it is something else."""
    if path.suffix.lower() == ".safetensors":
        return [path]
    indexes = [path] if path.name.endswith(".safetensors.index.json") else sorted(path.glob("*.safetensors.index.json"))
    found = indexes or sorted(path.glob("*.safetensors"))
    if len(found) > 1:
        raise ShardingError(f"{path} holds {', '.join(file.name for file in found[:4])}: name the one to load")
    try:
        names = sorted(set(json.loads(found[0].read_bytes())["weight_map"].values())) if indexes else []
        return [found[0].with_name(name) for name in names] or found
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ShardingError(f"{found[0]} is not an index of safetensors files: {error!r}") from None


class SafetensorsReader(Reader):
    def __init__(self, paths: list[Path]) -> None:
        self.entries: dict[str, TensorInfo | None] = {}
        self._files: dict[str, Path] = {}
        for path in paths:
            try:
                with safetensors.safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        part, self._files[key] = file.get_slice(key), path
                        self.entries[key] = TensorInfo(tuple(part.get_shape()), DTYPES[part.get_dtype()])
            except (OSError, KeyError, safetensors.SafetensorError) as error:
                raise ShardingError(f"{path} is missing, damaged or cannot be read: {error}") from None
        self.paths = {key: (key,) for key in self.entries}
        self.identity = digest(str([path.stat().st_size for path in paths]))

    def read(self, key: str, box: Box) -> None:
        with safetensors.safe_open(self._files[key], "pt") as file:  # closing it gives back the pages that were read
            spans = tuple(slice(at, at + size) for at, size in zip(box.offsets, box.data.shape, strict=True))
            box.data.copy_(file.get_slice(key)[spans] if spans else file.get_tensor(key))
