"""Which part of each weight tensor parallelism can split, found by following dimensions through the graph.

Megatron's layout pairs layers: some make a wide activation, all that follows works on its parts by themselves, and a
last layer sums over it. So each product with a weight is tried as such a last layer, the latest first. The dimension
that it sums over is followed back through the ops' rules, until every path ends at a weight.

A reshape may show that only the leading factor of that dimension can be split: heads, and then groups of heads. The
search starts again with that factor. It fails at an op that needs the factor whole, and at a block's input, since the
residual stream is not split.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardlang.recipes.dataflow import Link, Node, Product

NARROW = 8  # a pair of layers that is this many times narrower than its ends is not worth two all-reduces


class Width(NamedTuple):
    """A factor of a tensor's dimension `dim`, which has `outer * size * inner` elements."""

    dim: int
    outer: int
    size: int

    def inner(self, shape: Sequence[int]) -> int:
        return shape[self.dim] // (self.outer * self.size)


class _Narrower(Exception):
    """Only the leading factor of this size can be split."""

    def __init__(self, size: int) -> None:
        self.size = size


class _Blocked(Exception):
    """The dimension cannot be split."""


def find_widths(products: Sequence[Product], given: Mapping[str, Width]) -> dict[str, Width]:
    """The factor to split in each parameter that has one, besides those that are `given`."""
    widths, by_weight = dict(given), {product.weight[0]: product for product in products}
    needed_whole: set[Node] = set()  # the inputs of the layers whose outputs are split
    for product in reversed(products):
        (activation, dim), (weight, weight_dim) = product.activation, product.weight
        summed = activation.shape[dim]
        if NARROW * summed <= product.outputs or not activation.has_weights:
            continue
        try:
            reached = _follow(activation, dim, summed, widths)
            last = _parameters(_reach(weight, Width(weight_dim, 1, reached[activation].size), {}))
        except (_Blocked, _Narrower):
            continue
        first = _parameters(reached)
        is_new = not first.keys() <= widths.keys()
        is_free = all(widths.get(name, width) == width for name, width in last.items())
        if not any(map(is_in_block, last)) or not _make_a_wide_activation(reached, summed):
            continue
        if is_new and all(_root(node) is _root(activation) for node in reached if node.has_inputs):
            continue  # one layer feeds the next directly, so each belongs to another pair
        if is_new and is_free and needed_whole.isdisjoint(reached):
            widths |= first | last
            needed_whole |= {_root(by_weight[node].activation[0]) for node in reached if node in by_weight}
        elif not is_new and (is_free or product.outputs < summed):  # a further reader of what is split already
            widths |= last
    return widths


def _make_a_wide_activation(reached: Mapping[Node, Width], size: int) -> bool:
    """Whether the weights that were reached give all `size` features, and those are not few beside their inputs."""
    matrices = [(node.shape, width.dim) for node, width in reached.items() if node.parameter and len(node.shape) > 1]
    sizes = [(shape[dim], max(shape[:dim] + shape[dim + 1 :])) for shape, dim in matrices]  # outputs and inputs
    return sum(outputs for outputs, _ in sizes) >= size and NARROW * size > max(sizes)[1]


def _parameters(reached: Mapping[Node, Width]) -> dict[str, Width]:
    return {node.parameter: width for node, width in reached.items() if node.parameter}


def _root(node: Node) -> Node:
    return _root(node.base[0]) if node.base else node


def is_in_block(name: str) -> bool:
    """Whether a module or a parameter is inside one of a list of layers."""
    return any(part.isdigit() for part in name.split("."))


def _follow(start: Node, dim: int, size: int, taken: Mapping[str, Width]) -> dict[Node, Width]:
    """All the tensors that share the largest leading factor, at most `size`, of a dimension of `start`."""
    while size > 1:
        try:
            return _reach(start, Width(dim, 1, size), taken)
        except _Narrower as narrower:
            size = narrower.size
    raise _Blocked


def _reach(
    start: Node, first: Width, taken: Mapping[str, Width], passed_over: frozenset[tuple[Node, Width]] = frozenset()
) -> dict[Node, Width]:
    """Two parts of a fused projection may each suit another factor of it. The longer part's is then `passed_over`."""
    reached: dict[Node, Width] = {}
    uneven: list[tuple[Node, int, int]] = []
    waiting = [(start, first)]
    while waiting:
        node, width = waiting.pop()
        if not node.has_weights or reached.get(node) == width:
            continue
        if (other := reached.get(node)) and other.dim == width.dim and other.outer != width.outer:
            longer = node, min(other, width, key=lambda factor: factor.outer)
            if longer not in passed_over:
                return _reach(start, first, taken, passed_over | {longer})
        if node.is_block_input or node in reached or node.shape[width.dim] % (width.outer * width.size):
            raise _Blocked
        _check_agrees(width, taken.get(node.parameter or ""))
        reached[node] = width
        for link in node.links:
            for source, own in _sources(link, node, width):
                if own is None or ((source, own) in passed_over and _can_exchange(link)):
                    uneven.append((source, width.dim, width.inner(node.shape)))
                else:
                    waiting.append((source, own))
    # No spec suits all the parts of a fused projection whose parts differ in size, as queries and fewer keys do. If no
    # other part has given it a factor, it is cut between heads. A slice then exchanges the heads that change rank.
    for node, dim, inner in uneven:
        if node.has_weights and node not in reached:
            reached = _follow(node, dim, node.shape[dim] // math.gcd(node.shape[dim], inner), taken) | reached
    return reached


def _check_agrees(width: Width, taken: Width | None) -> None:
    if taken is None or taken == width:
        return
    if (taken.dim, taken.outer) == (width.dim, width.outer) and width.size % taken.size == 0:
        raise _Narrower(taken.size)
    raise _Blocked


def _sources(link: Link, result: Node, width: Width) -> Iterator[tuple[Node, Width | None]]:
    """The same factor in each tensor that the op read, but those that are broadcast along it.

    It is None in a tensor that is sliced or joined at places that do not suit the factor.
    """
    if link.binding is None:
        raise _Blocked
    sizes, can_exchange = link.binding.sizes, _can_exchange(link)
    index, outer = _index_at(link.dims[width.dim], sizes, width.outer)
    if index is None or index not in link.binding.free or index in link.binding.rule.stretched:
        if not can_exchange:
            raise _Blocked
        yield from ((node, None) for node, _ in link.sources if len(node.shape) == len(result.shape))
        return
    if (shared := math.gcd(width.size, sizes[index] // outer)) != width.size:
        raise _Narrower(shared)
    for node, dims in link.sources:
        for dim, indices in enumerate(dims):
            if index in indices:
                before = math.prod(sizes[other] for other in indices[: indices.index(index)])
                is_longer_part = can_exchange and before > 1 and node.shape[dim] < result.shape[width.dim]
                yield node, None if is_longer_part else Width(dim, before * outer, width.size)


def _can_exchange(link: Link) -> bool:
    """Whether the op takes parts from other ranks where a factor does not suit it, as a slice does."""
    return link.binding is not None and link.binding.rule.instead is not None


def _index_at(indices: Sequence[str], sizes: Mapping[str, int], outer: int) -> tuple[str | None, int]:
    """The index in which a factor starts that has `outer` elements before it; and how many of those are the index's."""
    for index in indices:
        if outer < sizes[index] and sizes[index] % outer == 0:
            return index, outer
        if outer % sizes[index]:
            break
        outer //= sizes[index]
    return None, outer
