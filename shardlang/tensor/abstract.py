"""Tensors without data. Tracing, lowering, pricing and advice all run the ordinary dispatch on them."""

from __future__ import annotations

import contextlib
import cProfile
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

from shardlang import _torch
from shardlang.core.errors import EscapedError, user_line
from shardlang.rules.call import Result, leaves
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import observers
from shardlang.tensor.local_shards import LocalShards, TensorMeta
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.wrappers import innermost
from shardlang.tensor.write_through import current

AbstractValue: TypeAlias = TensorMeta | Result  # all of a sharded or a plain tensor but its data


def abstract_value(tensor: torch.Tensor) -> AbstractValue:
    if isinstance(inner := innermost(tensor), ShardedTensor):
        return current(inner._local).meta.on(NO_DATA)
    return Result(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def abstract_tensor(meta: AbstractValue) -> torch.Tensor:
    """A tensor without data. A plain one is a fake tensor, so it needs `without_data(plain=True)`."""
    if isinstance(meta, TensorMeta):
        return wrap(LocalShards(meta, []))
    return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=meta.device)


@contextlib.contextmanager
def without_data(*watching: observers.Observer, plain: bool = False) -> Iterator[contextlib.ExitStack]:
    """A block that leaves the random stream as it was, and that only these observers see.

    With `plain`, plain tensors have no data in it either.
    """
    grad = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.random.fork_rng([]),
        observers.observing(*watching, alone=True),
        observers.differentiating(),
        _torch.without_modes(),
        _torch.outside_transforms(),
        contextlib.ExitStack() as stack,
    ):
        if plain:
            stack.enter_context(_torch.FakeTensorMode(allow_non_fake_inputs=True))
        if _torch.saving_is_hooked():  # a checkpoint around the block must not see it
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x))
        yield stack


def spare_generators(values: Any, stack: contextlib.ExitStack) -> None:
    """Put the generators among `values` back as they are now, when the block of `stack` ends."""
    for value in leaves(values):
        if isinstance(value, torch.Generator):
            stack.callback(value.set_state, value.get_state())


@contextlib.contextmanager
def profiled(callback: Callable[..., None] | None) -> Iterator[None]:
    """Make `callback` this thread's profiler for the block."""
    before = sys.getprofile()
    sys.setprofile(callback)
    try:
        yield
    finally:
        if isinstance(before, cProfile.Profile):
            before.enable()
        else:
            sys.setprofile(before)


class EscapedTensor(torch.Tensor):
    """What a traced tensor becomes once its trace is over, so that a copy that someone kept is never taken for data."""

    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise escaped_error()

    def __getattr__(self, name: str) -> Any:
        if hasattr(ShardedTensor, name):
            raise escaped_error()
        raise AttributeError(name)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"EscapedTensor(shape={tuple(self.shape)})"


def mark_escaped(tensor: torch.Tensor) -> None:
    if isinstance(tensor, ShardedTensor | _torch.FakeTensor):
        vars(tensor).clear()
        tensor.__class__ = EscapedTensor  # type: ignore[assignment]


def escaped_error() -> EscapedError:
    return EscapedError(
        f"a tensor that jit traced is used at {user_line()}, after its trace. It has no data.\n"
        "  The function kept it somewhere, such as in a cache or a list: return it instead, or make it outside."
    )
