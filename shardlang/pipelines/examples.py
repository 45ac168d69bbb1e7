"""Tracing a micro-batch before the module is on its slices, to balance the stages or to price them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn

from shardlang import _torch
from shardlang.auto.step import TracedStep, named_inputs
from shardlang.core.layout import Layout
from shardlang.core.spec import Spec
from shardlang.graph.program import Value
from shardlang.jit import trees
from shardlang.nn.modules import Axes, named_tensors, tied_names, traits_of
from shardlang.pipelines.costs import Example
from shardlang.pipelines.layers import TABLES
from shardlang.pipelines.microbatches import Rows, best_reading
from shardlang.pipelines.programs import only
from shardlang.pipelines.slices import Slices
from shardlang.rules.costs import USUAL_HARDWARE
from shardlang.rules.traits import FULL_PRECISION, Precision
from shardlang.tensor.factories import abstract
from shardlang.tensor.local_shards import TensorMeta
from shardlang.tensor.placing import naming

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
USUAL_SIDES, USUAL_ROWS = (224, 256, 32, 28), 8  # of a batch of images


@attrs.frozen(eq=False)
class Sharding:
    """How a pipeline would lay out a module and its batch inside a stage."""

    module: nn.Module
    slices: Slices
    specs: Mapping[str, Spec | str] = attrs.Factory(dict)  # by a tensor's first name
    inputs: Mapping[str, Spec | str] = attrs.Factory(dict)  # by position or key
    fully_sharded: Axes | None = None
    precision: Precision = FULL_PRECISION

    def microbatches(self, args: tuple, kwargs: dict, count: int, training: bool = True) -> list[Traced]:
        """The trace of each of the batch's micro-batches. Those of one size share it."""
        named, skeleton = named_inputs(args, kwargs), trees.flatten((args, kwargs))[1]
        batch = list(named.values())

        def of_size(rows: Rows, size: int) -> Traced:
            parts = {id(x): _with_rows(x, size) if rows.are_in(batch, i) else x for i, x in enumerate(batch)}
            own_args, own_kwargs = trees.unflatten(skeleton, [parts[id(x)] for x in batch])
            return self.traced(own_args, own_kwargs, training)

        rows = Rows.of([abstract(self._layout(name, x, self.inputs)) for name, x in named.items()], count)
        rows, traces = best_reading(rows, batch, lambda rows: {size: of_size(rows, size) for size in set(rows.sizes)})
        return [traces[size] for size in rows.sizes]

    def traced(self, args: tuple, kwargs: dict, training: bool = True) -> Traced:
        module, mesh, tensors = self.module, self.slices.traced_on, dict(named_tensors(self.module))
        layouts = {name: self._layout(name, tensors[name], self.specs) for name in tied_names(module)}
        traits = traits_of(module, layouts, mesh, self.fully_sharded, self.precision)
        placed: dict[int, Any] = {id(tensors[name]): (layout, traits[name]) for name, layout in layouts.items()}
        placed |= {id(x): (self._layout(name, x, self.inputs), None) for name, x in named_inputs(args, kwargs).items()}

        def place(tensor: torch.Tensor, whole: TensorMeta) -> TensorMeta:
            layout, own = placed.get(id(tensor), (whole.layout, None))
            return whole.with_layout(layout).with_traits(own or whole.traits)

        step = TracedStep(module, args, kwargs, mesh, training, USUAL_HARDWARE, self.precision, place)
        step.trace.captures.undo_effects()
        trace = only(step.trace, [min(step.trace.differentiable, default=0)])
        owned = {value: name for name, value in step.owned.items()}
        return Traced(Example(trace, owned, self.slices.bandwidth), list(step.inputs.values()))

    def _layout(self, name: str, tensor: torch.Tensor, specs: Mapping[str, Spec | str]) -> Layout:
        with naming(name):
            layout = Layout(tensor.shape, specs.get(name) or "...", self.slices.mesh, tensor.dtype)
        return self.slices.within_a_slice(layout).on(self.slices.traced_on)


class Traced(NamedTuple):
    example: Example
    batch: list[Value]  # the inputs that are arguments


def _with_rows(like: torch.Tensor, count: int) -> torch.Tensor:
    return torch.empty((count, *like.shape[1:]), dtype=like.dtype, device=like.device, requires_grad=like.requires_grad)


def on_images(module: nn.Module, slices: Slices) -> Example | None:
    """A convolutional model's trace on images of a usual size; None for a model that takes something else.

    Its weights say little of its cost, but its layers' shares of that are much the same at any size.
    """
    for images in _usual_images(module):
        try:
            with warnings.catch_warnings(action="ignore"), _torch.without_logged_failures():
                return Sharding(module, slices).traced((images,), {}).example
        except Exception:  # whatever the model raises, it means only that the guess was wrong
            continue
    return None


def _usual_images(module: nn.Module) -> Iterator[torch.Tensor]:
    convolutions = [inner for inner in module.modules() if isinstance(inner, _CONVOLUTIONS)]
    if len(convolutions) < 2 or any(isinstance(inner, TABLES) for inner in module.modules()):
        return
    first = min(convolutions, key=lambda convolution: convolution.in_channels)
    stated = getattr(getattr(module, "config", None), "image_size", None)
    for side in (stated,) if isinstance(stated, int) else USUAL_SIDES:
        shape = USUAL_ROWS, first.in_channels, *[side] * len(first.kernel_size)
        yield torch.empty(shape, dtype=next(first.parameters()).dtype, device="meta")
