"""Planning a step of MLP blocks with ten times the layers, the width or the ranks. Each is in a fresh process."""

import time
import tracemalloc

import torch
from timing import launch
from torch import nn

import shardlang as sl


def plan(layers, width, shape, traced):
    with torch.device("meta"):
        blocks = (
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(layers)
        )
        model, x = nn.Sequential(*blocks), torch.empty(64000, width)
    specs = {"*.0.weight": "S1S0", "*.0.bias": "S1", "*.2.weight": "S0S1"}
    sl.price(nn.Sequential(nn.Linear(2, 2), nn.GELU()), torch.ones(2, 2), sl.Mesh(1), {})  # torch's own lazy imports
    tracemalloc.start() if traced else None
    began = time.perf_counter()
    sl.price(model, x, sl.Mesh(shape, simulate=True), specs, inputs={0: "S0R"})
    return tracemalloc.get_traced_memory()[1] if traced else time.perf_counter() - began


def reshard():
    began = time.perf_counter()
    assert sl.plan_reshard((1000, 999, 1001), "S0S1S2", "S2S0S1", sl.Mesh((8, 8, 8))).received
    return time.perf_counter() - began


def main():
    cases = {
        "base": (12, 512, (8, 8)),
        "layers": (120, 512, (8, 8)),
        "width": (12, 5120, (8, 8)),
        "ranks": (12, 512, (80, 8)),
    }
    found = {name: [launch(plan, 1, *case, traced) for traced in (False, True)] for name, case in cases.items()}
    for name, (seconds, size) in found.items():
        print(
            f"  {name:8} {seconds:6.2f} s {seconds / found['base'][0]:5.1f} x"
            f"   {size / 2**20:6.1f} MiB {size / found['base'][1]:5.1f} x"
        )
    print(f"  an uneven 3-D reshard on 8x8x8 ranks is planned in {launch(reshard, 1) * 1e3:.0f} ms")
