"""Factories, `from_local`, `from_shards`, `shard_module` and state dicts."""

import pytest
import torch
from helpers import exact, numbered
from hypothesis import given
from torch import nn

import shardlang as sl
from shardlang import testing

MESH = sl.Mesh((2, 3))


@given(testing.layouts(pending=True, factored=True))
def test_factories_and_from_local(layout):
    where = layout.shape, layout.spec, layout.mesh
    exact(sl.zeros(*where), torch.zeros(layout.shape))
    exact(sl.ones(*where, dtype=torch.int8), torch.ones(layout.shape, dtype=torch.int8))
    exact(sl.full(layout.shape, 2.5, *where[1:]), torch.full(layout.shape, 2.5))
    assert sl.empty(*where, requires_grad=True).requires_grad
    x = numbered(layout.shape)
    exact(sl.from_local(sl.shard(x, *where[1:]).shards, *where[1:]), x)


def test_a_factory_takes_a_memory_format():
    x = sl.zeros((4, 3, 5, 5), "S0...", MESH, memory_format=torch.channels_last)
    assert all(t.is_contiguous(memory_format=torch.channels_last) for t in (x, x.local))


def test_from_local_refuses_shards_that_do_not_fit():
    with pytest.raises(sl.ShardingError, match="from_shards"):
        sl.from_local([torch.ones(1), torch.ones(3)], "S0", sl.Mesh(2))


@given(testing.layouts(shape=(6, 5), factored=True))
def test_from_shards_takes_any_boxes(layout):
    x = numbered((6, 5)).requires_grad_()
    boxes = [sl.Shard(x[:1], (0, 0)), sl.Shard(x[1:, 3:], (1, 3)), sl.Shard(x[1:, :3], (1, 0))]
    found = sl.from_shards(boxes, (6, 5), layout.spec, layout.mesh)
    exact(found, x.detach())
    exact(torch.autograd.grad(found.square().sum(), x)[0], 2 * x.detach())


@pytest.mark.parametrize(("start", "problem"), [(3, "gap"), (1, "overlap")])
def test_from_shards_names_a_gap_or_an_overlap(start, problem):
    with pytest.raises(sl.ShardingError, match=problem):
        sl.from_shards([sl.Shard(torch.ones(2), (0,)), sl.Shard(torch.ones(5 - start), (start,))], (5,), "S0", MESH)


@pytest.mark.parametrize(("specs", "cause"), [({"wieght": "S0R"}, "closest names: weight"), ({"*": "S0R"}, "bias")])
def test_a_refused_shard_module_changes_nothing(specs, cause):
    model = nn.Linear(4, 4)
    with pytest.raises(sl.ShardingError, match=cause):
        sl.shard_module(model, specs, MESH)
    assert type(model.weight) is nn.Parameter


@pytest.mark.parametrize("specs", [None, {"weight": "RS1"}])
def test_a_state_dict_loads_from_plain_or_differently_sharded_values(specs):
    model, source = sl.shard_module(nn.Linear(4, 5), {"weight": "S0R"}, MESH), nn.Linear(4, 5)
    if specs:
        sl.shard_module(source, specs, sl.Mesh((3, 2)))
    model.load_state_dict(source.state_dict())
    exact(model.state_dict(), source.state_dict())
    assert model.weight.spec == sl.S0R


def test_hooks_add_plain_attributes_to_the_state_dict():
    model = nn.Sequential(nn.Identity())
    model[0].table = sl.zeros((5,), "S0", MESH)
    sl.register_state_dict_hooks(model).load_state_dict({"0.table": numbered((5,))})
    exact(model.state_dict(), {"0.table": numbered((5,))})
