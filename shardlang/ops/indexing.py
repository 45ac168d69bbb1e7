"""Reading and writing by index.

A read from a split dimension leaves a sum pending: each rank answers for its own entries, and zeros for
the rest. A write to one is made by the rank that owns the entry. The indexed dimensions are `at0`, `at1`, ...
Where the indices are split over the same mesh axis as the entries, `used_rows` may have a cheaper way.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardlang.core.cuts import axes_of
from shardlang.core.stripes import Holding
from shardlang.ops.used_rows import reading, writing
from shardlang.rules.call import Call
from shardlang.rules.costs import all_bytes_but_the_first
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import implements, rule, rule_for

_MASKS = (torch.bool, torch.uint8)
Tensor = torch.Tensor
aten = torch.ops.aten


def _written(call: Call, target: list[str], others: list[Any], places: list[str], adds: bool) -> Rule:
    """The rule of a write. If it `adds`, the `places` that it lists may be split, which leaves a sum pending."""
    cuts = call.operands[0].layout.cuts
    split = any(axes_of(cut) for cut, index in zip(cuts, target, strict=True) if index.startswith("at"))
    whole = [] if adds else places
    whole = whole + ([] if split else [index for index in target if index.startswith("at")])
    signature = spell([target, *others], [target])
    if not split:
        return Rule(signature, whole=whole, added=(0,))
    return Rule(signature, whole=whole, added=(0,), kernel=_write_at, shortcut=writing)


def _read(signature: str) -> Rule:
    return Rule(signature, kernel=_read_at, lookup=True, shortcut=reading)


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


@rule_for("gather.default", traffic=all_bytes_but_the_first)
def _gather_rule(call: Call) -> Rule:
    if not _regular(call):
        return _single(call)
    source, index = _beside(call, "n")
    return _read(spell([source, index], [index]))


@rule_for("scatter scatter_add scatter_reduce")
def _scatter_rule(call: Call) -> Rule:
    if not _regular(call):
        return _single(call)
    adds = "_add" in call.op.__name__ and call["index"].shape == call["src"].shape
    target, index = _beside(call, "n" if adds else "_")
    return _written(call, target, [index] * (len(call.operands) - 1), [], adds)


def _along(call: Call, index: str) -> list[str]:
    return [index if d == call.dim() else name for d, name in enumerate(names(call.operands[0].ndim))]


@rule_for("index_select.default", traffic=all_bytes_but_the_first)
def _index_select_rule(call: Call) -> Rule:
    return _read(spell([_along(call, "at0"), "n"], [_along(call, "n")]))


@rule_for("index_add.default index_copy.default index_reduce.default index_fill.int_Scalar index_fill.int_Tensor")
def _index_write_rule(call: Call) -> Rule:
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


@rule_for("index.Tensor _unsafe_index", traffic=all_bytes_but_the_first)
def _index_rule(call: Call) -> Rule | None:
    terms = _advanced(call)
    return terms and _read(spell([terms[0], *terms[1]], [terms[3]]))


@rule_for("index_put.default _unsafe_index_put")
def _index_put_rule(call: Call) -> Rule | None:
    terms = _advanced(call)
    if terms is None:
        return None
    target, indices, places, values = terms
    spare = ["_"] * (call["values"].ndim - len(values))
    return _written(call, target, [*indices, spare + values], places, call["accumulate"])


rule("bucketize.Tensor isin.Tensor_Tensor", "..., * -> ...")
rule("isin.Tensor_Scalar", "... -> ...")


@rule_for("searchsorted.Tensor")
def _searchsorted_rule(call: Call) -> Rule:
    table, values = ("_", "...") if call.operands[0].ndim == 1 else ("... _", "... n")
    return Rule(spell([table, values, table], [values]))


def _own(site: Site, dim: int, index: Tensor) -> tuple[Tensor, Tensor | None]:
    """`index` as places in this rank's shard along `dim`, and which of them it holds; None if it holds all."""
    holding = site.placement.inputs[0].holdings(site.position)[dim]
    if not holding.windows:
        return index, None
    index = index.to(site.call.operands[0].device)  # a GPU's tensor may be indexed by a list or a CPU tensor
    if "indices" in site.call.named or "fill" in site.call.op.__name__:  # the ops that count back from the end
        index = torch.where(index < 0, index + holding.size, index)
    return to_local(holding, index)


