"""Mixed precision: while a module runs, its float parameters read as casts of themselves.

Each module gets a `CastingForward`, which marks the time of the call, and keeps its parameters in a
`CastingParameters`, which gives casts during that time. A weight is cast when it is first read, by whichever module.
Casting all of them at the start would put their backward ops last, and so hold back every gradient's reduction.
"""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import nn

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.nn.batch_trees import leaves_by_path, with_leaves
from shardlang.rules.traits import Precision
from shardlang.tensor.lazy_casts import lazy_cast, was_written_to

Tensor = torch.Tensor
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_CASTS = "shardlang.casts"  # the thread's cell that holds a `_Casts` while a module runs
_PARAMETER = "_shardlang_parameter"  # on a cast, what it was made from
_Casts = dict[tuple[int, torch.dtype, bool], Tensor]  # by the parameter's id, the dtype and the grad mode


def read_dtype(value: Any, option: str) -> torch.dtype | None:
    """A dtype or its name, as a configuration file would give it."""
    if isinstance(value, str):
        name = value.strip().lower().removeprefix("torch.")
        value = getattr(torch, {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(name, name), value)
    if value is not None and not any(value is dtype for dtype in DTYPES):
        raise ShardingError(f"{option}={value!r} is no dtype to compute in: use one of {', '.join(map(str, DTYPES))}")
    return value


def precision_from(compute_dtype: Any, reduce_dtype: Any) -> Precision:
    return Precision(read_dtype(compute_dtype, "compute_dtype"), read_dtype(reduce_dtype, "reduce_dtype"))


def compute_in(model: nn.Module, dtype: torch.dtype | None) -> None:
    """From now on `model`, and each module in it, computes as if its float parameters had `dtype`."""
    if dtype is None:
        return
    for module in model.modules():
        state = vars(module)
        table, forward = state["_parameters"], state.get("forward")
        if table and not _keeps_statistics(module):
            state["_parameters"] = CastingParameters(getattr(table, "__wrapped__", table), dtype)
        if type(module).forward is not nn.Module.forward and next(module.parameters(), None) is not None:
            inner = forward.inner if isinstance(forward, CastingForward) else forward
            state["forward"] = CastingForward(module, inner, dtype)


@contextlib.contextmanager
def computing_in(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """The same, for the length of a block."""
    before = [(vars(module), vars(module)["_parameters"], vars(module).get("forward")) for module in model.modules()]
    compute_in(model, dtype)
    try:
        yield
    finally:
        for state, table, forward in before:
            state["_parameters"] = table
            state.pop("forward", None)
            if forward is not None:
                state["forward"] = forward


def _keeps_statistics(module: nn.Module) -> bool:
    """Batch norm's kernels take a narrow input, but want its weights in the dtype of its running statistics."""
    return isinstance(getattr(module, "running_mean", None), Tensor)


def _is_recomputing() -> bool:
    return _torch.backward_node() is not None and torch.is_grad_enabled()


class CastingParameters(MutableMapping[str, Any]):
    """A module's `_parameters`. The parameters themselves are in `__wrapped__`, where `jit` finds them."""

    def __init__(self, parameters: dict[str, Any], dtype: torch.dtype) -> None:
        self.__wrapped__, self.dtype = parameters, dtype
        # A checkpoint runs its function again outside any call, and must then read what it read the first time.
        self._cast_in_checkpoint: dict[str, bool] = {}

    def __getitem__(self, name: str) -> Any:
        parameter = self.__wrapped__[name]
        if parameter is None or parameter.dtype is self.dtype or not parameter.is_floating_point():
            return parameter
        casts: _Casts | None = _torch.thread_cell(_CASTS)[0]
        if _is_recomputing():
            casts = {} if casts is None and self._cast_in_checkpoint.get(name) else casts
        elif _torch.saving_is_hooked() or _torch.in_custom_forward():
            self._cast_in_checkpoint[name] = casts is not None
        if casts is None:
            return parameter
        key = id(parameter), self.dtype, torch.is_grad_enabled()
        if key not in casts:
            casts[key] = lazy_cast(parameter, self.dtype)
            setattr(casts[key], _PARAMETER, parameter)
        return casts[key]

    def __setitem__(self, name: str, value: Any) -> None:
        """Code that swaps a parameter for a while, as `functional_call` does, puts back the cast that it read."""
        self.__wrapped__[name] = getattr(value, _PARAMETER, value)

    def __delitem__(self, name: str) -> None:
        del self.__wrapped__[name]

    def __contains__(self, name: object) -> bool:
        return name in self.__wrapped__

    def __iter__(self) -> Iterator[str]:
        return iter(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __reduce__(self) -> tuple:
        return CastingParameters, (self.__wrapped__, self.dtype)

    def copy(self) -> CastingParameters:
        return CastingParameters(dict(self.__wrapped__), self.dtype)


class CastingForward:
    """The `forward` of one module. `inner` is the one that the instance had before, if any."""

    def __init__(self, module: nn.Module, inner: Callable[..., Any] | None, dtype: torch.dtype) -> None:
        self.module, self.inner, self.dtype = module, inner, dtype
        self._was_outermost = True  # in its last call outside backward, which a checkpoint may repeat

    def __reduce__(self) -> tuple:
        return CastingForward, (self.module, self.inner, self.dtype)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.inner or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __name__(self) -> str:
        return "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_outermost = _torch.thread_cell(_CASTS)[0] is None
        if not _is_recomputing():
            self._was_outermost = is_outermost
        if self._refuses_other_dtypes() or (is_outermost and self._was_outermost and self._starts_uncast(args, kwargs)):
            inputs: dict[int, Tensor] = {}
            args = tuple(_cast_floats(value, self.dtype, inputs) for value in args)
            kwargs = {name: _cast_floats(value, self.dtype, inputs) for name, value in kwargs.items()}
        if not is_outermost:
            return self.__wrapped__(*args, **kwargs)
        casts: _Casts = {}
        with _torch.in_thread_cell(_CASTS, casts):
            result = self.__wrapped__(*args, **kwargs)
        for cast in filter(was_written_to, casts.values()):
            name = getattr(getattr(cast, _PARAMETER), "_shardlang_name", f"a weight of shape {tuple(cast.shape)}")
            warnings.warn(
                f"{type(self.module).__name__}.forward wrote to {name}, and under compute_dtype that changed only its "
                "cast. To keep such a value, make it a buffer, or write to it outside forward.",
                stacklevel=1,
            )
        return result

    def _refuses_other_dtypes(self) -> bool:
        """Whether it is one of PyTorch's own layers, which would raise if its input's dtype were not its weights'."""
        module = self.module
        has_casts = isinstance(vars(module)["_parameters"], CastingParameters)
        is_pytorchs = type(module).forward.__module__.startswith("torch.nn.")
        return has_casts and is_pytorchs and not isinstance(module, nn.RMSNorm)

    def _starts_uncast(self, args: tuple, kwargs: dict) -> bool:
        """If the first tensor is tokens, or is cast already, then the caller has chosen the others' dtypes too."""
        leaves = (leaf for value in (*args, *kwargs.values()) for leaf in leaves_by_path(value).values())
        return _needs_cast(next((leaf for leaf in leaves if isinstance(leaf, Tensor)), None), self.dtype)


def _needs_cast(value: Any, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype is not dtype and value.is_floating_point()


def _cast_floats(argument: Any, dtype: torch.dtype, casts: dict[int, Tensor]) -> Any:
    """A tensor that appears twice stays one, as attention's query and key may. A container is copied only if needed."""
    if isinstance(argument, Tensor):
        if _needs_cast(argument, dtype) and id(argument) not in casts:
            casts[id(argument)] = argument.to(dtype)
        return casts.get(id(argument), argument)
    leaves = leaves_by_path(argument)
    changed = {path: _cast_floats(leaf, dtype, casts) for path, leaf in leaves.items() if _needs_cast(leaf, dtype)}
    return with_leaves(argument, leaves | changed) if changed else argument
