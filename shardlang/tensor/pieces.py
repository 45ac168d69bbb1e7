"""Between a sharded tensor and its shards: `.shards` and `from_local`. Each is the other's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.cuts import axes_of, spread
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh, as_sizes
from shardlang.core.notation import Part
from shardlang.core.spec import Spec, resolve
from shardlang.runtime.tickets import camps
from shardlang.runtime.transport import DRY, Transport
from shardlang.tensor import checks, watch
from shardlang.tensor.held import Form, Held, dense_form, in_order
from shardlang.tensor.mirrors import refreshed
from shardlang.tensor.placing import relay
from shardlang.tensor.primitive import primitive
from shardlang.tensor.sharded import ShardedTensor, require_shards, wrap


def from_local(
    local: torch.Tensor | Sequence[torch.Tensor],
    spec: Spec | str,
    mesh: Mesh,
    shape: Sequence[int] | None = None,
) -> ShardedTensor:
    """The tensor of which `local` is this rank's shard; on a simulated mesh, a list of all shards.

    Without `shape`, the ranks tell each other their shards' shapes. Contiguous shards are not copied.
    """
    transport = checks.transport(mesh)
    if watch.tracing():
        raise ShardingError("from_local needs data: call it outside the traced function, or use sharded_op")
    shards: list[Any] = list(local) if isinstance(local, list | tuple) else [local]
    if not all(isinstance(s, torch.Tensor) and not isinstance(s, ShardedTensor) for s in shards):
        raise TypeError("from_local takes a plain tensor, or a list of them on a simulated mesh")
    positions = transport.positions(mesh)
    if len(shards) != len(positions) or not shards:
        raise ShardingError(
            f"from_local got {len(shards)} shards, but this process holds {len(positions)} of {mesh}'s.\n"
            "  A real rank passes its own shard. A simulated mesh takes a list of all, in order of rank."
        )
    layout = _layout(shards, resolve(spec, mesh), mesh, None if shape is None else as_sizes(shape, "shape"), transport)
    return _Assemble.apply(dense_form(layout, shards[0].device, transport), *shards)


def to_shards(tensor: ShardedTensor) -> list[torch.Tensor]:
    if tensor._held.form.transport is DRY:
        require_shards(tensor._held.form, ".shards")
    if tensor.requires_grad and torch.is_grad_enabled():
        return list(_TakeApart.apply(tensor))
    return _shards(tensor)


def _layout(
    shards: list[torch.Tensor], spec: Spec, mesh: Mesh, shape: tuple[int, ...] | None, transport: Transport
) -> Layout:
    own: list[Any] = [[list(s.shape), str(s.dtype)] for s in shards]
    what = f'from_local as "{spec}" of shape {shape} on {mesh!r}'
    shape, shared = checks.compare_shards(shards[0], spec, _unsized(spec), mesh, shape, transport, what)
    places = [mesh.positions[rank] for rank in sorted(mesh.ranks)] if shared else transport.positions(mesh)
    known = {position: (tuple(sizes), dtype) for position, (sizes, dtype) in zip(places, shared or own, strict=True)}

    def refusal(problem: str, advice: str) -> ShardingError:
        transport.forget(mesh, what)
        given = camps({mesh.ranks[p]: f"{sizes} {dtype}" for p, (sizes, dtype) in known.items()})
        return ShardingError(f"from_local got shards {problem}\n{given}\n  {advice}")

    if len({(len(sizes), dtype) for sizes, dtype in known.values()}) > 1:
        raise refusal("that differ in dtype or in their number of dimensions", "Give every rank the same.")
    if shape is None:
        cuts = Layout((0,) * shards[0].ndim, _unsized(spec), mesh).cuts
        along = [[mesh.position(coords) for coords in spread(axes_of(cut), mesh.shape)] for cut in cuts]
        shape = tuple(sum(known[p][0][dim] for p in positions) for dim, positions in enumerate(along))
    layout = Layout(shape, spec, mesh, shards[0].dtype)
    for position, (sizes, _) in known.items():
        if sizes != layout.local_shape(position):
            need = f"Rank {mesh.ranks[position]} must hold {layout.local_shape(position)}, as torch.chunk cuts."
            raise refusal(
                f'that are not those of shape {shape} under "{spec}"',
                f"{need} For other cuts, use from_shards.",
            )
    return layout


def _unsized(spec: Spec) -> Spec:
    """The spec with the same axes on each dimension, and no factor sizes."""
    merged = [e if isinstance(e, EllipsisType) else (Part(None, sum((p.axes for p in e), ())),) for e in spec.dims]
    return Spec(tuple(merged))


@primitive
def _from_local(shards: Sequence[torch.Tensor], form: Form) -> ShardedTensor:
    seen, own = set(), []
    for shard, stride in zip(shards, form.local_strides, strict=True):
        shard = in_order(shard.detach().resolve_conj().resolve_neg().to(form.device), stride)
        start = _torch.storage_id(shard), shard.storage_offset()
        own.append(shard.clone() if start in seen else shard)  # replicas are written to one by one
        seen.add(start)
    held = Held(form, own)
    held.exposed()
    return wrap(held)


def _shards(tensor: ShardedTensor) -> list[torch.Tensor]:
    return [shard.detach() for shard in refreshed(tensor._held).exposed()]


class _Assemble(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, *shards: torch.Tensor) -> ShardedTensor:
        result = _from_local(shards, form)
        # One tensor that stands for several replicas gets its gradient once.
        mesh, replicas = form.layout.mesh, form.layout.replica_axes
        keys = [(id(shard), mesh.group(p, replicas)) for shard, p in zip(shards, form.positions, strict=True)]
        ctx.form, ctx.counts = form, [keys.index(key) == i for i, key in enumerate(keys)]
        if form.layout.reduction != "sum":
            ctx.save_for_backward(*shards)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        form = ctx.form
        reduced = form.with_layout(form.layout.reduced())
        if form.layout.reduction == "sum":
            shares = _TakeApart.apply(relay(grad, reduced))
        else:
            shares = _extreme_shares(_from_local(ctx.saved_tensors, form), grad)
        return None, *(share if counts else None for share, counts in zip(shares, ctx.counts, strict=True))


def _extreme_shares(pending: ShardedTensor, grad: torch.Tensor) -> list[torch.Tensor]:
    """Each rank's gradient for its term of a pending max or min: the ranks that attain it share it."""
    form, layout = pending._held.form, pending.sharding
    reduced = form.with_layout(layout.reduced())
    pairs = zip(_shards(pending), _shards(relay(pending.detach(), reduced)), strict=True)
    hits = [(term == best).to(grad.dtype) for term, best in pairs]
    ties = _from_local(hits, form.with_layout(layout.with_pending(layout.pending)))
    return [hit * share for hit, share in zip(hits, _shards(relay(grad / ties.clamp(min=1), reduced)), strict=True)]


class _TakeApart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> tuple[torch.Tensor, ...]:
        ctx.form = tensor._held.form
        return tuple(_shards(tensor))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        layout = ctx.form.layout
        if layout.replica_axes:
            raise ShardingError(
                f'a gradient reached the shards of a tensor whose spec "{layout.spec}" replicates it over mesh axis '
                f"{layout.mesh.label(layout.replica_axes[0])}.\n  It could be a copy of the whole gradient or one "
                "rank's share. Write the local function as a sharded_op, whose signature says which."
            )
        # Each term of a sum has the sum's gradient; the terms of a max share its gradient.
        layout = layout.with_pending(() if layout.reduction == "sum" else layout.pending)
        return _Assemble.apply(dense_form(layout, ctx.form.device, ctx.form.transport), *grads)
