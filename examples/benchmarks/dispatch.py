"""Forward and backward of 12 tiny MLP blocks on one rank, so that only the overhead shows."""

import torch
from timing import DEVICE, launch, mlp_blocks, race, report
from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor

import shardlang as sl


def contenders():
    mesh, x = sl.Mesh(1), torch.randn(8, 16, device=DEVICE)
    theirs = sl.to_device_mesh(mesh)

    def step(model, x, wrap=lambda model: model):
        run, parameters = wrap(model), list(model.parameters())

        def once():
            run(x).sum().backward()
            for parameter in parameters:
                parameter.grad = None

        return once

    return {
        "plain": step(mlp_blocks(12, 16), x),
        "DTensor": step(distribute_module(mlp_blocks(12, 16), theirs), distribute_tensor(x, theirs, [Replicate()])),
        "eager": step(sl.shard_module(mlp_blocks(12, 16), {}, mesh), sl.shard(x, "RR", mesh)),
        "jit": step(sl.shard_module(mlp_blocks(12, 16), {}, mesh), sl.shard(x, "RR", mesh), sl.jit),
    }


def main():
    report(launch(lambda: race(contenders(), 40, repeats=10), 1), "plain")
