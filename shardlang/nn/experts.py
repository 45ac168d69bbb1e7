"""Makes the experts modules of transformers run as the one op of `ops/experts.py`.

They are known by the attributes that transformers gives to every module with its experts interface, so nothing is
imported. Such a module gets a `forward` of its own; its class and its configuration stay as they are.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from shardlang import _torch
from shardlang.ops.experts import Form, mix_experts
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.wrappers import innermost

Tensor = torch.Tensor
_INTERFACE = ("has_gate", "has_bias", "is_transposed", "_apply_gate", "config")
_AUTOCAST_IMPLEMENTATIONS = (None, "eager", "batched_mm")  # the others compute in the weights' dtype


def take_over_experts(model: nn.Module) -> list[nn.Module]:
    """Give each of `model`'s experts modules an `ExpertsForward`. Returns those that had none."""
    found = [module for module in model.modules() if runs_as_one_op(module) and "forward" not in vars(module)]
    traces: dict[type, dict[Hashable, Any]] = {}
    for module in found:
        module.forward = ExpertsForward(module, traces.setdefault(type(module), {}))
    return found


@contextlib.contextmanager
def experts_taken_over(model: nn.Module) -> Iterator[None]:
    """The same, for the length of a block."""
    found = take_over_experts(model)
    try:
        yield
    finally:
        for module in found:
            del module.forward


def has_experts_interface(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in _INTERFACE)


def runs_as_one_op(module: nn.Module) -> bool:
    """One with further tensors, such as a norm's weight or a quantized weight's scales, computes something else."""
    if not has_experts_interface(module) or getattr(module, "has_post_expert_norm", False):
        return False
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    if tensors.keys() != set(_weight_names(module)):
        return False
    return len({len(x) for x in tensors.values()}) == 1 and all(x.is_floating_point() for x in tensors.values())


def _weight_names(module: Any) -> list[str]:
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return [*names, *(f"{name}_bias" for name in names)] if module.has_bias else names


class ExpertsForward:
    """The `forward` of one module. The layers of a model share `traces`, their runs without data."""

    def __init__(self, module: Any, traces: dict[Hashable, Any] | None = None) -> None:
        self.module, self.traces = module, {} if traces is None else traces

    def __reduce__(self) -> tuple:
        return ExpertsForward, (self.module,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        weights = [getattr(module, name) for name in _weight_names(module)]
        routed = _routed_tokens(args, kwargs)
        is_sharded = any(isinstance(innermost(weight), ShardedTensor) for weight in weights)
        if routed is None or not is_sharded or "vmap" in _torch.transforms():  # each sample would have its own routes
            return type(module).forward(module, *args, **kwargs)
        hidden, index, scores = routed
        dtype = self._compute_dtype(weights[0])
        interleaved = not getattr(module, "is_concatenated", True)
        form = Form(module.has_gate, interleaved, module.is_transposed, module.has_bias, hidden.dtype)
        tensors = [hidden.to(dtype), index, scores, *(weight.to(dtype) for weight in weights)]
        return mix_experts(tensors, module._apply_gate if module.has_gate else module.act_fn, form, self.traces)

    def _compute_dtype(self, weight: Tensor) -> torch.dtype:
        """The one in which the module's own implementation would multiply."""
        device = weight.device.type
        is_casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        follows = self.module.config._experts_implementation in _AUTOCAST_IMPLEMENTATIONS
        if is_casting and follows and weight.dtype != torch.float64:
            return torch.get_autocast_dtype(device)
        return weight.dtype


def _routed_tokens(args: tuple, kwargs: dict[str, Any]) -> list[Tensor] | None:
    """The tokens, their experts and those experts' scores; None if the arguments are anything else."""
    names = ("hidden_states", "top_k_index", "top_k_weights")[len(args) :]
    if kwargs.keys() != set(names):
        return None
    given = [*args, *(kwargs[name] for name in names)]
    if len(given) != 3 or not all(isinstance(x, Tensor) and x.ndim == 2 for x in given):
        return None
    hidden, index, scores = given
    fits = index.shape == scores.shape and len(index) == len(hidden) and index.dtype in (torch.int32, torch.int64)
    return given if fits else None
