"""`shard_map`: values, gradients and bytes; with `jit`, `price` and the transforms; and its refusals."""

import importlib
import json
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, exact, numbered, same
from placement import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang import testing
from shardlang.graph.evaluator import without_collection

MESH, LINE = sl.Mesh((2, 3), ("dp", "tp")), sl.Mesh(4, "x")
EXAMPLES = ["collective_matmul", "ring_attention", "sample_sort", "functional_training"]
MLP_SPECS = ("S{dp}R", "RS{tp}", "S{tp}R", "R")
RUNS = {
    "eager": lambda fn: fn,
    "jit": sl.jit,
    "checkpoint": lambda fn: lambda *args: checkpoint(fn, *args, use_reentrant=False),
    "jit of a checkpoint": lambda fn: sl.jit(lambda *args: checkpoint(fn, *args, use_reentrant=False)),
}
each_run = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)


def run_example(name, mesh):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples" / "per_shard")
        example = importlib.import_module(name)
    torch.manual_seed(0)
    with sl.record() as graph:
        same(*example.compare(mesh), rtol=1e-4, atol=1e-4)
    return graph.received


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("ranks", [4, 7])
def test_an_example(name, ranks):
    assert max(run_example(name, sl.Mesh(ranks, "x"))) > 0


def plain_mlp(x, up, down, bias):
    return F.gelu(x @ up) @ down + bias + x


@sl.shard_map(in_specs=MLP_SPECS, out_specs="S{dp}R")
def mlp(x, up, down, bias):
    return sl.psum(F.gelu(x @ up) @ down, "tp") + bias + x


def mlp_operands(mesh, rows=5, width=4, hidden=7):
    plain = [
        torch.randn(shape, dtype=torch.float64) for shape in [(rows, width), (width, hidden), (hidden, width), (width,)]
    ]
    return [x.requires_grad_() for x in sl.shard(plain, MLP_SPECS, mesh)], [x.requires_grad_() for x in plain]


def with_gradients(fn, operands):
    y = fn(*operands)
    y.square().sum().backward()
    return y, [x.grad for x in operands]


@each_run
def test_an_mlp_has_one_devices_gradients(run):
    sharded, plain = mlp_operands(MESH)
    same(with_gradients(run(mlp), sharded), with_gradients(plain_mlp, plain))


