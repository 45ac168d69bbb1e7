"""Runs per-shard work without data, on fake tensors, for its results' shapes, its collectives and its costs.

Ranks whose shards have the same shapes do the same, so one of them stands for all. When the function learns something
in which they differ, such as `axis_index`, the run starts again with a rank for each index along that axis.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError, user_line
from shardlang.plans.collectives import CalledCollective
from shardlang.plans.steps import Plan
from shardlang.runtime.transport import NO_DATA
from shardlang.spmd.derived import Pullback
from shardlang.spmd.random_streams import RandomStreams
from shardlang.spmd.ranks import Rank, Team, current_rank
from shardlang.spmd.replay import Recording
from shardlang.spmd.running import Job, Run, on_rank
from shardlang.spmd.work import Placed
from shardlang.tensor import observers
from shardlang.tensor.abstract import profiled
from shardlang.tensor.actions import Argument, LocalCall

Tensor = torch.Tensor


class CannotTraceError(ShardingError):
    """The function fails on tensors that have no data."""


class _RanksDiffer(BaseException):
    def __init__(self, axes: Sequence[int]) -> None:
        self.axes = axes


class Traced:
    """One job's run without data. `forward` is the run whose graphs it differentiates, if it does."""

    def __init__(self, job: Job, placed: Placed, devices: Sequence[torch.device], forward: Traced | None) -> None:
        self.job, self.placed, self.devices, self.forward = job, placed, devices, forward
        self.mesh = placed.inputs[0].mesh
        self.mode: Any = forward.mode if forward else _torch.fake_mode()
        self.varying: set[int] = set()  # the axes along which no rank stands for another
        self.run_until_ranks_are_apart()
        # What draws is not replayed, since a recording does not show how the generators were seeded or rewound.
        self.replays = job.work.body.is_mapped and not (self.draws or job.work.body.needs_data or self._uncaptured)
        if forward is not None:
            forward.replays &= self.replays

    def run_until_ranks_are_apart(self, axes: Sequence[int] = ()) -> None:
        while True:
            self.varying.update(axes)
            if self.forward is not None:
                if not self.varying <= self.forward.varying:
                    self.forward.run_until_ranks_are_apart(list(self.varying))
                self.varying = set(self.forward.varying)
            try:
                return self._run()
            except _RanksDiffer as differ:
                axes = differ.axes
            except Exception as error:
                if type(error) is ShardingError:  # a mistake in the function, which data would not cure
                    raise
                raise self._failure(error) from error

    @property
    def draws(self) -> bool:
        return self._drew or any(recording.draws for recording in self.recordings.values())

    @property
    def _uncaptured(self) -> bool:
        """Whether it closes over tensors that a program is not given, as only the user's functions are asked."""
        return bool(self.captured) and not self.job.work.body.is_users

    @functools.cached_property
    def captured(self) -> list[Tensor]:
        """The tensors that the function closes over."""
        found = (r.tensors[number] for r in self.recordings.values() for number in r.captured)
        return list({id(tensor): tensor for tensor in found}.values())

    @functools.cached_property
    def digest(self) -> int:
        lines = (line for recording in self.recordings.values() for line in recording.lines)
        texts = (f"{getattr(line.call.fn, '__name__', '')}{line.call[1:]}{line.reads}" for line in lines)
        with _torch.without_modes():
            return zlib.crc32("".join(texts).encode())

    def recording_at(self, position: int) -> Recording:
        return self.recordings[self.stand_ins[position]]

    def _failure(self, error: Exception) -> CannotTraceError:
        cause = str(error).partition("\n")[0][:200]
        return CannotTraceError(
            f"{self.job.work.name} cannot run without data: {type(error).__name__} at {user_line(error)}: {cause}\n"
            "  Run it on a simulated mesh under record() to see what it sends, or let its shapes and branches "
            "depend only on shapes."
        )

    def _run(self) -> None:
        self.stand_ins: list[int] = self.forward.stand_ins if self.forward else self._stand_ins()
        self.plans: list[Plan] = []
        self.recordings: dict[int, Recording] = {}
        device = next((device for device in self.devices if device.type != "cpu"), self.devices[0])
        streams = RandomStreams(self.mesh, (), device, key=0)
        team = _AbstractTeam(self, device, streams)
        # While `jit` traces, its profiler learns which names the function reads, and swaps those that are tensors.
        profiler = sys.getprofile() if observers.tracing() else None
        with _torch.faking_with(self.mode), observers.observing(alone=True), profiled(None):
            run = Run(self.job, self.placed, NO_DATA, device)
            rows = run.in_team(team, functools.partial(self._on_rank, profiler))
        self._drew, self.results = team.drew, rows[0][0]
        self.graphs: dict[int, Pullback | None] = {p: graph for p, (_, graph) in zip(team.positions, rows, strict=True)}

    def _stand_ins(self) -> list[int]:
        """For each position, the first that does the same."""
        first: dict[Any, int] = {}
        found = []
        for position in range(self.mesh.size):
            coords, shapes = self.mesh.coords(position), [x.local_shape(position) for x in self.placed.inputs]
            found.append(first.setdefault((*shapes, *(coords[axis] for axis in sorted(self.varying))), position))
        return found

    def _on_rank(self, profiler: Any, rank: Rank) -> Any:
        position, forward = rank.position, self.forward
        pairs = zip(self.placed.inputs, self.devices, strict=True)
        shards = [torch.empty(x.local_shape(position), dtype=x.dtype, device=device) for x, device in pairs]
        recording = self.recordings[position] = Recording(shards, forward.recordings[position] if forward else None)

        def on_event(frame: Any, event: str, argument: Any) -> None:
            if event == "call":
                with recording.paused():
                    profiler(frame, event, argument)

        with recording, profiled(on_event if profiler else None):
            results, graph = on_rank(self.job, self.placed, rank, shards, forward.graphs[position] if forward else None)
        recording.outputs = list(map(recording.number, results))
        return results, graph


