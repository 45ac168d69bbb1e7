"""Per-shard functions of shardlang's own, for the ops whose ranks must talk: a ring, a scan, a token dispatch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.core.spec import Spec
from shardlang.spmd import op
from shardlang.spmd.shard_map import TENSOR, Arguments, MapCall
from shardlang.tensor.wrappers import is_transformed


def per_shard(
    fn: Callable[..., Any],
    tensors: Sequence[torch.Tensor],
    layouts: Sequence[Layout],
    out_specs: Sequence[Spec | str],
    *constants: Hashable,
    needs_data: bool = False,
) -> Sequence[torch.Tensor]:
    """The results of `fn(*shards, *constants)`, a tuple, as `shard_map` gives them. `tensors` are moved to `layouts`.

    At least one tensor is sharded, and `fn` writes to none. Its collectives count as moves that nobody asked for, and
    its replicas are not compared. Above autograd it is differentiable; an aten op's backward op needs its own function.

    A function that `needs_data`, such as one that sends rows by their indices, must run on fake tensors too: there it
    assumes a typical case, for `price`. Its results' shapes must not depend on the data. `jit` calls it at each step.
    """
    key = (fn, tuple(layouts), tuple(out_specs), constants, needs_data, tensors[0].device)
    if any(map(is_transformed, tensors)) and not _torch.is_below_autograd():
        return op.apply(_KernelCall(*key), tensors)
    with torch.no_grad(), _torch.without_autocast():
        return op.run(_repeated_call(*key), tensors)


class _KernelCall(MapCall):
    is_users = False

    def __init__(
        self,
        fn: Callable[..., Any],
        layouts: tuple[Layout, ...],
        out_specs: tuple[Spec | str, ...],
        constants: tuple,
        needs_data: bool,
        device: torch.device,
    ) -> None:
        leaves, tree = _torch.tree_flatten((*[TENSOR] * len(layouts), *constants))
        super().__init__(fn.__name__.strip("_"), fn, Arguments(leaves, tree, {}), layouts, out_specs, device)
        self.needs_data = needs_data


_repeated_call = functools.lru_cache(maxsize=256)(_KernelCall)  # so that equal layers share one trace
