"""Expert parallelism for transformers' mixtures of experts."""

import copy
import io
import weakref
from functools import partial

import pytest
import torch
import transformers
from conftest import LONG
from helpers import gradients, same

import shardlang as sl
from shardlang.ops import experts as experts_op

HIDDEN, WIDTH, CHOSEN = 32, 24, 2
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def mixture(kind="mixtral", experts=4, **options):
    sizes = {"vocab_size": 37, "hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "num_experts_per_tok": CHOSEN}
    sizes |= {"initializer_range": 0.2, "output_router_logits": True, "router_aux_loss_coef": 0.5, "use_cache": False}
    sizes["num_experts" if kind.startswith("qwen") else "num_local_experts"] = experts
    if kind.startswith("qwen"):
        sizes["moe_intermediate_size"] = WIDTH
    if kind == "qwen2_moe":
        sizes["shared_expert_intermediate_size"] = 20
    if torch.get_default_device().type != "cpu":
        sizes["experts_implementation"] = "eager"  # the second device has no grouped product
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def sharded(plain, mesh, **axes):
    return sl.shard_module(copy.deepcopy(plain), sl.recipes.specs_for(plain.config, **axes), mesh)


def check_step(plain, model, mesh, spec, call=None):
    ids = torch.randint(37, (3, 6))
    batch = {
        "input_ids": ids,
        "labels": ids,
        "attention_mask": (torch.arange(6) < torch.tensor([[6], [4], [5]])).long(),
    }
    with sl.record() as graph:
        found = (call or model)(**{name: sl.shard(x, spec, mesh) for name, x in batch.items()})
        found.loss.backward()
    expected = plain(**batch)
    expected.loss.backward()
    same((found.loss, found.aux_loss, gradients(model)), (expected.loss, expected.aux_loss, gradients(plain)), **CLOSE)
    assert "experts" in {node.op for node in graph.nodes}


def run_layer(plain, mesh, specs, token_spec, index, call=lambda layer: layer, **tolerance):
    """One experts module under a given routing, checked against one device. Gives each rank's bytes, by pass."""
    layer, dtype = sl.shard_module(copy.deepcopy(plain), specs, mesh), plain.down_proj.dtype
    hidden, scores = (torch.randn(len(index), n, dtype=dtype, requires_grad=True) for n in (HIDDEN, index.shape[1]))
    given = [sl.shard(x.detach(), token_spec, mesh).requires_grad_(x.requires_grad) for x in (hidden, index, scores)]
    upstream = torch.randn_like(hidden)
    sharded_upstream = sl.shard(upstream, token_spec, mesh)
    with sl.record() as forward:
        found = call(layer)(*given).reshard(token_spec)
    with sl.record() as backward:
        found.backward(sharded_upstream)
    expected = plain(hidden, index, scores)
    expected.backward(upstream)
    same(
        (found, given[0].grad, given[2].grad, gradients(layer)),
        (expected, hidden.grad, scores.grad, gradients(plain)),
        **tolerance or CLOSE,
    )
    return forward.received, backward.received


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routing(tokens, experts):
    return torch.rand(tokens, experts).topk(CHOSEN).indices


def check_dispatch(mesh, index, count, call=lambda layer: layer):
    """On 4 ranks: each row that crosses arrives once at its expert and once back home, in either pass."""
    axes = "".join(map(str, range(mesh.ndim)))
    layer = experts_of(mixture(experts=count))
    passes = run_layer(layer, mesh, {"*": f"S{axes}RR"}, f"S{axes}R", index, call)
    owner, home = index // (count // 4), (torch.arange(len(index)) // (len(index) // 4)).unsqueeze(1)
    rows = [int(((owner == rank) != (home == rank)).sum()) for rank in range(4)]
    counts = 3 * (count // 4) * 4
    assert passes == (tuple(n * HIDDEN * 4 + counts for n in rows), tuple(n * HIDDEN * 4 for n in rows))


@pytest.mark.parametrize("call", [lambda layer: layer, sl.jit], ids=["eager", "jit"])
def test_tokens_travel_once_each_way(call):
    check_dispatch(sl.Mesh(4), routing(32, 8), 8, call)


def test_one_rank_may_get_every_token():
    check_dispatch(sl.Mesh((2, 2)), torch.tensor([[5, 4]]).repeat(8, 1), 8)


def test_a_jitted_program_follows_each_calls_routing():
    plain, mesh = experts_of(mixture()), sl.Mesh(4)
    jitted, hidden = sl.jit(sl.shard_module(copy.deepcopy(plain), {"*": "S0RR"}, mesh)), torch.randn(8, HIDDEN)
    for index in (routing(8, 4), torch.tensor([[0, 3]]).repeat(8, 1)):
        given = (hidden, index, torch.rand(8, CHOSEN))
        same(jitted(*(sl.shard(x, "S0R", mesh) for x in given)), plain(*given), **CLOSE)
    assert jitted.traces == 1


def test_replicated_tokens_only_leave_a_sum():
    forward, backward = run_layer(experts_of(mixture()), sl.Mesh(4), {"*": "S0RR"}, "RR", routing(16, 4))
    all_reduce = 2 * 3 / 4 * 16 * 4
    assert max(forward) == all_reduce * HIDDEN and max(backward) == all_reduce * (HIDDEN + CHOSEN)


@pytest.mark.parametrize(
    ("up", "down", "tokens"),
    [
        ("S01RR", "S01RR", "S1R"),  # some ranks have no expert
        ("S10RR", "S01RR", "S01R"),  # and some no token
        ("S0(2*S1)R", "S0RS1", "S01R"),
        ("S0S1R", "S0S1R", "S0S1"),
        ("RRR", "RRS01", "S0R"),
    ],
)
def test_any_specs_give_one_devices_values(up, down, tokens):
    specs = {"gate_up_proj": up, "down_proj": down}
    run_layer(experts_of(mixture(experts=3)), sl.Mesh((2, 2)), specs, tokens, routing(3, 3))


def test_experts_that_are_transposed_interleaved_and_biased():
    layer = experts_of(mixture("gpt_oss"))
    for bias in (layer.gate_up_proj_bias, layer.down_proj_bias):
        torch.nn.init.normal_(bias)
    run_layer(layer, sl.Mesh((2, 2)), {"down_proj": "S0S1R", "*": "S0..."}, "S0R", routing(7, 4))


@pytest.mark.skipif(not LONG, reason="long profile")
def test_check_op_passes():
    plain = experts_of(mixture(experts=3, hidden_size=4, intermediate_size=3, experts_implementation="eager"))
    layer, index = sl.shard_module(copy.deepcopy(plain), {}, sl.Mesh(1)), routing(5, 3)

    def mix(module, hidden, scores, up, down):
        return torch.func.functional_call(module, {"gate_up_proj": up, "down_proj": down}, (hidden, index, scores))

    tensors = [torch.randn(shape) for shape in ((5, 4), (5, CHOSEN), (3, 6, 4), (3, 4, 3))]
    sl.testing.check_op(partial(mix, layer), *tensors, reference=partial(mix, plain), meshes=[sl.Mesh((2, 2))])


def test_bf16_experts_run_as_a_grouped_product():
    layer, index = experts_of(mixture(experts=8)).bfloat16(), routing(9, 5)
    assert experts_op._suits_grouped_kernel(layer.down_proj[0].cpu(), layer.down_proj.cpu())
    run_layer(layer, sl.Mesh(4), {"*": "S0RR"}, "S0R", index, rtol=0.03, atol=0.1)


def test_fully_sharded_experts_are_gathered_for_each_pass_and_not_kept(monkeypatch):
    layer, mesh, seen = experts_of(mixture()), sl.Mesh(4), []
    forward, backward = run_layer(layer, mesh, {"gate_up_proj": "RRS0", "down_proj": "RS0R"}, "S0R", routing(8, 4))
    lacking = 4 * 3 * WIDTH * HIDDEN * 4 * 3 / 4
    assert max(forward) == lacking and max(backward) == 2 * lacking

    def spy(rows, weights, *rest, original=experts_op._grouped_linear):
        seen.append(weakref.ref(weights.untyped_storage()))
        return original(rows, weights, *rest)

    monkeypatch.setattr(experts_op, "_grouped_linear", spy)
    sl.shard_module(layer, {"gate_up_proj": "RRS0", "down_proj": "RS0R"}, mesh)
    result = layer(*(sl.shard(x, "S0R", mesh) for x in (torch.randn(8, HIDDEN), routing(8, 4), torch.rand(8, CHOSEN))))
    assert result.requires_grad and seen and not any(storage() for storage in seen)


@pytest.mark.parametrize(
    ("kind", "options", "axes", "spec"),
    [
        ("mixtral", {}, {"experts": 1, "fully_sharded": (0, 1)}, "S01R"),
        ("qwen2_moe", {}, {"experts": 1, "fully_sharded": 0, "tensor": 1}, "S0R"),
        ("qwen3_moe", {"num_hidden_layers": 2, "mlp_only_layers": [0]}, {"experts": 0, "tensor": 1}, "S0S1"),
        ("granitemoe", {}, {"experts": 0, "fully_sharded": 1}, "S01R"),
    ],
)
def test_a_model_has_one_devices_losses_and_gradients(kind, options, axes, spec):
    plain, mesh = mixture(kind, 5, **options), sl.Mesh((2, 2))
    check_step(plain, sharded(plain, mesh, **axes), mesh, spec)


def test_with_checkpointing_and_jit():
    plain, mesh = mixture(), sl.Mesh(2)
    model = sharded(plain, mesh, experts=0, fully_sharded=0)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    check_step(plain, model, mesh, "S0R", sl.jit(model))  # `plain` runs after the trace, and must keep its balance loss


@pytest.mark.parametrize(("implementation", "itemsize"), [("eager", 2), ("grouped_mm", 4)])
def test_autocast_applies_where_it_does_on_one_device(implementation, itemsize):
    layer, index = experts_of(mixture(experts_implementation=implementation)), torch.tensor([[2, 3], [0, 1]])
    with torch.autocast(index.device.type, torch.bfloat16):
        _, backward = run_layer(layer, sl.Mesh(2), {"*": "S0RR"}, "S0R", index, rtol=0.05, atol=0.1)
    assert backward == (4 * HIDDEN * itemsize,) * 2


def test_second_derivatives_and_tangents():
    plain, mesh = mixture(experts_implementation="eager").model.layers[0].mlp, sl.Mesh(2)
    block, x = sl.shard_module(copy.deepcopy(plain), {"experts.*": "S0RR"}, mesh), torch.randn(3, 2, HIDDEN)
    tangents = []
    for module, given in ((block, sl.shard(x, "S0RR", mesh)), (plain, x)):
        first = torch.autograd.grad(module(given).sin().sum(), list(module.parameters()), create_graph=True)
        sum(grad.square().mean() for grad in first).backward()
        tangents.append(torch.func.jvp(module, (given,), (given.cos(),)))
    same((gradients(block), tangents[0]), (gradients(plain), tangents[1]), rtol=1e-3, atol=1e-3)


def test_a_saved_model_generates_under_other_specs(tmp_path):
    plain, mesh = mixture(output_router_logits=False, use_cache=True), sl.Mesh(2)
    sl.save(sharded(plain, mesh, tensor=0).state_dict(), tmp_path / "model")
    model = sharded(mixture(output_router_logits=False, use_cache=True), mesh, experts=0)
    sl.load(model.state_dict(), tmp_path / "model")
    ids, options = torch.randint(3, 37, (3, 4)), {"max_new_tokens": 2, "do_sample": False}
    same(model.generate(sl.shard(ids, "S0R", mesh), **options), plain.generate(ids, **options))


def test_a_copy_runs_its_own_weights():
    layer, file = sl.shard_module(experts_of(mixture()), {"*": "S0RR"}, sl.Mesh(2)), io.BytesIO()
    torch.save(layer, file)
    for other in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        torch.nn.init.zeros_(other.down_proj)
        assert not other(torch.randn(2, HIDDEN), routing(2, 4), torch.rand(2, CHOSEN)).full().any()


def test_specs_for_refuses_experts_that_a_model_lacks():
    with pytest.raises(sl.ShardingError, match="has none"):
        sl.recipes.specs_for(transformers.LlamaConfig(), experts=0)


@pytest.fixture(scope="module")
def real_size():
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=1)).bfloat16()
        ids = torch.empty(8, 4096, dtype=torch.long)
    return model, {"input_ids": ids, "labels": ids, "use_cache": False, "output_router_logits": True}


