"""On NCCL a wait returns at once, and nothing notices a lost peer. A fault still ends the job, with its cause."""

import contextlib
import re

import pytest
import test_faults
import torch
from helpers import no_host_reads
from jobs import run_ranks, srun

import shardlang as sl
from shardlang.runtime.agreement import MAX_UNCHECKED
from shardlang.tensor.history import COMPARISONS, MAX_CHECKSUMS

SCRIPT = """
import os, signal, sys, time, placement, shardlang as sl

x = sl.ones((8, 2), "S0R", sl.Mesh(2))
for step in range(3):
    if (step, sl.rank()) == (2, {rank}):
        {fault}
    print("sum", x.full().sum().item(), flush=True)
"""


@pytest.mark.parametrize(
    ("rank", "fault", "cause"),
    [
        (1, "raise KeyError('no such batch')", r"rank 1 raised KeyError at .*:7: 'no such batch'"),
        (0, "raise KeyError('no such batch')", r"rank 0 raised KeyError at .*:7: 'no such batch'"),
        (1, "sys.exit(3)", r"rank 1 ended without taking step 3 .*:8"),
        (0, "os.kill(os.getpid(), signal.SIGKILL)", r"rank 0 was killed, or lost its connection, before step 3"),
    ],
)
def test_with_no_launcher_to_stop_it_the_peer_ends_with_the_cause(rank, fault, cause, tmp_path):
    ranks = run_ranks(SCRIPT.format(rank=rank, fault=fault), srun(2), tmp_path, SHARDLANG_TIMEOUT="600")
    peer = ranks[1 - rank]
    assert ranks[rank].returncode and peer.returncode and re.search(cause, peer.stderr), peer.stderr
    assert peer.stdout.split() == ["sum", "16.0"] * 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (test_faults.short_batch, r"disagree at step 3\n.*rank 0: \(8, 2\).*\n.*rank 1: \(6, 2\)"),
        (test_faults.stalled, r"(?s)rank 1 did not reach step 3 .*test_faults\.py:\d+.*SHARDLANG_TIMEOUT is 15 s"),
    ],
)
def test_launch_reports_a_step_that_cannot_finish(fault, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLANG_TIMEOUT", "15")
    with pytest.raises(sl.RankError, match=cause):
        sl.launch(test_faults.train, 2, fault, tmp_path, timeout=120)


def unseen_difference():
    """Nothing here has tags, so steps with one plan are paired until the ranks next compare."""
    x = sl.ones((4, 2), "S0R", sl.Mesh(2))
    for read in test_faults.READS[:2]:
        read(x, 1)
        with pytest.raises(sl.ShardingError, match="computed by different ops"):
            read(x, 1 + sl.rank())
    table = sl.shard_module(torch.nn.Embedding(6, 2), {"weight": "RS0"}, x.mesh, source=0)
    with pytest.raises(sl.ShardingError, match="plain operand 1 of aten.embedding"):
        table(test_faults.own_batch((4,)).to(x.device)).full()
    mask = torch.ones(4, 1, device=x.device)
    for steady in [False] * COMPARISONS + [True]:
        with no_host_reads() if steady else contextlib.nullcontext():
            (x * mask).full()
    for steady in [False] * MAX_CHECKSUMS + [True]:
        with no_host_reads() if steady else contextlib.nullcontext():
            x - mask
    test_faults.read_gradient(x, 1)
    test_faults.read_gradient(x, 1 + sl.rank())
    for _ in range(MAX_UNCHECKED):
        test_faults.read_gradient(x, 1)


def test_a_read_is_compared_at_once_and_other_steps_within_a_window():
    with pytest.raises(sl.RankError, match=r"took different steps before step \d+, so their data may be wrong"):
        sl.launch(unseen_difference, 2, timeout=120)


PART_OF_THE_JOB = """
import placement, torch.distributed as dist, shardlang as sl

if sl.rank():
    x = sl.ones((5, 2), "S0R", sl.Mesh(2, ranks=[1, 2]))
    for step in range(2):
        if (step, sl.rank()) == (1, {failing}):
            raise KeyError("no such batch")
        print(x.full().sum().item(), flush=True)
dist.barrier()
dist.destroy_process_group()
"""


def test_a_part_of_the_job_ends_cleanly_when_the_user_destroys_the_default_group(tmp_path):
    ranks = run_ranks(PART_OF_THE_JOB.format(failing=None), srun(3), tmp_path)
    assert [(rank.returncode, rank.stdout.split()) for rank in ranks] == [(0, []), *[(0, ["10.0"] * 2)] * 2]


def test_a_fault_in_a_part_of_the_job_ends_its_collective_with_the_cause(tmp_path):
    script = PART_OF_THE_JOB.format(failing=2).replace("dist.barrier()", "import time; time.sleep(60)")
    peer = run_ranks(script, srun(3), tmp_path, wait_for=[1, 2])[1]
    assert peer.returncode == 1 and peer.stdout.split() == ["10.0"] and "rank 2 raised KeyError" in peer.stderr


def test_more_ranks_than_devices_is_not_silent(tmp_path):
    script = """
import os, placement, shardlang as sl
for name in ("NCCL_MULTI_RANK_GPU_ENABLE", "NCCL_HOSTID"):
    os.environ.pop(name, None)
print(sl.device(sl.Mesh(2)), sl.ones((4,), "S0", sl.Mesh(2)).sum().item())
"""
    for rank in run_ranks(script, srun(2), tmp_path, AWAY_DEVICE_UUID="one", CUDA_VISIBLE_DEVICES="0"):
        assert rank.stdout.split() == ["cpu", "4.0"] and "only 1 of its 2 ranks can have one" in rank.stderr
