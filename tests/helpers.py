"""Comparing with plain PyTorch, and running many tests in one launch of real ranks."""

import contextlib
import functools
import os
import traceback
from pathlib import Path

import forked
import pytest
import torch
from placement import DEVICE, LONG, default_device
from torch.utils._pytree import tree_map_only

import shardlang as sl

ROOT = Path(__file__).parent.parent
counts_socket_bytes = pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs /proc/self/io")


def whole(tree):
    return tree_map_only(sl.ShardedTensor, _whole, tree)


def _whole(x):
    assert {shard.device for shard in x.detach().shards} <= {x.device}, f"a tensor on {x.device} has shards elsewhere"
    return x.detach().full()


def same(found, expected, **tolerance):
    torch.testing.assert_close(whole(found), whole(expected), equal_nan=True, check_device=False, **tolerance)


def exact(found, expected):
    same(found, expected, rtol=0, atol=0)


def numbered(shape, dtype=torch.float32):
    """A tensor whose elements differ, as far as the dtype allows."""
    return (torch.arange(torch.Size(shape).numel()) % 251 + 1).view(shape).to(dtype)


def gradients(module):
    return {name: p.grad for name, p in module.named_parameters()}


def written():
    """The bytes that this process has written, to sockets among the rest."""
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


@contextlib.contextmanager
def no_host_reads():
    """Fails if the block makes the host wait for the device."""
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        before = torch.away.host_reads
        yield
        assert torch.away.host_reads == before


class Ranks:
    """A decorator. All the tests that it marks run in one launch, each on every rank.

    `device` is the tests' default device. The quick profile forks the ranks, unless they must be `fresh` processes.
    """

    def __init__(self, count, device=DEVICE, fresh=False, **environment):
        self.launch = sl.launch if fresh or LONG or DEVICE == "cuda" else forked.launch
        self.count, self.device, self.environment, self.cases = count, device, environment, {}

    def __call__(self, case):
        self.cases[case.__name__] = case

        @pytest.mark.xdist_group(f"{case.__module__}-{self.count}")
        def test():
            failures = [f"rank {rank}: {r[case.__name__]}" for rank, r in enumerate(self.results) if r[case.__name__]]
            assert not failures, "\n".join(failures)

        return test

    @functools.cached_property
    def results(self):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"SHARDLANG_TIMEOUT": "60", **self.environment}.items():
                patch.setenv(name, value)
            return self.launch(_run_cases, self.count, self.cases, self.device, timeout=500)


def _run_cases(cases, device):
    failures = dict.fromkeys(cases)
    for name, case in cases.items():
        torch.manual_seed(0)
        try:
            with default_device(device):
                case()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures
