"""Ops that work along split space: one device's values and gradients, for the bytes of their halos."""

import functools
import runpy

import pytest
import torch
import torch.nn.functional as F
from conftest import BRIEF, LONG
from helpers import ROOT, exact, numbered, same
from torch import nn
from torch.autograd import forward_ad

import shardlang as sl
from shardlang import testing

op = functools.partial
CUBE, IMAGE, LINE = (1, 2, 5, 4, 6), (2, 4, 9, 7), (2, 2, 11)

# Each is a function, and then the shapes of its operands.
OPS = {
    "conv1d": (op(F.conv1d, padding=9, dilation=3), LINE, (3, 2, 7), (3,)),
    "conv2d": (op(F.conv2d, stride=(2, 1), padding=1, groups=2), IMAGE, (6, 2, 3, 2), (6,)),
    "conv2d that widens": (op(F.conv2d, padding=1), IMAGE, (12, 4, 3, 3)),
    "conv3d with gaps": (op(F.conv3d, stride=3, padding=1), CUBE, (2, 2, 1, 2, 3)),
    "transposed 1d with gaps": (op(F.conv_transpose1d, stride=3, output_padding=2), LINE, (2, 3, 2), (3,)),
    "transposed 2d": (op(F.conv_transpose2d, stride=2, padding=1, dilation=(1, 2), groups=2), IMAGE, (4, 3, 4, 3)),
    "max pool": (op(F.max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True, return_indices=True), IMAGE),
    "dilated max pool": (op(F.max_pool3d, kernel_size=2, stride=1, padding=1, dilation=2, return_indices=True), CUBE),
    "wide max pool": (op(F.max_pool2d, kernel_size=(8, 6), padding=1, return_indices=True), IMAGE),
    "adaptive max pool": (op(F.adaptive_max_pool2d, output_size=(5, 9), return_indices=True), IMAGE),
    "wide adaptive max pool": (op(F.adaptive_max_pool2d, output_size=(2, 1), return_indices=True), IMAGE),
    "average": (op(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True, count_include_pad=False), IMAGE),
    "average with a divisor": (op(F.avg_pool3d, kernel_size=2, stride=1, padding=1, divisor_override=3), CUBE),
    "adaptive average": (op(F.adaptive_avg_pool2d, output_size=(2, 5)), IMAGE),
    "nearest": (op(F.interpolate, scale_factor=1.7), IMAGE),
    "nearest-exact": (op(F.interpolate, size=4, mode="nearest-exact"), LINE),
    "trilinear": (op(F.interpolate, size=(8, 3, 6), mode="trilinear", align_corners=True), CUBE),
    "bicubic": (op(F.interpolate, scale_factor=(1.5, 0.6), mode="bicubic"), IMAGE),
    "antialiased": (op(F.interpolate, size=(4, 10), mode="bilinear", antialias=True), IMAGE),
    "reflect": (op(F.pad, pad=(2, -1, 5, 3), mode="reflect"), IMAGE),
    "replicate": (op(F.pad, pad=(6, 1), mode="replicate"), LINE),
    "circular": (op(F.pad, pad=(2, -1, 5, 9), mode="circular"), IMAGE),
    "roll": (op(torch.roll, shifts=(1, -4, 12), dims=(1, 2, -1)), IMAGE),
    "strided slice": (lambda x: x[:, :, 1::3, ::2] * 1, IMAGE),
    "pixel shuffle": (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 2), IMAGE),
}


def with_gradients(fn, *operands):
    results = fn(*operands)
    results = results if isinstance(results, tuple) else (results,)
    return results, torch.autograd.grad(results[0].sin().sum(), operands)


def compare(name, mesh, space, wrap=lambda fn: fn):
    """`space` is the spec of the first operand's last dimensions."""
    fn, *shapes = OPS[name]
    plain = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    specs = [f"...{space}", *["..."] * (len(shapes) - 1)]
    operands = [sl.shard(x.detach(), spec, mesh).requires_grad_() for x, spec in zip(plain, specs, strict=True)]
    found = with_gradients(wrap(fn), *operands)
    same(found, with_gradients(fn, *plain))
    assert found[0][0].spec.axes == operands[0].spec.axes and found[1][0].spec == operands[0].spec


