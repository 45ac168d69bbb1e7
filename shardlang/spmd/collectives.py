"""The collectives that `shard_map` and `sharded_op` bodies call, with their gradients, tangents and `vmap` rules.

`axis` is a mesh axis's name or number, or a tuple of them. A rank's index counts along them row by row.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.plans.collectives import (
    CalledCollective,
    Lengths,
    Pattern,
    Share,
    collective_step,
    groups_along,
    index_along,
    standard_pieces,
)
from shardlang.runtime.transport import identity
from shardlang.spmd.ranks import Rank, UnexpectedMeeting, current_rank
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.wrappers import innermost

Tensor = torch.Tensor
_OF_NUMBERS: dict[str, Any] = {"sum": sum, "max": max, "min": min}


def axis_index(axis: Any) -> int:
    """This rank's index along `axis`."""
    rank, axes = _rank_and_axes("axis_index", axis)
    rank.depends_on(axes)
    return index_along(rank.team.mesh, axes, rank.position)


def axis_size(axis: Any) -> int:
    """How many ranks lie along `axis`."""
    rank, axes = _rank_and_axes("axis_size", axis)
    return rank.team.mesh.count(axes)


def psum(x: Any, axis: Any) -> Any:
    """The sum of `x` over the ranks along `axis`. `x` is a tensor, a Python number or a pytree of them."""
    return _reduced("psum", x, axis, "sum")


def pmean(x: Any, axis: Any) -> Any:
    """The mean of `x` over the ranks along `axis`. Each rank counts once, whatever the size of its shard."""
    total, count = _reduced("pmean", x, axis, "sum"), axis_size(axis)
    return _torch.tree_map_only((Tensor, int, float), lambda leaf: leaf / count, total)


def pmax(x: Any, axis: Any) -> Any:
    """The elementwise maximum over the ranks along `axis`. Those that attain it share its gradient."""
    return _reduced("pmax", x, axis, "max")


def pmin(x: Any, axis: Any) -> Any:
    """The elementwise minimum over the ranks along `axis`. Those that attain it share its gradient."""
    return _reduced("pmin", x, axis, "min")


def all_gather(x: Any, axis: Any, dim: int = 0) -> Any:
    """The ranks' tensors, concatenated along `dim`, where their sizes may differ. Scalars make a vector."""
    rank, axes = _rank_and_axes("all_gather", axis)

    def gathered(leaf: Tensor) -> Tensor:
        leaf = leaf if leaf.ndim else leaf.unsqueeze(0)
        return communicate(rank, Pattern(axes, join=_dim("all_gather", leaf, dim)), leaf)

    return _each_tensor("all_gather", gathered, x)


def psum_scatter(x: Any, axis: Any, dim: int = 0) -> Any:
    """This rank's piece of the sum, which is cut along `dim` as a spec would cut it."""
    rank, axes = _rank_and_axes("psum_scatter", axis)

    def scattered(leaf: Tensor) -> Tensor:
        return communicate(rank, Pattern(axes, cut=_dim("psum_scatter", leaf, dim)), _countable(leaf))

    return _each_tensor("psum_scatter", scattered, x)


def all_to_all(x: Any, axis: Any, split_dim: int, concat_dim: int) -> Any:
    """Cut `x` along `split_dim` as a spec would, send piece i to rank i, and concatenate along `concat_dim`."""
    rank, axes = _rank_and_axes("all_to_all", axis)

    def exchanged(leaf: Tensor) -> Tensor:
        cut, join = _dim("all_to_all", leaf, split_dim), _dim("all_to_all", leaf, concat_dim)
        return communicate(rank, Pattern(axes, cut, join), leaf)

    return _each_tensor("all_to_all", exchanged, x)


def ppermute(x: Any, axis: Any, pairs: Iterable[tuple[int, int]]) -> Any:
    """Send `x` along each `(source, target)` pair. A rank gets the sender's shape, or zeros if nobody sends to it."""
    rank, axes = _rank_and_axes("ppermute", axis)
    pattern = Pattern(axes, pairs=_checked_pairs(pairs, rank.team.mesh.count(axes)))
    if len(pattern.pairs or ()) < rank.team.mesh.count(axes):  # then only some ranks get a gradient
        rank.depends_on(axes)
    return _each_tensor("ppermute", functools.partial(communicate, rank, pattern), x)


