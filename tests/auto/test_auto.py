"""`auto_shard` finds the optimum, and predicts what then happens."""

import contextlib
import copy
import functools
import itertools
import re
import weakref

import models
import numpy as np
import pytest
import torch
import transformers
from conftest import LONG
from helpers import Ranks, gradients, same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardlang as sl
from shardlang.auto import solver
from shardlang.auto.problem import Problem
from shardlang.auto.space import Space
from shardlang.auto.step import TracedStep

MESH = sl.Mesh((2, 2), names=("dp", "tp"))
SLOW = sl.Hardware(flops=1e10, bandwidth=1e9)  # so that tiny models are worth splitting
SIZES = {"gpt2": (32, 4), "llama": (48, 6), "bert": (32, 4)}
four = Ranks(4)


def mlp(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


@pytest.mark.parametrize("share", [None, 0.6, 0.2, 0])
@pytest.mark.parametrize(("model", "training"), [(nn.Linear(6, 64, bias=False), True), (mlp(8, 64)[:2], False)])
def test_the_optimum_is_that_of_brute_force(model, training, share):
    x = torch.randn(16, next(model.parameters()).shape[1])
    costs = Problem(Space(TracedStep(model, (x,), {}, sl.Mesh(2), training, SLOW), {}, {})).costs
    every = list(itertools.product(*(range(len(row)) for row in costs.seconds)))
    times, memories = (np.array(list(map(measure, every))) for measure in (costs.time_of, costs.memory_of))
    budget = None if share is None else memories.min() + share * np.ptp(memories)
    chosen = solver.solve(costs, budget, 60, gap=0).chosen
    assert len(every) > 100 and solver.smallest(costs) == memories.min()
    assert costs.memory_of(chosen) <= (budget or np.inf)
    assert costs.time_of(chosen) == pytest.approx(times[memories <= (budget or np.inf)].min(), rel=1e-6)


class Allocations(TorchDispatchMode):
    """Follows the memory of the plain tensors that ops make, which on a real rank are its shards."""

    now = peak = 0

    def __init__(self):
        super().__init__()
        self.seen = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if sl.ShardedTensor in types:
            return NotImplemented
        result = op(*args, **kwargs or {})
        self.add(tree_leaves(result))
        return result

    def add(self, tensors):
        for storage in (t.untyped_storage() for t in tensors if type(t) is torch.Tensor):
            if storage not in self.seen:
                self.seen.add(storage)
                self.change(storage.nbytes())
                weakref.finalize(storage, self.change, -storage.nbytes())

    def change(self, nbytes):
        self.now += nbytes
        self.peak = max(self.peak, self.now)


def build(name):
    width, heads = SIZES[name]
    return models.build(name, hidden_size=width, num_attention_heads=heads), models.batch(name, 8, 16)


def standard(plain, batch, mesh):
    plans = [({}, "S01R"), ({"*": "S01..."}, "S01R"), (sl.recipes.specs_for(plain.config, 1), "S0R")]
    return [
        sl.price(plain, (), mesh, s, kwargs=batch, inputs=dict.fromkeys(batch, rows), hardware=SLOW)
        for s, rows in plans
    ]


@functools.cache
def solved(name):
    plain, batch = build(name)
    rivals = standard(plain, batch, MESH)
    budgets = [None, min(rival.peak for rival in rivals)]
    return rivals, {
        budget: sl.auto_shard(plain, (), MESH, kwargs=batch, memory=budget, hardware=SLOW) for budget in budgets
    }


@pytest.mark.parametrize("name", SIZES)
def test_a_solution_is_right_sends_what_it_predicts_and_beats_the_standard_plans(name):
    rivals, solutions = solved(name)
    for budget, solution in solutions.items():
        plain, batch = build(name)
        model = copy.deepcopy(plain)
        run = solution.apply(model)
        with sl.record() as graph:
            loss = run(**batch).loss
            loss.backward()
        expected = plain(**batch).loss
        expected.backward()
        same((loss, gradients(model)), (expected, gradients(plain)), rtol=1e-3, atol=1e-4)
        assert graph.received == solution.received and max(graph.received) > 0
        assert solution.peak <= (budget or np.inf)
        assert all(solution.seconds <= rival.seconds for rival in rivals if rival.peak <= (budget or np.inf))


@four
def test_real_ranks_agree_on_a_solution_whose_peak_is_within_a_fifth_of_the_measured_one():
    for name in SIZES if LONG else ["llama"]:
        model, batch = build(name)
        solution = sl.auto_shard(model, (), sl.Mesh((2, 2), device="cpu"), kwargs=batch, hardware=SLOW)
        run, allocations = solution.apply(model), Allocations()
        optimizer = torch.optim.Adam(model.parameters())
        for following in (contextlib.nullcontext(), allocations):
            state = [*model.parameters(), *(t for s in optimizer.state.values() for t in s.values() if t.ndim)]
            allocations.add(t.detach().local for t in state)
            with following:
                run(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        peaks = [None] * 4
        torch.distributed.all_gather_object(peaks, (allocations.peak, solution))
        assert solution.peak == pytest.approx(max(peak for peak, _ in peaks), rel=0.2)
        assert len({solution for _, solution in peaks}) == 1


def test_data_parallel_for_a_large_batch_and_sharded_weights_as_the_budget_tightens():
    with torch.device("meta"):
        model, x = nn.Sequential(*(mlp(256, 1024) for _ in range(8))), torch.empty(16384, 256)
    free = sl.auto_shard(model, (x,), MESH)
    assert set(free.specs.values()) == {"R", "RR"} and free.inputs == {"0": "S01R"}
    with pytest.raises(sl.ShardingError, match="smallest budget") as caught:
        sl.auto_shard(model, (x,), MESH, memory="1 MiB")
    least = int(re.search(r"is (\d+) bytes", str(caught.value))[1])
    states = [sl.auto_shard(model, (x,), MESH, memory=budget) for budget in ((free.peak + least) // 2, least)]
    assert free.estimate.state >= states[0].estimate.state > states[1].estimate.state and states[1].peak <= least
    assert sl.auto_shard(model, (x,), MESH, training=False).peak < min(least, free.peak / 4)


def test_it_finds_fused_qkv_whole_groups_of_heads_and_sequence_parallelism():
    mesh, ids = sl.Mesh(2), torch.zeros(1, 64, dtype=torch.long)
    options = {"kwargs": {"input_ids": ids, "labels": ids.clone(), "use_cache": False}}
    with torch.device("meta"):
        gpt2 = models.build("gpt2", hidden_size=4096, num_attention_heads=64)
        smollm = models.build("smollm", hidden_size=63 * 64, num_attention_heads=63, num_key_value_heads=21)
    assert sl.auto_shard(gpt2, (), mesh, **options).specs["transformer.h.*.attn.c_attn.weight"] == "R(3*S0)"
    assert sl.auto_shard(smollm, (), mesh, **options).specs["model.layers.*.self_attn.q_proj.weight"] == "(S0*192)R"
    block = nn.Sequential(nn.LayerNorm(16), *mlp(16, 64))
    assert sl.auto_shard(block, (torch.empty(1, 1 << 16, 16, device="meta"),), mesh).inputs == {"0": "RS0R"}


def test_pins_hold_and_a_saved_solution_runs(tmp_path):
    plain, x = mlp(8, 32), torch.randn(12, 8)
    solution = sl.auto_shard(
        plain, x, MESH, pins={"0.w*": "S{tp}R"}, inputs={0: "RS0"}, outputs={0: "S10R"}, hardware=SLOW
    )
    assert (solution.specs["0.weight"], solution.inputs) == ("S1R", {"0": "RS0"})
    solution.save(path := tmp_path / "mlp.specs")
    assert sl.Solution.load(path) == solution
    path.write_bytes(
        b"\xef\xbb\xbf" + path.read_bytes().replace(b"0.weight = S1R", b"0.weight: s0, r").replace(b"\n", b"\r\n")
    )
    run = sl.Solution.load(path).apply(model := copy.deepcopy(plain))
    for given in (x, sl.shard(x, "S0R", MESH), x[:5]):
        same(run(given), plain(given))
    assert (str(run(x).spec), model[0].weight.spec) == ("S10R", sl.S0R)


@pytest.mark.parametrize(
    "text",
    [
        "*.weight = S0R\n\n# a note\n*.bias = S1  # another",
        '{"*.weight": "S0 R", "*.bias": "S1"}',
        "{\n  '*.weight': 's0, r',\n  '*.bias': 'S1',\n}",
        "[Specs]\n*.weight\tS0R\n*.bias S1",
        "*.weight,S0R\r\n*.bias,S1\r\n",
        "\ufeff*.weight;S0R\n*.bias;S1",
        '# a note\n{\n  "*.weight": "S0R",\n  "*.bias": "S1"\n}',
        '# a note\n{"*.weight": "S0R", "*.bias": "S1"}  # see http://a // b',
    ],
)
def test_spec_files_as_people_write_them(text, tmp_path):
    (tmp_path / "specs").write_text(text, "utf-8")
    assert sl.Solution.load(tmp_path / "specs", MESH).specs == {"*.weight": "S0R", "*.bias": "S1"}


@pytest.mark.parametrize("text", ["", "# a note\n", "{}", "shardlang solution 1\nmesh = 2x2\n[specs]"])
def test_a_file_with_no_specs_is_warned_of(text, tmp_path):
    (tmp_path / "specs").write_text(text)
    with pytest.warns(UserWarning, match="no specs, so everything will be replicated"):
        assert not sl.Solution.load(tmp_path / "specs", MESH).specs


def test_a_comma_inside_a_spec_does_not_part_the_line(tmp_path):
    (tmp_path / "specs").write_text("*.weight S{dp,tp}R")
    assert sl.Solution.load(tmp_path / "specs", MESH).specs == {"*.weight": "S{dp,tp}R"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"shardlang solution 4\n", "version 4"),
        (b"a = S0\nb = S7", "line 2"),
        (b"a = S0\na = S1", "another value"),
        (b"weight", "has no spec"),
        (b"[estimate]\npeak = 3", "missing or malformed"),
        ("a = S0".encode("utf-16"), "UTF-8"),
        (b"#" * (9 << 20), "larger than"),
        (b'\n{\n  // a note\n  "a": "S0"\n}', "line 3: a comment cannot start with //"),
        (b'{"a": "S0", /* a note */ "b": "S1"}', r"comment cannot start with /\*"),
        (b"; S0", "comment cannot start with ;"),
        (b'{"specs": {"a": "S0"}}', "nested JSON"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_with_the_cause(data, cause, tmp_path):
    (tmp_path / "specs").write_bytes(data)
    with pytest.raises(sl.ShardingError, match=cause):
        sl.Solution.load(tmp_path / "specs", MESH)


@four
def test_links_are_measured_alike_on_all_ranks():
    found = [None] * 4
    torch.distributed.all_gather_object(found, sl.measure(sl.Mesh((2, 2))))
    assert len(set(found)) == 1 and found[0][0].links != MESH.links


@pytest.mark.skipif(not LONG, reason="long profile")
def test_on_four_axes_the_answer_is_right_and_no_recipe_that_fits_is_faster():
    (plain, batch), mesh = build("llama"), sl.Mesh((2, 2, 2, 2))
    recipes = [({}, "S0123R"), ({"*": "S0123..."}, "S0123R"), ({"*": "S23..."}, "S0123R")]
    recipes += [(sl.recipes.specs_for(plain.config, 3, 2), rows) for rows in ("S012R", "S012S3")]
    options = {"kwargs": {name: x.repeat(2, 1) for name, x in batch.items()}, "hardware": SLOW}
    rivals = [sl.price(plain, (), mesh, specs, inputs=dict.fromkeys(batch, rows), **options) for specs, rows in recipes]
    budget = sorted(rival.peak for rival in rivals)[2]
    solution = sl.auto_shard(plain, (), mesh, memory=budget, **options)
    assert solution.peak <= budget and solution.seconds <= min(r.seconds for r in rivals if r.peak <= budget)
    same(solution.apply(copy.deepcopy(plain))(**options["kwargs"]).loss, plain(**options["kwargs"]).loss)


def test_the_tensor_parallel_recipes_of_any_architecture_are_tried():
    config = transformers.GPTNeoXConfig(hidden_size=2048, intermediate_size=8192, num_attention_heads=32)
    config.num_hidden_layers, config.vocab_size, mesh = 12, 32000, sl.Mesh((2, 4))
    with torch.device("meta"):
        model, ids = transformers.GPTNeoXForCausalLM(config).bfloat16(), torch.zeros(4, 1024, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    specs = sl.recipes.specs_for(config, tensor=0, fully_sharded=1)
    by_hand = sl.price(model, (), mesh, specs, kwargs=batch, inputs={"input_ids": "S1R", "labels": "S1R"})
    assert sl.auto_shard(model, (), mesh, kwargs=batch).seconds <= by_hand.seconds


@pytest.mark.parametrize("storage", ["dp", ()])
def test_storage_axes_are_priced_saved_and_applied(storage, tmp_path):
    plain, x = nn.Linear(8, 64, bias=False), torch.randn(16, 8)
    solution = sl.price(plain, x, MESH, {"weight": "S0R"}, inputs={0: "S0R"}, fully_sharded=storage)
    solution.save(tmp_path / "specs")
    with sl.record() as graph:
        out = sl.Solution.load(tmp_path / "specs").apply(copy.deepcopy(plain))(x)
        out.backward(torch.ones_like(out))
    same(out, plain(x))
    assert str(out.spec) == ("S0R" if storage else "RS0") and graph.received == solution.received
