"""Ranks that disagree, fail or vanish end the job with the cause."""

import os
import signal
import time

import pytest
import torch
from helpers import Ranks, exact

import shardlang as sl

two, checked = Ranks(2), Ranks(2, SHARDLANG_CHECK="1")


@two
def test_ranks_that_disagree_all_get_an_error_that_names_them():
    mesh, rank = sl.Mesh(2), sl.rank()
    for shape, spec, dtype, cause in [
        ([(2, 3), (3, 2)][rank], "S0R", None, r"rank 0: .*\(2, 3\).*\n.*rank 1: .*\(3, 2\)"),
        ((2, 2), "S0R", [torch.float32, torch.int32][rank], r"rank 0: .*float32.*\n.*rank 1: .*int32"),
        ((2, 2), ["S0R", "RS0"][rank], None, r"rank 0: .*S0R.*\n.*rank 1: .*RS0"),
    ]:
        with pytest.raises(sl.ShardingError, match=cause):
            sl.zeros(shape, spec, mesh, dtype=dtype).full()
    exact(sl.ones((2, 2), "S0R", mesh), torch.ones(2, 2))


@two
def test_ranks_that_pass_different_data_are_refused():
    torch.manual_seed(sl.rank())
    with pytest.raises(sl.ShardingError, match="different data"):
        sl.shard(torch.randn(4), "S0", sl.Mesh(2))
    with pytest.raises(sl.ShardingError, match="different data for weight"):
        sl.shard_module(torch.nn.Linear(2, 2), {}, sl.Mesh(2))


@checked
def test_the_full_check_compares_plain_operands_and_replicas_at_every_use():
    x = sl.ones((4,), "R", sl.Mesh(2))
    exact(x + torch.ones(4), torch.full((4,), 2.0))
    with pytest.raises(sl.ShardingError, match="plain operand 1"):
        x + torch.ones(4) * sl.rank()
    x.local.add_(sl.rank())
    with pytest.raises(sl.ShardingError, match="replicated operand 0"):
        x + torch.ones(4)


def short_batch(step, x):
    return sl.ones((6, 2), "S0R", x.mesh) if (step, sl.rank()) == (2, 1) else x


def bad_index(step, x):
    return x[sl.from_local(torch.tensor([9 * (step == 2) * sl.rank()]), "S0", x.mesh, (2,))]


def killed(step, x):
    return os.kill(os.getpid(), signal.SIGKILL) if (step, sl.rank()) == (2, 1) else x


def skipped(step, x):
    return None if (step, sl.rank()) == (2, 1) else x


def stalled(step, x):
    return time.sleep(600) if (step, sl.rank()) == (2, 1) else x


def train(fault, folder):
    (folder / str(os.getpid())).touch()
    x = sl.ones((8, 2), "S0R", sl.Mesh(2))
    for step in range(3):
        if (batch := fault(step, x)) is not None:
            assert batch.full().eq(1).all()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (short_batch, r"disagree at step 3\n.*rank 0: \(8, 2\).*test_faults\.py.*\n.*rank 1: \(6, 2\)"),
        (bad_index, r"(?s)rank . failed.*test_faults\.py.*(out of|range)"),
        (killed, r"(?s)rank 1 was killed by SIGKILL"),
        (skipped, r"step 3 .*test_faults\.py:\d+"),
        (stalled, r"(?s)step 3 .*test_faults\.py:\d+.*SHARDLANG_TIMEOUT is 5 s"),
    ],
)
def test_a_fault_on_one_rank_ends_the_job_and_leaves_no_process(fault, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLANG_TIMEOUT", "5" if fault is stalled else "60")
    with pytest.raises(sl.RankError, match=cause):
        sl.launch(train, 2, fault, tmp_path, timeout=120)
    for path in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(path.name), 0)
