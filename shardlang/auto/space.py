"""What the search may choose from, and what it has learnt of a step's ops. All its integer programs share this."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import attrs

from shardlang.auto.segments import Home, Segment, Segments, Together, Use
from shardlang.auto.step import TracedStep, neutral_name, node_names, starred, streaming_seconds
from shardlang.core.layout import Layout
from shardlang.graph.evaluator import Evaluator, OpLayouts, in_layout
from shardlang.graph.program import Apply, Value
from shardlang.jit.simplify import makes_only_zeros, zeros
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan
from shardlang.rules.binding import Binding
from shardlang.rules.call import Call
from shardlang.rules.costs import Work
from shardlang.rules.strategy import Strategy
from shardlang.runtime.transport import NO_DATA
from shardlang.spmd.running import Job
from shardlang.tensor.actions import JointCall
from shardlang.tensor.decide import binding_of
from shardlang.tensor.local_shards import meta_of

_FEW_OPS = 150  # in so small a graph, each layer may as well choose for itself


@attrs.frozen(eq=False)
class Kind:
    """What the calls of one op with the same arguments and shapes have in common."""

    example: Apply
    call: Call  # on replicated operands
    binding: Binding | None


class Outcome(NamedTuple):
    """What an op does with operands in given layouts."""

    results: tuple[Layout, ...]
    plans: list[Plan]  # those that communicate
    work: list[Work]
    strategy: Strategy | None
    joint: JointCall | None  # if it is a per-shard op


class Freedom(NamedTuple):
    """Whether an op is a variable of the search. If not, it follows the layout of its operand `lead`."""

    chooses: bool
    lead: int


class Space:
    def __init__(self, step: TracedStep, pinned: Mapping[Value, Layout], outputs: Mapping[int, Layout]) -> None:
        self.step, self.pinned, self.outputs, traced = step, pinned, outputs, step.trace
        self.differentiated = min(traced.differentiable, default=None)  # the output from which backward starts
        self.zero = zeros(traced, set(traced.differentiable) - {self.differentiated})
        self.ops: list[Apply] = [op for op in traced.joint.body if not makes_only_zeros(op, self.zero)]
        names: dict[Any, str] = {value: value.name for value in traced.forward.inputs}
        names.update(node_names(traced))
        self._classes = {item: starred(name) for item, name in names.items()} if len(names) > _FEW_OPS else names
        self._kinds: dict[Hashable, Kind] = {}
        self._outcomes: dict[Hashable, Outcome] = {}
        self._moves: dict[Hashable, float] = {}
        self.kinds = {op: self._kind(op) for op in self.ops if _is_sharded(op)}
        self._segments = self._find_segments()
        # The first `Problem` fills these in. Later ones then have the same variables, and count the same tensors.
        self.freedoms: dict[Apply, Freedom] = {}
        self.saved: list[Value] | None = None
        self.saved_share = 1.0  # of those tensors' bytes, what is taken not to be recomputed

    def saving(self, share: float) -> Space:
        """The same with another `saved_share`. Both keep what either learns of the ops."""
        other = copy.copy(self)
        other.saved_share = share
        return other

    def name(self, value: Value) -> Hashable:
        """The same for the tensors at one place in repeated blocks."""
        maker = self.step.trace.joint.makers.get(value)
        if maker is None:
            return self._classes.get(value, value), value.meta.shape
        return self._classes[maker], maker.makes.index(value), value.meta.shape

    def homes_of_input(self, value: Value) -> list[Home]:
        return [
            (dim, segment)
            for dim, size in enumerate(value.meta.shape)
            for segment in sorted(self._segments.of_dimension(self.name(value), dim) | {Segment(1, size, 1)})
        ]

    def homes_of_op(self, op: Apply) -> list[Home]:
        use = self._use(op)
        binding, found = use.binding, self._segments.of_indices(use)
        segments = {i: sorted(found[i]) or [Segment(1, binding.sizes[i], 1)] for i in binding.free}
        homes: list[Home] = [(i, segment) for i in binding.free for segment in segments[i]]
        exchanged = binding.rule.exchanged
        if exchanged and set(exchanged) <= set(binding.free):
            together = itertools.product(*([(i, segment) for segment in segments[i]] for i in exchanged))
            homes += [(Together(both), both[0][1]) for both in together]
        return homes

    def outcome(self, kind: Kind, layouts: tuple[Layout, ...], wants: tuple[Layout, ...] = ()) -> Outcome:
        key = (kind, layouts, wants)
        if key not in self._outcomes:
            evaluator, operands = Evaluator(), list(map(in_layout, kind.example.reads, layouts))
            with evaluator.running():
                made = evaluator.run(kind.example, OpLayouts(outputs=wants), operands)
            results = tuple(tensor.sharding for tensor in made)
            self._outcomes[key] = Outcome(results, evaluator.plans, evaluator.work, evaluator.strategy, evaluator.joint)
        return self._outcomes[key]

    def move_seconds(self, have: Layout, need: Layout, streaming: bool) -> float:
        if have is need:
            return 0.0
        if (key := (have, need, streaming)) not in self._moves:
            route = plan(have, need)
            self._moves[key] = streaming_seconds(route) if streaming else route.seconds
        return self._moves[key]

    def _kind(self, op: Apply) -> Kind:
        metas = []
        for meta in (value.meta for value in op.reads):
            metas.append(
                meta_of(Layout.whole(meta.shape, self.step.mesh, meta.dtype), meta.stride, meta.device, NO_DATA)
            )
        job = job_of(op)
        # Per-shard calls that share their runs without data do the same work, though each has a job of its own.
        others = (id(job.work.body.traces), job.needs) if job else op.other_arguments
        key = (op.op, others, op.phase, op.backward, *metas)
        if key not in self._kinds:
            call = Call(op.op, *op.arguments(metas))
            self._kinds[key] = Kind(op, call, binding_of(call))
        return self._kinds[key]

    def _use(self, op: Apply) -> Use:
        binding = self.kinds[op].binding
        seeds = neutral_name(op.op) in ("attention", "_softmax", "_safe_softmax")
        assert binding is not None
        seeds = seeds or bool(binding.rule.exchanged)
        return Use(binding, tuple(map(self.name, op.reads + op.makes)), seeds)

    def _find_segments(self) -> Segments:
        uses = dict.fromkeys(self._use(op) for op, kind in self.kinds.items() if kind.binding)
        return Segments(uses, [(self.name(value), value.meta.shape) for value in self.step.inputs.values()])


def job_of(op: Apply) -> Job | None:
    """What a per-shard op runs; None for any other op."""
    return next((argument for argument in op.call.args[:1] if isinstance(argument, Job)), None)


def _is_sharded(op: Apply) -> bool:
    return bool(op.reads and op.makes) and all(value.is_sharded for value in op.makes)