def ragged_all_to_all(x: Tensor, axis: Any, counts: Sequence[int] | Tensor) -> tuple[Tensor, Any]:
    """Send the next `counts[i]` rows of `x` to rank i. Gives the rows that arrive, and how many came from each rank.

    Those counts are a tensor if `counts` is one, and otherwise a list.
    """
    rank, axes = _rank_and_axes("ragged_all_to_all", axis)
    _dim("ragged_all_to_all", _checked_tensor("ragged_all_to_all", x), 0)
    pieces, size = tuple(counts.tolist() if isinstance(counts, Tensor) else map(int, counts)), axis_size(axis)
    whole = all(isinstance(count, int) and count >= 0 for count in pieces)
    if len(pieces) != size or not whole or sum(pieces) != len(x):
        raise ShardingError(
            f"ragged_all_to_all got counts {list(pieces)} for {len(x)} rows and {size} ranks.\n"
            "  Give each rank a count of 0 or more, and let them add up to the number of rows."
        )
    call = _Call(Pattern(axes, 0, 0), pieces)
    rows = _communicate(rank, call, x)
    step = call.outcome.step
    received = list(pieces if step is None else step.joined(rank.position))
    rank.depends_on(axes)
    return rows, torch.tensor(received, dtype=counts.dtype, device=counts.device) if isinstance(
        counts, Tensor
    ) else received


def mesh_axes(mesh: Mesh, axis: Any, others: Iterable[str] = ()) -> tuple[int, ...]:
    """The numbers of the axes that `axis` names. An error also offers the names `others`."""
    found = []
    for name in axis if isinstance(axis, tuple | list) else (axis,):
        if isinstance(name, str) and name in (mesh.names or ()):
            found.append((mesh.names or ()).index(name))
        elif isinstance(name, int) and not isinstance(name, bool) and 0 <= name < mesh.ndim:
            found.append(name)
        else:
            known = [*(mesh.names or ()), *range(mesh.ndim), *others]
            raise ShardingError(f"{mesh} has no axis {name!r}: use one of {known}, or a tuple of them")
    if len(set(found)) < len(found):
        raise ShardingError(f"axis={axis!r} names a mesh axis twice: name each once")
    return tuple(found)


def _rank_and_axes(name: str, axis: Any) -> tuple[Rank, tuple[int, ...]]:
    rank = current_rank()
    if rank is None:
        raise ShardingError(
            f"{name} was called outside a shard_map or a sharded_op, where there are no ranks to speak of.\n"
            "  Call it in the body of one. On sharded tensors, ordinary ops and reshard do the communication."
        )
    return rank, rank.axes(axis)


def _checked_tensor(name: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} takes tensors, not {type(x).__name__}")
    if isinstance(innermost(x), ShardedTensor):
        raise ShardingError(f"{name} takes this rank's plain tensor, and got a sharded one: pass that as an argument")
    if x.layout != torch.strided:
        raise ShardingError(f"{name} takes dense tensors: call to_dense() first")
    return x


def _each_tensor(name: str, fn: Any, tree: Any) -> Any:
    leaves, structure = _torch.tree_flatten(tree)
    made = [None if leaf is None else fn(_checked_tensor(name, leaf)) for leaf in leaves]
    return _torch.tree_unflatten(made, structure)


def _dim(name: str, x: Tensor, dim: int) -> int:
    if not -x.ndim <= operator.index(dim) < x.ndim:
        raise ShardingError(f"{name} got dimension {dim} of a tensor of shape {tuple(x.shape)}, which has {x.ndim}")
    return dim % x.ndim


def _countable(x: Tensor) -> Tensor:
    """As `torch.sum` does, a sum of booleans counts them."""
    return x.long() if x.dtype == torch.bool else x


def _checked_pairs(pairs: Iterable[tuple[int, int]], size: int) -> tuple[tuple[int, int], ...]:
    found = sorted((operator.index(source), operator.index(target)) for source, target in pairs)
    sources, targets = {source for source, _ in found}, {target for _, target in found}
    if not sources | targets <= set(range(size)) or not len(sources) == len(targets) == len(found):
        raise ShardingError(
            f"ppermute got the pairs {found} for {size} ranks.\n"
            f"  Use the indices 0 to {size - 1}, each at most once as a source and once as a target."
        )
    return tuple(found)


def _reduced(name: str, tree: Any, axis: Any, reduction: str) -> Any:
    rank, axes = _rank_and_axes(name, axis)
    pattern = Pattern(axes, reduction=reduction)

    def reduced(leaf: Any) -> Any:
        if isinstance(leaf, int | float):
            return _reduced_number(rank, pattern, leaf)
        if _checked_tensor(name, leaf).is_complex() and reduction != "sum":
            raise ShardingError(f"{name} orders values, which {leaf.dtype} cannot do")
        return communicate(rank, pattern, _countable(leaf) if reduction == "sum" else leaf)

    leaves, structure = _torch.tree_flatten(tree)
    return _torch.tree_unflatten([None if leaf is None else reduced(leaf) for leaf in leaves], structure)


