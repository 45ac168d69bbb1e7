"""The op table: for each op, all that shardlang knows of it. The families in `shardlang.ops` fill it."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.rules.call import Call
from shardlang.rules.costs import Work, all_bytes
from shardlang.rules.schemas import functional_twin, out_names, overloads
from shardlang.rules.signature import Rule
from shardlang.rules.strategy import Strategy

F = TypeVar("F", bound=Callable[..., Any])
Builder: TypeAlias = Callable[[Call], Rule | None]  # None: the op has no rule for these arguments

MAX_CACHED = 8192


class Determinism(enum.Enum):
    """When a call gives the same bits for the same operands."""

    ALWAYS = enum.auto()
    ON_REQUEST = enum.auto()  # under `torch.use_deterministic_algorithms`
    NEVER = enum.auto()


@attrs.frozen(eq=False)
class Definition:
    """One op's entry in the table."""

    op: Any = None
    rule: Builder | None = None
    """Makes the rule of a call, from which its strategies follow."""
    strategy: Callable[[Call], Strategy] | None = None
    """Gives the one strategy of a call that no signature describes, such as one on lists of tensors."""
    implementation: Callable[..., Any] | None = None
    """`fn(op, *args, **kwargs)`, on sharded tensors, in place of the op. `NotImplemented` leaves it to the rule."""
    decision: Callable[[Call, tuple[int, ...], Sequence[Any]], Any] | None = None
    """Makes the decision of a call itself, given the places of its plain operands and the layouts that are wanted."""
    reads_autograd: bool = False
    """Whether `implementation` looks at the running backward node. A trace then keeps the op that it calls instead."""
    value_blind: bool = False
    """Whether calls that differ only in the values of their numbers can share a decision."""
    flops: Callable[[list[tuple[int, ...]]], float] | None = None
    """Its arithmetic, from the local shapes of its operands and then its results. None if that is negligible."""
    is_product: bool = False
    """Whether it is like a matrix product: too costly to repeat on every rank, and worth a strategy of its own."""
    traffic: Callable[[Sequence[Layout]], int] = all_bytes
    """The bytes that it reads and writes, from the layouts of the same tensors."""
    determinism: Callable[[Call], Determinism] = lambda call: Determinism.ALWAYS

    def work(self, layouts: Sequence[Layout]) -> Work:
        """What the fullest rank does for a call. `layouts` are those of its operands, and then of its results."""
        flops = self.flops([layout.local_shape(0) for layout in layouts]) if self.flops else 0
        return Work(flops, self.traffic(layouts))


class OpTable:
    """What was declared for an op comes first, then a default that matches it, and then its functional twin's."""

    def __init__(self) -> None:
        self.revision = 0  # counts the changes
        self._lock = threading.RLock()
        self._declared: dict[Any, dict[str, Any]] = {}
        self._defaults: list[tuple[Callable[[Any], bool], dict[str, Any]]] = []
        self._by_id: dict[int, Definition] = {}  # an op is slow to hash. Its definition keeps it alive.
        self.cached = self._by_id.get  # by the op's id, for dispatch, which counts each call of a Python function

    def lookup(self, op: Any) -> Definition:
        """After a change to the table this is a new object, so a cache that has it in its key needs no clearing."""
        return self._by_id.get(id(op)) or self._resolve(op)

    def define(self, ops: Any, **fields: Any) -> None:
        """Set fields of the `Definition` of each of `ops`, which are named as for `overloads`."""
        with self._lock:
            for op in overloads(ops):
                self._declared.setdefault(op, {}).update(fields)
            self.changed()

    def define_default(self, matches: Callable[[Any], bool], **fields: Any) -> None:
        """The same for every op that `matches`, and has no rule of its own."""
        with self._lock:
            self._defaults.append((matches, fields))
            self.changed()

    def changed(self) -> None:
        """Outdate every decision and every jitted plan."""
        with self._lock:
            self.revision += 1
            self._by_id.clear()

    def _resolve(self, op: Any) -> Definition:
        with self._lock:
            if len(self._by_id) >= MAX_CACHED:
                self._by_id.clear()
            is_aten_like = isinstance(op, _torch.OpOverload)
            found = Definition(op, **self._fields(op)) if is_aten_like else attrs.evolve(op.definition, op=op)
            self._by_id[id(op)] = found
            return found

    def _fields(self, op: _torch.OpOverload) -> dict[str, Any]:
        fields = self._declared.get(op, {})
        if "rule" not in fields:
            fields = next((default for matches, default in self._defaults if matches(op)), {}) | fields
        twin = functional_twin(op)
        if twin is None:
            return fields
        inherited = self._fields(twin) | {"implementation": None}
        if out_names(op):  # it runs as its twin, followed by a copy
            inherited["rule"] = None
        return inherited | fields


TABLE = OpTable()


def rule(ops: Any, signature: str, **options: Any) -> None:
    """Give `ops` one rule for all their calls. `options` are the fields of `Rule`."""
    fixed = Rule(signature, **options)
    TABLE.define(ops, rule=lambda call: fixed)


def rule_for(ops: Any, value_blind: bool = False, **fields: Any) -> Callable[[Builder], Builder]:
    """Decorates a function that makes the rule of a call. `fields` are further fields of `Definition`."""

    def register(build: Builder) -> Builder:
        TABLE.define(ops, rule=build, value_blind=value_blind, **fields)
        return build

    return register


def implements(ops: Any) -> Callable[[F], F]:
    """Decorates the `implementation` of `ops`."""

    def register(fn: F) -> F:
        TABLE.define(ops, implementation=fn)
        return fn

    return register
