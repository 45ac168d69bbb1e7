"""Reduce and broadcast for JSON values, through the store. They need no process group, so any thread may use them.

A rank exchanges values with at most `FAN_IN + 1` others, and whoever reads a key last deletes it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from shardlang.runtime.store import Store, poll

FAN_IN = 8
PIECE_BYTES = 1 << 20  # the store refuses a value above 8 MiB, so a long one takes several keys


@attrs.frozen
class StoreCollective:
    """One reduce and one broadcast among `ranks`, under a `key` that is new. `may_give_up` is that of `poll`."""

    store: Store
    key: str
    ranks: Sequence[int]
    rank: int
    may_give_up: Callable[[float], None]

    def reduce(self, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        """Merge the values up a tree. Only the first rank's result covers all ranks."""
        node = self.ranks.index(self.rank)
        for child in range(FAN_IN * node + 1, min(FAN_IN * (node + 1) + 1, len(self.ranks))):
            theirs, keys = self._read(f"{self.key}/from {child}")
            self._delete(keys)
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
            self._delete([f"{self.key}/readers", *keys])
        return value

    def wait_for_readers(self) -> None:
        """Wait until every rank has the value that was broadcast."""
        poll(lambda: not self.store.read(f"{self.key}/result"), self.may_give_up)

    def _write(self, key: str, text: str) -> None:
        """`key` is set last, to the number of further pieces and the first piece."""
        first, *others = (text[at : at + PIECE_BYTES] for at in range(0, len(text), PIECE_BYTES))
        for i, piece in enumerate(others):
            self.store.write(f"{key}/{i}", piece)
        self.store.write(key, f"{len(others)} {first}")

    def _read(self, key: str) -> tuple[Any, list[str]]:
        """The value, once it is there, and the keys that hold it."""
        count, first = poll(lambda: self.store.read(key), self.may_give_up).split(" ", 1)
        others = [f"{key}/{i}" for i in range(int(count))]
        return json.loads(first + "".join(map(self.store.read, others))), [*others, key]

    def _delete(self, keys: list[str]) -> None:
        for key in keys:
            self.store.delete(key)
