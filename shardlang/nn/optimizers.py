"""`shard_optimizer`: each rank updates its own slice of every parameter.

Gradients are reduce-scattered into the slices' layout. For the length of `step`, each parameter stands for its slice,
so the optimizer's own code makes split state and does split work. Then the slices that changed are gathered.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.optim import Optimizer, SparseAdam

from shardlang import _torch
from shardlang.core.errors import ShardingError, needs_data
from shardlang.core.layout import Layout
from shardlang.nn.matrix_updates import MatrixUpdates, bring_back
from shardlang.nn.modules import Axes, axis_numbers
from shardlang.plans.planner import plan
from shardlang.rules.schemas import overloads
from shardlang.runtime.buckets import shares_bucket
from shardlang.runtime.transport import Shards
from shardlang.tensor import gradients, observers
from shardlang.tensor.actions import move, start, to_layout
from shardlang.tensor.dispatch import primitive
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta, in_order
from shardlang.tensor.placing import redistribute
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current, record_write, refreshed

OptimizerT = TypeVar("OptimizerT", bound=Optimizer)
_FACTORIES = frozenset(overloads("new_zeros new_ones new_full new_empty"))
_SHARDING = "_shardlang_sharding"  # the optimizer's attribute that holds its `_Sharding`


def shard_optimizer(optimizer: OptimizerT, axis: Axes) -> OptimizerT:
    """Split `optimizer`'s state and its work over the mesh axis or axes `axis`, in place, and return it.

    Parameters keep their specs. Their `.grad` is reduce-scattered, and so split over `axis`, and `step` gathers what
    it has updated. An optimizer that multiplies or factors matrices, as Muon does, does that for each on one rank.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"shard_optimizer takes a torch.optim optimizer, not {type(optimizer).__name__}")
    parameters = _sharded_parameters(optimizer)
    if not parameters:
        raise ShardingError(
            f"this {type(optimizer).__name__} has no sharded parameter, so there is no mesh to split it over.\n"
            "  Call shard_module first, with {} for specs if all is replicated, and make the optimizer afterwards."
        )
    if isinstance(optimizer, SparseAdam):
        raise ShardingError(
            "SparseAdam takes only sparse gradients, and a sharded parameter's gradient is always dense.\n"
            "  Use Adam, which also decays the moments of the rows that a batch does not use."
        )
    for mesh in {parameter.mesh for parameter in parameters}:
        axis_numbers(axis, mesh, "axis")
    if _SHARDING in vars(optimizer):
        vars(optimizer)[_SHARDING].axis = axis
    else:
        _install(optimizer, _Sharding(axis))
    _split_gradients_and_state(optimizer)
    return optimizer


def _install(optimizer: Optimizer, sharding: _Sharding) -> None:
    """A wrapper, unlike a pair of hooks, also runs when `step` raises."""
    setattr(optimizer, _SHARDING, sharding)
    _wrap_method(optimizer, "step", _step)
    _wrap_method(optimizer, "add_param_group", _add_param_group)
    _wrap_method(optimizer, "load_state_dict", _load_state_dict)


def _wrap_method(optimizer: Optimizer, name: str, around: Callable[..., Any]) -> None:
    """A schedule wraps `step` too. It needs a bound method, and knows its own wrapper by an attribute."""
    method = getattr(optimizer, name)

    @functools.wraps(getattr(method, "__func__", method))
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return around(self, method, *args, **kwargs)

    setattr(optimizer, name, types.MethodType(wrapper, optimizer))


