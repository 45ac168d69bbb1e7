"""Runs plans. Each step is a generator that yields one request to the transport and reads its answer."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from shardlang.plans.routes import Region, Route, Transfer, size_of
from shardlang.plans.steps import AllReduce, Exchange, Pad, Plan, ReduceScatter, Step
from shardlang.runtime import regions
from shardlang.runtime.buckets import start_together
from shardlang.runtime.exchanges import collective_for
from shardlang.runtime.reductions import identity
from shardlang.runtime.transport import Collective, Message, Shards, Swap, Transport

Run: TypeAlias = Generator[Swap | Collective, Any, Shards]


class Move(NamedTuple):
    """A plan and its data. The result is new memory on `device`, unless it is written `into` given shards, or
    the caller only means to `borrow` it, in which case it may alias `shards`."""

    plan: Plan
    shards: Shards
    device: torch.device
    into: Shards | None = None
    borrow: bool = False


class InFlightMoves:
    """Moves that are under way together. Their messages share buffers where they share a path."""

    def __init__(self, transport: Transport, moves: Sequence[Move]) -> None:
        self._transport, self._step = transport, None
        sent = tuple((m.plan, m.device.type) for m in moves if m.plan.communicates and m.device.type != "meta")
        if sent:
            meshes = (sent[0][0].src.mesh, sent[0][0].dst.mesh)
            self._step = transport.begin(meshes, sent, lambda: "; ".join(itertools.starmap(_title, sent)))
        self._runs = {i: _run(transport, move) for i, move in enumerate(moves)}
        self._results: list[Shards] = [[] for _ in moves]
        self._advance(dict.fromkeys(self._runs))

    def wait(self) -> list[Shards]:
        """The shards that each move made."""
        while self._runs:
            self._advance(self._answers())
        return self._results

    def _advance(self, answers: dict[int, Any]) -> None:
        requests = {}
        for i in list(self._runs):
            try:
                requests[i] = self._runs[i].send(answers[i])
            except StopIteration as done:
                self._results[i] = done.value
                del self._runs[i]
        self._answers = start_together(self._transport, self._step, requests)


def _title(plan: Plan, device: str) -> str:
    return plan.title if device == "cpu" else f"{plan.title} on {device}"


def _run(transport: Transport, move: Move) -> Run:
    plan, shards, device, into, borrow = move
    if device.type == "meta":
        shapes = map(plan.dst.local_shape, transport.positions(plan.dst.mesh))
        return into or [torch.empty(shape, dtype=plan.dst.dtype, device=device) for shape in shapes]
    if plan.communicates:  # one batch of messages cannot mix devices
        shards = [shard.to(device) for shard in shards]
    for step in plan.steps:
        last = step is plan.steps[-1]
        if isinstance(step, Exchange):
            shards = yield from _exchange(transport, step, shards, device, into if last else None, borrow or not last)
        else:
            shards = yield from _reduce(transport, step, shards)
    if into is not None and shards is not into:
        for target, shard in zip(into, shards, strict=True):
            target.copy_(shard)
        return into
    return [shard.to(device, copy=not (plan.steps or borrow)) for shard in shards]


class _Part(NamedTuple):
    """A rank's share of an exchange."""

    shape: tuple[int, ...]
    own: Transfer | None
    others: list[Transfer]


@functools.lru_cache(maxsize=1 << 13)
def _incoming(route: Route, position: int) -> _Part:
    rank, transfers = route.dst.mesh.ranks[position], route.incoming(position)
    own = next((t for t in transfers if route.src.mesh.ranks[t.sender] == rank), None)
    return _Part(route.dst.local_shape(position), own, [t for t in transfers if t is not own])


@functools.lru_cache(maxsize=1 << 13)
def _outgoing(route: Route, position: int) -> list[Transfer]:
    rank = route.src.mesh.ranks[position]
    return [t for t in route.outgoing(position) if route.dst.mesh.ranks[t.receiver] != rank]


@functools.lru_cache(maxsize=1 << 13)
def _with_group(step: Step, position: int, sending: bool) -> list[Transfer | None]:
    """The transfer to, or from, each rank of the group at `position`."""
    route, group = Route(step.src, step.dst), step.src.mesh.group(position, step.axes)
    return [route.between(position, peer) if sending else route.between(peer, position) for peer in group]


