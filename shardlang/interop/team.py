"""The ranks that save or load together. They talk through the store, so a background thread can too."""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from shardlang.core.errors import RankError, ShardingError
from shardlang.core.mesh import Mesh
from shardlang.runtime import job, settings
from shardlang.runtime.distributed import Distributed
from shardlang.runtime.store import poll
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
            self._store = job.current().store

    @property
    def leads(self) -> bool:
        return self.rank == self.ranks[0]

    def together(self, own: Callable[[], Any], joint: Callable[[list[Any]], Any] = lambda values: None) -> None:
        """Run `own` on each rank, then `joint` on the first, with their JSON results. If any fails, all raise."""
        if len(self.ranks) == 1 or self.rank not in self.ranks:
            joint([own()])
            return
        self._rounds += 1
        self._post(str(self.rank), self._attempt(own))
        if self.leads:
            posts = [self._take(str(rank), rank) for rank in self.ranks]
            failure = next((post["error"] for post in posts if "error" in post), None)
            failure = failure or self._attempt(lambda: joint([post["value"] for post in posts])).get("error")
            for rank in self.ranks[1:]:
                self._post(f"verdict {rank}", failure)
            for rank in self.ranks[1:]:  # the first rank may host the store, so it leaves last
                self._take(f"heard {rank}", rank)
        else:
            failure = self._take(f"verdict {self.rank}", self.ranks[0])
            self._post(f"heard {self.rank}", None)
        if failure:
            raise ShardingError(failure)

    def _attempt(self, work: Callable[[], Any]) -> dict[str, Any]:
        try:
            return {"value": work()}
        except Exception as error:
            return {"error": f"rank {self.rank}: {error if isinstance(error, ShardingError) else repr(error)}"}

    def _post(self, name: str, value: Any) -> None:
        self._store.write(f"{self.name}/{self._rounds}/{name}", json.dumps(value))

    def _take(self, name: str, rank: int) -> Any:
        key = f"{self.name}/{self._rounds}/{name}"

        def posted() -> str:
            fault, text = self._store.read("fault"), self._store.read(key)
            if fault and not text:
                raise RankError(fault)
            return text

        text = poll(posted, f"rank {rank} did not finish its part of a save or load", settings.timeout())
        self._store.delete(key)
        return json.loads(text)
