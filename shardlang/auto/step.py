"""A module's step, traced once on replicated tensors without data, and priced under any layouts."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.graph.nodes import Graph, Node, relinked
from shardlang.jit import trees
from shardlang.jit.blanks import AbstractValue
from shardlang.jit.lookahead import plan_backward, plan_forward, usual_tangent
from shardlang.jit.lowering import Lowered
from shardlang.jit.memory import activation_bytes, staging_bytes
from shardlang.jit.passes import overlap
from shardlang.jit.policies import Policy
from shardlang.jit.program import Compute
from shardlang.jit.running import recorded
from shardlang.jit.simplify import simplify
from shardlang.jit.traces import Trace
from shardlang.jit.tracing import trace
from shardlang.nn.modules import Axes, first_matches, traits_of
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan
from shardlang.rules.costs import Hardware
from shardlang.rules.strategy import Strategy
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor.local_shards import TensorMeta, meta_of
from shardlang.tensor.sharded import ShardedTensor


@attrs.frozen
class Estimate:
    """What one step costs the busiest rank. Communication is not taken to overlap with compute."""

    seconds: float
    compute_seconds: float
    peak: int
    state: int  # of the peak, the parameters, buffers, gradients and optimizer state
    received: tuple[int, ...]


class TracedStep:
    """Forward, and in training the backward pass from the first differentiable output, and the optimizer."""

    def __init__(
        self, module: nn.Module, args: Any, kwargs: Any, mesh: Mesh, training: bool, hardware: Hardware
    ) -> None:
        if not isinstance(module, nn.Module) or not isinstance(mesh, Mesh):
            raise TypeError("pass a module, a tuple of example inputs and a Mesh")
        args, kwargs = as_arguments(args), dict(kwargs or {})
        self.module, self.mesh, self.training, self.hardware = module, mesh, training, hardware
        self._arguments = args, kwargs
        devices = [t.device for t in module.parameters()] + [t.device for t in trees.flatten((args, kwargs))[0]]
        abstract = any(device.type == "meta" for device in devices)

        def replicated(tensor: torch.Tensor) -> TensorMeta:
            device = torch.device("cpu") if abstract else tensor.device
            return meta_of(Layout.whole(tensor.shape, mesh, tensor.dtype), tensor.stride(), device, NO_DATA)

        with torch.set_grad_enabled(training), _FusedOps() if abstract else contextlib.nullcontext():
            self.trace: Trace = trace(module, args, kwargs, replicated)
        simplify(self.trace)
        given = named_inputs(args, kwargs)
        places = {key: i for i, key in enumerate(dict.fromkeys(map(id, given.values())))}
        self.inputs = {name: self.trace.inputs[places[id(tensor)]] for name, tensor in given.items()}
        self.given = {name: tensor.spec for name, tensor in given.items() if isinstance(tensor, ShardedTensor)}
        owned = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
        self.owned = {n.meta["name"]: n for n in self.trace.inputs[len(places) :] if n.meta["name"] in owned}
        self.outputs = output_places(self.trace)
        self.trained = {self.trace.inputs[i] for i in self.trace.grads} & set(self.owned.values())

    def of_module(self, module: nn.Module) -> TracedStep:
        """The step of another module, on the same inputs."""
        return TracedStep(module, *self._arguments, self.mesh, self.training, self.hardware)

    def layouts(self, specs: Mapping[str, Any], inputs: Mapping[Any, Any]) -> dict[fx.Node, Layout]:
        """The layouts of the parameters, buffers and inputs that these name."""
        named = [(name, self.owned[name], spec) for name, spec in first_matches(self.module, specs).items()]
        named += [
            (name, self.inputs[name], spec) for name, spec in checked(self.given | dict(inputs), self.inputs, "input")
        ]
        return {node: bound(name, node, spec, self.mesh) for name, node, spec in named}

    def state_bytes(self, node: fx.Node, layout: Layout) -> int:
        return round(layout.nbytes * (2 + self.hardware.optimizer_states if node in self.trained else 1))

    def price(
        self, layouts: Mapping[fx.Node, Layout], policy: Policy | None, fully_sharded: Axes | None = None
    ) -> tuple[Estimate, Graph]:
        """The cost of exactly the programs that `jit` runs."""
        return self.estimate(layouts, self.lower(layouts, policy, fully_sharded))

    def lower(
        self, layouts: Mapping[fx.Node, Layout], policy: Policy | None, fully_sharded: Axes | None = None
    ) -> list[Lowered]:
        """The forward program, and in training the backward one."""
        forward = plan_forward(self.trace, self._likes(layouts, fully_sharded), policy)
        if not self.trace.grads:
            return [forward]
        return [forward, plan_backward(self.trace, forward, usual_tangent(self.trace, forward), policy)]

    def estimate(self, layouts: Mapping[fx.Node, Layout], stages: list[Lowered]) -> tuple[Estimate, Graph]:
        results, graph = stages[0].program.outputs[: len(self.trace.outputs)], self._graph(stages)
        sharded = [node for node in self.trace.inputs if isinstance(node.meta["like"], TensorMeta)]
        state = {node: layouts.get(node) or node.meta["like"].layout for node in sharded}
        compute = sum(node.compute_seconds for node in graph.nodes)
        compute += self.hardware.update_seconds(sum(state[node].nbytes for node in self.trained))
        finishing = [plan(v.like.layout, v.like.layout.reduced()) for v in results if isinstance(v.like, TensorMeta)]
        seconds = sum(t.plan.seconds for stage in stages for t in stage.program.transfers())
        seconds += sum(map(streaming_seconds, [*stages[-1].owed.values(), *finishing]))
        state_bytes = sum(self.state_bytes(node, layout) for node, layout in state.items())
        activations = activation_bytes([overlap(stage.program) for stage in stages], len(results))
        peak = state_bytes + max(
            activations, staging_bytes([r.src.nbytes for r in stages[-1].owed.values() if r.communicates])
        )
        received = graph.received or (0,) * self.mesh.size
        return Estimate(seconds + compute, compute, peak, state_bytes, received), graph

    def _likes(self, layouts: Mapping[fx.Node, Layout], fully_sharded: Axes | None) -> list[AbstractValue]:
        """The trace's inputs, as `shard_module` and `shard` would make them."""
        likes = {
            n: n.meta["like"].with_layout(layouts[n]) if n in layouts else n.meta["like"] for n in self.trace.inputs
        }
        owned = {name: likes[node].layout for name, node in self.owned.items()}
        for name, traits in traits_of(self.module, owned, self.mesh, fully_sharded).items():
            likes[self.owned[name]] = likes[self.owned[name]].with_traits(traits)
        return list(likes.values())

    def _graph(self, stages: list[Lowered]) -> Graph:
        for step in (step for stage in stages for step in stage.program.body):
            if isinstance(step, Compute) and step.node is not None:
                step.node.compute_seconds += self.hardware.seconds(step.work())
        nodes = [node for stage in stages for node in recorded(stage)]
        for index, route in stages[-1].owed.items():
            if route.communicates:
                name = self.trace.inputs[index].meta["name"]
                node = Node(0, "reduce_gradients", name.rpartition(".")[0], "", True, params=(name,), plans=[route])
                nodes.append(attrs.evolve(node, inputs=(route.src,), strategy=Strategy((route,), (route.dst,))))
        return Graph(relinked({node: attrs.evolve(node) for node in nodes}))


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
    count = len(traced.inputs)
    return {path[2:] or "0": place - count for path, place in rows if path[0] == "0" and place >= count}


def checked(specs: Mapping[Any, Any], known: Mapping[str, Any], what: str) -> list[tuple[str, Any]]:
    for name in map(str, specs):
        if name not in known:
            raise ShardingError(f'there is no {what} "{name}": name one of {", ".join(list(known)[:12]) or "none"}')
    return [(str(name), spec) for name, spec in specs.items()]


def bound(name: str, node: fx.Node, spec: Spec | str, mesh: Mesh) -> Layout:
    try:
        return Layout(node.meta["like"].shape, spec, mesh, node.meta["like"].dtype)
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
