"""Sharded tensors made in place: no rank ever allocates more than its shard."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.core import cuts as cutting
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.runtime import job
from shardlang.runtime.devices import resolved
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import checks, history
from shardlang.tensor.actions import LocalCall, Task, allocate, compute
from shardlang.tensor.dispatch import primitive
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta, meta_of
from shardlang.tensor.placing import redistribute
from shardlang.tensor.sharded import ShardedTensor, wrap

SMALL_RANGE = 1 << 15  # elements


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
    return _random(torch.Tensor.uniform_, torch.rand_like, shape, spec, mesh, **options)


def randn(shape: Sequence[int], spec: Spec | str, mesh: Mesh, **options: Any) -> ShardedTensor:
    """Standard normal. The values depend on the seed, and not on the mesh or the spec."""
    return _random(torch.Tensor.normal_, torch.randn_like, shape, spec, mesh, **options)


def arange(*args: Any, **options: Any) -> ShardedTensor:
    """`arange([start,] end, [step,] spec, mesh)`: the values and the dtype of `torch.arange`.

    Of more than 32,768 floats, each is rounded once from float64. PyTorch's may differ from those in the last bit.
    """
    given = [*args, *(options.pop(name) for name in ("spec", "mesh") if name in options)]
    bounds, where = given[:-2], given[-2:]
    if "step" in options:
        bounds = [0] * (len(bounds) == 1) + [*bounds, options.pop("step")]
    if not 1 <= len(bounds) <= 3 or not all(isinstance(bound, numbers.Real) for bound in bounds):
        raise TypeError('arange takes one to three numbers, a spec and a mesh, as in arange(0, 10, 2, "S0", mesh)')
    spec, mesh = where
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    model = torch.arange(start, end, step, dtype=options.pop("dtype", None), device="meta")

    def values(index: torch.Tensor) -> torch.Tensor:
        if not model.is_floating_point():
            return index * int(step) + int(start)
        if len(model) <= SMALL_RANGE:  # how PyTorch rounds depends on its kernel, so ask that
            return torch.arange(start, end, step, dtype=model.dtype, device=index.device)[index]
        return index.double() * float(step) + float(start)

    return from_function(values, model.shape, spec, mesh, dtype=model.dtype, **options)


def from_function(
    fn: Callable[..., torch.Tensor],
    shape: Sequence[int],
    spec: Spec | str,
    mesh: Mesh,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> ShardedTensor:
    """The tensor whose element `[i, j, ...]` is `fn(i, j, ...)`. Its dtype is by default that of `fn`'s result.

    `fn` is called once, with an int64 tensor of global indices for each dimension. They broadcast against each other,
    and each is split as its dimension is, so a rank computes only its own shard. Differentiable in what `fn` reads.
    """
    meta = _new_meta(shape, spec, mesh, torch.int64, device or ("cpu" if pin_memory else None), memory_format)
    layout, indices = meta.layout.reduced(), []
    for dim in range(layout.ndim):
        cuts = [cut if other == dim else cutting.whole(1) for other, cut in enumerate(layout.cuts)]
        indices.append(_new(_indices, dense_meta(layout.with_cuts(cuts), meta.device, meta.transport), dim))
    values = fn(*indices)
    if not isinstance(values, torch.Tensor):
        raise TypeError(f"from_function's fn must return a torch.Tensor, not {type(values).__name__}")
    sizes = zip(reversed(values.shape), reversed(layout.shape), strict=False)
    if values.ndim > layout.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise ShardingError(
            f"from_function's fn gave shape {tuple(values.shape)}, which does not broadcast to {layout.shape}.\n"
            "  Compute each element from its own indices."
        )
    values = values.to(dtype or values.dtype).expand(layout.shape)
    meta = meta.with_layout(Layout(shape, spec, mesh, values.dtype))
    made = _new(_empty, meta, True).copy_(values) if pin_memory else redistribute(values, meta)
    return made.requires_grad_() if requires_grad else made


def abstract(layout: Layout, device: torch.device | str = "cpu") -> ShardedTensor:
    """A tensor with a layout and no data. Ops on it are planned and recorded, and compute nothing."""
    return wrap(LocalShards(dense_meta(layout, torch.device(device), NO_DATA), []))


def _random(
    fill: Any,
    like: Any,
    shape: Any,
    spec: Any,
    mesh: Mesh,
    *,
    generator: Any = None,
    requires_grad: bool = False,
    **options: Any,
) -> ShardedTensor:
    blank = _make(shape, spec, mesh, None, **options)
    # Under `vmap`, only an op that makes a new tensor can draw for each sample.
    made = like(blank) if _torch.in_transform() and generator is None else fill(blank, generator=generator)
    return made.requires_grad_() if requires_grad else made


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
    meta = _new_meta(shape, spec, mesh, dtype, device or ("cpu" if pin_memory else None), memory_format)
    made = _new(_empty, meta, pin_memory) if value is None else _new(_filled, meta, value, pin_memory)
    return made.requires_grad_() if requires_grad else made


def _new_meta(
    shape: Sequence[int],
    spec: Spec | str,
    mesh: Mesh,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
    memory_format: torch.memory_format,
) -> TensorMeta:
    layout, transport = Layout(shape, spec, mesh, dtype or torch.get_default_dtype()), checks.transport(mesh)
    stride = torch.empty(layout.shape, device="meta", memory_format=memory_format).stride()
    return meta_of(layout, stride, resolved(torch.device(device or job.device(mesh))), transport)


def _new(make: Callable[..., ShardedTensor], *args: Any) -> Any:
    """`make(*args)`. Under `torch.func` the shards stay bare, and a function may write only to what its ops made."""
    if not _torch.in_transform():
        return make(*args)
    with _torch.outside_transforms():
        made = make(*args)
    return made.clone()


@primitive
def _indices(meta: TensorMeta, dim: int) -> ShardedTensor:
    """The global index along `dim`, which is the only dimension of `meta` that may be longer than 1."""
    layout = meta.layout

    def call_at(position: int) -> LocalCall:
        coords = layout.mesh.coords(position)
        pieces = tuple((factor.size, *cutting.chunk(factor, layout.mesh.shape, coords)) for factor in layout.cuts[dim])
        return LocalCall(_own_indices, (pieces, layout.local_shape(position), meta.device))

    return wrap(compute(Task("indices", call_at, (meta,), seed=history.seed_of("indices", meta.shape)), ())[0])


def _own_indices(pieces: Sequence[tuple[int, int, int]], shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """An index has a digit for each factor of its dimension. `pieces` has each one's base, first digit and count."""
    index = torch.zeros(1, dtype=torch.int64, device=device)
    for size, start, length in pieces:
        index = (index.unsqueeze(1) * size + torch.arange(start, start + length, device=device)).flatten()
    return index.view(shape)


@primitive
def _empty(meta: TensorMeta, pinned: bool) -> ShardedTensor:
    return wrap(allocate(meta, None, pinned))


@primitive
def _filled(meta: TensorMeta, value: complex, pinned: bool) -> ShardedTensor:
    return wrap(allocate(meta, value, pinned))
