"""Fine-tune SmolLM2 over 2 tensor-parallel ranks, then generate with a sharded KV cache.

Its 9 query heads are in 3 groups, which 2 ranks cannot share evenly: one takes 6 heads and the other 3.
"""

import argparse
import copy
import os

import torch
import transformers

import shardlang as sl

LESSON = [
    {"role": "user", "content": "What does the spec S0R mean?"},
    {"role": "assistant", "content": "The rows are split over mesh axis 0, and the columns are whole."},
]


def tune(model, ids, steps):
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    for _ in range(steps):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def run(options):
    mesh = sl.Mesh(2, names="tp")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_kernels=False).to(
        sl.device(mesh)
    )
    twin = copy.deepcopy(model) if sl.rank() == 0 else None
    sl.shard_module(model, sl.recipes.llama(model.config, tensor="tp"), mesh)

    def encode(messages, **extra):
        return tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True, **extra).to(model.device)

    ids = encode(LESSON).input_ids
    expected = twin and tune(twin, ids, options.steps)
    for step, loss in enumerate(tune(model, ids, options.steps), 1):
        if twin:
            print(f"step {step}/{options.steps}  loss {loss:.5f}  | one process: {next(expected):.5f}", flush=True)

    prompt = encode(LESSON[:1], add_generation_prompt=True)
    settings = {"max_new_tokens": options.tokens, "do_sample": False, "return_dict_in_generate": True}
    output = model.eval().generate(**prompt, **settings)
    text = tokenizer.decode(output.sequences[0, prompt.input_ids.shape[1] :].tolist())
    if twin:
        plain = twin.eval().generate(**prompt, **settings).sequences[0, prompt.input_ids.shape[1] :]
        keys = output.past_key_values.layers[0].keys
        print(f'The cached keys {tuple(keys.shape)} are "{keys.spec}", of which rank 0 has {tuple(keys.local.shape)}')
        print(f"2 ranks:     {text!r}\none process: {tokenizer.decode(plain)!r}")
        if text != tokenizer.decode(plain):
            raise SystemExit("The texts differ.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", default=4, type=int)
    parser.add_argument("--tokens", default=24, type=int)
    if "RANK" in os.environ:
        run(parser.parse_args())
    else:
        sl.launch(run, 2, parser.parse_args())
