"""A mesh axis's role decides what moves: on a storage axis the weight, and on any other the activation."""

import copy
import functools
import io

import pytest
import torch
from helpers import Ranks, gradients, same
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardlang as sl

MESH = sl.Mesh(4, names=("x",))
two = Ranks(2)


def gathered_shapes(run, x):
    """The shapes of the tensors that a call moves, with each matrix's sizes in order."""
    with sl.record() as graph:
        run(x)
    return {tuple(sorted(plan.src.shape)) for node in graph.nodes for plan in node.plans if plan.moves}


def layer(**options):
    return sl.shard_module(nn.Linear(16, 512, bias=False), {"weight": "S0R"}, MESH, **options)


@pytest.mark.parametrize("rows", [4, 4096])
@pytest.mark.parametrize("storage", [None, 0, "x", ("x",), ()])
def test_the_role_and_not_the_size_decides_what_is_gathered(storage, rows):
    moved = gathered_shapes(layer(fully_sharded=storage), sl.randn((rows, 16), "S0R", MESH))
    assert moved == {tuple(sorted((rows, 16))) if storage == () else (16, 512)}


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def reloaded(module):
    module.load_state_dict(nn.Linear(16, 512, bias=False).state_dict())
    return module


@pytest.mark.parametrize("change", [pickled, copy.deepcopy, reloaded, lambda module: module.double().float()])
def test_a_role_survives(change):
    assert gathered_shapes(change(layer()), sl.randn((4, 16), "S0R", MESH)) == {(16, 512)}


@pytest.mark.parametrize(("storage", "error"), [("y", sl.ShardingError), (1, sl.ShardingError), (True, TypeError)])
def test_an_unknown_storage_axis_is_refused_before_the_module_changes(storage, error):
    module = nn.Linear(4, 4)
    with pytest.raises(error, match="fully_sharded"):
        sl.shard_module(module, {"*": "S0..."}, MESH, fully_sharded=storage)
    assert not isinstance(module.weight, sl.ShardedTensor)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(6, 10), nn.Linear(6, 10), nn.Linear(10, 6)

    def forward(self, x, between=lambda x: None):
        x = x + 0
        gate = self.gate(x).sigmoid()
        between(x)
        return self.down(gate * self.up(x))


def tensor_parallel(plain):
    return sl.shard_module(copy.deepcopy(plain), {"down.weight": "RS0", "down.bias": "R", "*": "S0..."}, MESH)


def test_a_split_sequence_is_gathered_once_for_all_its_readers_and_scattered_back():
    plain, x = Gated(), torch.randn(2, 9, 6)
    with sl.record() as graph:
        out = tensor_parallel(plain)(sl.shard(x, "RS0R", MESH))
    same(out, plain(x))
    assert str(out.spec) == "RS0R" and sum(len(node.plans) for node in graph.nodes) == 2


@pytest.mark.parametrize("through_shards", [False, True])
def test_a_write_between_two_readers_reaches_the_second(through_shards):
    def double(x):
        for part in x.shards if through_shards and isinstance(x, sl.ShardedTensor) else [x]:
            part.mul_(2)

    plain, x = Gated(), torch.randn(2, 9, 6)
    with torch.no_grad():
        same(tensor_parallel(plain)(sl.shard(x, "RS0R", MESH), double), plain(x, double))


def test_the_gradient_of_a_mean_is_split_as_its_operand_was():
    x, specs = sl.randn((8, 6), "S0R", MESH, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: specs.append(str(grad.spec)))
    y.mean().backward()
    assert specs == ["S0R"]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(4))

    def forward(self, x, order, recompute):
        for i in order:
            x = checkpoint(self.layers[i], x, use_reentrant=False) if recompute else self.layers[i](x)
        return x


def train_in_changing_orders(mesh):
    """Weights are prefetched in the last step's order. That order, and the weights, change between steps."""
    orders = [(0, 1, 2, 3)] * 3 + [(0, 2, 1, 3), (0, 2), (0, 2), (0, 2, 2, 1), (3, 0), (0, 1, 2, 3), (0, 1, 2, 3)]
    for recompute in (False, True):
        plain = Branches()
        model = sl.shard_module(copy.deepcopy(plain), {"*": "S0..."}, mesh)
        optimizers = [torch.optim.SGD(module.parameters(), 0.1) for module in (plain, model)]
        for order in orders:
            x = torch.randn(5, 7)
            for module, given in ((plain, x), (model, sl.shard(x, "S0R", mesh))):
                module.zero_grad()
                module(given, order, recompute).square().mean().backward()
            same(gradients(model), gradients(plain))
            for optimizer in optimizers:
                optimizer.step()


def test_prefetching_never_gives_a_stale_or_a_wrong_weight():
    train_in_changing_orders(MESH)


@two
def test_prefetching_on_real_ranks():
    train_in_changing_orders(sl.Mesh(2))


@two
def test_the_next_weight_is_under_way_before_its_layer_is_called():
    from shardlang.runtime import interpreter

    mesh, events = sl.Mesh(2), []
    model = sl.shard_module(nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(3))), {"*": "S0R"}, mesh)
    x, start = sl.randn((4, 512), "S0R", mesh), interpreter.InFlightMoves.__init__
    for module in model:
        module.register_forward_pre_hook(lambda *_: events.append("layer"))

    @functools.wraps(start)
    def noted(*args):
        events.append("gather")
        start(*args)

    model(x).sum().backward()
    events.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InFlightMoves, "__init__", noted)
        model(x)
    assert events == ["layer", "gather", "gather", "layer", "gather", "layer"]
