"""Planning a step for one kind of batch: trace each size of micro-batch, weight its loss, cut it, and compile it."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn

from shardlang.core.errors import EagerOnlyError, ShardingError, user_line
from shardlang.graph.evaluator import without_collection
from shardlang.graph.program import Apply, Value
from shardlang.jit import trees
from shardlang.jit.lowering import Constraints
from shardlang.jit.running import ReadyProgram, guard_of
from shardlang.jit.simplify import simplify
from shardlang.jit.traces import Trace, first_difference
from shardlang.jit.tracing import trace
from shardlang.nn.modules import named_tensors
from shardlang.pipelines import losses, stages
from shardlang.pipelines.costs import Example
from shardlang.pipelines.cutting import Cut, Link, cut
from shardlang.pipelines.messages import Crossing, buckets
from shardlang.pipelines.microbatches import Rows, best_reading
from shardlang.pipelines.partition import Partition, rebalanced
from shardlang.pipelines.programs import is_random, only
from shardlang.pipelines.schedules import Action, Message, Pass, Schedule
from shardlang.pipelines.slices import Slices
from shardlang.pipelines.weighting import Total, Weighted, weighted

# Balanced stages get a warning if others would be this much faster, as a share and in seconds for a micro-batch.
WORTH_A_WARNING = 0.2, 1e-3


@attrs.frozen(eq=False)
class Setup:
    """What `pipeline` was given."""

    module: nn.Module
    loss_fn: Callable[..., Any] | None
    slices: Slices
    partition: Partition
    has_weights: bool
    compiler: Any
    memory: int | None
    said: set[str] = attrs.Factory(set)

    def warn_once(self, kind: str, text: str) -> None:
        if kind not in self.said:
            self.said.add(kind)
            path, _, line = user_line().rpartition(":")
            warnings.warn_explicit(text, UserWarning, path, int(line))


class TracedCall:
    """A trace of `fn` on the tensors `given`, which are distinct, and the means to find its inputs at a later call."""

    def __init__(self, fn: Callable[..., Any], given: Sequence[torch.Tensor], slices: Slices) -> None:
        whole = _traced(fn, given, slices)
        captured = [place.before for place in whole.captures.tensors]
        self._guards, self._fixed = whole.captures.guards(), whole.fixed
        self._assumed = _assumptions([*given, *captured, *whole.fixed], len(given))
        self.skeleton, self._others = whole.skeleton, len(whole.places)
        self.inputs = whole.forward.inputs
        results = [path.partition(".")[0] == "0" for path in trees.paths(whole.skeleton)]
        self.trace = only(whole, [place - len(self.inputs) for place in whole.places[: sum(results)]])
        whole.captures.release()

    def tensors(self, given: Sequence[torch.Tensor]) -> dict[Value, torch.Tensor] | None:
        """The tensor for each input; None if anything that the trace assumed has changed."""
        captured = self._guards.tensors()
        if captured is None or _assumptions([*given, *captured, *self._fixed], len(given)) != self._assumed:
            return None
        distinct = {id(tensor): tensor for tensor in (*given, *captured)}
        return dict(zip(self.inputs, [*distinct.values(), *self._fixed], strict=True))

    def result(self, tensors: Sequence[torch.Tensor]) -> Any:
        """What the function returns, given its tensors."""
        return trees.unflatten(self.skeleton, [*tensors, *[None] * self._others])[0]


def _assumptions(tensors: Sequence[torch.Tensor], given: int) -> tuple:
    """The arguments are in the plan's key, so only their number counts here, and which tensors are the same one."""
    places: dict[int, int] = {}
    same = [places.setdefault(id(tensor), place) for place, tensor in enumerate(tensors)]
    return same, [(guard_of(tensor), tensor.requires_grad) for tensor in tensors[given:]]


@contextlib.contextmanager
def tracing_errors() -> Iterator[None]:
    """Words the tracer's errors for a pipeline, which cannot run op by op instead."""
    try:
        yield
    except ShardingError as error:
        text = str(error).replace("jit cannot trace", "pipeline cannot trace the model at")
        if isinstance(error, EagerOnlyError):
            text = f"pipeline cannot trace the model, because {error.args[0]}"
        raise ShardingError(text.replace(", or jit the parts around it", " in the place of a branch")) from error


def _traced(fn: Callable[..., Any], given: Sequence[torch.Tensor], slices: Slices) -> Trace:
    def once() -> Trace:
        with tracing_errors():
            return simplify(trace(fn, tuple(given), {}, slices.describe))

    first = once()
    if first.assigned:  # those tensors stay on their stage, so a note that the model has made them must not stay either
        first.captures.undo_effects()
        _check_assignments(first)
    elif first.captures.has_effects:
        second = once()
        second.captures.undo_effects()
        if difference := first_difference(second.lines(), first.lines()):
            first.captures.undo_effects()
            raise ShardingError(
                f"pipeline cannot trace the model, because its forward changes Python state that it reads: a second "
                f"call runs {difference}\n  Keep that state in a buffer, and change it in place."
            )
    return first


