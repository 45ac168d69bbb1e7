"""Views, and the ops that change a tensor's shape or memory in place.

A pending reduction flows through every view but `expand`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from typing import Any

import torch

from shardlang.core.errors import ShardingError
from shardlang.plans.planner import plan
from shardlang.rules.call import Call, dense_stride, same_strides
from shardlang.rules.schemas import functional_twin
from shardlang.rules.signature import ANY_REDUCTION, Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import implements, rule, rule_for
from shardlang.tensor.actions import move, to_layout
from shardlang.tensor.dispatch import execute
from shardlang.tensor.execution import report_fallback
from shardlang.tensor.local_shards import LocalShards, meta_of
from shardlang.tensor.sharded import ShardedTensor, local_of, rebind, wrap
from shardlang.tensor.slices import on_mesh
from shardlang.tensor.write_through import current, link_to_source, record_write, refreshed, write_through_copy

aten = torch.ops.aten


rule("alias detach lift_fresh", "... -> ...", flows=ANY_REDUCTION)
rule("view_as_real", "... -> ... _", flows=("sum",))
rule("view_as_complex", "... _ -> ...", flows=("sum",))


@rule_for("permute transpose.int t")
def _permute_rule(call: Call) -> Rule:
    dims = names(call.operands[0].ndim)
    order = list(call.get("dims") or range(len(dims)))
    if "dims" not in call.named and len(dims) > 1:
        first, second = call.get("dim0", 0), call.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return Rule(spell([dims], [[dims[d] for d in order]]), flows=ANY_REDUCTION)


@rule_for("unsqueeze")
def _unsqueeze_rule(call: Call) -> Rule:
    dims, at = names(call.operands[0].ndim), call.dim(ndim=call.results[0].ndim)
    return Rule(spell([dims], [[*dims[:at], "_", *dims[at:]]]), flows=ANY_REDUCTION)


@rule_for("expand")
def _expand_rule(call: Call) -> Rule:
    flows = ANY_REDUCTION if call.operands[0].shape == call.results[0].shape else ()
    return Rule("... -> ...", flows=flows, local=lambda site: {"size": site.shape})


@rule_for("view.dtype")
def _reinterpret_rule(call: Call) -> Rule:
    old, new = call.operands[0].dtype.itemsize, call.results[0].dtype.itemsize
    if old == new:
        return Rule("... -> ...")
    return Rule(
        f"... (n bytes:{new // old}) -> ... n" if new > old else f"... n -> ... (n bytes:{old // new})",
        "bytes",
    )


@rule_for("view.default _unsafe_view squeeze")
def _reshape_rule(call: Call) -> Rule:
    """Both shapes as products of shared indices. What they cannot share stays whole."""
    source, result = call.operands[0].shape, call.results[0].shape
    if 0 in source:
        return Rule(
            spell([names(len(source))], [names(len(result), "new")]),
            reduction=None,
            flows=ANY_REDUCTION,
            kernel=_view_of_nothing,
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
    return Rule(spell([term(0)], [term(1)]), whole=whole, flows=ANY_REDUCTION, kernel=_view)


def _anchors(ends: list[int]) -> list[int]:
    """The products of leading sizes at which both shapes can be cut."""
    candidates = {f(a, b) for a in ends for b in ends for f in (math.gcd, math.lcm)}
    anchors = [1]
    for point in sorted(candidates - {1}):
        if point % anchors[-1] == 0 and all(point % end == 0 or end % point == 0 for end in ends):
            anchors.append(point)
    return anchors


def _view(site: Site, x: torch.Tensor, *_: Any) -> torch.Tensor:
    shape = site.shape
    return x.view(*shape) if shape else x.view(())  # separate sizes are parsed faster


def _view_of_nothing(site: Site, x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(site.shape)


def _copy_dense(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`target.copy_(value)`, where at least one is sharded. The target keeps its layout."""
    if value.dtype != target.dtype:
        value = aten._to_copy(value, dtype=target.dtype)
    if value.shape != target.shape:
        value = aten.expand(value, target.shape)
    if any(stride == 0 and size > 1 for stride, size in zip(target.stride(), target.shape, strict=True)):
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
    if not isinstance(target, ShardedTensor):  # every rank has the target, also those outside the value's slice
        (value,) = on_mesh([value], value.mesh.parent)  # type: ignore[attr-defined]
    beside = (target if isinstance(target, ShardedTensor) else value)._local.meta  # type: ignore[attr-defined]
    source, into = current(local_of(value, beside)), refreshed(local_of(target, beside))
    if source.memory is into.memory or source.meta.device != into.meta.device:
        source = to_layout(source, into.meta.layout)
        source = source.alias(source.meta.with_layout(into.meta.layout))
    if into.meta.device.type != "meta":
        move(source, plan(source.meta.layout, into.meta.layout), into=into)
    record_write(into)
    return target


