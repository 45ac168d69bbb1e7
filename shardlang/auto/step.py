"""A module's step, traced once on replicated tensors without data, and priced under any layouts."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.graph.memory import MemoryUse, added, memory_over_step
from shardlang.graph.nodes import Graph, Node, relinked
from shardlang.graph.program import Apply, Compute, Value
from shardlang.graph.timeline import timeline
from shardlang.jit import trees
from shardlang.jit.lowering import Constraints, Lowered
from shardlang.jit.planner import Planner
from shardlang.jit.simplify import simplify
from shardlang.jit.traces import Trace
from shardlang.jit.tracing import trace
from shardlang.nn.experts import experts_taken_over
from shardlang.nn.modules import Axes, first_matches, traits_of
from shardlang.nn.precision import computing_in
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan
from shardlang.rules.costs import Hardware
from shardlang.rules.strategy import Strategy
from shardlang.rules.traits import FULL_PRECISION, Precision
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor.abstract import AbstractValue
from shardlang.tensor.gradients import split_layout
from shardlang.tensor.local_shards import TensorMeta, meta_of
from shardlang.tensor.sharded import ShardedTensor


@attrs.frozen
class Estimate:
    """What one step costs the busiest rank."""

    seconds: float  # with communication behind compute, where the programs let it be
    compute_seconds: float
    peak: int
    state: int  # the parameters, buffers, gradients and optimizer state
    received: tuple[int, ...]

    @property
    def exposed_seconds(self) -> float:
        """The time that it waits for communication."""
        return max(self.seconds - self.compute_seconds, 0.0)


class TracedStep:
    """Forward, and in training the backward pass from the first differentiable output, and the optimizer."""

    optimizer_axes: tuple[int, ...] = ()  # those of `shard_optimizer`

    def __init__(
        self,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        mesh: Mesh,
        training: bool,
        hardware: Hardware,
        precision: Precision = FULL_PRECISION,
        place: Callable[[torch.Tensor, TensorMeta], TensorMeta] = lambda tensor, replicated: replicated,
    ) -> None:
        if not isinstance(module, nn.Module) or not isinstance(mesh, Mesh):
            raise TypeError("pass a module, a tuple of example inputs and a Mesh")
        args, kwargs = as_arguments(args), dict(kwargs or {})
        self.module, self.mesh, self.training, self.hardware = module, mesh, training, hardware
        self._arguments, self.precision = (args, kwargs), precision
        devices = [t.device for t in module.parameters()] + [t.device for t in trees.flatten((args, kwargs))[0]]
        abstract = any(device.type == "meta" for device in devices)

        def replicated(tensor: torch.Tensor) -> TensorMeta:
            device = torch.device("cpu") if abstract else tensor.device
            whole = Layout.whole(tensor.shape, mesh, tensor.dtype)
            return place(tensor, meta_of(whole, tensor.stride(), device, NO_DATA))

        fused = _FusedOps() if abstract else contextlib.nullcontext()
        with (
            torch.set_grad_enabled(training),
            experts_taken_over(module),
            computing_in(module, precision.compute_dtype),
            fused,
        ):
            self.trace = simplify(trace(module, args, kwargs, replicated))
        given = named_inputs(args, kwargs)
        places = {key: i for i, key in enumerate(dict.fromkeys(map(id, given.values())))}
        self.inputs = {name: self.trace.forward.inputs[places[id(tensor)]] for name, tensor in given.items()}
        self.given = {name: tensor.spec for name, tensor in given.items() if isinstance(tensor, ShardedTensor)}
        owned = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
        self.owned = {n.name: n for n in self.trace.forward.inputs[len(places) :] if n.name in owned}
        self.outputs = output_places(self.trace)
        self.trained = {self.trace.forward.inputs[i] for i in self.trace.grads} & set(self.owned.values())

    def of_module(self, module: nn.Module) -> TracedStep:
        """The step of another module, on the same inputs."""
        return TracedStep(module, *self._arguments, self.mesh, self.training, self.hardware, self.precision)

    def layouts(self, specs: Mapping[str, Any], inputs: Mapping[Any, Any]) -> dict[Value, Layout]:
        """The layouts of the parameters, buffers and inputs that these name."""
        named = [(name, self.owned[name], spec) for name, spec in first_matches(self.module, specs).items()]
        named += [
            (name, self.inputs[name], spec) for name, spec in checked(self.given | dict(inputs), self.inputs, "input")
        ]
        return {value: bound(name, value, spec, self.mesh) for name, value, spec in named}

    def state_bytes(self, value: Value, layout: Layout) -> int:
        return self.state_of(value, layout).total

    def state_of(self, value: Value, layout: Layout) -> MemoryUse:
        """What one of the trace's inputs takes during the optimizer's step."""
        if value in self.trained:
            updated = self._slice_of(layout).nbytes
            return MemoryUse(layout.nbytes, updated, round(updated * self.hardware.optimizer_states))
        return MemoryUse(activations=layout.nbytes) if value in self.inputs.values() else MemoryUse(layout.nbytes)

    def _slice_of(self, layout: Layout) -> Layout:
        """The layout of a trained parameter's gradient and optimizer state."""
        return split_layout(layout, self.optimizer_axes)

    def using_only_the_loss(self, constraints: Constraints) -> Constraints:
        """If backward starts from a single number, the other results that are not pinned count as unused."""
        outputs, loss = self.trace.forward.outputs, min(self.trace.differentiable, default=0)
        if not outputs or outputs[loss].meta.shape:
            return constraints
        return attrs.evolve(constraints, unused=frozenset(range(len(outputs))) - {loss, *constraints.outputs})

    def plan(
        self, layouts: Mapping[Value, Layout], constraints: Constraints, fully_sharded: Axes | None = None
    ) -> Planner:
        """Exactly the programs that `jit` runs."""
        constraints = attrs.evolve(constraints, hardware=self.hardware)
        traced = attrs.evolve(self.trace, optimizer_axes=dict.fromkeys(self.trained, self.optimizer_axes))
        return Planner(traced, self._metas(layouts, fully_sharded), constraints)

    def estimate(self, layouts: Mapping[Value, Layout], stages: list[Lowered]) -> tuple[Estimate, Graph]:
        results, graph = stages[0].program.outputs[: len(self.trace.forward.outputs)], self._graph(stages)
        state = {v: layouts.get(v) or v.meta.layout for v in self.trace.forward.inputs if v.is_sharded}
        updating = self.hardware.update_seconds(sum(self._slice_of(state[value]).nbytes for value in self.trained))
        held = added(self.state_of(value, layout) for value, layout in state.items())
        finishing = [plan(v.meta.layout, v.meta.layout.reduced()) for v in results if v.is_sharded]
        for name, value in self.owned.items():
            if value in self.trained and (route := plan(self._slice_of(state[value]), state[value])).communicates:
                node = Node(len(graph.nodes), "gather_parameters", name.rpartition(".")[0], "", True, params=(name,))
                node.plans, node.inputs, node.strategy = [route], (route.src,), Strategy((route,), (route.dst,))
                graph.nodes.append(node)
                finishing.append(route)
        programs = [stage.as_priced() for stage in stages]
        graph.timeline = timeline(programs, self.hardware, finishing, updating)
        graph.memory = [*memory_over_step(programs, len(results), held._replace(gradients=0)), held]
        compute = sum(node.compute_seconds for node in graph.nodes) + updating
        peak, received = max(use.total for use in graph.memory), graph.received or (0,) * self.mesh.size
        return Estimate(compute + graph.timeline.exposed_seconds, compute, peak, held.total, received), graph

    def _metas(self, layouts: Mapping[Value, Layout], fully_sharded: Axes | None) -> list[AbstractValue]:
        """The trace's inputs, as `shard_module` and `shard` would make them."""
        metas = {v: v.meta.with_layout(layouts[v]) if v in layouts else v.meta for v in self.trace.forward.inputs}
        owned = {name: metas[value].layout for name, value in self.owned.items()}
        for name, traits in traits_of(self.module, owned, self.mesh, fully_sharded, self.precision).items():
            metas[self.owned[name]] = metas[self.owned[name]].with_traits(traits)
        return list(metas.values())

    def _graph(self, stages: list[Lowered]) -> Graph:
        copies = {node: copy for stage in stages for node, copy in stage.recorded().items()}
        for step in (step for stage in stages for step in stage.program.body):
            if isinstance(step, Compute) and step.node is not None:
                copies[step.node].compute_seconds += self.hardware.seconds(step.work())
        for index, route in stages[-1].reductions.items():
            if route.communicates:
                name = self.trace.forward.inputs[index].name
                node = Node(0, "reduce_gradients", name.rpartition(".")[0], "", True, params=(name,), plans=[route])
                copies[node] = attrs.evolve(node, inputs=(route.src,), strategy=Strategy((route,), (route.dst,)))
        return Graph(relinked(copies))


