"""`memory=` meets a budget by recomputing, and changes no value."""

import copy
import functools
import gc
import itertools
import pickle
import random
import re
import weakref

import models
import pytest
import torch
import torch.distributed as dist
import transformers
from conftest import LONG
from helpers import exact, gradients, same
from placement import DEVICE
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from shardlang.graph.program import Compute
from shardlang.jit.lookahead import Lookahead
from shardlang.jit.lowering import Constraints
from shardlang.jit.min_cut import source_side
from shardlang.jit.recompute import Recomputation
from shardlang.jit.simplify import simplify
from shardlang.jit.tracing import trace

MESH = sl.Mesh((2, 2), names=("dp", "tp"))
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def smallest(attempt):
    """The budget that the error names when `attempt` is given one byte."""
    with pytest.raises(sl.ShardingError, match="smallest budget") as caught:
        attempt(1)
    return int(re.search(r"is (\d+) bytes", str(caught.value))[1])


def count(graph, *ops):
    return sum(any(op in node.op for op in ops) for node in graph.nodes)


def test_the_cut_is_that_of_brute_force():
    draw = random.Random(0)
    for _ in range(30):
        edges = [(a, b, draw.randrange(9)) for a, b in itertools.permutations(range(6), 2) if draw.random() < 0.5]
        sides = [{0, *inner} for size in range(5) for inner in itertools.combinations(range(1, 5), size)]
        best = min(sides, key=lambda side: sum(size for a, b, size in edges if a in side and b not in side))
        assert source_side(edges, 0, 5) == best


def test_the_pass_alone_saves_the_source_and_runs_each_op_once_when_it_is_needed():
    traced = simplify(trace(lambda x: x.sin().cos().exp().sum(), (sl.ones(6, "S0", MESH).requires_grad_(),), {}))
    forward, backward = (
        stage.program for stage in Lookahead(traced, [traced.forward.inputs[0].meta], Constraints()).usual_step()
    )
    recomputation = Recomputation(forward, 1, ())
    new_forward, new_backward = recomputation.applied(recomputation.producers[:3], backward)

    def ops(program):
        return [step.label().split(".")[1] for step in program.body if isinstance(step, Compute)]

    assert len(forward.outputs) == 4 and new_forward.outputs[1:] == forward.inputs
    assert ops(new_backward) == [*ops(backward)[:1], "sin", "cos", "exp", *ops(backward)[1:]]


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.up, self.down, self.norm, self.body = nn.Linear(6, 20), nn.Linear(20, 6), nn.BatchNorm1d(20), body
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.down(self.body(self, self.up(x)).tanh())


def writes(block, x):
    y = x.sin()
    early = y * 2  # it must not be made again from what y later becomes
    y[:, 3:7] *= 3
    return y.relu_() * early.sin()


def counts_calls(block, x):
    scaled = (x * block.calls.add(1)).sin()
    block.calls.add_(1)
    return scaled.cos()


BODIES = {
    "dropout": lambda block, x: nn.functional.dropout(x.sin(), 0.5).cos() * torch.rand_like(x),
    "writes": writes,
    "a buffer": counts_calls,
    "batch norm": lambda block, x: block.norm(x).sin(),
    "plain noise": lambda block, x: (x + torch.randn(x.shape)).sin(),
    "a checkpoint": lambda block, x: checkpoint(lambda y: y.cos().exp(), x.sin(), use_reentrant=False).sin(),
    "per-shard code": lambda block, x: sl.shard_map(lambda y: y.sin().exp(), ("S0R",), "S0R")(x.cos()).cos(),
}


@pytest.mark.parametrize("body", list(BODIES)[: None if LONG else 4])
@pytest.mark.parametrize(
    "specs", [{"*weight": "S0..."}, {"*up.*": "S1...", "*down.weight": "RS1"}, None][: 1 + 2 * LONG]
)
def test_the_least_memory_gives_the_same_bits(body, specs):
    first, x = nn.Sequential(*(Block(BODIES[body]) for _ in range(2))), torch.randn(301, 6)
    if specs is None and body in ("per-shard code", "batch norm"):
        pytest.skip("the first needs a mesh, and the second cannot run twice before backward on a batch that is whole")

    def run(memory):
        model = copy.deepcopy(first) if specs is None else sl.shard_module(copy.deepcopy(first), specs, MESH)
        given = x.clone() if specs is None else sl.shard(x, "S0R", MESH)
        jitted = sl.jit(model, memory=memory)
        torch.manual_seed(1)
        results = [jitted(given), jitted(given)]
        losses = [result.sum() for result in results]
        results[0].detach().zero_()  # nothing saves the result, so the caller may overwrite it
        for loss in (*losses, losses[0]):
            loss.backward(retain_graph=True)
        return (losses, gradients(model), dict(model.named_buffers()), torch.rand(1)), str(jitted).count(" = ")

    (found, more), (expected, fewer) = run(smallest(run)), run(None)
    exact(found, expected)
    assert more > fewer


