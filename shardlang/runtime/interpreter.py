"""Runs plans. Each step is a generator that yields one request to the transport and reads its answer."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Generator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from shardlang.core.cuts import axes_of
from shardlang.plans.halos import ReturnHalos
from shardlang.plans.routes import Region, Route, Transfer, size_of
from shardlang.plans.steps import AllGather, AllReduce, AllToAll, Exchange, Pad, Plan, ReduceScatter, Step
from shardlang.rules.call import dense_stride, same_strides
from shardlang.runtime.buckets import start_together
from shardlang.runtime.transport import Collective, Message, SendRecv, Shards, Transport, identity

_RequestGenerator: TypeAlias = Generator[SendRecv | Collective, Any, Shards]


class Move(NamedTuple):
    """A plan and its data. The result is new memory on `device`, unless it is written `into` given shards, or
    the caller only means to `borrow` it, in which case it may alias `shards`."""

    plan: Plan
    shards: Shards
    device: torch.device
    into: Shards | None = None
    borrow: bool = False
    history: int = 0  # of the data, which the ranks must agree on


class InFlightMoves:
    """Moves that are under way together. Their messages share buffers where they share a path."""

    def __init__(self, transport: Transport, moves: Sequence[Move]) -> None:
        self._transport, self._collective_id = transport, None
        if sent := [move for move in moves if move.plan.communicates and move.device.type != "meta"]:
            meshes, history = (sent[0].plan.src.mesh, sent[0].plan.dst.mesh), hash(tuple([m.history for m in sent]))
            key = tuple([(move.plan, move.device.type) for move in sent])
            self._collective_id = transport.begin(
                meshes, key, lambda: "; ".join(itertools.starmap(_title, key)), history
            )
        self._generators = {i: _run(transport, move) for i, move in enumerate(moves)}
        self._results: list[Shards] = [[] for _ in moves]
        self._advance(dict.fromkeys(self._generators))

    def wait(self) -> list[Shards]:
        """The shards that each move made."""
        while self._generators:
            self._advance(self._answers())
        return self._results

    def _advance(self, answers: dict[int, Any]) -> None:
        requests = {}
        for i in list(self._generators):
            try:
                requests[i] = self._generators[i].send(answers[i])
            except StopIteration as done:
                self._results[i] = done.value
                del self._generators[i]
        if requests:
            self._answers = start_together(self._transport, self._collective_id, requests)


def _title(plan: Plan, device: str) -> str:
    return plan.title if device == "cpu" else f"{plan.title} on {device}"


def _run(transport: Transport, move: Move) -> _RequestGenerator:
    plan, shards, device, into, borrow, _ = move
    if device.type == "meta":
        shapes = map(plan.dst.local_shape, transport.positions(plan.dst.mesh))
        return into or [torch.empty(shape, dtype=plan.dst.dtype, device=device) for shape in shapes]
    if plan.communicates:  # one batch of messages cannot mix devices
        shards = [shard if shard.device == device else shard.to(device) for shard in shards]
    for step in plan.steps:
        last = step is plan.steps[-1]
        if isinstance(step, ReturnHalos):
            shards = yield from _return_halos(transport, step, shards)
        elif isinstance(step, Exchange):
            shards = yield from _exchange(transport, step, shards, device, into if last else None, borrow or not last)
        else:
            shards = yield from _reduce(transport, step, shards)
    if into is not None and shards is not into:
        for target, shard in zip(into, shards, strict=True):
            target.copy_(shard)
        return into
    copy = not (plan.steps or borrow)
    return [shard.to(device, copy=copy) if copy or shard.device != device else shard for shard in shards]


class _Incoming(NamedTuple):
    """What a rank gets in an exchange: its new shard's shape, and the transfers from itself and from others."""

    shape: tuple[int, ...]
    own: Transfer | None
    others: list[Transfer]


@functools.lru_cache(maxsize=1 << 13)
def _incoming(route: Route, position: int) -> _Incoming:
    rank, transfers = route.dst.mesh.ranks[position], route.incoming(position)
    own = next((t for t in transfers if route.src.mesh.ranks[t.sender] == rank), None)
    return _Incoming(route.dst.local_shape(position), own, [t for t in transfers if t is not own])


@functools.lru_cache(maxsize=1 << 13)
def _outgoing(route: Route, position: int) -> list[Transfer]:
    rank = route.src.mesh.ranks[position]
    return [t for t in route.outgoing(position) if route.dst.mesh.ranks[t.receiver] != rank]


