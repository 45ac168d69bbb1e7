"""Each collective, its transpose and its tangent, against its definition over a list of tensors on one device."""

import itertools

import pytest
import torch
from helpers import same
from hypothesis import given, settings
from hypothesis import strategies as st

import shardlang as sl
from shardlang import testing

KINDS = ["psum", "pmean", "pmax", "pmin", "all_gather", "psum_scatter", "all_to_all", "ppermute", "ragged_all_to_all"]
SIZES = st.integers(0, 4)


def pieces(x, dim, grid):
    """As a spec cuts: `torch.chunk` for one axis after another, with empty pieces for the ranks that are left."""
    if not grid:
        return [x]
    chunks = list(x.chunk(grid[0], dim)) if x.shape[dim] else []
    chunks += [x.narrow(dim, 0, 0)] * (grid[0] - len(chunks))
    return [piece for chunk in chunks for piece in pieces(chunk, dim, grid[1:])]


def defined(kind, xs, grid, options):
    """The results of one group."""
    n, stacked = len(xs), lambda: torch.stack(xs)
    if kind in ("psum", "pmean", "pmax", "pmin"):
        return [getattr(stacked(), {"psum": "sum", "pmean": "mean", "pmax": "amax", "pmin": "amin"}[kind])(0)] * n
    if kind == "all_gather":
        return [torch.cat(xs, options[0])] * n
    if kind == "psum_scatter":
        return pieces(stacked().sum(0), options[0], grid)
    if kind == "ppermute":
        sources = {target: source for source, target in options[0]}
        return [xs[sources[i]] if i in sources else xs[i] * 0 for i in range(n)]
    if kind == "all_to_all":
        return [torch.cat([pieces(x, options[0], grid)[i] for x in xs], options[1]) for i in range(n)]
    return [torch.cat([x.split(counts)[i] for x, counts in zip(xs, options[0], strict=True)]) for i in range(n)]


@st.composite
def calls(draw, kind, meshes=testing.meshes(max_axes=2, max_ranks=6)):  # noqa: B008
    """A mesh, axes, the collective's further arguments, and a shape for each index along the axes."""
    mesh = draw(meshes)
    axes = tuple(draw(st.permutations(range(mesh.ndim)))[: draw(st.integers(1, mesh.ndim))])
    n, shape, dims = mesh.count(axes), [draw(SIZES), draw(SIZES)], st.integers(-2, 1)
    options, varying = (), None
    if kind in ("all_gather", "psum_scatter"):
        options = (draw(dims),)
        varying = options[0] if kind == "all_gather" else None
    elif kind == "all_to_all":
        options = (draw(dims), draw(dims))
        varying = options[1]
    elif kind == "ppermute":
        options, varying = (list(enumerate(draw(st.permutations(range(n)))))[draw(st.integers(0, n)) :],), 0
    shapes = [[draw(SIZES) if varying in (d, d - 2) else size for d, size in enumerate(shape)] for _ in range(n)]
    if kind == "ragged_all_to_all":
        options = ([[draw(st.integers(0, 2)) for _ in range(n)] for _ in range(n)],)
        shapes = [[sum(counts), shape[1]] for counts in options[0]]
    return mesh, axes, options, shapes


def both_ways(kind, mesh, axes, options, shapes):
    """Functions of a table with a row for each rank, from which that rank takes its tensor; and such a table."""
    grid, everywhere = [mesh.shape[a] for a in axes], "S" + "".join(map(str, range(mesh.ndim)))

    def own(row, index):
        return row[: shapes[index][0] * shapes[index][1]].view(shapes[index])

    def body(rows):
        index = sl.axis_index(axes)
        if kind != "ragged_all_to_all":
            return getattr(sl, kind)(own(rows[0], index), axes, *options).flatten().sin()
        result, counts = sl.ragged_all_to_all(own(rows[0], index), axes, options[0][index])
        assert counts == [sent[index] for sent in options[0]]
        return result.flatten().sin()

    def plain(table):
        results = {}
        for position in range(mesh.size):
            places = (dict(zip(axes, at, strict=True)) for at in itertools.product(*map(range, grid)))
            group = [mesh.position([at.get(a, c) for a, c in enumerate(mesh.coords(position))]) for at in places]
            found = defined(kind, [own(table[p], i) for i, p in enumerate(group)], grid, options)
            results[position] = found[group.index(position)].flatten().sin()
        return torch.cat([results[position] for position in range(mesh.size)])

    mapped = sl.shard_map(body, f"{everywhere}R", everywhere, mesh)
    table = torch.randint(-2, 3, (mesh.size, 48)).double()  # few values, so that a max has ties
    return (lambda table: sl.unshard(mapped(table))), plain, table


