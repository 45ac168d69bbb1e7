"""Checks that ranks take the same steps, made through the rendezvous store.

The ranks of a mesh number their steps. A rank that meets a step for the first time posts it under
its number and waits for the others' posts. A check never uses the data group: a rank that has the
step cached would read it as data. Such a rank posts nothing and goes on to wait for data; when that
takes long, its watchdog thread posts for it, and the difference comes to light.
"""

from __future__ import annotations

import contextlib
import json
import time
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import attrs

from shardlang.core.errors import RankError, ShardingError, user_line
from shardlang.core.mesh import Mesh
from shardlang.runtime import settings
from shardlang.runtime.store import Store
from shardlang.runtime.tickets import (
    SAME_PROGRAM,
    Channel,
    Ticket,
    disagreement,
    ranks_text,
    step_text,
    timeout_advice,
)
from shardlang.runtime.watchdog import PATIENCE, Watchdog

REMEMBERED = 4096  # steps known to have been checked


class Agreement:
    """`sever()` ends the waits that the backend can end. `is_gone(rank)` tells whether its connection has closed."""

    def __init__(self, store: Store, rank: int, sever: Callable[[], None], is_gone: Callable[[int], bool]) -> None:
        self._store, self._rank, self._sever, self._is_gone = store, rank, sever, is_gone
        self._channels: dict[Hashable, Channel] = {}
        self._always = settings.check_everything()
        self._looks = rank  # so that ranks that are stuck together each look at another peer
        self.fault = ""
        self.watchdog = Watchdog(self._look_into, lambda: self.fault)

    def begin(self, meshes: tuple[Mesh, ...], key: Hashable, describe: Callable[[], str]) -> Ticket | None:
        """Number a step, and compare it with the other ranks' if it is new."""
        channel = self._channel(meshes)
        if channel is None:
            return None
        new = self._always or key not in channel.seen
        ticket = self._ticket(channel, key, describe)
        if new:
            self._compare(ticket, key)
        return ticket

    def share(self, mesh: Mesh, what: str, value: Callable[[], Any], once: bool) -> list[Any]:
        channel = self._channel((mesh,))
        if channel is None:
            return []
        new = self._always or not once or what not in channel.seen
        ticket = self._ticket(channel, what, lambda: what)
        if not new:
            return []
        ticket.value = value()
        return self._compare(ticket, what)

    def forget(self, mesh: Mesh, what: str) -> None:
        if channel := self._channel((mesh,)):
            channel.seen.pop(what, None)

    def draw(self, mesh: Mesh, key: int, seed: int | None) -> int:
        """The lowest rank's key. Generators found in step are trusted for as long as `seed` stays."""
        channel = self._channel((mesh,))
        if channel is None:
            return key
        ticket = self._ticket(channel, "draw", lambda: "a random draw")
        ticket.value = key
        if seed is not None and seed == channel.common_seed and not self._always:
            channel.draws = zlib.crc32(key.to_bytes(8, "little"), channel.draws)
            return key
        keys = self._compare(ticket, "draw")
        if len(set(keys)) > 1:
            channel.common_seed = None
        elif seed is not None:
            channel.common_seed = seed
        return keys[0]

    def waiting(self, ticket: Ticket) -> _Waiting:
        """A context for a wait on other ranks: it is watched, and its failure is explained."""
        return _Waiting(self, ticket)

    def _channel(self, meshes: tuple[Mesh, ...]) -> Channel | None:
        channel = self._channels.get(meshes)
        if channel is None:
            ranks = tuple(sorted({rank for mesh in meshes for rank in mesh.ranks}))
            fresh = Channel(ranks, f"{len(ranks)}-{zlib.crc32(repr(ranks).encode()):x}")
            channel = self._channels[meshes] = self._channels.setdefault(ranks, fresh)
        return channel if any(self._rank in mesh.positions for mesh in meshes) else None

    def _ticket(self, channel: Channel, key: Hashable, describe: Callable[[], str]) -> Ticket:
        if self.fault:
            raise RankError(f"the job has already failed: {self.fault}")
        known = channel.seen.get(key)
        if known is None:
            if len(channel.seen) >= REMEMBERED:
                channel.seen.clear()
            what = describe()
            known = channel.seen[key] = what, zlib.crc32(what.encode())
        channel.count += 1
        tag = (known[1] ^ channel.draws) + channel.count * 64
        ticket = Ticket(channel, channel.count, known[0], channel.draws, user_line(), tag)
        channel.journal.append(ticket)
        return ticket

    def _compare(self, ticket: Ticket, key: Hashable) -> list[Any]:
        channel, began, pause = ticket.channel, time.monotonic(), 1e-4
        with self.waiting(ticket):
            self._post(ticket, late=False)
            while len(posts := self._posts(ticket)) < len(channel.ranks):
                waited = time.monotonic() - began
                if waited > PATIENCE:
                    self._store.write(f"{channel.name}/asked", str(ticket.number))
                    self._give_up_if_hopeless(ticket, posts, waited)
                time.sleep(pause)
                pause = min(pause * 2, 0.002 + waited / 8, 0.25)
            if problem := disagreement(ticket, posts):
                channel.seen.pop(key, None)
                if any(post["late"] for post in posts.values()):
                    raise self._fail(problem)
                channel.draws, channel.common_seed = 0, None
                raise ShardingError(problem)  # no data has moved, so the job can go on
            if self._rank == channel.ranks[0] and channel.last_check:
                self._store.delete(channel.last_check)
        channel.last_check = None if any(post["late"] for post in posts.values()) else ticket.key
        return [posts[rank]["value"] for rank in channel.ranks]

    def _give_up_if_hopeless(self, ticket: Ticket, posts: dict[int, dict], waited: float) -> None:
        if fault := self.fault or self._store.read("fault"):
            raise self._fail(fault)
        if any(post["late"] for post in posts.values()) and (problem := disagreement(ticket, posts)):
            raise self._fail(problem)
        missing = [rank for rank in ticket.channel.ranks if rank not in posts]
        gone = sorted(self._left().keys() & missing)
        if gone and not set(gone) <= self._posts(ticket).keys():
            raise self._fail(_ended_early(gone, ticket))
        if waited > settings.timeout():
            raise self._fail(f"{ranks_text(missing)} did not reach {step_text(ticket)}\n  {timeout_advice()}")

    def _post(self, ticket: Ticket, late: bool) -> None:
        if not ticket.posted:
            ticket.posted = True
            post = {name: getattr(ticket, name) for name in ("what", "draws", "line", "value")}
            self._store.append(ticket.key, json.dumps({**post, "rank": self._rank, "late": late}) + "\n")

    def _posts(self, ticket: Ticket) -> dict[int, dict]:
        return {post["rank"]: post for post in map(json.loads, self._store.read(ticket.key).splitlines())}

    def _left(self) -> dict[int, dict[str, int]]:
        """The ranks that have ended, and how many steps each took on each channel."""
        return dict(map(json.loads, self._store.read("left").splitlines()))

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
            self._post(ticket, late=True)
            posts = self._posts(ticket)
            if known := self._store.read("fault") or disagreement(ticket, posts):
                return self._fail(known)
            if missing := [rank for rank in ticket.channel.ranks if rank not in posts]:
                problem += f"\n  Not heard from at this step: {ranks_text(missing)}."
        return self._fail(f"{problem}\n  {timeout_advice()}")

    def _look_into(self, ticket: Ticket, waited: float) -> None:
        """The watchdog's work for a step that is taking long: post for it, and fail if it cannot finish."""
        peers = [rank for rank in ticket.channel.ranks if rank != self._rank]
        self._looks += 1
        try:
            posts = self._speak_for(ticket)
            peers = [rank for rank in peers if rank not in posts]
        except RuntimeError:  # the store's host may be what failed
            posts = {}
        # A rank that ends by itself says why before its connections close, so those are looked at first.
        closed = [rank for rank in peers[self._looks % max(len(peers), 1) :][:1] if self._is_gone(rank)]
        problem, left = "", {}
        with contextlib.suppress(RuntimeError):
            problem, left = self._store.read("fault"), self._left()
        early = [rank for rank in peers if rank in left and left[rank].get(ticket.channel.name, 0) < ticket.number]
        if not problem and any(post["late"] for post in posts.values()):
            problem = disagreement(ticket, posts)
        if problem or early:
            self._fail(problem or _ended_early(early, ticket))
        elif closed and closed[0] not in left:
            self._fail(f"{ranks_text(closed)} was killed, or lost its connection, before {step_text(ticket)}")
        elif waited > settings.timeout() + PATIENCE:  # a host that is waiting keeps its own time
            who = f"{ranks_text(peers)} did not reach" if peers else "the ranks did not finish"
            self._fail(f"{who} {step_text(ticket)}\n  {timeout_advice()}")

    def _speak_for(self, ticket: Ticket) -> dict[int, dict]:
        asked = self._store.read(f"{ticket.channel.name}/asked")
        for past in list(ticket.channel.journal):
            if str(past.number) == asked:
                self._post(past, late=True)
        self._post(ticket, late=True)
        return self._posts(ticket)

    def leave(self, error: BaseException | None, on_device: bool) -> None:
        """Tell the others that this process is ending, and why if it is because of an `error`."""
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
                self._store.append("left", json.dumps([self._rank, counts]) + "\n")
                if hosts and (on_device or self.fault):
                    self._let_others_read()

    def _let_others_read(self) -> None:
        ranks = {rank for channel in self._channels.values() for rank in channel.ranks}
        deadline = time.monotonic() + 3 * PATIENCE
        while time.monotonic() < deadline and not (ranks and ranks <= self._left().keys()):
            time.sleep(0.05)


def _ended_early(ranks: list[int], ticket: Ticket) -> str:
    return f"{ranks_text(ranks)} ended without taking {step_text(ticket)}\n  {SAME_PROGRAM}"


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
