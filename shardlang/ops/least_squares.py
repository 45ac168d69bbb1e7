"""`linalg.lstsq`. A tall problem whose rows are split is first made small by QR, and a batch stays split."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.core.cuts import axes_of
from shardlang.ops.tall_qr import default_tolerance
from shardlang.rules.call import Call, Result, dense_stride
from shardlang.rules.signature import Rule, names, spell
from shardlang.rules.strategy import Site
from shardlang.rules.table import Definition, implements
from shardlang.tensor.dispatch import Primitive
from shardlang.tensor.sharded import ShardedTensor

Tensor = torch.Tensor
_DEFAULT_DRIVERS = {"cpu": "gelsy", "cuda": "gels"}
_LAPACK_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


@implements("linalg_lstsq.default")
def _lstsq(op: Any, a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """Its results' shapes may depend on the data, so it has no rule. Operands that broadcast are gathered."""
    are_vectors = b.shape == a.shape[:-1]
    fits = a.ndim > 1 and (are_vectors or b.shape[:-1] == a.shape[:-1]) and (a.dtype, a.device) == (b.dtype, b.device)
    if not (fits and a.numel() and b.numel() and a.dtype in _LAPACK_DTYPES and isinstance(a, ShardedTensor)):
        return NotImplemented
    (rows, columns), sides = a.shape[-2:], 1 if are_vectors else b.shape[-1]
    ranks = a.mesh.count(axes_of(a.sharding.cuts[-2]))
    if ranks > 1 and rows > ranks * (columns + sides):
        # A rotation of the rows of both changes none of the results.
        r = torch.linalg.qr(torch.cat([a, b.unsqueeze(-1) if are_vectors else b], -1), "r").R
        rcond = default_tolerance(a) if rcond is None else rcond
        return op(r[..., :columns], r[..., columns] if are_vectors else r[..., columns:], rcond, driver=driver)
    driver = driver or _DEFAULT_DRIVERS.get(a.device.type)
    has_known_shapes = driver in ("gels", "gelsy") or (driver in ("gelsd", "gelss") and rows <= columns)
    if not has_known_shapes or (a.ndim == 2 and not a.sharding.replicated):
        return NotImplemented
    return _least_squares(a, b, rcond, driver)


def _own_least_squares(site: Site, a: Tensor, b: Tensor, rcond: float | None, driver: str) -> Any:
    return tuple(torch.linalg.lstsq(a, b, rcond, driver=driver))


def _least_squares_shapes(call: Call) -> list[tuple[int, ...] | None]:
    """Those of the solution, residuals, rank and singular values, past the batch. None if the driver gives none."""
    a, b, _, driver = call.args
    (rows, columns), sides = a.shape[-2:], b.shape[a.ndim - 1 :]
    return [
        (columns, *sides),
        (sides or (1,)) if driver == "gels" and rows > columns else None,
        () if driver != "gels" else None,
        (min(rows, columns),) if driver in ("gelsd", "gelss") else None,
    ]


def _least_squares_results(call: Call) -> tuple[Result, ...]:
    a = call.operands[0]
    shapes = [(0,) if core is None else (*a.shape[:-2], *core) for core in _least_squares_shapes(call)]
    dtypes = [a.dtype, a.dtype.to_real(), torch.int64, a.dtype.to_real()]
    return tuple(
        Result(shape, dense_stride(shape), dtype, a.device) for shape, dtype in zip(shapes, dtypes, strict=True)
    )


def _least_squares_rule(call: Call) -> Rule:
    batch = names(call.operands[0].ndim - 2, "b")
    inputs = [[*batch, *["_"] * (operand.ndim - len(batch))] for operand in call.operands]
    outputs = ["*" if core is None else [*batch, *["_"] * len(core)] for core in _least_squares_shapes(call)]
    return Rule(spell(inputs, outputs), kernel=_own_least_squares, always_kernel=True)


# `lstsq`, where the shapes of its results are known.
_least_squares = Primitive("least_squares", Definition(rule=_least_squares_rule), _least_squares_results)
