"""The one cost model, for eager ops, `jit`, `price` and `auto_shard`: local work is priced by a roofline.

A plan knows the price of its own messages, as `Plan.seconds`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_PARTLY_READ = ("embedding", "index", "index_select", "gather", "nll_loss_forward")  # their first operand


def neutral_name(op: Any) -> str:
    """An op's name on any device: `attention` for all its kernels, and no overload."""
    name = str(op).removeprefix("aten.")
    if "_attention" in name:
        return "attention_backward" if "backward" in name else "attention"
    return name.partition(".")[0].replace("cudnn_", "native_") if str(op).startswith("aten.") else name


class Work(NamedTuple):
    """What the fullest rank does for one op."""

    flops: float = 0
    traffic: int = 0  # the bytes that it reads and writes

    @staticmethod
    def of(op: Any, layouts: Sequence[Layout]) -> Work:
        """For an op that is not a view. `layouts` are those of its operands, and then of its results."""
        name = neutral_name(op)
        if "empty" in name:
            return Work()
        touched = layouts[1:] if name in _PARTLY_READ else layouts
        return Work(_flops(name, [x.local_shape(0) for x in layouts]), sum(x.nbytes for x in touched))


def _flops(name: str, shapes: list[tuple[int, ...]]) -> float:
    if name in PRODUCTS:
        return 2 * math.prod(shapes[-1]) * shapes[-3][-1]
    if name == "attention":  # two products of queries and keys; backward has five
        return 4 * math.prod(shapes[0]) * shapes[1][-2]
    if name == "attention_backward":
        return 10 * math.prod(shapes[1]) * shapes[2][-2]
    if name == "convolution":
        return 2 * math.prod(shapes[-1]) * math.prod(shapes[1][1:])
    if name == "convolution_backward":
        return 4 * math.prod(shapes[0]) * math.prod(shapes[2][1:])
    return 0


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
