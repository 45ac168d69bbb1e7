"""`hf.Trainer`, against transformers' own in one plain process with the global batch."""

import contextlib
import copy
import gc
import pickle
import shutil
import tempfile
from pathlib import Path

import models
import numpy as np
import peft
import pytest
import torch
import transformers
from conftest import LONG
from helpers import same
from test_docs import blocks
from torch.nn.utils.rnn import pad_sequence

import shardlang as sl
from shardlang.runtime.job import transport_for

long = pytest.mark.skipif(not LONG, reason="long profile")
pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
MESH = sl.Mesh((2, 2), ("dp", "tp"))
COMPARED = ("loss", "grad_norm", "learning_rate", "epoch", "eval_loss", "eval_right", "num_input_tokens_seen")


@pytest.fixture(autouse=True)
def without_full_collections(monkeypatch):
    """accelerate collects all garbage before each run, which takes longer than these runs do."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


def build(name="llama"):
    return models.build(name, num_hidden_layers=1)


def sharded(model, mesh):
    tensor = "tp" if "tp" in mesh.names else None
    return sl.shard_module(model, sl.recipes.specs_for(model, tensor=tensor, fully_sharded="dp"), mesh)


def texts(count, lengths=(6,)):
    generator = torch.Generator().manual_seed(count)
    rows = [
        torch.randint(3, models.VOCABULARY, (lengths[i % len(lengths)],), generator=generator) for i in range(count)
    ]
    # Rows differ in how many of their tokens count, so that a mean of means would be wrong.
    return [{"input_ids": ids, "labels": ids.where(torch.arange(len(ids)) > i % 3, -100)} for i, ids in enumerate(rows)]


def padding(side):
    def collate(rows):
        columns = {key: [row[key] for row in rows] for key in ("input_ids", "labels")}
        columns["attention_mask"] = [torch.ones_like(ids) for ids in columns["input_ids"]]
        fills = {"input_ids": 2, "labels": -100, "attention_mask": 0}
        return {key: pad_sequence(column, True, fills[key], side) for key, column in columns.items()}

    return collate


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class StopAt(transformers.TrainerCallback):
    """Only the main process asks."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step and state.is_world_process_zero:
            control.should_training_stop = control.should_save = True


def arguments(folder, rows, **options):
    usual = {"max_steps": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "logging_steps": 1, "save_strategy": "no"}
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    return transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **usual | sizes | options)


def make(kind, model, args, **options):
    trainer = kind(model, args, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def curve(trainer):
    logs = [entry for entry in trainer.state.log_history if "train_loss" not in entry]
    return {(entry["step"], key): entry[key] for entry in logs for key in COMPARED if key in entry}


def assert_alike(trainer, expected, tolerance=1e-4):
    assert curve(trainer) == pytest.approx(curve(expected), rel=tolerance) and curve(trainer)
    same(trainer.model.state_dict(), expected.model.state_dict(), rtol=tolerance, atol=tolerance)


def share_right(prediction):
    assert isinstance(prediction.predictions, np.ndarray)
    return {"right": (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]).mean()}


def both(folder, model, ours, data_parallel, args=(), own=(), **options):
    """Two trainers that have run: transformers' on `model`, and shardlang's on `ours`."""
    args = dict(args)
    expected = make(transformers.Trainer, model, arguments(folder / "one", 2 * data_parallel, **args), **options)
    expected.train()
    trainer = make(sl.hf.Trainer, ours, arguments(folder / "many", 2, **args), **options, **dict(own))
    trainer.train()
    return trainer, expected


EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
METRICS = {"compute_metrics": share_right, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}


def test_accumulation_clipping_and_evaluation_with_a_collator_that_pads_on_the_left(tmp_path):
    args = EVALUATED | {"gradient_accumulation_steps": 2, "max_grad_norm": 0.3, "include_num_input_tokens_seen": True}
    data = {"train_dataset": texts(9, (5, 7)), "eval_dataset": texts(5, (7, 5)), "data_collator": padding("left")}
    trainer, expected = both(tmp_path, build("gpt2"), sharded(build("gpt2"), MESH), 2, args, **data, **METRICS)
    assert_alike(trainer, expected)
    assert str(trainer.batch_spec) == "S0..."
    found, wanted = (t.predict(data["eval_dataset"]) for t in (trainer, expected))
    same(found[:2], wanted[:2])


