"""What shardlang needs to know of an accelerator. CUDA is one; any with a module such as `torch.cuda` will do."""

from __future__ import annotations

import functools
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
    return [torch.default_generator, *own[device.index or 0 :][:1]]
