"""Scans, selections, transforms and linear algebra along a split dimension: their values, gradients and bytes."""

import math

import pytest
import torch
from helpers import exact, same
from torch.utils._pytree import tree_leaves

import shardlang as sl
from shardlang.testing import check_op

LINE, GRID = sl.Mesh(4, simulate=True), sl.Mesh((2, 2), simulate=True)
SCANS = [torch.cumsum, torch.cumprod, torch.cummax, torch.cummin, torch.logcumsumexp]
linalg = torch.linalg
pytestmark = pytest.mark.filterwarnings("error::shardlang.FallbackWarning")


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def regular(*shape):
    """Well-conditioned square matrices, whose triangles are so too."""
    return randn(*shape, shape[-1]) / shape[-1] + 2 * torch.eye(shape[-1])


def with_ties(shape, dtype):
    x = torch.randint(-3, 4, shape).to(dtype)
    if dtype.is_floating_point:
        for value in (math.nan, -math.nan, math.inf, -math.inf, -0.0):
            x.view(-1)[torch.randint(x.numel(), (x.numel() // 20 + 1,))] = value
    return x


def compare(fn, tensors, specs, mesh=LINE, wrapper=lambda fn: fn, backward=True):
    """Checks the results, and the gradients of the first. Gives the bytes of each pass, and the first's spec."""
    trained = [backward and (x.is_floating_point() or x.is_complex()) for x in tensors]
    plain = [x.clone().requires_grad_(needs) for x, needs in zip(tensors, trained, strict=True)]
    split = [
        sl.shard(x, spec, mesh).requires_grad_(needs) for x, spec, needs in zip(tensors, specs, trained, strict=True)
    ]
    with sl.record() as forward:
        found = tree_leaves(wrapper(fn)(*split))
    expected = tree_leaves(fn(*plain))
    same(found, expected)
    if not expected[0].requires_grad:
        return max(forward.received), None, str(found[0].spec)
    weights = torch.randn_like(expected[0])
    placed = sl.shard(weights, found[0].sharding.reduced().spec, mesh)
    with sl.record() as gradients:
        found[0].backward(placed)
        grads = [x.grad for x in split]
    expected[0].backward(weights)
    same(grads, [x.grad for x in plain])
    return max(forward.received), max(gradients.received), str(found[0].spec)


eager_and_jitted = pytest.mark.parametrize("wrapper", [lambda fn: fn, sl.jit], ids=["eager", "jit"])


@pytest.mark.parametrize("scan", SCANS)
@pytest.mark.parametrize(
    ("shape", "spec"), [((41,), "S10"), ((96,), "(S1:3*S0*8)"), ((45, 3), "S0S1"), ((60,), "(2*S01*10)")]
)
def test_scans_keep_any_split(scan, shape, spec):
    x = randn(*shape)
    x[7] = 0
    assert compare(lambda x: scan(x, 0), [x], [spec], GRID)[2] == str(sl.Layout(shape, spec, GRID).spec)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
@pytest.mark.parametrize("scan", SCANS[:4])
def test_scans_of_ties_and_special_values(scan, dtype):
    compare(lambda x: scan(x, -1), [with_ties((2, 90), dtype)], ["RS0"], backward=False)


def test_scans_that_a_shard_alone_would_get_wrong():
    overflows = torch.cat([torch.zeros(1), torch.full((27,), 1e20)])
    compare(lambda x: x.cumprod(0), [overflows], ["S0"], backward=False)
    compare(lambda x: x.cummax(0), [torch.full((60,), -math.inf)], ["(2*S01*10)"], GRID)
    compare(lambda x: x.cumsum(0, dtype=torch.int32), [3 * randn(40)], ["S0"], backward=False)
    compare(lambda x: x.clone().cumsum_(0), [randn(40)], ["S0"])


@eager_and_jitted
@pytest.mark.parametrize(("scan", "scans_in_backward"), [(torch.cumsum, 1), (torch.logcumsumexp, 2)])
def test_a_scan_sends_a_total_for_each_rank(scan, scans_in_backward, wrapper):
    totals = 3 * 2 * 8
    found = compare(lambda x: scan(x, 0), [randn(1001, 2)], ["S0R"], wrapper=wrapper)
    assert found == (totals, scans_in_backward * totals, "S0R")


def test_the_other_scans_send_totals_too():
    x = 1 + randn(1001) / 100
    assert compare(lambda x: x.cummax(0), [x], ["S0"])[0] == 3 * (8 + 8)
    forward, backward, _ = compare(lambda x: x.cumprod(0), [x], ["S0"])
    assert forward == 3 * 8
    assert backward == compare(lambda x: x.cumprod(0), [x[:101]], ["S0"])[1]


def test_a_flip_in_a_hook_of_a_scan_is_a_flip():
    def gradient(x):
        y = x.requires_grad_().cumsum(0)
        y.register_hook(lambda grad: grad.flip(0).mul_(2).cumsum(0)[:].flip(0) + grad.flip(0)[:].cumsum(0))
        return torch.autograd.grad(y.square().sum(), x)

    x = randn(23)
    same(gradient(sl.shard(x, "S0", LINE)), gradient(x))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.cumsum(0),
        lambda x: x.logcumsumexp(0),
        lambda x: x.sort(0).values,
        lambda x: linalg.qr(x).Q,
    ],
)
def test_transforms_and_second_derivatives(fn):
    def derivatives(x):
        def loss(x):
            return fn(x).sin().sum()

        (grad,) = torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)
        (second,) = torch.autograd.grad(grad.square().sum(), x)
        x = x.detach()
        return second, torch.func.jvp(torch.func.grad(loss), (x,), (x.cos(),)), torch.vmap(fn)(torch.stack([x, -x]))

    x = randn(61, 1)
    same(derivatives(sl.shard(x, "S0R", LINE)), derivatives(x))


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: x.cumsum(0), (4, 64)),
        (lambda x: x.sort(0), (64, 4)),
        (lambda x: x.topk(16, 0), (64, 4)),
        (lambda x: torch.fft.rfft2(x, dim=(0, 1)), (8, 8, 4)),
    ],
)
def test_a_free_dimension_takes_the_split_where_that_sends_less(fn, shape):
    all_to_all = math.prod(shape) // 4 * 8 * 3 // 4
    assert compare(fn, [randn(*shape)], ["S0..."], backward=False)[0] == all_to_all


