"""A model's parameters and what each mesh axis can split in them, written as patterns and specs."""

from __future__ import annotations

import collections
import fnmatch
import functools
import glob
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardlang.core.spec import Spec
from shardlang.nn.experts import has_experts_interface, runs_as_one_op
from shardlang.nn.modules import named_tensors, tied_names
from shardlang.recipes import models
from shardlang.recipes.axes import Axis, axis_names, besides, split
from shardlang.recipes.widths import Width, find_widths, is_in_block

REPLICATED = "..."
MOST_LEFT_WHOLE = 0.2  # the share of the blocks' weights, split experts aside, that may stay whole without a warning


class Architecture:
    """What `specs_for` knows of one model. Its graph is followed at most once, whatever axes are asked for."""

    def __init__(self, model: nn.Module) -> None:
        self.model = models.bare_copy(model)
        self.parameters = dict(self.model.named_parameters())
        self._experts_modules = [module for module in self.model.modules() if has_experts_interface(module)]
        self._names = {id(parameter): name for name, parameter in self.parameters.items()}
        self._stopped: str | None = None

    @functools.cached_property
    def experts(self) -> set[str]:
        """The parameters whose first dimension counts the experts of a mixture."""
        found = set()
        for path, module in self.model.named_modules():
            if has_experts_interface(module) or "experts" in path.split("."):
                own = list(module.parameters(recurse=False))
                counts = {len(x) for x in own if x.ndim == 3}
                found |= {self._names[id(x)] for x in own if x.ndim > 1 and len(x) in counts}
        return found

    @functools.cached_property
    def widths(self) -> dict[str, Width]:
        """The factor that tensor parallelism splits, for each parameter that has one."""
        given = list(_vocabularies(self.model))
        for module in filter(runs_as_one_op, self._experts_modules):  # the others' own code would gather their weights
            given += _experts_widths(module)
        flow, self._stopped = models.trace(self.model, self._experts_modules)
        return find_widths(flow.products, {self._names[id(x)]: width for x, width in given if id(x) in self._names})

    def specs(self, tensor: Axis, fully_sharded: Axis, experts: Axis) -> dict[str, str]:
        widths = self.widths if axis_names(tensor) else {}
        # `shard_module` knows a storage axis by its norms' weights. Without any, it must split first dimensions.
        first = not any(x.ndim == 1 and name.endswith(".weight") for name, x in self.parameters.items())
        by_name = dict.fromkeys(dict(named_tensors(self.model)), REPLICATED)
        for name, aliases in tied_names(self.model).items():
            if name in self.parameters:
                shape, width = self.parameters[name].shape, widths.get(name)
                if name in self.experts:
                    spec = _experts_spec(
                        shape, width, besides(tensor, experts), besides(fully_sharded, experts), experts
                    )
                else:
                    is_table = not is_in_block(name) and width is not None
                    spec = _text(_entries(shape, width, tensor, fully_sharded, first or is_table))
                by_name |= dict.fromkeys(aliases, spec)
        return _patterns(by_name, _text([split(fully_sharded)]))

    def largest_split_weight(self) -> str:
        """Its name, among the blocks' weights; of equals, the last. Empty if tensor parallelism splits none."""
        names = [name for name in reversed(self.parameters) if name in self.widths and is_in_block(name)]
        return max(names, key=lambda name: self.parameters[name].numel(), default="")

    def warn_of_whole_layers(self, tensor: Axis, experts: Axis) -> None:
        kind = type(models.transformers_model(self.model)).__name__
        if axis_names(experts) and not self.experts:
            warnings.warn(
                f"experts={experts!r} splits nothing in {kind}, whose experts are not stacked along a weight's first "
                "dimension. Results are right. To spread the experts' memory, use fully_sharded.",
                stacklevel=3,
            )
        if not axis_names(tensor):
            return
        matrices = {name: x.numel() for name, x in self.parameters.items() if x.ndim > 1 and is_in_block(name)}
        split_experts = self.experts if axis_names(experts) else self.experts & self.widths.keys()
        dense = {name: size for name, size in matrices.items() if name not in split_experts}
        whole: collections.Counter[str] = collections.Counter()
        for name in dense.keys() - self.widths.keys():
            whole[".".join(_any_layer(name.split(".")))] += dense[name]
        share = whole.total() / sum(dense.values()) if dense else 1
        if share > MOST_LEFT_WHOLE:
            largest = sorted(whole, key=lambda name: (-whole[name], name))[:3]
            warnings.warn(
                f"specs_for found no tensor-parallel layout for {share:.0%} of the weights in {kind}'s layers"
                + (f", such as {', '.join(largest)}" if largest else "")
                + (f" (run without data, {self._stopped})" if self._stopped else "")
                + f".\n  Results are right, but the ranks of axis {tensor!r} each keep those whole, and repeat their "
                "work. Give that axis to fully_sharded, or try auto_shard.",
                stacklevel=3,
            )


