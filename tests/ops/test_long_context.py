"""Attention with its sequence split: values, bytes, balance and memory."""

import copy

import models
import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import LONG
from helpers import gradients, same
from placement import DEVICE, default_device
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang import testing
from shardlang.jit import masks
from shardlang.ops import attention_blocks, attention_ways
from shardlang.ops.attention_schedule import CAUSAL, Split, overlap, schedule_of_band

SPLIT, SIZE, LENGTH = "RRS0R", 16, 256
RUNS = {"eager": lambda fn: fn, "jit": sl.jit}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it counts on the CPU's kernel, and on reading its mask")


@pytest.fixture
def small_blocks(monkeypatch):
    """So that short sequences take several rounds and strips, and lose their masks under `jit`."""
    monkeypatch.setattr(attention_ways, "MIN_ROUND_BYTES", 1)
    monkeypatch.setattr(attention_blocks, "MIN_STRIP", 3)
    monkeypatch.setattr(attention_blocks, "MAX_DRAWN", 16)
    monkeypatch.setattr(masks, "MIN_PADDED_KEYS", 1)


def distance(q, k):
    return torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)


def shown(q, k):
    """Some keys are hidden, the first two among them, so that under a causal mask some queries see nothing."""
    return (k.detach()[:, :1, None, :, 0] > -1) & (distance(q, k)[:1] <= -2)


def documents(q, k, length=7):
    ids = torch.arange(q.shape[2], device=q.device) // length
    return (distance(q, k) >= 0) & (ids[:, None] == ids)


MASKS = {
    "none": None,
    "causal": None,
    "padding": shown,
    "causal and padding": lambda q, k: (distance(q, k) >= 0) & shown(q, k),
    "window": lambda q, k: (distance(q, k) >= 0) & (distance(q, k) < 9),
    "window on both sides": lambda q, k: distance(q, k).abs() < 3,
    "packed": documents,
}


def attention(kind):
    def attend(q, k, v):
        mask = MASKS[kind] and MASKS[kind](q, k)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal", enable_gqa=True)

    return attend


