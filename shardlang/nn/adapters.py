"""The names that a model's tensors had before PEFT wrapped its layers, so that the same specs serve it afterwards.

A LoRA adapter is split as its base layer is: A along the layer's inputs, and B along its outputs.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from shardlang.core.notation import Part
from shardlang.core.spec import Spec

WRAPPED = ("base_layer", "original_module")  # the attributes under which PEFT keeps a layer that it has replaced
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_ADAPTER = re.compile(r"(.+)\.lora_(embedding_A|embedding_B|A|B|magnitude_vector)\.[^.]+(\.weight|\.bias)?")
_WHOLE = (Part(None, ()),)


class BaseTensor(NamedTuple):
    """The tensor of the unwrapped model that another one follows."""

    name: str
    dims: tuple[int | None, ...] | None = None  # for each of an adapter's dimensions, the matrix's that it shares

    def follow(self, spec: Spec | str) -> Spec | str:
        """The follower's spec, given this tensor's."""
        if self.dims is None:
            return spec
        given = Spec.parse(spec).dims
        entries = [e for entry in given for e in ([_WHOLE] * (3 - len(given)) if entry is ... else [entry])]
        if len(entries) != 2:
            return "..."  # the base layer's own spec is refused, under its name
        return Spec(tuple(_WHOLE if dim is None else entries[dim] for dim in self.dims))


def unwrapped_name(name: str) -> str:
    return _WRAPPER.sub("", name)


def base_tensors(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, BaseTensor]:
    """For those of `module`'s `tensors` that PEFT has renamed, copied or added."""
    found = {name: BaseTensor(_WRAPPER.sub("", name)) for name in tensors if _WRAPPER.search(name)}
    for name, tensor in tensors.items():
        match = _ADAPTER.fullmatch(name)
        weight = tensors.get(f"{match[1]}.base_layer.weight") if match else None
        if match is None or weight is None or weight.ndim != 2:
            continue
        layer = module.get_submodule(match[1])
        is_transposed = getattr(layer, "fan_in_fan_out", False) or isinstance(layer.base_layer, nn.Embedding)
        outputs, inputs = (1, 0) if is_transposed else (0, 1)
        dims = (None, inputs) if match[2].endswith("A") else (outputs, None)
        found[name] = BaseTensor(f"{_WRAPPER.sub('', match[1])}.weight", dims[: tensor.ndim])
    return found
