"""Resident memory over 2,000 steps on 2 ranks, with dropout, a changing learning rate and 8 batch sizes."""

import torch
from timing import launch, mlp_blocks, status
from torch import nn

import shardlang as sl


def measure(wrap):
    mesh, model, sizes = sl.Mesh(2), nn.Sequential(*mlp_blocks(2, 32), nn.Dropout(0.1)), []
    run = wrap(sl.shard_module(model, {"*.0.weight": "S0R", "*.2.weight": "RS0"}, mesh))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, 2001):
        optimizer.param_groups[0]["lr"] = 1e-3 / step
        run(sl.ones((8 + step % 8, 32), "S0R", mesh)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        sizes += [status("VmRSS")] * (step % 500 == 0)
    return sizes


def main():
    for name, wrap in [("eager", lambda model: model), ("jit", sl.jit)]:
        if sizes := launch(measure, 2, wrap):
            print(f"  {name:6} MiB at each 500th step: {', '.join(f'{size / 2**20:.1f}' for size in sizes)}")
