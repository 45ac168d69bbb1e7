"""Sharded tensors made in place: no rank ever allocates more than its shard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.runtime import job
from shardlang.runtime.devices import resolved
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import checks
from shardlang.tensor.actions import allocate
from shardlang.tensor.dispatch import primitive
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta, meta_of
from shardlang.tensor.sharded import ShardedTensor, wrap


def empty(shape: Sequence[int], spec: Spec | str, mesh: Mesh, **options: Any) -> ShardedTensor:
    """Uninitialised. All factories take `dtype`, `device`, `requires_grad`, `pin_memory` and `memory_format`."""
    return _make(shape, spec, mesh, None, **options)


def zeros(shape: Sequence[int], spec: Spec | str, mesh: Mesh, **options: Any) -> ShardedTensor:
    return _make(shape, spec, mesh, 0, **options)


def ones(shape: Sequence[int], spec: Spec | str, mesh: Mesh, **options: Any) -> ShardedTensor:
    return _make(shape, spec, mesh, 1, **options)


def full(shape: Sequence[int], value: complex, spec: Spec | str, mesh: Mesh, **options: Any) -> ShardedTensor:
    """Filled with `value`, whose type gives the dtype, as in `torch.full`."""
    dtype = torch.full((), value, dtype=options.pop("dtype", None), device="cpu").dtype
    return _make(shape, spec, mesh, value, dtype=dtype, **options)


def rand(shape: Sequence[int], spec: Spec | str, mesh: Mesh, **options: Any) -> ShardedTensor:
    """Uniform on [0, 1). The values depend on the seed, and not on the mesh or the spec."""
    return _random(torch.Tensor.uniform_, shape, spec, mesh, **options)


def randn(shape: Sequence[int], spec: Spec | str, mesh: Mesh, **options: Any) -> ShardedTensor:
    """Standard normal. The values depend on the seed, and not on the mesh or the spec."""
    return _random(torch.Tensor.normal_, shape, spec, mesh, **options)


def abstract(layout: Layout, device: torch.device | str = "cpu") -> ShardedTensor:
    """A tensor with a layout and no data. Ops on it are planned and recorded, and compute nothing."""
    return wrap(LocalShards(dense_meta(layout, torch.device(device), NO_DATA), []))


def _random(
    fill: Any,
    shape: Any,
    spec: Any,
    mesh: Mesh,
    *,
    generator: Any = None,
    requires_grad: bool = False,
    **options: Any,
) -> ShardedTensor:
    return fill(_make(shape, spec, mesh, None, **options), generator=generator).requires_grad_(requires_grad)


def _make(
    shape: Sequence[int],
    spec: Spec | str,
    mesh: Mesh,
    value: complex | None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> ShardedTensor:
    layout, transport = Layout(shape, spec, mesh, dtype or torch.get_default_dtype()), checks.transport(mesh)
    place = torch.device(device or ("cpu" if pin_memory else job.device(mesh)))
    stride = torch.empty(layout.shape, device="meta", memory_format=memory_format).stride()
    meta = meta_of(layout, stride, resolved(place), transport)
    made = _empty(meta, pin_memory) if value is None else _filled(meta, value, pin_memory)
    return made.requires_grad_(requires_grad)


@primitive
def _empty(meta: TensorMeta, pinned: bool) -> ShardedTensor:
    return wrap(allocate(meta, None, pinned))


@primitive
def _filled(meta: TensorMeta, value: complex, pinned: bool) -> ShardedTensor:
    return wrap(allocate(meta, value, pinned))
