"""Runs the collectives that per-shard code calls, and passes the few numbers that the ranks need to plan one."""

from __future__ import annotations

import json
from typing import Any

import torch

from shardlang.core.mesh import Mesh
from shardlang.plans.collectives import CalledCollective
from shardlang.runtime.devices import CPU
from shardlang.runtime.transport import Collective, Message, SendRecv, Shards, Transport, combine

HEADER_BYTES = 128  # a longer value takes a second round
_LENGTH_BYTES = 4
_HEADERS = "an exchange inside shard_map or sharded_op"


def exchange(transport: Transport, mesh: Mesh, value: Any, history: int = 0) -> list[Any]:
    """Every real rank's JSON `value`, by position, with tuples for lists. It goes between hosts, and waits for no GPU.

    All exchanges are one kind of step, so ranks that have come to different places still hear each other.
    """
    collective_id = transport.begin((mesh,), _HEADERS, lambda: _HEADERS, history)

    def gathered(data: bytes, width: int) -> list[bytes]:
        row = torch.frombuffer(bytearray(data[:width].ljust(width)), dtype=torch.uint8)
        (rows,) = transport.start(collective_id, Collective("all_gather", mesh, tuple(range(mesh.ndim)), "", [row]))()
        return [row.tobytes() for row in rows.to(CPU).numpy()]

    text = json.dumps(value, separators=(",", ":")).encode()
    data = (_LENGTH_BYTES + len(text)).to_bytes(_LENGTH_BYTES, "little") + text
    rows = gathered(data, HEADER_BYTES)
    longest = max(int.from_bytes(row[:_LENGTH_BYTES], "little") for row in rows)
    if longest > HEADER_BYTES:
        rows = gathered(data, longest)
    decoded = {row: _with_tuples(json.loads(row[_LENGTH_BYTES:])) for row in set(rows)}
    by_rank = dict(zip(sorted(mesh.ranks), rows, strict=True))
    return [decoded[by_rank[rank]] for rank in mesh.ranks]


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def run_collective(transport: Transport, step: CalledCollective, tensors: Shards, agreed: bool) -> Shards:
    """The result at each position that this process owns, in new memory.

    If the ranks have `agreed` on the shapes already, a new set of shapes is not compared once more.
    """
    mesh, pattern, device = step.mesh, step.pattern, tensors[0].device
    positions = transport.positions(mesh)
    if device.type == "meta":
        return [tensors[0].new_empty(step.result_shape(position)) for position in positions]
    title = (lambda: pattern.text(mesh)) if agreed else (lambda: f"{step} {step.src.dtype} on {mesh!r}")
    collective_id = transport.begin((mesh,), pattern if agreed else step, title)
    tensors = [tensor.resolve_conj().resolve_neg() for tensor in tensors]

    def run(kind: Any, data: Shards) -> Shards:
        reduction = pattern.reduction if pattern.join is None else ""
        return transport.start(collective_id, Collective(kind, mesh, step.axes, reduction, data))()

    if pattern.gives_all_the_same and pattern.join is None:
        results = run("all_reduce", [tensor.reshape(-1) for tensor in tensors])
    elif pattern.name == "psum_scatter" and step.is_even:
        results = run("reduce_scatter", [_rows(step, p, tensor) for p, tensor in zip(positions, tensors, strict=True)])
    elif pattern.name == "all_gather" and step.is_even and transport.prefers_collectives(mesh, device):
        gathered = run("all_gather", [tensor.reshape(-1) for tensor in tensors])
        results = [_from_rows(step, position, rows) for position, rows in zip(positions, gathered, strict=True)]
    else:
        results = _by_messages(transport, collective_id, step, dict(zip(positions, tensors, strict=True)))
    shaped = (result.reshape(step.result_shape(p)) for p, result in zip(positions, results, strict=True))
    return [result.contiguous().detach() for result in shaped]


def _blocks(step: CalledCollective, position: int, tensor: torch.Tensor) -> dict[int, torch.Tensor]:
    """What a rank sends, by receiver."""
    if step.pattern.cut is None:
        return dict.fromkeys(step.receivers(position), tensor.contiguous())
    pieces = tensor.split_with_sizes(list(step.pieces(position)), step.pattern.cut)
    return dict(zip(step.group(position), pieces, strict=True))


def _rows(step: CalledCollective, position: int, tensor: torch.Tensor) -> torch.Tensor:
    """A rank's equal blocks, a row for each rank of its group. A transport wants them in order of rank."""
    by_rank = step.mesh.group(position, step.axes)
    if step.pattern.cut != 0 or list(by_rank) != step.group(position):
        blocks = _blocks(step, position, tensor)
        tensor = torch.stack([blocks[peer] for peer in by_rank])
    return tensor.reshape(len(by_rank), tensor.numel() // len(by_rank))


def _from_rows(step: CalledCollective, position: int, rows: torch.Tensor) -> torch.Tensor:
    by_rank = step.mesh.group(position, step.axes)
    if step.pattern.join == 0 and list(by_rank) == step.group(position):
        return rows
    blocks = {peer: row.view(step.shares[peer].shape) for peer, row in zip(by_rank, rows, strict=True)}
    return torch.cat([blocks[peer] for peer in step.group(position)], step.pattern.join or 0)


def _by_messages(
    transport: Transport, collective_id: Any, step: CalledCollective, tensors: dict[int, torch.Tensor]
) -> Shards:
    ranks, pattern = step.mesh.ranks, step.pattern
    sends, receives, arrived = [], [], []
    for position, tensor in tensors.items():
        blocks = _blocks(step, position, tensor)
        own = blocks.pop(position, None)
        sends += [Message(ranks[position], ranks[peer], block.contiguous()) for peer, block in blocks.items()]
        incoming = {s: tensor.new_empty(step.block(s, position)) for s in step.senders(position) if s != position}
        receives += [Message(ranks[sender], ranks[position], block) for sender, block in incoming.items()]
        arrived.append([incoming.get(sender, own) for sender in step.senders(position)])
    device = tensor.device
    as_one = pattern.pairs is None and transport.prefers_collectives(step.mesh, device)
    transport.start(collective_id, SendRecv(sends, receives, (step.mesh, step.axes, device) if as_one else None))()
    rows = zip(tensors.items(), arrived, strict=True)
    return [_result(step, position, tensor, blocks) for (position, tensor), blocks in rows]


def _result(step: CalledCollective, position: int, own: torch.Tensor, blocks: list[Any]) -> torch.Tensor:
    if not blocks:
        return own.new_zeros(own.shape)
    if step.pattern.join is not None:
        return torch.cat(blocks, step.pattern.join)
    if len(blocks) == 1 and step.senders(position) != [position]:
        return blocks[0]
    return combine(blocks, step.pattern.reduction)
