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
