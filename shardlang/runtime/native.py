"""Collectives that the backend runs itself, as NCCL does.

Its sums go round a ring and are rounded at every hop, so in 16 bits their error grows with the number of
ranks. Those sums, and the reductions that it lacks or defines differently, are an all-to-all and a local
`combine` instead. That sends the ring's bytes, and gives the bits of the simulated mesh.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardlang.runtime.buckets import as_bytes
from shardlang.runtime.reductions import combine

Result = Callable[[], torch.Tensor]  # waits, and gives the output

_WIDE = (torch.float32, torch.float64, torch.int32, torch.int64)
_SHORT = (torch.float16, torch.bfloat16)
# torch 2.13 renamed these two.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


def adds_exactly(reduction: str, dtype: torch.dtype, ranks: int) -> bool:
    """Whether adding the terms one at a time, in their own dtype, is as accurate as `combine`."""
    return reduction == "sum" and (dtype in _WIDE or (dtype in _SHORT and ranks <= 2))


class Native(NamedTuple):
    """One step's collectives in one group. The shapes are those of `Collective`, and the data is contiguous."""

    group: Any
    size: int
    reduction: str
    run: Callable[..., Callable[[], None]]  # starts a function of `torch.distributed`; the result waits for it

    def all_gather(self, data: torch.Tensor) -> Result:
        out = data.new_empty(self.size, len(data))
        return self._start(out, getattr(dist, _ALL_GATHER), as_bytes(out), as_bytes(data))

    def all_to_all(self, rows: torch.Tensor) -> Result:
        out = torch.empty_like(rows)
        return self._start(out, dist.all_to_all_single, as_bytes(out), as_bytes(rows))

    def reduce_scatter(self, rows: torch.Tensor) -> Result:
        if adds_exactly(self.reduction, rows.dtype, self.size):
            out = rows.new_empty(rows.shape[1])
            return self._start(out, getattr(dist, _REDUCE_SCATTER), out, rows.view(-1))
        terms = self.all_to_all(rows)
        return lambda: combine(terms().unbind(), self.reduction)

    def all_reduce(self, data: torch.Tensor) -> Result:
        if adds_exactly(self.reduction, data.dtype, self.size):
            out = data.clone()
            return self._start(out, dist.all_reduce, out)
        length, padding = len(data), -len(data) % self.size
        padded = torch.cat([data, data.new_zeros(padding)]) if padding else data
        part = self.reduce_scatter(padded.view(self.size, len(padded) // self.size))
        return lambda: self.all_gather(part())().view(-1)[:length]

    def _start(self, out: torch.Tensor, collective: Callable[..., Any], *tensors: torch.Tensor) -> Result:
        wait = self.run(lambda: [collective(*tensors, group=self.group, async_op=True)] if out.numel() else [])

        def result() -> torch.Tensor:
            wait()
            return out

        return result
