"""What an op's schema says: which arguments it writes to, whether it is a view, and its functional twin."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.rules.call import leaves

aten: Any = torch.ops.aten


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


def out_names(op: _torch.OpOverload) -> list[str]:
    return [argument.name for argument in _torch.schema(op).arguments if argument.is_out]


def written_names(op: Any) -> list[str]:
    """The arguments that `op` writes to."""
    return list(_written_names(op)) if isinstance(op, _torch.OpOverload) else []


@functools.cache
def _written_names(op: _torch.OpOverload) -> tuple[str, ...]:
    formal = _torch.schema(op).arguments
    written = [argument.name for argument in formal if argument.alias_info and argument.alias_info.is_write]
    return (*written, *_torch.undeclared_writes(op))


def written_leaves(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """What a call writes to."""
    if not (names := written_names(op)):
        return []
    named = dict(zip((formal.name for formal in _torch.schema(op).arguments), args, strict=False)) | kwargs
    return list(leaves([named.get(name) for name in names]))


def is_view(op: Any) -> bool:
    return isinstance(op, _torch.OpOverload) and (op.is_view or _torch.is_undeclared_view(op))


@functools.cache
def functional_twin(op: Any) -> _torch.OpOverload | None:
    """For `add_` or `add.out`, `add`: the op that returns what this one writes."""
    written = written_names(op)
    if not written or not (out_names(op) or written == [_torch.schema(op).arguments[0].name]):
        return None
    name = op.overloadpacket.__name__
    if not out_names(op):
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)

    def takes(overload: _torch.OpOverload) -> list[tuple[str, bool]]:
        return [(str(a.type), a.kwarg_only) for a in _torch.schema(overload).arguments if not a.is_out]

    twins = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((t for t in twins if not _torch.schema(t).is_mutable and takes(t) == takes(op)), None)


def is_listwise(op: Any) -> bool:
    """Whether it works element by element on the i-th tensors of its lists, as `_foreach_add` and fused Adam do."""
    name = _torch.aten_name(op)
    reduces = name in ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
    return name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")) and not reduces
