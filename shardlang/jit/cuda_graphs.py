"""Replaying a region from a CUDA graph.

A graph reads and writes fixed addresses. An argument whose memory stays from call to call, such as a weight or a KV
cache, is read where it is. Any other is copied to a buffer first, and results are copied out of buffers. So a call
means just what it does without a graph, and all graphs can share the buffers and one pool of scratch memory.
Collectives stay between the graphs, where the ranks still check that they agree.
"""

from __future__ import annotations

import collections
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shardlang import _torch
from shardlang.core.errors import FallbackWarning

WARM_UP_CALLS = 2
Function: TypeAlias = Callable[[list[Any]], Sequence[Any]]  # it may empty the list, to free each operand early


class CudaRecorder:
    """Records on one device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool, self._stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """What launches the kernels of `work` again. They have not run yet."""
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on making CUDA calls meanwhile.
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.device(self._device), capture:
            work()
        return graph.replay


RECORDERS: dict[str, Callable[[torch.device], Any]] = {"cuda": CudaRecorder}  # by the type of device


class Graphs:
    """What the graphs of one jitted function share."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._recorders: dict[torch.device, Any] = {}
        self._buffers: dict[Hashable, list[torch.Tensor]] = collections.defaultdict(list)

    def takes(self, devices: Collection[torch.device]) -> bool:
        return len(devices) == 1 and next(iter(devices)).type in RECORDERS

    def graphed(self, function: Function, written: list[int]) -> Function:
        return _Graphed(self, function, written)

    def record(self, device: torch.device, work: Callable[[], None]) -> Callable[[], None]:
        if device not in self._recorders:
            self._recorders[device] = RECORDERS[device.type](device)
        return self._recorders[device].record(work)

    def buffers(self, forms: Sequence[_Form]) -> list[torch.Tensor]:
        """A flat buffer for each, and no two the same."""
        found, used = [], collections.Counter[Hashable]()
        for form in forms:
            shared = self._buffers[key := (form.span, form.dtype, form.device)]
            if used[key] == len(shared):
                with torch.inference_mode(False):
                    shared.append(torch.empty(form.span, dtype=form.dtype, device=form.device))
            found.append(shared[used[key]])
            used[key] += 1
        return found


class _Form(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        return (
            0 if 0 in self.shape else 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        )


def _form(tensor: torch.Tensor) -> _Form:
    return _Form(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


class _Graphed:
    def __init__(self, graphs: Graphs, function: Function, written: list[int]) -> None:
        self._graphs, self._function, self._written = graphs, function, written
        self._calls, self._gave_up = 0, False
        self._storages: dict[int, StorageWeakRef] = {}  # of the arguments whose memory has never changed
        self._replay: Callable[[], None] | None = None
        self._assumed: Any = None  # the addresses and the strides that it was recorded with

    def __call__(self, tensors: list[Any]) -> Sequence[Any]:
        if self._gave_up:
            return self._function(tensors)
        if self._calls < WARM_UP_CALLS:
            return self._warm_up(tensors)
        with self._graphs.lock, torch.no_grad():
            if self._replay is None or self._assumed != self._assumptions(tensors):
                self._record(tensors)
            if self._replay is not None:
                return self._replayed(self._replay, tensors)
        return self._function(tensors)

    def _warm_up(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """These calls compile, let libraries set up their workspaces, and show which arguments stay."""
        results = self._function(list(tensors))
        ends = [*tensors, *results]
        is_plain = all(isinstance(end, torch.Tensor) and not (end.is_conj() or end.is_neg()) for end in ends)
        if not is_plain or not self._graphs.takes({end.device for end in ends}):
            self._gave_up = True
            return results
        if not self._calls:
            self._storages = {i: StorageWeakRef(tensor.untyped_storage()) for i, tensor in enumerate(tensors)}
        self._forget_moved(tensors)
        self._results, self._device = list(map(_form, results)), ends[0].device
        self._calls += 1
        return results

    def _forget_moved(self, tensors: Sequence[torch.Tensor]) -> None:
        self._storages = {i: old for i, old in self._storages.items() if old.cdata == _torch.storage_id(tensors[i])}

    def _assumptions(self, tensors: Sequence[torch.Tensor]) -> Any:
        return [tensors[i].data_ptr() for i in self._storages], [tensor.stride() for tensor in tensors]

    def _record(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._replay is not None:  # as when each batch is another slice of one tensor
            addresses = zip(list(self._storages.items()), self._assumed[0], strict=True)
            self._storages = {i: old for (i, old), address in addresses if tensors[i].data_ptr() == address}
        self._forget_moved(tensors)
        self._assumed = self._assumptions(tensors)
        copied = {i: _form(tensor) for i, tensor in enumerate(tensors) if i not in self._storages}
        buffers = self._graphs.buffers([*copied.values(), *self._results])
        self._inputs, self._outputs = dict(zip(copied, buffers, strict=False)), buffers[len(copied) :]
        arguments = list(tensors)
        for i, form in copied.items():
            arguments[i] = self._inputs[i].as_strided(form.shape, form.stride)
        self._copy_in(tensors)

        def work() -> None:
            results = self._function(list(arguments))
            for buffer, form, result in zip(self._outputs, self._results, results, strict=True):
                buffer.as_strided(form.shape, form.stride).copy_(result)

        try:
            self._replay = self._graphs.record(self._device, work)
        except RuntimeError as error:
            self._replay, self._gave_up = None, True
            text = f"jit runs a part of this function without a CUDA graph, because recording it raised {error!r}"
            warnings.warn(f"{text}. The result is right, but slower.", FallbackWarning, stacklevel=2)

    def _copy_in(self, tensors: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Returns the memory of each argument that it has copied, as a flat tensor."""
        flat = {i: tensors[i].as_strided(buffer.shape, (1,)) for i, buffer in self._inputs.items()}
        _copy(list(self._inputs.values()), list(flat.values()))
        return flat

    def _replayed(self, replay: Callable[[], None], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        flat = self._copy_in(tensors)
        replay()
        results = list(map(torch.empty_like, self._outputs))
        changed = [i for i in self._written if i in flat]
        _copy(results + [flat[i] for i in changed], self._outputs + [self._inputs[i] for i in changed])
        return [result.as_strided(f.shape, f.stride) for result, f in zip(results, self._results, strict=True)]
