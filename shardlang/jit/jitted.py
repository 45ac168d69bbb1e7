"""`jit`: the callable, and its cache of planned functions."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from shardlang.core.errors import ShardingError
from shardlang.graph.garbage import without_collection
from shardlang.jit import trees
from shardlang.jit.policies import Policy
from shardlang.jit.running import Planned, signature
from shardlang.jit.simplify import simplify
from shardlang.jit.traces import Trace
from shardlang.jit.tracing import trace
from shardlang.rules.table import TABLE
from shardlang.runtime.devices import autocast_kinds
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import observers

MAX_PLANS = 32


def jit(fn: Callable[..., Any], *, compile: bool | str = False) -> Jitted:
    """The same function or module, planned whole and run without dispatch. Differentiable.

    With `compile`, the local compute goes to `torch.compile`; a string names its backend.
    """
    if not callable(fn):
        raise TypeError(f"jit takes a function or a module, not {type(fn).__name__}")
    return Jitted(fn, compile)


class Jitted:
    """Printed, it gives the programs of its latest call. Its other attributes are the function's or module's."""

    def __init__(
        self,
        fn: Callable[..., Any],
        compile: bool | str = False,
        choose: Callable[[Trace], Policy | None] = lambda trace: None,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        backend = "inductor" if compile is True else compile
        self._fn, self._choose = fn, choose
        self._compiler = functools.partial(torch.compile, backend=backend, dynamic=False) if backend else None
        self._plans: list[tuple[Any, Any, Planned]] = []  # the latest first
        self.traces = 0  # how often it has traced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given, skeleton = trees.flatten((args, kwargs))
        if observers.tracing() or any(getattr(signature(t), "transport", None) is NO_DATA for t in given):
            return self._fn(*args, **kwargs)
        planned, inputs = self._find(given, (skeleton, _modes())) or self._plan(given, skeleton, args, kwargs)
        tensors = (*inputs, *planned(inputs))
        result, values = trees.unflatten(planned.trace.skeleton, [tensors[i] for i in planned.trace.places])
        for (home, key), value in zip(planned.trace.assigned, values, strict=True):
            home[key] = value
        return result

    def _find(self, given: list[torch.Tensor], key: Any) -> tuple[Planned, list[torch.Tensor]] | None:
        for i, (own, assumed, planned) in enumerate(self._plans):
            if own == key and (captured := planned.trace.captures.tensors()) is not None:
                inputs, found = _inputs(given + captured, planned.trace)
                if found == assumed:
                    self._plans.insert(0, self._plans.pop(i))
                    return planned, inputs
        return None

    @without_collection()
    def _plan(self, given: list[torch.Tensor], skeleton: Any, args: tuple, kwargs: dict) -> tuple[Planned, list[Any]]:
        try:
            hash(tuple(trees.constants(skeleton)))
        except TypeError as error:
            raise ShardingError(f"jit takes tensors and constants, and got an {error}: make it a tensor") from None
        traced = trace(self._fn, args, kwargs)
        simplify(traced)
        planned = Planned(traced, self._choose(traced), self._compiler)
        inputs, assumed = _inputs(given + traced.captures.originals(), traced)
        self._plans = [((skeleton, _modes()), assumed, planned), *self._plans[: MAX_PLANS - 1]]
        self.traces += 1
        if self.traces == MAX_PLANS:
            advice = "Pad inputs to a few shapes, and pass numbers that change as tensors."
            warnings.warn(f"jit has traced this function {MAX_PLANS} times. {advice}", stacklevel=3)
        return planned, inputs

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._fn, name)

    def __repr__(self) -> str:
        title = f"jit({getattr(self._fn, '__name__', type(self._fn).__name__)})"
        if not self._plans:
            return f"{title}, not called yet"
        planned = self._plans[0][2]
        stages = [("forward", planned.forward), *(("backward", stage) for stage in planned.backwards.values())]
        return "\n".join([title, *(f"{name}:\n{stage.program}".replace("\n", "\n  ") for name, stage in stages)])


def _modes() -> tuple:
    casts = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in autocast_kinds()]
    return torch.is_grad_enabled(), torch.get_default_dtype(), casts, TABLE.revision


def _inputs(tensors: list[torch.Tensor], traced: Trace) -> tuple[list[torch.Tensor], Any]:
    """The distinct tensors, and all that a program assumes of them, down to which are the same tensor."""
    ids = list(map(id, tensors))
    inputs = [*dict(zip(ids, tensors, strict=True)).values(), *traced.fixed]
    places: dict[int, int] = {}
    ties = len(inputs) - len(traced.fixed) < len(ids) and [places.setdefault(i, len(places)) for i in ids]
    return inputs, (list(map(signature, inputs)), [tensor.requires_grad for tensor in inputs], ties)
