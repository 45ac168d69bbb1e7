"""A mixture of experts as one op: each token passes through its chosen experts, and their weighted results are added.

A mesh axis may split three things, and the weights' layouts say which:

- the tokens alone. Each rank runs its own, with weights that are replicated or gathered.
- the experts, or their width. Each rank does its part for the same tokens, and the sum is left pending.
- the tokens and the experts. Rows travel to their experts' ranks and back. None is dropped, and a rank may get none.

A *pair* is a token and one of its experts. Pairs are numbered as the elements of `index` are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch.nn import functional

from shardlang import _torch
from shardlang.core import cuts as cutting
from shardlang.core.cuts import axes_of
from shardlang.core.layout import Layout
from shardlang.plans.collectives import Pattern, groups_along
from shardlang.rules.binding import bind
from shardlang.rules.call import Call, Operand, Result, dense_stride
from shardlang.rules.signature import Rule
from shardlang.rules.strategy import index_cuts, operand_layouts
from shardlang.rules.table import Definition
from shardlang.runtime.devices import CPU
from shardlang.spmd import op
from shardlang.spmd.collectives import communicate
from shardlang.spmd.ranks import Rank
from shardlang.spmd.work import Body, Cuts, Hints, Placed
from shardlang.tensor.dispatch import Primitive
from shardlang.tensor.wrappers import innermost

Tensor = torch.Tensor
_HIDDEN, _UP, _DOWN = 0, 3, 4  # places among the operands


class Form(NamedTuple):
    """How the experts' weights are stored."""

    gated: bool  # whether the first projection gives a gate beside each value
    interleaved: bool  # whether gates and values alternate, rather than lie in two halves
    transposed: bool  # whether a weight is (in, out)
    biased: bool
    result: torch.dtype


def mix_experts(
    tensors: Sequence[Tensor], activation: Callable[[Tensor], Tensor], form: Form, traces: dict[Hashable, Any]
) -> Tensor:
    """The mixture, from `hidden`, `index`, `scores`, the `up` and `down` weights, and any biases of those two.

    `activation` works on each gate and its value by themselves. Layers that are alike may share `traces`.
    """
    work = _Mixture(activation, form, tensors[0].device)
    work.traces = traces.setdefault((form, tensors[0].device), {})
    return op.apply(work, tensors)[0]


@functools.cache
def _rule(form: Form, has_tape: bool = False) -> Rule:
    wide = "width" if not form.gated else "(width half:2)" if form.interleaved else "(half:2 width)"
    up, down = (f"_ {wide}", "width _") if form.transposed else (f"{wide} _", "_ width")
    terms = ["token _"] * 3 + [f"expert {up}", f"expert {down}"]
    if form.biased:
        terms += [f"expert {wide}", "expert _"]
    results = "token _, *" if has_tape else "token _"
    return Rule(f"{', '.join(terms)} -> {results}", whole="half", exchanged=("token", "expert"))


def _infer(call: Call) -> tuple[Result, ...]:
    job, hidden = call.args[0], call.operands[_HIDDEN]
    result = Result(hidden.shape, dense_stride(hidden.shape), job.work.form.result, hidden.device)
    return (result,) if job.needs is None else (result, Result((0,), (1,), torch.uint8, hidden.device))


EXPERTS = Primitive(
    "experts",
    Definition(
        rule=lambda call: _rule(call.args[0].work.form, call.args[0].needs is not None),
        decision=op.Decision,
        value_blind=True,
        is_product=True,
    ),
    _infer,
)


@attrs.frozen(eq=False, kw_only=True)
class _Placed(Placed):
    result: Layout
    exchange: Pattern  # among the ranks that differ in both their tokens and their experts
    width_ranks: int  # how many ranks share an expert's width

    @functools.cached_property
    def groups(self) -> Sequence[Sequence[int]]:
        """For each position, those with which it exchanges rows, itself included."""
        mesh = self.result.mesh
        return groups_along(mesh, self.exchange.axes) if self.exchange.axes else [[p] for p in range(mesh.size)]

    @functools.cached_property
    def experts(self) -> list[range]:
        """The experts that each position holds."""
        mesh, cut = self.result.mesh, self.inputs[_UP].cuts[0]
        held = [cutting.holding(cut, mesh.shape, mesh.coords(p)) for p in range(mesh.size)]
        return [range(part.first, part.first + part.length) if part.length else range(0) for part in held]

    @functools.cached_property
    def even_loads(self) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """For each position, the rows that it would send to and get from its group, if all experts were as popular."""
        total, positions = self.inputs[_UP].shape[0], range(self.result.mesh.size)
        pairs = [math.prod(self.inputs[1].local_shape(p)) for p in positions]

        def rows(source: int, target: int) -> int:
            return math.ceil(pairs[source] * len(self.experts[target]) / total)

        return [
            (tuple(rows(p, other) for other in self.groups[p]), tuple(rows(other, p) for other in self.groups[p]))
            for p in positions
        ]


