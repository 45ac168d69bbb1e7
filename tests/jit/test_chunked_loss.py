"""An output layer and its cross-entropy run in chunks, and give one device's loss and gradients."""

import copy
import math

import models
import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import LONG
from helpers import gradients, same
from torch import nn

import shardlang as sl

MESH = sl.Mesh((2, 2), names=("dp", "tp"))
CLASSES = 4099
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def largest_logits(graph, width):
    """The most elements that a rank makes of a matrix of rows by classes. The weight's shape is not one."""
    layouts = [x for node in graph.nodes if node.allocated for x in node.strategy.results]
    logits = [x for x in layouts if CLASSES in x.shape and width not in x.shape]
    return max(math.prod(x.local_shape(0)) for x in logits)


def products(graph):
    """The multiplications of the fullest rank."""
    nodes = [node for node in graph.nodes if node.op in ("aten.mm.default", "aten.addmm.default")]
    shapes = [[route.dst.local_shape(0) for route in node.strategy.plans[-2:]] for node in nodes]
    return sum(math.prod(left) * right[1] for left, right in shapes)


def recorded(loss_of):
    with sl.record() as graph:
        loss = loss_of()
        (loss * 0.3).sum().backward()
    return loss, graph


def check_model(name, layout, **options):
    plain, batch = models.build(name, vocab_size=CLASSES, num_hidden_layers=1), models.batch(name, 5, 29)
    batch["labels"] = torch.where(batch["labels"] < 0, -100, batch["labels"] * 113)
    tensor, storage, rows = layout
    model = sl.shard_module(copy.deepcopy(plain), sl.recipes.specs_for(plain.config, tensor, storage), MESH)
    given = {key: sl.shard(x, rows, MESH) for key, x in batch.items()}
    loss, chunked = recorded(lambda: sl.jit(lambda b: model(**b, **options).loss)(given))
    same((loss, gradients(model)), (recorded(lambda: plain(**batch, **options).loss)[0], gradients(plain)), **CLOSE)
    _, whole = recorded(lambda: sl.jit(model)(**given, **options).loss)
    width = plain.config.hidden_size
    assert largest_logits(chunked, width) < 0.6 * largest_logits(whole, width)
    assert products(chunked) <= products(whole) and max(chunked.received) <= max(whole.received)


LAYOUTS = [(None, (0, 1), "S01R"), (1, 0, "S0S1"), (1, None, "S0R"), (None, None, "S0S1"), (1, None, "RR")]
NAMES = ["llama", "smollm", "bert", "gpt2", "t5"]
CASES = [(name, way) for i, name in enumerate(NAMES) for j, way in enumerate(LAYOUTS) if LONG or i == j < 2]


@pytest.mark.parametrize(("name", "layout"), CASES, ids=str)
def test_an_unedited_model_takes_no_more_products_or_bytes(name, layout):
    check_model(name, layout, **{"num_items_in_batch": torch.tensor(77)} if name == "llama" else {})


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def clamped_gradient(logits, labels):
    logits.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    return flat(logits, labels)


CHUNKED = {
    "sum": lambda logits, labels: flat(logits, labels, reduction="sum", ignore_index=7) / 9,
    "class weights": lambda logits, labels: flat(logits, labels, weight=torch.arange(CLASSES) % 3.0),
    "shifted": lambda logits, labels: flat(logits[:, :-1].contiguous(), labels[:, 1:]),
    "transposed": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "soft cap": lambda logits, labels: flat(torch.tanh(logits / 2) * 2, labels),
    "smoothed": lambda logits, labels: flat(logits, labels, label_smoothing=0.1, ignore_index=7),
    "all ignored": lambda logits, labels: flat(logits, labels * 0 - 100),
    "none counted": lambda logits, labels: flat(logits, labels * 0 - 100, reduction="sum") / (labels < 0).sum(),
}
WHOLE = {
    "each row": lambda logits, labels: flat(logits, labels, reduction="none").square(),
    "smoothed and weighted": lambda logits, labels: flat(
        logits, labels, label_smoothing=0.1, weight=torch.ones(CLASSES)
    ),
    "z-loss": lambda logits, labels: flat(logits, labels) + logits.logsumexp(-1).square().mean(),
    "rows reordered": lambda logits, labels: flat(logits.transpose(0, 1), labels.t()),
    "scaled by row": lambda logits, labels: flat(logits * (labels % 3).unsqueeze(-1), labels),
    "written to": lambda logits, labels: flat(logits.div_(2), labels),
    "hooked": clamped_gradient,
}


