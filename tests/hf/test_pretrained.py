"""From transformers' folders into shards, and back."""

import copy
import json
import shutil
import tempfile
import warnings
from pathlib import Path

import models
import pytest
import safetensors.torch
import small_models
import torch
import torch.distributed as dist
import transformers
from conftest import LONG
from helpers import exact, gradients, same

import shardlang as sl
from shardlang.checkpoint.safetensors_files import SafetensorsReader

MESH = sl.Mesh((2, 2), ("dp", "tp"))
EVERYWHERE = {"*weight": "S{dp,tp}..."}
Causal = transformers.AutoModelForCausalLM


def saved(name, folder, dtype=None, max_shard_size="1GB", **changes):
    """The model as plain transformers reads it back."""
    model = models.build(name, **changes).to(dtype)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return type(model).from_pretrained(folder)


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def stored(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {key: x for file in files for key, x in safetensors.torch.load_file(file).items()}


@pytest.mark.parametrize("name", ["mixtral", "gpt_neox", "vit", "smollm", "t5"])
def test_a_folder_comes_back_as_transformers_wrote_it(name, tmp_path):
    plain = saved(name, tmp_path / "in", max_shard_size="10KB")
    model = sl.hf.from_pretrained(tmp_path / "in", MESH, specs=EVERYWHERE, cls=type(plain))
    assert not model.training and all(isinstance(x, sl.ShardedTensor) for x in tensors_of(model).values())
    exact(tensors_of(model), tensors_of(plain))
    sl.hf.save_pretrained(
        sl.jit(model), tmp_path / "out", max_shard_size="10KB", safe_serialization=True, push_to_hub=False
    )
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    exact(stored(tmp_path / "out"), stored(tmp_path / "in"))
    exact(tensors_of(type(plain).from_pretrained(tmp_path / "out")), tensors_of(plain))

    fresh = sl.shard_module(models.build(name), EVERYWHERE, sl.Mesh((3, 1), ("dp", "tp")))
    assert sl.load(sl.jit(fresh) if name == "gpt_neox" else fresh, tmp_path / "in") == ([], [])
    exact(fresh.state_dict(), plain.state_dict())


def test_a_loaded_model_has_the_layouts_and_roles_of_one_sharded_in_memory(tmp_path):
    plain, batch = saved("mixtral", tmp_path), models.batch("mixtral")
    axes = {"tensor": "tp", "fully_sharded": "dp", "experts": "dp"}
    model = sl.hf.from_pretrained(tmp_path, MESH, **axes)
    same(model(**batch).logits, plain(**batch).logits)
    sl.shard_module(plain, sl.recipes.specs_for(plain, **axes), MESH, fully_sharded="dp")
    assert [x._local.meta for x in model.parameters()] == [x._local.meta for x in plain.parameters()]


def test_the_weights_that_train_are_those_that_transformers_would_train(tmp_path):
    small_models.build("roformer", num_hidden_layers=1).save_pretrained(tmp_path)  # it freezes its table of positions
    model, plain = sl.hf.from_pretrained(tmp_path, MESH, fully_sharded="dp"), Causal.from_pretrained(tmp_path)
    assert [x.requires_grad for x in model.parameters()] == [x.requires_grad for x in plain.parameters()]


def test_each_rank_reads_only_what_its_shards_are_made_of(tmp_path, monkeypatch):
    saved("mixtral", tmp_path)
    boxes, read = [], SafetensorsReader.read
    monkeypatch.setattr(SafetensorsReader, "read", lambda *args: boxes.append((*args[1:],)) or read(*args))
    specs = {"*gate_up_proj": "S{dp} (2*S{tp}) R", "*down_proj": "R S{dp} S{tp}"} | EVERYWHERE
    sl.hf.from_pretrained(tmp_path, MESH, specs=specs)
    sizes = {key: x.numel() for key, x in stored(tmp_path).items()}
    assert sum(box.data.numel() for _, box in boxes) == sum(sizes.values())
    assert all(box.data.numel() <= sizes[key] / 2 for key, box in boxes)


def test_a_new_head_is_initialised_and_named(tmp_path):
    plain = saved("llama", tmp_path)
    options = {"cls": transformers.AutoModelForSequenceClassification, "num_labels": 70, "initializer_range": 0.5}
    with pytest.warns(match="no place for lm_head.weight"), pytest.warns(match="score.weight .* newly initialized"):
        model, info = sl.hf.from_pretrained(tmp_path, MESH, tensor="tp", output_loading_info=True, **options)
    assert info["missing_keys"] == {"score.weight"} and model.score.weight.shape == (70, 24)
    assert model.score.weight.std().item() == pytest.approx(0.5, rel=0.1)
    exact(tensors_of(model.model), tensors_of(plain.model))

    sl.hf.save_pretrained(model, tmp_path / "seventy")
    options["num_labels"] = 2
    with pytest.raises(sl.ShardingError, match=r'"score.weight" has shape \(70, 24\).*\n.*ignore_mismatched_sizes'):
        sl.hf.from_pretrained(tmp_path / "seventy", MESH, **options)
    with pytest.warns(match="score.weight"):
        model = sl.hf.from_pretrained(tmp_path / "seventy", MESH, ignore_mismatched_sizes=True, **options)
    assert model.score.weight.shape == (2, 24) and model.score.weight.abs().sum() > 0


def test_transformers_arguments_keep_their_meaning(tmp_path):
    plain = models.build("t5")
    plain.generation_config.max_new_tokens = 3
    plain.save_pretrained(tmp_path / "inner")
    options = {"dtype": torch.float16, "subfolder": "inner", "attn_implementation": "eager", "dropout_rate": 0.25}
    kind = transformers.AutoModelForSeq2SeqLM
    model = sl.hf.from_pretrained(tmp_path, MESH, specs=EVERYWHERE, cls=kind, **options)
    plain = kind.from_pretrained(tmp_path, **options)
    exact(tensors_of(model), tensors_of(plain))
    assert {x.dtype for x in model.parameters()} == {torch.float16, torch.float32}
    assert model.config.to_dict() == plain.config.to_dict() and model.config._attn_implementation == "eager"
    sl.hf.save_pretrained(model, tmp_path / "out")
    assert kind.from_pretrained(tmp_path / "out").generation_config.max_new_tokens == 3


@pytest.mark.parametrize("differ", [False, True])
def test_a_pickled_base_model_with_both_tied_weights(differ, tmp_path):
    plain = models.build("gpt2")
    state = plain.transformer.state_dict() | {"lm_head.weight": plain.lm_head.weight.detach().clone()}
    state["lm_head.weight"][-1, -1] += differ
    plain.config.save_pretrained(tmp_path)
    torch.save(state, tmp_path / "pytorch_model.bin")
    with warnings.catch_warnings(record=True) as caught:
        model = sl.hf.from_pretrained(tmp_path, MESH, tensor="tp")
    assert (model.lm_head.weight is not model.transformer.wte.weight) == differ == bool(caught)
    sl.hf.save_pretrained(model, tmp_path / "out")
    assert ("lm_head.weight" in stored(tmp_path / "out")) == differ
    exact(Causal.from_pretrained(tmp_path / "out").state_dict(), Causal.from_pretrained(tmp_path).state_dict())


def test_load_reads_pickled_files_by_their_index_and_converts_their_keys(tmp_path):
    plain = saved("mixtral", tmp_path)
    tensors = {key: x.clone() for key, x in stored(tmp_path).items()}
    homes = {key: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, key in enumerate(tensors)}
    for i, file in enumerate(set(homes.values())):
        part = {key: x for key, x in tensors.items() if homes[key] == file}
        torch.save(part, tmp_path / file, _use_new_zipfile_serialization=bool(i))
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    (tmp_path / "model.safetensors").unlink()
    with torch.device("meta"):
        model = sl.shard_module(type(plain)(plain.config), EVERYWHERE, MESH)
    sl.load(model.to_empty(device=sl.device(MESH)), tmp_path)
    exact(model.state_dict(), plain.state_dict())


def test_a_folder_that_is_incomplete_says_what_it_lacks(tmp_path):
    plain = saved("llama", tmp_path / "run", max_shard_size="20KB")

    def refused(folder, message):
        for load in (lambda: sl.load(plain, folder), lambda: sl.hf.from_pretrained(folder, MESH)):
            with pytest.raises(sl.ShardingError, match=message):
                load()

    refused(tmp_path, "is missing.* such as its subfolder run")
    first = min(tmp_path.glob("run/model-*"))
    first.unlink()
    refused(tmp_path / "run", f"{first.name} is missing")
    first.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    refused(tmp_path / "run", "git lfs pull")
    (tmp_path / "run/model.safetensors.index.json").unlink()
    refused(tmp_path / "run", "lacks the index|no file named model.safetensors")


def test_eight_bit_weights_are_scaled_or_refused(tmp_path):
    plain, tensors = saved("mixtral", tmp_path), stored(tmp_path)
    expected = dict(tensors)
    for key in [key for key in tensors if "experts" in key or "proj" in key]:
        rows, columns = tensors[key].shape
        scales = torch.rand(-(-rows // 8), -(-columns // 7)) + 0.5
        tensors[key], tensors[f"{key}_scale_inv"] = tensors[key].to(torch.float8_e4m3fn), scales
        expected[key] = tensors[key].float() * torch.kron(scales, torch.ones(8, 7))[:rows, :columns]
    safetensors.torch.save_file(expected, tmp_path / "model.safetensors")
    expected, config = Causal.from_pretrained(tmp_path).state_dict(), plain.config.to_dict()
    expected = {key: x.clone() for key, x in expected.items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")

    def load(settings):
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
        return sl.hf.from_pretrained(tmp_path, MESH, tensor="tp", fully_sharded="dp")

    model = load({"quant_method": "fp8", "weight_block_size": [8, 7]})
    exact(model.state_dict(), expected)
    assert "quantization_config" not in model.config.to_dict()
    for settings in [None, {"quant_method": "fp8", "weight_block_size": [4, 4]}, {"quant_method": "gptq"}]:
        with pytest.raises(sl.ShardingError, match="is quantized"):
            load(settings)
    with pytest.raises(sl.ShardingError, match="experts.0.w1.weight.* is quantized"):
        sl.load(plain, tmp_path)


def test_mistakes_name_their_fix(tmp_path):
    saved("vit", tmp_path / "vit")
    saved("mixtral", tmp_path / "moe")
    tensors = stored(tmp_path / "moe")
    del tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "moe/model.safetensors")
    for name, options, message in [
        ("absent", {}, "absent does not exist"),
        ("vit/config.json", {}, "give the model's folder"),
        *([("vit", {}, "cls=transformers.AutoModel")] if LONG else []),  # transformers imports every configuration
        ("vit", {"device_map": "auto"}, "takes no device_map"),
        ("vit", {"specs": {}, "tensor": "tp"}, "either specs"),
        ("moe", {}, 'cannot make "model.layers.1.mlp.experts.gate_up_proj" from the 5 tensors'),
    ]:
        with pytest.raises(sl.ShardingError, match=message):
            sl.hf.from_pretrained(tmp_path / name, MESH, **options)
    assert not transformers.AutoModel.from_pretrained(tmp_path / "vit").layernorm.weight.is_meta
    with pytest.raises(sl.ShardingError, match="absent does not exist"):
        sl.load({}, tmp_path / "absent")
    with pytest.raises(sl.ShardingError, match="shardlang.hf.save_pretrained"):
        safetensors.torch.save_file({"x": sl.ones((3,), "S0", MESH)}, tmp_path / "x.safetensors")


def test_a_save_replaces_the_last_and_a_failed_one_keeps_it(tmp_path):
    model = sl.shard_module(models.build("llama"), EVERYWHERE, MESH)
    for size, count in [("1GB", 1), ("10KB", 4), ("20KB", 2), ("1GB", 1)]:
        model.lm_head.weight.data += 1
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert len(list(tmp_path.iterdir())) == count + (count > 1) + 2
        exact(Causal.from_pretrained(tmp_path).state_dict(), model.state_dict())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model.generation_config.temperature = 0.5  # transformers refuses that without sampling
    with pytest.raises(ValueError, match="temperature"):
        sl.hf.save_pretrained(model, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_load_that_is_not_strict_keeps_what_the_checkpoint_lacks(tmp_path):
    sl.save({"model": torch.nn.Linear(3, 4, bias=False), "step": 7}, tmp_path)
    model = sl.shard_module(torch.nn.Linear(3, 4), EVERYWHERE, MESH)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 0, "epoch": 2}
    before = {key: x.full() for key, x in model.state_dict().items()}
    with pytest.raises(sl.ShardingError, match="has no"):
        sl.load(state, tmp_path)
    with pytest.warns(match="model.bias"):
        result = sl.load(state, tmp_path, strict=False)
    assert sorted(result.missing_keys) == ["epoch", "model.bias", "optimizer"]
    assert (state["step"], state["epoch"]) == (7, 2)
    assert torch.equal(model.bias.full(), before["bias"]) and not torch.equal(model.weight.full(), before["weight"])
    with pytest.raises(sl.ShardingError, match="has shape"):
        sl.load({"model": torch.nn.Linear(2, 4)}, tmp_path, strict=False)


@pytest.mark.parametrize(("name", "size", "mean"), [("smollm", 42, False), ("llama", 30, True), ("bert", 41, True)])
def test_resizing_keeps_layouts_roles_and_ties(name, size, mean):
    def sharded(model):
        specs = sl.recipes.specs_for(model, tensor="tp", fully_sharded="dp")
        return sl.shard_module(model, specs, MESH, fully_sharded="dp")

    model, plain, batch = sharded(models.build(name)), models.build(name), models.batch(name)
    for each in (model, plain):
        torch.manual_seed(1)
        each.resize_token_embeddings(size, mean_resizing=mean)
    same(tensors_of(model), tensors_of(plain), atol=1e-4 * mean, rtol=0)
    batch = {key: x.clamp(max=size - 1) for key, x in batch.items()}
    for each in (model, plain):
        each(**batch).loss.backward()
    same(gradients(model), gradients(plain), atol=1e-4, rtol=1e-4)
    assert layouts(model) == layouts(sharded(plain))


def layouts(model):
    return {name: (x.sharding, x._local.meta.traits) for name, x in tensors_of(model).items()}


ADAPTERS = {
    "lora": lambda peft: peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False),
    "dora and a head": lambda peft: peft.LoraConfig(r=3, use_dora=True, modules_to_save=["lm_head"]),
}
if LONG:
    ADAPTERS |= {
        "embeddings": lambda peft: peft.LoraConfig(r=3, target_modules=["embed_tokens", "q_proj"]),
        "ia3": lambda peft: peft.IA3Config(),
        "prompt": lambda peft: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    }


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_added_trained_saved_loaded_and_merged(kind, tmp_path):
    peft = pytest.importorskip("peft")
    plain, batch = saved("llama", tmp_path / "base"), models.batch("llama")

    def base():
        return sl.hf.from_pretrained(tmp_path / "base", MESH, tensor="tp", fully_sharded="dp")

    def trained(model):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, ADAPTERS[kind](peft))
        model(**batch).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()
        return model

    model, plain = trained(base()), trained(plain)
    assert all(isinstance(x, sl.ShardedTensor) for x in model.parameters())
    plain.save_pretrained(tmp_path / "plain")
    model.save_pretrained(tmp_path / "own")
    sl.hf.save_pretrained(model, tmp_path / "ours")
    for name in ("own", "ours"):
        same(stored(tmp_path / name), stored(tmp_path / "plain"))
    expected = plain(**batch).logits
    again = sl.hf.from_pretrained(tmp_path / "own", MESH, tensor="tp", fully_sharded="dp")
    same(again(**batch).logits, expected, atol=1e-4, rtol=1e-4)
    if kind != "prompt":
        merged = again.merge_and_unload()
        assert layouts(merged) == layouts(base())
        merged.save_pretrained(tmp_path / "merged")
        same(Causal.from_pretrained(tmp_path / "merged")(**batch).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_with_new_tokens_and_a_new_head_loads_from_a_subfolder(tmp_path):
    peft = pytest.importorskip("peft")
    saved("llama", tmp_path / "base", tie_word_embeddings=True)
    kind, ids = transformers.AutoModelForSequenceClassification, torch.tensor([[4, 44, 9]])
    plain = kind.from_pretrained(tmp_path / "base")
    plain.resize_token_embeddings(45, mean_resizing=False)
    plain = peft.get_peft_model(plain, peft.LoraConfig(r=2, init_lora_weights=False, task_type="SEQ_CLS"))
    plain.save_pretrained(tmp_path / "run/last")
    options = {"cls": kind, "subfolder": "last", "is_trainable": True, "output_loading_info": True}
    model, info = sl.hf.from_pretrained(tmp_path / "run", MESH, tensor="tp", **options)
    assert not info["missing_keys"]
    for each in (model, plain):
        each(ids).logits.square().sum().backward()
    same(gradients(model), gradients(plain))
    with pytest.raises(sl.ShardingError, match="holds a PEFT adapter"):
        sl.load(model, tmp_path / "run/last")
    with pytest.raises(sl.ShardingError, match="the base model's class"):
        sl.hf.from_pretrained(tmp_path / "run/last", MESH, cls=peft.AutoPeftModelForCausalLM)


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 2}][: 1 + LONG])
def test_a_static_cache_is_split_as_its_keys_are(options):
    plain, ids = models.build("llama", num_hidden_layers=1).eval(), torch.arange(3, 12).view(3, 3)
    model = sl.shard_module(copy.deepcopy(plain), sl.recipes.specs_for(plain, tensor="tp"), MESH)
    options = options | {"cache_implementation": "static", "disable_compile": True, "return_dict_in_generate": True}
    found = model.generate(sl.shard(ids, "S{dp}R", MESH), max_new_tokens=2, **options)
    expected = plain.generate(ids, max_new_tokens=2, **options)
    layer, plain_layer = found.past_key_values.layers[0], expected.past_key_values.layers[0]
    same((found.sequences, layer.keys, layer.values), (expected.sequences, plain_layer.keys, plain_layer.values))
    assert str(layer.keys.spec) == str(layer.values.spec) == "S0S1RR" and sl.layout_of(plain_layer.keys) is None


