"""What a released version wrote still opens. The files in data/ are never written again."""

import copy
import importlib
import json
import types

import pytest
import torch
from helpers import ROOT, exact, numbered, same
from torch import nn

import shardlang as sl

DATA = ROOT / "tests" / "data"
MESH = sl.Mesh((2, 2), names=("dp", "tp"))


def test_a_solution_file_of_version_1_runs_its_model():
    solution = sl.Solution.load(DATA / "solution-1.txt")
    plain, x = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)), torch.randn(16, 8)
    same(solution.apply(model := copy.deepcopy(plain))(x), plain(x))
    assert (solution.mesh, model[2].weight.spec, solution.peak) == (MESH, sl.RS01, 8992)


def test_pickled_tensors_and_values_open():
    found, x = torch.load(DATA / "pickled-1.pt", weights_only=False), torch.arange(60.0).view(5, 12)
    exact((found["tensor"], sl.unpad(found["padded"])), (x, x))
    assert {found["layout"], found["tensor"].sharding} == {sl.Layout((5, 12), "S0(2*S1)", MESH)}
    assert found["spec"] == sl.Spec.parse("S0(2*S1)") and found["plan"] == sl.plan_reshard((5, 12), "S0R", "RS1", MESH)
    assert found["solution"] == sl.Solution.load(DATA / "solution-1.txt")


def test_a_solution_file_of_version_2_keeps_its_storage_axes():
    solution = sl.Solution.load(DATA / "solution-2.txt")
    plain, x = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)), torch.randn(16, 8)
    same(solution.apply(copy.deepcopy(plain))(x), plain(x))
    assert (solution.mesh, solution.fully_sharded) == (MESH, (0,))


def test_a_solution_file_of_version_3_keeps_its_dtypes():
    solution = sl.Solution.load(DATA / "solution-3.txt")
    assert (solution.compute_dtype, solution.reduce_dtype) == (torch.bfloat16, torch.float32)
    assert solution.apply(nn.Sequential(nn.Linear(8, 64)))(torch.randn(16, 8)).dtype == torch.bfloat16


def test_a_solution_file_of_version_3_keeps_its_budget():
    solution = sl.Solution.load(DATA / "solution-3-budget.txt")
    assert (solution.memory, solution.hardware, solution.loss_only) == (1 << 20, sl.Hardware(optimizer_states=1), False)
    with pytest.warns(UserWarning, match="does not fit in 1 MiB"):
        assert solution.apply(nn.Sequential(nn.Linear(8, 64)))(torch.randn(1 << 14, 8)).shape == (1 << 14, 64)


def test_a_safetensors_file_with_checksums_of_version_1_opens_and_is_checked(tmp_path):
    state = {"x": sl.zeros((5, 12), "S0S1", MESH), "mask": torch.zeros(3, dtype=torch.bool)}
    sl.load(state, DATA / "checksums-1.safetensors")
    exact(state, {"x": numbered((5, 12)), "mask": torch.ones(3, dtype=torch.bool)})
    (tmp_path / "x.safetensors").write_bytes((DATA / "checksums-1.safetensors").read_bytes()[:-1] + b"\0")
    with pytest.raises(sl.ShardingError, match="checksum does not match"):
        sl.load(state, tmp_path)


def test_a_checkpoint_that_describes_its_containers_restores_them():
    found = {}
    reader = types.SimpleNamespace(state_dict=dict, load_state_dict=found.update)
    sl.load({"reader": reader}, DATA / "checkpoint-1-containers")
    assert found == {"positions": {3: 40, "4": {}}}


def test_a_pickled_module_keeps_its_state_dict_hooks():
    module = torch.load(DATA / "module-1.pt", weights_only=False)
    exact(module.state_dict()["extra"], torch.arange(6.0))


@pytest.mark.parametrize(("module", "names"), json.loads((DATA / "import-paths-1.json").read_text()).items())
def test_a_released_import_path_gives_the_same_objects(module, names):
    for name in names:
        found = getattr(importlib.import_module(module), name)
        assert found.__name__ == name and (name not in sl.__all__ or found is getattr(sl, name))
