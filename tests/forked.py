"""Real ranks that are forked from one server, which has imported what takes a new process ten seconds.

They share their hash seed and their addresses, as the ranks of `sl.launch` do not.
"""

import gc
import multiprocessing
import os
import pickle
import sys
import time
import traceback

import pytest
import torch.distributed as dist

from shardlang.runtime.job import join
from shardlang.runtime.launcher import _pickled

MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")]
PRELOADED = ["placement", "helpers", "opinfo", "torch._dynamo", "transformers.models.auto.modeling_auto", *MODELS]


def launch(fn, count, *args, timeout):
    """As `sl.launch`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    job |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "PYTHONPATH": os.pathsep.join(sys.path)}
    call, ranks = _pickled((fn, args)), {}
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", job["PYTHONPATH"])  # the first rank starts the server
            for rank in map(str, range(count)):
                ours, theirs = context.Pipe()
                environment = os.environ | job | {"RANK": rank, "LOCAL_RANK": rank}
                process = context.Process(target=_run_rank, args=(call, environment, theirs))
                process.start()
                theirs.close()
                ranks[process] = ours
        deadline, results = time.monotonic() + timeout, []
        for rank, pipe in enumerate(ranks.values()):
            assert pipe.poll(max(0, deadline - time.monotonic())), f"rank {rank} was still running after {timeout} s"
            error, result = pipe.recv()
            assert not error, f"rank {rank} failed:\n{error}"
            results.append(result)
        return results
    finally:
        for process in ranks:
            process.kill()
            process.join()


def _run_rank(call, environment, pipe):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    try:
        fn, args = pickle.loads(call)
        join()
        pipe.send((None, fn(*args)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    pipe.poll(None)  # its peers may still be reading its messages, so it stays until the parent is done
