"""Ops that reduce dimensions."""

from __future__ import annotations

from typing import Any

from shardlang.rules.call import Call
from shardlang.rules.ops.pointwise import widens
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.table import rule_for


def reduced_dims(ndim: int, dim: Any) -> list[int]:
    """The dimensions that a `dim` argument names. None or an empty list names all."""
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return sorted({d % ndim for d in dims}) if ndim else []


def reducing(call: Call, via: str | None = None, **options: Any) -> Rule:
    """The rule of a reduction over `dim`. With `via`, that function runs when `dim` is split."""
    dims = names(call.operands[0].ndim)
    gone = [dims[d] for d in reduced_dims(len(dims), call.get("dim"))]
    kept = ["_" if d in gone else d for d in dims if d not in gone or call.results[0].ndim == len(dims)]
    return Rule(spell([dims], [kept] * len(call.results)), across=gone if via else (), via=via, **options)


def _flows(call: Call) -> tuple[str, ...]:
    return ("sum",) if widens(call.operands[0].dtype, call.results[0].dtype) else ()


@rule_for("sum")
def _sum(call: Call) -> Rule:
    return reducing(call, flows=_flows(call))


@rule_for("nansum count_nonzero")
def _total(call: Call) -> Rule:
    return reducing(call)


@rule_for("mean")
def _mean(call: Call) -> Rule:
    return reducing(call, flows=_flows(call), kernel="mean")


@rule_for("amax max.default")
def _max(call: Call) -> Rule:
    return reducing(call, reduction="max")


@rule_for("amin min.default")
def _min(call: Call) -> Rule:
    return reducing(call, reduction="min")


@rule_for("any all")
def _logical(call: Call) -> Rule:
    reduction = "max" if call.op.overloadpacket.__name__ == "any" else "min"
    return Rule("... -> ...") if call.get("dim") == [] else reducing(call, reduction=reduction)


@rule_for("linalg_vector_norm")
def _norm(call: Call) -> Rule:
    return reducing(call, via="vector_norm")


@rule_for("argmax argmin max.dim min.dim")
def _arg(call: Call) -> Rule:
    return reducing(call, via=call.op.overloadpacket.__name__)


@rule_for("var.correction std.correction var_mean.correction std_mean.correction aminmax logsumexp.default")
def _statistic(call: Call) -> Rule:
    return reducing(call, via=call.op.overloadpacket.__name__)


@rule_for("prod.default prod.dim_int")
def _product(call: Call) -> Rule:
    return reducing(call, via="prod")


@rule_for("kthvalue.default median.dim nanmedian.dim mode.default")
def _order_statistic(call: Call) -> Rule:
    return reducing(call, whole=f"d{call.dim()}")
