"""Ops that work element by element. Any op with PyTorch's pointwise tag is one, without being listed."""

from __future__ import annotations

import functools
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.cuts import within
from shardlang.core.layout import Layout
from shardlang.plans.planner import plan
from shardlang.plans.routes import Route, Transfer
from shardlang.rules.call import Call
from shardlang.rules.signature import ANY_REDUCTION, Rule, spell
from shardlang.rules.table import TABLE, rule, rule_for
from shardlang.rules.traits import Origin, Phase, Traits
from shardlang.runtime.interpreter import copy_region
from shardlang.tensor import observers
from shardlang.tensor.actions import Argument, LocalCall, Task, compute, to_layout
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current


def pointwise(call: Call, flows: tuple[str, ...] = ()) -> Rule:
    return Rule(spell(["..."] * len(call.operands), ["..."] * len(call.results)), flows=flows)


def _is_tagged_pointwise(op: _torch.OpOverload) -> bool:
    schema = _torch.schema(op)
    aliases = schema.is_mutable or any(result.alias_info for result in schema.returns)
    return torch.Tag.pointwise in op.tags and not aliases


TABLE.define_default(_is_tagged_pointwise, rule=pointwise, value_blind=True)
rule_for(
    """
    fill zero masked_fill where.self floor_divide complex polar _prelu_kernel _prelu_kernel_backward
    elu_backward gelu_backward hardshrink_backward hardsigmoid_backward hardswish hardswish_backward
    hardtanh_backward leaky_relu_backward mish_backward softplus_backward
    softshrink_backward _conj_physical __lshift__ __rshift__ rsub _add_relu
    """,
    value_blind=True,
)(pointwise)

rule("clone", "... -> ...", flows=ANY_REDUCTION)


@rule_for("add.Tensor", value_blind=True)
def _add_rule(call: Call) -> Rule:
    """Two pending sums add up to one. Broadcasting one would only make more to reduce."""
    alike = [(o.shape, o.dtype) == (call.results[0].shape, call.results[0].dtype) for o in call.operands]
    if alike != [True, True]:
        return pointwise(call)
    return attrs.evolve(pointwise(call, ("sum",)), instead=_add_gradients)


@rule_for("log_sigmoid_forward log_sigmoid_backward")
def _log_sigmoid_rule(call: Call) -> Rule:
    """Its scratch buffer has the input's shape on the CPU, and is empty on CUDA."""
    sides = (call.operands, call.results)
    return Rule(spell(*(["..." if t.shape == call["self"].shape else "*" for t in side] for side in sides)))


@rule_for("_to_copy")
def _cast_rule(call: Call) -> Rule:
    """A pending sum is finished in its own dtype. A gradient's terms are cast, as more terms may join them."""
    old, new = call.operands[0].dtype, call.results[0].dtype
    if old == new:
        return pointwise(call, ANY_REDUCTION)
    return pointwise(call, ("sum",) if _is_gradient(call) and new.is_floating_point else ())


@rule_for("mul.Tensor mul.Scalar div.Tensor div.Scalar neg", value_blind=True)
def _scale_rule(call: Call) -> Rule:
    """A gradient stays pending when a number scales it, so that it can still be scattered to its weight's shards."""
    alone = len(call.operands) == 1 and call.args[0] is call.operands[0]
    return pointwise(call, ("sum",) if alone and _is_gradient(call) else ())


def _is_gradient(call: Call) -> bool:
    return call.phase is Phase.BACKWARD and call.operands[0].dtype.is_floating_point


def widens(old: torch.dtype, new: torch.dtype) -> bool:
    """Whether casting each term of a reduction is as good as casting its result."""
    return old == new or (old.is_floating_point and new.is_floating_point and new.itemsize > old.itemsize)


def _add_gradients(x: Any, y: Any, *, alpha: Any = 1) -> Any:
    """In backward, more terms tend to follow, so a final gradient joins a pending one and the sum is reduced once."""
    if not (observers.phase() is Phase.BACKWARD and isinstance(x, ShardedTensor) and isinstance(y, ShardedTensor)):
        return NotImplemented
    terms = [current(x._local), current(y._local)]
    final, pending = sorted(terms, key=lambda local: len(local.meta.layout.pending))
    joined = _as_pending(final, pending.meta.layout)
    if joined is None:
        return NotImplemented
    x, y = (wrap(joined if local is final else local) for local in terms)
    return torch.ops.aten.add.Tensor(x, y, alpha=alpha)


def _as_pending(local: LocalShards, target: Layout) -> LocalShards | None:
    """`local` in the layout of a pending sum, if that takes no message."""
    layout = local.meta.layout
    if target.reduction != "sum" or layout.reduction != "sum" or not set(layout.pending) < set(target.pending):
        return None
    split = frozenset(layout.split_axes).intersection(target.pending)
    if split:
        if not all(
            within(own, wide, layout.mesh.shape)
            for own, wide in zip(layout.cuts, layout.without(split).cuts, strict=True)
        ):
            return None
        local = compute(_among_zeros(local.meta, split), [local])[0]
    route = plan(local.meta.layout, target)
    if route.communicates:
        return None
    return to_layout(local, target, borrow=True) if route.steps else local


@functools.lru_cache(maxsize=1024)
def _among_zeros(meta: TensorMeta, axes: frozenset[int]) -> Task:
    """A tensor that is split over `axes` is also the sum of its shards, each with zeros around it."""
    layout = meta.layout
    whole = layout.without(axes)
    traits = Traits(origin=Origin.of(layout, axes))
    result = dense_meta(whole.with_pending({*layout.pending, *axes}), meta.device, meta.transport).with_traits(traits)

    def call_at(position: int) -> LocalCall:
        own = Route(layout, whole).between(position, position)
        return LocalCall(_padded, (Argument(0), whole.local_shape(position), own))

    return Task("among_zeros", call_at, (result,))


def _padded(shard: torch.Tensor, shape: tuple[int, ...], own: Transfer | None) -> torch.Tensor:
    result = shard.new_zeros(shape)
    if own is not None:
        copy_region(result, own.put, shard, own.taken)
    return result
