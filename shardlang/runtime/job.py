"""Which transport a mesh runs on; joining the job that a launcher started, and leaving it."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import sys
import threading
from collections.abc import Callable

import torch
import torch.distributed as dist

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.runtime import devices, environment, joining, settings
from shardlang.runtime.distributed import Distributed, backends
from shardlang.runtime.store import for_this_attempt
from shardlang.runtime.transport import SIMULATED, Transport

SHUTDOWN_LIMIT = 10.0  # seconds: NCCL's orderly shutdown waits for the peers
_current: Distributed | None = None
_groups_seen = itertools.count()  # a process may make one default group after another, over the same store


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
    job = current()
    if max(mesh.ranks) >= job.size or (mesh.size != job.size and not mesh.ranks_given):
        raise ShardingError(
            f"{mesh!r} has {mesh.size} ranks, numbered up to {max(mesh.ranks)}, but the job has {job.size}.\n"
            "  Match the mesh to the job, pass ranks= to use a part of it, or pass simulate=True."
        )
    return job


def join() -> bool:
    """Whether this process is in a job. Joins it, if a launcher has set the environment for one."""
    if not dist.is_initialized() and (place := environment.place()):
        joining.make_group(place)
        _start(ours=True)
    return dist.is_initialized()


def runs_here(mesh: Mesh) -> bool:
    """Whether `mesh` is one of the job that this process is in, and not one that is only being planned for."""
    return not mesh.simulate and join() and (mesh.size == dist.get_world_size() or mesh.ranks_given)


def rank() -> int:
    """This process's rank in the job; 0 outside one."""
    return dist.get_rank() if join() else 0


def device(mesh: Mesh) -> torch.device:
    """The device of this process's shards on `mesh`, which is where plain operands belong."""
    transport, default = transport_for(mesh), torch.get_default_device()
    return transport.device(mesh) or (devices.CPU if default.type == "meta" and transport is not SIMULATED else default)


def current() -> Distributed:
    """The transport over the default process group, which may be one that the user made."""
    return _current if _current is not None and _current.world is dist.group.WORLD else _start(ours=False)


def _start(ours: bool) -> Distributed:
    global _current
    store = _torch.default_store()
    if not ours and settings.may_restart():
        store = for_this_attempt(store, dist.get_rank(), dist.get_world_size())
    gpu = _gpu()
    if gpu is None and not ours:
        joining.warn_of_idle_gpus("its process group has no NCCL", 'Give init_process_group "cpu:gloo,cuda:nccl"')
    _current = Distributed(dist.PrefixStore(f"shardlang/{next(_groups_seen)}", store), gpu)
    atexit.register(_leave, _current, ours)
    return _current


def _gpu() -> torch.device | None:
    """This rank's GPU, if the default group has a backend for one."""
    served = [kind for kind, backend in backends().items() if kind != "cpu" and backend != "gloo"]
    kind = next(filter(devices.count, served), None)
    if kind is None:
        return None
    if bound := getattr(dist.group.WORLD, "bound_device_id", None):
        devices.module_of(kind).set_device(bound)
    elif not devices.module_of(kind).is_initialized():  # the user has chosen none, so all ranks would take the first
        joining.take_gpu(kind, environment.local_rank(dist.get_rank()))
    return devices.resolved(torch.device(kind))


def _leave(job: Distributed, ours: bool) -> None:
    """At exit. After a failure, an orderly shutdown would wait for peers that are waiting for this rank."""
    job.agreement.leave(getattr(sys, "last_value", None), job.size, on_device=job.gpu is not None)
    if job.world is not dist.group.WORLD:
        _finishes(job.groups.shut_down)
        return
    job.groups.end_with_default_group()
    finished = ours and not (job.gpu and job.agreement.fault) and _finishes(dist.destroy_process_group)
    if job.gpu and not finished and (ours or job.agreement.fault):
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            _torch.abort_process_groups()


def _finishes(shut_down: Callable[[], None]) -> bool:
    thread = threading.Thread(target=shut_down, daemon=True)
    thread.start()
    thread.join(SHUTDOWN_LIMIT)
    return not thread.is_alive()
