"""Factories, `from_local`, `from_shards`, `shard_module` and state dicts."""

import pytest
import torch
from helpers import exact, numbered, same
from hypothesis import given
from torch import nn

import shardlang as sl
from shardlang import testing

MESH = sl.Mesh((2, 3))


@given(testing.layouts(pending=True, factored=True))
def test_factories_and_from_local(layout):
    where = layout.shape, layout.spec, layout.mesh
    exact(sl.zeros(*where), torch.zeros(layout.shape))
    exact(sl.ones(*where, dtype=torch.int8), torch.ones(layout.shape, dtype=torch.int8))
    exact(sl.full(layout.shape, 2.5, *where[1:]), torch.full(layout.shape, 2.5))
    assert sl.empty(*where, requires_grad=True).requires_grad
    x = numbered(layout.shape)
    exact(sl.from_local(sl.shard(x, *where[1:]).shards, *where[1:]), x)


def test_a_factory_takes_a_memory_format():
    x = sl.zeros((4, 3, 5, 5), "S0...", MESH, memory_format=torch.channels_last)
    assert all(t.is_contiguous(memory_format=torch.channels_last) for t in (x, x.local))


@given(testing.layouts(pending=True, factored=True))
def test_from_function_gives_each_element_its_global_indices(layout):
    strides = torch.empty(layout.shape).stride()

    def position(*indices):
        return sum((index * stride for index, stride in zip(indices, strides, strict=True)), torch.tensor(0))

    with sl.record() as graph:
        found = sl.from_function(position, layout.shape, layout.spec, layout.mesh, dtype=layout.dtype)
    assert found.sharding == layout and not any(graph.received)
    exact(found, torch.arange(found.numel()).view(layout.shape).to(layout.dtype))


def test_from_function_makes_nothing_larger_than_a_shard():
    with sl.record() as graph:
        found = sl.from_function(lambda i, j: torch.where(i >= j, 0.0, -1.0), (8, 12), "S0(2*S1)", MESH)
    exact(found, -torch.ones(8, 12).triu(1))
    assert max(max(layout.counts().flat) for node in graph.nodes for layout in node.strategy.results) == 4 * 4


def test_from_function_under_jit_follows_what_it_reads():
    run = sl.jit(lambda slope: sl.from_function(lambda i, j: slope * (i - j), (5, 2), "S1R", MESH).square().sum())
    for value in (1.0, 2.0):
        slope = torch.tensor(value, requires_grad=True)
        run(slope).backward()
        same(slope.grad, 2 * slope * (torch.arange(5)[:, None] - torch.arange(2)).square().sum())
    assert run.traces == 1


@pytest.mark.parametrize(("fn", "error"), [(lambda i: 1.0, TypeError), (lambda i: i[1:], sl.ShardingError)])
def test_from_function_refuses_a_result_that_does_not_fit(fn, error):
    with pytest.raises(error, match="from_function's fn"):
        sl.from_function(fn, (4,), "S0", MESH)


@pytest.mark.parametrize(
    ("bounds", "dtype"),
    [
        ((7,), None),
        ((0,), None),
        ((9, -4, -3), torch.int8),
        ((2**60, 2**60 + 5), None),
        ((2.5,), None),
        ((0.3, 9, 0.07), None),
        ((300,), torch.bfloat16),
        ((-3, 9000, 0.25), None),
    ],
)
def test_arange_is_pytorchs(bounds, dtype):
    found = sl.arange(*bounds, "S10", MESH, dtype=dtype)
    exact(found, torch.arange(*bounds, dtype=dtype))
    assert str(found.spec) == "S10"


def test_arange_takes_keywords_and_refuses_what_pytorch_does():
    exact(sl.arange(1, 8, step=3, spec="S0", mesh=MESH), torch.tensor([1, 4, 7]))
    assert sl.arange(3.0, "S0", MESH, requires_grad=True).is_leaf
    with pytest.raises(TypeError, match="a spec and a mesh"):
        sl.arange(0, 10)
    with pytest.raises(RuntimeError, match="step"):
        sl.arange(0, 10, 0, "S0", MESH)


ROWS, COLUMNS = (0, 5), (3, 1)
# For each spec, a rank's piece of a 5 x 4 tensor, by its coordinates on a 2 x 2 mesh.
RAGGED = {
    "S0R": lambda x, a, b: x.split(ROWS)[a],
    "S1S0": lambda x, a, b: x.split(ROWS)[b].split(COLUMNS, 1)[a],
    "S10R": lambda x, a, b: x.split((1, 0, 3, 1))[2 * b + a],
    "RS1+P0": lambda x, a, b: x.split(COLUMNS, 1)[b] * (2 if a else -1),
}


