"""The tensors of a trace whose values follow from shapes alone, worked out as patterns while the trace grows."""

from __future__ import annotations

import bisect
import collections
import contextlib
from typing import Any

import torch
from torch import fx

from shardlang import _torch
from shardlang.jit import patterns
from shardlang.jit.patterns import IrregularError, Pattern
from shardlang.jit.traces import base, filled, written
from shardlang.rules.schemas import functional_twin, out_names, overloads

# Uninitialised memory may hold anything, and so it may hold zeros.
_ZEROS = set(overloads("zeros.default zeros_like.default new_zeros.default empty.memory_format empty_like.default"))
_ONES = set(overloads("ones.default ones_like.default new_ones.default"))
_FULL = set(overloads("full.default full_like.default new_full.default scalar_tensor.default"))


def fill_value(node: fx.Node) -> Any:
    """The number that a factory fills its result with; None for any other op."""
    if node.target in _FULL:
        return node.args[-1]
    return 0 if node.target in _ZEROS else 1 if node.target in _ONES else None


class Constants:
    """A node stands for a tensor as its op left it. After a write to its memory, through any view, it is unknown."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._places: dict[fx.Node, int] = {}
        self._writes: dict[fx.Node, list[int]] = collections.defaultdict(list)  # by base, the places of its writes
        self._known: dict[fx.Node, Pattern | None] = {}

    def value(self, node: fx.Node) -> Pattern | None:
        """What the node's tensor holds now, if that is known."""
        if not self.is_unchanged(node):
            return None
        waiting = [node]
        while waiting:
            missing = [source for source in _sources(waiting[-1]) if source not in self._known]
            if missing:
                waiting += missing
            elif (ready := waiting.pop()) not in self._known:
                self._known[ready] = self._evaluate(ready)
        return self._known[node]

    def is_unchanged(self, node: fx.Node, since: fx.Node | None = None, until: fx.Node | None = None) -> bool:
        """Whether nothing wrote to the node's memory between two nodes: by default, from itself to the latest."""
        self._catch_up()
        places = self._writes[base(node)]
        end = len(self._places) if until is None else self._places[until]
        return bisect.bisect_right(places, self._places[since or node]) == bisect.bisect_left(places, end)

    def _catch_up(self) -> None:
        new = []
        for node in reversed(self._graph.nodes):
            if node in self._places:
                break
            new.append(node)
        for node in reversed(new):
            self._places[node] = place = len(self._places)
            targets = written([node])
            if torch.Tag.inplace_view in getattr(node.target, "tags", ()):  # `set_` makes its operands share memory
                targets |= set(map(base, node.all_input_nodes))
            for target in targets:
                self._writes[target].append(place)

    def _evaluate(self, node: fx.Node) -> Pattern | None:
        like, op, fill = node.meta.get("like"), _functional(node.target), fill_value(node)
        if like is None or like.dtype.is_complex:
            return None
        with _torch.without_modes(), _torch.without_autocast(), contextlib.suppress(IrregularError):
            if fill is not None:
                return patterns.constant(like.shape, fill, like.dtype)
            if patterns.can_evaluate(op) and all(self._is_known(source, node) for source in _sources(node)):
                args, kwargs = filled((node.args, node.kwargs), self._known.__getitem__)
                return patterns.evaluate(op, args, kwargs, like)
        return None

    def _is_known(self, source: fx.Node, reader: fx.Node) -> bool:
        return self._known[source] is not None and self.is_unchanged(source, until=reader)


def _functional(op: Any) -> Any:
    """An in-place op leaves in its operand what its functional twin returns."""
    twin = functional_twin(op)
    return twin if twin and not out_names(op) and torch.Tag.inplace_view not in op.tags else op


def _sources(node: fx.Node) -> list[fx.Node]:
    """The nodes whose values are needed to work out this one's."""
    return node.all_input_nodes if patterns.can_evaluate(_functional(node.target)) else []