def _reduced_number(rank: Rank, pattern: Pattern, number: float) -> float:
    if not pattern.axes:
        return number
    mesh = rank.team.mesh

    def totals(numbers: list[Any]) -> list[float]:
        groups = groups_along(mesh, pattern.axes)
        by_first = {group[0]: group for group in groups}
        reduce = _OF_NUMBERS[pattern.reduction]
        found = {
            first: reduce(numbers[p] for p in group if numbers[p] is not None) for first, group in by_first.items()
        }
        return [found[group[0]] for group in groups]

    _prepare(rank, pattern)
    own = None if rank.is_stand_in and index_along(mesh, pattern.axes, rank.position) else number
    values = rank.agree(f"{pattern.text(mesh)} of a number", own, totals)
    rank.depends_on(pattern.axes, values)
    return values[rank.position]


@attrs.define(eq=False)
class _Outcome:
    step: CalledCollective | None = None
    differentiable: bool = False  # whether any rank's tensor needs a gradient
    is_zero: bool = False  # no rank had a gradient or a tangent to send


@attrs.frozen(eq=False)
class _Call:
    """One rank's call of a collective, less its tensor."""

    pattern: Pattern
    pieces: Lengths | None = None
    needs_grad: bool = False
    is_zero: bool = False  # whether the tensor only stands for a missing gradient
    proof: int = 0  # that the tensor is equal throughout its group
    outcome: _Outcome = attrs.Factory(_Outcome)


def communicate(rank: Rank, pattern: Pattern, x: Tensor, pieces: Lengths | None = None) -> Tensor:
    """This rank's result of any pattern. Differentiable."""
    return _communicate(rank, _Call(pattern, pieces), x)


def _communicate(rank: Rank, call: _Call, x: Tensor) -> Tensor:
    pattern = call.pattern
    if not pattern.axes:
        return x.masked_fill(x.new_ones((), dtype=torch.bool), 0) if pattern.pairs == () else x.clone()
    _prepare(rank, pattern)
    if rank.is_stand_in:
        x = torch.full_like(x, identity(pattern.reduction, x.dtype))
    result, join = _apply(call, _batched_alike(rank, pattern, x) if rank.batches else x, rank.anchor)
    if rank.anchor is not None:
        rank.joins[call.outcome] = join
    return result


def _batched_alike(rank: Rank, pattern: Pattern, x: Tensor) -> Tensor:
    """`x`, with each batch that it has on any rank. One that sends a constant, such as zeros, would have none."""
    own = {level for level in _torch.unwrapped(x)[1] if level in rank.batches}
    levels = rank.agree(pattern.text(rank.team.mesh), tuple(own), lambda rows: set().union(*rows))
    for level in levels - own:
        x = torch.where(rank.batches[level], x, x)
    return x


def _prepare(rank: Rank, pattern: Pattern) -> None:
    if not rank.may_meet:
        raise UnexpectedMeeting
    if rank.is_stand_in and not (pattern.gives_all_the_same and pattern.join is None):
        raise ShardingError(f"{rank.team.name} fails on an empty shard, before its {pattern.name}: let it handle one")
    rank.used.update(pattern.axes)


def _apply(call: _Call, x: Tensor, anchor: Tensor | None) -> tuple[Tensor, Tensor]:
    call = attrs.evolve(call, needs_grad=x.requires_grad and torch.is_grad_enabled())
    return _Collective.apply(call, x, anchor)