@functools.lru_cache(maxsize=1 << 13)
def _group_transfers(step: Step, position: int, sending: bool) -> list[Transfer | None]:
    """The transfer to, or from, each rank of the group at `position`."""
    route, group = Route(step.src, step.dst), step.src.mesh.group(position, step.axes)
    return [route.between(position, peer) if sending else route.between(peer, position) for peer in group]


@functools.lru_cache(maxsize=1 << 13)
def _collective_for(step: Exchange) -> Literal["all_gather", "all_to_all", "uneven_all_to_all"] | None:
    """Which of a backend's own collectives carries an exchange. Every rank comes to the same answer.

    None if a rank has only some of its group as peers, as in a shift or a permutation. Messages suit those.
    """
    if isinstance(step, AllGather):
        return "all_gather"
    if isinstance(step, AllToAll):
        return "all_to_all"
    if not step.communicates or not _joins_every_pair(step):
        return None
    return "all_gather" if _is_nearly_even_gather(step) else "uneven_all_to_all"


def _joins_every_pair(step: Exchange) -> bool:
    """Whether the step's axes all split the source, and split the target only in other dimensions, if at all."""
    src, dst, axes = step.src, step.dst, set(step.axes)
    if src.mesh != dst.mesh or step.shift or step.mirrored or step.route.opened or not axes <= set(src.split_axes):
        return False
    return not any(axes & set(axes_of(a)) and axes & set(axes_of(b)) for a, b in zip(src.cuts, dst.cuts, strict=True))


def _is_nearly_even_gather(step: Exchange) -> bool:
    """Whether each rank needs its group's whole shards, and padding those to one length at most doubles them."""
    if set(step.axes) & set(step.dst.split_axes):
        return False
    held, needed = step.src.counts(), step.dst.counts()
    keeps_all = (step.route.lacking == needed - held).all()
    padded = held.max(axis=step.axes, keepdims=True) * step.src.mesh.count(step.axes)
    return bool(keeps_all and (padded <= 2 * needed).all())


def _exchange(
    transport: Transport,
    step: Exchange,
    shards: Shards,
    device: torch.device,
    into: Shards | None,
    borrow: bool,
) -> _RequestGenerator:
    kind = _collective_for(step) if transport.prefers_collectives(step.src.mesh, device) else None
    if kind in ("all_gather", "all_to_all"):
        return (yield from _collective_exchange(transport, step, shards))
    route, senders, receivers = step.route, step.src.mesh.ranks, step.dst.mesh.ranks
    sources = dict(zip(transport.positions(step.src.mesh), shards, strict=True))
    sends, receives, staged, results = [], [], [], []
    for position, shard in sources.items() if step.communicates else ():
        packed: dict[Region, torch.Tensor] = {}
        for transfer in _outgoing(route, position):
            if transfer.taken not in packed:
                packed[transfer.taken] = _pack(shard, transfer.taken)
            sends.append(Message(senders[position], receivers[transfer.receiver], packed[transfer.taken]))
    for i, position in enumerate(transport.positions(step.dst.mesh)):
        shape, own, others = _incoming(route, position)
        if borrow and into is None and own and not others and all(len(s) == 1 for s in own.taken):
            results.append(_views(sources[own.sender], own.taken)[0].reshape(shape).to(device))
            continue
        out = torch.empty(shape, dtype=step.dst.dtype, device=device) if into is None else into[i]
        results.append(out)
        if own:
            copy_region(out, own.put, sources[own.sender], own.taken)
        elif route.opened and not others:
            out.fill_(identity(step.dst.reduction, out.dtype))
        for transfer in others:
            buffer = _contiguous_view(out, transfer.put)
            if buffer is None:
                buffer = out.new_empty(size_of(transfer.put))
                staged.append((out, transfer.put, buffer))
            receives.append(Message(senders[transfer.sender], receivers[position], buffer))
    if step.communicates:
        yield SendRecv(sends, receives, (step.src.mesh, step.axes, device) if kind else None)
    for out, region, buffer in staged:
        _unpack(out, region, buffer)
    return results if into is None else into


