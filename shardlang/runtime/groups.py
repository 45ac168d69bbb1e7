"""The process groups in which a mesh's collectives run. Making one takes only the ranks that are in it."""

from __future__ import annotations

import datetime
import functools
from collections.abc import Hashable
from typing import Any

import torch.distributed as dist

from shardlang import _torch
from shardlang.core.mesh import Mesh
from shardlang.runtime import settings
from shardlang.runtime.tickets import digest


class Groups:
    """This rank's groups, each made at its first use. They meet in `store`, which no other job or attempt has."""

    def __init__(self, store: dist.Store) -> None:
        self._store, self._world = store, dist.group.WORLD
        self._along: dict[Hashable, Any] = {}
        self._named: dict[str, Any] = {}

    def along(self, mesh: Mesh, axes: tuple[int, ...], backend: str) -> Any:
        """The group of the ranks that differ from this one only along `axes`. All of those must ask for it."""
        if (mesh, axes, backend) not in self._along:
            ranks = [mesh.ranks[p] for p in mesh.group(mesh.positions[dist.get_rank()], axes)]
            whole_job = len(ranks) == dist.get_world_size()
            self._along[mesh, axes, backend] = self._world if whole_job else self._of(ranks, backend)
        return self._along[mesh, axes, backend]

    def end_with_default_group(self) -> None:
        for name, group in self._named.items():
            _torch.end_with_default_group(group, name)

    def shut_down(self) -> None:
        """For when the default group has ended without them. It waits for the peers, so all go in one order."""
        for name in sorted(self._named):
            self._named.pop(name).shutdown()

    def _of(self, ranks: list[int], backend: str) -> Any:
        name = f"shardlang-{backend}-{digest(repr(ranks))}"
        if name not in self._named:
            # The watchdog keeps the time, and can name the cause, so the backend's own limit comes later.
            limit = datetime.timedelta(seconds=settings.backend_limit())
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
