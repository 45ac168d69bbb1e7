"""The gradient, the tangent and the batched form of per-shard work.

Gradients are those of the same function over lists of tensors on one device. One rule gives them, whatever the
function does. Along an axis on which the ranks do different work:

- the gradient of an operand that is not split is pending, as each rank has used it;
- the gradient of a replicated result is divided among the ranks, and that of a pending sum enters whole on each.

Each collective runs its transpose. `replication.py` spares the messages that this rule would send needlessly.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core import cuts as cutting
from shardlang.core.cuts import Cut, axes_of
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.plans.collectives import Pattern
from shardlang.rules.call import Operand
from shardlang.spmd.collectives import communicate, share_of_extreme
from shardlang.spmd.loans import Loan
from shardlang.spmd.ranks import Rank
from shardlang.spmd.work import Hints, Placed, Work, fitted

Tensor = torch.Tensor


def has_derivative(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@attrs.frozen(eq=False)
class Pullback:
    """One rank's autograd graph of a call."""

    leaves: list[Tensor | None]  # by operand
    roots: list[Any]  # by result, where its gradient enters; None if it has none
    terms: list[Tensor | None]  # by result, its value, if that is a term of a max or a min
    anchor: Tensor
    joins: list[Tensor]
    loan: Loan | None = None

    def __call__(self, rank: Rank, cotangents: dict[int, Tensor], wanted: Sequence[int]) -> list[Tensor | None]:
        live = {i: cotangent for i, cotangent in cotangents.items() if self.roots[i] is not None}
        roots = [*(self.roots[i] for i in live), *self.joins]
        if not roots:
            return [None] * len(wanted)
        inputs: Any = [*(self.leaves[i] for i in wanted), self.anchor]
        given = [*live.values(), *map(torch.empty_like, self.joins)]
        nested = torch.is_grad_enabled()
        with rank.replication.following(self.roots[i].node for i in live):
            found = torch.autograd.grad(roots, inputs, given, nested or rank.keeps_graph, nested, allow_unused=True)
        return list(found[:-1])


def linearized(
    work: Work, rank: Rank, placed: Placed, shards: Sequence[Tensor], needs: Sequence[bool]
) -> tuple[list[Tensor], Pullback]:
    """The work's results, and its graph. The results are copies, which the caller may change without harming that."""
    given = [
        s.detach().requires_grad_() if need and not s.requires_grad else s
        for s, need in zip(shards, needs, strict=True)
    ]
    if rank.anchor is None:
        rank.anchor = torch.empty(0, device="cpu", requires_grad=True)
    earlier = set(rank.joins)
    with torch.enable_grad():
        made = work.on(rank, placed, given)
        results = [result.clone(memory_format=torch.contiguous_format) for result in made]
    joins = [_torch.without_dead_wrappers(join) for key, join in rank.joins.items() if key not in earlier]
    return results, Pullback(
        [shard if need else None for shard, need in zip(given, needs, strict=True)],
        [torch.autograd.graph.get_gradient_edge(result) if result.requires_grad else None for result in results],
        [None if out.reduction == "sum" else x.detach() for x, out in zip(made, work.results(placed), strict=True)],
        rank.anchor,
        [join for join in joins if join.requires_grad],
    )


def _share(rank: Rank, layout: Layout, term: Tensor) -> Tensor:
    """This rank's share in a result that leaves a max or a min pending."""
    axes, term = tuple(axis for axis in layout.pending if layout.mesh.shape[axis] > 1), term.detach()
    return share_of_extreme(rank, axes, term, communicate(rank, Pattern(axes, reduction=layout.reduction), term))


def _require_repeatable(work: Work) -> None:
    if work.body.written:
        raise ShardingError(
            f"this derivative has to run {work.body.name} again, which cannot be, because it writes to an argument.\n"
            "  Return the new value instead."
        )


class _Derived(Work):
    def __init__(self, inner: Work, name: str) -> None:
        super().__init__()
        self.inner, self.name, self.body = inner, name, inner.body
        self.takes_tangents, self.returns_results = inner.takes_tangents, inner.returns_results

    def active(self, placed: Placed) -> frozenset[int]:
        assert placed.inner is not None
        return placed.axes | self.inner.active(placed.inner)


