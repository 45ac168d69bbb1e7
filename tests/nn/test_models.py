"""Unedited transformers models give one device's loss and gradients, and send what Megatron sends."""

import copy

import models
import pytest
import torch
from conftest import BRIEF
from helpers import exact, gradients, same
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardlang as sl
from shardlang import testing

MESH = sl.Mesh((2, 2), names=("dp", "tp"))
MAIN = ["gpt2", "llama", "bert", "t5", "vit", "resnet"]
# For the families without a recipe: layers whose outputs are split, then layers whose inputs are.
BY_WIDTH = (
    "q.weight k.weight v.weight wi.weight shared.weight q_proj.weight k_proj.weight v_proj.weight fc1.weight "
    "layer.0.convolution.weight query.weight key.weight value.weight intermediate.dense.weight"
)
BY_DEPTH = "o.weight wo.weight o_proj.weight fc2.weight layer.1.convolution.weight output.dense.weight"

# The tensor axis, the fully sharded axis, and the spec of the batch.
PLANS = {
    "data": (None, None, "S01..."),
    "fully sharded": (None, 0, "S0..."),
    "tensor": (1, None, "..."),
    "sequence": (1, None, "RS1..."),
    "data and tensor": (1, None, "S0..."),
    "fully sharded and sequence": (1, 0, "S0S1..."),
}


def specs_for(model, tensor, fully_sharded):
    if model.config.model_type in sl.recipes.FAMILIES:
        return sl.recipes.specs_for(model.config, tensor, fully_sharded)
    specs, rest = {}, "R" if fully_sharded is None else "S0"
    for name, _ in model.named_parameters():
        specs[name] = f"{rest}..."
        for endings, spec in [(BY_WIDTH, f"S1{rest}..."), (BY_DEPTH, f"{rest}S1...")]:
            if tensor is not None and f".{name}".endswith(tuple(f".{ending}" for ending in endings.split())):
                specs[name] = spec
    return specs


def shard_batch(batch, spec, mesh=MESH):
    return {name: sl.shard(x, spec if x.ndim > 1 else "S0", mesh) for name, x in batch.items()}


def step(model, batch):
    loss = model(**batch).loss
    loss.backward()
    return loss, gradients(model), dict(model.named_buffers())


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        (name, plan)
        for name in models.MODELS
        for plan in (PLANS if name in MAIN[: 1 if BRIEF else None] else ["fully sharded and sequence"])
    ],
)
def test_a_model_under_a_standard_plan(name, plan):
    plain, batch = models.build(name), models.batch(name)
    tensor, fully_sharded, rows = PLANS[plan]
    specs = specs_for(plain, tensor, fully_sharded)
    assert tensor is None or name not in MAIN or any("1" in spec for spec in specs.values())
    model = sl.shard_module(copy.deepcopy(plain), specs, MESH)
    with sl.record() as graph:
        found = step(model, shard_batch(batch, rows))
    same(found, step(plain, batch), rtol=1e-3, atol=1e-4)
    assert name not in MAIN or not [node.op for node in graph.nodes if node.fallback]


@pytest.mark.parametrize("name", MAIN)
@settings(max_examples=settings().max_examples // 20)
@given(data=st.data())
def test_a_model_under_random_specs(name, data):
    plain, mesh = models.build(name), sl.Mesh((2, 3))

    def spec(x):
        return data.draw(testing.specs(x.ndim, mesh, factored=True, shape=x.shape))

    model = sl.shard_module(copy.deepcopy(plain), {key: spec(p) for key, p in plain.named_parameters()}, mesh)
    batch = {key: sl.shard(x, spec(x), mesh) for key, x in models.batch(name).items()}
    extra = {"use_cache": False} if name in ("gpt2", "llama", "t5") else {}
    testing.check_module(model, plain, **batch, **extra, tolerance=1e-3)


@pytest.mark.parametrize(("name", "width"), [("gpt2", 64), ("smollm", 576), ("bert", 64)])
def test_tensor_parallelism_sends_megatrons_bytes(name, width):
    heads = {} if name == "smollm" else {"num_attention_heads": 4}
    model, mesh = models.build(name, hidden_size=width, **heads), sl.Mesh(2)
    sl.shard_module(model, sl.recipes.specs_for(model.config, tensor=0), mesh)
    with sl.record() as graph:
        step(model, shard_batch(models.batch(name), "RR", mesh))
    activation = 5 * 7 * width * 4  # what each of 2 ranks receives in an all-reduce
    assert max(graph.received) <= 1.05 * (4 * 2 + 2) * activation


@pytest.mark.parametrize("name", ["gpt2", "smollm", "t5"])
def test_generate_gives_one_devices_text(name):
    plain, ids = models.build(name).eval(), models.batch(name, padded=False)["input_ids"]
    model = sl.shard_module(copy.deepcopy(plain), specs_for(plain, 1, None), MESH)
    for options in [{}, {"num_beams": 2}]:
        exact(*(m.generate(ids, max_new_tokens=5, do_sample=False, **options) for m in (model, plain)))


@sdpa_kernel(SDPBackend.MATH)  # a GPU's fused attention draws its mask shard by shard
def test_dropout_gives_one_result_under_every_plan():
    found = []
    for tensor, fully_sharded, rows in PLANS.values():
        model = models.build("gpt2", dropout=0.2)
        sl.shard_module(model, specs_for(model, tensor, fully_sharded), MESH)
        torch.manual_seed(1)
        found.append(step(model, shard_batch(models.batch("gpt2"), rows)))
    same(found[1:], [found[0]] * 5, rtol=1e-3, atol=1e-5)
