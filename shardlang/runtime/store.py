"""The rendezvous store, with a limit on every call and with keys that no earlier attempt of the job has used."""

from __future__ import annotations

import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.distributed as dist

from shardlang.core.errors import RankError
from shardlang.runtime import settings
from shardlang.runtime.tickets import ranks_text

T = TypeVar("T")
_ABSENT = "\x01"  # no value is this: JSON escapes control characters


class Store:
    """PyTorch's store waits for ever on a host that has frozen, so its calls are made on a thread that can be left."""

    def __init__(self, store: dist.Store) -> None:
        self._store: Any = store
        self._calls: queue.SimpleQueue = queue.SimpleQueue()
        self._frozen = False
        self.limit: Callable[[], float] = settings.timeout  # seconds
        threading.Thread(target=self._serve, name="shardlang-store", daemon=True).start()

    def read(self, key: str) -> str:
        """The key's value; empty if it has none."""
        # `get` would block on a key that is not there. This changes nothing, and answers at once.
        value = self._call(lambda: self._store.compare_set(key, _ABSENT, _ABSENT).decode())
        return "" if value == _ABSENT else value

    def write(self, key: str, value: str) -> None:
        self._call(lambda: self._store.set(key, value))

    def write_first(self, key: str, value: str) -> str:
        """Set the key unless it has a value. Returns the value that it then has."""
        return self._call(lambda: self._store.compare_set(key, "", value).decode())

    def append(self, key: str, value: str) -> None:
        self._call(lambda: self._store.append(key, value))

    def add(self, key: str, amount: int) -> int:
        return self._call(lambda: self._store.add(key, amount))

    def delete(self, key: str) -> None:
        self._call(lambda: self._store.delete_key(key))

    def _call(self, call: Callable[[], Any]) -> Any:
        reply: queue.SimpleQueue = queue.SimpleQueue()
        limit = self.limit()
        try:
            self._calls.put((call, reply))
            value = reply.get(timeout=0 if self._frozen else limit)
        except queue.Empty:
            self._frozen = True
            raise RuntimeError(f"the rendezvous store did not answer in {limit:g} s: look at its host") from None
        if isinstance(value, Exception):
            raise value
        return value

    def _serve(self) -> None:
        while True:
            call, reply = self._calls.get()
            try:
                reply.put(call())
            except Exception as error:
                reply.put(error)


def poll(ask: Callable[[], T], may_give_up: Callable[[float], None]) -> T:
    """The first answer that is not empty. After each other one, `may_give_up(seconds waited)` can raise."""
    began, pause = time.monotonic(), 1e-4
    while not (answer := ask()):
        waited = time.monotonic() - began
        may_give_up(waited)
        time.sleep(pause)
        pause = min(pause * 2, 0.002 + waited / 8, 0.25)
    return answer


def give_up_after(limit: float, problem: Callable[[], str]) -> Callable[[float], None]:
    """For `poll`: raises the `problem` after `limit` seconds."""

    def may_give_up(waited: float) -> None:
        if waited > limit:
            advice = "Look for a rank that failed, or raise SHARDLANG_TIMEOUT."
            raise RankError(f"{problem()} within {limit:g} s. {advice}")

    return may_give_up


def absent(store: Store, key: str, ranks: Iterable[int]) -> list[int]:
    """The `ranks` that have not appended their numbers to `key`."""
    present = set(map(int, store.read(key).split()))
    return [rank for rank in ranks if rank not in present]


def for_this_attempt(shared: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the store that is new to all ranks. Every rank must call this."""
    return dist.PrefixStore(attempt_name(Store(dist.PrefixStore("shardlang/attempts", shared)), rank, size), shared)


def attempt_name(store: Store, rank: int, size: int) -> str:
    """A name that all ranks get, and that no earlier attempt of the job got.

    `torchrun` keeps the store when it restarts a job, and its count of restarts differs between nodes. So
    rank 0 proposes a name, the ranks count themselves under it, and rank 0 confirms it when all have. A name
    that an earlier attempt confirmed has a full count already, and one that it did not never will be confirmed.
    """
    store.limit = settings.start_limit
    places: dict[str, int] = {}  # this rank's place in the count, for each name that it has seen
    if rank == 0:
        store.write("latest", uuid.uuid4().hex)

    def confirmed_name() -> str:
        name = store.read("latest")
        if name and name not in places:
            store.append(f"{name}/ranks", f"{rank} ")
            places[name] = store.add(f"{name}/count", 1)
        if not name or places[name] > size:
            return ""
        if rank == 0 and store.add(f"{name}/count", 0) >= size:
            store.write(f"{name}/confirmed", name)
        return store.read(f"{name}/confirmed")

    def problem() -> str:
        return f"{ranks_text(absent(store, store.read('latest') + '/ranks', range(size)) or [0])} did not join the job"

    return poll(confirmed_name, give_up_after(settings.start_limit(), problem))
