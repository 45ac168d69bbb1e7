"""The demo builds its model on the CPU and names no device. It fails if it differs from one process."""

import subprocess
import sys

import pytest
from jobs import environment, free_port
from placement import DEVICE
from test_examples import command, losses, tiny  # noqa: F401

# Each rank first sets the device up, and then runs the script.
ON_DEVICE = "import placement, runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def demo(ranks, *options):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--no-python"]
    script = [sys.executable, "-c", ON_DEVICE, *command("finetune_gpt2.py", *options)[1:]]
    arguments = [*torchrun, f"--master-port={free_port()}", *script]
    done = subprocess.run(arguments, env=environment(), capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and f"), {DEVICE}" in done.stdout, done.stdout + done.stderr
    return done.stdout


def test_it_trains_evaluates_generates_saves_and_resumes(tiny, tmp_path):  # noqa: F811
    whole = demo(1, *tiny, "--mesh", "1x1", "--steps", 4)
    first = demo(4, *tiny, "--steps", 2, "--jit", "--checkpoint", tmp_path)
    second = demo(2, *tiny, "--mesh", "1x2", "--steps", 4, "--checkpoint", tmp_path)
    assert whole.count("one process") == 5 and first.count("one process") == 3 and "with 0 gather fallbacks" in first
    assert list(losses(second)) == [3, 4] and losses(first) | losses(second) == pytest.approx(losses(whole), rel=1e-3)
