"""The trainer's `Accelerator`. Its tensors are global already, so it wraps no model, and gathering is `unshard`."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from accelerate import Accelerator

from shardlang.hf.trainer_arguments import Place
from shardlang.hf.trainer_batches import Batching, ShardedBatches
from shardlang.nn.batch_trees import leaves_by_path, with_leaves
from shardlang.runtime import job
from shardlang.tensor.gradients import defer_gradients
from shardlang.tensor.resharding import unshard


class MeshAccelerator(Accelerator):
    """The trainer makes a plain `Accelerator` from its arguments, which then takes this class."""

    place: Place
    batching: Batching
    num_processes = 1

    @property
    def device(self) -> torch.device:
        return self.place.device

    @property
    def process_index(self) -> int:
        return self.place.index

    @property
    def is_main_process(self) -> bool:
        return self.place.index == 0

    @property
    def is_local_main_process(self) -> bool:
        return self.place.local_index == 0

    def wait_for_everyone(self) -> None:
        mesh = self.batching.mesh
        job.transport_for(mesh).all_equal(mesh, "wait_for_everyone", lambda: None)

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """Only autocast and `torch.compile`."""
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_data_loader(self, data_loader: Any, *ignored: Any, **options: Any) -> ShardedBatches:
        if isinstance(data_loader, ShardedBatches):
            return data_loader
        return self.batching.prepare(data_loader, self.dataloader_config)

    def no_sync(self, model: Any) -> contextlib.AbstractContextManager:
        return defer_gradients()

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        self.unscale_gradients()
        return unshard(torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type))

    def gather(self, tensor: Any) -> Any:
        leaves = leaves_by_path(tensor)
        whole = {path: torch.atleast_1d(unshard(x)) for path, x in leaves.items() if isinstance(x, torch.Tensor)}
        return with_leaves(tensor, leaves | whole)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """The trainer repeats a batch's loss as if the batch were full, so the last one's is cut to its rows."""
        whole, state = self.gather(input_data), self.gradient_state
        if isinstance(whole, torch.Tensor) and state.end_of_dataloader and state.remainder > 0:
            return whole[: state.remainder]
        return whole

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        leaves = leaves_by_path(tensor)
        return with_leaves(tensor, {k: unshard(x) if isinstance(x, torch.Tensor) else x for k, x in leaves.items()})

    def pad_across_processes(self, tensor: Any, *ignored: Any, **options: Any) -> Any:
        return tensor
