"""`Trainer`: transformers' own loop, run on every rank as if the whole mesh were one process with the global batch.

Sharded tensors have their global shapes and values, so that loop needs no word about ranks, and gives one process's
losses. What changes is around it: `trainer_arguments` and `trainer_accelerator` hide the other processes,
`trainer_batches` shards the batches, and `trainer_checkpoints` saves and loads shards.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import skip_first_batches
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec, resolve
from shardlang.hf import trainer_checkpoints as checkpoints
from shardlang.hf.trainer_accelerator import MeshAccelerator
from shardlang.hf.trainer_arguments import Place, as_one_process, check_arguments, check_equal_on_all_ranks
from shardlang.hf.trainer_batches import Batching, ShardedBatches
from shardlang.hf.trainer_model import default_batch_spec, mesh_of, replicate_plain_tensors
from shardlang.jit.jitted import Jitted, jit
from shardlang.nn.batches import rows_of, shard_whole_batch
from shardlang.runtime import job
from shardlang.tensor.resharding import unshard

_REQUESTS = ("should_training_stop", "should_epoch_stop", "should_log", "should_evaluate", "should_save")


class Trainer(transformers.Trainer):
    """transformers' `Trainer`, for a model that is sharded on `mesh`. Every rank makes it, and calls its methods.

    The global batch is the per-device batch times the number of ranks over which `batch_spec` splits rows. By default
    those are all the mesh's axes but the tensor-parallel ones. Parameters that are still plain become replicated.

    A rank reads only its own rows if the collator is the default one, or if `pad` says how it pads on the right, as
    for `shard_batch`. Otherwise every rank collates the global batch, and keeps its part.

    With `jit`, which is True or a dict of `shardlang.jit`'s options, the model's forward is jitted in training steps.
    """

    def __init__(
        self,
        *others: Any,
        mesh: Mesh | None = None,
        batch_spec: Spec | str | None = None,
        pad: Mapping[str, float] | None = None,
        jit: bool | Mapping[str, Any] = False,
        **options: Any,
    ) -> None:
        given = dict(zip(_positional_names(), others, strict=False))
        if twice := given.keys() & options.keys():
            raise TypeError(f"Trainer got two values for {min(twice)}")
        options |= given
        args = options.get("args") or transformers.TrainingArguments()
        optimizer = (options.get("optimizers") or (None, None))[0]
        check_arguments(args, optimizer is None and not options.get("optimizer_cls_and_kwargs"))
        self._given = mesh, batch_spec, pad
        self._jit_options = jit if isinstance(jit, Mapping) else {} if jit else None
        self.jitted: Jitted | None = None
        self._place = Place(args.device)
        self.args = options["args"] = as_one_process(args, self._place)
        if options.get("model") is not None:
            self._adopt(options["model"], optimizer)
        super().__init__(**options)

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        self._adopt(model, None)
        self.accelerator.batching = self._batching
        return model

    def _adopt(self, model: torch.nn.Module, optimizer: Any) -> None:
        mesh, batch_spec, pad = self._given
        self.mesh = mesh = mesh_of(model, mesh)
        self.batch_spec = resolve(batch_spec or default_batch_spec(model, mesh), mesh)
        data_parallel = mesh.count(map(int, rows_of(self.batch_spec).axes))
        self._place.move_to(mesh, 1 if self.args.accelerator_config.split_batches else data_parallel)
        check_equal_on_all_ranks(self.args, mesh)
        replaced = replicate_plain_tensors(model, mesh)
        for group in optimizer.param_groups if optimizer else ():
            group["params"] = [replaced.get(parameter, parameter) for parameter in group["params"]]
        self._place.device = next(model.parameters()).device
        self._batching, self.jitted = Batching(self.batch_spec, mesh, pad), None

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = MeshAccelerator
        self.accelerator.place, self.accelerator.batching = self._place, getattr(self, "_batching", None)
        self.gather_function = self.accelerator.gather_for_metrics
        casts_on, device = self.accelerator.state.device, self._place.device
        if self.accelerator.native_amp and casts_on.type != device.type:
            raise ShardingError(
                f"the model is on {device}, but these arguments ask for mixed precision on {casts_on.type}.\n"
                f'  Make use_cpu agree with the model, or give the mesh device="{casts_on.type}".'
            )

    def hyperparameter_search(self, *others: Any, **options: Any) -> Any:
        raise ShardingError("the ranks of a search would try different values: start a job for each trial")

    # The loop

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        folder = self._checkpoint_to_resume(resume_from_checkpoint) if resume_from_checkpoint else None
        self._place.train_batches = self._place.eval_batches
        if folder is not None:
            self._continue_with_the_batches_of(Path(folder))
        self._train_batch_size = self.args.train_batch_size
        result = super().train(folder, *others, **options)
        self.accelerator.wait_for_everyone()  # the first rank may still be deleting checkpoints
        return result

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, ShardedBatches):
            return ShardedBatches(skip_first_batches(dataloader.loader, num_batches), dataloader.batching)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """A subclass's own loader may give plain batches."""
        return super()._prepare_inputs(shard_whole_batch(inputs, self.batch_spec, self.mesh))

    def training_step(self, *others: Any, **options: Any) -> torch.Tensor:
        with self._jitted_forward():
            return unshard(super().training_step(*others, **options))

    @contextlib.contextmanager
    def _jitted_forward(self) -> Iterator[None]:
        """Only for the block, so that `compute_loss` still gets the model itself, and evaluation runs as usual."""
        if self._jit_options is None:
            yield
            return
        own = vars(self.model).get("forward")
        self.jitted = self.jitted or jit(self.model.forward, **self._jit_options)
        self.model.forward = self.jitted
        try:
            yield
        finally:
            del self.model.forward
            if own is not None:
                self.model.forward = own

    def _maybe_log_save_evaluate(self, *others: Any, **options: Any) -> None:
        self._agree_on_requests()
        calls_back = self.control.should_log or self.control.should_evaluate or self.control.should_save
        super()._maybe_log_save_evaluate(*others, **options)
        if calls_back:
            self._agree_on_requests()

    def _agree_on_requests(self) -> None:
        """What a callback asks on one rank, as by the clock or on the main process only, all ranks do."""
        transport, own = job.transport_for(self.mesh), [name for name in _REQUESTS if getattr(self.control, name)]
        if not transport.all_equal(self.mesh, "the end of a training step", lambda: own):
            for name in transport.reduce(self.mesh, "the requests of callbacks", own, operator.add):
                setattr(self.control, name, True)

    # Saving

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        folder = Path(output_dir or self.args.output_dir).expanduser()
        checkpoints.export(self.model, folder, state_dict)
        if self.args.should_save:
            if (processor := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        self.accelerator.wait_for_everyone()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        if self.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)  # an earlier run's would pass the folder for complete
            self._batch_sizes().save(folder)
        checkpoints.save_trained(self.model, folder)
        self.state.train_batch_size = self.args.per_device_train_batch_size  # what a resumed run compares it with
        super()._save_checkpoint(model, trial)
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpoints.save_optimizer(self.optimizer, self.model, Path(output_dir))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        """The ranks' generators are equal, so one file serves any mesh."""
        if self.args.should_save:
            super()._save_rng_state(output_dir)

    def _batch_sizes(self) -> checkpoints.BatchSizes:
        per_device, accumulation = self.args.per_device_train_batch_size, self.args.gradient_accumulation_steps
        return checkpoints.BatchSizes(per_device, accumulation, self._place.train_batches)

    # Resuming

    def _checkpoint_to_resume(self, given: Any) -> str:
        folder = None
        if self.args.should_save and given is True:
            folder = checkpoints.last_complete(Path(self.args.output_dir))
        elif self.args.should_save and Path(given, TRAINER_STATE_NAME).expanduser().is_file():
            folder = str(Path(given).expanduser())
        folder = job.transport_for(self.mesh).broadcast(self.mesh, "the checkpoint to resume from", folder)
        if folder is None:
            problem = f"{self.args.output_dir} holds no complete" if given is True else f"{given} is no complete"
            raise ShardingError(
                f"{problem} checkpoint, which is a folder such as checkpoint-500 with a {TRAINER_STATE_NAME}.\n"
                "  Check the path, or leave out resume_from_checkpoint to start a new run."
            )
        return folder

    def _continue_with_the_batches_of(self, folder: Path) -> None:
        """transformers finds its place in the data by counting steps, so a step must keep its number of rows."""
        saved, own = checkpoints.BatchSizes.load(folder), self._batch_sizes()
        if saved is None or saved.rows_a_step == own.rows_a_step or self.args.ignore_data_skip:
            return
        change = (
            f"{folder} had {saved.rows_a_step} rows a step, and these arguments give {own.rows_a_step} on this mesh"
        )
        if saved.per_device * saved.accumulation == own.per_device * own.accumulation:
            self._place.train_batches = saved.data_parallel
            outcome = (
                f"The run keeps {saved.rows_a_step}, so a rank's batch is not per_device_train_batch_size. "
                "To keep that, scale gradient_accumulation_steps; ignore_data_skip=True takes the new size."
            )
        else:
            outcome = "Some rows will be repeated or skipped, and the learning rate's schedule may shift."
        if self.args.should_log:
            warnings.warn(f"{change}. {outcome}", stacklevel=3)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        checkpoints.load_model(self.model, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        checkpoints.load_model(self.model, Path(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            checkpoints.load_optimizer(self.optimizer, self.model, Path(checkpoint))
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """transformers' `Seq2SeqTrainer`, which can evaluate with `generate`, on a mesh."""


@functools.cache
def _positional_names() -> list[str]:
    return list(inspect.signature(transformers.Trainer.__init__).parameters)[1:]
