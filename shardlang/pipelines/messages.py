"""What one stage sends to another for a micro-batch. Its plans are found once, and serve every step."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from shardlang.graph.program import Value
from shardlang.pipelines.cutting import Link
from shardlang.pipelines.programs import dense
from shardlang.pipelines.slices import Slices
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan
from shardlang.tensor import observers
from shardlang.tensor.actions import start
from shardlang.tensor.dispatch import primitive
from shardlang.tensor.local_shards import LocalShards, TensorMeta
from shardlang.tensor.placing import redistribute
from shardlang.tensor.sharded import ShardedTensor, wrap

Wait = Callable[[], list[LocalShards]]


class Crossing(NamedTuple):
    """A value's way from one slice to another."""

    value: Value
    source: TensorMeta
    plan: Plan
    target: TensorMeta


def buckets(values: Sequence[Value], link: Link, slices: Slices) -> list[list[Crossing]]:
    """Those on one device travel together."""
    by_device: dict[torch.device, list[Crossing]] = collections.defaultdict(list)
    for value in values:
        source, target = (slices.meta_on(dense(value), slices.of_stage(end)) for end in link)
        by_device[value.meta.device].append(Crossing(value, source, plan(source.layout, target.layout), target))
    return list(by_device.values())


def send(bucket: Sequence[Crossing], made: dict[Value, LocalShards]) -> Wait:
    """Start a bucket on its way. It reduces what is pending in `made`, once for all the stages that read it."""
    for value, source, _, _ in bucket:
        if made[value].meta.layout != source.layout:
            made[value] = redistribute(wrap(made[value]), source)._local
    return _start(bucket, made)


def receive(bucket: Sequence[Crossing]) -> Wait:
    """The same call on a rank that has none of the sender's shards."""
    return _start(bucket, {crossing.value: LocalShards(crossing.source, []) for crossing in bucket})


def _start(bucket: Sequence[Crossing], made: Mapping[Value, LocalShards]) -> Wait:
    sources = [made[crossing.value] for crossing in bucket]
    return _send_to_stage(list(map(wrap, sources)), bucket) if observers.active() else _moves(sources, bucket)


def _moves(sources: Sequence[LocalShards], bucket: Sequence[Crossing]) -> Wait:
    return start([(local, way.plan, way.target) for local, way in zip(sources, bucket, strict=True)], explicit=True)


@primitive
def _send_to_stage(tensors: list[ShardedTensor], bucket: Sequence[Crossing]) -> Wait:
    """The moves as an op, for `record` to show."""
    return _moves([tensor._local for tensor in tensors], bucket)
