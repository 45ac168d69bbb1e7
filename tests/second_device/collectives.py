"""A process group that behaves as NCCL's does, over gloo's sockets. Its backend is named "awayccl".

- `wait` returns at once. The host blocks later, in the device's next kernel.
- A collective whose peer is gone never ends, and nor does `shutdown` then. Only `abort` ends it.
- Messages have no tags. The first batch of them needs every rank of the group.
- A sum goes round a ring, and is rounded at every hop. A max or a min drops NaN.

It also carries CPU tensors, as the group that PyTorch makes of gloo and NCCL together does.
"""

import contextlib
import datetime
import functools
import queue
import threading

import torch
import torch.distributed as dist

from second_device.kernels import as_kernel, on_host
from second_device.runtime import AWAY, runtime

REFUSED = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
REDUCTIONS = {dist.ReduceOp.SUM: torch.add, dist.ReduceOp.MAX: torch.fmax, dist.ReduceOp.MIN: torch.fmin}
FOR_EVER = datetime.timedelta(days=1)
calls = []  # a test may read here the name of each collective on the device, and the bytes that it sends


class Work(dist.Work):
    def __init__(self):
        super().__init__()
        self.done = threading.Event()

    def wait(self, timeout=None):
        runtime.awaited.append(self)
        return True

    def is_completed(self):
        return self.done.is_set()


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.host, self.wire = (
            dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, timeout) for name in ("host", "device")
        )
        self.wire._set_default_timeout(FOR_EVER)
        self.stream, self.works, self.connected, self.batch = queue.SimpleQueue(), [], False, None
        threading.Thread(target=self._serve, daemon=True).start()

    def getBackendName(self):
        return "awayccl"

    def _serve(self):
        with contextlib.suppress(RuntimeError):  # the peer is gone, which NCCL does not notice
            while True:
                job, work = self.stream.get()
                job()
                work.done.set()

    def _enqueue(self, name, sent, job, *tensors):
        """Run `job` on the CPU's view of `tensors`, after all earlier work."""
        if any(tensor.device != AWAY or not tensor.is_contiguous() or tensor.dtype in REFUSED for tensor in tensors):
            raise RuntimeError(f"{name} takes contiguous tensors on the device, of NCCL's dtypes")
        calls.append((name, sent))
        work, earlier = Work(), list(runtime.awaited)
        with as_kernel():
            hosts = [on_host(tensor) for tensor in tensors]
        self.works = [*(old for old in self.works if not old.done.is_set()), work]
        self.stream.put((lambda: [*(old.done.wait() for old in earlier), job(*hosts)], work))
        return work

    def _collective(self, name, passes, job, *tensors):
        self.connected = True
        sent = passes * max(tensor.nbytes for tensor in tensors) * (self.size() - 1) // self.size()
        return self._enqueue(name, sent, job, *tensors)

    def _reduced(self, data, op):
        terms = [torch.empty_like(data) for _ in range(self.size())]
        self.wire.allgather([terms], [data]).wait()
        return functools.reduce(op, terms)

    def allreduce(self, tensors, options):
        if tensors[0].is_cpu:
            return self.host.allreduce(tensors, options)
        op = REDUCTIONS[options.reduceOp.op]
        return self._collective("all_reduce", 2, lambda data: data.copy_(self._reduced(data, op)), *tensors)

    def reduce_scatter_single(self, out, data, options):
        op = REDUCTIONS[options.reduceOp.op]

        def job(out, data):
            out.copy_(self._reduced(data, op).view(self.size(), -1)[self.rank()])

        return self._collective("reduce_scatter", 1, job, out, data)

    def all_gather_single(self, out, data, options):
        def job(out, data):
            self.wire.allgather([list(out.view(self.size(), -1))], [data]).wait()

        return self._collective("all_gather", 1, job, out, data)

    def alltoall_base(self, out, data, out_sizes, sizes, options):
        def job(out, data):
            self.wire.alltoall_base(out, data, out_sizes, sizes).wait()

        if sizes:
            self.connected = True
            return self._enqueue("all_to_all", (sum(sizes) - sizes[self.rank()]) * data.itemsize, job, out, data)
        return self._collective("all_to_all", 1, job, out, data)

    _reduce_scatter_base, _allgather_base = reduce_scatter_single, all_gather_single

    def send(self, tensors, peer, tag):
        return self._message("send", tensors[0], peer, tag)

    def recv(self, tensors, peer, tag):
        return self._message("recv", tensors[0], peer, tag)

    def _message(self, kind, tensor, peer, tag):
        if tensor.is_cpu and self.batch is None:
            return getattr(self.host, kind)([tensor], peer, tag)
        if self.batch is None:
            return self._messages([(kind, tensor, peer)])
        self.batch.append((kind, tensor, peer))

    def _messages(self, messages):
        def job(*hosts):
            pairs = zip(messages, hosts, strict=True)
            for work in [getattr(self.wire, kind)([host], peer, 0) for (kind, _, peer), host in pairs]:
                work.wait(FOR_EVER)

        sent = sum(tensor.nbytes for kind, tensor, _ in messages if kind == "send")
        return self._enqueue("messages", sent, job, *(tensor for _, tensor, _ in messages))

    def run_batch(self, ops):
        if not self.connected:
            self.connected = True
            self.wire.barrier().wait()
        self.batch = []
        _one_by_one(ops)
        messages, self.batch = self.batch, None
        return [self._messages(messages)]

    def broadcast(self, tensors, options):
        return self.host.broadcast(tensors, options)

    def allgather(self, outputs, tensors, options):
        return self.host.allgather(outputs, tensors, options)

    def barrier(self, opts=None):
        return self.host.barrier()

    def shutdown(self):
        for work in self.works:
            work.done.wait()

    def abort(self):
        for work in self.works:
            work.done.set()


def _batch_isend_irecv(ops):
    """PyTorch hands a batch over in one piece only to a backend that is written in C++."""
    return ops[0].group.run_batch(ops) if isinstance(ops[0].group, Group) else _one_by_one(ops)


_one_by_one, dist.batch_isend_irecv = dist.batch_isend_irecv, _batch_isend_irecv
dist.Backend.register_backend("awayccl", Group, devices=["away", "cpu"])
