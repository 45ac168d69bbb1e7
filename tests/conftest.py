"""Shared set-up. `SHARDLANG_TESTS=long` runs the property tests at length, with fresh seeds.

With `SHARDLANG_TEST_DEVICE` set, only the tests of `ON_DEVICE` run, on that device: see `placement`.
"""

import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from placement import DEVICE, LONG, default_device

ON_DEVICE = ["models", "autograd", "gradients", "jit", "jit_masks", "random", "custom_ops", "checkpoints"]
ON_DEVICE += ["transforms", "construction", "shard_map", "spmd_ranks", "halos", "pipelines", "batches"]
if LONG or DEVICE == "cuda":
    ON_DEVICE += ["precision", "optimizers", "chunked_loss", "memory_budget", "jit_steps"]
# The second device is slow. Its quick profile leaves out what the CPU's has run, and that depends little on a device.
BRIEF = DEVICE == "away" and not LONG
if DEVICE == "cuda":  # the second device lacks sparse tensors, and has no kernels of its own to test
    ON_DEVICE += ["operators", "jit_regions"]

os.environ["OMP_NUM_THREADS"] = "1"  # for the ranks that tests launch
torch.set_num_threads(1)

settings.register_profile(
    "shardlang",
    max_examples=1500 if LONG else 60 if DEVICE == "cpu" else 20,
    derandomize=not LONG,
    database=None,
    deadline=None,
    phases=list(Phase) if LONG else [Phase.explicit, Phase.generate],  # shrinking can take minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("shardlang")


def pytest_ignore_collect(collection_path):
    """The files in `device/` need a device, and most of the others have no use for one."""
    if collection_path.name.startswith("test_") and collection_path.suffix == ".py":
        if collection_path.parent.name == "device":
            return DEVICE == "cpu" or None
        return (DEVICE != "cpu" and collection_path.stem.removeprefix("test_") not in ON_DEVICE) or None


def pytest_collection_finish():
    """Every full garbage collection would otherwise walk all of torch and transformers."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_and_placed(request):
    """The tests in `device/` place their tensors themselves."""
    torch.manual_seed(0)
    with default_device("cpu" if request.path.parent.name == "device" else DEVICE):
        yield
