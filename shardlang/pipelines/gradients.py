"""A step's gradients: added up on each slice over the micro-batches, and then reduced once."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.pipelines.slices import Slices
from shardlang.runtime.transport import Shards
from shardlang.tensor.abstract import AbstractValue
from shardlang.tensor.actions import cast, to_layout
from shardlang.tensor.gradients import GradientReducer, gradient_meta
from shardlang.tensor.local_shards import LocalShards, dense_meta
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.slices import on_mesh


class Gradients:
    """`givers` has, for each tensor with a gradient, the slices that give a term of it. It is the same on all ranks."""

    def __init__(self, slices: Slices, givers: Mapping[torch.Tensor, Collection[int]]) -> None:
        self.slices, self.givers = slices, givers
        self._terms: dict[tuple[int, int], dict[AbstractValue, LocalShards]] = collections.defaultdict(dict)

    def add(self, tensor: torch.Tensor, index: int, meta: AbstractValue, shards: Shards) -> Shards:
        """Add a term that slice `index` has made. Returns the sum's shards, which are those of its first term."""
        terms = self._terms[id(tensor), index]
        if meta in terms:
            add_to(terms[meta].shards, shards)
        else:
            term = self.slices.local(meta, index, shards)
            dtype = gradient_meta(tensor, meta.dtype).dtype if _has_reducer(tensor) else meta.dtype  # type: ignore[arg-type]
            terms[meta] = term if dtype is meta.dtype else cast(term, dtype)
        return terms[meta].shards

    def finish(self) -> None:
        """Add the sums to `.grad`. A rank outside a parameter's slice gives it a gradient with no shards."""
        reducer, shared = self.slices.transport.owned(GradientReducer), []
        for tensor, givers in self.givers.items():
            index = min(givers)
            if len(givers) > 1 or not _has_reducer(tensor) or tensor.mesh != self.slices.meshes[index]:  # type: ignore[attr-defined]
                shared.append(tensor)
                continue
            terms = list(self._terms.pop((id(tensor), index), {}).values())
            for term in terms or [LocalShards(gradient_meta(tensor, tensor.dtype), [])]:  # type: ignore[arg-type]
                reducer.accumulate(tensor, term)  # type: ignore[arg-type]
        reducer.wait()  # the buckets below join several slices, and must not depend on what each has sent so far
        others = {}
        for tensor in shared:
            total = self._across_slices(tensor)
            if not isinstance(tensor, ShardedTensor):
                others[tensor] = total.full()
            elif _has_reducer(tensor):
                reducer.accumulate(tensor, on_mesh([total], tensor.mesh)[0]._local)
            else:
                others[tensor] = on_mesh([total], tensor.mesh)[0].to(tensor.dtype)
        reducer.wait()
        if others:
            torch.autograd.backward(list(others), list(others.values()))

    def _across_slices(self, tensor: torch.Tensor) -> ShardedTensor:
        """The gradient on the slices that give it, each of which has reduced its own term, with their sum pending."""
        slices, givers = self.slices, sorted(self.givers[tensor])
        if _has_reducer(tensor):
            layout = gradient_meta(tensor, tensor.dtype).layout  # type: ignore[arg-type]
        else:
            layout = getattr(tensor, "sharding", None) or Layout.whole(tensor.shape, slices.mesh, tensor.dtype)
        layout, held = slices.within_a_slice(layout), dict[int, torch.Tensor]()
        group = slices.spanning(givers)
        meta = dense_meta(layout.on(group).with_pending(slices.axes), tensor.device, slices.transport)
        for index in set(givers).intersection(slices.here):
            mesh = slices.meshes[index]
            parts: list[Any] = [
                wrap(to_layout(term, layout.on(mesh), borrow=True))
                for term in self._terms.pop((id(tensor), index)).values()
            ]
            local = functools.reduce(torch.add, parts)._local
            held |= {
                mesh.ranks[p]: shard.contiguous() for p, shard in zip(local.meta.positions, local.shards, strict=True)
            }
        ranks = [group.ranks[position] for position in meta.positions]
        for rank, shape in zip(ranks, meta.local_shapes, strict=True):
            if rank not in held:
                held[rank] = torch.zeros(shape, dtype=meta.dtype, device=meta.device)
        return wrap(LocalShards(meta, [held[rank] for rank in ranks]))


def add_to(totals: Shards, shards: Shards) -> None:
    """A plain term has one shard for all of a simulated slice's ranks."""
    for total, shard in zip(totals, itertools.cycle(shards)):
        total.add_(shard)


def _has_reducer(tensor: torch.Tensor) -> bool:
    """Whether its gradient can go straight to the reducer. Any other goes through autograd, which runs the hooks."""
    return isinstance(tensor, ShardedTensor) and tensor._gradient is not None and not _torch.count_hooks(tensor)
