"""transformers: load a model straight into shards, and save one that plain transformers loads."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if importlib.util.find_spec("transformers") is None:
    raise ImportError('shardlang.hf needs transformers: pip install "shardlang[models]"')

__all__ = ["Seq2SeqTrainer", "Trainer", "from_pretrained", "save_pretrained"]

# Each is loaded on first use, with the parts of transformers that it needs.
_LAZY = {
    "from_pretrained": "loading",
    "save_pretrained": "saving",
    "Trainer": "trainer",
    "Seq2SeqTrainer": "trainer",
}
if TYPE_CHECKING:
    from shardlang.hf.loading import from_pretrained
    from shardlang.hf.saving import save_pretrained
    from shardlang.hf.trainer import Seq2SeqTrainer, Trainer
else:

    def __getattr__(name: str) -> object:
        if _LAZY.get(name) == "trainer" and importlib.util.find_spec("accelerate") is None:
            raise ImportError(f'shardlang.hf.{name} needs accelerate: pip install "shardlang[trainer]"')
        if name in _LAZY:
            return getattr(importlib.import_module(f"shardlang.hf.{_LAZY[name]}"), name)
        raise AttributeError(f"module 'shardlang.hf' has no attribute {name!r}")
