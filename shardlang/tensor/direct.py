"""The short way through a `LocalRun` that moves nothing and writes nothing, which is what most calls are.

Its first call, and any call that is observed, goes the long way. The others only run the task and wrap its results.
These are closures, with `wrap` written out in the commonest two, because here each look-up and each call shows.
"""

from __future__ import annotations

from typing import Any

from torch import strided

from shardlang._torch import make_wrapper
from shardlang.rules.call import Result
from shardlang.tensor.actions import run_local
from shardlang.tensor.execution import Decision, LocalRun
from shardlang.tensor.history import computed, derive
from shardlang.tensor.local_shards import LocalShards, in_order
from shardlang.tensor.observers import REGISTRY
from shardlang.tensor.sharded import ShardedTensor, wrap


def direct(run: LocalRun) -> Decision:
    """A decision that does what `run` does, in less time if it can."""
    task, returned = run.task, run.call.returned
    if not run.only_computes or not run.metas[0].positions:
        return run
    if run.single:
        return _one_result(run) if task.offsets is None else _view(run)
    is_flat = type(returned) in (tuple, list) and all(r is None or isinstance(r, Result) for r in returned)
    return _several_results(run) if is_flat and task.offsets is None and len(run.metas[0].positions) == 1 else run


def _view(run: LocalRun) -> Decision:
    task = run.task
    assert task.offsets is not None
    meta, offset, seed = task.metas[0], task.offsets[0], task.seed
    is_one_rank, (shape, stride, dtype, device) = len(meta.positions) == 1, meta.of_whole

    def decision(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        functions = task.functions
        if functions is None or REGISTRY.count:
            return run(args, kwargs, operands, scalars)
        shards = [functions[0](operands, scalars, 0)] if is_one_rank else run_local(task, operands, scalars)
        base = operands[0]
        view = hash((seed, base.view)) if seed else base.view  # as `history.view_of` does
        local = LocalShards(meta, shards, base.memory, base.write_through, base.offset + offset, view)
        if local.offset:
            return wrap(local)
        tensor = make_wrapper(ShardedTensor, shape, stride, None, None, dtype, strided, device)
        tensor._local = local
        return tensor

    return decision


def _one_result(run: LocalRun) -> Decision:
    task = run.task
    meta, seed = task.metas[0], task.seed
    strides, is_one_rank = meta.local_strides, len(meta.positions) == 1
    shape, stride, dtype, device = meta.of_whole

    def decision(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        functions = task.functions
        if functions is None or REGISTRY.count:
            return run(args, kwargs, operands, scalars)
        if is_one_rank:
            shard = functions[0](operands, scalars, 0)
            shards = [shard if shard.stride() == strides[0] else in_order(shard, strides[0])]
        else:
            shards = list(map(in_order, run_local(task, operands, scalars), strides))
        tensor = make_wrapper(ShardedTensor, shape, stride, None, None, dtype, strided, device)
        tensor._local = local = LocalShards(meta, shards)
        derive(local.memory, seed, operands, scalars)
        return tensor

    return decision


def _several_results(run: LocalRun) -> Decision:
    """For an op such as a norm or attention, on one rank. Some of its results may be None."""
    task, kind, count = run.task, type(run.call.returned), len(run.call.returned)
    assert task.picks is not None
    wanted = [
        (pick, meta, None if i in task.unchecked else meta.local_strides[0])
        for i, (pick, meta) in enumerate(zip(task.picks, task.metas, strict=True))
    ]

    def decision(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        functions = task.functions
        if functions is None or REGISTRY.count:
            return run(args, kwargs, operands, scalars)
        shards, results = functions[0](operands, scalars, 0), []
        returned: list[Any] = [None] * count
        for pick, meta, stride in wanted:
            result = LocalShards(meta, [shards[pick] if stride is None else in_order(shards[pick], stride)])
            results.append(result)
            returned[pick] = wrap(result)
        computed(task.seed, operands, scalars, results, ())
        return kind(returned)

    return decision
