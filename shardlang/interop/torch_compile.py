"""`torch.compile` of code that uses sharded tensors.

Dynamo traces a sharded tensor as the whole tensor that it stands for, and knows nothing of layouts. A graph with a
sharded value in it does not go to the backend: it runs op by op on the real tensors, through the same dispatch as
eager code. So its layouts and bytes are eager execution's, and no spec can make it stale.

Dynamo never traces the package's own code, nor what that calls. A call into it breaks the graph, and runs as it is.
Where a break would be an error, as under `fullgraph=True`, a function that has a stand-in here becomes one node.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh
from shardlang.core.spec import Spec
from shardlang.ops.flex_attention import ShardedFlexAttention
from shardlang.runtime import job
from shardlang.spmd.sharded_op import ShardedOp
from shardlang.tensor import checks, factories, observers, resharding
from shardlang.tensor.placing import shard
from shardlang.tensor.sharded import ShardedTensor

_AS_A_PLAIN_TENSORS = {"requires_grad", "requires_grad_", "data"}  # Dynamo's own handling of these is right
_OWN_NAMES = {name for name in vars(ShardedTensor) if not name.startswith("_")} - _AS_A_PLAIN_TENSORS


def install() -> None:
    _torch.when_dynamo_is_imported(_patch_dynamo)


def _patch_dynamo() -> None:
    patches = _torch.DynamoPatches(
        kind=ShardedTensor,
        own_names=_OWN_NAMES,
        constants=(Mesh, Spec),
        stand_in=_stand_in,
        prepare=_prepare,
        is_tracing=observers.tracing,
    )
    try:
        patches.install()
    except (ImportError, AttributeError) as error:  # optimizers import Dynamo too, and must go on working
        warnings.warn(f"torch.compile cannot take sharded tensors in torch {torch.__version__}: {error}", stacklevel=2)


def _prepare(graph: fx.GraphModule, backend: Any) -> None:
    """Replace the nodes that would not run on sharded tensors as the functions that they came from do."""
    for node in graph.graph.nodes:
        if _torch.is_higher_order(node.target, "tag_activation_checkpoint"):
            node.target = _checkpointed
        elif _torch.is_higher_order(node.target, "cond"):
            node.target = _branch
        elif _torch.is_higher_order(node.target, "flex_attention"):
            node.target = ShardedFlexAttention(backend).attend
        elif str(node.target) == "aten.shallow_copy_data_":  # `x.data = y`, from torch 2.14 on
            node.target = _set_data


def _checkpointed(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Dynamo's own version leaves it to the backend to draw the same random numbers in the second run."""
    options.update(_torch.checkpoint_context(body), use_reentrant=False)
    return checkpoint(body, *args, **options)


def _branch(condition: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    tensor.data = value
    return tensor


def _stand_in(fn: Any) -> Callable[..., Any] | None:
    """What `fn` does to shapes, strides, dtypes and devices, as a function of Dynamo's fake tensors."""
    if isinstance(fn, ShardedOp):
        return functools.partial(_fake_sharded_op, fn)
    return _STAND_INS.get(fn) if inspect.isfunction(fn) else None


def _fake_sharded_op(op: ShardedOp, *args: Any, **kwargs: Any) -> Any:
    if _torch.dynamo_has_deferred_effects():
        raise ShardingError(
            f"the compiled function changes Python's state before it calls {op.__name__}, whose body would not see "
            "that: a graph runs first.\n  Make the change after the call, or drop fullgraph=True."
        )
    with torch.compiler.set_stance("force_eager"):  # a compiled kernel in its body cannot run on fake tensors
        return op(*args, **kwargs)


def _fake_shard(tensor: torch.Tensor, spec: Spec | str, mesh: Mesh, *, source: int | None = None) -> torch.Tensor:
    return _torch.marked(tensor.to(checks.transport(mesh).device(mesh) or tensor.device, copy=True))


def _each_sharded(tree: Any, fn: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return _torch.tree_map_only(torch.Tensor, lambda tensor: fn(tensor) if _torch.is_marked(tensor) else tensor, tree)


def _fake_factory(shape: Sequence[int], spec: Spec | str, mesh: Mesh, **options: Any) -> torch.Tensor:
    device = options.pop("device", None) or ("cpu" if options.get("pin_memory") else job.device(mesh))
    options.pop("generator", None)
    return _torch.marked(torch.empty(shape, device=device, **options))


def _fake_full(shape: Sequence[int], value: complex, spec: Spec | str, mesh: Mesh, **options: Any) -> torch.Tensor:
    dtype = torch.full((), value, dtype=options.pop("dtype", None), device="cpu").dtype
    return _fake_factory(shape, spec, mesh, dtype=dtype, **options)


_STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    shard: _fake_shard,
    ShardedTensor.reshard: lambda tensor, spec: tensor.clone(),
    resharding.reshard: lambda tree, spec: _each_sharded(tree, torch.Tensor.clone),
    resharding.unshard: lambda tree: _each_sharded(tree, lambda tensor: _torch.unmarked(tensor.clone())),
    ShardedTensor.full: lambda tensor: _torch.unmarked(tensor.clone()),
    factories.full: _fake_full,
    **dict.fromkeys([factories.empty, factories.zeros, factories.ones, factories.rand, factories.randn], _fake_factory),
}
