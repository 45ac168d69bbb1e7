"""Interleaved timing, and the small models that several benchmarks share."""

import contextlib
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardlang as sl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUICK, PROFILE = (bool(os.environ.get(f"BENCHMARK_{name}")) for name in ("QUICK", "PROFILE"))


def launch(fn, ranks, *args):
    """Rank 0's result; None if there are too few GPUs."""
    if DEVICE == "cuda" and torch.cuda.device_count() < ranks:
        return print(f"  skipped: it needs {ranks} GPUs")
    return sl.launch(fn, ranks, *args, timeout=1800)[0]


@contextlib.contextmanager
def one_rank_of(size):
    """This process is rank 0 on PyTorch's fake process group: it does a rank's work, and the network takes no time.

    Values are then meaningless, and may be denormal, which a CPU is slow to compute with. So those are flushed.
    """
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        dist.destroy_process_group()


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


def mlp_blocks(count, width, norm=False):
    def block():
        layers = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
        return nn.Sequential(nn.LayerNorm(width), *layers) if norm else nn.Sequential(*layers)

    torch.manual_seed(0)
    return nn.Sequential(*(block() for _ in range(count))).to(DEVICE)


def trainer(run, parameters, x, optimizer=torch.optim.AdamW):
    optimizer = optimizer(parameters, 1e-4, foreach=True)

    def step():
        run(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
