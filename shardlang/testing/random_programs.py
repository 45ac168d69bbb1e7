"""Random programs of views, writes and gradients, which must give one device's answer eagerly and under `jit`."""

from __future__ import annotations

import contextlib
import random
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from hypothesis import strategies as st

from shardlang import _torch
from shardlang.core.mesh import Mesh
from shardlang.tensor.placing import shard
from shardlang.tensor.sharded import ShardedTensor
from shardlang.testing.closeness import whole

TOLERANCE = 1e-4  # programs are in float64, with casts to float32
MAX_ELEMENTS = 400
_SIZES = (0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 7)


@attrs.frozen(repr=False)
class RandomProgram:
    """Python source: `setup` makes the inputs, `body` is that of `f`, and `after` calls `f` and uses its results.

    `place(x, spec)` shards a tensor and `move(x, spec)` reshards one. On one device, both just copy it.
    """

    seed: int
    mesh_shape: tuple[int, ...]
    setup: tuple[str, ...]
    body: tuple[str, ...]
    after: tuple[str, ...]

    def __repr__(self) -> str:
        function = ["def f(x0, x1, x2):", *(f"    {line}" for line in self.body)]
        title = f"# random_program({self.seed}, {self.mesh_shape})"
        return "\n".join([title, *self.setup, *function, "f = wrap(f)", *self.after])

    def run(self, mesh: Mesh | None = None, wrap: Callable[[Any], Any] = lambda fn: fn) -> dict[str, Any]:
        """Its inputs and results at the end, and their gradients. Without `mesh`, on plain tensors."""
        scope = _scope(self.seed, mesh)
        scope["wrap"] = wrap
        exec(compile(repr(self), f"<program {self.seed}>", "exec"), scope)
        found = {name: value for name, value in scope.items() if re.fullmatch("[axy][0-9]", name)}
        grads = {f"{name}.grad": x.grad for name, x in found.items() if x.is_leaf or x.retains_grad}
        return {name: None if x is None else whole(x.detach()) for name, x in (found | grads).items()}


def random_program(seed: int, mesh_shape: Sequence[int] = (2, 2)) -> RandomProgram:
    """A program of 5 to 15 steps that plain PyTorch accepts, with specs for a mesh of this shape."""
    chance = random.Random(seed)
    while True:
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            program = _Writer(chance, seed, tuple(mesh_shape)).program()
            values = [value for value in program.run().values() if value is not None]
            if all(value.isfinite().all() and not (value.abs() > 1e3).any() for value in values):
                return program


def programs() -> st.SearchStrategy[RandomProgram]:
    """Random programs, for meshes of up to 6 ranks."""
    shapes = st.sampled_from([(2, 2), (2,), (3,), (2, 3), (1, 4)])
    return st.builds(random_program, st.integers(0, 1 << 32), shapes)