@pytest.mark.parametrize("run", [lambda fn: fn, sl.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("layers", [1, 2])
def test_an_mlp_sends_megatrons_bytes(run, layers):
    def stack(x, *weights):
        for _ in range(layers):
            x = mlp.__wrapped__(x, *weights)
        return x

    (x, up, down, bias), _ = mlp_operands(sl.Mesh((1, 4), ("dp", "tp")), 8, 16, 64)
    bias.requires_grad_(layers == 1)  # a bias that two layers share has no proof of being replicated
    with sl.record() as graph:
        with_gradients(run(sl.shard_map(stack, MLP_SPECS, "S{dp}R")), [x, up, down, bias])
    all_reduce = 2 * (8 * 16 * 8) * 3 // 4
    assert graph.received == (2 * layers * all_reduce,) * 4


@pytest.mark.parametrize(
    "after",
    [
        lambda y, i: y * (i + 1.0) / (i + 1.0) if i else y,
        lambda y, i: y.register_hook(lambda grad: grad * (1 + i - 1.5)) and y + 0,
        lambda y, i: y.detach() if i else 4 * y - 3 * y.detach(),
    ],
    ids=["other ops", "a hook", "used on one rank"],
)
def test_a_gradient_that_differs_between_ranks_is_sent(after):
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    y = sl.shard_map(lambda x: after(sl.psum(x.sum(0), 0), sl.axis_index(0)), "S0R", "R", LINE)(x)
    same(torch.autograd.grad(y.full().square().sum(), x), torch.autograd.grad(x.sum(0).square().sum(), x))


@each_run
@pytest.mark.parametrize(
    ("body", "in_spec", "out_spec", "plain"),
    [
        (lambda x: x.sum(0), "S0R", "R+P0", lambda x: x.sum(0)),
        (lambda x: x.amax(0), "S0R", "R+P0:max", lambda x: x.amax(0)),
        (lambda x: x * 2, "RR+P1", "RR+P1", lambda x: x * 2),
        (lambda x: sl.psum(x, 1).sin(), "S0R+P1", "S0R", torch.sin),
        (lambda x: x.sin(), "RR", "RR", torch.sin),
        (lambda x: x.sin(), "RR", "S1R", lambda x: x.sin().repeat(3, 1)),
        (lambda x: sl.psum(x, (0, 1)), "RR", "RR", lambda x: 6 * x),
        (lambda x: sl.all_gather(x, (1, 0)), "S10R", "RR", lambda x: x * 1),
        (lambda x: x.t(), "S0S1", "S1S0", torch.t),
        (lambda x: x.exp(), "R(2*S1)", "R(2*S1)", torch.exp),
        (lambda x: x[1:, 1:], "S0S1", "S0S1", lambda x: x[[1, 2, 4]][:, 1::2]),
    ],
)
def test_specs(body, in_spec, out_spec, plain, run):
    x = torch.randn(5, 6, dtype=torch.float64)
    mapped = run(sl.shard_map(body, in_spec, out_spec))
    found = with_gradients(mapped, [sl.shard(x, "S1S0", MESH).requires_grad_()])
    same(found, with_gradients(plain, [x.requires_grad_()]))
    assert found[0].sharding == sl.Layout(found[0].shape, out_spec, MESH, x.dtype)


def test_pytrees_constants_and_plain_tensors():
    seen = []

    @sl.shard_map(({"w": "RS0", "rest": "..."}, "S0R", None), {"y": "S0", "more": "..."}, LINE)
    def fn(params, x, scale, *, shift):
        seen.append((type(x), len(x), params["w"].shape[1], params["rest"][1]))
        return {"y": x.sum(1) * scale + shift, "more": (params["rest"][0], None)}

    x = numbered((5, 2))
    found = fn({"w": torch.ones(2, 3), "rest": [torch.ones(()), "text"]}, x, 2, shift=1)
    assert seen == [(torch.Tensor, rows, columns, "text") for rows, columns in [(2, 1), (2, 1), (1, 1), (0, 0)]]
    assert found["more"][1] is None
    same((found["y"], found["more"][0]), (x.sum(1) * 2 + 1, torch.ones(())))


@pytest.mark.parametrize("backward", [False, True])
def test_what_the_body_saved_is_freed_without_the_garbage_collector(backward):
    saved = []

    def body(x):
        saved.append(weakref.ref((hidden := x.sin()).untyped_storage()))
        return sl.psum(hidden.cos(), 0)

    mapped, x = sl.shard_map(body, "S0", "R"), sl.ones((4,), "S0", LINE, requires_grad=True)
    mapped(x).sum().backward()
    with without_collection():
        y = mapped(x)
        assert all(reference() is not None for reference in saved[4:])
        y = y.sum().backward() or y if backward else None
        assert all(reference() is None for reference in saved[4:])


def test_a_function_of_no_tensors():
    exact(sl.shard_map(lambda: torch.tensor([sl.axis_index("x")]), (), "S0", LINE)(), torch.arange(4))


def test_what_has_no_gradient_gets_none():
    x, unused = (sl.ones((4,), "S0", LINE, requires_grad=True) for _ in range(2))
    y, constant = sl.shard_map(lambda x, _: (x * 2, sl.all_gather(x.detach(), 0)), "S0", ("S0", "R"))(x, unused)
    with sl.record() as graph:
        y.sum().backward()
    assert not constant.requires_grad and unused.grad is None and graph.received == (0,) * 4


@each_run
def test_a_result_may_be_written_to(run):
    x = torch.randn(5, dtype=torch.float64)
    found = with_gradients(
        run(lambda x: sl.shard_map(torch.tanh, "S0", "S0")(x).mul_(2)), [sl.shard(x, "S0", LINE).requires_grad_()]
    )
    same(found, with_gradients(lambda x: x.tanh() * 2, [x.requires_grad_()]))


@pytest.mark.parametrize("run", [lambda fn: fn, sl.jit, torch.inference_mode()], ids=["eager", "jit", "inference"])
@pytest.mark.parametrize("spec", ["S0", "R", None])
def test_a_write_to_an_argument_reaches_the_caller(run, spec):
    def update(total, x):
        total.data += sl.psum(x.sum(), 0)

    total, step = numbered((5,)), run(lambda total, x: sl.shard_map(update, "S0", None)(total, x))
    own = sl.shard(total, spec, LINE) if spec else total.clone()
    for _ in range(2):
        assert step(own, sl.ones((3,), "S0", LINE)) is None
    same(own, total + 6)


@pytest.mark.parametrize("run", [lambda fn: fn, sl.jit], ids=["eager", "jit"])
def test_autograd_follows_a_write(run):
    def fn(x, relu):
        hidden = x * 2
        return relu(hidden) + hidden.sin()

    x, mapped = torch.randn(5), sl.shard_map(lambda x: torch.relu_(x) * 3, "S0", "S0")
    found = with_gradients(run(lambda x: fn(x, mapped)), [sl.shard(x, "R", LINE).requires_grad_()])
    same(found, with_gradients(lambda x: fn(x, lambda x: torch.relu_(x) * 3), [x.requires_grad_()]))


def test_the_callers_modes_hold_on_every_rank():
    def modes(x):
        sl.psum(x, 0)
        return [
            torch.tensor([flag]) for flag in (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        ], x @ x.t()

    mapped, x = sl.shard_map(modes, "RR", "S0..."), sl.ones((1, 1), "RR", LINE)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        flags, y = mapped(x)
    assert y.dtype == torch.bfloat16 and [flag.tolist() for flag in flags] == [[False] * 4] * 2
    with torch.inference_mode():
        assert mapped(x)[0][1].tolist() == [True] * 4
    assert mapped(x)[0][0].tolist() == [True] * 4


@pytest.mark.parametrize("run", [lambda fn: fn, sl.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("how", ["func", "autograd", "backward twice"])
def test_a_body_takes_gradients_itself(run, how):
    def loss(w, x):
        return sl.psum((x @ w).square().sum(), "x") / sl.axis_size("x")

    @sl.shard_map(in_specs=("R", "S0R"), out_specs="R")
    def gradient(w, x):
        if how == "func":
            return sl.psum(torch.func.grad(loss)(w, x), "x")
        w = w.detach().requires_grad_()
        if how == "autograd":
            return sl.psum(torch.autograd.grad(loss(w, x), w)[0], "x")
        loss(w, x[:1]).backward()
        loss(w, x[1:]).backward()
        return sl.psum(w.grad, "x")

    w, x, step = torch.randn(3), torch.randn(6, 3), run(gradient)
    for _ in range(3):
        same(step(sl.shard(w, "R", LINE), sl.shard(x, "S0R", LINE)), 2 * x.t() @ x @ w)


@pytest.mark.parametrize("run", [lambda fn: fn, sl.jit], ids=["eager", "jit"])
def test_a_module_with_collectives_under_functional_call(run):
    def body(params, x):
        sl.psum(x.detach(), "tp")
        return torch.func.functional_call(model, params, (x,))

    model = nn.Sequential(*(Layer(4, 7, mlp.__wrapped__) for _ in range(2))).double()
    plain, x = dict(model.named_parameters()), torch.randn(5, 4, dtype=torch.float64)
    specs = {name: SPECS.get(name[2:], "R") for name in plain}
    found = run(sl.shard_map(body, (specs, "S{dp}R"), "S{dp}R"))(sl.shard(plain, specs, MESH), x)
    assert all(now is before for now, before in zip(model.parameters(), plain.values(), strict=True))
    for layer in model:
        x = plain_mlp(x * layer.bias, layer.up, layer.down, layer.bias)
    same(*((y, torch.autograd.grad(y.sin().sum(), [*plain.values()])) for y in (found, x)))


def test_a_checkpoint_inside_the_body():
    def body(x):
        return checkpoint(lambda x: sl.psum(x.sin().sum(), 0).cos() * x, x, use_reentrant=False)

    x = torch.randn(5, dtype=torch.float64)
    for run in (lambda fn: fn, sl.jit):
        found = with_gradients(run(sl.shard_map(body, "S0", "S0")), [sl.shard(x, "S0", LINE).requires_grad_()])
        same(found, with_gradients(lambda x: x.sin().sum().cos() * x, [x.clone().requires_grad_()]))


@each_run
def test_random_numbers_differ_by_shard_and_backward_sees_the_same(run):
    mapped = run(sl.shard_map(lambda x: F.dropout(x, 0.5), "S0", "S0"))
    masks = []
    for seed in (0, None, 0):
        seed is None or torch.manual_seed(seed)
        y, (grad,) = with_gradients(mapped, [sl.ones((128,), "S0", MESH, requires_grad=True)])
        same(grad, 2 * y * y)
        masks.append(y.detach().shards)
    first, second, again = masks
    assert torch.equal(first[0], first[1]) and not torch.equal(first[0], first[3])
    assert torch.equal(first[0], again[0]) and not torch.equal(first[0], second[0])


def test_a_body_that_draws_nothing_leaves_the_generator_alone():
    operands, before = mlp_operands(MESH)[0], torch.get_rng_state()
    with_gradients(mlp, operands)
    assert torch.equal(torch.get_rng_state(), before)


def as_function_of_x(transform):
    def tangent(fn, x):
        return torch.func.jvp(fn, (x,), (x.cos(),))

    def dual(fn, x):
        with torch.autograd.forward_ad.dual_level():
            return tuple(torch.autograd.forward_ad.unpack_dual(fn(torch.autograd.forward_ad.make_dual(x, x.cos()))))

    def summed(fn):
        return lambda x: fn(x).sin().sum()

    func = torch.func
    return {
        "grad": lambda fn, x: func.grad(summed(fn))(x),
        "jit of grad": lambda fn, x: sl.jit(func.grad(summed(fn)))(x),
        "grad of jit": lambda fn, x: func.grad(summed(sl.jit(fn)))(x),
        "grad of grad": lambda fn, x: func.grad(summed(func.grad(summed(fn))))(x),
        "vjp": lambda fn, x: (lambda y, pull: (pull(y), pull(y.cos())))(*func.vjp(fn, x)),
        "jvp": tangent,
        "dual": dual,
        "grad of jvp": lambda fn, x: func.grad(lambda x: tangent(fn, x)[1].sin().sum())(x),
        "jvp of jvp": lambda fn, x: tangent(lambda x: tangent(fn, x)[1], x),
        "vmap": lambda fn, x: func.vmap(fn, 1, 2)(torch.stack([x, x * 2, x * 3], 1)),
        "vmap of grad": lambda fn, x: func.vmap(func.grad(summed(fn)))(torch.stack([x, x * 2])),
        "grad of vmap": lambda fn, x: func.grad(summed(func.vmap(fn)))(torch.stack([x, x * 2])),
        "jacrev": lambda fn, x: func.jacrev(fn)(x),
        "jacfwd": lambda fn, x: func.jacfwd(fn)(x),
        "hessian": lambda fn, x: func.hessian(summed(fn))(x),
    }[transform]


TRANSFORMS = ["grad", "jit of grad", "grad of jit", "grad of grad", "vjp", "jvp", "dual", "grad of jvp", "jvp of jvp"]
TRANSFORMS += ["vmap", "vmap of grad", "grad of vmap", "jacrev", "jacfwd", "hessian"]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform(transform):
    (x, *weights), (plain, *plain_weights) = ([t.detach() for t in side] for side in mlp_operands(MESH, 3, 2, 4))
    apply = as_function_of_x(transform)
    same(apply(lambda x: mlp(x, *weights), x), apply(lambda x: plain_mlp(x, *plain_weights), plain))


@pytest.mark.parametrize("transform", ["grad", "jvp", "dual"])
def test_a_transform_sends_no_more_than_backward(transform):
    x, *weights = (t.detach() for t in mlp_operands(sl.Mesh((1, 4), ("dp", "tp")), 8, 16, 64)[0])
    with sl.record() as graph:
        as_function_of_x(transform)(lambda x: mlp(x, *weights), x)
    assert graph.received == (2 * 2 * (8 * 16 * 8) * 3 // 4,) * 4


def test_jit_replays_the_trace_and_guards_what_the_body_reads():
    calls, settings = [], {"scale": 2.0, "shift": torch.ones(1)}

    def fn(x):
        local = torch.arange(1.0, 2.0) * 5
        return sl.shard_map(
            lambda x: calls.append(1) or sl.psum(x * settings["scale"] + settings["shift"] + local, 0), "S0", "R"
        )(x)

    jitted, x = sl.jit(fn), sl.ones((4,), "S0", LINE)
    assert jitted(x).item() == 32
    traced = len(calls)
    settings["shift"] = torch.zeros(1)
    assert jitted(x).item() == 28 and len(calls) == traced and jitted.traces == 1
    settings["scale"] = 3.0
    assert jitted(x).item() == 32 and jitted.traces == 2


@pytest.mark.filterwarnings("error::shardlang.FallbackWarning")
def test_jit_runs_a_body_that_needs_data_as_one_step():
    def body(x):
        total = sl.psum(x.sum(), 0)
        return x * total if total.item() > 0 else x - sl.pmax(x.amax(), 0)

    def plain(x):
        return x * x.sum() if x.sum() > 0 else x - x.amax()

    outer, mapped = [], sl.shard_map(body, "S0", "S0")
    jitted = sl.jit(lambda x: outer.append(1) or mapped(x * 2))
    for sign in (1, 1, -1, 1):
        traced = len(outer)
        x, received = torch.rand(8, dtype=torch.float64) * sign, []
        for fn in (jitted, lambda x: mapped(x * 2)):
            with sl.record() as graph:
                found = with_gradients(fn, [sl.shard(x, "S0", LINE).requires_grad_()])
            received.append(graph.received)
            same(found, with_gradients(lambda x: plain(x * 2), [x.clone().requires_grad_()]))
        assert received[0] == received[1]
    assert len(outer) == traced


def test_jit_gives_way_when_a_results_shape_changes():
    jitted = sl.jit(lambda x: sl.shard_map(lambda x: x[x > 0], "S0", "S0")(x) * 2)
    for values in ([1.0, -1, 2, -2], [-1.0, 3, 4, -2]):
        same(jitted(sl.shard(x := torch.tensor(values), "S0", LINE)), x[x > 0] * 2)
    with pytest.warns(sl.FallbackWarning, match="depends on the data"):
        same(jitted(sl.ones((4,), "S0", LINE)), torch.full((4,), 2.0))


def test_jit_gives_way_when_an_opaque_step_closes_over_a_loops_variable():
    def fn(x):
        for scale in (2, 3):
            x = sl.shard_map(lambda x: x * scale + 0 * torch.rand_like(x), "S0", "S0")(x)  # noqa: B023
        return x

    with pytest.warns(sl.FallbackWarning, match="closes over scale"):
        same(sl.jit(fn)(sl.ones((4,), "S0", LINE)), torch.full((4,), 6.0))


class Layer(nn.Module):
    def __init__(self, width, hidden, body=mlp):
        super().__init__()
        self.up, self.down, self.bias = (
            nn.Parameter(torch.randn(s)) for s in [(width, hidden), (hidden, width), (width,)]
        )
        self.body = body

    def forward(self, x):
        return self.body(x * self.bias, self.up, self.down, self.bias)


SPECS = {"up": "RS{tp}", "down": "S{tp}R"}


def test_price_sees_the_collectives_the_arithmetic_and_the_memory_at_real_sizes():
    mesh = sl.Mesh((64, 8), ("dp", "tp"))
    with torch.device("meta"):
        x, layers = torch.empty(64 * 4096, 4096), [Layer(4096, 14336, body) for body in (mlp, plain_mlp)]
    mapped, unedited = (sl.price(layer, (x,), mesh, SPECS, inputs={"0": "S{dp}R"}) for layer in layers)
    assert max(mapped.received) == pytest.approx(max(unedited.received), rel=0.001)
    assert mapped.estimate.compute_seconds == pytest.approx(unedited.estimate.compute_seconds, rel=0.15)
    assert mapped.peak == pytest.approx(unedited.peak, rel=0.3)


def test_price_the_report_and_auto_shard(tmp_path):
    layer, x = Layer(4, 7), torch.randn(5, 4)
    priced = sl.price(layer, (x,), MESH, SPECS, inputs={"0": "S{dp}R"})
    priced.save(tmp_path / "report.html")
    priced.save(tmp_path / "report.json")
    assert '"psum"' in json.dumps(json.loads((tmp_path / "report.json").read_text()))
    expected = plain_mlp(x * layer.bias, layer.up, layer.down, layer.bias)
    same(sl.auto_shard(layer, (x,), MESH).apply(layer)(x), expected)
    with pytest.raises(sl.ShardingError, match="cannot run without data"):
        sl.price(Layer(4, 7, sl.shard_map(lambda x, *_: x[x.sum(1) > 0], MLP_SPECS, "S0R")), (x,), MESH, SPECS)


def test_strict_refuses_an_argument_that_is_not_in_place():
    with sl.strict(), pytest.raises(sl.ShardingError, match=r"shard_map.*would move data"):
        sl.shard_map(torch.sin, "RS0", "RS0")(sl.ones((4, 4), "S0R", LINE))


def test_check_op_compares_with_a_reference():
    def centred(x):
        return x - sl.psum(x.sum(0), "x") / sl.psum(len(x), "x")

    def plain(x):
        return x - x.mean(0)

    testing.check_op(sl.shard_map(centred, "S{x}R", "S{x}R"), torch.randn(5, 4), reference=plain)
    wrong = sl.shard_map(lambda x: x - sl.pmean(x.mean(0), "x"), "S{x}R", "S{x}R")
    for options in ({"reference": plain}, {}):
        with pytest.raises(AssertionError, match="does not give one device's answer"):
            testing.check_op(wrong, torch.randn(5, 4), **options)


def first(x):
    return sl.axis_index(0) == 0


def last(x):
    return sl.axis_index(0) == sl.axis_size(0) - 1


def fails(x):
    raise KeyError("no such thing")


HIDDEN = torch.ones((), requires_grad=True)
MISTAKES = {
    "different steps(?s:.*)psum(?s:.*)pmax": lambda x: sl.psum(x, 0) if first(x) else sl.pmax(x, 0),
    "different steps(?s:.*)rank 0: returned": lambda x: x if first(x) else sl.psum(x, 0),
    "different steps(?s:.*)rank 3: returned": lambda x: x if last(x) else sl.psum(x, 0),
    "different steps(?s:.*)float64": lambda x: sl.psum(x.double() if last(x) else x, 0),
    "different steps(?s:.*)pairs": lambda x: sl.ppermute(x, 0, [(0, sl.axis_index(0))]),
    "no such thing": lambda x: fails(x) if last(x) else sl.psum(x, 0),
    "no such th": lambda x: sl.psum(x, 0) + (fails(x) if first(x) else 0),
    "has no axis 'y'": lambda x: sl.psum(x, "y"),
    "names a mesh axis twice": lambda x: sl.psum(x, ("x", 0)),
    r"got shapes \(2,\) on rank 0 and \(1,\) on rank 3": lambda x: sl.psum(x[:1] if last(x) else x, 0),
    "got dimension 1": lambda x: sl.all_gather(x, 0, 1),
    "each at most once": lambda x: sl.ppermute(x, 0, [(0, 1), (2, 1)]),
    "add up to the number of rows": lambda x: sl.ragged_all_to_all(x, 0, [1, 1, 1, 1])[0],
    "differs between ranks in dtype": lambda x: x.double() if last(x) else x,
    "different structures": lambda x: (x, x) if last(x) else x,
    "returned a str": lambda x: "done",
    "reads a tensor that needs a gradient": lambda x: x * HIDDEN,
    "inside per-shard code": lambda x: sl.shard_map(torch.sin, "R", "R", LINE)(x),
}


def check_mistake(message, mesh):
    x = sl.shard(numbered((8,)), "S0", mesh)
    with pytest.raises((sl.ShardingError, KeyError), match=message):
        sl.shard_map(MISTAKES[message], "S0", "S0")(x)
    exact(sl.shard_map(lambda x: sl.psum(x.sum(), 0), "S0", "")(x), torch.tensor(36.0))


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_an_error_and_leaves_no_thread(message):
    threads = threading.active_count()
    check_mistake(message, LINE)
    assert threading.active_count() == threads


@pytest.mark.parametrize("run", [lambda fn: fn, sl.jit], ids=["eager", "jit"])
def test_a_result_must_be_replicated_as_its_spec_says(run):
    x = sl.shard(numbered((6, 6)), "S0S1", MESH)
    with pytest.raises(sl.ShardingError, match=r"result\[1\] .* not replicated over mesh axis tp"):
        run(sl.shard_map(lambda x: (x, sl.psum(x, "dp")), "S0S1", ("S0S1", "RR")))(x)
    with pytest.raises(sl.ShardingError, match="sizes in dimension 0"):
        run(sl.shard_map(lambda x: x[sl.axis_index("tp") :], "S0S1", "S0S1"))(x)


def test_a_sum_that_went_round_a_ring_counts_as_replicated():
    def ring_sum(x):
        total = x
        for _ in range(3):
            total = total + (x := sl.ppermute(x, 0, [(i, (i + 1) % 4) for i in range(4)]))
        return total

    x = torch.randn(4, 100)
    same(sl.shard_map(ring_sum, "S0R", "RR", LINE)(x), x.sum(0, keepdim=True))


def test_refusals_outside_the_body():
    x = sl.ones((4,), "S0", LINE)
    for call, message in [
        (lambda: sl.psum(x, "x"), "outside a shard_map"),
        (lambda: sl.axis_index("x"), "outside a shard_map"),
        (lambda: sl.shard_map(torch.sin, "S0", "S0")(torch.ones(4)), "pass mesh="),
        (lambda: sl.shard_map(torch.sin, ("S0", "S0"), "S0")(x), "in_specs has length 2"),
        (lambda: sl.shard_map(torch.sin, "S0R", "S0")(x), r"args\[0\].*describes 2 dimensions"),
        (lambda: sl.shard_map(torch.sin, "S0", "S0R")(x), "the result.*describes 2 dimensions"),
        (lambda: sl.shard_map(torch.sin, "S0", ("S0", "S0"))(x), "out_specs is a tuple"),
        (lambda: sl.shard_map(torch.add, "S0", "S0")(x, other=x), "by position"),
        (lambda: sl.shard_map(lambda y: y * x.sum(), "S0", "S0")(x), "was not given"),
        (
            lambda: torch.func.grad(lambda w: sl.shard_map(lambda y: y * w, "S0", "S0")(x).sum())(torch.ones(())),
            "needs a gradient",
        ),
    ]:
        with pytest.raises(sl.ShardingError, match=message), warnings.catch_warnings(action="error"):
            call()
    with pytest.raises(TypeError, match="needs in_specs and out_specs"):
        sl.shard_map(torch.sin)
