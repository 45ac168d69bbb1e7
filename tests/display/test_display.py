"""Pictures, reports and the command."""

import collections
import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import models
import pytest
import torch
import transformers
from conftest import LONG
from hypothesis import given
from torch import nn

import shardlang as sl
from shardlang import testing
from shardlang.cli import main
from shardlang.display.recorded import memory_of, timeline_of

MESH = sl.Mesh((2, 2), ("dp", "tp"))
ODD_NAME = '<img src=x onerror=document·title=1>"\\N&lt;[bold]'


@pytest.fixture
def run(capsys):
    def command(*arguments, code=0):
        assert main(list(map(str, arguments))) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out) if "--json" in arguments else out

    return command


@given(testing.layouts(pending=True, factored=True))
def test_any_layout_and_plan_can_be_drawn(capsys, layout):
    sl.show(layout)
    sl.show(sl.plan_reshard(layout.shape, layout.spec, "...", layout.mesh))
    out = capsys.readouterr().out
    assert str(layout.local_shape(0)) in out and ("Pending" in out) == bool(layout.pending)


def test_show_gives_each_ranks_block(run):
    x = torch.arange(70).view(10, 7)
    blocks = [block for rows in x.chunk(2) for block in rows.chunk(4, 1)]
    for row, block in zip(
        run("show", "--shape", "10,7", "--mesh", "2x4", "S0S1", "--json")["ranks"], blocks, strict=True
    ):
        assert torch.equal(x[tuple(slice(*spans[0]) for spans in row["indices"])], block)
    assert re.search(r"5:10\W+4\W+5\W+6\W+7", run("show", "--shape", "10,7", "--mesh", "2x4", "S0S1"))


@pytest.mark.parametrize(("mesh", "spec"), [("2x4", "R(3*S1*64)"), ("8x8", "S0S1")])
def test_a_wide_picture_fits_a_terminal(run, monkeypatch, mesh, spec):
    monkeypatch.setenv("COLUMNS", "80")
    picture = run("show", "--shape", "768,2304", "--mesh", mesh, spec).partition("rank")[0]
    assert "2304 │" in re.sub(" +", " ", picture) and "…" not in picture


@pytest.mark.parametrize(
    ("shape", "mesh"), [("10x7", "2,4"), ("(10, 7)", "2 X 4"), (" 10 7 ", "[2, 4]"), ("10×7", "2*4")]
)
def test_shapes_and_meshes_as_people_type_them(run, shape, mesh):
    assert run("show", "--shape", shape, "--mesh", mesh, "s0", "s1") == run(
        "show", "--shape", "10,7", "--mesh", "2x4", "S0S1"
    )


def test_plan_gives_its_bytes_beside_the_bound_and_who_sends_them(run):
    arguments = ["plan", "--shape", "1024,1024", "--mesh", "dp=2, tp=2", "S0S1", "S1S0"]
    data = run(*arguments, "--json")
    assert data["received"] == data["lower_bound"] == [0, 1 << 20, 1 << 20, 0]
    assert data["senders"] == [{}, {"2": 1 << 20}, {"1": 1 << 20}, {}]
    assert "2 MiB received in all, and the lower bound is 2 MiB" in run(*arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("show --shape 4,4 --mesh 2x4 S0S0", 'twice.*try "S0S1"'),
        ("show --shape 4,a --mesh 2 S0R", "whole numbers"),
        ("show --shape 1,024 --mesh 2 S0R", "ambiguous"),
        ("show --shape 4 --mesh dp=2,4 S0", "every axis or none"),
        ("show --shape 4 --mesh 0 S0", "no rank"),
        ("plan --shape 4 --mesh 2 S0", "required: target"),
        ("plan --shape 4 --mesh 2 S0 R --dtype f", "no dtype"),
        ("auto m --mesh 2 --memory lots", "like 80GB"),
        ("explain m --mesh 2 --compute-dtype int8", "--compute-dtype.*no dtype to compute in"),
        ("explain m --mesh 2 --specs /no/such/file", "cannot read"),
        ("explain /no/such/model --mesh 2", "cannot build"),
        ("explain /no/such/model --mesh 2 --report r.pdf", "end its name with"),
        ("", "required"),
    ],
)
def test_a_mistake_gives_one_line(run, arguments, cause):
    assert re.fullmatch(f"shardlang: .*{cause}.*\n", run(*arguments.split(), code=2))


