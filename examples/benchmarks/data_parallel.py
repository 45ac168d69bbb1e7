"""A training step of 8 MLP blocks of width 512 with AdamW, on 2 ranks with 1,024 rows each."""

import os
from pathlib import Path

import torch
from timing import DEVICE, launch, mlp_blocks, race, report, status, trainer
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardlang as sl


def contender(name, specs):
    mesh, model = sl.Mesh(2), mlp_blocks(8, 512)
    x = sl.randn((2048, 512), "S0R", mesh)
    if name == "FSDP2":
        for module in (*model, model):
            fully_shard(module, mesh=sl.to_device_mesh(mesh))
    if name in ("DDP", "FSDP2"):
        return trainer(DistributedDataParallel(model) if name == "DDP" else model, model.parameters(), x.local)
    sl.shard_module(model, specs, mesh)
    return trainer(sl.jit(model) if name == "jit" else model, model.parameters(), x)


def peak(name, specs):
    """The most that a step allocates above what is there between steps, plus the parameters and Adam's state."""
    step = contender(name, specs)
    step(), step()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    step()
    return status("VmHWM") - before + 3 * sum(p.nbytes for p in mlp_blocks(8, 512).parameters()) // 2


def main():
    for peer, specs in [("DDP", {}), ("FSDP2", {"*": "S0..."})]:
        names = [peer, "eager", "jit"]
        report(launch(lambda names, specs: race({n: contender(n, specs) for n in names}, 9), 2, names, specs), peer)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the resident set
    peaks = {name: launch(peak, 2, name, specs) for name in names}
    del os.environ["MALLOC_MMAP_THRESHOLD_"]
    for name, size in peaks.items() if all(peaks.values()) else ():
        print(f"  {name + ', peak memory':34} {size / 2**20:10.0f} MiB {size / peaks['FSDP2']:5.2f} x FSDP2")
