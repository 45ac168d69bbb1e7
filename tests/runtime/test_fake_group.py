"""One process as one rank of a job on PyTorch's fake process group."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardlang as sl


@pytest.fixture(params=[0, 5])
def rank(request, monkeypatch):
    monkeypatch.setenv("SHARDLANG_TIMEOUT", "5")
    dist.init_process_group("fake", rank=request.param, world_size=8, store=FakeStore())
    yield request.param
    dist.destroy_process_group()


@pytest.mark.parametrize("wrap", [lambda model: model, sl.jit], ids=["eager", "jit"])
def test_a_rank_trains_alone_on_its_own_shards(rank, wrap):
    mesh, model = sl.Mesh((2, 4)), nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 8))
    sl.shard_module(model, {"0.weight": "S1S0", "0.bias": "S1", "2.weight": "S0S1"}, mesh, fully_sharded=0)
    x = sl.from_local(torch.randn(3, 8), "S0R", mesh)
    assert x.shape == (6, 8)
    wrap(model)(x).mul(torch.arange(8.0)).sum().backward()
    assert [p.grad.local.shape for p in model.parameters()] == [(4, 4), (4,), (4, 4), (8,)]


def test_it_keeps_its_own_rows_and_receives_no_uninitialised_memory(rank):
    whole = torch.arange(1.0, 17)
    x = sl.shard(whole, "S0", sl.Mesh(8))
    assert torch.equal(x.local, whole[2 * rank : 2 * rank + 2])
    assert x.roll(2).local.tolist() == [0, 0]


def test_it_loads_its_part_of_a_checkpoint_and_cannot_save_a_whole_one(rank, tmp_path):
    whole = torch.arange(16.0)
    sl.save({"x": sl.shard(whole, "S0", sl.Mesh(2, simulate=True))}, tmp_path / "whole")
    state = {"x": sl.zeros(16, "S0", sl.Mesh(8))}
    sl.load(state, tmp_path / "whole")
    assert torch.equal(state["x"].local, whole[2 * rank : 2 * rank + 2])
    with pytest.raises(sl.ShardingError, match="is not seen"):
        sl.save(state, tmp_path / "part")
