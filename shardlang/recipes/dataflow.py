"""A forward pass on the meta device, as a graph in which the op table says how each result's dimensions came about.

Only the graph's shape matters here, and no value can depend on it. So where the model asks about its data, as in
`if mask.all()` or when it routes tokens, it gets a made-up answer, where `jit`'s tracer would have to stop.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.rules.binding import Binding, Dims
from shardlang.rules.call import Call, Operand, Result, leaves_of, substitute
from shardlang.rules.schemas import is_view, written_leaves
from shardlang.rules.table import TABLE
from shardlang.tensor.decide import binding_of

aten = torch.ops.aten
META = torch.device("meta")


@attrs.define(eq=False)
class Node:
    """One tensor."""

    shape: tuple[int, ...]
    parameter: str | None = None  # its name, if it is one
    has_weights: bool = False  # whether it depends on a parameter
    has_inputs: bool = False
    is_block_input: bool = False
    links: list[Link] = attrs.Factory(list)  # what made it, and what was written to it
    base: tuple[Node, Link] | None = None  # for a view, the tensor that it shows, and the way from there to here


class Link(NamedTuple):
    """An op, seen from one of its tensors: the indices of its dimensions, and the tensors that it got them from."""

    binding: Binding | None  # None if the op has no rule
    dims: Dims
    sources: tuple[tuple[Node, Dims], ...]


class Product(NamedTuple):
    """A product of an activation with a weight, and the dimension of each that it sums over."""

    activation: tuple[Node, int]
    weight: tuple[Node, int]
    outputs: int  # the size of the weight's other dimensions


class Dataflow(_torch.TorchDispatchMode):
    """Records the ops that run under it."""

    def __init__(self) -> None:
        super().__init__()
        self.products: list[Product] = []
        self.used: set[str] = set()  # the parameters that some op has read
        self.answer = 0  # the value of any tensor that is read on the host
        self._nodes: dict[int, tuple[torch.Tensor, Node]] = {}
        self._calls: dict[tuple[Any, str], tuple[Any, Binding | None]] = {}  # layers repeat the same few calls
        self._mesh = Mesh(1)

    def node(self, tensor: torch.Tensor) -> Node:
        if id(tensor) not in self._nodes:
            self._nodes[id(tensor)] = tensor, Node(tuple(tensor.shape))
        return self._nodes[id(tensor)][1]

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = leaves_of((args, kwargs), torch.Tensor)
        if not any(operand.is_meta for operand in operands):
            return op(*args, **kwargs)
        if (made_up := self._made_up(op, args, kwargs)) is not NotImplemented:
            return made_up
        described, binding = self._describe(op, args, kwargs)
        written = written_leaves(op, args, kwargs)
        if is_view(op) or torch.Tag.inplace_view in op.tags or described is NotImplemented:
            returned = op(*args, **kwargs)
        elif written and written[0] is args[0]:
            returned = args[0]
        else:
            returned = substitute(described, Result, _empty)
        self._record(op, binding, list(map(self.node, operands)), leaves_of(returned, torch.Tensor))
        return returned

    def _made_up(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of an op that needs its operand's values."""
        x = args[0]
        if op in (aten._local_scalar_dense.default, aten.equal.default):
            is_bool = x.dtype == torch.bool or op is aten.equal.default
            return bool(self.answer) if is_bool else float(self.answer) if x.is_floating_point() else self.answer
        if op is aten.nonzero.default:
            return torch.empty((1, x.ndim), dtype=torch.long, device=META)
        if op is aten._to_copy.default and (kwargs.get("device") or META) != META:
            return torch.full(x.shape, self.answer, dtype=kwargs.get("dtype") or x.dtype, device="cpu")
        return NotImplemented

    def _describe(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Binding | None]:
        key = op, repr(substitute((args, kwargs), torch.Tensor, lambda x: (*x.shape, x.stride(), x.dtype)))
        if key not in self._calls:
            args, kwargs = substitute((args, kwargs), torch.Tensor, self._operand)
            # A copy has no rule of its own, and lines up its operands as a sum does.
            call = Call(aten.add_.Tensor, args[:2], {}) if op is aten.copy_.default else Call(op, args, kwargs)
            self._calls[key] = call.returned, binding_of(call)
        return self._calls[key]

    def _operand(self, tensor: torch.Tensor) -> Operand:
        return Operand(Layout.whole(tensor.shape, self._mesh, tensor.dtype), tensor.stride(), META)

    def _record(self, op: Any, binding: Binding | None, operands: list[Node], returned: list[torch.Tensor]) -> None:
        self.used.update(operand.parameter for operand in operands if operand.parameter)
        if binding is not None and binding.rule.reduction is None:  # it reads only shapes, as `zeros_like` does
            return
        sources = tuple(zip(operands, binding.inputs, strict=True)) if binding else ()
        has_weights, has_inputs = any(x.has_weights for x in operands), any(x.has_inputs for x in operands)
        for place, tensor in enumerate(returned):
            node, dims = self.node(tensor), binding.outputs[place] if binding else ()
            node.links.append(Link(binding, dims, sources))
            if is_view(op) and binding and node is not operands[0]:
                node.base = operands[0], Link(binding, binding.inputs[0], ((node, dims),))
            _depends(node, has_weights, has_inputs, is_written=node in operands and not is_view(op))
        if binding and TABLE.lookup(op).is_product:
            self._note_product(binding, sources)

    def _note_product(self, binding: Binding, sources: tuple[tuple[Node, Dims], ...]) -> None:
        for index in binding.missing[0]:
            sides = [(node, d) for node, dims in sources for d, dim in enumerate(dims) if dim[-1:] == (index,)]
            weights = [side for side in sides if side[0].has_weights and not side[0].has_inputs]
            activations = [side for side in sides if side[0].has_inputs]
            if len(weights) == len(activations) == 1 and index in binding.free:
                (weight, dim), shape = weights[0], weights[0][0].shape
                self.products.append(Product(activations[0], (weight, dim), max(shape[:dim] + shape[dim + 1 :] or [1])))


def _depends(node: Node, has_weights: bool, has_inputs: bool, is_written: bool) -> None:
    """Note what a tensor now depends on. What is written to a view also reaches its base."""
    node.has_weights |= has_weights
    node.has_inputs |= has_inputs
    if is_written and node.base:
        base, link = node.base
        base.links.append(link)
        _depends(base, has_weights, has_inputs, is_written)


def _empty(like: Result) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride, dtype=like.dtype, device=META)
