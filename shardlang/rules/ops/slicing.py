"""Slices, splits and cats.

Along their dimension they move whole blocks of some unit, so the dimension is `(blocks unit)` and the
unit may stay split: a fused `(3*S1*64)` weight falls into three `S1*64` parts with nothing sent.
Under any other split, `instead` exchanges just the elements that change rank.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from shardlang.rules.call import Call
from shardlang.rules.placement import Site
from shardlang.rules.signature import ANY_REDUCTION, Rule, names, spell
from shardlang.rules.table import rule_for


def _blocks(
    call: Call,
    dim: int,
    marks: Sequence[int],
    local: Callable[[Site, Callable[[int], int]], dict[str, Any]],
    **options: Any,
) -> Rule:
    """The rule of an op that cuts dimension `dim` only at `marks`. `local` can scale a mark to a rank."""
    tensors: tuple[Any, ...] = (*call.operands, *call.results)
    ndim = call.results[0].ndim
    lengths = [tensor.shape[dim] for tensor in tensors if tensor.ndim == ndim]
    unit = math.gcd(*marks, *lengths) if all(lengths) else 1
    dims = names(ndim)

    def term(i: int) -> list[str] | str:
        along = f"(blocks{i} unit:{unit})" if unit > 1 else "_"
        return [*dims[:dim], along, *dims[dim + 1 :]] if tensors[i].ndim == ndim else "*"

    def arguments(site: Site) -> dict[str, Any]:
        return local(site, lambda mark: mark // unit * site.length("unit") if unit > 1 else mark)

    terms, count = [term(i) for i in range(len(tensors))], len(call.operands)
    signature = spell(terms[:count], terms[count:])
    return Rule(signature, whole=names(len(tensors), "blocks"), local=arguments, unprompted=dims, **options)


def slice_bounds(size: int, start: int | None, end: int | None) -> tuple[int, int]:
    start, end, _ = slice(start, end).indices(size)
    return start, max(start, end)


@rule_for("slice.Tensor")
def _slice(call: Call) -> Rule:
    dim = call.dim()
    start, end = slice_bounds(call.operands[0].shape[dim], call["start"], call["end"])
    marks = (start, end) if call["step"] == 1 else (1,)
    return _blocks(
        call,
        dim,
        marks,
        lambda _, scale: {"start": scale(start), "end": scale(end)},
        flows=ANY_REDUCTION,
        instead="slice",
    )


@rule_for("slice_backward")
def _slice_backward(call: Call) -> Rule:
    dim = call.dim()
    start, end = slice_bounds(call["input_sizes"][dim], call["start"], call["end"])

    def local(site: Site, scale: Callable[[int], int]) -> dict[str, Any]:
        return {"input_sizes": site.shape, "start": scale(start), "end": scale(end)}

    return _blocks(call, dim, (start, end) if call["step"] == 1 else (1,), local, instead="slice_backward")


@rule_for("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")
def _split(call: Call) -> Rule | None:
    if not call.results:
        return None
    sizes = [result.shape[call.dim()] for result in call.results]

    def local(site: Site, scale: Callable[[int], int]) -> dict[str, Any]:
        return (
            {"split_sizes": list(map(scale, sizes))} if "split_sizes" in call.named else {"split_size": scale(sizes[0])}
        )

    return _blocks(call, call.dim(), (), local, flows=ANY_REDUCTION, instead="split")


@rule_for("cat.default")
def _cat(call: Call) -> Rule:
    return _blocks(call, call.dim(ndim=call.results[0].ndim), (), lambda *_: {}, instead="cat")


@rule_for("stack")
def _stack(call: Call) -> Rule:
    dims, at = names(call.operands[0].ndim), call.dim(ndim=call.results[0].ndim)
    alike = len({operand.dtype for operand in call.operands}) == 1
    return Rule(
        spell([dims] * len(call.operands), [[*dims[:at], "_", *dims[at:]]]),
        flows=ANY_REDUCTION if alike else (),
    )


@rule_for("select.int unbind.int")
def _select(call: Call) -> Rule | None:
    dims, at = names(call.operands[0].ndim), call.dim()
    signature = spell([[*dims[:at], "_", *dims[at + 1 :]]], [dims[:at] + dims[at + 1 :]] * len(call.results))
    return (
        Rule(signature, flows=ANY_REDUCTION, instead="select" if "index" in call.named else None)
        if call.results
        else None
    )


@rule_for("select_backward")
def _select_backward(call: Call) -> Rule:
    dims, at = names(call.operands[0].ndim), call.dim(ndim=call.results[0].ndim)
    return Rule(spell([dims], [[*dims[:at], "_", *dims[at:]]]), local=lambda site: {"input_sizes": site.shape})


@rule_for("constant_pad_nd")
def _pad(call: Call) -> Rule:
    dims = names(call.operands[0].ndim)
    for i, amount in enumerate(call["pad"]):
        if amount:
            dims[-1 - i // 2] = "_"
    return Rule(spell([dims], [dims]), instead="pad")


@rule_for("flip")
def _flip(call: Call) -> Rule:
    dims = names(call.operands[0].ndim)
    return Rule(spell([dims], [dims]), whole=[dims[d] for d in call["dims"] if dims], instead="flip")
