"""Find the specs for Llama-3 on many GPUs, from its configuration alone. It needs no GPU and little memory."""

import argparse
import time

import torch
import transformers

import shardlang as sl

SIZES = {  # width, MLP width, layers and heads; the mesh; the rows of a batch
    "8b": ((4096, 14336, 32, 32), (8, 8), 64),
    "70b": ((8192, 28672, 80, 64), (64, 8), 512),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("size", nargs="?", default="8b", choices=SIZES, type=str.lower)
parser.add_argument("--mesh", help="another shape for as many ranks, such as 2x4x4x2")
parser.add_argument("--save", help="a file for the solution, or a .html file for its report")
options = parser.parse_args()
sizes, shape, rows = SIZES[options.size]
mesh = sl.Mesh(tuple(map(int, options.mesh.lower().split("x")))) if options.mesh else sl.Mesh(shape, ("dp", "tp"))

names = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
config = transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=8, **dict(zip(names, sizes, strict=True)))
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.zeros(rows, 2048, dtype=torch.long)

began = time.perf_counter()
batch = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
solution = sl.auto_shard(model, (), mesh, kwargs=batch, memory="80GiB", progress=True)
print(f"{solution}\nSolved in {time.perf_counter() - began:.1f} s, tracing included.")
if options.save:
    solution.save(options.save)
