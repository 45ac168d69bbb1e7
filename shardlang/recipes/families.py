"""Spec sets for four kinds of layer names, written out from a configuration's numbers. They need no transformers.

Programs change single entries of these sets, as in `specs | {"*mlp.c_fc.weight": "S1R"}`, so their patterns must stay
as they are, and `specs_for` gives them for a configuration in `FAMILIES`. No other model needs an entry there.

Each pattern matches in the base model, so one set serves all its heads. The last patterns take the
word embedding and whatever head there is, tied or not, and split their rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardlang.recipes.axes import Axis, besides, check_distinct, normalized, split


def gpt2(config: Any, tensor: Axis = None, fully_sharded: Axis = None) -> dict[str, str]:
    """GPT-2. Its weights are (in, out), and q, k and v are one of them."""
    size = config.hidden_size // config.num_attention_heads
    heads, rest = split(tensor), split(fully_sharded)
    specs: dict[str, str] = {}
    fused = {"attn.c_attn": 3} | ({"crossattention.c_attn": 2, "q_attn": 1} if config.add_cross_attention else {})
    for name, count in fused.items():
        specs |= _layer(name, f"{rest} ({count}*{heads}*{size})", f"({count}*{heads}*{size})")
    specs |= _layer("mlp.c_fc", f"{rest} {heads}", heads)
    specs |= {"*mlp.c_proj.weight": f"{heads} {rest}", "*c_proj.weight": f"({heads}*{size}) {rest}"}
    return _finished(specs, ["*ln_*", "*wpe.weight", "*.bias"], tensor, fully_sharded)


def llama(config: Any, tensor: Axis = None, fully_sharded: Axis = None) -> dict[str, str]:
    """Llama, and the models with its layer names. Query heads stay with their group's keys and values."""
    biased = bool(getattr(config, "attention_bias", False)) or config.model_type == "qwen2"
    specs = _llama_layers(config, tensor, fully_sharded, biased, has_mlp=True)
    return _finished(specs, ["*norm.weight", "*.bias"] if biased else ["*norm.weight"], tensor, fully_sharded)


def mixtral(config: Any, tensor: Axis = None, fully_sharded: Axis = None, experts: Axis = None) -> dict[str, str]:
    """Mixtral and Qwen-MoE. The axes that do not deal out the experts split each one as they would a dense MLP."""
    dense, step = getattr(config, "mlp_only_layers", None) or (), getattr(config, "decoder_sparse_step", 1)
    sparse = [config.num_experts > 0 and i not in dense and not (i + 1) % step for i in range(config.num_hidden_layers)]
    has_mlp = not all(sparse) or hasattr(config, "shared_expert_intermediate_size")
    biased = bool(getattr(config, "attention_bias", False) or getattr(config, "qkv_bias", False))
    others = ["*norm.weight", *(["*gate.weight"] if any(sparse) else []), *(["*.bias"] if biased else [])]
    specs = _finished(_llama_layers(config, tensor, fully_sharded, biased, has_mlp), others, tensor, fully_sharded)
    if not any(sparse):
        return specs
    dealt, width, rest = split(experts), split(besides(tensor, experts)), split(besides(fully_sharded, experts))
    both_halves = "R" if width == "R" else f"(2*{width})"
    own = {"*.experts.gate_up_proj": f"{dealt} {both_halves} {rest}", "*.experts.down_proj": f"{dealt} {rest} {width}"}
    return normalized(own) | specs


def bert(config: Any, tensor: Axis = None, fully_sharded: Axis = None) -> dict[str, str]:
    """BERT, and the models with its layer names."""
    width, rest = split(tensor), split(fully_sharded)
    heads = f"({width}*{config.hidden_size // config.num_attention_heads})"
    specs: dict[str, str] = {}
    for name in ("query", "key", "value"):
        specs |= _layer(f"self.{name}", f"{heads} {rest}", heads)
    specs |= _layer("intermediate.dense", f"{width} {rest}", width)
    specs |= {"*attention.output.dense.weight": f"{rest} {heads}", "*output.dense.weight": f"{rest} {width}"}
    others = ["*dense.weight", "*[nN]orm.weight", "*position_embeddings.weight", "*token_type_embeddings.weight"]
    return _finished(specs, [*others, "*.bias"], tensor, fully_sharded)


FAMILIES: dict[str, Callable[..., dict[str, str]]] = {
    "gpt2": gpt2,
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "granite", "olmo2", "smollm3"], llama),
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert", "electra"], bert),
    **dict.fromkeys(["mixtral", "qwen2_moe", "qwen3_moe"], mixtral),
}


def _llama_layers(config: Any, tensor: Axis, fully_sharded: Axis, biased: bool, has_mlp: bool) -> dict[str, str]:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    heads, rest = split(tensor), split(fully_sharded)
    query, key = f"({heads}*{config.num_attention_heads // groups * size})", f"({heads}*{size})"
    keys = f"{key} {rest}"
    if groups == 1:  # every rank makes the one key head, or else a single rank would do all of attention
        query, key, keys = f"({heads}*{size})", "R", f"{rest} R"
    specs = _layer("q_proj", f"{query} {rest}", query if biased else None)
    specs |= _layer("[kv]_proj", keys, key if biased else None)
    for name in ("gate_proj", "up_proj") if has_mlp else ():
        specs |= _layer(name, f"{heads} {rest}", heads if getattr(config, "mlp_bias", False) else None)
    return specs | {"*o_proj.weight": f"{rest} {query}"} | ({"*down_proj.weight": f"{rest} {heads}"} if has_mlp else {})


def _layer(name: str, weight: str, bias: str | None) -> dict[str, str]:
    return {f"*{name}.weight": weight} | ({f"*{name}.bias": bias} if bias else {})


def _finished(specs: dict[str, str], others: list[str], tensor: Axis, fully_sharded: Axis) -> dict[str, str]:
    """`specs`, then the `others` that tensor parallelism leaves alone, then the vocabulary and heads."""
    check_distinct(tensor, fully_sharded)
    rest = f"{split(fully_sharded)}..."
    specs = specs if tensor is not None else {}
    specs |= dict.fromkeys(others, rest) | {"*.weight": f"{split(tensor, fully_sharded)}..."}
    return normalized(specs)
