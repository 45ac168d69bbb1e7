"""PEFT adapters on a sharded model. They are small, so one rank gathers them and PEFT's own code writes them."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from shardlang.checkpoint.coordinator import Coordinator, coordinator_for
from shardlang.checkpoint.state_dict import alias_key
from shardlang.core.mesh import Mesh
from shardlang.runtime.distributed import Distributed
from shardlang.tensor.placing import shard
from shardlang.tensor.sharded import ShardedTensor


def has_adapters(model: Any) -> bool:
    """Whether it is a `PeftModel`, or a transformers model after `add_adapter` or `load_adapter`."""
    is_wrapped = isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))
    return is_wrapped or getattr(model, "_hf_peft_config_loaded", False)


def prepare_save(
    model: Any, state: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[Coordinator, Callable[[Path], None]]:
    """The ranks that save, and the function with which the first of them writes a folder."""
    keys = saved_keys(model, state, options)
    ranks = coordinator_for(state.values(), f"save {len(keys)} tensors of adapters")
    gathered = {key: _on_rank(state[key], ranks.ranks[0]) for key in keys}
    return ranks, lambda folder: write(model, folder, gathered, options)


def saved_keys(model: Any, state: Mapping[str, Any], options: Mapping[str, Any]) -> list[str]:
    """The tensors of `state` that PEFT saves, or makes what it saves from."""
    from peft import get_peft_model_state_dict

    names, embeddings = list(model.peft_config), options.get("save_embedding_layers", "auto")
    saved = {
        alias_key(tensor)
        for name in options.get("selected_adapters") or names
        if name in names
        for tensor in get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=embeddings).values()
    }
    return [
        key
        for key, x in state.items()
        if isinstance(x, torch.Tensor) and (alias_key(x) in saved or not set(names).isdisjoint(key.split(".")))
    ]


def write(model: Any, draft: Path, state: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """`state` has plain tensors. PEFT adds to the model card, so the draft starts with that of the folder it is in."""
    if (card := draft.parent / "README.md").is_file():
        shutil.copy(card, draft)
    # PEFT runs a prompt's encoder to save what it gives, so that must have the plain weights too.
    encoder = {f"model.{key}": x for key, x in state.items() if key.startswith("prompt_encoder.")}
    torch.func.functional_call(_Saver(model), encoder, str(draft), {"state_dict": dict(state), **options})


class _Saver(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, folder: str, **options: Any) -> None:
        self.model.save_pretrained(folder, **options)


def _on_rank(tensor: torch.Tensor, rank: int) -> torch.Tensor | None:
    """The plain tensor on that rank. It need not be in the tensor's mesh, as with a later stage of a pipeline."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    if not isinstance(tensor._local.meta.transport, Distributed):
        return tensor.full().cpu()
    shards = shard(tensor, "...", Mesh(1, ranks=[rank], device=tensor.mesh.device)).shards
    return shards[0].cpu() if shards else None
