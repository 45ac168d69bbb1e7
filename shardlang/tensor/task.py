"""A task: the call that each rank makes on its shards, kept as data so that it can become source code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.rules.costs import Work
from shardlang.tensor.held import Form


class Slot(NamedTuple):
    """A value that changes from run to run. Shards come first, then scalars."""

    number: int


class Opaque:
    """An argument that no decision depends on. It reaches the local call as it is."""


class LocalCall(NamedTuple):
    fn: Any
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = {}

    def source(self, slots: Sequence[str], constants: dict[str, Any], bare: bool = True) -> str:
        """The call as an expression. What has no literal is added to `constants`."""

        def write(value: Any) -> str:
            if isinstance(value, Slot):
                return slots[value.number]
            if type(value) in (list, tuple):
                items = "".join(f"{write(item)}, " for item in value)
                return f"[{items}]" if type(value) is list else f"({items})"
            if value is None or type(value) in (int, bool):
                return repr(value)
            constants[f"c{len(constants)}"] = _torch.bare(value) if bare else value
            return f"c{len(constants) - 1}"

        if all(name.isidentifier() and name != "from" for name in self.kwargs):
            named = [f"{name}={write(value)}" for name, value in self.kwargs.items()]
        else:
            named = ["**{" + ", ".join(f"{name!r}: {write(value)}" for name, value in self.kwargs.items()) + "}"]
        return f"{write(self.fn)}({', '.join([*map(write, self.args), *named])})"


@attrs.define(eq=False)
class Task:
    name: str
    local: Callable[[int], LocalCall]
    """The call at a mesh position."""
    forms: tuple[Form, ...] = ()
    """The tensors that it returns."""
    picks: tuple[int, ...] | None = None
    """Where they are among the leaves of what the call returns. None if it returns one tensor."""
    writes: tuple[int, ...] = ()
    """The operands that it writes to."""
    offsets: tuple[int, ...] | None = None
    """If its results are views of its first operand, the bytes from that one's start to theirs."""
    unchecked: frozenset[int] = frozenset()
    """Results that only a matching backward kernel reads, whose local shapes are the kernel's affair."""
    functions: list[Callable[..., Any]] | None = attrs.field(default=None, init=False)

    def work(self, layouts: Sequence[Layout]) -> Work:
        """`layouts` are those of its operands, and then of its results."""
        return Work.of(self.name, layouts) if self.offsets is None else Work()

    def compile(self, positions: Sequence[int], slots: int) -> list[Callable[..., Any]]:
        names, functions = [f"v{i}" for i in range(slots)], []
        for position in positions:
            constants: dict[str, Any] = {}
            body = self.local(position).source(names, constants)
            functions.append(eval(_compiled(f"lambda {', '.join(names)}: {body}"), constants))
        return functions


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> Any:
    return compile(source, "<shardlang task>", "eval")
