"""Which collective carries an exchange, on a backend that has its own. Every rank comes to the same answer."""

from __future__ import annotations

import functools
from typing import Literal

from shardlang.core.cuts import axes_of
from shardlang.plans.steps import AllGather, AllToAll, Exchange


@functools.lru_cache(maxsize=1 << 13)
def collective_for(step: Exchange) -> Literal["all_gather", "all_to_all", "uneven_all_to_all"] | None:
    """None if a rank has only some of its group as peers, as in a shift or a permutation. Messages suit those."""
    if isinstance(step, AllGather):
        return "all_gather"
    if isinstance(step, AllToAll):
        return "all_to_all"
    if not step.communicates or not _joins_every_pair(step):
        return None
    return "all_gather" if _is_nearly_even_gather(step) else "uneven_all_to_all"


def _joins_every_pair(step: Exchange) -> bool:
    """Whether the step's axes all split the source, and split the target only in other dimensions, if at all."""
    src, dst, axes = step.src, step.dst, set(step.axes)
    if src.mesh != dst.mesh or step.shift or step.mirrored or step.route.opened or not axes <= set(src.split_axes):
        return False
    return not any(axes & set(axes_of(a)) and axes & set(axes_of(b)) for a, b in zip(src.cuts, dst.cuts, strict=True))


def _is_nearly_even_gather(step: Exchange) -> bool:
    """Whether each rank needs its group's whole shards, and padding those to one length at most doubles them."""
    if set(step.axes) & set(step.dst.split_axes):
        return False
    held, needed = step.src.counts(), step.dst.counts()
    keeps_all = (step.route.lacking == needed - held).all()
    padded = held.max(axis=step.axes, keepdims=True) * step.src.mesh.count(step.axes)
    return bool(keeps_all and (padded <= 2 * needed).all())
