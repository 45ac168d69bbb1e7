"""What a tensor's past says about its best layout. Traits steer strategies and messages, never what is computed.

Specs alone cannot tell a fully sharded weight, which is gathered for each use, from a tensor-parallel one,
which stays. So `shard_module` gives each parameter a `Role`, and ops hand traits on to their results.
"""

from __future__ import annotations

import enum
import itertools
import operator
from typing import Any, NamedTuple

import torch

from shardlang.core import cuts as cutting
from shardlang.core.cuts import Cut, axes_of
from shardlang.core.layout import Layout


class Phase(enum.Enum):
    """The part of a step in which an op runs."""

    INFERENCE = enum.auto()  # no backward pass follows
    FORWARD = enum.auto()
    RECOMPUTE = enum.auto()  # the forward ops that checkpointing runs again during backward
    BACKWARD = enum.auto()


class Precision(NamedTuple):
    """`shard_module`'s options of these names. None stands for the parameter's own dtype."""

    compute_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None

    def over(self, earlier: Precision) -> Precision:
        """These options, with the earlier ones in the place of those that are not given."""
        return Precision(self.compute_dtype or earlier.compute_dtype, self.reduce_dtype or earlier.reduce_dtype)


FULL_PRECISION = Precision()


class Role(NamedTuple):
    """Marks a weight: a parameter, or a tensor made of parameters alone, such as a transpose or a cast."""

    storage: frozenset[int]  # the mesh axes over which the module's weights are gathered for use
    tensor: frozenset[int]  # the other axes that split them. On these they stay, and activations move.
    tied: bool = False
    precision: Precision = FULL_PRECISION


class Origin(NamedTuple):
    """How an activation was split before a tensor-parallel layer gathered it over `axes`.

    `cut` is that of its leading dimensions taken as one, so it still applies after the usual reshapes.
    """

    axes: frozenset[int]
    cut: Cut

    @staticmethod
    def of(layout: Layout, axes: frozenset[int]) -> Origin:
        last = max(dim for dim, cut in enumerate(layout.cuts) if axes.intersection(axes_of(cut)))
        return Origin(axes, cutting.normal(sum(layout.cuts[: last + 1], ()), layout.mesh.shape))

    def applied(self, layout: Layout) -> Layout | None:
        """`layout`, split over these axes as the activation was; None if its shape or other splits differ."""
        grid, size = layout.mesh.shape, cutting.size_of(self.cut)
        products = list(itertools.accumulate(layout.shape, operator.mul))
        if size not in products:
            return None
        count = products.index(size) + 1
        leading = cutting.divide(self.cut, layout.shape[:count], grid)
        if leading is None or self.axes.intersection(axes_of(sum(layout.cuts[count:], ()))):
            return None
        for new, old in zip(leading, layout.cuts, strict=False):
            if cutting.without(new, self.axes, grid) != cutting.without(old, self.axes, grid):
                return None
        pending = set(layout.pending) - self.axes
        return Layout.of((*leading, *layout.cuts[count:]), layout.mesh, layout.dtype, pending, layout.reduction)


class Traits(NamedTuple):
    role: Role | None = None
    origin: Origin | None = None
    """Set inside a tensor-parallel block, so that the sum at its end is scattered back to that split."""
    travels_as: torch.dtype | None = None
    """The dtype in which a tensor-parallel layer made this pending sum's terms. A cast may have widened them."""
    tape: Any = None
    """On the tape of a per-shard op, how that op was placed, so that its backward pass is placed alike."""

    def valid_for(self, layout: Layout) -> Traits:
        """Those that still hold for a tensor in `layout`."""
        role, origin, travels_as, tape = self
        if origin is not None:
            inside = origin.axes <= {*layout.split_axes, *layout.pending}
            origin = origin if inside and origin.applied(layout) != layout else None
        return Traits(role, origin, travels_as if layout.pending else None, tape)


NO_TRAITS = Traits()
