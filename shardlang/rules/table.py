"""The op table: from an op to the rule for a call of it. The families in `ops/` fill it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

from shardlang import _torch
from shardlang.rules.call import Call
from shardlang.rules.signature import Rule

aten: Any = torch.ops.aten
Builder: TypeAlias = Callable[[Call], Rule | None]  # None: the op has no rule for these arguments

RULES: dict[Any, Builder] = {}
VALUE_BLIND: set[Any] = set()  # ops whose rule and result shapes do not depend on their numbers' values


def overloads(ops: Any) -> Iterator[_torch.OpOverload]:
    """The overloads that `ops` names: ops, packets, or a string of aten names such as `"mm max.dim"`.

    A packet stands for its overloads without `out=`. A name that this torch lacks is passed over.
    """
    for op in ops.split() if isinstance(ops, str) else ops if isinstance(ops, list | tuple) else [ops]:
        if isinstance(op, str):
            name, _, overload = op.partition(".")
            op = getattr(aten, name, None)
            op = getattr(op, overload, None) if overload else op
        if isinstance(op, _torch.OpOverloadPacket):
            found = (getattr(op, name) for name in op.overloads())
            yield from (o for o in found if not any(a.is_out for a in _torch.schema(o).arguments))
        elif op is not None:
            yield op


def rule(ops: Any, signature: str, **options: Any) -> None:
    """Give `ops` one rule for all their calls. `options` are the fields of `Rule`."""
    fixed = Rule(signature, **options)
    rule_for(ops)(lambda call: fixed)


def rule_for(ops: Any, value_blind: bool = False) -> Callable[[Builder], Builder]:
    """Decorates a function that makes the rule of a call."""

    def register(build: Builder) -> Builder:
        for op in overloads(ops):
            RULES[op] = build
            if value_blind:
                VALUE_BLIND.add(op)
        return build

    return register
