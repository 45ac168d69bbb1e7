"""Any architecture of transformers, built small from its default configuration, and a batch for it."""

import dataclasses
import inspect

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

LAYERS, HIDDEN, HEADS, KEY_HEADS, VOCABULARY = 2, 128, 16, 4, 131
ROWS, LENGTH = 2, 8
MOST_PARAMETERS = 6_000_000

OTHER_TASKS = {"t5": "Seq2SeqLM", "bert": "MaskedLM", "vit": "ImageClassification"}
ARCHITECTURES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *OTHER_TASKS})

# Each value goes to whichever of these fields a configuration has.
_VALUES = [
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers"),
    (LAYERS, "num_encoder_layers num_blocks depth"),
    (HIDDEN, "hidden_size n_embd d_model embed_dim emb_dim embedding_dim embedding_size word_embed_proj_dim"),
    (HIDDEN, "input_embedding_size output_embedding_size attention_hidden_size lru_width out_hidden_size"),
    (HEADS, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    (HEADS, "num_decoder_attention_heads num_encoder_attention_heads attention_heads"),
    (KEY_HEADS, "num_key_value_heads num_kv_heads kv_n_heads num_global_key_value_heads"),
    (HIDDEN // HEADS, "head_dim d_kv d_head dim_head kv_channels attention_head_size global_head_dim"),
    (HIDDEN // HEADS, "v_head_dim qk_nope_head_dim qk_rope_head_dim index_head_dim"),
    (4, "rotary_dim index_num_heads index_n_heads index_topk"),
    (152, "intermediate_size n_inner d_ff ffn_dim decoder_ffn_dim encoder_ffn_dim dff d_inner dim_ff ffn_hidden_size"),
    (152, "feed_forward_size intermediate_size_mlp dense_intermediate_size"),
    (40, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (40, "moe_shared_expert_intermediate_size"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts zero_expert_num"),
    (1, "n_group topk_group first_k_dense_replace"),
    (16, "q_lora_rank kv_lora_rank o_lora_rank hidden_size_per_layer_input"),
    (VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size"),
    (64, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    (0, "pad_token_id decoder_start_token_id num_kv_shared_layers"),
    (1, "bos_token_id"),
    (2, "eos_token_id"),
    (16, "mamba_n_heads mamba_num_heads n_mamba_heads mamba_d_head mamba_head_dim"),
    (4, "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size n_groups time_step_rank mamba_dt_rank"),
    (4, "linear_num_key_heads linear_num_heads"),
    (8, "linear_num_value_heads linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (16, "image_size"),
    (4, "patch_size"),
    (True, "is_decoder"),
    (152, "first_dense_intermediate_size mlp_only_intermediate_size"),
    (40, "shared_experts_intermediate_size"),
    (1, "n_shared_experts num_dense_layers indexer_kv_heads attn_layer_offset num_global_layers"),
    (2, "attn_layer_period indexer_n_heads indexer_compress_ratio"),
    (8, "indexer_head_dim indexer_budget swa_head_dim hc_lowrank laurel_rank router_hidden_size adapter_rank"),
    (HEADS, "swa_num_attention_heads"),
    (KEY_HEADS, "swa_num_key_value_heads"),
    (VOCABULARY, "unpadded_vocab_size encoder_hash_byte_group_vocab pronunciation_vocab_size shape_vocab_size"),
    (HIDDEN, "hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size ple_embed_dim"),
    (16, "rel_extent pronunciation_embed_dim shape_embed_dim downsample_hidden_size nemo_conv_channels"),
    (HIDDEN, "ext_pw_out_channel depthwise_separable_out_channel"),
]
SIZES = {field: value for value, fields in _VALUES for field in fields.split()}

# What an architecture needs besides, where its sizes must agree in some way of its own.
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_HYBRID = ["linear_attention", "full_attention"]
_SLIDING = (
    {"swa_head_dim": 16}
    | {f"swa_{name}": 8 for name in ("num_attention_heads", "num_key_value_heads", "qk_nope_head_dim", "v_head_dim")}
    | {"swa_q_lora_rank": 16, "swa_kv_lora_rank": 16}
)
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "bert": {"is_decoder": False},
    "blt": {"patch_in_forward": False, "patch_size": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 1, 1]}}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dots3_note": {"text_config": _SLIDING},
    "dots3_note_text": _SLIDING,
    "falcon_h1": {"mamba_d_ssm": 256},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "loop_gate_rank": 8,
        "n_layers_per_attn_res_block": 1,
    },
    "kolibri1_1": {"kv_source_layers": [0, 1], "index_layers": [1], "mlp_only_layers": [0], "head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 16},
    "nemotron_h": {"layers_block_type": [*_HYBRID, "moe", "mlp"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_shape": [2, 4],
        "axial_pos_embds_dim": [64, 64],
        "hash_seed": 0,
    },
    "t5": {"is_decoder": False, "decoder_start_token_id": 0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "layers_block_type": ["hybrid", "hybrid"],
        "n_mamba_heads": 4,
        "attention_hidden_size": 256,
        "attention_head_dim": 16,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def config(kind, **changes):
    return _shrunk(transformers.CONFIG_MAPPING[kind](), SPECIAL.get(kind, {}) | changes)


def _shrunk(default, changes):
    values = {}
    layers = getattr(default, "num_hidden_layers", None)
    for name in (field.name for field in dataclasses.fields(default)):
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            values[name] = _shrunk(value, changes.get(name, {}))
        elif name in SIZES and (value is not None or not name.endswith("_rank")):
            values[name] = SIZES[name]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            values[name] = 0.0
        elif isinstance(value, list | tuple) and len(value) == layers > LAYERS:  # keep layers of different kinds
            values[name] = [value[0], next((kind for kind in reversed(value) if kind != value[0]), value[0])]
    if "num_key_value_heads" in values and "kv_lora_rank" in values:
        values["num_key_value_heads"] = HEADS
    nested = {name for name, value in values.items() if isinstance(value, transformers.PreTrainedConfig)}
    return type(default)(**values | {name: value for name, value in changes.items() if name not in nested})


def build(kind, **changes):
    """In training mode, without dropout, and with no parameter at its constant start."""
    auto, settings = getattr(transformers, f"AutoModelFor{OTHER_TASKS.get(kind, 'CausalLM')}"), config(kind, **changes)
    with torch.device("meta"):
        count = auto.from_config(settings).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(settings).float()
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.03)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model.train()


def batch(model):
    generator = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(ROWS, 3, 16, 16, generator=generator), "labels": torch.arange(ROWS) % 2}
    ids = torch.randint(3, VOCABULARY - 8, (ROWS, LENGTH), generator=generator)
    if model.config.model_type == "git":  # its loss assumes an image
        return {
            "input_ids": ids,
            "labels": ids.clone(),
            "pixel_values": torch.randn(ROWS, 3, 16, 16, generator=generator),
        }
    return {"input_ids": ids, "labels": ids.clone()}


def loss_of(model, batch):
    options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    return model(**batch, **options).loss
