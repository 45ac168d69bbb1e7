"""A tensor's shards are on the device that it names, wherever its data came from."""

import copy
import itertools

import pytest
import torch
from helpers import exact, gradients, numbered, same
from placement import DEVICE
from torch import nn

import shardlang as sl

MESH, HOST = sl.Mesh((2, 2), device=DEVICE), sl.Mesh((2, 2), device="cpu")
SPECS = ["RR", "S0R", "S1S0", "RR+P0", "S0R+P1"]


def kinds(*tensors):
    return {part.device.type for tensor in tensors for part in (tensor, *tensor.detach().shards)}


@pytest.mark.parametrize("mesh", [MESH, sl.Mesh((1, 1), device=DEVICE)])
@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("source", [None, 0])
def test_a_cpu_tensor_is_sharded_onto_the_device_and_gets_its_gradient_at_home(mesh, spec, source):
    x = numbered((5, 3)).requires_grad_()
    found = sl.shard(x, spec, mesh, source=source)
    found.square().sum().backward()
    assert kinds(found) == {DEVICE} and x.grad.is_cpu
    exact((found, x.grad), (x, 2 * x))


@pytest.mark.parametrize("run", [lambda fn: fn, sl.jit])
@pytest.mark.parametrize("other", [HOST, sl.Mesh((2, 2), ranks=[3, 1, 4, 0], device="cpu")])
def test_a_tensor_moves_between_a_cpu_mesh_and_a_device_mesh(other, run):
    x = numbered((5, 3))
    for (src, dst), (here, there) in itertools.product(itertools.product(SPECS, SPECS), [(other, MESH), (MESH, other)]):
        leaf = sl.shard(x, src, here).requires_grad_()
        moved = run(lambda x, dst=dst, there=there: sl.shard(x, dst, there))(leaf)
        moved.square().sum().backward()
        assert (kinds(moved), kinds(leaf.grad)) == ({there.device.type}, {here.device.type})
        exact((moved, leaf.grad), (x, 2 * x))


@pytest.mark.parametrize("spec", SPECS)
def test_to_and_copy_cross_devices(spec):
    x = numbered((5, 3))
    away, home = sl.shard(x, spec, MESH), sl.shard(x, spec, sl.Mesh((2, 2)))
    assert (kinds(away.cpu()), kinds(home.to(DEVICE))) == ({"cpu"}, {DEVICE})
    exact((away.cpu(), home.to(DEVICE), torch.zeros(5, 3).copy_(away), away.clone().copy_(-x)), (x, x, x, -x))


def test_a_model_built_on_the_cpu_trains_on_the_device():
    plain = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
    model, ids = sl.shard_module(copy.deepcopy(plain), {"1.weight": "S1R"}, MESH), torch.tensor([3, 0, 6, 3, 1])
    model(sl.shard(ids, "S0", MESH)).square().sum().backward()
    plain(ids).square().sum().backward()
    assert kinds(*model.state_dict().values(), *gradients(model).values()) == {DEVICE}
    same((model.state_dict(), gradients(model)), (plain.state_dict(), gradients(plain)), rtol=1e-4, atol=1e-4)


ROWS, MASK = torch.tensor([4, 0, -1, 2]), torch.tensor([True, False, True, True, False])


def assigned(index, value):
    def assign(x):
        x = x.clone()
        x[index] = value
        return x

    return assign


@pytest.mark.filterwarnings("ignore::shardlang.FallbackWarning")
@pytest.mark.parametrize("spec", ["RR", "S0R", "S0S1", "RS01"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[ROWS],
        lambda x: x[[4, 0, 0]],
        lambda x: x[:, [2, 0]],
        lambda x: x[ROWS, [0, 2, 1, 1]],
        lambda x: x[ROWS.to(x.device), torch.tensor([0, 2, 1, 1])],
        lambda x: x[MASK],
        lambda x: x[torch.tensor(3)] * torch.tensor(2.0),
        assigned([4, 1], 7.0),
        assigned(ROWS[:2], torch.tensor(7.0)),
        assigned(MASK, 7.0),
        lambda x: x.index_put((ROWS,), x[:4] * 2, accumulate=True),
    ],
)
def test_indices_may_be_lists_or_on_the_cpu(fn, spec):
    plain = numbered((5, 3)).requires_grad_()
    x = sl.shard(plain.detach(), spec, MESH).requires_grad_()
    found, expected = fn(x), fn(plain)
    for result in (found, expected):
        result.square().sum().backward()
    assert kinds(found, x.grad) == {DEVICE}
    exact((found, x.grad), (expected, plain.grad))


def test_from_local_gathers_shards_of_several_devices_on_the_first():
    x = numbered((4, 3))
    found = sl.from_local([x[:2].to(DEVICE), x[2:]], "S0R", sl.Mesh(2))
    assert kinds(found) == {DEVICE}
    exact(found, x)


def test_an_expanded_operand_moves_one_entry():
    row = numbered((6,))
    with sl.record() as graph:
        found = sl.shard(row, "S1", MESH).expand(3, 6).sort(1).values
    exact(found, row.expand(3, 6))
    assert max(graph.received) == 3 * 4
