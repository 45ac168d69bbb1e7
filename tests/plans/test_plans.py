"""Plans meet the lower bound, and running them keeps the value."""

import pytest
import torch
from helpers import exact, numbered
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlang as sl
from shardlang import testing
from shardlang.runtime.transport import SIMULATED

DTYPES = [torch.float32, torch.bool, torch.int16, torch.uint16, torch.bfloat16, torch.complex64, torch.float8_e5m2]
SUMMABLE = [torch.float32, torch.int64, torch.int16, torch.bool, torch.complex64]
many = settings(max_examples=settings().max_examples * 4)


@st.composite
def pairs(draw, **options):
    src = draw(testing.layouts(factored=True, **options))
    return src, draw(
        testing.layouts(factored=True, shape=src.shape, mesh=src.mesh, **options | {"dtypes": [src.dtype]})
    )


def indices(layout, rank):
    """The flat indices that a rank holds, by `torch.chunk` on each factor."""
    x = torch.arange(torch.Size(layout.shape).numel()).view([f.size for cut in layout.cuts for f in cut])
    for dim, factor in enumerate(f for cut in layout.cuts for f in cut):
        for axis in factor.axes:
            count, coord = layout.mesh.shape[axis], layout.mesh.coords(rank)[axis]
            x = [*x.chunk(count, dim), *[x.narrow(dim, 0, 0)] * count][coord]
    return x.flatten().tolist()


@many
@given(pairs())
def test_each_rank_receives_exactly_what_it_lacks(pair):
    src, dst = pair
    lacking = [len(set(indices(dst, r)) - set(indices(src, r))) * 4 for r in range(src.mesh.size)]
    assert list(sl.plan_reshard(src.shape, src.spec, dst.spec, src.mesh).received) == lacking


@many
@given(pairs(dtypes=DTYPES), st.booleans())
def test_resharding_gives_each_rank_its_elements_and_goes_back(pair, collectives):
    src, dst = pair
    x = numbered(src.shape, src.dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SIMULATED, "collectives", collectives)
        there = sl.shard(x, src.spec, src.mesh).reshard(dst.spec)
        back = there.reshard(src.spec).full()
    for rank, shard in enumerate(there.shards):
        exact(
            shard.flatten().float() if not x.is_complex() else shard.flatten().real,
            real(x).flatten()[indices(dst, rank)],
        )
    exact(real(back), real(x))


def real(x):
    return x.real if x.is_complex() else x.float()


@many
@given(pairs(dtypes=SUMMABLE, pending=True))
def test_a_pending_reduction_is_finished_once(pair):
    src, dst = pair
    mesh, count = src.mesh, src.mesh.count(src.pending)
    terms = torch.randint(-3, 4, (count, *src.shape)).to(src.dtype)
    shards = []
    for rank in range(mesh.size):
        term = terms[sorted(mesh.group(rank, src.pending)).index(rank)]
        shards.append(term.flatten()[indices(src, rank)].view(src.local_shape(rank)))
    expected = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[src.reduction](terms, 0).to(src.dtype)
    exact(sl.from_local(shards, src.spec, mesh, src.shape).reshard(dst.spec), expected)
    steps = [type(step).__name__ for step in sl.plan_reshard(src.shape, src.spec, dst.spec, mesh, src.dtype).steps]
    assert steps.count("AllReduce") + steps.count("ReduceScatter") <= 1


@pytest.mark.parametrize(
    ("shape", "src", "dst", "steps"),
    [
        ((8, 8), "RR", "S0S1", "Slice"),
        ((8, 8), "S0R", "RR", "AllGather"),
        ((8, 8), "S0R", "RS0", "AllToAll"),
        ((8, 8), "S0S1", "S1S0", "Exchange"),
        ((7, 8), "S0R", "RR", "Exchange"),
        ((8, 8), "RR+P01", "RR", "AllReduce"),
        ((8, 8), "RR+P01", "S0S1", "ReduceScatter"),
        ((7, 8), "RR+P0", "S0R", "Pad ReduceScatter Unpad"),
        ((8, 8), "S0R", "S0R", ""),
    ],
)
def test_a_plan_takes_the_named_collective_where_that_meets_the_bound(shape, src, dst, steps):
    plan = sl.plan_reshard(shape, src, dst, sl.Mesh((2, 2)))
    assert [type(step).__name__ for step in plan.steps] == steps.split()
    assert all(name in repr(plan) for name in steps.split())


def test_planning_does_not_depend_on_the_number_of_elements():
    plan = sl.plan_reshard((1 << 16,) * 3, "S0S1S2", "S2S0S1", sl.Mesh((8, 8, 8)))
    assert sorted(plan.received) == [0] * 8 + [4 << 39] * 504


@given(testing.layouts(factored=True), st.data())
def test_a_tensor_moves_between_meshes(src, data):
    dst = data.draw(testing.layouts(shape=src.shape, factored=True))
    x = numbered(src.shape)
    exact(sl.shard(sl.shard(x, src.spec, src.mesh), dst.spec, dst.mesh).shards, sl.shard(x, dst.spec, dst.mesh).shards)