def streaming_seconds(route: Plan) -> float:
    """A plan's time when it shares a bucket, and so a latency, with many others."""
    links = route.dst.mesh.links
    return sum(s.busiest / min(links[a].bandwidth for a in s.axes) for s in route.steps if s.communicates)


def as_arguments(args: Any) -> tuple:
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def named_inputs(args: tuple, kwargs: dict) -> dict[str, torch.Tensor]:
    """Each tensor argument, by its position or its keyword."""
    tensors, skeleton = trees.flatten((args, kwargs))
    return dict(zip((path.partition(".")[2] for path in trees.paths(skeleton)), tensors, strict=True))


def output_places(traced: Trace) -> dict[str, int]:
    """Each result's place among the trace's outputs, by its position or its key."""
    rows = zip(trees.paths(traced.skeleton), traced.places, strict=True)
    outputs = range(len(traced.forward.inputs), len(traced.forward.inputs) + len(traced.forward.outputs))
    return {path[2:] or "0": place - outputs[0] for path, place in rows if path[0] == "0" and place in outputs}


def checked(specs: Mapping[Any, Any], known: Mapping[str, Any], what: str) -> list[tuple[str, Any]]:
    for name in map(str, specs):
        if name not in known:
            raise ShardingError(f'there is no {what} "{name}": name one of {", ".join(list(known)[:12]) or "none"}')
    return [(str(name), spec) for name, spec in specs.items()]


