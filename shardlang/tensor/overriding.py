"""Standing in for a torch function or an aten op, on sharded tensors only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardlang import _torch
from shardlang.rules.table import overloads
from shardlang.tensor import dispatch
from shardlang.tensor.registry import HANDLERS
from shardlang.tensor.sharded import ShardedTensor

_stacks: dict[Any, list[Any]] = {}  # the stand-ins for each target; the last one wins
_built_in: dict[Any, Any] = {}  # the handlers that stand-ins for aten ops have displaced


def override(target: Any, op: Any) -> Callable[[], None]:
    """Make the `ShardedOp` `op` stand in for `target`. Calling the result undoes that."""
    if not callable(target):
        raise TypeError(f"overrides= takes a torch function or an aten op, not {target!r}")
    found = list(overloads(_torch.overload_of(target)))
    if not isinstance(found[0], _torch.OpOverload) and not any(target in fns for fns in _overridable()):
        raise TypeError(f"{target!r} is not a function that PyTorch lets a tensor subclass override")
    for key in found:
        if key not in _stacks and key in HANDLERS:
            _built_in[key] = HANDLERS[key]
        _stacks.setdefault(key, []).append(op)

    def undo() -> None:
        for key in found:
            _stacks[key].remove(op)
            if not _stacks[key]:
                del _stacks[key]
        _install(found)

    _install(found)
    return undo


def is_overridden(target: Any) -> bool:
    return target in _stacks


def _overridable() -> Any:
    return torch.overrides.get_overridable_functions().values()


def _install(changed: list[Any]) -> None:
    for key in changed:
        if isinstance(key, _torch.OpOverload):
            HANDLERS.pop(key, None)
            if handler := _below_autograd if key in _stacks else _built_in.pop(key, None):
                HANDLERS[key] = handler
    dispatch.forget()
    # While no function is overridden, PyTorch skips `__torch_function__` altogether.
    hooked = any(not isinstance(key, _torch.OpOverload) for key in _stacks)
    kind: Any = ShardedTensor
    kind.__torch_function__ = classmethod(_above_autograd) if hooked else _torch.no_torch_function


def _below_autograd(op: Any, *args: Any, **kwargs: Any) -> Any:
    return _stacks[op][-1].run(args, kwargs, differentiate=False)


def _above_autograd(cls: Any, fn: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
    with _torch.without_subclass_functions():
        untouched = fn not in _stacks or isinstance(fn, _torch.OpOverload)
        return (fn if untouched else _stacks[fn][-1])(*args, **(kwargs or {}))
