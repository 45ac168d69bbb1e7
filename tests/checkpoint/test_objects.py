"""Objects and optimizers end as PyTorch's `load_state_dict` leaves them, whatever entries they had before."""

import collections
import copy
import enum

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import exact, same
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardlang as sl

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
MESH = sl.Mesh((2, 2))


class Holder:
    def __init__(self, **contents):
        self.contents = contents

    def state_dict(self):
        return self.contents

    def load_state_dict(self, contents):
        self.contents = contents


class Extra(nn.Module):
    def __init__(self, **contents):
        super().__init__()
        self.contents = contents

    def get_extra_state(self):
        return self.contents

    def set_extra_state(self, contents):
        self.contents = contents


def save_with_pytorch(state, folder):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0))


FORMS = [
    None,
    {},
    [],
    {"a": 40},
    {"a": {}, "b.c": {"d": [1, 2]}},
    {0: 1, "1": 2, (2, "x"): 3, None: 4},
    torch.arange(3),
    [torch.arange(3), {}, {5: torch.ones(2)}],
    [torch.arange(3) + 1],
]


@pytest.mark.parametrize("kind", [Holder, Extra])
@pytest.mark.parametrize("saved", FORMS, ids=range(len(FORMS)))
def test_an_entry_of_any_form_takes_the_place_of_any_other(kind, saved, tmp_path):
    sl.save({"x": [Holder(inner=kind(positions=saved, added=1))]}, tmp_path)
    for fresh in FORMS:
        inner = kind(positions=copy.deepcopy(fresh))
        sl.load({"x": [Holder(inner=inner)]}, tmp_path)
        assert repr(dict(sorted(inner.contents.items()))) == repr({"added": 1, "positions": saved})


def test_a_refused_load_leaves_an_object_as_it_was(tmp_path):
    color = enum.Enum("Color", "RED")
    sl.save({"x": Holder(positions={"a": 1}), "y": Holder(counts={color.RED: 2})}, tmp_path)
    x = Holder(positions={"b": 2})
    for other, cause in [({"z": Holder(n=0)}, 'no "z.n"'), ({"y": Holder(counts={})}, "was an object")]:
        with pytest.raises(sl.ShardingError, match=cause):
            sl.load({"x": x} | other, tmp_path)
    assert x.contents == {"positions": {"b": 2}}
    sl.load({"y": (y := Holder(counts=collections.Counter({color.RED: 0})))}, tmp_path)
    assert y.contents["counts"].most_common() == [(color.RED, 2)]


def test_pytorchs_checkpoint_restores_keys_and_warns_where_it_lacks_their_type(tmp_path):
    save_with_pytorch({"x": Holder(positions={"a": 40, 3: 1}, none={})}, tmp_path)
    with pytest.warns(UserWarning, match="x.positions.3"):
        sl.load({"x": (x := Holder(positions={}, none={}))}, tmp_path)
    assert x.contents == {"positions": {"a": 40, 3: 1}, "none": {}}


def test_an_average_of_weights_comes_back_in_their_layout(tmp_path):
    model = sl.shard_module(nn.Linear(4, 4), {"weight": "S0S1"}, MESH)
    sl.save({"model": model, "ema": Holder(mean={"weight": model.weight / 2})}, tmp_path)
    sl.load({"model": model, "ema": (ema := Holder(mean={}))}, tmp_path)
    exact(ema.contents["mean"]["weight"], model.weight / 2)
    assert ema.contents["mean"]["weight"].spec == sl.S0S1


def test_what_has_no_place_is_not_dropped_in_silence(tmp_path):
    sl.save({"x": Holder(mean={"w": torch.ones(2)})}, tmp_path / "x.safetensors")
    with pytest.raises(sl.ShardingError, match="x.mean.w"):
        sl.load({"x": Holder(mean={})}, tmp_path / "x.safetensors")
    sl.save({"model": nn.Linear(2, 2), "plain": {"a": 1}, "left out": 1}, tmp_path)
    with pytest.warns(UserWarning, match="no place for model.bias, plain.a in"):
        sl.load({"model": nn.Linear(2, 2, bias=False), "plain": {}}, tmp_path)
    sl.save({"a": torch.ones(2), "b": torch.zeros(2)}, tmp_path)
    with pytest.raises(sl.ShardingError, match="untie"):
        sl.load(dict.fromkeys("ab", torch.ones(2)), tmp_path)


def trainer(kind=torch.optim.AdamW, sharded=True, order=1):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if sharded:
        sl.shard_module(model, {"0.weight": "S0S1", "1.weight": "S1R"}, MESH)
    return model, kind(list(model.parameters())[::order], 0.1)


def train(model, optimizer, layers=2):
    def loss():
        optimizer.zero_grad()
        (value := model[:layers](torch.eye(4)).square().mean()).backward()
        return value

    if layers:
        optimizer.step(loss)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("layers", [0, 1])
def test_a_running_optimizer_rolls_back_to_less_state(layers, as_dict, tmp_path):
    (model, optimizer), plain = trainer(), trainer(sharded=False)
    train(model, optimizer, layers), train(*plain, layers)
    sl.save({"model": model, "optimizer": optimizer}, tmp_path)
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    train(model, optimizer)
    sl.load(state := {"model": model, "optimizer": optimizer.state_dict() if as_dict else optimizer}, tmp_path)
    if as_dict:
        optimizer.load_state_dict(state["optimizer"])
    assert len(optimizer.state) == 2 * layers
    assert optimizer.state_dict()["param_groups"] == plain[1].state_dict()["param_groups"]
    train(model, optimizer), train(*plain)
    same(model.state_dict(), plain[0].state_dict())


def test_an_optimizer_rolls_back_to_a_shorter_history(tmp_path):
    (model, optimizer), plain = (trainer(lambda *args: torch.optim.LBFGS(*args, 2), False) for _ in range(2))
    train(model, optimizer), train(*plain)
    sl.save({"model": model, "optimizer": optimizer}, tmp_path)
    train(model, optimizer)
    sl.load({"model": model, "optimizer": optimizer}, tmp_path)
    train(model, optimizer), train(*plain)
    exact(model.state_dict(), plain[0].state_dict())


@pytest.mark.parametrize(("running", "order"), [(False, 1), (False, -1), (True, -1)])
def test_state_that_pytorch_saved_by_name_goes_to_those_parameters(running, order, tmp_path):
    train(*(plain := trainer(sharded=False)))
    save_with_pytorch(dict(zip(["model", "optimizer"], get_state_dict(*plain), strict=True)), tmp_path)
    model, optimizer = trainer(order=order)
    train(model, optimizer, running)
    sl.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert optimizer.state[model[1].weight]["exp_avg"].spec == sl.S1R
    train(model, optimizer), train(*plain)
    same(model.state_dict(), plain[0].state_dict())


def test_another_optimizer_is_refused(tmp_path):
    model, optimizer = trainer(torch.optim.SGD)
    sl.save({"optimizer": optimizer}, tmp_path)
    with pytest.raises(sl.ShardingError, match="betas"):
        sl.load({"optimizer": trainer()[1]}, tmp_path)
    with pytest.raises(sl.ShardingError, match="build the optimizer as it was built"):
        sl.load({"optimizer": torch.optim.SGD(model[0].parameters())}, tmp_path)
