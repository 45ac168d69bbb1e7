"""`price`, with a pipeline: the stages' own programs, run in the schedule's order on a clock."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import nn

from shardlang.auto import search
from shardlang.auto.search import Specs
from shardlang.auto.solution import Solution
from shardlang.auto.step import Estimate, as_arguments, checked, named_inputs, streaming_seconds
from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.core.text import aligned, format_bytes, format_seconds, read_bytes
from shardlang.graph.evaluator import without_collection
from shardlang.graph.memory import MemoryUse
from shardlang.graph.nodes import Graph, Node, relinked
from shardlang.graph.program import Compute, Value
from shardlang.graph.timeline import COMPUTE, WAITING, Span, Timeline, timeline
from shardlang.jit.lowering import Constraints, Lowered, refuse
from shardlang.nn.modules import Axes, axis_numbers
from shardlang.nn.precision import precision_from
from shardlang.pipelines import memory, stages
from shardlang.pipelines.cutting import Cut
from shardlang.pipelines.examples import Sharding
from shardlang.pipelines.partition import Partition, StageNames, rebalanced
from shardlang.pipelines.pipeline import Pipeline, default_partition, pipeline, stage_specs
from shardlang.pipelines.planning import cut_at
from shardlang.pipelines.programs import dense
from shardlang.pipelines.schedules import Action, Pass, Schedule
from shardlang.pipelines.slices import Slices
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan, received_by_rank
from shardlang.rules.costs import Hardware
from shardlang.rules.strategy import Strategy
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor.sharded import ShardedTensor


@attrs.frozen
class StagePrice:
    modules: tuple[str, ...]
    forward_seconds: float  # for one micro-batch, with the communication inside the stage
    backward_seconds: float
    peak: int  # of its slice's fullest rank, while this stage runs


@attrs.frozen(repr=False, kw_only=True, getstate_setstate=False)
class PipelinePrice(Solution):
    """What a pipeline's step costs. Its time includes the bubble, and its peak is that of the fullest slice."""

    axis: tuple[int, ...]
    schedule: Schedule
    stages: tuple[StagePrice, ...]
    idle_share: float  # of the time before the gradients' reduction, in which a slice has nothing to run

    def apply(  # type: ignore[override]
        self,
        module: nn.Module,
        mesh: Mesh | None = None,
        *,
        loss_fn: Callable[..., torch.Tensor] | None = None,
        weights: Callable[..., Any] | str | None = None,
    ) -> Pipeline:
        """The pipeline that was priced, with these options of its own. Its batch must be sharded as `inputs` says."""
        return pipeline(
            module,
            self.specs,
            mesh or self.mesh,
            axis=self.axis,
            microbatches=self.schedule.microbatches,
            schedule=self.schedule.name,
            stages=[stage.modules for stage in self.stages],
            loss_fn=loss_fn,
            weights=weights,
            fully_sharded=self.fully_sharded,
            memory=self.memory,
            **self._precision._asdict(),
        )

    def text(self) -> str:
        raise ShardingError("a solution's file cannot hold a pipeline: save a report, such as step.html or step.json")

    def __repr__(self) -> str:
        schedule, (title, *specs) = self.schedule, Solution.__repr__(self).splitlines()
        axes = ",".join(map(self.mesh.label, self.axis))
        how = f'"{schedule.name}" over {axes}, {schedule.microbatches} micro-batches'
        rows: list[tuple[str, ...]] = [("", "stage", "forward", "backward", "peak", "from")]
        for i, stage in enumerate(self.stages):
            times = map(format_seconds, (stage.forward_seconds, stage.backward_seconds))
            rows.append(("", str(i), *times, format_bytes(stage.peak), "".join(stage.modules[:1])))
        return "\n".join([title, f"  {how}: {self.idle_share:.1%} idle", aligned(rows), *specs])


