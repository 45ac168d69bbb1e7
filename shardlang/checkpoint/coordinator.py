"""Coordinates the ranks of a save or load. They talk through the store, so a background thread can too."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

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

T = TypeVar("T")
MAX_ERROR_LENGTH = 4000


def coordinator_for(values: Iterable[Any], what: str) -> Coordinator:
    """For the ranks of the state's real meshes. Without any: this rank if it has simulated meshes, otherwise all."""
    return coordinator_of(ranks_holding(values), what)


def ranks_holding(values: Iterable[Any]) -> list[int]:
    metas = {value._local.meta for value in values if isinstance(value, ShardedTensor)}
    meshes = {meta.layout.mesh.parent for meta in metas if isinstance(meta.transport, Distributed)}
    if meshes:
        return sorted({rank for mesh in meshes for rank in mesh.ranks})
    return list(range(dist.get_world_size())) if not metas and job.join() else [job.rank()]


def coordinator_of(ranks: Sequence[int], what: str) -> Coordinator:
    own, run_id = job.rank(), uuid.uuid4().hex[:12]
    if len(ranks) == 1 or own not in ranks or not job.current().has_peers:
        return Coordinator(own, ranks, run_id, None)
    mesh = Mesh(len(ranks), ranks=ranks)
    return Coordinator(own, ranks, job.transport_for(mesh).broadcast(mesh, what, run_id), job.current().store)


@attrs.frozen
class Coordinator:
    """The ranks of one save or load, which has a unique `run_id`. A rank that works alone has no `store`."""

    rank: int
    ranks: Sequence[int]
    run_id: str
    store: Store | None

    @property
    def is_first(self) -> bool:
        return self.rank == self.ranks[0]

    def step(self, name: str) -> Coordinator:
        """The same ranks for another `run`, since each needs an id of its own."""
        return attrs.evolve(self, run_id=uuid.uuid5(uuid.NAMESPACE_OID, f"{self.run_id} {name}").hex[:12])

    def on_each(self, step: str, work: Callable[[], T]) -> T:
        """This rank's `work()`. If it fails on any rank, all raise."""
        results: list[T] = []
        self.step(step).run(lambda: results.append(work()), lambda _: None)
        return results[0]

    def on_first(self, step: str, work: Callable[[], None]) -> None:
        """The first rank does the work while the others wait. If it fails, all raise."""
        self.step(step).run(lambda: None, lambda _: work())

    def run(self, on_each: Callable[[], str | None], on_first: Callable[[bool], None]) -> list[Any]:
        """Call `on_each()` on each rank, then `on_first(all results were equal)` on the first. If any fails, all raise.

        Returns the result, or the lowest two if they differ.
        The error is a `RankError` if this rank could not learn how the others fared.
        """
        if self.store is None:
            result = on_each()
            on_first(True)
            return [result]
        outcome = self._attempt(on_each)
        self.store.append(f"{self.run_id}/done", f"{self.rank} ")
        collective = StoreCollective(self.store, self.run_id, self.ranks, self.rank, self._check_wait)
        outcome = collective.reduce(outcome, _merge)
        if self.is_first and not outcome["errors"]:
            equal = len(outcome["results"]) == 1
            outcome["errors"] = self._attempt(lambda: on_first(equal))["errors"]
        outcome = collective.broadcast(outcome)
        if self.is_first:
            collective.wait_for_readers()  # the first rank may host the store, so it leaves last
            self.store.delete(f"{self.run_id}/done")
        if outcome["errors"]:
            rank, message = outcome["errors"][0]
            raise ShardingError(f"rank {rank}: {message}")
        return outcome["results"]

    def _attempt(self, work: Callable[[], str | None]) -> dict[str, list]:
        try:
            return {"results": [work()], "errors": []}
        except Exception as error:
            message = str(error) if isinstance(error, ShardingError) else repr(error)
            return {"results": [], "errors": [[self.rank, message[:MAX_ERROR_LENGTH]]]}

    def _check_wait(self, waited: float) -> None:
        store = self.store
        assert store is not None
        if waited > SLOW_SECONDS and (fault := store.read(FAULT_KEY)):
            raise RankError(fault)

        def problem() -> str:
            missing = missing_ranks(store, f"{self.run_id}/done", self.ranks)
            return f"{format_ranks(missing) if missing else 'the ranks'} did not finish a save or load"

        give_up_after(environment.timeout(), problem)(waited)


def _merge(left: dict[str, list], right: dict[str, list]) -> dict[str, list]:
    """Two results are enough to show that they differ, and the error that counts is the lowest rank's."""
    return {
        "results": sorted({*left["results"], *right["results"]})[:2],
        "errors": sorted(left["errors"] + right["errors"])[:1],
    }
