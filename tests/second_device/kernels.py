"""Every op of the device: check the operands, run the CPU's kernel on the same memory, and relabel the results."""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from second_device.runtime import AWAY, runtime
from shardlang.jit.captures import profiled
from shardlang.ops import recurrent

aten, CPU = torch.ops.aten, torch.device("cpu")
TAKE_CPU_INDICES = {aten.index, aten._index_put_impl_}
ATOMIC_ADDS = {aten.index_add, aten.scatter_add, aten._index_put_impl_, aten.embedding_dense_backward}
NEVER_DETERMINISTIC = {aten._adaptive_avg_pool2d_backward, aten.reflection_pad1d_backward}
_disorder = torch.Generator()
_disorder.seed()


@contextlib.contextmanager
def as_kernel():
    """A block that no mode, no autocast and no autograd sees."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        profiled(None),
    ):  # a real device's kernels are not Python, so `jit` does not follow what they read
        yield


def on_host(tensor):
    """A CPU tensor over a device tensor's memory."""
    if not isinstance(tensor, torch.Tensor) or tensor.device != AWAY:
        return tensor
    return _point(torch.empty(0, dtype=tensor.dtype, device=CPU), tensor.untyped_storage().host, tensor)


def on_device(tensor, storages=()):
    """A device tensor over a CPU tensor's memory. It has one of `storages` if that is the same memory."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    return _point(torch._C._acc.create_empty_tensor((0,), tensor.dtype), _storage(tensor, storages), tensor)


def _storage(tensor, storages):
    host = tensor.untyped_storage()
    for storage in storages:
        if storage.host is host and storage.nbytes() == host.nbytes():
            return storage
    return _over(host)


def _over(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), AWAY, host.nbytes())
    storage.host = host
    return storage


def _point(tensor, storage, like):
    set_ = aten.set_.source_Storage_storage_offset
    set_._op_dk(torch._C.DispatchKey.CPU, tensor, storage, like.storage_offset(), like.shape, like.stride())
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def run(op, *args, **kwargs):
    if op is aten._efficientzerotensor.default:  # a zero tangent has no memory, and this device's tensors need some
        op = aten.zeros.default
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    with as_kernel():
        _check_devices(op, args, tensors)
        if not op.is_view and "empty" not in op.__name__:
            runtime.synchronize()
        runtime.count_reads(_reads_on_host(op, args))
        own = [tensor for tensor in tensors if tensor.device == AWAY]
        hosts = {id(tensor): on_host(tensor) for tensor in own}
        args, kwargs = tree_map(lambda v: CPU if _is_away(v) else hosts.get(id(v), v), (args, kwargs))
        with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
            result = op(*_with_wrapped_numbers(op, args), **kwargs)
        if _adds_in_any_order(op, args, kwargs):
            round_differently(result)
        storages = [tensor.untyped_storage() for tensor in own]
        for tensor in own if op._schema.is_mutable else ():  # it may have been resized
            host = hosts[id(tensor)]
            if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):
                _point(tensor, _storage(host, storages), host)
        given = {id(hosts[id(tensor)]): tensor for tensor in own}
        return tree_map(lambda v: given[id(v)] if id(v) in given else on_device(v, storages), result)


def _with_wrapped_numbers(op, args):
    """A number that C++ had wrapped in a tensor reaches Python as a number again, which most ops refuse."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return args
    beside = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
    return [
        torch.tensor(arg, dtype=torch.result_type(beside, arg))
        if isinstance(arg, int | float | complex) and str(formal.type) == "Tensor"
        else arg
        for arg, formal in zip(args, op._schema.arguments, strict=False)
    ]


def _is_away(value):
    return isinstance(value, torch.device) and value.type == AWAY.type


def _check_devices(op, args, tensors):
    if op.overloadpacket in TAKE_CPU_INDICES and args[0].device == AWAY:
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        if tensor.device != AWAY and (tensor.ndim or (op._schema.is_mutable and tensor is args[0])):
            raise RuntimeError(f"Expected all tensors to be on the same device: {op} got away:0 and {tensor.device}")


def _reads_on_host(op, args):
    if op.overloadpacket in TAKE_CPU_INDICES:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags)


@contextlib.contextmanager
def _own_generator():
    before = torch.get_rng_state()
    torch.set_rng_state(runtime.get_rng_state())
    try:
        yield
    finally:
        runtime.set_rng_state(torch.get_rng_state())
        torch.set_rng_state(before)


