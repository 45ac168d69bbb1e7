"""The ranks that save or load together. They talk through the store, so a background thread can too."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from shardlang import _torch
from shardlang.core.errors import RankError, ShardingError
from shardlang.core.mesh import Mesh
from shardlang.runtime import job, settings
from shardlang.runtime.distributed import Distributed
from shardlang.tensor.sharded import ShardedTensor


class Team:
    """The ranks of the state's real meshes; with only plain tensors, all ranks; with only simulated ones, this."""

    def __init__(self, values: Iterable[Any], what: str) -> None:
        forms = {value._held.form for value in values if isinstance(value, ShardedTensor)}
        ranks = {rank for form in forms if isinstance(form.transport, Distributed) for rank in form.layout.mesh.ranks}
        self.rank, self.name, self._rounds = job.rank(), uuid.uuid4().hex[:12], 0
        self.ranks = sorted(ranks or (range(dist.get_world_size()) if not forms and job.join() else [self.rank]))
        if len(self.ranks) > 1 and self.rank in self.ranks:
            mesh = Mesh(len(self.ranks), ranks=self.ranks)
            self.name = job.transport_for(mesh).share(mesh, what, lambda: self.name)[0]

    @property
    def leads(self) -> bool:
        return self.rank == self.ranks[0]

    def together(self, own: Callable[[], Any], joint: Callable[[list[Any]], Any] = lambda values: None) -> None:
        """Run `own` on each rank, then `joint` on the first, with their JSON results. If any fails, all raise."""
        if len(self.ranks) == 1 or self.rank not in self.ranks:
            joint([own()])
            return
        self._rounds += 1
        store = dist.PrefixStore(f"shardlang/{self.name}/{self._rounds}", _torch.default_store())
        store.set(str(self.rank), json.dumps(self._attempt(own)))
        if self.leads:
            posts = [_taken(store, str(rank), rank) for rank in self.ranks]
            failure = next((post["error"] for post in posts if "error" in post), None)
            failure = failure or self._attempt(lambda: joint([post["value"] for post in posts])).get("error")
            for rank in self.ranks[1:]:
                store.set(f"verdict {rank}", json.dumps(failure))
            for rank in self.ranks[1:]:  # the first rank may host the store, so it leaves last
                _taken(store, f"heard {rank}", rank)
        else:
            failure = _taken(store, f"verdict {self.rank}", self.ranks[0])
            store.set(f"heard {self.rank}", "0")
        if failure:
            raise ShardingError(failure)

    def _attempt(self, work: Callable[[], Any]) -> dict[str, Any]:
        try:
            return {"value": work()}
        except Exception as error:
            return {"error": f"rank {self.rank}: {error if isinstance(error, ShardingError) else repr(error)}"}


def _taken(store: Any, key: str, rank: int) -> Any:
    began = time.monotonic()
    while not store.check([key]):
        if (waited := time.monotonic() - began) > settings.timeout():
            raise RankError(
                f"rank {rank} did not finish its part of a save or load. SHARDLANG_TIMEOUT is {settings.timeout():g} s."
            )
        time.sleep(min(0.001 + waited / 20, 0.25))
    value = json.loads(store.get(key))
    store.delete_key(key)
    return value
