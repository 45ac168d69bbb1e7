"""The rules of the ops that only CUDA dispatches, on no data. `tests/device` runs them on a device."""

import pytest
import torch
from helpers import exact, numbered

import shardlang as sl
from shardlang.runtime.job import transport_for
from shardlang.runtime.transport import Collective

aten = torch.ops.aten
MESH = sl.Mesh((2, 2), simulate=True)


def meta(shape, spec):
    return sl.empty(shape, spec, MESH, device="meta", dtype=torch.bfloat16, requires_grad=True)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.1, True),
        lambda *qkv: aten._scaled_dot_product_efficient_attention(*qkv, None, True, 0.1),
        lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, True),
    ],
)
def test_cuda_attention_runs_in_place_over_batch_and_heads(kernel):
    qkv = [meta((5, 3, 16, 8), "S0S1RR") for _ in range(3)]
    with sl.strict():
        out = kernel(*qkv)[0]
        grads = torch.autograd.grad(out, qkv, torch.ones_like(out))
    assert {(str(t.spec), t.shape) for t in (out, *grads)} == {("S0S1RR", qkv[0].shape)}


@pytest.mark.parametrize(
    "op", [lambda x, w: aten.native_dropout(x, 0.1, True), lambda x, w: aten._fused_rms_norm(x, [8], w, 1e-6)]
)
def test_cuda_dropout_and_rms_norm_run_in_place(op):
    x = meta((5, 3, 8), "S0S1R")
    with sl.strict():
        out = op(x, meta((8,), "R"))[0]
        assert out.spec == torch.autograd.grad(out, x, torch.ones_like(out))[0].spec == x.spec


def each_primitive():
    mesh = sl.Mesh(1)
    transport, device = transport_for(mesh), sl.device(mesh)
    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.bool):
        x = numbered((6,), dtype).to(device)
        for kind, reduction, data in [
            ("all_reduce", "sum", x),
            ("all_reduce", "max", x),
            ("reduce_scatter", "sum", x[None]),
            ("all_gather", "", x),
            ("all_to_all", "", x[None]),
        ]:
            collective_id = transport.begin((mesh,), kind, lambda kind=kind: kind)
            exact(transport.start(collective_id, Collective(kind, mesh, (0,), reduction, [data]))()[0].flatten(), x)
    return device.type


def test_each_primitive_on_a_group_of_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert sl.launch(each_primitive, 1, timeout=200) == ["cpu"]
