"""`check_op`: one op against plain PyTorch, under every strategy."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch.overrides import TorchFunctionMode

from shardlang import _torch
from shardlang.core.cuts import Factor
from shardlang.core.errors import FallbackWarning
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.notation import REDUCTIONS
from shardlang.core.spec import Spec
from shardlang.graph.queries import strategies
from shardlang.rules.call import leaves_of, substitute
from shardlang.spmd.shard_map import ShardMap
from shardlang.spmd.sharded_op import ShardedOp
from shardlang.tensor.placing import shard
from shardlang.tensor.resharding import unshard
from shardlang.tensor.sharded import ShardedTensor
from shardlang.testing.closeness import Reference, weights_for, whole

MAX_RANKS = 32
RANDOM_CASES = 12
GROWN_SIZES = {0: (5, 2), 1: (5, 2), 2: (6, 4), 3: (6,)}  # multiples, so that what divided a size still does
MAX_GROWN_ELEMENTS = 1 << 16
MAX_TRIES = 64  # of dimensions to grow together, and of fixes


def check_op(op: Callable[..., Any], *args: Any, meshes: Sequence[Mesh] | None = None, **kwargs: Any) -> None:
    """Raise an `AssertionError` unless `op` gives sharded tensors the values and gradients of plain ones.

    `args` and `kwargs` are an example call. It runs under every strategy, and from layouts that need moving,
    on simulated meshes that leave its shards uneven or empty. So does a copy in which small dimensions have grown.
    A failing case is shrunk before it is reported, with a change to the `sharded_op` that passes, if one is found.

    `reference=fn` gives the plain answer in the place of `op`. A `shard_map` needs one, unless it is only to be
    compared with itself on one rank. It runs on its own mesh, or on meshes with the axes that its specs name.
    """
    reference = kwargs.pop("reference") if callable(kwargs.get("reference")) else None
    sharded = leaves_of((args, kwargs), ShardedTensor)
    if isinstance(op, ShardMap):
        mesh = op.mesh or (sharded[0].mesh if sharded else None)
        meshes = meshes or ([op.mesh] if op.mesh else _meshes_for(op, mesh))
        reference = reference or _on_one_rank(op, meshes[0])
    tensors = [whole(leaf).detach() for leaf in leaves_of((args, kwargs), torch.Tensor)]
    if not callable(op) or not tensors:
        raise TypeError("check_op takes an op and example tensors: check_op(op, torch.randn(5, 7))")
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        case = _with_gradients(_Case(op, args, kwargs, tensors, reference))
        checks = [(case, mesh) for mesh in meshes or _meshes(tensors)]
        if (grown := _grown(case, checks[0][1])) is not case:
            checks += [(grown, mesh) for mesh in meshes or (Mesh(2, simulate=True), Mesh(3, simulate=True))]
        if failure := _first_failure(checks):
            raise AssertionError(_report(*_shrunk(*failure), _fix(*failure, checks)))


@attrs.frozen(eq=False)
class _Case:
    op: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]
    plain: Callable[..., Any] | None = None  # what one device runs, if not `op`
    trained: Sequence[int] = ()  # the operands whose gradients are compared
    swaps: dict[ShardedOp, ShardedOp] = attrs.Factory(dict)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        with _Swapping(self.swaps) if self.swaps else contextlib.nullcontext():
            return self.op(*args, **kwargs)

    def call(self, fn: Callable[..., Any], values: Sequence[Any]) -> Any:
        given = iter(values)
        args, kwargs = substitute((self.args, self.kwargs), torch.Tensor, lambda _: next(given))
        return fn(*args, **kwargs)

    def run(self, layouts: Sequence[Layout] | None) -> dict[str, Any]:
        inputs = [t.clone().requires_grad_(i in self.trained) for i, t in enumerate(self.tensors)]
        placed = [t.clone() for t in inputs]
        if layouts is not None:
            placed = [shard(t, layout.spec, layout.mesh) for t, layout in zip(inputs, layouts, strict=True)]
        outputs = _torch.tree_leaves(self.call(self.plain if layouts is None and self.plain else self.apply, placed))
        found = {f"result {i}": whole(output) for i, output in enumerate(outputs)}
        found |= {f"operand {i} afterwards": whole(tensor) for i, tensor in enumerate(placed)}
        if live := {i: output for i, output in enumerate(outputs) if getattr(output, "requires_grad", False)}:
            torch.autograd.backward([*live.values()], [weights_for(output, i) for i, output in live.items()])
            grads = {i: torch.zeros_like(t) if t.grad is None else t.grad for i, t in enumerate(inputs)}
            found |= {f"the gradient of operand {i}": grads[i] for i in self.trained}
        return found

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(functools.partial(self.run, None))

    def runs(self, mesh: Mesh | None = None) -> bool:
        """Whether the op takes these tensors: plain, or else replicated on `mesh`."""
        try:
            self.run(None if mesh is None else self.replicated(mesh))
        except Exception:
            return False
        return True

    def fault(self, layouts: Sequence[Layout]) -> str:
        reference = self.reference
        try:
            found = self.run(layouts)
        except Exception as error:
            return f"it raised {type(error).__name__}: {error}"
        return reference.first_difference(found)

    def replicated(self, mesh: Mesh) -> list[Layout]:
        return [Layout.whole(t.shape, mesh, t.dtype) for t in self.tensors]

    def layouts(self, mesh: Mesh) -> Iterator[list[Layout]]:
        given = self.replicated(mesh)
        found = []
        with contextlib.suppress(Exception):  # a function that reads its data has no strategies to list
            found = self.call(lambda *args, **kwargs: strategies(self.apply, *args, **kwargs), given)
        yield from ([plan.dst for plan in strategy.plans] for strategy in found)
        chance = random.Random(mesh.size)
        for _ in range(RANDOM_CASES * (1 if found else 4)):
            yield [_random_layout(layout, chance) for layout in given]


class _Swapping(TorchFunctionMode):
    """Runs other ops in place of some `sharded_op`s, and lists all that are called."""

    def __init__(self, swaps: dict[ShardedOp, ShardedOp]) -> None:
        super().__init__()
        self.swaps = swaps
        self.called: list[ShardedOp] = []

    def __torch_function__(self, fn: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if isinstance(fn, ShardedOp):
            self.called.append(fn)
            fn = self.swaps.get(fn, fn)
        return fn(*args, **kwargs or {})


def _first_failure(checks: Sequence[tuple[_Case, Mesh]]) -> tuple[_Case, list[Layout]] | None:
    tried = ((case, layouts) for case, mesh in checks for layouts in case.layouts(mesh))
    return next(((case, layouts) for case, layouts in tried if case.fault(layouts)), None)


def _with_gradients(case: _Case) -> _Case:
    """The case with each gradient that the plain op can give, which may be none."""
    for i, tensor in enumerate(case.tensors):
        trial = attrs.evolve(case, trained=[*case.trained, i])
        if (tensor.is_floating_point() or tensor.is_complex()) and trial.runs():
            case = trial
    return case


def _grown(case: _Case, mesh: Mesh) -> _Case:
    """Grow each small dimension, with the fewest others of its size that the op and its signature then need."""
    generator = torch.Generator().manual_seed(0)

    def step(case: _Case, old: int) -> _Case | None:
        small = [(i, d) for i, tensor in enumerate(case.tensors) for d, size in enumerate(tensor.shape) if size == old]
        groups = (group for count in range(len(small)) for group in itertools.combinations(small, count + 1))
        for group, new in itertools.product([*itertools.islice(groups, MAX_TRIES), small], GROWN_SIZES[old]):
            tensors = list(case.tensors)
            for i in sorted({i for i, _ in group}):
                shape = torch.Size(new if (i, d) in group else size for d, size in enumerate(tensors[i].shape))
                if shape.numel() > max(MAX_GROWN_ELEMENTS, 8 * example[i].numel()):
                    break
                tensors[i] = _values_like(example[i], shape, generator)
            else:
                trial = attrs.evolve(case, tensors=tensors)
                if group and trial.runs() and trial.runs(mesh):
                    return trial
        return None

    example = case.tensors
    for old in sorted(GROWN_SIZES, reverse=True):  # so that no dimension grows twice
        while larger := step(case, old):
            case = larger
    return case


def _values_like(example: torch.Tensor, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Values that vary, with the example's signs and no larger. Indices that were distinct still are."""
    values = example.flatten().cpu() if example.numel() else torch.ones(1, dtype=example.dtype, device="cpu")
    drawn = values[torch.randint(len(values), shape, generator=generator, device="cpu")]
    if example.is_floating_point() or example.is_complex():
        factor = 1 - torch.rand(shape, generator=generator, device="cpu") / 2
        drawn = drawn.to(torch.complex128 if example.is_complex() else torch.float64) * factor
    elif example.dtype != torch.bool and len(set(values.tolist())) == len(values):
        drawn = torch.randperm(shape.numel(), generator=generator, device="cpu").view(shape)
    return drawn.to(example.device, example.dtype)


