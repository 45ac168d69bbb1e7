"""A grid of ranks.

A *position* numbers the grid row by row; a *rank* is the process that sits at a position.
They are equal unless `ranks=` says otherwise.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from shardlang.core.errors import ShardingError

MAX_AXES = 16
MAX_RANKS = 1 << 20
RANKS_PER_HOST = 8


@attrs.frozen
class Link:
    """What a mesh axis costs to cross: seconds a step, and bytes a second into one rank."""

    latency: float
    bandwidth: float

    def __attrs_post_init__(self) -> None:
        if not (self.latency >= 0 and self.bandwidth > 0):
            raise ShardingError(f"{self} needs a latency of 0 or more and a bandwidth above 0")


INSIDE_HOST = Link(latency=5e-6, bandwidth=200e9)
BETWEEN_HOSTS = Link(latency=20e-6, bandwidth=25e9)


def as_sizes(sizes: Any, what: str) -> tuple[int, ...]:
    """An int or a sequence of ints, as a tuple."""
    try:
        return tuple(map(operator.index, sizes if isinstance(sizes, Iterable) else (sizes,)))
    except TypeError:
        raise TypeError(f"{what} must be integers, such as (2, 4), not {sizes!r}") from None


@attrs.frozen(init=False, repr=False)
class Mesh:
    """A grid of ranks with optionally named axes. Making one never communicates.

    In a `torch.distributed` job it runs on that job's ranks. Outside one, or with `simulate=True`,
    it is simulated in this process. `links` prices each axis; by default an axis is fast if it
    stays inside a host of 8 consecutive ranks, and slow otherwise.
    """

    shape: tuple[int, ...]
    names: tuple[str, ...] | None
    ranks: tuple[int, ...]
    device: torch.device | None
    simulate: bool | None
    links: tuple[Link, ...]
    ranks_given: bool = attrs.field(eq=False)

    def __init__(
        self,
        shape: int | Sequence[int],
        names: str | Sequence[str] | None = None,
        *,
        ranks: Any = None,
        device: torch.device | str | None = None,
        simulate: bool | None = None,
        links: Link | Sequence[Link] | None = None,
    ) -> None:
        sizes = _checked_shape(as_sizes(shape, "a mesh's shape"))
        order = _checked_ranks(ranks, sizes)
        self.__attrs_init__(
            sizes,
            None if names is None else _checked_names(names, sizes),
            order,
            None if device is None else torch.device(device),
            simulate,
            _default_links(sizes, order) if links is None else _checked_links(links, sizes),
            ranks is not None,
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @functools.cached_property
    def positions(self) -> dict[int, int]:
        """The position of each rank."""
        return {rank: position for position, rank in enumerate(self.ranks)}

    def count(self, axes: Iterable[int]) -> int:
        """How many ranks lie along `axes` together."""
        return math.prod(self.shape[axis] for axis in axes)

    def coords(self, position: int) -> tuple[int, ...]:
        if not 0 <= position < self.size:
            raise ShardingError(f"{self} has no rank {position}: use 0 to {self.size - 1}")
        coords = []
        for size in reversed(self.shape):
            position, coord = divmod(position, size)
            coords.append(coord)
        return tuple(reversed(coords))

    def position(self, coords: Sequence[int]) -> int:
        position = 0
        for size, coord in zip(self.shape, coords, strict=True):
            position = position * size + coord
        return position

    def group(self, position: int, axes: tuple[int, ...]) -> tuple[int, ...]:
        """The positions that differ from `position` only along `axes`, in order of rank."""
        return _group(self, position, axes)

    def places(self, axes: tuple[int, ...]) -> np.ndarray:
        """Where each position is in its own `group`, as an array of the mesh's shape."""
        last = range(-len(axes), 0)
        ranks = np.moveaxis(np.reshape(self.ranks, self.shape), axes, last)
        order = ranks.reshape(-1, self.count(axes)).argsort(axis=1).argsort(axis=1)
        return np.moveaxis(order.reshape(ranks.shape), last, axes)

    def label(self, axis: int) -> str:
        return self.names[axis] if self.names else str(axis)

    def axis_number(self, axis: int | str) -> int:
        """The number of an axis that is given by its name or its number."""
        known = [*range(self.ndim), *(self.names or ())]
        if isinstance(axis, bool) or not isinstance(axis, int | str):
            raise TypeError(f'a mesh axis is a name or a number, such as "pp" or 0, not {axis!r}')
        if axis not in known:
            raise ShardingError(f"{axis!r} is no axis of {self}: use one of {known}")
        return known.index(axis) % self.ndim

    @property
    def parent(self) -> Mesh:
        """The mesh that this one is a slice of; or else itself."""
        return self

    def slice(self, axis: int | str, index: int | Iterable[int]) -> Mesh:
        """The ranks at one `index` along `axis`, or at several. It keeps every axis, so specs mean the same on it."""
        number = self.axis_number(axis)
        size, given = self.shape[number], as_sizes(index, "a slice's indices")
        if not given or not all(-size <= i < size for i in given):
            raise ShardingError(f"{self} has no slice {index!r} along axis {axis!r}: use 0 to {size - 1}")
        ranks = np.reshape(self.ranks, self.shape).take(sorted({i % size for i in given}), number)
        return self if ranks.size == self.size else MeshSlice(self.parent, ranks)

    def alone(self) -> Mesh:
        """The same ranks as a mesh of their own, which is a slice of nothing."""
        return self

    def with_links(self, links: Link | Sequence[Link]) -> Mesh:
        """The same mesh, priced with other links."""
        ranks = self.ranks if self.ranks_given else None
        return Mesh(self.shape, self.names, ranks=ranks, device=self.device, simulate=self.simulate, links=links)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.names, self.ranks))

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        if self.names:
            return f"Mesh({', '.join(f'{n}={s}' for n, s in zip(self.names, self.shape, strict=True))})"
        return f"Mesh({self.shape})"

    def __repr__(self) -> str:
        options = {
            "names": self.names,
            "ranks": None if self.ranks == tuple(range(self.size)) else self.ranks,
            "device": self.device and str(self.device),
            "simulate": self.simulate,
            "links": None if self.links == _default_links(self.shape, self.ranks) else self.links,
        }
        return f"Mesh({self.shape}{''.join(f', {k}={v!r}' for k, v in options.items() if v is not None)})"


