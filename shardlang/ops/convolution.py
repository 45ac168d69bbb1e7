"""Convolutions, split over the batch, the channels and space; and the ops that rearrange or sample images.

Split in space, a rank convolves its own rows and their halo. The weight's gradient is a sum pending over those ranks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import attrs
import torch

from shardlang.core.layout import Layout
from shardlang.ops.stencils import Part, Sliding, Stencil, per_dimension, placement_of, space_term, split_rows
from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Site, Strategy
from shardlang.rules.table import rule, rule_for


def _space(call: Call) -> list[str]:
    return space_term(call, call["weight"].ndim - 2)


def _rule(call: Call, inputs: list[str], outputs: list[str], **options: Any) -> Rule:
    stretched = set(_space(call)) - {"_"}
    return Rule(spell(inputs, outputs), local=_groups, stretched=stretched, unprompted="b groups in out", **options)


def _terms(call: Call) -> list[str]:
    """The terms of the input, the weight, the bias and the output."""
    space, window, groups = " ".join(_space(call)), " _" * (call["weight"].ndim - 2), f"groups:{call['groups']}"
    weight = "(groups in) out" if call["transposed"] else "(groups out) in"
    return [f"b ({groups} in) {space}", weight + window, "(groups out)", f"b (groups out) {space}"]


def _groups(site: Site) -> dict[str, Any]:
    return {"groups": site.length("groups")}


def _flops(shapes: list[tuple[int, ...]]) -> float:
    weight, output = shapes[1], shapes[-1]
    return 2 * math.prod(output) * math.prod(weight[1:])


def _backward_flops(shapes: list[tuple[int, ...]]) -> float:
    grad, _, weight = shapes[:3]
    return 4 * math.prod(grad) * math.prod(weight[1:])


@rule_for("convolution", flops=_flops, is_product=True)
def _convolution_rule(call: Call) -> Rule:
    *operands, output = _terms(call)
    return _rule(call, operands, [output], added=(2,), windowed=_windowed)


@rule_for("convolution_backward", flops=_backward_flops, is_product=True)
def _convolution_backward_rule(call: Call) -> Rule:
    x, weight, bias, output = _terms(call)
    return _rule(
        call, [output, x, weight], [x, weight, bias], kernel=_convolution_backward, windowed=_windowed_backward
    )


def _convolution_backward(site: Site, grad: torch.Tensor, x: Any, weight: Any, bias_sizes: Any, *options: Any) -> Any:
    """The bias's gradient does not depend on the input channels, so only the rank with the first one counts it."""
    of_x, of_weight, of_bias = site.call.op(grad, x, weight, bias_sizes and [grad.shape[1]], *options)
    counts = of_bias is None or "in" not in site.placement.split or site.holding("in").below(1)
    return of_x, of_weight, of_bias if counts else of_bias.zero_()


def _parts(call: Call, x: Layout, output: Layout, by_output: bool) -> tuple[Part, Part]:
    """The parts of the input and the output, if the work is shared out by the output's rows, or else by the input's."""
    count = x.ndim - 2
    options = (per_dimension(call[name], count) for name in ("stride", "padding", "dilation"))
    slidings = dict(enumerate(map(Sliding, call["weight"].shape[2:], *options), 2))
    image, windows = (output, x) if call["transposed"] else (x, output)  # `windows` has a row for each window
    if by_output != call["transposed"]:
        own = split_rows(windows, count)
        parts = Part(image, {d: list(map(slidings[d].read_by, own[d])) for d in own}), Part(windows, own)
    else:
        own = split_rows(image, count)
        covering = {d: list(map(slidings[d].covering, own[d])) for d in own}
        parts = (
            Part(image, {d: list(map(slidings[d].read_by, covering[d])) for d in own}, needed=own),
            Part(windows, covering, needed={d: list(map(slidings[d].reading, own[d])) for d in own}),
        )
    return parts[::-1] if call["transposed"] else parts


