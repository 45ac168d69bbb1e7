"""Buckets: which moves share one, and joining their requests, so that many small ones pay one latency."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from shardlang.runtime.transport import Collective, Message, SendRecv, Transport, WaitFn

ALONE_BYTES = 1 << 20  # a move this large is not worth copying into a bucket
BUCKET_BYTES = 4 << 20


def shares_bucket(nbytes: int, filled: int = 0) -> bool:
    """Whether a move of `nbytes` joins a bucket that holds `filled`. For gradients, prefetching and `jit` alike."""
    return nbytes < ALONE_BYTES and filled + nbytes <= BUCKET_BYTES


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory. Backends refuse some dtypes, but they all move bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`; or a copy, if it starts between 16-byte boundaries on a GPU, which some kernels there refuse."""
    return tensor.clone() if not tensor.is_cpu and tensor.storage_offset() * tensor.itemsize % 16 else tensor


def start_together(
    transport: Transport, collective_id: Any, requests: dict[int, SendRecv | Collective]
) -> WaitFn[dict[int, Any]]:
    """Start all `requests`. Calling the result waits, and gives the answer to each."""
    if len(requests) == 1:
        ((only, request),) = requests.items()
        answer = transport.start(collective_id, request)
        return lambda: {only: answer()}
    buckets: dict[Any, dict[int, Any]] = defaultdict(dict)
    for i, request in requests.items():
        if isinstance(request, SendRecv):
            buckets[_start_messages, request.within][i] = request
        else:
            dtype = request.data[0].dtype if request.data else None
            key = request.kind, request.mesh, request.axes, request.reduction, dtype
            buckets[_start_collectives, key][i] = request
    waits = [(bucket, start(transport, collective_id, list(bucket.values()))) for (start, _), bucket in buckets.items()]
    return lambda: {i: answer for bucket, wait in waits for i, answer in zip(bucket, wait(), strict=True)}


def _start_collectives(transport: Transport, collective_id: Any, requests: list[Collective]) -> WaitFn:
    if len(requests) == 1:
        alone = transport.start(collective_id, requests[0])
        return lambda: [alone()]
    by_rank = list(zip(*(request.data for request in requests), strict=True))
    widths = [[part.shape[-1] for part in parts] for parts in by_rank]
    wait = transport.start(collective_id, requests[0]._replace(data=[torch.cat(parts, dim=-1) for parts in by_rank]))

    def finish() -> list[list[torch.Tensor]]:
        split = [joined.split_with_sizes(sizes, -1) for joined, sizes in zip(wait(), widths, strict=True)]
        return [[aligned(parts[i]) for parts in split] for i in range(len(requests))]

    return finish


def _start_messages(transport: Transport, collective_id: Any, requests: list[SendRecv]) -> WaitFn:
    staged: list[tuple[torch.Tensor, list[torch.Tensor]]] = []
    merged = requests[0]
    if len(requests) > 1:
        outgoing = _by_pair([message for request in requests for message in request.sends])
        incoming = _by_pair([message for request in requests for message in request.receives])
        sends = [Message(*pair, torch.cat(parts)) for pair, parts in outgoing.items()]
        receives = [Message(*pair, parts[0].new_empty(sum(map(len, parts)))) for pair, parts in incoming.items()]
        staged = [(message.data, incoming[message.sender, message.receiver]) for message in receives]
        merged = SendRecv(sends, receives, merged.within)
    wait = transport.start(collective_id, merged)

    def finish() -> list[None]:
        wait()
        for joined, parts in staged:
            torch.split_with_sizes_copy(joined, list(map(len, parts)), out=parts)
        return [None] * len(requests)

    return finish


def _by_pair(messages: list[Message]) -> dict[tuple[int, int], list[torch.Tensor]]:
    parts = defaultdict(list)
    for sender, receiver, data in messages:
        parts[sender, receiver].append(as_bytes(data))
    return parts
