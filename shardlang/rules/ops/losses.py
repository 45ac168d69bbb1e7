"""Losses. A mean is a global sum over a global count, never a mean of means."""

from __future__ import annotations

from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.table import rule_for

NONE, MEAN, SUM = range(3)  # aten's reductions


def _nll_terms(call: Call) -> tuple[list[str], list[str], list[str]]:
    """The terms of the scores, of the labels, and of the loss."""
    rows = names(call["self"].ndim - 1)
    labels = rows or ["_"] * call["target"].ndim
    return [*rows[:1], "classes", *rows[1:]], labels, rows if call["reduction"] == NONE else []


@rule_for("nll_loss_forward nll_loss2d_forward")
def _nll(call: Call) -> Rule:
    scores, labels, loss = _nll_terms(call)
    signature = spell([scores, labels, "classes"], [loss, "*" if loss else ""])
    if call["reduction"] == MEAN:
        return Rule(signature, across=scores, via="nll_mean")
    return Rule(signature, kernel="nll")


@rule_for("nll_loss_backward nll_loss2d_backward")
def _nll_backward(call: Call) -> Rule:
    scores, labels, loss = _nll_terms(call)
    return Rule(spell([loss or "*", scores, labels, "classes", "*"], [scores]), kernel="nll_backward")
