"""Specs for `shard_module`, for any transformers model.

`tensor` is the mesh axis of Megatron's layout: whole heads, the MLP's width and the vocabulary are split
over it. `fully_sharded` is the axis over which every parameter is split besides, to save memory.
`experts` is the axis over which a mixture's experts are dealt out; it may be one of the other two.

`models.py` runs the model without data, into the graph of `dataflow.py`. `widths.py` finds there which part of each
weight tensor parallelism can split, and `specs.py` writes that as patterns and specs.
"""

from __future__ import annotations

import fnmatch
from typing import Any

from torch import nn

from shardlang.core.errors import ShardingError
from shardlang.nn.modules import OptionalPattern
from shardlang.recipes.axes import Axis, axis_names, check_distinct
from shardlang.recipes.families import FAMILIES, bert, gpt2, llama, mixtral
from shardlang.recipes.models import from_config, transformers_model
from shardlang.recipes.specs import Architecture

__all__ = ["FAMILIES", "Axis", "bert", "gpt2", "has_experts", "llama", "mixtral", "specs_for"]


def specs_for(config: Any, tensor: Axis = None, fully_sharded: Axis = None, experts: Axis = None) -> dict[str, str]:
    """The specs of a transformers model, given it or its configuration. The model is not changed, and may be on `meta`.

    An axis is a number, a name or a tuple of them; with none, all is replicated. Specs made from a configuration serve
    each of its model classes, also once PEFT has wrapped them. It warns if `tensor` must leave large layers whole.
    """
    model = transformers_model(config) if isinstance(config, nn.Module) else None
    settings = config if model is None else model.config
    kind = getattr(settings, "model_type", None)
    if not isinstance(kind, str):
        raise TypeError(
            "specs_for takes a transformers model or its configuration, such as AutoConfig.from_pretrained(name), "
            f"not {type(config).__name__}"
        )
    check_distinct(tensor, fully_sharded)
    family = FAMILIES.get(kind) if model is None else None
    if family is mixtral:
        return mixtral(config, tensor, fully_sharded, experts)
    if family is not None and not axis_names(experts):
        return family(config, tensor, fully_sharded)
    architecture = Architecture(from_config(config) if model is None else config)
    if axis_names(experts) and not (architecture.experts or has_experts(settings)):
        raise ShardingError(f'experts={experts!r} names an axis for experts, and this "{kind}" model has none: drop it')
    architecture.warn_of_whole_layers(tensor, experts)
    specs = architecture.specs(tensor, fully_sharded, experts)
    if model is not None:
        return specs
    # Every class of a model has its largest layer. That pattern must match, so another model's specs are refused.
    largest = architecture.largest_split_weight() if axis_names(tensor) else ""
    required = next((pattern for pattern in specs if fnmatch.fnmatchcase(largest, pattern)), None)
    return {pattern if pattern == required else OptionalPattern(pattern): spec for pattern, spec in specs.items()}


def has_experts(config: Any) -> bool:
    """Whether `config`, or the text model within it, is that of a mixture of experts."""
    text = getattr(config, "text_config", None) or config
    names = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return any(getattr(text, name, None) for name in names)
