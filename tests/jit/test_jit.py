"""`jit` gives plain PyTorch's values and gradients, and sends no more than eager execution."""

import copy
import shutil
import weakref

import models
import pytest
import torch
import torch.nn.functional as F
from conftest import BRIEF
from helpers import Ranks, exact, gradients, numbered, same
from hypothesis import given
from hypothesis import strategies as st
from placement import DEVICE
from test_autograd import Cube
from test_models import MAIN, PLANS, shard_batch, specs_for
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang import testing

MESH = sl.Mesh((2, 2))
four = Ranks(4)


def written_through_a_view(a, b):
    a = a.clone()
    a[1:3].mul_(2)
    a[:, 0] = b[0]
    return a.add_(b)


# Each takes two 6 x 6 tensors to a third.
STEPS = [
    torch.add,
    torch.mul,
    torch.mm,
    written_through_a_view,
    lambda a, b: a.t().tanh() - b.sum(0),
    lambda a, b: F.linear(a, b, b[0]),
    lambda a, b: torch.cat([a[:2], b[2:]]).flip(1),
    lambda a, b: F.layer_norm(a, (6,), b[1]).softmax(0),
    lambda a, b: a.reshape(4, 9).t().reshape(6, 6) * b.mean(),
    lambda a, b: torch.where(torch.ones(6, 6).tril() > 0, a, b.detach()),
    lambda a, b: a[torch.tensor([5, 0, 0, 2, 1, 3])] + b.amax(1, keepdim=True),
    lambda a, b: a.full() + b if isinstance(a, sl.ShardedTensor) else a + b,
    lambda a, b: a.reshard("S10R").reshard("RS0") if isinstance(a, sl.ShardedTensor) else a.clone(),
]


@given(testing.meshes(min_axes=2, max_axes=2, max_ranks=6), st.data())
def test_a_random_program(mesh, data):
    picks = st.tuples(st.sampled_from(STEPS), st.integers(1, 9), st.integers(1, 9))
    steps, used = data.draw(st.lists(picks, min_size=1, max_size=6)), data.draw(st.sets(st.integers(0, 1), min_size=1))

    def program(*values):
        for step, i, j in steps:
            values += (step(values[-i % len(values)], values[-j % len(values)]),)
        return values[-2:]

    def run(fn, inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        outputs = fn(*inputs)
        sum(outputs[i].sin().sum() for i in used).backward()
        return outputs, [x.grad for x in inputs]

    plain = list(torch.randn(3, 6, 6, dtype=torch.float64))
    specs = testing.specs(2, mesh, pending=["sum"], factored=True, shape=(6, 6)) | st.none()
    sharded = [x if (spec := data.draw(specs)) is None else sl.shard(x, spec, mesh) for x in plain]
    jitted, expected = sl.jit(program), run(program, plain)
    same([run(fn, sharded) for fn in (program, jitted, jitted)], [expected] * 3)


def steps(run, model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(run(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    return losses, gradients(model), dict(model.named_buffers())


def train(name, plan, mesh, **options):
    plain, (tensor, fully_sharded, rows) = models.build(name), PLANS[plan]
    model = sl.shard_module(copy.deepcopy(plain), specs_for(plain, tensor, fully_sharded), mesh)
    batches, jitted = [models.batch(name, seed=seed) for seed in range(2)], sl.jit(model, **options)
    found = steps(jitted, model, [shard_batch(batch, rows, mesh) for batch in batches])
    same(found, steps(plain, plain, batches), rtol=2e-3, atol=2e-4)
    assert jitted.traces == 1


@pytest.mark.parametrize("plan", ["fully sharded and sequence", "data and tensor"][: 1 if BRIEF else 2])
@pytest.mark.parametrize("name", MAIN)
def test_a_model_trains(name, plan):
    train(name, plan, MESH)


@four
def test_a_model_trains_on_real_ranks():
    train("gpt2", "fully sharded and sequence", sl.Mesh((2, 2), device=DEVICE))
    train("llama", "data and tensor", sl.Mesh((2, 2), device=DEVICE))


def test_local_compute_goes_to_torch_compile():
    model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4))
    sharded, x = sl.shard_module(copy.deepcopy(model), {"0.weight": "S1R", "2.weight": "RS1"}, MESH), torch.randn(5, 4)
    graphs = []
    jitted = sl.jit(sharded, compile=lambda graph, inputs: graphs.append(graph) or graph.forward)
    jitted(sl.shard(x, "S0R", MESH)).square().sum().backward()
    model(x).square().sum().backward()
    same(gradients(sharded), gradients(model))
    assert "gelu_backward" in "".join(graph.code for graph in graphs)


@pytest.mark.skipif(DEVICE not in ("cpu", "cuda") or not shutil.which("g++"), reason="Inductor needs a compiler")
def test_inductor_compiles_both_passes():
    from torch._inductor import metrics

    model, x = nn.Sequential(nn.Linear(4, 6), nn.GELU()), torch.randn(9, 4)
    sharded, before = sl.shard_module(copy.deepcopy(model), {}, sl.Mesh(2)), metrics.generated_kernel_count
    torch.manual_seed(0)
    mask = F.dropout(sl.ones((9, 6), "S0R", sl.Mesh(2))).full()
    torch.manual_seed(0)
    y = sl.jit(lambda x: F.dropout(sharded(x)), compile=True)(sl.shard(x, "S0R", sl.Mesh(2)))
    y.square().sum().backward()
    (model(x) * mask).square().sum().backward()
    same(y, model(x) * mask)
    same(gradients(sharded), gradients(model))
    assert metrics.generated_kernel_count >= before + 2


def test_the_output_keeps_its_type_and_its_cache():
    plain, ids = models.build("llama").eval(), models.batch("llama")["input_ids"]
    found = sl.jit(sl.shard_module(copy.deepcopy(plain), specs_for(plain, 1, None), MESH))(ids)
    expected = plain(ids)
    assert type(found) is type(expected)
    same(*((out.logits, out.past_key_values.layers[1].keys) for out in (found, expected)))


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: checkpoint(m, x, use_reentrant=False)])
def test_dropout_draws_what_eager_execution_draws(wrap):
    model = sl.shard_module(nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 2)), {"0.weight": "S1R"}, MESH)
    x, found = sl.randn((5, 4), "S0R", MESH), []
    for run in (model, sl.jit(wrap(model))):
        torch.manual_seed(1)
        model.zero_grad()
        outputs = run(x), run(x)
        (outputs[0] * outputs[1]).sum().backward()
        found.append((outputs, gradients(model)))
    same(*found)
    assert not torch.equal(*outputs)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), 2.0
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.mean = 0.5 * self.mean + x.mean(0)
        return self.linear(x - self.mean) * self.scale


