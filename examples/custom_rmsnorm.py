"""A custom RMSNorm, and its property test. Run it with python or with pytest."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlang as sl
from shardlang import testing


@sl.sharded_op("... d, d -> ... d", whole="d")
def rms_norm(x, weight, eps=1e-6):
    """A function of local shards. The signature says that it needs all of `d`, and gives the gradients' specs."""
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(testing.layouts(shape=testing.shapes(min_dims=2, min_size=1), pending=["sum"]), st.data())
def test_it_is_one_devices_rms_norm_under_any_specs(layout, data):
    x = torch.randn(layout.shape, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(layout.shape[-1], dtype=torch.float64, requires_grad=True)
    weight_spec = data.draw(testing.specs(1, layout.mesh))

    found = rms_norm(sl.shard(x, layout.spec, layout.mesh), sl.shard(weight, weight_spec, layout.mesh)).full()
    expected = torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)

    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(y.sin().sum(), (x, weight)) for y in (found, expected)]
    torch.testing.assert_close(*gradients)


def test_every_strategy():
    testing.check_op(rms_norm, torch.randn(5, 3, 7), torch.randn(7))


if __name__ == "__main__":
    mesh = sl.Mesh((2, 2))
    for strategy in sl.strategies(rms_norm, sl.Layout((8, 16), "S0S1", mesh), sl.Layout((16,), "R", mesh)):
        print(f"{strategy.name:18} {sum(max(plan.received) for plan in strategy.plans):4} bytes a rank")
    test_it_is_one_devices_rms_norm_under_any_specs()
    test_every_strategy()
    print("rms_norm gives one device's values and gradients.")
