"""Random values depend on the seed and the global index, and have one device's distribution."""

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from helpers import exact, gradients, same
from hypothesis import given, settings
from placement import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang import testing

MESH = sl.Mesh((2, 3))
DRAWS = {
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, 3, 50),
    "dropout": lambda x: F.dropout(x, 0.3),
    "bernoulli": lambda x: torch.bernoulli(x / 4),
    "kaiming": nn.init.kaiming_uniform_,
    "trunc_normal": nn.init.trunc_normal_,
    "exponential": torch.Tensor.exponential_,
    "multinomial": lambda x: torch.multinomial(x.cumsum(1), 1),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5),
}


@pytest.mark.parametrize("name", DRAWS)
@settings(max_examples=settings().max_examples // 5)
@given(layout=testing.layouts(shape=(6, 10), factored=True))
def test_every_spec_gives_the_same_draw(name, layout):
    found = []
    for spec, mesh in [(layout.spec, layout.mesh), ("RR", sl.Mesh(1))]:
        torch.manual_seed(1)
        found.append(DRAWS[name](sl.ones((6, 10), spec, mesh)))
    same(*found)


@pytest.mark.parametrize("name", [name for name in DRAWS if name != "attention"])
def test_a_draw_has_one_devices_distribution(name):
    found, expected = DRAWS[name](sl.ones((2000, 10), "S0S1", MESH)).full(), DRAWS[name](torch.ones(2000, 10))
    assert scipy.stats.ks_2samp(found.flatten().cpu(), expected.flatten().cpu()).pvalue > 1e-3


@pytest.mark.parametrize(("factory", "law"), [(sl.rand, "uniform"), (sl.randn, "norm")])
def test_shards_are_independent_and_replicas_equal(factory, law):
    x = factory((40000,), "S0", MESH)
    assert scipy.stats.kstest(x.full().cpu(), law).pvalue > 1e-3
    exact(x.shards[0], x.shards[1])
    others = [x.shards[3], x.shards[0].roll(1), factory((40000,), "S0", MESH).shards[0]]
    assert torch.corrcoef(torch.stack([x.shards[0], *others]))[0, 1:].abs().max() < 0.03


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_the_mask(reentrant):
    model = sl.shard_module(nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 2)), {"0.weight": "S1R"}, MESH)
    x, found = sl.randn((5, 4), "S0R", MESH, requires_grad=True), []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(3)
        model.zero_grad()
        run(x).square().sum().backward()
        found.append(gradients(model))
    same(*found)


def test_a_model_on_the_meta_device_is_sharded_and_then_initialised():
    with torch.device("meta"):
        model = nn.Linear(512, 600)
    sl.shard_module(model, {"weight": "S01R"}, MESH)
    with torch.profiler.profile(profile_memory=True) as profile:
        model.to_empty(device=DEVICE).reset_parameters()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 512 * 600 * 4 / 2
    columns = (layer.weight.detach()[:, 0].tolist() for layer in (model, nn.Linear(512, 600)))
    assert scipy.stats.ks_2samp(*columns).pvalue > 1e-3