@functools.lru_cache(maxsize=1024)
def _place(form: Form, layouts: tuple[Layout, ...], storage: frozenset[int], cuts: Cuts | None) -> _Placed:
    """Experts never move, and tokens only leave an axis that splits the width. `cuts` repeats an earlier choice."""
    mesh = layouts[0].mesh
    call = Call(EXPERTS, tuple(Operand(x, dense_stride(x.shape), CPU) for x in layouts), {}, infers=False)
    binding = bind(_rule(form), call)
    if cuts is None:
        token, expert, width = (
            index_cuts(binding, binding.inputs[i], layouts[i]).get(index, cutting.whole(binding.sizes[index]))
            for i, index in ((_HIDDEN, "token"), (_UP, "expert"), (_DOWN, "width"))
        )
        expert = cutting.without(expert, set(axes_of(expert[1:])), mesh.shape)  # a rank's experts are one interval
        width = cutting.without(width, {*axes_of(expert), *storage.intersection(axes_of(token))}, mesh.shape)
        token = cutting.without(token, set(axes_of(width)), mesh.shape)
        cuts = (("token", token), ("expert", expert), ("width", width))
    token_axes, expert_axes, width_axes = ({a for a in axes_of(cut) if mesh.shape[a] > 1} for _, cut in cuts)
    inputs = operand_layouts(binding, call, {index: cut for index, cut in cuts if axes_of(cut)})
    return _Placed(
        inputs,
        frozenset(token_axes | expert_axes | width_axes),
        cuts,
        result=inputs[_HIDDEN].with_dtype(form.result).with_pending((expert_axes - token_axes) | width_axes),
        exchange=Pattern(tuple(sorted(token_axes & expert_axes)), 0, 0),
        width_ranks=mesh.count(width_axes),
    )


class _Routes(NamedTuple):
    """Where one rank's rows go."""

    pairs: Tensor  # its pairs whose experts are in its group, by rank and then by expert
    sent: tuple[int, ...]  # how many of them go to each rank of the group
    received: tuple[int, ...]
    arrivals: Tensor  # how many rows come from each rank for each of its experts
    loads: list[int]  # how many rows each of its experts gets in all


