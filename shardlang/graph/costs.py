"""What local compute costs, by a roofline."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.tensor.task import Task

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


def neutral_name(op: Any) -> str:
    """An op's name on any device: `attention` for all its kernels, and no overload."""
    name = str(op).removeprefix("aten.")
    if "_attention" in name:
        return "attention_backward" if "backward" in name else "attention"
    return name.partition(".")[0].replace("cudnn_", "native_") if str(op).startswith("aten.") else name


class Work(NamedTuple):
    """What the fullest rank does for one task."""

    flops: float
    traffic: int  # the bytes that it reads and writes

    @staticmethod
    def of(task: Task, layouts: Sequence[Layout]) -> Work:
        """`layouts` are those of the operands, and then of the results."""
        name = neutral_name(task.name)
        if task.offsets is not None or "empty" in name:
            return Work(0, 0)
        flops, shape = 0.0, lambda i: layouts[i].local_shape(0)
        if name in PRODUCTS:
            flops = 2 * math.prod(shape(-1)) * shape(-3)[-1]
        elif name.startswith("attention"):
            query = name != "attention"
            flops = (10 if query else 4) * math.prod(shape(query)) * shape(query + 1)[-2]
        elif name.startswith("convolution"):
            backward = name != "convolution"
            flops = (
                (4 if backward else 2) * math.prod(shape(0 if backward else -1)) * math.prod(shape(1 + backward)[1:])
            )
        partly_read = name in ("embedding", "index", "index_select", "gather", "nll_loss_forward")
        return Work(flops, sum(layout.nbytes for layout in layouts[partly_read:]))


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