@pytest.mark.filterwarnings("ignore::shardlang.FallbackWarning")
def test_an_adapter_may_be_computed_from_its_base_weight():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, init_lora_weights="pissa")
    model = peft.get_peft_model(sl.shard_module(models.build("llama"), EVERYWHERE, MESH), config)
    same(tensors_of(model), tensors_of(peft.get_peft_model(models.build("llama"), config)))


def on_real_ranks():
    """For four ranks that share a disk."""
    names = [tempfile.mkdtemp() if sl.rank() == 0 else None]
    dist.broadcast_object_list(names)
    models_on_real_ranks(Path(names[0]))
    if LONG:  # PEFT is slow to import
        adapters_on_real_ranks(Path(names[0], "adapters"))
    dist.barrier()
    if sl.rank() == 0:
        shutil.rmtree(names[0])


def models_on_real_ranks(folder):
    mesh, rank = sl.Mesh((2, 2), ("dp", "tp")), sl.rank()
    plain = models.build("mixtral").eval()
    plain.save_pretrained(folder / "in")
    dist.barrier()
    torch.manual_seed(rank)
    model = sl.hf.from_pretrained(folder / "in", mesh, tensor="tp", fully_sharded="dp", experts="dp")
    exact(tensors_of(model), tensors_of(plain))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardlang.hf.own_save.PATIENCE_SECONDS", 0.1)
        if rank == 0:
            with pytest.raises(sl.ShardingError, match="every rank must call save_pretrained"):
                model.save_pretrained(folder / "out")
    dist.barrier()
    model.save_pretrained(folder / "out", max_shard_size="20KB", is_main_process=rank == 0)
    exact(stored(folder / "out"), stored(folder / "in"))
    with pytest.raises(sl.ShardingError, match="rank 2: .*absent does not exist"):
        sl.hf.from_pretrained(folder / ("absent" if rank == 2 else "in"), mesh)

    with pytest.warns(match="score.weight"), pytest.warns(match="lm_head"):
        model = sl.hf.from_pretrained(folder / "in", mesh, cls=transformers.AutoModelForSequenceClassification)
    model.resize_token_embeddings(41, mean_resizing=False)
    if rank == 0:  # it is replicated, so one rank can save it
        model.save_pretrained(folder / "alone")
        exact(stored(folder / "alone")["score.weight"], model.score.weight.detach().local)
    for weight in (model.score.weight, model.model.embed_tokens.weight):
        copies = [None] * 4
        dist.all_gather_object(copies, weight.detach().local)
        exact(copies, copies[:1] * 4)

    staged = models.build("mixtral")  # its layers lie on different ranks, as a pipeline's do
    for layer, ranks in zip(staged.model.layers, ([0, 1], [2, 3]), strict=True):
        sl.shard_module(layer, {"*": "S0..."}, sl.Mesh(2, ranks=ranks))
    sl.hf.save_pretrained(staged, folder / "stages")
    exact(stored(folder / "stages"), stored(folder / "in"))


