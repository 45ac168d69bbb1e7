"""Reading and writing by index.

A read from a split dimension leaves a sum pending: each rank answers for its own entries, and zeros for
the rest. A write to one is made by the rank that owns the entry. The indexed dimensions are `at0`, `at1`, ...
"""

from __future__ import annotations

from typing import Any

import torch

from shardlang.core.cuts import axes_of
from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.table import rule, rule_for

_MASKS = (torch.bool, torch.uint8)


def _written(call: Call, target: list[str], others: list[Any], places: list[str], adds: bool) -> Rule:
    """The rule of a write. If it `adds`, the `places` that it lists may be split, which leaves a sum pending."""
    cuts = call.operands[0].layout.cuts
    split = any(axes_of(cut) for cut, index in zip(cuts, target, strict=True) if index.startswith("at"))
    whole = [] if adds else places
    whole = whole + ([] if split else [index for index in target if index.startswith("at")])
    signature = spell([target, *others], [target])
    return Rule(signature, whole=whole, added=(0,), kernel="write_at" if split else None)


def _beside(call: Call, along: str) -> list[list[str]]:
    """The terms for `gather` or `scatter`. Away from `dim`, a dimension can be split if all have it in full."""
    shapes = [operand.shape for operand in call.operands]
    dims = [f"d{d}" if len(set(sizes)) == 1 else "_" for d, sizes in enumerate(zip(*shapes, strict=True))]
    return [[index if d == call.dim() else name for d, name in enumerate(dims)] for index in ("at0", along)]


def _regular(call: Call) -> bool:
    return len({operand.ndim for operand in call.operands}) == 1 and call.operands[0].ndim > 0


def _single(call: Call) -> Rule:
    """With a scalar among its operands, a gather or a scatter concerns one element."""
    return Rule(spell(["*"] * len(call.operands), ["*"]))


@rule_for("gather.default")
def _gather(call: Call) -> Rule:
    if not _regular(call):
        return _single(call)
    source, index = _beside(call, "n")
    return Rule(spell([source, index], [index]), kernel="read_at", lookup=True)


@rule_for("scatter scatter_add scatter_reduce")
def _scatter(call: Call) -> Rule:
    if not _regular(call):
        return _single(call)
    adds = "_add" in call.op.__name__ and call["index"].shape == call["src"].shape
    target, index = _beside(call, "n" if adds else "_")
    return _written(call, target, [index] * (len(call.operands) - 1), [], adds)


def _along(call: Call, index: str) -> list[str]:
    return [index if d == call.dim() else name for d, name in enumerate(names(call.operands[0].ndim))]


@rule_for("index_select.default")
def _index_select(call: Call) -> Rule:
    return Rule(spell([_along(call, "at0"), "n"], [_along(call, "n")]), kernel="read_at", lookup=True)


@rule_for("index_add.default index_copy.default index_reduce.default index_fill.int_Scalar index_fill.int_Tensor")
def _index_write(call: Call) -> Rule:
    values = [_along(call, "n") if "source" in call.named else "*"] * (len(call.operands) - 2)
    adds = "_add" in call.op.__name__ and call.operands[0].ndim > 0
    return _written(call, _along(call, "at0"), ["n", *values], ["n"], adds)


def _advanced(call: Call) -> tuple[list[str], list[list[str]], list[str], list[str]] | None:
    """For `x[i, :, j]`: the terms of x, of each index, of their broadcast, and of the result."""
    used = [d for d, index in enumerate(call["indices"]) if index is not None]
    if not used or any(call["indices"][d].dtype in _MASKS for d in used):
        return None
    places = names(max(call["indices"][d].ndim for d in used), "n")
    dims = [f"at{used.index(d)}" if d in used else f"d{d}" for d in range(call.operands[0].ndim)]
    rest = [name for d, name in enumerate(dims) if d not in used]
    first = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    return dims, [places] * len(used), places, rest[:first] + places + rest[first:]


@rule_for("index.Tensor _unsafe_index")
def _index(call: Call) -> Rule | None:
    terms = _advanced(call)
    return terms and Rule(spell([terms[0], *terms[1]], [terms[3]]), kernel="read_at", lookup=True)


@rule_for("index_put.default _unsafe_index_put")
def _index_put(call: Call) -> Rule | None:
    terms = _advanced(call)
    if terms is None:
        return None
    target, indices, places, values = terms
    spare = ["_"] * (call["values"].ndim - len(values))
    return _written(call, target, [*indices, spare + values], places, call["accumulate"])


rule("bucketize.Tensor isin.Tensor_Tensor", "..., * -> ...")
rule("isin.Tensor_Scalar", "... -> ...")


@rule_for("searchsorted.Tensor")
def _searchsorted(call: Call) -> Rule:
    table, values = ("_", "...") if call.operands[0].ndim == 1 else ("... _", "... n")
    return Rule(spell([table, values, table], [values]))
