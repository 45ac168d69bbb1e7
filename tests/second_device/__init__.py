"""A stand-in for a GPU, named "away", with a stand-in for NCCL. Importing this registers both for the whole process.

Its tensors are ordinary `torch.Tensor`s over CPU memory, and its arithmetic is the CPU's. The rest is a GPU's:

- It refuses CPU operands, has a random generator of its own, and runs backward on another thread (`kernels`).
- It counts the reads that would make the host wait, in `runtime.host_reads`.
- Its scatters add in no fixed order, unless PyTorch is told to be deterministic.
- Its attention kernels take, check and return what CUDA's do (`attention`).
- Its collectives run behind the host's back, have no tags, and end only when aborted (`collectives`).

One limit is PyTorch's: on a device that is written in Python, an exception that leaves a dispatched op
during backward aborts the process. One that leaves a `torch.autograd.Function` is raised as usual.
"""

from second_device import attention, collectives, kernels
from second_device.runtime import runtime

__all__ = ["attention", "collectives", "kernels", "runtime"]
