"""Every use of PyTorch's private API but Dynamo's, so that a new release breaks one file."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import logging
import operator
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._functorch import eager_transforms, pyfunctorch
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

# What a fake tensor raises when only the data could tell the answer.
NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
without_subclass_functions: Any = torch._C.DisableTorchFunctionSubclass
without_function_modes: Any = torch._C.DisableTorchFunction
without_autocast: Any = torch._C._DisableAutocast
below_autograd: Any = torch._C._AutoDispatchBelowADInplaceOrView
without_modes: Any = _disable_current_modes
# Ops whose Python function takes the same arguments, and parses them sooner.
_BINDINGS: dict[Any, Any] = {
    operator.attrgetter(name)(torch.ops.aten): getattr(home, name.partition(".")[0])
    for home, names in [
        (torch, "t.default transpose.int permute.default unsqueeze.default cat.default clone.default"),
        (torch, "add.Tensor mul.Tensor neg.default rsqrt.default sum.dim_IntList mean.dim"),
        (torch, "mm.default bmm.default addmm.default native_layer_norm.default"),
        (torch.Tensor, "view.default expand.default add_.Tensor mul_.Tensor"),
        (torch._C._nn, "gelu.default silu.default"),
    ]
    for name in names.split()
}
_OWN_HOOK = "shardlang"
PACKAGE = os.path.dirname(__file__) + os.sep
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class QuietMode(TorchDispatchMode):
    """A dispatch mode that only watches. `torch.compile` and higher-order ops work under it as they do without."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def schema(op: OpOverload) -> Any:
    return op._schema


def bare(op: Any) -> Callable[..., Any]:
    """The op's cheapest entry point: its own binding, or else the op without its Python wrapper."""
    return _BINDINGS.get(op) or op._op if type(op) is OpOverload else op


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch itself defines `op` by other ops."""
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)


def composite(op: OpOverload) -> Callable[..., Any]:
    return functools.partial(op._op_dk, _COMPOSITE)


def intercept_for_subclasses(op: OpOverload, fn: Callable[..., Any]) -> object:
    """Run `fn` above autograd in the place of `op`, for as long as the result is kept.

    Its dispatch key is set only by tensor subclasses and dispatch modes, so other calls never reach it.
    """
    library = torch.library.Library(op.namespace, "IMPL")
    library.impl(op, fn, "PythonTLSSnapshot")
    return library


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


@functools.cache
def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_fallback_kernels=False)


@contextlib.contextmanager
def bare_kernels() -> Iterator[None]:
    """Ops inside pass by no dispatch mode, autocast or function transform."""
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()
    with modes, torch._C._DisableAutocast(), torch._C._DisableFuncTorch():
        yield


@contextlib.contextmanager
def faking() -> Iterator[None]:
    """Tensors made inside have shapes, strides, dtypes and devices, and no data."""
    try:
        with without_logged_failures(), bare_kernels(), _fake_mode():
            yield
    finally:
        _fake_mode().fake_tensor_converter.constant_storage_mapping.clear()
        if len(FakeTensorMode.cache) > 1 << 14:
            FakeTensorMode.cache_clear()


# Besides views and pointwise ops, those whose results have the same shapes, strides and dtypes on every device.
_ALIKE_ON_EVERY_DEVICE = """
    mm addmm bmm _unsafe_view _to_copy sum mean amax cat stack slice_backward select_backward constant_pad_nd
    new_empty_strided embedding embedding_dense_backward nll_loss_forward nll_loss_backward
    _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
"""
_NORMS = ("native_layer_norm", "native_group_norm", "native_batch_norm")
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats")


def aten_name(op: Any) -> str:
    """An aten op's name without its overload; empty for any other op."""
    return op.overloadpacket.__name__ if getattr(op, "namespace", None) == "aten" else ""


