"""The gradient reducer: each parameter's layout and dtype, buckets, threads, and what PyTorch does to parameters."""

import concurrent.futures
import copy

import pytest
import torch
from helpers import gradients, same
from torch import nn
from torch.autograd import forward_ad

import shardlang as sl
from shardlang.runtime import buckets

MESH = sl.Mesh((2, 2))
RUNS = pytest.mark.parametrize("wrap", [lambda model: model, sl.jit], ids=["eager", "jit"])


def pair():
    plain = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    return plain, sl.shard_module(copy.deepcopy(plain), {"0.weight": "S0R", "2.weight": "RS1"}, MESH)


def step(run, x):
    run(x).square().sum().backward()


@RUNS
def test_a_weight_trains_after_it_was_frozen_moved_and_unfrozen(wrap):
    (plain, model), x = pair(), torch.randn(6, 5, dtype=torch.float64)
    for module in (plain, model):
        module.requires_grad_(False).double().requires_grad_(True)
    step(plain, x)
    step(wrap(model), sl.shard(x, "S0R", MESH))
    same(gradients(model), gradients(plain))


def test_a_gradient_arrives_though_its_hook_was_dropped():
    (plain, model), x = pair(), torch.randn(6, 5)
    for parameter in model.parameters():
        parameter._post_accumulate_grad_hooks.clear()
    for _ in range(2):
        step(plain, x)
        step(model, sl.shard(x, "S0R", MESH))
    same(gradients(model), gradients(plain))
    assert all(parameter.grad.spec == parameter.spec for parameter in model.parameters())


@RUNS
def test_a_gradient_is_kept_in_its_parameters_grad_dtype(wrap):
    (plain, model), x = pair(), torch.randn(6, 5)
    for module in (plain, model):
        module[0].weight.grad_dtype = torch.float64
    for _ in range(2):
        step(plain, x)
        step(wrap(model), sl.shard(x, "S0R", MESH))
    assert (model[0].weight.grad.dtype, model[2].weight.grad.dtype) == (torch.float64, torch.float32)
    same(gradients(model), gradients(plain), rtol=1e-5, atol=1e-5)


def test_small_gradients_share_a_bucket_and_a_large_one_travels_alone():
    sizes = [3, 5, buckets.ALONE_BYTES // 4, 7]
    weights = [sl.ones((size,), "R", MESH, requires_grad=True) for size in sizes]
    with sl.record() as graph:
        sum((sl.ones((4, len(weight)), "S01R", MESH) * weight).sum() for weight in weights).backward()
    sent = [sorted(x.shape[0] for x in node.inputs) for node in graph.nodes if node.op == "reduce_gradients"]
    assert sorted(sent) == [[3, 5, 7], [sizes[2]]]
    same([weight.grad for weight in weights], [torch.full((size,), 4.0) for size in sizes])


def test_threads_train_their_own_models_at_once():
    x, pairs = torch.randn(6, 5), [pair() for _ in range(4)]

    def train(number):
        for _ in range(10):
            step(pairs[number][0], x)
            step(pairs[number][1], sl.shard(x, "S0R", MESH))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4)))
    for plain, model in pairs:
        same(gradients(model), gradients(plain), rtol=1e-4, atol=1e-4)


@RUNS
def test_small_terms_add_up_in_a_wider_grad_dtype_that_was_set_before_sharding(wrap):
    module = nn.Linear(2, 2, bias=False, dtype=torch.bfloat16)
    module.weight.grad_dtype = torch.float32
    run = wrap(sl.shard_module(module, {"weight": "RS1"}, MESH))
    for value in (256, 0.5, 0.5, 0.5):
        run(sl.full((1, 2), value, "S0R", MESH, dtype=torch.bfloat16)).sum().backward()
    same(module.weight.grad, torch.full((2, 2), 257.5))


@RUNS
@pytest.mark.parametrize("spec", [None, "S1", "R"])
def test_a_given_buffer_fills_and_can_be_cleared(wrap, spec):
    (plain, model), x, found = pair(), torch.randn(6, 5), []
    for module, run, given in ((plain, plain, x), (model, wrap(model), sl.shard(x, "S0R", MESH))):
        sizes = [parameter.numel() for parameter in module.parameters()]
        flat = torch.zeros(sum(sizes)) if spec is None or module is plain else sl.zeros((sum(sizes),), spec, MESH)
        for parameter, part in zip(module.parameters(), flat.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        step(run, given)
        flat.mul_(0.5)
        step(run, given)
        found.append((flat, gradients(module)))
    same(found[1], found[0])


@RUNS
@pytest.mark.parametrize("before", [True, False])
def test_hooks_run_whether_they_were_set_before_or_after_sharding(wrap, before):
    plain, x, seen = nn.Linear(5, 3), torch.randn(6, 5), []
    model = copy.deepcopy(plain)
    if not before:
        sl.shard_module(model, {"weight": "RS1"}, MESH)
    for module in (plain, model):
        module.weight.register_hook(lambda grad: grad * 3)
        module.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
    sl.shard_module(model, {"weight": "S1R"}, MESH)
    step(plain, x)
    step(wrap(model), sl.shard(x, "S0R", MESH))
    same((gradients(model), seen[1]), (gradients(plain), seen[0]))


def test_swapped_parameters_keep_training():
    (plain, model), (other_plain, other), x = pair(), pair(), torch.randn(6, 5)
    for first, second in ((plain, other_plain), (model, other)):
        torch.utils.swap_tensors(first[0].weight, second[0].weight)
        step(first, x)
    same(gradients(model), gradients(plain))


def test_a_foreach_write_counts_as_a_write():
    _, model = pair()
    loss = model(sl.ones((6, 5), "S0R", MESH)).sum()
    loss.backward(retain_graph=True)
    torch.optim.SGD(model.parameters(), 0.1, foreach=True).step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    found = []
    for leaf in (torch.ones(4, 2, requires_grad=True), sl.ones((4, 2), "S0R", MESH, requires_grad=True)):
        base = leaf * 1
        other = base[:3]
        torch._foreach_mul_([base[1:]], 3.0)
        (base.sum() + other.square().sum()).backward()
        found.append(leaf.grad)
    same(*found)


@pytest.mark.filterwarnings("ignore::shardlang.FallbackWarning")
@RUNS
def test_tangents_pass_through_moves(wrap):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(sl.randn((4, 3), "S0R", MESH), sl.ones((4, 3), "S0R", MESH))
        total = wrap(lambda x: (x.reshard("RS0") + x).full())(dual)
        same(forward_ad.unpack_dual(total).tangent, torch.full((4, 3), 2.0))
