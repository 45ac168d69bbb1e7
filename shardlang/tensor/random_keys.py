"""Random keys. Each random op takes one number from PyTorch's generator, the same on every rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.rules.call import Call
from shardlang.runtime.devices import generators
from shardlang.tensor import observers
from shardlang.tensor.local_shards import TensorMeta

SEEDED_ALIKE = "shardlang.seeded_alike"  # the thread's cell that is set while the ranks need not compare their keys


class Key(int):
    """A drawn key. Its type tells `jit` to draw it afresh at each run."""


def fresh_key(generator: torch.Generator | None = None) -> int:
    with _torch.without_modes():
        device = generator.device if generator else "cpu"
        return int(torch.randint(1 << 62, (), generator=generator, device=device))


def draw_key(meta: TensorMeta, generator: torch.Generator | None = None, steady: bool = False) -> Key:
    """The next key. The ranks compare every key, except `steady` ones, which recur at each step."""
    key = fresh_key(generator)
    if meta.device.type != "meta" and not _torch.thread_cell(SEEDED_ALIKE)[0]:
        key = meta.transport.draw(meta.layout.mesh, key, steady and generator is None)
    drawn = Key(key)
    for observer in observers.active():
        observer.drew(drawn, meta, generator, steady)
    return drawn


def key_tensor(key: int, device: torch.device) -> torch.Tensor:
    """The key twice. A compiled kernel takes their difference as a zero that no compiler can foresee."""
    return torch.full((2,), key, dtype=torch.int64, device=device)


def is_random(call: Call) -> bool:
    tagged = torch.Tag.nondeterministic_seeded in getattr(call.op, "tags", ())
    return tagged and call.get("dropout_p") != 0


def draws(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """The same, of a call on plain tensors."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and is_random(Call(op, tuple(args), kwargs))


def shard_seed(key: int, shard: int) -> int:
    return (key + shard * 0x9E3779B97F4A7C15) % (1 << 63)


def seeded(key: int, shard: int, device: torch.device, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a kernel that draws for itself: alike on replicas, and independently on other shards."""
    states = [(generator, generator.get_state()) for generator in generators(device)]
    for generator, _ in states:
        generator.manual_seed(shard_seed(key, shard))
    try:
        return fn(*args, **kwargs)
    finally:
        for generator, state in states:
            generator.set_state(state)
