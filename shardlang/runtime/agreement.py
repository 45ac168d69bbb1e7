"""Checks that the ranks run the same collectives, and passes small values between them, all through the store.

A rank that meets a kind of collective for the first time publishes it and waits until all ranks have. A check never
uses the process group, where a rank that skips the check would read it as data. Such a rank goes on to wait for data.
When that takes long, its watchdog publishes for it, and the difference comes to light.

Where messages have no tags, collectives that differ can still be paired. So the ranks also keep a digest of all that
they have run, and compare it at every check: at the latest after `MAX_UNCHECKED` moves, or when a value is read.

While the ranks agree, what one of them sends to the store and reads from it does not depend on their number.
"""

from __future__ import annotations

import functools
import operator
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import torch

from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.runtime import environment
from shardlang.runtime.collective_log import (
    OWN_GENERATOR,
    SAME_PROGRAM,
    CollectiveId,
    CollectiveLog,
    CollectiveSequence,
    Tally,
    describe_mismatch,
    format_by_rank,
)
from shardlang.runtime.faults import SLOW_SECONDS, FaultDetector
from shardlang.runtime.store import Store, StoreCollective, poll
from shardlang.runtime.transport import Transport

MAX_UNCHECKED = 256  # moves, where messages have no tags
_DRAW = "a random draw"


class CheckedTransport(Transport):
    """The part of a real rank's transport that needs only the store. The callbacks are those of `FaultDetector`."""

    has_tags = True  # whether a message reaches only the collective that it is for

    def __init__(
        self, store: Store, rank: int, disconnect: Callable[[], None], is_disconnected: Callable[[int], bool]
    ) -> None:
        self.store, self.rank = store, rank
        self._log = CollectiveLog(store, rank)
        self.faults = FaultDetector(self._log, disconnect, is_disconnected)
        self._check_everything = environment.check_everything()

    def begin(
        self, meshes: tuple[Mesh, ...], key: Hashable, describe: Callable[[], str], history: int = 0
    ) -> CollectiveId | None:
        sequence = self._sequence(meshes)
        if sequence is None:
            return None
        sequence.moves += 1
        is_due, sequence.check_next = sequence.check_next or sequence.moves % MAX_UNCHECKED == 0, False
        checked = self._check_everything or key not in sequence.known or (is_due and not self.has_tags)
        collective_id = sequence.next_id(key, describe, checked, history=history)
        if checked:
            self._compare(collective_id, key)
        sequence.past = hash((sequence.past, history, zlib.crc32(collective_id.what.encode())))
        return collective_id

    def check_next(self, mesh: Mesh) -> None:
        if sequence := self._log.sequence_for((mesh,)):
            sequence.check_next = True

    def all_equal(self, mesh: Mesh, what: str, value: Callable[[], Any], once: bool = False) -> bool:
        sequence = self._sequence((mesh,))
        if sequence is None:
            return True
        if once and what in sequence.known and not self._check_everything:
            sequence.next_id(what, lambda: what, checked=False)
            return True
        return self._compare(sequence.next_id(what, lambda: what, checked=True, value=value()), what)

    def broadcast(self, mesh: Mesh, what: str, value: Any) -> Any:
        sequence = self._sequence((mesh,))
        if sequence is None:
            return value
        collective_id = sequence.next_id(what, lambda: what, checked=True, value=value)
        return value if self._compare(collective_id, what) else self._broadcast(collective_id, value)

    def reduce(self, mesh: Mesh, what: str, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        sequence = self._sequence((mesh,))
        if sequence is None:
            return value
        collective_id = sequence.next_id(what, lambda: what, checked=True)
        self._compare(collective_id, what)
        with self.faults.waiting(collective_id):
            merged = self._through_store(collective_id).reduce(value, merge)
        return self._broadcast(collective_id, merged)

    def share(self, mesh: Mesh, what: str, value: Callable[[], Any]) -> list[Any]:
        if self.rank not in mesh.positions:
            return []
        pairs = self.reduce(mesh, what, [[self.rank, value()]], operator.add)
        return [shared for _, shared in sorted(pairs, key=operator.itemgetter(0))]

    def forget(self, mesh: Mesh, what: str) -> None:
        if sequence := self._log.sequence_for((mesh,)):
            sequence.known.pop(what, None)

    def draw(self, mesh: Mesh, key: int, steady: bool) -> int:
        """The lowest rank's key. Generators that were found to agree are trusted for as long as the seed stays."""
        sequence = self._sequence((mesh,))
        if sequence is None:
            return key
        seed = torch.initial_seed() if steady else None
        trusted = seed is not None and seed == sequence.common_seed and not self._check_everything
        collective_id = sequence.next_id("draw", lambda: _DRAW, checked=not trusted, value=key)
        if trusted:
            sequence.rng_digest = zlib.crc32(key.to_bytes(8, "little"), sequence.rng_digest)
        elif not self._compare(collective_id, "draw"):
            sequence.common_seed = None
            return self._broadcast(collective_id, key)
        elif seed is not None:
            sequence.common_seed = seed
        return key

    def _sequence(self, meshes: tuple[Mesh, ...]) -> CollectiveSequence | None:
        """The sequence in which a new collective goes; None if this rank takes no part in it."""
        sequence = self._log.sequence_for(meshes)
        if sequence is not None:
            self.faults.raise_if_failed()
        return sequence

    def _compare(self, collective_id: CollectiveId, key: Hashable) -> bool:
        """Raise unless all ranks are at this collective. Returns whether their values are equal too."""
        sequence = collective_id.sequence

        def full_tally() -> Tally | None:
            tally = self._log.tally(collective_id)
            return tally if tally.published == len(sequence.ranks) else None

        def on_wait(waited: float) -> None:
            if waited > SLOW_SECONDS:
                self._log.request(collective_id)
            self.faults.check_wait(collective_id, waited)

        with self.faults.waiting(collective_id):
            self._log.publish(collective_id)
            tally = poll(full_tally, on_wait)
            self._log.delete_before(collective_id)
            if (tally.other_collectives or tally.other_values) and self._log.any_late(collective_id):
                raise self.faults.fail(self._difference(collective_id))  # a rank has gone on, and cannot go back
            if tally.other_collectives:
                if len({entry["past"] for entry in self._log.entries(collective_id).values()}) > 1:
                    raise self.faults.fail(self._difference(collective_id))  # wrong data has moved already
                sequence.known.pop(key, None)
                sequence.rng_digest, sequence.common_seed = 0, None
                raise ShardingError(self._difference(collective_id))  # no data has moved, so the job can go on
        return not tally.other_values

    def _difference(self, collective_id: CollectiveId) -> str:
        """The error message for a check that has failed."""
        entries = self._log.entries(collective_id)
        if problem := describe_mismatch(collective_id, entries):
            return problem
        states = {rank: "had gone on" if entry["late"] else "compared it" for rank, entry in entries.items()}
        advice = f"Seed all ranks at the same point. {OWN_GENERATOR}" if collective_id.what == _DRAW else SAME_PROGRAM
        return f"the ranks fell out of step at {collective_id}\n{format_by_rank(states)}\n  {advice}"

    def _through_store(self, collective_id: CollectiveId) -> StoreCollective:
        on_wait = functools.partial(self.faults.check_wait, collective_id)
        return StoreCollective(self.store, collective_id.store_key, collective_id.sequence.ranks, self.rank, on_wait)

    def _broadcast(self, collective_id: CollectiveId, value: Any) -> Any:
        with self.faults.waiting(collective_id):
            return self._through_store(collective_id).broadcast(value)
