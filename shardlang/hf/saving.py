"""`save_pretrained`: a folder as transformers or PEFT would write it, made in a draft folder and then moved in."""

from __future__ import annotations

import copy
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from shardlang.checkpoint import deferred, safetensors_files
from shardlang.checkpoint.coordinator import Coordinator, coordinator_for
from shardlang.checkpoint.deferred import Deferred
from shardlang.checkpoint.saving import BACKGROUND_SAVES, own_rows, require_values
from shardlang.checkpoint.state_dict import alias_key, flatten
from shardlang.checkpoint.storage import TensorInfo, durable_open, reporting_write_failure
from shardlang.core.errors import ShardingError
from shardlang.core.text import read_bytes
from shardlang.hf import adapters

DRAFT = ".shardlang-draft-"
_WRAPPED = ("_orig_mod", "__wrapped__", "module")  # the attributes in which wrappers keep a model


def save_pretrained(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "5GB",
    state_dict: Mapping[str, Any] | None = None,
    variant: str | None = None,
    save_original_format: bool = True,
    **adapter_options: Any,
) -> None:
    """Write a folder that plain transformers loads, or for a model with PEFT adapters, one that PEFT loads.

    Every rank calls it, and writes its own rows. The options are those of the model's own `save_pretrained`.
    """
    folder = Path(folder).expanduser().absolute()
    model = _unwrapped(model)
    refuse_other_targets(adapter_options)
    adapter_options.pop("is_main_process", None)
    BACKGROUND_SAVES.wait()
    with torch.no_grad():
        state = flatten(model.state_dict() if state_dict is None else state_dict).values
        if adapters.has_adapters(model):
            write_folder(folder, *adapters.prepare_save(model, state, adapter_options))
        elif unknown := adapter_options.keys() - {"safe_serialization"}:  # which transformers passes over too
            raise TypeError(f"save_pretrained takes no {min(unknown)} for a model without PEFT adapters")
        else:
            _save_model(model, state, folder, read_bytes(max_shard_size), variant, save_original_format)


def refuse_other_targets(options: dict[str, Any]) -> None:
    """Takes the options that would save anything but a folder out of `options`, and raises if one is on."""
    asked = [options.pop(name, False) for name in ("push_to_hub", "distributed_checkpoint")]
    if any(asked):
        raise ShardingError(
            "a sharded model takes neither push_to_hub nor distributed_checkpoint: call "
            "shardlang.hf.save_pretrained(model, folder) on every rank, and upload that folder from one"
        )


def _save_model(
    model: Any, state: Mapping[str, Any], folder: Path, file_bytes: int, variant: str | None, convert: bool
) -> None:
    state = _without_copies(model, state)
    require_values(state)
    tensors = {key: deferred.source(key, x.shape, x.dtype) for key, x in state.items()}
    stored = revert_weight_conversion(model, tensors) if convert else tensors
    stem = f"model.{variant}" if variant else "model"
    files = split_state_dict_into_shards_factory(
        stored,
        get_storage_size=lambda x: x.nbytes,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=file_bytes,
    )
    entries = {key: TensorInfo(tuple(x.shape), x.dtype) for key, x in stored.items()}
    safetensors_files.check_entries(entries)
    digest = zlib.crc32(repr((entries, files.filename_to_tensors)).encode())
    ranks = coordinator_for(state.values(), f"save a pretrained model, digest {digest:x}, to {folder.name}")
    index_name = f"model.safetensors.index{f'.{variant}' if variant else ''}.json"

    def write_descriptions(draft: Path) -> None:
        _write_configs(model, draft)
        if files.is_sharded:
            sizes = {"total_parameters": model.num_parameters(), **files.metadata}
            index = {"metadata": sizes, "weight_map": files.tensor_to_filename}
            with durable_open(draft / index_name) as file:
                file.write(json.dumps(index, indent=2).encode())

    def write_weights(draft: Path) -> None:
        for name, keys in files.filename_to_tensors.items():
            writers = ranks.step(name)
            rows = ((key, own_rows(key, _computed(stored[key], state), writers)) for key in keys)
            safetensors_files.write(draft / name, writers, rows, {key: entries[key] for key in keys}, exported=convert)

    old = re.compile(rf"{re.escape(stem)}(-\d{{5}}-of-\d{{5}})?\.safetensors|{re.escape(index_name)}")
    write_folder(folder, ranks, write_descriptions, write_weights, old)


def _unwrapped(model: Any) -> Any:
    """Less `jit`, a pipeline, `DistributedDataParallel` or `torch.compile`."""
    kinds = (PreTrainedModel, getattr(sys.modules.get("peft"), "PeftModel", ()))
    inner = model
    while inner is not None and not isinstance(inner, kinds):
        inner = next((getattr(inner, name) for name in _WRAPPED if hasattr(inner, name)), None)
    if not isinstance(inner, kinds):
        raise TypeError(
            f"save_pretrained takes a transformers or PEFT model, not a {type(model).__name__}: use shardlang.save"
        )
    return inner


def _without_copies(model: Any, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A shared tensor is left out only under a name that transformers will tie again."""
    if others := [key for key, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise ShardingError(f'safetensors cannot hold "{others[0]}", which is not a tensor: use shardlang.save')
    left_out = set(model._keys_to_ignore_on_save or ())
    for target, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        kept = target != source and source in state and source not in left_out
        if kept and target in state and alias_key(state[target]) == alias_key(state[source]):
            left_out.add(target)
    return {key: x for key, x in state.items() if key not in left_out}


def _computed(tensor: Deferred, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return tensor.fetch(deferred.whole(tensor.shape), lambda key, region: deferred.part(state[key], region))


def _write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def write_folder(
    folder: Path,
    ranks: Coordinator,
    on_first: Callable[[Path], None],
    on_all: Callable[[Path], None] = lambda _: None,
    old_weights: re.Pattern[str] | None = None,
) -> None:
    """The first rank calls `on_first`, and then all call `on_all`, with a draft folder whose files then move in."""
    draft = folder / f"{DRAFT}{ranks.run_id}"

    def begin() -> None:
        if folder.is_file():
            raise ShardingError(f"{folder} is a file: name a folder to save to")
        with reporting_write_failure(folder):
            for killed in folder.glob(f"{DRAFT}*") if old_weights else ():
                shutil.rmtree(killed, ignore_errors=True)
            draft.mkdir(parents=True)
        on_first(draft)

    if ranks.rank not in ranks.ranks:
        return
    try:
        ranks.on_first("begin", begin)
        on_all(draft)
        ranks.on_first("finish", lambda: _move_in(draft, folder, old_weights))
    finally:
        if ranks.is_first:
            shutil.rmtree(draft, ignore_errors=True)


def _move_in(draft: Path, folder: Path, old_weights: re.Pattern[str] | None) -> None:
    """The old index goes first and the new one comes last, so that no moment shows a mixture of two saves' weights."""

    def is_index(path: Path) -> bool:
        return ".safetensors.index." in path.name

    new = sorted((path.relative_to(draft) for path in draft.rglob("*") if path.is_file()), key=is_index)
    old = [path for path in folder.iterdir() if old_weights and old_weights.fullmatch(path.name)]
    for path in filter(is_index, old):
        path.unlink()
    for path in new:
        (folder / path).parent.mkdir(exist_ok=True)
        (draft / path).replace(folder / path)
    for path in old:
        if Path(path.name) not in new:
            path.unlink(missing_ok=True)
