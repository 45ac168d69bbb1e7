"""What shardlang does in a case: eagerly on tensors without data, and under `jit` as `price` plans it."""

import itertools
import math
import weakref
from types import SimpleNamespace
from unittest import mock

import torch

import shardlang as sl
from scoreboard.cases import Costs
from shardlang.tensor.factories import abstract
from shardlang.tensor.local_shards import LocalShards


def eager(case):
    model, mesh = case.build(), case.mesh
    sl.shard_module(_without_data(model, mesh), case.specs(model.config), mesh)
    batch = {key: abstract(sl.Layout(shape, spec, mesh, dtype)) for key, (shape, dtype, spec) in case.batch().items()}
    state = 2 * sum(p.sharding.nbytes for p in model.parameters())
    for _ in range(2):  # the second step prefetches
        model.zero_grad()
        with sl.record() as graph, _Memory(model) as memory:
            with case.precision():
                loss = model(**batch).loss
            loss.backward()
    return _costs(graph, model, state + memory.peak)


def jitted(case):
    model, batch = case.build(), case.batch()
    examples = {key: torch.empty(shape, dtype=dtype, device="meta") for key, (shape, dtype, _) in batch.items()}
    inputs, hardware = {key: spec for key, (_, _, spec) in batch.items()}, sl.Hardware(optimizer_states=0)
    with case.precision():
        found = sl.price(
            _LossOf(model),
            (),
            case.mesh,
            _prefixed(case.specs(model.config)),
            kwargs=examples,
            inputs=inputs,
            hardware=hardware,
        )
    return _costs(found.graph, model, found.peak)


class _LossOf(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **batch):
        return self.model(**batch).loss


def _prefixed(specs):
    return {f"*{pattern.lstrip('*')}": spec for pattern, spec in specs.items()}


def _without_data(model, mesh):
    blanks = {}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for key, old in table.items():
                if old is not None and old not in blanks:
                    new = abstract(sl.Layout(old.shape, "...", mesh, old.dtype))
                    blanks[old] = torch.nn.Parameter(new) if old.requires_grad else new
                table[key] = blanks.get(old)
    return model


def _costs(graph, model, peak):
    assert not [node.op for node in graph.nodes if node.fallback]
    weights = {tuple(sorted(p.shape)) for p in model.parameters()}
    layouts = [route.dst for node in graph.nodes for route in node.plans]
    layouts += [x for node in graph.nodes if node.allocated for x in _made(node)]
    largest = max(x.nbytes for x in layouts if tuple(sorted(x.shape)) not in weights)
    return Costs(max(graph.received), sum(map(_flops, graph.nodes)), largest, peak)


def _made(node):
    placement = node.strategy.placement
    return placement.outputs if placement else node.strategy.results


def _flops(node):
    shapes = [route.dst.local_shape(0) for route in node.strategy.plans]
    if node.op in ("aten.mm.default", "aten.addmm.default", "aten.bmm.default"):
        return 2 * math.prod(shapes[-2]) * shapes[-1][-1]
    if "attention" in node.op:
        backward = "backward" in node.op
        return (10 if backward else 4) * math.prod(shapes[backward]) * shapes[1 + backward][-2]
    if node.op == "aten.convolution.default":
        return 6 * math.prod(node.strategy.results[0].local_shape(0)) * math.prod(shapes[1][1:])  # with its backward
    return 0


class _Memory:
    """The peak of all memory that sharded tensors take in the block, except that of the finished gradients."""

    def __init__(self, model):
        self.model, self.events, self.peak = model, [], 0
        self.by_shards, self.by_memory = {}, weakref.WeakKeyDictionary()

    def __enter__(self):
        made = LocalShards.__init__

        def counted(local, meta, shards, memory=None, *args, **kwargs):
            made(local, meta, shards, memory, *args, **kwargs)
            self._count(local, memory is None)

        self.patch = mock.patch.object(LocalShards, "__init__", counted)
        self.patch.start()
        return self

    def _count(self, local, may_be_new):
        """Tensors share memory if they share a clock or a list of shards."""
        memory = self.by_memory.get(local.memory) or self.by_shards.get(id(local.shards), [None])[0]
        memory = memory or SimpleNamespace(users=0, nbytes=local.meta.layout.nbytes * may_be_new)
        self.by_memory[local.memory], self.by_shards[id(local.shards)] = memory, (memory, local.shards)
        self._change(memory, 1)
        weakref.finalize(local, self._change, memory, -1)

    def _change(self, memory, users):
        memory.users += users
        if memory.users == (users > 0):
            self.events.append((id(memory), users * memory.nbytes))

    def __exit__(self, *error):
        self.patch.stop()
        gradients = {id(self.by_memory[p.grad._local.memory]) for p in self.model.parameters() if p.grad is not None}
        changes = (change for memory, change in self.events if memory not in gradients)
        self.peak = max(itertools.accumulate(changes))