def _add_param_group(optimizer: Optimizer, add: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    add(*args, **kwargs)
    try:
        _split_gradients_and_state(optimizer)
    except ShardingError:  # its parameters' mesh lacks the axis
        optimizer.param_groups.pop()
        raise


def _load_state_dict(optimizer: Optimizer, load: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    load(*args, **kwargs)
    _split_gradients_and_state(optimizer)


def _step(optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if observers.tracing():
        gradients.read(_sharded_parameters(optimizer)[0])  # which tells `jit` that this is a whole step
        raise needs_data("an optimizer's step", ": call it outside the traced function")
    sharding: _Sharding = vars(optimizer)[_SHARDING]
    with contextlib.ExitStack() as stack:

        def on_whole_parameters(closure: Callable[..., Any], *given: Any, **named: Any) -> Any:
            stack.close()
            result = closure(*given, **named)
            stack.enter_context(sharding.stepping(optimizer))
            return result

        if args and callable(args[0]):
            args = (functools.partial(on_whole_parameters, args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs["closure"] = functools.partial(on_whole_parameters, kwargs["closure"])
        stack.enter_context(sharding.stepping(optimizer))
        result = step(*args, **kwargs)
    sharding.split_state(optimizer)
    return result


def _split_gradients_and_state(optimizer: Optimizer) -> None:
    sharding: _Sharding = vars(optimizer)[_SHARDING]
    sharding.split_gradients(_sharded_parameters(optimizer))
    sharding.split_state(optimizer)


def _sharded_parameters(optimizer: Optimizer) -> list[ShardedTensor]:
    listed = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return list({id(p): p for p in listed if isinstance(p, ShardedTensor) and p.is_leaf}.values())


class _Slice(NamedTuple):
    parameter: ShardedTensor
    whole: LocalShards  # what the parameter is outside `step`
    local: LocalShards  # and inside it


class _Step(MatrixUpdates):
    """Also splits new state at once. Adafactor's factors, left whole for one step, would make its whole update so."""

    def call(self, op: Any, args: tuple, kwargs: dict, proceed: observers.Proceed) -> Any:
        result = super().call(op, args, kwargs, proceed)
        if op not in _FACTORIES or type(result) is not ShardedTensor or result.shape == args[0].shape:
            return result
        layout = _aligned_with(args[0].sharding, result)
        return wrap(to_layout(result._local, layout)) if layout and layout.split_axes else result


class _Sharding:
    """What `shard_optimizer` keeps on one optimizer."""

    def __init__(self, axis: Axes) -> None:
        self.axis = axis
        self._views: dict[tuple[LocalShards, TensorMeta], Shards] = {}  # the last step's slices, unless copies

    def split_gradients(self, parameters: list[ShardedTensor]) -> None:
        meshes = [parameter.mesh for parameter in parameters]
        axes = {mesh: axis_numbers(self.axis, mesh, "axis") for mesh in set(meshes)}
        for parameter, mesh in zip(parameters, meshes, strict=True):
            gradients.split_gradient(parameter, axes[mesh])

    @contextlib.contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """In the block, each parameter stands for its slice."""
        parameters = _sharded_parameters(optimizer)
        self.split_gradients(parameters)  # `module.to` may have swapped them
        slices = self._slices(parameters)
        for parameter, _, local in slices:
            parameter._local = local
        try:
            with _Step().deferring():
                yield
        finally:
            _restore(slices)

    def _slices(self, parameters: list[ShardedTensor]) -> list[_Slice]:
        slices, earlier, self._views = [], self._views, {}
        for parameter in parameters:
            whole, meta = parameter._local, gradients.slice_meta(parameter)
            if meta is whole.meta or not (parameter.requires_grad or parameter.grad is not None):
                continue
            shards = earlier.get((refreshed(whole), meta))
            if shards is None or not _are_views(shards, whole):
                shards = _own_parts(whole, meta)
            if _are_views(shards, whole):
                self._views[whole, meta] = shards
            local = LocalShards(meta, shards).with_past_of(whole)
            local.memory.trained = whole.memory.trained
            slices.append(_Slice(parameter, whole, local))
        return slices

    def split_state(self, optimizer: Optimizer) -> None:
        """Split what the optimizer has made or loaded in another layout, such as Adagrad's sums."""
        bring_back(_tensors_in(optimizer.state))
        with torch.no_grad():
            for parameter, state in optimizer.state.items():
                if isinstance(parameter, ShardedTensor) and parameter._gradient_axes and parameter.ndim:
                    _split_items(state, parameter, gradients.slice_meta(parameter))


def _are_views(shards: Shards, whole: LocalShards) -> bool:
    return list(map(_torch.storage_id, shards)) == list(map(_torch.storage_id, whole.shards))


def _own_parts(whole: LocalShards, meta: TensorMeta) -> Shards:
    """Views where a slice is dense, as one along the first dimension is; or else copies. Nothing is sent."""
    with observers.observing(alone=True):
        parts = move(whole, plan(whole.meta.layout, meta.layout), meta, borrow=True).shards
    return list(map(in_order, parts, meta.local_strides))


def _restore(slices: list[_Slice]) -> None:
    """Make each parameter whole again, with what the step has done to its slice."""
    buckets: dict[Any, list[tuple[ShardedTensor, ShardedTensor]]] = collections.defaultdict(list)
    for parameter, whole, local in slices:
        now = parameter._local
        if (now.meta.shape, now.meta.dtype, now.meta.device) != (local.meta.shape, local.meta.dtype, local.meta.device):
            continue  # the step has set `.data` to something else altogether
        if now is not local:  # it has set `.data`, and may have kept the old one, which must not change
            whole = LocalShards(whole.meta, list(map(torch.empty_like, whole.shards)))
            whole.memory.trained = local.memory.trained
        parameter._local = whole
        if now is not local or local.memory.version or local.memory.exposed:
            buckets[whole.meta.layout.mesh, whole.meta.device].append((wrap(current(now)), parameter))
    for pairs in buckets.values():
        _gather_in_buckets(pairs)


def _gather_in_buckets(pairs: list[tuple[ShardedTensor, ShardedTensor]]) -> None:
    """Small parameters travel together, and each bucket starts before the one ahead of it is waited for."""
    small: list[list[tuple[ShardedTensor, ShardedTensor]]] = [[]]
    large, filled = [], 0
    for pair in pairs:
        nbytes = pair[1].sharding.nbytes
        if not shares_bucket(nbytes):
            large.append([pair])
            continue
        if not shares_bucket(nbytes, filled):
            small, filled = [*small, []], 0
        small[-1].append(pair)
        filled += nbytes
    ahead: Callable[[], Any] = tuple
    for bucket in filter(None, [*small, *large]):
        wait = _gather_parameters([part for part, _ in bucket], [parameter._local for _, parameter in bucket])
        ahead()
        ahead = wait
    ahead()
    for _, parameter in pairs:
        record_write(parameter._local)


@primitive
def _gather_parameters(slices: list[ShardedTensor], wholes: list[LocalShards]) -> Callable[[], Any]:
    """The `wholes` are no operands: until this has written to them, their replicas differ."""
    pairs = zip(slices, wholes, strict=True)
    return start([(part._local, plan(part.sharding, whole.meta.layout), whole) for part, whole in pairs], explicit=True)


def _keys(container: Any) -> Any:
    """Those of a dict or a list, and none of anything else."""
    if isinstance(container, dict):
        return list(container)
    return range(len(container)) if isinstance(container, list) else ()


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, dict | list | tuple):
            yield from _tensors_in(item)


def _split_items(state: Any, parameter: ShardedTensor, like: TensorMeta) -> None:
    for key in _keys(state):
        value = state[key]
        if not isinstance(value, torch.Tensor):
            _split_items(value, parameter, like)
        elif value.ndim and (meta := _state_meta(value, parameter, like)):
            state[key] = redistribute(value, meta)


def _state_meta(value: torch.Tensor, parameter: ShardedTensor, like: TensorMeta) -> TensorMeta | None:
    """Where one tensor of a parameter's state belongs; None if it stays. `like` is the meta of the slice.

    One that lines up with the parameter goes with the slice, and any other matrix is split. A view, or what shares the
    parameter's memory, would lose its meaning in a copy.
    """
    own = value._local.meta.layout if isinstance(value, ShardedTensor) else None
    if own is like.layout or (isinstance(value, ShardedTensor) and value._local.memory is parameter._local.memory):
        return None
    if _torch.base_of(value) is not None or value.layout != torch.strided or value.device != like.device:
        return None
    layout = _aligned_with(like.layout, value)
    if layout is None and sum(size > 1 for size in value.shape) > 1:
        given = (
            own if own and own.mesh == like.layout.mesh else Layout.whole(value.shape, like.layout.mesh, value.dtype)
        )
        layout = gradients.split_layout(given.reduced(), parameter._gradient_axes)
    return None if layout is None or layout == own else dense_meta(layout, like.device, like.transport, value.stride())


def _aligned_with(layout: Layout, value: torch.Tensor) -> Layout | None:
    """For a tensor of `layout`'s shape, or a statistic of its rows or its columns, the cuts that they share."""
    is_of_rows = value.ndim and value.shape == layout.shape[:-1]
    found = layout.with_cuts(layout.cuts[:-1]) if is_of_rows else layout.broadcast_from(value.shape)
    return found and found.reduced().with_dtype(value.dtype)
