"""When a sharded result counts as one device's: equal, up to the rounding of sums taken in another order."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.tensor.sharded import ShardedTensor

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def whole(value: Any) -> Any:
    """A sharded tensor's plain value; anything else as it is."""
    return value.detach().full() if isinstance(value, ShardedTensor) else value  # type: ignore[attr-defined]


def difference(found: Any, expected: Any, tolerance: float | None = None) -> str:
    """How `found` differs from `expected`; empty if it does not. The tolerance scales with the largest value."""
    found, expected = whole(found), whole(expected)
    if not isinstance(expected, torch.Tensor | float):
        return "" if isinstance(found, type(expected)) else f"{type(found).__name__} for {type(expected).__name__}"
    wanted, allowed = torch.as_tensor(expected).detach(), {}
    if wanted.is_floating_point() or wanted.is_complex():
        relative = tolerance or _TOLERANCE.get(wanted.dtype.to_real(), 0.2)
        scale = wanted.abs().nan_to_num(0, 0, 0).max().item() if wanted.numel() else 0
        allowed = {"rtol": relative, "atol": relative * max(scale, 0.05)}
    try:
        torch.testing.assert_close(found, expected, equal_nan=True, check_device=False, **allowed)  # type: ignore[arg-type]
    except (AssertionError, TypeError) as error:
        return "; ".join(line for line in str(error).splitlines() if line)
    return ""


def weights_for(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """A gradient for `tensor` with no symmetry for a fault to hide in."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator).to(tensor.device)
