"""A `sharded_op` whose body communicates or draws, and one under the function transforms."""

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from helpers import same
from test_shard_map import TRANSFORMS, as_function_of_x, each_run, with_gradients

import shardlang as sl
from shardlang import testing

MESH = sl.Mesh((2, 3), ("dp", "tp"))


@sl.sharded_op("b d -> b d")
def softmax(x):
    """`amax` fails on an empty shard."""
    weights = (x - sl.pmax(x.detach().amax(1, keepdim=True), "d")).exp()
    return weights / sl.psum(weights.sum(1, keepdim=True), "d")


@sl.sharded_op("b v, b -> b")
def cross_entropy(logits, labels, site):
    is_label = labels[:, None] == torch.arange(logits.shape[1], device=labels.device) + site.offset("v")
    return sl.psum(logits.exp().sum(1), "v").log() - sl.psum((logits * is_label).sum(1), "v")


@sl.sharded_op("q k, k d -> q d")
def attend(scores, values):
    return scores.exp() / sl.psum(scores.exp().sum(1, keepdim=True), "k") @ values


@sl.sharded_op("b d, d -> b d")
def rms_norm(x, weight):
    return x * (sl.psum(x.square().sum(1, keepdim=True), "tp") / sl.psum(x.shape[1], "tp")).rsqrt() * weight


@pytest.mark.parametrize(
    ("op", "reference", "args"),
    [
        (softmax, lambda x: x.softmax(1), [(4, 5)]),
        (cross_entropy, lambda x, y: F.cross_entropy(x, y, reduction="none"), [(4, 5), torch.tensor([4, 0, 2, 2])]),
        (attend, lambda scores, values: scores.softmax(1) @ values, [(4, 5), (5, 4)]),
    ],
    ids=["softmax", "a sum that the body finishes", "a sum that it leaves pending"],
)
def test_an_index_names_the_axes_that_split_it(op, reference, args):
    args = [torch.randn(arg) if isinstance(arg, tuple) else arg for arg in args]
    same(op(*args), reference(*args))
    testing.check_op(op, *args, reference=reference, meshes=[sl.Mesh(4), MESH])


@each_run
@pytest.mark.parametrize("spec", ["S0S1", "S0R"])
def test_a_mesh_axis_counts_only_if_it_splits_something(spec, run):
    x, weight = torch.randn(5, 7, dtype=torch.float64), torch.randn(7, dtype=torch.float64)
    sharded = [t.requires_grad_() for t in sl.shard([x, weight], [spec, "R"], MESH)]
    expected = with_gradients(lambda x, w: F.rms_norm(x, (7,), w, 0), [x.requires_grad_(), weight.requires_grad_()])
    same(with_gradients(run(rms_norm), sharded), expected)


@pytest.mark.parametrize("run", [lambda fn: fn, sl.jit], ids=["eager", "jit"])
def test_record_sees_its_collectives(run):
    x = sl.randn((4, 8), "RS0", sl.Mesh(4), requires_grad=True)
    with sl.record() as graph, sl.strict():
        with_gradients(run(softmax), [x])
    assert graph.received == (3 * 2 * 3 * 4,) * 4  # a max and a sum of 4 numbers, and the sum's transpose


@each_run
def test_it_draws_alike_on_replicas_and_backward_sees_the_same(run):
    dropout = run(sl.sharded_op("n -> n")(lambda x: F.dropout(x, 0.5)))
    masks = []
    for _ in range(2):
        y, (grad,) = with_gradients(dropout, [sl.ones((128,), "S0", MESH, requires_grad=True)])
        same(grad, 2 * y * y)
        masks.append(y.detach().shards)
    assert torch.equal(masks[0][0], masks[0][1])
    assert not torch.equal(masks[0][0], masks[0][3]) and not torch.equal(masks[0][0], masks[1][0])


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("signature", "reduction", "fn"),
    [
        ("m k, k n -> m n", "sum", lambda x, w: x.sin() @ w),
        ("m k, k n -> m n", "max", lambda x, w: (x[:, :, None].sin() * w).amax(1)),
        ("m k, k n -> m k", "sum", lambda x, w: x / sl.psum(x.exp().sum(1, keepdim=True), "k") * w.sum(1)),
    ],
    ids=["sum", "max", "psum"],
)
def test_a_transform_runs_the_body_on_shards(transform, signature, reduction, fn):
    widths = set()
    op = sl.sharded_op(signature, reduction=reduction)(lambda x, w: widths.add(x.shape[1]) or fn(x, w))
    x, w, apply = torch.randn(3, 4).double(), torch.randn(4, 2).double(), as_function_of_x(transform)
    weight = sl.shard(w, "S1R", MESH)
    found = apply(lambda x: op(x, weight), sl.shard(x, "S0S1", MESH))
    assert 2 in widths
    same(found, apply(lambda x: op(x, w), x))


def test_per_sample_gradients_stay_with_their_samples():
    op = sl.sharded_op("k, k n -> n")(lambda x, w: x.sin() @ w)
    per_sample = torch.func.vmap(torch.func.grad(lambda w, x: op(x, w).square().sum()), (None, 0))
    w, x = torch.randn(4, 3), torch.randn(5, 4)
    operands = sl.shard([w, x], ["RR", "S01R"], MESH)
    with sl.record() as graph:
        found = per_sample(*operands)
    assert not any(graph.received)
    same(found, per_sample(w, x))


@pytest.mark.filterwarnings("error::shardlang.FallbackWarning")
def test_jit_runs_a_body_that_needs_data_as_one_step():
    op = sl.sharded_op("n d -> n d", whole="d")(lambda x: torch.from_numpy(x.numpy().cumsum(1)))
    jitted = sl.jit(lambda x: op(x * 2))
    for _ in range(3):
        same(jitted(sl.shard(x := torch.randn(5, 4), "S0S1", MESH)), (x * 2).cumsum(1))
    assert jitted.traces == 1


def test_an_op_that_has_run_can_be_sent_to_other_processes():
    x = torch.randn(4, 5)
    softmax(sl.shard(x, "S0S1", MESH))
    same(cloudpickle.loads(cloudpickle.dumps(softmax))(sl.shard(x, "S0S1", MESH)), x.softmax(1))
