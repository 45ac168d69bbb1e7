"""What local compute costs, by a roofline; and measuring a real job's links and devices."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Link, Mesh
from shardlang.runtime.distributed import Distributed
from shardlang.runtime.job import device as device_of
from shardlang.runtime.job import transport_for
from shardlang.tensor.factories import zeros
from shardlang.tensor.task import Task

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


def neutral_name(op: Any) -> str:
    """An op's name on any device: `attention` for all its kernels, and no overload."""
    name = str(op).removeprefix("aten.")
    if "_attention" in name:
        return "attention_backward" if "backward" in name else "attention"
    return name.partition(".")[0].replace("cudnn_", "native_") if str(op).startswith("aten.") else name


class Work(NamedTuple):
    """What the fullest rank does for one task."""

    flops: float
    traffic: int  # the bytes that it reads and writes

    @staticmethod
    def of(task: Task, layouts: Sequence[Layout]) -> Work:
        """`layouts` are those of the operands, and then of the results."""
        name = neutral_name(task.name)
        if task.offsets is not None or "empty" in name:
            return Work(0, 0)
        flops, shape = 0.0, lambda i: layouts[i].local_shape(0)
        if name in PRODUCTS:
            flops = 2 * math.prod(shape(-1)) * shape(-3)[-1]
        elif name.startswith("attention"):
            query = name != "attention"
            flops = (10 if query else 4) * math.prod(shape(query)) * shape(query + 1)[-2]
        elif name.startswith("convolution"):
            backward = name != "convolution"
            flops = (
                (4 if backward else 2) * math.prod(shape(0 if backward else -1)) * math.prod(shape(1 + backward)[1:])
            )
        partly_read = name in ("embedding", "index", "index_select", "gather", "nll_loss_forward")
        return Work(flops, sum(layout.nbytes for layout in layouts[partly_read:]))


@attrs.frozen
class Hardware:
    """One device, and what its optimizer keeps. The links between devices belong to the `Mesh`."""

    flops: float = 100e12  # a second
    bandwidth: float = 2e12  # bytes a second, of its memory
    optimizer_states: float = 2  # tensors as large as each trained parameter: Adam has 2

    def __attrs_post_init__(self) -> None:
        if not (self.flops > 0 and self.bandwidth > 0 and self.optimizer_states >= 0):
            raise ShardingError(f"{self} needs flops and a bandwidth above 0, and 0 or more optimizer states")

    def seconds(self, work: Work) -> float:
        return max(work.flops / self.flops, work.traffic / self.bandwidth)

    def update_seconds(self, nbytes: int) -> float:
        """An optimizer step reads the gradient, and reads and writes the parameter and each state."""
        return nbytes * (3 + 2 * self.optimizer_states) / self.bandwidth


def measure(mesh: Mesh) -> tuple[Mesh, Hardware]:
    """Time the links and the device of a real job. Every rank calls it, and all get the slowest rank's figures."""
    transport, device = transport_for(mesh), device_of(mesh)
    if not isinstance(transport, Distributed):
        raise ShardingError(f"{mesh} is simulated, so it has no links to measure: run under torchrun or launch")
    square, row = (
        torch.ones((4096 if device.type == "cuda" else 512,) * 2, device=device),
        torch.ones(1 << 23, device=device),
    )
    jobs: list[Callable[[], Any]] = [lambda: square @ square, row.neg_]
    for axis, size in enumerate(mesh.shape):
        for count in (1, 1 << 20):
            x = zeros((count * size,), f"S{{{axis}}}", mesh)
            jobs.append(x.full)
    times = [_time(job, device) for job in jobs]
    rows = transport.share(mesh, "measure", lambda: times)
    product, sweep, *gathers = map(max, zip(*rows, strict=True))
    links = [
        Link(small, max(size - 1, 1) * (4 << 20) / max(large - small, large / 2))
        for size, small, large in zip(mesh.shape, gathers[::2], gathers[1::2], strict=True)
    ]
    return mesh.with_links(links), Hardware(2 * len(square) ** 3 / product, 2 * row.nbytes / sweep)


def _time(job: Callable[[], Any], device: torch.device) -> float:
    stamps = []
    for _ in range(12):
        job()
        torch.get_device_module(device).synchronize()
        stamps.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(stamps))
