"""Runs per-shard work on data.

A differentiated call has one more result, its *tape*: an empty tensor whose storage carries each rank's autograd graph.
Whatever keeps or drops the tensors that backward needs, such as a checkpoint or a jitted program, does so with the
graphs too. Backward runs the function again if they are gone.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.plans.collectives import Pattern, Share, collective_step
from shardlang.runtime.collective_log import format_ranks
from shardlang.runtime.collectives import exchange, run_collective
from shardlang.runtime.transport import Shards, Transport
from shardlang.spmd.derived import Pullback, linearized
from shardlang.spmd.loans import Loan
from shardlang.spmd.random_streams import RandomStreams
from shardlang.spmd.ranks import Rank, Team, UnexpectedMeeting
from shardlang.spmd.work import Placed, Work, hidden_parameter_error
from shardlang.tensor import observers
from shardlang.tensor.actions import Opaque
from shardlang.tensor.replicas import deterministically

Tensor = torch.Tensor


@attrs.frozen(eq=False, repr=False)
class Job(Opaque):
    """The first argument of a per-shard op. Its `count` operands follow, and then any tensors that it closes over."""

    work: Work
    count: int
    needs: tuple[bool, ...] | None  # the operands that may need gradients. None if it makes no tape.

    def __repr__(self) -> str:
        """A check of a jitted program compares these texts, so this one stands for the ops inside too."""
        return f"<{self.work.name} {[trace.digest for trace in self.work.traces.values()][:1]} at {id(self):#x}>"


class Tape(NamedTuple):
    graph: Any  # a `Pullback`, the values that a replayed backward pass reads, or None
    key: int | None  # of the random numbers that the call drew


def tape_of(shard: Tensor) -> Tape | None:
    return getattr(shard.untyped_storage(), "_shardlang_tape", None)


def tape_shard(tape: Tape, device: torch.device) -> Tensor:
    return _attach(torch.empty(0, dtype=torch.uint8, device=device), tape)


def _attach(shard: Tensor, tape: Tape) -> Tensor:
    shard.untyped_storage()._shardlang_tape = tape  # type: ignore[attr-defined]
    return shard


def on_rank(
    job: Job, placed: Placed, rank: Rank, shards: Sequence[Tensor], earlier: Pullback | None
) -> tuple[list[Tensor], Pullback | None]:
    """One rank's results, each in memory of its own, and its graph. `earlier` is the graph that it differentiates."""
    work, pullback = job.work, None
    shards, rank.pullback = [shard.detach() if shard.requires_grad else shard for shard in shards], earlier
    loan = earlier.loan if earlier else _new_loan(job)
    with _with_autograd(), unhooked(), loan.lending(shards) if loan else contextlib.nullcontext(shards) as shards:
        if job.needs and any(job.needs) and earlier is None:
            with loan.saving() if loan else contextlib.nullcontext():
                results, pullback = linearized(work, rank, placed, shards, job.needs)
        else:
            with torch.no_grad():
                results = list(work.on(rank, placed, shards))
    taken = set(map(_torch.storage_id, shards))
    _refuse_hidden_parameters(work, results, taken, rank.anchor)
    if loan and pullback:
        loan.release(pullback.leaves)
        pullback = attrs.evolve(pullback, loan=loan)
    own = []
    for result in results:
        # A `shard_map` may well return a tensor that it closes over, which simulated ranks would then share.
        is_shared = _torch.storage_id(result) in taken or (work is work.body and work.body.is_mapped and not pullback)
        taken.add(_torch.storage_id(result))
        result = result.detach().resolve_conj().resolve_neg()
        own.append(result.clone(memory_format=torch.contiguous_format) if is_shared else result.contiguous())
    return own, pullback


def _new_loan(job: Job) -> Loan | None:
    body = job.work.body
    if job.work is not body or body.lent_from is None or not any(job.needs or ()) or not _torch.may_hook_saving():
        return None
    return Loan(body.lent_from, job.count)


def _with_autograd() -> contextlib.AbstractContextManager:
    return contextlib.nullcontext() if torch.is_inference_mode_enabled() else _torch.with_autograd()


def unhooked() -> contextlib.AbstractContextManager:
    """A block whose saved tensors a checkpoint around it does not count."""
    if not _torch.saving_is_hooked():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def _refuse_hidden_parameters(work: Work, results: Sequence[Tensor], given: set[int], anchor: Tensor | None) -> None:
    """The gradient of a tensor that is not an operand would be lost in silence."""
    leaves = [result for result in results if result.requires_grad and result.is_leaf]
    nodes, seen = [result.grad_fn for result in results], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    for leaf in leaves:
        if leaf is not anchor and (_torch.is_wrapper(leaf) or _torch.storage_id(leaf) not in given):
            raise hidden_parameter_error(work.body.name)