def _indexed(site: Site, where: Any, rest: tuple[Any, ...]) -> dict[int, tuple[Tensor, Tensor | None]]:
    """By dimension, the local index. An op takes a list of indices, or a dimension and then an index."""
    if isinstance(where, int):
        return {site.call.dim(): _own(site, site.call.dim(), rest[0])} if site.call.operands[0].ndim else {}
    return {d: _own(site, d, index) for d, index in enumerate(where) if index is not None}


def _call(site: Site, x: Tensor, where: Any, indices: dict[int, Tensor], rest: tuple[Any, ...], **kwargs: Any) -> Any:
    if isinstance(where, int):
        return site.call.op(x, where, *(indices.values() or rest[:1]), *rest[1:], **kwargs)
    return site.call.op(x, [indices.get(d) for d in range(len(where))], *rest, **kwargs)


def _read_at(site: Site, x: Tensor, where: Any, *rest: Any, **kwargs: Any) -> Tensor:
    found = _indexed(site, where, rest)
    result = _call(site, x, where, {d: index for d, (index, _) in found.items()}, rest, **kwargs)
    masks = [mine for _, mine in found.values() if mine is not None]
    if not masks:
        return result
    mine = functools.reduce(torch.logical_and, masks)
    kept = [bool(dims) and dims[0].startswith("d") for dims in site.placement.binding.outputs[0]]
    trailing = 0 if site.call.op is aten.gather.default else (kept[::-1] + [False]).index(False)
    return result.masked_fill_(~mine.view([*mine.shape, *[1] * trailing]), 0)


def _write_at(site: Site, x: Tensor, where: Any, *rest: Any, **kwargs: Any) -> Tensor:
    """Writes to other ranks' entries go to one extra entry, which is then dropped."""
    shape, indices = x.shape, {}
    for dim, (index, mine) in _indexed(site, where, rest).items():
        indices[dim] = index
        if mine is not None:
            indices[dim] = torch.where(mine, index + (index == shape[dim]), shape[dim])
            x = torch.cat([x, x.new_zeros(*x.shape[:dim], 1, *x.shape[dim + 1 :])], dim)
    return _call(site, x, where, indices, rest, **kwargs)[tuple(map(slice, shape))]


@implements("index_put.default index_put_.default _index_put_impl_")
def _put(op: Any, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Any:
    """`x[mask] = value` is element by element, so it needs no positions."""
    used = [d for d, index in enumerate(indices) if index is not None]
    mask = indices[used[0]] if len(used) == 1 else None
    if mask is None or mask.dtype != torch.bool or values.numel() != 1 or accumulate:
        return aten.index_put_(x, indices, values, accumulate) if "impl" in op.__name__ else NotImplemented
    if mask.shape != x.shape[used[0] : used[0] + mask.ndim]:
        return NotImplemented
    fill = aten.masked_fill if op is aten.index_put.default else aten.masked_fill_
    mask = mask if mask.device == x.device else aten._to_copy(mask, device=x.device)
    return fill(x, mask.view([*mask.shape, *[1] * (x.ndim - used[0] - mask.ndim)]), values.view(()))


def held_indices(holding: Holding, device: torch.device) -> torch.Tensor:
    """The global index of each element of a shard, along one dimension."""
    return to_global(holding, torch.arange(holding.length, device=device))


def to_global(holding: Holding, local: torch.Tensor) -> torch.Tensor:
    if not holding.windows:
        return local
    period, start, width = holding.windows[0]
    inner = Holding(width, holding.windows[1:])
    each = max(inner.length, 1)
    return local // each * period + start + to_global(inner, local % each)


def to_local(holding: Holding, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Where global indices lie in a shard (0 if it lacks them), and which of them it holds.

    An index outside the dimension comes out just past the shard's end, so that every rank's kernel
    refuses it as one device's would, with no wait for the device.
    """
    local, mine = _place(holding, index)
    outside = (index < 0) | (index >= holding.size)
    return torch.where(outside, holding.length, torch.where(mine, local, 0)), mine | outside


def _place(holding: Holding, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if not holding.windows:
        return index, torch.ones_like(index, dtype=torch.bool)
    period, start, width = holding.windows[0]
    inner, rest = Holding(width, holding.windows[1:]), index % period - start
    local, mine = _place(inner, rest)
    return index // period * inner.length + local, mine & (rest >= 0) & (rest < width)
