"""`torch.func` and forward-mode AD over sharded tensors: plain PyTorch's values, for the bytes of `backward()`."""

import copy
import functools

import pytest
import torch
from helpers import gradients, same
from torch import func, nn
from torch.autograd import forward_ad

import shardlang as sl

pytestmark = pytest.mark.filterwarnings("error::shardlang.FallbackWarning")

MESH = sl.Mesh((2, 3))
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def sent(run):
    with sl.record() as graph:
        result = run()
    return result, graph.received


def spec_of(x):
    return str(sl.layout_of(x).spec)


def layer(weight):
    def run(x):
        y = sl.reshard(x.sin(), "S1S0") @ weight
        return sl.unshard(sl.reshard(y, "S0R").tanh()).square().sum(1)

    return run


def total(f):
    return lambda x: f(x).sum()


def batch(x):
    return sl.reshard(torch.stack([x, 2 * x, x + 1]), "S0...")


def dual(f, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))))


TRANSFORMS = {
    "grad": lambda f, x: func.grad_and_value(total(f))(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](torch.ones(5)),
    "jvp": lambda f, x: func.jvp(f, (x,), (torch.ones(5, 4),)),
    "dual": dual,
    "vmap": lambda f, x: func.vmap(f, in_dims=2, out_dims=1)(batch(x).permute(1, 2, 0)),
    "vmap of vmap": lambda f, x: func.vmap(func.vmap(f), in_dims=1)(batch(batch(x))),
    "vmap of grad": lambda f, x: func.vmap(func.grad(total(f)))(batch(x)),
    "grad of vmap": lambda f, x: func.grad(total(func.vmap(f)))(batch(x)),
    "grad of grad": lambda f, x: func.grad(total(func.grad(total(f))))(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(total(f))(x),
}


def check_transform(name, mesh):
    transform, x, weight = TRANSFORMS[name], torch.randn(5, 4), torch.randn(4, 7)
    expected, f = transform(layer(weight), x), layer(sl.shard(weight, "RS1", mesh))
    same(transform(f, sl.shard(x, "S0R", mesh)), expected, **CLOSE)
    same(transform(lambda plain: f(sl.shard(plain, "S0S1", mesh)), x), expected, **CLOSE)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_one_devices_values(name):
    check_transform(name, MESH)


@pytest.mark.parametrize("name", ["grad", "jvp", "dual", "vmap of grad", "jacrev"])
def test_jit_of_a_transform(name):
    weight = torch.randn(4, 7)
    run = sl.jit(functools.partial(TRANSFORMS[name], layer(sl.shard(weight, "RS1", MESH))))
    for x in torch.randn(2, 5, 4):
        same(run(sl.shard(x.clone(), "S0R", MESH)), TRANSFORMS[name](layer(weight), x), **CLOSE)
    assert run.traces == 1


@pytest.mark.parametrize("name", ["vjp", "jvp", "vmap", "vmap of grad", "grad of grad", "hessian"])
def test_a_transform_of_jit_runs_op_by_op_and_says_so(name):
    x, weight = torch.randn(5, 4), torch.randn(4, 7)
    with pytest.warns(sl.FallbackWarning, match="jit the transformed function"):
        found = TRANSFORMS[name](sl.jit(layer(sl.shard(weight, "RS1", MESH))), sl.shard(x, "S0R", MESH))
    same(found, TRANSFORMS[name](layer(weight), x), **CLOSE)


def test_grad_of_jit_stays_differentiable_for_autograd():
    x, weight = torch.randn(5, 4), torch.randn(4, 7, requires_grad=True)
    sharded = sl.shard(weight.detach(), "RS1", MESH).requires_grad_()
    func.grad(total(layer(weight)))(x).square().sum().backward()
    with pytest.warns(sl.FallbackWarning, match="detach the inputs"):
        slope = func.grad(total(sl.jit(layer(sharded))))(sl.shard(x, "S0R", MESH))
    slope.square().sum().backward()
    same(sharded.grad, weight.grad, **CLOSE)


def test_a_second_derivative_through_a_program_is_refused_and_not_lost():
    square, scale = sl.jit(torch.square), torch.tensor(3.0, requires_grad=True)
    slope = func.grad(lambda x: (square(x) * scale).sum())(sl.ones((4,), "S0", MESH))
    same(slope, torch.full((4,), 6.0))
    with pytest.raises(sl.ShardingError, match="second derivative"):
        slope.sum().backward()


def test_grad_of_jit_with_wrappers_that_it_captures():
    def loss(x, hold):
        held = hold(x)
        return sl.jit(lambda y: y * held[0])(x).sum()

    x = sl.full((4,), 3.0, "S0", MESH)
    same(func.grad(loss)(x, lambda x: [x]), torch.full((4,), 6.0))
    with pytest.warns(sl.FallbackWarning):
        same(func.grad(loss)(x, lambda x: (x,)), torch.full((4,), 6.0))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(12, 6), nn.LayerNorm(6)
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)

    def forward(self, ids):
        x = self.table(ids)
        return (x + self.down(self.up(self.norm(x)).tanh())).square().mean()