def on_real_ranks():
    torch.manual_seed(0)
    for name in ("conv2d", "conv2d that widens", "transposed 2d", "wide max pool", "bicubic", "circular", "roll"):
        compare(name, sl.Mesh((2, 2)), "S0S1")
        compare(name, sl.Mesh(4), "S0R", sl.jit)
    compare("conv1d", sl.Mesh((2, 2)), "S10")


@pytest.mark.parametrize("name", OPS)
def test_an_op_stays_split_with_uneven_and_empty_shards(name):
    compare(name, sl.Mesh((2, 3)), "S10" if OPS[name][1] == LINE else "S1S0")
    compare(name, sl.Mesh(5), "S0")


@pytest.mark.parametrize("name", ["conv2d", "wide max pool", "adaptive average", "circular", "roll", "strided slice"])
def test_an_op_under_jit(name):
    compare(name, sl.Mesh((2, 2)), "S0S1", sl.jit)


QUICK = ["conv1d", "max pool", "adaptive average", "circular", "roll", "pixel shuffle"]


@pytest.mark.parametrize("name", OPS if LONG else QUICK)
@pytest.mark.skipif(BRIEF, reason="long profile")
def test_an_op_under_every_strategy(name):
    fn, *shapes = OPS[name]
    testing.check_op(fn, *(torch.randn(shape, dtype=torch.float64) for shape in shapes), meshes=[sl.Mesh(3)])


@pytest.mark.parametrize("name", [name for name in OPS if "max" in name])
def test_a_max_pool_breaks_ties_as_one_device_does(name):
    fn, shape = OPS[name]
    x = torch.randn(shape).round()
    x = x.masked_fill(x < 1, -torch.inf).masked_fill(x > 1, torch.nan)
    x[0, 0] = -torch.inf
    exact(fn(sl.shard(x, "...S0S1", sl.Mesh((3, 2)))), fn(x))


@pytest.mark.parametrize("name", ["conv2d that widens", "bicubic", "circular"])
def test_second_derivatives_tangents_and_vmap(name):
    fn, shape, *others = OPS[name]
    x, *weights = (torch.randn(size, dtype=torch.float64) for size in (shape, *others))

    def loss(x):
        return fn(x, *weights).sin().sum()

    def derivatives(x):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, x.cos()))).tangent
        by_image = torch.vmap(torch.func.grad(lambda image: loss(image[None])))(x)
        (grad,) = torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)
        return tangent, by_image, torch.autograd.grad(grad.square().sum(), x)

    same(derivatives(sl.shard(x, "RRS0R", sl.Mesh(2))), derivatives(x))


def test_circular_padding_takes_plain_gradients_and_stays_split_in_inference_mode():
    fn, x = OPS["circular"][0], numbered(IMAGE).requires_grad_()
    sharded, grad = sl.shard(x, "RRS0R", sl.Mesh(2)), torch.randn_like(fn(x))
    same(torch.autograd.grad(fn(sharded), x, grad), torch.autograd.grad(fn(x), x, grad))
    with torch.inference_mode():
        found = fn(sharded * 1)
    assert found.spec == sharded.spec
    exact(found, fn(x))


def test_a_strided_slice_is_a_view():
    def run(x):
        view = x[1::3]
        x.mul_(2)
        view.neg_()
        return x, view

    exact(run(sl.shard(numbered((11, 2)), "S0R", sl.Mesh(3))), run(numbered((11, 2))))


CHANNELS, SIZE = 4, 64
ROW = 4 * CHANNELS * SIZE  # bytes


def convolving(fn, size, **options):
    return lambda x: fn(x, torch.ones(CHANNELS, CHANNELS, size, size), **options)


