"""`compile` and `cuda_graph`: which regions there are, and that they give plain PyTorch's values.

Without a GPU, a graph is a list of aten calls that are made again on the very tensors and numbers that they were
recorded with, which is what a CUDA graph does.
"""

import copy

import pytest
import test_jit_steps
import torch
from conftest import LONG
from helpers import gradients, same
from placement import DEVICE
from test_jit import STEPS, train
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardlang as sl
from shardlang.jit import budget, cuda_graphs, regions

pytestmark = pytest.mark.filterwarnings("error::shardlang.FallbackWarning")
MESH = sl.Mesh((2, 2))


class Backend:
    """Keeps the graphs that it is given, and counts their runs."""

    def __init__(self):
        self.graphs, self.runs = [], 0

    def __call__(self, graph, inputs):
        self.graphs.append(graph)

        def run(*args):
            self.runs += 1
            return graph.forward(*args)

        return run


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if op._schema.is_mutable:
            self.overwritten += [
                (tensor, tensor.clone()) for tensor in tree_leaves(args[0]) if 0 not in tensor.stride()
            ]
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result


@pytest.fixture
def replays(monkeypatch):
    """It grows by one at each replay."""
    found = []

    class Recorder(cuda_graphs.CudaRecorder):
        def record(self, work):
            replay = super().record(work)
            return lambda: found.append(replay())

    class Emulator:
        def __init__(self, device):
            pass

        def record(self, work):
            with Recording() as recording:
                work()
            for tensor, before in reversed(recording.overwritten):
                tensor.copy_(before)

            def replay():
                found.append(None)
                for op, args, kwargs, result in recording.calls:
                    for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                        if old is not None and old is not new:
                            old.copy_(new)

            return replay

    monkeypatch.setitem(cuda_graphs.RECORDERS, DEVICE, Recorder if DEVICE == "cuda" else Emulator)
    return found


def blocks(count):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Dropout(0.0), nn.Linear(6, 4)) for _ in range(count))
    )


def compiled_step(plain, specs, rows):
    backend, x = Backend(), torch.randn(5, 3, 4)
    model = sl.shard_module(copy.deepcopy(plain), specs, sl.Mesh(2))
    jitted = sl.jit(lambda x: model(x).square().sum(), compile=backend)
    jitted(sl.shard(x, rows, sl.Mesh(2))).backward()
    plain(x).square().sum().backward()
    same(gradients(model), gradients(plain))
    return backend


def test_a_pass_without_collectives_is_one_region():
    backend = compiled_step(blocks(2), {}, "S0RR")
    assert len(backend.graphs) == backend.runs == 2


def test_repeated_blocks_compile_once():
    few, many = (
        compiled_step(blocks(n), {"*.0.weight": "S0R", "*.0.bias": "S0", "*.3.weight": "RS0"}, "RRR") for n in (3, 4)
    )
    assert len(few.graphs) == len(many.graphs) and many.runs > few.runs


def test_pointwise_ops_are_recomputed_and_products_are_not(monkeypatch):
    monkeypatch.setattr(budget, "WORTH_FUSING", 0)
    forward, backward = (graph.code for graph in compiled_step(blocks(1), {}, "S0RR").graphs)
    assert "gelu.default" in backward and "addmm" in forward and "addmm" not in backward


def test_a_long_stretch_is_cut_into_its_blocks(monkeypatch):
    monkeypatch.setattr(regions, "MAX_UNCUT", 10)
    few, many = (compiled_step(blocks(n), {}, "S0RR") for n in (3, 4))
    assert len(few.graphs) == len(many.graphs) and many.runs == few.runs + 2


@pytest.mark.parametrize("options", [{"cuda_graph": True}] + [{"compile": "aot_eager"}, {"compile": True}] * LONG)
def test_views_slices_writes_and_plain_operands(options, replays):
    def program(a, b, total):
        values = [a, b]
        for step in STEPS:
            values.append(step(*values[-2:]).tanh())
        row = total[1]
        total += values[-1].detach()
        return values[-1], values[3].t(), row * 2

    jitted, found = sl.jit(program, **options), []
    for run, place in [(jitted, lambda x: sl.shard(x, "S0R", MESH)), (program, lambda x: x)]:
        torch.manual_seed(0)
        total, results = place(torch.zeros(6, 6)), []
        for _ in range(4):
            a, b = (place(x).detach().requires_grad_() for x in torch.randn(2, 6, 6))
            outputs = run(a, b, total)
            (outputs[0].sum() + outputs[1].square().sum()).backward()
            results.append((outputs, a.grad, b.grad))
        found.append((results, total))
    same(*found, rtol=1e-3, atol=1e-4)
    assert bool(replays) == ("cuda_graph" in options)


@pytest.mark.parametrize("options", [{"compile": "eager"}, {"cuda_graph": True}] + [{"compile": True}] * LONG)
def test_each_call_draws_new_dropout_masks_and_keeps_its_own(options, replays):
    x, found = sl.randn((5, 8), "S0R", sl.Mesh(2), requires_grad=True), []
    for wrap in (lambda fn: sl.jit(fn, **options), lambda fn: fn):
        run = wrap(lambda x: nn.functional.dropout(x.exp(), 0.5).sin())
        torch.manual_seed(1)
        outputs = [run(x) for _ in range(5)]
        found.append((outputs, [torch.autograd.grad(y.sum(), x) for y in outputs]))
    same(*found)
    assert not torch.equal(found[0][0][3], found[0][0][4])
    assert len(replays) == (6 if "cuda_graph" in options else 0)


def test_a_graph_follows_a_weight_that_changes_or_moves(replays):
    plain, x = blocks(1), torch.randn(5, 4)
    model = sl.shard_module(copy.deepcopy(plain), {"*.0.weight": "S1R"}, MESH)
    jitted = sl.jit(model, cuda_graph=True)
    with torch.no_grad():
        for call in range(6):
            for weight in (model[0][0].weight, plain[0][0].weight):
                weight.data = weight.data * 2 if call == 4 else weight.data.add_(0.1)
            same(jitted(x), plain(x))
    assert replays


@pytest.mark.parametrize("step", [test_jit_steps.usual, test_jit_steps.accumulating][: 1 + LONG])
def test_a_whole_step_replays(step, replays):
    test_jit_steps.compare(step, cuda_graph=True)
    assert replays


@pytest.mark.skipif(not LONG, reason="compiling takes minutes")
@pytest.mark.parametrize("plan", ["fully sharded and sequence", "data and tensor"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_a_compiled_model_trains(name, plan):
    train(name, plan, MESH, compile="aot_eager")
