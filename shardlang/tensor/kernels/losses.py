"""Losses over split rows and split classes."""

from __future__ import annotations

import math
from typing import Any

import torch

from shardlang.rules.ops.losses import SUM
from shardlang.rules.placement import Site
from shardlang.tensor.kernels.indices import to_local
from shardlang.tensor.registry import expansion, kernel

Tensor = torch.Tensor
aten = torch.ops.aten
_IGNORED = -1


def _own_labels(site: Site, labels: Tensor, ignore: int) -> tuple[Tensor, int]:
    """The labels as this rank's classes. Those of other ranks' classes are ignored here."""
    if "classes" not in site.placement.split:
        return labels, ignore
    local, mine = to_local(site.holding("classes"), labels.long())
    return torch.where(mine & (labels != ignore), local, _IGNORED), _IGNORED


@kernel("nll")
def _nll(site: Site, scores: Tensor, labels: Tensor, weight: Any, reduction: int, ignore: int) -> Any:
    labels, ignore = _own_labels(site, labels, ignore)
    return site.call.op(scores, labels, weight, reduction, ignore)


@kernel("nll_backward")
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


@expansion("nll_mean")
def _nll_mean(scores: Tensor, labels: Tensor, weight: Any, reduction: int, ignore: int) -> Any:
    op = aten.nll_loss2d_forward if scores.ndim == 4 else aten.nll_loss_forward
    loss, total = torch.stack(op(scores, labels, weight, SUM, ignore)).mul(1).unbind()
    return loss / total, total


@kernel("loss_mean")
def _loss_mean(site: Site, *args: Any, **kwargs: Any) -> Any:
    """This rank's term of a mean, or of its gradient: its own mean, times its share of all the terms."""
    result = site.call.op(*args, **kwargs)
    share = math.prod(site.length(index) / site.size(index) for index in site.placement.split)
    (result if isinstance(result, Tensor) else result[0]).mul_(share)
    return result