def _fix(failed: _Case, layouts: list[Layout], checks: Sequence[tuple[_Case, Mesh]]) -> str:
    """The change to one `sharded_op` that passes every check with the fewest indices whole; empty if none does."""
    with _Swapping({}) as seen:
        failed.run(None)
    for op in dict.fromkeys(seen.called):
        rule = op.rule
        indices = sorted(rule.signature.indices - rule.whole)
        additions = (more for count in range(len(indices) + 1) for more in itertools.combinations(indices, count))
        reductions = dict.fromkeys([rule.reduction or "sum", *REDUCTIONS])
        for more, reduction in itertools.product([*itertools.islice(additions, MAX_TRIES), indices], reductions):
            whole_indices = sorted({*rule.whole, *more})
            swaps = {op: op.with_rule(attrs.evolve(rule, whole=whole_indices, reduction=reduction))}
            if attrs.evolve(failed, swaps=swaps).fault(layouts):
                continue
            if not _first_failure([(attrs.evolve(case, swaps=swaps), mesh) for case, mesh in checks]):
                changes = [f'whole="{" ".join(whole_indices)}"'] if more else []
                if reduction != rule.reduction:
                    changes.append(f'reduction="{reduction}"')
                return f"It passes if {op.__name__} has {' and '.join(changes)}." if changes else ""
    return ""


