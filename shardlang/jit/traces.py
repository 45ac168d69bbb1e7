"""A traced function: one fx graph of its forward and backward pass, and what can be asked of a node.

The graph is in terms of whole tensors, and keeps views and writes as they are. Each node's `meta` has
`like`, `results` (the nodes of its tensors), `scope`, `backward`, `phase` and `keys`
(the random keys that it drew). A backward op has `differentiates`: the nodes that its forward op read.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import attrs
import torch
from torch import fx

from shardlang.core.layout import Layout
from shardlang.jit.captures import Captures
from shardlang.rules.schemas import functional_twin, is_view, out_names, written_leaves


@attrs.define(eq=False)
class Trace:
    graph: fx.Graph
    inputs: list[fx.Node]  # for the distinct tensors among: the arguments, the captures, and `fixed`
    captures: Captures
    fixed: list[torch.Tensor]  # tensors that the function reached by some other way
    outputs: list[fx.Node]
    skeleton: Hashable  # of what it returns, and then of the values that it assigns
    places: list[int]  # for each tensor in the skeleton, its place among the inputs and then the outputs
    assigned: list[tuple[Any, Any]]
    tangents: dict[int, fx.Node]  # by output
    grads: dict[int, fx.Node]  # by input
    feeds: dict[int, set[int]]  # by input, the outputs whose gradients can reach it
    pinned: dict[int, Layout] = attrs.Factory(dict)  # the layouts that some outputs must be given

    def nodes(self, backward: bool) -> list[fx.Node]:
        return [n for n in self.graph.nodes if n.op == "call_function" and n.meta["backward"] == backward]


def operands_of(node: fx.Node) -> list[fx.Node]:
    """Its tensor operands, in order, with repeats."""
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def other_arguments(node: fx.Node) -> str:
    """A text that is equal for two calls of an op if all but their tensors are."""
    return repr(fx.node.map_arg((node.args, node.kwargs), lambda _: "tensor"))


def filled(arguments: Any, value: Callable[[fx.Node], Any]) -> Any:
    """A node's arguments, in ordinary lists and dicts, with the `value` of each node among them."""
    if isinstance(arguments, fx.Node):
        return value(arguments)
    if isinstance(arguments, dict):
        return {key: filled(item, value) for key, item in arguments.items()}
    if isinstance(arguments, list) or type(arguments) is tuple:
        return (list if isinstance(arguments, list) else tuple)([filled(item, value) for item in arguments])
    return arguments


def aliasing(node: fx.Node) -> fx.Node | None:
    """The call that made this value, if that is a view of its first operand or a write to it."""
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    op: Any = call.target
    return call if is_view(op) or (functional_twin(op) and not out_names(op)) else None


def base(node: fx.Node) -> fx.Node:
    """The node that made the memory of this one's value."""
    while call := aliasing(node):
        node = call.all_input_nodes[0]
    return node


def written(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The bases that these nodes write to."""
    return {
        base(target)
        for node in nodes
        for target in written_leaves(node.target, node.args, node.kwargs)
        if target is not None
    }
