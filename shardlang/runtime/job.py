"""Which transport a mesh runs on, and joining the job that `torchrun` started."""

from __future__ import annotations

import atexit
import datetime
import functools
import os
from typing import Any

import torch
import torch.distributed as dist

from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.runtime import settings
from shardlang.runtime.distributed import Distributed
from shardlang.runtime.transport import SIMULATED, Transport


def transport_for(mesh: Mesh) -> Transport:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a Mesh, such as Mesh((2, 4)), not {type(mesh).__name__}")
    if mesh.simulate:
        return SIMULATED
    if not join():
        if mesh.simulate is False:
            raise ShardingError(
                f"{mesh} has simulate=False, but this process is not in a torch.distributed job.\n"
                f"  Start it with torchrun --nproc-per-node {mesh.size}, or with shardlang.launch."
            )
        return SIMULATED
    job = _distributed(dist.group.WORLD)
    if max(mesh.ranks) >= job.size or (mesh.size != job.size and not mesh.ranks_given):
        raise ShardingError(
            f"{mesh!r} has {mesh.size} ranks, numbered up to {max(mesh.ranks)}, but the job has {job.size}.\n"
            "  Match the mesh to the job, pass ranks= to use a part of it, or pass simulate=True."
        )
    return job


def join() -> bool:
    """Whether this process is in a job. Joins it, if a launcher has set the environment for one."""
    if not dist.is_initialized() and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        limit = datetime.timedelta(seconds=max(settings.timeout(), 120))  # ranks are slow to start
        if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
            gpu = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
            torch.cuda.set_device(gpu)
            dist.init_process_group("cpu:gloo,cuda:nccl", timeout=limit)
            dist.all_reduce(torch.zeros(1, device=gpu))  # NCCL's first call needs every rank
        else:
            dist.init_process_group("gloo", timeout=limit)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.is_initialized()


def runs_here(mesh: Mesh) -> bool:
    """Whether `mesh` is one of the job that this process is in, and not one that is only being planned for."""
    return not mesh.simulate and join() and (mesh.size == dist.get_world_size() or mesh.ranks_given)


def rank() -> int:
    """This process's rank in the job; 0 outside one."""
    return dist.get_rank() if join() else 0


def device(mesh: Mesh) -> torch.device:
    """The device of this process's shards on `mesh`, which is where plain operands belong."""
    return transport_for(mesh).device(mesh) or torch.get_default_device()


@functools.lru_cache(maxsize=1)
def _distributed(world: Any) -> Distributed:
    return Distributed()
