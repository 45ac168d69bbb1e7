"""Reads the files of a transformers model under the model's own keys.

transformers stores many models under other names than their parameters have, or in other tensors: a mixture's fused
experts are one tensor for each expert. Its own conversions are run here on deferred tensors, so that a rank still reads
only what its shards are made of.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardlang.checkpoint import deferred, quantized
from shardlang.checkpoint.deferred import Deferred, Region
from shardlang.checkpoint.pickled_files import TensorsReader
from shardlang.checkpoint.safetensors_files import SafetensorsReader
from shardlang.checkpoint.storage import Box, Reader, TensorInfo
from shardlang.core.errors import ShardingError


def for_state(reader: Reader, state: Any, path: Path) -> Reader:
    """`reader`, converted if `state` is a transformers model that is not stored as its own state dict."""
    model_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    state = getattr(state, "__wrapped__", state)  # a jitted module has the module's keys
    if not isinstance(state, torch.nn.Module) or not isinstance(reader, SafetensorsReader | TensorsReader):
        return reader
    folder = path if path.is_dir() else path.parent
    if not reader.holds_state_as_given and _holds_only_adapters(reader, state, folder):
        reader.close()
        raise ShardingError(
            f"{path} holds a PEFT adapter, and no whole model: call shardlang.hf.from_pretrained on that folder, or "
            "peft.PeftModel.from_pretrained on the sharded base model"
        )
    if not isinstance(state, model_class) or holds_state_dict(reader, state, folder / "config.json"):
        return reader
    from transformers.conversion_mapping import get_model_conversion_mapping

    try:
        return ConvertedReader(reader, state, get_model_conversion_mapping(state), path)
    except BaseException:
        reader.close()
        raise


def _holds_only_adapters(reader: Reader, model: torch.nn.Module, folder: Path) -> bool:
    """PEFT stores an adapter's tensors under other keys than they have in any model."""
    is_pefts = (folder / "adapter_config.json").exists() and not (folder / "config.json").exists()
    return is_pefts and any(name not in reader.entries for name, _ in model.named_parameters())


def holds_state_dict(reader: Reader, model: Any, config_file: Path | None = None) -> bool:
    """Some conversions keep a tensor's name, so the keys alone do not tell: it also matters who wrote the file."""
    from_transformers = not reader.holds_state_as_given and (config_file is None or config_file.exists())
    return not from_transformers and all(name in reader.entries for name, _ in model.named_parameters())


class ConvertedReader(Reader):
    """Has the model's keys for what `stored` holds of it. The stored tensors that have no place keep their keys.

    `tensors` stands for the stored ones, where they need more than reading.
    """

    def __init__(
        self,
        stored: Reader,
        model: Any,
        conversions: Sequence[Any],
        path: Path,
        tensors: Mapping[str, Deferred] | None = None,
    ) -> None:
        super().__init__()
        self.stored, self.identity, self.conversions = stored, stored.identity, conversions
        tensors = tensors or sources_of(stored)
        state = model.state_dict()
        self.tensors, places = _convert(tensors, model, state, conversions, path)
        self.unused = [key for key in tensors if key not in places]
        infos = {key: TensorInfo(tuple(x.shape), x.dtype) for key, x in tensors.items()}
        dtypes = {key: getattr(state[name], "dtype", torch.uint8) for key, name in places.items()}
        quantized.check_scales(path, infos, dtypes, self.unused)
        self.tensors = {key: tensors[key] for key in self.unused} | self.tensors
        self.entries = {key: TensorInfo(tuple(x.shape), x.dtype) for key, x in self.tensors.items()}

    def close(self) -> None:
        self.stored.close()

    def verify(self, key: str, offsets: tuple[int, ...], shape: tuple[int, ...]) -> None:
        def verified(name: str, region: Region) -> torch.Tensor:
            box = self._box(name, region, "meta")
            self.stored.verify(name, box.offsets, tuple(box.data.shape))
            return box.data

        self.tensors[key].fetch(deferred.region_at(offsets, shape), verified)

    def read(self, key: str, box: Box) -> None:
        tensor = self.tensors[key]
        if tensor.key is not None:
            self.stored.read(tensor.key, box)
        else:
            box.data.copy_(tensor.fetch(deferred.region_at(box.offsets, box.data.shape), self._read_stored))

    def _read_stored(self, key: str, region: Region) -> torch.Tensor:
        box = self._box(key, region, "cpu")
        self.stored.read(key, box)
        return box.data

    def _box(self, key: str, region: Region, device: str) -> Box:
        entry = self.stored.entries[key]
        assert entry is not None
        data = torch.empty([len(span) for span in region], dtype=entry.dtype, device=device)
        return Box(tuple(span.start for span in region), data)


def sources_of(reader: Reader) -> dict[str, Deferred]:
    return {key: deferred.source(key, *entry) for key, entry in reader.entries.items() if entry}


def _convert(
    stored: Mapping[str, Deferred], model: Any, state: Mapping[str, Any], conversions: Sequence[Any], path: Path
) -> tuple[dict[str, Deferred], dict[str, str]]:
    """The tensors of `state` that `stored` makes, and for each stored key that is used, a name that it goes to."""
    from transformers import core_model_loading as hf

    renamings = [entry for entry in conversions if isinstance(entry, hf.WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, hf.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    tensors, places, groups = {}, {}, {}
    for key in sorted(stored, key=hf.dot_natural_key):  # a converter takes its experts in this order
        name, pattern = hf.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state:
            continue
        if pattern is not None:
            if name not in groups:
                groups[name] = copy.deepcopy(by_pattern[pattern])
            groups[name].add_tensor(name, key, pattern, stored[key])
        elif name in tensors:
            continue
        else:
            tensors[name] = stored[key]
        places[key] = name
    for name, converter in groups.items():
        try:
            made = converter.convert(name, model=model, config=model.config)
        except Exception as error:
            keys = [key for key, place in places.items() if place == name]
            raise ShardingError(
                f'cannot make "{name}" from the {len(keys)} tensors like "{keys[0]}" in {path}: {error}.\n'
                "  If transformers can load it, save it from there with save_original_format=False."
            ) from error
        tensors |= {key: value[0] if isinstance(value, list) else value for key, value in made.items()}
    return tensors, places