@functools.lru_cache(maxsize=4096)
def is_alike_on_every_device(op: Any) -> bool:
    name = aten_name(op)
    return bool(name) and (op.is_view or torch.Tag.pointwise in op.tags or name in _ALIKE_ON_EVERY_DEVICE.split())


def undeclared_writes(op: Any) -> list[str]:
    """The arguments that `op` writes to, though its schema does not say so."""
    return ["running_mean", "running_var"] if aten_name(op) in _BATCH_NORMS and op._overloadname != "out" else []


def is_undeclared_view(op: Any) -> bool:
    views = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
    return aten_name(op) in views and not op._schema.is_mutable


def corrected(op: Any, args: tuple, returned: Any) -> Any:
    """What a fake run of `op` should have returned, where the real kernel differs."""
    aten = torch.ops.aten
    if op is aten._scaled_dot_product_flash_attention_for_cpu.default and returned[0].dtype == torch.float64:
        return returned[0], returned[1].double()  # torch 2.11 makes the statistics float32
    if aten_name(op).removesuffix("_backward") in _NORMS and args[0].device.type == "cpu":
        # Under autocast the weights are wider than the input. All results but the first take their dtype.
        widest = max((arg.dtype for arg in args if isinstance(arg, torch.Tensor)), key=lambda dtype: dtype.itemsize)
        dtypes = (args[0].dtype, widest, widest)
        return tuple(None if x is None else x.to(dtype) for x, dtype in zip(returned, dtypes, strict=True))
    if op is aten._scaled_dot_product_cudnn_attention.default and not args[4]:
        return returned[0], None, *returned[2:]  # without `compute_log_sumexp`, it makes none
    return returned


@contextlib.contextmanager
def deterministic(warn_only: bool) -> Iterator[None]:
    """As `torch.use_deterministic_algorithms`, which is slow, because it also configures the compiler."""
    torch._C._set_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


@contextlib.contextmanager
def as_compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that libraries take their data-free paths.

    Two of PyTorch's own looks at data do not ask, and no value depends on them: a distribution checks its arguments,
    and `nn.Transformer` finds out whether the mask that it will apply is causal.
    """
    changes = [
        (torch.compiler, "_is_compiling_flag", True),
        (torch.distributions.Distribution, "_validate_args", False),
        (torch.nn.modules.transformer, "_detect_is_causal_mask", _is_said_to_be_causal),
    ]
    before = [(home, name, getattr(home, name)) for home, name, _ in changes]
    for change in changes:
        setattr(*change)
    try:
        yield
    finally:
        for change in before:
            setattr(*change)


@contextlib.contextmanager
def without_logged_failures() -> Iterator[None]:
    """A fake tensor logs a traceback for each shape error, even one that the caller expects and catches."""
    log = logging.getLogger(fake_tensor.__name__)
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


def _is_said_to_be_causal(mask: torch.Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    return is_causal is True


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Turn autograd back on, inside a dispatched op."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(keys, name))
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
    ):
        yield


def thread_modes() -> Callable[[], contextlib.AbstractContextManager]:
    """This thread's dispatch and function modes, autocast and grad modes. Another thread enters the result's result."""
    c: Any = torch._C
    # Inside an op, this thread has taken the snapshot that dispatch to Python needs. Another has yet to take its own.
    excluded = c._dispatch_tls_local_exclude_set().remove(c.DispatchKey.PythonTLSSnapshot)
    keys = c._dispatch_tls_local_include_set(), excluded
    inference, grad, tangents = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), c._is_fwd_grad_enabled()
    dispatch = [c._get_dispatch_stack_at(i) for i in range(c._len_torch_dispatch_stack())]
    function = [c._get_function_stack_at(i) for i in range(c._len_torch_function_stack())]
    function_state = c._get_torch_function_state()

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(torch.autograd.forward_ad._set_fwd_grad_enabled(tangents))
            for mode in dispatch:
                c._push_on_torch_dispatch_stack(mode)
                stack.callback(c._pop_torch_dispatch_stack, getattr(mode, "_mode_key", None))
            for mode in function:
                c._push_on_torch_function_stack(mode)
                stack.callback(c._pop_torch_function_stack)
            c._set_torch_function_state(function_state)
            stack.enter_context(c._ForceDispatchKeyGuard(*keys))
            yield

    return entered


@contextlib.contextmanager
def forward_mode() -> Iterator[None]:
    """Hold forward mode's one level open, so that the `torch.func.jvp`s of several threads share it."""
    module: Any = eager_transforms
    with contextlib.nullcontext() if in_forward_mode() else torch.autograd.forward_ad.dual_level():
        module.JVP_NESTING += 1
        try:
            yield
        finally:
            module.JVP_NESTING -= 1


