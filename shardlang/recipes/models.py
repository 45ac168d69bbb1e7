"""A transformers model without data: built from a configuration or copied from a model, and run on made-up inputs."""

from __future__ import annotations

import contextlib
import copy
import inspect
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
# The first of these that a configuration has is its class with the most layers, and with a head over the vocabulary.
_MAPPINGS = {
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING": "AutoModelForSeq2SeqLM",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING": "AutoModelForSpeechSeq2Seq",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING": "AutoModelForImageTextToText",
    "MODEL_FOR_CAUSAL_LM_MAPPING": "AutoModelForCausalLM",
    "MODEL_FOR_MASKED_LM_MAPPING": "AutoModelForMaskedLM",
    "MODEL_MAPPING": "AutoModel",
}
_OTHER_STATES = ("encoder_hidden_states", "key_value_states", "cross_attention_states")


def is_transformers_model(module: nn.Module) -> bool:
    """PEFT's wrappers pass attributes on to the model inside, so this asks the class."""
    return hasattr(type(module), "base_model_prefix") and hasattr(module, "config")


def transformers_model(module: nn.Module) -> Any:
    """The outermost transformers model in `module`; None if it has none."""
    return next(filter(is_transformers_model, module.modules()), None)


def from_config(config: Any) -> nn.Module:
    """The model of `config`, on the meta device."""
    import transformers

    cause = "transformers has no model class for it"
    for mapping, auto in _MAPPINGS.items():
        if type(config) in getattr(transformers, mapping):
            try:
                with _quiet(), without_data(), META:
                    options = {"attn_implementation": "eager", "trust_remote_code": False}
                    return getattr(transformers, auto).from_config(copy.deepcopy(config), **options)
            except Exception as error:  # each model checks its configuration in its own way
                cause = _first_line(error)
    raise ShardingError(
        f"specs_for cannot build a model from this {type(config).__name__}: {cause}.\n"
        '  Pass the model itself, which may be built under torch.device("meta").'
    )


def bare_copy(model: nn.Module) -> nn.Module:
    """A copy on the meta device, without hooks, adapters or fused attention. Running it cannot change the model."""
    replaced: dict[int, Any] = {}
    for module in model.modules():
        for tensor in leaves_of(vars(module), torch.Tensor):  # parameters, buffers, and any state from an earlier call
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=META)
            replaced[id(tensor)] = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
        for name, table in vars(module).items():
            if name.endswith("_hooks") and isinstance(table, dict):
                replaced[id(table)] = type(table)()
    bare = copy.deepcopy(model, replaced)
    for module in list(bare.modules()):
        vars(module).pop("forward", None)
        if is_transformers_model(module):
            module.config._attn_implementation = "eager"
        for name, child in list(module.named_children()):
            setattr(module, name, _unwrapped(child))
    return bare.eval()


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = [child for name, child in module.named_children() if name in WRAPPED]
    return _unwrapped(inner[0]) if inner else module


def trace(model: nn.Module, opaque: list[nn.Module]) -> tuple[Dataflow, str | None]:
    """The graph of a `bare_copy`, and why its first run stopped early, if it did. `opaque` modules are passed over."""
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
