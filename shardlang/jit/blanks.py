"""Tensors without data, and the block in which they are used."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch

from shardlang import _torch
from shardlang.rules.call import Result, leaves
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import observers
from shardlang.tensor.local_shards import LocalShards, TensorMeta
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current

AbstractValue: TypeAlias = TensorMeta | Result  # all of a sharded or a plain tensor but its data


def abstract_value(tensor: torch.Tensor) -> AbstractValue:
    if isinstance(tensor, ShardedTensor):
        return current(tensor._local).meta.on(NO_DATA)
    return Result(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)


def abstract_tensor(like: AbstractValue) -> torch.Tensor:
    """A tensor without data. A plain one is fake, so this needs `without_data`."""
    if isinstance(like, TensorMeta):
        return wrap(LocalShards(like, []))
    return torch.empty_strided(like.shape, like.stride, dtype=like.dtype, device=like.device)


@contextlib.contextmanager
def without_data(*watching: observers.Observer) -> Iterator[contextlib.ExitStack]:
    """A block that computes nothing, draws nothing, and is seen by these observers alone."""
    grad = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.random.fork_rng([]),
        observers.observing(*watching, alone=True),
        _torch.without_modes(),
        _torch.FakeTensorMode(allow_non_fake_inputs=True),
        contextlib.ExitStack() as stack,
    ):
        if _torch.saving_is_hooked():  # a checkpoint around the call must not see the trace
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x))
        yield stack


def spare_generators(values: Any, stack: contextlib.ExitStack) -> None:
    for value in leaves(values):
        if isinstance(value, torch.Generator):
            stack.callback(value.set_state, value.get_state())
