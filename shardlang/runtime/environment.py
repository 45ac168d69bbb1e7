"""What the environment variables say: shardlang's settings, and the job that `torchrun`, `mpirun` or `srun` started."""

from __future__ import annotations

import os
import re
import zlib
from typing import NamedTuple

from shardlang.core.errors import ShardingError

DEFAULT_TIMEOUT = 600.0


def timeout() -> float:
    """How many seconds a rank waits for the others: `SHARDLANG_TIMEOUT`."""
    text = os.environ.get("SHARDLANG_TIMEOUT") or DEFAULT_TIMEOUT
    try:
        if 0 < float(text) < 1e9:
            return float(text)
    except ValueError:
        pass
    raise ShardingError(f"SHARDLANG_TIMEOUT={text} is not a number of seconds above 0: try 600")


def check_everything() -> bool:
    """Whether ranks compare every collective, not only its first use: `SHARDLANG_CHECK=1`."""
    return os.environ.get("SHARDLANG_CHECK", "").strip().lower() not in ("", "0", "false", "no", "off")


def launcher_hosts_store() -> bool:
    """Whether the launcher hosts the rendezvous store, as `torchrun` and `launch` do."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def join_timeout() -> float:
    """How many seconds a rank waits for the others to join. Processes are slow to start."""
    return max(timeout(), 120.0)


def backend_timeout() -> float:
    """The timeout of the process groups that shardlang makes. It is later than shardlang's own, which says more."""
    return join_timeout() + 30


def may_restart() -> bool:
    """Whether `torchrun` was told to start the job again after a failure."""
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


class Rendezvous(NamedTuple):
    """What this process needs to know to join its job."""

    rank: int
    size: int
    local_rank: int
    address: str  # of the rendezvous store
    port: int


class _Variables(NamedTuple):
    """The names of the variables that one launcher sets."""

    rank: str
    size: str
    local_rank: str
    local_size: str


# One launcher may start another, as in `srun torchrun`, so the innermost comes first.
_TORCHRUN = _Variables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = _Variables(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))
_SRUN = _Variables("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE")
_MPICH = _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_LAUNCHERS = (_TORCHRUN, _OPEN_MPI, _MPICH, _SRUN)


def rendezvous() -> Rendezvous | None:
    """None if no launcher started this process as one of a job."""
    launcher = next(filter(_started_this_process, _LAUNCHERS), None)
    if launcher is None:
        return None
    rank, size = _number(launcher.rank), _size(launcher)
    if size == 1 and launcher is not _TORCHRUN:  # a scheduler's single task is an ordinary process
        return None
    if not 0 <= rank < size:
        raise ShardingError(f"{launcher.rank}={rank} is not a rank of a job of {launcher.size}={size}")
    return Rendezvous(rank, size, local_rank(rank), _address(launcher), _port())


def local_rank(rank: int) -> int:
    """This process's number on its machine; `rank` if no launcher says."""
    given = [launcher.local_rank for launcher in _LAUNCHERS if launcher.local_rank in os.environ]
    return _number(given[0]) if given else rank


def _started_this_process(launcher: _Variables) -> bool:
    if launcher.rank not in os.environ or launcher.size not in os.environ:
        return False
    if launcher is _SRUN:  # a batch script and salloc's shell have a rank too, but no peers
        if "SLURM_STEP_ID" in os.environ:
            return 0 <= _number("SLURM_STEP_ID") < 1 << 31
        return os.environ.get("ENVIRONMENT") != "BATCH"
    return launcher is not _TORCHRUN or "MASTER_ADDR" in os.environ


def _size(launcher: _Variables) -> int:
    in_step = launcher is _SRUN and "SLURM_STEP_NUM_TASKS" in os.environ
    return _number("SLURM_STEP_NUM_TASKS" if in_step else launcher.size)


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ShardingError(f"{name}={os.environ[name]} is not a whole number") from None


def _address(launcher: _Variables) -> str:
    if address := os.environ.get("MASTER_ADDR"):
        return address
    nodes = os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES")
    if os.environ.get(launcher.local_size) == os.environ[launcher.size] or (nodes == "1" and not _by_mpirun()):
        return "127.0.0.1"
    lists = ["SLURM_JOB_NODELIST", "SLURM_NODELIST"]
    if not _by_mpirun():
        lists.insert(0, "SLURM_STEP_NODELIST")
    for name in lists:
        if os.environ.get(name):
            return _first_host(os.environ[name])
    raise ShardingError(
        f"this process is rank {os.environ[launcher.rank]} of {os.environ[launcher.size]} ({launcher.rank}), "
        "but nothing says where rank 0 is.\n"
        "  Set MASTER_ADDR to its host for every rank, as in mpirun -x MASTER_ADDR=$(hostname)."
    )


def _by_mpirun() -> bool:
    """Slurm's step is then that of MPI's own daemons, which may leave out the first node."""
    return _OPEN_MPI.local_rank in os.environ or _MPICH.local_rank in os.environ


def _first_host(hosts: str) -> str:
    """The first name in one of Slurm's lists: "gpu[07-09,12],cpu3" gives "gpu07"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0].strip()


def _port() -> int:
    """Jobs that share a host must not share a port, so the default follows from the job's name."""
    if os.environ.get("MASTER_PORT"):
        return _number("MASTER_PORT")
    names = ["SLURM_JOB_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]
    if not _by_mpirun():
        names.append("SLURM_STEP_ID")
    job = "/".join(os.environ.get(name, "") for name in names)
    return 20000 + zlib.crc32(job.encode()) % 10000
