"""`specs_for` on models that it has no table for: their values, their bytes, and the page that lists them all."""

import copy
import re

import architectures
import peft
import pytest
import small_models
import torch
import transformers
from architectures import DENSE, PAGE, UNBUILT, differing, split_rows, step
from conftest import LONG
from small_models import ARCHITECTURES, loss_of
from torch import nn

import shardlang as sl
from shardlang.recipes import specs_for

MESH = sl.Mesh((2, 3), ("dp", "tp"))
ROWS = {row.name: row for row in architectures.rows_of(PAGE.read_text("utf-8"))}
VERSION = re.search(r"transformers ([\w.]+),", PAGE.read_text("utf-8"))[1]


def on_meta(kind, task="CausalLM", **sizes):
    with torch.device("meta"):
        return getattr(transformers, f"AutoModelFor{task}").from_config(
            transformers.AutoConfig.for_model(kind, **sizes)
        )


def layouts(model, specs):
    return {name: p.sharding for name, p in sl.shard_module(copy.deepcopy(model), specs, MESH).named_parameters()}


def check_step(plain, specs, mesh=MESH):
    model, batch = sl.shard_module(copy.deepcopy(plain), specs, mesh), small_models.batch(plain)
    assert not differing(step(model, split_rows(batch, mesh)), step(plain, batch))
    return model


def test_the_page_is_the_generators_and_keeps_its_promises():
    assert PAGE.read_text("utf-8") == architectures.page(list(ROWS.values()), VERSION)
    assert transformers.__version__ != VERSION or list(ROWS) == ARCHITECTURES
    built = [row for row in ROWS.values() if row.kind != UNBUILT]
    assert sum(row.values == "right" for row in built) >= 0.9 * len(built)
    assert not [row for row in built if "WRONG" in (row.values, row.jit)]
    assert not [row for row in built if row.kind == DENSE and float(row.bytes) > 1.1]


@pytest.mark.parametrize("name", ARCHITECTURES if LONG else ["phi3", "gpt_bigcode", "deepseek_v3"])
def test_an_architecture_is_as_the_page_says(name):
    row = architectures.examine(name)
    assert "WRONG" not in (row.values, row.jit), row.note
    if transformers.__version__ == VERSION:
        assert row[:5] == ROWS[name][:5], row.note


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("phi3", {"hidden_size": 80, "num_attention_heads": 10, "num_key_value_heads": 2}),
        ("gpt_neox", {"hidden_size": 80, "num_attention_heads": 5}),
        ("starcoder2", {"hidden_size": 56, "num_attention_heads": 7, "num_key_value_heads": 1}),
        ("falcon", {"hidden_size": 56, "num_attention_heads": 7}),
        ("llama", {"hidden_size": 56, "num_attention_heads": 7, "num_key_value_heads": 1, "attention_bias": True}),
    ],
)
def test_any_count_of_heads(kind, sizes):
    plain = small_models.build(kind, num_hidden_layers=1, **sizes)
    check_step(plain, specs_for(plain.config, "tp", "dp"))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma", "bert", "mixtral"])
def test_the_graph_gives_the_layers_what_the_written_sets_give(kind):
    model = on_meta(kind, num_hidden_layers=2, **{"num_key_value_heads": 1} if kind == "gemma" else {})
    axes = {"tensor": "tp", "fully_sharded": "dp"} | ({"experts": "dp"} if kind == "mixtral" else {})
    found, written = (layouts(model, specs_for(given, **axes)) for given in (model, model.config))
    matrices = [name for name, p in model.named_parameters() if p.ndim > 1 and "cls" not in name]
    assert {name: found[name] for name in matrices} == {name: written[name] for name in matrices}


@pytest.mark.parametrize(
    ("kind", "sizes", "ranks"),
    [
        ("phi3", {"hidden_size": 5120, "num_attention_heads": 40, "num_key_value_heads": 10}, 8),
        ("phi3", {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 16}, 8),
        ("gpt_bigcode", {"hidden_size": 6144, "num_attention_heads": 48, "n_positions": 2048}, 8),
    ],
)
def test_fused_projections_with_few_key_heads_cost_little_at_real_size(kind, sizes, ranks):
    model, ids = on_meta(kind, num_hidden_layers=2, **sizes), torch.empty(1, 2048, dtype=torch.long, device="meta")
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    priced = sl.price(model, (), sl.Mesh(ranks), specs_for(model.config, 0), kwargs=batch)
    megatron = (4 * 2 + 2) * 2 * (2048 * sizes["hidden_size"] * 4) * (ranks - 1) / ranks
    assert megatron <= max(priced.graph.received) <= 1.05 * megatron


