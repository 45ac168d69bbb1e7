"""The form of a rule: an einsum-like signature, and what it takes to run it on shards.

    "m k, k n -> m n"

Each operand and each result is a term, and each dimension of it is one of:

    m         an index. Splitting it splits every dimension that has it; a dimension of size 1 broadcasts.
    (g r)     several indices, row-major. One may state its size: (g:3 r).
    _         a dimension that is always whole.
    ...       any number of indices, aligned from the right.

A term that is just `*` is a tensor of any rank, always whole. A result that lacks a split index of an
operand has a reduction pending over that index's mesh axes.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import attrs

from shardlang.core.errors import ShardingError, pointing
from shardlang.core.notation import MAX_DIMS, REDUCTIONS

MAX_TEXT = 1 << 20
ELLIPSIS = ("...",)

Dim: TypeAlias = tuple[str, ...]  # its indices; none for a dimension that is always whole
Term: TypeAlias = tuple[Dim, ...] | None

_TOKEN = re.compile(r"\s*(->|→|\.\.\.|…|[,()*]|[^\W\d]\w*(?::[0-9]{1,18})?|\S|\Z)")


@attrs.frozen
class Signature:
    inputs: tuple[Term, ...]
    outputs: tuple[Term, ...]
    sizes: tuple[tuple[str, int], ...]  # those that the text states

    @property
    def indices(self) -> set[str]:
        return {index for term in self.inputs + self.outputs for dim in term or () for index in dim}


def index_set(indices: str | Iterable[str]) -> frozenset[str]:
    """Index names, given as `"a b"`, `"a, b"` or a collection."""
    return frozenset(indices.replace(",", " ").split() if isinstance(indices, str) else indices)


def _signature(signature: str | Signature) -> Signature:
    return signature if isinstance(signature, Signature) else parse(signature)


@attrs.frozen
class Rule:
    """How one call of an op can be sharded."""

    signature: Signature = attrs.field(converter=_signature)
    whole: frozenset[str] = attrs.field(default=frozenset(), converter=index_set)
    """Indices that are never split."""
    reduction: str | None = "sum"
    """What a missing index leaves pending. None for an op that reads only its operands' shapes."""
    flows: tuple[str, ...] = ()
    """The reductions that stay pending through the op, over the axes that all operands have pending."""
    added: tuple[int, ...] = ()
    """Operands added after the sum, such as a bias. They count on one rank of a pending sum."""
    local: Callable[[Any], dict[str, Any]] | None = None
    """The arguments that differ on a rank, by name, given its `Site`."""
    kernel: Callable[..., Any] | None = None
    """A function of a `Site` and the local arguments, to run in place of the op when an index is split."""
    always_kernel: bool = False
    """Whether `kernel` also runs when no index is split."""
    across: frozenset[str] = attrs.field(default=frozenset(), converter=index_set)
    """Indices along which results depend on other ranks. When one is split, `via` runs."""
    via: Callable[..., Any] | None = None
    """A decomposition: a function of the sharded arguments that computes the op from simpler ones.

    Its results are given the dtypes and the order of dimensions that the op's own would have."""
    instead: Callable[..., Any] | None = None
    """Another decomposition, to run when no strategy is free. It may decline, with `NotImplemented`."""
    shortcut: Callable[..., Any] | None = None
    """For a way that no placement describes, such as one in which a mesh axis splits two indices.

    Given the call, the chosen strategy and the wanted layouts, it gives None, or a function of the op's tensors to run
    in the strategy's place. That may decline, with `NotImplemented`."""
    unprompted: frozenset[str] | None = attrs.field(default=None, converter=attrs.converters.optional(index_set))
    """If given, the only indices that may be split though no operand has them split."""
    anchor: int | None = None
    """An operand that never moves, so that the others come to it."""
    exchanged: tuple[str, ...] = ()
    """Indices that one mesh axis may split at once, in an op that places itself and sends rows between them."""
    lookup: bool = False
    """Whether it touches only some rows of a table, so that moving them may cost less than moving the table."""
    contiguous: bool = False
    """Whether each rank's part of an index must be one interval, so that an offset describes it."""
    stretched: frozenset[str] = attrs.field(default=frozenset(), converter=index_set)
    """Indices whose size may differ between tensors, as an image's height does. A rank has one interval of each."""
    windowed: Callable[[Any, Any], Callable[..., Any]] | None = None
    """When one of those is split, this makes the decomposition that runs, from the `Call` and its `Strategy`."""


ANY_REDUCTION = REDUCTIONS


def names(count: int, prefix: str = "d") -> list[str]:
    """`["d0", "d1", ...]`: the indices of a tensor with `count` dimensions."""
    return [f"{prefix}{i}" for i in range(count)]


def spell(inputs: Iterable[Sequence[str] | str], outputs: Iterable[Sequence[str] | str]) -> str:
    """The text of a signature whose terms are lists of dimensions."""
    sides = [", ".join(t if isinstance(t, str) else " ".join(t) for t in side) for side in (inputs, outputs)]
    return " -> ".join(sides)


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Signature:
    if len(text) > MAX_TEXT:
        raise ShardingError(f"a signature has at most {MAX_TEXT:,} characters, and this one has {len(text):,}")
    sides: list[list[Term]] = [[]]
    dims: list[Dim] | None = []
    group: list[str] | None = None
    sizes: dict[str, int] = {}
    for match in _TOKEN.finditer(text):
        token = {"→": "->", "…": "..."}.get(match[1], match[1])
        name, _, size = token.partition(":")

        def fail(label: str, at: int = match.start(1)) -> ShardingError:
            advice = 'Write the operands, an arrow and the results, as in "m k, k n -> m n".'
            return pointing(f'signature "{" ".join(text[:120].split())}" cannot be read', text, at, label, advice)

        if name.isidentifier() and name != "_" and dims is not None:
            if size and sizes.setdefault(name, int(size)) != int(size):
                raise fail(f"{name} already has size {sizes[name]}")
            group.append(name) if group is not None else dims.append((name,))
        elif group is not None:
            if token != ")" or not group or dims is None:
                raise fail("expected an index or )" if group else "expected an index")
            dims.append(tuple(group))
            group = None
        elif token in (",", "->", ""):
            sides[-1].append(None if dims is None else tuple(dims))
            dims = []
            if token != "," and len(sides) != (1 if token else 2):
                raise fail("a second arrow" if token else "expected ->")
            if token == "->":
                sides.append([])
            elif not token:
                break
        elif token == "*" and dims == []:
            dims = None
        elif dims is None or token not in ("(", "_", "...") or (token == "..." and ELLIPSIS in dims):
            raise fail("unexpected")
        elif token == "(":
            group = []
        else:
            dims.append(ELLIPSIS if token == "..." else ())
        if len(dims or ()) > MAX_DIMS or len(group or ()) > MAX_DIMS:
            raise fail(f"more than {MAX_DIMS} dimensions")
    return Signature(tuple(sides[0]), tuple(sides[1]), tuple(sizes.items()))