@attrs.frozen(init=False, repr=False)
class MeshSlice(Mesh):  # type: ignore[override]
    """A part of a mesh, as `Mesh.slice` gives it.

    All ranks of the parent run the ops on its tensors, and those outside it hold no shards. So tensors on different
    slices can meet in one op, and `full()` and `item()` give their value to every rank of the parent.
    """

    _parent: Mesh

    def __init__(self, parent: Mesh, ranks: np.ndarray) -> None:
        order = tuple(ranks.ravel().tolist())
        self.__attrs_init__(
            ranks.shape, parent.names, order, parent.device, parent.simulate, parent.links, True, parent
        )

    @property
    def parent(self) -> Mesh:
        return self._parent

    def alone(self) -> Mesh:
        return self.with_links(self.links)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        whole, text = self._parent, repr(self._parent)
        coords = [whole.coords(whole.positions[rank]) for rank in self.ranks]
        for axis, (size, column) in enumerate(zip(whole.shape, zip(*coords, strict=True), strict=True)):
            indices = sorted(set(column))
            if len(indices) < size:
                text += (
                    f".slice({whole.names[axis] if whole.names else axis!r}, {indices if indices[1:] else indices[0]})"
                )
        return text


@functools.lru_cache(maxsize=4096)
def _group(mesh: Mesh, position: int, axes: tuple[int, ...]) -> tuple[int, ...]:
    choices = [range(mesh.shape[a]) if a in axes else (c,) for a, c in enumerate(mesh.coords(position))]
    return tuple(sorted(map(mesh.position, itertools.product(*choices)), key=mesh.ranks.__getitem__))


def _checked_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if not 1 <= len(shape) <= MAX_AXES:
        raise ShardingError(f"a mesh has 1 to {MAX_AXES} axes, not {len(shape)}: try a shape like (2, 4)")
    if min(shape) < 1:
        raise ShardingError(f"mesh shape {shape} has an axis with no rank: each size must be 1 or more")
    if math.prod(shape) > MAX_RANKS:
        raise ShardingError(f"a mesh has at most {MAX_RANKS:,} ranks, and shape {shape} has more")
    return shape


def _checked_names(names: str | Sequence[str], shape: tuple[int, ...]) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else tuple(names)
    if len(names) != len(shape):
        raise ShardingError(f"mesh shape {shape} has {len(shape)} axes but the names {names}: name each once")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a mesh axis's name is a string, not {name!r}")
        if not name.isidentifier():
            raise ShardingError(f"axis name {name!r} cannot be written in a spec: use an identifier like 'dp'")
        if names.count(name) > 1:
            raise ShardingError(f"mesh axis name {name!r} is used twice: give each axis its own name")
    return names


def _checked_ranks(ranks: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    size = math.prod(shape)
    if ranks is None:
        return tuple(range(size))
    flat = ranks if isinstance(ranks, range) else np.ravel(ranks)
    if len(flat) != size:
        raise ShardingError(f"mesh shape {shape} needs {size} ranks, but ranks= lists {len(flat)}")
    order = as_sizes(flat, "a mesh's ranks")
    if len(set(order)) != size or min(order) < 0:
        raise ShardingError(f"ranks={list(order[:32])} must be distinct and not negative: list each rank once")
    return order


def _checked_links(links: Link | Sequence[Link], shape: tuple[int, ...]) -> tuple[Link, ...]:
    links = (links,) * len(shape) if isinstance(links, Link) else tuple(links)
    if not all(isinstance(link, Link) for link in links):
        raise TypeError(f"links must be Link(latency, bandwidth) values, not {links!r}")
    if len(links) != len(shape):
        raise ShardingError(f"mesh shape {shape} needs one link an axis, but {len(links)} were given")
    return links


def _default_links(shape: tuple[int, ...], ranks: tuple[int, ...]) -> tuple[Link, ...]:
    hosts = np.reshape(ranks, shape) // RANKS_PER_HOST
    return tuple(BETWEEN_HOSTS if np.ptp(hosts, axis=a).any() else INSIDE_HOST for a in range(len(shape)))
