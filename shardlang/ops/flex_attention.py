"""`flex_attention`: split over the batch and over groups of heads.

PyTorch passes every call through Dynamo, eager ones too, which turns `score_mod` and `mask_mod` into graphs and the
tensors that they capture into operands. `interop/torch_compile.py` then puts this op in the place of PyTorch's.

A rank's kernel counts rows and heads from 0. So their global numbers are two more operands, split as the query is,
and each graph is rewritten to look its `b` and `h` up in those.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import fx

from shardlang import _dynamo, _torch
from shardlang.rules.call import leaves_of, substitute
from shardlang.rules.signature import spell
from shardlang.spmd.sharded_op import ShardedOp, sharded_op

_BATCH, _HEADS = "b", "(groups heads)"
_QUERY, _KEY = [_BATCH, _HEADS, "_", "_"], [_BATCH, "groups", "_", "_"]
_STATISTICS = ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX")  # the options that ask for the second and the third result

Terms = tuple[tuple[str, ...] | None, ...]  # one for each captured value; None for one that is not a tensor


class ShardedFlexAttention:
    """One call of `flex_attention` in a graph. Each rank's kernel is compiled by the graph's `backend`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._kernels: dict[tuple[Terms, Terms], Callable[..., Any]] = {}

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        score_mod: fx.GraphModule,
        block_mask: tuple,
        scale: float,
        options: dict[str, Any],
        score_captures: tuple,
        mask_captures: tuple,
    ) -> tuple[torch.Tensor | None, ...]:
        """As PyTorch's op, but a statistic that `options` does not ask for is None."""
        *blocks, mask_mod = block_mask
        numbers = [torch.arange(size, device=query.device) for size in query.shape[:2]]
        blocks = [_broadcastable(part, numbers) if isinstance(part, torch.Tensor) else part for part in blocks]
        wanted = [True, *(bool(options.get(name)) for name in _STATISTICS)]
        terms = (_captured_terms(score_mod, score_captures, query), _captured_terms(mask_mod, mask_captures, query))
        if terms not in self._kernels:
            mods = (_for_shards(score_mod, terms[0]), _for_shards(mask_mod, terms[1]))
            self._kernels[terms] = _kernel(mods, options, wanted, self._backend)
        kernel, arguments = self._kernels[terms], (query, key, value, numbers, blocks, score_captures, mask_captures)
        outline = substitute(arguments, torch.Tensor, lambda _: ...)  # backward keeps it, so it holds no tensor
        # The output's dimensions lie in memory in the query's order, and a `sharded_op`'s result is contiguous.
        order = [*sorted(range(3), key=query.stride, reverse=True), 3]

        def on_shards(*shards: torch.Tensor) -> Sequence[torch.Tensor]:
            if 0 in shards[0].shape[:2] or isinstance(shards[0], _torch.FakeTensor):  # a kernel needs data
                output, *statistics = _empty_results(shards[0], shards[2], sum(wanted[1:]))
            else:
                given = iter(shards)
                output, *statistics = kernel(*substitute(outline, EllipsisType, lambda _: next(given)), scale)
            return output.permute(order), *statistics

        op = _op(_signature(blocks, terms[0] + terms[1], order, sum(wanted[1:])))
        output, *statistics = leaves_of(op(on_shards, *leaves_of(arguments, torch.Tensor)), torch.Tensor)
        output = output.permute([order.index(dim) for dim in range(4)])
        return output, *(statistics.pop(0) if is_wanted else None for is_wanted in wanted[1:])


def _signature(blocks: list[Any], captured: Terms, order: list[int], statistics: int) -> str:
    inputs: list[Sequence[str]] = [_QUERY, _KEY, _KEY, _BATCH, _HEADS]
    inputs += [[_BATCH, _HEADS, *["_"] * (part.ndim - 2)] for part in leaves_of(blocks, torch.Tensor)]
    inputs += [term for term in captured if term is not None]
    return spell(inputs, [[_QUERY[dim] for dim in order], *[_QUERY[:3]] * statistics])


@functools.cache
def _op(signature: str) -> ShardedOp:
    """All graphs share it: the ranks confer at an op's first call, and one of them may compile again by itself."""

    @sharded_op(signature)
    def flex_attention(on_shards: Callable[..., Any], *shards: torch.Tensor) -> Any:
        return on_shards(*shards)

    return flex_attention


