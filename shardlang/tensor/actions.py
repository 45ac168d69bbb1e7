"""The two things that ever happen to shards: a task computes on them, or a plan moves them.

A task is kept as data, so that it can also become a line of a jitted program. Observers see both actions.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import torch

from shardlang import _torch
from shardlang.core import cuts
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.plans.planner import plan as plan_between
from shardlang.plans.steps import Plan
from shardlang.rules.call import dense_stride, leaves, substitute
from shardlang.rules.costs import Work, all_bytes
from shardlang.rules.table import TABLE
from shardlang.runtime.interpreter import InFlightMoves, Move
from shardlang.runtime.transport import NO_DATA, Shards, identity
from shardlang.tensor import history, observers
from shardlang.tensor.local_shards import LocalShards, TensorMeta, in_order, meta_of


class Argument(NamedTuple):
    """A value that changes from run to run. Shards come first, then scalars."""

    number: int


class Opaque:
    """An argument that no decision depends on. It reaches the local call as it is."""


class LocalCall(NamedTuple):
    fn: Any
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = {}

    @staticmethod
    def of(fn: Any, args: Sequence[Any], kwargs: dict[str, Any], kind: Any) -> LocalCall:
        """The call, with an `Argument` in the place of each value of type `kind`."""
        numbers = itertools.count()
        return LocalCall(fn, *substitute((tuple(args), kwargs), kind, lambda _: Argument(next(numbers))))

    def through(self, fn: Any, *first: Any) -> LocalCall:
        """The call of `fn`, with `first` before these arguments."""
        return LocalCall(fn, (*first, *self.args), self.kwargs)

    def source(self, names: Sequence[str], constants: dict[str, Any]) -> str:
        """The call as an expression. What has no literal is added to `constants`."""

        def write(value: Any) -> str:
            if isinstance(value, Argument):
                return names[value.number]
            if type(value) in (list, tuple):
                items = "".join(f"{write(item)}, " for item in value)
                return f"[{items}]" if type(value) is list else f"({items})"
            if value is None or type(value) in (int, bool):
                return repr(value)
            constants[f"c{len(constants)}"] = _torch.bare(value)
            return f"c{len(constants) - 1}"

        if all(name.isidentifier() and name != "from" for name in self.kwargs):
            named = [f"{name}={write(value)}" for name, value in self.kwargs.items()]
        else:
            named = ["**{" + ", ".join(f"{name!r}: {write(value)}" for name, value in self.kwargs.items()) + "}"]
        return f"{write(self.fn)}({', '.join([*map(write, self.args), *named])})"


class JointCall(Protocol):
    """A task that the ranks run together, because it may communicate. It maps lists of shards to lists of shards."""

    @property
    def plans(self) -> Sequence[Plan]:
        """Its collectives, as far as they are known without data."""

    @property
    def reports_itself(self) -> bool:
        """Whether only the data tells what it sends. It then tells the observers when it runs."""

    @property
    def may_give_up(self) -> bool:
        """Whether it may find, with data, that the program does not fit, and raise `EagerOnlyError`."""

    def work(self) -> Work: ...

    def peak_bytes(self) -> int:
        """The most memory that it takes besides its operands, on the fullest rank."""

    def kept_bytes(self) -> int:
        """The memory that its last result keeps alive for backward."""

    def __call__(self, operands: list[Shards], key: int | None = None) -> list[Shards]: ...


@attrs.define(eq=False)
class Task:
    name: str
    call_at: Callable[[int], LocalCall]
    """The call at a mesh position."""
    metas: tuple[TensorMeta, ...] = ()
    """The tensors that it returns."""
    picks: tuple[int, ...] | None = None
    """Where they are among the leaves of what the call returns. None if it returns one tensor."""
    writes: tuple[int, ...] = ()
    """The operands that it writes to."""
    offsets: tuple[int, ...] | None = None
    """If its results are views of its first operand, the bytes from that one's start to theirs."""
    unchecked: frozenset[int] = frozenset()
    """Results that only a matching backward kernel reads, whose local shapes are the kernel's affair."""
    op: Any = None
    """The op that it runs, whose entry in the table gives its cost."""
    seed: int = attrs.field(default=attrs.Factory(lambda task: history.seed_of(task.name), True), kw_only=True)
    """What it adds to the history of its results."""
    joint: JointCall | None = attrs.field(default=None, kw_only=True)
    """If given, a program runs this in the place of `call_at`."""
    functions: list[Callable[..., Any]] | None = attrs.field(default=None, init=False)

    def work(self, layouts: Sequence[Layout]) -> Work:
        """`layouts` are those of its operands, and then of its results."""
        if self.joint is not None:
            return self.joint.work()
        if self.offsets is not None:
            return Work()
        return Work(0, all_bytes(layouts)) if self.op is None else TABLE.lookup(self.op).work(layouts)

    def compile(self, positions: Sequence[int], operands: int, scalars: int) -> list[Callable[..., Any]]:
        """For each position, its call as a function of the operands, the scalars and the number of its shard.

        Most often all make the same call.
        """
        names = [f"operands[{n}].shards[i]" for n in range(operands)] + [f"scalars[{n}]" for n in range(scalars)]
        calls = list(map(self.call_at, positions))
        functions: dict[int, Callable[..., Any]] = {}
        for call in calls:
            if id(call) not in functions:
                constants: dict[str, Any] = {}
                body = call.source(names, constants)
                functions[id(call)] = eval(_compiled(f"lambda operands, scalars, i: {body}"), constants)
        return [functions[id(call)] for call in calls]


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> Any:
    return compile(source, "<shardlang task>", "eval")


