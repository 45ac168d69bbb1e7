"""The path of every op on sharded tensors: find its definition, find or make the decision for the call, and run it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch
from torch.utils.hooks import unserializable_hook

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.rules.call import Call, leaves, substitute
from shardlang.rules.schemas import is_view
from shardlang.rules.table import TABLE, Definition
from shardlang.tensor import observers
from shardlang.tensor.actions import Opaque
from shardlang.tensor.decide import decide
from shardlang.tensor.execution import Decision
from shardlang.tensor.local_shards import LocalShards
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current

MAX_DECISIONS = 8192
_DETACH = torch.ops.aten.detach.default
_NUMBERS = frozenset({int, float, bool, complex})
_NOT_TENSORS = _NUMBERS | {list, tuple, type(None), torch.dtype}  # which spares them a slow `isinstance`


class DecisionCache(dict[tuple, Decision]):
    """Decisions by op, operands' metas and other arguments. When it is full, the older half goes."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()

    def add(self, key: tuple, decision: Decision) -> Decision:
        with self._lock:
            if len(self) >= MAX_DECISIONS:
                for old in list(self)[: MAX_DECISIONS // 2]:
                    del self[old]
            return self.setdefault(key, decision)


DECISIONS = DecisionCache()
# Every op calls these, so they are looked up once.
_find_decision, _cached_definition = DECISIONS.get, TABLE.cached
_in_inference_mode, _only_ints = torch.is_inference_mode_enabled, {int}.issuperset


def dispatch(op: Any, args: tuple, kwargs: dict) -> Any:
    """Run `op`, in sight of the observers."""
    if _in_inference_mode() and is_view(op) and not args[0].is_inference():
        views = observers.through(execute, op, args, kwargs)
        with torch.inference_mode(False):  # they share their base's version counter, so they must be ordinary too
            return substitute(views, ShardedTensor, lambda view: wrap(view._local))
    if observers.REGISTRY.count:
        return observers.through(execute, op, args, kwargs)
    local = getattr(args[0], "_local", None) if args and not kwargs else None
    if local is None or local.write_through is not None or local.reduced is not None:
        return execute(op, args, kwargs)
    # Most calls are views: one tensor, and perhaps a shape. This makes the key that `execute` would, but sooner.
    if len(args) == 1:
        definition = _cached_definition(id(op))
        if op is _DETACH and local.plain is None and (definition or TABLE.lookup(op)).implementation is None:
            return wrap(LocalShards(local.meta, local.shards, local.memory, None, local.offset, local.view))
        decision = _find_decision((definition, (), local.meta))
    elif len(args) == 2 and type(args[1]) is list and _only_ints(map(type, args[1])):
        definition = _cached_definition(id(op))
        decision = _find_decision((definition, (), local.meta, tuple(args[1])))
    else:
        return execute(op, args, kwargs)
    if definition is not None and decision is not None and definition.implementation is None:
        return decision(args, kwargs, [local], [])
    return execute(op, args, kwargs)


def execute(op: Any, args: tuple, kwargs: dict, wants: tuple[Layout | None, ...] = (), by_rule: bool = False) -> Any:
    """Run `op`, preferring results in the layouts `wants`. An `implementation` may ask to go on `by_rule`."""
    definition = _cached_definition(id(op)) or TABLE.lookup(op)
    if definition.implementation is not None and not by_rule:
        if not isinstance(op, Primitive):
            guard_plain(leaves((args, kwargs)))
        result = definition.implementation(op, *args, **kwargs)
        if result is not NotImplemented:
            return result
    parts: list[Any] = [definition, wants]
    operands: list[Any] = []
    scalars: list[Any] = []
    try:
        _scan(args, parts, operands, scalars if definition.value_blind else None)
        if kwargs:
            parts += kwargs
            _scan(kwargs.values(), parts, operands, scalars if definition.value_blind else None)
    except _Sparse:
        return _beside_sparse(op, args, kwargs)
    key = tuple(parts)
    decision = _find_decision(key) or DECISIONS.add(key, decide(op, args, kwargs, operands, wants))
    return decision(args, kwargs, operands, scalars)


@attrs.frozen(eq=False, repr=False)
class Primitive:
    """An op of shardlang's own, which the table, the observers and `jit` see just as they see an aten op.

    If it has a rule, `infer` gives a call's `Result`s, or `NotImplemented` if only the data can tell.
    """

    __name__: str = attrs.field(alias="name")
    definition: Definition
    infer: Callable[[Call], Any] = lambda call: NotImplemented

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return dispatch(self, args, kwargs)

    def __repr__(self) -> str:
        return self.__name__


def primitive(fn: Callable[..., Any]) -> Primitive:
    """Makes a function of sharded tensors the implementation of a new op."""
    return Primitive(fn.__name__.lstrip("_"), Definition(implementation=lambda op, *args: fn(*args)))


class _Sparse(Exception):
    pass


def _scan(values: Any, key: list[Any], operands: list[Any], scalars: list[Any] | None) -> None:
    """Add each value to the key, or its meta or type if the decision does not depend on more."""
    for value in values:
        kind = type(value)
        if kind is ShardedTensor or (kind not in _NOT_TENSORS and isinstance(value, ShardedTensor)):
            local = value._local
            if local.write_through is not None or local.reduced is not None:
                local = current(local)
            key.append(local.meta)
            operands.append(local)
        elif kind is list or kind is tuple:
            if scalars is None and _only_ints(map(type, value)):  # such as a shape
                key.append(tuple(value))
            else:
                key.append(len(value))
                _scan(value, key, operands, scalars)
        elif kind in _NUMBERS:
            key.append(kind)
            if scalars is not None:
                scalars.append(value)
            else:
                key.append(value or repr(value))  # -0.0 equals 0.0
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


def guard_plain(values: Iterable[Any]) -> None:
    """See that plain tensors among sharded operands get plain gradients."""
    for value in values:
        if isinstance(value, torch.Tensor) and value.requires_grad and not isinstance(value, ShardedTensor):
            node: Any = value.grad_fn
            if node is not None:
                if not node.metadata.get("shardlang"):
                    node.metadata["shardlang"] = node.register_prehook(lambda grads: tuple(map(_plain, grads)))
            else:
                _torch.set_gradient_hook(value, _plain)


@unserializable_hook
def _plain(grad: Any) -> Any:
    return grad.full() if isinstance(grad, ShardedTensor) else grad
