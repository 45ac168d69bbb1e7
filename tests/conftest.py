"""Shared set-up. `SHARDLANG_TESTS=long` runs the property tests at length, with fresh seeds."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

LONG = os.environ.get("SHARDLANG_TESTS") == "long"

os.environ["OMP_NUM_THREADS"] = "1"  # for the ranks that tests launch
torch.set_num_threads(1)

settings.register_profile(
    "shardlang",
    max_examples=1500 if LONG else 60,
    derandomize=not LONG,
    database=None,
    deadline=None,
    phases=list(Phase) if LONG else [Phase.explicit, Phase.generate],  # shrinking can take minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("shardlang")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
