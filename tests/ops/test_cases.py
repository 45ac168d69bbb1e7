"""Small inputs that sharding libraries get wrong."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import exact, numbered, same
from torch import nn

import shardlang as sl

TWO, FOUR = sl.Mesh(2), sl.Mesh(4)


def split(values, spec="S0", mesh=TWO):
    return sl.shard(torch.as_tensor(values), spec, mesh)


def test_a_mean_is_not_a_mean_of_means():
    assert F.mse_loss(split([0.0, 0, 3]), split([0.0, 0, 0])).item() == pytest.approx(3)
    assert split(torch.arange(4.0).view(1, 4), "S0R").mean().item() == 1.5


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2, 5])])
def test_ranks_hold_different_numbers_of_ignored_labels(weight):
    scores, labels = torch.randn(6, 3), torch.tensor([-100, -100, 1, 0, 2, 2])
    same(F.cross_entropy(split(scores, "S0R"), split(labels), weight), F.cross_entropy(scores, labels, weight))


@pytest.mark.parametrize("op", [torch.max, torch.amax, torch.argmax, torch.argmin])
def test_a_rank_holds_nothing(op):
    x = torch.tensor([-3.0, -1])
    exact(op(split(x, mesh=FOUR)), op(x))


def test_max_keeps_nan():
    assert split([1, torch.nan]).max().isnan().item()


def test_an_index_is_global_and_ties_take_the_first():
    assert [t.item() for t in split([1, 2, 9, 4]).max(0)] == [9, 2]
    assert split([1, 9, 9, 9]).argmax().item() == 1


def test_a_pending_sum_is_never_read_as_final():
    assert split(torch.arange(10)).sum().item() == 45
    assert (split(torch.arange(10)).sum() + 10).item() == 55
    assert split(torch.arange(10)).sum().fill_(3).item() == 3


def test_a_write_through_an_index_is_not_lost():
    x = split(torch.zeros(2, 2), "S0R")
    x[0].add_(1)
    x[1, 1] = 9
    assert x.tolist() == [[1, 1], [0, 9]]


def test_padding_does_not_leak():
    exact(split(numbered((5, 10)), "S0R", FOUR).reshard("RR"), numbered((5, 10)))


def test_the_shape_is_not_guessed():
    exact(sl.from_local(list(numbered((10, 2)).split(3)), "S0R", FOUR), numbered((10, 2)))


def test_an_uneven_view():
    exact(split(numbered((6, 256)), "S0R", FOUR).flatten(), numbered((1536,)))


@pytest.mark.parametrize(("heads", "ranks"), [(9, 2), (4, 8)])
def test_a_cut_through_a_head(heads, ranks):
    x = numbered((2, heads * 64))
    exact(split(x, "RS0", sl.Mesh(ranks)).view(2, heads, 64), x.view(2, heads, 64))


def test_a_split_convolution_weight():
    assert F.conv1d(torch.ones(1, 1, 1), split([[[1.0]], [[2.0]]], "S0RR")).tolist() == [[[1], [2]]]


def test_ranks_in_another_order():
    assert split(torch.arange(4.0), mesh=sl.Mesh(4, ranks=[3, 1, 2, 0])).full().tolist() == [0, 1, 2, 3]


def test_a_replicated_weights_gradient_is_summed():
    @sl.sharded_op("b d, d -> b d", whole="d")
    def norm(x, weight):
        return x * x.square().mean(-1, keepdim=True).rsqrt() * weight

    x, plain = torch.randn(5, 4), torch.randn(4, requires_grad=True)
    weight = split(plain.detach(), "R").requires_grad_()
    norm(split(x, "S0R"), weight).sum().backward()
    norm(x, plain).sum().backward()
    same(weight.grad, plain.grad)


def test_a_pending_sum_taken_apart_and_rebuilt_has_the_same_gradient():
    a, b = torch.randn(3, 4, requires_grad=True), torch.randn(4, 2)
    product = split(a, "RS0") @ split(b, "S0R")
    rebuilt = sl.from_local(product.shards, product.spec, TWO)
    same(torch.autograd.grad(rebuilt.square().sum(), a), torch.autograd.grad((a @ b).square().sum(), a))


def test_each_mesh_has_its_own_plans():
    for mesh in (TWO, FOUR):
        exact(split(numbered((8, 8)), "S0R", mesh).reshard("RS0").shards, list(numbered((8, 8)).chunk(mesh.size, 1)))


@pytest.mark.parametrize("draw", [torch.rand_like, nn.init.normal_, F.dropout])
def test_shards_draw_independently(draw):
    assert not torch.equal(*draw(split(torch.ones(64))).shards)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_stay_one_parameter(device):
    with torch.device(device):
        model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
    model[1].weight = model[0].weight
    sl.shard_module(model, {"1.weight": "S0R"}, TWO)
    assert model[0].weight is model[1].weight and model[0].weight.spec == sl.S0R
    model.to_empty(device="cpu")
    assert model[0].weight is model[1].weight and not model[0].weight.local.is_meta


def test_a_slice_of_one_matrix_has_strides_that_lapack_can_read():
    matrices, vectors, mesh = torch.randn(2, 2, 5, 5).double(), torch.randn(2, 2, 5, 1).double(), sl.Mesh((2, 3))
    factors = torch.linalg.lu_factor(sl.shard(matrices, "RS0RR", mesh))
    same(torch.linalg.lu_solve(*factors, sl.shard(vectors, "S0S1RR", mesh)), torch.linalg.solve(matrices, vectors))


def test_a_scalar_flips_and_an_empty_batch_has_a_gradient():
    mesh = sl.Mesh((2, 2))
    same(sl.ones((4,), "S0", mesh).sum().flip(0), torch.tensor(4.0))
    empty = sl.zeros((0, 3), "S0R", mesh, requires_grad=True)
    torch.nn.functional.mse_loss(empty, torch.zeros(0, 3)).backward()
    same(empty.grad, torch.zeros(0, 3))


@pytest.mark.parametrize("wrap", [lambda model: model, sl.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("norm", [torch.nn.LayerNorm(4), torch.nn.GroupNorm(2, 4), torch.nn.BatchNorm1d(4)], ids=repr)
def test_a_norm_after_a_product_under_autocast_on_a_numbered_cpu(norm, wrap):
    plain, x, mesh = torch.nn.Sequential(torch.nn.Linear(4, 4), copy.deepcopy(norm)), torch.randn(6, 4), sl.Mesh((2, 2))
    model, found = sl.shard_module(copy.deepcopy(plain), {"0.weight": "RS1"}, mesh).to("cpu:0"), []
    for run, module in ((plain, plain), (wrap(model), model)):
        with torch.autocast("cpu"):
            out = run(x)
        (out * x).sum().backward()
        found.append((out, module[1].weight.grad))
    same(*found, rtol=0.1, atol=0.1)