class Gradient(_Derived):
    """From the operands, the gradients of the results `given` and the tape, to those of the operands `found`."""

    has_tape = True

    def __init__(self, inner: Work, needs: Sequence[bool], given: Sequence[int]) -> None:
        super().__init__(inner, f"{inner.name}_backward")
        self.needs, self.given, self.returns_results = needs, given, False
        lent_from = self.body.lent_from if inner is self.body else None
        self.reuses, self.unread = inner, len(needs) if lent_from is None else lent_from
        self.wanted = [i for i, need in enumerate(needs) if need]
        # For each operand that has a gradient, the axes along which all ranks have the same term of it.
        self.found: dict[int, tuple[int, ...]] | None = None
        if not self.body.is_mapped:
            self.assume_nothing()

    def assume_nothing(self) -> None:
        """Give every operand a gradient, pending by the rule, so that the ranks need not compare."""
        self.found = dict.fromkeys(self.wanted, ())

    def place(self, operands: Sequence[Operand], hints: Hints) -> Placed:
        inner = self.inner.place(operands[: len(self.needs)], hints._replace(wants=()))
        models, (*gradients, tape) = self.inner.results(inner), operands[len(self.needs) :]
        pairs = zip(self.given, gradients, strict=True)
        layouts = [fitted(models[i], gradient.shape, gradient.dtype).reduced() for i, gradient in pairs]
        return Placed((*inner.inputs, *layouts, tape.layout), inner.axes, inner.cuts, inner)

    def results(self, placed: Placed) -> list[Layout]:
        assert self.found is not None
        return [
            placed.inputs[i].with_pending(self._used_along(placed, i) - set(same)) for i, same in self.found.items()
        ]

    def on(self, rank: Rank, placed: Placed, shards: Sequence[Tensor]) -> list[Tensor]:
        assert placed.inner is not None
        pullback, rank.pullback = rank.pullback, None
        operands, gradients = shards[: len(self.needs)], shards[len(self.needs) : -1]
        if pullback is None:
            _require_repeatable(self)
            pullback = self._repeated(rank, placed.inner, operands)
        layouts, cotangents = self.inner.results(placed.inner), {}
        for i, gradient in zip(self.given, gradients, strict=True):
            layout = layouts[i]
            replicas = sorted(self.active(placed) - {*layout.split_axes, *layout.pending})
            cotangents[i] = _scaled(gradient, 1 / layout.mesh.count(replicas))
            if layout.reduction != "sum":
                cotangents[i] = cotangents[i] * _share(rank, layout, pullback.terms[i])
            rank.replication.add(cotangents[i], [*replicas, *layout.pending] if layout.reduction == "sum" else (), i)
        grads = dict(zip(self.wanted, pullback(rank, cotangents, self.wanted), strict=True))
        if self.found is None or rank.team.agrees:
            proofs = tuple(False if grad is None else rank.replication.proof(grad) or True for grad in grads.values())
            rank.agree_on_return(proofs, lambda rows: self._settle(placed, rows))
        assert self.found is not None
        return [
            self._finished(placed.inputs[i], rank.position, operands[i], grads[i], same)
            for i, same in self.found.items()
        ]

    def _used_along(self, placed: Placed, operand: int) -> set[int]:
        mesh, split = placed.inputs[operand].mesh, placed.inputs[operand].split_axes
        return {axis for axis in self.active(placed) if axis not in split and mesh.shape[axis] > 1}

    def _settle(self, placed: Placed, rows: list[Any]) -> None:
        """A rank's row has, for each operand, False if it has no gradient, and otherwise its proof or True."""
        if self.found is not None:
            return
        self.found = {}
        for i, column in zip(self.wanted, zip(*rows, strict=True), strict=True):
            if any(column):
                is_proven = len(set(column)) == 1 and column[0] is not True
                self.found[i] = tuple(self._used_along(placed, i) & set(column[0][0])) if is_proven else ()

    def _finished(
        self, layout: Layout, position: int, like: Tensor, grad: Tensor | None, same: Sequence[int]
    ) -> Tensor:
        """The terms of a pending operand all have the gradient of their sum, so it is their mean."""
        if grad is None:
            return torch.zeros(layout.local_shape(position), dtype=like.dtype, device=like.device)
        if layout.reduction != "sum":
            raise ShardingError(f'an argument of {self.body.name} as "{layout.spec}" has no gradient: reduce it first')
        dense = grad if grad.layout == torch.strided else grad.to_dense()
        return _scaled(dense, layout.mesh.count(same) / layout.mesh.count(layout.pending))

    def _repeated(self, rank: Rank, placed: Placed, operands: Sequence[Tensor]) -> Any:
        """Run the work again, for its graph. Under a transform only `torch.func` can make one."""
        if not _torch.in_transform():
            return linearized(self.inner, rank, placed, operands, self.needs)[1]

        def forward(*moving: Tensor) -> Any:
            earlier = set(rank.joins)
            results = self.inner.on(rank, placed, _with(operands, self.wanted, moving))
            joins = [rank.joins.pop(key) for key in list(rank.joins) if key not in earlier]
            return {i: results[i] for i in self.given}, joins

        (results, joins), pull = _transformed(torch.func.vjp, rank, forward, [operands[i] for i in self.wanted])
        return _TransformedPullback(pull, results, joins)


