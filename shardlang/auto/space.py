"""What the search may choose from, and what it has learnt of a step's ops. All its integer programs share this."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import attrs
from torch import fx

from shardlang.auto.naming import neutral_name, node_names, starred
from shardlang.auto.segments import Home, Segment, Segments, Use
from shardlang.auto.step import TracedStep, streaming_seconds
from shardlang.core.layout import Layout
from shardlang.graph.trial import Outcome, trial
from shardlang.jit.simplify import zeros
from shardlang.jit.traces import filled, operands_of, other_arguments
from shardlang.plans.planner import plan
from shardlang.rules.binding import Binding
from shardlang.rules.call import Call
from shardlang.rules.schemas import is_view
from shardlang.rules.traits import Phase
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor.decide import binding_of
from shardlang.tensor.local_shards import TensorMeta, meta_of

_FEW_OPS = 150  # in so small a graph, each layer may as well choose for itself


@attrs.frozen(eq=False)
class Kind:
    """What the calls of one op with the same arguments and shapes have in common."""

    call: Call
    binding: Binding | None
    phase: Phase
    backward: bool
    is_view: bool


class Freedom(NamedTuple):
    """Whether an op is a variable of the search. If not, it follows the layout of its operand `lead`."""

    chooses: bool
    lead: int


class Space:
    def __init__(self, step: TracedStep, pinned: Mapping[fx.Node, Layout]) -> None:
        self.step, self.pinned, traced = step, pinned, step.trace
        self.differentiated = min(traced.tangents, default=None)  # the output from which backward starts
        self.zero = zeros(traced, traced.tangents.keys() - {self.differentiated})
        self.nodes = [n for n in traced.graph.nodes if n.op == "call_function" and n not in self.zero]
        self.operands = {node: operands_of(node) for node in self.nodes}
        names = node_names(traced) | {node: node.meta["name"] for node in traced.inputs}
        self._classes = {node: starred(name) for node, name in names.items()} if len(names) > _FEW_OPS else names
        self._kinds: dict[Hashable, Kind] = {}
        self._trials: dict[Hashable, Outcome] = {}
        self._moves: dict[Hashable, float] = {}
        self.kinds = {n: self._kind(n) for n in self.nodes if n in self._classes and _is_sharded(n)}
        self._segments = self._find_segments()
        # The first `Problem` fills these in. Later ones then have the same variables, and count the same tensors.
        self.freedoms: dict[fx.Node, Freedom] = {}
        self.saved: list[fx.Node] | None = None

    def name(self, node: Any) -> Hashable:
        """The same for the tensors at one place in repeated blocks."""
        if node.target is operator.getitem:
            return self.name(node.args[0]), node.args[1]
        return self._classes.get(node, node), getattr(node.meta.get("like"), "shape", None)

    def homes_of_input(self, node: fx.Node) -> list[Home]:
        return [
            (dim, segment)
            for dim, size in enumerate(node.meta["like"].shape)
            for segment in sorted(self._segments.of_dimension(self.name(node), dim) | {Segment(1, size, 1)})
        ]

    def homes_of_op(self, node: fx.Node) -> list[Home]:
        use = self._use(node)
        binding, segments = use.binding, self._segments.of_indices(use)
        return [
            (i, segment) for i in binding.free for segment in sorted(segments[i]) or [Segment(1, binding.sizes[i], 1)]
        ]

    def trial(self, kind: Kind, layouts: tuple[Layout, ...], wants: tuple[Layout, ...] = ()) -> Outcome:
        if (key := (kind, layouts, wants)) not in self._trials:
            self._trials[key] = trial(kind.call, layouts, wants, kind.phase)
        return self._trials[key]

    def move_seconds(self, have: Layout, need: Layout, streaming: bool) -> float:
        if have is need:
            return 0.0
        if (key := (have, need, streaming)) not in self._moves:
            route = plan(have, need)
            self._moves[key] = streaming_seconds(route) if streaming else route.seconds
        return self._moves[key]

    def _kind(self, node: fx.Node) -> Kind:
        def meta(source: fx.Node) -> TensorMeta:
            like = source.meta["like"]
            return meta_of(Layout.whole(like.shape, self.step.mesh, like.dtype), like.stride, like.device, NO_DATA)

        phase, backward = node.meta["phase"], node.meta["backward"]
        key = (node.target, other_arguments(node), phase, backward, *map(meta, self.operands[node]))
        if key not in self._kinds:
            call = Call(node.target, filled(node.args, meta), filled(node.kwargs, meta))
            self._kinds[key] = Kind(call, binding_of(call), phase, backward, is_view(node.target))
        return self._kinds[key]

    def _use(self, node: fx.Node) -> Use:
        binding = self.kinds[node].binding
        seeds = neutral_name(node.target) in ("attention", "_softmax", "_safe_softmax")
        assert binding is not None
        return Use(binding, tuple(map(self.name, operands_of(node) + node.meta["results"])), seeds)

    def _find_segments(self) -> Segments:
        uses = dict.fromkeys(self._use(node) for node, kind in self.kinds.items() if kind.binding)
        return Segments(uses, [(self.name(node), node.meta["like"].shape) for node in self.step.inputs.values()])


def _is_sharded(node: fx.Node) -> bool:
    results = node.meta["results"]
    return (
        bool(results)
        and all(isinstance(result.meta["like"], TensorMeta) for result in results)
        and bool(node.all_input_nodes)
    )
