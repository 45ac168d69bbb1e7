"""What a traced step sees of optimizers, schedules and `zero_grad`: their calls are noted, and not run.

For the time of the trace, each optimizer and schedule that the function can reach has a class that stands in for its
own. The function may call its methods, go through its parameters, and set or read a hyperparameter. It may not read the
rest, which the calls that were put off would have changed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from shardlang.core.errors import EagerOnlyError, user_line
from shardlang.tensor import observers


class Listener(Protocol):
    """The tracer of a step."""

    def later(self, name: str, fn: Any, *args: Any, **kwargs: Any) -> None:
        """Each call of the step runs `fn(*args, **kwargs)` here."""

    def number(self, source: str, kind: type, read: Callable[[], Any]) -> Any:
        """What stands for the result of `read()`, which each call of the step runs here."""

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
        rates = value.get_last_lr() if hasattr(value, "_last_lr") else None
        offered = {
            "step": functools.partial(tracer.later, f"{kind.__name__}.step", _method(value, "step")),
            "get_last_lr": lambda: _numbers(tracer, "get_last_lr()", _method(value, "get_last_lr"), rates),
        }

    def get(self: Any, name: str) -> Any:
        if name.startswith("__") or observers.tracer() is not tracer:
            return kind.__getattribute__(self, name)
        if name not in offered and type(found := vars(self).get(name)) in (int, float):  # such as `last_epoch`
            return tracer.number(f"{kind.__name__}.{name}", type(found), functools.partial(getattr, self, name))
        if name not in offered:
            raise EagerOnlyError(f"it uses {kind.__name__}.{name}, at {user_line()}: do that outside the function")
        return offered[name]

    value.__class__ = type(kind.__name__, (kind,), {"__getattribute__": get, "__slots__": ()})
    stack.callback(setattr, value, "__class__", kind)
    return True


@contextlib.contextmanager
def noting_calls() -> Iterator[None]:
    """Two more methods are put off.

    `Module.zero_grad` asks each parameter for its gradient, and a trace would hold only for the same answers.
    `AveragedModel.update_parameters` branches on its count.
    """
    original, average = nn.Module.zero_grad, AveragedModel.update_parameters

    def update_parameters(self: AveragedModel, model: nn.Module) -> None:
        tracer = observers.tracer()
        if not hasattr(tracer, "later"):
            return average(self, model)
        tracer.later("update_parameters", lambda: average(self, model))

    def zero_grad(self: nn.Module, set_to_none: bool = True) -> None:
        tracer = observers.tracer()
        if not hasattr(tracer, "zero_grad"):
            return original(self, set_to_none)
        tracer.zero_grad(
            lambda set_to_none: nn.Module.zero_grad(self, set_to_none), list(self.parameters()), set_to_none
        )

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign]
    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module.zero_grad = original  # type: ignore[method-assign]
        AveragedModel.update_parameters = average  # type: ignore[method-assign]


def _numbers(tracer: Listener, source: str, read: Callable[[], Any], like: Any) -> Any:
    """What stands for `read()`, which is a number or a sequence of them, as `like` is."""
    if type(like) in (list, tuple):
        reads = [functools.partial(lambda place: read()[place], place) for place in range(len(like))]
        return type(like)(_numbers(tracer, f"{source}[{i}]", reads[i], item) for i, item in enumerate(like))
    if not isinstance(like, int | float) or isinstance(like, bool):
        raise EagerOnlyError(f"it reads {source}, which is no number, at {user_line()}: do that outside the function")
    return tracer.number(source, float if isinstance(like, float) else int, read)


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
        self._tracer, self._group, self._assigned = tracer, group, dict[str, Any]()
        self._get = lambda key: optimizer.param_groups[number][key]
        self._set = lambda key, value: optimizer.param_groups[number].__setitem__(key, value)

    def __getitem__(self, key: str) -> Any:
        if key != "params":
            like = self._assigned[key] if key in self._assigned else self._group[key]
            return _numbers(self._tracer, f"an optimizer's {key!r}", functools.partial(self._get, key), like)
        self._tracer.follow(self._group[key])
        return self._group[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise self._changes_parameters()
        self._tracer.later(f"set {key}", self._set, key, value)
        self._assigned[key] = value

    def __contains__(self, key: object) -> bool:
        return key in self._assigned or key in self._group

    def __delitem__(self, key: str) -> None:
        raise self._changes_parameters()

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)

    def _changes_parameters(self) -> EagerOnlyError:
        return EagerOnlyError(f"it changes what an optimizer holds, at {user_line()}")