def check_ragged(spec, mesh, positions, shape=None):
    x = numbered((5, 4))
    pieces = [RAGGED[spec](x, *mesh.coords(position)).clone().requires_grad_() for position in positions]
    found = sl.from_local(pieces, spec, mesh, shape)
    assert found.sharding == sl.Layout((5, 4), spec, mesh)
    exact(found, x)
    found.square().sum().backward()
    slopes = [RAGGED[spec](2 * x, *mesh.coords(position)) for position in positions]
    if "+P" in spec:  # each term has the sum's gradient
        slopes = [(2 * x).split(COLUMNS, 1)[mesh.coords(position)[1]] for position in positions]
    exact([piece.grad for piece in pieces], slopes)


@pytest.mark.parametrize("spec", RAGGED)
def test_from_local_joins_shards_of_any_sizes(spec):
    check_ragged(spec, sl.Mesh((2, 2), ranks=[2, 0, 3, 1]), range(4))


def test_rebalancing_sends_only_what_a_rank_lacks_and_counts_a_shared_piece_once():
    short, long = torch.ones(1, requires_grad=True), torch.ones(7)
    with sl.record() as graph:
        found = sl.from_local([short] * 3 + [long] * 3, "S0", MESH)
    assert graph.received == (3 * 4,) * 3 + (0,) * 3
    found.sum().backward()
    exact(short.grad, torch.ones(1))


@pytest.mark.parametrize(
    ("sizes", "spec", "shape", "cause"),
    [
        ([(1, 2), (3, 3)], "S0R", None, r"Rank 1 must hold \(3, 2\).*from_shards"),
        ([(1,), (3,)], "S0", (5,), r"in rank order they make \(4,\)"),
        ([(2,), (6,)], "(2*S0)", None, "Strided.*from_shards"),
    ],
)
def test_from_local_refuses_shards_that_do_not_fit(sizes, spec, shape, cause):
    with pytest.raises(sl.ShardingError, match=cause):
        sl.from_local([torch.ones(size) for size in sizes], spec, sl.Mesh(2), shape)


@given(testing.layouts(shape=(6, 5), factored=True))
def test_from_shards_takes_any_boxes(layout):
    x = numbered((6, 5)).requires_grad_()
    boxes = [sl.Shard(x[:1], (0, 0)), sl.Shard(x[1:, 3:], (1, 3)), sl.Shard(x[1:, :3], (1, 0))]
    found = sl.from_shards(boxes, (6, 5), layout.spec, layout.mesh)
    exact(found, x.detach())
    exact(torch.autograd.grad(found.square().sum(), x)[0], 2 * x.detach())


@pytest.mark.parametrize(("start", "problem"), [(3, "gap"), (1, "overlap")])
def test_from_shards_names_a_gap_or_an_overlap(start, problem):
    with pytest.raises(sl.ShardingError, match=problem):
        sl.from_shards([sl.Shard(torch.ones(2), (0,)), sl.Shard(torch.ones(5 - start), (start,))], (5,), "S0", MESH)


@pytest.mark.parametrize(("specs", "cause"), [({"wieght": "S0R"}, "closest names: weight"), ({"*": "S0R"}, "bias")])
def test_a_refused_shard_module_changes_nothing(specs, cause):
    model = nn.Linear(4, 4)
    with pytest.raises(sl.ShardingError, match=cause):
        sl.shard_module(model, specs, MESH)
    assert type(model.weight) is nn.Parameter


@pytest.mark.parametrize("specs", [None, {"weight": "RS1"}])
def test_a_state_dict_loads_from_plain_or_differently_sharded_values(specs):
    model, source = sl.shard_module(nn.Linear(4, 5), {"weight": "S0R"}, MESH), nn.Linear(4, 5)
    if specs:
        sl.shard_module(source, specs, sl.Mesh((3, 2)))
    model.load_state_dict(source.state_dict())
    exact(model.state_dict(), source.state_dict())
    assert model.weight.spec == sl.S0R


def test_hooks_add_plain_attributes_to_the_state_dict():
    model = nn.Sequential(nn.Identity())
    model[0].table = sl.zeros((5,), "S0", MESH)
    sl.register_state_dict_hooks(model).load_state_dict({"0.table": numbered((5,))})
    exact(model.state_dict(), {"0.table": numbered((5,))})
