"""Forward and backward of 12 tiny MLP blocks on one rank, so that only the overhead shows."""

import torch
from profiles import print_functions
from timing import DEVICE, PROFILE, launch, mlp_blocks, race, report
from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor

import shardlang as sl

# Whether a block has a norm; the input's shape and spec; the mesh. DTensor always has its fastest case, all replicated.
CASES = {
    "a replicated 2-D input": (False, (8, 16), "RR", 1),
    "LayerNorm, and a 3-D input as S0RR on a (1, 1) mesh": (True, (2, 4, 16), "S0RR", (1, 1)),
}


def contenders(norm, shape, spec, mesh_shape):
    mesh, x = sl.Mesh(mesh_shape), torch.randn(shape, device=DEVICE)
    theirs = sl.to_device_mesh(sl.Mesh(1))

    def step(prepare, x, wrap=lambda model: model):
        model = prepare(mlp_blocks(12, 16, norm))
        run, parameters = wrap(model), list(model.parameters())

        def once():
            run(x).sum().backward()
            for parameter in parameters:
                parameter.grad = None

        return once

    return {
        "plain": step(lambda model: model, x),
        "DTensor": step(lambda model: distribute_module(model, theirs), distribute_tensor(x, theirs, [Replicate()])),
        "eager": step(lambda model: sl.shard_module(model, {}, mesh), sl.shard(x, spec, mesh)),
        "jit": step(lambda model: sl.shard_module(model, {}, mesh), sl.shard(x, spec, mesh), sl.jit),
    }


def measure():
    for title, case in CASES.items():
        print(f"  {title}")
        steps = contenders(*case)
        times = race(steps, 40, repeats=10)
        report(times, "plain")
        print(f"  eager takes {times['eager'] / times['DTensor']:.2f} x DTensor's time", flush=True)
        if PROFILE:
            print_functions(steps, 20)


def main():
    launch(measure, 1)
