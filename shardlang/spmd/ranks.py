"""Runs one function on every rank that this process holds, and lets the ranks meet inside it.

A real rank just calls the function. Simulated ranks take turns. The first runs on the calling thread. When it comes to
a meeting, each of the others gets a thread, which runs until it comes to one too. Only one thread runs at a time, and
a function that never meets the others needs none.

There are two kinds of meeting. `agree` passes small values, such as shapes, among all ranks of the mesh, and finds out
whether they are at the same place. `send` then moves the data. A real rank that raises or returns tells the others in
one last `agree`, so a mistake is an error on every rank and never a hang.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError, user_line
from shardlang.core.mesh import Mesh
from shardlang.plans.collectives import CalledCollective
from shardlang.runtime.collective_log import format_by_rank
from shardlang.runtime.collectives import exchange, run_collective
from shardlang.runtime.transport import Transport
from shardlang.spmd.random_streams import RandomStreams
from shardlang.spmd.replication import Replication
from shardlang.spmd.threads import RankThread, Stopped, SwappedModules, ThreadState
from shardlang.tensor import observers

T = TypeVar("T")
_CURRENT = "shardlang.rank"
_RETURNED, _RAISED = "returned", "raised"
_SAME_COLLECTIVES = "Every rank of the mesh must call the same collectives in the same order, and then return."


class Rank:
    """What per-shard code knows of the rank that runs it. `resolve` turns the user's `axis` into mesh axes."""

    def __init__(self, team: Team, position: int, resolve: Callable[[Any], tuple[int, ...]]) -> None:
        self.team, self.position, self._resolve = team, position, resolve
        self.used: set[int] = set()  # the axes along which it has communicated, or asked for its index
        self.has_returned = self.has_met = False
        self.may_meet = True
        self.is_stand_in = False  # it holds no data, and runs only to keep the others company
        self.on_result: Callable[[Any, torch.Tensor, torch.Tensor], None] | None = None  # sees each collective
        # For gradients. Each collective reads `anchor` and adds a tensor to `joins`. A backward pass from those to
        # the anchor then runs the collective's transpose on this rank, even if it never used the result.
        self.anchor: torch.Tensor | None = None
        self.joins: dict[Any, torch.Tensor] = {}
        self.replication = Replication()
        self.pullback: Any = None  # the graph of the call that is being differentiated, if it was kept
        self.keeps_graph = True
        self.modules = SwappedModules()
        self.batches: dict[int, torch.Tensor] = {}  # for each `vmap` around the function, by level: a batch of True

    def axes(self, axis: Any) -> tuple[int, ...]:
        """The mesh axes that `axis` names, less those of size 1."""
        return tuple(found for found in self._resolve(axis) if self.team.mesh.shape[found] > 1)

    def agree(self, what: str, value: Any, settle: Callable[[list[Any]], T]) -> T:
        """`settle` of every rank's `value`, which is made of numbers, strings and tuples. All must give one `what`."""
        self.has_returned, self.has_met = False, True
        return self.team.meet(self, _Arrival(what, user_line(), value, settle, shared=True))

    def agree_on_return(self, value: Any, settle: Callable[[list[Any]], T]) -> T:
        """The same, when the user's function has returned."""
        team = self.team

        def settle_all(rows: list[Any]) -> T:
            team.drew = team.drew or any(drew for _, drew in rows)
            return settle([own for own, _ in rows])

        drew = team.streams is not None and team.streams.drew(self.position)
        outcome = team.meet(self, _Arrival(_RETURNED, "", (value, drew), settle_all, shared=True))
        self.has_returned = True
        return outcome

    def send(self, step: CalledCollective, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's result of a collective that the ranks have agreed on."""
        arrival = _Arrival("a transfer", "", tensor, functools.partial(self.team.send, step), shared=False)
        return self.team.meet(self, arrival)[self.position]

    def depends_on(self, axes: Sequence[int], values: Sequence[Any] | None = None) -> None:
        """The function is about to learn something that varies along `axes`. `values` has it for each position."""
        self.used.update(axes)


def current_rank() -> Rank | None:
    """The rank whose code this thread is running. Autograd's worker threads inherit it."""
    return _torch.thread_cell(_CURRENT)[0]


def running_as(rank: Rank) -> contextlib.AbstractContextManager:
    return _torch.in_thread_cell(_CURRENT, rank)


class _Arrival(NamedTuple):
    what: str
    line: str
    value: Any
    settle: Callable[[list[Any]], Any]
    shared: bool  # whether `settle` takes the values of all ranks, and not just of this process's


class UnexpectedMeeting(BaseException):
    """Code that was taken to need no other rank has called a collective or drawn random numbers."""


class Team:
    """The ranks of one call in this process. With `streams`, each has random numbers of its own.

    A team that `agrees` has the ranks compare at the start and at the end. One that does not may still meet: it then
    ends in the same way.
    """

    def __init__(
        self,
        name: str,
        mesh: Mesh,
        transport: Transport,
        device: torch.device,
        *,
        agrees: bool = False,
        streams: RandomStreams | None = None,
        watching: Sequence[observers.Observer] = (),
    ) -> None:
        self.name, self.mesh, self.transport, self.device = name, mesh, transport, device
        self.agrees, self.streams, self.watching = agrees, streams, watching
        self.positions = transport.positions(mesh)
        self.drew = False  # whether any rank drew random numbers
        self.communicated = False
        self.is_users = True  # whether the user wrote its collectives
        self._failure: BaseException | None = None
        self._threads: dict[int, RankThread] = {}

    @property
    def has_peers(self) -> bool:
        """Whether some ranks are other processes."""
        return len(self.positions) < self.mesh.size

    def make_rank(self, position: int, resolve: Callable[[Any], tuple[int, ...]]) -> Rank:
        return Rank(self, position, resolve)

    def run(self, fn: Callable[[Rank], T], resolve: Callable[[Any], tuple[int, ...]], history: int = 0) -> list[T]:
        """What `fn` returns on each rank. The ranks of a team that `agrees` must have the same `history`."""
        self._turn = functools.partial(self._run_rank, fn, resolve)
        self._was_forward_mode = _torch.in_forward_mode()
        first, *others = self.positions
        self._thread_state = ThreadState(self.device) if others else None
        try:
            if self.agrees and self.has_peers:
                self._agree_on_start(history)
            with _torch.around_functional_calls(_note_swap) if others else contextlib.nullcontext():
                results = [self._turn(first)]
            if not self._threads:
                return results + [self._turn(position) for position in others]
            if not all(thread.has_ended for thread in self._threads.values()):
                self._stop(self._mismatch_with(_RETURNED))
            return results + [thread.result for thread in self._threads.values()]
        except Stopped:
            assert self._failure is not None
            raise self._failure from self._failure.__cause__
        finally:
            self._failure = self._failure or Stopped()
            for thread in self._threads.values():
                thread.stop()
            self._threads = {}
            del self._turn  # it would keep the function's tensors alive, in a cycle
            if self.streams is not None:
                self.streams.finish(self.drew)

    def meet(self, rank: Rank, arrival: _Arrival) -> Any:
        if self._failure is not None:
            raise Stopped
        self.agrees |= arrival.shared
        with self._others_turn(rank) if len(self.positions) > 1 else contextlib.nullcontext():
            if rank.position in self._threads:
                outcome = self._threads[rank.position].wait(arrival)
            else:
                outcome = self._lead(rank, arrival)
        if self._failure is not None:
            raise Stopped
        return outcome

    @contextlib.contextmanager
    def _others_turn(self, rank: Rank) -> Iterator[None]:
        """Put aside what is this rank's own in state that the whole process shares."""
        with self.streams.paused() if self.streams else contextlib.nullcontext(), rank.modules.paused():
            yield

    def send(self, step: CalledCollective, tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        for observer in self.watching:
            observer.moving(step.plan, False)
        self.communicated = True
        with _torch.bare_kernels(), torch.no_grad():
            results = run_collective(self.transport, step, tensors, self.agrees)
        return dict(zip(self.positions, results, strict=True))

    def everyones(self, arrivals: list[_Arrival]) -> list[Any]:
        """The value of each position of the mesh."""
        if self.has_peers:
            (arrival,) = arrivals
            return self._exchange(arrival.what, arrival.value, _described(arrival))
        return [arrival.value for arrival in arrivals]

    def _run_rank(self, fn: Callable[[Rank], T], resolve: Callable[[Any], tuple[int, ...]], position: int) -> T:
        rank = self.make_rank(position, resolve)
        if self.streams is not None:
            self.streams.start(position)
        try:
            # A device has one thread for backward, which a rank that waits in a collective would keep from the others.
            with running_as(rank), torch.autograd.set_multithreading_enabled(False):
                result = fn(rank)
                if self.agrees and not rank.has_returned:
                    rank.agree_on_return(None, len)
            return result
        except Stopped:
            raise
        except BaseException as error:
            if self._failure is None and isinstance(error, Exception):
                self._report(position, error)
            self._stop(error)

    def _report(self, position: int, error: Exception) -> None:
        if len(self.positions) > 1:
            error.add_note(f"Raised on rank {self.mesh.ranks[position]} of {self.name}.")
        elif self.agrees and self.has_peers:
            with contextlib.suppress(ShardingError):
                self._exchange(_RAISED, None, f"raised {type(error).__name__} at {user_line(error)}: {error!s:.1000}")

    def _stop(self, error: BaseException) -> NoReturn:
        self._failure = self._failure or error
        raise Stopped

    def _lead(self, rank: Rank, arrival: _Arrival) -> Any:
        """The first rank's part in a meeting: fetch the others, settle it, and run them on to the next one."""
        try:
            if rank.position != self.positions[0]:  # the ranks before it ran on this thread, and have returned
                earlier = dict.fromkeys(self.positions[: self.positions.index(rank.position)], _RETURNED)
                raise self._mismatch(earlier | {rank.position: _described(arrival)})
            self._start_threads()
            if self._failure or any(t.has_ended or t.arrival.what != arrival.what for t in self._threads.values()):
                self._stop(self._mismatch_with(_described(arrival)))
            arrivals = [arrival, *(thread.arrival for thread in self._threads.values())]
            outcome = arrival.settle(self.everyones(arrivals) if arrival.shared else [a.value for a in arrivals])
        except Exception as error:
            self._stop(error)
        # They go first, so that the first rank is the last to leave the contexts that it was the first to enter.
        for thread in self._threads.values():
            if self._failure is None:
                thread.resume(outcome)
        return outcome

    def _start_threads(self) -> None:
        if self._thread_state is None:
            return
        if _torch.in_forward_mode() and not self._was_forward_mode:
            raise ShardingError(
                f"{self.name} calls a collective inside its own jvp, which simulated ranks cannot share.\n"
                "  Take the jvp of the whole shard_map, from outside."
            )
        for position in self.positions[1:]:
            if position not in self._threads and self._failure is None:
                thread = self._threads[position] = RankThread(self._thread_state, self._turn, position)
                thread.start()

    def _mismatch_with(self, first: str) -> ShardingError:
        others = {
            position: _RETURNED if t.has_ended else _described(t.arrival) for position, t in self._threads.items()
        }
        return self._mismatch({self.positions[0]: first} | others)

    def _agree_on_start(self, history: int) -> None:
        what = f"started {self.name}"
        keys = self._exchange(what, self.streams and self.streams.key, f"{what} at {user_line()}", history)
        if self.streams is not None:
            self.streams.key = keys[0]

    def _exchange(self, what: str, value: Any, described: str, history: int = 0) -> list[Any]:
        with _torch.bare_kernels():
            rows = exchange(self.transport, self.mesh, (what, value), history)
            if all(other == what != _RAISED for other, _ in rows):
                return [value for _, value in rows]
            raise self._mismatch(dict(enumerate(exchange(self.transport, self.mesh, described))))

    def _mismatch(self, places: dict[int, str]) -> ShardingError:
        table = format_by_rank({self.mesh.ranks[position]: place for position, place in places.items()})
        if any(place.startswith(_RAISED) for place in places.values()):
            return ShardingError(f"{self.name} failed on another rank\n{table}")
        return ShardingError(f"the ranks take different steps in {self.name}\n{table}\n  {_SAME_COLLECTIVES}")


def _note_swap(module: torch.nn.Module) -> contextlib.AbstractContextManager:
    rank = current_rank()
    return contextlib.nullcontext() if rank is None else rank.modules.swapping(module)


def _described(arrival: _Arrival) -> str:
    return f"{arrival.what} at {arrival.line}" if arrival.line else arrival.what
