"""Fine-tune DistilGPT2 on 2 pipeline stages of 2 tensor-parallel ranks, under each schedule, beside one process.

Its embedding and its head are one tied weight, which the first and the last stage both use.
"""

import argparse
import os

import torch
import transformers

import shardlang as sl

TEXTS = [
    "A pipeline gives each slice of the mesh a few of the model's layers.",
    "Micro-batches follow one another through the stages.",
    "The loss is that of the whole batch.",
    "A tied weight lives on two stages, and its gradient is their sum.",
]


def tune(model, forward_and_backward, batch, steps):
    """Each step's loss and gradient norm."""
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    for _ in range(steps):
        loss = forward_and_backward(**batch)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), norm.item()


def in_one_process(name, batch, steps, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)

    def forward_and_backward(**batch):
        loss = model(**batch).loss
        loss.backward()
        return loss

    return list(tune(model, forward_and_backward, batch, steps))


def run(options):
    mesh = sl.Mesh((2, 2), ("pp", "tp"))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt").to(sl.device(mesh)))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    expected = in_one_process(options.model, batch, options.steps, sl.device(mesh)) if sl.rank() == 0 else None
    for schedule in options.schedules:
        model = sl.hf.from_pretrained(options.model, mesh, tensor="tp")  # in eval mode, so dropout is off
        step = sl.pipeline(model, None, mesh, axis="pp", microbatches=4, schedule=schedule)
        found = list(tune(model, step, batch, options.steps))
        if expected:
            print(step)
            for number, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
                figures = "loss {:.5f}  norm {:.4f}  | one process: {:.5f}  {:.4f}".format(*ours, *theirs)
                print(f"step {number}/{options.steps}  {figures}", flush=True)
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    if options.output:
        sl.hf.save_pretrained(model, options.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", default=3, type=int)
    parser.add_argument("--schedules", nargs="+", default=["gpipe", "1f1b", "interleaved", "zero-bubble"])
    parser.add_argument("--output", help="a folder to save the tuned model to")
    if "RANK" in os.environ:
        run(parser.parse_args())
    else:
        sl.launch(run, 4, parser.parse_args())
