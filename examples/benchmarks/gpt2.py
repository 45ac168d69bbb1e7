"""A training step of distilgpt2 with AdamW, on 4 rows of 64 tokens."""

import megatron
import torch
import transformers
from timing import DEVICE, launch, race, report

import shardlang as sl

RACES = [((2, 2), "DTensor"), ((1, 2), "Megatron")]


def pretrained():
    transformers.logging.disable_progress_bar()
    return (
        transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_kernels=False).to(DEVICE).eval()
    )


def ours(model, mesh, wrap):
    run = wrap(sl.shard_module(model, sl.recipes.gpt2(model.config, "tp"), mesh))

    def step(ids):
        ids = sl.shard(ids, "S0R", mesh)
        (loss := run(ids, labels=ids, use_cache=False).loss).backward()
        return loss

    return step


def contenders(shape, peer, losses):
    mesh = sl.Mesh(shape, ("dp", "tp"))
    ids = torch.randint(50257, (4, 64), generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def contender(name, prepare):
        run = prepare(model := pretrained())
        kinds = dict.fromkeys(map(type, model.parameters()))
        optimizer = torch.optim.AdamW(
            [{"params": [p for p in model.parameters() if type(p) is k]} for k in kinds], 1e-5, fused=True
        )

        def step():
            losses.setdefault(name, []).append(run(ids).item())
            optimizer.step()
            optimizer.zero_grad()

        return step

    prepares = {
        peer: megatron.by_hand
        if shape[0] == 1
        else lambda model: megatron.with_dtensor(model, sl.to_device_mesh(mesh)),
        "eager": lambda model: ours(model, mesh, lambda model: model),
        "jit": lambda model: ours(model, mesh, sl.jit),
    }
    return {name: contender(name, prepare) for name, prepare in prepares.items()}


def measure(shape, peer):
    times = race(contenders(shape, peer, losses := {}), 15)
    torch.testing.assert_close([losses["eager"], losses["jit"]], [losses[peer]] * 2, rtol=1e-3, atol=0)
    return times


def main():
    for shape, peer in RACES:
        print(f"  on {shape[0]}x{shape[1]} ranks")
        report(launch(measure, shape[0] * shape[1], shape, peer), peer)
