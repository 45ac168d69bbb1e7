"""The transport over `torch.distributed`: one rank in this process.

Every collective can be made of point-to-point messages, and on gloo all are. Its own reduce-scatter
sends twice what is needed, its max drops NaN, and only its messages carry tags, which keep a rank
that has diverged from reading another collective's data. NCCL runs its own collectives: see `nccl`.
Data on a device that the job's backends do not serve travels through one that they do.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardlang.core.mesh import Mesh
from shardlang.runtime import devices, environment
from shardlang.runtime.agreement import CheckedTransport
from shardlang.runtime.buckets import as_bytes
from shardlang.runtime.collective_log import CollectiveId
from shardlang.runtime.nccl import NativeCollectives, ProcessGroups, adds_exactly
from shardlang.runtime.store import Store
from shardlang.runtime.transport import Collective, Message, SendRecv, WaitFn, combine

_UNUSED_TAG = (1 << 31) - 1


def backends() -> dict[str, str]:
    """The default group's backend for each kind of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


class Distributed(CheckedTransport):
    """The ranks of the default process group. `native` lists the devices that use its own collectives.

    `gpu` is where shards go if their mesh names no device.
    """

    has_peers = True  # whether the other ranks exist

    def __init__(self, store: dist.Store, gpu: torch.device | None) -> None:
        self.world: Any = dist.group.WORLD
        self.size, self.gpu, self.backends = dist.get_world_size(), gpu, backends()
        self.native = {gpu.type} if gpu else set()
        self.groups = ProcessGroups(store)
        self._connected = False  # whether the GPU's backend has had its first call
        self._probes: deque[Any] = deque(maxlen=64)  # keeps the latest receives of `_probe` alive
        super().__init__(Store(store), dist.get_rank(), self._disconnect, self._is_disconnected)
        self.has_tags = gpu is None

    def positions(self, mesh: Mesh) -> Sequence[int]:
        position = mesh.positions.get(self.rank)
        return () if position is None else (position,)

    def device(self, mesh: Mesh) -> torch.device | None:
        return devices.resolved(mesh.device) if mesh.device else self.gpu

    def prefers_collectives(self, mesh: Mesh, device: torch.device) -> bool:
        return self._network_device(device).type in self.native

    def begin(
        self, meshes: tuple[Mesh, ...], key: Hashable, describe: Callable[[], str], history: int = 0
    ) -> CollectiveId | None:
        collective_id = super().begin(meshes, key, describe, history)
        if self.gpu and not self._connected and collective_id and all(mesh.size == self.size for mesh in meshes):
            # NCCL's first batch of messages needs every rank, also those that have no message.
            first = torch.zeros(1, device=self.gpu)
            self._run(collective_id, self.gpu, lambda: [dist.all_reduce(first, async_op=True)])()
            self._connected = True
        return collective_id

    def start(self, collective_id: CollectiveId | None, request: SendRecv | Collective) -> WaitFn:
        if collective_id is None:  # this rank is in none of the meshes
            return lambda: []
        if isinstance(request, SendRecv):
            if request.within:
                return self._all_to_all(collective_id, request)
            return self._send_recv(collective_id, collective_id.next_tag(), request)
        tags = collective_id.next_tag(), collective_id.next_tag()
        if not request.data:  # this rank is only in the mesh that the result goes to, and must keep count of the tags
            return lambda: []
        data_device = request.data[0].device
        device = self._network_device(data_device)
        data = (request.data[0] if device == data_device else request.data[0].to(device)).contiguous()
        if device.type in self.native:
            native = self._native(collective_id, request.mesh, request.axes, device, request.reduction)
            result = getattr(native, request.kind)(data)
        else:
            result = self._from_messages(collective_id, tags, request, data)
        return lambda: [result() if device == data_device else result().to(data_device)]

    def _native(
        self, collective_id: CollectiveId, mesh: Mesh, axes: tuple[int, ...], device: torch.device, reduction: str
    ) -> NativeCollectives:
        with self.faults.waiting(collective_id):
            group = self.groups.along(mesh, axes, self.backends[device.type])
        run = functools.partial(self._run, collective_id, device)
        return NativeCollectives(group, mesh.count(axes), reduction, run)

    def _all_to_all(self, collective_id: CollectiveId, request: SendRecv) -> WaitFn:
        """The messages, as one of the backend's collectives."""
        assert request.within is not None
        mesh, axes, data_device = request.within
        if self.rank not in mesh.positions:
            return lambda: None
        device = self._network_device(data_device)
        indices = {mesh.ranks[p]: i for i, p in enumerate(mesh.group(mesh.positions[self.rank], axes))}
        nothing = torch.empty(0, dtype=torch.uint8, device=data_device)
        sent, received = [nothing] * len(indices), [nothing] * len(indices)
        for _, peer, data in request.sends:
            sent[indices[peer]] = as_bytes(data)
        for peer, _, data in request.receives:
            received[indices[peer]] = as_bytes(data)
        sizes = list(map(len, received))
        native = self._native(collective_id, mesh, axes, device, "")
        result = native.uneven_all_to_all(torch.cat(sent).to(device), list(map(len, sent)), sizes)

        def finish() -> None:
            for target, part in zip(received, result().split(sizes), strict=True):
                if len(target):
                    target.copy_(part)

        return finish

    def _network_device(self, device: torch.device) -> torch.device:
        """The device on which data that lives on `device` crosses the network."""
        if self.gpu and (device.type == self.gpu.type or "cpu" not in self.backends):
            return self.gpu
        return devices.CPU

    def _send_recv(self, collective_id: CollectiveId, tag: int, request: SendRecv) -> WaitFn:
        sends = [message for message in request.sends if message.data.numel()]
        receives = [message for message in request.receives if message.data.numel()]
        if not sends and not receives:
            return lambda: None
        device = self._network_device((sends or receives)[0].data.device)
        outgoing = {peer: data.to(device) for _, peer, data in sends}
        incoming = {
            peer: data if data.device == device else torch.empty_like(data, device=device) for peer, _, data in receives
        }
        wait = self._run(collective_id, device, lambda: self._start_messages(device, tag, outgoing, incoming))

        def finish() -> None:
            wait()
            for peer, _, data in receives:
                if incoming[peer] is not data:
                    data.copy_(incoming[peer])

        return finish

    def _start_messages(
        self, device: torch.device, tag: int, outgoing: dict[int, torch.Tensor], incoming: dict[int, torch.Tensor]
    ) -> list[Any]:
        # Each rank starts with its next neighbour, so that all do not crowd one peer.
        receivers = sorted(outgoing, key=lambda peer: (peer - self.rank) % self.size)
        senders = sorted(incoming, key=lambda peer: (self.rank - peer) % self.size)
        if device.type not in self.native:
            works = [self.world.send([outgoing[peer]], peer, tag) for peer in receivers]
            return works + [self.world.recv([incoming[peer]], peer, tag) for peer in senders]
        ops = [dist.P2POp(dist.isend, as_bytes(outgoing[peer]), peer, tag=tag) for peer in receivers]
        ops += [dist.P2POp(dist.irecv, as_bytes(incoming[peer]), peer, tag=tag) for peer in senders]
        if self._connected or not self.gpu:
            return dist.batch_isend_irecv(ops)
        # Single messages need only their two ranks. In this order, with the lower rank sending first, none blocks.
        ops.sort(key=lambda op: (op.peer, (op.op is dist.isend) == (op.peer < self.rank)))
        return [op.op(op.tensor, op.peer) for op in ops]

    def _run(self, collective_id: CollectiveId, device: torch.device, start: Callable[[], list[Any]]) -> WaitFn[None]:
        """Start the backend's works. Calling the result waits for them, which on a GPU only orders its streams."""
        with self.faults.waiting(collective_id):
            works = start()

        def wait() -> None:
            limit = (datetime.timedelta(seconds=environment.timeout()),) if device.type == "cpu" else ()
            with self.faults.waiting(collective_id):
                for work in works:
                    work.wait(*limit)
            if device.type != "cpu":
                event = devices.module_of(device.type).Event()
                event.record()
                self.faults.watchdog.queued.append((collective_id, event))

        return wait

    def _from_messages(
        self, collective_id: CollectiveId, tags: tuple[int, int], request: Collective, data: torch.Tensor
    ) -> WaitFn:
        """The collective, made of point-to-point messages."""
        mesh, kind = request.mesh, request.kind
        ranks = [mesh.ranks[p] for p in mesh.group(mesh.positions[self.rank], request.axes)]
        me = ranks.index(self.rank)

        def exchange(tag: int, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> WaitFn:
            peers = [(i, rank) for i, rank in enumerate(ranks) if i != me]
            sends = [Message(self.rank, rank, sent[i]) for i, rank in peers]
            receives = [Message(rank, self.rank, received[i]) for i, rank in peers]
            return self._send_recv(collective_id, tag, SendRecv(sends, receives))

        # Two ranks that exchange everything send no more than two that reduce a half each.
        chunked = kind == "all_reduce" and len(ranks) > 2
        if chunked:
            sent: Sequence[torch.Tensor] = data.tensor_split(len(ranks))
        else:
            sent = data.unbind() if data.ndim == 2 else [data] * len(ranks)
        parts = [sent[me] if i == me else torch.empty_like(sent[me]) for i in range(len(ranks))]
        wait = exchange(tags[0], sent, parts)

        def finish() -> torch.Tensor:
            wait()
            if not request.reduction:
                return torch.stack(parts)
            if len(parts) == 2 and adds_exactly(request.reduction, data.dtype, 2):
                total = parts[1 - me].add_(parts[me])  # two terms give the same bits in either order
            else:
                total = combine(parts, request.reduction)
            if not chunked:
                return total
            out = torch.empty_like(data)
            chunks = out.tensor_split(len(ranks))
            chunks[me].copy_(total)
            exchange(tags[1], [total] * len(ranks), chunks)()
            return out

        return finish

    def _is_disconnected(self, peer: int) -> bool:
        """NCCL does not notice that a peer has died, but gloo refuses to listen on a socket that has closed."""
        try:
            if self.backends.get("cpu") == "gloo":
                self._probes.append(self._probe(peer))
        except RuntimeError:
            return True
        return False

    def _disconnect(self) -> None:
        """End this rank's waits and its peers' waits for it: gloo closes every socket on a timeout."""
        if self.backends.get("cpu") != "gloo":
            return
        for peer in range(self.size):
            with contextlib.suppress(RuntimeError, ValueError):
                if peer != self.rank:
                    self._probe(peer).wait(datetime.timedelta(milliseconds=1))

    def _probe(self, peer: int) -> Any:
        """Start to receive a message that is never sent."""
        return self.world.recv([torch.empty(1, dtype=torch.uint8, device=devices.CPU)], peer, _UNUSED_TAG)
