"""A gradient is made in the layout of its value.

Most backward ops have an operand that tells them that layout. Those that make new dimensions do not: the
backward of a mean, or of a lookup in a table. So a reduction or a lookup leaves a note of its
operand's meta in autograd's graph, and such a backward op reads the notes of the nodes that it feeds.

Under `torch.func.grad` the graph is on wrappers, which an op never sees. There a note is kept with the number that
autograd would give its next node. When the function returns, it goes to the latest node before that: the op's own.
"""

from __future__ import annotations

import bisect
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from shardlang import _torch
from shardlang.rules.call import Call
from shardlang.rules.traits import Phase
from shardlang.tensor import observers
from shardlang.tensor.local_shards import TensorMeta

METAS = "shardlang.meta"
_OPERANDS = "operands"  # in the place of an output's number, for notes on what a node's own op read


def note(tensor: torch.Tensor, key: Hashable, value: Any) -> None:
    for differentiation in observers.differentiations():
        if differentiation.thread == threading.get_ident():  # each thread numbers its own nodes
            differentiation.notes.append((_torch.next_node_number(), key, value))
    # Autograd refuses to renew the node of some views whose base was written to. Then the op has no gradient.
    with contextlib.suppress(RuntimeError):
        if tensor.requires_grad and torch.is_grad_enabled() and (node := _torch.node_inside_op(tensor)) is not None:
            node.metadata[key, tensor.output_nr] = value


def attach(differentiation: observers.Differentiation, results: Iterable[Any]) -> None:
    """Put the notes that were kept for a function under `torch.func` in the graph that leads to its `results`."""
    if not differentiation.notes:
        return
    nodes = sorted(_graph_of(results), key=_torch.node_number)
    numbers = list(map(_torch.node_number, nodes))
    for next_number, key, value in differentiation.notes:
        if earlier := bisect.bisect_left(numbers, next_number):
            nodes[earlier - 1].metadata.setdefault((key, _OPERANDS), []).append(value)


def _graph_of(results: Iterable[Any]) -> set[Any]:
    waiting, found = [getattr(result, "grad_fn", None) for result in results], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def noted(key: Hashable, of_leaf: Callable[[torch.Tensor], Any]) -> list[Any]:
    """The notes on the tensors whose gradients the running backward node makes. A leaf has none but itself."""
    running = _torch.backward_node()
    if running is None:
        return []
    found = list(running.metadata.get((key, _OPERANDS), ()))
    for node, number in running.next_functions:
        if hasattr(node, "variable"):
            found.append(of_leaf(_torch.unwrapped(node.variable)[0]))
        elif node is not None:
            found.append(node.metadata.get((key, number)))
    return [value for value in found if value is not None]


def value_meta(call: Call) -> TensorMeta | None:
    """If `call` makes the gradient of a split tensor, that tensor's meta, in the gradient's dtype."""
    if evaluator := observers.evaluator():
        metas = evaluator.differentiated
    else:
        metas = noted(METAS, _meta) if observers.phase() is Phase.BACKWARD else ()
    result, mesh = call.results[0], call.operands[0].layout.mesh
    for meta in metas:
        if meta.shape == result.shape and meta.layout.mesh == mesh and (meta.layout.split_axes or meta.traits.role):
            return meta.with_layout(meta.layout.reduced().with_dtype(result.dtype))
    return None


def _meta(leaf: torch.Tensor) -> TensorMeta | None:
    local = getattr(leaf, "_local", None)
    return local and local.meta
