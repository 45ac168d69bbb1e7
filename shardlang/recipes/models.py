"""A transformers model without data: built from a configuration or copied from a model, and run on made-up inputs."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardlang.core.errors import ShardingError
from shardlang.nn.adapters import WRAPPED
from shardlang.recipes.dataflow import META, Dataflow
from shardlang.recipes.widths import is_in_block
from shardlang.rules.call import leaves_of
from shardlang.tensor.abstract import without_data

TOKENS = 8
# The first of these tasks that a configuration has is its class with the most layers, and a head over the vocabulary.
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "MASKED_LM")
_OTHER_STATES = ("encoder_hidden_states", "key_value_states", "cross_attention_states")


def is_transformers_model(module: nn.Module) -> bool:
    """PEFT's wrappers pass attributes on to the model inside, so this asks the class."""
    return hasattr(type(module), "base_model_prefix") and hasattr(module, "config")


def transformers_model(module: nn.Module) -> Any:
    """The outermost transformers model in `module`; None if it has none."""
    return next(filter(is_transformers_model, module.modules()), None)


def from_config(config: Any) -> nn.Module:
    """The model of `config`, on the meta device."""
    cause = "transformers has no model class for it"
    for kind in _classes_of(type(config)):
        try:
            with _quiet(), without_data(), META:
                own = copy.deepcopy(config)
                own._attn_implementation = "eager"  # the one that it names may need a GPU, or another package
                return kind(own)
        except Exception as error:  # each model checks its configuration in its own way
            cause = _first_line(error)
    raise ShardingError(
        f"specs_for cannot build a model from this {type(config).__name__}: {cause}.\n"
        '  Pass the model itself, which may be built under torch.device("meta").'
    )


def _classes_of(config_class: type) -> Iterator[type]:
    import transformers

    by_task = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS]
    for mapping in [*by_task, transformers.MODEL_MAPPING]:
        found = mapping.get(config_class, ())
        yield from found if isinstance(found, tuple | list) else [found]
    # The configuration of one part of a model, or of a user's own model, is in no mapping. Its classes are beside it.
    name = config_class.__module__.replace("configuration_", "modeling_")
    is_built_in = name.startswith("transformers.models.") and importlib.util.find_spec(name)
    module = importlib.import_module(name) if is_built_in else sys.modules.get(name)
    classes = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, nn.Module)] if module else []
    own = [x for x in classes if getattr(x, "config_class", None) is config_class and "PreTrained" not in x.__name__]
    yield from sorted(own, key=lambda x: "CausalLM" not in x.__name__)


def bare_copy(model: nn.Module) -> nn.Module:
    """A copy on the meta device, without hooks, adapters or fused attention. Running it cannot change the model."""
    replaced: dict[int, Any] = {}
    for module in model.modules():
        # With a `compute_dtype`, parameters are in no dict. Besides buffers, there may be state from an earlier call.
        for tensor in [*module.parameters(recurse=False), *leaves_of(vars(module), torch.Tensor)]:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
            replaced[id(tensor)] = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
        for name, table in vars(module).items():
            if name.endswith("_hooks") and isinstance(table, dict):
                replaced[id(table)] = type(table)()
    bare: Any = copy.deepcopy(model, replaced)
    for part in list(bare.modules()):
        vars(part).pop("forward", None)
        if is_transformers_model(part):
            part.config._attn_implementation = "eager"
        for name, child in list(part.named_children()):
            setattr(part, name, _unwrapped(child))
    return bare.eval()


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = [child for name, child in module.named_children() if name in WRAPPED]
    return _unwrapped(inner[0]) if inner else module


def trace(model: nn.Module, opaque: list[nn.Module]) -> tuple[Dataflow, str | None]:
    """The graph of a `bare_copy`, and why its run stopped early, if it did. `opaque` modules are passed over."""
    flow = Dataflow()
    for name, parameter in model.named_parameters():
        node = flow.node(parameter)
        node.parameter, node.has_weights = name, True
    for module in opaque:
        module.forward = lambda *args, **kwargs: leaves_of((args, kwargs), torch.Tensor)[0].clone()
        flow.used.update(flow.node(parameter).parameter or "" for parameter in module.parameters())

    def mark_input(block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        for tensor in leaves_of((args, kwargs), torch.Tensor)[:1]:
            flow.node(tensor).is_block_input = True

    for layers in model.modules():
        for block in layers if isinstance(layers, nn.ModuleList) else ():
            if block is not None and next(block.children(), None) is not None:
                block.register_forward_pre_hook(mark_input, with_kwargs=True)
    with _quiet(), without_data(), torch.no_grad(), flow:
        errors = list(_run_all(flow, model, ""))
    return flow, errors[0] if errors else None


def _run_all(flow: Dataflow, module: nn.Module, name: str) -> Iterator[str]:
    """Run `module`, and then by themselves the parts of it that did not run, such as a vision tower's layers."""
    if all(flow.node(x).parameter in flow.used for x in module.parameters() if x.ndim > 1):
        return
    if inputs := _inputs(flow, module, name):
        errors = []
        for flow.answer in (0, 1):
            try:
                module(*inputs[0], **inputs[1])
                break
            except Exception as error:  # the ops before it are in the graph, and its parts are tried next
                errors.append(f"{name or type(module).__name__} raised {_first_line(error)}")
        else:
            if is_transformers_model(module):  # a part of one may just have been given the wrong arguments
                yield errors[0]
    for own, child in module.named_children():
        yield from _run_all(flow, child, f"{name}.{own}".lstrip("."))


def _inputs(flow: Dataflow, module: Any, name: str) -> tuple[tuple, dict[str, Any]] | None:
    """Arguments for a model of text or images, or for a part of a block; None for any other module."""

    def made_up(*shape: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=META)
        flow.node(tensor).has_inputs = True
        return tensor

    formal = inspect.signature(module.forward).parameters
    dtype = next((x.dtype for x in module.parameters() if x.is_floating_point()), torch.float32)
    if is_transformers_model(module) and "input_ids" in formal:
        names = [key for key in ("input_ids", "decoder_input_ids") if key in formal]
        options = {"use_cache": False} if "use_cache" in formal else {}
        return (), {key: made_up(1, TOKENS, dtype=torch.long) for key in names} | options
    if is_transformers_model(module) and "pixel_values" in formal:
        side = getattr(module.config, "image_size", None) or 224
        image = (getattr(module.config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
        return (), {"pixel_values": made_up(1, *image, dtype=dtype)}
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Linear)), module)
    if first is module or isinstance(module, nn.ModuleList | nn.ModuleDict) or not is_in_block(name):
        return None
    hidden = made_up(1, TOKENS, first.in_features, dtype=dtype)
    flow.node(hidden).is_block_input = flow.node(hidden).has_weights = True
    others = [p for p in formal.values() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    required = {p.name: None for p in others if p.default is p.empty}
    return (hidden,), required | {p.name: hidden for p in others if p.name in _OTHER_STATES}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Whatever transformers has to say is about a model that the user never sees."""
    from transformers import logging

    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(before)


def _first_line(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return f"{type(error).__name__}: {text}"