def test_auto_writes_the_file_that_explain_reads(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.config("gpt2", hidden_size=512, num_attention_heads=8).save_pretrained("model")
    found = run("auto", "model", "--mesh", "2", "--memory", "80 MiB", "--json")
    explained = run(
        "explain",
        "model",
        "--mesh",
        "dp=2",
        "--specs",
        "specs.txt",
        "--no-recipes",
        "--json",
        "--report",
        "report.html",
    )
    assert (explained["received"], explained["peak"]) == (found["received"], found["peak"]) and found[
        "peak"
    ] <= 80 << 20
    assert "already there" in run("auto", "model", "--mesh", "2", code=2)
    (tmp_path / "mine").write_bytes(b"\xef\xbb\xbf*c_fc.weight = RS1\r\n\r\n*mlp.c_proj.weight = s1 r\r\n")
    assert "AllReduce" in run("explain", "model", "--mesh", "2x2", "--specs", "mine", "--no-recipes")


def test_explain_compares_the_recipes_as_price_would(run, tmp_path):
    config = models.config(
        "llama", hidden_size=1536, intermediate_size=2048, num_key_value_heads=2, num_hidden_layers=3
    )
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.zeros(2, 2048, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    by_hand = {
        "data parallel over x": ({}, "S0R"),
        "fully sharded over x": ({"*.weight": "S0..."}, "S0R"),
        "tensor parallel over x": (sl.recipes.specs_for(config, 0), "RR"),
        "tensor and sequence parallel over x": (sl.recipes.specs_for(config, 0), "RS0"),
    }
    rows = run("explain", tmp_path, "--mesh", "x=2", "--compute-dtype", "BF16", "--json")["recipes"]
    assert [row["recipe"] for row in rows] == list(by_hand)
    for row in rows if LONG else rows[1::2]:
        specs, spec = by_hand[row["recipe"]]
        inputs = {"input_ids": spec, "labels": spec}
        found = sl.price(model, (), sl.Mesh(2), specs, kwargs=batch, inputs=inputs, compute_dtype=torch.bfloat16)
        assert (row["bytes"], row["fits"]) == (max(found.received), None)
        assert (row["seconds"], row["peak"]) == pytest.approx((found.seconds, found.peak), rel=0.03)
        assert row["exposed_seconds"] == pytest.approx(found.exposed_seconds, abs=0.03 * found.seconds)


def test_explain_says_which_recipes_fit_even_if_the_given_specs_do_not(run, tmp_path):
    models.config("llama", hidden_size=1536, num_key_value_heads=2, num_hidden_layers=1).save_pretrained(tmp_path)
    (tmp_path / "whole").write_text("*.weight = ...")
    arguments = ["--mesh", "2", "--length", 8, "--memory", "80 MiB", "--specs", tmp_path / "whole"]
    text = run("explain", tmp_path, *arguments, "--report", tmp_path / "report.html")
    assert re.search("does not fit +the budget of 80 MiB", text)
    assert re.search(r"data parallel over 0 .* no\n +fully sharded over 0 .*\n +tensor parallel over 0 .* yes\n", text)
    assert "<td>tensor parallel over 0</td>" in (tmp_path / "report.html").read_text()


@pytest.mark.skipif(not LONG, reason="long profile")
@pytest.mark.parametrize("name", ["mixtral", "gpt_neox", "bert"])
def test_explain_mixes_the_recipes_with_the_tensor_axis_innermost(run, tmp_path, name):
    models.build(name).save_pretrained(tmp_path)
    rows = run("explain", tmp_path, "--mesh", "tp=3,one=1,dp=2", "--length", 12, "--json")["recipes"]
    assert len(rows) == 9 and "fully sharded over dp; tensor parallel over tp" in [row["recipe"] for row in rows]


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules.update(scipy=None, transformers=None, hypothesis=None); import shardlang as sl\n"
    script += "for use in (lambda: sl.testing, lambda: sl.auto_shard(0, 0, 0)):\n"
    script += " try: use()\n except ImportError as e: print(e)\n"
    script += "from shardlang.cli import main; main('explain m --mesh 2'.split())"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert re.findall(r"shardlang\[(\w+)\]", done.stdout + done.stderr) == ["testing", "auto", "models"]


def recorded(second="S1R"):
    blocks = nn.Sequential(
        *(nn.Sequential(nn.Linear(32, 64, False), nn.GELU(), nn.Linear(64, 32, False)) for _ in range(3))
    )
    model = nn.Sequential()
    model.add_module(ODD_NAME, sl.shard_module(blocks, {"*.0.weight": "S1R", "*.2.weight": second}, MESH))
    x, y = sl.randn((256, 32), "S0R", MESH), sl.randn((8,), "S0", MESH)
    with sl.record() as graph:
        model(x).square().sum().backward()
        y.median()
    return graph


@pytest.mark.filterwarnings("ignore::shardlang.FallbackWarning")
def test_the_report_puts_first_a_change_that_really_helps(tmp_path):
    graph = recorded()
    graph.save(tmp_path / "report.json")
    data = json.loads((tmp_path / "report.json").read_text())
    fallback, move = data["findings"][:2]
    assert (fallback["op"], fallback["change"]["to"]) == ("aten.median.default", "R")
    assert (move["change"]["tensor"], move["times"]) == (f"{ODD_NAME}.*.2.weight", 3)
    assert move["change"]["bytes_before"] == max(graph.received)
    assert move["change"]["bytes_after"] == max(recorded(move["change"]["to"]).received) < max(graph.received)
    assert (
        sum(row["bytes"] for row in data["modules"])
        == sum(row["bytes"] for row in data["collectives"])
        == max(graph.received)
    )
    assert len(data["nodes"]) == len(graph.nodes)


def test_the_report_gives_each_saving_once_on_the_row_that_it_shrinks(tmp_path):
    x, y = sl.ones((64, 64), "S0R", MESH), sl.ones((64, 64), "RS0", MESH)
    u, v = sl.ones((32, 32), "S1R", MESH), sl.ones((32, 32), "RS1", MESH)
    with sl.record() as graph:
        x + y
        y * x
        y - x
        u / v
    graph.save(tmp_path / "report.json")
    rows = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert [row["op"] for row in rows] == ["aten.add.Tensor", "aten.div.Tensor"]
    assert sum(row["change"]["bytes_before"] - row["change"]["bytes_after"] for row in rows) == max(graph.received)


@pytest.mark.parametrize("fully_sharded", [False, True])
def test_advice_on_a_solution_beats_the_solution(fully_sharded, tmp_path):
    config = transformers.GPT2Config(n_embd=256, n_head=4, n_layer=2, vocab_size=4096)
    with torch.device("meta"):
        model, ids = transformers.GPT2LMHeadModel(config), torch.zeros(8, 256, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids.clone()}

    def price(specs):
        return sl.price(model, (), sl.Mesh((2, 2)), specs, kwargs=batch, inputs=dict.fromkeys(batch, "S0R"))

    specs = {"*": "S01..."} if fully_sharded else sl.recipes.specs_for(config, 1) | {"*mlp.c_fc.weight": "S1R"}
    (solution := price(specs)).save(tmp_path / "report.json")
    changes = [row["change"] for row in json.loads((tmp_path / "report.json").read_text())["findings"]]
    assert changes or fully_sharded
    for change in changes:
        changed = price({change["tensor"]: change["to"], **specs})
        assert max(changed.received) <= change["bytes_after"] < change["bytes_before"] == max(solution.received)


def deep_page(path, layers):
    with torch.device("meta"):
        model, x = nn.Sequential(), torch.empty(8192, 1024)
        model.add_module(ODD_NAME, nn.Sequential(*(nn.Linear(1024, 1024, False) for _ in range(layers))))
    (solution := sl.price(model, x, MESH, {"*": "S01..."}, inputs={0: "S01R"})).save(path)
    return solution, [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", path.read_text())]


def areas(svg):
    """By title, the heights and widths of the steps of each filled area."""
    found = collections.defaultdict(list)
    for path in svg.iter("path"):
        bottom, left = float(path.get("d").split()[1].partition("V")[0]), 0.0
        for top, right in re.findall(r"V([0-9.]+)H([0-9.]+)", path.get("d")):
            found[path.findtext("title")].append((bottom - float(top), float(right) - left))
            left = float(right)
    return found


@pytest.mark.parametrize("layers", [3, 80])
def test_the_pictures_are_to_scale_and_small(tmp_path, layers):
    solution, pictures = deep_page(tmp_path / "report.html", layers)
    assert len(pictures) == 4 and (tmp_path / "report.html").stat().st_size < 100_000
    memory, times = map(areas, pictures[:2])
    tallest = max(height for steps in memory.values() for height, _ in steps)
    weights = layers * 1024 * 1024  # bytes on each of four ranks
    assert memory["parameters"] == [(pytest.approx(tallest * weights / solution.peak, abs=1), 1000)]
    assert memory["optimizer state"] == [(pytest.approx(tallest * 3 * weights / solution.peak, abs=1), 1000)]
    lane = max(height for height, _ in times["waiting for communication"])
    computing = sum(h * width for name in ("forward", "backward", "optimizer") for h, width in times[name])
    assert computing / (lane * 1000) == pytest.approx(solution.compute_seconds / solution.seconds, abs=0.02)
    assert any(title.text.startswith(f"{ODD_NAME}.2, backward") for title in pictures[1].iter("title"))


def test_a_recorded_graph_is_drawn_from_what_its_ops_tell():
    x, w = sl.ones((1024, 512), "S0R", MESH), sl.ones((512, 256), "RR", MESH)
    with sl.record() as graph:
        y = (x @ w).t().exp()
        y.neg().reshard("RR")
    result = 512 * 256 * 4
    assert [use.activations // result for use in memory_of(graph)] == [1, 1, 2, 2, 3, 0]
    times = timeline_of(graph)
    assert times.spans[0].seconds == pytest.approx(2 * 512 * 512 * 256 / 100e12)
    assert times.exposed_seconds == pytest.approx(graph.seconds)


def test_an_empty_graph_has_a_page_without_pictures(tmp_path):
    with sl.record() as graph:
        pass
    graph.save(tmp_path / "report.html")
    assert "<svg" not in (tmp_path / "report.html").read_text()


@pytest.mark.filterwarnings("ignore::shardlang.FallbackWarning")
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser_keeps_names_as_text(tmp_path):
    recorded().save(page := tmp_path / "report.html")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.getuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>shardlang report</title>" in dom and "&lt;img src=x" in dom and "test_display.py:" in dom
    assert not re.search("<(img|script|link)", dom) and dom.count("</svg>") == 4
    assert dom.index("avoidable moves") < dom.index("By module") < dom.index("<summary>Collectives")


@pytest.mark.filterwarnings("ignore::shardlang.FallbackWarning")
@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_the_graph_with_names_as_text(tmp_path):
    (graph := recorded()).save(tmp_path / "graph.dot")
    drawn = json.loads(
        subprocess.run(["dot", "-Tjson", tmp_path / "graph.dot"], capture_output=True, check=True).stdout
    )
    assert len(drawn["objects"]) == len(graph.nodes)
    assert f"{ODD_NAME}.0.0" in [part.get("text") for node in drawn["objects"] for part in node["_ldraw_"]]
