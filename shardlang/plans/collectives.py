"""The collectives that per-shard code calls, as steps of a plan.

They are all one pattern. Each rank of a group sends each other rank a *block*: its whole tensor, or a piece of it
along the dimension `cut`. A rank then joins the blocks that it got along the dimension `join`, or else reduces them.

    psum          whole tensors, reduced        psum_scatter   pieces, reduced
    all_gather    whole tensors, joined         all_to_all     pieces, joined

`ppermute` sends whole tensors between some pairs only. The transpose of a pattern swaps `cut` with `join`.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
import torch

from shardlang.core import cuts
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.plans.steps import Plan, Step

Shape: TypeAlias = tuple[int, ...]
Lengths: TypeAlias = tuple[int, ...]  # of blocks along one dimension, by index in the group


@attrs.frozen(cache_hash=True)
class Pattern:
    axes: tuple[int, ...]  # a rank's index in its group counts along these, row by row
    cut: int | None = None
    join: int | None = None
    reduction: str = "sum"
    pairs: tuple[tuple[int, int], ...] | None = None

    @property
    def name(self) -> str:
        if self.pairs is not None:
            return "ppermute"
        if self.cut is None:
            return f"p{self.reduction}" if self.join is None else "all_gather"
        return "psum_scatter" if self.join is None else "all_to_all"

    @property
    def gives_all_the_same(self) -> bool:
        """Whether all ranks of a group get the same result."""
        return self.cut is None and self.pairs is None

    def transposed(self) -> Pattern:
        pairs = self.pairs and tuple(sorted((target, source) for source, target in self.pairs))
        return Pattern(self.axes, self.join, self.cut, "sum", pairs)

    def text(self, mesh: Mesh) -> str:
        parts = [f"{self.name} over {','.join(map(mesh.label, self.axes))}"]
        if self.cut is not None:
            parts.append(f"cutting dimension {self.cut}")
        if self.join is not None:
            parts.append(f"joining dimension {self.join}")
        if self.pairs is not None:
            parts.append(_pairs_text(self.pairs, mesh.count(self.axes)))
        return ", ".join(parts)


def _pairs_text(pairs: tuple[tuple[int, int], ...], size: int) -> str:
    """Short, and different for different pairs."""
    shifts = {(target - source) % size for source, target in pairs}
    if len(pairs) == size and len(shifts) == 1:
        return f"shifting by {shifts.pop()}"
    more = f" and more ({zlib.crc32(repr(pairs).encode()):08x})" if len(pairs) > 4 else ""
    return f"with pairs {list(pairs[:4])}{more}"


class Share(NamedTuple):
    """What one rank brings to a collective."""

    shape: Shape
    pieces: Lengths | None = None  # None cuts as a spec does


@functools.lru_cache(maxsize=1 << 14)
def index_along(mesh: Mesh, axes: tuple[int, ...], position: int) -> int:
    coords, index = mesh.coords(position), 0
    for axis in axes:
        index = index * mesh.shape[axis] + coords[axis]
    return index


@functools.lru_cache(maxsize=1024)
def groups_along(mesh: Mesh, axes: tuple[int, ...]) -> list[list[int]]:
    """For each position, the positions of its group, in order of index."""
    grid = np.moveaxis(np.arange(mesh.size).reshape(mesh.shape), axes, range(-len(axes), 0))
    found = {position: group for group in grid.reshape(-1, mesh.count(axes)).tolist() for position in group}
    return [found[position] for position in range(mesh.size)]


@functools.lru_cache(maxsize=4096)
def standard_pieces(size: int, grid: tuple[int, ...]) -> Lengths:
    """How a spec cuts a dimension of `size` over axes with the sizes `grid`."""
    return tuple(cuts.lengths((cuts.Factor(size, tuple(range(len(grid)))),), grid).ravel().tolist())


def with_size(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


@attrs.frozen(cache_hash=True)
class CalledCollective(Step):
    """One call of a collective by all ranks. Its tensors have no layout: `src` and `dst` only give mesh and dtype."""

    pattern: Pattern = attrs.field(kw_only=True)
    shares: tuple[Share, ...] = attrs.field(kw_only=True)  # by position
    asked_for: bool = attrs.field(kw_only=True)  # whether the user wrote it

    @property
    def moves(self) -> bool:
        return not self.asked_for and (self.pattern.join is not None or self.pattern.pairs is not None)

    @property
    def kind(self) -> str:
        return self.pattern.name

    @property
    def mesh(self) -> Mesh:
        return self.src.mesh

    @functools.cached_property
    def plan(self) -> Plan:
        return Plan(self.src, self.dst, (self,))

    @functools.cached_property
    def is_even(self) -> bool:
        """Whether all blocks have one shape."""
        return len(set(self.shares)) == 1 and (self.pattern.cut is None or len(set(self.pieces(0))) == 1)

    def group(self, position: int) -> list[int]:
        return groups_along(self.mesh, self.pattern.axes)[position]

    def index(self, position: int) -> int:
        return index_along(self.mesh, self.pattern.axes, position)

    def pieces(self, position: int) -> Lengths:
        """The lengths into which a rank cuts its tensor."""
        shape, pieces = self.shares[position]
        assert self.pattern.cut is not None
        return pieces or standard_pieces(shape[self.pattern.cut], tuple(self.mesh.shape[a] for a in self.pattern.axes))

    def senders(self, position: int) -> list[int]:
        """The positions that have a block for this one, in order of index. It may be among them itself."""
        group, pairs = self.group(position), self.pattern.pairs
        return group if pairs is None else [group[source] for source, target in pairs if group[target] == position]

    def receivers(self, position: int) -> list[int]:
        group, pairs = self.group(position), self.pattern.pairs
        return group if pairs is None else [group[target] for source, target in pairs if group[source] == position]

    def block(self, sender: int, receiver: int) -> Shape:
        shape, cut = self.shares[sender].shape, self.pattern.cut
        return shape if cut is None else with_size(shape, cut, self.pieces(sender)[self.index(receiver)])

    def joined(self, position: int) -> Lengths:
        """The lengths of the blocks that a rank joins."""
        join = self.pattern.join
        assert join is not None
        return tuple(self.block(sender, position)[join] for sender in self.group(position))

    def result_shape(self, position: int) -> Shape:
        return self._outcomes[position][0]

    def elements(self) -> np.ndarray:
        return np.array([received for _, received in self._outcomes], dtype=np.int64).reshape(self.mesh.shape)

    @functools.cached_property
    def _outcomes(self) -> list[tuple[Shape, int]]:
        """For each position, the shape of its result and the elements that it receives."""
        found: dict[int, tuple[Shape, int]] = {}
        for position in range(self.mesh.size):
            if position not in found:
                group = self.group(position)
                found.update(zip(group, self._outcomes_in(group), strict=True))
        return [found[position] for position in range(self.mesh.size)]

    def _outcomes_in(self, group: list[int]) -> list[tuple[Shape, int]]:
        pattern, shapes = self.pattern, [self.shares[position].shape for position in group]
        if pattern.pairs is not None:
            sources = {target: source for source, target in pattern.pairs}
            rows = ((i, sources.get(i, i)) for i in range(len(group)))
            return [(shapes[source], 0 if source == i else math.prod(shapes[source])) for i, source in rows]
        self._check_fit(group)
        if pattern.cut is None and pattern.join is None:  # each rank reduces one chunk, and gets the other chunks
            size, peers, places = math.prod(shapes[0]), len(group), self.mesh.group(group[0], self.axes)
            chunks = {position: size // peers + (place < size % peers) for place, position in enumerate(places)}
            return [(shapes[0], (peers - 2) * chunks[position] + size) for position in group]
        blocks = np.repeat(np.array(shapes, dtype=np.int64)[:, None], len(group), axis=1)  # by sender and receiver
        if pattern.cut is not None:
            blocks[:, :, pattern.cut] = [self.pieces(position) for position in group]
        results, sizes = blocks[0].copy(), blocks.prod(axis=2)
        if pattern.join is not None:
            results[:, pattern.join] = blocks[:, :, pattern.join].sum(axis=0)
        return list(zip(map(tuple, results.tolist()), (sizes.sum(axis=0) - sizes.diagonal()).tolist(), strict=True))

    def _check_fit(self, group: Sequence[int]) -> None:
        join, shares = self.pattern.join, [self.shares[position] for position in group]
        free = shares if join is None else [with_size(share.shape, join, 0) for share in shares]
        if len(set(free)) > 1:
            odd = next(position for position, own in zip(group, free, strict=True) if own != free[0])
            shapes = " and ".join(f"{self.shares[p].shape} on rank {self.mesh.ranks[p]}" for p in (group[0], odd))
            advice = "The shapes must be equal." if join is None else f"They may differ only in dimension {join}."
            raise ShardingError(f"{self.pattern.text(self.mesh)} got shapes {shapes}.\n  {advice}")

    def __str__(self) -> str:
        sizes = "" if len(set(self.shares)) == 1 else " on the first rank"
        return f"{self.pattern.text(self.mesh)}: {self.src.shape}{sizes}"


@functools.lru_cache(maxsize=4096)
def collective_step(
    mesh: Mesh, pattern: Pattern, dtype: torch.dtype, shares: tuple[Share, ...], asked_for: bool = True
) -> CalledCollective:
    """Raises if the ranks' shapes do not fit together."""
    layout, axes = Layout.whole(shares[0].shape, mesh, dtype), tuple(sorted(pattern.axes))
    step = CalledCollective(layout, layout, axes, pattern=pattern, shares=shares, asked_for=asked_for)
    step.result_shape(0)
    return step
