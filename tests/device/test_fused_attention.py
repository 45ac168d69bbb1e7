"""The GPU's three attention kernels, against attention written out on the CPU."""

import copy

import models
import pytest
import torch
import torch.nn.functional as F
from helpers import exact, same
from placement import DEVICE
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardlang as sl

MESH = sl.Mesh((2, 2), device=DEVICE)
CUDNN, FLASH, EFFICIENT = KERNELS = (
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
)
DTYPE, CLOSE = (torch.float16, 2e-2) if DEVICE == "cuda" else (torch.float32, 1e-4)
RUNS = {"eager": lambda fn: fn, "jit": sl.jit}
# With 3 rows and 3 heads, the last two leave a rank empty.
SPECS = ["RRRR", "S0S1RR", "RRS0S1", "S01RRR", "RS10RR"]


def operands(spec):
    plain = [torch.randn(3, 3, 37, 16).to(DTYPE).float().requires_grad_() for _ in range(3)]
    return plain, [sl.shard(x.detach().to(DTYPE), spec, MESH).requires_grad_() for x in plain]


def with_gradients(out, inputs):
    found = [out, *torch.autograd.grad(out.float().sin().sum(), inputs)] if out.requires_grad else [out]
    return [x.float() for x in found]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_values_and_gradients(kernel, training, spec, run):
    plain, sharded = operands(spec)

    def attend(*qkv):
        return F.scaled_dot_product_attention(*qkv, is_causal=True)

    with torch.set_grad_enabled(training):
        with sdpa_kernel(kernel), sl.record() as graph:
            found = with_gradients(RUNS[run](attend)(*sharded), sharded)
        same(found, with_gradients(attend(*plain), plain), rtol=CLOSE, atol=CLOSE)
    assert any(kernel.name.lower() in node.op and not node.fallback for node in graph.nodes)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("mask_spec", [None, "RRRR", "S0RRR", "RRS1S0"])
@pytest.mark.parametrize("spec", ["RRRR", "S0S1RR"])
@pytest.mark.parametrize("kernel", [CUDNN, EFFICIENT], ids=lambda kernel: kernel.name)
def test_a_mask_stays_aligned_and_unexpanded(kernel, spec, mask_spec, run):
    (plain, sharded), mask = operands(spec), (torch.rand(3, 1, 37, 37) < 0.5) | torch.eye(37, dtype=torch.bool)
    placed = mask.to(DEVICE) if mask_spec is None else sl.shard(mask, mask_spec, MESH)
    with sdpa_kernel(kernel):
        found = with_gradients(
            RUNS[run](lambda *args: F.scaled_dot_product_attention(*args))(*sharded, placed), sharded
        )
    same(found, with_gradients(F.scaled_dot_product_attention(*plain, mask), plain), rtol=CLOSE, atol=CLOSE)
    if DEVICE == "away":
        from second_device.attention import masks

        assert all(shape[1] == 1 or stride[1] == 0 for shape, stride in masks[-8:])


@pytest.mark.parametrize("bias_spec", ["RRRR", "RS1RR", "RRS0R"])
def test_a_bias_that_is_learned(bias_spec):
    (plain, sharded), bias = operands("S0S1RR"), torch.randn(1, 3, 37, 37).to(DTYPE)
    plain.append(bias.float().detach().requires_grad_())
    sharded.append(sl.shard(bias, bias_spec, MESH).requires_grad_())
    with sdpa_kernel(EFFICIENT):
        found = with_gradients(F.scaled_dot_product_attention(*sharded), sharded)
    same(found, with_gradients(F.scaled_dot_product_attention(*plain), plain), rtol=CLOSE, atol=CLOSE)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_each_shard_draws_its_own_dropout_and_backward_draws_it_again(kernel, run):
    q = sl.zeros((2, 2, 16, 16), "S0RRR", MESH, dtype=DTYPE)
    v = sl.shard(torch.eye(16, dtype=DTYPE).repeat(2, 2, 1, 1), "S0RRR", MESH).requires_grad_()
    grad = torch.randn(2, 2, 16, 16).to(DTYPE)
    with sdpa_kernel(kernel):
        weights = RUNS[run](lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5))(q, v)
        weights.backward(sl.shard(grad, "RS1S0R", MESH))
    shards = weights.detach().reshard("S0RRR").shards
    assert torch.equal(shards[0], shards[1]) and not torch.equal(shards[0], shards[2])
    same(v.grad.float(), weights.detach().full().cpu().float().mT @ grad.float(), rtol=CLOSE, atol=CLOSE)


def test_the_pieces_of_a_bucket_are_aligned():
    odd, x = sl.ones((3,), "R+P0", MESH, dtype=DTYPE), sl.ones((2, 2, 4, 16), "RRRR+P0", MESH, dtype=DTYPE)
    jitted = sl.jit(lambda odd, x: (odd.reshard("R"), x.reshard("RRRR")))
    assert not any(shard.data_ptr() % 16 for result in jitted(odd, x) for shard in result.shards)
    assert str(jitted).count("start") == 1


@pytest.mark.parametrize("name", ["gpt2", "smollm"])
def test_a_model_evaluates_and_generates(name):
    plain, batch = models.build(name).eval(), models.batch(name)
    model = sl.shard_module(copy.deepcopy(plain), sl.recipes.specs_for(plain.config, 1), MESH)
    with torch.inference_mode():
        same(model(**{key: sl.shard(x, "S0R", MESH) for key, x in batch.items()}).loss, plain(**batch).loss)
    ids = models.batch(name, padded=False)["input_ids"]
    exact(model.generate(ids.to(DEVICE), max_new_tokens=4), plain.generate(ids, max_new_tokens=4))
