"""Views and writes behave as on one device."""

import copy
import pickle

import pytest
import torch
from helpers import exact, numbered
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlang as sl
from shardlang import testing

MESH = sl.Mesh((2, 3))
VIEWS = [
    lambda x: x[0],
    lambda x: x[..., -1],
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x.transpose(0, -1),
    lambda x: x.view(-1),
    lambda x: x.view(2, -1),
    lambda x: x.unsqueeze(1),
    lambda x: x.squeeze(),
    lambda x: x.detach(),
    lambda x: x.diagonal(),
    lambda x: x.chunk(2, -1)[-1],
    lambda x: x.unbind(-1)[0],
    lambda x: x.data,
    lambda x: x.reshape(-1),  # a view or a copy, as on one device
    lambda x: x.contiguous(),
    lambda x: x.sum(0),
    lambda x: x + 1,
]
WRITES = [
    lambda x, y: x.add_(y),
    lambda x, y: x.mul_(2),
    lambda x, y: x.copy_(y),
    lambda x, y: x.fill_(3),
    lambda x, y: x.__setitem__(-1, 7),
    lambda x, y: x.__setitem__(y > 3, 5),
    lambda x, y: x.__setitem__(torch.tensor([0]), y[:1]),
    lambda x, y: x.masked_fill_(y > 2, -1),
    lambda x, y: torch.add(y, 1, out=x),
    lambda x, y: x.cumsum_(0),
    lambda x, y: x.unsqueeze_(0),
    lambda x, y: x.zero_(),
]


@pytest.mark.filterwarnings("ignore::shardlang.FallbackWarning")
@settings(max_examples=settings().max_examples * 4)
@given(testing.layouts(shape=testing.shapes(min_dims=1, min_size=1), factored=True, pending=["sum"]), st.data())
def test_random_views_writes_and_reads(layout, data):
    plain = [numbered(layout.shape, torch.float64)]
    sharded = [sl.shard(plain[0], layout.spec, layout.mesh)]
    for _ in range(data.draw(st.integers(1, 8))):
        at, number = data.draw(st.integers(0, len(plain) - 1)), data.draw(st.integers(0, len(VIEWS + WRITES) - 1))
        y, operands = numbered(plain[at].shape, torch.float64), ([plain[at]], [sharded[at]])
        if number >= len(VIEWS):
            operands[0].append(y)
            operands[1].append(sl.shard(y, data.draw(testing.specs(y.ndim, layout.mesh)), layout.mesh))
        try:
            expected = (VIEWS + WRITES)[number](*operands[0])
        except (RuntimeError, IndexError):
            continue
        found = (VIEWS + WRITES)[number](*operands[1])
        if number < len(VIEWS):
            plain.append(expected)
            sharded.append(found)
        if data.draw(st.booleans()):
            exact(sharded[at], plain[at])
    exact(sharded, plain)


def test_a_write_keeps_the_targets_layout():
    x = sl.zeros((5, 4), "S0R", MESH)
    x += sl.shard(numbered((5, 4)), "RS1", MESH)
    assert x.spec == sl.S0R
    exact(x, numbered((5, 4)))


def test_a_plain_target_receives_the_whole_value():
    x, plain, out = sl.shard(numbered((5, 4)), "S0S1", MESH), torch.ones(5, 4), torch.empty(0)
    plain += x
    torch.mul(x, 2, out=out)
    assert type(plain) is type(out) is torch.Tensor
    exact((plain, out), (numbered((5, 4)) + 1, numbered((5, 4)) * 2))


def test_setting_data_replaces_the_shards():
    x = sl.zeros((5, 4), "S0R", MESH)
    x.data = numbered((5, 4))
    exact(x, numbered((5, 4)))
    x.data = sl.shard(numbered((3,), torch.float64), "S1", MESH)
    exact(x, numbered((3,), torch.float64))


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), torch.clone])
def test_a_copy_has_its_own_memory(twin_of):
    x = sl.shard(numbered((5, 4)), "S0S1", MESH)
    twin = twin_of(x)
    x.zero_()
    assert twin.spec == x.spec
    exact(twin, numbered((5, 4)))


@pytest.mark.parametrize("wrap", [lambda fn: fn, sl.jit])
def test_restriding_dimensions_of_size_1_moves_nothing_and_is_a_view(wrap):
    def pooled(x):
        means = torch.nn.functional.adaptive_avg_pool2d(x, 1)
        means.as_strided(means.shape, (6, 1, 1, 1)).mul_(2)
        return means

    plain = torch.randn(5, 6, 4, 4).to(memory_format=torch.channels_last)
    x = sl.shard(plain, "S0S1RR", sl.Mesh((2, 2)))
    with sl.strict():
        found = wrap(pooled)(x)
    torch.testing.assert_close(found.full(), pooled(plain))
    assert found.stride() == pooled(plain).stride()


@pytest.mark.parametrize("view", [lambda x: x.diagonal(), lambda x: x[:, 1:][0], lambda x: x[:, 2][1]])
def test_a_write_to_one_entry_of_an_expanded_dimension_reaches_them_all(view):
    plain = torch.arange(3.0)
    found = [x.expand(3, 3) for x in (sl.shard(plain, "S0", sl.Mesh(2)), plain)]
    for expanded in found:
        view(expanded).add_(10)
    exact(*found)


def test_a_plain_tensor_cannot_take_the_data_of_a_sharded_one():
    plain = torch.zeros(4)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.data = sl.ones((4,), "S0", sl.Mesh(2))
    assert plain.sum() == 0
