"""`launch`: run a function on local ranks. Each rank is a fresh process that runs `run_worker`."""

from __future__ import annotations

import importlib
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import torch.distributed as dist

from shardlang.core.errors import RankError, ShardingError
from shardlang.runtime.job import join

MAX_RANKS = 256
GRACE_SECONDS = 1.0  # for the other ranks to report, once one has failed
_WORKER = "import sys; from shardlang.runtime.launcher import run_worker; run_worker(sys.argv[1])"


def launch(fn: Callable[..., Any], nprocs: int, *args: Any, timeout: float | None = None) -> list[Any]:
    """Run `fn(*args)` on `nprocs` local ranks, joined as one job, and return their results by rank.

    If a rank fails, or `timeout` seconds pass, all are stopped and a `RankError` gives the traceback.
    """
    if not callable(fn) or not isinstance(nprocs, int):
        raise TypeError("launch takes a function and a number of ranks: launch(fn, 2, *args)")
    if not 1 <= nprocs <= MAX_RANKS:
        raise ShardingError(f"launch starts 1 to {MAX_RANKS} ranks, not {nprocs}: simulate a larger mesh")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // nprocs)),
        **os.environ,
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(nprocs),
        "LOCAL_WORLD_SIZE": str(nprocs),
    }
    workers: list[subprocess.Popen] = []
    with tempfile.TemporaryDirectory(prefix="shardlang-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(_pickled((fn, args)))
        try:
            for rank in map(str, range(nprocs)):
                own = {**environment, "RANK": rank, "LOCAL_RANK": rank}
                own["TORCHELASTIC_ERROR_FILE"] = str(folder / f"{rank}.json")  # where its watchdog leaves the cause
                workers.append(subprocess.Popen([sys.executable, "-c", _WORKER, name], env=own, stdin=subprocess.PIPE))
            _supervise(workers, folder, timeout)
        finally:
            for worker in workers:
                with worker:
                    worker.kill()
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(nprocs)]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # as torch's configs are
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def _pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def _supervise(workers: list[subprocess.Popen], folder: Path, timeout: float | None) -> None:
    began, failed_at = time.monotonic(), None
    while True:
        codes = [worker.poll() for worker in workers]
        now = time.monotonic()
        silent = [r for r, code in enumerate(codes) if code is not None and not any(folder.glob(f"*-{r}"))]
        errors = sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
        if silent or errors:
            failed_at = failed_at or now
            if None not in codes or now - failed_at > GRACE_SECONDS:
                reports = [
                    f"rank {rank} {_describe_exit(codes[rank] or 0, folder / f'{rank}.json')}" for rank in silent
                ]
                reports += [f"rank {path.name[6:]} failed:\n{path.read_text('utf-8')}" for path in errors[:2]]
                raise RankError("\n".join(reports))
        elif None not in codes:
            return
        elif timeout is not None and now - began > timeout:
            running = [rank for rank, code in enumerate(codes) if code is None]
            raise RankError(f"ranks {running} were still running after {timeout:g} s, and were stopped")
        time.sleep(0.02)


def _describe_exit(code: int, report: Path) -> str:
    if code > 0 and report.exists():
        return f"failed:\n{json.loads(report.read_bytes())['message']['message']}"
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code} and no result"


def run_worker(folder: str) -> None:
    """The body of one rank."""

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    rank, draft = os.environ["RANK"], Path(folder, f"{os.getpid()}.draft")
    try:
        fn, args = pickle.loads(Path(folder, "call").read_bytes())
        join()
        outcome, data = "result", _pickled(fn(*args))
    except BaseException:
        outcome, data = "error", traceback.format_exc().encode()
    draft.write_bytes(data)
    draft.rename(Path(folder, f"{outcome}-{rank}"))
