"""The gradient reducer: each parameter's layout and dtype, buckets, threads, and what PyTorch does to parameters."""

import concurrent.futures
import copy

import pytest
import torch
from helpers import gradients, same
from torch import nn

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
