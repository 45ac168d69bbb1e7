"""Convolution, pooling and resampling: split over the batch and the channels."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import rule, rule_for


def _terms(call: Call) -> list[str]:
    """The terms of the input, the weight, the bias and the output."""
    space, groups = " _" * (call["weight"].ndim - 2), f"groups:{call['groups']}"
    weight = "(groups in) out" if call["transposed"] else "(groups out) in"
    return [f"b ({groups} in){space}", weight + space, "(groups out)", f"b (groups out){space}"]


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
    return Rule(spell(operands, [output]), added=(2,), local=_groups)


@rule_for("convolution_backward", flops=_backward_flops, is_product=True)
def _convolution_backward_rule(call: Call) -> Rule:
    x, weight, bias, output = _terms(call)
    return Rule(spell([output, x, weight], [x, weight, bias]), local=_groups, kernel=_convolution_backward)


def _convolution_backward(site: Site, grad: torch.Tensor, x: Any, weight: Any, bias_sizes: Any, *options: Any) -> Any:
    """The bias's gradient does not depend on the input channels, so only the rank with the first one counts it."""
    of_x, of_weight, of_bias = site.call.op(grad, x, weight, bias_sizes and [grad.shape[1]], *options)
    counts = of_bias is None or "in" not in site.placement.split or site.holding("in").below(1)
    return of_x, of_weight, of_bias if counts else of_bias.zero_()


def _planes(space: int, call: Call) -> Rule:
    term = "..." + " _" * space
    sized = "input_size" in call.named
    signature = spell([term] * len(call.operands), [term] * len(call.results))
    return Rule(signature, local=(lambda site: {"input_size": site.shape}) if sized else None)


_PLANEWISE = """
    max_pool{0}d_with_indices avg_pool{0}d _adaptive_avg_pool{0}d adaptive_max_pool{0}d max_unpool{0}d
    reflection_pad{0}d replication_pad{0}d upsample_nearest{0}d _upsample_nearest_exact{0}d
"""
_INTERPOLATED = {
    1: "upsample_linear1d",
    2: "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    3: "upsample_trilinear3d",
}
for _space, _more in _INTERPOLATED.items():
    for _name in f"{_PLANEWISE.format(_space)} {_more}".split():
        rule_for(f"{_name}.default {_name}_backward.default")(functools.partial(_planes, _space))


@rule_for("im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle")
def _by_image_rule(call: Call) -> Rule:
    name, source, result = call.op.overloadpacket.__name__, call.operands[0].ndim, call.results[0].ndim
    batch = ["b"] * (1 if name == "channel_shuffle" else min(max(source, result) - 3, 1))
    return Rule(spell([batch + ["_"] * (source - len(batch))], [batch + ["_"] * (result - len(batch))]))


rule("grid_sampler_2d", "b c _ _, b h w _ -> b c h w")
rule("grid_sampler_3d", "b c _ _ _, b d h w _ -> b c d h w")
rule("grid_sampler_2d_backward", "b c h w, b c _ _, b h w _ -> b c _ _, b h w _")
rule("grid_sampler_3d_backward", "b c d h w, b c _ _ _, b d h w _ -> b c _ _ _, b d h w _")
