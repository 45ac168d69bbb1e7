"""Ops that need some dimensions whole and treat the others as a batch: gates, repeats, triangles, diagonals."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from shardlang.rules.call import Call
from shardlang.rules.signature import ANY_REDUCTION, Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import rule_for


def term_with_whole(ndim: int, whole: Iterable[int]) -> list[str]:
    """A term of `ndim` dimensions, of which those listed are whole."""
    chosen = {d % max(ndim, 1) for d in whole}
    return ["_" if d in chosen else name for d, name in enumerate(names(ndim))]


def _alike(call: Call, whole: Iterable[int], **options: Any) -> Rule:
    term = term_with_whole(call.operands[0].ndim, whole)
    return Rule(spell([term] * len(call.operands), [term] * len(call.results)), **options)


@rule_for("glu glu_backward linalg_cross slice_scatter")
def _along_rule(call: Call) -> Rule:
    return _alike(call, [call["dim"]])


@rule_for("select_scatter")
def _select_scatter_rule(call: Call) -> Rule:
    term = term_with_whole(call.operands[0].ndim, [call["dim"]])
    return Rule(spell([term, [name for name in term if name != "_"]], [term]))


@rule_for("repeat")
def _repeat_rule(call: Call) -> Rule:
    """Each copy is split as the operand is, so a repeated dimension is a factored one."""
    repeats, dims = call["repeats"], names(call.operands[0].ndim)
    new = len(repeats) - len(dims)
    copies = [f"(copies{d}:{n} {d})" if n else "_" for d, n in zip(dims, repeats[new:], strict=True)]
    return Rule(spell([dims], [["_"] * new + copies]), whole=[f"copies{d}" for d in dims])


@rule_for("tril triu")
def _triangle_rule(call: Call) -> Rule:
    def local(site: Site) -> dict[str, int]:
        return {"diagonal": call["diagonal"] + site.offset("row") - site.offset("column")}

    return Rule("... row column -> ... row column", local=local, contiguous=True)


@rule_for("diagonal.default diag_embed diagonal_backward diagonal_scatter")
def _diagonal_rule(call: Call) -> Rule:
    tensors: tuple[Any, ...] = (*call.operands, *call.results)
    matrix = term_with_whole(max(t.ndim for t in tensors), [call["dim1"], call["dim2"]])
    line = [*(name for name in matrix if name != "_"), "_"]
    terms = [matrix if t.ndim == len(matrix) else line for t in tensors]
    local = (lambda site: {"input_sizes": site.shape}) if "input_sizes" in call.named else None
    return Rule(spell(terms[:-1], terms[-1:]), local=local, flows=ANY_REDUCTION if call.op.is_view else ())


@rule_for("unfold")
def _unfold_rule(call: Call) -> Rule:
    term = term_with_whole(call.operands[0].ndim, [call["dimension"]])
    return Rule(spell([term], [[*term, "_"]]), flows=ANY_REDUCTION)


@rule_for("unfold_backward")
def _unfold_backward_rule(call: Call) -> Rule:
    term = term_with_whole(call.results[0].ndim, [call["dim"]])
    return Rule(spell([[*term, "_"]], [term]), local=lambda site: {"input_sizes": site.shape})
