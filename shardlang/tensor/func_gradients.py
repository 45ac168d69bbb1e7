"""What `torch.func.grad` and `vjp` need in order to cost what `backward()` does.

They keep autograd's graph on wrappers, and an op on sharded tensors sees only what is inside those. So two things
that `backward()` gets from the ops themselves are added here, around PyTorch's own functions:

- While the function runs, its ops' notes are kept, and then put in the wrappers' graph: see `gradient_layouts`.
- Each gradient is brought to its value's layout, as the reducer does for `.grad`.

A transform that meets no sharded tensor is left as it is.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.plans.planner import plan
from shardlang.runtime.buckets import shares_bucket
from shardlang.tensor import gradient_layouts, observers, placing
from shardlang.tensor.actions import start
from shardlang.tensor.dispatch import primitive
from shardlang.tensor.local_shards import TensorMeta
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.wrappers import VisibleMeta, batch_axes, innermost, innermost_meta, visible_meta
from shardlang.tensor.write_through import current


def install() -> None:
    _torch.wrap_reverse_transforms(_run_forward, _run_backward)


def _run_forward(transform: Callable[..., Any], fn: Callable[..., Any], once: bool, *args: Any, **kwargs: Any) -> Any:
    differentiation = observers.Differentiation(once, torch.is_grad_enabled())

    def noting(*inner_args: Any, **inner_kwargs: Any) -> Any:
        tensors = [leaf for leaf in _torch.tree_leaves(inner_args) if isinstance(leaf, torch.Tensor)]
        # Autograd knows not to take strided views of a sharded tensor, but cannot tell that a wrapper holds one.
        views = _torch.replaying_views() if any(map(visible_meta, tensors)) else contextlib.nullcontext()
        with views, observers.differentiating(*observers.differentiations(), differentiation):
            result = fn(*inner_args, **inner_kwargs)
            gradient_layouts.attach(differentiation, _torch.tree_leaves(result))
        return result

    return transform(noting, *args, **kwargs)


def _run_backward(run: Callable[[], Sequence[torch.Tensor]], values: Sequence[torch.Tensor]) -> tuple:
    """`run` gives the gradients of `values`. A large one is reduced as soon as it is made, so that it can be freed."""
    targets = [_target(value) for value in values]
    with contextlib.ExitStack() as hooks:
        for value, target in zip(values, targets, strict=True):
            if target is not None:
                hooks.enter_context(value.register_hook(functools.partial(_reduce_if_large, target)))
        grads = list(run())
    moves = {}
    for i, (grad, target) in enumerate(zip(grads, targets, strict=True)):
        if target is None:
            grads[i] = _for_plain_value(grad)
        elif meta := _destination(grad, target):
            moves[i] = meta
    for bucket in _buckets(grads, moves):
        for i, grad in zip(bucket, _reduce([grads[i] for i in bucket], [moves[i] for i in bucket]), strict=True):
            grads[i] = grad
    return tuple(grads)


def _target(value: torch.Tensor) -> VisibleMeta | None:
    """Where the gradient of `value` belongs. It takes the value's traits, so that `p - lr * g` is still a weight."""
    visible = visible_meta(value)
    return visible and attrs.evolve(visible, meta=visible.meta.with_layout(visible.meta.layout.reduced()))


def _destination(grad: torch.Tensor, target: VisibleMeta) -> TensorMeta | None:
    """The meta that the innermost tensor of `grad` must be moved to; None if it is there."""
    own, inner = visible_meta(grad), innermost(grad)
    if own is not None and own.meta.layout.mesh == target.meta.layout.mesh:
        # Per-sample gradients stay with the ranks that have their samples.
        layout = target.meta.layout.without(batch_axes(own) - batch_axes(target))
        target = attrs.evolve(target, meta=target.meta.with_layout(layout))
    meta = innermost_meta(grad, target)
    if not isinstance(inner, ShardedTensor) or observers.tracing():  # `jit` may yet choose another layout for it
        return meta
    now = inner._local.meta
    return None if (now.layout, now.traits.role) == (meta.layout, meta.traits.role) else meta


def _for_plain_value(grad: torch.Tensor) -> torch.Tensor:
    """A plain value has a plain gradient, unless that has samples which are split over the ranks."""
    own = visible_meta(grad)
    return grad if own is None or batch_axes(own) else placing.full(grad)


def _reduce_if_large(target: VisibleMeta, grad: torch.Tensor | None) -> torch.Tensor | None:
    if grad is None or shares_bucket(_nbytes(grad)) or observers.tracing():
        return None
    meta = _destination(grad, target)
    return None if meta is None else _reduce([grad], [meta])[0]


def _nbytes(grad: torch.Tensor) -> int:
    inner = innermost(grad)
    return inner.sharding.nbytes if isinstance(inner, ShardedTensor) else 0


def _buckets(grads: list[torch.Tensor], moves: dict[int, TensorMeta]) -> Iterator[list[int]]:
    """The gradients that travel together, by their places. `jit` makes its own buckets."""
    bucket: list[int] = []
    filled, where = 0, None
    for i, meta in moves.items():
        nbytes, here = _nbytes(grads[i]), (meta.layout.mesh, meta.device)
        if bucket and (here != where or not shares_bucket(nbytes, filled) or observers.tracing()):
            yield bucket
            bucket, filled = [], 0
        bucket.append(i)
        filled, where = filled + nbytes, here
    if bucket:
        yield bucket


def _reduce(grads: list[torch.Tensor], metas: list[TensorMeta]) -> tuple[torch.Tensor, ...]:
    return _Reduce.apply(metas, *(grad.resolve_conj().resolve_neg() for grad in grads))


@primitive
def _reduce_gradients(grads: list[torch.Tensor], metas: list[TensorMeta]) -> list[ShardedTensor]:
    jobs = []
    for grad, meta in zip(grads, metas, strict=True):
        local = current(grad._local) if isinstance(grad, ShardedTensor) else placing.plain_shards(grad, meta, None)
        jobs.append((local, plan(local.meta.layout, meta.layout), meta))
    return [wrap(local) for local in start(jobs)()]


class _Reduce(torch.autograd.Function):
    """Moves several gradients as one bucket. `metas` are for the innermost tensors."""

    @staticmethod
    def forward(metas: list[TensorMeta], *grads: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_reduce_gradients(list(grads), metas))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, outputs: tuple) -> None:
        ctx.sources, ctx.targets = list(map(visible_meta, inputs[1:])), list(map(visible_meta, outputs))
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        found: list[torch.Tensor | None] = []
        for grad, source in zip(grads, ctx.sources, strict=True):
            found.append(placing.full(grad) if grad is not None and source is None else grad)
        return None, *found

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        found = []
        for tangent, output, target in zip(tangents[1:], ctx.saved_tensors, ctx.targets, strict=True):
            found.append(torch.zeros_like(output) if tangent is None else placing.laid_out(tangent, target))
        return tuple(found)

    @staticmethod
    def vmap(info: Any, in_dims: tuple, metas: list[TensorMeta], *grads: torch.Tensor) -> Any:
        return _Reduce.apply(metas, *grads), tuple(in_dims[1:])
