"""Cutting one trace into a trace for each stage. It is a pure function of the trace and of where its weights live.

Forward's ops are cut into consecutive runs, and a backward op goes with the forward op that it differentiates. Any
value that one stage makes and another reads is sent straight there, whether it is an activation, a skip connection or
a gradient. Values that need no activation, such as masks, positions and casts of weights, are made again instead.
A weight's gradient is never sent: each stage gives its own term.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import attrs

from shardlang.core.errors import ShardingError
from shardlang.graph.program import Apply, Program, Value
from shardlang.jit.traces import Trace
from shardlang.pipelines.programs import aten, computed_from, dense, is_copy, needed_for, renamed, with_programs

Link: TypeAlias = tuple[int, int]  # the stage that sends, and the stage that receives
# What it costs to use a weight away from its stage, where the first use of one that the user has not placed costs 1.
PINNED, LATER_USE = 1e6, 0.1


@attrs.frozen(eq=False)
class Stage:
    """One stage's trace, and which values of the whole trace its ends are.

    A trace gives gradients only to its inputs, and takes them only for its outputs. So a value that crosses in
    backward has a placeholder among those, which is None here, and has no data.
    """

    trace: Trace
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value | None, ...]
    tangents: tuple[Value, ...]
    sent_back: Mapping[int, Value]  # by the index of their placeholders
    terms: Mapping[int, Value]  # the inputs of the whole trace that it gives a term of a gradient for, likewise
    written: tuple[Value, ...]  # the inputs of the whole trace that it writes to


@attrs.frozen(eq=False)
class Cut:
    whole: Trace
    batch: tuple[Value, ...]  # those of its inputs that are arguments
    stages: tuple[Stage, ...]
    crossing: Mapping[Link, tuple[Value, ...]]
    result_stages: tuple[int, ...]  # for each output of the whole trace


def cut(
    trace: Trace,
    count: int,
    homes: Mapping[Value, Collection[int]],
    pinned: Collection[Value],
    batch: Collection[Value],
) -> Cut:
    """`homes` has the stages of each of the module's tensors, and `batch` the inputs that are arguments."""
    forward, backward = trace.forward, trace.backward
    state = set(forward.inputs) - set(batch)
    effects = {s for s in trace.joint.body if not (s.makes or s.writes) or not state.isdisjoint(s.written)}
    live = needed_for(trace.joint.body, trace.joint.outputs, effects)
    weights = trace.parameters & homes.keys()
    local = computed_from(forward, set(forward.inputs) - weights, weights)
    repeated = [step for step in live if not step.backward and step.makes and local.issuperset(step.makes)]
    placed = [step for step in live if not step.backward and not (step.makes and local.issuperset(step.makes))]
    weight_of = {value: value for value in weights}
    for step in repeated:
        if step.reads and step.reads[0] in weight_of:
            weight_of |= dict.fromkeys(step.makes, weight_of[step.reads[0]])
    stage_of = _forward_stages(placed, count, weight_of, homes, pinned)
    gradient_steps = [step for step in live if step.backward]
    stage_of |= _backward_stages(gradient_steps, stage_of, count)
    terms, gradient_steps = _gradient_terms(gradient_steps, backward.outputs, stage_of)
    ends = [*forward.outputs, *(term for parts in terms for term in parts.values())]
    own = needed_for(placed + gradient_steps, ends, effects)

    flow = _Flow(local | set(backward.inputs), state)
    for step in own:
        flow.run(step, stage_of[step])
    result_stages = tuple(flow.source_of(value, count - 1) for value in forward.outputs)
    _check_draws(own, stage_of)
    order = {step: place for place, step in enumerate(trace.joint.body)}
    stages = []
    for stage in range(count):
        results = [value for value, at in zip(forward.outputs, result_stages, strict=True) if at == stage]
        given = {
            forward.inputs[i]: parts[stage] for i, parts in zip(trace.trained, terms, strict=True) if stage in parts
        }
        steps = [step for step in own if stage_of[step] == stage]
        reads = [*results, *(value for step in steps for value in step.reads)]
        ahead = sorted([*needed_for(repeated, reads), *(s for s in steps if not s.backward)], key=order.__getitem__)
        stages.append(_stage(trace, stage, ahead + [s for s in steps if s.backward], flow.crossing, results, given))
    crossing = {link: tuple(values) for link, values in flow.crossing.items()}
    return Cut(trace, tuple(batch), tuple(stages), crossing, result_stages)


