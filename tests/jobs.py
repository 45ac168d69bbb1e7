"""Ranks started as a scheduler starts them: each with its environment, and with nothing to stop them."""

import os
import socket
import subprocess
import sys

from helpers import ROOT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def srun(size):
    job = {"SLURM_NTASKS": size, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 1, "MASTER_PORT": free_port()}
    return [job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(size)]


def mpirun(size):
    job = {"OMPI_COMM_WORLD_SIZE": size, "OMPI_COMM_WORLD_LOCAL_SIZE": size, "MASTER_PORT": free_port()}
    return [job | {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank} for rank in range(size)]


def environment(**changes):
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])  # this checkout, whichever one is installed
    return os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in changes.items()}


def run_ranks(script, places, folder, wait_for=None, **changes):
    """Each rank's `CompletedProcess`. Those that are not in `wait_for` are killed once these have ended."""
    (path := folder / "job.py").write_text(script)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, path], env=environment(**place, **changes), **options) for place in places
    ]
    try:
        for rank in wait_for or range(len(ranks)):
            ranks[rank].wait(90)
    finally:
        for rank in ranks:
            rank.kill()
    return [subprocess.CompletedProcess(rank.args, rank.wait(), *rank.communicate()) for rank in ranks]
