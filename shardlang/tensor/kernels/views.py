"""Views, and the ops that change a tensor's shape or memory in place."""

from __future__ import annotations

from typing import Any

import torch

from shardlang.core.errors import ShardingError
from shardlang.plans.planner import plan
from shardlang.rules.call import dense_stride, same_strides
from shardlang.rules.lookup import functional_twin
from shardlang.rules.placement import Site
from shardlang.tensor.dispatch import execute
from shardlang.tensor.execution import report_fallback
from shardlang.tensor.held import Held, form_of
from shardlang.tensor.mirrors import current, mirror, tie
from shardlang.tensor.registry import handler, kernel
from shardlang.tensor.sharded import ShardedTensor, rebind, wrap
from shardlang.tensor.writes import copy

aten = torch.ops.aten


@kernel("view")
def _view(site: Site, x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.view(site.shape)


@kernel("view_of_nothing")
def _view_of_nothing(site: Site, x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(site.shape)


@handler("copy_.default")
def _copy(op: Any, target: torch.Tensor, value: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return copy(target, value if value.layout == torch.strided else value.to_dense())


@handler("_reshape_alias")
def _reshape_alias(op: Any, x: ShardedTensor, size: list[int], stride: list[int]) -> torch.Tensor:
    return aten.view(x, size)


@handler("squeeze_ unsqueeze_ t_ transpose_ as_strided_")
def _reshape_in_place(op: Any, x: ShardedTensor, *args: Any, **kwargs: Any) -> ShardedTensor:
    twin: Any = functional_twin(op)
    rebind(x, twin(x, *args, **kwargs)._held)
    return x


@handler("resize_ resize_as_")
def _resize(op: Any, x: torch.Tensor, size: Any, memory_format: Any = None) -> torch.Tensor:
    size = torch.Size(size.shape if isinstance(size, torch.Tensor) else size)
    if not isinstance(x, ShardedTensor):
        return x.resize_(size, memory_format=memory_format)
    if x.shape != size:
        if not x.is_contiguous() and x.numel():
            raise ShardingError("resize_ reads one device's storage: call contiguous() on a sharded tensor first")
        flat: Any = x.view(-1)
        extra = size.numel() - x.numel()
        flat = aten.constant_pad_nd(flat, [0, extra]) if extra > 0 else flat[: size.numel()]
        rebind(x, flat.view(size)._held)
    return x


@handler("set_")
def _set(op: Any, x: torch.Tensor, source: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
    if args or kwargs or not (isinstance(x, ShardedTensor) and isinstance(source, ShardedTensor)):
        raise ShardingError("a sharded tensor has no single storage to set: use x.data = y, or x.copy_(y)")
    rebind(x, source._held.alias())
    return x


@handler("as_strided.default")
def _as_strided(op: Any, x: ShardedTensor, size: Any, stride: Any, storage_offset: int | None = None) -> Any:
    """Strides address one device's storage, so they are applied to a whole copy."""
    offset = 0 if storage_offset is None else storage_offset - int(x.storage_offset())
    dense = same_strides(x.shape, x.stride(), dense_stride(x.shape, x.stride()))
    if not offset and tuple(size) == x.shape and same_strides(size, stride, x.stride()):
        held = current(x._held)  # pooling to 1 x 1 does this, to mark its result as channels-last
        return wrap(held.alias(form_of(held.form.layout, tuple(stride), x.device, held.form.transport)))
    reach = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    if 0 not in size and not (dense and offset >= 0 and reach < x.numel()):
        raise ShardingError(
            "as_strided may address storage that is not this sharded tensor's own.\n"
            "  Call it on the base tensor, or on x.contiguous()."
        )
    held = current(x._held)
    whole = wrap(mirror(held, plan(held.form.layout, held.form.layout.gathered())))
    if not held.form.layout.replicated:
        report_fallback(op)
    return execute(op, (whole, size, stride, max(offset, 0)), {}, handle=False)


@handler("_conj _neg_view")
def _turned(op: Any, x: ShardedTensor) -> ShardedTensor:
    """PyTorch's lazy conjugate and negation are bits that shards cannot carry, so they are done now."""
    turn = aten._conj_physical if op is aten._conj.default else aten.neg

    def sync(target: Held, source: Held) -> None:
        copy(wrap(Held(target.form, target.shards)), turn(wrap(Held(source.form, source.shards))))

    held = current(x._held)
    result = turn(wrap(held))._held
    return wrap(tie(result, held, sync, lambda turned, source: sync(source, turned)))


@handler("is_same_size")
def _is_same_size(op: Any, x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.shape == y.shape


@handler("record_stream")
def _record_stream(op: Any, x: ShardedTensor, stream: Any) -> None:
    for shard in x._held.shards:
        shard.record_stream(stream)