def _forward_stages(
    steps: Sequence[Apply],
    count: int,
    weight_of: Mapping[Value, Value],
    homes: Mapping[Value, Collection[int]],
    pinned: Collection[Value],
) -> dict[Apply, int]:
    uses = [(place, weight_of[v]) for place, step in enumerate(steps) for v in step.reads if v in weight_of]
    first = {weight: place for place, weight in reversed(uses)}
    costs = [LATER_USE if place > first[weight] else PINNED if weight in pinned else 1 for place, weight in uses]
    stages = _ascending([(homes[weight], cost) for (_, weight), cost in zip(uses, costs, strict=True)], count)
    at = dict(zip((place for place, _ in uses), stages, strict=True))
    crossing, starts = _crossing_bytes(steps), {}
    for (before, stage), (place, later) in itertools.pairwise(at.items()):
        if later != stage:  # between two modules if possible, so that a checkpointed block stays whole
            start = min(range(before + 1, place + 1), key=lambda i: (_depth(steps[i - 1], steps[i]), crossing[i], -i))
            starts[start] = later
    found, stage = {}, next(iter(at.values()), 0)
    for place, step in enumerate(steps):
        stage = found[step] = starts.get(place, stage)
    return found


def _ascending(uses: Sequence[tuple[Collection[int], float]], count: int) -> list[int]:
    """A stage for each use of a weight. They never go down, and as few as possible are away from their weight's."""
    totals, choices = [0.0] * count, []
    for place, (home, cost) in enumerate(uses):
        even = place * (count - 1) / max(len(uses) - 1, 1)  # decides for a weight that several stages have
        best = list(itertools.accumulate(zip(totals, range(count), strict=True), min))  # up to each stage
        totals = [total + cost * (s not in home) + 1e-6 * abs(s - even) for s, (total, _) in enumerate(best)]
        choices.append([stage for _, stage in best])
    stage, found = min(range(count), key=totals.__getitem__), []
    for before in reversed(choices):
        found.append(stage)
        stage = before[stage]
    return found[::-1]


def _crossing_bytes(steps: Sequence[Apply]) -> list[int]:
    """For a cut just before each step."""
    last_read = {value: place for place, step in enumerate(steps) for value in step.reads}
    changes = [0] * (len(steps) + 1)
    for place, step in enumerate(steps):
        for value in step.makes:
            changes[place + 1] += value.nbytes
            changes[last_read.get(value, place) + 1] -= value.nbytes
    return list(itertools.accumulate(changes))


def _depth(first: Apply, second: Apply) -> int:
    """How many modules deep both ops lie together."""
    pairs = zip(first.scope.module.split("."), second.scope.module.split("."), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] and pair[0] == pair[1], pairs)))


def _backward_stages(steps: Sequence[Apply], forward: dict[Apply, int], count: int) -> dict[Apply, int]:
    """Autograd runs its nodes in the reverse of the order in which they were made, so the stages never go up."""
    made_on = {step.autograd_node: stage for step, stage in reversed(forward.items()) if step.autograd_node >= 0}
    found, stage = {}, max(forward.values(), default=count - 1)
    for step in steps:
        stage = found[step] = min(stage, made_on.get(step.autograd_node, stage))
    return found


def _gradient_terms(
    steps: Sequence[Apply], gradients: Sequence[Value], stage_of: dict[Apply, int]
) -> tuple[list[dict[int, Value]], list[Apply]]:
    """Each gradient as a term for each stage, and the steps that make those. It adds the new ones to `stage_of`.

    The sums and copies that lead up to a gradient are linear, so each stage can apply them to its own term.
    """
    written, linear, reached = {memory for step in steps for memory in step.written}, set(), set(gradients)
    made = {value for step in steps for value in step.makes}
    for step in reversed(steps):
        is_sum = step.op is aten.add.Tensor and len(step.reads) == 2 and not step.call.kwargs
        is_sum = is_sum and len({(v.meta.shape, v.meta.dtype) for v in step.reads}) == 1
        is_plain = made.issuperset(step.reads) and written.isdisjoint(v.memory for v in step.reads + step.makes)
        if step.result in reached and (is_sum or is_copy(step)) and is_plain:
            linear.add(step)
            reached.update(step.reads)
    terms: dict[Value, dict[int, Value]] = {}
    body = []
    for step in steps:
        body.append(step)
        parts = [terms[value] for value in step.reads] if step in linear else []
        stages = sorted({stage for part in parts for stage in part})
        if stages in ([], [stage_of[step]]):
            terms |= {value: {stage_of[step]: value} for value in step.makes}
            continue
        result = terms[step.makes[0]] = {}
        for stage in stages:
            reads = tuple(part[stage] for part in parts if stage in part)
            if len(reads) == len(step.reads):
                value = Value(step.makes[0].meta, step.makes[0].base and reads[0])
                body.append(attrs.evolve(step, reads=reads, makes=(value,), differentiates=()))
                stage_of[body[-1]], reads = stage, (value,)
            result[stage] = reads[0]
    first = stage_of[steps[0]] if steps else 0
    return [terms.get(gradient, {first: gradient}) for gradient in gradients], body


