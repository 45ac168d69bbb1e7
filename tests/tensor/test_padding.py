"""Padding that a tensor remembers."""

import copy
import pickle

import pytest
import torch
from helpers import exact, numbered
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shardlang as sl
from shardlang import testing

MESH = sl.Mesh((2, 3))
KINDS = [
    lambda x: x,
    nn.Parameter,
    lambda x: sl.shard(x, "S0S1", MESH),
    lambda x: nn.Parameter(sl.shard(x, "S1R", MESH)),
]
KEEPING = [
    torch.Tensor.detach,
    torch.clone,
    lambda x: x.to(torch.float64),
    lambda x: x.cpu().half(),
    copy.deepcopy,
    lambda x: pickle.loads(pickle.dumps(x)),
    lambda x: sl.shard(x, "RS0", MESH).reshard("S01R").full(),
    lambda x: sl.pad(x, 8, 0),
]


@given(testing.layouts(shape=testing.shapes(min_dims=1), factored=True), st.integers(0, 5), st.data())
def test_pad_reshard_and_unpad_is_the_identity(layout, extra, data):
    x, dim = numbered(layout.shape).requires_grad_(), data.draw(st.integers(-layout.ndim, layout.ndim - 1))
    padded = sl.pad(sl.shard(x, layout.spec, layout.mesh), x.shape[dim] + extra, dim)
    padded = padded.reshard(data.draw(testing.specs(layout.ndim, layout.mesh)))
    exact(padded, torch.cat([x, x.new_zeros(padded.narrow(dim, 0, extra).shape)], dim).detach())
    exact(sl.unpad(padded), x.detach())
    exact(torch.autograd.grad(sl.unpad(padded).square().sum(), x)[0], 2 * x.detach())


@pytest.mark.parametrize("kind", KINDS)
def test_the_original_length_survives_only_where_it_is_true(kind):
    x = kind(numbered((5, 4)))
    padded = sl.pad(x, 8, -2)
    assert not sl.is_padded(x) and isinstance(padded, nn.Parameter) == isinstance(x, nn.Parameter)
    for keep in KEEPING:
        exact(sl.unpad(keep(padded)).float().detach(), numbered((5, 4)))
    assert not any(map(sl.is_padded, [padded.t(), padded[:3], padded.sum(0), padded + 1, sl.unpad(padded)]))


def test_as_padded_and_a_length_that_is_too_short():
    exact(sl.unpad(sl.as_padded(numbered((8, 2)), 5, 0)), numbered((5, 2)))
    with pytest.raises(sl.ShardingError, match="5 or more"):
        sl.pad(torch.ones(5), 4, 0)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_state_dict_holds_the_unpadded_tensor(sharded):
    model, plain = nn.Embedding(7, 3), nn.Embedding(7, 3)
    model.weight = sl.pad(model.weight, 8, 0)
    if sharded:
        sl.shard_module(model, {"weight": "S0R"}, MESH)
    model.load_state_dict(plain.state_dict())
    exact(model.state_dict(), plain.state_dict())
    exact(model.weight.detach(), torch.cat([plain.weight.detach(), torch.zeros(1, 3)]))
