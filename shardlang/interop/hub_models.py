"""A Hugging Face model and a batch for it, on the meta device, from its configuration alone."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import nn

from shardlang.core.errors import ShardingError


def path_or_hub_name(name: str | os.PathLike[str]) -> str:
    """The hub is not asked about what can only be a path."""
    text = os.path.expanduser(name)
    is_path = (
        isinstance(name, os.PathLike) or text.startswith((".", os.sep)) or text.endswith("/") or text.count("/") > 1
    )
    if is_path and not os.path.exists(text):
        raise ShardingError(
            f'the folder {os.path.abspath(text)} does not exist: give one that does, or a name such as "org/model"'
        )
    return text


def meta_model(name: str, dtype: torch.dtype | None) -> nn.Module:
    """`name` is a model on the hub, a folder or a `config.json`. None of its own code is run."""
    try:
        import transformers
    except ImportError as error:
        raise ImportError(
            'reading a model\'s configuration needs transformers: pip install "shardlang[models]"'
        ) from error
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(path_or_hub_name(name), trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or ["?"])[0], None)
        with torch.device("meta"):
            if kind:
                model = kind(config)
            else:
                model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # the hub, the file and the configuration each have errors of their own
        cause = str(error).strip().partition("\n")[0][:300]
        raise ShardingError(
            f'cannot build "{name}": {cause}\n  Give a model\'s name, or a folder with its config.json.'
        ) from None
    return model.to(dtype or config.dtype or torch.float32).train()


def meta_batch(model: Any, rows: int, length: int | None) -> dict[str, Any]:
    """Keyword arguments for a training step, with labels if the model has a head that takes them."""
    config, kind = model.config, type(model).__name__
    with torch.device("meta"):
        if model.main_input_name == "pixel_values":
            side = getattr(config, "image_size", 224)
            batch = {"pixel_values": torch.empty(rows, config.num_channels, side, side, dtype=model.dtype)}
        elif model.main_input_name == "input_ids":
            longest = getattr(config, "max_position_embeddings", None) or 2048
            batch = {"input_ids": torch.empty(rows, length or min(longest, 2048), dtype=torch.long)}
        else:
            raise ShardingError(
                f"the command cannot make up {model.main_input_name} for {kind}: call price or auto_shard in Python"
            )
        if kind.endswith(("LM", "LMHeadModel", "Generation", "TokenClassification")):
            batch["labels"] = torch.empty_like(batch["input_ids"])
        elif kind.endswith("Classification"):
            batch["labels"] = torch.empty(rows, dtype=torch.long)
    return batch | ({"use_cache": False} if model.can_generate() else {})
