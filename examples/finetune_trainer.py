"""Fine-tune SmolLM2 on a text file through Trainer: start on 4 ranks, resume on 2, export, and generate.

    python examples/finetune_trainer.py --text book.txt --compare

The first half of the steps is fully sharded and tensor parallel, and the second only fully sharded. The export is
loaded by plain transformers. `--compare` then trains again in one plain process, and fails if the losses differ.
"""

import argparse
from pathlib import Path

import torch
import transformers

import shardlang as sl

DATA_PARALLEL = 2
TOLERANCE = 2e-3  # float32 sums in another order, through AdamW


def read_rows(options):
    """The text, as rows of equal length."""
    try:
        text = options.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {options.text} as UTF-8 text: {error}") from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(text, verbose=False).input_ids
    if len(ids) < options.length:
        raise SystemExit(f"{options.text} has {len(ids)} tokens, and a row takes {options.length}: lower --length")
    rows = [ids[start : start + options.length] for start in range(0, len(ids) - options.length + 1, options.length)]
    return tokenizer, [{"input_ids": row, "labels": row} for row in rows]


def arguments(options, rows_a_device, **others):
    transformers.logging.disable_progress_bar()
    return transformers.TrainingArguments(
        options.output / "checkpoints",
        max_steps=options.steps,
        per_device_train_batch_size=rows_a_device,
        learning_rate=options.lr,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        **others,
    )


class StopAndSave(transformers.TrainerCallback):
    """Ends the first job, as a scheduler's time limit would."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def train(options, rows, tensor_parallel, resume):
    mesh = sl.Mesh((DATA_PARALLEL, tensor_parallel), ("dp", "tp"))
    args = arguments(options, options.batch, use_cpu=sl.device(mesh).type == "cpu")
    model = sl.hf.from_pretrained(options.model, mesh, tensor="tp", fully_sharded="dp", dtype=torch.float32)
    trainer = sl.hf.Trainer(model, args, train_dataset=rows, mesh=mesh)
    halfway = options.steps // 2
    if resume:
        trainer.train(resume_from_checkpoint=options.output / "checkpoints" / f"checkpoint-{halfway}")
        trainer.save_model(options.output / "model")
    else:
        trainer.add_callback(StopAndSave(halfway))
        trainer.train()
    return losses_of(trainer)


def generate(folder, prompt, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=tokens, do_sample=False, use_cache=True)[0])


def compare(options, rows, losses):
    args = arguments(options, DATA_PARALLEL * options.batch, use_cpu=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    trainer = transformers.Trainer(model, args, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    pairs = list(zip(losses, losses_of(trainer), strict=True))
    for step, (loss, expected) in enumerate(pairs, 1):
        print(f"step {step}/{options.steps}  loss {loss:.5f}  | one process: {expected:.5f}")
    if not all(abs(loss - expected) <= TOLERANCE * expected for loss, expected in pairs):
        raise SystemExit("The losses differ. That is expected only if the model has dropout.")


def main(options):
    tokenizer, rows = read_rows(options)
    print(f"Training on 4 ranks, with {len(rows)} rows of {options.length} tokens", flush=True)
    sl.launch(train, 2 * DATA_PARALLEL, options, rows, 2, False)
    print("Resuming on 2 ranks", flush=True)
    losses = sl.launch(train, DATA_PARALLEL, options, rows, 1, True)[0]
    tokenizer.save_pretrained(options.output / "model")
    prompt = options.prompt or tokenizer.decode(rows[0]["input_ids"][:8])
    print(f"Plain transformers, from {options.output / 'model'}:")
    print(repr(generate(options.output / "model", prompt, options.tokens)))
    if options.compare:
        compare(options, rows, losses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", default=Path(__file__).parent.parent / "docs" / "specs.md", type=Path)
    parser.add_argument("--output", default=Path("finetuned"), type=Path, help="for the checkpoint and the export")
    parser.add_argument("--steps", default=8, type=int)
    parser.add_argument("--batch", default=2, type=int, help="rows for each data-parallel rank")
    parser.add_argument("--length", default=64, type=int, help="tokens in a row")
    parser.add_argument("--lr", default=1e-4, type=float)
    parser.add_argument("--prompt", help="by default, the start of the text")
    parser.add_argument("--tokens", default=24, type=int, help="to generate")
    parser.add_argument("--compare", action="store_true", help="train again in one plain process")
    parsed = parser.parse_args()
    if parsed.steps < 2 or parsed.length < 2 or parsed.batch < 1 or parsed.tokens < 1:
        parser.error("--steps and --length must be at least 2, and --batch and --tokens at least 1")
    if Path(parsed.model).resolve() == (parsed.output / "model").resolve():
        parser.error("the export would replace --model: choose another --output")
    main(parsed)
