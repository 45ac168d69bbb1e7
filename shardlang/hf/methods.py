"""Makes the methods of transformers and PEFT that save or make tensors work on a sharded model.

`shard_module` calls `adapt`. The classes are patched, and not the instances, because PEFT makes new ones around the
model, and because a method kept on an instance would keep the model alive. Other models get the original methods.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import GenerationMixin, PreTrainedModel, cache_utils

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.hf.caches import with_split_buffers, without_early_buffers
from shardlang.hf.layouts import keeping_layouts
from shardlang.hf.set_order import sort_sets
from shardlang.nn.modules import named_tensors
from shardlang.tensor.padding import is_padded
from shardlang.tensor.sharded import ShardedTensor

Method = Callable[..., Any]


def adapt(model: nn.Module) -> None:
    _install()
    sort_sets(model)


@functools.cache
def _install() -> None:
    _wrap(PreTrainedModel, _saving, "save_pretrained")
    _wrap(PreTrainedModel, _keeping_layouts, "load_adapter", "resize_token_embeddings")
    _wrap(PreTrainedModel, _checking_vocabulary, "resize_token_embeddings")
    for kind in ("StaticLayer", "LinearAttentionLayer"):
        _wrap(getattr(cache_utils, kind, None), with_split_buffers, "lazy_initialization")
    _wrap(GenerationMixin, without_early_buffers, "_get_static_cache_init_shape")
    _notice_peft()
    register_module_module_registration_hook(_torch.outside_the_package(_notice_peft))  # so that Dynamo can trace it


def _notice_peft(*_: Any) -> None:
    """PEFT may be imported later. It registers the model in a module of its own before it changes anything."""
    if not torch.compiler.is_dynamo_compiling() and hasattr(sys.modules.get("peft"), "PeftModel"):
        _install_in_peft()


@functools.cache
def _install_in_peft() -> None:
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    _wrap(PeftModel, _saving, "save_pretrained")
    _wrap(PeftModel, _keeping_layouts, "add_adapter", "load_adapter")
    _wrap(BaseTuner, _keeping_layouts, "inject_adapter", "merge_and_unload", "merge_adapter", "unmerge_adapter")


def _wrap(owner: type | None, wrapper: Callable[[Method], Method], *names: str) -> None:
    """What this release of the library lacks is passed over."""
    for name in names:
        if original := getattr(owner, name, None):
            setattr(owner, name, functools.wraps(original)(wrapper(original)))


def _keeping_layouts(original: Method) -> Method:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with keeping_layouts(self):
            return original(self, *args, **kwargs)

    return method


def _checking_vocabulary(original: Method) -> Method:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        sharded = [x for _, x in named_tensors(self) if isinstance(x, ShardedTensor)]
        if len({x.mesh for x in sharded}) > 1:
            raise ShardingError("this model lies on several meshes: resize its embeddings before making the pipeline")
        if sharded and any(map(is_padded, self.get_input_embeddings().parameters())):
            raise ShardingError("the embeddings are padded, and the padding would become tokens: resize, and then pad")
        return original(self, *args, **kwargs)

    return method


def _saving(original: Method) -> Method:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(x, ShardedTensor) for _, x in named_tensors(self)):
            return original(self, *args, **kwargs)
        from shardlang.hf.own_save import save_as_method  # it needs the checkpoint formats, which are slow to import

        call = inspect.signature(original).bind(self, *args, **kwargs)
        options = {key: value for key, value in call.arguments.items() if key != "self"}
        options |= options.pop("kwargs", {})
        return save_as_method(self, functools.partial(original, self), options.pop("save_directory"), options)

    return method