MEGATRON = {"table.weight": "S1R", "up.weight": "S1R", "up.bias": "S1", "down.weight": "RS1"}
RECIPES = {  # the specs of the parameters and of the batch, and the bytes that the busiest rank receives in a step
    "data parallel": ({}, "S0R", 984),
    "fully sharded": ({"*": "S0..."}, "S0R", 1296),
    "megatron": (MEGATRON, "S0R", 1528),
    "megatron with a split sequence": (MEGATRON, "S0S1", 1896),
}


def prepared(recipe, mesh=MESH):
    """A sharded model, its batch, its loss as a function of both, and the plain model's gradients."""
    plain, ids = Model(), torch.randint(12, (4, 6))
    model = sl.shard_module(copy.deepcopy(plain), RECIPES[recipe][0], mesh)
    plain(ids).backward()
    return model, sl.shard(ids, RECIPES[recipe][1], mesh), functools.partial(func.functional_call, model), plain


def detached(model):
    return {name: p.detach() for name, p in model.named_parameters()}


def check_training(recipe, mesh, differentiate=func.grad):
    model, ids, loss, plain = prepared(recipe, mesh)
    _, ordinary = sent(lambda: model(ids).backward())
    parameters, gradient = detached(model), differentiate(loss)
    for step in range(2):  # in the second, the parameters must still have their roles
        grads, received = sent(lambda parameters=parameters: gradient(parameters, ids))
        assert received == ordinary
        if step == 0:
            same(grads, gradients(plain), **CLOSE)
        parameters = {name: p - 0.1 * grads[name] for name, p in parameters.items()}
        assert all(
            grads[name].sharding == parameters[name].sharding == p.sharding for name, p in detached(model).items()
        )
    return max(ordinary)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_functional_step_sends_what_backward_does(recipe):
    assert check_training(recipe, MESH) == RECIPES[recipe][2]


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda loss: torch.no_grad()(func.grad(loss)),
        lambda loss: lambda p, ids: func.vjp(lambda p: loss(p, ids), p)[1](torch.ones(()))[0],
        lambda loss: sl.jit(func.grad(loss)),
        lambda loss: func.grad(sl.jit(loss)),
    ],
    ids=["without grad mode", "vjp", "jit of grad", "grad of jit"],
)
def test_other_ways_to_a_gradient_send_the_same(differentiate):
    check_training("fully sharded", MESH, differentiate)


def test_small_gradients_share_a_bucket_and_a_large_one_leaves_during_backward():
    def loss(weights, x):
        return (((x * weights[0] + weights[1]) @ weights[2]) * weights[3]).square().sum()

    weights = [sl.ones(shape, "...", MESH) for shape in [(512,), (512,), (512, 512), (512,)]]
    with sl.record() as graph:
        func.grad(loss)(weights, sl.ones((2, 512), "S0R", MESH))
    assert [(len(node.plans), node.backward) for node in graph.nodes if node.plans] == [(1, True), (3, False)]


def test_the_gradient_of_a_mean_is_made_split():
    x = sl.ones((6, 6), "S0S1", MESH)
    with sl.record() as graph:
        func.grad(lambda x: (2 * x).mean())(x)
    assert [str(node.strategy.outputs[0]) for node in graph.nodes if "expand" in node.op] == ["S0S1"]


def test_a_write_to_a_slice_gathers_nothing():
    def loss(x):
        y = x * 2
        y[:, :2] *= x[:, 2:]
        return y.sum()

    x = torch.randn(6, 4)
    grad, received = sent(lambda: func.grad(loss)(sl.shard(x, "S0R", MESH)))
    same(grad, func.grad(loss)(x))
    assert max(received) == 0


def test_a_plain_value_gets_a_plain_gradient():
    grad = func.grad(lambda scale: (sl.ones((4, 3), "S0S1", MESH) * scale).sum())(torch.ones(3))
    assert type(grad) is torch.Tensor and grad.tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("recipe", "wrap", "spec", "received"),
    [
        ("data parallel", lambda fn: fn, "S0RR", 0),
        ("data parallel", sl.jit, "S0RR", 0),
        ("fully sharded", lambda fn: fn, "S0RR", 792),
        ("megatron", lambda fn: fn, "S0S1R", 1216),
    ],
)
def test_per_sample_gradients_stay_with_their_samples(recipe, wrap, spec, received):
    model, ids, loss, plain = prepared(recipe)
    grads, counts = sent(lambda: wrap(func.vmap(func.grad(loss), in_dims=(None, 0)))(detached(model), ids))
    expected = func.vmap(func.grad(functools.partial(func.functional_call, plain)), in_dims=(None, 0))
    same(grads, expected(detached(plain), ids.full()), **CLOSE)
    assert (spec_of(grads["up.weight"]), max(counts)) == (spec, received)


