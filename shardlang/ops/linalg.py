"""Matrix factorisations and solvers. They are split over the batch, which may broadcast, and over right-hand sides.

Some also work on a matrix that is itself split: see `tall_qr.py` and `substitution.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from shardlang.core.cuts import axes_of
from shardlang.core.layout import Layout
from shardlang.ops.indexing import held_indices
from shardlang.ops.stages import locally, moved, split_or_whole
from shardlang.ops.substitution import solve_by_blocks, substitution_bytes
from shardlang.ops.tall_qr import tall_pinv, tall_qr
from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import rule, rule_for
from shardlang.tensor.sharded import ShardedTensor

aten = torch.ops.aten
Tensor = torch.Tensor
Core = Sequence[str]  # the dimensions of a tensor that follow its batch
MATRIX, VECTOR = ("_", "_"), ("_",)
_NO_FAILURE = torch.iinfo(torch.int64).max

# The core of each operand. A result is whole past the batch.
_FACTORISATIONS = {
    (MATRIX,): """
        linalg_cholesky_ex cholesky cholesky_inverse linalg_inv_ex geqrf _linalg_svd _linalg_eigh linalg_eig
        _linalg_eigvals _linalg_det _linalg_slogdet linalg_lu linalg_lu_factor_ex linalg_ldl_factor_ex linalg_matrix_exp
    """,
    (MATRIX, VECTOR): "lu_unpack linalg_householder_product",
}
# The same, with None for the right-hand sides.
_SOLVERS = {
    (None, MATRIX): "cholesky_solve",
    (MATRIX, VECTOR, None): "linalg_lu_solve linalg_ldl_solve ormqr",
}


def _batch(call: Call, cores: Sequence[Core]) -> tuple[int, ...]:
    pairs = zip(call.optional_operands, cores, strict=True)
    return tuple(torch.broadcast_shapes(*(o.shape[: o.ndim - len(core)] for o, core in pairs if o is not None)))


def _term(batch: tuple[int, ...], shape: tuple[int, ...], core: Core) -> list[str]:
    """The term of a tensor whose own batch broadcasts to `batch`."""
    own = shape[: len(shape) - len(core)]
    rows = zip(reversed(names(len(batch), "b")), reversed(batch), reversed(own), strict=False)
    return [*reversed([name if size == full else "_" for name, full, size in rows]), *core]


def _signature(call: Call, cores: Sequence[Core], result_cores: Sequence[Core | None]) -> str:
    """A result without a core is empty."""
    batch, pairs = _batch(call, cores), zip(call.optional_operands, cores, strict=True)
    inputs = [_term(batch, operand.shape, core) for operand, core in pairs if operand is not None]
    results = zip(call.results, result_cores, strict=True)
    return spell(inputs, ["*" if core is None else _term(batch, result.shape, core) for result, core in results])


def _factorisation_rule(cores: Sequence[Core], call: Call) -> Rule | None:
    batches = {o.shape[: o.ndim - len(c)] for o, c in zip(call.optional_operands, cores, strict=True) if o and c}
    if len(batches) > 1 or not (batch := _batch(call, cores)):
        return None
    # A result that was not asked for comes back empty, with no batch.
    whole = [VECTOR * (r.ndim - len(batch)) if r.shape[: len(batch)] == batch else None for r in call.results]
    return Rule(_signature(call, cores, whole))


def _sides(call: Call, along: str = "_") -> Core:
    """The core of the right-hand sides, which are solved for one by one: columns, or rows in `X A = B`."""
    return (along, "side") if call.get("left", True) else ("side", along)


def _unless_it_gathers(call: Call, matrix: str, found: Rule) -> Rule | None:
    """With a lone matrix that is split, a rule would only hide that every rank needs all of it."""
    return None if call[matrix].ndim == 2 and call[matrix].layout.split_axes else found


def _solver_rule(cores: Sequence[Core | None], call: Call) -> Rule | None:
    matrix = list(call.named)[cores.index(MATRIX)]
    return _unless_it_gathers(call, matrix, Rule(_signature(call, [c or _sides(call) for c in cores], [_sides(call)])))


for _cores, _ops in _FACTORISATIONS.items():
    rule_for(_ops)(functools.partial(_factorisation_rule, _cores))
for _solver_cores, _ops in _SOLVERS.items():
    rule_for(_ops)(functools.partial(_solver_rule, _solver_cores))


@rule_for("_linalg_solve_ex")
def _solve_rule(call: Call) -> Rule | None:
    """The factors and statuses are those of A alone. Ranks that differ only in their part of B have equal ones."""
    a, b = call.operands
    are_vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    sides = VECTOR if are_vectors else _sides(call)
    signature = _signature(call, [MATRIX, sides], [sides, MATRIX, VECTOR, ()])
    kernel = _solve_for_matrices if not are_vectors and b.ndim == a.ndim - 1 else None
    return _unless_it_gathers(call, "A", Rule(signature, reduction=None, kernel=kernel))


def _solve_for_matrices(site: Site, a: Tensor, b: Tensor, **options: Any) -> Any:
    """PyTorch tells a batch of vectors by its shape, which a shard of a matrix may happen to have."""
    return site.call.op(a, b.unsqueeze(0), **options)


@rule_for("triangular_solve")
def _old_triangular_rule(call: Call) -> Rule | None:
    signature = _signature(call, [_sides(call), MATRIX], [_sides(call), MATRIX])
    return _unless_it_gathers(call, "A", Rule(signature, reduction=None, kernel=_old_triangular_solve))


def _old_triangular_solve(site: Site, b: Tensor, a: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """The second result is a copy of the matrix, which PyTorch does not fill if there is nothing to solve."""
    solution, copy = site.call.op(b, a, *options)
    return solution, copy.copy_(a)


@rule_for("linalg_solve_triangular")
def _triangular_rule(call: Call) -> Rule:
    rows, columns = (bool(axes_of(cut)) for cut in call.operands[0].layout.cuts[-2:])
    matrix, sides = ("_", "m") if columns and not rows else ("m", "_"), _sides(call, "m")
    by_blocks = Rule(_signature(call, [matrix, sides], [sides]), across="m", via=solve_by_blocks)
    return split_or_whole(call, by_blocks, sends=functools.partial(substitution_bytes, call["left"]))


@rule_for("linalg_qr")
def _qr_rule(call: Call) -> Rule | None:
    rows, columns = call.operands[0].shape[-2:]
    if rows > columns and call["mode"] != "complete":
        tall = ("m", "_")
        signature = _signature(call, [tall], [None if call["mode"] == "r" else tall, MATRIX])
        if (found := split_or_whole(call, Rule(signature, across="m", via=tall_qr))).via:
            return found
    return _factorisation_rule([MATRIX], call)


@rule_for("linalg_pinv.atol_rtol_tensor")
def _pinv_rule(call: Call) -> Rule | None:
    rows, columns = call.operands[0].shape[-2:]
    if rows > columns:
        signature = _signature(call, [("m", "_"), (), ()], [("_", "m")])
        if (found := split_or_whole(call, Rule(signature, across="m", via=tall_pinv))).via:
            return found
    return _factorisation_rule([MATRIX, (), ()], call)


@rule_for("_linalg_check_errors")
def _check_rule(call: Call) -> Rule:
    """Every rank must learn of a failure, so that all raise alike."""
    dims = names(call.operands[0].ndim)
    return split_or_whole(call, Rule(spell([dims], ["*"]), across=dims, via=_check_first_failure))


def _check_first_failure(statuses: ShardedTensor, *args: Any, **kwargs: Any) -> None:
    """The error names only the first failure, so only that is sent."""
    layout, number = statuses.sharding, Layout.whole((), statuses.mesh, torch.int64)
    (first,) = locally(_first_failure, [statuses], [number.with_pending(layout.split_axes, "min")], layout)
    (rebuilt,) = locally(_with_one_failure, [moved(first, number)], [layout.gathered()], layout)
    aten._linalg_check_errors(rebuilt, *args, **kwargs)


def _first_failure(position: int, statuses: Tensor, layout: Layout) -> tuple[Tensor]:
    """One number, with the place in the batch in its high half and the status in its low half."""
    places = statuses.new_zeros((), dtype=torch.int64)
    for holding in layout.holdings(position):
        places = places.unsqueeze(-1) * holding.size + held_indices(holding, statuses.device)
    failures = torch.where(statuses != 0, (places << 32) + statuses + (1 << 31), _NO_FAILURE).flatten()
    return (torch.cat([failures, failures.new_full((1,), _NO_FAILURE)]).amin(),)


def _with_one_failure(position: int, failure: Tensor, layout: Layout) -> tuple[Tensor]:
    places = torch.arange(torch.Size(layout.shape).numel(), device=failure.device).view(layout.shape)
    return (torch.where(places == failure >> 32, failure % (1 << 32) - (1 << 31), 0).to(layout.dtype),)


rule("_cdist_forward _euclidean_dist", "... m _, ... n _ -> ... m n")
rule("_cdist_backward", "... m n, ... m _, ... n _, ... m n -> ... m _")
