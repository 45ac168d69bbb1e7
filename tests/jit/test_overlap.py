"""Communication hides behind compute: in the programs, when they run, and in the timeline that prices them."""

import copy
import re

import pytest
import torch
import transformers
from conftest import LONG
from helpers import gradients, same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardlang as sl
from shardlang.graph.program import Emit, StartBucket, WaitBucket
from shardlang.graph.timeline import COMPUTE
from shardlang.jit import planner
from shardlang.jit.overlap import Prefetch, overlap
from shardlang.runtime.interpreter import InFlightMoves
from shardlang.tensor import gradients as reducer

MIB = 1 << 20
# A gather or a reduction of a 4 MiB weight over two ranks takes 1 s, and nothing takes time but arithmetic.
TWO = sl.Mesh(2, links=[sl.Link(0, 2 * MIB)])
PREFETCHES = [Prefetch(0), Prefetch(1), Prefetch(3), Prefetch(1, True), Prefetch(2, True)]


def chain(product_seconds, specs, mesh=TWO, rows=64, **options):
    """Four products with weights of 4 MiB, and a batch that is split in two."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(4)))
        x = torch.empty(rows, 1024)
    hardware = sl.Hardware(flops=rows * 1024 * 1024 / product_seconds, bandwidth=1e30)
    return sl.price(model, x, mesh, specs, inputs={0: "S0R"}, hardware=hardware, **options)


@pytest.fixture
def force(monkeypatch):
    def forced(prefetch):
        monkeypatch.setattr(planner, "choose_prefetch", lambda *_: [prefetch, prefetch])

    return forced


@pytest.mark.parametrize(("product", "seconds"), [(3, 1 + 4 * 3), (0.25, 4 * 1 + 0.25)])
def test_only_the_first_gather_is_exposed_unless_the_link_is_slower_than_the_products(product, seconds):
    found = chain(product, {"*": "S0R"}, rows=8192, training=False)
    assert (found.seconds, found.compute_seconds) == pytest.approx((seconds, 4 * product))
    assert found.exposed_seconds == pytest.approx(seconds - 4 * product)
    assert found.graph.timeline.communication_seconds == pytest.approx(4)


@pytest.mark.parametrize(("product", "seconds"), [(3, 11 * 3 + 2), (0.25, 5 * 0.25 + 4 * 2)])
def test_gradients_are_reduced_while_backward_goes_on(force, product, seconds):
    """An all-reduce takes 2 s. There are 4 products in forward and 7 in backward, whose first makes a gradient."""
    force(Prefetch())
    assert chain(product, {}, rows=8192).seconds == pytest.approx(seconds)


def test_each_axis_has_its_own_link_and_each_link_carries_one_collective_at_a_time():
    class Both(nn.Module):
        def forward(self, x, y):
            return x.reshard("R"), y.reshard("R")

    mesh, x = sl.Mesh((2, 2), links=[sl.Link(0, 1024)] * 2), torch.empty(512)
    times = [sl.price(Both(), (x, x + 1), mesh, {}, inputs={0: "S0", 1: spec}).seconds for spec in ("S1", "S0")]
    assert times == pytest.approx([1, 2])


def test_memory_by_kind(force):
    force(Prefetch())
    found = chain(1, {"*": "S0R"}, rows=8192)
    memory, activation = found.graph.memory, 16 * MIB
    assert max(use.total for use in memory) == found.peak
    assert {(use.parameters, use.optimizer_state) for use in memory} == {(8 * MIB, 16 * MIB)}
    assert (memory[0].gradients, memory[-1].gradients) == (0, 8 * MIB)
    forward = [use for use in memory if not use.gradients]
    assert max(use.communication for use in forward) == 2 * 4 * MIB
    assert max(use.activations for use in forward) == 6 * activation  # the input, four results and the last gradient


def test_a_budget_pays_for_gathering_further_ahead_and_is_never_passed():
    """Three small products follow each large one, so one weight ahead leaves the link idle, and then the rank."""

    class Uneven(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({name: nn.Linear(1024, 1024, bias=False) for name in "abcdefgh"})

        def forward(self, x):
            rows = x[:, :256]
            for name, layer in self.layers.items():
                x, rows = (layer(x), rows) if name in "ae" else (x, layer(rows))
            return x.sum(1) + rows.sum(1)

    with torch.device("meta"):
        model, x = Uneven().requires_grad_(False), torch.empty(2, 4096, 1024)
    mesh = sl.Mesh(2, links=[sl.Link(0, 1e11)])

    def priced(memory):
        return sl.price(model, x, mesh, {"*": "S0R"}, inputs={0: "S0RR"}, fully_sharded=0, memory=memory)

    usual = priced(None)
    roomy, tight = priced(2 * usual.peak), priced(usual.peak - 1)
    assert roomy.exposed_seconds < 0.6 * usual.exposed_seconds and usual.exposed_seconds < tight.exposed_seconds
    assert tight.peak < usual.peak < roomy.peak and priced(roomy.peak - 1).peak < roomy.peak


def llama(layers, mesh, specs, rows, spec):
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes)
    with torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config).bfloat16(), torch.zeros(rows, 8192, dtype=torch.long)
    batch, hardware = {"input_ids": ids, "labels": ids, "use_cache": False}, sl.Hardware(flops=600e12)
    inputs = {"input_ids": spec, "labels": spec}
    return sl.price(
        model, (), mesh, specs or sl.recipes.specs_for(config, 0), kwargs=batch, inputs=inputs, hardware=hardware
    )


def test_at_real_size_full_sharding_hides_its_communication_and_tensor_parallelism_does_not():
    sharded = llama(32 if LONG else 4, sl.Mesh(8), {"*": "S0..."}, 8, "S0R")
    assert sharded.exposed_seconds < (0.1 if LONG else 0.3) * sharded.graph.timeline.communication_seconds
    tensor = llama(2, sl.Mesh(8), None, 1, "RR")
    assert tensor.exposed_seconds > 0.9 * tensor.graph.timeline.communication_seconds
    for found in (sharded, tensor):
        own = [span for span in found.graph.timeline.spans if span.lane == COMPUTE]
        assert sum(span.seconds for span in own) == pytest.approx(found.seconds) == own[-1].end


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(513), nn.Linear(513, 515), nn.Linear(515, 513)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def blocks(mesh, count=3, **options):
    """Their matrices are just too large to share a bucket. The first block runs twice."""
    torch.manual_seed(0)
    plain = nn.Sequential(first := Block(), first, *(Block() for _ in range(count - 1)))
    model, x = sl.shard_module(copy.deepcopy(plain), {"*": "S0..."}, mesh, **options), torch.randn(7, 513)
    return plain, model, x


def check_values(mesh, **options):
    plain, model, x = blocks(mesh)
    jitted = sl.jit(model, **options)
    for _ in range(2):  # the second adds to the gradients
        found, expected = jitted(sl.shard(x, "S0R", mesh)), plain(x)
        found.square().sum().backward()
        expected.square().sum().backward()
    same((found, gradients(model)), (expected, gradients(plain)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("prefetch", PREFETCHES, ids=str)
def test_any_prefetch_gives_one_devices_values(force, prefetch):
    force(prefetch)
    check_values(sl.Mesh(3))


def test_a_weight_is_not_gathered_before_it_is_written(force):
    class Decaying(Block):
        def forward(self, x):
            before = super().forward(x)
            self.up.weight.mul_(0.5)
            return super().forward(before)

    force(Prefetch(2, True))
    plain, x, mesh = nn.Sequential(Decaying(), Decaying()).requires_grad_(False), torch.randn(4096, 513), sl.Mesh(2)
    model = sl.shard_module(copy.deepcopy(plain), {"*": "S0..."}, mesh)
    jitted = sl.jit(model)
    same(jitted(sl.shard(x, "S0R", mesh)), plain(x), rtol=1e-4, atol=1e-4)
    assert "[515, 513] RR = wait" in str(jitted)


@pytest.mark.parametrize("compute_dtype", [None, torch.bfloat16])
def test_a_block_is_one_stretch_of_compute_and_equal_blocks_get_equal_schedules(monkeypatch, compute_dtype):
    seen = []
    monkeypatch.setattr(planner, "choose_prefetch", lambda stages, *_: seen.extend(stages) or [Prefetch()] * 2)
    with torch.device("meta"):
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(2048, 2048), nn.Tanh(), nn.Linear(2048, 2048)) for _ in range(8))
        )
    x = torch.empty(64, 2048, device="meta", dtype=compute_dtype)
    sl.price(model, x, TWO, {"*": "S0..."}, inputs={0: "S0R"}, compute_dtype=compute_dtype)
    for stage in seen:
        body = overlap(stage.program, Prefetch(1, True)).body
        text = "".join({StartBucket: "S", WaitBucket: "W", Emit: "E"}.get(type(step), ".") for step in body)
        stretches = re.findall(r"\.+W+E*S+", text)
        assert len(re.findall(r"\.+", text)) <= 8 + 2 and max(map(stretches.count, stretches)) >= 4, text


class Order(TorchDispatchMode):
    """Writes down products as `.`, and the starts and waits of large gathers (`G`, `g`) and reductions (`R`, `r`)."""

    def __init__(self, patch):
        super().__init__()
        self.text, letters, start, wait = "", {}, InFlightMoves.__init__, InFlightMoves.wait

        def started(moves, transport, jobs):
            route = jobs[0].plan
            large = route.communicates and max(route.src.nbytes, route.dst.nbytes) >= MIB
            letters[moves] = ("R" if route.src.pending else "G") if large else ""
            self.text += letters[moves]
            start(moves, transport, jobs)

        def waited(moves):
            self.text += letters[moves].lower()
            return wait(moves)

        patch.setattr(InFlightMoves, "__init__", started)
        patch.setattr(InFlightMoves, "wait", waited)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if sl.ShardedTensor in types:
            return NotImplemented
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not self.text.endswith("."):
            self.text += "."
        return op(*args, **kwargs or {})


def check_order(mesh, patch):
    patch.setattr(planner, "choose_prefetch", lambda *_: [Prefetch(1, True)] * 2)
    patch.setattr(reducer, "IN_FLIGHT_BYTES", MIB)
    torch.manual_seed(0)
    model = sl.shard_module(nn.Sequential(Block(), Block(), Block()), {"*": "S0..."}, mesh)
    jitted, x = sl.jit(lambda x: model(x).square().sum()), sl.randn((8, 513), "S0R", mesh)
    jitted(x).backward()
    with Order(patch) as order:
        loss = jitted(x)
        order.text += " "
        loss.backward()
    assert order.text == "GGggGG.ggGG.gg. GGggGG.ggRRGG.ggrrRR.rrRRrr"


def test_when_it_runs_each_start_comes_before_a_blocks_products_and_its_wait_after(monkeypatch):
    check_order(sl.Mesh(2), monkeypatch)


def on_real_ranks():
    with pytest.MonkeyPatch.context() as patch:
        check_order(sl.Mesh(4), patch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "choose_prefetch", lambda *_: [Prefetch(2, True)] * 2)
        check_values(sl.Mesh((2, 2)))
