"""The settings of a job, read from the environment."""

import os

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
    """Whether ranks compare every step, not only its first use: `SHARDLANG_CHECK=1`."""
    return os.environ.get("SHARDLANG_CHECK", "").strip().lower() not in ("", "0", "false", "no", "off")


def store_outlives_ranks() -> bool:
    """Whether the launcher hosts the rendezvous store, as `torchrun` and `launch` do."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def start_limit() -> float:
    """How many seconds a rank waits for the others to join. Processes are slow to start."""
    return max(timeout(), 120.0)


def backend_limit() -> float:
    """The timeout of the process groups that shardlang makes. It is later than shardlang's own, which says more."""
    return start_limit() + 30


def may_restart() -> bool:
    """Whether `torchrun` was told to start the job again after a failure."""
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
