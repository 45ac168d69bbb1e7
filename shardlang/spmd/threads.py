"""The threads on which simulated ranks take turns, and the state that must go with each."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardlang import _torch
from shardlang.runtime import devices
from shardlang.tensor import observers


class Stopped(BaseException):
    """Unwinds a rank after the call has failed. The user's `except Exception` does not catch it."""


class ThreadState:
    """What PyTorch keeps for each thread, as the caller has it."""

    def __init__(self, device: torch.device) -> None:
        self._modes, self._observers = _torch.thread_modes(), observers.active()
        self._module = None if device.type in ("cpu", "meta") else devices.module_of(device.type)
        has_streams = hasattr(self._module, "stream") and not _torch.is_faking()
        self._stream = self._module.current_stream(device) if self._module and has_streams else None
        self._autocast = {kind: torch.get_autocast_dtype(kind) for kind in devices.autocast_kinds()}

    @contextlib.contextmanager
    def adopted(self) -> Iterator[None]:
        for kind, dtype in self._autocast.items():
            torch.set_autocast_dtype(kind, dtype)
        if self._module and self._stream:
            self._module.set_stream(self._stream)
        with self._modes(), observers.observing(*self._observers, alone=True):
            yield


class RankThread:
    """A simulated rank's thread. It runs only while the first rank waits in `start` or `resume`."""

    def __init__(self, state: ThreadState, turn: Callable[[int], Any], position: int) -> None:
        self._outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(state, turn, position), daemon=True)
        self._is_waiting = self.has_ended = False
        self.result: Any = None

    def start(self) -> None:
        self._thread.start()
        self._await_arrival()

    def resume(self, outcome: Any) -> None:
        self._is_waiting = False
        self._outcomes.put(outcome)
        self._await_arrival()

    def stop(self) -> None:
        """After a failure. If the caller was interrupted, the thread may still be running, until it next meets."""
        while self._is_waiting:
            self.resume(None)
        self._outcomes.put(None)

    def wait(self, arrival: Any) -> Any:
        """On the thread itself: the outcome of a meeting."""
        self._arrivals.put(arrival)
        return self._outcomes.get()

    def _await_arrival(self) -> None:
        arrival = self._arrivals.get()
        self._is_waiting, self.has_ended = arrival is not None, arrival is None
        if arrival is None:
            self._thread.join()
        else:
            self.arrival = arrival

    def _run(self, state: ThreadState, turn: Callable[[int], Any], position: int) -> None:
        try:
            with contextlib.suppress(Stopped), state.adopted():
                self.result = turn(position)
        finally:
            self._arrivals.put(None)


class SwappedModules:
    """The modules that one rank is running by `functional_call`. All simulated ranks share a module's object."""

    def __init__(self) -> None:
        self._outside: list[
            list[tuple[dict, dict]]
        ] = []  # for each call, the tables of tensors, and copies from before

    @contextlib.contextmanager
    def swapping(self, module: torch.nn.Module) -> Iterator[None]:
        self._outside.append([(table, dict(table)) for table in _torch.tensor_tables(module)])
        try:
            yield
        finally:
            self._outside.pop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which the modules have their own tensors, and not this rank's shards."""
        outside = [pair for call in reversed(self._outside) for pair in call]
        own = [(table, dict(table)) for table, _ in outside]
        for table, tensors in outside:
            table.update(tensors)
        try:
            yield
        finally:
            for table, tensors in own:
                table.update(tensors)