@contextlib.contextmanager
def around_functional_calls(around: Callable[[torch.nn.Module], contextlib.AbstractContextManager]) -> Iterator[None]:
    """In this block, `torch.func.functional_call` enters `around(module)` before it swaps the module's tensors."""
    stateless: Any = torch.nn.utils.stateless
    original = stateless._reparametrize_module

    @contextlib.contextmanager
    def reparametrized(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Iterator[None]:
        with around(module), original(module, *args, **kwargs):
            yield

    stateless._reparametrize_module = reparametrized
    try:
        yield
    finally:
        stateless._reparametrize_module = original


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts in which a module and those inside it keep their parameters and buffers."""
    return [table for inner in module.modules() for table in (inner._parameters, inner._buffers)]


def fake_mode() -> FakeTensorMode:
    """The fake mode that is on, or else a new one."""
    current = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return current or FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextlib.contextmanager
def faking_with(mode: FakeTensorMode) -> Iterator[None]:
    """A block with no other dispatch mode, in which asking a new tensor for its address raises, as a kernel would."""
    before, mode._allow_unsafe_data_ptr_access = mode._allow_unsafe_data_ptr_access, False
    try:
        with without_logged_failures(), _disable_current_modes(), mode:
            yield
    finally:
        mode._allow_unsafe_data_ptr_access = before


def untracked_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a tensor that autograd takes for a new one."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def without_dead_wrappers(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, less the wrappers of transforms that have ended."""
    while (inner := _functorch.unwrap_if_dead(tensor)) is not tensor:
        tensor = inner
    return tensor


def is_of_outer_transform(tensor: torch.Tensor) -> bool:
    """Whether `tensor` belongs to a transform, or to forward mode, that is running but that this code is below."""
    tensor = without_dead_wrappers(tensor)
    if is_wrapper(tensor):
        return _functorch.maybe_get_level(tensor) > len(transforms())
    if in_transform() or not in_forward_mode() or is_faking() or is_below_autograd():
        return False
    with torch.autograd.forward_ad._set_fwd_grad_enabled(True):
        return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def requires_grad_at_any_level(tensor: torch.Tensor) -> bool:
    while not tensor.requires_grad and is_wrapper(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def saved_constants(node: Any) -> list[Any] | None:
    """A backward node's name and all that it has saved. None if that includes data, or if it is not PyTorch's own."""
    if not node.name().rstrip("0123456789").endswith("Backward") or function_of(node) or "::" in node.name():
        return None
    found = [node.name()]
    for name in _saved_names(node.__class__):
        try:
            if any(getattr(raw, "unpack_hook", None) for raw in tree_leaves(getattr(node, f"_raw{name}", None))):
                return None  # reading it might run a checkpoint again
            value = getattr(node, name)
        except RuntimeError:  # it has been freed
            return None
        if isinstance(value, torch.Tensor) and type(value) is torch.Tensor and value.is_cpu and not value.ndim:
            if value.requires_grad or is_wrapper(value):
                return None
            with bare_kernels():
                value = value.item()  # a Python number, as in `x * 2`
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value)):
            return None
        found.append(value)
    return found


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_")]


def is_below_autograd() -> bool:
    """Whether this is inside a dispatched op."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def abort_process_groups() -> None:
    """End every group's collectives without waiting for the peers."""
    dist.distributed_c10d._abort_process_group()


