"""Ops of shardlang's own, which observers and `jit` see just as they see aten ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

import shardlang
from shardlang.rules.call import Call
from shardlang.rules.table import Builder


@attrs.frozen(eq=False, repr=False)
class Primitive:
    """Either a `handler` of the sharded arguments, or a `local` function with a `rule`.

    `local` takes a `Site` and the local arguments. `infer` gives a call's `Result`s, or `NotImplemented`.
    """

    __name__: str = attrs.field(alias="name")
    handler: Callable[..., Any] | None = None
    local: Callable[..., Any] | None = None
    rule: Builder | None = None
    infer: Callable[[Call], Any] = lambda call: NotImplemented
    blind: bool = False  # whether calls that differ only in numbers and `Opaque`s share a decision

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return shardlang.tensor.dispatch.dispatch(None, self, (), args, kwargs)

    def __repr__(self) -> str:
        return self.__name__


def primitive(handler: Callable[..., Any]) -> Primitive:
    return Primitive(handler.__name__.lstrip("_"), handler)
