"""Refuses a quantized tensor whose scales would be left behind. Its stored numbers alone are not its values."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from shardlang.checkpoint.storage import TensorInfo
from shardlang.core.errors import ShardingError

_SCALE = re.compile(r"scale|zero|absmax|amax|quant|codebook|g_idx|^scb$", re.I)


def check_scales(
    path: Path, entries: Mapping[str, TensorInfo | None], read: Mapping[str, torch.dtype], unused: Collection[str]
) -> None:
    """`read` has the dtype that each key is read into."""
    for key, dtype in read.items():
        stored = entries[key]
        if stored is None or not _may_be_quantized(stored.dtype):
            continue
        module = key[: key.rfind(".") + 1]
        for other in (other for other in unused if other.startswith(module)):
            name = other.removeprefix(module)
            if other.startswith((f"{key}_", f"{key}.")):  # weight_scale_inv, weight.absmax
                is_scale = bool(_SCALE.search(other.removeprefix(key))) or dtype != stored.dtype
            else:  # scales, SCB; but not the scale of another tensor, or one that lies beside a generator's bytes
                has_owner = any(other[:at] in entries for at in range(len(module), len(other)) if other[at] == "_")
                is_weight = len(stored.shape) > 1 or stored.dtype.is_floating_point or dtype.is_floating_point
                is_scale = is_weight and "." not in name and bool(_SCALE.search(name)) and not has_owner
            if is_scale:
                raise ShardingError(
                    f'"{key}" in {path} is quantized, as {stored.dtype} with "{other}", which the state lacks. '
                    "Dequantize the checkpoint first, or load into a state that holds the scales too."
                )


def _may_be_quantized(dtype: torch.dtype) -> bool:
    """8-bit floats, and integers, which may each pack several values."""
    return dtype.itemsize == 1 if dtype.is_floating_point else dtype.itemsize <= 4 and dtype != torch.bool
