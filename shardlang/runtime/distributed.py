"""The transport over `torch.distributed`: one rank in this process.

Every collective can be made of point-to-point messages, and on gloo all are. Its own reduce-scatter
sends twice what is needed, its max drops NaN, and only its messages carry tags, which keep a rank
that is out of step from reading another step's data. NCCL runs its own collectives: see `native`.
Data on a device that the job's backends do not serve travels through one that they do.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardlang.core.mesh import Mesh
from shardlang.runtime import devices, settings
from shardlang.runtime.agreement import Agreement
from shardlang.runtime.buckets import as_bytes
from shardlang.runtime.groups import Groups
from shardlang.runtime.native import Native, Result, adds_exactly
from shardlang.runtime.reductions import combine
from shardlang.runtime.store import Store
from shardlang.runtime.tickets import Ticket
from shardlang.runtime.transport import Collective, Message, Swap, Transport, Wait

_UNUSED_TAG = (1 << 31) - 1


def backends() -> dict[str, str]:
    """The default group's backend for each kind of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config().split(","))


class Distributed(Transport):
    """The ranks of the default process group. `native` lists the devices that use its own collectives.

    `gpu` is where shards go if their mesh names no device.
    """

    def __init__(self, store: dist.Store, gpu: torch.device | None) -> None:
        self.world: Any = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.store, self.gpu, self.backends = Store(store), gpu, backends()
        self.native = {gpu.type} if gpu else set()
        self.agreement = Agreement(self.store, self.rank, self._sever, self._is_gone)
        self.groups = Groups(store)
        self._connected = False  # whether the GPU's backend has had its first call
        self._probes: list[Any] = []

    def positions(self, mesh: Mesh) -> Sequence[int]:
        position = mesh.positions.get(self.rank)
        return () if position is None else (position,)

    def device(self, mesh: Mesh) -> torch.device | None:
        return devices.resolved(mesh.device) if mesh.device else self.gpu

    def prefers_collectives(self, mesh: Mesh, device: torch.device) -> bool:
        return self._carrier(device).type in self.native

    def begin(self, meshes: tuple[Mesh, ...], key: Hashable, describe: Callable[[], str]) -> Ticket | None:
        step = self.agreement.begin(meshes, key, describe)
        if self.gpu and not self._connected and step and all(mesh.size == self.size for mesh in meshes):
            # NCCL's first batch of messages needs every rank, also those that have no message.
            first = torch.zeros(1, device=self.gpu)
            self._run(step, self.gpu, lambda: [dist.all_reduce(first, async_op=True)])()
            self._connected = True
        return step

    def all_equal(self, mesh: Mesh, what: str, value: Callable[[], Any], once: bool = False) -> bool:
        return self.agreement.all_equal(mesh, what, value, once)

    def broadcast(self, mesh: Mesh, what: str, value: Any) -> Any:
        return self.agreement.broadcast(mesh, what, value)

    def reduce(self, mesh: Mesh, what: str, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        return self.agreement.reduce(mesh, what, value, merge)

    def share(self, mesh: Mesh, what: str, value: Callable[[], Any]) -> list[Any]:
        return self.agreement.share(mesh, what, value)

    def forget(self, mesh: Mesh, what: str) -> None:
        self.agreement.forget(mesh, what)

    def draw(self, mesh: Mesh, key: int, steady: bool) -> int:
        return self.agreement.draw(mesh, key, torch.initial_seed() if steady else None)

    def start(self, step: Ticket | None, request: Swap | Collective) -> Wait:
        if step is None:  # this rank is not in the step's meshes
            return lambda: []
        if isinstance(request, Swap):
            if request.within:
                return self._all_to_all(step, request, *request.within)
            return self._swap(step, step.next_tag(), request)
        tags = step.next_tag(), step.next_tag()
        if not request.data:  # this rank is only in the mesh that the result goes to, and must keep count of the tags
            return lambda: []
        home = request.data[0].device
        data = request.data[0].to(self._carrier(home)).contiguous()
        if data.device.type in self.native:
            native = self._native(step, request.mesh, request.axes, data.device, request.reduction)
            result = getattr(native, request.kind)(data)
        else:
            result = self._lowered(step, tags, request, data)
        return lambda: [result().to(home)]

    def _native(self, step: Ticket, mesh: Mesh, axes: tuple[int, ...], device: torch.device, reduction: str) -> Native:
        with self.agreement.waiting(step):
            group = self.groups.along(mesh, axes, self.backends[device.type])
        return Native(group, mesh.count(axes), reduction, functools.partial(self._run, step, device))

    def _all_to_all(self, step: Ticket, swap: Swap, mesh: Mesh, axes: tuple[int, ...], home: torch.device) -> Wait:
        """The messages, as one of the backend's collectives."""
        if self.rank not in mesh.positions:
            return lambda: None
        device = self._carrier(home)
        slots = {mesh.ranks[p]: i for i, p in enumerate(mesh.group(mesh.positions[self.rank], axes))}
        sent, received = ([torch.empty(0, dtype=torch.uint8, device=home)] * len(slots) for _ in range(2))
        for _, peer, data in swap.sends:
            sent[slots[peer]] = as_bytes(data)
        for peer, _, data in swap.receives:
            received[slots[peer]] = as_bytes(data)
        sizes = list(map(len, received))
        native = self._native(step, mesh, axes, device, "")
        result = native.uneven_all_to_all(torch.cat(sent).to(device), list(map(len, sent)), sizes)

        def finish() -> None:
            for target, part in zip(received, result().split(sizes), strict=True):
                if len(target):
                    target.copy_(part)

        return finish

    def _carrier(self, device: torch.device) -> torch.device:
        """The device on which data that lives on `device` crosses the network."""
        if self.gpu and (device.type == self.gpu.type or "cpu" not in self.backends):
            return self.gpu
        return devices.CPU

    def _swap(self, step: Ticket, tag: int, swap: Swap) -> Wait:
        sends, receives = (
            [message for message in side if message.data.numel()] for side in (swap.sends, swap.receives)
        )
        if not sends and not receives:
            return lambda: None
        device = self._carrier((sends or receives)[0].data.device)
        outgoing = {peer: data.to(device) for _, peer, data in sends}
        incoming = {
            peer: data if data.device == device else torch.empty_like(data, device=device) for peer, _, data in receives
        }
        wait = self._run(step, device, lambda: self._post(device, tag, outgoing, incoming))

        def finish() -> None:
            wait()
            for peer, _, data in receives:
                if incoming[peer] is not data:
                    data.copy_(incoming[peer])

        return finish

    def _post(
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

    def _run(self, step: Ticket, device: torch.device, start: Callable[[], list[Any]]) -> Callable[[], None]:
        """Start the backend's works. Calling the result waits for them, which on a GPU only orders its streams."""
        with self.agreement.waiting(step):
            works = start()

        def wait() -> None:
            limit = (datetime.timedelta(seconds=settings.timeout()),) if device.type == "cpu" else ()
            with self.agreement.waiting(step):
                for work in works:
                    work.wait(*limit)
            if device.type != "cpu":
                event = devices.module_of(device.type).Event()
                event.record()
                self.agreement.watchdog.queued.append((step, event))

        return wait

    def _lowered(self, step: Ticket, tags: tuple[int, int], request: Collective, data: torch.Tensor) -> Result:
        mesh, kind = request.mesh, request.kind
        ranks = [mesh.ranks[p] for p in mesh.group(mesh.positions[self.rank], request.axes)]
        me = ranks.index(self.rank)

        def trade(tag: int, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> Wait:
            peers = [(i, rank) for i, rank in enumerate(ranks) if i != me]
            sends = [Message(self.rank, rank, sent[i]) for i, rank in peers]
            return self._swap(step, tag, Swap(sends, [Message(rank, self.rank, received[i]) for i, rank in peers]))

        # Two ranks that trade everything send no more than two that reduce a half each.
        chunked = kind == "all_reduce" and len(ranks) > 2
        sent = data.tensor_split(len(ranks)) if chunked else data.unbind() if data.ndim == 2 else [data] * len(ranks)
        parts = [sent[me] if i == me else torch.empty_like(sent[me]) for i in range(len(ranks))]
        wait = trade(tags[0], sent, parts)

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
            trade(tags[1], [total] * len(ranks), chunks)()
            return out

        return finish

    def _is_gone(self, peer: int) -> bool:
        """NCCL does not notice that a peer has died, but gloo refuses to listen on a socket that has closed."""
        try:
            if self.backends.get("cpu") == "gloo":
                self._probes[-64:] = [*self._probes[-63:], self.world.recv([_byte()], peer, _UNUSED_TAG)]
        except RuntimeError:
            return True
        return False

    def _sever(self) -> None:
        """End this rank's waits and its peers' waits for it: gloo closes every socket on a timeout."""
        for peer in range(self.size if self.backends.get("cpu") == "gloo" else 0):
            with contextlib.suppress(RuntimeError, ValueError):
                if peer != self.rank:
                    self.world.recv([_byte()], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))


def _byte() -> torch.Tensor:
    return torch.empty(1, dtype=torch.uint8, device=devices.CPU)