def _check_assignments(traced: Trace) -> None:
    distinct = {id(place.before): None for place in traced.captures.tensors}
    end = len(traced.forward.inputs) - len(traced.fixed)
    values = dict(zip(distinct, traced.forward.inputs[end - len(distinct) : end], strict=True))
    for place in traced.captures.tensors:
        is_assigned = any(place.home is home and place.key == key for home, key in traced.assigned)
        if is_assigned and values[id(place.before)] in traced.joint.readers:
            raise ShardingError(
                f'pipeline cannot trace the model, because its forward reads "{place.key}" and then replaces it.\n'
                "  Make it a buffer, and change it in place, as copy_ does."
            )


def cut_at(traced: Trace, owned: Mapping[Value, str], partition: Partition, batch: Collection[Value]) -> Cut:
    """`owned` has the first name of each input that is one of the module's tensors."""
    homes = {value: partition.stages_of[name] for value, name in owned.items() if name in partition.stages_of}
    pinned = {value for value, name in owned.items() if name in partition.pinned}
    return cut(traced, partition.schedule.stages, homes, pinned, batch)


@attrs.frozen(eq=False)
class MicrobatchPlan:
    """For the micro-batches of one size."""

    call: TracedCall
    totals: Sequence[Total]
    cut: Cut
    programs: dict[tuple[Pass, int], ReadyProgram]  # by pass and stage, for this process's slices
    messages: dict[Link, list[list[Crossing]]]  # in buckets
    # The inputs that all micro-batches share, each with a slice that reads it, gives a term of its gradient, or writes.
    uses: Sequence[tuple[Value, int]]
    terms: Sequence[tuple[Value, int]]
    written: Sequence[tuple[Value, int]]
    batch_uses: Sequence[tuple[Value, int]]  # the same of the arguments
    batch_terms: Sequence[tuple[Value, int]]


@attrs.frozen(eq=False)
class StepPlan:
    rows: Rows
    whole: TracedCall  # of the whole batch, which is only looked at
    by_size: dict[int, MicrobatchPlan]
    schedule: Schedule
    order: list[Action | Message]  # this process's part
    draws: bool  # whether any stage takes random numbers


@without_collection()
def plan_step(
    setup: Setup, structure: tuple[trees.Skeleton, Sequence[int]], batch: Sequence[torch.Tensor], wants_outputs: bool
) -> StepPlan:
    """`batch` has the distinct tensors among the arguments.

    `structure` is the skeleton of the arguments, and the place in `batch` of each of its tensors.
    """
    fn = functools.partial(_on_tensors, setup.module, setup.loss_fn, wants_outputs, *structure)
    slices, rows = setup.slices, Rows.of(batch, setup.partition.schedule.microbatches)
    whole = TracedCall(functools.partial(_detached, fn) if rows.parts[1:] else fn, batch, slices)
    rows, traces = best_reading(rows, batch, functools.partial(_microbatches, setup, fn, batch, whole), _mixes_nothing)
    by_size = {size: _plan(setup, *traced) for size, traced in traces.items()}
    schedule = attrs.evolve(setup.partition.schedule, microbatches=len(rows.parts))
    first = next(iter(by_size.values())).cut.whole
    if torch.is_grad_enabled() and not first.trained:
        raise ShardingError("the loss needs no gradient: unfreeze a parameter, or evaluate under torch.no_grad()")
    links = {link for plan in by_size.values() for link in plan.cut.crossing}
    order = schedule.part_of(schedule.with_messages(links, torch.is_grad_enabled()), slices.here)
    return StepPlan(rows, whole, by_size, schedule, order, any(map(is_random, first.joint.body)))


def _on_tensors(
    module: nn.Module, loss_fn: Any, wants_outputs: bool, skeleton: trees.Skeleton, places: Sequence[int], *batch: Any
) -> Any:
    return losses.run(module, loss_fn, wants_outputs, *trees.unflatten(skeleton, [batch[i] for i in places]))


def _detached(fn: Callable[..., Any], *tensors: torch.Tensor) -> Any:
    """With no result that has a gradient, no backward pass is traced."""
    result = fn(*tensors)
    return result.detach() if isinstance(result, torch.Tensor) else result


class _Microbatch(NamedTuple):
    call: TracedCall
    example: Sequence[torch.Tensor]
    found: Weighted


def _microbatches(
    setup: Setup, fn: Callable[..., Any], batch: Sequence[torch.Tensor], whole: TracedCall, rows: Rows
) -> dict[int, _Microbatch]:
    """One of each size."""
    if len(rows.parts) == 1:
        return {rows.total: _Microbatch(whole, batch, Weighted(whole.trace))}
    traces = {}
    for size, example in dict(zip(rows.sizes, rows.cut(batch), strict=True)).items():
        try:
            call = TracedCall(fn, example, setup.slices)
        except Exception as error:
            error.add_note(
                f"This is for a micro-batch of {size} of the {rows.total} rows, and the whole batch runs. A pipeline "
                f"cuts each argument whose dimension 0 has size {rows.total}: the model must take any number of rows."
            )
            raise
        with_rows = [value for place, value in enumerate(call.inputs[: len(batch)]) if rows.are_in(batch, place)]
        found = weighted(call.trace, whole.trace, with_rows, rows.total / size, len(rows.parts), not setup.has_weights)
        traces[size] = _Microbatch(call, example, found)
    return traces


