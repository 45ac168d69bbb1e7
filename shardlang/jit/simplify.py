"""Rewrites of a traced graph that hold under any specs."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from shardlang import _torch
from shardlang.jit.traces import Trace, base, operands_of, other_arguments, written
from shardlang.rules.schemas import is_view, written_names
from shardlang.tensor.local_shards import TensorMeta

aten = torch.ops.aten
_SHAPE_ONLY = ("_like", "new_")


def simplify(trace: Trace) -> None:
    """Drop the views that change nothing. Make equal views and casts one, so that their moves can be shared, and
    equal tensors that no activation goes into, such as the mask that each layer makes."""
    if any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in trace.graph.nodes):
        return
    seen: dict[Any, fx.Node] = {}
    replaced: dict[fx.Node, fx.Node] = {}
    changing = {base(node) for node in (*trace.outputs, *trace.grads.values())} | written(trace.graph.nodes)
    for node in [node for node in trace.graph.nodes if node.op == "call_function" and "like" in node.meta]:
        repeatable = node.target is aten._to_copy.default or _is_pure_and_not_an_activation(node)
        if is_view(node.target) or (repeatable and changing.isdisjoint(map(base, [node, *node.all_input_nodes]))):
            key = (node.target, *operands_of(node), other_arguments(node), node.meta["backward"])
            same = _original(node) or seen.setdefault(key, node)
            if same is not node:
                replaced[node] = same
                node.replace_all_uses_with(same)
                trace.graph.erase_node(node)
    for node in trace.nodes(backward=True):
        node.meta["differentiates"] = [replaced.get(read, read) for read in node.meta.get("differentiates", ())]
    trace.outputs = [replaced.get(node, node) for node in trace.outputs]
    trace.grads = {i: replaced.get(node, node) for i, node in trace.grads.items()}
    kept = {*trace.outputs, *trace.grads.values()}
    for node in reversed(trace.graph.nodes):
        if (is_view(node.target) or node.target is operator.getitem) and not node.users and node not in kept:
            trace.graph.erase_node(node)


def _is_pure_and_not_an_activation(node: fx.Node) -> bool:
    op: Any = node.target
    if not isinstance(op, _torch.OpOverload) or op is aten.lift_fresh_copy.default:
        return False
    sources = [source.meta.get("like") for source in node.all_input_nodes]
    if any(
        isinstance(like, TensorMeta) and (like.dtype.is_floating_point or like.dtype.is_complex) for like in sources
    ):
        return False
    return op.namespace == "aten" and not written_names(op) and torch.Tag.nondeterministic_seeded not in op.tags


def _original(node: fx.Node) -> fx.Node | None:
    source: Any = node.args[0] if node.args else None
    if node.target in (aten.detach.default, aten.alias.default):
        return source
    if node.target is aten.t.default and source.target is aten.t.default:
        return source.args[0]
    reshapes = node.target in (aten.view.default, aten._unsafe_view.default, aten.expand.default)
    return source if reshapes and node.meta["like"].shape == source.meta["like"].shape else None


def zeros(trace: Trace, absent: Collection[int]) -> set[fx.Node]:
    """The backward nodes that are zero because the outputs `absent` got no gradient: it is linear in those."""
    targets = written(trace.nodes(backward=True))
    zero = {node for i, node in trace.tangents.items() if i in absent}
    live = set(trace.tangents.values()) - zero
    for node in trace.nodes(backward=True):
        sources = node.all_input_nodes
        if not live.isdisjoint(sources) or base(node) in targets:
            live.add(node)
        elif not zero.isdisjoint(sources) and not any(mark in str(node.target) for mark in _SHAPE_ONLY):
            zero.add(node)
    return zero


def kept_term(node: fx.Node, zero: Collection[fx.Node]) -> fx.Node | None:
    """For a sum of which one term is zero, the other term, if that can stand for it."""
    terms = (
        [term for term in node.all_input_nodes if term not in zero] if zero and node.target is aten.add.Tensor else []
    )
    if (
        len(terms) != 1
        or len(node.all_input_nodes) != 2
        or node.kwargs
        or any(written_names(u.target) for u in node.users)
    ):
        return None
    a, b = terms[0].meta["like"], node.meta["like"]
    return terms[0] if (type(a), a.shape, a.stride, a.dtype) == (type(b), b.shape, b.stride, b.dtype) else None
