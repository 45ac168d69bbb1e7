"""Opens the weights that transformers has found: safetensors or pickled files, scaled if they are 8-bit floats."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardlang.checkpoint import deferred
from shardlang.checkpoint.conversions import ConvertedReader, holds_state_dict, sources_of
from shardlang.checkpoint.deferred import Deferred
from shardlang.checkpoint.pickled_files import TensorsReader, open_pickled
from shardlang.checkpoint.safetensors_files import SafetensorsReader
from shardlang.checkpoint.storage import Reader
from shardlang.core.errors import ShardingError
from shardlang.hf.unloaded import Unloaded

_SCALE_SUFFIXES = {"fp8": "_scale_inv", "fbgemm_fp8": "_scale"}  # by `quant_method`; in both, it is a factor


def folder_of(found: Unloaded) -> Path:
    return Path(found.files[0]).parent if found.files else Path("the state dict")


def open_weights(found: Unloaded) -> ConvertedReader:
    """Under the model's keys."""
    method, path = (found.quantization or {}).get("quant_method"), folder_of(found)
    method = getattr(method, "value", method)
    if found.quantization is not None and method not in _SCALE_SUFFIXES:
        raise ShardingError(
            f'{path} is quantized with "{method}", and only {" and ".join(_SCALE_SUFFIXES)} weights can be scaled as '
            "they are read: load the model that it was made from, or dequantize and save it with transformers"
        )
    stored = _open_files(found)
    try:
        tensors = sources_of(stored)
        if method is not None:
            tensors = _scaled(tensors, _SCALE_SUFFIXES[method], found.quantization or {}, path)
        conversions = [] if holds_state_dict(stored, found.model) else found.settings.weight_mapping
        return ConvertedReader(stored, found.model, conversions, path, tensors)
    except BaseException:
        stored.close()
        raise


def _open_files(found: Unloaded) -> Reader:
    if found.state_dict is not None:
        return TensorsReader(found.state_dict)
    files = list(map(Path, found.files))
    return SafetensorsReader(*files) if files[0].suffix == ".safetensors" else open_pickled(*files)


def _scaled(tensors: dict[str, Deferred], suffix: str, settings: Mapping[str, Any], path: Path) -> dict[str, Deferred]:
    """Each 8-bit weight times its scales, which are one for the tensor, for each row, or for each block."""
    result = dict(tensors)
    for key, weight in tensors.items():
        if not (weight.dtype.is_floating_point and weight.dtype.itemsize == 1):
            continue
        scales: Any = result.pop(key + suffix, None)
        block = None if scales is None else _block(weight, scales, settings.get("weight_block_size"))
        if block is None:
            problem = "is missing" if scales is None else f"is {scales.dtype} of shape {tuple(scales.shape)}"
            raise ShardingError(
                f'"{key}" in {path} is quantized, with shape {tuple(weight.shape)}, and cannot be scaled: '
                f'"{key}{suffix}" {problem}. Dequantize and save the model with transformers first.'
            )
        result[key] = deferred.scaled(weight, scales.reshape(_block_counts(weight, block)), block)
    return result


def _block(weight: Deferred, scales: Deferred, configured: list[int] | None) -> list[int] | None:
    if not scales.is_floating_point() or weight.ndim < 2:
        return None
    leading, (rows, columns) = [1] * (weight.ndim - 2), weight.shape[-2:]
    if scales.numel() == 1:
        return list(weight.shape)
    candidates = [leading + list(configured)] if configured else [[*leading, 1, columns], [*leading, rows, columns]]
    return next((block for block in candidates if _block_counts(weight, block) == list(scales.shape)), None)


def _block_counts(weight: Deferred, block: list[int]) -> list[int]:
    return [-(-length // size) for length, size in zip(weight.shape, block, strict=True)]
