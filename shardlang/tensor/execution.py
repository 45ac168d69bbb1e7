"""Decisions, ready to run: bring the operands into place, compute, and wrap the results."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import FallbackWarning, user_line
from shardlang.core.layout import Layout
from shardlang.core.text import format_bytes
from shardlang.plans.steps import Plan
from shardlang.rules.call import Call, Operand, Result, leaves, leaves_of, same_strides, substitute
from shardlang.rules.schemas import is_view, written_names
from shardlang.rules.strategy import MadeWhole, Site, Strategy
from shardlang.rules.table import TABLE
from shardlang.runtime.transport import identity
from shardlang.tensor import history, observers
from shardlang.tensor.actions import Argument, LocalCall, Opaque, Task, borrow, compute, move, run_local
from shardlang.tensor.gathers import gather_activation, gather_weight
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta, in_order, meta_of
from shardlang.tensor.random_keys import draw_key, is_random, seeded
from shardlang.tensor.replicas import always_varies, deterministically, from_first_replica, must_be_deterministic
from shardlang.tensor.sharded import ShardedTensor, local_of, replicated_shards, require_shards, wrap
from shardlang.tensor.write_through import record_write, write_through_copy

WARNING_BYTES = 1 << 19  # the size from which an operand that a rule makes whole is worth a warning
_COPIES = (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)

# Takes args, kwargs, the operands (each a `LocalShards` or a plain tensor) and the scalars that are not in the key.
Decision: TypeAlias = Callable[[tuple, dict, list[Any], list[Any]], Any]


class PlacedOperands:
    """The part of a decision that brings its operands into the strategy's layouts.

    An op `borrows` them if it takes shards with any strides, as one with a rule does.
    """

    def __init__(self, call: Call, strategy: Strategy, plain: tuple[int, ...], borrows: bool = False) -> None:
        self.call, self.strategy, self.borrows = call, strategy, borrows or strategy.placement is not None
        self.metas: tuple[TensorMeta, ...] = call.operands  # type: ignore[assignment]
        self.written, self.seed = _written(call), _seed(call)
        self.plain = {i: self._plain_operand(i) for i in plain}
        aliased = self.aliased = {*self.written, *([0] if is_view(call.op) else [])}
        self.moves = [
            (i, plan, self._mover(i, plan, i in aliased))
            for i, plan in enumerate(strategy.plans)
            if plan.steps or (i in plain and i in aliased)
        ]
        large = (whole for whole in strategy.made_whole if _stored_bytes(whole.operand) >= WARNING_BYTES)
        self.made_whole = next(large, None)

    def _plain_operand(self, i: int) -> history.PlainOperand | None:
        """None if the op need not read the operand, which may then be uninitialised."""
        if i in self.written or (i == 0 and self.call.get("beta") == 0):
            return None
        return history.plain_operand(self.metas[i], self.seed + i, f"plain operand {i} of {self.call.op}")

    def _mover(self, i: int, plan: Plan, aliased: bool) -> Callable[[list[LocalShards]], LocalShards]:
        """An operand that is written to, viewed or reduced becomes a write-through copy. Others are only read."""
        meta, op = self.metas[i], self.call.op
        if aliased or (plan.src.pending and not plan.dst.pending):
            return lambda operands: write_through_copy(operands[i], plan)
        if plan.communicates and not plan.src.pending and 0 not in meta.stride:
            if meta.traits.role:
                return lambda operands: gather_weight(operands[i], plan.dst, op)
            readers = [j for j, other in enumerate(self.metas) if j != i and (other.traits.role or other.traits.origin)]
            if readers and set(plan.dst.split_axes) < set(plan.src.split_axes):
                return lambda operands: gather_activation(operands[i], plan.dst, operands[readers[-1]])
        target = meta.with_layout(plan.dst)
        if not self.borrows and 0 not in meta.stride:  # an unknown kernel may need one device's strides
            return lambda operands: move(operands[i], plan, target)
        return lambda operands: borrow(operands[i], plan, target)

    def place(self, operands: list[Any]) -> list[LocalShards]:
        for observer in observers.active():
            observer.chose(self.strategy)
        if self.made_whole:
            _warn(_Warning(self.call.op, user_line(), self.made_whole))
        for i, compared in self.plain.items():
            tensor, operands[i] = operands[i], replicated_shards(operands[i], self.metas[i])
            operands[i].memory.history = history.PLAIN
            if compared:
                compared.note(operands[i].memory, tensor)
        done: dict[Any, LocalShards] = {}
        given = list(operands)
        for i, plan, mover in self.moves:
            key = (id(given[i].plain if i in self.plain else given[i]), plan, i in self.aliased)
            if key not in done:  # the same tensor may be several operands
                done[key] = mover(given)
            operands[i] = done[key]
        return operands


class LocalRun(PlacedOperands):
    """Each rank runs the op, or its kernel, on its shards.

    With `learn`, the results' dtypes and whole dimensions are read off the shards that come back.
    """

    def __init__(
        self,
        call: Call,
        strategy: Strategy,
        plain: tuple[int, ...],
        fallback: bool = False,
        learn: bool = False,
    ) -> None:
        super().__init__(call, strategy, plain)
        self.fallback = fallback
        first, self.random = self.metas[0], is_random(call)
        if call.returned is NotImplemented and not first.positions:
            require_shards(first, f"the shape of {call.op}'s result")
        self.learn = learn and bool(first.positions)
        self.returns_arguments = _returned_arguments(call)
        flat = list(leaves(call.returned))
        picks = [i for i, leaf in enumerate(flat) if isinstance(leaf, Result)]
        fresh = [n for n, pick in enumerate(picks) if pick not in self.returns_arguments]
        self.single = isinstance(call.returned, Result) and len(fresh) == 1
        placement = strategy.placement
        terms = placement.binding.rule.signature.outputs if placement else ()
        made = placement.outputs if placement else strategy.results
        self.task = Task(
            str(call.op),
            _LocalCalls(call, strategy, self.random),
            tuple(
                meta_of(made[n], call.results[n].stride, call.results[n].device, first.transport, strategy.traits)
                for n in fresh
            ),
            None if self.single else tuple(picks[n] for n in fresh),
            self.written,
            tuple(result.offset for result in call.results) if is_view(call.op) else None,
            frozenset(i for i, n in enumerate(fresh) if terms and terms[n] is None),
            call.op,
            seed=self.seed,
        )
        self.varies = always_varies(call)
        special = plain or self.moves or self.written or self.random or self.learn or fallback or self.varies
        self.only_computes = not (special or self.returns_arguments)

    def __call__(self, args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        task = self.task
        if self.fallback:
            report_fallback(self.call.op)
        operands = self.place(operands)
        if self.random:
            scalars.append(draw_key(self.metas[0], self.call.get("generator"), steady=not self.fallback))
        if self.learn:
            returned = self._learned(run_local(task, operands, scalars))
            made = [tensor._local for tensor in leaves_of(returned, ShardedTensor)]
            history.computed(task.seed, operands, scalars, made, task.writes)
        elif self.single:
            returned = wrap(compute(task, operands, scalars)[0])
        else:
            results = map(wrap, compute(task, operands, scalars))
            places = itertools.count()
            returned = substitute(
                self.call.returned,
                Result,
                lambda _: None if next(places) in self.returns_arguments else next(results),
            )
        if self.varies:
            returned = substitute(returned, ShardedTensor, from_first_replica)
        for i in self.written:
            record_write(operands[i])
        if not self.returns_arguments:
            return returned
        given = {
            place: kwargs[name] if name in kwargs else args[i] for place, (i, name) in self.returns_arguments.items()
        }
        return tuple(given.get(i, r) for i, r in enumerate(returned)) if isinstance(returned, tuple) else given[0]

    def _learned(self, returned: list[Any]) -> Any:
        columns = zip(*(leaves_of(value, torch.Tensor) for value in returned), strict=True)
        placed = iter(self.strategy.results if self.strategy.placement else ())
        first = self.metas[0]

        def result(shard: torch.Tensor) -> torch.Tensor:
            shards, model = next(columns), next(placed, None)
            if shard.layout != torch.strided:
                return shard
            layout = Layout.whole(shard.shape, first.layout.mesh, shard.dtype)
            if model is not None:
                cuts = [
                    cut if cut[0].axes or len(cut) > 1 else own
                    for cut, own in zip(model.cuts, layout.cuts, strict=True)
                ]
                layout = model.with_cuts(cuts).with_dtype(shard.dtype)
            meta = dense_meta(layout, shard.device, first.transport, None if model else shard.stride())
            plain = (s.resolve_conj().resolve_neg() for s in shards)
            return wrap(LocalShards(meta, list(map(in_order, plain, meta.local_strides))))

        return substitute(returned[0], torch.Tensor, result)


class ExpandedRun(PlacedOperands):
    """A function of simpler sharded ops computes the op, from operands in the strategy's layouts."""

    def __init__(self, call: Call, strategy: Strategy, plain: tuple[int, ...], fn: Callable[..., Any]) -> None:
        super().__init__(call, strategy, plain)
        self.fn = fn

    def __call__(self, args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        operands = self.place(operands)
        rows = zip(operands, self.strategy.plans, strict=True)
        placed = (wrap(h if h.meta.layout == p.dst else h.alias(h.meta.with_layout(p.dst))) for h, p in rows)
        args, kwargs = substitute((args, kwargs), torch.Tensor, lambda _: next(placed))
        return like_results(self.call, self.fn(*args, **kwargs), operands)


def like_results(call: Call, returned: Any, operands: Sequence[Any]) -> Any:
    """What stood in for an op, given the dtypes, strides and fresh memory of the op's own results."""
    if is_view(call.op):
        return returned
    values = leaves(returned)
    taken = [id(operand.memory if isinstance(operand, LocalShards) else operand) for operand in operands]

    def like_result(result: Result | None) -> torch.Tensor | None:
        value = next(values)
        if result is None or value is None:
            return None
        if not isinstance(value, ShardedTensor):
            value = wrap(local_of(value, call.operands[0]))  # type: ignore[arg-type]
        if value.dtype != result.dtype:
            value = torch.ops.aten._to_copy(value, dtype=result.dtype)
        local = value._local
        ordered = same_strides(result.shape, local.meta.stride, result.stride)
        if id(local.memory) in taken or local.write_through or local.plain is not None or not ordered:
            value = torch.ops.aten.new_empty_strided(value, result.shape, result.stride).copy_(value)
        taken.append(id(value._local.memory))
        return value

    return substitute(call.returned, Result | None, like_result)


def _seed(call: Call) -> int:
    """A value-blind op's numbers are those of its first call here, so each call adds its own instead."""
    if is_view(call.op) or call.op in _COPIES:
        source, results = call.operands[0], call.results if call.returned is not NotImplemented else ()
        if [(r.shape, r.dtype) for r in results] == [(source.shape, source.dtype)] and (
            call.op in _COPIES or (results[0].stride, results[0].offset) == (source.stride, 0)
        ):
            return history.SAME_VALUE
    return history.seed_of(call.op, call.operands if TABLE.lookup(call.op).value_blind else (call.args, call.kwargs))


def _written(call: Call) -> tuple[int, ...]:
    """The operands that the op writes to."""
    names = written_names(call.op)
    if not names or call.get("training") is False:
        return ()
    given = [*zip(call.named, call.args, strict=False), *call.kwargs.items()]
    owners = [name for name, value in given for leaf in leaves_of(value, Operand)]
    return tuple(i for i, name in enumerate(owners) if name in names)


def _returned_arguments(call: Call) -> dict[int, tuple[int, str]]:
    """The results that are arguments which the op wrote to, each with that argument's place and name."""
    if not written_names(call.op):
        return {}
    schema = _torch.schema(call.op)
    return {
        place: (i, argument.name)
        for place, result in enumerate(schema.returns)
        for i, argument in enumerate(schema.arguments)
        if result.alias_info and argument.alias_info and result.alias_info.before_set == argument.alias_info.before_set
    }


def report_fallback(op: Any) -> None:
    for observer in observers.active():
        observer.fell_back(op)
    _warn(_Warning(op, user_line()))


def _stored_bytes(operand: Operand) -> int:
    """The size of the whole tensor. An expanded dimension takes no memory."""
    sizes = (size for size, step in zip(operand.shape, operand.stride, strict=True) if step)
    return math.prod(sizes) * operand.dtype.itemsize


@attrs.frozen
class _Warning:
    """That an op gathers. Those for one op and one line are equal, so only the first is given."""

    op: Any
    line: str
    made_whole: MadeWhole | None = attrs.field(default=None, eq=False)  # None if the op has no rule

    def __str__(self) -> str:
        if self.made_whole is None:
            return (
                f"{self.op} at {self.line} has no sharding rule, so its inputs are gathered and every rank runs it "
                "whole. The result is right; to save the bytes, give it a rule with sharded_op."
            )
        operand, dim = self.made_whole
        return (
            f"{self.op} at {self.line} cannot work with the split of dimension {dim}, so its operand of shape "
            f'{operand.shape} and spec "{operand.layout.spec}" ({format_bytes(_stored_bytes(operand))}) is gathered '
            "whole along it. The result is right; to save the bytes, split a dimension that the op does not work "
            "along, or write the step with shard_map. If the gather is meant, ask for it first with reshard."
        )


@functools.lru_cache(maxsize=1024)
def _warn(warning: _Warning) -> None:
    path, _, number = warning.line.rpartition(":")
    warnings.warn_explicit(str(warning), FallbackWarning, path, int(number))


@attrs.frozen(eq=False)
class _LocalCalls:
    """Gives the call that the rank at a mesh position makes."""

    call: Call
    strategy: Strategy
    random: bool  # if so, its last argument is a key

    def __call__(self, position: int) -> LocalCall:
        call, placement, made = self.call, self.strategy.placement, self._of_the_op
        if placement is not None:
            site, rule = Site(call, placement, position), placement.binding.rule
            if site.idle and call.returned is not NotImplemented:
                return LocalCall(_idle_results, (site,))
            if rule.local:
                made = self._with_arguments(made, rule.local(site))
            if rule.kernel and (placement.split or rule.always_kernel):
                made = made.through(rule.kernel, site)
        if self._is_kept_deterministic:
            made = made.through(deterministically, not _torch.aten_name(call.op), made.fn)
        if self.random:
            mesh, axes = call.operands[0].layout.mesh, placement.axes if placement else ()
            shard_number = mesh.position([c if axis in axes else 0 for axis, c in enumerate(mesh.coords(position))])
            key = Argument(len(leaves_of((made.args, made.kwargs), Argument)))
            made = LocalCall(made.fn, *substitute((made.args, made.kwargs), torch.Generator, lambda _: None))
            made = made.through(seeded, key, shard_number, call.operands[0].device, made.fn)
        return made

    @functools.cached_property
    def _of_the_op(self) -> LocalCall:
        """The op's own call on shards. A value-blind op's numbers are arguments too, after the shards."""
        call = self.call
        shards, scalars = itertools.count(), itertools.count(len(call.operands))
        kinds = Operand | Opaque | int | float | complex if TABLE.lookup(call.op).value_blind else Operand
        given = (call.args, call.kwargs)
        return LocalCall(
            call.op, *substitute(given, kinds, lambda v: Argument(next(shards if isinstance(v, Operand) else scalars)))
        )

    @functools.cached_property
    def _is_kept_deterministic(self) -> bool:
        return must_be_deterministic(self.call, self.strategy)

    def _with_arguments(self, made: LocalCall, named: dict[str, Any]) -> LocalCall:
        positional = list(self.call.named)[: len(made.args)]
        args = [named.get(name, value) for name, value in zip(positional, made.args, strict=True)]
        return LocalCall(made.fn, args, made.kwargs | {k: v for k, v in named.items() if k not in positional})


def _idle_results(site: Site) -> Any:
    """The results of a rank that holds nothing of some index: empty, or a reduction's identity."""
    layouts = iter(site.placement.outputs)

    def filled(result: Result) -> torch.Tensor:
        layout = next(layouts)
        value = identity(layout.reduction, result.dtype)
        return torch.full(layout.local_shape(site.position), value, dtype=result.dtype, device=result.device)

    made = [filled(leaf) if isinstance(leaf, Result) else leaf for leaf in leaves(site.call.returned)]
    return made[0] if isinstance(site.call.returned, Result) else made
