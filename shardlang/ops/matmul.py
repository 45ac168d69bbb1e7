"""Matrix products. `matmul`, `linear` and `einsum` reach these through PyTorch's own definitions."""

from __future__ import annotations

import math

from shardlang.rules.table import TABLE, rule

rule("mm _int_mm", "m k, k n -> m n")
rule("bmm", "b m k, b k n -> b m n")
rule("mv", "m k, k -> m")
rule("dot vdot", "k, k ->")
rule("addmm", "m n, m k, k n -> m n", added=(0,))
rule("addmv", "m, m k, k -> m", added=(0,))
rule("baddbmm", "b m n, b m k, b k n -> b m n", added=(0,))
rule("addbmm", "m n, b m k, b k n -> m n", added=(0,))
rule("addr", "m n, m, n -> m n")


def _flops(shapes: list[tuple[int, ...]]) -> float:
    *_, left, _right, result = shapes
    return 2 * math.prod(result) * left[-1]


TABLE.define("mm _int_mm addmm bmm baddbmm", flops=_flops, is_product=True)


TABLE.define("addbmm", flops=lambda shapes: _flops(shapes) * shapes[1][0], is_product=True)


def _grouped_flops(shapes: list[tuple[int, ...]]) -> float:
    """The groups partition one dimension of a single product, so their number does not count."""
    left, right = shapes[:2]
    batch = left[0] if len(left) == len(right) == 3 else 1
    return 2 * batch * left[-2] * left[-1] * right[-1]


TABLE.define("_grouped_mm", flops=_grouped_flops)
