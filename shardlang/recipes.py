"""Ready spec sets for `shard_module`, computed from a Hugging Face model's configuration.

`tensor` is the mesh axis of Megatron's layout: whole heads, the MLP's width and the vocabulary are split
over it. `fully_sharded` is the axis over which every parameter is split besides, to save memory.

Each pattern matches in the base model, so one set serves all its heads. The last patterns take the
word embedding and whatever head there is, tied or not, and split their rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from shardlang.core.errors import ShardingError
from shardlang.core.spec import Spec

Axis: TypeAlias = int | str | None


def gpt2(config: Any, tensor: Axis = None, fully_sharded: Axis = None) -> dict[str, str]:
    """GPT-2. Its weights are (in, out), and q, k and v are one of them."""
    size = config.hidden_size // config.num_attention_heads
    heads, rest = _split(tensor), _split(fully_sharded)
    specs: dict[str, str] = {}
    fused = {"attn.c_attn": 3} | ({"crossattention.c_attn": 2, "q_attn": 1} if config.add_cross_attention else {})
    for name, count in fused.items():
        specs |= _layer(name, f"{rest} ({count}*{heads}*{size})", f"({count}*{heads}*{size})")
    specs |= _layer("mlp.c_fc", f"{rest} {heads}", heads)
    specs |= {"*mlp.c_proj.weight": f"{heads} {rest}", "*c_proj.weight": f"({heads}*{size}) {rest}"}
    return _finished(specs, ["*ln_*", "*wpe.weight", "*.bias"], tensor, fully_sharded)


def llama(config: Any, tensor: Axis = None, fully_sharded: Axis = None) -> dict[str, str]:
    """Llama, and the models with its layer names. Query heads stay with their group's keys and values."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    heads, rest = _split(tensor), _split(fully_sharded)
    query, key = f"({heads}*{config.num_attention_heads // groups * size})", f"({heads}*{size})"
    biased = bool(getattr(config, "attention_bias", False)) or config.model_type == "qwen2"
    specs = _layer("q_proj", f"{query} {rest}", query if biased else None)
    specs |= _layer("[kv]_proj", f"{key} {rest}", key if biased else None)
    for name in ("gate_proj", "up_proj"):
        specs |= _layer(name, f"{heads} {rest}", heads if getattr(config, "mlp_bias", False) else None)
    specs |= {"*o_proj.weight": f"{rest} {query}", "*down_proj.weight": f"{rest} {heads}"}
    return _finished(specs, ["*norm.weight", "*.bias"] if biased else ["*norm.weight"], tensor, fully_sharded)


def bert(config: Any, tensor: Axis = None, fully_sharded: Axis = None) -> dict[str, str]:
    """BERT, and the models with its layer names."""
    width, rest = _split(tensor), _split(fully_sharded)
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
}


def specs_for(config: Any, tensor: Axis = None, fully_sharded: Axis = None) -> dict[str, str]:
    """The spec set of `config`'s family. An axis is a number or a name; with neither, all is replicated."""
    kind = getattr(config, "model_type", None)
    if not isinstance(kind, str):
        raise TypeError(f"specs_for takes a configuration, such as model.config, not {type(config).__name__}")
    if kind not in FAMILIES:
        raise ShardingError(
            f'there is no ready spec set for "{kind}" models, only for {", ".join(FAMILIES)}.\n'
            "  If its layers are named like one of those, call recipes.gpt2, llama or bert; else try auto_shard."
        )
    return FAMILIES[kind](config, tensor, fully_sharded)


def _split(*axes: Axis) -> str:
    for axis in axes:
        if isinstance(axis, bool) or not isinstance(axis, int | str | None):
            raise TypeError(f'a mesh axis is a number or a name, such as 1 or "tp", not {axis!r}')
    used = [str(axis) for axis in axes if axis is not None]
    return f"S{{{','.join(used)}}}" if used else "R"


def _layer(name: str, weight: str, bias: str | None) -> dict[str, str]:
    return {f"*{name}.weight": weight} | ({f"*{name}.bias": bias} if bias else {})


def _finished(specs: dict[str, str], others: list[str], tensor: Axis, fully_sharded: Axis) -> dict[str, str]:
    """`specs`, then the `others` that tensor parallelism leaves alone, then the vocabulary and heads."""
    if tensor is not None and tensor == fully_sharded:
        raise ShardingError(f"tensor and fully_sharded are both mesh axis {tensor!r}: give each its own, or drop one")
    rest = f"{_split(fully_sharded)}..."
    specs = specs if tensor is not None else {}
    specs |= dict.fromkeys(others, rest) | {"*.weight": f"{_split(tensor, fully_sharded)}..."}
    return {pattern: str(Spec.parse(spec)) for pattern, spec in specs.items()}