def adapters_on_real_ranks(folder):
    import peft

    mesh, rank, batch = sl.Mesh((2, 2), ("dp", "tp")), sl.rank(), models.batch("llama")
    for kind, make in ADAPTERS.items():
        plain, model = models.build("llama"), models.build("llama")
        sl.shard_module(model, sl.recipes.specs_for(model, tensor="tp", fully_sharded="dp"), mesh)
        torch.manual_seed(rank)
        model = peft.get_peft_model(model, make(peft))
        torch.manual_seed(0)
        plain = peft.get_peft_model(plain, make(peft))
        if kind == "lora" and rank == 0:  # it is replicated, so one rank can save it
            model.save_pretrained(folder / "alone")
        model.save_pretrained(folder / kind)
        plain.save_pretrained(folder / f"{kind} {rank}")
        same(stored(folder / kind), stored(folder / f"{kind} {rank}"))
        same(model(**batch).loss, plain(**batch).loss)
    exact(stored(folder / "alone"), stored(folder / "lora"))

    staged = peft.get_peft_model(models.build("llama"), ADAPTERS["lora"](peft))
    staged.save_pretrained(folder / f"unstaged {rank}")
    for layer, ranks in zip(staged.get_base_model().model.layers, ([0, 1], [2, 3]), strict=True):
        sl.shard_module(layer, {"*": "S0..."}, sl.Mesh(2, ranks=ranks))
    staged.save_pretrained(folder / "staged adapters")
    exact(stored(folder / "staged adapters"), stored(folder / "unstaged 0"))
