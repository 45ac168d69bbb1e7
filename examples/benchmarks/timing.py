"""Interleaved timing, and the small models that several benchmarks share."""

import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardlang as sl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def launch(fn, ranks, *args):
    """Rank 0's result; None if there are too few GPUs."""
    if DEVICE == "cuda" and torch.cuda.device_count() < ranks:
        return print(f"  skipped: it needs {ranks} GPUs")
    return sl.launch(fn, ranks, *args, timeout=1800)[0]


def settle():
    torch.get_device_module(DEVICE).synchronize()
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.barrier()


def race(contenders, rounds, repeats=1):
    """The median seconds of each function. They take turns, in an order that rotates, after two untimed rounds."""
    names, times = list(contenders), {name: [] for name in contenders}
    for turn in range(2 + max(1, round(rounds * float(os.environ.get("BENCHMARK_ROUNDS", 1))))):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            settle()
            began = time.perf_counter()
            for _ in range(repeats):
                contenders[name]()
            settle()
            times[name].append((time.perf_counter() - began) / repeats)
    return {name: statistics.median(seconds[2:]) for name, seconds in times.items()}


def report(times, peer):
    for name, seconds in (times or {}).items():
        print(f"  {name:34} {seconds * 1e3:10.2f} ms  {seconds / times[peer]:5.2f} x {peer}", flush=True)


def status(field):
    """A figure of this process's memory on Linux, in bytes."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def mlp_blocks(count, width):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(count))
    return nn.Sequential(*blocks).to(DEVICE)


def trainer(run, parameters, x, optimizer=torch.optim.AdamW):
    optimizer = optimizer(parameters, 1e-4, foreach=True)

    def step():
        run(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
