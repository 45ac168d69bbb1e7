"""Ops that work element by element. Any op with PyTorch's pointwise tag is one, without being listed."""

from __future__ import annotations

import attrs
import torch

from shardlang.rules.call import Call
from shardlang.rules.signature import ANY_REDUCTION, Rule, spell
from shardlang.rules.table import rule, rule_for
from shardlang.rules.traits import Phase


def pointwise(call: Call, flows: tuple[str, ...] = ()) -> Rule:
    return Rule(spell(["..."] * len(call.operands), ["..."] * len(call.results)), flows=flows)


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
def _add(call: Call) -> Rule:
    """Two pending sums add up to one. Broadcasting one would only make more to reduce."""
    alike = [(o.shape, o.dtype) == (call.results[0].shape, call.results[0].dtype) for o in call.operands]
    if alike != [True, True]:
        return pointwise(call)
    return attrs.evolve(pointwise(call, ("sum",)), instead="add_gradients")


@rule_for("log_sigmoid_forward log_sigmoid_backward")
def _log_sigmoid(call: Call) -> Rule:
    """Its scratch buffer has the input's shape on the CPU, and is empty on CUDA."""
    sides = (call.operands, call.results)
    return Rule(spell(*(["..." if t.shape == call["self"].shape else "*" for t in side] for side in sides)))


@rule_for("_to_copy")
def _cast(call: Call) -> Rule:
    """A pending sum is finished in its own dtype. A gradient's terms are cast, as more terms may join them."""
    old, new = call.operands[0].dtype, call.results[0].dtype
    if old == new:
        return pointwise(call, ANY_REDUCTION)
    return pointwise(call, ("sum",) if _is_gradient(call) and new.is_floating_point else ())


@rule_for("mul.Tensor mul.Scalar div.Tensor div.Scalar neg", value_blind=True)
def _scale(call: Call) -> Rule:
    """A gradient stays pending when a number scales it, so that it can still be scattered to its weight's shards."""
    alone = len(call.operands) == 1 and call.args[0] is call.operands[0]
    return pointwise(call, ("sum",) if alone and _is_gradient(call) else ())


def _is_gradient(call: Call) -> bool:
    return call.phase is Phase.BACKWARD and call.operands[0].dtype.is_floating_point


def widens(old: torch.dtype, new: torch.dtype) -> bool:
    """Whether casting each term of a reduction is as good as casting its result."""
    return old == new or (old.is_floating_point and new.is_floating_point and new.itemsize > old.itemsize)
