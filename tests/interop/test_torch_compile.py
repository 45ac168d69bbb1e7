"""`torch.compile` gives one device's values, with the layouts and the bytes of eager execution."""

import copy
import subprocess
import sys

import models
import pytest
import torch
from helpers import Ranks, gradients, same
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import shardlang as sl

MESH = sl.Mesh((2, 2))
two = Ranks(2)
either_way = pytest.mark.parametrize("fullgraph", [False, True])
pytestmark = pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when", "ignore:flex_attention called")


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


class Backend:
    """Keeps the code of the graphs that it is given."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph.code)
        return graph.forward


@sl.sharded_op("b d, d -> b d", whole="d")
def rms_norm(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def written_through_a_view(x, w):
    y = x @ w
    y[1:3].mul_(3)
    return y.t()


def outcome(fn, x, w):
    y = fn(x, w)
    y.square().sum().backward()
    return y, x.grad, w.grad


def sharded_outcome(fn, x, w, spec, mesh=MESH):
    torch.manual_seed(1)
    x, w = sl.shard(x.detach(), spec, mesh).requires_grad_(), nn.Parameter(sl.shard(w.detach(), "RS0", mesh))
    with sl.record() as graph:
        values = outcome(fn, x, w)
    return values, getattr(values[0], "sharding", None), graph.received


def check(fn, plain=None, mesh=MESH, calls=((5, "S0R"), (5, "RS0")), **options):
    """One compiled function meets each of `calls`, which give a count of rows and a spec."""
    compiled = torch.compile(fn, **options)
    for rows, spec in calls:
        x, w = torch.randn(rows, 6, requires_grad=True), torch.randn(6, 6, requires_grad=True)
        values, *costs = sharded_outcome(compiled, x, w, spec, mesh)
        eager_values, *eager_costs = sharded_outcome(fn, x, w, spec, mesh)
        same(values, outcome(plain, x, w) if plain else eager_values, rtol=1e-4, atol=1e-4)
        assert costs == eager_costs


@pytest.mark.parametrize("backend", ["inductor", "aot_eager", "eager"])
def test_ops_and_writes_under_each_backend(backend):
    calls = [(5, "S0R"), (5, "RS0"), (3, "S0R")]
    check(written_through_a_view, written_through_a_view, calls=calls, backend=backend, fullgraph=True)


CALLS = {
    "reshard": (lambda x, w: (x @ w).reshard("S1R").reshard(x.spec) + 1, lambda x, w: x @ w + 1),
    "full": (lambda x, w: (x @ w).full().sin(), lambda x, w: (x @ w).sin()),
    "shard": (lambda x, w: sl.shard(w.full() * 2, sl.S1R, x.mesh) @ x.t(), lambda x, w: w * 2 @ x.t()),
    "sharded_op": (lambda x, w: rms_norm(x, w[0], eps=0.1),) * 2,
    "factories": (lambda x, w: x * sl.randn(x.shape, "S0R", MESH) + sl.full((6,), 2, "S1", MESH), None),
}


@either_way
@pytest.mark.parametrize("name", CALLS)
def test_shardlangs_own_functions(name, fullgraph):
    check(*CALLS[name], backend="aot_eager", fullgraph=fullgraph)


def test_a_checkpoint_draws_the_same_mask_again():
    def block(x, w):
        return checkpoint(lambda x: nn.functional.dropout(x @ w).sin(), x, use_reentrant=False)

    check(block, calls=[(5, "S0R")], fullgraph=True)


def test_cond_takes_one_branch():
    def choose(x, w):
        return torch.cond(x.square().sum() > 0, lambda x: x @ w, lambda x: x * 0, (x,))

    check(choose, lambda x, w: x @ w, calls=[(5, "S0R")], fullgraph=True)


def test_types_and_attributes_are_the_real_tensors():
    def describe(x, w):
        kinds = [isinstance(t, sl.ShardedTensor) for t in (x, w, x + 1, x.full(), torch.ones(1).type_as(x))]
        return x + 1, kinds, type(w * 2) is torch.Tensor, isinstance(w, nn.Parameter), getattr(w, "gain", None)

    x, w = sl.ones((4,), "S0", MESH), nn.Parameter(sl.ones((4,), "S1", MESH))
    w.gain = 3
    assert torch.compile(describe, fullgraph=True)(x, w)[1:] == ([True, True, True, False, False], False, True, 3)


def test_setting_data_takes_the_values_layout():
    def assign(x, y):
        x.data = y
        return x * 2

    x, y = sl.zeros((4, 4), "S0R", MESH), sl.ones((4, 4), "RS1", MESH)
    same(torch.compile(assign)(x, y), y * 2)
    assert x.spec == y.spec


def test_a_layout_is_read_outside_the_graph():
    def layout_of_product(x):
        return str((x @ x.t()).spec)

    with pytest.raises(Exception, match="ShardedTensor.spec needs the real tensor"):
        torch.compile(layout_of_product, fullgraph=True)(sl.ones((4, 4), "RR", MESH))
    compiled = torch.compile(layout_of_product)
    assert [compiled(sl.ones((4, 4), spec, MESH)) for spec in ("RR", "RS0", "RS1")] == ["RR", "RR+P0", "RR+P1"]


def test_a_body_sees_the_state_that_the_function_set():
    state = {"scale": 1}
    scaled = sl.sharded_op("n -> n")(lambda x: x * state["scale"])

    def step(x):
        state["scale"] += 1
        return scaled(x)

    with pytest.raises(Exception, match="changes Python's state before it calls"):
        torch.compile(step, fullgraph=True)(sl.ones((2,), "S0", MESH))
    assert torch.compile(step)(sl.ones((2,), "S0", MESH)).tolist() == [2, 2]


def test_only_graphs_of_plain_tensors_reach_the_backend():
    backend = Backend()
    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    for x in (torch.ones(4), sl.ones((4,), "S0", MESH), torch.ones(4)):
        assert type(compiled(x)) is type(x)
    torch.compile(lambda x: x.tan().reshard("S1").full().cos(), backend=backend)(sl.ones((4,), "S0", MESH))
    assert [[op for op in ("sin", "tan", "cos") if op in code] for code in backend.graphs] == [["sin"], ["cos"]]


@either_way
def test_in_a_body_only_a_compiled_kernel_is_compiled(fullgraph):
    inner, outer = Backend(), Backend()
    kernel = torch.compile(lambda x: x.sin(), backend=inner, fullgraph=True)
    op = sl.sharded_op("n -> n")(lambda x: kernel(x).cos())
    result = torch.compile(lambda x: op(x * 2), backend=outer, fullgraph=fullgraph)(sl.ones((4,), "S0", MESH))
    same(result, torch.full((4,), 2.0).sin().cos())
    assert len(inner.graphs) == 1 and not outer.graphs


def test_compiling_does_not_reduce_a_deferred_gradient():
    x, w = sl.ones((4, 4), "S0R", MESH), nn.Parameter(sl.ones((4, 4), "RR", MESH))
    with sl.defer_gradients(), sl.record() as graph:
        (x @ w).sum().backward()
        torch.compile(lambda: x @ w)().sum().backward()
    assert graph.received == (0, 0, 0, 0)
    same(w.grad, torch.full((4, 4), 8.0))


def test_a_whole_training_step():
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    model, compiled = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4)), torch.compile(step)
    sharded = sl.shard_module(copy.deepcopy(model), {"0.weight": "S1R", "2.weight": "RS1"}, MESH)
    optimizers = [torch.optim.AdamW(module.parameters(), lr=0.1, foreach=True) for module in (model, sharded)]
    for x in torch.randn(3, 5, 4):
        step(model, optimizers[0], x)
        compiled(sharded, optimizers[1], sl.shard(x, "S0R", MESH))
    same(sharded.state_dict(), model.state_dict())


def test_a_module_stays_one_graph_under_every_record():
    model = sl.shard_module(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)), {"0.weight": "S1R"}, MESH)
    compiled, x = torch.compile(model, fullgraph=True), sl.ones((4, 4), "S0R", MESH)
    with sl.record():
        compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"), sl.record():
        same(compiled(x), model(x))


def test_a_transformers_model_compiled_in_place():
    model, ids = models.build("llama", num_hidden_layers=1), models.batch("llama", padded=False)["input_ids"]
    sharded = sl.shard_module(copy.deepcopy(model), {"*up_proj.weight": "S1R", "*down_proj.weight": "RS1"}, MESH)
    sharded.compile(fullgraph=True)
    found, expected = sharded(sl.shard(ids, "S0R", MESH), use_cache=False).logits, model(ids, use_cache=False).logits
    for logits in (found, expected):
        logits.square().mean().backward()
    same((found, gradients(sharded)), (expected, gradients(model)), rtol=1e-4, atol=1e-4)


def test_export_is_refused():
    with pytest.raises(Exception, match="torch.export cannot take sharded tensors"):
        torch.export.export(nn.ReLU(), (sl.ones((4,), "S0", MESH),), strict=True)


def test_importing_shardlang_leaves_dynamo_out():
    subprocess.run(
        [sys.executable, "-c", "import sys, shardlang; assert 'torch._dynamo' not in sys.modules"], check=True
    )


@two
def test_on_real_ranks():
    scale = sl.sharded_op("b d, d -> b d")(lambda x, weight: x * weight)

    def fn(x, w):
        return scale((x @ w).reshard("S0R"), w[0]).full()

    check(fn, lambda x, w: x @ w * w[0], sl.Mesh(2), [(1, "S0R")], backend="eager", fullgraph=True)


@two
def test_flex_attention_on_real_ranks():
    def attend(q, slopes):
        return flex_attention(q, q, q, lambda score, b, h, m, n: score + slopes[h] * (m - n) + b * n)

    q, slopes, mesh = torch.randn(1, 3, 5, 16), torch.randn(3), sl.Mesh(2)
    expected = attend(q, slopes)
    for spec in ("RS0RR", "S0RRR"):  # uneven heads, and a rank without a row
        same(attend(sl.shard(q, spec, mesh), sl.shard(slopes, "S0", mesh)), expected)
        if sl.rank() == 0:  # so that only this rank compiles again
            torch.compiler.reset()