@eager_and_jitted
def test_topk_sends_the_best_of_each_rank(wrapper):
    assert compare(lambda x: x.topk(8), [randn(1001)], ["S0"], wrapper=wrapper) == (3 * 8 * (8 + 8), 0, "R")


@pytest.mark.parametrize(("shape", "spec"), [((60,), "(2*S01*10)"), ((90, 1), "S0S1"), ((101, 2), "S10R")])
def test_topk_of_strided_and_empty_shards(shape, spec):
    x = -randn(*shape).abs()
    x[17] = math.nan
    for largest in (True, False):
        compare(lambda x, largest=largest: x.topk(2, 0, largest), [x], [spec], GRID)


@pytest.mark.parametrize(
    ("shape", "spec", "dtype"),
    [
        ((203,), "S01", torch.float32),
        ((803, 1), "S0S1", torch.bfloat16),
        ((203, 1), "S10R", torch.int64),
        ((803, 2), "S01R", torch.float64),
        ((200,), "(2*S0*50)", torch.float64),
        ((203,), "S01", torch.int16),
    ],
)
def test_sort_is_stable_and_stays_split(shape, spec, dtype):
    x = with_ties(shape, dtype)
    for descending in (False, True):
        found = sl.shard(x, spec, GRID).sort(dim=0, stable=True, descending=descending)
        exact(tuple(found), tuple(x.sort(dim=0, stable=True, descending=descending)))
        assert found.values.sharding.local_shape(0)[0] < len(x)


@eager_and_jitted
def test_sort_sends_each_element_once(wrapper):
    x, once = randn(4001), 1001 * (8 + 4)
    forward, _, spec = compare(torch.sort, [x], ["S0"], wrapper=wrapper)
    assert forward <= 1.25 * once * 3 / 4 and spec == "S0"
    for skewed in (x.sort(descending=True).values, torch.zeros_like(x)):
        assert compare(lambda x: x.argsort(stable=True), [skewed], ["S0"], wrapper=wrapper)[0] <= 1.25 * once


def test_price_assumes_a_random_order_for_sort():
    class Sorted(torch.nn.Module):
        def forward(self, x):
            return x.sort().values

    x = randn(4001)
    priced = sl.price(Sorted(), (x,), LINE, {}, inputs={"0": "S0"}, training=False)
    assert max(priced.received) == pytest.approx(compare(torch.sort, [x], ["S0"])[0], rel=0.15)


@pytest.mark.parametrize("spec", ["S01", "S1"])
def test_histograms(spec):
    ids, x = torch.randint(7, (101,)), randn(101)
    compare(lambda ids, x: ids.bincount(x, 9), [ids, x], [spec, "S0"], GRID, backward=False)
    compare(lambda ids: ids.byte().bincount(), [ids[:3]], [spec], GRID)
    for limits in ((), (-1, 1), (2, 2)):
        compare(lambda x, limits=limits: x.histc(5, *limits), [x], [spec], GRID)
    compare(lambda x: x.histc(5), [torch.ones(101)], [spec], GRID)


