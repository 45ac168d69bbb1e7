"""The parts of a trainer's checkpoint that hold sharded tensors, and the note of its global batch.

The folder is transformers' own, with the model as `save_pretrained` writes it. In the place of `optimizer.pt` it has a
shardlang checkpoint, which loads on any mesh.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME
from transformers.utils import SAFE_WEIGHTS_NAME

from shardlang.checkpoint.loading import load
from shardlang.checkpoint.saving import save
from shardlang.checkpoint.state_dict import parameters_of
from shardlang.core.errors import ShardingError
from shardlang.hf.adapters import has_adapters
from shardlang.hf.saving import save_pretrained
from shardlang.tensor.placing import shard
from shardlang.tensor.sharded import ShardedTensor

OPTIMIZER = "optimizer"
TRAINED = "trained"  # with PEFT, whose export may rename, merge or leave out what is being trained
BATCH_SIZES = "batch_sizes.json"


class BatchSizes(NamedTuple):
    per_device: int
    accumulation: int
    data_parallel: int

    @property
    def rows_a_step(self) -> int:
        return self.per_device * self.accumulation * self.data_parallel

    def save(self, folder: Path) -> None:
        (folder / BATCH_SIZES).write_text(json.dumps(self._asdict()), "utf-8")

    @staticmethod
    def load(folder: Path) -> BatchSizes | None:
        """None for a checkpoint of transformers' own trainer."""
        file = folder / BATCH_SIZES
        return BatchSizes(**json.loads(file.read_text("utf-8-sig"))) if file.exists() else None


def last_complete(output_dir: Path) -> str | None:
    """The trainer's state is written last, so a save that was killed lacks it."""
    steps = {}
    for file in output_dir.glob(f"checkpoint-*/{TRAINER_STATE_NAME}"):
        if (match := re.fullmatch(r"checkpoint-(\d+)", file.parent.name)) and _is_json(file):
            steps[int(match[1])] = str(file.parent)
    return steps[max(steps)] if steps else None


def _is_json(file: Path) -> bool:
    try:
        json.loads(file.read_bytes())
    except ValueError:
        return False
    return True


def export(model: nn.Module, folder: Path, state_dict: dict | None) -> None:
    if isinstance(model, PreTrainedModel) or has_adapters(model):
        save_pretrained(model, folder, state_dict=state_dict)
    else:
        save(model if state_dict is None else state_dict, folder / SAFE_WEIGHTS_NAME)


def save_trained(model: nn.Module, folder: Path) -> None:
    if has_adapters(model):
        save(_trained(model), folder / TRAINED)


def load_model(model: Any, folder: Path) -> None:
    if not has_adapters(model):
        load(model, folder, strict=not getattr(model, "_keys_to_ignore_on_save", None))
    elif (folder / TRAINED).exists():
        load(_trained(model), folder / TRAINED)
    else:  # a checkpoint of transformers' own trainer
        from peft import load_peft_weights, set_peft_model_state_dict

        set_peft_model_state_dict(model, load_peft_weights(str(folder), device="cpu"))


def _trained(model: nn.Module) -> dict[str, Any]:
    """The state dict, less the frozen parameters."""
    frozen = {name for name, x in model.named_parameters(remove_duplicate=False) if not x.requires_grad}
    return {name: x for name, x in model.state_dict().items() if name not in frozen}


def save_optimizer(optimizer: Any, model: nn.Module, folder: Path) -> None:
    save(_optimizer_state(optimizer, model), folder / OPTIMIZER)


def load_optimizer(optimizer: Any, model: nn.Module, folder: Path) -> None:
    if (folder / OPTIMIZER).exists():
        load(_optimizer_state(optimizer, model), folder / OPTIMIZER)
    elif (folder / OPTIMIZER_NAME).exists():
        _load_plain_optimizer(optimizer, folder / OPTIMIZER_NAME)
    else:
        raise ShardingError(
            f"{folder} has no optimizer state to resume from, as with save_only_model=True.\n"
            "  Load its weights with from_pretrained, and start a new run."
        )


def _optimizer_state(optimizer: Any, model: nn.Module) -> dict[str, Any]:
    """An optimizer may have no sharded state, so a scalar on the mesh tells `save` which ranks take part."""
    first = next(model.parameters())
    assert isinstance(first, ShardedTensor)
    return {"optimizer": getattr(optimizer, "optimizer", optimizer), "ranks": first.new_zeros(())}


def _load_plain_optimizer(optimizer: Any, file: Path) -> None:
    """That of transformers' own trainer. The file is mapped, so a rank reads little more than its slices."""
    saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    parameters: list[Any] = parameters_of(optimizer)
    for number, state in saved["state"].items():
        owner = parameters[number]
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and name != "step":
                state[name] = shard(value, owner.spec if value.shape == owner.shape else "...", owner.mesh)
    optimizer.load_state_dict(saved)
