"""What `price`, `show` and `explain` say of a pipeline."""

import copy
import json

import models
import pytest
import torch
import transformers
from conftest import LONG
from test_pipelines import MEGATRON, Tiny, check, piped, tokens
from torch import nn

import shardlang as sl
from shardlang.cli import main


def test_the_price_has_the_bytes_that_a_step_sends():
    model, mesh, batch = Tiny(), sl.Mesh((2, 2, 2), ("dp", "pp", "tp")), tokens(4)
    batch = sl.shard(batch, "S{dp}R", mesh)
    price = sl.price(model, batch, mesh, MEGATRON, axis="pp", microbatches=2, schedule="zero-bubble")
    step = price.apply(model)
    with sl.record() as graph:
        step(*batch)
    assert graph.received == pytest.approx(price.received, abs=64)  # the loss, and the count of labels
    assert step.stages == [list(stage.modules) for stage in price.stages] and "idle" in str(price)


def wide(blocks, width):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Tanh()) for _ in range(blocks)))


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_equal_stages_idle_and_keep_what_the_schedule_says(schedule):
    with torch.device("meta"):
        model, x = wide(4, 4096), torch.empty(8 * 4096, 4096, requires_grad=True)
    mesh = sl.Mesh(2, "pp", links=sl.Link(0, 1e18))
    price = sl.price(model, x, mesh, {}, axis="pp", microbatches=8, schedule=schedule, hardware=sl.Hardware(1e12))
    assert price.idle_share == pytest.approx(price.schedule.idle_share, abs=0.002)
    assert price.seconds * (1 - price.idle_share) == pytest.approx(6 * x.numel() * 4096 * 4 / 2 / 1e12, rel=0.01)
    # A stage keeps its input and two tensors for each block. The micro-batch that is running takes up to ten.
    kept, each = (price.peak - price.estimate.state - x.nbytes) / (x.nbytes / 8), 4 // price.schedule.chunks
    waiting = price.schedule.live[0] - 1
    assert each * waiting < kept <= (each + 1) * waiting + 10


def test_a_budget_counts_the_micro_batches_that_wait():
    model, mesh, x = wide(4, 8), sl.Mesh(2, "pp"), torch.randn(400, 8)
    options = {"axis": "pp", "microbatches": 4, "schedule": "gpipe"}
    free = sl.price(model, x, mesh, {}, **options)
    tight = sl.price(model, x, mesh, {}, memory=free.peak * 0.85, **options)
    assert tight.peak <= free.peak * 0.85 and tight.compute_seconds > free.compute_seconds
    step = piped(model, mesh, microbatches=4, schedule="gpipe", loss_fn=torch.mean, memory=tight.memory)
    with sl.record() as graph:
        check(step, model, model(x).mean(), x)
    assert sum("gelu.default" in node.op for node in graph.nodes) > 4 * 4
    with pytest.raises(sl.ShardingError, match="stage 0 of the pipeline: .* the smallest budget"):
        sl.price(copy.deepcopy(model), x, mesh, {}, memory=1000, **options)


def test_a_batch_balances_the_stages_as_their_weights_cannot():
    with torch.device("meta"):  # the first two layers see 64 times the tokens
        layers = [nn.Linear(256, 256) for _ in range(4)]
        model, x = nn.Sequential(*layers[:2], nn.AvgPool2d((64, 1)), *layers[2:]), torch.empty(64, 8192, 256)
    mesh, options = sl.Mesh(2, "pp", links=sl.Link(0, 1e18)), {"axis": "pp", "microbatches": 4}
    price = sl.price(model, x.requires_grad_(), mesh, {}, **options)
    by_weights = sl.pipeline(copy.deepcopy(model), {}, mesh, **options).stages
    assert price.seconds < 0.8 * sl.price(model, x, mesh, {}, stages=by_weights, **options).seconds
    slow = sl.pipeline(copy.deepcopy(model), {}, sl.Mesh(2, "pp"), example=x, **options)
    assert slow.stages == by_weights  # a cut before the pooling would send 64 times as much
    stages = sl.pipeline(copy.deepcopy(model), {}, mesh, example=x, **options).stages
    assert stages == price.apply(model, loss_fn=torch.mean).stages == [["0"], ["1", "3", "4"]]


def test_show_draws_a_schedule(capsys):
    sl.show(sl.Schedule("1f1b", 2, 3))
    assert [line.split()[2:] for line in capsys.readouterr().out.splitlines()[1:3]] == [
        "F0 F1 . . B0 F2 B1 . B2".split(),  # noqa: SIM905
        ". F0 B0 F1 B1 F2 B2 . .".split(),  # noqa: SIM905
    ]


@pytest.mark.skipif(not LONG, reason="long profile")
def test_explain_takes_a_pipeline_axis(tmp_path, capsys):
    models.config("llama").save_pretrained(tmp_path)
    command = ["explain", str(tmp_path), "--mesh", "dp=2,pp=2,tp=2", "--length", "8", "--schedule", "Zero_Bubble"]
    assert main([*command, "--json", "--report", str(tmp_path / "step.html")]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["pipeline"]["name"], data["pipeline"]["microbatches"]) == ("zero-bubble", 8)
    assert "model.layers.1" in data["pipeline"]["stages"][1]["modules"] and data["inputs"]["input_ids"] == "S{0}..."
    assert main([*command[:3], "2x2", "--microbatches", "2"]) == 2


@pytest.mark.skipif(not LONG, reason="long profile")
def test_llama_70b_on_512_ranks():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=80, **sizes)
    with torch.device("meta"):
        model, ids = transformers.LlamaForCausalLM(config), torch.empty(512, 8192, dtype=torch.int64)
    mesh = sl.Mesh((8, 8, 8), ("pp", "dp", "tp"))
    price = sl.price(
        model,
        (),
        mesh,
        sl.recipes.specs_for(config, tensor="tp", fully_sharded="dp"),
        kwargs={"input_ids": ids, "labels": ids, "use_cache": False},
        inputs=dict.fromkeys(["input_ids", "labels"], "S{dp}S{tp}"),
        axis="pp",
        microbatches=64,
        compute_dtype=torch.bfloat16,
    )
    assert 7 / 71 <= price.idle_share < 0.2 and price.peak < 80e9
    assert price.compute_seconds == pytest.approx(6 * 70e9 * ids.numel() / 512 / 100e12, rel=0.4)