class _Mixture(Body):
    is_users = False
    needs_data = True
    lent_from = _UP  # so that fully sharded experts are not kept whole until backward

    def __init__(self, activation: Callable[[Tensor], Tensor], form: Form, device: torch.device) -> None:
        super().__init__("experts", activation, device.type)
        self.form = form

    def primitive(self) -> Primitive:
        return EXPERTS

    def place(self, operands: Sequence[Operand], hints: Hints) -> Placed:
        role = operands[_DOWN].traits.role
        layouts = tuple(operand.layout for operand in operands)
        return _place(self.form, layouts, role.storage if role else frozenset(), hints.cuts)

    def results(self, placed: Any) -> Sequence[Layout]:
        return [placed.result]

    def resolve(self, placed: Placed, axis: Any) -> tuple[int, ...]:
        return tuple(axis)

    def on(self, rank: Rank, placed: Any, shards: Sequence[Tensor]) -> list[Tensor]:
        hidden, index, scores, *weights = shards
        with _torch.without_autocast():
            routes = _routes(rank, placed, index)
            rows = hidden[routes.pairs // index.shape[1]]
            if placed.exchange.axes:
                rows = communicate(rank, placed.exchange, rows, routes.sent)
                order = _by_expert(routes.arrivals, len(rows))
                done = self._experts(rows.index_select(0, order), weights, routes, placed.width_ranks)
                rows = done.new_empty(done.shape).index_put_((order,), done)
                rows = communicate(rank, placed.exchange, rows, routes.received)
            else:
                rows = self._experts(rows, weights, routes, placed.width_ranks)
            # A sum over each token's own slots has a fixed order on a GPU, which `index_add` lacks.
            rows = rows * scores.flatten().index_select(0, routes.pairs).unsqueeze(1)
            slots = rows.new_zeros(index.numel(), hidden.shape[1]).index_put_((routes.pairs,), rows)
            return [slots.unflatten(0, index.shape).sum(1).to(self.form.result)]

    def _experts(self, rows: Tensor, weights: Sequence[Tensor], routes: _Routes, width_ranks: int) -> Tensor:
        """This rank's experts, on rows that are sorted by expert."""
        if not routes.loads:
            return rows
        up, down = (weight if self.form.transposed else weight.mT for weight in weights[:2])
        up_bias = down_bias = None
        if self.form.biased:
            up_bias, down_bias = weights[2], weights[3] / width_ranks  # each term of the sum adds its share
        return _grouped_linear(self.fn(_grouped_linear(rows, up, up_bias, routes)), down, down_bias, routes)


def _routes(rank: Rank, placed: _Placed, index: Tensor) -> _Routes:
    """Sorts the pairs, and exchanges their counts. This is the op's one read on the host."""
    held = [placed.experts[position] for position in placed.groups[rank.position]]
    own, total = len(placed.experts[rank.position]), placed.inputs[_UP].shape[0]
    chosen, order = index.flatten().sort(stable=True)
    edges = torch.searchsorted(chosen, torch.arange(total + 1, dtype=index.dtype, device=index.device), out_int32=True)
    counts = edges.diff()
    counts = torch.cat([counts[experts.start : experts.stop] for experts in held])
    arrivals = communicate(rank, placed.exchange, counts, tuple(map(len, held))).view(len(held), own)
    if _torch.is_faking():
        rank.depends_on(placed.exchange.axes, placed.even_loads)
        sent, received = placed.even_loads[rank.position]
        loads = [(sum(received) + expert) // own for expert in range(own)]
        return _Routes(order.new_empty(sum(sent)), sent, received, arrivals, loads)
    numbers = innermost(torch.cat([edges, arrivals.sum(1), arrivals.sum(0)]))
    with _torch.outside_transforms():
        read = numbers.tolist()
    starts, from_ranks, loads = read[: total + 1], read[total + 1 : len(read) - own], read[len(read) - own :]
    parts = [order[starts[experts.start] : starts[experts.stop]] for experts in held]
    return _Routes(torch.cat(parts), tuple(map(len, parts)), tuple(from_ranks), arrivals, loads)


def _by_expert(arrivals: Tensor, count: int) -> Tensor:
    """The order that sorts `count` rows by expert. They arrive by rank, and by expert within a rank's."""
    ranks, experts = arrivals.shape
    labels = torch.arange(experts, device=arrivals.device).repeat(ranks)
    return labels.repeat_interleave(arrivals.flatten(), output_size=count).argsort(stable=True)


def _grouped_linear(rows: Tensor, weights: Tensor, biases: Tensor | None, routes: _Routes) -> Tensor:
    """Each expert's rows times its weight."""
    if _suits_grouped_kernel(rows, weights) and biases is None:
        ends = routes.arrivals.sum(0).cumsum(0, dtype=torch.int32)
        return functional.grouped_mm(rows.contiguous(), weights, offs=ends)
    parts = [part @ weight for part, weight in zip(rows.split(routes.loads), weights.unbind(), strict=True)]
    if biases is not None:
        parts = [part + bias for part, bias in zip(parts, biases.unbind(), strict=True)]
    return torch.cat(parts)


def _suits_grouped_kernel(rows: Tensor, weights: Tensor) -> bool:
    """It takes dense bf16 matrices whose rows are multiples of 16 bytes, and has no forward mode or batching."""
    if rows.dtype != torch.bfloat16 or not len(rows) or _torch.in_transform() or _torch.in_forward_mode():
        return False
    is_dense = not weights.storage_offset() % 8 and (weights.is_contiguous() or weights.mT.is_contiguous())
    if not is_dense or any(size % 8 or not size for size in weights.shape[1:]):
        return False
    return rows.is_cpu or (rows.is_cuda and torch.cuda.get_device_capability(rows.device) >= (8, 0))
