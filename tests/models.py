"""Tiny, unedited transformers models and batches for them, with sizes that split unevenly.

model = models.build("gpt2")
loss = model(**models.batch("gpt2")).loss
"""

import tokenizers
import torch
import transformers
from placement import default_device

VOCABULARY, CLASSES = 37, 5

_TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LAYERS = {"hidden_size": 12, "num_attention_heads": 3, "num_hidden_layers": 2}
_ENCODER = _LAYERS | {"intermediate_size": 20}
_DECODER = _TEXT | _ENCODER | {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 3}
_SMOLLM = {"hidden_size": 36, "num_attention_heads": 9, "tie_word_embeddings": True}

# Each name gives a model type, a task and a configuration.
MODELS = {
    "gpt2": ("gpt2", "CausalLM", _TEXT | _LAYERS | {"n_positions": 64}),
    "llama": ("llama", "CausalLM", _DECODER),
    "smollm": ("llama", "CausalLM", _DECODER | _SMOLLM),
    "bert": ("bert", "MaskedLM", _TEXT | _ENCODER | {"max_position_embeddings": 64}),
    "t5": (
        "t5",
        "Seq2SeqLM",
        _TEXT | _LAYERS | {"d_kv": 4, "d_ff": 20, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
    "vit": ("vit", "ImageClassification", _ENCODER | {"image_size": 12, "patch_size": 4, "num_labels": CLASSES}),
    "resnet": (
        "resnet",
        "ImageClassification",
        {"embedding_size": 5, "hidden_sizes": [12, 20], "depths": [1, 1], "num_labels": CLASSES},
    ),
    "mistral": ("mistral", "CausalLM", _DECODER | {"sliding_window": 4}),
    "qwen2": ("qwen2", "CausalLM", _DECODER),
    "mixtral": ("mixtral", "CausalLM", _DECODER | {"num_local_experts": 3}),
    "gpt_neox": ("gpt_neox", "CausalLM", _TEXT | _ENCODER | {"hidden_size": 24}),
    "opt": ("opt", "CausalLM", _TEXT | _LAYERS | {"ffn_dim": 20, "word_embed_proj_dim": 12}),
    "distilbert": ("distilbert", "MaskedLM", _TEXT | _LAYERS | {"hidden_dim": 20}),
}


def config(name, dropout=0.0, **changes):
    kind, _, sizes = MODELS[name]
    made = transformers.AutoConfig.for_model(kind, **sizes | changes)
    for key, value in made.to_dict().items():
        if ("dropout" in key or "pdrop" in key) and isinstance(value, float):
            setattr(made, key, dropout)
    return made


def build(name, dropout=0.0, **changes):
    """The model in training mode, with the same weights at every call. `changes` go to its configuration."""
    with torch.random.fork_rng(devices=[]), default_device("cpu"):
        torch.manual_seed(0)
        model = getattr(transformers, f"AutoModelFor{MODELS[name][1]}").from_config(config(name, dropout, **changes))
        with torch.no_grad():  # biases start at 0 and gains at 1, which would hide a fault in either
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.train().to(torch.get_default_device())


def batch(name, rows=5, length=7, padded=True, seed=0):
    """Keyword arguments that make the model return a loss. With `padded`, the rows have unequal lengths."""
    with default_device("cpu"):
        made = _batch(name, rows, length, padded, seed)
    return {key: x.to(torch.get_default_device()) for key, x in made.items()}


def _batch(name, rows, length, padded, seed):
    generator = torch.Generator().manual_seed(seed)
    if MODELS[name][1] == "ImageClassification":
        images = torch.randn(rows, 3, 12, 12, generator=generator)
        return {"pixel_values": images, "labels": torch.randint(CLASSES, (rows,), generator=generator)}
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    if not padded:
        return {"input_ids": ids, "labels": ids.clone()}
    mask = torch.arange(length) < (length - torch.arange(rows) * 2 % (length - 1)).unsqueeze(1)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def save_tiny_gpt2(folder):
    """With a tokenizer of one token a byte, so that nothing is downloaded."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=257, n_layer=1, n_embd=24, n_head=3, bos_token_id=256, eos_token_id=256)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    transformers.GPT2Tokenizer({token: i for i, token in enumerate(alphabet)}, []).save_pretrained(folder)
    return folder