def _exchange(
    transport: Transport,
    step: Exchange,
    shards: Shards,
    device: torch.device,
    into: Shards | None,
    borrow: bool,
) -> Run:
    kind = collective_for(step) if transport.prefers_collectives(step.src.mesh, device) else None
    if kind in ("all_gather", "all_to_all"):
        return (yield from _collective_exchange(transport, step, shards))
    route, senders, receivers = step.route, step.src.mesh.ranks, step.dst.mesh.ranks
    held = dict(zip(transport.positions(step.src.mesh), shards, strict=True))
    swap, staged, results = Swap([], [], (step.src.mesh, step.axes, device) if kind else None), [], []
    for position, shard in held.items() if step.communicates else ():
        packed: dict[Region, torch.Tensor] = {}
        for transfer in _outgoing(route, position):
            if transfer.taken not in packed:
                packed[transfer.taken] = regions.pack(shard, transfer.taken)
            swap.sends.append(Message(senders[position], receivers[transfer.receiver], packed[transfer.taken]))
    for i, position in enumerate(transport.positions(step.dst.mesh)):
        shape, own, others = _incoming(route, position)
        if borrow and into is None and own and not others and all(len(s) == 1 for s in own.taken):
            results.append(regions.views(held[own.sender], own.taken)[0].reshape(shape).to(device))
            continue
        out = torch.empty(shape, dtype=step.dst.dtype, device=device) if into is None else into[i]
        results.append(out)
        if own:
            regions.copy(out, own.put, held[own.sender], own.taken)
        elif route.opened and not others:
            out.fill_(identity(step.dst.reduction, out.dtype))
        for transfer in others:
            buffer = regions.direct(out, transfer.put)
            if buffer is None:
                buffer = out.new_empty(size_of(transfer.put))
                staged.append((out, transfer.put, buffer))
            swap.receives.append(Message(senders[transfer.sender], receivers[position], buffer))
    if step.communicates:
        yield swap
    for out, region, buffer in staged:
        regions.unpack(out, region, buffer)
    return results if into is None else into


def _collective_exchange(transport: Transport, step: Exchange, shards: Shards) -> Run:
    mesh = step.src.mesh
    positions = transport.positions(mesh)
    if collective_for(step) == "all_gather":
        flat = [_whole_row(step, p, shard) for p, shard in zip(positions, shards, strict=True)]
        answers = yield Collective("all_gather", mesh, step.axes, "", flat)
    else:
        rows = [_rows(step, p, shard) for p, shard in zip(positions, shards, strict=True)]
        answers = yield Collective("all_to_all", mesh, step.axes, "", rows)
    pairs = zip(positions, answers, strict=True)
    return [_assemble(step.dst.local_shape(p), _with_group(step, p, False), rows) for p, rows in pairs]


def _reduce(transport: Transport, step: Step, shards: Shards) -> Run:
    mesh, reduction = step.src.mesh, step.src.reduction
    if isinstance(step, AllReduce):
        totals = yield Collective("all_reduce", mesh, step.axes, reduction, [s.reshape(-1) for s in shards])
        return [total.view(shard.shape) for total, shard in zip(totals, shards, strict=True)]
    positions = transport.positions(mesh)
    padded = isinstance(step, ReduceScatter) and step.padded
    if isinstance(step, Pad | ReduceScatter) and not padded:
        shards = [_rows(step, p, shard) for p, shard in zip(positions, shards, strict=True)]
    if isinstance(step, ReduceScatter):
        shards = yield Collective("reduce_scatter", mesh, step.axes, reduction, shards)
    if isinstance(step, Pad) or padded:
        return shards
    own = [_with_group(step, p, True)[mesh.group(p, step.axes).index(p)] for p in positions]
    return [
        _assemble(step.dst.local_shape(p), [transfer], row[None])
        for p, transfer, row in zip(positions, own, shards, strict=True)
    ]


def _whole_row(step: Exchange, position: int, shard: torch.Tensor) -> torch.Tensor:
    """What a rank gives to an all-gather: all of `shard`, and then zeros up to the longest of its group."""
    transfer = _with_group(step, position, True)[0]
    row = regions.pack(shard, transfer.taken).view(-1) if transfer else shard.flatten()
    padding = _longest(step, position) - len(row)
    return torch.cat([row, row.new_zeros(padding)]) if padding else row


@functools.lru_cache(maxsize=1 << 13)
def _longest(step: Exchange, position: int) -> int:
    return max(size_of(transfer.put) if transfer else 0 for transfer in _with_group(step, position, False))


def _rows(step: Step, position: int, shard: torch.Tensor) -> torch.Tensor:
    """A row for each rank of the group, holding its piece of `shard` and then zeros."""
    pieces = [t and t.taken for t in _with_group(step, position, True)]
    if _in_rows(shard, pieces):
        return shard.view(len(pieces), -1)
    sizes = [0 if piece is None else size_of(piece) for piece in pieces]
    rows = (shard.new_empty if min(sizes) == max(sizes) else shard.new_zeros)(len(pieces), max(sizes))
    for row, piece in zip(rows, pieces, strict=True):
        if piece is not None:
            regions.pack(shard, piece, row)
    return rows


def _assemble(shape: tuple[int, ...], transfers: Sequence[Transfer | None], rows: torch.Tensor) -> torch.Tensor:
    """The shard that these transfers fill, one from each row."""
    pieces = [t and t.put for t in transfers]
    if rows.is_contiguous() and rows.numel() == math.prod(shape) and _in_rows(rows.view(shape), pieces):
        return rows.view(shape)
    shard = rows.new_empty(shape)
    for row, piece in zip(rows, pieces, strict=True):
        if piece is not None:
            regions.unpack(shard, piece, row)
    return shard


def _in_rows(shard: torch.Tensor, pieces: Sequence[Any]) -> bool:
    """Whether the pieces already lie one after another in `shard`, and fill it."""
    size = shard.numel() // len(pieces)
    for i, piece in enumerate(pieces):
        view = None if piece is None else regions.direct(shard, piece)
        if view is None or view.numel() != size or view.storage_offset() != shard.storage_offset() + i * size:
            return False
    return shard.is_contiguous() and size * len(pieces) == shard.numel()
