"""The rendezvous store, with a limit on every call and with keys that no earlier attempt of the job has used."""

from __future__ import annotations

import queue
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from shardlang.core.errors import RankError
from shardlang.runtime import settings

T = TypeVar("T")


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
        return self._call(lambda: self._store.get(key).decode() if self._store.check([key]) else "")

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


def poll(ask: Callable[[], T], problem: str, limit: float) -> T:
    """The first answer that is not empty. After `limit` seconds, raises that `problem`."""
    began = time.monotonic()
    while not (answer := ask()):
        waited = time.monotonic() - began
        if waited > limit:
            raise RankError(f"{problem} within {limit:g} s. Look for a rank that failed, or raise SHARDLANG_TIMEOUT.")
        time.sleep(min(0.001 + waited / 20, 0.25))
    return answer


def for_this_attempt(shared: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the store that is new to all ranks. Every rank must call this.

    `torchrun` keeps the store when it restarts a job, and its count of restarts differs between nodes. So
    rank 0 names the attempt, and marks the name once every rank has signed it. A name that was marked
    in an earlier attempt bears that attempt's signatures, and one that was not marked never will be.
    """
    store, own, limit = Store(dist.PrefixStore("shardlang/attempts", shared)), uuid.uuid4().hex, settings.start_limit()
    store.limit = settings.start_limit
    if rank == 0:
        store.write("latest", own)
        for peer in range(1, size):
            poll(lambda peer=peer: store.read(f"{own}/{peer}"), f"rank {peer} did not join the job", limit)  # type: ignore[misc]
        store.write(f"{own}/marked", own)

    def marked_name() -> str:
        name = store.read("latest")
        signed = name and store.write_first(f"{name}/{rank}", own) == own
        return store.read(f"{name}/marked") if signed else ""

    return dist.PrefixStore(poll(marked_name, "not all ranks joined the job", limit), shared)