def test_histograms_send_their_counts():
    all_reduce, number = 2 * 3 * 64 // 4 * 8, 3 * 8
    assert compare(lambda x: x.bincount() + 0, [torch.arange(1001) % 64], ["S0"])[0] == all_reduce + number
    assert compare(lambda x: x.histc(64, -1, 1) + 0, [randn(1001)], ["S0"], wrapper=sl.jit)[0] == all_reduce
    assert compare(lambda x: x.histc(64) + 0, [randn(1001)], ["S0"], wrapper=sl.jit)[0] == all_reduce + 2 * number
    assert compare(lambda x: x.bincount() + 0, [torch.arange(8) * 100], ["S0"])[0] == 6 * 8 + number


@pytest.mark.parametrize("name", ["ifftn", "rfftn", "irfftn"])
@pytest.mark.parametrize(("shape", "spec"), [((5, 7, 6), "S0S1R"), ((6, 7), "S1S0"), ((3, 9), "RS01")])
def test_fourier_transforms(name, shape, spec):
    x = randn(*shape, dtype=torch.float64 if name == "rfftn" else torch.complex128)
    assert "S" in compare(lambda x: getattr(torch.fft, name)(x, norm="ortho"), [x], [spec], GRID)[2]


@eager_and_jitted
def test_a_fourier_transform_sends_a_transposition_for_each_split(wrapper):
    x, shard = randn(8, 8, 8, dtype=torch.complex128), 8**3 // 4 * 16
    assert compare(torch.fft.fftn, [x], ["S0RR"], wrapper=wrapper) == (shard * 3 / 4, shard * 3 / 4, "RS0R")
    assert compare(torch.fft.fftn, [x], ["S0S1R"], GRID, wrapper) == (2 * shard / 2, 2 * shard / 2, "RS0S1")
    half_spectrum = 16 * 8 // 4 * 16
    forward, _, spec = compare(
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x)), [randn(16, 14)], ["S0R"], wrapper=wrapper
    )
    assert (forward, spec) == (2 * half_spectrum * 3 / 4, "S0R")


@pytest.mark.parametrize(
    ("shape", "spec", "dtype"),
    [
        ((41, 3), "S10R", torch.complex128),
        ((1, 30, 3), "S0S1R", torch.float64),
        ((36, 4), "(6*S01*2)R", torch.float64),
        ((41, 3), "S0S1", torch.float64),
    ],
)
def test_tall_qr_has_the_signs_of_one_device(shape, spec, dtype):
    x = randn(*shape, dtype=dtype)
    compare(linalg.qr, [x], [spec], GRID)
    compare(lambda x: linalg.qr(x, "r"), [x], [spec], GRID, backward=False)


def test_tall_qr_of_dependent_columns_is_orthonormal():
    x = randn(41, 1).repeat(1, 4) * torch.tensor([1, 0, 1, 2])
    q, r = linalg.qr(sl.shard(x, "S0R", LINE))
    same((q @ r, q.mT @ q), (x, torch.eye(4, dtype=x.dtype)))
    same(linalg.pinv(sl.shard(x, "S0R", LINE)), linalg.pinv(x))


@eager_and_jitted
def test_tall_matrices_send_a_square_for_each_rank(wrapper):
    a, b, squares = randn(401, 8), randn(401), 3 * 8 * 8 * 8
    forward, backward, spec = compare(linalg.qr, [a], ["S0R"], wrapper=wrapper)
    assert max(forward, backward) <= squares and spec == "S0R"
    assert compare(linalg.pinv, [a], ["S0R"], wrapper=wrapper)[0] <= squares
    assert compare(linalg.lstsq, [a, b], ["S0R", "S0"], wrapper=wrapper, backward=False)[0] <= 3 * 9 * 9 * 8


@pytest.mark.parametrize("driver", ["gels", "gelsy", "gelsd"])
def test_least_squares(driver):
    def solve(a, b):
        return linalg.lstsq(a, b, driver=driver)

    with torch.device("cpu"):
        compare(solve, [randn(41, 3), randn(41, 2)], ["S0R", "RR"])
        rows = 3 if driver == "gelsd" else 5
        assert compare(solve, [randn(5, rows, 3), randn(5, rows)], ["S0RR", "S0R"])[:2] == (0, 0)