def _return_halos(transport: Transport, step: ReturnHalos, shards: Shards) -> _RequestGenerator:
    """Terms are added in a fixed order, so replicas get the same bits."""
    ranks, sends, receives, results = step.src.mesh.ranks, [], [], []
    terms: list[tuple[torch.Tensor, torch.Tensor]] = []
    for position, shard in zip(transport.positions(step.src.mesh), shards, strict=True):
        for transfer in _outgoing(step.route, position):
            sends.append(Message(ranks[position], ranks[transfer.receiver], _pack(shard, transfer.taken)))
        shape, own, others = _incoming(step.route, position)
        results.append(shard.new_zeros(shape))
        if own:
            terms += zip(_views(results[-1], own.put), _views(shard, own.taken), strict=True)
        for transfer in others:
            buffer = shard.new_empty(size_of(transfer.put))
            receives.append(Message(ranks[transfer.sender], ranks[position], buffer))
            terms += _with_flat_parts(_views(results[-1], transfer.put), buffer)
    if step.communicates:
        yield SendRecv(sends, receives, None)
    for block, term in terms:
        block.add_(term)
    return results


def _collective_exchange(transport: Transport, step: Exchange, shards: Shards) -> _RequestGenerator:
    mesh = step.src.mesh
    positions = transport.positions(mesh)
    if _collective_for(step) == "all_gather":
        flat = [_whole_row(step, p, shard) for p, shard in zip(positions, shards, strict=True)]
        answers = yield Collective("all_gather", mesh, step.axes, "", flat)
    else:
        rows = [_rows(step, p, shard) for p, shard in zip(positions, shards, strict=True)]
        answers = yield Collective("all_to_all", mesh, step.axes, "", rows)
    pairs = zip(positions, answers, strict=True)
    return [_from_rows(step, p, rows) for p, rows in pairs]


def _reduce(transport: Transport, step: Step, shards: Shards) -> _RequestGenerator:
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
    return [_from_own_row(step, p, row) for p, row in zip(positions, shards, strict=True)]


def _whole_row(step: Exchange, position: int, shard: torch.Tensor) -> torch.Tensor:
    """What a rank gives to an all-gather: all of `shard`, and then zeros up to the longest of its group."""
    transfer = _group_transfers(step, position, sending=True)[0]
    row = _pack(shard, transfer.taken).view(-1) if transfer else shard.flatten()
    padding = _longest_row(step, position) - len(row)
    return torch.cat([row, row.new_zeros(padding)]) if padding else row


@functools.lru_cache(maxsize=1 << 13)
def _longest_row(step: Exchange, position: int) -> int:
    transfers = _group_transfers(step, position, sending=False)
    return max(size_of(transfer.put) if transfer else 0 for transfer in transfers)


def _rows(step: Step, position: int, shard: torch.Tensor) -> torch.Tensor:
    """A row for each rank of the group, holding its region of `shard` and then zeros."""
    if grid := _grid(step, position, shard.stride()):
        return grid.view(shard).contiguous().view(grid.sizes[0], -1)
    regions = [t and t.taken for t in _group_transfers(step, position, sending=True)]
    sizes = [0 if region is None else size_of(region) for region in regions]
    rows = (shard.new_empty if min(sizes) == max(sizes) else shard.new_zeros)(len(regions), max(sizes))
    for row, region in zip(rows, regions, strict=True):
        if region is not None:
            _pack(shard, region, row)
    return rows


def _from_rows(step: Step, position: int, rows: torch.Tensor) -> torch.Tensor:
    """The shard that the group's transfers fill, one from each row."""
    shape, grid = step.dst.local_shape(position), _grid(step, position, None)
    if grid is None:
        return _assemble(shape, _group_transfers(step, position, sending=False), rows)
    return grid.filled(shape, rows)


def _from_own_row(step: Step, position: int, row: torch.Tensor) -> torch.Tensor:
    """The shard that a reduce-scatter has left in `row`."""
    shape, transfer, grid = _own_part(step, position)
    return _assemble(shape, [transfer], row[None]) if grid is None else grid.filled(shape, row[None])


def _assemble(shape: tuple[int, ...], transfers: Sequence[Transfer | None], rows: torch.Tensor) -> torch.Tensor:
    shard = rows.new_empty(shape)
    for row, transfer in zip(rows, transfers, strict=True):
        if transfer is not None:
            _unpack(shard, transfer.put, row)
    return shard


