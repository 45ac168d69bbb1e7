"""Random numbers in per-shard code: alike on replicas, and independent between ranks that hold different shards.

Each rank's generators are seeded from one key and the number of its shard. The key is taken from PyTorch's generator
only if some rank draws, so code that draws nothing leaves the random stream as it was.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from shardlang import _torch
from shardlang.core.mesh import Mesh
from shardlang.plans.collectives import index_along
from shardlang.runtime.devices import generators
from shardlang.tensor.random_keys import fresh_key, shard_seed


class RandomStreams:
    """For one call. The streams differ along `axes`. A `key` that is given repeats an earlier call's numbers."""

    def __init__(self, mesh: Mesh, axes: Sequence[int], device: torch.device, key: int | None = None) -> None:
        self._mesh, self._axes, self._generators = mesh, tuple(sorted(axes)), generators(device)
        self._before = self._states()
        self.key = fresh_key() if key is None else key
        self._after = self._states()
        self._at_start: dict[int, list[torch.Tensor]] = {}

    def start(self, position: int) -> None:
        for generator in self._generators:
            generator.manual_seed(shard_seed(self.key, index_along(self._mesh, self._axes, position)))
        self._at_start[position] = self._states()

    def drew(self, position: int) -> bool:
        return not same_states(self._states(), self._at_start[position])

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block in which other simulated ranks use the generators."""
        states = self._states()
        try:
            yield
        finally:
            self._restore(states)

    def finish(self, drew: bool) -> None:
        self._restore(self._after if drew else self._before)

    def _states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _restore(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)


def same_states(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    with _torch.bare_kernels():
        return all(map(torch.equal, first, second))
