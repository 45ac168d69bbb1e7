"""`shard_optimizer`. The reference is the same optimizer on a plain model, in float64."""

import copy
import functools

import pytest
import torch
from conftest import LONG
from helpers import gradients, same
from torch import nn, optim

import shardlang as sl

MESH = sl.Mesh((2, 2), names=("dp", "tp"))
LINE = sl.Mesh(4, "dp")
PLANS = {
    "replicated": ({}, ("dp", "tp")),
    "tensor parallel": ({"first.*": "S1...", "last.weight": "RS1"}, "dp"),
    "fully sharded": ({"*weight": "S0...", "*bias": "S0"}, "dp"),
}


class Net(nn.Module):
    """Sizes that split unevenly, a tall and a wide matrix, a scalar, a size below the axis's and an unused weight."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 3)
        self.scale, self.shift, self.unused = map(nn.Parameter, (torch.tensor(1.5), torch.ones(1), torch.ones(4, 4)))

    def forward(self, x):
        return (self.last(self.middle(self.first(x).tanh()).tanh()) * self.scale + self.shift).square().mean()


class ByHand(optim.Optimizer):
    """Calls `update(parameter, gradient, state)` for each matrix, and takes a plain step for the rest."""

    def __init__(self, parameters, update):
        super().__init__(parameters, {"lr": 0.05})
        self.update = update

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None and p.ndim == 2:
                    self.update(p, p.grad, self.state[p])
                elif p.grad is not None:
                    p.sub_(p.grad, alpha=group["lr"])


def orthogonalized(p, grad, state):
    x = state.setdefault("momentum", torch.zeros_like(p)).lerp_(grad, 0.3)
    x = x.mT if len(p) > p.shape[1] else x
    x = x / x.norm()
    for _ in range(3):
        gram = x @ x.mT
        x = 1.5 * x - 0.5 * gram @ x
    p.data.add_(x.mT if len(p) > p.shape[1] else x, alpha=-0.05)
    p.mul_(0.99)


def preconditioned(p, grad, state):
    """As Shampoo: one factor is a plain tensor that is written to, and the other is assigned."""
    if not state:
        state.update(left=torch.eye(len(p), dtype=p.dtype), right=torch.eye(p.shape[1], dtype=p.dtype))
    roots = [(q * values**-0.25) @ q.T for values, q in map(torch.linalg.eigh, state.values())]
    p -= 0.05 * roots[0] @ grad @ roots[1]
    state["left"].addmm_(grad, grad.T)
    state["right"] = state["right"] + grad.T @ grad


def unruly(p, grad, state):
    """Reads values, writes through views and to an operand, keeps aliases, and sets `.data`."""
    gram = grad @ grad.T
    diagonal = gram.diagonal()
    grad.mul_(2)
    diagonal += 1 if gram.trace() > 0 else 2
    state["gram"], state["diagonal"], state["before"] = gram, diagonal, p.data
    update = torch.matmul(torch.linalg.inv(gram), grad, out=torch.empty_like(grad))
    p.data = p.data - 0.05 * update * len(gram.tolist())
    gram.mul_(3)


def muon(parameters):
    return optim.Muon([p for p in parameters if p.ndim == 2], lr=0.01)


OPTIMIZERS = {
    "AdamW": functools.partial(optim.AdamW, lr=0.01, foreach=True),
    "Adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.1),
    "Adafactor": optim.Adafactor,
    "LBFGS": functools.partial(optim.LBFGS, max_iter=2, line_search_fn="strong_wolfe"),
    "Muon": muon,
    **{fn.__name__: functools.partial(ByHand, update=fn) for fn in (orthogonalized, preconditioned, unruly)},
    "fused Adam": functools.partial(optim.Adam, fused=True, amsgrad=True),
}
if LONG:
    OPTIMIZERS["SGD"] = functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1)
    for name in ("Adam", "RMSprop", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "Adafactor"):
        for foreach in (False, True):
            OPTIMIZERS[f"{name}, foreach={foreach}"] = functools.partial(getattr(optim, name), foreach=foreach)


def pair(name, specs, axis, mesh=MESH):
    """A plain model and a sharded one, each with its optimizer."""
    plain = Net().double()
    model = sl.shard_module(copy.deepcopy(plain), specs, mesh)
    optimizer = OPTIMIZERS[name](model.parameters())
    assert axis is None or sl.shard_optimizer(optimizer, axis) is optimizer
    return (plain, OPTIMIZERS[name](plain.parameters())), (model, optimizer)


def rows(model, seed=0):
    x = torch.randn(9, 5, dtype=torch.float64, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")
    x, layout = x.to(model.scale.device), sl.layout_of(model.scale)
    return x if layout is None else sl.shard(x, "S0R", layout.mesh)


def train(model, optimizer, steps=2):
    def closure():
        optimizer.zero_grad()
        loss = model(rows(model))
        loss.backward()
        return loss

    for _ in range(steps):
        if isinstance(optimizer, optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    return model.state_dict(), optimizer.state_dict()["state"]


def check(name, plan, mesh=MESH):
    plain, (model, optimizer) = pair(name, *PLANS[plan], mesh)
    specs = [p.spec for p in model.parameters()]
    tolerance = {"rtol": 0, "atol": 2e-3} if name == "Muon" else {}  # it works in bfloat16
    same(train(model, optimizer), train(*plain), **tolerance)
    assert [p.spec for p in model.parameters()] == specs
    assert 0 in model.middle.weight.grad.sharding.split_axes
    for value in optimizer.state.get(model.middle.weight, {}).values():
        assert value.shape != (7, 7) or name == "unruly" or 0 in value.sharding.split_axes
    for p in model.parameters() if plan == "replicated" else ():
        assert all(torch.equal(shard, p.detach().local) for shard in p.detach().shards)


CASES = [(name, plan) for i, name in enumerate(OPTIMIZERS) for j, plan in enumerate(PLANS) if LONG or i % 3 == j]


@pytest.mark.parametrize(("name", "plan"), CASES)
def test_an_optimizer_gives_one_devices_weights_and_state(name, plan):
    check(name, plan)


def on_real_ranks():
    for name, plan in [("AdamW", "replicated"), ("preconditioned", "fully sharded"), ("unruly", "tensor parallel")]:
        check(name, plan, sl.Mesh((2, 2), names=("dp", "tp")))


@pytest.mark.parametrize("schedule_first", [False, True])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_loop_with_schedules_accumulation_clipping_and_a_later_group(schedule_first):
    def run(model, split):
        optimizer = optim.AdamW(model.first.parameters(), lr=0.1)
        optimizer = optimizer if schedule_first else split(optimizer)
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer, norms = split(optimizer), []
        for step in range(2):
            with sl.defer_gradients():
                model(rows(model, 1)).backward()
            model(rows(model, 2)).backward()
            if not step:
                optimizer.add_param_group({"params": model.middle.parameters()})
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            schedule.step()
            model.zero_grad(set_to_none=bool(step))
        return norms, model.state_dict(), optimizer.state_dict()["state"]

    plain = Net().double()
    model = sl.shard_module(copy.deepcopy(plain), {}, LINE)
    found = run(model, lambda optimizer: sl.shard_optimizer(optimizer, "dp"))
    same(found, run(plain, lambda optimizer: optimizer))
    assert all(state["exp_avg"].sharding.split_axes for state in found[2].values())


@pytest.mark.filterwarnings("error::shardlang.FallbackWarning")
def test_a_whole_jitted_step_in_mixed_precision():
    def step(model, optimizer, x):
        model(x).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return norm.double()

    plain, x = Net(), torch.randn(9, 5, dtype=torch.float64)
    model = sl.shard_module(copy.deepcopy(plain), PLANS["tensor parallel"][0], MESH, compute_dtype=torch.float64)
    optimizer = sl.shard_optimizer(optim.AdamW(model.parameters(), lr=0.01), "dp")
    jitted = sl.jit(functools.partial(step, model, optimizer))
    reference = functools.partial(step, plain.double(), optim.AdamW(plain.parameters(), lr=0.01))
    for _ in range(3):
        same(jitted(sl.shard(x, "S0R", MESH)), reference(x), rtol=1e-5, atol=0)
    same(model.state_dict(), plain.float().state_dict())


@pytest.mark.parametrize("order", [2, float("inf"), *([1, 0, 3, -1, -float("inf")] if LONG else [])])
def test_the_norms_of_a_list_take_one_collective(order):
    specs = {(5, 3): "S0S1", (1, 4): "S1R", (3,): "S01", (2, 2): "RR", (): ""}
    tensors = list(map(torch.randn, specs))
    given = [sl.shard(x, spec, MESH) for x, spec in zip(tensors, specs.values(), strict=True)]
    with sl.record() as graph:
        norms = torch._foreach_norm(given, order)
    same(norms, torch._foreach_norm(tensors, order))
    assert sum(len(node.plans) for node in graph.nodes) == 1


def layers(specs, width=16, count=8):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))
    return sl.shard_module(model, specs, LINE), sl.randn((1024, width), "S0R", LINE), count * width * width * 4


@pytest.mark.parametrize("run", [lambda model: model, sl.jit])
def test_a_step_sends_data_parallelisms_bytes_in_buckets(run, monkeypatch):
    model, x, weights = layers({})
    optimizer, forward, started = sl.shard_optimizer(optim.AdamW(model.parameters()), 0), run(model), []
    transport = type(x._local.meta.transport)
    start = transport.start
    monkeypatch.setattr(transport, "start", lambda *args: started.append(args) or start(*args))
    with sl.record() as graph, sl.strict():
        forward(x).backward(torch.ones_like(x))
        optimizer.step()
    assert set(graph.received) == {2 * weights * 3 // 4} and len(started) == 2
    assert sum(state["exp_avg"].shards[0].nbytes for state in optimizer.state.values()) == weights // 4


@pytest.mark.parametrize("foreach", [False, True])
def test_adafactor_sends_only_vectors_besides(foreach):
    model, x, weights = layers({}, width=64, count=2)
    optimizer = sl.shard_optimizer(optim.Adafactor(model.parameters(), foreach=foreach), "dp")
    model(x).backward(torch.ones_like(x))
    with sl.record() as graph:
        optimizer.step()
    assert max(graph.received) < 1.05 * weights * 3 / 4


def test_channels_last_weights_with_dimensions_of_size_one():
    plain, x = nn.Conv2d(5, 8, 1).to(memory_format=torch.channels_last), torch.randn(4, 5, 2, 2)
    model = sl.shard_module(copy.deepcopy(plain), {}, LINE)
    for own, optimizer in [(plain, optim.SGD(plain.parameters())), (model, optim.SGD(model.parameters()))]:
        own(x).sum().backward()
        (optimizer if own is plain else sl.shard_optimizer(optimizer, 0)).step()
    same(model.state_dict(), plain.state_dict())


def test_price_counts_the_split_state_and_the_gather():
    model, x, weights = layers({}, count=2)
    priced = sl.price(model, x, LINE, {}, optimizer_axis=0)
    assert priced.estimate.state == weights + 3 * weights // 4 + x.sharding.nbytes
    assert set(priced.received) == {2 * weights * 3 // 4}


@pytest.mark.parametrize(("specs", "gathered"), [({}, 3 / 4), ({"*": "S0R"}, 0)])
@pytest.mark.parametrize(("name", "share"), [("Muon", 1 / 2), ("orthogonalized", 1)])
def test_each_matrix_goes_to_one_rank_and_back_and_all_ranks_work_at_once(name, share, specs, gathered):
    model, x, weights = layers(specs)
    optimizer = sl.shard_optimizer(OPTIMIZERS[name](model.parameters()), "dp")
    model(x).backward(torch.ones_like(x))
    with sl.record() as graph:
        optimizer.step()
    each_way = share * weights / 4 * 3 / 4
    assert max(graph.received) == pytest.approx(2 * each_way + gathered * weights, abs=8 * 12)  # and 8 norms
    owners = [node.inputs[0].mesh.ranks for node in graph.nodes if "mm" in node.op]
    assert {owners.count((rank,)) for rank in range(4)} == {len(owners) // 4}
    assert [node.op for node in graph.nodes].count("move_matrices") == 2


def test_a_stack_of_matrices_is_split_between_them():
    class Stacked(optim.SGD):
        @torch.no_grad()
        def step(self):
            x = torch.stack([p.grad for p in self.param_groups[0]["params"]])
            torch._foreach_sub_(self.param_groups[0]["params"], (x @ x.mT @ x).unbind())

    (model, _, _), grads = layers({"*": "S0R"}, count=4), torch.randn(4, 16, 16) / 4
    expected = [p.detach().full() - grad @ grad.T @ grad for p, grad in zip(model.parameters(), grads, strict=True)]
    for p, grad in zip(model.parameters(), grads, strict=True):
        p.grad = grad
    with sl.record() as graph:
        sl.shard_optimizer(Stacked(model.parameters()), "dp").step()
    same(list(model.parameters()), expected)
    assert {x.spec for node in graph.nodes if "bmm" in node.op for x in node.inputs} == {sl.Spec.parse("S0RR")}


@pytest.mark.parametrize("name", ["AdamW", "preconditioned", *(["Adafactor", "Adagrad", "LBFGS"] if LONG else [])])
@pytest.mark.parametrize(("before", "after"), [("dp", None), (None, "dp"), ("dp", "dp")][0 if LONG else 2 :])
def test_state_resumes_on_another_mesh(name, before, after, tmp_path):
    plain, saved = pair(name, PLANS["tensor parallel"][0], before)
    train(*saved, steps=1)
    sl.save(dict(zip("ab", saved, strict=True)), tmp_path / "step")
    _, (model, optimizer) = pair(name, {}, after, sl.Mesh(3, "dp"))
    sl.load({"a": model, "b": optimizer}, tmp_path / "step")
    matrices = [x for x in optimizer.state.get(model.middle.weight, {}).values() if x.shape == (7, 7)]
    assert not after or all(x.sharding.split_axes for x in matrices)
    same(train(model, optimizer, steps=1), train(*plain, steps=2))


def test_a_plain_state_dict_is_split_as_it_loads():
    plain, (model, optimizer) = pair("AdamW", {}, "dp")
    weights, _ = train(*plain, steps=1)
    model.load_state_dict(weights)
    optimizer.load_state_dict(copy.deepcopy(plain[1].state_dict()))
    assert optimizer.state[model.middle.weight]["exp_avg"].sharding.split_axes == (0,)
    same(train(model, optimizer, steps=1), train(*plain, steps=1))


def test_a_step_that_raises_leaves_whole_parameters_with_what_it_had_done():
    def fail(p, grad, state):
        p.sub_(grad @ grad.T @ grad)
        raise KeyError

    plain, (model, optimizer) = pair("unruly", {}, "dp")
    for own in (plain, (model, optimizer)):
        own[1].update = fail
        with pytest.raises(KeyError):
            train(*own)
    assert all(p.sharding.replicated for p in model.parameters())
    same((model.state_dict(), gradients(model)), (plain[0].state_dict(), gradients(plain[0])))


@pytest.mark.filterwarnings("error::shardlang.FallbackWarning")
def test_a_sparse_table_trains_on_dense_gradients():
    plain, ids = nn.Embedding(7, 3, sparse=True), torch.tensor([1, 6, 1])
    model, expected = sl.shard_module(copy.deepcopy(plain), {}, LINE), plain.weight.detach().clone()
    with pytest.raises(sl.ShardingError, match="Use Adam"):
        sl.shard_optimizer(optim.SparseAdam(model.parameters()), "dp")
    optimizer = sl.shard_optimizer(optim.SGD(model.parameters(), 0.5), "dp")
    sl.jit(model)(sl.shard(ids, "S0", LINE)).sum().backward()
    optimizer.step()
    same(model.weight, expected.index_add(0, ids, torch.ones(3, 3), alpha=-0.5))


def test_refusals():
    model = Net()
    with pytest.raises(sl.ShardingError, match="Call shard_module first"):
        sl.shard_optimizer(optim.SGD(model.parameters()), 0)
    optimizer = optim.SGD(sl.shard_module(model, {}, MESH).parameters())
    with pytest.raises(sl.ShardingError, match="axis='data' is no axis"):
        sl.shard_optimizer(optimizer, "data")
    with pytest.raises(TypeError, match="optimizer, not Net"):
        sl.shard_optimizer(model, "dp")
    assert "step" not in vars(optimizer)
