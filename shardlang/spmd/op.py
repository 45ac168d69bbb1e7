"""Per-shard work as an op: autograd, `torch.func`, the observers and `jit` see it as one.

With data, it places its operands and runs the function. Without, it traces the function, and leaves a task. A jitted
program then replays that trace, or else calls the function itself, as one opaque step.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch.autograd import forward_ad

from shardlang import _torch
from shardlang.core.errors import EagerOnlyError, EscapedError
from shardlang.core.layout import Layout
from shardlang.plans.steps import Plan
from shardlang.rules import costs
from shardlang.rules.call import Call, Operand, Result
from shardlang.rules.strategy import imposed
from shardlang.rules.table import Definition
from shardlang.rules.traits import Traits
from shardlang.runtime import environment
from shardlang.runtime.transport import NO_DATA, Shards, Simulated
from shardlang.spmd.derived import Batched, Gradient, Tangent
from shardlang.spmd.ranks import Rank, Team
from shardlang.spmd.running import Job, Run, Tape, tape_of, tape_shard
from shardlang.spmd.tracing import CannotTraceError, Traced, examples
from shardlang.spmd.work import Cuts, Hints, Placed, Work, fitted
from shardlang.tensor import checks, history, observers
from shardlang.tensor.actions import JointCall, LocalCall, Task, compute
from shardlang.tensor.decide import describe
from shardlang.tensor.dispatch import Primitive, guard_plain
from shardlang.tensor.execution import PlacedOperands
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta, in_order
from shardlang.tensor.random_keys import draw_key
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.wrappers import innermost, is_transformed

Tensor = torch.Tensor


class NeedsExampleError(EagerOnlyError):
    """`jit` can plan around the function once a call with data has shown what it returns."""


def apply(work: Work, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The work's results. Differentiable."""
    if not any(map(is_transformed, tensors)):
        return run(work, tensors)
    if _torch.in_forward_mode() and _torch.transforms()[-1:] in ([], ["jvp"]):
        primals, tangents = zip(*map(forward_ad.unpack_dual, tensors), strict=True)
        if given := [i for i, tangent in enumerate(tangents) if tangent is not None]:
            return _with_tangents(Tangent(work, len(tensors), given, False), [*primals, *(tangents[i] for i in given)])
    return _differentiated(work, tensors)[:-1]


def run(work: Work, tensors: Sequence[Tensor], needs: tuple[bool, ...] | None = None) -> Sequence[Tensor]:
    """The work's results, below autograd. With `needs`, a tape follows them."""
    job = Job(work, len(tensors), needs)
    op = work.body.primitive() if work is work.body else primitive(work.name)
    captured = _captured(op, job, tensors) if observers.tracing() and work.body.is_mapped and work.body.is_users else []
    return op(job, *tensors, *captured) or ()