def test_an_input_that_autograd_would_not_save_may_be_overwritten_and_other_results_have_gradients():
    def fn(x, w):
        hidden = ((x + 1).sin() * w).sin().cos().exp()
        return hidden.sin().cos().sin().sum(), hidden.sum(0)

    x, w = torch.randn(50, 4), torch.randn(4, requires_grad=True)
    own, weight = sl.shard(x, "S0R", MESH), sl.shard(w.detach(), "S1", MESH).requires_grad_()
    results = sl.jit(fn, memory=smallest(lambda memory: sl.jit(fn, memory=memory)(own, weight)))(own, weight)
    own.zero_()
    results[1].square().sum().backward()
    fn(x, w)[1].square().sum().backward()
    same(weight.grad, w.grad, **CLOSE)


LAYOUTS = [(1, 0, "S0S1"), (None, (0, 1), "S01R"), (1, None, "S0R"), (None, None, "S0S1")]
CASES = [("llama", LAYOUTS[0]), *(itertools.product(["gpt2", "bert", "t5", "mixtral"], LAYOUTS) if LONG else [])]


@pytest.mark.parametrize(("name", "layout"), CASES, ids=str)
def test_a_model_in_the_least_memory_is_right_and_sends_what_its_price_says(name, layout):
    plain, batch, (tensor, storage, rows) = models.build(name), models.batch(name, 5, 31), layout
    specs, inputs = sl.recipes.specs_for(plain.config, tensor, storage), dict.fromkeys(batch, rows)

    def price(memory):
        return sl.price(plain, (), MESH, specs, kwargs=batch, inputs=inputs, memory=memory)

    solution, model = price(smallest(price)), copy.deepcopy(plain)
    run = solution.apply(model)
    with sl.record() as graph:
        loss = run(**batch).loss
        loss.backward()
    expected = plain(**batch).loss
    expected.backward()
    same((loss, gradients(model)), (expected, gradients(plain)), **CLOSE)
    assert solution.peak == solution.memory < 0.9 * price(None).peak
    assert name == "mixtral" or graph.received == solution.received


def on_real_ranks():
    """Each rank plans by itself, with uneven rows and an uneven vocabulary."""
    layers = [layer for _ in range(3) for layer in (nn.Linear(9, 701), nn.GELU(), nn.Linear(701, 9))]
    plain, x, labels = nn.Sequential(*layers, nn.Linear(9, 2051)), torch.randn(151, 9), torch.randint(2051, (151,))
    mesh, specs = sl.Mesh((2, 2)), {"9.weight": "S1S0", "9.bias": "S1", "*.weight": "S0R"}
    model, given = sl.shard_module(copy.deepcopy(plain), specs, mesh, fully_sharded=0), sl.shard(x, "S0R", mesh)

    def step(memory):
        return sl.jit(lambda x: nn.functional.cross_entropy(model(x), labels), memory=memory)(given)

    with sl.record() as graph:
        loss, expected = step(smallest(step)), nn.functional.cross_entropy(plain(x), labels)
        loss.backward(), expected.backward()
    same((loss, gradients(model)), (expected, gradients(plain)), **CLOSE)
    assert count(graph, "gelu.") > 3 and count(graph, "log_softmax.") > 1


@pytest.mark.skipif(DEVICE != "cpu" or not LONG, reason="long profile, on the CPU's allocator")
@pytest.mark.parametrize(("dtype", "share"), [(None, 0.7), (None, 1), (torch.bfloat16, 0.85)])
def test_the_priced_peak_is_within_a_tenth_of_the_allocators(dtype, share):
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        sizes = {"vocab_size": 4096, "hidden_size": 120, "intermediate_size": 448, "use_cache": False}
        model, ids, mesh = models.build("llama", **sizes), torch.randint(4096, (16, 128)), sl.Mesh(4)
        batch, rows = ({"input_ids": value, "labels": value} for value in (ids, "S0R"))
        price = functools.partial(
            sl.price, model, (), mesh, {"*": "S0..."}, kwargs=batch, inputs=rows, compute_dtype=dtype
        )
        solution = price(memory=share * price().peak)
        run = solution.apply(model)
        run(**batch).loss.backward()
        model.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profile:
            run(**batch).loss.backward()
    finally:
        dist.destroy_process_group()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    held = 3 * sum(parameter.sharding.nbytes for parameter in model.parameters())  # with Adam's state
    assert solution.peak == pytest.approx(held + max(itertools.accumulate(changes)), rel=0.1)


