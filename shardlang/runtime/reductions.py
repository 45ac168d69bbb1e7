"""Sum, max and min, defined once so that every transport and every replica gives the same bits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_STORAGE_ONLY = {  # dtypes with no arithmetic of their own, and where to do it
    torch.uint16: torch.int64,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.complex32: torch.complex64,
}


def identity(reduction: str, dtype: torch.dtype) -> float | int | bool:
    """The value that leaves any other unchanged under `reduction`."""
    if reduction == "sum":
        return -0.0 if dtype.is_floating_point else 0
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point and dtype.itemsize > 1:
        return float("inf" if reduction == "min" else "-inf")
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.max if reduction == "min" else limits.min


def combine(parts: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
    """The tensors reduced in order, into a new one. Short floats add up in float32, and are rounded once."""
    if len(parts) == 1:
        return parts[0].clone()
    dtype = parts[0].dtype
    short = dtype.is_floating_point and dtype.itemsize < (4 if len(parts) > 2 else 2)
    wide = torch.float32 if short else _STORAGE_ONLY.get(dtype)
    op = _COMBINE[reduction]
    if wide is None:
        return functools.reduce(lambda total, part: op(total, part, out=total), parts[2:], op(*parts[:2]))
    if dtype == torch.uint64 and reduction != "sum":  # flipping the top bit makes signed order agree
        top = torch.iinfo(torch.int64).min
        return (combine([part.view(wide) ^ top for part in parts], reduction) ^ top).view(dtype)
    return functools.reduce(op, (part.to(wide) for part in parts)).to(dtype)
