"""An operand in another layout, only to be read. What is expanded, as a mask over heads is, stays so."""

from __future__ import annotations

import functools

import torch

from shardlang.core import cuts
from shardlang.core.layout import Layout
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.rules.call import dense_stride
from shardlang.tensor.actions import compute, move
from shardlang.tensor.held import Form, Held, form_of
from shardlang.tensor.task import LocalCall, Slot, Task


def borrow(held: Held, plan: Plan, form: Form | None = None) -> Held:
    """The result of `plan`, which may alias `held`. Of an expanded dimension, one entry moves."""
    steps = _around_expanded(held.form, plan.dst) if 0 in held.form.stride else None
    if steps is None:
        return move(held, plan, form, borrow=True)
    narrow, smaller, expand = steps
    core = compute(narrow, [held])[0]
    return compute(expand, [move(core, smaller, borrow=True) if smaller.steps else core])[0]


@functools.lru_cache(maxsize=1024)
def _around_expanded(form: Form, target: Layout) -> tuple[Task, Plan, Task] | None:
    source = form.layout
    expanded = [d for d in range(form.ndim) if form.stride[d] == 0 and form.shape[d] > 1]
    dims = [d for d in expanded if not cuts.axes_of(source.cuts[d])]
    if not dims or 0 in form.shape:
        return None

    def narrowed(layout: Layout) -> Layout:
        return layout.with_cuts(cuts.whole(1) if d in dims else cut for d, cut in enumerate(layout.cuts))

    def view(name: str, fn: object, layout: Layout, stride: tuple[int, ...]) -> Task:
        result = form_of(layout, stride, form.device, form.transport)
        return Task(name, lambda at: LocalCall(fn, (Slot(0), layout.local_shape(at))), (result,), offsets=(0,))

    small = narrowed(source)
    return (
        view("narrow", _narrow, small, dense_stride(small.shape, form.stride)),
        plan_between(small, narrowed(target)),
        view("expand", torch.ops.aten.expand.default, target, form.stride),
    )


def _narrow(shard: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return shard[tuple(map(slice, shape))]
