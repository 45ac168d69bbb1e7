"""Runs transformers' `from_pretrained` without the steps that read weights.

That keeps its meaning for every argument, and for hub names, configurations, dtypes and generation settings. It has no
option to stop there, so those steps are replaced for the length of the call, and in the calling thread only.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, modeling_utils
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from shardlang.checkpoint.dcp_folder import METADATA
from shardlang.checkpoint.storage import subfolders_with
from shardlang.core.errors import ShardingError
from shardlang.hf.stored_adapters import StoredAdapter
from shardlang.interop.hub_models import path_or_hub_name

_REPLACING = threading.Lock()
_PLACED_BY_MESH = "the mesh and the specs place the weights"
_REFUSED = {
    **dict.fromkeys(["device_map", "device_mesh", "distributed_config", "tp_plan", "tp_size"], _PLACED_BY_MESH),
    **dict.fromkeys(["quantization_config", "gguf_file"], "quantized weights cannot be sharded"),
}


@attrs.define
class Unloaded:
    """A model on the meta device with nothing tied yet, and where its weights are."""

    model: Any = None
    files: list[str] = attrs.Factory(list)
    state_dict: dict[str, Any] | None = None  # given in place of files
    settings: Any = None  # transformers' `LoadStateDictConfig`
    quantization: dict[str, Any] | None = None  # what the configuration said, and no longer says
    adapter: StoredAdapter | None = None  # a PEFT adapter that was named in place of its model


def build(name: Any, cls: Any, options: dict[str, Any]) -> Unloaded:
    """It downloads what is needed. The hub's client locks each file, so ranks that share a cache fetch it once."""
    for option, reason in _REFUSED.items():
        if options.get(option) is not None:
            raise ShardingError(f"from_pretrained takes no {option}, as {reason}: leave it out")
    if not hasattr(cls := cls or AutoModelForCausalLM, "from_pretrained"):
        raise ShardingError(f"cls must be a class of transformers, such as AutoModelForSeq2SeqLM, not {cls!r}")
    if getattr(cls, "__module__", "").partition(".")[0] == "peft":
        raise ShardingError(
            f"cls must be the base model's class, such as AutoModelForCausalLM, not {cls.__name__}: "
            "an adapter's folder gives a PeftModel by itself"
        )
    name, found = _checked_name(name), Unloaded()
    # transformers would look for the base model in an adapter's subfolder.
    if name is not None and options.get("subfolder") and Path(name, options["subfolder"], ADAPTER_CONFIG_NAME).exists():
        name, options = os.path.join(name, options["subfolder"]), options | {"subfolder": ""}

    def note_weights(model: Any, state_dict: Any, files: Any, settings: Any) -> tuple[None, None]:
        found.files, found.state_dict, found.settings = list(files or ()), state_dict, settings
        return None, None

    def note_quantization(config: Any, _: Any, device_map: Any, *__: Any, **___: Any) -> tuple[None, Any, Any]:
        for part in (config, config.get_text_config(decoder=True)):
            if (settings := vars(part).pop("quantization_config", None)) is not None:
                found.quantization = settings if isinstance(settings, dict) else settings.to_dict()
        return None, config, device_map

    def note_adapter(model: Any, path: str, adapter_name: str, **_: Any) -> None:
        given = options | (options.get("adapter_kwargs") or {})
        found.adapter = StoredAdapter.open(path, adapter_name, given)

    with (
        _REPLACING,
        torch.device("cpu"),  # transformers would take another default device for a `device_map`
        _replaced(PreTrainedModel, "_load_pretrained_model", note_weights),
        _replaced(PreTrainedModel, "_finalize_model_loading", lambda *_: None),
        _replaced(PreTrainedModel, "load_adapter", note_adapter),
        _replaced(modeling_utils, "get_hf_quantizer", note_quantization),
        _replaced(modeling_utils, "get_distributed_checkpoint_dir", lambda *_: None),
    ):
        try:  # Kernels from the hub would take a sharded tensor's memory for its data.
            found.model = cls.from_pretrained(name, **{"use_kernels": False, **options})
        except Exception as error:  # the hub, the files and the configuration each have errors of their own
            is_hubs = isinstance(error, OSError) and name is not None and not os.path.isdir(name)
            where = ", from the hub, as a folder of that name does not exist" if is_hubs else ""
            raise ShardingError(
                f'cannot load "{name}"{where}: {_missing_config(name, options) or _cause(error, cls)}'
            ) from error
    if found.settings is None:
        raise ShardingError(f"{cls.__name__} reads its weights in a way of its own: load it, then call shard_module")
    return found


def _checked_name(name: Any) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str | os.PathLike):
        raise ShardingError(
            f"from_pretrained takes a model's name or folder, not a {type(name).__name__}: "
            "for a model that is in memory, call shard_module"
        )
    if os.path.isfile(text := os.path.expanduser(name)):
        raise ShardingError(f"{text} is a file: give the model's folder, {Path(text).absolute().parent}")
    return path_or_hub_name(name)


def _missing_config(name: str | None, options: Mapping[str, Any]) -> str | None:
    """transformers says of such a folder that its configuration has no `model_type`."""
    if name is None or not os.path.isdir(name) or options.get("config") is not None:
        return None
    folder, files = Path(name, options.get("subfolder") or ""), (CONFIG_NAME, ADAPTER_CONFIG_NAME)
    if any((folder / file).exists() for file in files):
        return None
    if (folder / METADATA).exists():
        return "it is a checkpoint without a configuration: build the model, shard it, and call shardlang.load"
    return f"{folder / CONFIG_NAME} is missing: name a folder from save_pretrained{subfolders_with(folder, *files)}"


def _cause(error: Exception, cls: Any) -> str:
    text = str(error).strip() or repr(error)
    if "for this kind of AutoModel" in text:  # it goes on to list hundreds of classes
        first = text.partition("\n")[0]
        return f"{first}\n  Pass a class that suits it, such as cls=transformers.AutoModel, in place of {cls.__name__}."
    return text


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Other threads still get the original. A name that this release of transformers lacks is passed over."""
    original, thread = getattr(owner, name, None), threading.get_ident()
    if original is None:
        yield
        return

    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    own = vars(owner).get(name)
    setattr(
        owner, name, staticmethod(either) if isinstance(inspect.getattr_static(owner, name), staticmethod) else either
    )
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
