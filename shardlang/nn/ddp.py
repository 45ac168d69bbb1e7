"""Refuses to let DDP wrap a sharded module, as accelerate, Lightning and transformers' Trainer do by default.

DDP feeds each rank a plain batch of its own, which a sharded module would take for a replicated one, and it averages
gradients that are already those of the whole batch.
"""

from __future__ import annotations

import functools

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.tensor.sharded import ShardedTensor

_ADVICE = """\
  A sharded module reduces its own gradients. Use it unwrapped, with batches from shardlang.DataLoader or shard_batch:
    transformers.Trainer: use shardlang.hf.Trainer(..., mesh=mesh)
    accelerate: accelerator.prepare_model(model, device_placement=False, evaluation_mode=True), and prepare no loader
    Lightning: Trainer(strategy=SingleDeviceStrategy(shardlang.device(mesh)), enable_checkpointing=False)
  docs/trainer.md has a loop for each."""


@functools.cache
def refuse_data_parallel_wrappers() -> None:
    """From now on, DDP raises when it is given its module, which is before its first collective."""
    # Slicing a `ModuleList` calls the hook too, so Dynamo must be able to trace it.
    register_module_module_registration_hook(_torch.outside_the_package(_on_registration))


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is None or not isinstance(parent, nn.parallel.DistributedDataParallel):
        return
    ignored = getattr(parent, "parameters_to_ignore", ())
    for key, parameter in module.named_parameters():
        if isinstance(parameter, ShardedTensor) and key not in ignored:
            problem = f'DistributedDataParallel cannot wrap this {type(module).__name__}, whose "{key}" is sharded.'
            raise ShardingError(f"{problem}\n{_ADVICE}")
