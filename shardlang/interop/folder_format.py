"""Checkpoint folders, in the format of `torch.distributed.checkpoint`.

Each rank writes one data file, under a name that no other save has. `.metadata` is then replaced in one
rename, which is the commit. After PyTorch's pickle, where its own reader does not look, that file has:

    JSON {"version": 1, "checksums": {file: {offset: CRC-32}}} | JSON length, 8 bytes | SHA-256 of all before | MAGIC
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import metadata as dcp

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.interop.pieces import Stored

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
    records: list[Any], entries: Mapping[str, Stored | None], paths: Any, ties: Mapping[str, str]
) -> bytes:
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


def read_trailer(data: bytes) -> dict[str, dict[str, int]] | None:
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
