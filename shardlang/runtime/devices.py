"""What shardlang needs to know of an accelerator. CUDA is one; any with a module such as `torch.cuda` will do."""

from __future__ import annotations

import functools
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist

CPU = torch.device("cpu")


def module_of(kind: str) -> Any:
    """`torch.cuda` for "cuda"; None for a kind of device that has no such module."""
    return getattr(torch, kind, None)


def count(kind: str) -> int:
    """How many devices of this kind the process can use."""
    module = module_of(kind)
    return module.device_count() if module is not None and module.is_available() else 0


def resolved(device: torch.device) -> torch.device:
    """`device`, with the index that a tensor made there would report."""
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is not None:
        return device
    current = getattr(module_of(device.type), "current_device", None)
    return torch.device(device.type, current() if current else 0)


def accelerator() -> tuple[str, str] | None:
    """The kind of accelerator that this process sees and its backend, such as ("cuda", "nccl")."""
    for kind, backend in dist.Backend.default_device_backend_map.items():
        if kind != "cpu" and backend != "gloo" and count(kind) and dist.is_backend_available(backend):
            return kind, backend
    return None


@functools.cache
def autocast_kinds() -> tuple[str, ...]:
    """The kinds of device whose autocast can change what this process computes."""
    built_for = torch.accelerator.current_accelerator()
    return ("cpu", "cuda") if built_for is None else ("cpu", built_for.type)


def generators(device: torch.device) -> list[torch.Generator]:
    """The default generators that code on `device` may draw from: the CPU's, and the device's own."""
    own = getattr(module_of(device.type), "default_generators", ())
    index = device.index or 0
    return [torch.default_generator, *own[index : index + 1]]


def take_gpu(kind: str, local_rank: int) -> torch.device:
    """Make this rank's GPU the current one. A scheduler may show each rank only its own."""
    device = torch.device(kind, local_rank % count(kind))
    module_of(kind).set_device(device)
    return device


def warn_of_idle_gpus(cause: str, advice: str) -> None:
    """Say that the job's default device is the CPU, if the machine has GPUs that the user has not hidden."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and (accelerator() or count("cuda") or os.path.exists("/dev/nvidiactl")):
        warnings.warn(
            f"this machine has GPUs, but the job runs on the CPU: {cause}. {advice}; "
            'or name a device, as in Mesh(..., device="cuda"), whose data then travels through the CPU; '
            'or set CUDA_VISIBLE_DEVICES="" to choose the CPU.',
            RuntimeWarning,
            stacklevel=2,
        )
