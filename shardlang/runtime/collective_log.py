"""The ids of a rank's collectives, and the log in the rendezvous store through which the ranks compare them.

Ranks that communicate number their collectives alike; error messages call each one a "step". To compare one, each
rank publishes an entry under that number. The first entry is the reference. Every rank compares its own with that
one, and adds the outcome to a counter, which is all that the others read. The entries themselves are read only to
explain a failure. An entry is *late* if its rank had checked such a collective before, and so did not wait.
"""

from __future__ import annotations

import hashlib
import json
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import attrs

from shardlang.core.errors import user_line
from shardlang.core.mesh import Mesh
from shardlang.runtime.store import Store

MAX_KNOWN = 4096  # kinds of collective that a sequence remembers having checked
MAX_RECENT = 1024  # collectives that the watchdog can still publish late
LATE_ENTRIES_KEPT = 16  # by each rank, for each sequence
SAME_PROGRAM = "Every rank must take the same steps, with the same shapes, dtypes and specs."
OWN_GENERATOR = "Draw rank-specific random numbers from a torch.Generator of their own."
_FIELD = 1 << 21  # the store's 64-bit counter holds three counts, each up to the most ranks that a mesh may have


@attrs.define(eq=False)
class CollectiveSequence:
    """The collectives that one set of ranks has run, as this rank knows them."""

    ranks: tuple[int, ...]
    name: str
    count: int = 0
    known: dict[Hashable, tuple[str, int]] = attrs.Factory(dict)  # by key, a description and its CRC-32
    recent: deque[CollectiveId] = attrs.Factory(lambda: deque(maxlen=MAX_RECENT))
    rng_digest: int = 0  # of the random keys used since the ranks last compared theirs
    common_seed: int | None = None  # this rank's seed, while all generators are known to agree
    moves: int = 0  # how many of the collectives were moves of data
    past: int = 0  # a digest of those moves
    check_next: bool = False

    def next_id(
        self, key: Hashable, describe: Callable[[], str], checked: bool, value: Any = None, history: int = 0
    ) -> CollectiveId:
        known = self.known.get(key)
        if known is None:
            if len(self.known) >= MAX_KNOWN:
                self.known.clear()
            what = describe()
            if len(what) > 400:  # the digest keeps apart descriptions that differ only further on
                what = f"{what[:400]}... (digest {digest(what)})"
            known = self.known[key] = what, zlib.crc32(what.encode())
        what, checksum = known
        self.count += 1
        tag = (checksum ^ self.rng_digest) + history + self.count * 64
        value_digest = "" if value is None else digest(json.dumps(value))
        digests = {"rng": self.rng_digest, "history": history, "past": self.past}
        collective_id = CollectiveId(self, self.count, what, user_line(), digests, value_digest, tag, checked)
        self.recent.append(collective_id)
        return collective_id


@attrs.define(eq=False)
class CollectiveId:
    """Identifies one collective on one rank. Moves that start together share an id."""

    sequence: CollectiveSequence
    number: int
    what: str
    line: str  # the user's
    digests: dict[str, int]  # of the random keys, the ops behind its data, and the moves before it
    value_digest: str
    last_tag: int
    checked: bool  # whether this rank waits to compare it with the others'
    published: bool = False

    def __str__(self) -> str:
        return f"step {self.number} ({self.what}) at {self.line}"

    @property
    def store_key(self) -> str:
        return f"{self.sequence.name}/{self.number}"

    def next_tag(self) -> int:
        """A message tag that only this collective has, above those that a user's own messages are likely to take."""
        self.last_tag += 1
        return (1 << 30) + self.last_tag % ((1 << 30) - 1)


class Tally(NamedTuple):
    """How many ranks have published a collective, and how many of those differ from the first."""

    published: int
    other_collectives: int
    other_values: int


