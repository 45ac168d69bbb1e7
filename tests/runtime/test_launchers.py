"""Jobs that `srun`, `mpirun` and a restarting `torchrun` start, and a store that stops answering."""

import os
import subprocess
import sys

import pytest
from jobs import environment as job_environment
from jobs import mpirun, run_ranks, srun

import shardlang as sl
from shardlang.runtime import environment

SUM = """
import shardlang as sl
x = sl.ones((5,), "S0", sl.Mesh(2))
print(sl.rank(), len(x.shards), x.sum().item(), flush=True)
"""
SLURM = {"SLURM_PROCID": "5", "SLURM_NTASKS": "16", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "71", "SLURM_STEP_ID": "0"}
NODES = {"SLURM_STEP_NODELIST": "gpu[07-09,12],cpu3", "SLURM_JOB_NODELIST": "gpu[01-12],cpu3"}
MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}
TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2", "MASTER_ADDR": "first"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SLURM | NODES, (5, 16, 1, "gpu07")),
        (SLURM | NODES | {"SLURM_STEP_NUM_TASKS": "8", "MASTER_ADDR": "first"}, (5, 8, 1, "first")),
        (SLURM | NODES | TORCHRUN, (2, 4, 2, "first")),
        (SLURM | NODES | MPI, (3, 8, 0, "gpu01")),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, (3, 8, 0, "127.0.0.1")),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}, (1, 2, 1, "127.0.0.1")),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "ENVIRONMENT": "BATCH"}, None),
        (SLURM | {"SLURM_STEP_ID": "4294967290"}, None),  # salloc's shell
        (SLURM | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, None),
    ],
)
def test_the_innermost_launcher_gives_the_place(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    place = environment.rendezvous()
    assert (place and place[:4]) == expected


@pytest.mark.parametrize(
    ("variables", "cause"),
    [(MPI, "Set MASTER_ADDR"), (TORCHRUN | {"RANK": "4"}, "not a rank"), (TORCHRUN | {"RANK": "x"}, "RANK=x")],
)
def test_a_place_that_cannot_be_is_explained(variables, cause, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    with pytest.raises(sl.ShardingError, match=cause):
        sl.rank()


@pytest.mark.parametrize("launcher", [srun, mpirun])
def test_a_schedulers_tasks_are_one_job(launcher, tmp_path):
    ranks = run_ranks(SUM, launcher(2), tmp_path)
    assert [(rank.returncode, rank.stdout, rank.stderr) for rank in ranks] == [(0, f"{i} 1 5.0\n", "") for i in (0, 1)]


RESTARTED = """
import os, sys, torch.distributed as dist, shardlang as sl
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if sys.argv[1] == "own group":
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=size)
total = sl.ones((5 + attempt,), "S0", sl.Mesh(2)).sum().item()
if (attempt, sl.rank()) == (0, 1):
    raise RuntimeError("the first attempt fails")
print("total", sl.ones((2,), "S0", sl.Mesh(2)).sum().item() + total, flush=True)
"""


@pytest.mark.parametrize("group", ["joined", "own group"])
def test_a_restarted_job_does_not_read_the_last_attempts_keys(group, tmp_path):
    (script := tmp_path / "job.py").write_text(RESTARTED)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *options, script, group], env=job_environment(), capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0 and done.stdout.count("8.0") == 2, done.stderr


def test_a_store_whose_host_has_frozen_is_given_up(tmp_path):
    script = f"""{SUM}
import os, signal, time
os.environ["SHARDLANG_TIMEOUT"] = "3"
os.kill(os.getpid(), signal.SIGSTOP) if sl.rank() == 0 else time.sleep(1)
x.full()
"""
    peer = run_ranks(script, srun(2), tmp_path, wait_for=[1])[1]
    assert peer.returncode == 1 and "the rendezvous store did not answer in 3 s" in peer.stderr