def test_per_sample_gradients_of_a_table_with_padding_under_two_vmaps():
    gradient = func.grad(lambda table, ids: nn.functional.embedding(ids, table, padding_idx=1).square().sum())
    run = func.vmap(func.vmap(gradient, in_dims=(None, 0)), in_dims=(None, 1))
    table, ids = torch.randn(4, 3), torch.randint(4, (3, 2, 5))
    same(run(sl.shard(table, "RR", MESH), sl.shard(ids, "RS1S0", MESH)), run(table, ids))


def test_a_tangent_of_gradients_of_which_one_is_constant():
    def curvature(x, v):
        slopes = func.grad(lambda a, b: ((a * x).square() + b * x).sum(), (0, 1))
        return func.jvp(lambda a: slopes(a, v), (v,), (v,))

    x, v = torch.randn(6, 4), torch.randn(4)
    same(curvature(sl.shard(x, "S0R", MESH), sl.shard(v, "R", MESH)), curvature(x, v), **CLOSE)


def test_jit_leaves_a_module_alone_that_it_first_meets_in_functional_call():
    model, ids, _, plain = prepared("fully sharded")
    hidden = functools.cache(lambda: model)
    before = list(hidden().parameters())
    run = sl.jit(func.grad(lambda parameters: func.functional_call(hidden(), parameters, ids)))
    same(run(detached(model)), gradients(plain), **CLOSE)
    assert list(map(id, model.parameters())) == list(map(id, before))


@pytest.mark.parametrize(
    ("spec", "whole", "received"), [("S1R", "S1S0R", 0), ("S0R", "S0RR", 3 * 2 * 3 * 4), ("RR+P1", "RS0R+P1", 0)]
)
def test_under_vmap_a_spec_is_for_the_dimensions_that_the_function_sees(spec, whole, received):
    def move(row):
        assert sl.layout_of(row) == sl.Layout((6, 3), "RR", MESH)
        moved = sl.reshard(row, spec)
        assert spec_of(moved) == spec
        return moved

    x = sl.randn((6, 4, 3), "RS0R", MESH)
    found, counts = sent(lambda: func.vmap(move, in_dims=1, out_dims=1)(x))
    same(found, x)
    assert (spec_of(found), max(counts)) == (whole, received)


def test_a_gradient_returns_to_the_split_of_its_batch():
    x = sl.randn((4, 6), "S0R", MESH)
    grad, received = sent(lambda: func.vmap(func.grad(lambda row: sl.reshard(row, "S0").square().sum()))(x))
    same(grad, 2 * x)
    assert (spec_of(grad), max(received)) == ("S0R", 2 * (2 * 3 * 4))


def test_tangents_send_nothing_of_their_own_and_take_their_values_layout():
    x = sl.randn((6, 4), "S0S1", MESH)[:, :]
    (_, tangent), received = sent(lambda: func.jvp(lambda x: x + 1, (x,), (torch.ones(6, 4),)))
    same(tangent, torch.ones(6, 4))
    assert (spec_of(tangent), max(received)) == ("S0S1", 0)


def test_factories_inside_a_transform():
    def loss(x):
        found = sl.zeros((4,), "S0", MESH)
        found += x * sl.arange(4, "S0", MESH)
        return found.sum()

    same(func.grad(loss)(torch.ones(4)), torch.arange(4.0))
    drawn = func.vmap(lambda x: x + sl.rand((4,), "S0", MESH), randomness="different")(torch.zeros(2, 4)).full()
    assert drawn.unique().numel() == 8


def from_local(x):
    return sl.from_local([x[:1], x[1:] * x[:1]], "S0R", sl.Mesh(2))


def from_shards(x):
    return sl.from_shards([sl.Shard(x[:1], (0, 0)), sl.Shard(x[1:] * x[:1], (1, 0))], (5, 4), "S0S1", MESH)


@pytest.mark.parametrize("join", [from_local, from_shards])
@pytest.mark.parametrize("name", ["dual", "vmap of grad", "grad of grad", "hessian"])
def test_joining_pieces_under_a_transform(join, name):
    x, transform = torch.randn(5, 4), TRANSFORMS[name]
    expected = transform(lambda x: torch.cat([x[:1], x[1:] * x[:1]]).sin().sum(1), x)
    same(transform(lambda x: join(x).sin().sum(1), x), expected, **CLOSE)


@pytest.mark.filterwarnings("ignore:Attempted to insert")
@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("functionalize", lambda f, x: func.functionalize(f)(x)),
        ("linearize", func.linearize),
        ("linearize", lambda f, x: func.linearize(torch.sin, x)),
        ("vectorize=True", lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True)),
    ],
)
def test_a_transform_that_cannot_move_a_tensor_is_refused_by_name(name, run):
    with pytest.raises(sl.ShardingError, match=name):
        run(lambda x: sl.reshard(x, "S1"), sl.ones((4,), "S0", MESH))


def test_dynamo_still_traces_grad_of_plain_tensors():
    compiled = torch.compile(func.grad(lambda x: x.square().sum()), backend="eager", fullgraph=True)
    same(compiled(torch.ones(3)), torch.full((3,), 2.0))
