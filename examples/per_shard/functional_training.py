"""A training step as a pure function: Megatron's MLP by hand, under `torch.func.grad` and `jit`."""

import torch
import torch.nn.functional as F

import shardlang as sl

SPECS = {"up": "RS{x}", "down": "S{x}R", "bias": "R"}


@sl.shard_map(in_specs=(SPECS, "RR"), out_specs="RR")
def mlp(params, x):
    return sl.psum(F.gelu(x @ params["up"]) @ params["down"], "x") + params["bias"]


def plain_mlp(params, x):
    return F.gelu(x @ params["up"]) @ params["down"] + params["bias"]


def step(model, params, x, target):
    grads, loss = torch.func.grad_and_value(lambda p: F.mse_loss(model(p, x), target))(params)
    return {name: params[name] - 0.1 * grads[name] for name in params}, loss


def compare(mesh):
    """The parameters and the loss after a few sharded steps, and after one device's."""
    plain = {"up": torch.randn(6, 10), "down": torch.randn(10, 6) / 3, "bias": torch.zeros(6)}
    batch = torch.randn(5, 6), torch.randn(5, 6)
    params, sharded_batch, jitted = sl.shard(plain, SPECS, mesh), sl.shard(batch, "RR", mesh), sl.jit(step)
    for _ in range(3):
        params, loss = jitted(mlp, params, *sharded_batch)
        plain, plain_loss = step(plain_mlp, plain, *batch)
    return sl.unshard((params, loss)), (plain, plain_loss)