def _random_layout(like: Layout, chance: random.Random) -> Layout:
    axes = chance.sample(range(like.mesh.ndim), like.mesh.ndim)
    homes = {axis: chance.randrange(-2, like.ndim) for axis in axes}
    cuts = [(Factor(size, tuple(a for a in axes if homes[a] == dim)),) for dim, size in enumerate(like.shape)]
    return Layout.of(cuts, like.mesh, like.dtype, [a for a in axes if homes[a] == -1 and like.dtype.is_floating_point])


def _meshes(tensors: Sequence[torch.Tensor]) -> list[Mesh]:
    """Two and three ranks; for each size, the fewest ranks that leave one empty; and two axes."""
    sizes = {size for tensor in tensors for size in tensor.shape}
    empty = {next((k for k in range(2, MAX_RANKS) if -(-n // k) * (k - 1) >= n), 2) for n in sizes}
    return [Mesh(size, simulate=True) for size in sorted({2, 3} | empty)] + [Mesh((2, 3), simulate=True)]


def _meshes_for(op: ShardMap, like: Mesh | None) -> list[Mesh]:
    """Meshes of a few sizes, with the axes of `like`, or else those that the specs name."""
    specs = [Spec.parse(spec) for spec in _torch.tree_leaves((op.in_specs, op.out_specs)) if spec is not None]
    axes = list(dict.fromkeys(axis for spec in specs for axis in spec.axes))
    names = like.names if like else [axis for axis in axes if isinstance(axis, str)]
    ndim = like.ndim if like else max([1, len(names or ()), *(axis + 1 for axis in axes if isinstance(axis, int))])
    names = [*names, *(f"axis{i}" for i in range(len(names), ndim))] if names else None
    shapes = (
        [(size, *[2] * (ndim - 1)) for size in (2, 3, 5)] + [(*[2] * (ndim - 1), 3)] + ([like.shape] if like else [])
    )
    return [Mesh(shape, names, simulate=True) for shape in dict.fromkeys(shapes)]


def _on_one_rank(op: ShardMap, like: Mesh) -> Callable[..., Any]:
    alone = ShardMap(op.__wrapped__, op.in_specs, op.out_specs, Mesh([1] * like.ndim, like.names, simulate=True))
    return lambda *args, **kwargs: unshard([alone(*args, **kwargs)])


def _shrunk(case: _Case, layouts: list[Layout]) -> tuple[_Case, list[Layout], str]:
    """Shorten the dimensions of one size together, for as long as the plain op runs and the sharded one fails."""
    fault = case.fault(layouts)
    for old in sorted({size for tensor in case.tensors for size in tensor.shape}, reverse=True):
        for new in itertools.takewhile(old.__gt__, (1, 2, 3, 4, 5, 8, old // 2)):
            parts = [t[tuple(slice(new if size == old else None) for size in t.shape)] for t in case.tensors]
            smaller = attrs.evolve(case, tensors=parts)
            with contextlib.suppress(Exception):
                trial = [Layout(t.shape, o.spec, o.mesh, t.dtype) for t, o in zip(parts, layouts, strict=True)]
                if smaller.runs(trial[0].mesh) and (found := smaller.fault(trial)):
                    case, layouts, fault = smaller, trial, found
                    break
    return case, layouts, fault


def _report(case: _Case, layouts: list[Layout], fault: str, fix: str) -> str:
    lines = [f"{getattr(case.op, '__name__', case.op)} does not give one device's answer on {layouts[0].mesh}"]
    for i, (tensor, layout) in enumerate(zip(case.tensors, layouts, strict=True)):
        values = f" = {tensor}" if tensor.numel() <= 16 else ""
        lines.append(f'  operand {i}: shape {layout.shape} as "{layout.spec}"{values}')
    return "\n".join([*lines, *(f"  {line}" for line in (fault, fix) if line)])