@attrs.frozen(eq=False)
class _TransformedPullback:
    pull: Callable[..., Any]
    terms: dict[int, Tensor]
    joins: list[Tensor]

    def __call__(self, rank: Rank, cotangents: dict[int, Tensor], wanted: Sequence[int]) -> list[Tensor]:
        return list(self.pull((cotangents, [torch.empty(0, device="cpu") for _ in self.joins]))[1:])


def _transformed(transform: Any, rank: Rank, fn: Any, moving: Sequence[Tensor], *more: Any) -> Any:
    """`transform` of `fn`, with the rank's anchor as a further, first argument."""
    outer = rank.anchor

    def anchored(anchor: Tensor, *args: Tensor) -> Any:
        rank.anchor = anchor
        try:
            return fn(*args)
        finally:
            rank.anchor = outer

    anchor = torch.empty(0, device="cpu") if outer is None else outer
    if transform is torch.func.jvp:
        return transform(anchored, (anchor, *moving), (torch.empty(0, device="cpu"), *more))
    return transform(anchored, anchor, *moving)


def _with(operands: Sequence[Tensor], places: Sequence[int], values: Sequence[Tensor]) -> list[Tensor]:
    replaced = dict(zip(places, values, strict=True))
    return [replaced.get(i, operand) for i, operand in enumerate(operands)]


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


class Tangent(_Derived):
    """From the operands and the tangents of those in `given`, to the results and then their tangents.

    With a tape as its last operand, it repeats a call that has run.
    """

    def __init__(self, inner: Work, count: int, given: Sequence[int], has_tape: bool) -> None:
        super().__init__(inner, f"{inner.name}_jvp")
        self.count, self.given, self.has_tape, self.takes_tangents = count, given, has_tape, True
        self.moving: list[int] = []  # the results that have tangents
        if has_tape:
            _require_repeatable(self)

    def place(self, operands: Sequence[Operand], hints: Hints) -> Placed:
        inner = self.inner.place(operands[: self.count], hints._replace(wants=()))
        tangents = [
            inner.inputs[i].with_dtype(o.dtype) for i, o in zip(self.given, operands[self.count :], strict=False)
        ]
        tape = [operands[-1].layout] if self.has_tape else []
        return Placed((*inner.inputs, *tangents, *tape), inner.axes, inner.cuts, inner)

    def results(self, placed: Placed) -> list[Layout]:
        assert placed.inner is not None
        layouts = self.inner.results(placed.inner)
        return [*layouts, *(layouts[i].with_pending(layouts[i].pending) for i in self.moving)]

    def on(self, rank: Rank, placed: Placed, shards: Sequence[Tensor]) -> list[Tensor]:
        inner, operands, tangents = placed.inner, shards[: self.count], shards[self.count :][: len(self.given)]
        assert inner is not None

        def forward(*moving: Tensor) -> list[Tensor]:
            return list(self.inner.on(rank, inner, _with(operands, self.given, moving)))

        moving = [operands[i].contiguous() for i in self.given]  # a tangent cannot be set on an expanded tensor
        results, found = _transformed(torch.func.jvp, rank, forward, moving, *tangents)
        self.moving = [i for i, result in enumerate(results) if has_derivative(result)]
        for i, layout in enumerate(self.inner.results(inner)):
            if layout.reduction != "sum" and i in self.moving:
                found[i] = found[i] * _share(rank, layout, results[i])
        return [*results, *(found[i] for i in self.moving)]


