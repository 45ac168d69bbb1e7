"""From transformers' folders into shards, and back."""

from pathlib import Path

import models
import pytest
import safetensors.torch
import transformers
from helpers import exact, same

import shardlang as sl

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
    sl.hf.save_pretrained(model, tmp_path / "out", max_shard_size="10KB")
    assert (tmp_path / "out/model.safetensors.index.json").exists()
    exact(stored(tmp_path / "out"), stored(tmp_path / "in"))
    exact(tensors_of(type(plain).from_pretrained(tmp_path / "out")), tensors_of(plain))

    fresh = sl.shard_module(models.build(name), EVERYWHERE, sl.Mesh((3, 1), ("dp", "tp")))
    assert sl.load(fresh, tmp_path / "in") == ([], [])
    exact(fresh.state_dict(), plain.state_dict())


def test_a_loaded_model_has_the_layouts_and_roles_of_one_sharded_in_memory(tmp_path):
    plain, batch = saved("mixtral", tmp_path), models.batch("mixtral")
    axes = {"tensor": "tp", "fully_sharded": "dp", "experts": "dp"}
    model = sl.hf.from_pretrained(tmp_path, MESH, **axes)
    same(model(**batch).logits, plain(**batch).logits)
    sl.shard_module(plain, sl.recipes.specs_for(plain, **axes), MESH, fully_sharded="dp")
    assert [x._local.meta for x in model.parameters()] == [x._local.meta for x in plain.parameters()]
