"""What the ops that work along a split dimension share: their local stages, and the choice to use them at all.

Such an op can also make its dimension whole, by moving the split to another dimension or by gathering. That is often
cheaper, as for a sort of many short rows. So each kind of call is priced both ways, once, and the fewer bytes win.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import attrs
import torch

from shardlang.core.cuts import Cut, Factor, axes_of
from shardlang.core.layout import Layout
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan
from shardlang.rules.binding import bind
from shardlang.rules.call import Call, Operand, substitute
from shardlang.rules.choice import choose
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Strategy
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import observers
from shardlang.tensor.abstract import abstract_tensor, without_data
from shardlang.tensor.actions import Argument, LocalCall, Task, borrow, compute
from shardlang.tensor.local_shards import TensorMeta, dense_meta, meta_of
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current


def split_or_whole(
    call: Call, rule: Rule, sends: Callable[[Sequence[Layout]], float] | None = None, margin: float = 1
) -> Rule:
    """`rule` if its `via` sends fewer bytes than making its `across` indices whole does; else the rule for that.

    `via` is priced by a run without data, unless `sends` gives its bytes from the operands' layouts. It may send
    `margin` times as much as a way that gathers everything on one rank or on all, since its results stay split.
    """
    whole = attrs.evolve(rule, whole=rule.whole | rule.across, across=(), via=None)
    if any(0 in operand.shape for operand in call.operands):
        return whole
    split = choose(bind(rule, call), call)
    assert split.placement is not None
    if not split.placement.split & rule.across:
        return rule
    if any(_is_only_stored_split(operand) for operand in call.operands):
        return whole
    usual, layouts = choose(bind(whole, call), call), split.placement.inputs
    assert usual.placement is not None
    own = _bytes(split.plans) + (sends(layouts) if sends else _trial(call, rule, split))
    axes = [axis for index, cut in split.placement.cuts.items() if index in rule.across for axis in axes_of(cut)]
    gathers = usual.placement.inputs[0].nbytes >= layouts[0].without(axes).nbytes
    return rule if own < _bytes(usual.plans) * (margin if gathers else 1) else whole


def along(call: Call, dims: Iterable[int], via: Callable[..., Any], **pricing: Any) -> Rule:
    """The same for an op of one tensor, whose results have its dimensions. Along `dims` they may have other sizes."""
    source, term = call.operands[0], names(call.operands[0].ndim)
    sizes = zip(term, source.shape, call.results[0].shape, strict=True)
    result = [name if old == new else "_" for name, old, new in sizes]
    rule = Rule(spell([term], [result] * len(call.results)), across=[term[d] for d in dims if term], via=via)
    return split_or_whole(call, rule, **pricing)


def _is_only_stored_split(operand: Operand) -> bool:
    """A fully sharded weight is gathered for its uses, whatever the op."""
    role = operand.traits.role
    return role is not None and any(axis in role.storage for axis in operand.layout.split_axes)


def _bytes(plans: Iterable[Plan]) -> int:
    return sum(step.busiest for route in plans for step in route.steps if step.communicates)


class _Plans(observers.Observer):
    def __init__(self) -> None:
        self.seen: list[Plan] = []

    def moving(self, plan: Plan, explicit: bool) -> None:
        self.seen.append(plan)


def _trial(call: Call, rule: Rule, strategy: Strategy) -> int:
    """The bytes that `rule.via` sends, from operands that are in place."""
    assert rule.via is not None
    plans, routes = _Plans(), iter(strategy.plans)

    def placed(operand: Operand) -> torch.Tensor:
        return abstract_tensor(meta_of(next(routes).dst, operand.stride, operand.device, NO_DATA))

    with without_data(plans):
        args, kwargs = substitute((call.args, call.kwargs), Operand, placed)
        rule.via(*args, **kwargs)
    return _bytes(plans.seen)


def locally(
    fn: Callable[..., Any], tensors: Sequence[ShardedTensor], results: Sequence[Layout], *constants: Hashable
) -> list[ShardedTensor]:
    """Tensors in the layouts `results`, whose shards `fn(position, *shards, *constants)` returns as a tuple.

    `fn` makes new memory, and sends nothing.
    """
    operands = [current(tensor._local) for tensor in tensors]
    task = _task(fn, operands[0].meta, len(operands), tuple(results), constants)
    return list(map(wrap, compute(task, operands)))


@functools.lru_cache(maxsize=1024)
def _task(fn: Callable[..., Any], first: TensorMeta, count: int, results: tuple[Layout, ...], constants: tuple) -> Task:
    return Task(
        fn.__name__.strip("_"),
        lambda position: LocalCall(fn, (position, *map(Argument, range(count)), *constants)),
        tuple(dense_meta(layout, first.device, first.transport) for layout in results),
        tuple(range(len(results))),
    )


def moved(x: ShardedTensor, layout: Layout) -> ShardedTensor:
    """`x` in `layout`, only to be read."""
    local = current(x._local)
    return wrap(local.alias() if local.meta.layout == layout else borrow(local, plan(local.meta.layout, layout)))


def made_whole(x: ShardedTensor, dim: int) -> ShardedTensor:
    """`x`, gathered along `dim`, only to be read."""
    return moved(x, x.sharding.without(axes_of(x.sharding.cuts[dim])))


def with_cut(layout: Layout, dim: int, cut: Cut) -> Layout:
    return layout.with_cuts((*layout.cuts[:dim], cut, *layout.cuts[dim + 1 :]))


def in_intervals(layout: Layout, dim: int) -> Layout:
    """The layout in which the same ranks hold one interval each of `dim`, in order."""
    return with_cut(layout, dim, (Factor(layout.shape[dim], axes_of(layout.cuts[dim])),))


def each_holding(layout: Layout, dim: int, length: int) -> Layout:
    """The layout in which each of the ranks that split `dim` holds `length` entries along it."""
    axes = axes_of(layout.cuts[dim])
    return with_cut(layout, dim, (Factor(layout.mesh.count(axes) * length, axes),))
