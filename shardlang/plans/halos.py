"""Halo exchanges: each rank asks for some rows of a tensor, which may overlap those that other ranks ask for.

The rows that a rank asks for are its *window*. The ranks' windows are the shards of a second tensor, in which all have
the room of the widest. `FetchHalos` fills them. `ReturnHalos` is its transpose: it adds each window's rows to the
shards that own them. A rank talks only to those that differ from it along the axes that split the windows' dimensions.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from shardlang.core.cuts import Factor, axes_of, lengths, tabulate
from shardlang.core.layout import Layout
from shardlang.core.stripes import Stripe
from shardlang.plans.collectives import groups_along, index_along, standard_pieces
from shardlang.plans.routes import Route, Transfer
from shardlang.plans.steps import Exchange, Plan

Runs: TypeAlias = tuple[range, ...]  # the rows of one window, laid end to end
# By dimension, the window of each piece of it. None where ranks keep their own rows.
Windows: TypeAlias = tuple[tuple[Runs, ...] | None, ...]


def own_rows(layout: Layout, dim: int) -> list[range]:
    """The rows of each piece of a dimension whose spec is not strided."""
    grid = tuple(layout.mesh.shape[axis] for axis in axes_of(layout.cuts[dim]))
    edges = itertools.accumulate(standard_pieces(layout.shape[dim], grid), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def piece_at(layout: Layout, dim: int, position: int) -> int:
    """Which piece of the dimension the rank at `position` has."""
    return index_along(layout.mesh, axes_of(layout.cuts[dim]), position)


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def stacked(layout: Layout, windows: Windows) -> Layout:
    """The layout whose shards have room for the windows."""
    cuts = list(layout.cuts)
    for dim, pieces in enumerate(windows):
        if pieces is not None:
            widest = max(sum(map(len, runs)) for runs in pieces)
            cuts[dim] = (Factor(len(pieces) * widest, axes_of(cuts[dim])),)
    return layout.with_cuts(cuts)


class _Shared(NamedTuple):
    """The rows that one piece of the source has for one piece of the target, and where they lie in each."""

    sender: int
    receiver: int
    taken: tuple[Stripe, ...]
    put: tuple[Stripe, ...]


@attrs.frozen(cache_hash=True)
class HaloRoute(Route):
    """The transfers from shards to windows, or back if it is `returning`."""

    windows: Windows = attrs.field(kw_only=True)
    returning: bool = attrs.field(kw_only=True)

    @functools.cached_property
    def lacking(self) -> np.ndarray:
        mesh = self.src.mesh
        arriving = own = np.ones(mesh.shape, dtype=np.int64)
        for dim, cut in enumerate(self.src.cuts):
            if dim in self._shared:
                arriving, own = arriving * self._count(dim, only_own=False), own * self._count(dim, only_own=True)
            else:
                arriving, own = arriving * lengths(cut, mesh.shape), own * lengths(cut, mesh.shape)
        return arriving - own

    def incoming(self, receiver: int) -> list[Transfer]:
        return list(self._transfers(receiver, sending=False))

    def outgoing(self, sender: int) -> list[Transfer]:
        return list(self._transfers(sender, sending=True))

    @functools.cached_property
    def _shared(self) -> dict[int, list[_Shared]]:
        return {dim: list(self._shared_along(dim, pieces)) for dim, pieces in enumerate(self.windows) if pieces}

    def _shared_along(self, dim: int, pieces: tuple[Runs, ...]) -> Iterator[_Shared]:
        owned = own_rows(self.dst if self.returning else self.src, dim)
        stops = [rows.stop for rows in owned]
        for asker, runs in enumerate(pieces):
            in_shard, in_window, filled = collections.defaultdict(list), collections.defaultdict(list), 0
            for run in runs:
                for owner in range(bisect.bisect_right(stops, run.start), bisect.bisect_left(stops, run.stop) + 1):
                    if rows := overlap(run, owned[owner]):
                        in_shard[owner].append(_stripe(rows.start - owned[owner].start, len(rows)))
                        in_window[owner].append(_stripe(filled + rows.start - run.start, len(rows)))
                filled += len(run)
            for owner in in_shard:
                there, here = tuple(in_shard[owner]), tuple(in_window[owner])
                yield _Shared(asker, owner, here, there) if self.returning else _Shared(owner, asker, there, here)

    def _count(self, dim: int, only_own: bool) -> np.ndarray:
        """By rank, the rows along `dim` that arrive: from any piece, or only from its own."""
        counts: collections.Counter[int] = collections.Counter()
        for shared in self._shared[dim]:
            if shared.sender == shared.receiver or not only_own:
                counts[shared.receiver] += sum(stripe.length for stripe in shared.put)
        mesh, axes = self.src.mesh, axes_of(self.src.cuts[dim])
        return tabulate(lambda coords: counts[piece_at(self.src, dim, mesh.position(coords))], axes, mesh.shape)

    def _transfers(self, position: int, sending: bool) -> Iterator[Transfer]:
        options = []
        for dim, length in enumerate(self.src.local_shape(position)):
            piece, everything = piece_at(self.src, dim, position), (_stripe(0, length),)
            if dim in self._shared:
                options.append([s for s in self._shared[dim] if piece == (s.sender if sending else s.receiver)])
            else:
                options.append([_Shared(piece, piece, everything, everything)] if length else [])
        for choice in itertools.product(*options):
            peer = position
            for dim in self._shared:
                group = groups_along(self.src.mesh, axes_of(self.src.cuts[dim]))[peer]
                peer = group[choice[dim].receiver if sending else choice[dim].sender]
            ends = (position, peer) if sending else (peer, position)
            yield Transfer(*ends, tuple(s.taken for s in choice), tuple(s.put for s in choice))


def _stripe(start: int, length: int) -> Stripe:
    return Stripe(start, ((length, 1),))


@attrs.frozen(cache_hash=True)
class _Halos(Exchange):
    """`shift` is where the first window starts."""

    windows: Windows = attrs.field(kw_only=True)

    @functools.cached_property
    def route(self) -> Route:
        return HaloRoute(self.src, self.dst, windows=self.windows, returning=isinstance(self, ReturnHalos))

    @functools.cached_property
    def communicates(self) -> bool:  # type: ignore[override]
        return bool(self.route.lacking.any())


@attrs.frozen(cache_hash=True)
class FetchHalos(_Halos):
    """Each rank gets its window. Any room beyond that is left uninitialised."""


@attrs.frozen(cache_hash=True)
class ReturnHalos(_Halos):
    """Each rank gets the sum of what all windows have of its rows."""


def plan_halos(kind: type[FetchHalos | ReturnHalos], src: Layout, dst: Layout, windows: Windows) -> Plan:
    """The plan with one step of this `kind`. The windows lie within the tensor."""
    axes = sorted(axis for cut, pieces in zip(src.cuts, windows, strict=True) if pieces for axis in axes_of(cut))
    shift = tuple(pieces[0][0].start if pieces and pieces[0] else 0 for pieces in windows)
    return Plan(src, dst, (kind(src, dst, tuple(axes), shift, windows=windows),))