def derivatives(fn, table):
    """The value, the gradient, the gradient of that, and the tangent."""
    x = table.clone().requires_grad_()
    y = fn(x)
    weights = torch.arange(len(y), device=y.device) + 1.0
    (first,) = torch.autograd.grad((y * weights).sum(), x, create_graph=True, materialize_grads=True)
    (second,) = torch.autograd.grad(first.square().sum() + x.sum(), x)
    return y, first, second, torch.func.jvp(fn, (table,), (table.cos(),))[1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_collective_and_its_derivatives(kind):
    @settings(max_examples=max(settings().max_examples // 4, 10))
    @given(calls(kind))
    def check(call):
        mapped, plain, table = both_ways(kind, *call)
        same(derivatives(mapped, table), derivatives(plain, table))

    check.hypothesis.inner_test.__name__ = kind
    check()


@settings(max_examples=settings().max_examples // 5)
@given(st.sampled_from(KINDS).flatmap(lambda kind: st.tuples(st.just(kind), calls(kind))))
def test_jit_gives_the_same_values_and_bytes(case):
    mapped, plain, table = both_ways(case[0], *case[1])
    found = []
    for fn in (mapped, sl.jit(mapped), plain):
        x = table.clone().requires_grad_()
        with sl.record() as graph:
            y = fn(x)
            found.append((y, torch.autograd.grad(y.square().sum(), x, materialize_grads=True)))
        if fn is not plain:
            plans = (plan for node in graph.nodes if "shard_map" in node.op for plan in node.plans)
            found[-1] += ([plan.received for plan in plans if plan.steps[0].kind.islower()],)
    same(found[0], found[1])
    same(found[0][:2], found[2])


@pytest.mark.parametrize(
    ("body", "elements"),
    [
        (lambda x: sl.psum(x, 0), 2 * 3 * 8),
        (lambda x: sl.all_gather(x, 0), 3 * 32),
        (lambda x: sl.psum_scatter(x, 0), 3 * 8),
        (lambda x: sl.all_to_all(x, 0, 1, 0), 3 * 8),
        (lambda x: sl.ppermute(x, 0, [(i, (i + 1) % 4) for i in range(4)]), 32),
        (lambda x: sl.ragged_all_to_all(x, 0, [1, 1, 1, 1])[0], 3 * 8),
    ],
)
def test_a_collective_and_its_transpose_send_what_a_ring_does(body, elements):
    x = sl.randn((16, 8), "S0R", sl.Mesh(4), requires_grad=True)
    with sl.record() as forward, sl.strict():
        y = sl.shard_map(body, "S0R", "S0R")(x)
    with sl.record() as backward, sl.strict():
        y.square().sum().backward()
    assert forward.received == backward.received == (4 * elements,) * 4
    assert "asked for" in repr(forward)


def test_numbers_booleans_scalars_and_pytrees():
    @sl.shard_map(in_specs="S0", out_specs="...")
    def totals(x):
        rows = sl.psum(len(x), 0)
        assert type(rows) is type(sl.axis_index(0)) is type(sl.axis_size(0)) is int
        return sl.psum(
            {"count": x > 1, "none": None} if len(x) == 2 else {"count": x.new_zeros(2) > 1, "none": None}, 0
        ), [
            rows,
            sl.pmax(len(x), 0),
            sl.all_gather(x.sum(), 0),
        ]

    found = totals(sl.shard(torch.arange(4.0), "S0", sl.Mesh(3)))
    expected = [torch.tensor(4), torch.tensor(2), torch.tensor([1.0, 5, 0])]
    assert found[0].pop("none") is None
    same(found, ({"count": torch.tensor([1, 1])}, expected))


def test_counts_come_back_in_the_form_that_they_were_given():
    @sl.shard_map(in_specs="S0", out_specs="S0")
    def to_first(x):
        return sl.ragged_all_to_all(x, 0, torch.tensor([len(x), 0]))

    same(to_first(sl.shard(torch.arange(3.0), "S0", sl.Mesh(2))), (torch.arange(3.0), torch.tensor([2, 1, 0, 0])))
