"""`shard_map`: a function of each rank's shards, placed by specs."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.core.cuts import axes_of, spread
from shardlang.core.errors import EagerOnlyError, ShardingError, user_line
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec, resolve
from shardlang.plans.collectives import Pattern, Shape, groups_along, index_along
from shardlang.rules.call import Operand
from shardlang.runtime.collective_log import format_by_rank
from shardlang.runtime.transport import NO_DATA
from shardlang.spmd import op
from shardlang.spmd.collectives import communicate, mesh_axes
from shardlang.spmd.ranks import Rank, current_rank
from shardlang.spmd.work import Body, Hints, Placed
from shardlang.spmd.writes import BeforeWrites
from shardlang.tensor import observers, placing
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.spec_trees import specs_for_leaves
from shardlang.tensor.wrappers import innermost, visible_meta

Tensor = torch.Tensor
_MISSING: Any = object()
TENSOR = object()


def shard_map(fn: Any = _MISSING, in_specs: Any = _MISSING, out_specs: Any = _MISSING, mesh: Mesh | None = None) -> Any:
    """A function of sharded tensors, which calls `fn` on each rank with its shards, as plain tensors.

    `in_specs` has an entry for each positional argument: a spec, or a pytree of specs. `out_specs` says how the
    results are joined. They may have any sizes along a split dimension, and must be equal along each axis that their
    spec omits. `mesh` is by default that of the arguments. Without `fn`, it is a decorator.
    """
    if fn is not _MISSING and fn is not None and not callable(fn):  # as a decorator, with the specs by position
        if isinstance(out_specs, Mesh):
            mesh, out_specs = out_specs, _MISSING
        if in_specs is not _MISSING and out_specs is not _MISSING:
            raise TypeError(f"shard_map maps a function, not {type(fn).__name__}")
        fn, in_specs, out_specs = _MISSING, fn, out_specs if in_specs is _MISSING else in_specs
    if in_specs is _MISSING or out_specs is _MISSING:
        raise TypeError('shard_map needs in_specs and out_specs, as in shard_map(fn, ("S0R", "RR"), "S0R")')
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a Mesh, such as Mesh((2, 4)), not {type(mesh).__name__}")
    for spec in _torch.tree_leaves((in_specs, out_specs)):
        if spec is not None:
            resolve(spec, mesh)
    if fn is _MISSING or fn is None:
        return lambda fn: shard_map(fn, in_specs, out_specs, mesh)
    return ShardMap(fn, in_specs, out_specs, mesh)


class ShardMap:
    """Made by `shard_map`. Keyword arguments, and leaves that are not tensors, reach the function as they are."""

    __name__: str
    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any, mesh: Mesh | None) -> None:
        self.__name__ = type(fn).__name__
        functools.update_wrapper(self, fn, updated=())
        self._fn, self.in_specs, self.out_specs, self.mesh = fn, in_specs, out_specs, mesh

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = f"shard_map({self.__name__})"
        if current_rank() is not None:
            raise ShardingError(f"{name} was called inside per-shard code: call its function, or move it outside")
        if any(isinstance(leaf, Tensor) for leaf in _torch.tree_leaves(kwargs)):
            raise ShardingError(f"{name} got a tensor by keyword, which has no spec: pass it by position")
        one_for_each = self.in_specs is None or isinstance(self.in_specs, str | Spec | tuple | list)
        rows = specs_for_leaves(self.in_specs if one_for_each else (self.in_specs,), args, "in_specs")
        given = [(path, leaf, "..." if spec is None else spec) for path, leaf, spec in rows if isinstance(leaf, Tensor)]
        tensors, layouts = self._operands(name, given)
        constants = [TENSOR if isinstance(leaf, Tensor) else leaf for _, leaf, _ in rows]
        arguments = Arguments(constants, _torch.tree_flatten(args)[1], kwargs)
        call = MapCall(name, self._fn, arguments, layouts, self.out_specs, tensors[0].device)
        made = op.apply(call, tensors)
        returned = call.returned
        assert returned is not None
        count = len(made) - len(returned.writes)
        for (i, tracked), value in zip(returned.writes, made[count:], strict=True):
            with torch.set_grad_enabled(tracked):
                given[i][1].copy_(value)
        results = iter(made)
        return _torch.tree_unflatten(
            [None if path is None else next(results) for path in returned.paths], returned.tree
        )

    def _operands(self, name: str, given: list[tuple[str, Tensor, Any]]) -> tuple[list[Tensor], list[Layout]]:
        """The tensors, all sharded on one mesh, and the layouts that they must come to."""
        metas = [visible.meta for _, tensor, _ in given if (visible := visible_meta(tensor))]
        mesh = self.mesh or next((meta.layout.mesh for meta in metas), None)
        if mesh is None:
            raise ShardingError(f"{name} got no sharded tensor, so it has no mesh: shard an argument, or pass mesh=")
        layouts = []
        for path, tensor, spec in given or [("", torch.empty(0), "R")]:
            with placing.naming(f"args{path}"):
                layouts.append(Layout(tensor.shape, spec, mesh, tensor.dtype))
        tensors = []
        for tensor, layout in zip([tensor for _, tensor, _ in given] or [torch.empty(0)], layouts, strict=True):
            visible = visible_meta(tensor)
            if visible is not None and (self.mesh is None or visible.meta.layout.mesh == mesh):
                tensors.append(tensor)
            elif any(meta.transport is NO_DATA for meta in metas):
                tensors.append(placing.redistribute(tensor, placing.meta_for(tensor, layout.spec, mesh).on(NO_DATA)))
            else:
                tensors.append(placing.shard(tensor, layout.spec, mesh))
        return tensors, layouts

    def __repr__(self) -> str:
        return f"shard_map({self.__name__}, {self.in_specs!r}, {self.out_specs!r})"


class Arguments(NamedTuple):
    leaves: list[Any]  # with `TENSOR` where a tensor goes
    tree: Any
    kwargs: dict[str, Any]


@attrs.frozen
class _Returned:
    """What all ranks returned, taken together. The operands that they wrote to are further results."""

    tree: Any
    paths: tuple[str | None, ...]  # of its leaves; None for one that is None
    layouts: tuple[Layout, ...]
    writes: tuple[tuple[int, bool], ...]  # each operand, and whether autograd records the write
    differentiable: frozenset[int]
    used: frozenset[int]  # the axes of its collectives

    def covers(self, other: _Returned) -> bool:
        """Whether what was planned for this also holds for `other`."""
        same = attrs.evolve(other, differentiable=self.differentiable, used=self.used) == self
        return same and other.differentiable <= self.differentiable and other.used <= self.used


class _Report(NamedTuple):
    """What one rank tells the others of its results."""

    structure: int
    results: tuple[tuple[Shape, str, bool], ...]  # shape, dtype, and whether it needs a gradient
    writes: tuple[tuple[int, bool, bool], ...]  # operand, whether autograd records it, and whether it needs a gradient
    used: tuple[int, ...]


class _NoShardedOps(observers.Observer):
    def __init__(self, name: str) -> None:
        self.name = name

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        raise ShardingError(
            f"{self.name} uses a sharded tensor that it was not given, at {user_line()}.\n"
            "  Pass it as an argument, with a spec, so that the function gets its shard."
        )


class MapCall(Body):
    is_mapped = True

    def __init__(
        self,
        name: str,
        fn: Callable[..., Any],
        arguments: Arguments,
        layouts: Sequence[Layout],
        out_specs: Any,
        device: torch.device,
    ) -> None:
        super().__init__(name, fn, device.type)
        self.arguments, self.out_specs, self.device, self.mesh = arguments, out_specs, device, layouts[0].mesh
        axes = {axis for layout in layouts for axis in (*layout.split_axes, *layout.pending)}
        for spec in _torch.tree_leaves(out_specs):
            axes.update(resolve(spec, self.mesh).axes if spec is not None else ())  # type: ignore[arg-type]
        self._placed = Placed(tuple(layouts), frozenset(axes))
        self.returned: _Returned | None = None

    @property
    def written(self) -> list[int]:  # type: ignore[override]
        return [i for i, _ in self.returned.writes] if self.returned else []

    @property
    def constant_results(self) -> list[int]:
        assert self.returned is not None
        return [i for i in range(len(self.returned.layouts)) if i not in self.returned.differentiable]

    def primitive(self) -> Any:
        return op.primitive(self.name)

    def place(self, operands: Sequence[Operand], hints: Hints) -> Placed:
        return self._placed

    def results(self, placed: Placed) -> Sequence[Layout]:
        assert self.returned is not None
        return self.returned.layouts

    def active(self, placed: Placed) -> frozenset[int]:
        assert self.returned is not None
        return placed.axes | self.returned.used

    def resolve(self, placed: Placed, axis: Any) -> tuple[int, ...]:
        return mesh_axes(self.mesh, axis)

    def learned(self) -> Any:
        return self.returned

    def assume(self, learned: Any) -> None:
        self.returned = learned

    def describe_result(self, index: int) -> str:
        assert self.returned is not None
        names = [f"result{path}" if path else "the result" for path in self.returned.paths if path is not None]
        return [*names, *(f"tensor argument {i}, after its write," for i in self.written)][index]

    def on(self, rank: Rank, placed: Placed, shards: Sequence[Tensor]) -> list[Tensor]:
        with self.callers_modes():
            # Autograd allows no write to a leaf, and the caller's tensor need not be one.
            given = [_torch.untracked_view(shard) if shard.requires_grad else shard for shard in shards]
            histories, written, remaining = [tensor.grad_fn for tensor in given], set[int](), iter(given)
            leaves = [next(remaining) if leaf is TENSOR else leaf for leaf in self.arguments.leaves]
            with (
                BeforeWrites(list(map(innermost, given)), written.add),
                observers.observing(_NoShardedOps(self.name), alone=True),
            ):
                value = self.fn(*_torch.tree_unflatten(leaves, self.arguments.tree), **self.arguments.kwargs)
            rows = specs_for_leaves(self.out_specs, value, "out_specs")
            results = [self._as_result(path, leaf) for path, leaf, _ in rows if leaf is not None]
            report = _Report(
                zlib.crc32(repr([(path, leaf is None) for path, leaf, _ in rows]).encode()),
                tuple((tuple(x.shape), str(x.dtype).removeprefix("torch."), _may_need_grad(x)) for x in results),
                tuple((i, given[i].grad_fn is not histories[i], _may_need_grad(given[i])) for i in sorted(written)),
                tuple(sorted(rank.used)),
            )
            shapes = rank.agree_on_return(tuple(report), functools.partial(self._settle, value, rows))
            assert self.returned is not None
            pairs = zip(results, self.returned.layouts, shapes, strict=False)
            return [*(_rebalanced(rank, *row) for row in pairs), *(given[i] for i in self.written)]

    def _as_result(self, path: str, leaf: Any) -> Tensor:
        if isinstance(leaf, int | float | complex):
            return torch.tensor(leaf, device=self.device)
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
            kind = f"{leaf.layout} tensor" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise ShardingError(f"{self.name} returned a {kind} as result{path}: return dense tensors or numbers")
        if isinstance(innermost(leaf), ShardedTensor):
            raise ShardingError(f"{self.name} returned a sharded tensor that it was not given: make that an argument")
        return leaf.to(self.device)

    def _settle(self, value: Any, rows: list[tuple[str, Any, Any]], told: list[Any]) -> list[list[Shape]]:
        """Find the results' layouts. Gives the shapes of each one's shards, by position."""
        reports = list(map(_Report._make, told))
        if len({report.structure for report in reports}) > 1:
            counts = {
                rank: f"{len(r.results)} tensors ({r.structure:08x})"
                for rank, r in zip(self.mesh.ranks, reports, strict=True)
            }
            raise ShardingError(f"the ranks return different structures from {self.name}\n{format_by_rank(counts)}")
        columns = list(zip(*(report.results for report in reports), strict=True))
        named = [(path, "..." if spec is None else spec) for path, leaf, spec in rows if leaf is not None]
        layouts = [self._joined(path, spec, column) for (path, spec), column in zip(named, columns, strict=True)]
        writes = [write for report in reports for write in report.writes]
        written = sorted({i for i, _, _ in writes})
        needs = [any(need for _, _, need in column) for column in columns]
        needs += [any(need for j, _, need in writes if j == i) for i in written]
        returned = _Returned(
            _torch.tree_flatten(value)[1],
            tuple(None if leaf is None else path for path, leaf, _ in rows),
            (*layouts, *(self._placed.inputs[i] for i in written)),
            tuple((i, any(tracked for j, tracked, _ in writes if j == i)) for i in written),
            frozenset(i for i, need in enumerate(needs) if need),
            frozenset(axis for report in reports for axis in report.used),
        )
        if self.returned is None:
            self.returned = returned
        elif self.returned.layouts != returned.layouts or (self.example and not self.returned.covers(returned)):
            raise EagerOnlyError(f"what {self.name} returns depends on the data, or changes when it runs again")
        return [[shape for shape, _, _ in column] for column in columns]

    def _joined(self, path: str, spec: Any, shards: Sequence[tuple[Shape, str, bool]]) -> Layout:
        """The layout of the tensor that these shards make, in order of position."""
        mesh, shapes = self.mesh, [shape for shape, _, _ in shards]
        what = f"result{path}" if path else "the result"

        def refusal(problem: str, advice: str) -> ShardingError:
            table = format_by_rank(
                {rank: f"{shape} {dtype}" for rank, (shape, dtype, _) in zip(mesh.ranks, shards, strict=True)}
            )
            return ShardingError(f"{what} of {self.name} {problem}\n{table}\n  {advice}")

        if len({(len(shape), dtype) for shape, dtype, _ in shards}) > 1:
            raise refusal("differs between ranks in dtype or in its number of dimensions", "Give every rank the same.")
        with placing.naming(f"{what} of {self.name}"):
            along = list(map(axes_of, Layout(shapes[0], resolve(spec, mesh).unsized(), mesh).cuts))
            sizes = [
                sum(shapes[mesh.position(at)][d] for at in spread(axes, mesh.shape)) for d, axes in enumerate(along)
            ]
            layout = Layout(sizes, spec, mesh, getattr(torch, shards[0][1]))
        for dim, axes in enumerate(along):
            if len({(index_along(mesh, axes, p), shape[dim]) for p, shape in enumerate(shapes)}) > mesh.count(axes):
                advice = "Its size may vary only along the axes that split it. Along the others it is replicated."
                raise refusal(f'has sizes in dimension {dim} that its spec "{spec}" cannot join', advice)
            is_standard = all(shape[dim] == layout.local_shape(p)[dim] for p, shape in enumerate(shapes))
            if not is_standard and axes_of(layout.cuts[dim][1:]):
                raise refusal(
                    f'is not cut as its spec "{spec}" cuts dimension {dim}', "Strided shards must fit exactly."
                )
        return layout


def _may_need_grad(tensor: Tensor) -> bool:
    """Under `vmap`, nothing shows what a `grad` around the call is going to ask for."""
    return tensor.requires_grad or _torch.in_transform()


def _rebalanced(rank: Rank, shard: Tensor, layout: Layout, shapes: Sequence[Shape]) -> Tensor:
    """This rank's shard under `layout`, from shards of any `shapes`. Each rank gets exactly what it lacks."""
    mesh = layout.mesh
    for dim, cut in enumerate(layout.cuts):
        group = groups_along(mesh, axes_of(cut))[rank.position] if axes_of(cut) else []
        have, need = [shapes[p][dim] for p in group], [layout.local_shape(p)[dim] for p in group]
        if have != need:
            rank.depends_on(axes_of(cut))
            start = sum(have[: group.index(rank.position)])
            edges = [min(max(edge - start, 0), shard.shape[dim]) for edge in itertools.accumulate(need, initial=0)]
            pieces = tuple(high - low for low, high in itertools.pairwise(edges))
            shard = communicate(rank, Pattern(axes_of(cut), dim, dim), shard, pieces)
    return shard
