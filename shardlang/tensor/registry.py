"""The functions that rules name, and the handlers of the ops that no signature describes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from shardlang.rules.table import overloads

F = TypeVar("F", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}
EXPANSIONS: dict[str, Callable[..., Any]] = {}
HANDLERS: dict[Any, Callable[..., Any]] = {}


def kernel(*names: str) -> Callable[[F], F]:
    """Registers a rule's `kernel`: `fn(site, *args, **kwargs)`, on one rank's shards."""
    return _register(KERNELS, names)


def expansion(*names: str) -> Callable[[F], F]:
    """Registers a rule's `via` or `instead`: `fn(*args, **kwargs)`, on sharded tensors.

    Its results are given the dtypes and the order of dimensions that the op's own would have.
    """
    return _register(EXPANSIONS, names)


def handler(ops: Any) -> Callable[[F], F]:
    """Registers `fn(op, *args, **kwargs)` to run in place of `ops`. It may decline, with `NotImplemented`."""
    return _register(HANDLERS, tuple(overloads(ops)))


def _register(table: dict[Any, Any], keys: tuple[Any, ...]) -> Callable[[F], F]:
    def register(fn: F) -> F:
        table.update(dict.fromkeys(keys, fn))
        return fn

    return register
