"""`check_op` and `check_module` catch wrong rules at any scale and size, pass right ones, and give only tried fixes."""

import copy

import pytest
import torch
from torch import nn

import shardlang as sl
from shardlang import testing

TWO = [sl.Mesh(2)]


def failure(op, *args):
    with pytest.raises(AssertionError, match="does not give one device's answer") as caught:
        testing.check_op(op, *args, meshes=TWO)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda x: 1e-9 * x.softmax(-1), torch.float32),
        (lambda x: 1e30 * x.softmax(-1), torch.float32),
        (lambda x: 1e-9 * x.softmax(-1), torch.bfloat16),
        (lambda x: 1e-3 * x.softmax(-1), torch.float16),
        (lambda x: x.detach() + 1e-9 * x.softmax(-1), torch.float32),  # only the gradient shows it
        (lambda x: x.detach().softmax(-1).masked_fill(x > 1, -1e9), torch.float32),
        (lambda x: x.round().floor().cumsum(-1), torch.float32),
    ],
)
def test_a_wrong_rule_is_caught_at_any_scale(fn, dtype):
    x = torch.randn(4, 6, dtype=dtype)
    assert failure(sl.sharded_op("b d -> b d")(fn), x).endswith('has whole="d".')


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_cancellation_is_no_fault(scale, dtype):
    total = sl.sharded_op("b d -> d")(lambda x: x.sum(0))
    testing.check_op(lambda x: total(scale * (x - x.mean(0))), torch.randn(9, 4, dtype=dtype), meshes=TWO)


@pytest.mark.parametrize(
    ("signature", "fn", "shapes"),
    [
        ("b d -> b d", lambda x: x.softmax(0), [(1, 4)]),
        ("b d -> b d", lambda x: x - x.amax(0), [(1, 1)]),
        ("b d -> b d", lambda x: x.cumsum(0), [(0, 4)]),
        ("b d, b d, _ d -> b d", lambda x, y, z: torch.stack([x, y]).sum(0).softmax(0) * z, [(1, 4)] * 3),
    ],
)
def test_a_small_dimension_hides_nothing(signature, fn, shapes):
    assert failure(sl.sharded_op(signature)(fn), *map(torch.randn, shapes)).endswith('has whole="b".')


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (sl.sharded_op("b d -> b d", whole="d")(lambda x: x.view(1, 4).softmax(1)), [torch.ones(1, 4)]),
        (sl.sharded_op("b d, b d -> b d")(lambda x, y: x * y), [torch.ones(4, 1), torch.ones(1, 4)]),
        (sl.sharded_op("v, n -> n", whole="v")(lambda x, ids: x[ids]), [torch.ones(4), torch.tensor([3])]),
        (lambda x, ids, y: x.index_copy(0, ids, y), [torch.ones(4), torch.tensor([3, 1]), torch.ones(2)]),
        (sl.sharded_op("b -> b, b")(lambda x: (x.detach(), x.sin())), [torch.ones(4)]),
        (sl.sharded_op("b d -> b d", whole="b")(lambda x: x.cumsum_(0)), [torch.ones(4, 2)]),
    ],
)
def test_a_right_rule_passes(op, args):
    testing.check_op(op, *args, meshes=TWO)


@torch.library.custom_op("checkers::no_backward", mutates_args=())
def no_backward(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)


def test_an_op_with_no_backward():
    x = torch.randn(4)
    for fn in (no_backward, lambda x: torch.from_numpy(x.numpy().cumsum())):
        testing.check_op(sl.sharded_op("b -> b", whole="b")(lambda x, fn=fn: fn(x)), x, meshes=TWO)
    assert "result 0" in failure(sl.sharded_op("b -> b")(lambda x: no_backward(x)), x)
    partly = sl.sharded_op("b, b -> b")(lambda x, y: no_backward(x) * 0 + y.detach() + (y - y.detach()).cumsum(0))
    assert "gradient of operand 1" in failure(partly, x, x)


@pytest.mark.parametrize(
    ("fn", "reduction", "fix"),
    [
        (lambda x: x.amax(1), "sum", 'has reduction="max".'),
        (lambda x: x.sum(1), "min", 'has reduction="sum".'),
        (lambda x: x.mean(1), "sum", 'has whole="d".'),
        (lambda x: x.softmax(0).amin(1), "sum", 'has whole="b" and reduction="min".'),
    ],
)
def test_the_fix_names_the_cause(fn, reduction, fix):
    op = sl.sharded_op("b d -> b", reduction=reduction)(fn)
    assert failure(lambda x: op(x) * 2, torch.randn(4, 4)).endswith(fix)


@pytest.mark.parametrize("fn", [lambda x: x + isinstance(x, sl.ShardedTensor), lambda x: type(x).__name__])
def test_no_fix_is_given_where_none_passes(fn):
    op = sl.sharded_op("b -> b")(lambda x: x * 2)
    assert "passes" not in failure(lambda x: fn(op(x)), torch.randn(4))


def test_check_module_catches_a_tiny_fault_and_passes_cancellation():
    tiny = sl.sharded_op("b d -> b d")(lambda x: 1e-9 * x.softmax(-1))

    class Tiny(nn.Module):
        def forward(self, x):
            return tiny(x)

    # The norm cancels the bias before it, so that its gradient is only rounding.
    plain, x = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), Tiny()), torch.randn(5, 4)
    testing.check_module(sl.shard_module(copy.deepcopy(plain), {}, TWO[0]), plain, sl.shard(x, "S0R", TWO[0]))
    with pytest.raises(AssertionError, match="first op that differs is <lambda> in 2"):
        testing.check_module(sl.shard_module(copy.deepcopy(plain), {"0.weight": "S0R"}, TWO[0]), plain, x)
