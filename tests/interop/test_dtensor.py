"""Conversions to and from DTensor."""

import pytest
import torch
from helpers import Ranks, exact, numbered
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardlang as sl

four = Ranks(4, CUDA_VISIBLE_DEVICES="")


@four
def test_a_layout_that_both_have_is_not_copied():
    mesh, x = sl.Mesh((2, 2), ("dp", "tp")), numbered((7, 5))
    assert sl.from_device_mesh(sl.to_device_mesh(mesh)) == mesh
    for spec, placements in [
        ("S1S0", (Shard(1), Shard(0))),
        ("S01R", (Shard(0), Shard(0))),
        ("RR+P1:max", (Replicate(), Partial("max"))),
    ]:
        ours = sl.shard(x, spec, mesh)
        theirs = sl.to_dtensor(ours)
        back = sl.from_dtensor(theirs)
        assert theirs.placements == placements and back.sharding == ours.sharding
        assert theirs.to_local().data_ptr() == ours.local.data_ptr() == back.local.data_ptr()
        exact(theirs.full_tensor(), x)


@four
def test_values_and_gradients_cross_under_any_spec():
    x = numbered((7, 6)).requires_grad_()
    for mesh in (sl.Mesh((2, 2)), sl.Mesh((2, 2), ranks=[3, 1, 2, 0])):
        for spec in ("RR", "S10R", "S0(2*S1)", "RS0+P1"):
            theirs = sl.to_dtensor(sl.shard(x, spec, mesh))
            exact(theirs.full_tensor(), x)
            exact(torch.autograd.grad(sl.from_dtensor(theirs * theirs).sum(), x)[0], 2 * x)


@four
def test_placements_that_specs_spell_differently_or_lack():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for rows, spec in [(8, "S10R"), (10, None)]:
        layer = torch.nn.Linear(4, rows)
        expected = layer.weight.detach().clone()
        fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
        found = sl.from_dtensor(layer.weight.detach())
        exact(found, expected)
        assert spec is None or not sl.plan_reshard(found.shape, found.spec, spec, found.mesh).steps
    mean = DTensor.from_local(torch.tensor([float(sl.rank())]), mesh, [Partial("avg")] * 2)
    assert sl.from_dtensor(mean).item() == 1.5


def test_a_simulated_mesh_is_refused():
    with pytest.raises(sl.ShardingError, match="real ranks"):
        sl.to_dtensor(sl.ones((2,), "S0", sl.Mesh(2)))