class _Flow:
    """Follows the steps in order, and notes what each stage must be sent. Any stage can make what is `local`."""

    def __init__(self, local: Collection[Value], state: Collection[Value]) -> None:
        self.local, self.state = local, state
        self.crossing: dict[Link, dict[Value, None]] = collections.defaultdict(dict)
        self._made: dict[Value, tuple[int, int]] = {}  # on which stage, and when
        self._writes: dict[Value, tuple[int, int, Value]] = {}  # by memory, the same of its last write, and its target
        self._clock = itertools.count()

    def run(self, step: Apply, stage: int) -> None:
        now = next(self._clock)
        for value in step.reads:
            if (source := self.source_of(value, stage, step)) != stage:
                self.crossing[source, stage][value] = None
        for target in (step.reads[i] for i in step.writes):
            if target.memory in self.state and self._made[target.memory][0] != stage:
                raise _shared_write(step)
            self._writes[target.memory] = stage, now, target
        self._made |= dict.fromkeys(step.makes, (stage, now))

    def source_of(self, value: Value, reader: int, step: Apply | None = None) -> int:
        """The stage that has the value as it is now. An input that is written to belongs to its first reader."""
        if value in self.local:
            return reader
        stage, made_at = self._made.setdefault(value, (reader, -1))
        writer, written_at, target = self._writes.get(value.memory, (stage, -1, value))
        if written_at <= made_at:
            return stage
        if self._arrival(value, writer) is not self._arrival(target, writer):
            raise _shared_write(step)
        return writer

    def _arrival(self, value: Value, stage: int) -> Value:
        """The value through which `stage` got this one's memory."""
        while value.base is not None and self._made[value][0] == stage:
            value = value.base
        return value


def _shared_write(step: Apply | None) -> ShardingError:
    return ShardingError(
        f"two stages share a tensor that one of them changes in place{f', at {step.scope.line}' if step else ''}.\n"
        "  Keep its uses on one stage with stages=, or compute a new tensor instead."
    )


def _check_draws(steps: Sequence[Apply], stage_of: Mapping[Apply, int]) -> None:
    drawn_on: dict[int, int] = {}
    for step in steps:
        if any(drawn_on.setdefault(key, stage_of[step]) != stage_of[step] for key in step.keys):
            raise ShardingError(
                f"a checkpointed function spans two stages, and draws random numbers at {step.scope.line}.\n"
                "  Checkpoint smaller parts, or start the stages between the checkpointed ones with stages=."
            )


def _stage(
    trace: Trace,
    stage: int,
    steps: Sequence[Apply],
    crossing: Mapping[Link, Collection[Value]],
    results: Sequence[Value],
    terms: Mapping[Value, Value],
) -> Stage:
    def crossing_values(end: int, onward: bool) -> list[Value]:
        links = [link for link in sorted(crossing) if link[end] == stage and (link[0] < link[1]) == onward]
        return list(dict.fromkeys(value for link in links for value in crossing[link]))

    received, sent = crossing_values(1, True), crossing_values(0, True)
    received_back, sent_back = crossing_values(1, False), crossing_values(0, False)
    names = {value: Value(dense(value)) for value in received + received_back}
    body = [renamed(step, names) for step in steps]
    read = {value for step in steps for value in step.reads} | {*results, *terms.values()}
    given = [value for value in trace.forward.inputs if value in read and value not in names]
    seeds = [value for value in trace.backward.inputs if value in read or ((terms or sent_back) and not received_back)]

    def own(values: Sequence[Value]) -> list[Value]:
        return [names.get(value, value) for value in values]

    tangents, unread = received_back + seeds, [value for value in terms if value not in given]
    arriving = [Value(value.meta) for value in own(tangents)]
    leaving = [Value(dense(value)) for value in sent_back]
    inputs = own(given + received) + arriving + leaving + [Value(value.meta, name=value.name) for value in unread]
    places = {value: i for i, value in enumerate(given)}
    places |= {value: len(inputs) - len(unread) + i for i, value in enumerate(unread)}
    sent_at = {inputs.index(placeholder): value for placeholder, value in zip(leaving, sent_back, strict=True)}
    outputs = list(dict.fromkeys([*sent, *results]))
    forward = Program(tuple(inputs), tuple(s for s in body if not s.backward), tuple(own(outputs) + arriving))
    gradients = own([*sent_back, *terms.values()])
    backward = Program(tuple(own(tangents)), tuple(s for s in body if s.backward), tuple(gradients))
    differentiable = range(len(outputs), len(forward.outputs))
    written = forward.written() | backward.written()
    return Stage(
        with_programs(trace, forward, backward, differentiable, [*sent_at, *(places[value] for value in terms)]),
        inputs=(*given, *received, *[None] * (len(inputs) - len(given) - len(received))),
        outputs=(*outputs, *[None] * len(arriving)),
        tangents=tuple(tangents),
        sent_back=sent_at,
        terms={places[value]: value for value in terms},
        written=tuple(value for value in given if value in written),
    )
