"""Average pooling, interpolation and padding along one dimension, each as a sparse matrix.

Positions are rounded as PyTorch's kernels round them, in the `precision` in which those compute.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Taps(NamedTuple):
    """Output row `outputs[i]` has a term `weights[i]` times input row `inputs[i]`. No weights stand for ones."""

    outputs: np.ndarray
    inputs: np.ndarray
    weights: np.ndarray | None = None

    def transposed(self) -> Taps:
        return Taps(self.inputs, self.outputs, self.weights)


def copying(inputs: np.ndarray) -> Taps:
    return Taps(np.arange(len(inputs)), inputs)


def _weighted(inputs: np.ndarray, weights: np.ndarray) -> Taps:
    """From tables with a line for each output row."""
    outputs, columns = np.nonzero(weights)
    return Taps(outputs, inputs[outputs, columns], weights[outputs, columns].astype(np.float64))


def _sums(starts: np.ndarray, stops: np.ndarray, divisors: np.ndarray) -> Taps:
    inputs = starts[:, None] + np.arange((stops - starts).max())
    return _weighted(inputs, (inputs < stops[:, None]) / divisors[:, None])


def reflected(size: int, new_size: int, before: int) -> Taps:
    return copying(size - 1 - abs(size - 1 - abs(np.arange(new_size) - before)))


def replicated(size: int, new_size: int, before: int) -> Taps:
    return copying((np.arange(new_size) - before).clip(0, size - 1))


def average(
    size: int, new_size: int, window: int, stride: int, padding: int, counts_padding: bool, divisor: int | None
) -> Taps:
    starts = np.arange(new_size) * stride - padding
    stops = np.minimum(starts + window, size + padding)
    first, last = starts.clip(0, size), stops.clip(0, size)
    counts = stops - starts if counts_padding else np.maximum(last - first, 1)
    return _sums(first, last, counts if divisor is None else np.full(new_size, divisor))


def adaptive_average(size: int, new_size: int) -> Taps:
    edges = np.arange(new_size + 1) * size
    starts, stops = edges[:-1] // new_size, -(-edges[1:] // new_size)
    return _sums(starts, stops, stops - starts)


def step(size: int, new_size: int, scale: float | None, aligns_corners: bool, precision: Any) -> float:
    """The distance between two output rows, in input rows."""
    if aligns_corners:
        return float(precision(size - 1) / precision(new_size - 1)) if new_size > 1 else 0.0
    return float(precision(1 / scale) if scale else precision(size) / precision(new_size))


def nearest(size: int, new_size: int, scale: float | None, is_exact: bool, precision: Any) -> Taps | None:
    """None where PyTorch's kernels disagree, so that the answer depends on which one a shape selects."""
    rows = np.arange(new_size)
    ways: list[np.ndarray] = []
    for kind in (np.float32, precision):
        positions = step(size, new_size, scale, False, kind) * (rows + 0.5 * is_exact)
        ways.append(positions.astype(np.float32))
        if is_exact:
            ways.append(((positions - 0.5).astype(kind).clip(0).astype(np.float64) + 0.5).astype(np.float32))
    if new_size in (size, 2 * size) and not is_exact:
        ways.append(rows * size // new_size)
    first, *others = (np.minimum(way.astype(np.int64), size - 1) for way in ways)
    return copying(first) if all(np.array_equal(first, other) for other in others) else None


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - abs(distance), 0)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys's cubic convolution kernel."""
    x = abs(distance)
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, np.where(x < 2, a * (x - 1) * (x - 2) ** 2, 0))


def interpolated(
    size: int, new_size: int, spacing: float, aligns_corners: bool, is_cubic: bool, precision: Any
) -> Taps:
    rows = np.arange(new_size)
    centres = (spacing * rows if aligns_corners else spacing * (rows + 0.5) - 0.5).astype(precision).astype(np.float64)
    if not is_cubic:
        centres = centres.clip(0, size - 1)
    inputs = np.floor(centres).astype(np.int64)[:, None] + (np.arange(-1, 3) if is_cubic else np.arange(2))
    distances = inputs - centres[:, None]
    return _weighted(inputs.clip(0, size - 1), _cubic(distances, -0.75) if is_cubic else _triangle(distances))


def antialiased(size: int, new_size: int, spacing: float, is_cubic: bool, precision: Any) -> Taps:
    """When it shrinks, the filter widens. Its weights within the image add up to 1."""
    widening = max(spacing, 1)
    reach = int(widening * (2 if is_cubic else 1)) + 1
    centres = (spacing * (np.arange(new_size) + 0.5)).astype(precision).astype(np.float64)
    inputs = centres.astype(np.int64)[:, None] + np.arange(-reach, reach + 1)
    distances = (inputs + 0.5 - centres[:, None]) / widening
    weights = (_cubic(distances, -0.5) if is_cubic else _triangle(distances)) * ((inputs >= 0) & (inputs < size))
    totals = weights.sum(axis=1, keepdims=True)
    return _weighted(inputs, weights / np.where(totals, totals, 1))
