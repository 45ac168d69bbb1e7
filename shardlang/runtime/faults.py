"""Finding out why a wait for other ranks cannot end, and ending the job with that cause on every rank.

On gloo the host waits. On NCCL it does not: it queues the collective on the device and blocks later, in some read
that raises nothing. So each queued collective leaves an event, and a watchdog thread follows those. One that can
never finish ends the process. Aborting it instead would hand the program whatever is in its buffers.

A call to the store raises `RuntimeError` if the store's host is what failed, so the code here carries on without it.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import attrs
from torch.distributed.elastic.multiprocessing.errors import ErrorHandler

from shardlang.core.errors import RankError, ShardingError, user_line
from shardlang.runtime import environment
from shardlang.runtime.collective_log import SAME_PROGRAM, CollectiveId, CollectiveLog, describe_mismatch, format_ranks

SLOW_SECONDS = 1.0  # a rank that has waited this long tells the others where it is, and looks for a fault
EXIT_SECONDS = 5.0  # how long an exiting rank waits for the store, or for its watchdog
FAULT_KEY = "fault"  # in the store: the first cause of failure that any rank found


class FaultDetector:
    """One rank's search for faults. `fault` is the cause of the job's failure, or empty.

    `disconnect()` ends the waits that the backend can end. `is_disconnected(rank)` tells whether a peer is gone.
    """

    def __init__(
        self, log: CollectiveLog, disconnect: Callable[[], None], is_disconnected: Callable[[int], bool]
    ) -> None:
        self._log, self._store, self._rank = log, log.store, log.rank
        self._disconnect, self._is_disconnected = disconnect, is_disconnected
        self._inspections = 0
        self.fault = ""
        self.watchdog = Watchdog(self)

    def waiting(self, collective_id: CollectiveId) -> _Waiting:
        """A context for a wait on other ranks: the watchdog follows it, and its failure is explained."""
        return _Waiting(self, collective_id)

    def raise_if_failed(self) -> None:
        if self.fault:
            raise RankError(f"the job has already failed: {self.fault}")

    def check_wait(self, collective_id: CollectiveId, waited: float) -> None:
        """For `poll`: raises at the timeout, or once any rank's watchdog has found a fault."""
        if waited > SLOW_SECONDS:
            if fault := self.fault or self._store.read(FAULT_KEY):
                raise self.fail(fault)
            if waited > environment.timeout():
                raise self.fail(self._describe_timeout(collective_id))

    def fail(self, problem: str) -> RankError:
        """Tell every rank, and break the connections that they may be waiting on."""
        if not self.fault:
            self.fault = problem
            with contextlib.suppress(RuntimeError):
                self._store.write_first(FAULT_KEY, problem)
            self._disconnect()
        return RankError(self.fault)

    def explain(self, collective_id: CollectiveId, error: RuntimeError) -> RankError:
        """The error for a wait that the backend ended."""
        cause = " ".join(str(error).split())[:300]
        problem = f"rank {self._rank} lost a peer, or waited too long, in {collective_id}\n  {cause}"
        try:
            self._log.publish(collective_id)
            entries = self._log.entries(collective_id)
            if known := self._store.read(FAULT_KEY) or describe_mismatch(collective_id, entries):
                return self.fail(known)
            if missing := [rank for rank in collective_id.sequence.ranks if rank not in entries]:
                problem += f"\n  Not heard from at this step: {format_ranks(missing)}."
        except RuntimeError:  # the store has gone with its host
            if self._rank != 0 and self._is_disconnected(0):
                problem = f"rank 0 was killed, or lost its connection, before {collective_id}\n  {cause}"
        return self.fail(f"{problem}\n  {_timeout_advice()}")

    def inspect(self, collective_id: CollectiveId, since: float) -> None:
        """The watchdog's work for a slow collective: publish it, and fail if it cannot finish."""
        # Each inspection looks at one peer, and ranks that are stuck together each take a different one.
        ranks = collective_id.sequence.ranks
        self._inspections += 1
        distance = 1 + self._inspections % max(len(ranks) - 1, 1)
        peer = ranks[(ranks.index(self._rank) + distance) % len(ranks)]
        # A rank that exits says why before its connections close, so the connection is tested before the store is read.
        disconnected = peer != self._rank and self._is_disconnected(peer)
        waited = time.monotonic() - since
        if waited >= environment.timeout():  # gloo closes this rank's own sockets when its wait times out
            disconnected = False
        problem, count = "", None
        with contextlib.suppress(RuntimeError):
            self._log.publish_late(collective_id)
            problem, count = self._store.read(FAULT_KEY), self._count_at_exit(peer, collective_id)
            if not problem and self._log.tally(collective_id).other_collectives and self._log.any_late(collective_id):
                problem = describe_mismatch(collective_id, self._log.entries(collective_id))
            if not problem and count is not None and count < collective_id.number:
                problem = self._describe_early_exit(collective_id)
        if problem:
            self.fail(problem)
        elif disconnected and count is None and peer in self._missing(collective_id):
            self.fail(f"rank {peer} was killed, or lost its connection, before {collective_id}")
        elif waited > environment.timeout() + SLOW_SECONDS:  # a main thread that is waiting times out first
            self.fail(self._describe_timeout(collective_id))

    def announce_exit(self, error: BaseException | None, size: int, on_device: bool) -> None:
        """Tell the job's `size` ranks that this process is ending, and why if it is because of an `error`."""
        if error is not None:
            self._store.timeout = lambda: EXIT_SECONDS
            self.fail(f"rank {self._rank} raised {type(error).__name__} at {user_line(error)}: {str(error)[:2000]}")
        self.watchdog.stop()
        self._store.timeout = lambda: EXIT_SECONDS
        peers_need_it = on_device or bool(self.fault)  # on gloo, closed sockets tell them enough
        if self._rank != 0 and not peers_need_it and not environment.launcher_hosts_store():
            return  # the store may have ended with rank 0, and a client that finds it gone prints long warnings
        with contextlib.suppress(RuntimeError):
            self._store.write(f"left/{self._rank}", json.dumps(self._log.counts()))
            self._store.add("left", 1)
            if self._rank == 0 and peers_need_it and not environment.launcher_hosts_store():
                deadline = time.monotonic() + 3 * SLOW_SECONDS  # keep the store up for the others to read
                while time.monotonic() < deadline and self._store.add("left", 0) < size:
                    time.sleep(0.05)

    def _missing(self, collective_id: CollectiveId) -> list[int]:
        """The other ranks that have not published. This reads all entries, so it is only for a job that is failing."""
        entries = {}
        with contextlib.suppress(RuntimeError):
            entries = self._log.entries(collective_id)
        return [rank for rank in collective_id.sequence.ranks if rank not in entries and rank != self._rank]

    def _count_at_exit(self, rank: int, collective_id: CollectiveId) -> int | None:
        """How many collectives of this one's sequence `rank` ran; None unless it has announced its exit."""
        counts = self._store.read(f"left/{rank}")
        return json.loads(counts).get(collective_id.sequence.name, 0) if counts else None

    def _describe_early_exit(self, collective_id: CollectiveId) -> str:
        counts = {rank: self._count_at_exit(rank, collective_id) for rank in self._missing(collective_id)}
        early = [rank for rank, count in counts.items() if count is not None and count < collective_id.number]
        return f"{format_ranks(early)} ended without taking {collective_id}\n  {SAME_PROGRAM}"

    def _describe_timeout(self, collective_id: CollectiveId) -> str:
        missing = self._missing(collective_id)
        who = f"{format_ranks(missing)} did not reach" if missing else "the ranks did not finish"
        return f"{who} {collective_id}\n  {_timeout_advice()}"