@pytest.mark.parametrize("defers", [False, True][: 1 + LONG])
def test_a_whole_step_counts_the_gradients_of_its_earlier_micro_batches(defers):
    plain, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(512, 8)
    model, rows = sl.shard_module(copy.deepcopy(plain), {"*": "S0..."}, sl.Mesh(2)), sl.shard(x, "S0R", sl.Mesh(2))

    def step(model, x, zeroes):
        with sl.defer_gradients() if defers else torch.enable_grad():
            model(x).square().mean().backward()
        if zeroes:
            model.zero_grad()
        model(x).square().mean().backward()

    apart, added = (smallest(lambda memory: sl.jit(step, memory=memory)(model, rows, z)) for z in (True, False))  # noqa: B023
    weights = sum(p.nbytes for p in plain.parameters())
    assert 0.4 * weights < (added - apart) / (1 + defers) <= 0.5 * weights
    sl.jit(step, memory=added)(model, rows, False)
    step(plain, x, False)
    same(gradients(model), gradients(plain), **CLOSE)


def test_no_dropout_mask_waits_for_the_garbage_collector():
    mask = sl.zeros((6, 4), "S0R", MESH)
    shard = weakref.ref(mask._local.shards[0])
    gc.disable()
    try:
        mask.bernoulli_(0.5)
        del mask
        assert shard() is None
    finally:
        gc.enable()


def stack(blocks=6):
    with torch.device("meta"):
        layers = [layer for _ in range(blocks) for layer in (nn.Linear(512, 512), nn.GELU())]
        return nn.Sequential(*layers), torch.empty(1 << 16, 512)


@pytest.mark.parametrize("dtype", [torch.bfloat16, None][: 1 + LONG])
def test_cheap_ops_go_first_and_a_weight_is_not_gathered_again(dtype):
    (model, x), mesh = stack(9), sl.Mesh(4)

    def price(memory):
        return sl.price(model, x, mesh, {"*.weight": "S0R"}, inputs={0: "S0R"}, compute_dtype=dtype, memory=memory)

    free, least = price(None), smallest(price)
    loose, mild, tight = price(free.peak), price(0.8 * free.peak), price(least)
    assert loose.estimate == free.estimate and mild.peak <= 0.8 * free.peak and tight.peak <= least < 0.6 * free.peak
    assert count(free.graph, "mm") == count(mild.graph, "mm") < count(tight.graph, "mm") <= count(free.graph, "mm") + 9
    assert 9 < count(mild.graph, "gelu.") < 17
    # The first layer's weight alone has no gather in backward to share.
    assert mild.received == free.received and max(tight.received) <= max(free.received) + 512 * 512 * 3
    with pytest.raises(sl.ShardingError, match=f"is {least} bytes"):
        price(least - 1)


@pytest.mark.parametrize("memory", ["lots", -1, 0, float("nan")])
def test_a_budget_that_is_no_size_is_refused_at_once(memory):
    with pytest.raises(sl.ShardingError, match="write it like"):
        sl.jit(torch.sin, memory=memory)


def test_auto_shard_recomputes_what_no_specs_could_fit_and_its_file_keeps_the_budget(tmp_path):
    (model, x), mesh, hardware = stack(), sl.Mesh(2), sl.Hardware(optimizer_states=1)
    budget = int(0.8 * sl.price(model, x, mesh, {"*": "S0..."}, inputs={0: "S0R"}).peak)
    solution = sl.auto_shard(model, x, mesh, memory=budget, hardware=hardware)
    assert solution.peak <= budget and count(solution.graph, "gelu.") > 6 and count(solution.graph, "mm") == 17
    solution.save(tmp_path / "specs")
    loaded = sl.Solution.load(tmp_path / "specs")
    assert loaded == solution == pickle.loads(pickle.dumps(solution)) and loaded.memory == budget
    assert sl.price(model, x, mesh, loaded, hardware=hardware).estimate == solution.estimate


def test_a_solution_returns_logits_if_its_budget_has_room_for_them():
    plain, batch = models.build("llama", vocab_size=2048, num_hidden_layers=1), models.batch("llama", 4, 32)
    expected, options = plain(**batch), {"kwargs": batch, "inputs": dict.fromkeys(batch, "S0R")}
    peak = sl.price(plain, (), sl.Mesh(2), {}, **options).peak
    for memory, logits in [(peak, None), (4 * peak, expected.logits)]:
        found = sl.price(plain, (), sl.Mesh(2), {}, memory=memory, **options).apply(copy.deepcopy(plain))(**batch)
        same((found.loss, found.logits), (expected.loss, logits), **CLOSE)


def test_llama_3_8b_fits_in_50_gib_with_at_most_15_percent_more_arithmetic():
    layers, budget = (32, 50 << 30) if LONG else (2, 8 << 30)  # two layers, and all of the head
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8, "num_hidden_layers": layers}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, max_position_embeddings=8192))
        batch = dict.fromkeys(["input_ids", "labels"], torch.zeros(8, 8192, dtype=torch.long))
    options = {"kwargs": batch, "inputs": dict.fromkeys(batch, "S0R"), "compute_dtype": torch.bfloat16}
    free, fitted = (sl.price(model, (), sl.Mesh(8), {"*": "S0..."}, memory=m, **options) for m in (None, budget))
    assert free.peak > budget >= fitted.peak > 0.95 * budget
    assert fitted.compute_seconds <= 1.15 * free.compute_seconds and fitted.received == free.received
