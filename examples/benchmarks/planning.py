"""What it costs to meet something new: an op on a mesh of many axes, a sequence length, or Llama-3 8B on 4 axes."""

import itertools
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from timing import DEVICE, launch, race, report

import shardlang as sl

CLASHES = [((8, 8, 4, 4), "S01S2", "S3S12"), ((4, 4, 4, 4, 8), "S04S21", "S3S012")]


def first_product(shape, left, right):
    mesh = sl.Mesh(shape, simulate=True)
    sl.propagate(torch.mm, *[sl.Layout((2, 2), "RR", sl.Mesh(1))] * 2)  # torch's own lazy imports
    began = time.perf_counter()
    sl.propagate(torch.mm, sl.Layout((65536, 4096), left, mesh), sl.Layout((4096, 14336), right, mesh))
    return time.perf_counter() - began


def lengths(kind, width, layers):
    """Eager training steps on 2x2 simulated ranks, with a length that was seen before and with one that was not."""
    sizes = {"hidden_size": width, "num_attention_heads": 4, "num_hidden_layers": layers, "vocab_size": 256}
    config = transformers.AutoConfig.for_model(kind, **sizes, **{} if kind == "gpt2" else {"intermediate_size": width})
    mesh, model = sl.Mesh((2, 2), simulate=True), transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)
    sl.shard_module(model.eval(), sl.recipes.specs_for(config, tensor=1, fully_sharded=0), mesh)

    def step(lengths):
        ids = sl.shard(torch.randint(256, (4, next(lengths)), device=DEVICE), "S0R", mesh)
        model(ids, labels=ids).loss.backward()

    seen, new = itertools.repeat(40), itertools.count(33, 2)
    return race({"warm": lambda: step(seen), "a new length": lambda: step(new)}, 7)


def main():
    for case in CLASHES:
        print(f"  a first product on a mesh {case[0]} is planned in {launch(first_product, 1, *case) * 1e3:.0f} ms")
    for case in itertools.product(["gpt2", "llama"], [64], [2, 8]):
        print("  {}, of width {} with {} layers".format(*case))
        report(launch(lengths, 1, *case), "warm")
    example = [sys.executable, Path(__file__).parent.parent / "auto_shard_llama.py", "8b", "--mesh", "2x4x4x2"]
    print(" ", subprocess.run(example, capture_output=True, text=True, check=True).stdout.splitlines()[-1])
