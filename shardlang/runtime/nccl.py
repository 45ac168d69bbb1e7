"""The collectives that a GPU backend such as NCCL runs itself, and the process groups in which they run.

NCCL's sums go round a ring and are rounded at every hop, so in 16 bits their error grows with the number of
ranks. Those sums, and the reductions of dtypes that it lacks, are an all-to-all and a local `combine` instead.
That sends the ring's bytes, and gives the bits of the simulated mesh. Its max and min of floats drop NaN, so
floats are compared as integers of their own width. It has none of 16 bits, so short floats take the all-to-all.
"""

from __future__ import annotations

import datetime
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardlang import _torch
from shardlang.core.mesh import Mesh
from shardlang.runtime import environment
from shardlang.runtime.buckets import as_bytes
from shardlang.runtime.collective_log import digest
from shardlang.runtime.transport import WaitFn, combine

_WIDE = (torch.float32, torch.float64, torch.int32, torch.int64)
_SHORT = (torch.float16, torch.bfloat16)
_INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
_COMPARED_AS = {torch.bool: torch.uint8, torch.float32: torch.int32, torch.float64: torch.int64}
_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
# torch 2.13 renamed these two.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


def adds_exactly(reduction: str, dtype: torch.dtype, ranks: int) -> bool:
    """Whether adding the terms one at a time, in their own dtype, is as accurate as `combine`."""
    return reduction == "sum" and (dtype in _WIDE or (dtype in _SHORT and ranks <= 2))


def _to_ordered(data: torch.Tensor, reduction: str) -> torch.Tensor:
    """Integers in the order of `data`, in new memory. NaN becomes the one that wins `reduction`."""
    bits = data.view(_COMPARED_AS.get(data.dtype, data.dtype))
    if not data.is_floating_point():
        return bits.clone()
    limits = torch.iinfo(bits.dtype)
    return _flip_negatives(bits).masked_fill_(data.isnan(), limits.max if reduction == "max" else limits.min)


