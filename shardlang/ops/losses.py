"""Losses. A mean is a global sum over a global count, never a mean of means."""

from __future__ import annotations

import math
from typing import Any

import torch

from shardlang.ops.indexing import to_local
from shardlang.rules.call import Call
from shardlang.rules.costs import all_bytes_but_the_first
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import rule_for

NONE, MEAN, SUM = range(3)  # aten's reductions
Tensor = torch.Tensor
aten = torch.ops.aten
_IGNORED = -1


def _nll_terms(call: Call) -> tuple[list[str], list[str], list[str]]:
    """The terms of the scores, of the labels, and of the loss."""
    rows = names(call["self"].ndim - 1)
    labels = rows or ["_"] * call["target"].ndim
    return [*rows[:1], "classes", *rows[1:]], labels, rows if call["reduction"] == NONE else []


@rule_for("nll_loss_forward nll_loss2d_forward", traffic=all_bytes_but_the_first)
def _nll_rule(call: Call) -> Rule:
    scores, labels, loss = _nll_terms(call)
    signature = spell([scores, labels, "classes"], [loss, "*" if loss else ""])
    if call["reduction"] == MEAN:
        return Rule(signature, across=scores, via=_nll_mean)
    return Rule(signature, kernel=_nll)


@rule_for("nll_loss_backward nll_loss2d_backward")
def _nll_backward_rule(call: Call) -> Rule:
    scores, labels, loss = _nll_terms(call)
    return Rule(spell([loss or "*", scores, labels, "classes", "*"], [scores]), kernel=_nll_backward)


def _averaged(call: Call, inputs: list[str], each: str) -> Rule:
    """A loss, or its gradient, whose terms lie along `each`."""
    reduced, mean = call["reduction"] != NONE, _loss_mean if call["reduction"] == MEAN else None
    if "grad_output" in call.named:
        return Rule(spell(["*" if reduced else each, *inputs], inputs[:1]), kernel=mean)
    return Rule(spell(inputs, ["" if reduced else each, *inputs[1 : len(call.results)]]), kernel=mean)


_ELEMENTWISE = (
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits"
)


@rule_for([f"{name}{suffix}" for name in _ELEMENTWISE.split() for suffix in ("", "_backward")])
def _elementwise_rule(call: Call) -> Rule:
    return _averaged(call, ["..."] * (len(call.operands) - ("grad_output" in call.named)), "...")


@rule_for("multi_margin_loss multi_margin_loss_backward")
def _margin_rule(call: Call) -> Rule | None:
    return _averaged(call, ["b _", "b", "*"], "b") if call["self"].ndim == 2 else None


@rule_for("multilabel_margin_loss_forward multilabel_margin_loss_backward")
def _multilabel_margin_rule(call: Call) -> Rule | None:
    return _averaged(call, ["b _"] * (2 + ("is_target" in call.named)), "b") if call["self"].ndim == 2 else None


def _own_labels(site: Site, labels: Tensor, ignore: int) -> tuple[Tensor, int]:
    """The labels as this rank's classes. Those of other ranks' classes are ignored here."""
    if "classes" not in site.placement.split:
        return labels, ignore
    local, mine = to_local(site.holding("classes"), labels.long())
    return torch.where(mine & (labels != ignore), local, _IGNORED), _IGNORED


def _nll(site: Site, scores: Tensor, labels: Tensor, weight: Any, reduction: int, ignore: int) -> Any:
    labels, ignore = _own_labels(site, labels, ignore)
    return site.call.op(scores, labels, weight, reduction, ignore)


def _nll_backward(
    site: Site,
    grad: Tensor,
    scores: Tensor,
    labels: Tensor,
    weight: Any,
    reduction: int,
    ignore: int,
    total: Tensor,
) -> Tensor:
    labels, ignore = _own_labels(site, labels, ignore)
    return site.call.op(grad, scores, labels, weight, reduction, ignore, total)


def _nll_mean(scores: Tensor, labels: Tensor, weight: Any, reduction: int, ignore: int) -> Any:
    op = aten.nll_loss2d_forward if scores.ndim == 4 else aten.nll_loss_forward
    loss, total = torch.stack(op(scores, labels, weight, SUM, ignore)).mul(1).unbind()
    return loss / total, total


def _loss_mean(site: Site, *args: Any, **kwargs: Any) -> Any:
    """This rank's term of a mean, or of its gradient: its own mean, times its share of all the terms."""
    result = site.call.op(*args, **kwargs)
    share = math.prod(site.length(index) / site.size(index) for index in site.placement.split)
    (result if isinstance(result, Tensor) else result[0]).mul_(share)
    return result
