"""Checks that the ranks hold the data that the specs say they do."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.cuts import axes_of
from shardlang.core.errors import ShardingError, user_line
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.rules.call import leaves_of
from shardlang.runtime import environment
from shardlang.runtime.collective_log import digest, format_by_rank
from shardlang.runtime.distributed import Distributed
from shardlang.runtime.job import transport_for
from shardlang.runtime.transport import Transport
from shardlang.tensor import observers
from shardlang.tensor.actions import Task
from shardlang.tensor.history import OWN_DATA, checksum
from shardlang.tensor.local_shards import LocalShards
from shardlang.tensor.sharded import ShardedTensor


def transport(mesh: Mesh) -> Transport:
    """The transport of `mesh`. Under `SHARDLANG_CHECK=1`, its first real use turns on the check of every op."""
    found = transport_for(mesh)
    if isinstance(found, Distributed):
        _check_every_op_if_asked()
    return found


def same_data(tensors: Mapping[str, tuple[torch.Tensor, Layout]], transport: Transport, once: bool) -> None:
    """Raise on every rank unless all passed the same tensors, to be laid out alike."""
    layouts = [layout for _, layout in tensors.values()]
    mesh = layouts[0].mesh
    what = "shard " + "; ".join(f'{layout.shape} {layout.dtype} as "{layout.spec}"' for layout in layouts)
    what += f" on {mesh!r}"
    checksums = functools.cache(lambda: [checksum(tensor) for tensor, _ in tensors.values()])
    if transport.all_equal(mesh, what, checksums, once):
        return
    transport.forget(mesh, what)
    # Only the first tensor that differs is compared rank by rank.
    pairs = zip(checksums(), transport.broadcast(mesh, "the first rank's checksums", checksums()), strict=True)
    index = next((i for i, (own, first) in enumerate(pairs) if own != first), len(tensors))
    index = transport.reduce(mesh, "the first tensor that differs", index, min)
    column = transport.share(mesh, "the checksums of one tensor", lambda: checksums()[index])
    raise ShardingError(
        f"the ranks passed different data for {list(tensors)[index]} at {user_line()}\n"
        f"{format_by_rank(dict(zip(sorted(mesh.ranks), column, strict=True)))}\n"
        "  Seed all ranks alike, or pass source=0 to send one rank's data. "
        "For data that is each rank's own, use shard_batch or from_local."
    )


def compare_shards(
    shard: torch.Tensor,
    spec: Spec,
    unsized: Spec,
    mesh: Mesh,
    shape: tuple[int, ...] | None,
    transport: Transport,
    what: str,
) -> tuple[tuple[int, ...] | None, list[Any]]:
    """For `from_local` on real ranks: the whole shape, and every rank's sizes and dtype only if some do not fit it.

    Where `shape` is given, the ranks compare only the first time. `unsized` is `spec` without factor sizes.
    """
    if not isinstance(transport, Distributed):
        return shape, []
    (position,), whole = transport.positions(mesh), shape
    if shape is None:
        part_at = functools.partial(_part_of_shape, shard, unsized, mesh)
        if transport.has_peers:
            sizes = transport.reduce(mesh, what, part_at(position), _add_sizes)
        else:
            sizes = functools.reduce(_add_sizes, map(part_at, range(mesh.size)))
        whole = None if sizes is None else tuple(sizes)

    def verdict() -> str:
        with contextlib.suppress(ShardingError):  # the caller raises it again, on every rank
            if whole is not None and Layout(whole, spec, mesh).local_shape(position) == shard.shape:
                return str(shard.dtype)
        return f"position {position} does not fit"

    if transport.all_equal(mesh, what, verdict, once=shape is not None):
        return whole, []
    return shape, transport.share(mesh, what, lambda: [list(shard.shape), str(shard.dtype)])


def _part_of_shape(shard: torch.Tensor, unsized: Spec, mesh: Mesh, position: int) -> list[int] | None:
    """What this shard adds to each size. Along a dimension, one line of ranks counts: that through position 0."""
    try:
        cuts = Layout((0,) * shard.ndim, unsized, mesh).cuts
    except ShardingError:
        return None
    away = {axis for axis, coord in enumerate(mesh.coords(position)) if coord}
    return [size if away <= set(axes_of(cut)) else 0 for size, cut in zip(shard.shape, cuts, strict=True)]


def _add_sizes(left: list[int] | None, right: list[int] | None) -> list[int] | None:
    if left is None or right is None or len(left) != len(right):
        return None
    return [a + b for a, b in zip(left, right, strict=True)]


@functools.cache
def _check_every_op_if_asked() -> None:
    if environment.check_everything():
        observers.observe_forever(_EveryOp())


class _EveryOp(observers.Observer):
    """Compares each op, its plain operands and the replicas of its sharded ones, between ranks."""

    def __init__(self) -> None:
        self._per_shard: weakref.WeakSet = weakref.WeakSet()  # storages of a kernel's own state, such as its seed

    def computed(
        self, task: Task, operands: Sequence[LocalShards], scalars: Sequence[Any], results: Sequence[LocalShards]
    ) -> None:
        self._per_shard.update(shard.untyped_storage() for i in task.unchecked for shard in results[i].shards)

    def _is_comparable(self, tensor: torch.Tensor, mesh: Mesh) -> bool:
        if not isinstance(tensor, ShardedTensor):
            return tensor.layout == torch.strided
        return tensor.mesh == mesh and not any(s.untyped_storage() in self._per_shard for s in tensor._local.shards)

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        tensors = leaves_of((args, kwargs), torch.Tensor)
        meta = next((t._local.meta for t in tensors if isinstance(t, ShardedTensor)), None)
        if meta is not None and isinstance(meta.transport, Distributed) and meta.positions:
            tensors = [tensor for tensor in tensors if self._is_comparable(tensor, meta.layout.mesh)]
            _compare(op, tensors, meta.layout.mesh, meta.transport)
        result = proceed(op, args, kwargs)
        if "empty" in op.__name__ and isinstance(result, ShardedTensor):
            for shard in result._local.shards:  # replicas of uninitialised memory would differ
                shard.zero_()
        return result


def _compare(op: Any, tensors: list[torch.Tensor], mesh: Mesh, transport: Distributed) -> None:
    layouts = [t.sharding if isinstance(t, ShardedTensor) else Layout.whole(t.shape, mesh, t.dtype) for t in tensors]
    what = f"{op} of " + ", ".join(f'{layout.shape} {layout.dtype} "{layout.spec}"' for layout in layouts)
    with _torch.without_modes():
        own = [checksum(t._local.shards[0] if isinstance(t, ShardedTensor) else t) for t in tensors]
    if transport.reduce(mesh, what, imbalance(own, layouts, mesh.positions[transport.rank]), operator.add) == 0:
        return
    sums = transport.share(mesh, what, lambda: own)
    for i, layout in enumerate(layouts):
        replicas: dict[Any, dict[int, str]] = defaultdict(dict)
        for rank, row in zip(sorted(mesh.ranks), sums, strict=True):
            replicas[mesh.group(mesh.positions[rank], layout.replica_axes)][rank] = row[i]
        for group in replicas.values():
            if len(set(group.values())) > 1:
                kind = "replicated" if isinstance(tensors[i], ShardedTensor) else "plain"
                raise ShardingError(
                    f"{kind} operand {i} of {op} at {user_line()} differs between ranks\n{format_by_rank(group)}\n"
                    f"  {OWN_DATA}"
                )


def imbalance(checksums: list[str], layouts: list[Layout], position: int) -> int:
    """A number whose sum over the ranks is 0 if all replicas are equal, and otherwise only by a 2^-128 chance.

    Each of k replicas adds a hash of its checksum, except the first, which subtracts its own k - 1 times.
    """
    total = 0
    for i, (own, layout) in enumerate(zip(checksums, layouts, strict=True)):
        replicas = layout.mesh.group(position, layout.replica_axes)
        weight = 1 - len(replicas) if position == replicas[0] else 1
        total += weight * int(digest(f"{i} {replicas[0]} {own}"), 16)
    return total
