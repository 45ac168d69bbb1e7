"""The slices of the mesh that a pipeline's stages run on, and tensors as this process's shards of them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.nn.modules import Axes
from shardlang.runtime.transport import NO_DATA, Shards, Transport
from shardlang.tensor.abstract import AbstractValue, abstract_value
from shardlang.tensor.local_shards import LocalShards, TensorMeta, meta_of
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.write_through import current


@attrs.frozen(eq=False)
class Slices:
    """A mesh, cut along its pipeline `axes`. The slices are numbered as the schedule's ranks are."""

    mesh: Mesh
    axes: tuple[int, ...]
    transport: Transport
    _spanning: dict[frozenset[int], Mesh] = attrs.Factory(dict)

    @staticmethod
    def of(mesh: Mesh, axis: Axes, transport: Transport) -> Slices:
        given: list[Any] = list(axis) if isinstance(axis, tuple | list) else [axis]
        axes = tuple(map(mesh.axis_number, given))
        if not axes or len(set(axes)) < len(axes):
            raise ShardingError(f"axis={axis!r} must name the mesh axis of the stages, or several, each once")
        return Slices(mesh, axes, transport)

    @functools.cached_property
    def meshes(self) -> list[Mesh]:
        return [self.spanning([i]) for i in range(self.mesh.count(self.axes))]

    def spanning(self, indices: Iterable[int]) -> Mesh:
        """The smallest part of the mesh that has these slices. Over several axes it may have others too."""
        if (key := frozenset(indices)) not in self._spanning:
            part, columns = self.mesh, np.unravel_index(list(key), [self.mesh.shape[axis] for axis in self.axes])
            for axis, column in zip(self.axes, columns, strict=True):
                part = part.slice(axis, column)
            self._spanning[key] = part
        return self._spanning[key]

    @property
    def label(self) -> str:
        return ",".join(map(self.mesh.label, self.axes))

    @functools.cached_property
    def here(self) -> list[int]:
        """The slices that this process runs: one on a real rank, and all when simulated."""
        return [i for i, mesh in enumerate(self.meshes) if self.transport.positions(mesh)]

    @functools.cached_property
    def traced_on(self) -> Mesh:
        """The mesh of all stages' programs. A simulation runs every slice's shards through the first one's."""
        return self.meshes[next(iter(self.here), 0)].alone()

    @property
    def bandwidth(self) -> float:
        """Between two slices."""
        return min(self.mesh.links[axis].bandwidth for axis in self.axes)

    def of_stage(self, stage: int) -> int:
        return stage % len(self.meshes)

    def describe(self, tensor: torch.Tensor) -> AbstractValue:
        """The tensor as a stage will have it."""
        meta = abstract_value(tensor)
        if meta.device.type == "meta":
            name = vars(tensor).get("_shardlang_name", "an argument")
            raise ShardingError(f"{name} is on the meta device: give it values first, as shardlang.load does")
        if not isinstance(meta, TensorMeta):
            return meta
        if meta.layout.mesh.parent != self.mesh.parent:
            raise ShardingError(
                f"a pipeline on {self.mesh!r} got a tensor on {meta.layout.mesh!r}: shard it on the pipeline's mesh"
            )
        return meta.with_layout(self.within_a_slice(meta.layout).on(self.traced_on)).on(NO_DATA)

    def within_a_slice(self, layout: Layout) -> Layout:
        return _without(layout, self.axes)

    def holds(self, tensor: torch.Tensor, index: int) -> bool:
        """Whether a slice has all of a tensor already."""
        if not isinstance(tensor, ShardedTensor):
            return True
        layout = current(tensor._local).meta.layout
        if layout.mesh is self.meshes[index] and not layout.pending:
            return True
        return layout == self.within_a_slice(layout) and self.meshes[index].ranks[0] in layout.mesh.positions

    def shards_of(self, tensor: torch.Tensor, index: int) -> Shards:
        """What a program on a slice takes for a tensor that the slice holds."""
        if not isinstance(tensor, ShardedTensor):
            return [tensor]
        local, mesh = current(tensor._local), self.meshes[index]
        if local.meta.layout.mesh is mesh:
            return local.shards
        held = dict(zip(local.meta.positions, local.shards, strict=True))
        return [held[local.meta.layout.mesh.positions[mesh.ranks[p]]] for p in self.transport.positions(mesh)]

    def meta_on(self, meta: AbstractValue, index: int) -> TensorMeta:
        """A program's value as a tensor on a slice. A plain one is replicated there."""
        mesh = self.meshes[index]
        if isinstance(meta, TensorMeta):
            return meta_of(meta.layout.on(mesh), meta.stride, meta.device, self.transport, meta.traits)
        return meta_of(Layout.whole(meta.shape, mesh, meta.dtype), meta.stride, meta.device, self.transport)

    def local(self, meta: AbstractValue, index: int, shards: Sequence[torch.Tensor]) -> LocalShards:
        """The same with its shards, of which there are none if the slice is another process's."""
        placed = self.meta_on(meta, index)
        copies = 1 if isinstance(meta, TensorMeta) else len(placed.positions)
        return LocalShards(placed, [*shards, *(shard.clone() for shard in shards for _ in range(copies - 1))])


@functools.lru_cache(maxsize=4096)
def _without(layout: Layout, axes: tuple[int, ...]) -> Layout:
    return layout.reduced().without(axes)
