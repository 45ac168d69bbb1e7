"""shardlang: a functional sharding language for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from shardlang import _moved, ops, recipes  # noqa: F401  (`ops` fills the op table)
from shardlang.auto.measuring import measure
from shardlang.auto.search import auto_shard
from shardlang.auto.solution import Solution
from shardlang.core import constants
from shardlang.core.constants import *  # noqa: F403
from shardlang.core.errors import FallbackWarning, RankError, ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Link, Mesh
from shardlang.core.spec import Spec
from shardlang.graph.nodes import Graph, Node
from shardlang.graph.queries import propagate, strategies
from shardlang.graph.recording import record, strict
from shardlang.interop import torch_compile
from shardlang.jit.jitted import jit
from shardlang.nn.batches import shard_batch
from shardlang.nn.loader import DataLoader
from shardlang.nn.modules import register_state_dict_hooks, shard_module
from shardlang.nn.optimizers import shard_optimizer
from shardlang.pipelines.pipeline import Pipeline, pipeline
from shardlang.pipelines.pricing import price
from shardlang.pipelines.schedules import Schedule
from shardlang.plans.planner import plan_reshard
from shardlang.plans.steps import Plan
from shardlang.rules.binding import recover_broadcast
from shardlang.rules.costs import Hardware
from shardlang.rules.strategy import Strategy
from shardlang.runtime.job import device, rank
from shardlang.runtime.launcher import launch
from shardlang.spmd.collectives import (
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    pmax,
    pmean,
    pmin,
    ppermute,
    psum,
    psum_scatter,
    ragged_all_to_all,
)
from shardlang.spmd.shard_map import ShardMap, shard_map
from shardlang.spmd.sharded_op import ShardedOp, register_rule, sharded_op
from shardlang.tensor import func_gradients as _func_gradients
from shardlang.tensor.factories import abstract, arange, empty, from_function, full, ones, rand, randn, zeros
from shardlang.tensor.from_shards import Shard, from_local, from_shards
from shardlang.tensor.gradients import defer_gradients
from shardlang.tensor.padding import as_padded, is_padded, pad, unpad
from shardlang.tensor.placing import shard
from shardlang.tensor.resharding import layout_of, reshard, unshard
from shardlang.tensor.sharded import ShardedTensor

__all__ = [
    "DataLoader",
    "FallbackWarning",
    "Graph",
    "Hardware",
    "Layout",
    "Link",
    "Mesh",
    "Node",
    "Pipeline",
    "Plan",
    "RankError",
    "Schedule",
    "Shard",
    "ShardMap",
    "ShardedOp",
    "ShardedTensor",
    "ShardingError",
    "Solution",
    "Spec",
    "Strategy",
    "abstract",
    "all_gather",
    "all_to_all",
    "arange",
    "as_padded",
    "auto_shard",
    "axis_index",
    "axis_size",
    "defer_gradients",
    "device",
    "empty",
    "from_device_mesh",
    "from_dtensor",
    "from_function",
    "from_local",
    "from_shards",
    "full",
    "is_padded",
    "jit",
    "launch",
    "layout_of",
    "load",
    "measure",
    "ones",
    "pad",
    "pipeline",
    "plan_reshard",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "price",
    "propagate",
    "psum",
    "psum_scatter",
    "ragged_all_to_all",
    "rand",
    "randn",
    "rank",
    "recipes",
    "record",
    "recover_broadcast",
    "register_rule",
    "register_state_dict_hooks",
    "reshard",
    "save",
    "shard",
    "shard_batch",
    "shard_map",
    "shard_module",
    "shard_optimizer",
    "sharded_op",
    "show",
    "strategies",
    "strict",
    "to_device_mesh",
    "to_dtensor",
    "unpad",
    "unshard",
    "zeros",
]
__all__ += constants.__all__

_moved.install()
_func_gradients.install()
torch_compile.install()

# These import large parts of PyTorch or an extra, so they are loaded on first use.
_LAZY = {
    "save": "checkpoint.saving",
    "load": "checkpoint.loading",
    "show": "display",
    **dict.fromkeys(["to_dtensor", "from_dtensor", "to_device_mesh", "from_device_mesh"], "interop.dtensor"),
}
if TYPE_CHECKING:
    from shardlang import display as display
    from shardlang import hf as hf
    from shardlang import testing as testing
    from shardlang.checkpoint.loading import load
    from shardlang.checkpoint.saving import save
    from shardlang.display import show
    from shardlang.interop.dtensor import from_device_mesh, from_dtensor, to_device_mesh, to_dtensor
else:

    def __getattr__(name: str) -> object:
        if name in ("testing", "display", "hf"):
            return importlib.import_module(f"shardlang.{name}")
        if name in _LAZY:
            return getattr(importlib.import_module(f"shardlang.{_LAZY[name]}"), name)
        raise AttributeError(f"module 'shardlang' has no attribute {name!r}")
