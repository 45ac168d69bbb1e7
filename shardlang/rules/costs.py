"""The one cost model, for eager ops, `jit`, `price` and `auto_shard`: local work is priced by a roofline.

A plan knows the price of its own messages, as `Plan.seconds`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout


class Work(NamedTuple):
    """What the fullest rank does for one op."""

    flops: float = 0
    traffic: int = 0  # the bytes that it reads and writes


def all_bytes(layouts: Sequence[Layout]) -> int:
    """The traffic of an op that reads all of each operand, and writes all of each result."""
    return sum(layout.nbytes for layout in layouts)


def all_bytes_but_the_first(layouts: Sequence[Layout]) -> int:
    """The traffic of an op that reads only a few rows of its first operand."""
    return all_bytes(layouts[1:])


@attrs.frozen
class Hardware:
    """One device, and what its optimizer keeps. The links between devices belong to the `Mesh`."""

    flops: float = 100e12  # a second
    bandwidth: float = 2e12  # bytes a second, of its memory
    optimizer_states: float = 2  # tensors as large as each trained parameter: Adam has 2

    def __attrs_post_init__(self) -> None:
        if not (self.flops > 0 and self.bandwidth > 0 and self.optimizer_states >= 0):
            raise ShardingError(f"{self} needs flops and a bandwidth above 0, and 0 or more optimizer states")

    def seconds(self, work: Work) -> float:
        return max(work.flops / self.flops, work.traffic / self.bandwidth)

    def update_seconds(self, nbytes: int) -> float:
        """An optimizer step reads the gradient, and reads and writes the parameter and each state."""
        return nbytes * (3 + 2 * self.optimizer_states) / self.bandwidth


USUAL_HARDWARE = Hardware()