def _local_options(call: Call, strategy: Strategy, x: Part, position: int) -> tuple[Any, ...]:
    """The arguments from `stride` to `groups`. Along a split dimension, a part already has its padding."""

    def unpadded(name: str) -> list[int]:
        amounts = per_dimension(call[name], x.layout.ndim - 2)
        return [0 if d in x.rows else amount for d, amount in enumerate(amounts, 2)]

    groups = Site(call, placement_of(strategy), position).length("groups")
    return call["stride"], unpadded("padding"), call["dilation"], call["transposed"], unpadded("output_padding"), groups


def _windowed(call: Call, strategy: Strategy) -> Callable[..., Any]:
    placement = placement_of(strategy)
    x, output = _parts(call, placement.inputs[0], placement.outputs[0], by_output=True)

    def kernel_at(position: int) -> Callable[..., Any]:
        options = _local_options(call, strategy, x, position)
        return lambda rows, weight, bias=None: [call.op(rows, weight, bias, *options)]

    stencil = Stencil(call, strategy, [x, *map(Part, placement.inputs[1:])], [(output, call.results[0])], kernel_at)
    return lambda *args: stencil(*args[: len(call.operands)])[0]


def _backward_stencil(call: Call, strategy: Strategy, by_output: bool) -> Stencil:
    """Makes those of the input's and the weight's gradients that are wanted."""
    placement, (for_x, for_weight, _) = placement_of(strategy), call["output_mask"]
    x, grad = _parts(call, placement.inputs[1], placement.inputs[0], by_output)
    results = [Part(layout) for layout in placement.outputs[: for_x + for_weight]]
    if for_x:
        results[0] = attrs.evolve(x, layout=placement.outputs[0])
    if not for_weight:  # only its shape is read
        x = attrs.evolve(x, needed={})

    def kernel_at(position: int) -> Callable[..., Any]:
        options = (None, *_local_options(call, strategy, x, position), [for_x, for_weight, False])
        return lambda *shards: list(itertools.compress(call.op(*shards, *options), (for_x, for_weight)))

    operands = [grad, x, Part(placement.inputs[2])]
    return Stencil(call, strategy, operands, list(zip(results, call.results, strict=False)), kernel_at)


def _windowed_backward(call: Call, strategy: Strategy) -> Callable[..., Any]:
    """By the input's rows, the gradient's halo travels. By the output's, the input's does, and that of its gradient."""
    for_x, for_weight, for_bias = call["output_mask"]
    ways = [_backward_stencil(call, strategy, by_output) for by_output in (False, True)]
    stencil = min(ways, key=lambda way: way.received)

    def backward(grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *_: Any) -> Any:
        made = stencil(grad, x, weight) if for_x or for_weight else []
        of_bias = grad.sum([0, *range(2, grad.ndim)]) if for_bias else None
        return made[0] if for_x else None, made[-1] if for_weight else None, of_bias

    return backward


@rule_for("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle_rule(call: Call) -> Rule:
    factor, lead = call.get("upscale_factor") or call["downscale_factor"], names(call.operands[0].ndim - 3)
    terms = [[*lead, f"(c i:{factor} j:{factor})", "h", "w"]], [[*lead, "c", "(h i)", "(w j)"]]
    return Rule(spell(*terms) if "upscale_factor" in call.named else spell(*terms[::-1]), whole="i j")


@rule_for("im2col col2im channel_shuffle")
def _by_image_rule(call: Call) -> Rule:
    name, source, result = call.op.overloadpacket.__name__, call.operands[0].ndim, call.results[0].ndim
    batch = ["b"] * (1 if name == "channel_shuffle" else min(max(source, result) - 3, 1))
    return Rule(spell([batch + ["_"] * (source - len(batch))], [batch + ["_"] * (result - len(batch))]))


rule("grid_sampler_2d", "b c _ _, b h w _ -> b c h w")
rule("grid_sampler_3d", "b c _ _ _, b d h w _ -> b c d h w")
rule("grid_sampler_2d_backward", "b c h w, b c _ _, b h w _ -> b c _ _, b h w _")
rule("grid_sampler_3d_backward", "b c d h w, b c _ _ _, b d h w _ -> b c _ _ _, b d h w _")