class Batched(_Derived):
    """The work for each entry along the first dimension of the operands in `batched`, and of all its results."""

    def __init__(self, inner: Work, batched: Sequence[bool], randomness: str) -> None:
        super().__init__(inner, inner.name)
        self.batched, self.randomness, self.has_tape = batched, randomness, inner.has_tape
        self.depth: int = getattr(inner, "depth", 0) + 1
        if not any(batched[: inner.unread]):  # as in a Jacobian: one forward call, and a batch of gradients
            self.reuses, self.unread = inner.reuses, inner.unread

    def place(self, operands: Sequence[Operand], hints: Hints) -> Placed:
        index, grid = f"vmap {self.depth}", operands[0].layout.mesh.shape
        cut = self._batch_cut(operands, None if hints.cuts is None else dict(hints.cuts).get(index, ()))
        samples = [
            _sample(operand, is_batched, axes_of(cut))
            for operand, is_batched in zip(operands, self.batched, strict=True)
        ]
        inner = self.inner.place(samples, hints._replace(wants=()))
        cut = cutting.without(cut, inner.axes, grid)
        pairs = zip(inner.inputs, self.batched, strict=True)
        inputs = tuple(_with_batch(layout, cut) if is_batched else layout for layout, is_batched in pairs)
        return Placed(inputs, inner.axes.union(axes_of(cut)), (*inner.cuts, (index, cut)), inner)

    def _batch_cut(self, operands: Sequence[Operand], earlier: Cut | None) -> Cut:
        """As in the forward call, or else as it comes. A `shard_map` may use every mesh axis itself."""
        cuts = [operand.layout.cuts[0] for operand in itertools.compress(operands, self.batched)]
        whole = cutting.whole(cutting.size_of(cuts[0]))
        if earlier and cutting.size_of(earlier) == cutting.size_of(whole):
            return earlier
        return whole if self.body.is_mapped else next(filter(axes_of, cuts), whole)

    def results(self, placed: Placed) -> list[Layout]:
        assert placed.inner is not None
        return [_with_batch(layout, placed.cuts[-1][1]) for layout in self.inner.results(placed.inner)]

    def on(self, rank: Rank, placed: Placed, shards: Sequence[Tensor]) -> list[Tensor]:
        inner, size = placed.inner, len(next(itertools.compress(shards, self.batched)))
        assert inner is not None
        if not size:  # many ops have no rule for an empty batch
            pairs = zip(shards, self.batched, strict=True)
            shards = [s.new_ones(1, *s.shape[1:]) if is_batched else s for s, is_batched in pairs]
        in_dims = tuple(0 if is_batched else None for is_batched in self.batched)

        def for_one(marker: Tensor, *sample: Tensor) -> list[Tensor]:
            outer, rank.batches = rank.batches, rank.batches | {len(_torch.transforms()): marker}
            try:
                return list(self.inner.on(rank, inner, sample))
            finally:
                rank.batches = outer

        markers = torch.ones(max(size, 1), dtype=torch.bool, device=rank.team.device)
        results = torch.vmap(for_one, (0, *in_dims), 0, self.randomness)(markers, *shards)
        return [result if size else result.detach()[:0] for result in results]


def _sample(operand: Operand, is_batched: bool, taken: Sequence[int]) -> Operand:
    """One entry of the batch, not split over the axes that split the batch."""
    layout, skipped = operand.layout, int(is_batched)
    layout = layout.with_cuts(layout.cuts[skipped:]).without(taken)
    layout = layout.with_pending(set(layout.pending) - set(taken), layout.reduction)
    return Operand(layout, operand.stride[skipped:], operand.device, traits=operand.traits)


def _with_batch(layout: Layout, cut: Cut) -> Layout:
    return layout.with_cuts((cut, *layout.cuts))
