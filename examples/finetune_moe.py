"""Fine-tunes a small, randomly initialised Mixtral with its experts dealt out over the data axis.

Each step is compared with one device's, and the bytes of its experts with a count by hand.
It simulates 4 ranks. Under torchrun it uses the job's.
"""

import copy
import os

import torch
import transformers

import shardlang as sl

RANKS, EXPERTS, CHOSEN, HIDDEN = int(os.environ.get("WORLD_SIZE", 4)), 8, 2, 64
ROWS, LENGTH, STEPS = 2 * RANKS, 32, 5


def by_hand(router_logits):
    """The bytes into each rank. A row crosses there and back, and its gradient does too."""
    received = torch.zeros(RANKS, dtype=torch.long)
    home = torch.arange(ROWS * LENGTH) // (ROWS * LENGTH // RANKS)
    for logits in router_logits:
        owner = logits.topk(CHOSEN).indices // -(-EXPERTS // RANKS)
        source = home.unsqueeze(1).expand_as(owner)
        crosses = owner != source
        received += owner[crosses].bincount(minlength=RANKS) + source[crosses].bincount(minlength=RANKS)
    return (2 * received * HIDDEN * 4).tolist()


def step(model, optimizer, ids):
    output = model(ids, labels=ids, output_router_logits=True, use_cache=False)
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return output


def main():
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=128,
        hidden_size=HIDDEN,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        router_aux_loss_coef=0.02,
    )
    mesh, plain = sl.Mesh(RANKS, "dp", device="cpu"), transformers.MixtralForCausalLM(config)
    specs = sl.recipes.specs_for(config, fully_sharded="dp", experts="dp")
    model = sl.shard_module(copy.deepcopy(plain), specs, mesh)
    optimizer, plain_optimizer = (torch.optim.AdamW(m.parameters(), lr=3e-3) for m in (model, plain))

    for number in range(1, STEPS + 1):
        ids = (torch.randint(128, (ROWS, 1)) + torch.arange(LENGTH)) % 128  # it learns to count
        expected = step(plain, plain_optimizer, ids)
        with sl.record() as graph:
            found = step(model, optimizer, sl.shard(ids, "S{dp}R", mesh))
        loss = found.loss.item()
        assert abs(loss - expected.loss.item()) < 1e-3
        plans = [plan for node in graph.nodes if node.op.startswith("experts") for plan in node.plans]
        received = max(sum(plan.received[rank] for plan in plans) for rank in range(RANKS))
        if os.environ.get("RANK", "0") == "0":
            print(
                f"step {number}/{STEPS}  loss {loss:.4f} | one device {expected.loss.item():.4f} | experts: "
                f"{received:,} bytes into the busiest rank, {max(by_hand(expected.router_logits)):,} by hand"
            )


if __name__ == "__main__":
    main()
