"""What a traced step sees of optimizers, schedules and `zero_grad`: their calls are noted, and not run.

For the time of the trace, each optimizer and schedule that the function can reach has a class that stands in for its
own. The function may call its methods, go through its parameters and set a hyperparameter. It may not read the rest,
which the calls that were put off would have changed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, MutableMapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shardlang.core.errors import EagerOnlyError, user_line
from shardlang.tensor import observers


class Listener(Protocol):
    """The tracer of a step."""

    def later(self, name: str, fn: Any, *args: Any, **kwargs: Any) -> None:
        """Each call of the step runs `fn(*args, **kwargs)` here."""

    def zero_grad(self, fn: Any, parameters: list[torch.Tensor], set_to_none: bool) -> None: ...

    def updated(self, parameters: list[torch.Tensor]) -> None: ...

    def follow(self, parameters: list[torch.Tensor]) -> None:
        """Put stand-ins in the list."""


def take_over(value: Any, tracer: Listener, stack: contextlib.ExitStack) -> bool:
    """If it is an optimizer or a schedule, let it report to `tracer` until the `stack` closes."""
    kind = type(value)
    if not issubclass(kind, Optimizer | LRScheduler):
        return False
    if issubclass(kind, Optimizer):
        groups = value.param_groups
        offered = {
            "step": functools.partial(_optimizer_step, tracer, value, groups),
            "zero_grad": functools.partial(_optimizer_zero_grad, tracer, value, groups),
            "param_groups": [_Group(tracer, value, i, group) for i, group in enumerate(groups)],
        }
    else:
        offered = {"step": functools.partial(tracer.later, f"{kind.__name__}.step", _method(value, "step"))}

    def get(self: Any, name: str) -> Any:
        if name.startswith("__") or observers.tracer() is not tracer:
            return kind.__getattribute__(self, name)
        if name not in offered:
            raise EagerOnlyError(f"it uses {kind.__name__}.{name}, at {user_line()}: do that outside the function")
        return offered[name]

    value.__class__ = type(kind.__name__, (kind,), {"__getattribute__": get, "__slots__": ()})
    stack.callback(setattr, value, "__class__", kind)
    return True


@contextlib.contextmanager
def noting_zero_grad() -> Iterator[None]:
    """`Module.zero_grad` asks each parameter for its gradient, and a trace would hold only for the same answers."""
    original = nn.Module.zero_grad

    def zero_grad(self: nn.Module, set_to_none: bool = True) -> None:
        tracer = observers.tracer()
        if not hasattr(tracer, "zero_grad"):
            return original(self, set_to_none)
        tracer.zero_grad(
            lambda set_to_none: nn.Module.zero_grad(self, set_to_none), list(self.parameters()), set_to_none
        )

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module.zero_grad = original  # type: ignore[method-assign]


def _method(owner: Any, name: str) -> Any:
    """It is looked up at each call, since a schedule that is made later wraps its optimizer's `step`."""
    return lambda *args, **kwargs: getattr(owner, name)(*args, **kwargs)


def _parameters(groups: list[dict]) -> list[torch.Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def _optimizer_step(tracer: Listener, optimizer: Any, groups: list[dict], *args: Any, **kwargs: Any) -> None:
    if any(map(callable, (*args, *kwargs.values()))):
        raise EagerOnlyError(f"it gives an optimizer a closure, at {user_line()}: jit the closure instead")
    tracer.later(f"{type(optimizer).__name__}.step", _method(optimizer, "step"), *args, **kwargs)
    tracer.updated(_parameters(groups))


def _optimizer_zero_grad(tracer: Listener, optimizer: Any, groups: list[dict], set_to_none: bool = True) -> None:
    tracer.zero_grad(_method(optimizer, "zero_grad"), _parameters(groups), set_to_none)


class _Group(MutableMapping):
    """One of an optimizer's `param_groups`."""

    def __init__(self, tracer: Listener, optimizer: Any, number: int, group: dict) -> None:
        self._tracer, self._group = tracer, group
        self._set = lambda key, value: optimizer.param_groups[number].__setitem__(key, value)

    def __getitem__(self, key: str) -> Any:
        if key != "params":
            raise EagerOnlyError(f"it reads an optimizer's {key!r}, at {user_line()}: do that outside the function")
        self._tracer.follow(self._group[key])
        return self._group[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise self._changes_parameters()
        self._tracer.later(f"set {key}", self._set, key, value)

    def __delitem__(self, key: str) -> None:
        raise self._changes_parameters()

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)

    def _changes_parameters(self) -> EagerOnlyError:
        return EagerOnlyError(f"it changes what an optimizer holds, at {user_line()}")