class CollectiveLog:
    """One rank's sequences, and its access to the entries in the store. Its watchdog thread uses it too."""

    def __init__(self, store: Store, rank: int) -> None:
        self.store, self.rank = store, rank
        self._sequences: dict[Hashable, CollectiveSequence] = {}  # by ranks, and also by meshes for speed
        self._lock = threading.Lock()
        self._to_delete: dict[CollectiveSequence, list[CollectiveId]] = defaultdict(list)

    def sequence_for(self, meshes: tuple[Mesh, ...]) -> CollectiveSequence | None:
        """None if this rank is in none of the meshes."""
        sequence = self._sequences.get(meshes)
        if sequence is None:
            ranks = tuple(sorted({rank for mesh in meshes for rank in mesh.ranks}))
            fresh = CollectiveSequence(ranks, digest(repr(ranks))[:16])
            sequence = self._sequences[meshes] = self._sequences.setdefault(ranks, fresh)
        return sequence if any(self.rank in mesh.positions for mesh in meshes) else None

    def counts(self) -> dict[str, int]:
        """How many collectives this rank has run, by the name of their sequence."""
        return {sequence.name: sequence.count for sequence in self._sequences.values()}

    def publish(self, collective_id: CollectiveId) -> None:
        """Add this rank's entry, unless it is there."""
        with self._lock:
            if collective_id.published:
                return
            collective_id.published = True
        key, late = collective_id.store_key, not collective_id.checked
        own = {"what": collective_id.what, "line": collective_id.line, "late": late, **collective_id.digests}
        proposed = json.dumps([self.rank, own, collective_id.value_digest])
        first_rank, first, first_value = json.loads(self.store.write_first(f"{key}/first", proposed))
        changes = {name: field for name, field in own.items() if field != first[name]}
        self.store.append(f"{key}/log", json.dumps([self.rank, changes]) + "\n")
        if late:
            self.store.write(f"{key}/late", "yes")
        other_collective = not changes.keys() <= {"line", "late"}
        other_value = collective_id.value_digest != first_value
        self.store.add(f"{key}/tally", 1 + other_collective * _FIELD + other_value * _FIELD**2)
        if late or first_rank == self.rank:
            self._delete_later(collective_id)

    def request(self, collective_id: CollectiveId) -> None:
        """Ask the ranks that did not check this collective to publish it all the same."""
        self.store.write(f"{collective_id.sequence.name}/asked", str(collective_id.number))

    def publish_late(self, current: CollectiveId) -> None:
        """Publish the collective that another rank has requested, and `current`, if this rank did not check them."""
        asked = self.store.read(f"{current.sequence.name}/asked")
        recent = list(current.sequence.recent)  # a copy, because the main thread appends to it
        requested = [past for past in recent if str(past.number) == asked]
        for collective_id in [*requested, current]:
            if not collective_id.checked:
                self.publish(collective_id)

    def tally(self, collective_id: CollectiveId) -> Tally:
        count = int(self.store.read(f"{collective_id.store_key}/tally") or 0)
        return Tally(count % _FIELD, count // _FIELD % _FIELD, count // _FIELD**2)

    def any_late(self, collective_id: CollectiveId) -> bool:
        return bool(self.store.read(f"{collective_id.store_key}/late"))

    def entries(self, collective_id: CollectiveId) -> dict[int, dict]:
        """Every entry, by rank. It is the one read here that grows with the number of ranks."""
        log = self.store.read(f"{collective_id.store_key}/log")
        first = self.store.read(f"{collective_id.store_key}/first")
        if not first:
            return {}
        reference = json.loads(first)[1]
        return {rank: reference | changes for rank, changes in json.loads(f"[{','.join(log.splitlines())}]")}

    def delete_before(self, current: CollectiveId) -> None:
        """All ranks have published `current`, so none is waiting to check an earlier collective."""
        with self._lock:
            ids = self._to_delete[current.sequence]
            done = [past for past in ids if past.number < current.number]
            ids[:] = [past for past in ids if past.number >= current.number]
        self._delete(done)

    def _delete_later(self, collective_id: CollectiveId) -> None:
        """A steady job checks nothing, yet publishes each slow collective late. So the oldest of those go now."""
        with self._lock:
            ids = self._to_delete[collective_id.sequence]
            ids.append(collective_id)
            old = [past for past in ids if not past.checked][:-LATE_ENTRIES_KEPT]
            ids[:] = [past for past in ids if past not in old]
        self._delete(old)

    def _delete(self, ids: list[CollectiveId]) -> None:
        for collective_id in ids:
            self.store.delete(*(f"{collective_id.store_key}/{name}" for name in ("tally", "late", "log", "first")))


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16).hexdigest()


def format_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, sorted(ranks)[:16]))
    if len(ranks) > 16:
        shown += f" and {len(ranks) - 16} more"
    return f"ranks {shown}" if len(ranks) > 1 else f"rank {shown}"


def format_by_rank(values: dict[int, Any]) -> str:
    """A line for each distinct value, naming the ranks that have it."""
    ranks = defaultdict(list)
    for rank, value in sorted(values.items()):
        ranks[str(value)].append(rank)
    return "\n".join(f"    {format_ranks(members)}: {value}" for value, members in ranks.items())


def describe_mismatch(collective_id: CollectiveId, entries: dict[int, dict]) -> str:
    """An error message if the entries differ in their collective or in one of its digests; otherwise empty."""

    def differ(field: str) -> bool:
        return len({entry[field] for entry in entries.values()}) > 1

    if differ("what"):
        lines = format_by_rank({rank: f"{entry['what']} at {entry['line']}" for rank, entry in entries.items()})
        advice = "Look for a batch of another size, a branch that only some ranks take, or a loop over a set."
        return f"the ranks disagree at step {collective_id.number}\n{lines}\n  {SAME_PROGRAM} {advice}"
    if differ("rng"):
        lines = format_by_rank({rank: f"random state {entry['rng']:08x}" for rank, entry in entries.items()})
        return f"the ranks' random generators fell out of step before {collective_id}\n{lines}\n  {OWN_GENERATOR}"
    for field, problem in [
        ("past", f"the ranks took different steps before step {collective_id.number}, so their data may be wrong"),
        ("history", f"the ranks disagree at step {collective_id.number}: its tensors were computed by different ops"),
    ]:
        if differ(field):
            rows = {rank: f"{e['what']} at {e['line']}, {field} {e[field] % 16**8:08x}" for rank, e in entries.items()}
            advice = "Look for an item(), a full() or a write that only some ranks make, or a number that differs."
            return f"{problem}\n{format_by_rank(rows)}\n  {SAME_PROGRAM} {advice}"
    return ""