class _AbstractTeam(Team):
    def __init__(self, traced: Traced, device: torch.device, streams: RandomStreams) -> None:
        super().__init__(traced.job.work.name, traced.mesh, NO_DATA, device, agrees=True, streams=streams)
        self.traced, self.positions = traced, sorted(set(traced.stand_ins))

    @property
    def has_peers(self) -> bool:
        return False

    def make_rank(self, position: int, resolve: Callable[[Any], tuple[int, ...]]) -> Rank:
        return _AbstractRank(self, position, resolve)

    def everyones(self, arrivals: list[Any]) -> list[Any]:
        values = dict(zip(self.positions, (arrival.value for arrival in arrivals), strict=True))
        return [values[stand_in] for stand_in in self.traced.stand_ins]


class _AbstractRank(Rank):
    team: _AbstractTeam

    def depends_on(self, axes: Sequence[int], values: Sequence[Any] | None = None) -> None:
        super().depends_on(axes, values)
        traced = self.team.traced
        if values is not None and all(values[p] == values[other] for p, other in enumerate(traced.stand_ins)):
            return
        if not traced.varying.issuperset(axes):
            raise _RanksDiffer(axes)
        if values is not None:
            raise _RanksDiffer(range(traced.mesh.ndim))

    def send(self, step: CalledCollective, tensor: Tensor) -> Tensor:
        traced = self.team.traced
        if self.position == 0:
            self.depends_on(step.axes, list(map(step.result_shape, range(step.mesh.size))))
            traced.plans.append(step.plan)
        recording = traced.recordings[self.position]
        with recording.paused():
            result = tensor.new_empty(step.result_shape(self.position))
        recording.add(LocalCall(_send, (step, Argument(0))), [tensor], result)
        return result


def _send(step: CalledCollective, tensor: Tensor) -> Tensor:
    rank = current_rank()
    assert rank is not None
    return rank.send(step, tensor)


def with_examples(examples: dict[Any, Any]) -> contextlib.AbstractContextManager:
    """In this block, calls with data note in `examples` what they returned, and those without data may read it."""
    return _torch.in_thread_cell("shardlang.examples", examples)


def examples() -> dict[Any, Any] | None:
    return _torch.thread_cell("shardlang.examples")[0]
