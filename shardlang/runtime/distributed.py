"""The transport over `torch.distributed`: one rank in this process.

Every collective can be made of point-to-point messages, and on gloo all are. Its own reduce-scatter
sends twice what is needed, its max drops NaN, and only its messages carry tags, which keep a rank
that is out of step from reading another step's data. NCCL runs its own collectives where they are exact.
"""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardlang import _torch
from shardlang.core.mesh import Mesh
from shardlang.runtime import settings
from shardlang.runtime.agreement import Agreement
from shardlang.runtime.buckets import as_bytes
from shardlang.runtime.reductions import combine
from shardlang.runtime.tickets import Ticket
from shardlang.runtime.transport import Collective, Message, Swap, Transport, Wait

_SUMMABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Distributed(Transport):
    """The ranks of the default process group. `native` lists the devices that use its own collectives."""

    def __init__(self) -> None:
        self.world: Any = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.backends = dist.get_backend_config()
        self.native = {"cuda"}
        self._agreement = Agreement(_torch.default_store(), self.rank, self._sever)
        self._groups: dict[Hashable, Any] = {}

    def positions(self, mesh: Mesh) -> Sequence[int]:
        position = mesh.positions.get(self.rank)
        return () if position is None else (position,)

    def device(self, mesh: Mesh) -> torch.device:
        device = mesh.device or torch.device("cuda" if "nccl" in self.backends else "cpu")
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return device

    def prefers_collectives(self, mesh: Mesh, device: torch.device) -> bool:
        # Every rank of the job must help to make a group, so a smaller mesh sends messages.
        return device.type in self.native and mesh.size == self.size

    def begin(self, meshes: tuple[Mesh, ...], key: Hashable, describe: Callable[[], str]) -> Ticket | None:
        return self._agreement.begin(meshes, key, describe)

    def share(self, mesh: Mesh, what: str, value: Callable[[], Any], once: bool = False) -> list[Any]:
        return self._agreement.share(mesh, what, value, once)

    def forget(self, mesh: Mesh, what: str) -> None:
        self._agreement.forget(mesh, what)

    def draw(self, mesh: Mesh, key: int, steady: bool) -> int:
        return self._agreement.draw(mesh, key, torch.initial_seed() if steady else None)

    def start(self, step: Ticket, request: Swap | Collective) -> Wait:
        if isinstance(request, Swap):
            return self._swap(step, step.next_tag(), request)
        if not request.data:
            return lambda: []
        data = request.data[0].contiguous()
        exact = request.reduction == "" or (request.reduction == "sum" and data.dtype in _SUMMABLE)
        if exact and self.prefers_collectives(request.mesh, data.device):
            return self._native(step, request, data)
        return self._lowered(step, request, data)

    def _swap(self, step: Ticket, tag: int, swap: Swap) -> Wait:
        # Each rank starts with its next neighbour, so that all do not crowd one peer.
        sends = sorted((m for m in swap.sends if m.data.numel()), key=lambda m: (m.receiver - self.rank) % self.size)
        receives = sorted(
            (m for m in swap.receives if m.data.numel()), key=lambda m: (self.rank - m.sender) % self.size
        )
        if not sends and not receives:
            return lambda: None
        data = (sends or receives)[0].data
        with self._agreement.waiting(step):
            if data.is_cuda:  # NCCL must be given both directions at once
                ops = [dist.P2POp(dist.isend, as_bytes(t), peer, tag=tag) for _, peer, t in sends]
                ops += [dist.P2POp(dist.irecv, as_bytes(t), peer, tag=tag) for peer, _, t in receives]
                works = dist.batch_isend_irecv(ops)
            else:
                works = [self.world.send([t], peer, tag) for _, peer, t in sends]
                works += [self.world.recv([t], peer, tag) for peer, _, t in receives]
        return lambda: self._wait(step, works, data)

    def _wait(self, step: Ticket, works: Sequence[Any], data: torch.Tensor) -> None:
        # On CUDA, a wait without a timeout only orders the streams; NCCL's watchdog keeps the time.
        limit = () if data.is_cuda else (datetime.timedelta(seconds=settings.timeout()),)
        with self._agreement.waiting(step):
            for work in works:
                work.wait(*limit)

    def _native(self, step: Ticket, request: Collective, data: torch.Tensor) -> Wait:
        group, peers = self._group(request.mesh, request.axes), request.mesh.count(request.axes)
        if request.kind == "all_reduce":
            out = data.clone()
            work = dist.all_reduce(out, group=group, async_op=True)
        elif request.kind == "reduce_scatter":
            out = data.new_empty(data.shape[1])
            work = _reduce_scatter(out, data.view(-1), group=group, async_op=True)
        else:
            out = data.new_empty(peers, data.shape[-1])
            call: Any = _all_gather if request.kind == "all_gather" else dist.all_to_all_single
            work = call(as_bytes(out), as_bytes(data), group=group, async_op=True)

        def finish() -> list[torch.Tensor]:
            self._wait(step, [work], data)
            return [out]

        return finish

    def _lowered(self, step: Ticket, request: Collective, data: torch.Tensor) -> Wait:
        mesh, kind = request.mesh, request.kind
        ranks = [mesh.ranks[p] for p in mesh.group(mesh.positions[self.rank], request.axes)]
        me, tags = ranks.index(self.rank), (step.next_tag(), step.next_tag())

        def trade(tag: int, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> Wait:
            peers = [(i, rank) for i, rank in enumerate(ranks) if i != me]
            sends = [Message(self.rank, rank, sent[i]) for i, rank in peers]
            return self._swap(step, tag, Swap(sends, [Message(rank, self.rank, received[i]) for i, rank in peers]))

        # Two ranks that trade everything send no more than two that reduce a half each.
        chunked = kind == "all_reduce" and len(ranks) > 2
        sent = data.tensor_split(len(ranks)) if chunked else data.unbind() if data.ndim == 2 else [data] * len(ranks)
        parts = [sent[me] if i == me else torch.empty_like(sent[me]) for i in range(len(ranks))]
        wait = trade(tags[0], sent, parts)

        def finish() -> list[torch.Tensor]:
            wait()
            if not request.reduction:
                return [torch.stack(parts)]
            if len(parts) == 2 and request.reduction == "sum" and data.dtype in _SUMMABLE:
                total = parts[1 - me].add_(parts[me])  # two terms give the same bits in either order
            else:
                total = combine(parts, request.reduction) if len(parts) > 1 else parts[0].clone()
            if not chunked:
                return [total]
            out = torch.empty_like(data)
            chunks = out.tensor_split(len(ranks))
            chunks[me].copy_(total)
            trade(tags[1], [total] * len(ranks), chunks)()
            return [out]

        return finish

    def _group(self, mesh: Mesh, axes: tuple[int, ...]) -> Any:
        if (mesh, axes) not in self._groups:
            groups = tuple(sorted({tuple(mesh.ranks[p] for p in mesh.group(i, axes)) for i in range(mesh.size)}))
            if groups not in self._groups:
                limit = datetime.timedelta(seconds=settings.timeout())
                self._groups[groups], _ = dist.new_subgroups_by_enumeration(list(map(list, groups)), limit)
            self._groups[mesh, axes] = self._groups[groups]
        return self._groups[mesh, axes]

    def _sever(self) -> None:
        """End this rank's waits and its peers' waits for it: gloo closes every socket on a timeout."""
        for peer in range(self.size if "gloo" in self.backends else 0):
            with contextlib.suppress(RuntimeError, ValueError):
                if peer != self.rank and (work := dist.irecv(torch.empty(1), peer, tag=(1 << 31) - 1)):
                    work.wait(datetime.timedelta(milliseconds=1))
