"""Rules give plain PyTorch's values and gradients under any layouts, and send no more than they must."""

import pytest
import torch
import torch.nn.functional as F
from helpers import exact, numbered, same
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlang as sl
from shardlang import testing
from shardlang.tensor import dispatch

MESH = sl.Mesh((2, 2))
LABELS = torch.tensor([0, 5, -100, 2, 5])

# Each is a function and its operands' shapes.
OPS = {
    "broadcast": (lambda a, b: (a * b).tanh() + 10, (5, 1, 6), (3, 1)),
    "addmm": (torch.addmm, (6,), (5, 4), (4, 6)),
    "linear": (F.linear, (3, 5, 4), (6, 4), (6,)),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->ik", a, b), (3, 5, 4), (3, 2, 4)),
    "reshape": (lambda x: x.reshape(3, -1).t().reshape(4, 2, 3), (6, 4)),
    "split and cat": (lambda x: torch.cat(x.split(4, 1)[::-1], 1), (5, 12)),
    "slice, pad and flip": (lambda x: F.pad(x[1:, ::2], (2, -1, 0, 3), value=2.0).flip(0, 1), (5, 6)),
    "reductions": (lambda x: (x.mean(0), x.amax(1), x.var(), x.norm(dim=1), x.logsumexp(0), x.prod(1)), (5, 6)),
    "extremes": (lambda x: (*x.max(0), x.argmin(), x.argmax(1)), (5, 6)),
    "softmax": (lambda x: (x.softmax(0), x.log_softmax(1)), (5, 6)),
    "cross entropy": (lambda x: F.cross_entropy(x, LABELS, numbered((6,), x.dtype), label_smoothing=0.1), (5, 6)),
    "logit loss": (F.binary_cross_entropy_with_logits, (5, 6), (5, 6)),
    "embedding": (lambda table: F.embedding(LABELS.abs() % 6, table, padding_idx=2), (6, 4)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (6,), w, b), (5, 6), (6,), (6,)),
    "rms norm": (lambda x, w: F.rms_norm(x, (6,), w), (5, 6), (6,)),
    "group norm": (lambda x, w: F.group_norm(x, 3, w), (2, 6, 5), (6,)),
    "batch norm": (lambda x, w: F.batch_norm(x, None, None, w, training=True), (3, 4, 5), (4,)),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        (2, 6, 5, 4),
        *[(2, 3, 5, 4)] * 2,
    ),
    "convolution": (lambda x, w, b: F.max_pool2d(F.conv2d(x, w, b, groups=2), 2), (3, 4, 5, 5), (6, 2, 2, 2), (6,)),
    "indexing": (lambda x: (x[LABELS[:2] // 2, 1:], x.gather(1, LABELS.abs()[:, None] % 6)), (5, 6)),
    "scatter": (lambda x, y: x.index_add(1, LABELS.abs() % 6, y), (4, 6), (4, 5)),
}


@pytest.mark.parametrize("name", OPS)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_an_op_under_random_layouts(name, data):
    op, *shapes = OPS[name]
    mesh = data.draw(testing.meshes(max_axes=2, max_ranks=8))
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    specs = [data.draw(testing.specs(x.ndim, mesh, pending=["sum"], factored=True, shape=x.shape)) for x in inputs]

    def run(*operands):
        results = op(*operands)
        results = results if isinstance(results, tuple) else (results,)
        return results, torch.autograd.grad(sum(r.sin().sum() for r in results if r.requires_grad), inputs)

    with sl.record() as graph:
        found = run(*(sl.shard(x, spec, mesh) for x, spec in zip(inputs, specs, strict=True)))
    same(found, run(*inputs))
    assert not any(node.fallback for node in graph.nodes)


@pytest.mark.parametrize("name", ["addmm", "softmax", "layer norm", "cross entropy", "embedding"])
def test_an_op_under_every_strategy(name):
    op, *shapes = OPS[name]
    testing.check_op(op, *(torch.randn(shape, dtype=torch.float64) for shape in shapes))


@given(testing.layouts(factored=True, pending=["sum"]), st.data())
def test_any_reshape(layout, data):
    x, sizes, left = numbered(layout.shape), [], torch.Size(layout.shape).numel()
    for _ in range(data.draw(st.integers(0, 3))):
        sizes.append(data.draw(st.sampled_from([n for n in range(1, 14) if left % n == 0])))
        left //= sizes[-1]
    exact(sl.shard(x, layout.spec, layout.mesh).view(*sizes, left), x.view(*sizes, left))


@pytest.mark.parametrize(
    ("shape", "spec", "op", "result"),
    [
        ((4, 6, 8), "S0S1R", lambda x: x.view(24, 8), "(S0:4*S1:6)R"),
        ((4, 6, 8), "S0S1R", lambda x: F.linear(x, torch.ones(3, 8)), "S0S1R"),
        ((5, 576), "R(3*S1*64)", lambda x: x.split(192, 1)[1], "R(S1*64)"),
        ((5, 576), "R(S1*192)", lambda x: x.view(5, 9, 64), "R(S1*3)R"),
        ((5, 128), "RS1", lambda x: torch.cat([x, x, x], 1), "R(3*S1)"),
    ],
)
def test_factors_let_shapes_change_without_sending(shape, spec, op, result):
    x = numbered(shape)
    with sl.strict():
        found = op(sl.shard(x, spec, MESH))
    assert str(found.spec) == result
    exact(found, op(x))


@pytest.mark.parametrize(
    "op", [lambda x: x[1:], lambda x: F.pad(x, (0, 0, 1, 0)), lambda x: x.flip(0), lambda x: x.roll(1, 0)]
)
def test_a_split_dimension_is_not_gathered_to_shift_it(op):
    x = sl.shard(numbered((64, 4)), "S0R", sl.Mesh(4))
    with sl.record() as graph:
        found = op(x)
    assert str(found.spec) != "RR" and max(graph.received) <= 16 * 4 * 4
    exact(found, op(x.full()))


def test_a_pending_sum_is_reduced_once_however_often_it_is_read():
    x = sl.shard(numbered((4, 4)), "RR+P0", MESH)
    with sl.record() as graph:
        _ = x.relu(), x * 2, x.t().exp()
    assert sum(len(node.plans) for node in graph.nodes) == 1


def test_the_strategies_of_where():
    shapes = [(4, 4, 64, 64), (4, 1, 64, 64), (1, 4, 64, 64)]
    dtypes = [torch.bool, torch.float32, torch.float32]
    found = sl.strategies(torch.where, *(sl.Layout(s, "...", MESH, d) for s, d in zip(shapes, dtypes, strict=True)))
    assert len([s for s in found if "S10" not in s.name]) == 25
    assert "S0S1RR = S0S1RR x S0RRR x RS1RR" in [s.name for s in found]
    assert str(sl.recover_broadcast("S0S1R", (4, 2, 8), (4, 1, 8))) == "S0RR"


def test_the_strategies_of_matmul_are_priced_and_the_first_is_taken():
    a, b = sl.Layout((8, 16), "S0R", MESH), sl.Layout((16, 4), "RS1", MESH)
    found = sl.strategies(torch.matmul, a, b)
    assert {"S0S1 = S0R x RS1", "S01R = S01R x RR", "RR+P01 = RS01 x S01R"} <= {s.name for s in found}
    assert [s.seconds for s in found] == sorted(s.seconds for s in found)
    assert sl.propagate(torch.matmul, a, b) == found[0]
    assert found[0].name == "S0S1 = S0R x RS1"


def test_an_op_without_a_rule_warns_once_and_names_the_line():
    x = torch.randn(4, 4)
    with pytest.warns(sl.FallbackWarning, match=r"median.*test_rules\.py:\d+") as warnings:
        found = [sl.shard(x, "S0R", MESH).median() for _ in range(2)]
    assert len(warnings) == 1
    same(found[0], x.median())


OPTIMIZERS = [
    (torch.optim.AdamW, {"foreach": False}),
    (torch.optim.AdamW, {"foreach": True, "amsgrad": True}),
    (torch.optim.AdamW, {"fused": True}),
    (torch.optim.SGD, {"momentum": 0.9, "foreach": True}),
    (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
    (torch.optim.RMSprop, {}),
    (torch.optim.Adagrad, {}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_a_step_sends_nothing_and_clipping_takes_one_collective(kind, options):
    plain = [torch.randn(5, 3, requires_grad=True) for _ in range(4)]
    specs = ["S0R", "RR", "S1S0", "RS01"]
    sharded = [sl.shard(p.detach(), spec, MESH).requires_grad_() for p, spec in zip(plain, specs, strict=True)]
    for parameters in (plain, sharded):
        optimizer = kind(parameters, lr=0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            (parameters[0] * parameters[1] + parameters[2] * parameters[3]).square().sum().backward()
            with sl.record() as clipping:
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            with sl.record() as step:
                optimizer.step()
    same(sharded, plain)
    assert not any(step.received)
    assert sum(len(node.plans) for node in clipping.nodes) == 1


def test_a_changing_number_causes_no_planning_and_changing_shapes_fill_no_cache(monkeypatch):
    x = sl.ones((5,), "S0", MESH, requires_grad=True)
    optimizer, decided = torch.optim.AdamW([x]), []
    monkeypatch.setattr(dispatch, "decide", lambda *args, real=dispatch.decide: decided.append(args[0]) or real(*args))
    for step in range(1, 6):
        decided.clear()
        optimizer.param_groups[0]["lr"] = 1 / step
        (x * (step + 0.5)).sum().backward()
        optimizer.step()
    assert not decided
    monkeypatch.setattr(dispatch, "MAX_DECISIONS", 64)
    dispatch.DECISIONS.clear()
    for size in range(200):
        sl.ones((size,), "S0", MESH).exp()
    assert len(dispatch.DECISIONS) <= 64 < len(decided)
