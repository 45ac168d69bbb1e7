"""A training step of an unedited Llama whose tokens are split along the sequence, with attention's bytes.

With --price, it prices Llama-3 8B at a million tokens instead. That needs no GPU, and about a minute for 64 ranks.
"""

import argparse
import copy

import torch
import transformers

import shardlang as sl

RANKS, LENGTH, HEAD_SIZE, WINDOW = 4, 512, 32, 16


def step(title, kind, heads, groups, by_hand, run=lambda model: model):
    """`by_hand` counts vectors of one head, forward and backward."""
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=99,
        hidden_size=heads * HEAD_SIZE,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        sliding_window=WINDOW,  # which only Mistral reads
        use_cache=False,
    )
    plain, mesh = transformers.AutoModelForCausalLM.from_config(config), sl.Mesh(RANKS)
    model, ids = sl.shard_module(copy.deepcopy(plain), {}, mesh), torch.randint(99, (1, LENGTH))
    split = sl.shard(ids, "RS0", mesh)
    with sl.record() as graph:
        loss = run(model)(split, labels=split).loss
        loss.backward()
    torch.testing.assert_close(loss.item(), plain(ids, labels=ids).loss.item(), rtol=1e-4, atol=0)
    plans = [plan for node in graph.nodes if "attention" in node.op for plan in node.plans]
    received = max(map(sum, zip(*(plan.received for plan in plans), strict=True)))
    print(f"{title:<44}{received:>10,}{by_hand * HEAD_SIZE * 4:>10,}")


def steps():
    own, others = LENGTH // RANKS, LENGTH - LENGTH // RANKS
    print(f"{f'Attention over {LENGTH} tokens on {RANKS} ranks':<44}{'bytes':>10}{'by hand':>10}")
    # The query, the key, the value and the result change ranks, and then their gradients.
    step("8 heads: the sequence is traded for heads", "llama", 8, 8, 2 * 4 * 8 * own * (RANKS - 1) // RANKS)
    # The others' keys and values arrive in both passes, and their gradients go back.
    step("6 heads in 3 groups: a balanced ring", "llama", 6, 3, 3 * 2 * 3 * others)
    step(f"a window of {WINDOW}, under jit: only its keys", "mistral", 6, 3, 3 * 2 * 3 * (WINDOW - 1), sl.jit)


def price(ranks, length=1 << 20):
    config = transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.zeros(1, length, dtype=torch.long)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    batch, inputs = {"input_ids": ids, "labels": ids, "use_cache": False}, {"input_ids": "RS0", "labels": "RS0"}
    found = sl.price(model, (), sl.Mesh(ranks), {"*": "S0..."}, kwargs=batch, inputs=inputs, fully_sharded=0)
    print(
        f"Llama-3 8B, {length:,} tokens, {ranks} ranks: a peak of {found.peak / 2**30:.1f} GiB, "
        f"{max(found.received) / 2**30:.0f} GiB received, {found.compute_seconds:.0f} s of arithmetic"
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--price", type=int, nargs="+", metavar="RANKS", help="such as 16 64")
if counts := parser.parse_args().price:
    for count in counts:
        price(count)
else:
    steps()