def with_gradients(fn, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = fn(*inputs)
    return out, torch.autograd.grad(out.sin().sum(), inputs)


def check(fn, mesh, specs=(SPLIT,) * 3, heads=(3, 3), lengths=(19, 19), run=RUNS["eager"], dtype=None, **close):
    shapes = [(2, heads[0], lengths[0], 8), *[(2, heads[1], lengths[1], 8)] * 2]
    plain = [torch.randn(shape, dtype=dtype) for shape in shapes]
    with sl.record() as graph:
        found = with_gradients(run(fn), [sl.shard(x, spec, mesh) for x, spec in zip(plain, specs, strict=True)])
    same(found, with_gradients(fn, plain), **close or CLOSE)
    return found[0], graph


@pytest.mark.parametrize("kind", MASKS)
def test_values_and_gradients(kind, small_blocks):
    out, _ = check(attention(kind), sl.Mesh(4))
    assert str(out.spec) == SPLIT


@pytest.mark.parametrize("kind", ["causal", "window", "causal and padding", "packed"])
def test_values_and_gradients_under_jit(kind, small_blocks):
    _, graph = check(attention(kind), sl.Mesh(3), heads=(4, 2), run=sl.jit)
    assert any("window_attention" in node.op for node in graph.nodes) == (kind in ("window", "causal and padding"))


@pytest.mark.parametrize(
    ("specs", "heads", "lengths"),
    [
        (["RRS01R"] * 3, (2, 2), (19, 19)),  # one axis is traded, and the other makes a ring
        (["RRS10R"] * 3, (1, 1), (4, 4)),  # two ranks hold nothing
        (["RS1S0R", SPLIT, SPLIT], (5, 1), (11, 11)),  # one head of keys serves split heads
        (["RR(2*S0)R", "RRS0R+P1", "RRS1S0"], (1, 1), (12, 17)),
        ([SPLIT, "RRRR", "RRRR"], (1, 1), (17, 12)),
        (["RRRR", "RRS01R", "RRS01R"], (6, 3), (2, 29)),
    ],
)
def test_other_layouts(specs, heads, lengths, small_blocks):
    check(attention("causal"), sl.Mesh((3, 2)), specs, heads, lengths)


@on_the_cpu
def test_rows_that_are_wholly_at_a_huge_penalty():
    def attend(q, k, v):
        hidden = ~MASKS["causal and padding"](q, k)
        return F.scaled_dot_product_attention(q, k, v, hidden * torch.finfo(q.dtype).min)

    check(attend, sl.Mesh(4))


def test_half_precision_under_a_checkpoint():
    def attend(*qkv):
        return checkpoint(attention("causal"), *qkv, use_reentrant=False)

    for heads in ((3, 3), (4, 4)):
        check(attend, sl.Mesh(4), heads=heads, dtype=torch.bfloat16, atol=0.05, rtol=0.05)


@pytest.mark.skipif(DEVICE == "cpu", reason="the CPU has one kernel")
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("kind", ["causal", "packed"])
@pytest.mark.parametrize("kernel", ["CUDNN", "FLASH", "EFFICIENT"])
def test_each_kernel_of_a_gpu(kernel, kind, run):
    with sdpa_kernel([getattr(SDPBackend, f"{kernel}_ATTENTION"), SDPBackend.MATH]):
        check(attention(kind), sl.Mesh((4, 2)), run=RUNS[run], dtype=torch.float16, atol=0.02, rtol=0.02)


def test_every_strategy():
    testing.check_op(attention("causal"), *torch.randn(3, 1, 1, 5, 4, dtype=torch.float64), meshes=[sl.Mesh(2)])


def received(fn, ranks, heads, groups, queries=LENGTH, query_spec=SPLIT, trains=True):
    """The bytes into the busiest rank, in forward and in both passes."""
    mesh = sl.Mesh(ranks)
    q = sl.randn((1, heads, queries, SIZE), query_spec, mesh).requires_grad_(trains)
    k, v = (sl.randn((1, groups, LENGTH, SIZE), SPLIT, mesh).requires_grad_(trains) for _ in range(2))
    with sl.record() as both:
        with sl.record() as forward:
            out = fn(q, k, v)
        if trains:
            torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
    return max(forward.received), max(both.received)


def head_bytes(tokens):
    return 4 * SIZE * tokens


@pytest.mark.parametrize("run", RUNS)
def test_bytes_of_trading_the_sequence_for_heads(run):
    by_hand = 4 * 8 * head_bytes(LENGTH // 4) * 3 // 4  # the three operands and the result. Backward sends as much.
    forward, both = received(RUNS[run](attention("causal")), 4, 8, 8)
    assert forward == by_hand
    assert both <= 1.25 * 2 * by_hand


@pytest.mark.parametrize(("kind", "heads"), [("none", 9), ("causal", 3)])
def test_bytes_of_a_ring(kind, heads):
    by_hand = 2 * 3 * head_bytes(LENGTH) * 3 // 4  # the others' keys and values. Backward adds their gradients.
    forward, both = received(attention(kind), 4, heads, 3)
    assert forward <= 1.25 * by_hand and both <= 1.25 * 3 * by_hand


def test_bytes_of_one_query():
    by_hand = 2 * 4 * (SIZE + 2) * 3 // 4  # an all-reduce of the result, its weight and the highest score
    assert received(attention("none"), 4, 1, 1, queries=1, query_spec="RRRR", trains=False)[0] <= 1.25 * by_hand


@pytest.mark.parametrize("run", [pytest.param("eager", marks=on_the_cpu), "jit"])
def test_bytes_of_a_window(run):
    by_hand = 2 * 4 * head_bytes(8)  # the keys and values before a rank's first query
    assert received(RUNS[run](attention("window")), 4, 4, 4) == (by_hand, 3 * by_hand)


@on_the_cpu
@pytest.mark.parametrize("run", RUNS)
def test_bytes_of_packed_documents(run):
    by_hand = 2 * 4 * head_bytes(max(first % 7 for first in range(0, LENGTH, LENGTH // 4)))
    assert received(RUNS[run](attention("packed")), 4, 4, 4)[0] == by_hand  # the documents that a cut goes through


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
def test_causal_work_is_balanced_in_every_round(ranks):
    shards = tuple(range(1024 * rank, 1024 * (rank + 1)) for rank in range(ranks))
    found = schedule_of_band(Split((0,), shards, shards, room=4096), CAUSAL)
    assert max(sum(p.work for p in own) for own in found.portions) <= 1.01 * 1024 * 1024 * (ranks + 0.5) / 2
    for turn in range(found.rounds):
        arriving = [found.arriving(rank, turn) for rank in range(ranks)]
        work = [
            sum(len(p.rows) * len(overlap(*pair)) for p in own for pair in zip(keys, p.seen, strict=True))
            for own, keys in zip(found.portions, arriving, strict=True)
        ]
        assert max(work) <= 1.15 * sum(work) / ranks or ranks < 8  # with few ranks, a rank's own keys count for much
        assert max(sum(map(len, keys)) for keys in arriving) <= 4096 + ranks


def priced(ranks, length=1 << 17):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=384, intermediate_size=64, num_hidden_layers=1, num_attention_heads=3
    )
    with default_device("cpu"), torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config), torch.zeros(1, length, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    return sl.price(model, (), sl.Mesh(ranks), {}, kwargs=batch, inputs={"input_ids": "RS0", "labels": "RS0"})


@on_the_cpu
def test_a_ranks_memory_and_time_fall_with_the_number_of_ranks():
    eight = priced(8)
    assert not LONG or eight.peak <= 0.6 * priced(4).peak
    assert eight.peak <= 36 * 384 * 4 * (1 << 17) // 8  # in shards of an activation. Whole keys and values add 16.
    by_hand = 3.5 * 4 * 384 * (1 << 17) ** 2 / 2 / 8 / sl.Hardware().flops  # half of the scores, in both passes
    assert by_hand <= eight.compute_seconds <= 1.15 * by_hand


@pytest.mark.parametrize("run", RUNS if LONG else ["jit"])
def test_a_model_with_padding(run, small_blocks):
    plain, batch, mesh = models.build("llama", use_cache=False), models.batch("llama"), sl.Mesh(2)
    model = sl.shard_module(copy.deepcopy(plain), {}, mesh)
    losses = [RUNS[run](model)(**sl.shard(batch, "RS0", mesh)).loss, plain(**batch).loss]
    for loss in losses:
        loss.backward()
    same((losses[0], gradients(model)), (losses[1], gradients(plain)), **CLOSE)


def on_real_ranks():
    torch.manual_seed(0)
    line, square = sl.Mesh(4), sl.Mesh((2, 2))
    for kind in ("causal", "causal and padding", "packed"):
        check(attention(kind), line)
    check(attention("causal"), line, heads=(1, 1), lengths=(3, 3))
    check(attention("causal"), line, heads=(4, 4), run=sl.jit)
    check(attention("window"), line, run=sl.jit)
    check(attention("packed"), square, ["S1RS0R"] * 3, run=sl.jit)
    check(attention("padding"), square, ["RRRR", "RRS10R", "RRS10R"], lengths=(1, 29))
