"""Which new kinds of call are worth a trace.

A trace costs as much as tens of steps, and its program serves one set of shapes. So only the first few kinds of call
are traced at once. A later one runs op by op, until it has come often enough to be likely to come again.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch

from shardlang.jit.trees import Skeleton

FIRST_SHAPES, FIRST_CONSTANTS = 3, 8  # sets of shapes for each set of other arguments; and those sets
RECURRENCES, RECENT = 4, 32  # a kind of call is traced when it is this many of the recent ones without a program


class Admission:
    """It sees only shapes and constants, so all ranks decide alike."""

    def __init__(self) -> None:
        self._first: list[tuple[Skeleton, set[Any]]] = []
        self._recent: collections.deque[Any] = collections.deque(maxlen=RECENT)

    def admits(self, skeleton: Skeleton, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether to trace a call that no program fits."""
        shapes = tuple(tensor.shape for tensor in tensors)
        known = next((found for other, found in self._first if other == skeleton), None)
        if known is None and len(self._first) < FIRST_CONSTANTS:
            self._first.append((skeleton, known := set()))
        if known is not None and (shapes in known or len(known) < FIRST_SHAPES):
            known.add(shapes)
            return True
        self._recent.append((shapes, skeleton))
        return self._recent.count((shapes, skeleton)) >= RECURRENCES
