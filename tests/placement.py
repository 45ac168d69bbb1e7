"""The device under test: `SHARDLANG_TEST_DEVICE` is "cpu" (the default), "away" (see `second_device`) or "cuda"."""

import contextlib
import os
import sys

import torch
from torch.utils._device import DeviceContext

DEVICE = os.environ.get("SHARDLANG_TEST_DEVICE") or "cpu"
LONG = os.environ.get("SHARDLANG_TESTS") == "long"

if DEVICE == "away":
    import second_device  # noqa: F401
elif DEVICE == "cuda":
    assert torch.cuda.is_available(), "SHARDLANG_TEST_DEVICE=cuda needs a GPU, and a build of PyTorch with CUDA"
    torch.backends.cudnn.allow_tf32 = False
    # Ranks share GPUs. NCCL 2.30 allows that on request, and older ones if they take the ranks for different hosts.
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_SOCKET_IFNAME="lo", NCCL_MAX_CTAS="2", NCCL_IB_DISABLE="1")
    if "RANK" in os.environ:
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"


class _DefaultDevice(DeviceContext):
    """Like `with torch.device(...)`, but not for shardlang's own code, which must say where its tensors go."""

    @property
    def device(self):
        caller = sys._getframe(2)
        while caller.f_code.co_name == "__torch_function__":  # another mode, such as jit's, only passes the call on
            caller = caller.f_back
        ours = caller.f_globals.get("__name__", "").startswith("shardlang")
        return None if ours and sys._getframe(1).f_code.co_name == "__torch_function__" else self._device

    @device.setter
    def device(self, device):
        self._device = device


def default_device(device):
    unchanged = device == "cpu" and torch.get_default_device().type == "cpu"
    return contextlib.nullcontext() if unchanged else _DefaultDevice(device)
