"""The peak that `price` gives beside the measured one, for a small Llama as one rank of 8, and Llama-3 8B's price."""

import copy
import time

import torch
import transformers
from profiles import peak_bytes
from timing import DEVICE, one_rank_of

import shardlang as sl

RANKS, TOKENS = 8, 1024
FULLY_SHARDED = {"*": "S0..."}
SMALL = {"vocab_size": 8192, "hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 4}
LLAMA_3 = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}


def price(model, ids, **options):
    batch, rows = ({"input_ids": value, "labels": value} for value in (ids, "S0R"))
    return sl.price(model, (), sl.Mesh(RANKS), FULLY_SHARDED, kwargs=batch, inputs=rows, **options)


def measured(model, ids, compute_dtype, memory):
    """With the parameters, and Adam's two tensors for each."""
    model = sl.shard_module(copy.deepcopy(model), FULLY_SHARDED, sl.Mesh(RANKS), compute_dtype=compute_dtype)
    loss_of = sl.jit(lambda ids: model(input_ids=ids, labels=ids).loss, memory=memory)
    ids = sl.shard(ids, "S0R", sl.Mesh(RANKS))
    loss_of(ids).backward()
    model.zero_grad()
    return 3 * sum(p.local.nbytes for p in model.parameters()) + peak_bytes(lambda: loss_of(ids).backward())


def small_model():
    config = transformers.LlamaConfig(**SMALL, num_attention_heads=4, use_cache=False)
    with torch.device(DEVICE):
        model, ids = transformers.LlamaForCausalLM(config), torch.randint(config.vocab_size, (RANKS, TOKENS))
    for dtype in (None, torch.bfloat16):
        for memory in (None, int(0.75 * price(model, ids, compute_dtype=dtype).peak)):
            expected, found = (
                price(model, ids, compute_dtype=dtype, memory=memory).peak,
                measured(model, ids, dtype, memory),
            )
            figures = f"priced {expected / 2**20:5.1f} MiB, measured {found / 2**20:5.1f} MiB, {expected / found:.2f} x"
            print(f"  {dtype or torch.float32!s:15} {'3/4 of the memory' if memory else 'no budget':18} {figures}")


def llama_3():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_3, max_position_embeddings=8192))
        ids = torch.zeros(RANKS, 8192, dtype=torch.long)
    for memory in (None, "50GiB", "30GiB", "20GiB"):
        began = time.process_time()
        found = price(model, ids, compute_dtype=torch.bfloat16, memory=memory)
        figures = f"peak {found.peak / 2**30:.1f} GiB, compute {found.compute_seconds:.2f} s"
        figures += f", {max(found.received) / 2**30:.1f} GiB received, planned in {time.process_time() - began:.0f} s"
        print(f"  Llama-3 8B, {memory or 'no budget':10} {figures}", flush=True)


def main():
    with one_rank_of(RANKS):
        small_model()
    llama_3()
