"""The examples run. GPT-2's runs here on a tiny model; `make demo` runs the pretrained one."""

import os
import re
import signal
import subprocess
import sys

import models
import pytest
import transformers
from conftest import LONG
from helpers import ROOT
from jobs import free_port


def command(name, *arguments):
    return [sys.executable, str(ROOT / "examples" / name), *map(str, arguments)]


def run(name, *arguments):
    done = subprocess.run(command(name, *arguments), capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"^step (\d+)/\d+  loss (\S+)", output, re.M)}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("custom_rmsnorm.py", "one device's values"),
        ("where_strategies.py", "25 of them"),
        pytest.param("finetune_moe.py", "by hand", marks=pytest.mark.skipif(not LONG, reason="long profile")),
        pytest.param("finetune_pipeline.py", "zero-bubble", marks=pytest.mark.skipif(not LONG, reason="long profile")),
        ("pad_vocabulary.py", "state dict: 50257"),
        pytest.param("long_context.py", "balanced ring", marks=pytest.mark.skipif(not LONG, reason="long profile")),
        pytest.param("auto_shard_llama.py", "q_proj.weight", marks=pytest.mark.skipif(not LONG, reason="long profile")),
        pytest.param("finetune_smollm.py", "one process: '", marks=pytest.mark.skipif(not LONG, reason="long profile")),
    ],
)
def test_an_example(name, expected):
    assert expected in run(name)


@pytest.mark.skipif(not LONG, reason="long profile")
def test_llama_at_a_million_tokens_fits_64_ranks():
    few, many = map(float, re.findall(r"a peak of (\S+) GiB", run("long_context.py", "--price", 16, 64)))
    whole_head = 2 * 128256 * 4096 * 2 / 2**30  # its weight and its gradient, which no rank count makes smaller
    assert many < 40 and many - whole_head <= 1.15 * (few - whole_head) / 4


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = models.save_tiny_gpt2(tmp_path_factory.mktemp("gpt2"))
    return ["--model", folder, "--lr", "1e-2"]


def test_gpt2_under_two_torchrun_nodes_and_jit_equals_one_process(tiny):
    options = f"--nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    script = command("finetune_gpt2.py", *tiny, "--jit", "--steps", 3)[1:]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    nodes = [
        subprocess.Popen([*torchrun, "--node-rank", node, *script], stdout=subprocess.PIPE, text=True) for node in "01"
    ]
    try:
        output = "".join(node.communicate(timeout=400)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    assert output.count("| one process") == 3 and "with 0 gather fallbacks" in output


@pytest.mark.skipif(not LONG, reason="long profile")
def test_gpt2_killed_on_2x2_resumes_on_2_ranks_with_the_same_losses(tiny, tmp_path):
    options = [*tiny, "--dropout", 0.1, "--steps", 12]
    expected = losses(run("finetune_gpt2.py", *options, "--mesh", "1x1"))
    arguments = command("finetune_gpt2.py", *options, "--checkpoint", tmp_path / "run")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, start_new_session=True) as job:
        before = losses("".join(job.stdout.readline() for _ in range(4)))
        os.killpg(job.pid, signal.SIGKILL)
    after = losses(run("finetune_gpt2.py", *options, "--mesh", "1x2", "--checkpoint", tmp_path / "run"))
    assert max(before) == 3 < min(after) < 12
    assert before | after == pytest.approx({step: expected[step] for step in before | after}, rel=1e-4)


@pytest.mark.skipif(not LONG, reason="long profile")
def test_the_trainer_on_4_ranks_and_then_2_equals_one_process(tiny, tmp_path):
    model = transformers.GPT2LMHeadModel.from_pretrained(tiny[1], resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model.save_pretrained(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(tiny[1]).save_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text("Rows are split,\r\nand columns are whole. " * 4, "utf-8-sig")
    options = ["--model", tmp_path / "base", "--text", tmp_path / "text", "--output", tmp_path, "--length", 16]
    output = run("finetune_trainer.py", *options, "--steps", 4, "--lr", "1e-2", "--compare")
    assert output.count("| one process") == 4 and "Rows are" in output