def _adds_in_any_order(op, args, kwargs):
    if op.overloadpacket is aten._index_put_impl_ and not any(args[3:4]):
        return False
    atomic = op.overloadpacket in ATOMIC_ADDS and not torch.are_deterministic_algorithms_enabled()
    return atomic or op.overloadpacket in NEVER_DETERMINISTIC


def round_differently(result):
    """Change the last bit of half the elements. Whole numbers add up exactly in any order."""
    if result.is_floating_point():
        chosen = (torch.rand(result.shape, generator=_disorder) < 0.5) & (result != result.round())
        result.copy_(torch.where(chosen, result.nextafter(result * 2), result))


def _copy(source, target, non_blocking=False):
    with as_kernel():
        runtime.synchronize()
        runtime.count_reads(target.device != AWAY and source.numel() > 0)
        on_host(target).copy_(on_host(source))
    return target


def _set_storage(tensor, storage, offset, size, stride=()):
    with as_kernel():
        like = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(storage.host, offset, size, stride)
        return _point(tensor, storage, like)


def _batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    """CUDA's returns the statistics that it used, also when it is not training."""
    out, *statistics = run(aten.native_batch_norm.default, x, weight, bias, mean, variance, training, momentum, eps)
    return out, *(statistics if training else (mean.clone(), (variance + eps).rsqrt()))


def _in_low_precision(op, *args, **kwargs):
    dtype = torch.get_autocast_dtype(AWAY.type)
    with torch._C._DisableAutocast():
        casts = (arg.to(dtype) if getattr(arg, "dtype", None) == torch.float32 else arg for arg in args)
        return op(*casts, **kwargs)


def _kernel_of(op):
    return lambda *args, **kwargs: run(op, *args, **kwargs)


_everything, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(run, "PrivateUse1")
library.impl("_copy_from", _copy, "PrivateUse1")
library.impl("set_.source_Storage_storage_offset", _set_storage, "PrivateUse1")
library.impl(
    "set_.source_Storage", lambda x, data: _set_storage(x, data, 0, [data.nbytes() // x.itemsize]), "PrivateUse1"
)
# `Module.to` keeps tied weights tied only if it may assign `.data`, which it may between the CPU and CUDA.
for _key in ("AutogradPrivateUse1", "PrivateUse1"):
    library.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, _key)
# PyTorch's own definitions of the first four leave them to the backend, or are slow. `torch.tensor` calls the rest
# under a dispatch mode, where PyTorch finds no fallback.
for _op in (aten.convolution, aten.convolution_backward, aten.native_layer_norm, aten.native_group_norm):
    library.impl(_op.default, _kernel_of(_op.default), "PrivateUse1")
for _op in (aten.empty.memory_format, aten.empty_strided.default):
    library.impl(_op, _kernel_of(_op), "PrivateUse1")
library.impl("native_batch_norm", _batch_norm, "PrivateUse1")
library.impl("histc", lambda x, *options: run(aten.histc.default, x.double(), *options).to(x.dtype), "PrivateUse1")
# The CPU has no fused recurrent steps. `test_training_steps` checks these against the CPU's layers.
for _name, _fn in [
    ("_thnn_fused_gru_cell", recurrent.gru_step),
    ("_thnn_fused_gru_cell_backward", recurrent.gru_step_backward),
    ("_thnn_fused_lstm_cell", recurrent.lstm_step),
    ("_thnn_fused_lstm_cell_backward_impl", recurrent.lstm_step_backward),
]:
    library.impl(_name, functools.partial(_fn, None), "PrivateUse1")
# The CPU's kernels of these views touch no data.
for _op in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.view_as_real, aten.view_as_complex):
    library.impl(_op.default, functools.partial(_op.default._op_dk, torch._C.DispatchKey.CPU), "PrivateUse1")

_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _op in (aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.conv2d, aten.scaled_dot_product_attention):
    library.impl(_op.default, functools.partial(_in_low_precision, _op.default), "AutocastPrivateUse1")

# PyTorch would copy a storage with the device's allocator, and it has none.
_clone_storage, _storage_to_cpu = torch.UntypedStorage.clone, torch.UntypedStorage.cpu
torch.UntypedStorage.clone = lambda s: _over(s.host.clone()) if s.device == AWAY else _clone_storage(s)
torch.UntypedStorage.cpu = lambda s: s.host.clone() if s.device == AWAY else _storage_to_cpu(s)
