"""Views that had to move data, and the reduced value that a pending tensor keeps.

Both are copies with a `Mirror`: a write to the copy is pushed to its source at once, and a write to the
source is pulled when the copy is next read. So they behave as views do on one device.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from shardlang.core.layout import Layout
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.tensor.actions import cast, move
from shardlang.tensor.held import Held, Mirror


def current(held: Held) -> Held:
    """`held`, brought up to date; or its reduced value, if it has one that still holds."""
    refreshed(held)
    if held.reduced is not None:
        value, writes = held.reduced
        if value.mirror and value.mirror.seen == held.clock[0] and writes == held.clock.writes():
            return value
        held.reduced = None
    return held


def refreshed(held: Held) -> Held:
    """`held`, brought up to date, in its own layout."""
    if held.mirror is not None:
        _refresh(held.mirror)
    return held


def wrote(held: Held) -> None:
    """Pass a write to `held`'s shards on to whatever it stands for."""
    held.clock[0] += 1
    if (link := held.mirror) is not None:
        link.push(link.copy, link.source)
        wrote(link.source)
        link.seen = link.source.clock[0]


def tie(copy: Held, source: Held, pull: Callable[[Held, Held], object], push: Callable[[Held, Held], object]) -> Held:
    """Make `copy`, which has just been filled from `source`, stand for it."""
    copy.mirror = Mirror(copy.alias(), source.alias(), pull, push, source.clock[0])
    copy.offset += source.offset
    return copy


def mirror(held: Held, there: Plan, back: Plan | None = None) -> Held:
    """A copy of `held` made by the plan `there`. Writes return by `back`, or by the reverse reshard."""

    def push(copy: Held, source: Held) -> None:
        move(copy, back or plan_between(there.dst, there.src), into=source)

    finishes = bool(there.src.pending) and not there.dst.pending and back is None
    dtype = held.form.traits.travels_as
    narrower = finishes and dtype is not None and dtype.itemsize < held.form.dtype.itemsize
    copy = _reduced_narrow(held, there, dtype) if dtype and narrower else move(held, there)
    tie(copy, held, lambda copy, source: move(source, there, into=copy), push)
    if finishes:
        held.reduced = copy, held.clock.writes()
    return copy


def relaid(held: Held, layout: Layout) -> Held:
    """`held` in `layout`, as a view: reads and writes reach the same tensor."""
    plan = plan_between(held.form.layout, layout)
    return mirror(held, plan) if plan.steps else held.alias(held.form.with_layout(layout))


def _refresh(link: Mirror) -> None:
    source = refreshed(link.source)
    if link.seen != source.clock[0]:
        link.pull(link.copy, source)
        link.seen = source.clock[0]
        link.copy.clock[0] += 1


def _reduced_narrow(held: Held, there: Plan, dtype: torch.dtype) -> Held:
    """Finish a sum whose terms were widened from `dtype`, and send it as that."""
    narrow = plan_between(there.src.with_dtype(dtype), there.dst.with_dtype(dtype))
    return cast(move(cast(held, dtype), narrow), held.form.dtype)