def move(
    local: LocalShards,
    plan: Plan,
    meta: TensorMeta | None = None,
    *,
    into: LocalShards | None = None,
    borrow: bool = False,
    explicit: bool = False,
) -> LocalShards:
    """Run `plan` on `local`. The result has `meta`, or is written `into` another tensor's shards.

    A result to `borrow` is only for an op to read: it may alias `local`, and may be contiguous instead.
    """
    return start([(local, plan, into or meta or local.meta.with_layout(plan.dst))], borrow, explicit)()[0]


def to_layout(local: LocalShards, layout: Layout, **options: Any) -> LocalShards:
    return move(local, plan_between(local.meta.layout, layout), **options)


def start(
    jobs: Sequence[tuple[LocalShards, Plan, TensorMeta | LocalShards]],
    borrow: bool = False,
    explicit: bool = False,
    early: bool = False,
) -> Callable[[], list[LocalShards]]:
    """Start moves on one mesh, as one bucket. Calling the result waits for them.

    Moves that start `early` belong to a later op, which tells the observers of them.
    """
    told = () if early else observers.active()
    for observer in told:
        for _, plan, _ in jobs:
            observer.moving(plan, explicit)
    results = [target if isinstance(target, LocalShards) else LocalShards(target, []) for _, _, target in jobs]
    moves = []
    for (local, plan, target), result in zip(jobs, results, strict=True):
        into = result.shards if result is target else None
        moves.append(Move(plan, local.shards, result.meta.device, into, borrow, history.moving(local, plan, result)))
    history.compare_plain([local.memory for local, plan, _ in jobs if plan.communicates])
    transport = results[0].meta.transport
    in_flight = None if transport is NO_DATA else InFlightMoves(transport, moves)

    def wait() -> list[LocalShards]:
        for result, job, shards in zip(results, moves, in_flight.wait(), strict=True) if in_flight else ():
            if job.into is None:
                result.shards[:] = with_strides(shards, result.meta, borrow)
        for observer in told:
            for (local, plan, target), result in zip(jobs, results, strict=True):
                observer.moved(plan, local, result, result is target, borrow)
        return results

    return wait


def with_strides(shards: Shards, meta: TensorMeta, borrow: bool) -> Shards:
    """What a plan made, with the strides of a new tensor, as some kernels assume them without looking.

    Attention's take their saved statistics to have no gaps. LAPACK's read the stride of a dimension of size 1.
    """
    results = []
    for shard, stride in zip(shards, meta.local_strides, strict=True):
        if shard.stride() != stride and not (borrow and shard.is_contiguous()):
            shard = in_order(shard, stride).as_strided(shard.shape, stride)
        results.append(shard)
    return results


def compute(task: Task, operands: Sequence[LocalShards], scalars: Sequence[Any] = ()) -> list[LocalShards]:
    """Run `task` at each position that this process owns."""
    first = task.functions is None
    returned = run_local(task, operands, scalars)
    columns = [returned]
    if task.picks is not None:
        rows = [list(leaves(value)) for value in returned]
        columns = [[row[pick] for row in rows] for pick in task.picks]
    if first:
        _verify(task, columns)
    if task.offsets is None:
        results = [
            LocalShards(meta, shards if i in task.unchecked else list(map(in_order, shards, meta.local_strides)))
            for i, (meta, shards) in enumerate(zip(task.metas, columns, strict=True))
        ]
        history.computed(task.seed, operands, scalars, results, task.writes)
    else:
        rows_of_views = zip(task.metas, columns, task.offsets, strict=True)
        results = [
            history.view_of(operands[0], meta, shards, n, task.seed + i)
            for i, (meta, shards, n) in enumerate(rows_of_views)
        ]
    for observer in observers.active():
        observer.computed(task, operands, scalars, results)
    return results


