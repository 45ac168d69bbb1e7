"""A gradient is made in the layout of its value.

Most backward ops have an operand that tells them that layout. Those that make new dimensions do not: the
backward of a mean, or of a lookup in a table. So a reduction or a lookup leaves a note of its
operand's form in autograd's graph, and such a backward op reads the notes of the nodes that it feeds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from shardlang import _torch
from shardlang.rules.call import Call
from shardlang.rules.traits import Phase
from shardlang.tensor import watch
from shardlang.tensor.held import Form

FORMS = "shardlang.form"


def note(tensor: torch.Tensor, key: Hashable, value: Any) -> None:
    if tensor.requires_grad and torch.is_grad_enabled() and (node := tensor.grad_fn) is not None:
        node.metadata[key, tensor.output_nr] = value  # type: ignore[index]


def noted(key: Hashable, of_leaf: Callable[[torch.Tensor], Any]) -> list[Any]:
    """The notes on the tensors whose gradients the running backward node makes. A leaf has none but itself."""
    found = []
    for node, number in getattr(_torch.backward_node(), "next_functions", ()):
        if node is not None:
            found.append(of_leaf(node.variable) if hasattr(node, "variable") else node.metadata.get((key, number)))
    return [value for value in found if value is not None]


def value_form(call: Call) -> Form | None:
    """If `call` makes the gradient of a split tensor, that tensor's form, in the gradient's dtype."""
    if replayer := watch.replayer():
        forms = replayer.differentiated
    else:
        forms = noted(FORMS, _form) if watch.phase() is Phase.BACKWARD else ()
    result, mesh = call.results[0], call.operands[0].layout.mesh
    for form in forms:
        if form.shape == result.shape and form.layout.mesh == mesh and (form.layout.split_axes or form.traits.role):
            return form.with_layout(form.layout.reduced().with_dtype(result.dtype))
    return None


def _form(leaf: torch.Tensor) -> Form | None:
    held = getattr(leaf, "_held", None)
    return held and held.form
