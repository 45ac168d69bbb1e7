"""What each part of a module costs a stage: by the cost model on a trace, or else by its weights alone."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.graph.evaluator import Evaluator
from shardlang.graph.program import Apply, Value
from shardlang.jit.traces import Trace
from shardlang.nn.modules import named_tensors
from shardlang.pipelines.layers import TABLES, Cost, parts_of
from shardlang.pipelines.programs import MOVES, computed_from
from shardlang.pipelines.schedules import Schedule
from shardlang.rules.costs import USUAL_HARDWARE
from shardlang.rules.schemas import is_view
from shardlang.rules.table import TABLE
from shardlang.tensor.abstract import abstract_tensor

_ONE_DEVICE = Mesh(1)


class Example(NamedTuple):
    """A trace of one micro-batch."""

    trace: Trace
    owned: Mapping[Value, str]  # the first name of each input that is one of the module's tensors
    bandwidth: float  # between two stages


def weight_costs(parts: Mapping[str, nn.Module]) -> dict[str, Cost]:
    """For one token. A weight is multiplied in forward, for the input's gradient, and for its own. A table is not."""
    costs = {}
    for name, part in parts.items():
        weights = [x for inner in part.modules() if not isinstance(inner, TABLES) for x in inner.parameters(False)]
        flops = sum(2 * x.numel() * (2 + x.requires_grad) for x in weights)
        costs[name] = Cost(flops / USUAL_HARDWARE.flops, _state_bytes(part, {}))
    return costs


def traced_costs(module: nn.Module, example: Example, schedule: Schedule) -> dict[str, Cost]:
    """Those of the module's parts, in the order in which they first run. One that takes too long is opened."""
    times = {step: _seconds(step) for step in example.trace.joint.body}
    share, kept = sum(times.values()) / schedule.stages, sum(schedule.live) / schedule.stages
    large: set[str] = set()
    while True:
        costs = _costs(module, parts_of(module, schedule.stages, large), example, times, kept)
        found = {name for name, cost in costs.items() if cost.seconds > share}
        if found <= large:
            return costs
        large |= found


def _costs(
    module: nn.Module, parts: Mapping[str, nn.Module], example: Example, times: Mapping[Apply, float], kept: float
) -> dict[str, Cost]:
    """A stage keeps the activations of `kept` micro-batches."""
    trace, tensors = example.trace, dict(named_tensors(module))
    part_of = _parts_of_ops(example, parts)
    by_node = {step.autograd_node: part for step, part in part_of.items() if step.autograd_node >= 0}
    saved = {value.memory for step in trace.backward.body for value in step.reads}
    seconds: dict[str, float] = collections.defaultdict(float)
    nbytes: dict[str, float] = collections.defaultdict(float)
    part = next(iter(parts))
    for step in trace.joint.body:
        part = by_node.get(step.autograd_node, part) if step.backward else part_of[step]
        seconds[part] += times[step]
        if not step.backward:
            nbytes[part] += kept * sum(value.nbytes for value in step.makes if value in saved)
    local = {id(tensors[name]): value.nbytes for value, name in example.owned.items()}
    order = list(dict.fromkeys(part_of.values()))
    for before, name in zip([None, *parts], parts, strict=False):  # one that never runs stays where it is declared
        if name not in order:
            order.insert(0 if before is None else order.index(before) + 1, name)
    # A cut's activations and their gradients both cross it. Each of its two stages is charged for one of them.
    cuts = [crossing / example.bandwidth for crossing in _crossing_bytes(trace, part_of, order)]
    return {
        name: Cost(seconds[name], nbytes[name] + _state_bytes(parts[name], local), cuts[i], cuts[i + 1])
        for i, name in enumerate(order)
    }


def _crossing_bytes(trace: Trace, part_of: Mapping[Apply, str], order: Sequence[str]) -> list[int]:
    """The activations that are alive before each part, and after the last."""
    forward, place = trace.forward, {name: i for i, name in enumerate(order)}
    made_again = computed_from(forward, set(forward.inputs) - trace.parameters, trace.parameters)
    changes = [0] * (len(order) + 1)
    for value, maker in forward.makers.items():
        if value not in made_again and value.meta is not None:
            places = [place[part_of[step]] for step in (maker, *forward.readers.get(value, ()))]
            nbytes = math.prod(value.meta.shape) * value.meta.dtype.itemsize
            changes[min(places) + 1] += nbytes
            changes[max(places) + 1] -= nbytes
    return list(itertools.accumulate(changes))


def _parts_of_ops(example: Example, parts: Mapping[str, nn.Module]) -> dict[Apply, str]:
    """An op between two parts goes with the one before it, unless it is the first to read another's weight."""

    def around(path: str) -> str | None:
        while path and path not in parts:
            path = path.rpartition(".")[0]
        return path if path in parts else None

    found: dict[Apply, str] = {}
    seen, waiting, latest = set[str | None]([None]), [], None
    for step in example.trace.forward.body:
        read = [around(example.owned[value]) for value in step.reads if value in example.owned]
        latest = around(step.scope.module) or next((part for part in read if part not in seen), latest)
        seen.add(latest)
        waiting.append(step)
        if latest is not None:
            found |= dict.fromkeys(waiting, latest)
            waiting = []
    return found | dict.fromkeys(waiting, next(iter(parts)))


def _state_bytes(part: nn.Module, local: Mapping[int, int]) -> float:
    """With gradients and the optimizer's state. `local` has, by a tensor's id, the bytes of a rank's shard."""
    tensors: dict[int, torch.Tensor] = {id(tensor): tensor for _, tensor in named_tensors(part)}
    copies = 2 + USUAL_HARDWARE.optimizer_states
    return sum(local.get(key, x.nbytes) * (copies if x.requires_grad else 1) for key, x in tensors.items())


def _seconds(step: Apply) -> float:
    """On one device."""
    values = [value for value in step.reads + step.makes if value.meta is not None]
    if is_view(step.op) or step.op in MOVES or not values:
        return 0.0
    if isinstance(step.op, _torch.OpOverload):
        layouts = [Layout.whole(value.meta.shape, _ONE_DEVICE, value.meta.dtype) for value in values]
        return USUAL_HARDWARE.seconds(TABLE.lookup(step.op).work(layouts))
    evaluator = Evaluator()  # only running per-shard code, such as the experts', tells its work
    with evaluator.running(plain=True):
        evaluator.run(step, operands=[abstract_tensor(value.meta) for value in step.reads])
    split = [value.meta.layout for value in step.reads if value.is_sharded]
    ranks = split[0].mesh.count(sorted({axis for layout in split for axis in layout.split_axes})) if split else 1
    return ranks * math.fsum(map(USUAL_HARDWARE.seconds, evaluator.work))
