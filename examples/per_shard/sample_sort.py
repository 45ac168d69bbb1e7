"""A sample sort. Each rank ends with as many values as fall in its range, and `shard_map` evens that out."""

import torch

import shardlang as sl


@sl.shard_map(in_specs="S{x}", out_specs="S{x}")
def sample_sort(x):
    n = sl.axis_size("x")
    x = x.sort().values
    samples = sl.all_gather(x.detach()[:: max(len(x) // n, 1)], "x").sort().values
    splitters = samples[torch.arange(1, n, device=x.device) * len(samples) // n]
    ends = [0, *torch.searchsorted(x.detach(), splitters).tolist(), len(x)]
    mine, _ = sl.ragged_all_to_all(x, "x", [ends[i + 1] - ends[i] for i in range(n)])
    return mine.sort().values


def compare(mesh):
    """The sharded values and gradients, and one device's."""
    x = torch.randn(103, requires_grad=True)
    found = sample_sort(sl.shard(x, "S0", mesh)).full()
    return [(y, *torch.autograd.grad((y * torch.arange(103)).sum(), x)) for y in (found, x.sort().values)]
