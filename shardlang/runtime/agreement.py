"""Checks that ranks take the same steps, made through the rendezvous store.

The ranks of a mesh number their steps. A rank that meets a step for the first time posts it under
its number and waits until all have posted. A check never uses the data group: a rank that has the
step cached would read it as data. Such a rank posts nothing and goes on to wait for data; when that
takes long, its watchdog thread posts for it, and the difference comes to light.

While the ranks agree, what one of them sends to the store and reads from it does not depend on their number.
"""

from __future__ import annotations

import contextlib
import json
import operator
import time
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import attrs

from shardlang.core.errors import RankError, ShardingError, user_line
from shardlang.core.mesh import Mesh
from shardlang.runtime import settings
from shardlang.runtime.posts import Posts, Tally
from shardlang.runtime.store import Store, poll
from shardlang.runtime.store_collectives import StoreCollective
from shardlang.runtime.tickets import (
    OWN_GENERATOR,
    SAME_PROGRAM,
    Channel,
    Ticket,
    camps,
    digest,
    disagreement,
    ranks_text,
    shortened,
    step_text,
    timeout_advice,
)
from shardlang.runtime.watchdog import PATIENCE, Watchdog

REMEMBERED = 4096  # steps known to have been checked
_DRAW = "a random draw"


class Agreement:
    """`sever()` ends the waits that the backend can end. `is_gone(rank)` tells whether its connection has closed."""

    def __init__(self, store: Store, rank: int, sever: Callable[[], None], is_gone: Callable[[int], bool]) -> None:
        self._store, self._rank, self._sever, self._is_gone = store, rank, sever, is_gone
        self._posts = Posts(store, rank)
        self._channels: dict[Hashable, Channel] = {}
        self._always = settings.check_everything()
        self._looks = 0
        self.fault = ""
        self.watchdog = Watchdog(self._look_into, lambda: self.fault)

    def begin(self, meshes: tuple[Mesh, ...], key: Hashable, describe: Callable[[], str]) -> Ticket | None:
        """Number a step, and compare it with the other ranks' if it is new."""
        channel = self._channel(meshes)
        if channel is None:
            return None
        ticket = self._ticket(channel, key, describe, checked=self._always or key not in channel.seen)
        if ticket.checked:
            self._compare(ticket, key)
        return ticket

    def all_equal(self, mesh: Mesh, what: str, value: Callable[[], Any], once: bool = False) -> bool:
        channel = self._channel((mesh,))
        if channel is None:
            return True
        if once and what in channel.seen and not self._always:
            self._ticket(channel, what, lambda: what, checked=False)
            return True
        return self._compare(self._ticket(channel, what, lambda: what, checked=True, value=value()), what)

    def broadcast(self, mesh: Mesh, what: str, value: Any) -> Any:
        channel = self._channel((mesh,))
        if channel is None:
            return value
        ticket = self._ticket(channel, what, lambda: what, checked=True, value=value)
        return value if self._compare(ticket, what) else self._broadcast(ticket, value)

    def reduce(self, mesh: Mesh, what: str, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        channel = self._channel((mesh,))
        if channel is None:
            return value
        ticket = self._ticket(channel, what, lambda: what, checked=True)
        self._compare(ticket, what)
        with self.waiting(ticket):
            merged = self._collective(ticket).reduce(value, merge)
        return self._broadcast(ticket, merged)

    def share(self, mesh: Mesh, what: str, value: Callable[[], Any]) -> list[Any]:
        if self._rank not in mesh.positions:
            return []
        pairs = self.reduce(mesh, what, [[self._rank, value()]], operator.add)
        return [shared for _, shared in sorted(pairs, key=operator.itemgetter(0))]

    def forget(self, mesh: Mesh, what: str) -> None:
        if channel := self._channel((mesh,)):
            channel.seen.pop(what, None)

    def draw(self, mesh: Mesh, key: int, seed: int | None) -> int:
        """The lowest rank's key. Generators found in step are trusted for as long as `seed` stays."""
        channel = self._channel((mesh,))
        if channel is None:
            return key
        in_step = seed is not None and seed == channel.common_seed and not self._always
        ticket = self._ticket(channel, "draw", lambda: _DRAW, checked=not in_step, value=key)
        if in_step:
            channel.draws = zlib.crc32(key.to_bytes(8, "little"), channel.draws)
        elif not self._compare(ticket, "draw"):
            channel.common_seed = None
            return self._broadcast(ticket, key)
        elif seed is not None:
            channel.common_seed = seed
        return key

    def waiting(self, ticket: Ticket) -> _Waiting:
        """A context for a wait on other ranks: it is watched, and its failure is explained."""
        return _Waiting(self, ticket)

    def _channel(self, meshes: tuple[Mesh, ...]) -> Channel | None:
        channel = self._channels.get(meshes)
        if channel is None:
            ranks = tuple(sorted({rank for mesh in meshes for rank in mesh.ranks}))
            fresh = Channel(ranks, digest(repr(ranks))[:16])
            channel = self._channels[meshes] = self._channels.setdefault(ranks, fresh)
        return channel if any(self._rank in mesh.positions for mesh in meshes) else None

    def _ticket(
        self, channel: Channel, key: Hashable, describe: Callable[[], str], checked: bool, value: Any = None
    ) -> Ticket:
        if self.fault:
            raise RankError(f"the job has already failed: {self.fault}")
        known = channel.seen.get(key)
        if known is None:
            if len(channel.seen) >= REMEMBERED:
                channel.seen.clear()
            what = shortened(describe())
            known = channel.seen[key] = what, zlib.crc32(what.encode())
        channel.count += 1
        tag = (known[1] ^ channel.draws) + channel.count * 64
        ticket = Ticket(channel, channel.count, known[0], channel.draws, user_line(), tag, checked)
        if value is not None:
            ticket.value = digest(json.dumps(value))
        channel.journal.append(ticket)
        return ticket

    def _compare(self, ticket: Ticket, key: Hashable) -> bool:
        """Raise unless all ranks are at this step. Returns whether their values are equal too."""
        channel = ticket.channel

        def complete() -> Tally | None:
            tally = self._posts.tally(ticket)
            return tally if tally.posted == len(channel.ranks) else None

        def may_give_up(waited: float) -> None:
            if waited > PATIENCE:
                self._store.write(f"{channel.name}/asked", str(ticket.number))
            self._give_up_if_hopeless(ticket, waited)

        with self.waiting(ticket):
            self._posts.post(ticket)
            tally = poll(complete, may_give_up)
            assert tally is not None
            self._posts.delete_before(ticket)
            if (tally.other_steps or tally.other_values) and self._posts.any_late(ticket):
                raise self._fail(self._difference(ticket))  # a rank has gone on, so there is no way back
            if tally.other_steps:
                channel.seen.pop(key, None)
                channel.draws, channel.common_seed = 0, None
                raise ShardingError(self._difference(ticket))  # no data has moved, so the job can go on
        return not tally.other_values

    def _difference(self, ticket: Ticket) -> str:
        """The words for a check that has found one."""
        posts = self._posts.by_rank(ticket)
        if problem := disagreement(ticket, posts):
            return problem
        who = camps({rank: "had gone on" if post["late"] else "compared it" for rank, post in posts.items()})
        advice = f"Seed all ranks at the same point. {OWN_GENERATOR}" if ticket.what == _DRAW else SAME_PROGRAM
        return f"the ranks fell out of step at {step_text(ticket)}\n{who}\n  {advice}"

    def _collective(self, ticket: Ticket) -> StoreCollective:
        """For values that go with a step, once it is checked."""
        return StoreCollective(
            self._store,
            ticket.key,
            ticket.channel.ranks,
            self._rank,
            lambda waited: self._give_up_if_hopeless(ticket, waited),
        )

    def _broadcast(self, ticket: Ticket, value: Any) -> Any:
        with self.waiting(ticket):
            return self._collective(ticket).broadcast(value)

    def _give_up_if_hopeless(self, ticket: Ticket, waited: float) -> None:
        """The watchdog looks for the causes, here or on another rank, and leaves them as the fault."""
        if waited > PATIENCE:
            if fault := self.fault or self._store.read("fault"):
                raise self._fail(fault)
            if waited > settings.timeout():
                raise self._fail(self._overdue(ticket))

    def _missing(self, ticket: Ticket) -> list[int]:
        """The other ranks that have not posted. This reads all posts, so it is only for a job that is failing."""
        posts = {}
        with contextlib.suppress(RuntimeError):  # the store's host may be what failed
            posts = self._posts.by_rank(ticket)
        return [rank for rank in ticket.channel.ranks if rank not in posts and rank != self._rank]

    def _overdue(self, ticket: Ticket) -> str:
        missing = self._missing(ticket)
        who = f"{ranks_text(missing)} did not reach" if missing else "the ranks did not finish"
        return f"{who} {step_text(ticket)}\n  {timeout_advice()}"

    def _fail(self, problem: str) -> RankError:
        """Tell every rank, and break the connections that they may be waiting on."""
        if not self.fault:
            self.fault = problem
            with contextlib.suppress(RuntimeError):  # the store's host may be what failed
                self._store.write_first("fault", problem)
            self._sever()
        return RankError(self.fault)

    def explain(self, ticket: Ticket, error: RuntimeError) -> RankError:
        """The error for a wait that the backend ended."""
        cause = " ".join(str(error).split())[:300]
        problem = f"rank {self._rank} lost a peer, or waited too long, in {step_text(ticket)}\n  {cause}"
        with contextlib.suppress(RuntimeError):
            self._posts.post(ticket)
            posts = self._posts.by_rank(ticket)
            if known := self._store.read("fault") or disagreement(ticket, posts):
                return self._fail(known)
            if missing := [rank for rank in ticket.channel.ranks if rank not in posts]:
                problem += f"\n  Not heard from at this step: {ranks_text(missing)}."
        return self._fail(f"{problem}\n  {timeout_advice()}")

    def _look_into(self, ticket: Ticket, waited: float) -> None:
        """The watchdog's work for a step that is taking long: post for it, and fail if it cannot finish."""
        # Each look is at one peer, and ranks that are stuck together each take another.
        ranks = ticket.channel.ranks
        self._looks += 1
        peer = ranks[(ranks.index(self._rank) + 1 + self._looks % max(len(ranks) - 1, 1)) % len(ranks)]
        # A rank that ends by itself says why before its connections close, so those are looked at first.
        closed = peer != self._rank and self._is_gone(peer)
        problem, steps = "", None
        with contextlib.suppress(RuntimeError):  # the store's host may be what failed
            self._post_late(ticket)
            problem, steps = self._store.read("fault"), self._steps_at_exit(peer, ticket.channel)
            if not problem and self._posts.tally(ticket).other_steps and self._posts.any_late(ticket):
                problem = disagreement(ticket, self._posts.by_rank(ticket))
            if not problem and steps is not None and steps < ticket.number:
                problem = self._ended_early(ticket)
        if problem:
            self._fail(problem)
        elif closed and steps is None and peer in self._missing(ticket):
            self._fail(f"rank {peer} was killed, or lost its connection, before {step_text(ticket)}")
        elif waited > settings.timeout() + PATIENCE:  # a host that is waiting keeps its own time
            self._fail(self._overdue(ticket))

    def _post_late(self, ticket: Ticket) -> None:
        """Post this step, and the one that another rank is waiting to check, if they were cached here."""
        asked = self._store.read(f"{ticket.channel.name}/asked")
        for past in [*(past for past in list(ticket.channel.journal) if str(past.number) == asked), ticket]:
            if not past.checked:
                self._posts.post(past)

    def _steps_at_exit(self, rank: int, channel: Channel) -> int | None:
        """How many steps `rank` took on the channel; None unless it has said that it is ending."""
        counts = self._store.read(f"left/{rank}")
        return json.loads(counts).get(channel.name, 0) if counts else None

    def _ended_early(self, ticket: Ticket) -> str:
        steps = {rank: self._steps_at_exit(rank, ticket.channel) for rank in self._missing(ticket)}
        early = [rank for rank, count in steps.items() if count is not None and count < ticket.number]
        return f"{ranks_text(early)} ended without taking {step_text(ticket)}\n  {SAME_PROGRAM}"

    def leave(self, error: BaseException | None, size: int, on_device: bool) -> None:
        """Tell the job's `size` ranks that this process is ending, and why if it is because of an `error`."""
        if error is not None:
            self._store.limit = lambda: 5 * PATIENCE
            self._fail(f"rank {self._rank} raised {type(error).__name__} at {user_line(error)}: {str(error)[:2000]}")
        self.watchdog.stop()
        self._store.limit = lambda: 5 * PATIENCE
        hosts = self._rank == 0 and not settings.store_outlives_ranks()
        # Rank 0 may host the store, and a client that finds it gone fills the log. On gloo, closed sockets say enough.
        if hosts or on_device or self.fault or settings.store_outlives_ranks():
            with contextlib.suppress(RuntimeError):
                counts = {channel.name: channel.count for channel in self._channels.values()}
                self._store.write(f"left/{self._rank}", json.dumps(counts))
                self._store.add("left", 1)
                if hosts and (on_device or self.fault):
                    self._let_others_read(size)

    def _let_others_read(self, size: int) -> None:
        deadline = time.monotonic() + 3 * PATIENCE
        while time.monotonic() < deadline and self._store.add("left", 0) < size:
            time.sleep(0.05)


@attrs.define
class _Waiting:
    agreement: Agreement
    ticket: Ticket

    def __enter__(self) -> None:
        self.agreement.watchdog.blocked = self.ticket, time.monotonic()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self.agreement.watchdog.blocked = None
        if isinstance(error, RuntimeError) and not isinstance(error, ShardingError):
            raise self.agreement.explain(self.ticket, error) from error
