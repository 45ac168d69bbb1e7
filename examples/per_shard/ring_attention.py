"""Causal attention over a split sequence. Keys and values go round a ring, and blocks merge by their log-sum-exp."""

import torch
import torch.nn.functional as F

import shardlang as sl


@sl.shard_map(in_specs="RRS{x}R", out_specs="RRS{x}R")
def ring_attention(q, k, v):
    n, me = sl.axis_size("x"), sl.axis_index("x")
    future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)
    out, total = attend(q, k, v, future)
    for step in range(1, n):
        k, v = sl.ppermute((k, v), "x", [(i, (i + 1) % n) for i in range(n)])
        if step <= me:  # a block from a later rank lies wholly in the future
            block, weight = attend(q, k, v)
            merged = torch.logaddexp(total, weight)
            out, total = out * (total - merged).exp() + block * (weight - merged).exp(), merged
    return out


def attend(q, k, v, hidden=None):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = scores if hidden is None else scores.masked_fill(hidden, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)


def compare(mesh):
    """The sharded values and gradients, and one device's."""
    qkv = [torch.randn(2, 3, 10, 8, requires_grad=True) for _ in range(3)]
    found = ring_attention(*sl.shard(qkv, "RRS0R", mesh)).full()
    expected = F.scaled_dot_product_attention(*qkv, is_causal=True)
    return [(y, *torch.autograd.grad(y.sin().sum(), qkv)) for y in (found, expected)]
