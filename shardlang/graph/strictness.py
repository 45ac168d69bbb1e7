"""`strict`: no data moves unless the program says so."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from shardlang.core.errors import ShardingError, user_line
from shardlang.plans.steps import Plan
from shardlang.tensor import observers


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """In this block, an implicit move of data raises before it starts. Finishing a reduction is allowed."""
    with observers.observing(_Strict()):
        yield


class _Strict(observers.Observer):
    def __init__(self) -> None:
        self.ops: list[Any] = []

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        self.ops.append(op)
        try:
            return proceed(op, args, kwargs)
        finally:
            self.ops.pop()

    def moving(self, plan: Plan, explicit: bool) -> None:
        if plan.moves and not explicit:
            raise _refusal(plan, self.ops[0] if self.ops else "a view", user_line())

    def replayed(self, nodes: Sequence[Any]) -> None:
        for node in nodes:
            for plan in node.plans:
                if plan.moves and not node.explicit:
                    raise _refusal(plan, node.op, node.line)


def _refusal(plan: Plan, op: Any, line: str) -> ShardingError:
    return ShardingError(
        f"{op} at {line} would move data, which strict() forbids\n  {plan!r}\n"
        f'  If the move is meant, ask for it first, with x.reshard("{plan.dst.spec}").'
    )
