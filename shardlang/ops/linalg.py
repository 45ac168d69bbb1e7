"""Matrix factorisations and solvers: split over the batch, never inside a matrix."""

from __future__ import annotations

import functools

from shardlang.rules.call import Call
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.table import rule, rule_for

# The dimensions that follow the batch in each operand. A result is whole past the batch.
_CORES = {
    (2,): """
        linalg_cholesky_ex cholesky cholesky_inverse linalg_inv_ex linalg_qr geqrf _linalg_svd _linalg_eigh linalg_eig
        _linalg_eigvals _linalg_det _linalg_slogdet linalg_lu linalg_lu_factor_ex linalg_ldl_factor_ex linalg_matrix_exp
    """,
    (2, 0, 0): "linalg_pinv.atol_rtol_tensor",
    (2, 1): "lu_unpack linalg_householder_product",
    (2, 2): "cholesky_solve triangular_solve linalg_solve_triangular _linalg_solve_ex",
    (2, 1, 2): "linalg_lu_solve linalg_ldl_solve ormqr",
}


def _batched(cores: tuple[int, ...], call: Call) -> Rule | None:
    batch = _batch(call, cores)
    if not batch:
        return None
    inputs = [
        batch + ["_"] * core for core, operand in zip(cores, call.optional_operands, strict=True) if operand is not None
    ]
    lead = call.operands[0].shape[: len(batch)]
    # A result that was not asked for comes back empty, with no batch.
    outputs = [batch + ["_"] * (r.ndim - len(batch)) if r.shape[: len(batch)] == lead else "*" for r in call.results]
    return Rule(spell(inputs, outputs))


def _batch(call: Call, cores: tuple[int, ...]) -> list[str]:
    """The batch's indices; none if the operands broadcast, where a matrix can be mistaken for a batch of vectors."""
    present = [
        (operand, core) for operand, core in zip(call.optional_operands, cores, strict=True) if operand is not None
    ]
    batches = {operand.shape[: operand.ndim - core] for operand, core in present if operand.ndim or core}
    return names(len(batches.pop()), "b") if len(batches) == 1 else []


for _cores, _ops in _CORES.items():
    rule_for(_ops)(functools.partial(_batched, _cores))

rule("_linalg_check_errors", "* -> *")  # every rank reads every status, so that all raise alike
rule("_cdist_forward _euclidean_dist", "... m _, ... n _ -> ... m n")
rule("_cdist_backward", "... m n, ... m _, ... n _, ... m n -> ... m _")
