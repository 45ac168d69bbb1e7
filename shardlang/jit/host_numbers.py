"""Python numbers that a training step reads as it runs, such as a learning rate or `loss.item()`.

The trace gets a `HostNumber` in the place of each. The function may do arithmetic on it, return it, assign it, and give
it to an optimizer or a schedule, and each call then does the same with the real number. No program can stand for a
function that branches on one, prints it, or computes tensors from it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from shardlang.core.errors import EagerOnlyError, EscapedError, user_line
from shardlang.jit import trees
from shardlang.tensor import observers


class HostNumber:
    """`fn(*operands)`, where an operand is a tensor or another such number. `source` names what it comes from."""

    __slots__ = ("fn", "kind", "made", "name", "operands", "source")

    def __init__(
        self, made: list[HostNumber], source: str, kind: type, name: str, fn: Callable[..., Any], *operands: Any
    ) -> None:
        self.made, self.source, self.kind, self.name, self.fn, self.operands = made, source, kind, name, fn, operands
        made.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(rate, float)` says what it would of the real number."""
        return self.kind

    def _combined(self, op: Callable[[Any, Any], Any], is_left: bool, other: Any) -> HostNumber:
        if not isinstance(other, int | float):
            self._needs_value()
        kind = float if op is operator.truediv or isinstance(self, float) or isinstance(other, float) else int
        fn = op if is_left else lambda own, other: op(other, own)
        name = op.__name__ if is_left else f"reversed {op.__name__}"
        if is_host_number(other):
            return HostNumber(self.made, self.source, kind, name, fn, self, other)
        return HostNumber(self.made, self.source, kind, f"{name} {other!r}", lambda own: fn(own, other), self)

    __add__ = functools.partialmethod(_combined, operator.add, True)
    __radd__ = functools.partialmethod(_combined, operator.add, False)
    __sub__ = functools.partialmethod(_combined, operator.sub, True)
    __rsub__ = functools.partialmethod(_combined, operator.sub, False)
    __mul__ = functools.partialmethod(_combined, operator.mul, True)
    __rmul__ = functools.partialmethod(_combined, operator.mul, False)
    __truediv__ = functools.partialmethod(_combined, operator.truediv, True)
    __rtruediv__ = functools.partialmethod(_combined, operator.truediv, False)
    __pow__ = functools.partialmethod(_combined, operator.pow, True)
    __rpow__ = functools.partialmethod(_combined, operator.pow, False)

    def __neg__(self) -> HostNumber:
        return self._combined(operator.mul, True, -1)

    def _needs_value(self, *others: Any) -> NoReturn:
        if not observers.tracing():
            raise EscapedError(f"jit traced {self.source}, and the function kept it without a value: return it instead")
        raise EagerOnlyError(f"it needs the value of {self.source}, at {user_line()}: return that, and use it outside")

    __bool__ = __float__ = __int__ = __index__ = __round__ = __format__ = __str__ = __repr__ = _needs_value
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _needs_value


def is_host_number(value: Any) -> bool:
    return type(value) is HostNumber


def flatten(value: Any, known: Sequence[Any], numbers: Sequence[HostNumber]) -> tuple[list[Any], trees.Skeleton]:
    """As `trees.flatten`, with any of the `numbers` taken out among the tensors."""
    if not numbers:
        return trees.flatten(value, known)
    markers = [torch.empty(0) for _ in numbers]
    tensors, skeleton = trees.flatten(value, [*known, *numbers])
    tensors, skeleton = trees.flatten(trees.unflatten(skeleton, tensors, [*known, *markers]), known)
    by_marker = dict(zip(map(id, markers), numbers, strict=True))
    return [by_marker.get(id(tensor), tensor) for tensor in tensors], skeleton
