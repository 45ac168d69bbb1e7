"""QR of a tall matrix whose rows are split. Each rank factors its rows, and all then factor the stacked triangles.

The signs of a Householder QR with n columns depend on the first n rows as they are, but not on any rotation of the
other rows. So those n rows go on top of the stack unfactored, and the signs come out as one device's.
"""

from __future__ import annotations

import torch

from shardlang.core.cuts import axes_of, whole
from shardlang.core.layout import Layout
from shardlang.ops.indexing import held_indices
from shardlang.ops.stages import each_holding, locally, made_whole, with_cut
from shardlang.plans.collectives import index_along
from shardlang.plans.planner import plan_window
from shardlang.tensor.actions import move
from shardlang.tensor.local_shards import dense_meta
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current

Tensor = torch.Tensor


def tall_qr(a: ShardedTensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    local, layout, rows, n = current(a._local), a.sharding, a.ndim - 2, a.shape[-1]
    square = with_cut(layout, rows, whole(n))
    first_rows = plan_window(layout, square, (0,) * a.ndim)
    top = wrap(move(local, first_rows, dense_meta(square, a.device, local.meta.transport)))
    packed = with_cut(each_holding(layout, rows, 1), rows + 1, whole(n * (n + 1) // 2))
    if mode == "r":
        (triangles,) = locally(_own_triangle, [a], [packed], layout)
        nothing = Layout.whole((0,), a.mesh, a.dtype)
        q, r = locally(_stacked_triangle, [top, made_whole(triangles, rows)], [nothing, square])
    else:
        bases, triangles = locally(_own_factors, [a], [layout, packed], layout)
        q, r = locally(_final_factors, [top, made_whole(triangles, rows), bases], [layout, square], layout)
    return q, r


def tall_pinv(a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False) -> Tensor:
    """R has the singular values of `a`. The default tolerance must still be that for the shape of `a`."""
    q, r = torch.linalg.qr(a)
    if rtol is None:
        rtol = r.new_full((), default_tolerance(a), dtype=torch.float64)
        rtol = rtol if atol is None else rtol * (atol <= 0)
    return torch.linalg.pinv(r, atol=atol, rtol=rtol) @ q.mH


def default_tolerance(a: Tensor) -> float:
    """Singular values this many times the largest count as zero."""
    return torch.finfo(a.dtype).eps * max(a.shape[-2:])


def _top_count(position: int, layout: Layout) -> int:
    """How many of the first n rows a rank holds. They start its shard."""
    return layout.holdings(position)[-2].below(layout.shape[-1])


def _packed(r: Tensor) -> Tensor:
    """The upper triangle, as one row. A rank with few rows fills up its triangle with zeros."""
    n = r.shape[-1]
    rows, columns = torch.triu_indices(n, n, device=r.device)
    return torch.nn.functional.pad(r, (0, 0, 0, n - r.shape[-2]))[..., rows, columns].unsqueeze(-2)


def _stack(top: Tensor, packed: Tensor) -> Tensor:
    n = top.shape[-1]
    rows, columns = torch.triu_indices(n, n, device=top.device)
    triangles = packed.new_zeros(*packed.shape[:-1], n, n)
    triangles[..., rows, columns] = packed
    return torch.cat([top, triangles.flatten(-3, -2)], -2)


def _own_triangle(position: int, shard: Tensor, layout: Layout) -> tuple[Tensor]:
    return (_packed(torch.linalg.qr(shard[..., _top_count(position, layout) :, :], "r").R),)


def _stacked_triangle(position: int, top: Tensor, packed: Tensor) -> tuple[Tensor, Tensor]:
    return tuple(torch.linalg.qr(_stack(top, packed), "r"))


def _own_factors(position: int, shard: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Q is padded with zeros to the shard's shape."""
    skipped = _top_count(position, layout)
    q, r = torch.linalg.qr(shard[..., skipped:, :])
    return torch.nn.functional.pad(q, (0, shard.shape[-1] - q.shape[-1], skipped, 0)), _packed(r)


def _final_factors(position: int, top: Tensor, packed: Tensor, basis: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    n, index = top.shape[-1], index_along(layout.mesh, axes_of(layout.cuts[-2]), position)
    rotations, r = torch.linalg.qr(_stack(top, packed))
    q = basis @ rotations.narrow(-2, n * (index + 1), n)
    own_top = held_indices(layout.holdings(position)[-2], q.device)[: _top_count(position, layout)]
    q[..., : len(own_top), :] = rotations.index_select(-2, own_top)
    return q, r
