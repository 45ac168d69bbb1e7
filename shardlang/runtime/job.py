"""Which transport a mesh runs on; joining the job that a launcher started, and leaving it.

The process group has NCCL beside gloo if every rank has a GPU of its own, and otherwise gloo alone.
"""

from __future__ import annotations

import atexit
import contextlib
import datetime
import os
import socket
import sys
import threading
import uuid
from collections.abc import Callable

import torch
import torch.distributed as dist

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.runtime import devices, environment
from shardlang.runtime.collective_log import format_ranks
from shardlang.runtime.distributed import Distributed, backends
from shardlang.runtime.environment import Rendezvous
from shardlang.runtime.fake_group import FakeGroup
from shardlang.runtime.store import Store, give_up_after, missing_ranks, poll
from shardlang.runtime.transport import SIMULATED, Transport

SHUTDOWN_SECONDS = 10.0  # NCCL's orderly shutdown waits for the peers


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
    if not dist.is_initialized() and (rendezvous := environment.rendezvous()):
        _MEMBERSHIP.join(rendezvous)
    return dist.is_initialized()


def current() -> Distributed:
    """The transport over the default process group, which may be one that the user made."""
    return _MEMBERSHIP.transport()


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


class _Membership:
    """Owns this process's transport. Like the default process group that it follows, there is one for all threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._transport: Distributed | None = None
        self._groups_seen = 0  # a process may make one default group after another, over the same store

    def join(self, rendezvous: Rendezvous) -> None:
        with self._lock:
            if not dist.is_initialized():
                _init_process_group(rendezvous)
                self._start(owns_group=True)

    def transport(self) -> Distributed:
        with self._lock:
            if self._transport is not None and self._transport.world is dist.group.WORLD:
                return self._transport
            return self._start(owns_group=False)

    def _start(self, owns_group: bool) -> Distributed:
        if set(backends().values()) == {"fake"}:
            self._transport = FakeGroup(_gpu())
            atexit.register(self._transport.faults.watchdog.stop)
            return self._transport
        store = _torch.default_store()
        if not owns_group and environment.may_restart():
            store = _store_for_this_attempt(store, dist.get_rank(), dist.get_world_size())
        gpu = _gpu()
        if gpu is None and not owns_group:
            devices.warn_of_idle_gpus("its process group has no NCCL", 'Give init_process_group "cpu:gloo,cuda:nccl"')
        self._transport = Distributed(dist.PrefixStore(f"shardlang/{self._groups_seen}", store), gpu)
        self._groups_seen += 1
        atexit.register(_leave, self._transport, owns_group)
        return self._transport


_MEMBERSHIP = _Membership()


def _init_process_group(rendezvous: Rendezvous) -> None:
    limit = datetime.timedelta(seconds=environment.backend_timeout())
    hosts_store = rendezvous.rank == 0 and not environment.launcher_hosts_store()
    shared = dist.TCPStore(rendezvous.address, rendezvous.port, rendezvous.size, hosts_store, limit, multi_tenant=True)
    store = _store_for_this_attempt(shared, rendezvous.rank, rendezvous.size)
    backend = _choose_backend(Store(dist.PrefixStore("shardlang/devices", store), environment.join_timeout), rendezvous)
    dist.init_process_group(backend, timeout=limit, world_size=rendezvous.size, rank=rendezvous.rank, store=store)


def _store_for_this_attempt(shared: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the store that is new to all ranks. Every rank must call this."""
    attempts = Store(dist.PrefixStore("shardlang/attempts", shared), environment.join_timeout)
    return dist.PrefixStore(attempt_name(attempts, rank, size), shared)