def test_it_follows_changes_to_the_module_and_to_the_inputs():
    plain = Averaging()
    model = sl.shard_module(copy.deepcopy(plain), {"*weight": "S1R"}, MESH)
    jitted = sl.jit(lambda x: model(x))
    for change, rows, spec in [
        (nn.Module.train, 5, "S0R"),
        (nn.Module.train, 5, "S0R"),
        (nn.Module.train, 3, "S0R"),
        (nn.Module.train, 3, "RS1"),
        (nn.Module.eval, 3, "RS1"),
        (lambda m: setattr(m, "scale", 3.0), 3, "RS1"),
        (lambda m: setattr(m.linear, "bias", nn.Parameter(torch.ones(4))), 3, "RS1"),
        (lambda m: setattr(m, "linear", nn.Tanh()), 3, "RS1"),
    ]:
        change(model), change(plain)
        x = torch.randn(rows, 4)
        same((jitted(sl.shard(x, spec, MESH)), model.mean), (plain(x), plain.mean))
    assert jitted.traces == 7


def test_it_sees_a_variable_that_is_bound_again_and_writes_to_its_inputs():
    weight, x = sl.ones((4,), "S0", MESH), sl.zeros((4,), "S1", MESH)
    jitted = sl.jit(lambda x: x.add_(weight))
    assert jitted(x) is x
    weight = weight * 2
    jitted(x)
    exact(x, torch.full((4,), 3.0))
    assert jitted.traces == 1


def test_hooks_grad_autocast_and_custom_ops():
    norm = sl.sharded_op("b d, d -> b d", whole="d")(lambda x, w: x.softmax(-1) * w)
    plain, x, found = nn.Linear(4, 4), torch.randn(5, 4), []
    for model in (sl.shard_module(copy.deepcopy(plain), {"weight": "S1R"}, MESH), plain):
        model.bias.register_hook(lambda grad: grad * 3)
        run = (sl.jit if model is not plain else lambda fn: fn)(lambda x, model=model: norm(model(x), model.bias))
        run(x).square().sum().backward()
        slope = torch.autograd.grad(run(x).square().sum(), model.weight)
        with torch.autocast(DEVICE, torch.bfloat16):
            found.append((gradients(model), slope, run(x)))
    same(found[0][:2], found[1][:2])
    same(found[0][2], found[1][2], rtol=0.03, atol=0.03)