def test_a_step_reduces_its_gradients_once(tmp_path):
    args = arguments(tmp_path, 1, max_steps=1, gradient_accumulation_steps=3)
    trainer = make(sl.hf.Trainer, build(), args, train_dataset=texts(6), mesh=sl.Mesh(2))
    with sl.record() as graph:
        trainer.train()
    weights = sum(parameter.nbytes for parameter in trainer.model.parameters())
    assert weights <= max(graph.received) < 1.05 * weights


CASES = {
    "bf16": {"args": {"bf16": True, "optim": "sgd"}, "tolerance": 2e-2},
    "recomputation": {"args": {"activation_checkpointing": True, "weight_decay": 0.1, "warmup_steps": 2}},
    "a split sequence": {"own": {"batch_spec": "S{dp}S{tp}"}},
    "own rows, padded": {
        "train_dataset": texts(9, (4, 7, 5)),
        "data_collator": padding("right"),
        "own": {"pad": {"input_ids": 2}},
    },
    "streams": {"train_dataset": Stream(texts(9)), "eval_dataset": Stream(texts(5)), "args": EVALUATED},
    "workers": {"args": {"dataloader_num_workers": 1, "dataloader_drop_last": True}},
    "smoothing": {"args": {"label_smoothing_factor": 0.1, "optim": "adafactor", "gradient_accumulation_steps": 2}},
    "by length": {
        "train_dataset": texts(9, (4, 7, 5)),
        "data_collator": padding("right"),
        "args": {"train_sampling_strategy": "group_by_length"},
    },
}


@pytest.mark.parametrize("name", CASES if LONG else ["own rows, padded"])
def test_the_curve_is_one_processs(name, tmp_path):
    case = {"train_dataset": texts(9)} | CASES[name]
    tolerance = case.pop("tolerance", 1e-4)
    assert_alike(*both(tmp_path, build(), sharded(build(), MESH), 2, **case), tolerance)


@long
@pytest.mark.parametrize("name", ["t5", "vit", "resnet", "mixtral", "bert"])
def test_other_kinds_of_model(name, tmp_path):
    batch, model, mesh = models.batch(name), models.build(name), sl.Mesh(2, "dp")
    rows = [{key: column[i] for key, column in batch.items()} for i in range(len(batch["labels"]))]
    if name == "mixtral":
        sl.shard_module(model, sl.recipes.specs_for(model, experts="dp"), mesh, fully_sharded=())
    args = {"optim": "sgd", "max_steps": 2, "dataloader_drop_last": True, **EVALUATED}
    data = {"train_dataset": rows * 2, "eval_dataset": rows * 2}
    assert_alike(*both(tmp_path, models.build(name), model, 2, args, {"mesh": mesh}, **data), 1e-3)


@long
def test_evaluation_by_generating(tmp_path):
    def predictions(kind, model, rows):
        options = {"per_device_eval_batch_size": rows, "predict_with_generate": True, "generation_max_length": 4}
        args = transformers.Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, disable_tqdm=True, **options)
        return make(kind, model, args).predict(texts(5)).predictions

    found = predictions(sl.hf.Seq2SeqTrainer, sharded(models.build("t5"), MESH), 2)
    assert found.tolist() == predictions(transformers.Seq2SeqTrainer, models.build("t5"), 4).tolist()


@long
def test_a_prompt_resumes_from_a_checkpoint_of_transformers_own_trainer(tmp_path):
    def run(kind, model, rows, resume=None):
        model = peft.get_peft_model(model, peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
        args = arguments(tmp_path / str(rows), rows, save_strategy="steps", save_steps=2)
        trainer = make(kind, model, args, train_dataset=texts(9))
        trainer.train(resume)
        return trainer

    expected = run(transformers.Trainer, build(), 4)
    assert_alike(run(sl.hf.Trainer, sharded(build(), MESH), 2, tmp_path / "4/checkpoint-2"), expected)


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    )


