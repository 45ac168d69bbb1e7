"""The steps of a plan, the plan itself, and the cost model: latency + bytes / bandwidth."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable
from typing import ClassVar

import attrs
import numpy as np

from shardlang.core.layout import Layout
from shardlang.core.text import format_bytes, format_seconds
from shardlang.plans.routes import Route


@attrs.frozen(cache_hash=True)
class Step:
    """Takes shards in layout `src` to layout `dst`, with messages along the mesh axes `axes`."""

    src: Layout
    dst: Layout
    axes: tuple[int, ...] = ()

    communicates: ClassVar[bool] = True

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def moves(self) -> bool:
        """Whether it sends data other than to reduce it."""
        return False

    def elements(self) -> np.ndarray:
        """The elements that each rank receives, as an array of the target mesh's shape."""
        return np.zeros(self.dst.mesh.shape, dtype=np.int64)

    @functools.cached_property
    def received(self) -> tuple[int, ...]:
        """The bytes that each rank receives."""
        return tuple((self.elements() * self.dst.dtype.itemsize).ravel().tolist())

    @functools.cached_property
    def busiest(self) -> int:
        """The bytes that the busiest rank receives."""
        return int(self.elements().max()) * self.dst.dtype.itemsize

    @functools.cached_property
    def seconds(self) -> float:
        """The time of the rank that receives most, over the slowest axis crossed."""
        if not self.communicates:
            return 0.0
        links = [self.dst.mesh.links[axis] for axis in self.axes]
        return max(k.latency for k in links) + self.busiest / min(k.bandwidth for k in links)

    def __str__(self) -> str:
        over = ",".join(map(self.dst.mesh.label, self.axes))
        name = self.kind + (f" over {over}" if self.communicates else "")
        return f"{name}: {_shown(self.src)} -> {_shown(self.dst)}"


@attrs.frozen(cache_hash=True)
class Exchange(Step):
    """Each rank gets the blocks that it lacks, each from one rank that holds it.

    Target index i is source index i + `shift`, after the source's `mirrored` dimensions are flipped.
    """

    shift: tuple[int, ...] = ()
    mirrored: tuple[int, ...] = ()

    @functools.cached_property
    def route(self) -> Route:
        return Route(self.src, self.dst, self.shift, self.mirrored)

    @property
    def moves(self) -> bool:
        return self.communicates

    def elements(self) -> np.ndarray:
        return self.route.lacking


@attrs.frozen(cache_hash=True)
class Slice(Exchange):
    """Each rank keeps a part of what it has. Along a newly pending axis, only coordinate 0 does."""

    communicates: ClassVar[bool] = False


@attrs.frozen(cache_hash=True)
class AllGather(Exchange):
    """The exchange in which each rank of a group gets the others' whole, equal shards."""


@attrs.frozen(cache_hash=True)
class AllToAll(Exchange):
    """The exchange in which each rank of a group gets an equal piece of each other's shard."""


@attrs.frozen(cache_hash=True)
class AllReduce(Step):
    """Finishes the reduction over `axes`. Each rank reduces one chunk and gets the other chunks."""

    def elements(self) -> np.ndarray:
        mesh, counts = self.src.mesh, self.src.counts()
        peers = mesh.count(self.axes)
        own = counts // peers
        if (counts % peers).any():
            own = own + (mesh.places(self.axes) < counts % peers)
        return (peers - 1) * own + counts - own


@attrs.frozen(cache_hash=True)
class ReduceScatter(Step):
    """Finishes the reduction over `axes`, each rank getting only its own piece of the result."""

    padded: bool = False  # between a Pad and an Unpad

    def elements(self) -> np.ndarray:
        widest = self.dst.counts().max(axis=self.axes, keepdims=True)
        return np.broadcast_to(widest * (self.src.mesh.count(self.axes) - 1), self.dst.mesh.shape)


@attrs.frozen(cache_hash=True)
class Pad(Step):
    """Lays the pieces of an uneven reduce-scatter in rows of equal length."""

    communicates: ClassVar[bool] = False

    def __str__(self) -> str:
        return "Pad to equal pieces"


@attrs.frozen(cache_hash=True)
class Unpad(Step):
    """Cuts a reduced row back to the rank's own shard."""

    communicates: ClassVar[bool] = False

    def __str__(self) -> str:
        return "Unpad"


@attrs.frozen(cache_hash=True, repr=False)
class Plan:
    """The steps from layout `src` to layout `dst`."""

    src: Layout
    dst: Layout
    steps: tuple[Step, ...]

    @functools.cached_property
    def received(self) -> tuple[int, ...]:
        """The bytes that each rank of the target mesh receives."""
        rows = [step.received for step in self.steps if step.communicates and step.dst.mesh == self.dst.mesh]
        return tuple(map(sum, zip(*rows, strict=True))) if rows else (0,) * self.dst.mesh.size

    @functools.cached_property
    def seconds(self) -> float:
        return sum((step.seconds for step in self.steps), 0.0)

    @functools.cached_property
    def communicates(self) -> bool:
        return any(step.communicates for step in self.steps)

    @functools.cached_property
    def moves(self) -> bool:
        """Whether it sends more than it takes to finish a pending reduction."""
        return any(step.moves for step in self.steps)

    @functools.cached_property
    def title(self) -> str:
        """One line that tells this plan from any other."""
        src, dst = self.src, self.dst
        text = f"{src.shape} {str(src.dtype).removeprefix('torch.')} {_shown(src)} -> {_shown(dst)}"
        for step in self.steps:
            if isinstance(step, Exchange) and (step.shift or step.mirrored):
                text += f" of {dst.shape}, shifted by {step.shift}, flipped on {step.mirrored}"
        return f"{text} on {src.mesh!r}" + ("" if src.mesh == dst.mesh else f" to {dst.mesh!r}")

    def __repr__(self) -> str:
        lines = [f"Plan {self.title}"]
        for step in self.steps:
            cost = f"  ({format_bytes(max(step.received))} a rank at most)" if step.communicates else ""
            lines.append(f"  {step}{cost}")
        total = f"  {format_bytes(sum(self.received))} received in all, about {format_seconds(self.seconds)}"
        return "\n".join([*lines, total if self.communicates else "  nothing is sent"])


def busiest_bytes(plans: Iterable[Plan]) -> int:
    """The bytes that each plan's busiest rank receives, added up."""
    return sum(max(plan.received) for plan in plans)


def received_by_rank(plans: Iterable[Plan]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for plan, count in Counter(plans).items():
        for step in plan.steps:
            totals.update({rank: size * count for rank, size in zip(step.dst.mesh.ranks, step.received, strict=True)})
    return totals


def _shown(layout: Layout) -> str:
    return str(layout.spec) or "scalar"
