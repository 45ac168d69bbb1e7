"""A step on the device reads nothing on the host, names the user's lines, and keeps replicas equal."""

import concurrent.futures
import contextlib
import copy
import inspect
import warnings

import models
import pytest
import torch
import torch.nn.functional as F
from helpers import exact, gradients, no_host_reads, same
from placement import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardlang as sl

MESH = sl.Mesh((2, 2), device=DEVICE)
RUNS = {"eager": lambda fn: fn, "jit": sl.jit}


def test_a_read_on_the_host_is_noticed():
    with pytest.raises((AssertionError, RuntimeError)), no_host_reads():
        sl.ones((4,), "S0", MESH).sum().item()


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(("name", "fully_sharded"), [("gpt2", None), ("smollm", 0), ("bert", None)])
def test_a_steady_step_reads_nothing_on_the_host(name, fully_sharded, run):
    model = models.build(name, dropout=0.1, pad_token_id=None)  # with one, GPT-2 itself looks for it in the ids
    sl.shard_module(model, sl.recipes.specs_for(model.config, 1, fully_sharded), MESH)
    optimizer, forward = torch.optim.AdamW(model.parameters()), RUNS[run](model)
    batch = {key: x.to(DEVICE) for key, x in models.batch(name, padded=False).items()}
    for watched in (contextlib.nullcontext, no_host_reads):
        with watched():
            forward(**{key: sl.shard(x, "S0R", MESH) for key, x in batch.items()}).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def test_a_fused_optimizer():
    plain = nn.Linear(5, 3)
    model = sl.shard_module(copy.deepcopy(plain), {"weight": "S0S1"}, MESH)
    for module in (model, plain):
        module(torch.ones(5, device=module.weight.device)).square().sum().backward()
        torch.optim.AdamW(module.parameters(), fused=True).step()
    same(model.state_dict(), plain.state_dict())


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


@pytest.mark.filterwarnings("ignore::shardlang.FallbackWarning")
def test_backwards_thread_names_the_users_line():
    x = sl.randn((6, 2), "S0R", MESH, requires_grad=True)
    y = torch.pdist(x).sum()
    with warnings.catch_warnings(record=True, action="always") as caught, sl.record() as graph:
        line = next_line()
        y.backward()
    assert caught and all(line in str(warning.message) for warning in caught)
    assert {node.line.rpartition(":")[0] for node in graph.nodes} == {__file__}


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputed_op_is_recorded_under_its_own_module(reentrant):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 4), nn.Softplus())
    sl.shard_module(model, {}, MESH)
    x = sl.ones((4, 4), "S0R", MESH, requires_grad=True)

    def step():
        with sl.record() as graph:
            checkpoint(model, model(x) * 2, use_reentrant=reentrant).sum().backward()
        return {(node.op, node.module) for node in graph.nodes if "_backward" in node.op}

    # Each thread numbers autograd's nodes by itself. From a new one, the numbers are those of backward's thread.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        found = pool.submit(step).result()
    assert found == {
        (f"aten.{op}_backward.default", f"{i}") for op, i in [("tanh", 1), ("sigmoid", 3), ("softplus", 5)]
    }


@pytest.mark.parametrize("draw", [torch.rand_like, lambda x: F.dropout(x, 0.5)])
def test_a_custom_op_that_draws_on_the_device_is_seeded_by_shard(draw):
    noisy, x = [], sl.ones((256,), "S0", sl.Mesh((2, 2)))
    op = sl.sharded_op("b -> b")(lambda x: x + draw(x) if noisy else x + 1)
    exact(op(x), torch.full((256,), 2.0))
    noisy.append(True)
    first, replica, other, _ = op(x).shards
    assert torch.equal(first, replica) and not torch.equal(first, other)


def test_a_kernel_that_draws_for_itself_is_seeded_alike_on_replicas():
    first, *others = torch.poisson(sl.full((64,), 9.0, "R", MESH)).shards
    assert all(torch.equal(first, other) for other in others)


IDS = torch.randint(8, (4096,), generator=torch.Generator().manual_seed(0))
pick = sl.sharded_op("r d, n -> n d", whole="r")(lambda x, ids: x.index_select(0, ids))


def attention(x, ids):
    q = x[None, None].repeat(1, 2, 1, 2).to(torch.float16 if x.is_cuda else x.dtype)
    return F.scaled_dot_product_attention(q, q, q).float()


@pytest.mark.filterwarnings("ignore::shardlang.FallbackWarning")
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("spec", ["RR", "RS0"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, ids: x.index_select(0, ids),
        lambda x, ids: x[ids],
        lambda x, ids: x.gather(0, ids[:, None].expand(-1, 8)),
        lambda x, ids: x.index_add(0, ids[:8], x),
        lambda x, ids: F.embedding(ids, x),
        lambda x, ids: F.adaptive_avg_pool2d(x[None], (5, 3)),
        lambda x, ids: F.pad(x, (3, 3), "reflect"),
        pick,
        attention,
    ],
)
def test_replicas_of_a_gradient_have_the_same_bits(fn, spec, run):
    plain = torch.randn(8, 8, requires_grad=True)
    x = sl.shard(plain.detach(), spec, MESH).requires_grad_()
    RUNS[run](lambda x, ids: fn(x, ids).sin().mean())(x, IDS.to(DEVICE)).backward()
    fn(plain, IDS).sin().mean().backward()
    same(x.grad, plain.grad, rtol=1e-2, atol=1e-4)
    assert torch.equal(*x.grad.shards[:2]) and torch.equal(*x.grad.shards[2:])
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("run", RUNS)
def test_replicas_of_a_models_parameters_stay_equal(run):
    plain, batch = models.build("smollm"), models.batch("smollm")
    model = sl.shard_module(copy.deepcopy(plain), {}, MESH)
    RUNS[run](model)(**{key: sl.shard(x, "S0R", MESH) for key, x in batch.items()}).loss.backward()
    plain(**batch).loss.backward()
    same(gradients(model), gradients(plain), rtol=1e-3, atol=1e-5)
    assert all(torch.equal(grad.shards[0], shard) for grad in gradients(model).values() for shard in grad.shards)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_a_recurrent_cell(kind, run):
    def two_steps(cell, x):
        return cell(x, cell(x))[0].square().sum()

    plain, x = kind(4, 6), torch.randn(5, 4)
    cell = sl.shard_module(copy.deepcopy(plain), {"*": "S1..."}, MESH)
    losses = RUNS[run](two_steps)(cell, sl.shard(x, "S0R", MESH)), two_steps(plain, x)
    for loss in losses:
        loss.backward()
    same((losses[0], gradients(cell)), (losses[1], gradients(plain)), rtol=1e-3, atol=1e-5)