def _mixes_nothing(traces: dict[int, _Microbatch]) -> bool:
    return not any(traced.found.mixing for traced in traces.values())


def _plan(setup: Setup, call: TracedCall, example: Sequence[torch.Tensor], found: Weighted) -> MicrobatchPlan:
    batch = call.inputs[: len(example)]
    if found.mixing:
        setup.warn_once("mixing", _mixes_rows(found.mixing))
    names = {id(tensor): name for name, tensor in reversed(list(named_tensors(setup.module)))}
    owned = {value: names[id(tensor)] for value, tensor in (call.tensors(example) or {}).items() if id(tensor) in names}
    made = cut_at(found.trace, owned, setup.partition, batch)
    _warn_of_poor_stages(setup, made, owned)
    programs = _within_budget_on_every_rank(setup, made) if setup.memory else _programs(setup, made)
    given, ranks = set(call.inputs), map(setup.slices.of_stage, range(len(made.stages)))
    placed = list(zip(made.stages, ranks, strict=True))
    uses = [(value, rank) for stage, rank in placed for value in stage.inputs if value in given]
    terms = [(value, rank) for stage, rank in placed for value in stage.terms.values()]
    return MicrobatchPlan(
        call,
        found.totals,
        made,
        programs,
        {link: buckets(values, link, setup.slices) for link, values in made.crossing.items()},
        uses=[use for use in uses if use[0] not in batch],
        terms=[term for term in terms if term[0] not in batch],
        written=[(value, rank) for stage, rank in placed for value in stage.written if value not in batch],
        batch_uses=[use for use in uses if use[0] in batch],
        batch_terms=[term for term in terms if term[0] in batch],
    )


def _programs(setup: Setup, made: Cut) -> dict[tuple[Pass, int], ReadyProgram]:
    programs, budget = {}, Constraints(memory=setup.memory)
    for index, stage in enumerate(made.stages):
        if (rank := setup.slices.of_stage(index)) in setup.slices.here:
            for kind, lowered in stages.lower(made, index, setup.partition.schedule, budget).items():
                program = programs[kind, index] = ReadyProgram(lowered, setup.compiler, stage.trace.forward.inputs)
                for node in program.nodes:
                    stages.move_to(node, setup.slices.meshes[rank])
    return programs


def _within_budget_on_every_rank(setup: Setup, made: Cut) -> dict[tuple[Pass, int], ReadyProgram]:
    """Only a stage's own ranks find that it does not fit."""
    programs, problem = {}, ""
    try:
        programs = _programs(setup, made)
    except ShardingError as error:
        problem = str(error)
    if problem := setup.slices.transport.reduce(setup.slices.mesh, "planning a pipeline's stages", problem, max):
        raise ShardingError(problem)
    return programs


def _mixes_rows(step: Apply) -> str:
    what = "batch norm" if "batch_norm" in str(step.op) else str(step.op)
    return (
        f"{what} in {step.scope.module or 'the model'}, at {step.scope.line}, combines the rows of a batch, or "
        "depends on their order or number. They lie along each argument's dimension 0. A pipeline gives it one "
        "micro-batch at a time, so the loss and gradients differ from those of the whole batch."
    )


def _warn_of_poor_stages(setup: Setup, made: Cut, owned: dict[Value, str]) -> None:
    partition, weights = setup.partition, [value for value in owned if value in made.whole.parameters]
    read_on = {v: {setup.slices.of_stage(i) for i, s in enumerate(made.stages) if v in s.inputs} for v in weights}
    away = [v for v, ranks in read_on.items() if ranks and ranks.isdisjoint(partition.ranks_of(owned[v]))]
    advice = "pass this batch to pipeline as example=, and it chooses the stages by the trace"
    if not partition.is_balanced:
        advice = "give stages= a list of modules for each stage, in the order in which they run"
    if 4 * sum(value.nbytes for value in away) > sum(value.nbytes for value in weights):
        setup.warn_once(
            "stages",
            f"the model does not run its modules in the order of the stages, so {len(away)} parameters such as "
            f"{owned[away[0]]} are sent to another stage at every step. The result is right, but slower: {advice}.",
        )
    elif partition.is_balanced and made.whole.trained and not away and "balance" not in setup.said:
        setup.said.add("balance")  # only the first batch is looked at
        if (
            rebalanced(setup.module, partition, Example(made.whole, owned, setup.slices.bandwidth), *WORTH_A_WARNING)
            is not partition
        ):
            setup.warn_once("stages", f"the stages are out of balance for this batch, which is slower: {advice}.")