@pytest.mark.parametrize(
    ("upper", "left", "spec"),
    [(True, True, "RS10R"), (False, False, "RS10R"), (False, True, "RRS01"), (True, False, "S0S1R")],
)
def test_a_split_triangle_stays_where_it_is(upper, left, spec):
    def solve(a, b):
        return linalg.solve_triangular(a, b, upper=upper, left=left, unitriangular=upper == left)

    b = randn(9, 1) if left else randn(1, 9)
    assert compare(solve, [regular(1, 9), b], [spec, "RR"], GRID)[0] < 9 * 9 * 8 / 2


@eager_and_jitted
def test_triangular_solves_send_only_unknowns(wrapper):
    def solve(a, b, left=True):
        return linalg.solve_triangular(a, b, upper=False, left=left)

    unknowns = 3 * 16 * 2 * 8
    assert compare(solve, [regular(64), randn(64, 2)], ["S0R", "S0R"], wrapper=wrapper) == (
        unknowns,
        2 * unknowns,
        "S0R",
    )
    tall = compare(lambda a, b: solve(a, b, False), [regular(4), randn(41, 4)], ["RR", "S0R"], wrapper=wrapper)
    assert tall == (0, 2 * 3 * 4 * 8, "S0R")


@pytest.mark.parametrize(
    ("batch", "b", "specs"),
    [
        ((41,), (41, 3), ["S0RR", "S0R"]),
        ((41,), (3,), ["S0RR", "R"]),
        ((12,), (3, 3), ["S0RR", "RR"]),  # each rank's shapes are those of a batch of vectors
        ((), (5, 3, 2), ["RR", "S0RR"]),
        ((2, 1), (5, 3, 2), ["RRRR", "S0RR"]),
        ((), (3, 5), ["RR", "RS0"]),
    ],
)
def test_a_batched_solve_sends_only_its_first_failure(batch, b, specs):
    operands = [regular(*batch, 3), randn(*b)]
    assert compare(linalg.solve, operands, specs)[0] <= 3 * 8
    assert compare(lambda a, b: linalg.solve_ex(a.mT, b), operands, specs)[0] == 0


def raises_as_one_device(mesh):
    a = regular(6, 7, 2)
    a[4, 5, 1] = a[5, 0] = 0
    with pytest.raises(linalg.LinAlgError, match=r"Batch element 33\): The diagonal element 2 is zero"):
        linalg.inv(sl.shard(a, "S1S0RR", mesh))


def test_a_failure_in_a_batch_is_reported_as_on_one_device():
    raises_as_one_device(GRID)


@pytest.mark.parametrize(
    ("op", "make"),
    [
        (lambda x: (x.cumsum(0), x.cummax(0)), lambda: [randn(25)]),
        (lambda x: (x.cumprod(0), x.logcumsumexp(0), x.cummin(0), x.argsort()), lambda: [randn(25)]),
        (lambda x: x.topk(2), lambda: [randn(41)]),
        (torch.sort, lambda: [randn(41)]),
        (lambda x: (x.histc(3), x.histc(3, -1, 1), x.abs().long().bincount(x.detach())), lambda: [randn(41)]),
        (lambda x: torch.fft.irfft2(torch.fft.fft2(torch.fft.rfft2(x))), lambda: [randn(5, 6)]),
        (linalg.qr, lambda: [randn(25, 4)]),
        (lambda a, b: linalg.solve_triangular(a, b, upper=True), lambda: [regular(7), randn(7, 4)]),
        (linalg.solve, lambda: [regular(5, 4), randn(5, 4)]),
    ],
)
@pytest.mark.filterwarnings("ignore::shardlang.FallbackWarning")
def test_check_op(op, make):
    check_op(op, *make(), meshes=[sl.Mesh(3, simulate=True)])


def on_real_ranks():
    mesh, x = sl.Mesh((2, 2)), randn(101)
    for wrapper in (lambda fn: fn, sl.jit):
        compare(lambda x: (x.cumsum(0), x.cummin(0), x.topk(3), x.histc(4)), [x], ["S10"], mesh, wrapper)
        compare(lambda x: x.round().sort(dim=0, stable=True), [randn(203, 1)], ["S0S1"], mesh, wrapper)
    compare(lambda x: x.abs().long().bincount(), [x], ["S01"], mesh)
    compare(torch.fft.rfftn, [randn(5, 6, 7)], ["S0S1R"], mesh)
    compare(linalg.qr, [randn(41, 3)], ["S01R"], mesh)
    compare(lambda a, b: linalg.solve_triangular(a, b, upper=True), [regular(9), randn(9, 1)], ["S01R", "S01R"], mesh)
    raises_as_one_device(mesh)
