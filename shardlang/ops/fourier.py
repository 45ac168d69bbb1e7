"""Fourier transforms. One over several dimensions takes them in turn, and moves each split out of the way."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.cuts import axes_of, split_further
from shardlang.core.layout import Layout
from shardlang.ops.along_dims import term_with_whole
from shardlang.ops.stages import along, moved, with_cut
from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, spell
from shardlang.rules.table import rule_for
from shardlang.tensor.sharded import ShardedTensor

aten = torch.ops.aten


@rule_for("_fft_r2c _fft_c2r _fft_c2c")
def _fft_rule(call: Call) -> Rule:
    if len(call["dim"]) < 2:
        term = term_with_whole(call.operands[0].ndim, call["dim"])
        return Rule(spell([term], [term]))
    via = {"_fft_r2c": _from_real, "_fft_c2r": _to_real, "_fft_c2c": _complex}[_torch.aten_name(call.op)]
    return along(call, call["dim"], via)


def _complex(x: ShardedTensor, dim: list[int], normalization: int, forward: bool, later: Collection[int] = ()) -> Any:
    """A normalization is a product over the dimensions, so each stage applies its own part."""
    waiting = list(dim)
    while waiting:
        if all(axes_of(x.sharding.cuts[d]) for d in waiting):
            x = _transposed(x, _next_to_a_whole_dim(x.sharding, waiting), [*waiting, *later])
        ready = [d for d in waiting if not axes_of(x.sharding.cuts[d])]
        x = aten._fft_c2c(x, ready, normalization, forward)
        waiting = [d for d in waiting if d not in ready]
    return x


def _from_real(x: ShardedTensor, dim: list[int], normalization: int, onesided: bool) -> Any:
    half = aten._fft_r2c(_transposed(x, dim[-1], dim), dim[-1:], normalization, onesided)
    return _complex(half, dim[:-1], normalization, True)


def _to_real(x: ShardedTensor, dim: list[int], normalization: int, last_dim_size: int) -> Any:
    x = _complex(x, dim[:-1], normalization, False, later=dim[-1:])
    return aten._fft_c2r(_transposed(x, dim[-1], ()), dim[-1:], normalization, last_dim_size)


def _next_to_a_whole_dim(layout: Layout, dims: list[int]) -> int:
    """In this order the splits shift along by one, and the inverse transform shifts them back."""
    whole = [d for d, cut in enumerate(layout.cuts) if not axes_of(cut)]
    return min(reversed(dims), key=lambda dim: min((abs(dim - d) for d in whole), default=0))


def _transposed(x: ShardedTensor, dim: int, waiting: Collection[int]) -> ShardedTensor:
    """`x` with `dim` whole. Each axis goes where it leaves small shards, and at best need not move again."""
    axes, grid = axes_of(x.sharding.cuts[dim]), x.mesh.shape
    layout = x.sharding.without(axes)
    for axis in axes:
        options: dict[int, Layout] = {
            d: with_cut(layout, d, split_further(cut, axis, grid)) for d, cut in enumerate(layout.cuts) if d != dim
        }
        costs = {d: (new.nbytes * (2 if d in waiting else 1), len(axes_of(new.cuts[d]))) for d, new in options.items()}
        layout = options[min(costs, key=costs.__getitem__)]
    return moved(x, layout)
