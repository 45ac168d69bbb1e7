"""Solving with a triangular matrix whose rows or columns are split. The matrix stays where it is.

The ranks take turns, from the triangle's tip: each solves for its block of the unknowns, which the later ones need.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from shardlang.core.cuts import axes_of, whole
from shardlang.core.layout import Layout
from shardlang.ops.stages import in_intervals
from shardlang.plans.collectives import Pattern, standard_pieces, with_size
from shardlang.spmd.collectives import all_gather, axis_index, communicate
from shardlang.spmd.kernels import per_shard
from shardlang.spmd.ranks import current_rank

Tensor = torch.Tensor


def substitution_bytes(left: bool, layouts: Sequence[Layout]) -> float:
    """A rank gets about all the unknowns that it lacks. A strided matrix would have to move first."""
    a, b = layouts
    dim = b.ndim - (2 if left else 1)
    if in_intervals(b, dim) != b:
        return math.inf
    batch = torch.broadcast_shapes(a.local_shape(0)[:-2], b.local_shape(0)[:-2])
    block = math.prod((*batch, *b.local_shape(0)[-2:])) * b.dtype.itemsize
    return (b.mesh.count(axes_of(b.cuts[dim])) - 1) * block


def solve_by_blocks(a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return solve_by_blocks(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    axes, by_rows = axes_of(b.sharding.cuts[-2]), bool(axes_of(a.sharding.cuts[-2]))
    given = [in_intervals(a.sharding, a.ndim - (2 if by_rows else 1)), in_intervals(b.sharding, b.ndim - 2)]
    lengths = standard_pieces(a.shape[-1], tuple(a.mesh.shape[axis] for axis in axes))
    # A batch dimension of the result is cut as in an operand that does not broadcast it.
    pairs = itertools.zip_longest(*(reversed(layout.cuts[:-2]) for layout in given), fillvalue=whole(1))
    batch = [own if other == whole(1) else other for own, other in pairs]
    result = given[1].with_cuts([*reversed(batch), *given[1].cuts[-2:]])
    fn = _substitute_by_rows if by_rows else _substitute_by_columns
    return per_shard(fn, [a, b], given, [result.spec], axes, lengths, upper, unitriangular)[0]


def _turns(lengths: tuple[int, ...], upper: bool) -> list[tuple[int, slice]]:
    """Each rank that has unknowns, with their range, in the order in which they can be found."""
    ends = itertools.accumulate(lengths)
    turns = [(i, slice(end - length, end)) for i, (length, end) in enumerate(zip(lengths, ends, strict=True)) if length]
    return turns[::-1] if upper else turns


def _broadcast(a: Tensor, b: Tensor) -> Tensor:
    return b.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), -1, -1)


def _substitute_by_rows(
    a: Tensor, b: Tensor, axes: tuple[int, ...], lengths: tuple[int, ...], upper: bool, unit: bool
) -> tuple[Tensor]:
    """A block of unknowns goes to the other ranks. Those yet to take their turn subtract its part."""
    me, x, turns, is_solved = axis_index(axes), _broadcast(a, b), _turns(lengths, upper), False
    for owner, block in turns:
        if owner == me:
            x, is_solved = torch.linalg.solve_triangular(a[..., block], x, upper=upper, unitriangular=unit), True
        if owner != turns[-1][0]:
            found = all_gather(x if owner == me else x[..., :0, :], axes, dim=-2)
            x = x if is_solved else x - a[..., block] @ found
    return (x,)


def _substitute_by_columns(
    a: Tensor, b: Tensor, axes: tuple[int, ...], lengths: tuple[int, ...], upper: bool, unit: bool
) -> tuple[Tensor]:
    """The ranks that have had their turn multiply their unknowns into a block's rows, and its owner gets the sum."""
    me, x, turns, is_solved = axis_index(axes), _broadcast(a, b), _turns(lengths, upper), False
    rank = current_rank()
    assert rank is not None
    for owner, block in turns:
        if owner != turns[0][0]:
            term = a[..., block, :] @ x if is_solved else x.new_zeros(with_size(x.shape, x.ndim - 2, lengths[owner]))
            pieces = tuple(length if i == owner else 0 for i, length in enumerate(lengths))
            known = communicate(rank, Pattern(axes, cut=x.ndim - 2), term, pieces)
            x = x - known if owner == me else x
        if owner == me:
            x, is_solved = torch.linalg.solve_triangular(a[..., block, :], x, upper=upper, unitriangular=unit), True
    return (x,)
