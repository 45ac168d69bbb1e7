"""The path of every op on sharded tensors: describe the call, look its decision up, run it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.rules.call import leaves, substitute
from shardlang.rules.lookup import is_value_blind, is_view
from shardlang.tensor import watch
from shardlang.tensor.decide import decide
from shardlang.tensor.execution import Decision
from shardlang.tensor.mirrors import current
from shardlang.tensor.plain_grads import guard_plain
from shardlang.tensor.primitive import Primitive
from shardlang.tensor.registry import HANDLERS
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.task import Opaque

MAX_DECISIONS = 8192
_DETACH = torch.ops.aten.detach.default
_NUMBERS = (int, float, bool, complex)
_decisions: dict[tuple, Decision] = {}
revision = 0  # counts the changes to the rules and the handlers


@attrs.frozen(eq=False)
class _Entry:
    op: Any  # kept alive, as its id is the key
    handler: Callable[..., Any] | None
    blind: bool


_entries: dict[int, _Entry] = {}


def dispatch(cls: Any, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
    if torch.is_inference_mode_enabled() and is_view(op) and not args[0].is_inference():
        views = watch.through(execute, op, args, kwargs or {})
        with torch.inference_mode(False):  # they share their base's version counter, so they must be ordinary too
            return substitute(views, ShardedTensor, lambda view: wrap(view._held))
    if watch.count:
        return watch.through(execute, op, args, kwargs or {})
    if len(args) == 1 and not kwargs:  # most ops of a backward pass are `t` and `detach`
        held = getattr(args[0], "_held", None)
        entry = _entries.get(id(op)) or _enter(op)
        if held is not None and held.mirror is None and held.reduced is None and entry.handler is None:
            if op is _DETACH and held.plain is None:
                return wrap(held.alias())
            if decision := _decisions.get((entry, (), held.form)):
                return decision(args, {}, [held], [])
    return execute(op, args, kwargs or {})


ShardedTensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment, method-assign]


def execute(op: Any, args: tuple, kwargs: dict, wants: tuple[Layout | None, ...] = (), handle: bool = True) -> Any:
    """Run `op`, leaning toward results in the layouts `wants`. Without `handle`, pass over its handler."""
    entry = _entries.get(id(op)) or _enter(op)
    if entry.handler is not None and handle:
        if not isinstance(op, Primitive):
            guard_plain(leaves((args, kwargs)))
        result = entry.handler(*args, **kwargs)
        if result is not NotImplemented:
            return result
    key: list[Any] = [entry, wants]
    operands: list[Any] = []
    scalars: list[Any] = []
    try:
        _scan(args, key, operands, scalars if entry.blind else None)
        if kwargs:
            key += kwargs
            _scan(kwargs.values(), key, operands, scalars if entry.blind else None)
    except _Sparse:
        return _beside_sparse(op, args, kwargs)
    decision = _decisions.get(found := tuple(key))
    if decision is None:
        if len(_decisions) >= MAX_DECISIONS:
            for old in list(_decisions)[: MAX_DECISIONS // 2]:
                _decisions.pop(old, None)
        decision = _decisions[found] = decide(op, args, kwargs, operands, entry.blind, wants)
    return decision(args, kwargs, operands, scalars)


def forget() -> None:
    """Drop all decisions, after a change to the rules or the handlers."""
    global revision
    revision += 1
    _decisions.clear()
    _entries.clear()


def _enter(op: Any) -> _Entry:
    handler = op.handler if isinstance(op, Primitive) else None
    if op in HANDLERS:
        handler = functools.partial(HANDLERS[op], op)
    if len(_entries) >= MAX_DECISIONS:
        forget()
    entry = _entries[id(op)] = _Entry(op, handler, op.blind if isinstance(op, Primitive) else is_value_blind(op))
    return entry


class _Sparse(Exception):
    pass


def _scan(values: Any, key: list[Any], operands: list[Any], scalars: list[Any] | None) -> None:
    """Add each value to the key, or its form or type if the decision does not depend on more."""
    for value in values:
        kind = type(value)
        if kind is ShardedTensor or (kind not in _NUMBERS and isinstance(value, ShardedTensor)):
            held = value._held
            if held.mirror is not None or held.reduced is not None:
                held = current(held)
            key.append(held.form)
            operands.append(held)
        elif kind in _NUMBERS:
            key.append(kind)
            (key if scalars is None else scalars).append(value if value or scalars is not None else repr(value))
        elif kind is list or kind is tuple:
            key.append(len(value))
            _scan(value, key, operands, scalars)
        elif isinstance(value, torch.Tensor):
            if value.layout != torch.strided:
                raise _Sparse
            if value.requires_grad:
                guard_plain((value,))
            key.append((value.shape, value.stride(), value.dtype, value.device))
            operands.append(value)
        elif scalars is not None and isinstance(value, Opaque):
            scalars.append(value)
        else:
            key.append(value)


def _beside_sparse(op: Any, args: Sequence[Any], kwargs: dict) -> Any:
    """An op with a sparse operand runs on whole, plain tensors; a write takes the sparse ones as dense."""
    if _torch.schema(op).is_mutable:
        args, kwargs = substitute(
            (args, kwargs), torch.Tensor, lambda t: t if t.layout == torch.strided else t.to_dense()
        )
    else:
        args, kwargs = substitute((args, kwargs), ShardedTensor, ShardedTensor.full)
    return op(*args, **kwargs)
