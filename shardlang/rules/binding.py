"""A rule applied to the shapes of one call: every dimension has its indices, every index its size."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import TypeAlias

import attrs

from shardlang.core.errors import ShardingError
from shardlang.core.notation import Part
from shardlang.core.spec import Spec
from shardlang.rules.call import Call, Result, leaves
from shardlang.rules.signature import ELLIPSIS, Dim, Rule, Term

Dims: TypeAlias = tuple[Dim, ...]
Shape: TypeAlias = tuple[int, ...]
_WHOLE = (Part(None, ()),)


@attrs.frozen(eq=False)
class Binding:
    rule: Rule
    inputs: tuple[Dims, ...]  # a dimension that broadcasts has no indices
    outputs: tuple[Dims, ...]
    sizes: dict[str, int]
    free: tuple[str, ...]  # the indices that may be split

    @functools.cached_property
    def read(self) -> frozenset[str]:
        """The indices that some operand has."""
        return _indices(*self.inputs)

    @property
    def makes_dimensions(self) -> bool:
        """Whether its one result has a dimension that may be split, and that no operand has."""
        return len(self.outputs) == 1 and any(self.sizes[i] > 1 for i in self.free if i not in self.read)

    @functools.cached_property
    def missing(self) -> tuple[frozenset[str], ...]:
        """For each result, the indices whose split leaves it pending."""
        rule = self.rule
        return tuple(
            frozenset() if rule.reduction is None or term is None else self.read - _indices(dims) - rule.across
            for term, dims in zip(rule.signature.outputs, self.outputs, strict=True)
        )


def bind(rule: Rule, call: Call, strict: bool = False) -> Binding:
    """Fit `rule` to `call`. With `strict`, a shape that does not fit is an error; otherwise it stays whole."""
    signature = rule.signature
    inputs = _present(signature.inputs, call.operands, call.optional_operands)
    shapes: list[Shape | None] = [operand.shape for operand in call.operands]
    outputs = signature.outputs
    if call.returned is NotImplemented:
        shapes += [None] * len(outputs)
    else:
        returned = [leaf if isinstance(leaf, Result) else None for leaf in leaves(call.returned)]
        outputs = _present(outputs, call.results, returned)
        shapes += [result.shape for result in call.results]
        rule = attrs.evolve(rule, signature=attrs.evolve(signature, outputs=outputs))
    spans = [len(s) - len(t) + 1 for t, s in zip(inputs, shapes, strict=False) if t and s and ELLIPSIS in t]
    pairs = zip((*inputs, *outputs), shapes, strict=True)
    terms = [_expand(term, shape, max([0, *spans]), strict, i) for i, (term, shape) in enumerate(pairs)]
    sizes = _sizes(dict(signature.sizes), terms, shapes)
    whole = {index for index in _indices(*terms) if {index, _base(index)} & rule.whole or index not in sizes}
    for i, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        flat = [index for dim in term for index in dim]
        whole.update(index for index in flat if flat.count(index) > 1)
        for d, (dim, size) in enumerate(zip(term, shape or (), strict=False)):
            expected = math.prod(sizes.get(index, -1) for index in dim)
            if dim and dim[0] not in rule.stretched and (expected != size or not sizes.keys() >= set(dim)):
                terms[i] = (*terms[i][:d], (), *terms[i][d + 1 :])
                if size != 1 or i >= len(inputs):
                    if strict:
                        raise _misfit(i, shape, f"dimension {d} ({' '.join(dim)}) should have size {expected} or 1")
                    whole.update(dim)
    results = terms[len(inputs) :]
    # With nothing along an index, no rank could stand for the results that lack it.
    whole.update(i for i, size in sizes.items() if not size and not all(i in _indices(r) for r in results))
    whole.update(index for index, size in sizes.items() if not size and _base(index) in rule.across)
    free = dict.fromkeys(index for term in terms for dim in term for index in dim if index not in whole)
    across = [index for index in free if _base(index) in rule.across]
    return Binding(attrs.evolve(rule, across=across), tuple(terms[: len(inputs)]), tuple(results), sizes, tuple(free))


def _present(terms: tuple[Term, ...], tensors: Sequence[object], optional: Sequence[object]) -> tuple[Term, ...]:
    """The terms of the tensors that are there. A rule may also have terms for those that are None."""
    if len(terms) == len(tensors):
        return terms
    if len(terms) != len(optional):
        raise ShardingError(f"the signature has {len(terms)} terms on a side that has {len(tensors)} tensors")
    return tuple(term for term, operand in zip(terms, optional, strict=True) if operand is not None)


def _expand(term: Term, shape: Shape | None, span: int, strict: bool, place: int) -> Dims:
    if term is None:
        return ((),) * len(shape or ())
    dims = list(term)
    if ELLIPSIS in dims:
        count = span if shape is None else max(len(shape) - len(dims) + 1, 0)
        at = dims.index(ELLIPSIS)
        dims[at : at + 1] = [(f"...{i}",) for i in reversed(range(count))]
    if shape is None:
        return tuple(dims)
    if len(dims) < len(shape) or (strict and len(dims) > len(shape)):
        raise _misfit(place, shape, f'its term has {len(dims)} dimensions. "..." stands for any number')
    return tuple(dims[len(dims) - len(shape) :])


def _sizes(sizes: dict[str, int], terms: list[Dims], shapes: list[Shape | None]) -> dict[str, int]:
    known = [pair for term, shape in zip(terms, shapes, strict=True) for pair in zip(term, shape or (), strict=False)]
    known.sort(key=lambda pair: (len(pair[0]) > 1, pair[1] == 1))  # a 1 may only be a broadcast
    for dim, size in known * 2:
        unknown = [index for index in dim if index not in sizes]
        rest = math.prod(sizes.get(index, 1) for index in dim)
        if len(unknown) == 1 and rest and size % rest == 0:
            sizes[unknown[0]] = size // rest
    return sizes


def _indices(*terms: Dims) -> frozenset[str]:
    return frozenset(index for term in terms for dim in term for index in dim)


def _base(index: str) -> str:
    return "..." if index.startswith("...") else index


def _misfit(place: int, shape: Shape | None, why: str) -> ShardingError:
    return ShardingError(f"tensor {place} of the signature has shape {shape}, but {why}")


def recover_broadcast(spec: Spec | str, logical_shape: Sequence[int], physical_shape: Sequence[int]) -> Spec:
    """The spec of an operand of `physical_shape` whose broadcast to `logical_shape` has `spec`.

    A dimension that the operand lacks, or stretches from size 1, is not split.
    """
    spec, logical, physical = Spec.parse(spec), tuple(logical_shape), tuple(physical_shape)
    fill = len(logical) - len(spec.dims) + 1
    entries = [e for entry in spec.dims for e in ([_WHOLE] * fill if isinstance(entry, EllipsisType) else [entry])]
    if len(entries) != len(logical):
        raise ShardingError(f'spec "{spec}" does not have one entry for each dimension of shape {logical}')
    lacking = len(logical) - len(physical)
    if lacking < 0 or any(own not in (1, size) for own, size in zip(physical, logical[lacking:], strict=True)):
        raise ShardingError(
            f"shape {physical} does not broadcast to {logical}: from the right, each size must match or be 1"
        )
    rows = zip(entries[lacking:], physical, logical[lacking:], strict=True)
    return Spec(tuple(entry if own == size else _WHOLE for entry, own, size in rows), spec.pending, spec.reduction)
