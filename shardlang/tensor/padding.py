"""Zero padding that a tensor remembers.

The original lengths ride on a subclass, which hands them on only through the calls that keep a tensor's
shape and meaning. A module that is given a padded tensor gets hooks that keep its state dict unpadded.
"""

from __future__ import annotations

import copy
import functools
import operator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.tensor.sharded import ShardedTensor

T = TypeVar("T", bound=torch.Tensor)

_KEEPING = {"detach", "clone", "to", "type", "type_as", "contiguous", "pin_memory", "cpu", "cuda"}
_KEEPING |= {"float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool", "cfloat", "cdouble"}
_RESHAPING = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "resize_", "as_strided_", "set_"}


def pad(x: T, length: int, dim: int) -> T:
    """`x` with zeros added along `dim`, up to `length`. Differentiable; a parameter gives a new parameter."""
    dim, length = _checked_dim(x, dim), operator.index(length)
    if length < x.shape[dim]:
        raise ShardingError(
            f"cannot pad dimension {dim} of shape {tuple(x.shape)} to {length}: give {x.shape[dim]} or more"
        )
    amounts = [0, 0] * (x.ndim - dim - 1) + [0, length - x.shape[dim]]
    return _like(x, torch.constant_pad_nd(x, amounts), {dim: x.shape[dim], **_origins(x)})


def as_padded(x: T, origin_length: int, dim: int) -> T:
    """A view of `x` that counts everything past `origin_length` along `dim` as padding."""
    dim, origin_length = _checked_dim(x, dim), operator.index(origin_length)
    if not 0 <= origin_length <= x.shape[dim]:
        raise ShardingError(
            f"dimension {dim} of shape {tuple(x.shape)} cannot have had length {origin_length}: "
            f"give 0 to {x.shape[dim]}"
        )
    return _like(x, x.view_as(x), {**_origins(x), dim: origin_length})


def unpad(x: T) -> T:
    """A view of `x` without its padding; `x` itself if it has none."""
    result: Any = x
    for dim, length in _origins(x).items():
        result = result.narrow(dim, 0, length)
    return result


def is_padded(x: torch.Tensor) -> bool:
    return bool(_origins(x))


def pad_like(value: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """`value`, padded as `model` is along each dimension where it has `model`'s original length."""
    for dim, length in _origins(model).items():
        if value.ndim == model.ndim and value.shape[dim] == length:
            value = pad(value.detach(), model.shape[dim], dim)
    return value


def unpad_like(value: Any, model: torch.Tensor) -> Any:
    """A view of `value` without `model`'s padding, if it has `model`'s shape."""
    for dim, length in _origins(model).items() if getattr(value, "shape", None) == model.shape else ():
        value = value.narrow(dim, 0, length)
    return value


def carry(source: torch.Tensor, result: T) -> T:
    """Give `result`, a new tensor with `source`'s shape and values, the same original lengths."""
    return _marked(result, _origins(source)) if is_padded(source) else result


def bare(x: torch.Tensor) -> torch.Tensor:
    """A plain tensor without its original lengths, so that copies of its parts do not claim them."""
    return x.as_subclass(torch.Tensor) if type(x) is PaddedTensor else x


class _Padded:
    @classmethod
    def __torch_function__(cls, fn: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        below: Any = ShardedTensor.__torch_function__
        overridden = below is not _torch.no_torch_function and any(issubclass(t, ShardedTensor) for t in types)
        with _torch.without_subclass_functions():
            result = below(fn, types, args, kwargs) if overridden else fn(*args, **kwargs or {})
            name, source = getattr(fn, "__name__", ""), args[0] if args else None
            if name in _RESHAPING and isinstance(source, _Padded):
                source.__dict__.pop("_padding", None)
            keeps = name in _KEEPING or getattr(fn, "__self__", None) is torch.Tensor.data
            return carry(source, result) if keeps and isinstance(result, torch.Tensor) else result  # type: ignore[arg-type]


class PaddedTensor(_Padded, torch.Tensor):
    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin


class PaddedShardedTensor(_Padded, ShardedTensor):
    pass


_torch.allow_foreach(PaddedTensor)
_torch.allow_foreach(PaddedShardedTensor)


def _origins(x: Any) -> dict[int, int]:
    """The original length of each padded dimension. They lapse if `x.data = y` changes the shape."""
    if not isinstance(x, _Padded):
        return {}
    shape, origins = x.__dict__.get("_padding", (None, {}))
    return origins if shape == tuple(x.shape) else {}  # type: ignore[attr-defined]


def _marked(fresh: T, origins: dict[int, int]) -> T:
    _watch_modules()
    fresh.__dict__["_padding"] = (tuple(fresh.shape), origins)
    fresh.__class__ = PaddedShardedTensor if isinstance(fresh, ShardedTensor) else PaddedTensor  # type: ignore[assignment]
    return fresh


def _like(x: T, fresh: torch.Tensor, origins: dict[int, int]) -> T:
    fresh = _marked(fresh, origins)
    return nn.Parameter(fresh, x.requires_grad) if isinstance(x, nn.Parameter) else fresh  # type: ignore[return-value]


def _checked_dim(x: torch.Tensor, dim: int) -> int:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"padding takes a torch.Tensor, not {type(x).__name__}")
    if not -x.ndim <= operator.index(dim) < x.ndim:
        raise ShardingError(f"shape {tuple(x.shape)} has no dimension {dim}: it has {x.ndim}, counted from 0 or -1")
    return dim % x.ndim


@functools.cache
def _watch_modules() -> None:
    register_module_parameter_registration_hook(_on_registration)
    register_module_buffer_registration_hook(_on_registration)


def _on_registration(module: nn.Module, name: str, tensor: Any) -> None:
    if is_padded(tensor) and not module.__dict__.get("_shardlang_unpads"):
        module.__dict__["_shardlang_unpads"] = True
        module.register_state_dict_post_hook(_unpad_state)
        module.register_load_state_dict_pre_hook(_pad_state)


def _padded_entries(module: nn.Module, state: dict[str, Any], prefix: str) -> list[tuple[str, torch.Tensor]]:
    own = [*module.named_parameters(recurse=False, remove_duplicate=False), *module.named_buffers(recurse=False)]
    return [
        (prefix + name, t) for name, t in own if is_padded(t) and isinstance(state.get(prefix + name), torch.Tensor)
    ]


def _unpad_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key, _ in _padded_entries(module, state, prefix):
        state[key] = unpad(state[key])


def _pad_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for key, tensor in _padded_entries(module, state, prefix):
        state[key] = pad_like(state[key], tensor)
