"""Checks that ranks take the same steps, made through the rendezvous store.

The ranks of a mesh number their steps. A rank that meets a step for the first time posts it under
its number and waits for the others' posts. A check never uses the data group: a rank that has the
step cached would read it as data. Such a rank posts nothing and goes on to wait for data; when that
takes long, its watchdog thread posts for it, and the difference comes to light.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import threading
import time
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import attrs
import torch.distributed as dist

from shardlang.core.errors import RankError, ShardingError, user_line
from shardlang.core.mesh import Mesh
from shardlang.runtime import settings
from shardlang.runtime.tickets import (
    SAME_PROGRAM,
    Channel,
    Ticket,
    disagreement,
    ranks_text,
    step_text,
    timeout_advice,
)

PATIENCE = 1.0  # seconds of waiting before a rank tells the others where it is
REMEMBERED = 4096  # steps known to have been checked


class Agreement:
    def __init__(self, store: dist.Store, rank: int, sever: Callable[[], None]) -> None:
        self._store: Any = dist.PrefixStore("shardlang", store)
        self._rank, self._sever = rank, sever
        self._channels: dict[Hashable, Channel] = {}
        self._always = settings.check_everything()
        self._blocked: tuple[Ticket, float] | None = None
        self._fault = ""
        self._leaving = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="shardlang-watchdog", daemon=True)
        self._watchdog.start()
        atexit.register(self._leave)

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
        if self._fault:
            raise RankError(f"the job has already failed: {self._fault}")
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
                    self._store.set(f"{channel.name}/asked", str(ticket.number))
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
                self._store.delete_key(channel.last_check)
        channel.last_check = None if any(post["late"] for post in posts.values()) else ticket.key
        return [posts[rank]["value"] for rank in channel.ranks]

    def _give_up_if_hopeless(self, ticket: Ticket, posts: dict[int, dict], waited: float) -> None:
        if fault := self._fault or self._read("fault"):
            raise self._fail(fault)
        if any(post["late"] for post in posts.values()) and (problem := disagreement(ticket, posts)):
            raise self._fail(problem)
        missing = [rank for rank in ticket.channel.ranks if rank not in posts]
        gone = [rank for rank in missing if str(rank) in self._read("left").split()]
        if gone and not set(gone) <= self._posts(ticket).keys():
            raise self._fail(f"{ranks_text(gone)} ended without taking {step_text(ticket)}\n  {SAME_PROGRAM}")
        if waited > settings.timeout():
            raise self._fail(f"{ranks_text(missing)} did not reach {step_text(ticket)}\n  {timeout_advice()}")

    def _post(self, ticket: Ticket, late: bool) -> None:
        if not ticket.posted:
            ticket.posted = True
            post = {name: getattr(ticket, name) for name in ("what", "draws", "line", "value")}
            self._store.append(ticket.key, json.dumps({**post, "rank": self._rank, "late": late}) + "\n")

    def _posts(self, ticket: Ticket) -> dict[int, dict]:
        return {post["rank"]: post for post in map(json.loads, self._store.get(ticket.key).splitlines())}

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def _fail(self, problem: str) -> RankError:
        """Tell every rank, and break the connections that they may be waiting on."""
        if not self._fault:
            self._fault = problem
            with contextlib.suppress(RuntimeError):  # the store's host may be what failed
                self._store.compare_set("fault", "", problem)
            self._sever()
        return RankError(self._fault)

    def explain(self, ticket: Ticket, error: RuntimeError) -> RankError:
        """The error for a wait that the backend ended."""
        cause = " ".join(str(error).split())[:300]
        problem = f"rank {self._rank} lost a peer, or waited too long, in {step_text(ticket)}\n  {cause}"
        with contextlib.suppress(RuntimeError):
            self._post(ticket, late=True)
            posts = self._posts(ticket)
            if known := self._read("fault") or disagreement(ticket, posts):
                return self._fail(known)
            if missing := [rank for rank in ticket.channel.ranks if rank not in posts]:
                problem += f"\n  Not heard from at this step: {ranks_text(missing)}."
        return self._fail(f"{problem}\n  {timeout_advice()}")

    def _watch(self) -> None:
        while not self._leaving.wait(PATIENCE / 2) and not self._fault:
            blocked = self._blocked
            if blocked and time.monotonic() - blocked[1] > PATIENCE:
                with contextlib.suppress(RuntimeError):
                    self._speak_for(blocked[0])

    def _speak_for(self, ticket: Ticket) -> None:
        asked = self._read(f"{ticket.channel.name}/asked")
        for past in list(ticket.channel.journal):
            if str(past.number) == asked:
                self._post(past, late=True)
        self._post(ticket, late=True)
        posts = self._posts(ticket) if self._store.check([ticket.key]) else {}
        late = any(post["late"] for post in posts.values())
        if problem := self._read("fault") or (late and disagreement(ticket, posts)):
            self._fail(problem)

    def _leave(self) -> None:
        self._leaving.set()
        self._watchdog.join(5 * PATIENCE)  # a thread that is inside torch at exit aborts the process
        # Rank 0 may host the store, and a client that finds it gone fills the log.
        if self._rank == 0 or settings.store_outlives_ranks():
            with contextlib.suppress(RuntimeError):
                self._store.append("left", f"{self._rank} ")


@attrs.define
class _Waiting:
    agreement: Agreement
    ticket: Ticket

    def __enter__(self) -> None:
        self.agreement._blocked = self.ticket, time.monotonic()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self.agreement._blocked = None
        if isinstance(error, RuntimeError) and not isinstance(error, ShardingError):
            raise self.agreement.explain(self.ticket, error) from error
