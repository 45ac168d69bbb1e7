"""Progress of a slow save or load."""

from __future__ import annotations

import math
import sys
import time

from shardlang.core.text import format_bytes

QUIET_SECONDS = 3.0


class Progress:
    """Says on stderr how far a job is, once it has proved slow."""

    def __init__(self, title: str, total: int, shown: bool) -> None:
        self.title, self.total, self.done = title, max(total, 1), 0
        self._next = time.monotonic() + QUIET_SECONDS if shown else math.inf

    def advance(self, nbytes: int) -> None:
        self.done += nbytes
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + QUIET_SECONDS
            print(
                f"{self.title}: {self.done / self.total:.0%} of this rank's {format_bytes(self.total)}",
                file=sys.stderr,
                flush=True,
            )
