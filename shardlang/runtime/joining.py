"""Making the process group: NCCL beside gloo if every rank has a GPU of its own, and otherwise gloo alone."""

from __future__ import annotations

import datetime
import os
import socket
import warnings

import torch
import torch.distributed as dist

from shardlang.runtime import devices, settings
from shardlang.runtime.environment import Place
from shardlang.runtime.store import Store, for_this_attempt, give_up_after, poll


def make_group(place: Place) -> None:
    limit = datetime.timedelta(seconds=settings.backend_limit())
    hosts = place.rank == 0 and not settings.store_outlives_ranks()
    shared = dist.TCPStore(place.address, place.port, place.size, hosts, limit, multi_tenant=True)
    store = for_this_attempt(shared, place.rank, place.size)
    backend = _backend(Store(dist.PrefixStore("shardlang/devices", store)), place)
    dist.init_process_group(backend, timeout=limit, world_size=place.size, rank=place.rank, store=store)


def take_gpu(kind: str, local_rank: int) -> torch.device:
    """Make this rank's GPU the current one. A scheduler may show each rank only its own."""
    device = torch.device(kind, local_rank % devices.count(kind))
    devices.module_of(kind).set_device(device)
    return device


def _backend(store: Store, place: Place) -> str:
    """The same choice on every rank."""
    accelerator, store.limit = devices.accelerator(), settings.start_limit
    if accelerator and _is_first_user(store, take_gpu(accelerator[0], place.local_rank)):
        store.add("with a GPU", 1)
    store.add("counted", 1)
    overdue = give_up_after(settings.start_limit(), lambda: "not all ranks joined the job")
    poll(lambda: store.add("counted", 0) == place.size, overdue)
    gpus = store.add("with a GPU", 0)
    if accelerator and gpus == place.size:
        return "cpu:gloo,{}:{}".format(*accelerator)
    if gpus:
        warn_of_idle_gpus(f"only {gpus} of its {place.size} ranks can have one of their own", "Start one rank a GPU")
    else:
        warn_of_idle_gpus("this build of PyTorch cannot use them with NCCL", "Install one that fits the driver")
    return "gloo"


def _is_first_user(store: Store, device: torch.device) -> bool:
    """NCCL refuses two ranks on one GPU, unless it is told to allow that or takes them for different hosts."""
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return True
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return store.add(f"{host}/{devices.module_of(device.type).get_device_properties(device).uuid}", 1) == 1


def warn_of_idle_gpus(cause: str, advice: str) -> None:
    """Say that the job's default device is the CPU, if the machine has GPUs that the user has not hidden."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and (devices.accelerator() or devices.count("cuda") or os.path.exists("/dev/nvidiactl")):
        warnings.warn(
            f"this machine has GPUs, but the job runs on the CPU: {cause}. {advice}; "
            'or name a device, as in Mesh(..., device="cuda"), whose data then travels through the CPU; '
            'or set CUDA_VISIBLE_DEVICES="" to choose the CPU.',
            RuntimeWarning,
            stacklevel=2,
        )
