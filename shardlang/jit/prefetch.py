"""Choosing how far ahead weights are gathered, for forward and for backward.

One weight ahead is the start. Whole blocks are better where memory allows: a block's compute is then one compiled
region, and all of it hides the next block's gathers. A memory budget may pay for going further ahead, or for nothing
ahead. The choice depends only on the programs, so all ranks and `price` make the same one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from shardlang.graph.memory import MemoryUse
from shardlang.graph.program import Program
from shardlang.graph.timeline import timeline
from shardlang.jit.lowering import Lowered
from shardlang.jit.overlap import ONE_WEIGHT_AHEAD, Prefetch, weight_gathers
from shardlang.rules.costs import USUAL_HARDWARE
from shardlang.runtime.buckets import shares_bucket

NONE_AHEAD = Prefetch(ahead=0)
ONE_BLOCK_AHEAD = Prefetch(by_block=True)
FURTHER_AHEAD = (Prefetch(2), Prefetch(4), Prefetch(2, by_block=True), Prefetch(8))
SPARE_MEMORY = 0.02  # of the peak, that whole blocks may add when there is no budget
BLOCK_SAVING = 0.03  # of the time, for fused ops and fewer calls, which the timeline does not see
WORTH_MEMORY = 0.005  # of the time, that going further ahead must save


def choose_prefetch(
    stages: Sequence[Lowered], memory_of: Callable[[Sequence[Program]], list[MemoryUse]], budget: int | None
) -> list[Prefetch]:
    """For forward, and for backward if there is one. `memory_of` gives the memory during each instruction."""
    usual = [stage.as_priced(ONE_WEIGHT_AHEAD) for stage in stages]
    limit = budget or (1 + SPARE_MEMORY) * max((use.total for use in memory_of(usual)), default=0)

    def fits(number: int, program: Program) -> bool:
        programs = [*usual[:number], program]
        own = memory_of(programs)[sum(len(earlier.body) for earlier in usual[:number]) :]
        return all(use.total <= limit for use in own)

    def best_for(number: int, stage: Lowered) -> Prefetch:
        if budget is not None and not fits(number, usual[number]):
            return NONE_AHEAD
        if not _has_large_moves(stage):
            return ONE_WEIGHT_AHEAD
        best, best_times = ONE_WEIGHT_AHEAD, timeline([usual[number]], USUAL_HARDWARE)
        for prefetch in (ONE_BLOCK_AHEAD, *(FURTHER_AHEAD if budget else ())):
            if prefetch.ahead > 1 and best_times.exposed_seconds < WORTH_MEMORY * best_times.seconds:
                break
            program = stage.as_priced(prefetch)
            times = timeline([program], USUAL_HARDWARE)
            gain = _expected(best, best_times.seconds) / _expected(prefetch, times.seconds) - 1
            if gain > WORTH_MEMORY and fits(number, program):
                best, best_times = prefetch, times
        return best

    return [best_for(number, stage) for number, stage in enumerate(stages)]


def _expected(prefetch: Prefetch, seconds: float) -> float:
    return seconds * (1 - BLOCK_SAVING) if prefetch.by_block else seconds


def has_large_weights(forward: Lowered) -> bool:
    """If not, only a budget can change the choice, and backward need not be planned to make it."""
    layouts = [value.meta.layout for value in forward.program.inputs if value.is_sharded and value.meta.traits.role]
    return any(
        layout.mesh.size > 1 and not shares_bucket(math.prod(layout.shape) * layout.dtype.itemsize)
        for layout in layouts
    )


def _has_large_moves(stage: Lowered) -> bool:
    """Small weights and gradients share buckets, whatever the choice."""
    plans = [*(gather.plan for gather in weight_gathers(stage.program)), *stage.reductions.values()]
    return any(route.communicates and not shares_bucket(max(route.src.nbytes, route.dst.nbytes)) for route in plans)
