"""A PEFT adapter that `from_pretrained` was given in the place of its base model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from shardlang.nn.adapters import unwrapped_name

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


@attrs.frozen
class StoredAdapter:
    path: str
    name: str
    hub_options: Mapping[str, Any]
    shapes: Mapping[str, tuple[int, ...]]  # of its tensors. One that replaces a base model's weight has that name.

    @staticmethod
    def open(path: str, name: str, options: Mapping[str, Any]) -> StoredAdapter:
        from peft import load_peft_weights

        hub_options = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
        tensors = load_peft_weights(path, device="cpu", **hub_options)
        shapes = {unwrapped_name(key).removeprefix("base_model.model."): tuple(x.shape) for key, x in tensors.items()}
        return StoredAdapter(path, name, hub_options, shapes)

    def added_to(self, model: Any, is_trainable: bool) -> Any:
        """The `PeftModel`. If tokens were added for its training, PEFT has saved the larger embedding with it."""
        from peft import PeftModel

        for name, weight in list(model.named_parameters()):
            shape = self.shapes.get(name, weight.shape)
            if shape != weight.shape and weight is model.get_input_embeddings().weight:
                model.resize_token_embeddings(shape[0], mean_resizing=False)
        return PeftModel.from_pretrained(
            model, self.path, self.name, is_trainable, torch_device="cpu", **self.hub_options
        )
