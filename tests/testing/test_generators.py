"""The public Hypothesis strategies reach the cases that break sharding code."""

import subprocess
import sys

import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st

import shardlang as sl
from shardlang import testing


@given(testing.meshes(), testing.shapes(), st.data())
def test_a_spec_fits_every_shape_of_its_rank(mesh, shape, data):
    spec = data.draw(testing.specs(len(shape), mesh, pending=True))
    x = torch.randn(shape)
    assert torch.equal(sl.shard(x, spec, mesh).full(), x)


@pytest.mark.parametrize(
    "wanted",
    [
        lambda layout: layout.counts().min() == 0 < layout.counts().max(),
        lambda layout: 0 < layout.counts().min() < layout.counts().max(),
        lambda layout: 0 in layout.shape,
        lambda layout: layout.ndim == 0,
        lambda layout: layout.mesh.ndim == 3,
        lambda layout: "S10" in str(layout.spec),
        lambda layout: "*" in str(layout.spec),
        lambda layout: layout.reduction == "max",
    ],
    ids=["empty shard", "uneven", "empty", "scalar", "three axes", "minor axis first", "factored", "pending max"],
)
def test_layouts_reach(wanted):
    few = settings(max_examples=2000, phases=["generate"])
    assert wanted(find(testing.layouts(pending=True, factored=True), wanted, settings=few))


@given(testing.layouts(shape=(6, 5), mesh=sl.Mesh((2, 3)), dtypes=[torch.int8]))
def test_layouts_keep_what_is_given(layout):
    assert (layout.shape, layout.mesh, layout.dtype, layout.pending) == ((6, 5), sl.Mesh((2, 3)), torch.int8, ())


def test_a_missing_hypothesis_names_the_extra():
    code = "import sys; sys.modules['hypothesis'] = None; import shardlang.testing"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert "shardlang[testing]" in done.stderr
