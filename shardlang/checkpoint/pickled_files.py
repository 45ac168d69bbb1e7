"""State dicts that `torch.save` wrote, as in the `pytorch_model.bin` of older Hugging Face folders."""

from __future__ import annotations

import hashlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardlang.checkpoint import deferred
from shardlang.checkpoint.safetensors_files import read_index
from shardlang.checkpoint.storage import Box, Reader, TensorInfo, reporting_damage

FILE, INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"


class TensorsReader(Reader):
    """The plain tensors of a state dict."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        super().__init__()
        self._tensors = {key: x for key, x in tensors.items() if isinstance(x, torch.Tensor)}
        self.entries = {key: TensorInfo(tuple(x.shape), x.dtype) for key, x in self._tensors.items()}
        self.identity = hashlib.sha256(repr(sorted(self.entries.items())).encode()).hexdigest()

    def read(self, key: str, box: Box) -> None:
        box.data.copy_(deferred.part(self._tensors[key], deferred.region_at(box.offsets, box.data.shape)))


def open_pickled(path: Path, *others: Path) -> TensorsReader:
    """Some files, or an index of files. None of a pickle's code is run.

    They are mapped, so only what is used is read. A file from before PyTorch 1.6 is no zip file, and is read whole.
    """
    tensors: dict[str, Any] = {}
    for file in sorted(set(read_index(path).values())) if path.name == INDEX else [path, *others]:
        with reporting_damage(file):
            tensors |= torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return TensorsReader(tensors)
