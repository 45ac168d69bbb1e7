"""The ranks that save or load together. They talk through the store, so a background thread can too."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch.distributed as dist

from shardlang.core.errors import RankError, ShardingError
from shardlang.core.mesh import Mesh
from shardlang.runtime import environment, job
from shardlang.runtime.collective_log import format_ranks
from shardlang.runtime.distributed import Distributed
from shardlang.runtime.faults import FAULT_KEY, SLOW_SECONDS
from shardlang.runtime.store import Store, StoreCollective, give_up_after, missing_ranks
from shardlang.tensor.sharded import ShardedTensor

MAX_ERROR_LENGTH = 4000


def team_for(values: Iterable[Any], what: str) -> Team:
    """The ranks of the state's real meshes; with only plain tensors, all ranks; with only simulated ones, this."""
    metas = {value._local.meta for value in values if isinstance(value, ShardedTensor)}
    meshes = {meta.layout.mesh for meta in metas if isinstance(meta.transport, Distributed)}
    own, name = job.rank(), uuid.uuid4().hex[:12]
    ranks = sorted({rank for mesh in meshes for rank in mesh.ranks})
    if not ranks:
        ranks = list(range(dist.get_world_size())) if not metas and job.join() else [own]
    if len(ranks) == 1 or own not in ranks:
        return Team(own, ranks, name, None)
    mesh = Mesh(len(ranks), ranks=ranks)
    return Team(own, ranks, job.transport_for(mesh).broadcast(mesh, what, name), job.current().store)


@attrs.frozen
class Team:
    """The ranks of one save or load, which has a `name` of its own. A rank that works alone has no `store`."""

    rank: int
    ranks: Sequence[int]
    name: str
    store: Store | None

    @property
    def leads(self) -> bool:
        return self.rank == self.ranks[0]

    def together(self, own: Callable[[], str | None], joint: Callable[[bool], None]) -> None:
        """Run `own` on each rank. The first then runs `joint(all their results were equal)`. If any fails, all raise.

        The error is a `RankError` if this rank could not learn how the others fared.
        """
        if self.store is None:
            own()
            joint(True)
            return
        outcome = self._attempt(own)
        self.store.append(f"{self.name}/done", f"{self.rank} ")
        collective = StoreCollective(self.store, self.name, self.ranks, self.rank, self._may_give_up)
        outcome = collective.reduce(outcome, _merge)
        if self.leads and not outcome["errors"]:
            equal = len(outcome["results"]) == 1
            outcome = self._attempt(lambda: joint(equal))
        errors = collective.broadcast(outcome["errors"])
        if self.leads:
            collective.wait_for_readers()  # the first rank may host the store, so it leaves last
            self.store.delete(f"{self.name}/done")
        if errors:
            rank, message = errors[0]
            raise ShardingError(f"rank {rank}: {message}")

    def _attempt(self, work: Callable[[], str | None]) -> dict[str, list]:
        try:
            return {"results": [work()], "errors": []}
        except Exception as error:
            message = str(error) if isinstance(error, ShardingError) else repr(error)
            return {"results": [], "errors": [[self.rank, message[:MAX_ERROR_LENGTH]]]}

    def _may_give_up(self, waited: float) -> None:
        store = self.store
        assert store is not None
        if waited > SLOW_SECONDS and (fault := store.read(FAULT_KEY)):
            raise RankError(fault)

        def problem() -> str:
            missing = missing_ranks(store, f"{self.name}/done", self.ranks)
            return f"{format_ranks(missing) if missing else 'the ranks'} did not finish a save or load"

        give_up_after(environment.timeout(), problem)(waited)


def _merge(left: dict[str, list], right: dict[str, list]) -> dict[str, list]:
    """Two results are enough to show that they differ, and the error that counts is the lowest rank's."""
    return {
        "results": list({*left["results"], *right["results"]})[:2],
        "errors": sorted(left["errors"] + right["errors"])[:1],
    }