def _from_ordered(ordered: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `_to_ordered`. The least and the greatest integer both give a NaN."""
    return (_flip_negatives(ordered) if dtype.is_floating_point else ordered).view(dtype)


def _flip_negatives(bits: torch.Tensor) -> torch.Tensor:
    """A negative float's bits grow with its magnitude, so all but its sign are inverted."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


class NativeCollectives(NamedTuple):
    """The collectives of one process group. The shapes are those of `Collective`, and the data is contiguous."""

    group: Any
    size: int
    reduction: str
    run: Callable[..., WaitFn[None]]  # starts a function of `torch.distributed`; the result waits for it

    def all_gather(self, data: torch.Tensor) -> WaitFn[torch.Tensor]:
        out = data.new_empty(self.size, data.numel())
        return self._start(out, getattr(dist, _ALL_GATHER), as_bytes(out), as_bytes(data))

    def all_to_all(self, rows: torch.Tensor) -> WaitFn[torch.Tensor]:
        out = torch.empty_like(rows)
        return self._start(out, dist.all_to_all_single, as_bytes(out), as_bytes(rows), None, None)

    def uneven_all_to_all(self, data: torch.Tensor, sent: list[int], received: list[int]) -> WaitFn[torch.Tensor]:
        """Bytes, with the number for each rank and from each. A rank with none still takes part."""
        out = data.new_empty(sum(received))
        wait = self.run(lambda: [dist.all_to_all_single(out, data, received, sent, self.group, async_op=True)])
        return _after(wait, out)

    def reduce_scatter(self, rows: torch.Tensor) -> WaitFn[torch.Tensor]:
        if self._compares(rows.dtype):
            ordered = self._reduce_scatter(_to_ordered(rows, self.reduction))
            return lambda: _from_ordered(ordered(), rows.dtype)
        if adds_exactly(self.reduction, rows.dtype, self.size):
            return self._reduce_scatter(rows)
        terms = self.all_to_all(rows)
        return lambda: combine(terms().unbind(), self.reduction)

    def all_reduce(self, data: torch.Tensor) -> WaitFn[torch.Tensor]:
        if self._compares(data.dtype):
            ordered = self._all_reduce_in_place(_to_ordered(data, self.reduction))
            return lambda: _from_ordered(ordered(), data.dtype)
        if adds_exactly(self.reduction, data.dtype, self.size):
            return self._all_reduce_in_place(data.clone())
        length, padding = data.numel(), -data.numel() % self.size
        padded = torch.cat([data, data.new_zeros(padding)]) if padding else data
        part = self.reduce_scatter(padded.view(self.size, (length + padding) // self.size))

        def gather() -> torch.Tensor:
            whole = self.all_gather(part())().view(-1)
            return whole[:length] if padding else whole

        return gather

    def _compares(self, dtype: torch.dtype) -> bool:
        """Whether this is a max or a min that the backend can take of integers."""
        return self.reduction != "sum" and (dtype in _INTEGERS or dtype in _COMPARED_AS)

    def _reduce_scatter(self, rows: torch.Tensor) -> WaitFn[torch.Tensor]:
        out = rows.new_empty(rows.shape[1])
        return self._start(out, getattr(dist, _REDUCE_SCATTER), out, rows.view(-1), _OPS[self.reduction])

    def _all_reduce_in_place(self, data: torch.Tensor) -> WaitFn[torch.Tensor]:
        return self._start(data, dist.all_reduce, data, _OPS[self.reduction])

    def _start(self, out: torch.Tensor, collective: Callable[..., Any], *args: Any) -> WaitFn[torch.Tensor]:
        # The group goes by position. After an error, PyTorch looks up one that goes by name, and would not find it.
        wait = self.run(lambda: [collective(*args, self.group, async_op=True)] if out.numel() else [])
        return _after(wait, out)


def _after(wait: WaitFn[None], out: torch.Tensor) -> WaitFn[torch.Tensor]:
    def result() -> torch.Tensor:
        wait()
        return out

    return result


class ProcessGroups:
    """This rank's groups. Each is made at its first use, by its own ranks alone, who meet in `store`."""

    def __init__(self, store: dist.Store) -> None:
        self._store, self._world = store, dist.group.WORLD
        self._along: dict[Hashable, Any] = {}
        self._named: dict[str, Any] = {}

    def along(self, mesh: Mesh, axes: tuple[int, ...], backend: str) -> Any:
        """The group of the ranks that differ from this one only along `axes`. All of those must ask for it."""
        if (mesh, axes, backend) not in self._along:
            ranks = [mesh.ranks[p] for p in mesh.group(mesh.positions[dist.get_rank()], axes)]
            whole_job = len(ranks) == dist.get_world_size()
            self._along[mesh, axes, backend] = self._world if whole_job else self._group_of(ranks, backend)
        return self._along[mesh, axes, backend]

    def end_with_default_group(self) -> None:
        for name, group in self._named.items():
            _torch.end_with_default_group(group, name)

    def shut_down(self) -> None:
        """For when the default group has ended without them. It waits for the peers, so all go in one order."""
        for name in sorted(self._named):
            self._named.pop(name).shutdown()

    def _group_of(self, ranks: list[int], backend: str) -> Any:
        name = f"shardlang-{backend}-{digest(repr(ranks))}"
        if name not in self._named:
            # The watchdog keeps the time, and can name the cause, so the backend's own limit comes later.
            limit = datetime.timedelta(seconds=environment.backend_timeout())
            self._named[name] = _torch.new_local_group(ranks, name, self._connection, backend, limit)
        return self._named[name]

    @functools.cached_property
    def _connection(self) -> dist.Store:
        """A backend that waits for a peer holds its connection to the store, and the watchdog needs the first."""
        store: Any = self._store
        try:
            return store.clone()
        except RuntimeError:  # a store of the user's own making
            return store