@implements("copy_.default")
def _copy(op: Any, target: torch.Tensor, value: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return _copy_dense(target, value if value.layout == torch.strided else value.to_dense())


@implements("_reshape_alias")
def _reshape_alias(op: Any, x: ShardedTensor, size: list[int], stride: list[int]) -> torch.Tensor:
    return aten.view(x, size)


@implements("squeeze_ unsqueeze_ t_ transpose_ as_strided_")
def _reshape_in_place(op: Any, x: ShardedTensor, *args: Any, **kwargs: Any) -> ShardedTensor:
    twin: Any = functional_twin(op)
    rebind(x, twin(x, *args, **kwargs)._local)
    return x


@implements("resize_ resize_as_")
def _resize(op: Any, x: torch.Tensor, size: Any, memory_format: Any = None) -> torch.Tensor:
    size = torch.Size(size.shape if isinstance(size, torch.Tensor) else size)
    if not isinstance(x, ShardedTensor):
        return x.resize_(size, memory_format=memory_format)
    if x.shape != size:
        if not x.is_contiguous() and x.numel():
            raise ShardingError("resize_ reads one device's storage: call contiguous() on a sharded tensor first")
        flat: Any = x.view(-1)
        extra = size.numel() - x.numel()
        flat = aten.constant_pad_nd(flat, [0, extra]) if extra > 0 else flat[: size.numel()]
        rebind(x, flat.view(size)._local)
    return x


@implements("set_")
def _set(op: Any, x: torch.Tensor, source: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
    if args or kwargs or not (isinstance(x, ShardedTensor) and isinstance(source, ShardedTensor)):
        raise ShardingError("a sharded tensor has no single storage to set: use x.data = y, or x.copy_(y)")
    rebind(x, source._local.alias())
    return x


@implements("as_strided.default")
def _as_strided(op: Any, x: ShardedTensor, size: Any, stride: Any, storage_offset: int | None = None) -> Any:
    """Strides address one device's storage, so they are applied to a whole copy."""
    offset = 0 if storage_offset is None else storage_offset - int(x.storage_offset())
    dense = same_strides(x.shape, x.stride(), dense_stride(x.shape, x.stride()))
    if not offset and tuple(size) == x.shape and same_strides(size, stride, x.stride()):
        local = current(x._local)  # pooling to 1 x 1 does this, to mark its result as channels-last
        return wrap(local.alias(meta_of(local.meta.layout, tuple(stride), x.device, local.meta.transport)))
    reach = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    if 0 not in size and not (dense and offset >= 0 and reach < x.numel()):
        raise ShardingError(
            "as_strided may address storage that is not this sharded tensor's own.\n"
            "  Call it on the base tensor, or on x.contiguous()."
        )
    local = current(x._local)
    whole = wrap(write_through_copy(local, plan(local.meta.layout, local.meta.layout.gathered())))
    if not local.meta.layout.replicated:
        report_fallback(op)
    return execute(op, (whole, size, stride, max(offset, 0)), {}, by_rule=True)


@implements("_conj _neg_view")
def _turned(op: Any, x: ShardedTensor) -> ShardedTensor:
    """PyTorch's lazy conjugate and negation are bits that shards cannot carry, so they are done now."""
    turn = aten._conj_physical if op is aten._conj.default else aten.neg

    def sync(target: LocalShards, source: LocalShards) -> None:
        _copy_dense(wrap(LocalShards(target.meta, target.shards)), turn(wrap(LocalShards(source.meta, source.shards))))

    local = current(x._local)
    result = turn(wrap(local))._local
    return wrap(link_to_source(result, local, sync, lambda turned, source: sync(source, turned)))


@implements("is_same_size")
def _is_same_size(op: Any, x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.shape == y.shape


@implements("record_stream")
def _record_stream(op: Any, x: ShardedTensor, stream: Any) -> None:
    for shard in x._local.shards:
        shard.record_stream(stream)
