"""A weight in another dtype that holds no memory: its shards are cast for each op that reads them.

Autograd keeps the operands of a product until backward. With ordinary casts, that is a second copy of the model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardlang import _torch
from shardlang.rules.call import dense_stride, leaves_of
from shardlang.rules.schemas import is_view, written_names
from shardlang.tensor import dispatch, observers
from shardlang.tensor.gathers import note_cast
from shardlang.tensor.sharded import ShardedTensor

aten = torch.ops.aten
_DETACH, _CAST, _TRANSPOSE = aten.detach.default, aten._to_copy.default, aten.t.default


def lazy_cast(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`weight.to(dtype)`. A vector is too small to be worth casting twice, and a trace plans its own memory."""
    is_special = observers.tracing() or _torch.in_transform() or _torch.in_forward_mode()
    if not isinstance(weight, ShardedTensor) or weight.ndim < 2 or is_special or weight._local.meta.layout.pending:
        return weight.to(dtype)
    return _Cast.apply(weight, dtype)


def was_written_to(cast: torch.Tensor) -> bool:
    local = vars(cast).get("_local")
    return local is not None and local.memory.version > 0


class LazyCast(ShardedTensor):
    """A cast or a transpose of `_source`, which `_make` computes from it. It has `_local` only while an op runs.

    Whatever could keep or change its memory, such as a slice or a write, makes it an ordinary tensor for good.
    """

    _source: ShardedTensor
    _make: Callable[[ShardedTensor], ShardedTensor]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in (_TRANSPOSE, _DETACH) and _is_lazy(args[0]) and not torch.is_inference_mode_enabled():
            source, order = args[0], -1 if op is _TRANSPOSE else 1
            return _lazy(source, _calling(op), source.shape[::order], source.stride()[::order], source.dtype)
        if is_view(op) or written_names(op):
            return dispatch.dispatch(op, args, kwargs)
        filled: list[LazyCast] = []
        try:
            for tensor in leaves_of((args, kwargs), LazyCast):
                tensor._fill(filled)
            return dispatch.dispatch(op, args, kwargs)
        finally:
            for tensor in filled:
                del tensor._local

    def _fill(self, filled: list[LazyCast]) -> None:
        """Give it its shards, and add each tensor that had none to `filled`."""
        if _is_lazy(self):
            if isinstance(self._source, LazyCast):
                self._source._fill(filled)
            self._local = self._make(self._source)._local
            filled.append(self)

    def __getattr__(self, name: str) -> Any:
        if name != "_local":
            return super().__getattr__(name)
        self._fill([])
        return self._local

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _is_lazy(tensor: torch.Tensor) -> bool:
    return "_local" not in vars(tensor)


def _lazy(source: ShardedTensor, make: Callable, shape: Any, stride: Any, dtype: torch.dtype) -> LazyCast:
    tensor = _torch.make_wrapper(LazyCast, shape, stride, None, None, dtype, torch.strided, source.device)
    tensor._source, tensor._make = source, make
    return tensor


def _calling(op: Any) -> Callable[[ShardedTensor], ShardedTensor]:
    return lambda source: dispatch.dispatch(op, (source,), {})


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: ShardedTensor, dtype: torch.dtype) -> LazyCast:
        ctx.dtype, writes = weight.dtype, weight._local.memory.writes()

        def make(source: ShardedTensor) -> ShardedTensor:
            if source._local.memory.writes() != writes:
                raise RuntimeError(
                    f"a weight of shape {tuple(source.shape)} has been modified by an inplace operation since forward "
                    "read it. Run backward before the optimizer's step, or clone the weight."
                )
            result = dispatch.dispatch(_CAST, (source,), {"dtype": dtype})
            note_cast(result._local, source._local)
            return result

        return _lazy(weight, make, weight.shape, dense_stride(tuple(weight.shape), weight.stride()), dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad.to(ctx.dtype), None