def cast(local: LocalShards, dtype: torch.dtype) -> LocalShards:
    """Each shard in `dtype`, those of a pending sum too."""
    return compute(_casting(local.meta, dtype), [local])[0]


@functools.lru_cache(maxsize=1024)
def _casting(meta: TensorMeta, dtype: torch.dtype) -> Task:
    stride = dense_stride(meta.shape, meta.stride)
    result = meta_of(meta.layout.with_dtype(dtype), stride, meta.device, meta.transport, meta.traits)
    return Task(
        "cast", lambda _: LocalCall(torch.ops.aten._to_copy.default, (Argument(0),), {"dtype": dtype}), (result,)
    )


def run_local(task: Task, operands: Sequence[LocalShards], scalars: Sequence[Any]) -> list[Any]:
    """What the task's call returns at each position."""
    if task.functions is None:
        positions = (operands[0].meta if operands else task.metas[0]).positions
        task.functions = task.compile(positions, len(operands), len(scalars))
    return [fn(operands, scalars, i) for i, fn in enumerate(task.functions)]


def _verify(task: Task, columns: list[list[torch.Tensor]]) -> None:
    """A wrong rule must not give a wrong value: the first run of each task checks its results."""
    for i, (meta, shards) in enumerate(zip(task.metas, columns, strict=True)):
        for shard, shape in zip(shards, meta.local_shapes, strict=True) if i not in task.unchecked else ():
            if shard is None or (tuple(shard.shape), shard.dtype) != (shape, meta.dtype):
                task.functions = None
                got = shard if shard is None else f"{tuple(shard.shape)} {shard.dtype}"
                raise ShardingError(
                    f"{task.name} gave a shard of {got}, where its rule promises {shape} {meta.dtype}.\n"
                    "  The rule's signature does not describe this call: correct it, or gather the operands first."
                )


def borrow(local: LocalShards, plan: Plan, meta: TensorMeta | None = None) -> LocalShards:
    """The result of `plan`, which may alias `local`. Of an expanded dimension, one entry moves."""
    steps = around_expanded(local.meta, plan.dst) if 0 in local.meta.stride else None
    if steps is None:
        return move(local, plan, meta, borrow=True)
    narrow, smaller, expand = steps
    core = compute(narrow, [local])[0]
    return compute(expand, [move(core, smaller, borrow=True) if smaller.steps else core])[0]


@functools.lru_cache(maxsize=1024)
def around_expanded(meta: TensorMeta, target: Layout) -> tuple[Task, Plan, Task] | None:
    """The way to `target` that moves one entry of each expanded dimension: narrow, move, and expand again."""
    source, dims = meta.layout, meta.expanded_dims
    if not dims:
        return None

    def narrowed(layout: Layout) -> Layout:
        return layout.with_cuts(cuts.whole(1) if d in dims else cut for d, cut in enumerate(layout.cuts))

    def view(name: str, fn: object, layout: Layout, stride: tuple[int, ...]) -> Task:
        result = meta_of(layout, stride, meta.device, meta.transport)
        return Task(name, lambda at: LocalCall(fn, (Argument(0), layout.local_shape(at))), (result,), offsets=(0,))

    small = narrowed(source)
    return (
        view("narrow", _narrow, small, dense_stride(small.shape, meta.stride)),
        plan_between(small, narrowed(target)),
        view("expand", torch.ops.aten.expand.default, target, meta.stride),
    )


def _narrow(shard: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return shard[tuple(map(slice, shape))]


def allocate(meta: TensorMeta, value: complex | None = None, pinned: bool = False) -> LocalShards:
    """New shards of `meta`, with `value` throughout, or uninitialised."""
    layout = meta.layout

    def call_at(position: int) -> LocalCall:
        shape, coords = layout.local_shape(position), layout.mesh.coords(position)
        fill = identity(layout.reduction, layout.dtype) if any(coords[a] for a in layout.pending) else value
        return LocalCall(_new_shard, (shape, dense_stride(shape, meta.stride), layout.dtype, meta.device, pinned, fill))

    return compute(Task("allocate", call_at, (meta,), seed=history.seed_of("allocate", value)), ())[0]


def _new_shard(
    shape: Any, stride: Any, dtype: torch.dtype, device: torch.device, pinned: bool, value: Any
) -> torch.Tensor:
    shard = torch.empty_strided(shape, stride, dtype=dtype, device=device, pin_memory=pinned)
    return shard if value is None else shard.fill_(value)