def head_and_batch(rows, dtype=torch.float32, length=23):
    labels = torch.randint(CLASSES, (rows, length))
    labels[0, :3] = 7
    return nn.Linear(8, CLASSES, dtype=dtype), torch.randn(rows, length, 8, dtype=dtype, requires_grad=True), labels


@pytest.mark.parametrize("name", [*CHUNKED, *WHOLE])
def test_a_users_loss(name):
    (plain, x, labels), loss_of = head_and_batch(4 if name == "transposed" else 3), (CHUNKED | WHOLE)[name]
    mesh = sl.Mesh((4, 2))  # with three rows, two ranks have none
    head = sl.shard_module(copy.deepcopy(plain), {"*": "S1..."}, mesh)
    x, labels = x.detach().repeat(1, 2, 1).requires_grad_(), labels.repeat(1, 2)
    own = sl.shard(x.detach(), "S0RR", mesh).requires_grad_()
    loss, graph = recorded(lambda: sl.jit(lambda x, y: loss_of(head(x), y))(own, sl.shard(labels, "S0R", mesh)))
    expected, _ = recorded(lambda: loss_of(plain(x), labels))
    same((loss, own.grad, gradients(head)), (expected, x.grad, gradients(plain)), **CLOSE)
    assert (largest_logits(graph, 8) < 46 * 2050) == (name in CHUNKED)


@pytest.mark.parametrize("specs", [{"*": "S1..."}, {"*": "S0..."}][: 1 + LONG])
def test_under_a_budget_a_loss_for_each_row_makes_its_chunks_again_in_backward(specs):
    (plain, x, labels), mask = head_and_batch(5), torch.rand(5, 22)
    head = sl.shard_module(copy.deepcopy(plain), specs, MESH)
    own = sl.shard(x.detach(), "S0RR", MESH).requires_grad_()

    def loss_of(head, x):
        return (
            F.cross_entropy(head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="none").view(5, 22) * mask
        )

    loss, graph = recorded(lambda: sl.jit(loss_of, memory=(1400 if specs["*"] == "S1..." else 2200) << 10)(head, own))
    expected, _ = recorded(lambda: loss_of(plain, x))
    same((loss, own.grad, gradients(head)), (expected, x.grad, gradients(plain)), **CLOSE)
    assert largest_logits(graph, 8) < 25 * 2050


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_gradients_are_nearly_as_exact_as_one_devices_and_a_kept_graph_runs_again(dtype):
    plain, x, labels = head_and_batch(7, dtype)
    wide, head = copy.deepcopy(plain).double(), sl.shard_module(copy.deepcopy(plain), {"*": "S0..."}, sl.Mesh(2))
    loss = sl.jit(lambda x: flat(head(x).float(), labels))(sl.shard(x.detach(), "S0RR", sl.Mesh(2)))
    for loss_of in (lambda: loss, lambda: flat(plain(x).float(), labels), lambda: flat(wide(x.double()), labels)):
        for _ in range(2):
            (loss_of() * 100).backward(retain_graph=True)
    for found, narrow, exact in zip(head.parameters(), plain.parameters(), wide.parameters(), strict=True):
        assert (found.grad.full() - exact.grad).norm() < 3 * (narrow.grad - exact.grad).norm()


def test_a_loss_without_gradients_and_a_frozen_head():
    plain, x, labels = head_and_batch(5)
    head = sl.shard_module(copy.deepcopy(plain).requires_grad_(False), {"*": "S1..."}, MESH)
    run, own = sl.jit(lambda x: flat(head(x), labels)), sl.shard(x.detach(), "S0RR", MESH).requires_grad_()
    with torch.no_grad(), sl.record() as evaluation:
        same(run(own), flat(plain(x), labels))
    _, training = recorded(lambda: run(own))
    recorded(lambda: flat(plain(x), labels))
    same(own.grad, x.grad, **CLOSE)
    assert products(training) == 2 * products(evaluation) and largest_logits(evaluation, 8) < 69 * 2050


def test_price_leaves_out_the_logits_that_a_model_returns_beside_its_loss():
    config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=1, hidden_size=256, intermediate_size=256)
    with torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config), torch.zeros(2, 8192, dtype=torch.long)
    options = {"kwargs": {"input_ids": ids, "labels": ids}, "inputs": {"input_ids": "S0R", "labels": "S0R"}}
    found = sl.price(model, (), MESH, sl.recipes.specs_for(config, 1, 0), **options)
    assert found.peak - found.estimate.state < 0.6 * (8192 * 128256 // 2 * 4)
