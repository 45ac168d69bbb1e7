"""Unedited transformers models at their real widths, and the ways that people split them."""

import contextlib
import math
import warnings
from typing import NamedTuple

import torch
import transformers

import shardlang as sl

_LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 1 << 17}
_ENCODER = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
# The CPU's fused attention takes no dropout, so only the other dropouts are on.
_DROPOUT = {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.1}
MODELS = {
    "Llama-3 8B": ("llama", "CausalLM", _LLAMA | {"intermediate_size": 14336}),
    "Llama-3 70B": (
        "llama",
        "CausalLM",
        _LLAMA | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
    ),
    "GPT-2 XL": ("gpt2", "CausalLM", {"hidden_size": 1600, "num_attention_heads": 25, "attn_pdrop": 0.0}),
    "BERT-large": ("bert", "MaskedLM", _ENCODER | _DROPOUT),
    "ViT-L": ("vit", "ImageClassification", _ENCODER | _DROPOUT | {"num_labels": 1000}),
}
LAYOUTS = {
    "data parallel": {"replicas": 8},
    "fully sharded": {"shards": 64},
    "replicated across hosts, sharded inside": {"replicas": 64, "shards": 8},
    "tensor parallel": {"tensor": 8},
    "tensor and sequence parallel": {"tensor": 8, "sequence": True},
    "data and tensor parallel": {"replicas": 4, "tensor": 4},
    "fully sharded and tensor parallel": {"shards": 8, "tensor": 8},
    "all of them": {"replicas": 4, "shards": 16, "tensor": 8, "sequence": True},
}
MAX_LENGTH = {"GPT-2 XL": 1024, "BERT-large": 512}
PATCHES = 197  # a ViT's tokens an image


class Case(NamedTuple):
    """The mesh is replicas x shards x tensor. Each of its data-parallel ranks has `rows` x `length` tokens."""

    model: str
    replicas: int = 1
    shards: int = 1
    tensor: int = 1
    sequence: bool = False  # whether the tensor axis also splits the sequence between blocks
    rows: int = 1
    length: int = 4096
    autocast: bool = False  # over float32 parameters; otherwise they are bfloat16
    checkpoint: bool = False
    layers: int = 2

    def __str__(self):
        flags = [name for name in ("sequence", "autocast", "checkpoint") if getattr(self, name)]
        sizes = f"{self.replicas}x{self.shards}x{self.tensor} ranks, {self.rows}x{self.length} tokens"
        return ", ".join([self.model, sizes, *flags])

    @property
    def axes(self):
        sizes = {"replicas": self.replicas, "shards": self.shards, "tensor": self.tensor}
        return {name: size for name, size in sizes.items() if size > 1}

    @property
    def mesh(self):
        return sl.Mesh(tuple(self.axes.values()), tuple(self.axes))

    @property
    def tokens(self):
        return self.rows * self.length

    def precision(self):
        return torch.autocast("cpu", torch.bfloat16) if self.autocast else contextlib.nullcontext()

    def build(self):
        """The model, on the meta device."""
        kind, task, sizes = MODELS[self.model]
        config = transformers.AutoConfig.for_model(kind, **sizes, num_hidden_layers=self.layers, use_cache=False)
        with torch.device("meta"):
            model = getattr(transformers, f"AutoModelFor{task}").from_config(
                config, dtype=torch.float32 if self.autocast else torch.bfloat16
            )
        if self.checkpoint:
            with warnings.catch_warnings(
                action="ignore", category=FutureWarning
            ):  # its new name is not in all versions
                model.gradient_checkpointing_enable({"use_reentrant": False})
        return model.train()

    def specs(self, config):
        tensor, shards = (name if name in self.axes else None for name in ("tensor", "shards"))
        if config.model_type != "vit":
            return sl.recipes.specs_for(config, tensor, shards)
        rest = "S{shards}" if shards else "R"
        blocks = {
            "*[qkv]_proj.weight": f"(S{{tensor}}*64) {rest}",
            "*[qkv]_proj.bias": "(S{tensor}*64)",
            "*o_proj.weight": f"{rest} (S{{tensor}}*64)",
            "*fc1.weight": f"S{{tensor}} {rest}",
            "*fc1.bias": "S{tensor}",
            "*fc2.weight": f"{rest} S{{tensor}}",
        }
        return (blocks if tensor else {}) | {"*": f"{rest}..."}

    def batch(self, rows=None):
        """The shape, dtype and spec of each input; by default, for the whole job."""
        rows = rows or self.rows * self.replicas * self.shards
        data = [name for name in self.axes if name != "tensor"]
        split = f"S{{{','.join(data)}}}" if data else "R"
        if self.model == "ViT-L":
            pixels = (rows, 3, 224, 224), torch.float32 if self.autocast else torch.bfloat16, f"{split}..."
            return {"pixel_values": pixels, "labels": ((rows,), torch.int64, split)}
        ids = (rows, self.length), torch.int64, split + (" S{tensor}" if self.sequence else " R")
        return {"input_ids": ids, "labels": ids}


def with_tokens(model, tokens, **options):
    """A case of about that many tokens a rank, in rows as long as the model takes."""
    length = PATCHES if model == "ViT-L" else min(tokens, MAX_LENGTH.get(model, tokens))
    return Case(model, rows=math.ceil(tokens / length), length=length, **options)


class Costs(NamedTuple):
    """Of the busiest rank, in one forward and backward pass."""

    received: float
    flops: float  # of matrix products, attention and convolutions
    largest: float  # the bytes of the largest activation
    peak: float  # with parameters and gradients, and no optimizer state

    def over(self, other):
        return Costs(*(own / theirs for own, theirs in zip(self, other, strict=True)))
