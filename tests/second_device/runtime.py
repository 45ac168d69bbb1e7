"""`torch.away`: the device's counterpart of `torch.cuda`."""

import contextlib
import os
import types

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend


class Event:
    """A point in the device's stream of work. Only collectives take any time to reach it."""

    def record(self):
        self.awaited = list(runtime.awaited)

    def query(self):
        return all(work.done.is_set() for work in self.awaited)


class Runtime:
    """Each process sees one device, as under a scheduler. `AWAY_DEVICE_UUID` makes processes share theirs."""

    Event = Event

    def __init__(self):
        self.default_generators = (torch.Generator(),)
        self.host_reads = 0
        self.awaited = []  # the collectives that the next kernel must wait for

    def count_reads(self, count):
        self.host_reads += count

    def synchronize(self, device=None):
        for work in list(self.awaited):
            work.done.wait()
        self.awaited = [work for work in self.awaited if not work.done.is_set()]

    def get_device_properties(self, device):
        return types.SimpleNamespace(uuid=os.environ.get("AWAY_DEVICE_UUID", os.getpid()))

    def manual_seed_all(self, seed):
        self.default_generators[0].manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.default_generators[0].get_state()

    def set_rng_state(self, state, device=None):
        self.default_generators[0].set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def device(self, device):
        return contextlib.nullcontext()

    def set_device(self, device):
        assert torch.device(device) == AWAY, f"there is no {device}"

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    _initialized = True


runtime = Runtime()
_setup_privateuseone_for_python_backend("away", runtime)
AWAY = torch.device("away", 0)
