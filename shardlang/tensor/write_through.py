"""Views that had to move data, and the reduced value that a pending tensor keeps.

Both are copies with a `WriteThrough`: a write to the copy is pushed to its source at once, and a write to the
source is pulled when the copy is next read. So they behave as views do on one device.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from shardlang import _torch
from shardlang.core.cuts import axes_of
from shardlang.core.layout import Layout
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.tensor.actions import around_expanded, cast, compute, move
from shardlang.tensor.local_shards import LocalShards, WriteThrough


def current(local: LocalShards) -> LocalShards:
    """`local`, brought up to date; or its reduced value, if it has one that still holds."""
    refreshed(local)
    if local.reduced is not None:
        value, writes = local.reduced
        if value.write_through and value.write_through.seen == local.memory.version and writes == local.memory.writes():
            return value
        local.reduced = None
    return local


def refreshed(local: LocalShards) -> LocalShards:
    """`local`, brought up to date, in its own layout."""
    if local.write_through is not None:
        _refresh(local.write_through)
    return local


def record_write(local: LocalShards) -> None:
    """Pass a write to `local`'s shards on to whatever it stands for."""
    local.memory.version += 1
    if (link := local.write_through) is not None:
        link.push(link.copy, link.source)
        record_write(link.source)
        link.seen = _version(link.source)


def link_to_source(
    copy: LocalShards,
    source: LocalShards,
    pull: Callable[[LocalShards, LocalShards], object],
    push: Callable[[LocalShards, LocalShards], object],
) -> LocalShards:
    """Make `copy`, which has just been filled from `source`, stand for it."""
    copy.write_through = WriteThrough(copy.alias(), source.alias(), pull, push, _version(source))
    copy.offset += source.offset
    return copy


def write_through_copy(local: LocalShards, there: Plan, back: Plan | None = None) -> LocalShards:
    """A copy of `local` made by the plan `there`. Writes return by `back`, or by the reverse reshard."""
    stays_expanded = not any(axes_of(there.dst.cuts[dim]) for dim in local.meta.expanded_dims)
    if back is None and stays_expanded and not there.src.pending and (steps := around_expanded(local.meta, there.dst)):
        narrow, smaller, expand = steps  # so that a write to one entry still reaches them all
        return compute(expand, [write_through_copy(compute(narrow, [local])[0], smaller)])[0]

    def push(copy: LocalShards, source: LocalShards) -> None:
        move(copy, back or plan_between(there.dst, there.src), into=source)

    finishes = bool(there.src.pending) and not there.dst.pending and back is None
    dtype = local.meta.traits.travels_as
    narrower = finishes and dtype is not None and dtype.itemsize < local.meta.dtype.itemsize
    copy = _reduced_narrow(local, there, dtype) if dtype and narrower else move(local, there)
    link_to_source(copy, local, lambda copy, source: move(source, there, into=copy), push)
    if finishes:
        local.reduced = copy, local.memory.writes()
    return copy


def view_in_layout(local: LocalShards, layout: Layout) -> LocalShards:
    """`local` in `layout`, as a view: reads and writes reach the same tensor."""
    plan = plan_between(local.meta.layout, layout)
    return write_through_copy(local, plan) if plan.steps else local.alias(local.meta.with_layout(layout))


def _version(source: LocalShards) -> int:
    """A plain tensor is written to without dispatch, but PyTorch counts that."""
    return source.memory.version + (0 if source.plain is None else _torch.version(source.plain))


def _refresh(link: WriteThrough) -> None:
    source = refreshed(link.source)
    if link.seen != _version(source):
        link.pull(link.copy, source)
        link.seen = _version(source)
        link.copy.memory.version += 1


def _reduced_narrow(local: LocalShards, there: Plan, dtype: torch.dtype) -> LocalShards:
    """Finish a sum whose terms were widened from `dtype`, and send it as that."""
    narrow = plan_between(there.src.with_dtype(dtype), there.dst.with_dtype(dtype))
    return cast(move(cast(local, dtype), narrow), local.meta.dtype)
