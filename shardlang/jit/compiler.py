"""What runs a region: Inductor or another backend of `torch.compile`, a CUDA graph, or both.

A region's function first becomes a graph of aten ops, which also takes apart the kernels that are written in Python.
Regions with the same graph, such as those of a model's repeated blocks, share one compiled function.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from shardlang import _dynamo, _torch
from shardlang.core.errors import FallbackWarning
from shardlang.graph.program import Apply, Compute
from shardlang.jit.cuda_graphs import Function, Graphs
from shardlang.rules.call import dense_stride, substitute
from shardlang.tensor import checks
from shardlang.tensor.actions import Argument
from shardlang.tensor.random_keys import draws
from shardlang.tensor.replicas import deterministically


def compiler_for(compile: Any, cuda_graph: bool) -> Compiler | None:
    """For `jit`'s options of these names."""
    backend = "inductor" if compile is True else compile or None
    return Compiler(backend, cuda_graph) if backend or cuda_graph else None


class Compiler:
    """It serves all the programs of one jitted function."""

    def __init__(self, backend: Any, cuda_graph: bool) -> None:
        self._backend, self._graphs = backend, Graphs() if cuda_graph else None
        self.fuses = backend is not None
        self._compiled: dict[Hashable, Function] = {}
        self._kernels: dict[Hashable, bool] = {}

    def takes(self, step: Compute | Apply) -> bool:
        """Whether the instruction is only tensor arithmetic, with no state and no wait for the host."""
        devices = {value.meta.device for value in step.reads + step.makes if value.meta is not None}
        if self._graphs and not self._graphs.takes(devices) and (not self._backend or len(devices) > 1):
            return False
        if isinstance(step, Apply):
            return _is_pure_arithmetic(step.op, step.call.args, step.call.kwargs)
        if step.task.joint is not None:
            return False
        if any(value.meta is None for value in step.reads):  # a kernel that draws for itself takes its key on the host
            return step.task.name == "random"
        if (key := (step.task, *(value.meta for value in step.reads))) not in self._kernels:
            self._kernels[key] = _is_traceable(step)
        return self._kernels[key]

    def compiled(self, function: Function, written: list[int], worth_compiling: bool) -> Function:
        """A function that does the same. It writes to the arguments at the places `written`."""
        if self._backend and worth_compiling:
            function = _Lazy(function, self._compile)
        return self._graphs.graphed(function, written) if self._graphs else function

    def _compile(self, function: Function, tensors: Sequence[torch.Tensor]) -> Function:
        # A fused kernel may give None for a statistic that only its own backward reads.
        if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            return function
        metas = tuple((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors)
        try:
            graph = _aten_graph(lambda *given: function(list(given)), metas)
        except Exception as error:
            text = f"jit does not compile a part of this function, which raised {error!r} without data"
            warnings.warn(f"{text}. The result is right, but slower.", FallbackWarning, stacklevel=2)
            return function
        constants = tuple(id(getattr(graph, node.target)) for node in graph.graph.find_nodes(op="get_attr"))
        signs = tuple((tensor.is_conj(), tensor.is_neg()) for tensor in tensors)
        if (key := (graph.code, metas, signs, constants)) not in self._compiled:
            self._compiled[key] = self._through_backend(graph, tensors)
        return self._compiled[key]

    def _through_backend(self, graph: torch.fx.GraphModule, tensors: Sequence[torch.Tensor]) -> Function:
        """Inductor is called directly, because `torch.compile` would keep every operand until the region ends."""
        if self._backend == "inductor":
            return _dynamo.inductor(graph, tensors)
        compiled = torch.compile(graph.forward, backend=self._backend, dynamic=False)
        return lambda given: compiled(*given)


class _Lazy:
    """It is compiled when it is called, for the strides that its arguments then have."""

    def __init__(self, function: Function, compile: Callable[[Function, Sequence[torch.Tensor]], Function]) -> None:
        self._function, self._compile = function, compile
        self._compiled: dict[Hashable, Function] = {}

    def __call__(self, tensors: list[Any]) -> Sequence[Any]:
        strides = tuple([None if tensor is None else tensor.stride() for tensor in tensors])
        with torch.no_grad():
            if strides not in self._compiled:
                self._compiled[strides] = self._compile(self._function, tensors)
            return self._compiled[strides](tensors)


def _aten_graph(function: Callable[..., Any], metas: Sequence[tuple]) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    with _torch.without_modes(), _torch.faking_with(_torch.FakeTensorMode(allow_non_fake_inputs=True)), torch.no_grad():
        tensors = [torch.empty_strided(shape, stride, dtype=dtype, device=at) for shape, stride, dtype, at in metas]
        return make_fx(lambda *given: function(*given))(*tensors)


def _is_pure_arithmetic(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Recurrent kernels keep what their backward needs only in grad mode. A compiler may choose other offsets."""
    name = _torch.aten_name(op)
    if name.startswith("as_strided") or any(part in name for part in ("rnn", "lstm", "gru")):
        return False
    return not draws(op, args, kwargs)


def _is_traceable(step: Compute) -> bool:
    """A graph would not keep the request for a deterministic kernel, without which replicas drift apart."""
    mesh = next(value.meta.layout.mesh for value in step.makes + step.reads if value.is_sharded)
    positions = checks.transport(mesh).positions(mesh)
    for position in positions:
        call = step.task.call_at(position)
        if isinstance(call.fn, _torch.OpOverload):
            if not _is_pure_arithmetic(*call):
                return False
        elif call.fn is deterministically or not _has_aten_graph(step, mesh, position):
            return False
    return bool(positions)


def _has_aten_graph(step: Compute, mesh: Any, position: int) -> bool:
    shapes = [value.layout_on(mesh).local_shape(position) for value in step.reads]
    rows = zip(shapes, (value.meta for value in step.reads), strict=True)
    metas = [(shape, dense_stride(shape, meta.stride), meta.dtype, meta.device) for shape, meta in rows]
    call = step.task.call_at(position)

    def kernel(*tensors: torch.Tensor) -> Any:
        given = (*tensors, *step.scalars)
        args, kwargs = substitute((call.args, call.kwargs), Argument, lambda argument: given[argument.number])
        return call.fn(*args, **kwargs)

    try:
        graph = _aten_graph(kernel, metas)
    except Exception:  # it reads its data, or calls what fake tensors cannot run
        return False
    return all(_is_pure_arithmetic(node.target, node.args, node.kwargs) for node in graph.graph.nodes)