def bound(name: str, value: Value, spec: Spec | str, mesh: Mesh) -> Layout:
    try:
        return Layout(value.meta.shape, spec, mesh, value.meta.dtype)
    except ShardingError as error:
        raise ShardingError(f"{name}: {error}") from None


class _FusedOps(TorchFunctionMode):
    """A model on the meta device is meant for a GPU, where attention and dropout are single, fused ops."""

    def __torch_function__(self, fn: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if fn is nn.functional.scaled_dot_product_attention:
            args, kwargs = args[:4], dict(zip(["is_causal"], args[5:], strict=False)) | kwargs | {"dropout_p": 0.0}
        if fn is nn.functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return fn(*args, **kwargs)


def neutral_name(op: Any) -> str:
    """An op's name on any device: `attention` for all its kernels, and no overload."""
    name = str(op).removeprefix("aten.")
    if "_attention" in name:
        return "attention_backward" if "backward" in name else "attention"
    return name.partition(".")[0].replace("cudnn_", "native_") if str(op).startswith("aten.") else name


def node_names(traced: Trace) -> dict[Apply, str]:
    """Such as `layers.0.mlp.up backward mm#1`: the module, the pass, the op, and which such op it is there."""
    counts: collections.Counter[str] = collections.Counter()
    names = {}
    for step in traced.joint.body:
        name = f"{step.scope.module or '.'} {'backward ' if step.backward else ''}{neutral_name(step.op)}"
        names[step] = f"{name}#{counts[name]}"
        counts[name] += 1
    return names


def starred(name: str) -> str:
    """`name`, with `*` for the first number in its path, which counts the repeated blocks."""
    return re.sub(r"(?<![^.])[0-9]+(?=[. ])", "*", name, count=1)


def folded(values: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """`values`, with one pattern for each set of numbered `names` that all have the same value."""
    families = collections.defaultdict(set)
    for name in names:
        families[starred(name)].add(values.get(name))
    return {starred(name) if len(families[starred(name)]) == 1 else name: value for name, value in values.items()}
