"""`from_shards`: a sharded tensor from boxes of any size, held by any rank."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch

from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh, as_sizes
from shardlang.core.spec import Spec
from shardlang.plans.steps import Exchange, Plan
from shardlang.runtime import job
from shardlang.runtime.devices import resolved
from shardlang.tensor import checks
from shardlang.tensor.actions import start
from shardlang.tensor.factories import allocate
from shardlang.tensor.held import Form, Held, dense_form
from shardlang.tensor.placing import relay
from shardlang.tensor.primitive import primitive
from shardlang.tensor.sharded import ShardedTensor, wrap

MAX_BOXES = 1 << 14


def _offsets(offsets: Any) -> tuple[int, ...]:
    return as_sizes(offsets, "a shard's offsets")


@attrs.frozen(eq=False)
class Shard:
    """A plain tensor, and where its first element lies in the whole one."""

    tensor: torch.Tensor = attrs.field(validator=attrs.validators.instance_of(torch.Tensor))
    offsets: tuple[int, ...] = attrs.field(converter=_offsets)


class _Box(NamedTuple):
    rank: int
    offsets: Sequence[int]
    sizes: Sequence[int]
    dtype: str
    requires_grad: bool
    device: str

    def __str__(self) -> str:
        return f"rank {self.rank}'s box {_span(self.offsets, np.add(self.offsets, self.sizes))}"


def from_shards(shards: Iterable[Shard], shape: Sequence[int], spec: Spec | str, mesh: Mesh) -> ShardedTensor:
    """The tensor of `shape` that the ranks' boxes tile. A rank passes any number of them. Differentiable."""
    shards, transport = list(shards), checks.transport(mesh)
    if not all(isinstance(s, Shard) and not isinstance(s.tensor, ShardedTensor) for s in shards):
        raise TypeError("from_shards takes a list of Shard(tensor, offsets), with plain tensors")
    layout = Layout(shape, spec, mesh)
    own = list(map(_described, shards))
    shared = transport.share(mesh, f"from_shards as {layout!r}", lambda: own) or [own]
    boxes = [_Box(rank, *row) for rank, rows in zip(sorted(mesh.ranks), shared, strict=False) for row in rows]
    _check_tiling(boxes, layout.shape)
    dtype = getattr(torch, boxes[0].dtype.removeprefix("torch.")) if boxes else torch.get_default_dtype()
    device = transport.device(mesh) or (torch.device(boxes[0].device) if boxes else job.device(mesh))
    if shards and shards[0].tensor.device.type == device.type and transport.device(mesh) is None:
        device = shards[0].tensor.device
    form = dense_form(layout.with_dtype(dtype), resolved(device), transport)
    # A rank with no box of its own must still take part in the backward pass.
    joiner = torch.empty(0, requires_grad=any(box.requires_grad for box in boxes))
    tensors = (shard.tensor.to(form.device).resolve_conj().resolve_neg() for shard in shards)
    tiled = _Tile.apply(boxes, form.with_layout(form.layout.reduced()), joiner, *tensors)
    return relay(tiled, form) if layout.pending else tiled


def _described(shard: Shard) -> list[Any]:
    """The fields of its `_Box`, less the rank."""
    tensor = shard.tensor
    return [shard.offsets, tensor.shape, str(tensor.dtype), tensor.requires_grad, tensor.device.type]


def _alone(box: _Box, form: Form) -> Form:
    layout = Layout.whole(box.sizes, Mesh(1, ranks=[box.rank]), form.dtype)
    return dense_form(layout, form.device, form.transport)


def _window(src: Form, dst: Form, shift: Iterable[int]) -> Plan:
    axes = tuple(range(dst.layout.mesh.ndim))
    return Plan(src.layout, dst.layout, (Exchange(src.layout, dst.layout, axes, tuple(shift)),))


@primitive
def _from_shards(boxes: list[_Box], form: Form, *tensors: torch.Tensor) -> ShardedTensor:
    result, own, jobs = allocate(form), iter(tensors), []
    for box in boxes:
        source = _alone(box, form)
        held = Held(source, [next(own) for _ in source.positions])
        jobs.append((held, _window(source, form, (-offset for offset in box.offsets)), result))
    if jobs:
        start(jobs, explicit=True)()
    return wrap(result)


class _Tile(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxes: list[_Box], form: Form, joiner: torch.Tensor, *tensors: torch.Tensor) -> ShardedTensor:
        ctx.boxes, ctx.form = boxes, form
        return _from_shards(boxes, form, *tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        held, targets = relay(grad, ctx.form)._held, [_alone(box, ctx.form) for box in ctx.boxes]
        jobs = [(held, _window(ctx.form, t, box.offsets), t) for box, t in zip(ctx.boxes, targets, strict=True)]
        return None, None, None, *(shard for part in start(jobs, explicit=True)() for shard in part.shards)


def _span(low: Iterable[int], high: Iterable[int]) -> str:
    return "[" + ", ".join(f"{a}:{b}" for a, b in zip(low, high, strict=True)) + "]"


def _check_tiling(boxes: list[_Box], shape: tuple[int, ...]) -> None:
    advice = f"The boxes must cover shape {shape} exactly once."
    if len(boxes) > MAX_BOXES:
        raise ShardingError(f"from_shards takes at most {MAX_BOXES:,} boxes, not {len(boxes):,}: join neighbours first")
    for box in boxes:
        if not len(box.offsets) == len(box.sizes) == len(shape):
            raise ShardingError(
                f"rank {box.rank} has a box of shape {tuple(box.sizes)} at {tuple(box.offsets)}: "
                f"give each one a size and an offset for every dimension of {shape}"
            )
        if not all(0 <= at <= n - size for at, size, n in zip(box.offsets, box.sizes, shape, strict=True)):
            raise ShardingError(f"{box} reaches outside the tensor. {advice}")
        if box.dtype != boxes[0].dtype:
            raise ShardingError(f"{box} is {box.dtype}, and {boxes[0]} is {boxes[0].dtype}: give all one dtype")
    lows = np.array([box.offsets for box in boxes], dtype=np.int64).reshape(len(boxes), len(shape))
    highs = lows + np.array([box.sizes for box in boxes], dtype=np.int64).reshape(lows.shape)

    def shares(low: Any, high: Any, count: int) -> np.ndarray:
        """How many elements of that region each of the first `count` boxes has."""
        return (np.minimum(highs[:count], high) - np.maximum(lows[:count], low)).clip(0).prod(axis=1)

    for i, box in enumerate(boxes):
        for j in shares(lows[i], highs[i], i).nonzero()[0].tolist():
            both = _span(np.maximum(lows[i], lows[j]), np.minimum(highs[i], highs[j]))
            raise ShardingError(f"{boxes[j]} and {box} overlap in {both}. {advice}")
    low, high = np.zeros(len(shape), dtype=np.int64), np.array(shape, dtype=np.int64)
    if shares(low, high, len(boxes)).sum() == math.prod(shape):
        return
    while (inside := shares(low, high, len(boxes))).any():  # cut at a box's edge, and keep a side with a gap
        i = int(inside.argmax())
        dim, edge = next((d, e) for d in range(len(shape)) for e in (lows[i, d], highs[i, d]) if low[d] < e < high[d])
        middle = np.where(np.arange(len(shape)) == dim, edge, high)
        if shares(low, middle, len(boxes)).sum() < (middle - low).prod():
            high = middle
        else:
            low[dim] = edge
    raise ShardingError(f"the boxes leave a gap: none covers {_span(low, high)}. {advice}")