@without_collection()
def price(
    module: nn.Module,
    args: Any,
    mesh: Mesh,
    specs: Specs | Solution,
    *,
    kwargs: Mapping[str, Any] | None = None,
    inputs: Specs | None = None,
    training: bool = True,
    hardware: Hardware | None = None,
    fully_sharded: Axes | None = None,
    compute_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    optimizer_axis: Axes | None = None,
    memory: int | float | str | None = None,
    axis: Axes | None = None,
    microbatches: int | None = None,
    schedule: str | None = None,
    stages: StageNames = None,
) -> Solution:
    """What a step costs under `specs`, by the model that `auto_shard` uses. Inputs not named are replicated.

    `kwargs` are the module's keyword arguments, and `inputs` the arguments' specs by position or key. `fully_sharded`,
    `compute_dtype` and `reduce_dtype` are as in `shard_module`, and `memory` is as in `jit`. They replace a solution's
    own. `optimizer_axis` is the `axis` of `shard_optimizer`.

    With `axis` and `microbatches` it is a step of that `pipeline`, with this whole batch as its `example`.
    """
    if axis is None and microbatches is None and schedule is None and stages is None:
        return search.price(
            module,
            args,
            mesh,
            specs,
            kwargs=kwargs,
            inputs=inputs,
            training=training,
            hardware=hardware,
            fully_sharded=fully_sharded,
            compute_dtype=compute_dtype,
            reduce_dtype=reduce_dtype,
            optimizer_axis=optimizer_axis,
            memory=memory,
        )
    if axis is None or microbatches is None:
        raise ShardingError('the price of a pipeline needs both of its options, such as axis="pp", microbatches=8')
    if not isinstance(module, nn.Module) or not isinstance(mesh, Mesh):
        raise TypeError("pass a module, a tuple of example inputs and a Mesh")
    slices, arguments = Slices.of(mesh, axis, NO_DATA), (as_arguments(args), dict(kwargs or {}))
    chosen = default_partition(module, slices, microbatches, schedule or "1f1b", stages)
    given, batch = specs if isinstance(specs, Solution) else Solution(mesh, specs), named_inputs(*arguments)
    named: dict[str, Any] = {name: x.spec for name, x in batch.items() if isinstance(x, ShardedTensor)}
    given = attrs.evolve(
        given,
        mesh=mesh,
        inputs=named | given.inputs | dict(checked(inputs or {}, batch, "input")),
        memory=given.memory if memory is None else read_bytes(memory),
        fully_sharded=given.fully_sharded if fully_sharded is None else fully_sharded,
        **precision_from(compute_dtype or given.compute_dtype, reduce_dtype or given.reduce_dtype)._asdict(),
    )
    split = axis_numbers(() if optimizer_axis is None else optimizer_axis, mesh, "optimizer_axis")
    chosen, cuts = _cuts(module, arguments, given, slices, chosen, training, split)
    hardware = hardware or given.hardware or Hardware()
    budget = Constraints(memory=given.memory, hardware=hardware, over_budget=None if memory is None else refuse)
    clock = _Clock(slices, chosen.schedule, cuts, budget, training)
    fields: dict[Any, Any] = {field.alias: getattr(given, field.name) for field in attrs.fields(Solution)}
    fields |= {"estimate": clock.estimate, "graph": clock.graph, "gap": None, "nodes": None}
    prices = tuple(map(clock.stage_price, range(chosen.schedule.stages), chosen.modules))
    return PipelinePrice(
        **fields, axis=slices.axes, schedule=chosen.schedule, stages=prices, idle_share=clock.idle_share
    )


def _cuts(
    module: nn.Module,
    arguments: tuple[tuple, dict],
    given: Solution,
    slices: Slices,
    chosen: Partition,
    training: bool,
    optimizer_axes: tuple[int, ...],
) -> tuple[Partition, list[Cut]]:
    """The stages for this batch, and each micro-batch's trace cut at them."""
    specs, precision = stage_specs(module, given.specs, slices), precision_from(given.compute_dtype, given.reduce_dtype)
    sharding = Sharding(module, slices, specs, given.inputs, given.fully_sharded, precision)
    traces = sharding.microbatches(*arguments, chosen.schedule.microbatches, training)
    if chosen.is_balanced:
        chosen = rebalanced(module, chosen, traces[0].example)
    chosen = attrs.evolve(chosen, schedule=attrs.evolve(chosen.schedule, microbatches=len(traces)))
    cuts = {}
    for (trace, owned, _), batch in traces:
        if trace not in cuts:
            trained = [trace.forward.inputs[i] for i in trace.trained if trace.forward.inputs[i] in owned]
            split = dict.fromkeys(trained if optimizer_axes else (), optimizer_axes)
            cuts[trace] = cut_at(attrs.evolve(trace, optimizer_axes=split), owned, chosen, batch)
    return chosen, [cuts[traced.example.trace] for traced in traces]


