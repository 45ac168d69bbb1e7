"""`Solution`: specs for a model's parameters, inputs and ops, and what they are predicted to cost."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

from shardlang.auto import files
from shardlang.auto.step import Estimate, bound, named_inputs, node_names, output_places, starred
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.core.text import aligned, format_bytes, format_seconds, read_bytes
from shardlang.graph.evaluator import OpLayouts
from shardlang.graph.nodes import Graph
from shardlang.graph.program import Apply, Value
from shardlang.jit import trees
from shardlang.jit.holders import call_on_copies
from shardlang.jit.jitted import Jitted
from shardlang.jit.lowering import Constraints
from shardlang.jit.traces import Trace
from shardlang.nn.modules import Axes, axis_numbers, shard_module
from shardlang.nn.precision import precision_from
from shardlang.rules.costs import USUAL_HARDWARE, Hardware
from shardlang.rules.traits import Precision
from shardlang.tensor.placing import shard
from shardlang.tensor.sharded import ShardedTensor

MAX_ROWS = 40


def _pairs(values: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> tuple[tuple[str, str], ...]:
    return tuple((str(name), str(value)) for name, value in dict(values).items())


def _estimated(name: str) -> Any:
    return property(lambda self: self.estimate and getattr(self.estimate, name))


@attrs.frozen(repr=False)
class Solution:
    """What `auto_shard` found, or what `price` was given. The figures are None if a loaded file has none."""

    mesh: Mesh
    _specs: tuple[tuple[str, str], ...] = attrs.field(converter=_pairs)
    _inputs: tuple[tuple[str, str], ...] = attrs.field(default=(), converter=_pairs)
    _outputs: tuple[tuple[str, str], ...] = attrs.field(default=(), converter=_pairs)
    _nodes: tuple[tuple[str, str], ...] | None = attrs.field(default=None, converter=attrs.converters.optional(_pairs))
    estimate: Estimate | None = None
    gap: float | None = None  # how much faster than this the search's optimum may be, as a share
    graph: Graph | None = attrs.field(default=None, eq=False)  # what `record` will see in a step
    fully_sharded: Axes | None = attrs.field(default=None, kw_only=True)  # for `shard_module`; kept as axis numbers
    compute_dtype: torch.dtype | None = attrs.field(default=None, kw_only=True)  # for `shard_module` too
    reduce_dtype: torch.dtype | None = attrs.field(default=None, kw_only=True)
    memory: int | None = attrs.field(default=None, kw_only=True, converter=attrs.converters.optional(read_bytes))
    hardware: Hardware | None = attrs.field(default=None, kw_only=True)  # on which that budget is met
    loss_only: bool = attrs.field(default=False, kw_only=True)  # whether that budget leaves no room to return logits

    seconds = _estimated("seconds")
    compute_seconds = _estimated("compute_seconds")
    exposed_seconds = _estimated("exposed_seconds")
    peak = _estimated("peak")
    received = _estimated("received")

    def __attrs_post_init__(self) -> None:
        if self.fully_sharded is not None:
            object.__setattr__(self, "fully_sharded", axis_numbers(self.fully_sharded, self.mesh))
        for name, dtype in precision_from(self.compute_dtype, self.reduce_dtype)._asdict().items():
            object.__setattr__(self, name, dtype)

    @property
    def _precision(self) -> Precision:
        return Precision(self.compute_dtype, self.reduce_dtype)

    @property
    def specs(self) -> dict[str, str]:
        """For `shard_module`."""
        return dict(self._specs)

    @property
    def inputs(self) -> dict[str, str]:
        """By position or keyword."""
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, str]:
        """The results that were pinned."""
        return dict(self._outputs)

    @property
    def nodes(self) -> dict[str, str] | None:
        """The operands' specs for the ops that do not just propagate. None leaves the ops to `jit`."""
        return None if self._nodes is None else dict(self._nodes)

    def apply(self, module: nn.Module, mesh: Mesh | None = None) -> Jitted:
        """Shard `module` in place, and return the callable that runs it, on plain or sharded inputs."""
        mesh = mesh or self.mesh
        shard_module(module, self.specs, mesh, fully_sharded=self.fully_sharded, **self._precision._asdict())
        return _Applied(module, attrs.evolve(self, mesh=mesh, graph=None))

    def constraints(self, traced: Trace) -> Constraints:
        """The layouts that it sets for a trace's outputs and ops. A spec that no longer fits an op is passed over."""
        places, nodes, outputs = output_places(traced), self.nodes, {}
        for name in self.outputs.keys() & places.keys():
            outputs[places[name]] = bound(name, traced.forward.outputs[places[name]], self.outputs[name], self.mesh)
        # Its budget was set for one batch. Another may still fit the device, so that is no reason to refuse it.
        constraints = Constraints(None, outputs, self.memory, self.hardware or USUAL_HARDWARE, warnings.warn)
        if nodes is None:
            return constraints
        texts = {op: nodes.get(name) or nodes.get(starred(name)) for op, name in node_names(traced).items()}
        return attrs.evolve(constraints, ops={op: self._op_layouts(op, text) for op, text in texts.items() if text})

    def _op_layouts(self, op: Apply, text: str) -> OpLayouts:
        def layouts(values: Sequence[Value], specs: list[Spec]) -> tuple[Layout | None, ...]:
            found: list[Layout | None] = [None] * len(values)
            for i, (value, spec) in enumerate(zip(values, specs, strict=False)):
                with contextlib.suppress(ShardingError):
                    found[i] = bound("", value, spec, self.mesh)
            return tuple(found) if specs else ()

        inputs, outputs = files.read_node(text)
        return OpLayouts(layouts(op.reads, inputs), layouts(op.makes, outputs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the solution as text; or, for `.html`, `.dot` and `.json`, a report of it."""
        if Path(path).suffix.lower() in (".html", ".htm", ".dot", ".json"):
            from shardlang.display import save

            save(self, path)
        else:
            Path(path).write_text(self.text(), "utf-8")

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False) | {"graph": None}  # a graph is too deep to pickle

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = {
            field.name: field.default for field in attrs.fields(Solution) if field.kw_only
        }  # older pickles lack them
        for name, value in (defaults | state).items():
            object.__setattr__(self, name, value)

    def text(self) -> str:
        sections = {"specs": self.specs, "inputs": self.inputs, "outputs": self.outputs, "nodes": self.nodes}
        options = [
            *files.write_precision(self._precision),
            *files.write_budget(self.memory, self.hardware, self.loss_only),
        ]
        return files.write(self.mesh, sections, self.estimate, self.gap, self.fully_sharded, options)

    @staticmethod
    def load(path: str | os.PathLike[str], mesh: Mesh | None = None) -> Solution:
        """Read a saved solution, or a file of `pattern = spec` lines, which needs `mesh`."""
        return Solution(**files.read(files.read_text(path), str(path), mesh))

    def __repr__(self) -> str:
        rows = [
            *self._specs,
            *((f"input {n}", s) for n, s in self._inputs),
            *((f"output {n}", s) for n, s in self._outputs),
        ]
        whole = [name for name, spec in rows if "S" not in spec and "P" not in spec]
        rows = [row for row in rows if row[0] not in whole]
        lines = aligned([("", *row) for row in rows[:MAX_ROWS]]).splitlines()
        if len(rows) > MAX_ROWS:
            lines.append(f"  and {len(rows) - MAX_ROWS} more")
        if whole:
            lines.append(f"  {'the rest is' if rows else 'all is'} replicated")
        if self.fully_sharded is not None:
            axes = ", ".join(map(self.mesh.label, axis_numbers(self.fully_sharded, self.mesh)))
            lines.append(f"  fully sharded over {axes or 'no axis'}")
        lines += [f"  {line}" for line in files.write_precision(self._precision)]
        if self.memory is not None:
            lines.append(
                f"  within {format_bytes(self.memory)}" + (", returning only the loss" if self.loss_only else "")
            )
        title = f"Solution on {self.mesh}"
        if self.estimate:
            title += (
                f": {format_seconds(self.seconds)} a step, of which {format_seconds(self.compute_seconds)} compute; "
            )
            title += f"peak {format_bytes(self.peak)} and {format_bytes(max(self.received))} received a rank"
        return "\n".join([title + ("" if self.gap is None else f"; optimality gap {self.gap:.1%}"), *lines])


class _LossOf:
    """A module whose results are None, but for single numbers and those that are `kept`, if a loss is among them."""

    def __init__(self, module: nn.Module, kept: Collection[str]) -> None:
        self._module, self._kept = module, kept

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._module(*args, **kwargs)
        tensors, skeleton = trees.flatten(result)
        if all(tensor.ndim for tensor in tensors):
            return result
        rows = zip(trees.paths(skeleton), tensors, strict=True)
        return trees.unflatten(skeleton, [t if not t.ndim or name in self._kept else None for name, t in rows])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._module, name)


class _Applied(Jitted):
    def __init__(self, module: nn.Module, solution: Solution) -> None:
        super().__init__(
            _LossOf(module, solution.outputs) if solution.loss_only else module, constrain=solution.constraints
        )
        self._solution = solution

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given, placed = named_inputs(args, kwargs), {}
        for name, tensor in given.items():
            placed[id(tensor)] = self._placed(tensor, self._solution.inputs.get(name))
        copies = trees.unflatten(trees.flatten((args, kwargs))[1], [placed[id(t)] for t in given.values()])
        return call_on_copies(super().__call__, (args, kwargs), copies)

    def _placed(self, tensor: torch.Tensor, spec: str | None) -> torch.Tensor:
        mesh = self._solution.mesh
        if isinstance(tensor, ShardedTensor) and (
            spec is None or tensor.sharding == Layout(tensor.shape, spec, mesh, tensor.dtype)
        ):
            return tensor
        return shard(tensor, "..." if spec is None else spec, mesh)
