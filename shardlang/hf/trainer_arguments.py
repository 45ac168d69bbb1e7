"""`TrainingArguments` on a mesh: those that are refused, and the others as one process would see them."""

from __future__ import annotations

import copy
import os
from typing import Any

import attrs
import torch
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.runtime import environment, job
from shardlang.runtime.transport import SIMULATED

_BY_SPECS = "The model's specs say how it is split: leave it out, and give from_pretrained tensor= or fully_sharded=."
_REFUSED = {
    "fsdp": _BY_SPECS,
    "deepspeed": _BY_SPECS,
    "parallelism_config": _BY_SPECS,
    "auto_find_batch_size": "A rank that ran out of memory would retry alone: choose a size, as with shardlang.price.",
    "use_liger_kernel": "Its kernels take plain tensors: leave it out.",
    "save_on_each_node": "Each rank writes its part of one checkpoint: give them a shared output_dir.",
    "enable_jit_checkpoint": "A signal may find the ranks at different points: set control.should_save in a callback.",
}
_REFUSED_VARIABLES = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_MEGATRON_LM")
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd")  # all of PyTorch's ops
_EQUAL_ON_ALL_RANKS = (
    *("seed", "data_seed", "max_steps", "num_train_epochs", "learning_rate", "max_grad_norm"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
)


def check_arguments(args: TrainingArguments, makes_optimizer: bool) -> None:
    for name, advice in _REFUSED.items():
        if getattr(args, name, None):
            raise ShardingError(f"shardlang's Trainer cannot use {name}={getattr(args, name)!r}.\n  {advice}")
    for name in _REFUSED_VARIABLES:
        if os.environ.get(name, "").lower() in ("true", "1"):
            raise ShardingError(f"{name} is set, as by accelerate launch.\n  Unset it, or start the job with torchrun.")
    if not getattr(args, "dataloader_in_order", True):
        raise ShardingError("all ranks must read in one order: leave out dataloader_in_order=False")
    optimizer = getattr(args.optim, "value", args.optim)
    if makes_optimizer and optimizer not in _OPTIMIZERS:
        raise ShardingError(
            f'optim="{optimizer}" is not known to work on sharded parameters.\n'
            f"  Use one of {', '.join(_OPTIMIZERS)}, or pass any that is made of PyTorch's ops as optimizers=."
        )


def check_equal_on_all_ranks(args: TrainingArguments, mesh: Mesh) -> None:
    transport, own = job.transport_for(mesh), {name: getattr(args, name) for name in _EQUAL_ON_ALL_RANKS}
    merged = transport.reduce(mesh, "the training arguments", {name: [value] for name, value in own.items()}, _distinct)
    for name, values in merged.items():
        if len(values) > 1:
            raise ShardingError(
                f"the ranks differ in the training argument {name}: {values[0]} and {values[1]}.\n"
                "  Give all the same. The trainer picks each rank's rows."
            )


def _distinct(left: dict[str, list], right: dict[str, list]) -> dict[str, list]:
    return {name: sorted({*left[name], *right[name]}, key=str)[:2] for name in left}


@attrs.define
class Place:
    """Where this process is in the job, and how many per-device batches make a global one."""

    device: torch.device
    index: int = 0  # among the mesh's ranks
    local_index: int = 0
    train_batches: int = 1
    eval_batches: int = 1

    def move_to(self, mesh: Mesh, batches: int) -> None:
        self.train_batches = self.eval_batches = batches
        if job.transport_for(mesh) is SIMULATED:
            return
        if job.rank() not in mesh.positions:
            raise ShardingError(f"rank {job.rank()} is not in {mesh!r}: only a mesh's ranks make its trainer")
        self.index = sorted(mesh.ranks).index(job.rank())
        self.local_index = environment.local_rank(self.index) if self.index else 0


def as_one_process(args: TrainingArguments, place: Place) -> Any:
    """A view of `args` in which the whole mesh is one process with the global batch.

    transformers then neither splits batches nor scales losses. Only the process's index still tells the ranks apart,
    so that one of them logs and writes. The view shares the fields of `args`, and is pickled as `args` would be.
    """
    kind = getattr(type(args), "viewed_class", type(args))

    class OneProcess(kind):  # type: ignore[misc, valid-type]
        viewed_class = kind
        world_size = 1
        n_gpu = 1
        parallel_mode = ParallelMode.NOT_PARALLEL
        place_model_on_device = False
        device = property(lambda _: place.device)
        process_index = property(lambda _: place.index)
        local_process_index = property(lambda _: place.local_index)
        train_batch_size = property(lambda self: self.per_device_train_batch_size * place.train_batches)
        eval_batch_size = property(lambda self: self.per_device_eval_batch_size * place.eval_batches)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return copy.copy, (self._viewed(),)

        def main_process_first(self, *others: Any, **options: Any) -> Any:
            return self._viewed().main_process_first(*others, **options)

        def _viewed(self) -> Any:
            return _sharing_fields(kind, self)

    OneProcess.__name__ = kind.__name__
    return _sharing_fields(OneProcess, args)


def _sharing_fields(kind: type, args: Any) -> Any:
    twin: Any = object.__new__(kind)
    twin.__dict__ = args.__dict__
    return twin
