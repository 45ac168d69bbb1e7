"""A rank's numbered steps, and the words for what is wrong when they differ from another's."""

from __future__ import annotations

import hashlib
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

import attrs

from shardlang.runtime import settings

JOURNAL = 1024  # recent steps that a watchdog can still answer for
SAME_PROGRAM = "Every rank must take the same steps, with the same shapes, dtypes and specs."
OWN_GENERATOR = "Draw rank-specific random numbers from a torch.Generator of their own."


@attrs.define(eq=False)
class Channel:
    """The steps of one set of ranks."""

    ranks: tuple[int, ...]
    name: str
    count: int = 0
    seen: dict[Hashable, tuple[str, int]] = attrs.Factory(dict)
    journal: deque[Ticket] = attrs.Factory(lambda: deque(maxlen=JOURNAL))
    draws: int = 0  # a digest of the random keys used since the ranks last compared theirs
    common_seed: int | None = None  # this rank's seed, while all generators are known to be in step


@attrs.define(eq=False)
class Ticket:
    """One step of one rank."""

    channel: Channel
    number: int
    what: str
    draws: int
    line: str
    tag: int
    checked: bool  # whether this rank waits for the others' posts, or else has the step cached
    value: str = ""  # a digest of the value that goes with the step
    posted: bool = False

    def next_tag(self) -> int:
        """A tag that only this step has, above those that a user's own messages are likely to take."""
        self.tag += 1
        return (1 << 30) + self.tag % ((1 << 30) - 1)

    @property
    def key(self) -> str:
        return f"{self.channel.name}/{self.number}"


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16).hexdigest()


def shortened(what: str) -> str:
    """A text of bounded length that still differs wherever `what` does."""
    return what if len(what) <= 400 else f"{what[:400]}... (digest {digest(what)})"


def timeout_advice() -> str:
    return f"{SAME_PROGRAM} Look for a rank that failed first. SHARDLANG_TIMEOUT is {settings.timeout():g} s."


def step_text(ticket: Ticket) -> str:
    return f"step {ticket.number} ({ticket.what}) at {ticket.line}"


def ranks_text(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)[:16]))}{more}"


def camps(values: dict[int, Any]) -> str:
    """A line for each distinct value, naming the ranks that have it."""
    ranks = defaultdict(list)
    for rank, value in sorted(values.items()):
        ranks[str(value)].append(rank)
    return "\n".join(f"    {ranks_text(members)}: {value}" for value, members in ranks.items())


def disagreement(ticket: Ticket, posts: dict[int, dict]) -> str:
    if len({post["what"] for post in posts.values()}) > 1:
        steps = camps({rank: f"{post['what']} at {post['line']}" for rank, post in posts.items()})
        advice = "Look for a batch of another size, or a branch that only some ranks take."
        return f"the ranks disagree at step {ticket.number}\n{steps}\n  {SAME_PROGRAM} {advice}"
    if len({post["draws"] for post in posts.values()}) > 1:
        states = camps({rank: f"random state {post['draws']:08x}" for rank, post in posts.items()})
        return f"the ranks' random generators fell out of step before {step_text(ticket)}\n{states}\n  {OWN_GENERATOR}"
    return ""