def check_resuming(folder, before, after, adapt=lambda model: model, expected=None):
    """A run is stopped inside its second epoch, and goes on with other sizes for the same global batch."""
    args = {"max_steps": 6, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 2, **EVALUATED}
    data = {"train_dataset": texts(9), "eval_dataset": texts(4)}
    if expected is None:
        expected = make(transformers.Trainer, adapt(build()), arguments(folder / "one", 4, **args), **data)
        expected.train()
    first = make(sl.hf.Trainer, adapt(sharded(build(), before)), arguments(folder / "run", 2, **args), **data)
    first.add_callback(StopAt(4))
    first.train()
    assert first.state.global_step == 4
    changes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4 // after.size}
    own = arguments(folder / "run", 4 // after.size, **args | changes)
    trainer = make(sl.hf.Trainer, adapt(sharded(build(), after)), own, **data)
    trainer.train(resume_from_checkpoint=True)
    for run in (trainer, expected):  # the fraction of an epoch counts micro-batches
        run.state.log_history = [entry | {"epoch": 0} for entry in run.state.log_history]
    assert_alike(trainer, expected)
    assert sorted(path.name for path in (folder / "run").iterdir()) == ["checkpoint-4", "checkpoint-6"]
    trainer.save_model(folder / "export")
    return trainer, expected


def test_a_run_resumes_on_another_mesh_and_plain_transformers_loads_it(tmp_path):
    _, expected = check_resuming(tmp_path, MESH, sl.Mesh(2, "dp"))
    for folder in (tmp_path / "export", tmp_path / "run/checkpoint-6"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        same(loaded.state_dict(), expected.model.state_dict(), rtol=1e-4, atol=1e-4)
    assert type(torch.load(folder / "training_args.bin", weights_only=False)) is transformers.TrainingArguments


@long
def test_lora_that_was_added_after_sharding(tmp_path):
    _, expected = check_resuming(tmp_path, MESH, sl.Mesh(2, "dp"), with_lora)
    loaded = peft.PeftModel.from_pretrained(build(), tmp_path / "export")
    same(loaded.state_dict(), expected.model.state_dict(), rtol=1e-4, atol=1e-4)


@long
def test_the_global_batch_outlasts_a_smaller_mesh_and_a_killed_save(tmp_path):
    args, data = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}, {"train_dataset": texts(9)}
    _, expected = both(tmp_path, build(), build(), 3, args, {"mesh": sl.Mesh(3)}, **data)
    shutil.rmtree(tmp_path / "many/checkpoint-3")
    (tmp_path / "many/checkpoint-2/trainer_state.json").write_text('{"global_st')
    trainer = make(sl.hf.Trainer, build(), arguments(tmp_path / "many", 2, **args), mesh=sl.Mesh(2), **data)
    with pytest.warns(UserWarning, match="The run keeps 6"):
        trainer.train(resume_from_checkpoint=True)
    assert_alike(trainer, expected)

    trainer = make(sl.hf.Trainer, build(), arguments(tmp_path / "more", 3, max_steps=3), mesh=sl.Mesh(2), **data)
    trainer.train(tmp_path / "one/checkpoint-1")  # of transformers' own trainer
    assert_alike(trainer, expected)


@long
def test_the_best_model_is_loaded_at_the_end(tmp_path):
    args = EVALUATED | {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    data = {"train_dataset": texts(4), "eval_dataset": texts(4)}
    assert_alike(*both(tmp_path, build(), build(), 2, args, {"mesh": sl.Mesh(2)}, **data))
    assert [path.name for path in (tmp_path / "many").iterdir()] == ["checkpoint-2"]


@long
@pytest.mark.parametrize("bf16", [False, True])
def test_jitted_steps(bf16, tmp_path):
    args = {"gradient_accumulation_steps": 2, "bf16": bf16, "optim": "sgd", **EVALUATED}
    data = {"train_dataset": texts(8), "eval_dataset": texts(3)}
    trainer, expected = both(tmp_path, build(), sharded(build(), MESH), 2, args, {"jit": True}, **data)
    assert_alike(trainer, expected, 2e-2 if bf16 else 1e-4)
    assert 1 <= trainer.jitted.traces <= 1 + bf16 and trainer.model.forward is not trainer.jitted


@long
def test_a_new_head_and_an_optimizer_of_ones_own(tmp_path):
    def run(kind, model, rows, split=lambda optimizer: optimizer, resume=None):
        torch.manual_seed(1)
        model.lm_head = torch.nn.Linear(24, models.VOCABULARY, bias=False)
        optimizers = split(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)), None
        args = arguments(tmp_path / str(rows), rows, save_strategy="steps", save_steps=2)
        trainer = make(kind, model, args, train_dataset=texts(9), optimizers=optimizers)
        trainer.train(resume)
        return trainer

    expected = run(transformers.Trainer, build(), 4)
    for resume in (None, tmp_path / "2/checkpoint-2"):
        model = sl.shard_module(build(), sl.recipes.specs_for(build(), tensor="tp"), MESH)
        assert_alike(run(sl.hf.Trainer, model, 2, lambda own: sl.shard_optimizer(own, "dp"), resume), expected)


@long
def test_a_resumed_run_draws_the_same_dropout(tmp_path):
    def run(folder, resume):
        args = arguments(folder, 2, save_strategy="steps", save_steps=2)
        trainer = make(sl.hf.Trainer, sharded(models.build("gpt2", 0.2), MESH), args, train_dataset=texts(13))
        trainer.train(resume)
        return trainer

    whole = run(tmp_path / "a", None)
    assert_alike(run(tmp_path / "b", tmp_path / "a/checkpoint-2"), whole, 1e-6)


def test_what_cannot_work_is_refused(tmp_path):
    model, mesh = torch.nn.Linear(2, 2), sl.Mesh(2)
    for name, value in [("fsdp", True), ("deepspeed", "ds.json"), ("auto_find_batch_size", True), ("optim", "lomo")]:
        args = arguments(tmp_path, 1)
        setattr(args, name, value)
        with pytest.raises(sl.ShardingError, match=f"{name}="):
            sl.hf.Trainer(model, args, mesh=mesh)
    args = arguments(tmp_path, 1)
    with pytest.raises(sl.ShardingError, match="pass mesh="):
        sl.hf.Trainer(model, args)
    with pytest.raises(TypeError, match="jit=True"):
        sl.hf.Trainer(sl.jit(model), args, mesh=mesh)
    trainer = sl.hf.Trainer(model, args, mesh=mesh)
    with pytest.raises(sl.ShardingError, match="the mesh that the whole model is sharded on"):
        sl.hf.Trainer(model, args, mesh=sl.Mesh(3))
    for given in (True, tmp_path / "absent"):
        with pytest.raises(sl.ShardingError, match="no complete checkpoint"):
            trainer.train(given)
    assert (args.train_batch_size, trainer.args.train_batch_size) == (1, 2)
    for twin in (copy.deepcopy(trainer.args), pickle.loads(pickle.dumps(trainer.args))):
        assert type(twin) is type(args) and twin.train_batch_size == 1


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        yield Path(own), Path(transport_for(MESH).broadcast(MESH, "a folder", own))
        transport_for(MESH).all_equal(MESH, "the end of a folder", lambda: None)


def check_the_manuals_loops(folder):
    """On real ranks, accelerate and Lightning would wrap the model in DDP."""
    import accelerate
    import lightning

    with contextlib.chdir(folder):
        page = {}
        exec("\n".join(blocks("trainer.md", "python")), page)
        with pytest.raises(sl.ShardingError, match="evaluation_mode=True"):
            accelerate.Accelerator(cpu=True).prepare(page["make_model"]())
        with pytest.raises(sl.ShardingError, match="SingleDeviceStrategy"):
            lightning.Trainer(accelerator="cpu", devices=4, logger=False, max_epochs=1).fit(page["Regression"]())


def on_real_ranks():
    with shared_folder() as (own, folder):
        args = arguments(own, 4, max_steps=6, **EVALUATED)
        data = {"train_dataset": texts(9), "eval_dataset": texts(4)}
        expected = make(sl.hf.Trainer, build(), args, mesh=sl.Mesh(1, simulate=True), **data)
        expected.train()
        check_resuming(folder, MESH, sl.Mesh(4, "dp"), expected=expected)

        with pytest.raises(sl.ShardingError, match="differ in the training argument seed"):
            sl.hf.Trainer(build(), arguments(folder, 1, seed=sl.rank()), mesh=MESH)
        with pytest.raises(sl.ShardingError, match="whole dataset"):
            sl.hf.Trainer(build(), arguments(folder, 1), train_dataset=texts(9)[sl.rank() :: 4], mesh=MESH).train()
        with pytest.raises(sl.ShardingError, match=r"shardlang\.hf\.Trainer"):
            transformers.Trainer(sharded(build(), MESH), arguments(folder, 1), **data).train()
        check_the_manuals_loops(folder)
