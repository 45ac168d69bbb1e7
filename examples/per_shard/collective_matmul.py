"""A collective matmul: rows of `x` go round a ring, so no rank holds all of `x` while it multiplies."""

import torch

import shardlang as sl


@sl.shard_map(in_specs=("S{x}R", "RS{x}"), out_specs="RS{x}")
def ring_matmul(x, w):
    n, me = sl.axis_size("x"), sl.axis_index("x")
    blocks = {me: x @ w}
    for step in range(1, n):
        x = sl.ppermute(x, "x", [(i, (i + 1) % n) for i in range(n)])
        blocks[(me - step) % n] = x @ w
    return torch.cat([blocks[i] for i in range(n)])


def compare(mesh):
    """The sharded values and gradients, and one device's."""
    x, w = torch.randn(10, 6, requires_grad=True), torch.randn(6, 7, requires_grad=True)
    found = ring_matmul(sl.shard(x, "S0R", mesh), sl.shard(w, "RS0", mesh)).full()
    return [(y, *torch.autograd.grad(y.sin().sum(), (x, w))) for y in (found, x @ w)]