# Each is a function, and the rows that the busiest of 4 ranks needs from others. Backward returns as many.
HALOS = {
    "3 x 3": (convolving(F.conv2d, 3, padding=1), 2),
    "dilated": (convolving(F.conv2d, 3, padding=4, dilation=4), 8),
    "wider than a shard": (convolving(F.conv2d, 3, padding=20, dilation=20), 16 + 20),
    "strided": (convolving(F.conv2d, 3, padding=1, stride=2), 1),
    "patches": (convolving(F.conv2d, 4, stride=4), 0),
    "transposed": (convolving(F.conv_transpose2d, 4, padding=1, stride=2), 2),
    "max pool": (op(F.max_pool2d, kernel_size=3, stride=1, padding=1), 2),
    "average": (op(F.avg_pool2d, kernel_size=5, stride=1, padding=2), 4),
    "adaptive average": (op(F.adaptive_avg_pool2d, output_size=3), 3 / SIZE),  # one row of partial sums
    "global max": (op(F.adaptive_max_pool2d, output_size=1), 3 * 3 / SIZE),  # a value and a long index from each rank
    "nearest": (op(F.interpolate, scale_factor=2), 0),
    "bilinear": (op(F.interpolate, scale_factor=2, mode="bilinear"), 2),
    "bicubic": (op(F.interpolate, scale_factor=2, mode="bicubic"), 4),
    # 66 rows are cut as 17, 17, 17 and 15, so the third rank gets 2 from the last.
    **{mode: (op(F.pad, pad=(0, 0, 1, 1), mode=mode), 2) for mode in ("constant", "reflect", "replicate")},
    "circular": (op(F.pad, pad=(0, 0, 0, 1), mode="circular"), 3),  # as 17, 17, 17 and 14
    "roll": (op(torch.roll, shifts=1, dims=2), 1),
    "flip": (op(torch.flip, dims=[2]), 16),
    "diff": (op(torch.diff, dim=2), 1),
    "every second row": (lambda x: x[:, :, 1::2], 0),
}


@pytest.mark.parametrize("name", HALOS)
def test_an_op_sends_only_its_halo(name):
    fn, rows = HALOS[name]
    x = sl.shard(torch.randn(1, CHANNELS, SIZE, SIZE), "RRS0R", sl.Mesh(4)).requires_grad_()
    with sl.record() as forward:
        y = fn(x)
    with sl.record() as backward:
        y.backward(torch.ones_like(y))
    assert y.spec == x.spec
    assert max(forward.received) == rows * ROW
    assert max(backward.received) <= (rows + (name == "circular")) * ROW  # its first rank also gets the wrapped row


def test_a_weights_gradient_is_left_pending():
    x, weight = sl.randn((1, 2, 8, 8), "RRS0S1", sl.Mesh((2, 2))), sl.randn((2, 2, 3, 3), "...", sl.Mesh((2, 2)))
    options = ([2], [1], [1], [1], False, [0], 1, [False, True, True])
    with sl.record() as graph:
        _, of_weight, of_bias = torch.ops.aten.convolution_backward(x, x, weight, *options)
    assert (str(of_weight.spec), str(of_bias.spec)) == ("RRRR+P01", "R+P01")
    assert max(graph.received) == 4 * 2 * (4 + 4 + 1)


def test_price_counts_a_tiles_halo_and_auto_shard_splits_one_large_image():
    with torch.device("meta"):
        model, x = nn.Conv2d(8, 8, 3, padding=1), torch.empty(1, 8, 4096, 4096)
    tiles = sl.price(model, (x,), sl.Mesh((8, 8)), {}, inputs={0: "RRS0S1"}, training=False)
    assert max(tiles.received) == 4 * 8 * (4 * 512 + 4)
    assert sl.auto_shard(model, (x,), sl.Mesh(4)).inputs["0"] in ("RRS0R", "RRRS0")


def test_the_unet_stays_split_for_the_bytes_by_hand():
    found, by_hand = runpy.run_path(str(ROOT / "examples" / "unet.py"))["compare"](sl.Mesh(4))
    assert all(own <= 1.25 * expected for own, expected in zip(found, by_hand, strict=True))


def test_the_heat_solver_sends_the_edges_of_its_tiles(capsys):
    runpy.run_path(str(ROOT / "examples" / "heat_solver.py"))
    printed = capsys.readouterr().out
    assert "1,028 bytes a step, by hand 1,028" in printed and "2,048 bytes a step, by hand 2,048" in printed