def test_price_counts_the_arithmetic_and_the_bytes_of_an_even_load(real_size):
    (model, batch), hardware = real_size, sl.Hardware()
    specs = sl.recipes.specs_for(model.config, experts=0)
    found = sl.price(model, (), sl.Mesh(8), specs, kwargs=batch, inputs={"input_ids": "S0R"})
    nodes, rows = [node for node in found.graph.nodes if node.op.startswith("experts")], 4096 * 2
    assert [node.module for node in nodes] == ["model.layers.0.mlp.experts"] * 2
    flops = 3 * 2 * rows * 3 * 4096 * 14336
    assert sum(node.compute_seconds for node in nodes) == pytest.approx(flops / hardware.flops, rel=0.01)
    received = sum(plan.received[0] for node in nodes for plan in node.plans)
    assert received == pytest.approx(4 * rows * 4096 * 2 * 7 / 8, rel=0.01)
    assert "forward" not in vars(experts_of(model))


def test_auto_shard_deals_out_the_experts(real_size):
    model, batch = real_size
    found = sl.auto_shard(model, (), sl.Mesh(8), kwargs=batch, inputs={"input_ids": "S0R"})
    assert [spec for name, spec in found.specs.items() if "experts" in name] == ["S0RR", "S0RR"]
    assert found.nodes is not None, "a standard recipe beat the search"


def on_real_ranks():
    check_dispatch(sl.Mesh(4), routing(32, 8), 8)
    check_dispatch(sl.Mesh(4), torch.tensor([[5, 4]]).repeat(8, 1), 8, sl.jit)
    mesh = sl.Mesh((2, 2))
    run_layer(experts_of(mixture(experts=3)), mesh, {"*": "S01RR"}, "S01R", routing(3, 3))
    for axes in ({"experts": 0, "fully_sharded": 0, "tensor": 1}, {"experts": 1, "fully_sharded": (0, 1)}):
        plain = mixture("qwen2_moe", 5)
        check_step(plain, sharded(plain, mesh, **axes), mesh, "S0S1")