class Run(NamedTuple):
    """Where a job runs."""

    job: Job
    placed: Placed
    transport: Transport
    device: torch.device

    def tapes(self, operands: Sequence[Shards]) -> list[Tape | None]:
        """Each rank's tape of the call that this one differentiates."""
        has_tape = self.job.work.has_tape
        return [tape_of(shard) if has_tape else None for shard in operands[self.job.count - 1]]

    def in_team(self, team: Team, fn: Callable[[Rank], Any], history: int = 0) -> list[Any]:
        """`fn` on each rank, in the modes that the job needs."""
        work, placed = self.job.work, self.placed
        team.is_users = work.body.is_users
        resolve = functools.partial(work.body.resolve, placed.of_body)
        with _torch.forward_mode() if work.takes_tangents else contextlib.nullcontext():
            # Replicas that repeat each other's work on a GPU must come to the same bits.
            if self.device.type not in ("cpu", "meta") and team.mesh.count(placed.axes) < team.mesh.size:
                return deterministically(True, team.run, fn, resolve, history)
            return team.run(fn, resolve, history)

    def on_data(
        self, operands: Sequence[Shards], key: int | None, watching: Sequence[observers.Observer], history: int = 0
    ) -> tuple[list[Shards], int | None]:
        """Each result's shards, the tape's last; and the random key, if it drew."""
        job, body, tapes = self.job, self.job.work.body, self.tapes(operands)
        graphs = [tape.graph if tape and job.work.reuses else None for tape in tapes]
        if job.work.has_tape:
            key = tapes[0].key if tapes[0] else body.latest and body.latest[1]
        if graphs[0] is None:
            operands = self.with_copies(operands)
        mesh, keeps_graph = self.placed.inputs[0].mesh, _torch.keeps_graph() or job.needs is not None

        def on_own_shards(rank: Rank) -> Any:
            i, rank.keeps_graph = rank.team.positions.index(rank.position), keeps_graph
            return on_rank(job, self.placed, rank, [shards[i] for shards in operands[: job.count]], graphs[i])

        while True:
            agrees = body.agrees or key is not None
            streams = RandomStreams(mesh, list(self.placed.axes), self.device, key) if agrees else None
            team = Team(
                job.work.name, mesh, self.transport, self.device, agrees=agrees, streams=streams, watching=watching
            )
            try:
                rows = self.in_team(team, on_own_shards, history)
                break
            except UnexpectedMeeting:  # nothing has happened yet: such a body writes only to copies
                body.expect_meetings()
        if team.drew or team.communicated:
            body.expect_meetings()
        if graphs[0] is not None and not keeps_graph:  # another level of `torch.func` may yet come for this tape
            for shard in operands[job.count - 1]:
                _attach(shard, Tape(None, key))
        key = streams.key if streams and team.drew else key
        columns = [list(column) for column in zip(*(results for results, _ in rows), strict=True)]
        if job.needs is not None:
            columns.append([tape_shard(Tape(graph, key), self.device) for _, graph in rows])
        return columns, key

    def with_copies(self, operands: Sequence[Shards]) -> list[Shards]:
        """The operands, with copies of those that the body is known to write to."""
        written = self.job.work.body.written
        return [[s.clone() for s in shards] if i in written else shards for i, shards in enumerate(operands)]

    def check_replicas(self, layouts: Sequence[Layout], columns: Sequence[Shards]) -> None:
        """Raise on every rank if a result differs along an axis that its spec omits, by more than rounding."""
        body, mesh = self.job.work.body, self.placed.inputs[0].mesh
        positions, count = self.transport.positions(mesh), len(body.results(self.placed.of_body))
        for index, (layout, shards) in enumerate(zip(layouts[:count], columns, strict=False)):
            for axis in layout.replica_axes if not shards[0].is_meta else ():
                size, shares = mesh.shape[axis], tuple(Share(layout.local_shape(p)) for p in range(mesh.size))
                shift = Pattern((axis,), pairs=tuple((i, i + 1) for i in range(size - 1)))
                with _torch.bare_kernels():
                    before = run_collective(
                        self.transport, collective_step(mesh, shift, layout.dtype, shares), shards, True
                    )
                    rows = zip(positions, shards, before, strict=True)
                    odd = [bool(mesh.coords(p)[axis]) and not _is_close(own, other, size) for p, own, other in rows]
                    if len(positions) < mesh.size:
                        odd = exchange(self.transport, mesh, odd[0])
                if any(odd):
                    ranks, name = (
                        [rank for rank, is_odd in zip(mesh.ranks, odd, strict=True) if is_odd],
                        mesh.label(axis),
                    )
                    raise ShardingError(
                        f"{body.describe_result(index)} of {body.name} is not replicated over mesh axis {name}, as its "
                        f'spec "{layout.spec}" says: on {format_ranks(ranks)} it differs from the rank before.\n'
                        f"  Make it equal with psum or all_gather, or name the axis in its spec, as S or as +P."
                    )


def _is_close(own: Tensor, other: Tensor, terms: int) -> bool:
    """A sum that goes round a ring is added in another order on each rank."""
    if not (own.is_floating_point() or own.is_complex()) or not own.numel():
        return torch.equal(own, other)
    eps = torch.finfo(own.dtype).eps
    own, other = (x.cpu().to(torch.complex128 if x.is_complex() else torch.float64) for x in (own, other))
    scale = float(own.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(own, other, rtol=0, atol=scale * max(terms * eps, eps**0.75), equal_nan=True)