def _with_tangents(work: Tangent, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Values and tangents come from one run, so that the values' collectives are not repeated."""
    found = _differentiated(work, tensors)[:-1]
    results = list(found[: len(found) - len(work.moving)])
    for i, tangent in zip(work.moving, found[len(results) :], strict=True):
        results[i] = forward_ad.make_dual(results[i], tangent)
    return results


def _differentiated(work: Work, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    guard_plain(map(innermost, tensors))
    needs = tuple(torch.is_grad_enabled() and _torch.requires_grad_at_any_level(tensor) for tensor in tensors)
    return _Apply.apply(work, needs, *tensors)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(work: Work, needs: tuple[bool, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(run(work, tensors, needs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, outputs: tuple[Tensor, ...]) -> None:
        ctx.work, _, *tensors = inputs
        *results, tape = outputs
        # An operand that it wrote to is about to change. Backward needs only its shape, as the tape has the rest.
        ctx.written = {i: tensors[i].detach() for i in ctx.work.body.written}
        ctx.save_for_backward(*(None if i in ctx.written else tensor for i, tensor in enumerate(tensors)), tape)
        ctx.save_for_forward(*tensors, tape)
        ctx.set_materialize_grads(False)
        constant = () if _torch.in_forward_mode() else getattr(ctx.work, "constant_results", ())
        ctx.mark_non_differentiable(tape, *(results[i] for i in constant))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        *saved, tape = ctx.saved_tensors
        given = {i: grad for i, grad in enumerate(grads) if grad is not None}
        found: dict[int, Tensor] = {}
        if given:
            work = Gradient(ctx.work, ctx.needs_input_grad[2:], list(given))
            made = apply(work, [*(ctx.written.get(i, tensor) for i, tensor in enumerate(saved)), *given.values(), tape])
            found = dict(zip(work.found or (), made, strict=True))
        return None, None, *map(found.get, range(len(saved)))

    @staticmethod
    def jvp(ctx: Any, _: Any, __: Any, *tangents: Tensor | None) -> Any:
        *tensors, tape = ctx.saved_tensors
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        work = Tangent(ctx.work, len(tensors), list(given), True)
        made = _differentiated(work, [*tensors, *given.values(), tape])[:-1]
        count = len(made) - len(work.moving)
        return *map(dict(zip(work.moving, made[count:], strict=True)).get, range(count)), None

    @staticmethod
    def vmap(info: Any, in_dims: tuple, work: Work, _: Any, *tensors: Tensor) -> Any:
        dims = in_dims[2:]
        moved = [tensor if not dim else tensor.movedim(dim, 0) for tensor, dim in zip(tensors, dims, strict=True)]
        outputs = _differentiated(Batched(work, [dim is not None for dim in dims], info.randomness), moved)
        return outputs, (*[0] * (len(outputs) - 1), None)


@functools.lru_cache(maxsize=1024)
def primitive(name: str) -> Primitive:
    """The op for work of this name that has no rule."""
    return Primitive(name, Definition(decision=Decision, value_blind=True))


@attrs.frozen
class _Note:
    """What a tape's meta says of its call. A program keeps metas, and so backward is planned as forward ran."""

    cuts: Cuts
    has_graphs: bool
    traced: Any = None  # a weak reference


class _Example(NamedTuple):
    """What a call with data returned."""

    results: list[Result]
    drew: bool
    learned: Any


def _place(job: Job, operands: Sequence[Operand], hints: Hints) -> tuple[Placed, _Note | None]:
    work = job.work
    if not work.has_tape:
        return work.place(operands, hints), None
    note, latest = operands[-1].traits.tape, work.body.latest
    return work.place(operands, hints._replace(cuts=note.cuts if note else latest and latest[0])), note


def _captured(op: Primitive, job: Job, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that the function closes over, which a jitted program must hand to it like operands."""
    locals_ = [tensor._local if isinstance(tensor, ShardedTensor) else tensor for tensor in tensors]
    on_no_data = [LocalShards(x.meta.on(NO_DATA), []) if isinstance(x, LocalShards) else x for x in locals_]
    operands = describe(op, tuple(tensors), {}, on_no_data).operands
    traced = _traced(job, operands, *_place(job, operands, Hints()))
    return traced.captured if traced else []


def _traced(job: Job, operands: Sequence[Operand], placed: Placed, note: _Note | None) -> Traced | None:
    """The job's run without data. None if it cannot run so, and `work.example` stands for that."""
    work, key = job.work, (placed.inputs, job.needs)
    if key in work.traces or work.example is not None:
        return work.traces.get(key)
    forward = _forward_run(work, placed, note)
    try:
        if work.body.example is not None:
            raise CannotTraceError
        work.traces[key] = Traced(job, placed, [operand.device for operand in operands], forward)
    except CannotTraceError as error:
        if examples() is None:
            raise
        _assume_example(job, operands, error)
        if forward is not None:
            forward.replays = False
    return work.traces.get(key)


def _forward_run(work: Work, placed: Placed, note: _Note | None) -> Traced | None:
    if work.reuses is None:
        return None
    if note is not None:
        return note.traced and note.traced() if note.has_graphs else None
    # A search for layouts evaluates ops one by one, on operands that have only a layout.
    runs = (traced for traced in work.reuses.traces.values() if traced.graphs[0] is not None)
    return next((run for run in runs if run.placed.inputs == placed.inputs[: run.job.count]), None)


def _example_key(job: Job, operands: Sequence[Operand]) -> tuple:
    fn = job.work.body.fn
    return job.work.name, getattr(fn, "__code__", type(fn)), job.needs, *((o.shape, o.dtype) for o in operands)


def _assume_example(job: Job, operands: Sequence[Operand], error: CannotTraceError) -> None:
    work, known = job.work, examples() or {}
    if isinstance(work, Gradient):
        work.assume_nothing()
        likes = [operands[i] for i in work.wanted]
        work.example = _Example([Result(o.shape, o.stride, o.dtype, o.device) for o in likes], False, None)
    elif work is not work.body:
        raise EagerOnlyError(f"it transforms {work.body.name}, which needs data") from error
    elif _example_key(job, operands) not in known:
        raise NeedsExampleError(f"{work.name} needs data, and gives other results at each call") from error
    else:
        work.example = known[_example_key(job, operands)]
        work.body.assume(work.example.learned)


class Decision:
    """Runs the jobs of one op on operands with the same metas."""

    def __init__(self, call: Call, plain: tuple[int, ...], wants: Sequence[Any]) -> None:
        self.call = Call(call.op, call.operands, {}, call.phase, infers=False)  # without the first job, and its data
        self.plain, self.wants = plain, tuple(wants)
        self.metas: Sequence[TensorMeta] = call.operands  # type: ignore[assignment]
        self.device = next((meta.device for meta in self.metas if meta.device.type != "cpu"), self.metas[0].device)
        self._placers: dict[Hashable, PlacedOperands] = {}
        self._checked = False

    def __call__(self, args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        (job,), first = scalars, self.metas[0]
        metas = self.metas[: job.count]
        wants = self.wants if job.needs is None else self.wants[:-1]
        placed, note = _place(job, metas, Hints(wants, self.call.phase))
        run = Run(job, placed, first.transport, self.device)
        if first.positions:
            reuses = bool(job.work.reuses) and _has_graph(operands[job.count - 1].shards[0])
            results = self._with_data(run, self._placer(run, reuses).place(operands), reuses)
        else:
            traced = _traced(job, metas, placed, note)
            reuses = traced.forward is not None if traced else bool(note and note.has_graphs)
            placer = self._placer(run, reuses)
            moved = [i for i, plan in enumerate(placer.strategy.plans) if plan.communicates]
            results = self._without_data(run, placer.place(operands), reuses, traced, moved)
        return list(map(wrap, results)) or None

    def _placer(self, run: Run, reuses: bool) -> PlacedOperands:
        given, job, chosen = [meta.layout for meta in self.metas], run.job, run.placed.strategy
        unread = job.work.unread if reuses else 0
        needed = (*given[:unread], *run.placed.inputs[unread:], *given[job.count :])
        key = (needed, chosen, job.needs is None)
        if key not in self._placers:
            strategy = chosen or imposed(self.call, needed, ())
            if job.needs is not None:  # backward repeats the choice, so nobody else may revise it
                strategy = attrs.evolve(strategy, placement=None)
            self._placers[key] = PlacedOperands(self.call, strategy, self.plain, borrows=True)
        return self._placers[key]

    def _metas(self, run: Run, likes: Sequence[Any], note: _Note) -> list[TensorMeta]:
        """Those of the results, which are like `likes` but for their split dimensions; and that of the tape."""
        pairs = zip(run.job.work.results(run.placed), likes, strict=True)
        metas = [
            dense_meta(
                fitted(model, x.shape, x.dtype),
                Result.of(x).device if isinstance(x, Tensor) else x.device,
                run.transport,
            )
            for model, x in pairs
        ]
        if run.job.needs is not None:
            layout = Layout.whole((0,), run.placed.inputs[0].mesh, torch.uint8)
            metas.append(dense_meta(layout, self.device, run.transport).with_traits(Traits(tape=note)))
        return metas

    def _with_data(self, run: Run, operands: list[LocalShards], reuses: bool) -> list[LocalShards]:
        job, body = run.job, run.job.work.body
        if body.agrees:
            history.compare_plain([local.memory for local in operands])
        past = hash(tuple(local.history for local in operands))
        columns, key = run.on_data([local.shards for local in operands], None, observers.active(), past)
        likes = [column[0] for column in (columns if job.needs is None else columns[:-1])]
        metas = self._metas(run, likes, _Note(run.placed.cuts, any(job.needs or ()) and not reuses))
        if not job.work.has_tape:
            body.latest = run.placed.cuts, key
        if _must_check(run, key is not None and not self._checked):
            run.check_replicas([meta.layout for meta in metas], columns)
            self._checked = True
        if (known := examples()) is not None and job.work is body:
            shapes = [Result(meta.shape, meta.stride, meta.dtype, meta.device) for meta in metas[: len(likes)]]
            known[_example_key(job, self.metas)] = _Example(shapes, key is not None, body.learned())
        results = [LocalShards(meta, _in_order(meta, shards)) for meta, shards in zip(metas, columns, strict=True)]
        history.computed(history.seed_of(job.work.name), operands, (), results, ())
        return results

    def _without_data(
        self, run: Run, operands: list[LocalShards], reuses: bool, traced: Traced | None, moved: list[int]
    ) -> list[LocalShards]:
        job, work = run.job, run.job.work
        note = _Note(run.placed.cuts, any(job.needs or ()) and not reuses, traced and weakref.ref(traced))
        metas = self._metas(run, traced.results if traced else work.example.results, note)
        joint = _Planned(run, traced, metas, moved)
        for observer, plan in itertools.product(observers.active(), joint.plans):
            observer.moving(plan, False)
        draws = (traced.draws if traced else work.example.drew) and not work.has_tape
        keys = [draw_key(self.metas[0], steady=True)] if draws else []
        task = Task(work.name, lambda _: LocalCall(None), tuple(metas), tuple(range(len(metas))), joint=joint)
        return compute(task, operands, keys)


def _has_graph(shard: Tensor) -> bool:
    tape = tape_of(shard)
    return tape is not None and tape.graph is not None


def _in_order(meta: TensorMeta, shards: Shards) -> Shards:
    return list(map(in_order, shards, meta.local_strides))


def _must_check(run: Run, is_first_draw: bool) -> bool:
    """Whether to compare the replicas of the results. Random numbers are the likeliest way for them to differ."""
    work = run.job.work
    is_cheap = isinstance(run.transport, Simulated) or is_first_draw or environment.check_everything()
    return work.body.is_mapped and work.body.is_users and work.returns_results and is_cheap


class _Planned(JointCall):
    """A job as a step of a program."""

    def __init__(self, run: Run, traced: Traced | None, metas: Sequence[TensorMeta], moved: Sequence[int]) -> None:
        self._run, self._traced, self._metas, self._moved = run, traced, metas, moved
        self._has_run = False

    @property
    def plans(self) -> Sequence[Plan]:
        return self._traced.plans if self._traced else ()

    @property
    def _replays(self) -> bool:
        traced = self._traced
        return traced is not None and (traced.forward or traced).replays

    @property
    def reports_itself(self) -> bool:
        return self._traced is None or self._run.job.work.body.needs_data

    @property
    def may_give_up(self) -> bool:
        return not self._replays and self._run.job.work.body.is_users

    def _recordings(self) -> list[Any]:
        return list(self._traced.recordings.values()) if self._traced else []

    def work(self) -> costs.Work:
        return max((recording.work for recording in self._recordings()), default=costs.Work())

    def peak_bytes(self) -> int:
        return max((recording.peak_bytes() for recording in self._recordings()), default=0)

    def kept_bytes(self) -> int:
        return max((recording.kept_bytes(self._moved) for recording in self._recordings()), default=0)

    def __call__(self, operands: list[Shards], key: int | None = None) -> list[Shards]:
        run = self._run._replace(transport=checks.transport(self._run.placed.inputs[0].mesh))
        metas = [meta.on(run.transport) for meta in self._metas]
        if self._replays:
            columns = self._replay(run, operands)
        elif self.reports_itself:  # the program does not know its collectives, so the observers hear of them now
            op = primitive(run.job.work.name)
            columns = observers.through(
                lambda *_: self._call(run, operands, key, metas, observers.active()), op, (), {}
            )
        else:
            columns = self._call(run, operands, key, metas, ())
        if _must_check(run, key is not None and not self._has_run):
            run.check_replicas([meta.layout for meta in metas], columns)
        self._has_run = True
        return list(map(_in_order, metas, columns))

    def _call(self, run: Run, operands: list[Shards], key: int | None, metas: list[TensorMeta], watching: Any) -> Any:
        body, name = run.job.work.body, run.job.work.body.name
        if not (self._has_run or run.job.work.has_tape) and (variable := body.rebound_variable()):
            raise EagerOnlyError(f"{name} is one opaque step, and closes over {variable}, which the function changes")
        try:
            columns, used = run.on_data(operands, key, watching)
        except EscapedError as error:
            raise EagerOnlyError(f"{name} cannot be traced, and closes over a tensor that is") from error
        made = [[(tuple(shard.shape), shard.dtype) for shard in shards] for shards in columns]
        if made != [[(shape, meta.dtype) for shape in meta.local_shapes] for meta in metas]:
            raise EagerOnlyError(f"the shapes of {name}'s results depend on the data")
        if used is not None and key is None and not run.job.work.has_tape:
            raise EagerOnlyError(f"{name} draws random numbers in only some calls")
        return columns

    def _replay(self, run: Run, operands: list[Shards]) -> list[Shards]:
        traced, job = self._traced, run.job
        assert traced is not None
        tapes, unread = run.tapes(operands), job.work.unread if traced.forward else 0
        places = {id(tensor): job.count + i for i, tensor in enumerate(traced.captured)}
        if traced.forward is None:
            operands = run.with_copies(operands)

        def on_own_shards(rank: Rank) -> Any:
            i, recording = rank.team.positions.index(rank.position), traced.recording_at(rank.position)
            inputs = [
                shards[i] if n < unread else shards[i].contiguous() for n, shards in enumerate(operands[: job.count])
            ]
            captured = [operands[places[id(recording.tensors[number])]][i] for number in recording.captured]
            return recording.function(inputs, captured, (tapes[i] or Tape(None, None)).graph)

        rows = run.in_team(Team(job.work.name, traced.mesh, run.transport, run.device), on_own_shards)
        columns = [list(column) for column in zip(*(results for results, _ in rows), strict=True)]
        if job.needs is not None:
            columns.append([tape_shard(Tape(kept, None), run.device) for _, kept in rows])
        return columns