def _kernel(mods: Sequence[fx.GraphModule], options: dict, wanted: list[bool], backend: Any) -> Callable[..., Any]:
    """Attention on one rank's shards. It returns only the `wanted` results, as a fused kernel makes no others."""
    score_mod, mask_mod = (mod.forward for mod in mods)  # which the hooks for all modules do not see
    op = torch.ops.higher_order.flex_attention

    def kernel(
        query: Any, key: Any, value: Any, numbers: Any, blocks: Any, score_captures: Any, mask_captures: Any, scale: Any
    ) -> list[torch.Tensor]:
        score_inputs, mask_inputs = (*score_captures, *numbers), (*mask_captures, *numbers)
        if torch.compiler.is_dynamo_compiling():  # it takes only functions that capture their tensors
            score, mask = (lambda *at: score_mod(*at, *score_inputs)), (lambda *at: mask_mod(*at, *mask_inputs))
            results = op(query, key, value, score, (*blocks, mask), scale, options)
        else:
            results = op(query, key, value, score_mod, (*blocks, mask_mod), scale, options, score_inputs, mask_inputs)
        return [result for result, is_wanted in zip(results, wanted, strict=True) if is_wanted]

    return _dynamo.compiled_by(backend, kernel)


def _empty_results(query: torch.Tensor, value: torch.Tensor, statistics: int) -> list[torch.Tensor]:
    device = query.device.type
    casts = torch.is_autocast_enabled(device) and query.dtype != torch.float64
    output = query.new_empty(
        *query.shape[:3], value.shape[3], dtype=torch.get_autocast_dtype(device) if casts else None
    )
    statistic = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    return [output, *[statistic] * statistics]


def _broadcastable(part: torch.Tensor, numbers: Sequence[torch.Tensor]) -> torch.Tensor:
    """A block mask's tensor with one row and head, or with the query's. The kernels wrap around any other count."""
    for dim, number in enumerate(numbers):
        if part.shape[dim] not in (1, len(number)):
            part = part.index_select(dim, number % part.shape[dim])
    return part


def _parameters(graph: fx.Graph, captures: int) -> tuple[dict[fx.Node, str], list[fx.Node]]:
    """A mod's `b` and `h`, each with the index of the signature that it runs over; and the values that it captures."""
    nodes = list(graph.find_nodes(op="placeholder"))
    first_capture = len(nodes) - captures
    batch, head, _query_position, _key_position = nodes[first_capture - 4 : first_capture]
    return {batch: _BATCH, head: _HEADS}, nodes[first_capture:]


def _subscripts(node: fx.Node, tensor: fx.Node) -> tuple:
    """If `node` is `tensor[...]` with one subscript for each of its first dimensions, those; else none."""
    if node.target is not operator.getitem or node.args[0] is not tensor:
        return ()
    found = tuple(node.args[1]) if isinstance(node.args[1], tuple) else (node.args[1],)
    return found if all(type(item) is int or isinstance(item, fx.Node) for item in found) else ()


def _captured_terms(mod: fx.GraphModule, captures: Sequence[Any], query: torch.Tensor) -> Terms:
    """A dimension that is only ever read at `b` or at `h`, as in `slopes[h]`, is split as the query's is."""
    indices, nodes = _parameters(mod.graph, len(captures))
    sizes = {_BATCH: query.shape[0], _HEADS: query.shape[1]}

    def term(node: fx.Node, shape: Sequence[int]) -> tuple[str, ...]:
        reads = [_subscripts(user, node) for user in node.users]
        dims = []
        for dim, size in enumerate(shape):
            read_at = {indices.get(read[dim], "_") if dim < len(read) else "_" for read in reads}
            index = read_at.pop() if len(read_at) == 1 else "_"
            dims.append(index if sizes.get(index) == size and index not in dims else "_")
        return tuple(dims)

    pairs = zip(nodes, captures, strict=True)
    return tuple(term(node, value.shape) if isinstance(value, torch.Tensor) else None for node, value in pairs)


def _for_shards(mod: fx.GraphModule, terms: Terms) -> fx.GraphModule:
    """`mod` for a rank's own `b` and `h`. After what it captures, it takes their global numbers."""
    graph = copy.deepcopy(mod.graph)
    indices, captured = _parameters(graph, len(terms))
    own = {index: node for node, index in indices.items()}
    first = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first):
        tables = [graph.placeholder(name) for name in ("batch_numbers", "head_numbers")]
        for node, table in zip(indices, tables, strict=True):
            users = list(node.users)
            looked_up = graph.call_function(operator.getitem, (table, node))
            number = graph.call_method("type_as", (looked_up, node))
            for user in users:
                user.replace_input_with(node, number)
    for node, term in zip(captured, terms, strict=True):  # a split dimension is still read at the rank's own index
        for user in list(node.users) if term and set(term) != {"_"} else ():
            subscripts = zip(term or (), _subscripts(user, node), strict=False)
            user.update_arg(1, tuple(own.get(index, subscript) for index, subscript in subscripts))
    graph.eliminate_dead_code()
    return fx.GraphModule(mod, graph)
