"""`check_op`: one op against plain PyTorch, under every strategy."""

from __future__ import annotations

import contextlib
import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.cuts import Factor
from shardlang.core.errors import FallbackWarning
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.graph.queries import strategies
from shardlang.rules.call import leaves_of, substitute
from shardlang.tensor.placing import shard
from shardlang.testing.closeness import difference, weights_for, whole

MAX_RANKS = 32
RANDOM_CASES = 12


def check_op(op: Callable[..., Any], *args: Any, meshes: Sequence[Mesh] | None = None, **kwargs: Any) -> None:
    """Raise an `AssertionError` unless `op` gives sharded tensors the values and gradients of plain ones.

    `args` and `kwargs` are an example call. It runs under every strategy, and from layouts that need moving,
    on simulated meshes that leave its shards uneven or empty. A failing case is shrunk before it is reported.
    """
    tensors = [whole(leaf).detach() for leaf in leaves_of((args, kwargs), torch.Tensor)]
    if not callable(op) or not tensors:
        raise TypeError("check_op takes an op and example tensors: check_op(op, torch.randn(5, 7))")
    case = _Case(op, args, kwargs, tensors)
    expected = case.run(None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        for mesh in meshes or _meshes(tensors):
            for layouts in case.layouts(mesh):
                if case.fault(layouts, expected):
                    raise AssertionError(_report(*_shrunk(case, layouts)))


@attrs.frozen(eq=False)
class _Case:
    op: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]

    def call(self, fn: Callable[..., Any], values: Sequence[Any]) -> Any:
        given = iter(values)
        args, kwargs = substitute((self.args, self.kwargs), torch.Tensor, lambda _: next(given))
        return fn(*args, **kwargs)

    def run(self, layouts: Sequence[Layout] | None) -> dict[str, Any]:
        inputs = [t.clone().requires_grad_(t.is_floating_point() or t.is_complex()) for t in self.tensors]
        placed = [t.clone() for t in inputs]
        if layouts is not None:
            placed = [shard(t, layout.spec, layout.mesh) for t, layout in zip(inputs, layouts, strict=True)]
        outputs = _torch.tree_leaves(self.call(self.op, placed))
        found = {f"result {i}": whole(output) for i, output in enumerate(outputs)}
        found |= {f"operand {i} afterwards": whole(tensor) for i, tensor in enumerate(placed)}
        if live := [output for output in outputs if getattr(output, "requires_grad", False)]:
            torch.autograd.backward(live, [weights_for(output, i) for i, output in enumerate(live)])
            grads = {i: torch.zeros_like(t) if t.grad is None else t.grad for i, t in enumerate(inputs)}
            found |= {f"the gradient of operand {i}": grad for i, grad in grads.items()}
        return found

    def fault(self, layouts: Sequence[Layout], expected: dict[str, Any]) -> str:
        try:
            found = self.run(layouts)
        except Exception as error:
            return f"it raised {type(error).__name__}: {error}"
        problems = ((name, difference(found.get(name), value)) for name, value in expected.items())
        return next((f"{name} differs: {problem}" for name, problem in problems if problem), "")

    def layouts(self, mesh: Mesh) -> Iterator[list[Layout]]:
        given = [Layout.whole(t.shape, mesh, t.dtype) for t in self.tensors]
        found = []
        with contextlib.suppress(Exception):  # a function that reads its data has no strategies to list
            found = self.call(lambda *args, **kwargs: strategies(self.op, *args, **kwargs), given)
        yield from ([plan.dst for plan in strategy.plans] for strategy in found)
        chance = random.Random(mesh.size)
        for _ in range(RANDOM_CASES * (1 if found else 4)):
            yield [_random_layout(layout, chance) for layout in given]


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


def _shrunk(case: _Case, layouts: list[Layout]) -> tuple[_Case, list[Layout], str]:
    """Shorten the dimensions of one size together, for as long as the plain op runs and the sharded one fails."""
    fault = case.fault(layouts, case.run(None))
    for old in sorted({size for tensor in case.tensors for size in tensor.shape}, reverse=True):
        for new in itertools.takewhile(old.__gt__, (1, 2, 3, 4, 5, 8, old // 2)):
            parts = [t[tuple(slice(new if size == old else None) for size in t.shape)] for t in case.tensors]
            smaller = attrs.evolve(case, tensors=parts)
            with contextlib.suppress(Exception):
                trial = [Layout(t.shape, o.spec, o.mesh, t.dtype) for t, o in zip(parts, layouts, strict=True)]
                if found := smaller.fault(trial, smaller.run(None)):
                    case, layouts, fault = smaller, trial, found
                    break
    return case, layouts, fault


def _report(case: _Case, layouts: list[Layout], fault: str) -> str:
    lines = [f"{getattr(case.op, '__name__', case.op)} does not give one device's answer on {layouts[0].mesh}"]
    for i, (tensor, layout) in enumerate(zip(case.tensors, layouts, strict=True)):
        values = f" = {tensor}" if tensor.numel() <= 16 else ""
        lines.append(f'  operand {i}: shape {layout.shape} as "{layout.spec}"{values}')
    advice = "If the function needs all of a dimension that is split here, name its index in whole=."
    return "\n".join([*lines, f"  {fault}", f"  {advice}"])