def test_a_large_model_gets_a_few_patterns_and_every_rank_an_equal_share():
    sizes = {"hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 8, "intermediate_size": 28672}
    model, mesh = on_meta("cohere", num_hidden_layers=80, **sizes), sl.Mesh((4, 8))
    specs = specs_for(model.config, tensor=1, fully_sharded=0)
    assert len(specs) <= 10
    total = model.num_parameters()
    held = sum(p.sharding.nbytes // 4 for p in sl.shard_module(model, specs, mesh).parameters())
    assert held <= 1.001 * total / 32


@pytest.mark.parametrize(
    ("kind", "tasks"),
    [
        ("bart", ["Seq2SeqLM", "CausalLM", "SequenceClassification"]),
        ("gpt_neox", ["CausalLM", "TokenClassification"]),
        ("gemma3", ["ImageTextToText", "SequenceClassification"]),
    ],
)
def test_a_configurations_specs_serve_each_of_its_classes(kind, tasks):
    config = small_models.config(kind)
    specs = specs_for(config, "tp", "dp") | {"*norm*": "S{dp}..."}
    for auto in [transformers.AutoModel, *(getattr(transformers, f"AutoModelFor{task}") for task in tasks)]:
        with torch.device("meta"):
            found = layouts(auto.from_config(copy.deepcopy(config)), specs)
        assert all(0 in layout.split_axes for layout in found.values())
        assert all(1 in x.split_axes for name, x in found.items() if ".layers." in f".{name}" and x.ndim == 2)


def test_another_models_specs_are_refused():
    with pytest.raises(sl.ShardingError, match="matches no parameter"):
        sl.shard_module(small_models.build("gpt2"), specs_for(small_models.config("opt"), "tp"), MESH)


def test_a_model_without_norm_weights_still_has_its_storage_axis_recognised():
    model = on_meta("olmo", num_hidden_layers=1)
    role = next(sl.shard_module(model, specs_for(model, "tp", "dp"), MESH).parameters())._local.meta.traits.role
    assert (role.storage, role.tensor) == ({0}, {1})


@pytest.mark.parametrize(("kind", "given"), [("phi3", "config"), ("gpt2", "model")])
def test_adapters_follow_their_base_layers(kind, given):
    targets = {"phi3": ["qkv_proj", "o_proj", "embed_tokens"], "gpt2": ["c_attn", "c_proj", "wte"]}[kind]
    lora = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, fan_in_fan_out=kind == "gpt2")
    plain = peft.get_peft_model(small_models.build(kind, num_hidden_layers=1, tie_word_embeddings=False), lora)
    model = check_step(plain, specs_for(plain.config if given == "config" else plain, "tp", "dp"))

    def cuts(layer, part):
        return next(p for name, p in model.named_parameters() if f".{layer}.{part}" in name).sharding.cuts

    for layer in targets:
        is_transposed = kind == "gpt2" or layer == "embed_tokens"
        outputs, inputs = cuts(layer, "base_layer.weight")[:: -1 if is_transposed else 1]
        a, b = (cuts(layer, f"lora_{'embedding_' * (layer == targets[2])}{half}") for half in "AB")
        assert (a[1], b[0]) == (inputs, outputs)
        assert any(1 in factor.axes for factor in inputs + outputs)


def test_the_model_and_its_configuration_are_left_as_they_were():
    model, seen = small_models.build("recurrent_gemma"), []
    batch = small_models.batch(model)
    before = loss_of(model, batch), model.config.to_dict(), torch.get_rng_state()
    model.model.layers[0].register_forward_hook(lambda *_: seen.append(1))
    assert specs_for(model, 0) == specs_for(model.config, 0)
    assert not seen and model.training and model.config.to_dict() == before[1]
    assert torch.equal(torch.get_rng_state(), before[2]) and loss_of(model, batch) == before[0]


def test_a_sharded_model_with_a_compute_dtype_gets_the_plain_ones_specs():
    model = small_models.build("phi3", num_hidden_layers=1)
    specs = specs_for(model, "tp", "dp")
    assert specs_for(sl.shard_module(model, specs, MESH, compute_dtype=torch.bfloat16), "tp", "dp") == specs


def test_layers_that_stay_whole_are_named():
    model = small_models.build("gpt_neox")
    for layer in model.gpt_neox.layers:
        layer.mlp = nn.Linear(small_models.HIDDEN, small_models.HIDDEN)
        layer.attention.forward = None
        layer.attention.dense = nn.Sequential(nn.Unflatten(-1, (1, 3)), layer.attention.dense)
    with pytest.warns(UserWarning, match=r"no tensor-parallel layout for 100% .*query_key_value.*RuntimeError"):
        specs_for(model, tensor=0)


@pytest.mark.parametrize(
    ("given", "axes", "error", "text"),
    [
        (lambda: "gpt2", {}, TypeError, "AutoConfig"),
        (lambda: nn.Linear(2, 2), {}, TypeError, "not Linear"),
        (transformers.OPTConfig, {"tensor": 0, "fully_sharded": 0}, sl.ShardingError, "both mesh axis"),
        (transformers.OPTConfig, {"experts": 0}, sl.ShardingError, "has none"),
        (
            lambda: transformers.OPTConfig(hidden_size=50),
            {"tensor": 0},
            sl.ShardingError,
            "divisible.*\n.*model itself",
        ),
    ],
)
def test_bad_input_is_refused(given, axes, error, text):
    with pytest.raises(error, match=text):
        specs_for(given(), **axes)


def on_real_ranks():
    for kind in ("phi3", "gpt_bigcode"):
        plain = small_models.build(kind, num_hidden_layers=1)
        check_step(plain, specs_for(plain.config, 1, 0), sl.Mesh((2, 2)))