def attempt_name(store: Store, rank: int, size: int) -> str:
    """A name that all ranks get, and that no earlier attempt of the job got.

    `torchrun` keeps the store when it restarts a job, and its count of restarts differs between nodes. So
    rank 0 proposes a name, the ranks count themselves under it, and rank 0 confirms it when all have. A name
    that an earlier attempt confirmed has a full count already, and one that it did not never will be confirmed.
    """
    arrivals: dict[str, int] = {}  # when this rank arrived in the count, for each name that it has seen
    if rank == 0:
        store.write("latest", uuid.uuid4().hex)

    def confirmed_name() -> str:
        name = store.read("latest")
        if name and name not in arrivals:
            store.append(f"{name}/ranks", f"{rank} ")
            arrivals[name] = store.add(f"{name}/count", 1)
        if not name or arrivals[name] > size:
            return ""
        if rank == 0 and store.add(f"{name}/count", 0) >= size:
            store.write(f"{name}/confirmed", name)
        return store.read(f"{name}/confirmed")

    def problem() -> str:
        missing = missing_ranks(store, f"{store.read('latest')}/ranks", range(size))
        return f"{format_ranks(missing or [0])} did not join the job"

    return poll(confirmed_name, give_up_after(environment.join_timeout(), problem))


def _choose_backend(store: Store, rendezvous: Rendezvous) -> str:
    """The same choice on every rank."""
    accelerator = devices.accelerator()
    if accelerator and _is_first_user(store, devices.take_gpu(accelerator[0], rendezvous.local_rank)):
        store.add("with a GPU", 1)
    store.add("counted", 1)
    overdue = give_up_after(environment.join_timeout(), lambda: "not all ranks joined the job")
    poll(lambda: store.add("counted", 0) == rendezvous.size, overdue)
    gpus = store.add("with a GPU", 0)
    if accelerator and gpus == rendezvous.size:
        return "cpu:gloo,{}:{}".format(*accelerator)
    if gpus:
        cause = f"only {gpus} of its {rendezvous.size} ranks can have one of their own"
        devices.warn_of_idle_gpus(cause, "Start one rank a GPU")
    else:
        devices.warn_of_idle_gpus("this build of PyTorch cannot use them with NCCL", "Install one that fits the driver")
    return "gloo"


def _is_first_user(store: Store, device: torch.device) -> bool:
    """NCCL refuses two ranks on one GPU, unless it is told to allow that or takes them for different hosts_store."""
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return True
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return store.add(f"{host}/{devices.module_of(device.type).get_device_properties(device).uuid}", 1) == 1


def _gpu() -> torch.device | None:
    """This rank's GPU, if the default group has a backend for one."""
    served = [kind for kind, backend in backends().items() if kind != "cpu" and backend != "gloo"]
    kind = next(filter(devices.count, served), None)
    if kind is None:
        return None
    if bound := getattr(dist.group.WORLD, "bound_device_id", None):
        devices.module_of(kind).set_device(bound)
    elif not devices.module_of(kind).is_initialized():  # the user has chosen none, so all ranks would take the first
        devices.take_gpu(kind, environment.local_rank(dist.get_rank()))
    return devices.resolved(torch.device(kind))


def _leave(job: Distributed, owns_group: bool) -> None:
    """At exit. After a failure, an orderly shutdown would wait for peers that are waiting for this rank."""
    job.faults.announce_exit(getattr(sys, "last_value", None), job.size, on_device=job.gpu is not None)
    if job.world is not dist.group.WORLD:
        _finishes_in_time(job.groups.shut_down)
        return
    job.groups.end_with_default_group()
    finished = owns_group and not (job.gpu and job.faults.fault) and _finishes_in_time(dist.destroy_process_group)
    if job.gpu and not finished and (owns_group or job.faults.fault):
        with contextlib.suppress(RuntimeError, ValueError, KeyError):
            _torch.abort_process_groups()


def _finishes_in_time(shut_down: Callable[[], None]) -> bool:
    thread = threading.Thread(target=shut_down, daemon=True)
    thread.start()
    thread.join(SHUTDOWN_SECONDS)
    return not thread.is_alive()
