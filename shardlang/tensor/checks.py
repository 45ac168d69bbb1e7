"""Checks that the ranks hold the data that the specs say they do."""

from __future__ import annotations

import functools
import weakref
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError, user_line
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.rules.call import leaves_of
from shardlang.runtime import settings
from shardlang.runtime.buckets import as_bytes
from shardlang.runtime.distributed import Distributed
from shardlang.runtime.job import transport_for
from shardlang.runtime.tickets import camps
from shardlang.runtime.transport import Transport
from shardlang.tensor import watch
from shardlang.tensor.held import Held
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.task import Task


def transport(mesh: Mesh) -> Transport:
    """The transport of `mesh`. Under `SHARDLANG_CHECK=1`, its first real use turns on the check of every op."""
    found = transport_for(mesh)
    if isinstance(found, Distributed):
        _check_every_op_if_asked()
    return found


def checksum(tensor: torch.Tensor) -> str:
    if tensor.is_meta:
        return "no data"
    data = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return f"checksum {zlib.crc32(as_bytes(data).numpy().data):08x}"


def same_data(tensors: Mapping[str, tuple[torch.Tensor, Layout]], transport: Transport, once: bool) -> None:
    """Raise on every rank unless all passed the same tensors, to be laid out alike."""
    layouts = [layout for _, layout in tensors.values()]
    mesh = layouts[0].mesh
    what = "shard " + "; ".join(f'{layout.shape} {layout.dtype} as "{layout.spec}"' for layout in layouts)
    sums = transport.share(mesh, f"{what} on {mesh!r}", lambda: [checksum(t) for t, _ in tensors.values()], once)
    for name, column in zip(tensors, zip(*sums, strict=True), strict=False):
        if len(set(column)) > 1:
            transport.forget(mesh, f"{what} on {mesh!r}")
            raise ShardingError(
                f"the ranks passed different data for {name} at {user_line()}\n"
                f"{camps(dict(zip(sorted(mesh.ranks), column, strict=True)))}\n"
                "  Seed all ranks alike, or pass source=0 to send one rank's data, or use from_local."
            )


@functools.cache
def _check_every_op_if_asked() -> None:
    if settings.check_everything():
        watch.watch_forever(_EveryOp())


class _EveryOp(watch.Observer):
    """Compares each op, its plain operands and the replicas of its sharded ones, between ranks."""

    def __init__(self) -> None:
        self._per_shard: weakref.WeakSet = weakref.WeakSet()  # storages of a kernel's own state, such as its seed

    def computed(self, task: Task, operands: Sequence[Held], scalars: Sequence[Any], results: Sequence[Held]) -> None:
        self._per_shard.update(shard.untyped_storage() for i in task.unchecked for shard in results[i].shards)

    def _is_comparable(self, tensor: torch.Tensor, mesh: Mesh) -> bool:
        if not isinstance(tensor, ShardedTensor):
            return tensor.layout == torch.strided
        return tensor.mesh == mesh and not any(s.untyped_storage() in self._per_shard for s in tensor._held.shards)

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: watch.Proceed) -> Any:
        tensors = leaves_of((args, kwargs), torch.Tensor)
        form = next((t._held.form for t in tensors if isinstance(t, ShardedTensor)), None)
        if form is not None and isinstance(form.transport, Distributed):
            tensors = [tensor for tensor in tensors if self._is_comparable(tensor, form.layout.mesh)]
            _compare(op, tensors, form.layout.mesh, form.transport)
        result = proceed(op, args, kwargs)
        if "empty" in op.__name__ and isinstance(result, ShardedTensor):
            for shard in result._held.shards:  # replicas of uninitialised memory would differ
                shard.zero_()
        return result


def _compare(op: Any, tensors: list[torch.Tensor], mesh: Mesh, transport: Transport) -> None:
    layouts = [t.sharding if isinstance(t, ShardedTensor) else Layout.whole(t.shape, mesh, t.dtype) for t in tensors]
    what = f"{op} of " + ", ".join(f'{layout.shape} {layout.dtype} "{layout.spec}"' for layout in layouts)
    with _torch.without_modes():
        sums = transport.share(
            mesh,
            what,
            lambda: [checksum(t._held.shards[0] if isinstance(t, ShardedTensor) else t) for t in tensors],
        )
    for i, layout in enumerate(layouts if sums else ()):
        replicas: dict[Any, dict[int, str]] = defaultdict(dict)
        for rank, row in zip(sorted(mesh.ranks), sums, strict=True):
            replicas[mesh.group(mesh.positions[rank], layout.replica_axes)][rank] = row[i]
        for group in replicas.values():
            if len(set(group.values())) > 1:
                kind = "replicated" if isinstance(tensors[i], ShardedTensor) else "plain"
                raise ShardingError(
                    f"{kind} operand {i} of {op} at {user_line()} differs between ranks\n{camps(group)}\n"
                    "  Every rank must hold the same values for it. Use from_local for data that is each rank's own."
                )