def _vocabularies(model: Any) -> Iterator[tuple[torch.Tensor, Width]]:
    """The tables of tokens, and the layers that give each token's logit."""
    for inner in [module for module in model.modules() if models.is_transformers_model(module)]:
        for getter, kind in [(inner.get_input_embeddings, nn.Embedding), (inner.get_output_embeddings, nn.Linear)]:
            try:
                found = getter()
            except (NotImplementedError, AttributeError):  # a model of images or sound
                continue
            for layer in found.modules() if isinstance(found, nn.Module) else ():
                if isinstance(layer, kind):
                    yield from ((x, Width(0, 1, len(x))) for x in layer.parameters(recurse=False))


def _experts_widths(module: Any) -> Iterator[tuple[torch.Tensor, Width]]:
    """Each expert is split as a dense MLP is. They run as one op, so the module's own code is not followed."""
    name = "gate_up_proj" if module.has_gate else "up_proj"
    outputs, inputs = (2, 1) if module.is_transposed else (1, 2)
    size = module.down_proj.shape[inputs]
    halves = 2 if module.has_gate and getattr(module, "is_concatenated", True) else 1
    yield getattr(module, name), Width(outputs, halves, size)
    yield module.down_proj, Width(inputs, 1, size)
    if module.has_bias:
        yield getattr(module, f"{name}_bias"), Width(1, halves, size)


def _entries(shape: Sequence[int], width: Width | None, tensor: Axis, storage: Axis, first: bool) -> list[str]:
    """Storage takes the first long dimension that tensor parallelism leaves, unless it must take the `first` of all."""
    if not shape:
        return []
    free = [dim for dim, size in enumerate(shape) if size > 1 and (width is None or dim != width.dim)]
    stored = 0 if first else free[0] if free else width.dim if width else 0
    entries = [split(storage) if dim == stored else "R" for dim in range(len(shape))]
    if width is not None and axis_names(tensor):
        entries[width.dim] = _factored(width, width.inner(shape), tensor, storage if stored == width.dim else None)
    return entries


def _experts_spec(shape: Sequence[int], width: Width | None, tensor: Axis, storage: Axis, experts: Axis) -> str:
    """Only `experts` splits the first dimension, since tokens travel over any axis that does."""
    own = width._replace(dim=width.dim - 1) if width and width.dim else None
    return _text([split(experts), *_entries(shape[1:], own, tensor, storage, first=False)])


def _text(entries: list[str]) -> str:
    """Whole dimensions at the end become "...", so that tensors of any rank can share a pattern."""
    count = max((dim + 1 for dim, entry in enumerate(entries) if entry != "R"), default=0)
    is_complete = count == len(entries) > 1
    return str(Spec.parse(" ".join(entries if is_complete else [*entries[:count], "..."])))


def _factored(width: Width, inner: int, tensor: Axis, storage: Axis) -> str:
    """The factor's own size stays open, so that the spec survives a change to the vocabulary."""
    factors = [split(tensor, storage)] if inner == 1 else [split(tensor), f"{split(storage)}:{inner}"]
    return f"({'*'.join([str(width.outer), *factors] if width.outer > 1 else factors)})"


def _patterns(by_name: Mapping[str, str], usual: str) -> dict[str, str]:
    """A few patterns that give each name its spec. The last ones give the `usual` spec to all other weights and biases.

    A pattern leaves out the start of a name where it can, as that differs between the classes of one model.
    """
    endings = [end for end in (".weight", ".bias") if usual != REPLICATED and any(n.endswith(end) for n in by_name)]
    unmatched, patterns = dict(by_name), {}
    for name, spec in by_name.items():
        if name in unmatched and spec != (usual if name.endswith(tuple(endings)) else REPLICATED):
            for pattern in _candidates(name):
                matched = fnmatch.filter(unmatched, pattern)
                if all(unmatched[other] == spec for other in matched):
                    break
            patterns[pattern] = spec
            for other in matched:
                del unmatched[other]
    return patterns | {f"*{end}": usual for end in endings}


def _candidates(name: str) -> Iterator[str]:
    """Patterns that match `name`, the most general first. They keep at least its list of layers, or its module."""
    parts = glob.escape(name).split(".")
    numbers = [i for i, part in enumerate(parts) if part.isdigit()]
    start = numbers[0] - 1 if numbers else len(parts) - 2
    for kept in [len(parts), *reversed(numbers)]:  # the numbers from here on tell layers of different kinds apart
        form = [*_any_layer(parts[:kept]), *parts[kept:]]
        yield from ("*" + ".".join(form[i:]) for i in range(max(start, 0), -1, -1))
    yield ".".join(parts)


def _any_layer(parts: list[str]) -> list[str]:
    return ["*" if part.isdigit() else part for part in parts]
