"""A `sharded_op` that writes to its arguments, against the same function on plain tensors."""

import pytest
import torch
import torch.nn.functional as F
from helpers import numbered, same
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardlang as sl

MESH = sl.Mesh((2, 2))


def cumsum(u):
    return u.cumsum_(0)


def running(u):
    return sl.sharded_op("n d -> n d", whole="n")(cumsum)(u)


@pytest.mark.parametrize("wrap", [lambda fn: fn, sl.jit, torch.inference_mode()], ids=["eager", "jit", "inference"])
@pytest.mark.parametrize("spec", ["S0S1", "RR", "RR+P0"])
@pytest.mark.parametrize("view", [lambda u: u, lambda u: u[1:, :2].t()], ids=["whole", "view"])
def test_a_write_reaches_the_callers_tensor(view, spec, wrap):
    op = sl.sharded_op("n d -> n d", whole="n")(cumsum)
    plain = numbered((4, 3))
    u, step = sl.shard(plain, spec, MESH), wrap(lambda u: op(view(u)).add_(1) * 2)
    row = u[3]
    for _ in range(2):
        before = u._version
        same((step(u), u, row), (cumsum(view(plain)).add_(1) * 2, plain, plain[3]))
        assert u._version > before


def count(x, total):
    with torch.no_grad():
        total.add_(x.sum(0))
    return x * x


def through_data(x, total):
    total.data.add_(x.data.sum(0))
    return x * x


def batch_norm(x, total):
    return F.batch_norm(x, total, torch.ones_like(total), training=True) * x


def tracked(x, total):
    return total.add_(x.sum(0)).sin() * x


@pytest.mark.parametrize("fn", [count, through_data, batch_norm, tracked])
@pytest.mark.parametrize(("how", "spec"), [("eager", None), ("eager", "S1"), ("jit", None), ("checkpoint", "R")])
def test_a_write_to_an_operand_that_lacks_a_split_index(fn, how, spec):
    def run(op, x, total):
        def step(x):
            target = total.clone() if fn is tracked else total
            return op(x, target), target * 2

        if how == "checkpoint":
            y, doubled = checkpoint(step, x.requires_grad_(), use_reentrant=False, early_stop=False)
        else:
            y, doubled = (sl.jit(step) if how == "jit" and op is not fn else step)(x.requires_grad_())
        (y.sum() + doubled.sum()).backward()
        return y, doubled, total, x.grad, total.requires_grad

    x, total = torch.randn(5, 3), torch.ones(3)
    own = sl.shard(total, spec, MESH) if spec else total.clone()
    same(run(sl.sharded_op("n d, d -> n d")(fn), sl.shard(x, "S0S1", MESH), own), run(fn, x, total))


def test_an_index_of_an_ellipsis_stays_whole():
    op = sl.sharded_op("... d, d -> ... d")(count)
    total = sl.zeros((3,), "R", MESH)
    op(sl.ones((4, 3), "S0R", MESH), total)
    same(total, torch.full((3,), 4.0))


def test_a_library_op_that_writes_to_an_operand_that_lacks_a_split_index():
    @torch.library.custom_op("writes::count", mutates_args=["total"])
    def counted(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        return count(x, total)

    counted.register_fake(lambda x, total: x * x)
    sl.register_rule(counted, "... d, d -> ... d")
    counted(sl.ones((4, 3), "S0R", MESH), total := sl.zeros((3,), "R", MESH))
    same(total, torch.full((3,), 4.0))


def test_a_write_that_pytorch_does_not_see():
    @sl.sharded_op("n d -> n d", whole="n")
    def raw(u):
        u.numpy()[:] = u.numpy().cumsum(0)
        return u * 1

    raw(u := sl.ones((4, 2), "S0R", MESH))
    same(u, torch.ones(4, 2).cumsum(0))


def test_a_write_to_what_is_a_temporary_on_one_device():
    op, plain = sl.sharded_op("n d -> n d")(lambda u: u.contiguous().mul_(2)), numbered((4, 3))
    u = sl.shard(plain, "S0R", MESH)
    same((op(u[:, :2]), u), (plain[:, :2] * 2, plain))
    same((op(u), u), (plain * 2, plain * 2))


def test_a_write_in_only_some_calls():
    def clip(u, really):
        return u.clamp_(max=5) * 1 if really and u.max() > 5 else u * 1

    small, large = sl.ones((4, 2), "S0R", MESH), sl.shard(numbered((4, 2)), "S0R", MESH)
    op = sl.sharded_op("n d -> n d")(clip)
    op(small, True)
    with pytest.raises(sl.ShardingError, match=r'clip is about to write to u.*mutates="u"'):
        op(large, True)
    same(large, numbered((4, 2)))
    for op, really in (
        (sl.sharded_op("n d -> n d", mutates="u")(clip), True),
        (sl.sharded_op("n d -> n d")(clip), False),
    ):
        op(small, really)
        op(u := large.clone(), True)
        same(u, numbered((4, 2)).clamp(max=5))
    with pytest.raises(TypeError, match="mutates= names v"):
        sl.sharded_op("n d -> n d", mutates="v")(clip)


def test_autograd_refuses_what_it_refuses_on_one_device():
    leaf = sl.ones((4, 2), "S0R", MESH, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        running(leaf)
    same(leaf, torch.ones(4, 2))
    loss = (leaf * (u := sl.ones((4, 2), "S0R", MESH))).sum()
    running(u)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_operands_that_overlap_are_refused():
    op, u = sl.sharded_op("d, d -> d")(lambda a, b: a.add_(1) * b), sl.ones((4, 2), "S0R", MESH)
    with pytest.raises(sl.ShardingError, match="writes to a, which shares memory with b"):
        op(u[1], u[1])
    op(u[0], u[3])
    same(u[:, 0], torch.tensor([2.0, 1, 1, 1]))


def test_price_counts_the_way_back():
    class Model(nn.Linear):
        def forward(self, x):
            running(h := super().forward(x).relu() * 2)
            return h

    model = Model(2, 2)
    price = sl.price(model, (torch.ones(4, 2),), MESH, {}, inputs={"0": "S0R"}, training=False)
    with sl.record() as graph, torch.no_grad():
        sl.jit(sl.shard_module(model, {}, MESH))(sl.ones((4, 2), "S0R", MESH))
    assert price.received == graph.received and any("copy_" in node.op for node in price.graph.nodes)