def check_program(program: RandomProgram, mesh: Mesh | None = None, wrap: Callable[[Any], Any] | None = None) -> None:
    """Raise an `AssertionError` unless the program gives one device's values and gradients.

    It runs on `mesh`, by default a simulated one, with `wrap`, such as `jit`, around its function.
    """
    mesh = mesh or Mesh(program.mesh_shape, simulate=True)
    expected, found = program.run(), program.run(mesh, wrap or (lambda fn: fn))
    for name, wanted in expected.items():
        got = found.get(name)
        if got is None or wanted is None:  # a gradient that is all zeros may as well be none
            fault = "" if not any(x is not None and x.any() for x in (got, wanted)) else f"{got} for {wanted}"
        else:
            scale = 1 + (float(wanted.abs().max()) if wanted.numel() else 0)
            fits = (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            close = fits and torch.allclose(got, wanted, TOLERANCE, TOLERANCE * scale)
            fault = "" if close else f"{got} for {wanted}"
        if fault:
            raise AssertionError(f"{name} is not one device's on {mesh}: {fault}\n{program}")


def _scope(seed: int, mesh: Mesh | None) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(seed)

    def data(*shape: int) -> torch.Tensor:
        drawn = torch.randn(shape, dtype=torch.float64, generator=generator, device="cpu")
        return drawn.to(torch.get_default_device())

    def place(x: torch.Tensor, spec: str) -> torch.Tensor:
        return x.clone() if mesh is None else shard(x, spec, mesh)

    def move(x: torch.Tensor, spec: str) -> torch.Tensor:
        return x.reshard(spec) if isinstance(x, ShardedTensor) else x.clone()

    def loss(*results: torch.Tensor) -> Any:
        return sum((y * data(*y.shape)).sum() for y in results)

    return {"torch": torch, "data": data, "place": place, "move": move, "loss": loss}


class _Writer:
    """Writes a program line by line, and runs each line on plain tensors to learn its shapes."""

    def __init__(self, chance: random.Random, seed: int, mesh_shape: tuple[int, ...]) -> None:
        self.chance, self.seed, self.mesh_shape, self.scope = chance, seed, mesh_shape, _scope(seed, None)
        self.names = ["x0", "x1", "x2"]

    def program(self) -> RandomProgram:
        setup, body = self._setup(), list[str]()
        exec("\n".join(setup), self.scope)
        count = self.chance.randint(5, 15)
        while len(body) < count:
            line = self.chance.choice([self._view] * 4 + [self._compute] * 5 + [self._write] * 3)()
            if line and self._try(line):
                body.append(line)
        results = self.chance.sample(self.names[-4:], 2) + self.chance.sample(self.names, self.chance.randint(0, 1))
        outputs = [f"y{i}" for i in range(len(results))]
        body.append(f"return {', '.join(results)}")
        self.scope |= {output: self.scope[name] for output, name in zip(outputs, results, strict=True)}
        after = [f"{', '.join(outputs)} = f(x0, x1, x2)", *self._after(outputs)]
        return RandomProgram(self.seed, self.mesh_shape, tuple(setup), tuple(body), tuple(after))

    def _setup(self) -> list[str]:
        """Each input is a leaf `a`, is computed from one, or is a view of another input."""
        lines, shape = [], [self.chance.choice(_SIZES[1:]) for _ in range(self.chance.choice([1, 2, 2, 2, 3]))]
        for i in range(3):
            own = [self.chance.choice(_SIZES) if self.chance.random() < 0.1 else size for size in shape]
            made = f"data({', '.join(map(str, own))})"
            if i == 0 or self.chance.random() < 0.85:
                made = f"place({made}, {self._spec(own)!r})"
            lines.append(f"a{i} = {made}.requires_grad_({self.chance.random() < 0.7})")
            lines.append(f"x{i} = " + self.chance.choice([f"a{i}", f"a{i} * 1", f"a{i} * 1", f"(a{i} * 1)[1:]"]))
        if self.chance.random() < 0.04:
            lines.append("x2 = " + self.chance.choice(["x0", "x0[:1]", "x0[1:]"]))
        return lines

    def _after(self, outputs: list[str]) -> list[str]:
        lines, chance = [], self.chance
        for name in [*outputs, "x0", "x1"]:
            tensor = self.scope[name]
            if chance.random() < 0.15 and self._is_writable(tensor):
                lines.append(f"{name}.{chance.choice(['mul_(2)', 'add_(1)', 'zero_()'])}")
            elif chance.random() < 0.06 and tensor.requires_grad and name in outputs:
                lines.append(f"{name}.retain_grad()")
        live = [name for name in outputs if self.scope[name].requires_grad]
        for retain in chance.choice([[False], [False], [True, False]]) if live else ():
            chosen = chance.sample(live, chance.randint(1, len(live)))
            lines.append(f"loss({', '.join(chosen)}).backward(retain_graph={retain})")
        return lines

    def _try(self, line: str) -> bool:
        name = f"v{len(self.names)}"
        try:
            exec(line, self.scope)
        except (RuntimeError, IndexError, ValueError):
            return False
        if not line.startswith(name):
            return True
        if self.scope[name].numel() > MAX_ELEMENTS or self.scope[name].ndim > 4:
            return False
        self.names.append(name)
        return True

    def _pick(self) -> tuple[str, torch.Tensor, int]:
        """A tensor, more often a recent one, and one of its dimensions."""
        name = self.chance.choice(self.names + self.names[-3:] * 2)
        return name, self.scope[name], self.chance.randrange(max(self.scope[name].ndim, 1))

    def _view(self) -> str:
        (x, tensor, dim), chance = self._pick(), self.chance
        size = tensor.shape[dim] if tensor.ndim else 1
        start, index = chance.randint(0, size // 2), chance.randrange(max(size, 1))
        ways = [
            f"{x}.transpose({dim}, {chance.randrange(max(tensor.ndim, 1))})",
            f"{x}.narrow({dim}, {start}, {chance.randint(min(1, size), size - start)})",
            f"{x}[{start}::2]",
            f"{x}.select({dim}, {index})",
            f"{x}.unsqueeze({dim})",
            f"{x}.squeeze()",
            f"{x}.reshape({chance.choice(['-1', f'{size}, -1', '-1, 2'])})",
            f"{x}.chunk(2, {dim})[-1]",
            f"{x}.expand(2, {', '.join(map(str, tensor.shape))})",
            f"{x}.diagonal()",
            f"{x}.detach()",
        ]
        return f"v{len(self.names)} = {chance.choice(ways)}"

    def _compute(self) -> str:
        (x, tensor, dim), (y, _, _), chance = self._pick(), self._pick(), self.chance
        if x[0] == "v" and chance.random() < 0.08 and tensor.grad_fn is not None:
            # PyTorch crashes on a hook for a view whose base was written to, unless `grad_fn` is read first.
            return f"{x}.grad_fn and {x}.register_hook(lambda grad: grad if grad is None else grad * 2)"
        indices = [chance.randrange(max(len(tensor), 1)) for _ in range(3)] if tensor.ndim else []
        ways = [
            f"{x} {chance.choice('+-*')} {y}",
            f"{x} {chance.choice('+-*')} {y}",
            f"{x} @ {y}.transpose(0, -1).to({x}.dtype)",
            f"{x}.{chance.choice(['sin()', 'tanh()', 'clone()', 'contiguous()', 'mul(0.5)', 'neg()'])}",
            f"{x}.{chance.choice(['sum', 'mean', 'logsumexp'])}({dim}, keepdim={chance.random() < 0.5})",
            f"{x}.{chance.choice(['sum()', f'softmax({dim})', f'cumsum({dim})', f'flip({dim})', f'var({dim})'])}",
            f"{x}[torch.tensor({indices})]",
            f"torch.{chance.choice(['cat', 'stack'])}([{x}, {y}], {dim})",
            f"{x}.{chance.choice(['float()', 'double()'])}",
            f"move({x}, {self._spec(tensor.shape)!r})",
            f"move({x}, {self._spec(tensor.shape)!r})",
        ]
        return f"v{len(self.names)} = {chance.choice(ways)}"

    def _write(self) -> str:
        (x, tensor, _), (y, other, _), chance = self._pick(), self._pick(), self.chance
        if not self._is_writable(tensor):
            return ""
        if _torch.storage_id(other) == _torch.storage_id(tensor):  # overlapping operands have no defined result
            y += ".clone()"
        ways = [f"{x}.mul_(2)", f"{x}.add_(1)", f"{x}.zero_()", f"{x}.add_({y})", f"{x}.mul_({y})", f"{x}.copy_({y})"]
        ways += [f"{x}[0] = {y}.sum()", f"{x}[1:] += 1", f"{x}[..., -1] = 3", f"{x}[torch.tensor([0])] = 2"]
        return chance.choice(ways)

    def _is_writable(self, tensor: torch.Tensor) -> bool:
        overlaps = any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))
        base = _torch.base_of(tensor)
        owner = tensor if base is None else base
        return not overlaps and not (owner.is_leaf and owner.requires_grad)

    def _spec(self, shape: Sequence[int]) -> str:
        """Each mesh axis splits a dimension, holds a pending sum, or does nothing."""
        dims = range(len(shape))
        axes = self.chance.sample(range(len(self.mesh_shape)), len(self.mesh_shape))
        homes = {axis: self.chance.choice([None, "P", *dims, *dims]) for axis in axes}
        on = {home: "".join(str(axis) for axis in axes if homes[axis] == home) for home in ("P", *dims)}
        return "".join(f"S{on[dim]}" if on[dim] else "R" for dim in dims) + (f"+P{on['P']}" if on["P"] else "")
