"""`sharded_op`, `register_rule` and the testing kit that checks them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from conftest import BRIEF
from helpers import numbered, same
from placement import DEVICE
from torch import nn

import shardlang as sl
from shardlang import testing

MESH = sl.Mesh((2, 3))


@sl.sharded_op("... k, n k, n -> ... n, ... k", whole="k")
def two_results(x, weight, bias=None, *, scale=1.0):
    return F.linear(x, weight, bias) * scale, x.softmax(-1).clone()


@sl.sharded_op("m k, k n -> m n")
def product(a, b):
    return a @ b


@sl.sharded_op("b d -> b", reduction="max")
def row_max(x):
    return x.amax(1)


@sl.sharded_op("v d, ... -> ... d")
def lookup(table, ids, site):
    local = ids - site.offset("v")
    mine = (local >= 0) & (local < len(table))
    return table[local * mine] * mine.unsqueeze(-1)


@sl.sharded_op("..., ... -> ...")
def gated(x, gate):
    return x * gate.sigmoid()


@torch.library.custom_op("tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * weight


scaled.register_fake(lambda x, weight: x * weight)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (product, [(5, 4), (4, 3)]),
        (row_max, [(3, 5)]),
        (gated, [(3, 1, 4), (5, 1)]),
        (lookup, [(7, 3), torch.tensor([[6, 0, 3], [3, 1, 5]])]),
        (lambda x, w: two_results(x, w, scale=2.0)[0], [(3, 4), (5, 4)]),
    ],
)
@pytest.mark.skipif(BRIEF, reason="long profile")
def test_values_and_gradients_under_every_strategy(op, args):
    testing.check_op(op, *(torch.randn(arg) if isinstance(arg, tuple) else arg.to(DEVICE) for arg in args))


def test_a_missing_index_leaves_a_sum_pending():
    a, b = numbered((5, 4)), numbered((4, 3))
    found = product(sl.shard(a, "RS1", MESH), sl.shard(b, "S1R", MESH))
    assert str(found.spec) == "RR+P1"
    same(found, a @ b)
    assert type(product(a, b)) is torch.Tensor
    assert sl.propagate(product, sl.Layout((5, 4), "RS1", MESH), sl.Layout((4, 3), "S1R", MESH)).outputs == (
        found.spec,
    )


def test_check_op_rejects_a_softmax_that_forgot_whole():
    with pytest.raises(AssertionError, match=r'shape \(1, 2\) as "RS0"'):
        testing.check_op(sl.sharded_op("b d -> b d")(lambda x: x.softmax(-1)), torch.randn(6, 8))
    testing.check_op(sl.sharded_op("b d -> b d", whole="d")(lambda x: x.softmax(-1)), torch.randn(6, 8))


def test_a_signature_that_does_not_fit_is_a_type_error():
    with pytest.raises(TypeError, match="one term for each"):
        sl.sharded_op("b d, d -> b d")(lambda x: x)


@pytest.mark.parametrize("target", [F.gelu, torch.ops.aten.gelu.default])
def test_an_override_is_for_sharded_tensors_and_can_be_undone(target):
    x = torch.randn(5, 4)
    op = sl.sharded_op("... -> ...", overrides=target)(lambda x: x + 1)
    during = F.gelu(sl.shard(x, "S0R", MESH)), F.gelu(x)
    op.restore()
    same(during, (x + 1, F.gelu(x)))
    same(F.gelu(sl.shard(x, "S0R", MESH)), F.gelu(x))
    assert torch.overrides.has_torch_function((during[0],)) == torch.overrides.has_torch_function((x,))


def test_an_override_of_the_cheapest_op_is_not_passed_over():
    x, calls = sl.shard(torch.randn(5, 4), "S0R", MESH), []
    x.detach()
    with sl.sharded_op("... -> ...", overrides=torch.ops.aten.detach)(lambda shard: calls.append(1) or shard):
        x.detach()
    assert len(calls) == MESH.size


def test_a_library_op_takes_a_rule():
    sl.register_rule(scaled, "b d, d -> b d")
    x, weight = torch.randn(5, 4), torch.randn(4)
    with sl.strict():
        found = scaled(sl.shard(x, "S0S1", MESH), sl.shard(weight, "S1", MESH))
    same(found, x * weight)


def test_check_module_names_the_first_op_that_differs():
    class Normalised(nn.Module):
        def forward(self, x):
            return faulty(x).exp()

    @sl.sharded_op("b d -> b d")
    def faulty(x):
        return x.softmax(-1)

    plain = nn.Sequential(nn.Linear(4, 6), Normalised())
    testing.check_module(sl.shard_module(copy.deepcopy(plain), {}, MESH), plain, torch.randn(5, 4))
    with pytest.raises(AssertionError, match=r"first op that differs is faulty in 1 at .*test_custom_ops\.py"):
        testing.check_module(sl.shard_module(copy.deepcopy(plain), {"0.weight": "S0R"}, MESH), plain, torch.randn(5, 4))
