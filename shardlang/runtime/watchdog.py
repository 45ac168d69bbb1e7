"""A thread that looks after a rank while it waits for the others, and ends it if nothing else can.

On gloo the host waits. On NCCL it does not: it queues the step on the device and blocks later, in some
read that raises nothing. So each queued step leaves an event, and the watchdog follows those. A step that
can never finish ends the process. Aborting it instead would hand the program whatever is in its buffers.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.distributed.elastic.multiprocessing.errors import ErrorHandler

from shardlang.core.errors import RankError
from shardlang.runtime.tickets import Ticket

PATIENCE = 1.0  # seconds of waiting before a rank tells the others where it is


class Watchdog:
    """Calls `look_into(ticket, seconds)` for a step that is taking long, until `fault()` names a cause."""

    def __init__(self, look_into: Callable[[Ticket, float], None], fault: Callable[[], str]) -> None:
        self.blocked: tuple[Ticket, float] | None = None  # the step that the host waits for, and since when
        self.queued: deque[tuple[Ticket, Any]] = deque()  # the steps on the device, with their events
        self._look_into, self._fault = look_into, fault
        self._oldest: tuple[Ticket, float] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="shardlang-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Unless the job has failed, first see the queued steps through."""
        while self.queued and self._thread.is_alive() and not self._fault():
            time.sleep(0.01)
        self._stopping.set()
        self._thread.join(5 * PATIENCE)  # a thread that is inside torch at exit aborts the process

    def _watch(self) -> None:
        failed_at = None
        while not self._stopping.wait(PATIENCE / 4):
            now = time.monotonic()
            waits = [wait for wait in (self._oldest_queued(), self.blocked) if wait and now - wait[1] > PATIENCE]
            if self._fault():
                failed_at = failed_at or now
                if waits and now - failed_at > PATIENCE:  # the main thread has had time to raise
                    _end_process(RankError(self._fault()))
            elif waits:
                self._look_into(waits[0][0], now - waits[0][1])

    def _oldest_queued(self) -> tuple[Ticket, float] | None:
        with contextlib.suppress(RuntimeError):  # after an error on the device, no step finishes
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