def test_a_write_to_a_saved_result_is_caught():
    y = sl.jit(torch.exp)(sl.ones((4,), "S0", MESH, requires_grad=True))
    with pytest.raises(RuntimeError, match="inplace"):
        y.mul_(2).sum().backward()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x.full().sum().item(),
        lambda x: x.tolist(),
        lambda x: x.local,
    ],
)
def test_what_cannot_be_traced_is_explained(fn):
    with pytest.raises(sl.ShardingError, match=r"jit cannot trace .*test_jit\.py:\d+"):
        sl.jit(fn)(sl.ones((4,), "S0", MESH, requires_grad=True))


def sent(fn, *args):
    with sl.record() as graph:
        result = fn(*args)
    return result, max(graph.received)


@pytest.mark.parametrize(
    ("fn", "plain", "moves"),
    [
        (lambda a, b: (a + b).relu().reshard("RS0"), lambda x: (2 * x).relu(), 1),
        (lambda a, b: (a + b).relu().reshard("S0R"), lambda x: (2 * x).relu(), 1),
        (lambda a, b: a.reshard("RR").reshard("RS0") * 2, lambda x: 2 * x, 1),
        (lambda a, b: a.reshard("RS0").reshard("S0R"), lambda x: x, 0),
        (lambda a, b: a.reshard("RS0") * b + a.reshard("RS0"), lambda x: x * x + x, 1),
    ],
)
def test_it_looks_ahead_and_merges_moves(fn, plain, moves):
    x = numbered((8, 8))
    result, size = sent(sl.jit(fn), sl.shard(x, "S0R", MESH), sl.shard(x, "RS0", MESH))
    exact(result, plain(x))
    assert size == moves * 16 * 4


def test_small_collectives_share_a_bucket_that_starts_early():
    jitted = sl.jit(lambda a, b: (a.sum() * b.sum(), a.exp()) if a.ndim else None)
    jitted(sl.ones((4,), "S0", MESH), sl.ones((4,), "S0", MESH))
    assert str(jitted).count("start") == 1 and "2 x [AllReduce" in str(jitted)


def test_a_fully_sharded_weight_is_gathered_again_in_backward():
    model = sl.shard_module(nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(2))), {"*": "S0R"}, MESH)
    x, jitted = sl.randn((512, 8), "S0R", MESH, requires_grad=True), sl.jit(model)
    y, forward = sent(jitted, x)
    _, backward = sent(y.backward, torch.ones_like(y))
    assert (forward, backward) == (2 * 32 * 4, 4 * 32 * 4)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}])
@pytest.mark.parametrize(("table", "rows"), [("S1R", "S0R"), ("RS1", "RS0"), ("RR", "S01R"), ("(3*S10)R", "RR")])
def test_a_tied_embedding_makes_no_table_of_zeros(table, rows, options):
    def loss(weight, ids):
        return (F.embedding(ids, weight, **options).tanh() @ weight.t()).square().mean()

    weight, ids = torch.randn(201, 5, requires_grad=True), torch.tensor([[3, 200, 3], [0, 7, 200]] * 2).int()
    run, sharded = sl.jit(loss), sl.shard(weight.detach(), table, MESH).requires_grad_()
    run(sharded, sl.shard(ids, rows, MESH)).backward()
    with torch.profiler.profile(record_shapes=True) as profile:
        run(sharded, sl.shard(ids, rows, MESH)).backward()
    (2 * loss(weight, ids)).backward()
    same(sharded.grad, weight.grad)
    made = [event.concrete_inputs[2] for event in profile.events() if event.name == "aten::embedding_dense_backward"]
    counts_all_ids = "scale_grad_by_freq" in options and rows != "RR"  # so its term is not pending, as the head's is
    assert made and (max(made) <= ids.numel() or counts_all_ids)


