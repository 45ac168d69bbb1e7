"""PyTorch's machinery around autograd works on sharded modules, with one device's gradients."""

import copy

import pytest
import torch
from helpers import gradients, same
from placement import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardlang as sl

MESH = sl.Mesh((2, 3))
SPECS = {"0.weight": "S1R", "0.bias": "S1", "2.weight": "S0S1"}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def hooks(model, x):
    seen = []
    model[0].weight.register_hook(lambda grad: grad * 2)
    model[2].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    model[0].register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    y = model(x)
    y.retain_grad()
    y.square().sum().backward()
    return seen, y.grad


def double_backward(model, x):
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope


def accumulation(model, x):
    with sl.defer_gradients():
        model(x).sum().backward()
    model(x * 2).square().sum().backward()
    model(x * 3).sum().backward()


def inference(model, x):
    with torch.inference_mode():
        y = model(x).softmax(0).view(-1).add_(1)
        views = model[0].weight.t()[1:], x.split(2), model.state_dict()
    return y[2:].view(-1, 1) * 2, views


def functional(model, x):
    def loss(parameters):
        return torch.func.functional_call(model, parameters, (x.detach(),)).square().sum()

    return torch.func.grad(loss)({name: p.detach() * 2 for name, p in model.named_parameters()})


def copied(model, x):
    twin = copy.deepcopy(model)
    twin(x).sum().backward()
    return gradients(twin)


def converted(model, x):
    model(x).sum().backward()
    model.to(torch.float64)(x.double()).square().sum().backward()


PROGRAMS = {
    "function": lambda model, x: Cube.apply(model(x)).sum().backward(),
    "reentrant": lambda model, x: checkpoint(model, x, use_reentrant=True).square().sum().backward(),
    "non-reentrant": lambda model, x: checkpoint(model, x, use_reentrant=False).square().sum().backward(),
    **{fn.__name__: fn for fn in (hooks, double_backward, accumulation, inference, functional, copied, converted)},
}


def twins():
    plain = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3))
    x = torch.randn(5, 4)
    sharded = sl.shard_module(copy.deepcopy(plain), SPECS, MESH)
    return (sharded, sl.shard(x, "S0R", MESH).requires_grad_()), (plain, x.requires_grad_())


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_one_devices_results_and_gradients(name):
    runs = [(PROGRAMS[name](model, x), gradients(model), x.grad) for model, x in twins()]
    same(*runs, rtol=1e-5, atol=1e-5)


def test_autocast():
    runs = []
    for model, x in twins():
        with torch.autocast(DEVICE, torch.bfloat16):
            y = model(x)
        y.float().sum().backward()
        runs.append((y, gradients(model)))
    same(*runs, rtol=0.03, atol=0.03)


def test_a_gradient_is_in_its_parameters_layout_and_a_plain_leafs_is_plain():
    (model, x), _ = twins()
    scale = torch.ones(3, requires_grad=True)
    (model(x) * scale).sum().backward()
    assert all(p.grad.sharding == p.sharding for p in model.parameters())
    assert type(scale.grad) is torch.Tensor
    same(scale.grad, model(x).sum(0))


def test_deferred_gradients_are_sent_by_the_last_micro_batch():
    x, model = sl.randn((4, 4), "S0R", MESH), sl.shard_module(nn.Linear(4, 4), {}, MESH)
    with sl.record() as early, sl.defer_gradients():
        model(x).square().sum().backward()
    with sl.record() as last:
        model(x).square().sum().backward()
    assert (max(early.received), max(last.received)) == (0, 20 * 4)
    assert sum(bool(node.plans) for node in last.nodes) == 1  # in one bucket


def test_a_gradient_through_replicated_shards_is_refused():
    x = sl.ones((4,), "S0", MESH, requires_grad=True)
    with pytest.raises(sl.ShardingError, match="sharded_op"):
        x.local.sum().backward()
