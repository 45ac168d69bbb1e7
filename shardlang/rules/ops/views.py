"""Ops that rearrange dimensions. A pending reduction flows through all but `expand`."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter

from shardlang.rules.call import Call
from shardlang.rules.signature import ANY_REDUCTION, Rule, names, spell
from shardlang.rules.table import rule, rule_for

rule("alias detach lift_fresh", "... -> ...", flows=ANY_REDUCTION)
rule("view_as_real", "... -> ... _", flows=("sum",))
rule("view_as_complex", "... _ -> ...", flows=("sum",))


@rule_for("permute transpose.int t")
def _permute(call: Call) -> Rule:
    dims = names(call.operands[0].ndim)
    order = list(call.get("dims") or range(len(dims)))
    if "dims" not in call.named and len(dims) > 1:
        first, second = call.get("dim0", 0), call.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return Rule(spell([dims], [[dims[d] for d in order]]), flows=ANY_REDUCTION)


@rule_for("unsqueeze")
def _unsqueeze(call: Call) -> Rule:
    dims, at = names(call.operands[0].ndim), call.dim(ndim=call.results[0].ndim)
    return Rule(spell([dims], [[*dims[:at], "_", *dims[at:]]]), flows=ANY_REDUCTION)


@rule_for("expand")
def _expand(call: Call) -> Rule:
    flows = ANY_REDUCTION if call.operands[0].shape == call.results[0].shape else ()
    return Rule("... -> ...", flows=flows, local=lambda site: {"size": site.shape})


@rule_for("view.dtype")
def _reinterpret(call: Call) -> Rule:
    old, new = call.operands[0].dtype.itemsize, call.results[0].dtype.itemsize
    if old == new:
        return Rule("... -> ...")
    return Rule(
        f"... (n bytes:{new // old}) -> ... n" if new > old else f"... n -> ... (n bytes:{old // new})",
        "bytes",
    )


@rule_for("view.default _unsafe_view squeeze")
def _reshape(call: Call) -> Rule:
    """Both shapes as products of shared indices. What they cannot share stays whole."""
    source, result = call.operands[0].shape, call.results[0].shape
    if 0 in source:
        return Rule(
            spell([names(len(source))], [names(len(result), "new")]),
            reduction=None,
            flows=ANY_REDUCTION,
            kernel="view_of_nothing",
        )
    ends = [list(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (source, result)]
    anchors = _anchors(sorted({*ends[0], *ends[1]}))
    # The index named after `low` and `high` spans those products of the leading sizes.
    spans = [list(itertools.pairwise(sorted({*side, *anchors}))) for side in ends]
    whole = [f"i{low}_{high}" for low, high in set(spans[0]) ^ set(spans[1])]
    ones = [Counter(low for low, high in itertools.pairwise(side) if low == high) for side in ends]

    def term(side: int) -> list[str]:
        """Dimensions of size 1 pair up. One without a partner joins the dimension that lies there."""
        seen: Counter[int] = Counter()
        spare = {p: [f"one{p}_{n}:1" for n in range(ones[side][p], ones[1 - side][p])] for p in anchors}
        dims: list[list[str]] = []
        for start, stop in itertools.pairwise(ends[side]):
            dims.append([f"one{start}_{seen[start]}:1"] if start == stop else [])
            seen[start] += 1
            for low, high in spans[side]:
                if start <= low < stop:
                    dims[-1] += [*spare.pop(low, ()), f"i{low}_{high}:{high // low}"]
        if dims:
            dims[-1] += spare.get(anchors[-1], ())
        return [f"({' '.join(dim)})" for dim in dims]

    placed = anchors if source and result else []
    whole += [f"one{p}_{n}" for p, count in (ones[0] | ones[1]).items() if p not in placed for n in range(count)]
    return Rule(spell([term(0)], [term(1)]), whole=whole, flows=ANY_REDUCTION, kernel="view")


def _anchors(ends: list[int]) -> list[int]:
    """The products of leading sizes at which both shapes can be cut."""
    candidates = {f(a, b) for a in ends for b in ends for f in (math.gcd, math.lcm)}
    anchors = [1]
    for point in sorted(candidates - {1}):
        if point % anchors[-1] == 0 and all(point % end == 0 or end % point == 0 for end in ends):
            anchors.append(point)
    return anchors