def test_an_input_of_only_an_unused_result_gets_no_gradient():
    a, b, c = (sl.randn((6, 6), "S0R", MESH, requires_grad=True) for _ in range(3))
    sl.jit(lambda a, b, c: (written_through_a_view(a, b), b * c))(a, b, c)[1].sum().backward()
    assert a.grad is None
    same((b.grad, c.grad), (c, b))


def test_saved_values_are_freed_by_backward():
    x = sl.ones((4,), "S0", MESH)
    y = sl.jit(torch.mul)(sl.ones((4,), "S0", MESH, requires_grad=True), x)
    memory = weakref.ref(x._local.shards[0])
    del x
    y.sum().backward()
    assert memory() is None


def test_a_result_that_a_module_keeps_does_not_join_the_next_steps_graph():
    class Keeping(nn.Linear):
        def forward(self, x):
            self.latest = super().forward(x).exp()
            return self.latest.sum()

    plain, x = Keeping(4, 3), torch.randn(5, 4)
    model = sl.shard_module(copy.deepcopy(plain), {"weight": "S1R"}, MESH)
    for run in (sl.jit(model), plain):
        for scale in (1, 2, 3):
            run(x * scale).backward()
    same((model.latest, gradients(model)), (plain.latest, gradients(plain)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_runs_without_gradients_and_updates_buffers(mode):
    plain, x = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)), torch.randn(5, 4)
    model = sl.shard_module(copy.deepcopy(plain), {"0.weight": "S1R"}, MESH)
    with mode():
        found = sl.jit(model)(sl.shard(x, "S0R", MESH))
        same((found, model.state_dict()), (plain(x), plain.state_dict()))
    assert not found.requires_grad


def test_batch_norm_runs_twice_before_backward():
    plain, x = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)), torch.randn(5, 4)
    model = sl.shard_module(copy.deepcopy(plain), {"0.weight": "S1R"}, MESH)
    for run in (sl.jit(model), plain):
        (run(x) * run(x.flip(1))).sum().backward()
    same((gradients(model), model.state_dict()), (gradients(plain), plain.state_dict()), rtol=1e-4, atol=1e-4)


def test_a_jitted_block_inside_a_checkpoint_and_inside_another():
    plain, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(5, 4, requires_grad=True)
    model = sl.shard_module(copy.deepcopy(plain), {"0.weight": "S1R"}, MESH)
    block = sl.jit(model)
    y = checkpoint(block, checkpoint(block, sl.shard(x, "S0R", MESH), use_reentrant=True), use_reentrant=False)
    sl.jit(lambda y: block(y).sum())(y).backward()
    plain(plain(plain(x))).sum().backward()
    same(gradients(model), gradients(plain))


def test_it_reads_tensors_from_a_dict_and_an_object_and_side_effects_happen_once():
    class Scaler:
        def scaled(self, x):
            return x * self.scale

    weights, scaler, calls = {"w": sl.ones((4,), "S0", MESH)}, Scaler(), 0

    @sl.jit
    def run(x):
        nonlocal calls
        calls += 1
        return x * weights["w"]

    scaled = sl.jit(scaler.scaled)
    for step in (1.0, 2.0, 3.0):
        weights["w"] = scaler.scale = sl.full((4,), step, "S0", MESH)
        exact(scaled(run(torch.ones(4))), torch.full((4,), step * step))
    assert calls == scaled.traces == 1


def test_custom_functions_inner_gradients_constants_and_plain_targets():
    def program(x, y, total):
        (slope,) = torch.autograd.grad(Cube.apply(x * y).sum(), x, create_graph=True)
        total += slope.detach().sum(0) * torch.tensor([1.0, 2, 3]).mul_(2)
        return slope.t()

    found = []
    for run, place in [(sl.jit(program), lambda x: sl.shard(x, "S0S1", MESH)), (program, lambda x: x)]:
        x, total = place(numbered((5, 3)) / 9).requires_grad_(), torch.zeros(3)
        for _ in range(2):
            run(x, x, total).t().square().sum().backward()
        found.append((x.grad, total))
    same(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::shardlang.FallbackWarning")
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_whose_first_state_is_plain(kind):
    plain, x = kind(4, 6), torch.randn(3, 5, 4)
    model = copy.deepcopy(plain)
    for run in (sl.auto_shard(model, x, MESH, inputs={0: "RS0R"}).apply(model), plain):
        run(x)[0].square().sum().backward()
    same(gradients(model), gradients(plain))
