"""Many simulated ranks as clients of one real store, with an exact count of what each asks of it.

Each rank is a thread. One runs at a time, until it sleeps, so a run is the same every time, on a clock of its own.
"""

import threading
import types
from collections import deque

import pytest
import torch.distributed as dist

from shardlang.runtime import distributed, environment, faults, store
from shardlang.runtime.agreement import CheckedTransport

ROUND_SECONDS = 0.01  # what the clock gains each time that all ranks have slept


class Client(store.Store):
    """One rank's `Store`. `calls` and `bytes` leave out a poll that finds what the last one found."""

    def __init__(self, server):
        self._store, self.timeout = self, environment.timeout
        self._server, self._last = server, {}
        self.calls = self.bytes = self.largest = 0

    def _call(self, call):
        return call()

    def _send(self, name, key, *args, polls=False):
        answer = getattr(self._server, name)(key, *args)
        if not polls or self._last.get(key) != answer:
            sizes = [len(part) for part in (key, *args, answer) if isinstance(part, str | bytes)]
            self.calls, self.bytes, self.largest = self.calls + 1, self.bytes + sum(sizes), max(self.largest, *sizes)
        self._last[key] = answer
        return answer

    def compare_set(self, key, expected, value):
        return self._send("compare_set", key, expected, value, polls=expected == value)

    def set(self, key, value):
        self._send("set", key, value)

    def append(self, key, value):
        self._send("append", key, value)

    def add(self, key, amount):
        return self._send("add", key, amount, polls=amount == 0)

    def delete_key(self, key):
        self._send("delete_key", key)


class Job:
    """`run(work)` calls `work(transport)` on each rank, and gives the results or exceptions by rank."""

    def __init__(self, size, round_seconds=ROUND_SECONDS):
        self.size, self.round_seconds, self.killed = size, round_seconds, set()
        self.server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._keys_at_start = self.server.num_keys()
        self.transports = [self._transport(rank) for rank in range(size)]

    def _transport(self, rank):
        """The real transport, less the process group and the watchdog's thread."""
        transport = object.__new__(distributed.Distributed)
        transport.size, transport.gpu = self.size, None
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(faults, "Watchdog", lambda detector: types.SimpleNamespace())
            CheckedTransport.__init__(transport, Client(self.server), rank, lambda: None, self.killed.__contains__)
        return transport

    def keys(self):
        return self.server.num_keys() - self._keys_at_start

    def busiest(self):
        """The most calls, and the most bytes, of any rank."""
        return max(t.store.calls for t in self.transports), max(t.store.bytes for t in self.transports)

    def run(self, work, ranks=None):
        ranks = list(range(self.size) if ranks is None else ranks)
        turns = deque(threading.Semaphore(0) for _ in ranks)
        results, clock = {}, [0.0]

        def sleep(seconds):
            own = turns[0]
            clock[0] += self.round_seconds / len(turns)
            turns.rotate(-1)
            turns[0].release()
            own.acquire()

        def main(rank, own):
            own.acquire()
            try:
                results[rank] = work(self.transports[rank])
            except Exception as error:
                results[rank] = error
            turns.popleft()
            if turns:
                turns[0].release()

        threads = [threading.Thread(target=main, args=pair, daemon=True) for pair in zip(ranks, turns, strict=True)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(store, "time", types.SimpleNamespace(sleep=sleep, monotonic=lambda: clock[0]))
            for thread in threads:
                thread.start()
            turns[0].release()
            for thread in threads:
                thread.join()
        return [results[rank] for rank in ranks]
