"""A training step of 8 MLP blocks of width 512 with AdamW, on 2 ranks with 1,024 rows each."""

import os
from pathlib import Path

import torch
from timing import DEVICE, launch, mlp_blocks, race, report, status, trainer
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardlang as sl

WIDTH, BLOCKS, ROWS = 512, 8, 1024
FULLY_SHARDED = {"*": "S0..."}


def contender(name, specs, rows=ROWS):
    """What runs the model, its parameters, and its batch."""
    mesh, model = sl.Mesh(2), mlp_blocks(BLOCKS, WIDTH)
    x = sl.randn((2 * rows, WIDTH), "S0R", mesh)
    if name == "FSDP2":
        for module in (*model, model):
            fully_shard(module, mesh=sl.to_device_mesh(mesh))
    if name in ("DDP", "FSDP2"):
        return DistributedDataParallel(model) if name == "DDP" else model, model.parameters(), x.local
    sl.shard_module(model, specs, mesh)
    return sl.jit(model) if name == "jit" else model, model.parameters(), x


def times(names, specs):
    return race({name: trainer(*contender(name, specs)) for name in names}, 9)


def memory(name, rows):
    """A step's peak, with the parameters and Adam's state; what forward keeps; and the bytes that a rank receives."""
    run, parameters, x = contender(name, FULLY_SHARDED, rows)
    step = trainer(run, parameters, x)
    step(), step()
    state = 3 * sum(p.nbytes for p in mlp_blocks(BLOCKS, WIDTH).parameters()) // 2
    before = start_counting()
    step()
    peak = highest() - before + state
    before, loss = start_counting(), run(x).square().mean()
    kept = start_counting() - before
    loss.backward()
    with sl.record() as graph:
        step()
    return peak, kept, max(graph.received, default=0)


def start_counting():
    """The memory in use now, from which `highest` counts."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def highest():
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else status("VmHWM")


def main():
    for peer, specs in [("DDP", {}), ("FSDP2", FULLY_SHARDED)]:
        report(launch(times, 2, [peer, "eager", "jit"], specs), peer)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the resident set
    for rows in (ROWS // 16, ROWS, 4 * ROWS):
        print(f"  memory, fully sharded, with {rows:,} rows a rank")
        found = {name: launch(memory, 2, name, rows) for name in ("FSDP2", "eager", "jit")}
        for name, (peak, kept, received) in found.items() if all(found.values()) else ():
            figures = f"peak {peak >> 20} MiB, {peak / found['FSDP2'][0]:.2f} x FSDP2; forward keeps {kept >> 20} MiB"
            print(f"  {name:8} {figures}" + f"; {received >> 20} MiB received" * bool(received))
    del os.environ["MALLOC_MMAP_THRESHOLD_"]
