"""From a trace to the programs that run. `jit` and `price` both take them from here.

In order: a loss is put in chunks, layouts are chosen, enough is recomputed to meet the memory budget, and what is left
of the budget goes to gathering weights ahead.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import attrs

from shardlang.core.text import format_bytes
from shardlang.graph.memory import MemoryUse, memory_over_step
from shardlang.graph.program import Program, Value
from shardlang.jit.budget import NOTHING, Choice, cheap_when_fused, cheapest_within
from shardlang.jit.chunked_loss import NotWorthChunking
from shardlang.jit.lookahead import Lookahead
from shardlang.jit.loss_regions import with_chunked_losses
from shardlang.jit.lowering import Constraints, Lowered
from shardlang.jit.overlap import ONE_WEIGHT_AHEAD, Prefetch, weight_gathers
from shardlang.jit.prefetch import NONE_AHEAD, choose_prefetch, has_large_weights
from shardlang.jit.recompute import Recomputation
from shardlang.jit.traces import Trace
from shardlang.plans.planner import plan
from shardlang.tensor.abstract import AbstractValue
from shardlang.tensor.gradients import split_layout


class Planner:
    """The lowered programs of a trace, for inputs with these `metas`."""

    def __init__(self, trace: Trace, metas: Sequence[AbstractValue], constraints: Constraints) -> None:
        self._constraints, self._results = constraints, len(trace.forward.outputs)
        self._step_with = functools.lru_cache(maxsize=2)(self._recomputing_step)
        self._lookahead = _in_chunks(trace, metas, constraints) or Lookahead(trace, metas, constraints)
        if constraints.memory is not None and self._peak(ONE_WEIGHT_AHEAD, NOTHING) > constraints.memory:
            self._lookahead = _in_chunks(self._lookahead.trace, metas, constraints, may_repeat=True) or self._lookahead
            self._step_with.cache_clear()
        self.is_chunked = self._lookahead.trace is not trace
        self._chosen, self._prefetch = NOTHING, [ONE_WEIGHT_AHEAD, ONE_WEIGHT_AHEAD]
        budget, forward = constraints.memory, self._lookahead.forward
        if budget is not None:
            self._chosen, peak = self._choose_recomputation(budget)
            if peak > budget and constraints.over_budget is not None:
                constraints.over_budget(self._refusal(budget, peak))
            budget = max(budget, peak)
        elif constraints.fuses and trace.trained:
            backward = self._lookahead.usual_step()[1].program
            self._chosen = cheap_when_fused(self._recomputation, backward, constraints.hardware)
        if budget is not None or self._chosen or has_large_weights(forward):
            stages = self._step_with(self._chosen)
            self._prefetch = self._choose_prefetch(stages, budget)
            forward = stages[0]
        self.forward = _prefetching(forward, self._prefetch[0])

    @property
    def recomputes(self) -> bool:
        return bool(self._chosen)

    def backward(self, tangents: Mapping[int, AbstractValue], retained: tuple[int, ...]) -> Lowered:
        _, backward = self._recomputing(self._chosen, self._lookahead.backward(tangents, retained))
        return _prefetching(backward, self._prefetch[-1])

    def usual_step(self) -> list[Lowered]:
        """Forward; and in training, backward from the first differentiable output, such as a loss."""
        return list(map(_prefetching, self._step_with(self._chosen), self._prefetch))

    def _choose_recomputation(self, budget: int) -> tuple[Choice, int]:
        """The choice and its peak. Waiting for each weight is mostly slower than recomputing, so it comes last."""
        stages = self._lookahead.usual_step()
        gathers_weights = any(weight_gathers(stage.program) for stage in stages)
        ways = (ONE_WEIGHT_AHEAD, NONE_AHEAD) if gathers_weights else (ONE_WEIGHT_AHEAD,)
        peaks = [functools.cache(functools.partial(self._peak, prefetch)) for prefetch in ways]
        if len(stages) == 1:
            return NOTHING, min(peak(NOTHING) for peak in peaks)
        hardware, may_refuse = self._constraints.hardware, self._constraints.over_budget is not None
        return cheapest_within(budget, self._recomputation, stages[1].program, hardware, peaks, thorough=may_refuse)

    def _choose_prefetch(self, stages: list[Lowered], budget: int | None) -> list[Prefetch]:
        peak = self._constraints.stage_peak
        if peak is None or budget is None:
            return choose_prefetch(stages, self._memory_of, budget)
        ways = [choose_prefetch(stages, self._memory_of, None), [ONE_WEIGHT_AHEAD] * 2]
        return next((way for way in ways if peak(list(map(_prefetching, stages, way))) <= budget), [NONE_AHEAD] * 2)

    def _peak(self, prefetch: Prefetch, chosen: Choice) -> int:
        if peak := self._constraints.stage_peak:
            return peak([_prefetching(stage, prefetch) for stage in self._step_with(chosen)])
        programs = [stage.as_priced(prefetch) for stage in self._step_with(chosen)]
        return max(use.total for use in (self._held, *self._memory_of(programs)))

    def _memory_of(self, programs: Sequence[Program]) -> list[MemoryUse]:
        held = self._held._replace(gradients=self._earlier_gradients())
        return memory_over_step(programs, self._results, held, self._lookahead.trace.accumulates)

    def _earlier_gradients(self) -> int:
        """The bytes that other micro-batches have left. Deferred gradients wait unreduced, in the parameter's dtype."""
        trace = self._lookahead.trace
        if not trace.defers:
            return self._held.gradients if trace.accumulates else 0
        routes = self._lookahead.usual_step()[-1].reductions
        unreduced = (route.src.with_dtype(trace.forward.inputs[i].meta.dtype) for i, route in routes.items())
        return max(self._held.gradients, sum(layout.nbytes for layout in unreduced))

    @functools.cached_property
    def _held(self) -> MemoryUse:
        """What the optimizer's step holds. The other inputs count among the parameters."""
        trace, inputs = self._lookahead.trace, self._lookahead.forward.program.inputs
        trained = [self._updated_bytes(i) for i in trace.trained if trace.forward.inputs[i] in trace.parameters]
        states = sum(round(nbytes * self._constraints.hardware.optimizer_states) for nbytes in trained)
        return MemoryUse(sum(value.nbytes for value in inputs), sum(trained), states)

    def _updated_bytes(self, index: int) -> int:
        """Of an input's gradient, which `shard_optimizer` may split further."""
        value, axes = self._lookahead.forward.program.inputs[index], self._optimizer_axes(index)
        return split_layout(value.meta.layout, axes).nbytes if axes else value.nbytes

    def _optimizer_axes(self, index: int) -> tuple[int, ...]:
        trace = self._lookahead.trace
        return trace.optimizer_axes.get(trace.forward.inputs[index], ())

    def _scattering(self, backward: Lowered) -> Lowered:
        """With each gradient's reduction ending in the slice that its rank updates."""
        routes = {
            i: plan(route.src, split_layout(route.dst, axes))
            for i, route in backward.reductions.items()
            if (axes := self._optimizer_axes(i))
        }
        return attrs.evolve(backward, reductions={**backward.reductions, **routes}) if routes else backward

    @functools.cached_property
    def _recomputation(self) -> Recomputation:
        trace, forward = self._lookahead.trace, self._lookahead.forward
        pairs = enumerate(zip(trace.forward.inputs, forward.program.inputs, strict=True))
        weights = [value for i, (traced, value) in pairs if traced in trace.parameters or i in trace.grads]
        saved = zip(forward.saved, forward.program.outputs[self._results :], strict=True)
        overwritten = {
            v.memory for traced, v in saved if isinstance(traced, Value) and traced.memory in trace.backward_writes
        }
        return Recomputation(forward.program, self._results, weights, overwritten)

    def _recomputing_step(self, chosen: Choice) -> list[Lowered]:
        stages = self._lookahead.usual_step()
        return self._recomputing(chosen, self._scattering(stages[1])) if stages[1:] else stages

    def _recomputing(self, chosen: Choice, backward: Lowered) -> list[Lowered]:
        stages = [self._lookahead.forward, backward]
        return list(map(_running, stages, self._recomputation.applied(chosen, backward.program))) if chosen else stages

    def _refusal(self, budget: int, peak: int) -> str:
        state = self._held.total
        if 2 * state > peak:
            advice = "shard the weights over more ranks"
        elif self._results > 1 and not self.is_chunked:
            advice = "use a smaller batch, or return only the loss"
        else:
            advice = "use a smaller batch"
        return (
            f"the step does not fit in {format_bytes(budget)} a rank, whatever is recomputed: "
            f"the smallest budget that does is {peak} bytes ({format_bytes(peak)}).\n"
            f"  Its inputs, parameters, gradients and optimizer state take {format_bytes(state)}. "
            f"Raise memory, or {advice}."
        )


def _in_chunks(
    trace: Trace, metas: Sequence[AbstractValue], constraints: Constraints, may_repeat: bool = False
) -> Lookahead | None:
    """None if the trace has no loss that is worth running in chunks."""
    chunked = with_chunked_losses(trace, constraints.unused, may_repeat)
    try:
        return None if chunked is trace else Lookahead(chunked, metas, constraints)
    except NotWorthChunking:
        return None


def _running(lowered: Lowered, program: Program) -> Lowered:
    nodes = dict.fromkeys(step.node for step in program.body if step.node is not None)
    return attrs.evolve(lowered, program=program, nodes=list(nodes), saved={})


def _prefetching(lowered: Lowered, prefetch: Prefetch) -> Lowered:
    return lowered if prefetch == lowered.prefetch else attrs.evolve(lowered, prefetch=prefetch)
