"""What the ranks leave in the store for one step, so that each can tell in a few bytes whether all agree.

The first rank to arrive sets the step's record. Every rank compares its own with that one, and adds the outcome
to a counter, which is all that the others read. It also appends itself to a log, which is read only to explain
a failure. A post is *late* if its rank had the step cached, and so did not wait for the others.
"""

from __future__ import annotations

import json
import threading
from collections import defaultdict
from typing import NamedTuple

from shardlang.runtime.store import Store
from shardlang.runtime.tickets import Channel, Ticket

LATE_POSTS_KEPT = 16  # by each rank on each channel
_FIELD = 1 << 21  # the store's 64-bit counter holds three counts, each up to the most ranks that a mesh may have


class Tally(NamedTuple):
    """How many ranks have posted, and how many of those differ from the first."""

    posted: int
    other_steps: int
    other_values: int


class Posts:
    """One rank's access to the posts. Its watchdog thread uses it too."""

    def __init__(self, store: Store, rank: int) -> None:
        self._store, self._rank = store, rank
        self._lock = threading.Lock()
        self._to_delete: dict[Channel, list[Ticket]] = defaultdict(list)

    def post(self, ticket: Ticket) -> None:
        """Post the step, unless this rank has."""
        with self._lock:
            if ticket.posted:
                return
            ticket.posted = True
        late = not ticket.checked
        own = {"what": ticket.what, "draws": ticket.draws, "line": ticket.line, "late": late}
        proposed = json.dumps([self._rank, own, ticket.value])
        first_rank, first, value = json.loads(self._store.write_first(f"{ticket.key}/first", proposed))
        changes = {name: field for name, field in own.items() if field != first[name]}
        self._store.append(f"{ticket.key}/log", json.dumps([self._rank, changes]) + "\n")
        if late:
            self._store.write(f"{ticket.key}/late", "yes")
        other_step, other_value = "what" in changes or "draws" in changes, ticket.value != value
        self._store.add(f"{ticket.key}/tally", 1 + other_step * _FIELD + other_value * _FIELD**2)
        if late or first_rank == self._rank:
            self._delete_later(ticket)

    def tally(self, ticket: Ticket) -> Tally:
        count = int(self._store.read(f"{ticket.key}/tally") or 0)
        return Tally(count % _FIELD, count // _FIELD % _FIELD, count // _FIELD**2)

    def any_late(self, ticket: Ticket) -> bool:
        return bool(self._store.read(f"{ticket.key}/late"))

    def by_rank(self, ticket: Ticket) -> dict[int, dict]:
        """Every post. It is the one read here that grows with the number of ranks."""
        log, first = self._store.read(f"{ticket.key}/log"), self._store.read(f"{ticket.key}/first")
        if not first:
            return {}
        record = json.loads(first)[1]
        return {rank: record | changes for rank, changes in json.loads(f"[{','.join(log.splitlines())}]")}

    def delete_before(self, ticket: Ticket) -> None:
        """All ranks have posted this step, so none is waiting to check an earlier one."""
        with self._lock:
            tickets = self._to_delete[ticket.channel]
            done = [past for past in tickets if past.number < ticket.number]
            tickets[:] = [past for past in tickets if past.number >= ticket.number]
        self._delete(done)

    def _delete_later(self, ticket: Ticket) -> None:
        """A steady job checks nothing, yet each of its slow steps is posted late. So the oldest of those go now."""
        with self._lock:
            tickets = self._to_delete[ticket.channel]
            tickets.append(ticket)
            old = [past for past in tickets if not past.checked][:-LATE_POSTS_KEPT]
            tickets[:] = [past for past in tickets if past not in old]
        self._delete(old)

    def _delete(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            for name in ("tally", "late", "log", "first"):
                self._store.delete(f"{ticket.key}/{name}")