class _Grid(NamedTuple):
    """Regions of a shard that are equal blocks at equal distances, as when it is cut evenly.

    They are one strided view, with a first dimension for the ranks. So one copy moves them all, or none is needed.
    """

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    in_order: bool  # whether they lie one after another, from the start

    @staticmethod
    def of(regions: Sequence[Region | None], stride: tuple[int, ...]) -> _Grid | None:
        found = [[] if region is None else _blocks(region, stride) for region in regions]
        if any(len(blocks) != 1 for blocks in found):
            return None
        sizes, strides, offset = found[0][0]
        distance = found[1][0][2] - offset if len(found) > 1 else math.prod(sizes)
        expected = [[(sizes, strides, offset + i * distance)] for i in range(len(found))]
        if found != expected or distance < 0 or 0 in sizes:
            return None
        sizes, strides = (len(found), *sizes), (distance, *strides)
        return _Grid(sizes, strides, offset, not offset and same_strides(sizes, strides, dense_stride(sizes)))

    def view(self, shard: torch.Tensor) -> torch.Tensor:
        return shard.as_strided(self.sizes, self.strides, shard.storage_offset() + self.offset)

    def filled(self, shape: tuple[int, ...], rows: torch.Tensor) -> torch.Tensor:
        """A contiguous shard of `shape`, with a row in each region. Rows may be padded."""
        if self.in_order and rows.is_contiguous() and rows.numel() == math.prod(shape) == math.prod(self.sizes):
            return rows.view(shape)
        shard = rows.new_empty(shape)
        self.view(shard).copy_(rows[:, : math.prod(self.sizes[1:])].view(self.sizes))
        return shard


@functools.lru_cache(maxsize=1 << 13)
def _grid(step: Step, position: int, sent_stride: tuple[int, ...] | None) -> _Grid | None:
    """That of what a rank sends from a shard with these strides; without them, of what it receives."""
    if sent_stride is not None:
        return _Grid.of([t and t.taken for t in _group_transfers(step, position, sending=True)], sent_stride)
    regions = [t and t.put for t in _group_transfers(step, position, sending=False)]
    return _Grid.of(regions, dense_stride(step.dst.local_shape(position)))


@functools.lru_cache(maxsize=1 << 13)
def _own_part(step: Step, position: int) -> tuple[tuple[int, ...], Transfer | None, _Grid | None]:
    shape, group = step.dst.local_shape(position), step.src.mesh.group(position, step.axes)
    transfer = _group_transfers(step, position, sending=True)[group.index(position)]
    return shape, transfer, _Grid.of([transfer and transfer.put], dense_stride(shape))


def _views(shard: torch.Tensor, region: Region) -> list[torch.Tensor]:
    """The region's blocks. Both ends of a transfer list blocks of the same shapes in the same order."""
    start = shard.storage_offset()
    return [shard.as_strided(sizes, strides, start + at) for sizes, strides, at in _blocks(region, shard.stride())]


def _contiguous_view(shard: torch.Tensor, region: Region) -> torch.Tensor | None:
    """The region as one contiguous view, if it is one."""
    blocks = _views(shard, region)
    return blocks[0] if len(blocks) == 1 and blocks[0].is_contiguous() else None


def _pack(shard: torch.Tensor, region: Region, into: torch.Tensor | None = None) -> torch.Tensor:
    """The region's elements, contiguous; a view of the shard where that is possible."""
    blocks = _views(shard, region)
    if into is None:
        if len(blocks) == 1:
            return blocks[0].contiguous()
        into = shard.new_empty(size_of(region))
    for block, part in _with_flat_parts(blocks, into):
        part.copy_(block)
    return into


def _unpack(shard: torch.Tensor, region: Region, flat: torch.Tensor) -> None:
    for block, part in _with_flat_parts(_views(shard, region), flat):
        block.copy_(part)


def copy_region(target: torch.Tensor, put: Region, source: torch.Tensor, taken: Region) -> None:
    for to, block in zip(_views(target, put), _views(source, taken), strict=True):
        if 1 in to.shape:  # a block that is copied onto itself must have the same strides, also where they mean nothing
            to, block = to.squeeze(), block.squeeze()
        to.copy_(block)


def _with_flat_parts(blocks: list[torch.Tensor], flat: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    ends = itertools.accumulate(block.numel() for block in blocks)
    return [(b, flat[end - b.numel() : end].view(b.shape)) for b, end in zip(blocks, ends, strict=True)]


@functools.lru_cache(maxsize=1 << 13)
def _blocks(region: Region, stride: tuple[int, ...]) -> list[tuple[tuple[int, ...], tuple[int, ...], int]]:
    """The sizes, strides and offset of each block, in a shard with this `stride`."""
    found = []
    for block in itertools.product(*region):
        levels = [
            (count, gap * unit) for unit, stripe in zip(stride, block, strict=True) for count, gap in stripe.levels
        ]
        offset = sum(stripe.start * unit for unit, stripe in zip(stride, block, strict=True))
        found.append((tuple(count for count, _ in levels), tuple(gap for _, gap in levels), offset))
    return found
