"""`measure`: timing a real job's links and devices."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Link, Mesh
from shardlang.rules.costs import Hardware
from shardlang.runtime.distributed import Distributed
from shardlang.runtime.job import device as device_of
from shardlang.runtime.job import transport_for
from shardlang.tensor.factories import zeros


def measure(mesh: Mesh) -> tuple[Mesh, Hardware]:
    """Time the links and the device of a real job. Every rank calls it, and all get the slowest rank's figures."""
    transport, device = transport_for(mesh), device_of(mesh)
    if not isinstance(transport, Distributed):
        raise ShardingError(f"{mesh} is simulated, so it has no links to measure: run under torchrun or launch")
    square = torch.ones((512 if device.type == "cpu" else 4096,) * 2, device=device)
    row = torch.ones(1 << 23, device=device)
    jobs: list[Callable[[], Any]] = [lambda: square @ square, row.neg_]
    for axis, size in enumerate(mesh.shape):
        for count in (1, 1 << 20):
            x = zeros((count * size,), f"S{{{axis}}}", mesh)
            jobs.append(x.full)
    times = [_time(job, device) for job in jobs]
    product, sweep, *gathers = transport.reduce(mesh, "measure", times, lambda a, b: list(map(max, a, b)))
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