def _run(call: _Call, x: Tensor) -> Tensor:
    """Agree on the shapes, and then move the data, unless that would tell no rank anything new."""
    rank, _ = _rank_and_axes(call.pattern.name, ())
    mesh, pattern = rank.team.mesh, call.pattern
    pieces = call.pieces
    if pieces and pieces == standard_pieces(sum(pieces), tuple(mesh.shape[axis] for axis in pattern.axes)):
        pieces = None

    def settle(rows: list[Any]) -> tuple[_Outcome, bool]:
        shapes, cuts, needs, zeros, proofs = zip(*rows, strict=True)
        step = collective_step(mesh, pattern, x.dtype, tuple(map(Share, shapes, cuts)), rank.team.is_users)
        replicated = all(proof and proof == proofs[step.group(p)[0]] for p, proof in enumerate(proofs))
        return _Outcome(step, any(needs), all(zeros)), replicated

    what = f"{pattern.text(mesh)} of a {x.ndim}-d {str(x.dtype).removeprefix('torch.')} tensor on {x.device.type}"
    outcome, replicated = rank.agree(what, (tuple(x.shape), pieces, call.needs_grad, call.is_zero, call.proof), settle)
    step = call.outcome.step = outcome.step
    call.outcome.differentiable, call.outcome.is_zero = outcome.differentiable, outcome.is_zero
    assert step is not None
    if outcome.is_zero:
        return x.new_zeros(step.result_shape(rank.position))
    if not replicated:
        result = rank.send(step, x)
    elif pattern.cut is None:
        result = x * mesh.count(pattern.axes)
    else:
        rank.depends_on(pattern.axes)
        own = x.split_with_sizes(list(step.pieces(rank.position)), pattern.cut)[step.index(rank.position)]
        result = own * mesh.count(pattern.axes)
    if rank.on_result is not None:
        rank.on_result(pattern, x, result)
    return result


def share_of_extreme(rank: Rank, axes: tuple[int, ...], term: Tensor, extreme: Tensor) -> Tensor:
    """A rank's share in a max or a min: 0 where it does not attain it, and else 1 over the number of ranks that do."""
    hits = (term == extreme).to(term.dtype)
    return hits / communicate(rank, Pattern(axes), hits).clamp(min=1)


class _Collective(torch.autograd.Function):
    """The second result is for `Rank.joins`."""

    @staticmethod
    def forward(call: _Call, x: Tensor, anchor: Tensor | None) -> tuple[Tensor, Tensor]:
        return _run(call, x), torch.empty(0, device="cpu")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
        ctx.call, x, ctx.anchor = inputs
        ctx.given, ctx.made = (x.shape, x.dtype, x.device), (output[0].shape, x.dtype, x.device)
        ctx.set_materialize_grads(False)
        if ctx.call.pattern.reduction != "sum":
            ctx.save_for_backward(x, output[0])
            ctx.save_for_forward(x, output[0])
        transformed = _torch.in_transform() or _torch.in_forward_mode()
        if not (x.is_floating_point() or x.is_complex()) or not (ctx.call.outcome.differentiable or transformed):
            ctx.mark_non_differentiable(*output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Any) -> Any:
        pattern, outcome = ctx.call.pattern, ctx.call.outcome
        rank, _ = _rank_and_axes(f"the gradient of {pattern.name}", ())
        if not _torch.keeps_graph():  # the function's own backward pass has freed what lies behind this node
            rank.joins.pop(outcome, None)
        back, proof = pattern.transposed(), rank.replication.proof(grad)
        is_replicated = proof is not None and pattern.gives_all_the_same and set(pattern.axes) <= set(proof.axes)
        pieces = None if pattern.join is None else outcome.step.joined(rank.position)
        call = _Call(back, pieces, is_zero=grad is None, proof=proof.path if proof and is_replicated else 0)
        found = _communicate(rank, call, _zeros(*ctx.made) if grad is None else grad)
        if call.outcome.is_zero or not outcome.step.receivers(rank.position):
            return None, None, None
        if pattern.reduction != "sum":
            found = found * share_of_extreme(rank, pattern.axes, *ctx.saved_tensors)
        return None, found, None

    @staticmethod
    def jvp(ctx: Any, _: Any, tangent: Tensor | None, __: Any) -> Any:
        pattern = ctx.call.pattern
        rank, _ = _rank_and_axes(f"the tangent of {pattern.name}", ())
        if not (ctx.given[1].is_floating_point or ctx.given[1].is_complex):
            return None, None
        call = _Call(attrs.evolve(pattern, reduction="sum"), ctx.call.pieces, is_zero=tangent is None)
        tangent = _zeros(*ctx.given) if tangent is None else tangent
        outer, rank.anchor = rank.anchor, ctx.anchor  # as this level of the transforms sees it
        try:
            if pattern.reduction != "sum":
                tangent = tangent * share_of_extreme(rank, pattern.axes, *ctx.saved_tensors)
            return _communicate(rank, call, tangent), torch.empty(0, device="cpu")
        finally:
            rank.anchor = outer

    @staticmethod
    def vmap(info: Any, in_dims: tuple, call: _Call, x: Tensor, anchor: Tensor | None) -> Any:
        """The batch goes last, so that the pattern's dimensions keep their numbers."""
        return _apply(call, x.movedim(in_dims[1], -1), anchor), (x.ndim - 1, None)


def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)
