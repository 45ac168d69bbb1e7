"""Greedy decoding with a static cache by a tensor-parallel Llama in bf16, as one rank of 8 on the fake process group.

The time is that of all of `generate`, with its short prompt. Only the last contender is compiled.
"""

import functools

import torch
from llama import RANKS, WIDTH, llama, with_dtensor
from profiles import print_functions, print_kernels
from timing import DEVICE, PROFILE, QUICK, one_rank_of, race
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel

import shardlang as sl

# One token is little work, so the CPU's model is only narrower than Llama-3 8B, with a vocabulary to match.
LAYERS, VOCABULARY = 2 if QUICK else 32, 128256 * WIDTH // 4096
PROMPT, NEW = 16, 8 if QUICK else 128 if DEVICE == "cuda" else 32


def ours(jitted, **options):
    model = llama(torch.bfloat16, LAYERS, VOCABULARY)
    sl.shard_module(model, sl.recipes.specs_for(model.config, tensor=0), sl.Mesh(RANKS))
    if jitted:
        model.forward = sl.jit(model.forward, **options)
    return model


def generate(model, prompt, new=NEW):
    options = {"cache_implementation": "static", "disable_compile": True, "do_sample": False}
    # With no token to end on, every contender makes as many.
    text = model.generate(
        prompt, max_new_tokens=new, max_cache_len=PROMPT + NEW, eos_token_id=None, pad_token_id=0, **options
    )
    assert text.shape == (1, PROMPT + new)


def main():
    print(f"  width {WIDTH:,}, {LAYERS} layers, vocabulary {VOCABULARY:,}, {NEW} tokens after {PROMPT}")
    with one_rank_of(RANKS):
        models = {
            "DTensor": with_dtensor(
                llama(torch.bfloat16, LAYERS, VOCABULARY), ColwiseParallel(output_layouts=Replicate())
            )
        }
        models |= {"eager": ours(jitted=False), "jit": ours(jitted=True)}
        models["compiled"] = ours(jitted=True, compile=True, cuda_graph=True)
        prompt = torch.randint(1, VOCABULARY, (1, PROMPT), device=DEVICE)
        runs = {name: functools.partial(generate, model.eval(), prompt) for name, model in models.items()}
        times = race(runs, 3 if QUICK else 7)
        for name, seconds in times.items():
            speed = f"{NEW / seconds:8.1f} tokens/s {times['DTensor'] / seconds:5.2f} x DTensor's"
            print(f"  {name:10} {speed}", flush=True)
        if PROFILE:
            short = {name: functools.partial(generate, model, prompt, 4) for name, model in models.items()}
            print_kernels(short, rounds=1)
            print_functions(short, 1)