def storage_id(tensor: torch.Tensor) -> int:
    """A number that tensors have in common if they are views of one storage. Not every device has pointers."""
    return tensor.untyped_storage()._cdata


def thread_cell(name: str) -> list[Any]:
    """A thread-local list of one item, at first None, which autograd shares with its worker threads."""
    if not torch._C._is_key_in_tls(name):
        cell: list[Any] = [None]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(cell))  # torch 2.11 drops a reference that it never took
        torch._C._stash_obj_in_tls(name, cell)
    return torch._C._get_obj_in_tls(name)


@contextlib.contextmanager
def in_thread_cell(name: str, value: Any) -> Iterator[None]:
    """Put `value` in the `thread_cell` for the block."""
    cell = thread_cell(name)
    before, cell[0] = cell[0], value
    try:
        yield
    finally:
        cell[0] = before


def after_backward(callback: Callable[[], None]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def grad_under_modes(
    outputs: list[torch.Tensor], inputs: list[torch.Tensor], tangents: list[torch.Tensor], retain_graph: bool = False
) -> Any:
    """As `torch.autograd.grad` with `allow_unused`, which would hide function modes from a checkpoint's second run."""
    run: Any = torch.autograd.graph._engine_run_backward
    return run(tuple(outputs), tuple(tangents), retain_graph, False, tuple(inputs), True, accumulate_grad=False)


def backward_id() -> int:
    """A number for the running backward pass; -1 outside one."""
    return torch._C._current_graph_task_id()


def backward_node() -> Any:
    return torch._C._current_autograd_node()


def embedding_rows(node: Any) -> int | None:
    """If `node` is the backward of a lookup, the rows of the table that forward was given."""
    return getattr(node, "_saved_weight_sym_argsize_0", None)


def in_custom_forward() -> bool:
    """Whether an autograd function's `forward` is running, as in a reentrant checkpoint. It turns both modes off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def fills_every_grad() -> bool:
    """Whether the running pass is a plain `backward()`, not `grad()` or `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def count_hooks(tensor: torch.Tensor) -> int:
    """The hooks on a tensor's gradient, other than shardlang's own."""
    before, after = tensor._backward_hooks or (), tensor._post_accumulate_grad_hooks or ()
    return len(before) - (_OWN_HOOK in before) + len(after) - (_OWN_HOOK in after)


def copy_hooks(old: Any, new: Any) -> None:
    """Let the hooks on a leaf's gradient, and the handles that remove them, apply to another leaf."""
    if old._backward_hooks:
        old._backward_hooks.pop(_OWN_HOOK, None)
        new._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks:
        own = (new._post_accumulate_grad_hooks or {}).get(_OWN_HOOK)
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks
        if own:
            set_accumulate_hook(new, own)


def set_accumulate_hook(leaf: Any, hook: Callable[[Any], None]) -> None:
    """Make `hook` run first after the leaf's gradient is accumulated.

    The public call would not do after `swap_tensors`, which leaves the hooks of a leaf cut off from autograd.
    """
    leaf._post_accumulate_grad_hooks = _with_own_hook(leaf._post_accumulate_grad_hooks, hook)
    if leaf._backward_hooks:
        leaf._backward_hooks = leaf._backward_hooks


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd knows this one as a view of."""
    return tensor._base


def in_forward_mode() -> bool:
    """Whether tensors may have tangents."""
    return torch.autograd.forward_ad._current_level >= 0


_functorch: Any = torch._C._functorch
in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_wrapper: Callable[[torch.Tensor], bool] = _functorch.is_functorch_wrapped_tensor  # of a `torch.func` transform
outside_transforms: Any = pyfunctorch.temporarily_clear_interpreter_stack


def transforms() -> list[str]:
    """The running transforms, outermost first: each is "grad", "jvp", "vmap" or "functionalize"."""
    return [interpreter.key().name.lower() for interpreter in _functorch.get_interpreter_stack() or ()]


def unwrapped(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int | None]]:
    """The tensor inside all wrappers; and for each of its dimensions, the level of the `vmap` that hides it."""
    levels: list[int | None] = [None] * tensor.ndim
    while is_wrapper(tensor):
        if _functorch.is_batchedtensor(tensor):
            levels.insert(_functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, levels


def unsupported_transform(tensor: torch.Tensor) -> str | None:
    """The name of a transform over `tensor` that has no rule for an `autograd.Function`, or looks inside one."""
    if _functorch.is_legacy_batchedtensor(tensor):
        return "autograd's is_grads_batched=True or vectorize=True"
    if in_forward_mode() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        return "torch.func.linearize"
    return "torch.func.functionalize" if in_transform() and "functionalize" in transforms() else None


def replaying_views() -> Any:
    """In this block, backward takes a view that was written to again by its own ops, and not by `as_strided`."""
    return torch.autograd._force_original_view_tracking(True)


def wrap_reverse_transforms(forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
    """Put two functions around the passes of `torch.func.grad` and `vjp`, and so of `jacrev` and `hessian`.

    `forward(transform, fn, once, *args, **kwargs)` stands for `transform(fn, *args, **kwargs)`. `once` is true of
    `grad`, which runs backward at once and once only. `backward(run, values)` stands for `run()`, which gives the
    gradients of `values`. Dynamo gets the originals, which it knows how to trace.
    """
    module: Any = eager_transforms

    def around_forward(transform: Callable[..., Any], once: bool) -> Callable[..., Any]:
        def run_forward(func: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return transform(func, *args, **kwargs)
            return forward(transform, func, once, *args, **kwargs)

        return outside_the_package(run_forward)

    def run_backward(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return autograd_grad(outputs, inputs, *args, **kwargs)
        return backward(lambda: autograd_grad(outputs, inputs, *args, **kwargs), inputs)

    autograd_grad, module._autograd_grad = module._autograd_grad, outside_the_package(run_backward)
    module.grad_and_value_impl = around_forward(module.grad_and_value_impl, True)
    module._vjp_with_argnums = around_forward(module._vjp_with_argnums, False)


def global_module_hooks() -> list[Any]:
    """The hooks that users have registered for all modules."""
    tables = torch.nn.modules.module
    forward = (*tables._global_forward_pre_hooks.values(), *tables._global_forward_hooks.values())
    hooks = (*forward, *tables._global_backward_pre_hooks.values(), *tables._global_backward_hooks.values())
    return [hook for hook in hooks if not is_own_hook(hook)]


# A module's attributes that a call does not read, or that change only together with its tables of hooks.
MODULE_BOOKKEEPING = {
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    *("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"),
    *("_non_persistent_buffers_set", "_is_full_backward_hook"),
}


def is_own_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("shardlang.")


def version(tensor: torch.Tensor) -> int:
    """How often `tensor` was written to, as far as autograd has seen."""
    try:
        return tensor._version
    except RuntimeError:  # it was made in inference mode, and has no counter
        return 0


def allow_foreach(kind: type) -> None:
    """Let optimizers and gradient clipping batch tensors of this type."""
    from torch.optim.optimizer import _foreach_supported_types as optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as utilities

    optimizers.append(kind)  # type: ignore[arg-type]
    utilities.append(kind)  # type: ignore[arg-type]


def set_gradient_hook(leaf: Any, hook: Callable[[Any], Any]) -> None:
    """Make `hook` the first to see the leaf's gradient."""
    if _OWN_HOOK not in (leaf._backward_hooks or ()):
        leaf._backward_hooks = _with_own_hook(leaf._backward_hooks, hook)


def _with_own_hook(hooks: Any, hook: Any) -> Any:
    hooks = collections.OrderedDict() if hooks is None else hooks
    hooks[_OWN_HOOK] = hook
    hooks.move_to_end(_OWN_HOOK, last=False)
    return hooks


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def may_hook_saving() -> bool:
    """Whether saved-tensor hooks are allowed. `torch.func.grad` forbids them."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def saving_is_hooked() -> bool:
    """Whether saved-tensor hooks are on, as they are inside activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def overload_of(op: Any) -> Any:
    """The op behind a `torch.library.custom_op` function; anything else as it is."""
    return getattr(op, "_opoverload", op)


def next_node_number() -> int:
    """The sequence number that the next autograd node of this thread will get."""
    return torch.autograd._get_sequence_nr()


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that a node of autograd's graph runs, if any."""
    return getattr(node, "_forward_cls", None)


def node_number(node: Any) -> int:
    return node._sequence_nr()


def keeps_graph() -> bool:
    """Whether the running backward pass was asked to retain the graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@contextlib.contextmanager
def without_cast_cache() -> Iterator[None]:
    """Keep autocast from reusing a weight's cast, and from keeping one."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def tree_paths(tree: Any) -> Iterator[tuple[str, ...]]:
    """The keys or positions that lead to each leaf. `tree_flatten_with_path` refuses transformers' outputs."""
    if tree.is_leaf():
        yield ()
        return
    keys = tree.context
    if not isinstance(keys, list | tuple) or len(keys) != tree.num_children:
        keys = range(tree.num_children)
    for i, key in enumerate(keys):
        yield from ((str(key), *path) for path in tree_paths(tree.child(i)))


def is_higher_order(op: Any, name: str | None = None) -> bool:
    """Whether `op` is one that takes functions, as `flex_attention` and `cond` do; with `name`, that one."""
    return isinstance(op, torch._ops.HigherOrderOperator) and name in (None, op.name())


def outside_the_package(fn: Any) -> Any:
    """A copy of `fn` that Dynamo does not skip for its file's name, and for which it keeps a cache of its own."""

    def renamed(code: types.CodeType) -> types.CodeType:
        constants = [renamed(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
        return code.replace(co_filename="<shardlang kernel>", co_consts=tuple(constants))

    return types.FunctionType(renamed(fn.__code__), fn.__globals__, closure=fn.__closure__)


# What `torch.distributed.checkpoint` pickles, besides the classes of its `metadata` module.
CHECKPOINT_GLOBALS = {
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
}


def storage_info() -> Any:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo


def storage_record_offset(file: Any) -> int:
    """Where the data starts in a file that `torch.save` made of one tensor."""
    reader: Any = torch._C.PyTorchFileReader(file)
    return reader.get_record_offset("data/0")


def new_local_group(ranks: list[int], name: str, store: dist.Store, backend: str, timeout: Any) -> Any:
    """A process group that only its own `ranks` make, which are sorted. They meet in `store`, under `name`.

    `new_group(use_local_synchronization=True)` hangs in two ways. It names a group by how many the process has,
    which differs between ranks. And if the default group is bound to a GPU, it splits that group's communicator,
    which takes every rank. The group is left out of that count too, so that the user's own groups still meet.
    """
    c10d: Any = dist.distributed_c10d
    world = c10d._get_default_group()
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(world.rank()),
            ranks,
            dist.Backend(backend),
            store,
            name,
            timeout=timeout,
            pg_tag=name,
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(ranks)}
    del c10d._world.pg_names[group], c10d._world.pg_map[group]  # the profiler expects both or neither
    return group


def end_with_default_group(group: Any, name: str) -> None:
    """Let destroying or aborting the default group end a group of `new_local_group` too."""
    c10d: Any = dist.distributed_c10d
    c10d._world.pg_names[group] = name


def node_inside_op(tensor: torch.Tensor) -> Any:
    """`tensor.grad_fn`, read from inside an op.

    After a write to its base, a view gets a new node by being taken again. Below autograd it would get none.
    """
    if base_of(tensor) is None:
        return tensor.grad_fn
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        return tensor.grad_fn