class _Clock:
    """Lowers each stage of `cuts`, of which there is one for each micro-batch, and runs the schedule on their times."""

    def __init__(
        self, slices: Slices, schedule: Schedule, cuts: list[Cut], budget: Constraints, training: bool
    ) -> None:
        self.slices, self.schedule, self.cuts, self.hardware = slices, schedule, cuts, budget.hardware
        self.counts, self.training = collections.Counter(cuts), training
        self.lowered = {
            (cut, stage): stages.lower(cut, stage, schedule, budget)
            for cut in self.counts
            for stage in range(schedule.stages)
        }
        self.times = {
            (cut, stage, kind): timeline([own.overlapped], self.hardware)
            for (cut, stage), passes in self.lowered.items()
            for kind, own in passes.items()
        }
        self.messages = {(cut, link): list(self._messages(cut, link)) for cut in self.counts for link in cut.crossing}
        self.spans = schedule.timeline(lambda action: self._time(action).seconds, self._delay, training)
        self.peaks = [self._peak(stage) for stage in range(schedule.stages)]
        self.reductions = [list(self._reductions(rank)) for rank in range(schedule.ranks)]
        self.graph = Graph(relinked(dict(self._nodes())))
        end = max(span.end for span in self.spans.values())
        self.idle_share = 1 - sum(b - a for a, b in self.spans.values()) / (schedule.ranks * end) if end else 0.0
        self.estimate = self._estimate()

    def stage_price(self, stage: int, modules: tuple[str, ...]) -> StagePrice:
        forward, *backward = (self._time(Action(kind, stage, 0)).seconds for kind in Pass)
        return StagePrice(modules, forward, sum(backward), self.peaks[stage].total)

    def _time(self, action: Action) -> Timeline:
        return self.times.get((self.cuts[action.microbatch], action.stage, action.kind), Timeline((), (0.0,)))

    def _messages(self, cut: Cut, link: tuple[int, int]) -> Iterator[Plan]:
        """A gradient may have a sum pending, which its sender finishes first."""
        sender = link[0]
        for place, value in cut.stages[sender].sent_back.items():
            receivers = [to for (start, to), values in cut.crossing.items() if start == sender > to and value in values]
            route = self.lowered[cut, sender][Pass.BACKWARD].reductions.get(place)
            if route and route.communicates and link[1] == max(receivers):
                yield stages.plan_on(route, self.slices.meshes[self.slices.of_stage(sender)])
        for value in cut.crossing[link]:
            yield plan(*(self.slices.meta_on(dense(value), self.slices.of_stage(end)).layout for end in link))

    def _delay(self, action: Action) -> float:
        cut, onward = self.cuts[action.microbatch], action.kind is Pass.FORWARD
        links = [(a, b) for a, b in cut.crossing if a == action.stage and (a < b) == onward]
        return sum(route.seconds for link in links for route in self.messages[cut, link])

    def _held(self, rank: int) -> MemoryUse:
        return memory.resident(self.cuts[0], self.schedule, rank, self.hardware)

    def _peak(self, stage: int) -> MemoryUse:
        programs = [own.overlapped for own in self.lowered[self.cuts[0], stage].values()]
        return memory.peak(self.cuts[0], stage, programs, self.schedule, self.hardware)

    def _reductions(self, rank: int) -> Iterator[tuple[Value, Plan]]:
        """Those of a slice's gradients. The first of the slices that share a weight also has the sum over them."""
        cut, slices = self.cuts[0], self.slices
        givers = collections.defaultdict(set)
        for index, stage in enumerate(cut.stages):
            for place, value in stage.terms.items():
                givers[value].add(slices.of_stage(index))
                if slices.of_stage(index) == rank and value.is_sharded:
                    yield (
                        value,
                        stages.plan_on(self.lowered[cut, index][Pass.BACKWARD].reductions[place], slices.meshes[rank]),
                    )
        for value, ranks in givers.items():
            if len(ranks) > 1 and rank == min(ranks) and value.is_sharded:
                layout = memory.updated(cut, value).meta.layout.on(slices.spanning(ranks))
                yield value, plan(layout.with_pending(slices.axes), layout)
            if rank in ranks and (part := memory.updated(cut, value)) is not value:  # after the optimizer's step
                yield value, plan(*(end.meta.layout.on(slices.meshes[rank]) for end in (part, value)))

    def _nodes(self) -> Iterator[tuple[Node, Node]]:
        """Each op once, with the plans and the time of all micro-batches."""
        for (cut, stage), passes in self.lowered.items():
            for kind, own in passes.items():
                copies = self._copies(own, self.slices.meshes[self.slices.of_stage(stage)], self.counts[cut])
                yield from ((copy if kind is Pass.WEIGHTS else node, copy) for node, copy in copies.items())
        for (cut, (sender, receiver)), routes in self.messages.items():
            for route in routes:
                yield _move("send_to_stage", "", sender > receiver, route, self.counts[cut], explicit=True)
        for value, route in (pair for pairs in self.reductions for pair in pairs):
            if route.communicates:
                yield _move("reduce_gradients", value.name.rpartition(".")[0], True, route, 1, params=(value.name,))

    def _copies(self, lowered: Lowered, mesh: Mesh, count: int) -> dict[Node, Node]:
        copies = lowered.recorded()
        for step in lowered.program.body:
            if isinstance(step, Compute) and step.node is not None:
                copies[step.node].compute_seconds += count * self.hardware.seconds(step.work())
        for node in copies.values():
            stages.move_to(node, mesh)
            node.plans *= count
        return copies

    def _estimate(self) -> Estimate:
        """It also gives the graph the timeline and the memory of the busiest slice."""
        ranks = range(self.schedule.ranks)
        actions = [[a for a in own if a in self.spans] for own in self.schedule.actions]
        reducing = [sum(streaming_seconds(route) for _, route in own) for own in self.reductions]
        cut = self.cuts[0]
        trained = [{v for stage in cut.stages[r :: len(ranks)] for v in stage.terms.values()} for r in ranks]
        updating = [self.hardware.update_seconds(sum(memory.updated(cut, v).nbytes for v in own)) for own in trained]
        compute = [sum(t.seconds - t.exposed_seconds for t in map(self._time, own)) for own in actions]
        reduced = max(self.spans[actions[rank][-1]].end + reducing[rank] for rank in ranks)
        busiest = max(ranks, key=lambda rank: compute[rank] + updating[rank])
        spans, ends, now = list[Span](), [], 0.0
        for action in actions[busiest]:
            spans += self._spans_of(action, now)
            ends.append(now := self.spans[action].end)
        spans.append(Span("gradients", now, now + reducing[busiest], "reduction", "", True))
        spans.append(Span(COMPUTE, now, reduced, WAITING, "", True))
        spans.append(Span(COMPUTE, reduced, reduced + updating[busiest], "optimizer", "", False))
        seconds, fullest = reduced + max(updating), max(self.peaks, key=sum)
        self.graph.timeline = Timeline(tuple(span for span in spans if span.seconds > 0), (*ends, seconds))
        self.graph.memory = [fullest] * (len(ends) + 1)
        state = max(self._held(rank)._replace(activations=0).total for rank in ranks)
        received = received_by_rank(route for node in self.graph.nodes for route in node.plans)
        by_position = tuple(received[rank] for rank in self.slices.mesh.ranks)
        return Estimate(seconds, compute[busiest] + updating[busiest], fullest.total, state, by_position)

    def _spans_of(self, action: Action, free_from: float) -> list[Span]:
        """An action as one stretch of compute and one of waiting, beside its communication."""
        (start, end), own, backward = self.spans[action], self._time(action), action.kind is not Pass.FORWARD
        where = f"stage {action.stage}", backward
        return [
            Span(COMPUTE, free_from, start, WAITING, *where),
            Span(COMPUTE, start, end - own.exposed_seconds, "backward" if backward else "forward", *where),
            Span(COMPUTE, end - own.exposed_seconds, end, WAITING, *where),
            Span("inside the stage", start, start + own.communication_seconds, "collectives", *where),
            Span("between stages", end, end + self._delay(action) * (action.kind is not Pass.WEIGHTS), "send", *where),
        ]


def _move(op: str, module: str, backward: bool, route: Plan, times: int, **fields: Any) -> tuple[Node, Node]:
    strategy = Strategy((route,), (route.dst,))
    node = Node(0, op, module, "", backward, inputs=(route.src,), strategy=strategy, plans=[route] * times, **fields)
    return node, node
