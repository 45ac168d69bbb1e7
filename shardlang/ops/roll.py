"""`roll`: a rank's new rows are a window of the old ones that may wrap around, so it is one halo exchange."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from shardlang.core.cuts import axes_of
from shardlang.ops.stencils import placement_of
from shardlang.plans.halos import FetchHalos, Runs, own_rows, plan_halos
from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Strategy
from shardlang.rules.table import rule_for
from shardlang.tensor.actions import move
from shardlang.tensor.local_shards import meta_of
from shardlang.tensor.sharded import ShardedTensor, wrap


@rule_for("roll")
def _roll_rule(call: Call) -> Rule | None:
    x = call.operands[0]
    if not x.ndim or not (call["dims"] or x.ndim == 1):
        return None
    totals = [0] * x.ndim
    for dim, shift in zip(call["dims"] or [0], call["shifts"], strict=True):
        totals[dim] += shift
    shifts = {d: shift % x.shape[d] for d, shift in enumerate(totals) if 0 not in x.shape and shift % x.shape[d]}
    indices = names(x.ndim)
    term = ["_" if d in shifts and not axes_of(x.layout.cuts[d]) else index for d, index in enumerate(indices)]
    return Rule(
        spell([term], [term]),
        local=lambda site: {"shifts": list(shifts.values()) or [0], "dims": list(shifts) or [0]},
        stretched={term[d] for d in shifts} - {"_"},
        windowed=functools.partial(_windowed, shifts),
    )


def _rolled_from(rows: range, shift: int, size: int) -> Runs:
    start = (rows.start - shift) % size
    stop = start + len(rows)
    return (range(start, stop),) if stop <= size else (range(start, size), range(stop - size))


def _windowed(shifts: dict[int, int], call: Call, strategy: Strategy) -> Callable[..., Any]:
    layout = placement_of(strategy).inputs[0]
    windows = tuple(
        tuple(_rolled_from(rows, shifts[d], size) for rows in own_rows(layout, d)) if d in shifts else None
        for d, size in enumerate(layout.shape)
    )
    plan = plan_halos(FetchHalos, layout, layout, windows)

    def roll(x: ShardedTensor, *_: Any) -> ShardedTensor:
        meta = meta_of(layout, call.results[0].stride, x.device, x._local.meta.transport, strategy.traits)
        return wrap(move(x._local, plan, meta))

    return roll
