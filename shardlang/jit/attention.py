"""Tracing attention without its mask, where the mask provably is the causal one or hides nothing.

A library that looks at data to find this out cannot do so under a trace, and passes the whole mask. The call is
rewritten above autograd, so that PyTorch chooses the kernel and what to save as it would for `is_causal=True`.
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import pairwise
from typing import Any

import torch
from torch import fx
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from shardlang import _torch
from shardlang.jit import patterns
from shardlang.jit.constants import Constants
from shardlang.spmd.sharded_op import OVERRIDES

aten = torch.ops.aten
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# How `repeat_interleave` and its hand-written forms repeat heads, from the last op back to the first.
_REPEAT = (
    (aten.view.default, aten._unsafe_view.default),
    (aten.clone.default,),
    (aten.expand.default,),
    (aten.unsqueeze.default,),
)


class DropMasks(TorchFunctionMode):
    """`traced` is the tracer's table: by a tensor's id, the tensor and its latest node."""

    def __init__(self, graph: fx.Graph, traced: dict[int, tuple[torch.Tensor, fx.Node]]) -> None:
        super().__init__()
        self.dropped = False  # whether it has rewritten any call
        self._graph, self._traced, self._constants = graph, traced, Constants(graph)
        self._bypassed: list[fx.Node] = []

    def __torch_function__(self, fn: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if fn is not scaled_dot_product_attention or fn in OVERRIDES:
            return fn(*args, **kwargs)
        named = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        is_causal = self._causality(named)
        if is_causal is None:
            return fn(*args, **kwargs)
        self.dropped = True
        named.update(self._grouped(named), attn_mask=None, is_causal=is_causal)
        return fn(**named)

    def erase_repeats(self, kept: Collection[fx.Node]) -> None:
        """Take the repeated keys and values that nothing reads out of the finished graph."""
        for node in dict.fromkeys(self._bypassed):
            if not node.users and node not in kept:
                self._graph.erase_node(node)

    def _causality(self, named: dict[str, Any]) -> bool | None:
        """True if the mask is the causal one, False if it hides nothing, and None if it must stay."""
        mask, query, key = named.get("attn_mask"), named["query"], named["key"]
        if id(mask) not in self._traced or named.get("is_causal") or not _is_valid(mask, query, key):
            return None
        found = self._constants.value(self._traced[id(mask)][1])
        if found is None:
            return None
        with _torch.without_modes():
            visible = found.values
            if visible.dtype != torch.bool:
                visible = found.values == 0
                if not (visible | found.values.isneginf()).all():
                    return None
            if visible.all():
                return False
            causal = patterns.lower_triangle(query.shape[-2], key.shape[-2])
            same = found.steps == causal.steps_in(found.shape) and torch.equal(visible, causal.values)
        return True if same else None

    def _grouped(self, named: dict[str, Any]) -> dict[str, Any]:
        """The arguments that leave repeating the heads of the keys and values to the kernel, if it can do that."""
        query, key, value = named["query"], named["key"], named["value"]
        if query.ndim != 4 or key.shape != value.shape or key.shape[:2] != query.shape[:2] or not _fuses_groups(query):
            return {}
        keys, values = self._repeat_chain(key), self._repeat_chain(value)
        if not keys or not values or keys[-1][0].shape != values[-1][0].shape:
            return {}
        self._bypassed += [node for chain in (keys, values) for _, node in chain[:-1]]
        return {"key": keys[-1][0], "value": values[-1][0], "enable_gqa": True}

    def _repeat_chain(self, repeated: torch.Tensor) -> list[tuple[torch.Tensor, fx.Node]]:
        """If `repeated` has each head of another tensor several times in a row: the tensors back to that one."""
        if id(repeated) not in self._traced:
            return []
        nodes = [self._traced[id(repeated)][1]]
        for ops in _REPEAT:
            if nodes[-1].target not in ops:
                return []
            nodes.append(nodes[-1].all_input_nodes[0])
        _, copy, _, unsqueezed, source = nodes
        batch, heads, *rest = repeated.shape
        groups = source.meta["like"].shape[1:2]
        shapes = [tuple(node.meta["like"].shape) for node in (source, unsqueezed, copy)]
        if not groups or not groups[0]:
            return []
        if shapes != [(batch, *groups, *copies, *rest) for copies in ((), (1,), (heads // groups[0],))]:
            return []
        if not (self._constants.is_unchanged(copy) and self._constants.is_unchanged(source, since=copy)):
            return []
        chain = [self._tensor_of(node) for node in nodes]
        if any(tensor is None for tensor in chain) or not _passes_gradients_on(chain):
            return []
        return list(zip(chain, nodes, strict=True))

    def _tensor_of(self, node: fx.Node) -> Any:
        return next((tensor for tensor, own in reversed(self._traced.values()) if own is node), None)


def _is_valid(mask: Any, query: torch.Tensor, key: torch.Tensor) -> bool:
    """Whether PyTorch takes this mask, and wants no gradient for it. Any other call is left to raise its error."""
    if mask.requires_grad or mask.device != query.device or min(mask.ndim, query.ndim, key.ndim) < 2:
        return False
    scores = (*query.shape[:-1], key.shape[-2])
    if mask.ndim > len(scores) or 0 in scores:
        return False
    cast = mask.is_floating_point() and mask.dtype != torch.float64 and torch.is_autocast_enabled(mask.device.type)
    fits = all(own in (1, size) for own, size in zip(reversed(mask.shape), reversed(scores), strict=False))
    return fits and (cast or mask.dtype in (torch.bool, torch.float32, query.dtype))


def _fuses_groups(query: torch.Tensor) -> bool:
    """On a GPU, only the 16-bit kernels take groups. Any other call with groups would make all the scores."""
    kind, backends = query.device.type, torch.backends.cuda
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    return kind == "cpu" or (dtype.itemsize == 2 and query.shape[-1] <= 256 and backends.flash_sdp_enabled())


def _passes_gradients_on(chain: list[torch.Tensor]) -> bool:
    """Whether autograd sees these tensors, each made from the next, as just that: no hook, cut or custom function."""
    if not chain[0].requires_grad:
        return not (chain[-1].requires_grad and torch.is_grad_enabled())
    for tensor, source in pairwise(chain):
        made_by: Any = tensor.grad_fn
        if made_by is None or isinstance(made_by, torch.autograd.function.BackwardCFunction):
            return False
        if _torch.count_hooks(tensor) or made_by.next_functions[0][0] is None:
            return False
        if not source.is_leaf and made_by.next_functions[0][0] is not source.grad_fn:
            return False
    return True
