"""Fine-tune an unedited GPT-2 over a (data, tensor) mesh, beside one process doing the same.

python examples/finetune_gpt2.py                        starts 4 local ranks
torchrun --nproc-per-node 4 examples/finetune_gpt2.py   joins torchrun's, or those of srun or mpirun

The model is built on the CPU and no device is named: each rank uses its GPU, if it has one.
"""

import argparse
import copy
import os
import time
from pydoc_data.topics import topics

import torch
import transformers

import shardlang as sl


def sharded(model, mesh):
    """Megatron's layout over mesh axis 1. All else is replicated."""
    head = model.config.n_embd // model.config.n_head  # 64
    specs = {
        "*attn.c_attn.weight": f"R(3*S1*{head})",  # matching heads of q, k and v
        "*attn.c_attn.bias": f"(3*S1*{head})",
        "*attn.c_proj.weight": f"(S1*{head})R",
        "*mlp.c_fc.weight": "RS1",
        "*mlp.c_fc.bias": "S1",
        "*mlp.c_proj.weight": "S1R",
        "*wte.weight": "S1R",  # 50,257 rows, tied to the head
    }
    return sl.shard_module(model, specs, mesh)


def batch_for(step, tokenizer, rows, length):
    """Passages of Python's reference manual, cut to unequal lengths and padded."""
    passages = [" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n")]
    passages = [passage for passage in passages if len(passage) > 200]
    ids, mask = torch.zeros(2, rows, length, dtype=torch.long)
    for row in range(rows):
        tokens = tokenizer(passages[(step * rows + row) % len(passages)]).input_ids[: length - row * 7 % (length // 2)]
        ids[row, : len(tokens)], mask[row, : len(tokens)] = torch.tensor(tokens), 1
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def train_step(model, optimizer, batch):
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), norm.item()


@torch.no_grad()
def evaluate(model, tokenizer, batch, place):
    """The loss on `batch`, and the greedy continuation of a prompt. `place` puts a tensor where the model wants it."""
    loss = model.eval()(**{name: place(x) for name, x in batch.items()}, use_cache=False).loss.item()
    prompt = tokenizer("A class definition", return_tensors="pt").to(model.device)
    ids = model.generate(**prompt, max_new_tokens=8, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return loss, tokenizer.decode(ids[0].tolist())


def train(options):
    mesh = sl.Mesh(options.mesh, names=("data", "tensor"))
    say = print if sl.rank() == 0 else lambda *args, **kwargs: None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    say(f"Loading {options.model} on {mesh}, {sl.device(mesh).type}", flush=True)

    dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], options.dropout)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    # Kernels from the hub read a tensor's memory directly, so they cannot take a sharded one.
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, use_kernels=False, **dropout).train()
    resuming = options.checkpoint is not None and os.path.exists(os.path.join(options.checkpoint, ".metadata"))
    # One process draws other dropout masks, so it is only a yardstick without them.
    twin = copy.deepcopy(model) if sl.rank() == 0 and not options.dropout and not resuming else None
    twin_optimizer = twin and torch.optim.AdamW(twin.parameters(), options.lr)

    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(sharded(model, mesh).parameters(), options.lr)
    state = {"model": model, "optimizer": optimizer, "random": torch.default_generator, "step": 0}
    if resuming:
        sl.load(state, options.checkpoint)
        say(f"Resuming after step {state['step']}", flush=True)
    run = sl.jit(model) if options.jit else model

    agree = True
    for step in range(state["step"] + 1, options.steps + 1):
        batch, began = batch_for(step, tokenizer, options.rows, options.length), time.perf_counter()
        with sl.record() as graph:
            loss, norm = train_step(run, optimizer, {name: sl.shard(x, "S0R", mesh) for name, x in batch.items()})
        line = f"step {step}/{options.steps}  loss {loss:.6f}  gradient norm {norm:.5f}"
        line += f"  sent {sum(graph.received) / 2**20:.1f} MiB  {time.perf_counter() - began:.1f} s"
        if twin:
            expected = train_step(twin, twin_optimizer, batch)
            agree &= all(abs(a - b) <= 1e-3 * abs(b) for a, b in zip((loss, norm), expected, strict=True))
            line += "  | one process: loss {:.6f}  gradient norm {:.5f}".format(*expected)
        if options.checkpoint:
            sl.save(state | {"step": step}, options.checkpoint)
        say(line, flush=True)
        if step == options.steps:
            say(f"\nThe last step, with {sum(node.fallback for node in graph.nodes)} gather fallbacks:\n{graph}")

    unseen = batch_for(0, tokenizer, options.rows, options.length)
    loss, text = evaluate(model, tokenizer, unseen, lambda x: sl.shard(x, "S0R", mesh))
    say(f"\nevaluation loss {loss:.6f}  {text!r}")
    if twin:
        expected = evaluate(twin, tokenizer, unseen, lambda x: x)
        say("one process:    {:.6f}  {!r}".format(*expected))
        if not agree or abs(loss - expected[0]) > 1e-3 * expected[0] or text != expected[1]:
            raise SystemExit("The text differs from one process's, or a loss or a gradient norm by more than 1e-3.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--mesh", default=(2, 2), type=lambda text: tuple(map(int, text.split("x"))), help="2x2")
    parser.add_argument("--steps", default=5, type=int)
    parser.add_argument("--rows", default=5, type=int)
    parser.add_argument("--length", default=48, type=int)
    parser.add_argument("--lr", default=5e-5, type=float)
    parser.add_argument("--dropout", default=0.0, type=float)
    parser.add_argument("--jit", action="store_true", help="plan the whole step, and run it without dispatch")
    parser.add_argument("--checkpoint", help="save here after each step, and resume from here")
    options = parser.parse_args()
    sl.rank()  # joins the job, if a launcher started this process
    if torch.distributed.is_initialized():
        train(options)
    else:
        sl.launch(train, options.mesh[0] * options.mesh[1], options)


if __name__ == "__main__":
    main()
