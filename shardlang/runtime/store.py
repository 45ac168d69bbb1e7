"""The rendezvous store with a timeout on every call, and a reduce and a broadcast of JSON values through it.

None of this needs a process group, so any thread may use it.
"""

from __future__ import annotations

import json
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs
import torch.distributed as dist

from shardlang.core.errors import RankError
from shardlang.runtime import environment

T = TypeVar("T")
FAN_IN = 8
MAX_VALUE_BYTES = 1 << 20  # the store refuses a value above 8 MiB, so a long one takes several keys
_ABSENT = "\x01"  # no value is this: JSON escapes control characters


class Store:
    """PyTorch's store waits for ever on a host that has frozen, so a thread of its own makes the calls."""

    def __init__(self, store: dist.Store, timeout: Callable[[], float] = environment.timeout) -> None:
        self._store: Any = store
        self._calls: queue.SimpleQueue = queue.SimpleQueue()
        self._frozen = False
        self.timeout = timeout  # gives seconds, and is asked at each call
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

    def delete(self, *keys: str) -> None:
        self._call(lambda: [self._store.delete_key(key) for key in keys])

    def _call(self, call: Callable[[], Any]) -> Any:
        reply: queue.SimpleQueue = queue.SimpleQueue()
        limit = self.timeout()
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


def poll(ask: Callable[[], T | None], on_wait: Callable[[float], None]) -> T:
    """The first answer that is not empty. After each other one, `on_wait(seconds waited)` can raise."""
    began, pause = time.monotonic(), 1e-4
    while not (answer := ask()):
        waited = time.monotonic() - began
        on_wait(waited)
        time.sleep(pause)
        pause = min(pause * 2, 0.002 + waited / 8, 0.25)
    return answer


def give_up_after(limit: float, problem: Callable[[], str]) -> Callable[[float], None]:
    """For `poll`: raises the `problem` after `limit` seconds."""

    def on_wait(waited: float) -> None:
        if waited > limit:
            advice = "Look for a rank that failed, or raise SHARDLANG_TIMEOUT."
            raise RankError(f"{problem()} within {limit:g} s. {advice}")

    return on_wait


def missing_ranks(store: Store, key: str, ranks: Iterable[int]) -> list[int]:
    """The `ranks` that have not appended their numbers to `key`."""
    present = set(map(int, store.read(key).split()))
    return [rank for rank in ranks if rank not in present]


@attrs.frozen
class StoreCollective:
    """One reduce and one broadcast among `ranks`, under a `key` that is new. `on_wait` is that of `poll`.

    A rank exchanges values with at most `FAN_IN + 1` others, and whoever reads a key last deletes it.
    """

    store: Store
    key: str
    ranks: Sequence[int]
    rank: int
    on_wait: Callable[[float], None]

    def reduce(self, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        """Merge the values up a tree. Only the first rank's result covers all ranks."""
        node = self.ranks.index(self.rank)
        for child in range(FAN_IN * node + 1, min(FAN_IN * (node + 1) + 1, len(self.ranks))):
            theirs, keys = self._read(f"{self.key}/from {child}")
            self.store.delete(*keys)
            value = merge(value, theirs)
        if node:
            self._write(f"{self.key}/from {node}", json.dumps(value))
        return value

    def broadcast(self, value: Any) -> Any:
        """The first rank's value, as JSON gives it back."""
        if self.rank == self.ranks[0]:
            text = json.dumps(value)
            if len(self.ranks) > 1:
                self._write(f"{self.key}/result", text)
            return json.loads(text)
        value, keys = self._read(f"{self.key}/result")
        if self.store.add(f"{self.key}/readers", 1) == len(self.ranks) - 1:
            self.store.delete(f"{self.key}/readers", *keys)
        return value

    def wait_for_readers(self) -> None:
        """Wait until every rank has the value that was broadcast."""
        poll(lambda: not self.store.read(f"{self.key}/result"), self.on_wait)

    def _write(self, key: str, text: str) -> None:
        """`key` is set last, to the number of further parts and the first part."""
        first, *others = (text[at : at + MAX_VALUE_BYTES] for at in range(0, len(text), MAX_VALUE_BYTES))
        for i, part in enumerate(others):
            self.store.write(f"{key}/{i}", part)
        self.store.write(key, f"{len(others)} {first}")

    def _read(self, key: str) -> tuple[Any, list[str]]:
        """The value, once it is there, and the keys that hold it."""
        count, first = poll(lambda: self.store.read(key), self.on_wait).split(" ", 1)
        others = [f"{key}/{i}" for i in range(int(count))]
        return json.loads(first + "".join(map(self.store.read, others))), [*others, key]
