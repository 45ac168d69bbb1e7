"""Which of a step's arguments go to the module and which to `loss_fn`, and which result is the loss."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardlang.core.errors import ShardingError
from shardlang.jit import trees

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
_TARGETS = ("target", "targets", "labels")


class Arguments(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]


def divided(module: nn.Module, loss_fn: Callable[..., Any] | None, args: tuple, kwargs: dict) -> tuple[Arguments, ...]:
    """The module's arguments, and those that `loss_fn` takes after the module's result.

    Each of its parameters takes the argument of that name; or else `target=`, or one of the last positional arguments.
    The module also gets those that it asks for.
    """
    own = _parameters(module)
    wanted = _parameters(loss_fn)[1:] if loss_fn else []
    if wanted and all(parameter.kind in _VARIADIC for parameter in wanted):
        kinds = {parameter.kind for parameter in wanted}
        return Arguments(args, kwargs), Arguments(
            args if _VARIADIC[0] in kinds else (), kwargs if _VARIADIC[1] in kinds else {}
        )
    names = [parameter.name for parameter in own if parameter.kind in _POSITIONAL]
    named = dict(zip(names, args, strict=False)) | kwargs
    wanted = [parameter for parameter in wanted if parameter.kind not in _VARIADIC]
    found = {parameter.name: named[parameter.name] for parameter in wanted if parameter.name in named}
    missing = [p.name for p in wanted if p.name not in found and p.default is _Parameter.empty]
    keywords = list(found)
    if missing and (target := next((name for name in _TARGETS if name in kwargs and name not in found), None)):
        found[missing.pop(0)] = kwargs[target]
        keywords.append(target)
    if missing and len(missing) >= len(args) + bool(kwargs):
        raise ShardingError(f'loss_fn takes "{missing[-1]}", and the call does not give it: pass {missing[-1]}=')
    kept = len(args) - len(missing)
    found |= dict(zip(missing, args[kept:], strict=True))
    required = sum(p.kind in _POSITIONAL and p.default is _Parameter.empty and p.name not in kwargs for p in own)
    declared = {parameter.name for parameter in own}
    for_module = {name: value for name, value in kwargs.items() if name in declared or name not in keywords}
    in_order = tuple(found.pop(p.name) for p in wanted if p.kind in _POSITIONAL and p.default is _Parameter.empty)
    return Arguments(args[: max(kept, required)], for_module), Arguments(in_order, found)


def _parameters(fn: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters.values())
    except ValueError:  # a function written in C
        return []


def run(module: nn.Module, loss_fn: Any, wants_outputs: bool, for_module: Arguments, for_loss: Arguments) -> Any:
    """The loss. Without gradients and without a loss, the module's result. Each tensor is new, and so no view."""
    result = module(*for_module.args, **for_module.kwargs)
    loss = (
        None if wants_outputs else _loss_in(loss_fn(result, *for_loss.args, **for_loss.kwargs) if loss_fn else result)
    )
    if loss is not None:
        return loss.reshape(()).clone()
    if not wants_outputs and (loss_fn or torch.is_grad_enabled()):
        raise ShardingError(
            f"{'loss_fn' if loss_fn else type(module).__name__} returns no loss: a pipeline needs a scalar "
            "tensor, by itself, first in a tuple, or named loss.\n"
            "  Pass labels or a loss_fn that reduces the result; or for the outputs, call step.outputs(...)."
        )
    tensors, skeleton = trees.flatten(result)
    return trees.unflatten(skeleton, [tensor.clone() for tensor in tensors])


def _loss_in(result: Any) -> torch.Tensor | None:
    """Without gradients, a tensor of shape (1,) may be the output for one row."""
    if isinstance(result, Mapping):
        result = result.get("loss")
    elif hasattr(result, "loss"):
        result = result.loss
    elif isinstance(result, tuple | list) and result:
        result = result[0]
    if not isinstance(result, torch.Tensor) or not result.is_floating_point():
        return None
    return result if result.ndim == 0 or (result.numel() == 1 and torch.is_grad_enabled()) else None
