"""The transport over PyTorch's fake process group, on which one process plays one rank of a job of any size.

The rank does all of its own work, as it would under NCCL, so its time and memory are real. Its values are not.
There are no other ranks, so whatever they are asked, they are taken to answer as this one does.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist

from shardlang.core.mesh import Mesh
from shardlang.runtime.collective_log import CollectiveId
from shardlang.runtime.distributed import Distributed


class FakeGroup(Distributed):
    has_peers = False

    def __init__(self, gpu: torch.device | None) -> None:
        super().__init__(dist.HashStore(), gpu)  # the group's own store may have no methods
        self.native.add("cpu")

    def all_equal(self, mesh: Mesh, what: str, value: Callable[[], Any], once: bool = False) -> bool:
        return True

    def reduce(self, mesh: Mesh, what: str, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        text = json.dumps(value)
        merged = json.loads(text)
        for _ in range(mesh.size - 1):
            merged = merge(merged, json.loads(text))
        return merged

    def share(self, mesh: Mesh, what: str, value: Callable[[], Any]) -> list[Any]:
        return json.loads(json.dumps([value()] * mesh.size)) if self.rank in mesh.positions else []

    def _compare(self, collective_id: CollectiveId, key: Hashable) -> bool:
        return True

    def _start_messages(
        self, device: torch.device, tag: int, outgoing: dict[int, torch.Tensor], incoming: dict[int, torch.Tensor]
    ) -> list[Any]:
        """The group would leave them uninitialised, and they may be used as indices or sizes."""
        for buffer in incoming.values():
            buffer.zero_()
        return []
