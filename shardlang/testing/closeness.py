"""When a sharded result counts as one device's: equal, up to the rounding of sums taken in another order.

An element may be off by a fraction of its own size plus the typical size in its tensor, so scale does not matter.
Where terms cancel, rounding is larger than that. It is then measured: the plain computation runs again with a random
rounding error in each op's result, and the sharded result may move a few times as far as the plain one does.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardlang import _torch
from shardlang.rules.call import substitute
from shardlang.rules.schemas import is_view, written_names
from shardlang.tensor.sharded import ShardedTensor

_TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}
PERTURBED_RUNS = 8
NOISE_MARGIN = 4


def whole(value: Any) -> Any:
    """A sharded tensor's plain value; anything else as it is."""
    return value.detach().full() if isinstance(value, ShardedTensor) else value  # type: ignore[attr-defined]


class Reference:
    """One device's values, by name, which `run` computes."""

    def __init__(self, run: Callable[[], Mapping[Any, Any]], tolerance: float | None = None) -> None:
        self.run, self.tolerance, self.values = run, tolerance, run()

    def difference(self, name: Any, found: Any) -> str:
        """How `found` differs from the value `name`; empty if it does not."""
        expected = self.values[name]
        problem = difference(found, expected, self.tolerance)
        if not problem or not _is_inexact(expected):
            return problem
        rounding, runs = self._perturbed
        wanted = _wide(expected)
        moved = [(_wide(run[name]) - wanted).abs() for run in runs if _is_like(run.get(name), expected)]
        noise = torch.stack([torch.zeros(wanted.shape, device="cpu"), *moved]).nan_to_num(0, 0, 0).amax(0)
        relative = self.tolerance or max(_tolerance(expected), rounding.tolerance)
        # A step, as in `floor` or at a tie, is not rounding: that is at most a fraction of the largest term.
        slack = (NOISE_MARGIN * (noise + _typical(noise))).clamp(max=relative * rounding.largest)
        return difference(found, expected, relative, slack)

    def first_difference(self, found: Mapping[Any, Any]) -> str:
        problems = ((name, self.difference(name, found.get(name))) for name in self.values)
        return next((f"{name} differs: {problem}" for name, problem in problems if problem), "")

    @functools.cached_property
    def _perturbed(self) -> tuple[_RandomRounding, list[Mapping[Any, Any]]]:
        rounding, runs = _RandomRounding(), []
        for _ in range(PERTURBED_RUNS):
            with contextlib.suppress(Exception), rounding:  # a value may leave an op's domain
                runs.append(self.run())
        return rounding, runs


class _RandomRounding(_torch.TorchDispatchMode):
    """Moves each new value by about a unit in its last place. It notes the largest, and the least precise dtype."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)
        self.largest = self.tolerance = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if is_view(op) or written_names(op) or "empty" in op.__name__:
            return result
        return substitute(result, torch.Tensor, self._rounded)

    def _rounded(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or not tensor.numel() or _dtype(tensor) not in _TOLERANCE:
            return tensor
        value = _wide(tensor)
        self.largest = max(self.largest, value.abs().nan_to_num(0, 0, 0).max().item())
        self.tolerance = max(self.tolerance, _tolerance(tensor))
        error = torch.rand(tensor.shape, dtype=torch.float64, generator=self.generator, device="cpu") * 2 - 1
        return torch.empty_like(tensor).copy_(value * (1 + error * torch.finfo(tensor.dtype).eps))


def difference(found: Any, expected: Any, tolerance: float | None = None, slack: Any = 0.0) -> str:
    """How `found` differs from `expected`, by more than the relative `tolerance` and `slack`; empty if it does not."""
    found, expected = whole(found), whole(expected)
    if not _is_like(found, expected):
        return f"{_describe(found)} for {_describe(expected)}"
    if _is_inexact(expected):
        got, wanted = _wide(found), _wide(expected)
        size = wanted.abs().nan_to_num(0, 0, 0)
        limits = torch.finfo(_dtype(expected))
        allowed = (tolerance or _tolerance(expected)) * (size + _typical(size)) + slack + limits.tiny * limits.eps
        close = ((got - wanted).abs() <= allowed) | (got == wanted) | (got.isnan() & wanted.isnan())
    elif isinstance(expected, torch.Tensor):
        got, wanted = found.to_dense().cpu(), expected.to_dense().cpu()
        close = got == wanted
    else:
        return f"{found!r} for {expected!r}" if isinstance(expected, int | str) and found != expected else ""
    if close.all():
        return ""
    wrong = (~close).nonzero()
    at = tuple(wrong[0].tolist())
    return f"{len(wrong)} of {close.numel()} elements, first at {at}: {got[at].item():.9g} for {wanted[at].item():.9g}"


def _describe(value: Any) -> str:
    return f"{tuple(value.shape)} {value.dtype}" if isinstance(value, torch.Tensor) else type(value).__name__


def _is_like(found: Any, expected: Any) -> bool:
    if isinstance(expected, torch.Tensor):
        return _describe(found) == _describe(expected)
    return isinstance(found, type(expected))


def _is_inexact(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float | complex)


def _dtype(value: Any) -> torch.dtype:
    """A number may have come from `item()`, so it counts as float32."""
    return value.dtype.to_real() if isinstance(value, torch.Tensor) else torch.float32


def _tolerance(value: Any) -> float:
    return _TOLERANCE.get(_dtype(value), 0.2)


def _wide(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.tensor(
            value, dtype=torch.complex128 if isinstance(value, complex) else torch.float64, device="cpu"
        )
    return value.detach().to_dense().cpu().to(torch.complex128 if value.is_complex() else torch.float64)


def _typical(sizes: torch.Tensor) -> float:
    """The median of those that are not zero. Unlike the largest, a few masked or huge elements do not move it."""
    return sizes[sizes > 0].median().item() if sizes.any() else 0.0


def weights_for(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """A gradient for `tensor` with no symmetry for a fault to hide in."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator).to(tensor.device)
