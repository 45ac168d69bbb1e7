"""Ready spec sets for `shard_module`, computed from a Hugging Face model's configuration.

`tensor` is the mesh axis of Megatron's layout: whole heads, the MLP's width and the vocabulary are split
over it. `fully_sharded` is the axis over which every parameter is split besides, to save memory.
`experts` is the axis over which a mixture's experts are dealt out; it may be one of the other two.

Each pattern matches in the base model, so one set serves all its heads. The last patterns take the
word embedding and whatever head there is, tied or not, and split their rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from shardlang.core.errors import ShardingError
from shardlang.core.spec import Spec

Axis: TypeAlias = int | str | tuple[int | str, ...] | None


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
    dealt, width, rest = _split(experts), _split(_besides(tensor, experts)), _split(_besides(fully_sharded, experts))
    both_halves = "R" if width == "R" else f"(2*{width})"
    own = {"*.experts.gate_up_proj": f"{dealt} {both_halves} {rest}", "*.experts.down_proj": f"{dealt} {rest} {width}"}
    return _normalized(own) | specs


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
    **dict.fromkeys(["mixtral", "qwen2_moe", "qwen3_moe"], mixtral),
}


def specs_for(config: Any, tensor: Axis = None, fully_sharded: Axis = None, experts: Axis = None) -> dict[str, str]:
    """The spec set of `config`'s family. An axis is a number, a name or a tuple of them; with none, all is replicated.

    `experts` and `fully_sharded` also serve a mixture of experts of any other family.
    """
    config = getattr(config, "config", config)
    kind = getattr(config, "model_type", None)
    if not isinstance(kind, str):
        raise TypeError(f"specs_for takes a transformers model or its configuration, not {type(config).__name__}")
    if FAMILIES.get(kind) is mixtral:
        return mixtral(config, tensor, fully_sharded, experts)
    if experts is not None and not has_experts(config):
        raise ShardingError(f'experts={experts!r} names an axis for experts, and this "{kind}" model has none: drop it')
    if experts is not None and tensor is None:
        own = f"{_split(experts)} {_split(_besides(fully_sharded, experts))}..."
        return _normalized({"*.experts.*_proj*": own, "*.weight": f"{_split(fully_sharded)}..."})
    if kind not in FAMILIES:
        raise ShardingError(
            f'there is no ready spec set for "{kind}" models, only for {", ".join(FAMILIES)}.\n'
            "  If its layers are named like one of those, call recipes.gpt2, llama, mixtral or bert; "
            "else try auto_shard."
        )
    return FAMILIES[kind](config, tensor, fully_sharded)


def has_experts(config: Any) -> bool:
    """Whether `config`, or the text model within it, is that of a mixture of experts."""
    text = getattr(config, "text_config", None) or config
    names = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return any(getattr(text, name, None) for name in names)


def _names(axis: Axis) -> list[str]:
    given = () if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if any(isinstance(name, bool) or not isinstance(name, int | str) for name in given):
        raise TypeError(f'a mesh axis is a number or a name, such as 1 or "tp", not {axis!r}')
    return list(map(str, given))


def _besides(axis: Axis, taken: Axis) -> Axis:
    return tuple(name for name in _names(axis) if name not in _names(taken))


def _split(*axes: Axis) -> str:
    used = [name for axis in axes for name in _names(axis)]
    return f"S{{{','.join(used)}}}" if used else "R"


def _llama_layers(config: Any, tensor: Axis, fully_sharded: Axis, biased: bool, has_mlp: bool) -> dict[str, str]:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    heads, rest = _split(tensor), _split(fully_sharded)
    query, key = f"({heads}*{config.num_attention_heads // groups * size})", f"({heads}*{size})"
    specs = _layer("q_proj", f"{query} {rest}", query if biased else None)
    specs |= _layer("[kv]_proj", f"{key} {rest}", key if biased else None)
    for name in ("gate_proj", "up_proj") if has_mlp else ():
        specs |= _layer(name, f"{heads} {rest}", heads if getattr(config, "mlp_bias", False) else None)
    return specs | {"*o_proj.weight": f"{rest} {query}"} | ({"*down_proj.weight": f"{rest} {heads}"} if has_mlp else {})


def _layer(name: str, weight: str, bias: str | None) -> dict[str, str]:
    return {f"*{name}.weight": weight} | ({f"*{name}.bias": bias} if bias else {})


def _finished(specs: dict[str, str], others: list[str], tensor: Axis, fully_sharded: Axis) -> dict[str, str]:
    """`specs`, then the `others` that tensor parallelism leaves alone, then the vocabulary and heads."""
    if set(_names(tensor)) & set(_names(fully_sharded)):
        raise ShardingError(f"tensor and fully_sharded are both mesh axis {tensor!r}: give each its own, or drop one")
    rest = f"{_split(fully_sharded)}..."
    specs = specs if tensor is not None else {}
    specs |= dict.fromkeys(others, rest) | {"*.weight": f"{_split(tensor, fully_sharded)}..."}
    return _normalized(specs)


def _normalized(specs: dict[str, str]) -> dict[str, str]:
    return {pattern: str(Spec.parse(spec)) for pattern, spec in specs.items()}
