"""Who sends which block to whom in an exchange.

Source shards that differ partition the tensor, so each element that a rank needs has exactly one
source shard. A rank takes it from itself if it can, and otherwise from one of that shard's replicas.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from shardlang.core.cuts import axes_of, holding, overlaps, spread, tabulate
from shardlang.core.layout import Layout
from shardlang.core.stripes import Holding, Stripe, common

Coords: TypeAlias = tuple[int, ...]
Region: TypeAlias = tuple[tuple[Stripe, ...], ...]  # by dimension, in a shard's own indices


class Transfer(NamedTuple):
    """Region `taken` of the shard at position `sender` is region `put` of that at `receiver`."""

    sender: int
    receiver: int
    taken: Region
    put: Region


@attrs.frozen(cache_hash=True)
class Route:
    """The transfers that fill layout `dst` from layout `src`, on one mesh or between two."""

    src: Layout
    dst: Layout
    shift: tuple[int, ...] = ()
    mirrored: tuple[int, ...] = ()

    @functools.cached_property
    def opened(self) -> tuple[int, ...]:
        """The newly pending axes, along which only coordinate 0 takes the value."""
        return tuple(axis for axis in self.dst.pending if axis not in self.src.pending)

    @functools.cached_property
    def rotated(self) -> tuple[int, ...]:
        """Replica axes on which a rank's own coordinate would leave some replicas all the sending."""
        pairs = zip(self.src.cuts, self.dst.cuts, strict=True)
        tied = [axis for src, dst in pairs if axes_of(src) and src != dst for axis in axes_of(dst)]
        return tuple(axis for axis in tied if axis in self.src.replica_axes)

    @functools.cached_property
    def lacking(self) -> np.ndarray:
        """The elements that each rank needs and does not hold."""
        grid = self.dst.mesh.shape
        if self.src.mesh != self.dst.mesh:
            return np.reshape([self._fetched(p) for p in range(self.dst.mesh.size)], grid)
        needed = held = np.ones(grid, dtype=np.int64)
        for dim in range(self.dst.ndim):
            wanted, own = self._tables(dim)
            needed, held = needed * wanted, held * own
        return (needed - held) * tabulate(self.takes, self.opened, grid) if self.opened else needed - held

    def takes(self, coords: Coords) -> bool:
        return not any(coords[axis] for axis in self.opened)

    def incoming(self, receiver: int) -> list[Transfer]:
        """What fills the shard at position `receiver`, its own blocks included."""
        coords = self.dst.mesh.coords(receiver)
        if not self.takes(coords):
            return []
        options = [
            [(c, pair) for c in spread(axes_of(cut), self.src.mesh.shape) if (pair := self._meet(d, c, coords))]
            for d, cut in enumerate(self.src.cuts)
        ]
        return [
            Transfer(self._sender(block, receiver), receiver, taken, put)
            for block, taken, put in _products(options, self.src.mesh.ndim)
        ]

    def outgoing(self, sender: int) -> list[Transfer]:
        """What the shard at position `sender` gives, to itself too."""
        mesh, coords = self.dst.mesh, self.src.mesh.coords(sender)
        options = [
            [(c, pair) for c in spread(axes_of(cut), mesh.shape) if (pair := self._meet(d, coords, c))]
            for d, cut in enumerate(self.dst.cuts)
        ]
        copies = [a for a in range(mesh.ndim) if a not in self.dst.split_axes and a not in self.opened]
        return [
            Transfer(sender, receiver, taken, put)
            for block, taken, put in _products(options, mesh.ndim)
            for receiver in mesh.group(mesh.position(block), tuple(copies))
            if self._sender(coords, receiver) == sender
        ]

    def between(self, sender: int, receiver: int) -> Transfer | None:
        """What the source shard at `sender` has of the target shard at `receiver`, if anything."""
        source, target = self.src.mesh.coords(sender), self.dst.mesh.coords(receiver)
        pairs = [self._meet(dim, source, target) for dim in range(self.src.ndim)]
        if not all(pairs):
            return None
        return Transfer(sender, receiver, tuple(p[0] for p in pairs), tuple(p[1] for p in pairs))

    def _sender(self, block: Coords, receiver: int) -> int:
        """The replica of the source shard at `block` that serves `receiver`."""
        mesh, split = self.src.mesh, self.src.split_axes
        own = mesh.positions.get(self.dst.mesh.ranks[receiver])
        home = (0,) * mesh.ndim if own is None else mesh.coords(own)
        coords = [block[axis] if axis in split else coord for axis, coord in enumerate(home)]
        if own is not None and mesh.position(coords) == own:
            return own
        axes, turn = self.src.replica_axes, receiver
        if mesh == self.dst.mesh:
            axes = self.rotated
            stride = max(1, mesh.count(axes) // mesh.count(split))
            turn = _number(home, axes, mesh.shape) + _number(home, split, mesh.shape) * stride
        for axis in reversed(axes):
            turn, coords[axis] = divmod(turn, mesh.shape[axis])
        return mesh.position(coords)

    def _ends(self, dim: int, source: Coords, target: Coords) -> tuple[Holding, Holding, int]:
        held = holding(self.src.cuts[dim], self.src.mesh.shape, source)
        wanted = holding(self.dst.cuts[dim], self.dst.mesh.shape, target)
        return held.mirrored() if dim in self.mirrored else held, wanted, self.shift[dim] if self.shift else 0

    def _meet(self, dim: int, source: Coords, target: Coords) -> tuple[tuple[Stripe, ...], ...]:
        """Where the indices that two shards share along `dim` lie in each; empty if they share none."""
        held, wanted, shift = self._ends(dim, source, target)
        stripes = common(held, wanted, shift)
        if not stripes:
            return ()
        return tuple(held.locate(s, shift) for s in stripes), tuple(map(wanted.locate, stripes))

    def _tables(self, dim: int) -> tuple[np.ndarray, np.ndarray]:
        """By rank, how many source indices it needs along `dim`, and how many of those it holds."""
        src, dst, grid = self.src.cuts[dim], self.dst.cuts[dim], self.dst.mesh.shape
        if not self.shift and not self.mirrored:
            return overlaps(dst, dst, grid), overlaps(src, dst, grid)

        def count(coords: Coords, anywhere: bool) -> int:
            held, wanted, shift = self._ends(dim, coords, coords)
            return sum(s.length for s in common(Holding(held.size, ()) if anywhere else held, wanted, shift))

        needed = tabulate(lambda coords: count(coords, True), axes_of(dst), grid)
        return needed, tabulate(lambda coords: count(coords, False), axes_of(src + dst), grid)

    def _fetched(self, receiver: int) -> int:
        rank = self.dst.mesh.ranks[receiver]
        return sum(size_of(t.put) for t in self.incoming(receiver) if self.src.mesh.ranks[t.sender] != rank)


def size_of(region: Region) -> int:
    count = 1
    for stripes in region:
        count *= sum(stripe.length for stripe in stripes)
    return count


def _number(coords: Coords, axes: tuple[int, ...], grid: tuple[int, ...]) -> int:
    return functools.reduce(lambda number, axis: number * grid[axis] + coords[axis], axes, 0)


def _products(options: list[list[tuple[Coords, tuple]]], ndim: int) -> Iterator[tuple[Coords, Region, Region]]:
    """One choice per dimension. Each sets the coordinates of other mesh axes, so they add up."""
    for choice in itertools.product(*options):
        coords = tuple(sum(c[axis] for c, _ in choice) for axis in range(ndim))
        yield coords, tuple(pair[0] for _, pair in choice), tuple(pair[1] for _, pair in choice)