def _timeout_advice() -> str:
    return f"{SAME_PROGRAM} Look for a rank that failed first. SHARDLANG_TIMEOUT is {environment.timeout():g} s."


@attrs.define
class _Waiting:
    detector: FaultDetector
    collective_id: CollectiveId

    def __enter__(self) -> None:
        self.detector.watchdog.blocked = self.collective_id, time.monotonic()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self.detector.watchdog.blocked = None
        if isinstance(error, RuntimeError) and not isinstance(error, ShardingError):
            raise self.detector.explain(self.collective_id, error) from error


class Watchdog:
    """A thread that has `detector` inspect each slow collective, and ends a process that is stuck after a fault."""

    def __init__(self, detector: FaultDetector) -> None:
        self.blocked: tuple[CollectiveId, float] | None = None  # what the host waits for, and since when
        self.queued: deque[tuple[CollectiveId, Any]] = deque()  # the collectives on the device, with their events
        self._detector = detector
        self._oldest: tuple[CollectiveId, float] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="shardlang-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Unless the job has failed, first wait for the queued collectives."""
        while self.queued and self._thread.is_alive() and not self._detector.fault:
            time.sleep(0.01)
        self._stopping.set()
        self._thread.join(EXIT_SECONDS)  # a thread that is inside torch at exit aborts the process

    def _watch(self) -> None:
        failed_at = None
        while not self._stopping.wait(SLOW_SECONDS / 4):
            now = time.monotonic()
            slow = [wait for wait in (self._oldest_queued(), self.blocked) if wait and now - wait[1] > SLOW_SECONDS]
            if self._detector.fault:
                failed_at = failed_at or now
                if slow and now - failed_at > SLOW_SECONDS:  # the main thread has had time to raise
                    _end_process(RankError(self._detector.fault))
            elif slow:
                self._detector.inspect(*slow[0])

    def _oldest_queued(self) -> tuple[CollectiveId, float] | None:
        with contextlib.suppress(RuntimeError):  # after an error on the device, no collective finishes
            while self.queued and self.queued[0][1].query():
                self.queued.popleft()
        if not self.queued:
            self._oldest = None
        elif self._oldest is None or self._oldest[0] is not self.queued[0][0]:
            self._oldest = self.queued[0][0], time.monotonic()
        return self._oldest


def _end_process(error: RankError) -> None:
    try:
        ErrorHandler().record_exception(error)  # for the report of `torchrun` or `launch`
        print(f"shardlang.RankError: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(1)
