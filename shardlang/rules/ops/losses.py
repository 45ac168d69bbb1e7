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


def _averaged(call: Call, inputs: list[str], each: str) -> Rule:
    """A loss, or its gradient, whose terms lie along `each`."""
    reduced, mean = call["reduction"] != NONE, "loss_mean" if call["reduction"] == MEAN else None
    if "grad_output" in call.named:
        return Rule(spell(["*" if reduced else each, *inputs], inputs[:1]), kernel=mean)
    return Rule(spell(inputs, ["" if reduced else each, *inputs[1 : len(call.results)]]), kernel=mean)


_ELEMENTWISE = (
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits"
)


@rule_for([f"{name}{suffix}" for name in _ELEMENTWISE.split() for suffix in ("", "_backward")])
def _elementwise(call: Call) -> Rule:
    return _averaged(call, ["..."] * (len(call.operands) - ("grad_output" in call.named)), "...")


@rule_for("multi_margin_loss multi_margin_loss_backward")
def _margin(call: Call) -> Rule | None:
    return _averaged(call, ["b _", "b", "*"], "b") if call["self"].ndim == 2 else None


@rule_for("multilabel_margin_loss_forward multilabel_margin_loss_backward")
def _multilabel_margin(call: Call) -> Rule | None:
    return _averaged(call, ["b _"] * (2 + ("is_target" in call.named)), "b") if call["self"].ndim == 2 else None
