"""Laying out a buffer that a function makes for an argument to keep, as a static KV cache makes its keys.

`torch.zeros` gives a plain tensor, so every rank would hold all the heads, and gather them at each write. If a trace
finds such a buffer filled from split values, the function is traced again with the buffer split as those are.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from shardlang.core.cuts import whole
from shardlang.core.layout import Layout
from shardlang.graph.program import Apply, Value
from shardlang.tensor import placing

FACTORIES = (torch.zeros, torch.empty, torch.ones, torch.full)


class Buffers:
    """The factory calls of one trace. `layouts` are for their results, by number."""

    def __init__(self, layouts: Mapping[int, Layout]) -> None:
        self.better: dict[int, Layout] = {}
        self._layouts, self._made = layouts, list[torch.Tensor]()

    def made(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the function gets in the place of a factory's result."""
        layout = self._layouts.get(len(self._made))
        self._made.append(tensor)
        return tensor if layout is None else placing.shard(tensor, layout.spec, layout.mesh)

    def find_better(
        self, body: Sequence[Apply], kept: Collection[Value], value_of: Callable[[torch.Tensor], Value]
    ) -> None:
        """Find a layout for each plain buffer among the `kept` memory that the `body` fills from split values."""
        numbers = {value_of(tensor).memory: number for number, tensor in enumerate(self._made)} if kept else {}
        for step in body if kept else ():
            for buffer in step.written:
                if buffer in kept and buffer in numbers:
                    layouts = (_like(source, buffer) for source in step.reads if source.is_sharded)
                    if layout := next(filter(None, layouts), None):
                        self.better.setdefault(numbers[buffer], layout)


def _like(source: Value, buffer: Value) -> Layout | None:
    """The buffer, cut as `source` is in each dimension that has the same size in both. None if that is not split."""
    layout = source.meta.layout.reduced()
    if layout.ndim != len(buffer.meta.shape):
        return None
    rows = zip(layout.cuts, layout.shape, buffer.meta.shape, strict=True)
    layout = layout.with_cuts(cut if own == size else whole(size) for cut, own, size in rows)
    return layout if layout.split_axes else None
