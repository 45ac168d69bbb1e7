"""A Python function of shards as an op that a signature places: the work behind `sharded_op`."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core import cuts as cutting
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.stripes import Holding
from shardlang.rules.binding import Binding, bind
from shardlang.rules.call import Call, Operand, Result, dense_stride, leaves, leaves_of, substitute
from shardlang.rules.choice import choose
from shardlang.rules.signature import Rule, Signature
from shardlang.rules.strategy import Site, place, placed
from shardlang.rules.table import Definition
from shardlang.runtime.devices import CPU, generators
from shardlang.runtime.transport import NO_DATA, identity
from shardlang.spmd import op as per_shard
from shardlang.spmd.collectives import mesh_axes
from shardlang.spmd.finished import FinishedSums
from shardlang.spmd.random_streams import same_states
from shardlang.spmd.ranks import Rank, Team, UnexpectedMeeting, running_as
from shardlang.spmd.running import unhooked
from shardlang.spmd.work import Body, Hints, Placed
from shardlang.spmd.writes import BeforeWrites, Write, changed, may_overlap, merged, splittable
from shardlang.tensor import checks, observers
from shardlang.tensor.dispatch import Primitive
from shardlang.tensor.local_shards import TensorMeta
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.wrappers import innermost, is_transformed

Tensor = torch.Tensor


@attrs.frozen
class Where:
    """Where the shards that a function is given lie in the whole tensors, by index of its signature."""

    _sizes: dict[str, int]
    _holdings: dict[str, Holding]

    def size(self, index: str) -> int:
        """The global size of `index`."""
        if index not in self._sizes:
            raise ShardingError(f'the signature\'s operands have no index "{index}": use one of {list(self._sizes)}')
        return self._sizes[index]

    def offset(self, index: str) -> int:
        """The global position of this shard's first element along `index`."""
        return self._holdings.get(index, Holding(self.size(index), ())).first


def on_one_device() -> contextlib.AbstractContextManager:
    """A block in which every axis has one rank, so that collectives change nothing."""
    return running_as(_ONLY_RANK)


class UserCall(Body):
    """A call of the user's function, less its tensors. After its results come the operands in `writes`.

    In a `trial` it runs on copies of all its operands, and adds to that list the writes that it makes.
    """

    def __init__(
        self, op: LocalOp, fn: Callable[..., Any], bound: inspect.BoundArguments, takes_site: bool, device: str
    ) -> None:
        super().__init__(op.name, fn, device)
        self.op, self.signature, self.takes_site = op, bound.signature, takes_site
        self.values = substitute(dict(bound.arguments), Tensor, lambda _: _TENSOR)
        self.writes: Sequence[Write] = ()
        self.trial: list[Write] | None = None

    @property
    def names(self) -> list[str]:
        """The parameter that each operand is, or is in."""
        return [name for name, value in self.values.items() for _ in leaves_of(value, _Placeholder)]

    @property
    def agrees(self) -> bool:  # type: ignore[override]
        return self.op.meets or self.trial is not None

    def expect_meetings(self) -> None:
        self.op.meets = True

    def primitive(self) -> Primitive:
        return self.op.primitive

    def place(self, operands: Sequence[Operand], hints: Hints) -> Placed:
        return _placed(self.op, tuple((o.layout, o.stride, o.device, o.traits) for o in operands), hints)

    def results(self, placed: Placed) -> Sequence[Layout]:
        return _site(placed, 0).placement.outputs

    def resolve(self, placed: Placed, axis: Any) -> tuple[int, ...]:
        """An index stands for the axes that split it. A mesh axis that splits no index has only replicas."""
        mesh, indices = placed.inputs[0].mesh, self.op.rule.signature.indices - {"..."}
        found: list[int] = []
        for name in axis if isinstance(axis, tuple | list) else (axis,):
            if name in indices and name not in (mesh.names or ()):
                found += cutting.axes_of(dict(placed.cuts).get(name, ()))
            else:
                found += [number for number in mesh_axes(mesh, name, sorted(indices)) if number in placed.axes]
        return tuple(dict.fromkeys(found))

    def call(self, where: Where, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        values = substitute(self.values, _Placeholder, lambda _: next(given))
        bound = inspect.BoundArguments(self.signature, {**values, **({"site": where} if self.takes_site else {})})
        return self.fn(*bound.args, **bound.kwargs)

    def on(self, rank: Rank, placed: Placed, shards: Sequence[Tensor]) -> Sequence[Tensor]:
        site, may_meet = _site(placed, rank.position), rank.team.streams is not None
        rank.may_meet = may_meet
        try:
            with self.callers_modes():
                if site.idle:
                    return self._idle(rank, site, shards)
                if may_meet:
                    return self._with_meetings(rank, site, shards)
                return self._alone(site, shards)
        finally:
            rank.may_meet, rank.on_result, rank.is_stand_in = True, None, False

    def _alone(self, site: Site, shards: Sequence[Tensor]) -> Sequence[Tensor]:
        """A function that has never drawn random numbers has no stream of its own, and must start again if it does."""
        sources = generators(shards[0].device)
        states, self._may_have_drawn = [generator.get_state() for generator in sources], False
        results = self._checked(site, self.results_at(site, shards))
        first = 0 if self._may_have_drawn else 1  # a thread that loads data may draw from the CPU's generator too
        if not same_states(states[first:], [generator.get_state() for generator in sources[first:]]):
            for generator, state in zip(sources, states, strict=True):
                generator.set_state(state)
            raise UnexpectedMeeting
        return results

    def _with_meetings(self, rank: Rank, site: Site, shards: Sequence[Tensor]) -> Sequence[Tensor]:
        """A sum that the function has finished itself counts on one rank of those over which it is left pending."""
        with FinishedSums(shards, site.placement.inputs) as finished:
            rank.on_result = finished.on_result
            results = self._checked(site, self.results_at(site, shards))
        coords, terms = rank.team.mesh.coords(rank.position), []
        for result, layout in zip(results, site.placement.outputs, strict=True):
            axes = finished.axes(result).intersection(layout.pending if layout.reduction == "sum" else ())
            rank.depends_on(sorted(axes))
            is_repeat = any(coords[axis] for axis in axes)
            terms.append(torch.full_like(result, identity("sum", result.dtype)) if is_repeat else result)
        return terms

    def _idle(self, rank: Rank, site: Site, shards: Sequence[Tensor]) -> list[Tensor]:
        """A rank with nothing to do runs the function only to learn its results' dtypes and whole sizes."""
        try:
            models = self.results_at(site, shards)
        except Exception:
            if rank.has_met:
                raise
            models = self._in_place_of_empty(rank, site, shards)
        made = []
        for model, layout in zip(models, site.placement.outputs, strict=True):
            rows = zip(layout.cuts, layout.local_shape(site.position), model.shape, strict=True)
            shape = [own if any(factor.axes for factor in cut) else size for cut, own, size in rows]
            fill = identity(layout.reduction, model.dtype)
            made.append(torch.full(shape, fill, dtype=model.dtype, device=model.device))
        return made

    def _in_place_of_empty(self, rank: Rank, site: Site, shards: Sequence[Tensor]) -> Sequence[Tensor]:
        """The function fails on empty shards. It gets fake ones; or if others will wait for it, ones made up."""
        first, may_meet, rank.may_meet = Site(site.call, site.placement, 0), rank.may_meet, False
        try:
            with _torch.faking():
                pairs = zip(site.placement.inputs, shards, strict=True)
                fakes = [torch.empty(x.local_shape(0), dtype=s.dtype, device=s.device) for x, s in pairs]
                return self._checked(first, self.results_at(first, fakes))
        except UnexpectedMeeting:
            if not may_meet:
                raise
        rank.may_meet = rank.is_stand_in = True
        pairs = zip(site.placement.inputs, shards, strict=True)
        shapes = [[n or min(whole, 1) for n, whole in zip(s.shape, x.shape, strict=True)] for x, s in pairs]
        return self.results_at(site, [shard.new_zeros(shape) for shard, shape in zip(shards, shapes, strict=True)])

    def results_at(self, site: Site, shards: Sequence[Tensor]) -> Sequence[Tensor]:
        placement = site.placement
        sizes = {index: size for index, size in placement.binding.sizes.items() if index in placement.binding.read}
        where = Where(sizes, {index: site.holding(index) for index in placement.cuts})
        known = {write.operand: write for write in self.writes}
        copied = known.keys() if self.trial is None else range(len(shards))
        given = [shard.clone() if i in copied else shard for i, shard in enumerate(shards)]
        results, seen = self._watched(where, given, copied)
        if self.trial is not None:
            self.trial += seen
            rest = set(copied) - {write.operand for write in seen}
            self.trial += [
                Write(i, dispatched=False) for i in rest if changed(innermost(given[i]), innermost(shards[i]))
            ]
            return results
        tracked = {write.operand for write in seen if write.tracked}
        for i, write in known.items():
            if (i in tracked and not write.tracked) or (
                write.result is not None and results[write.result] is not given[i]
            ):
                raise ShardingError(
                    f"{self.name} writes to {self.names[i]} in another way than in its first call: autograd now "
                    "records the write, or it no longer returns that tensor. Choose between the two by an argument."
                )
        return (*results, *(given[i] for i in known))

    def one_device_writes(self, rule: Rule, tensors: Sequence[Tensor], needs: Sequence[bool]) -> list[Write] | None:
        """The writes that it makes to whole tensors, found without data. None if it cannot run so."""
        with contextlib.suppress(Exception), _torch.faking(), unhooked(), on_one_device(), self.callers_modes():
            torch.set_grad_enabled(any(needs))
            fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in tensors]
            for fake in itertools.compress(fakes, needs):  # autograd allows no write to a leaf
                fake.requires_grad_() if 0 in fake.stride() else fake.copy_(torch.empty_like(fake).requires_grad_())
            return self._watched(Where(sizes_of(rule, tensors), {}), fakes, range(len(fakes)))[1]
        return None

    def _watched(
        self, where: Where, tensors: Sequence[Tensor], writable: Collection[int]
    ) -> tuple[Sequence[Tensor], list[Write]]:
        written, histories = set(), [tensor.grad_fn for tensor in tensors]

        def notify(i: int) -> None:
            if i not in writable:
                raise ShardingError(
                    f"{self.name} is about to write to {self.names[i]}, which its first call left alone. "
                    f'Nothing has changed yet: give it mutates="{self.names[i]}".'
                )
            written.add(i)

        with BeforeWrites(list(map(innermost, tensors)), notify) as mode:
            result = self.call(where, tensors)
        self._may_have_drawn = mode.saw_random_op
        results = result if isinstance(result, list | tuple) else (result,)
        places = {id(out): place for place, out in enumerate(results)}
        writes = [Write(i, tensors[i].grad_fn is not histories[i], places.get(id(tensors[i]))) for i in sorted(written)]
        return results, writes

    def _checked(self, site: Site, outputs: Sequence[Any]) -> Sequence[Tensor]:
        binding = site.placement.binding
        if len(outputs) != len(binding.outputs) or not all(isinstance(out, Tensor) for out in outputs):
            got = ", ".join(type(out).__name__ for out in outputs)
            raise ShardingError(f"{self.name} returned ({got}), but its signature has {len(binding.outputs)} results")
        if any(isinstance(innermost(out), ShardedTensor) for out in outputs):
            raise ShardingError(f"{self.name} used a sharded tensor that it was not given: make that an operand")
        for i, (out, dims) in enumerate(zip(outputs, binding.outputs, strict=True)):
            sizes = [math.prod(map(site.length, d)) if d and binding.sizes.keys() >= set(d) else None for d in dims]
            if len(sizes) != out.ndim or any(n not in (None, m) for n, m in zip(sizes, out.shape, strict=True)):
                raise ShardingError(
                    f"result {i} of {self.name} has local shape {tuple(out.shape)}, where its signature gives "
                    f"{tuple(sizes)}.\n  Give a dimension whose size changes an index of its own, or write _."
                )
        return outputs


class _Placeholder:
    """Where a tensor goes in `UserCall`."""


_TENSOR = _Placeholder()


@functools.lru_cache(maxsize=4096)
def _site(where: Placed, position: int) -> Site:
    assert where.strategy is not None and where.strategy.placement is not None
    return Site(_shapes_only(None, where.inputs), where.strategy.placement, position)


@functools.lru_cache(maxsize=4096)
def _placed(op: LocalOp, operands: tuple[Any, ...], hints: Hints) -> Placed:
    described = tuple(Operand(layout, stride, device, traits=traits) for layout, stride, device, traits in operands)
    call = Call(op.primitive, described, {}, hints.phase, infers=False)
    binding = op.bound(call)
    if hints.cuts is None:
        strategy = choose(binding, call, hints.wants)
    else:
        placement = next(place(binding, call, {index: cut for index, cut in hints.cuts if index in binding.free}))
        strategy = placed(call, placement, set(), placement.outputs)
    chosen = strategy.placement
    assert chosen is not None
    strategy = attrs.evolve(strategy, results=chosen.outputs)
    return Placed(chosen.inputs, frozenset(chosen.axes), tuple(chosen.cuts.items()), strategy=strategy)


class LocalOp:
    """The op for one rule."""

    def __init__(self, name: str, rule: Rule) -> None:
        self.name, self.rule = name, rule
        definition = Definition(rule=self._rule, decision=per_shard.Decision, value_blind=True)
        self.primitive = Primitive(name, definition, self._infer)
        self.meets = False  # whether it was seen to communicate or to draw
        self._writers: dict[Any, LocalOp] = {}
        self._writes: dict[Any, list[Write]] = {}  # by the kind of call

    def call(self, work: UserCall, tensors: Sequence[Tensor], mutates: Collection[str], differentiate: bool) -> Any:
        """The function's results. Its writes reach `tensors`."""
        needs = [differentiate and torch.is_grad_enabled() and _torch.requires_grad_at_any_level(t) for t in tensors]
        meta = leaves_of(list(map(innermost, tensors)), ShardedTensor)[0]._local.meta
        kinds = [(tensor.dtype, tensor.is_contiguous()) for tensor in tensors]
        key = (meta.layout.mesh, work.autocast, *needs, *kinds, *map(_kind, leaves(work.values)))
        if observers.tracing() or not meta.positions:
            writes = work.one_device_writes(self.rule, tensors, needs)
            if writes is None:
                writes = self._writes.get((checks.transport(meta.layout.mesh), key), [])
        else:
            if (meta.transport, key) not in self._writes:
                results, self._writes[meta.transport, key] = self._trial(work, tensors, needs, differentiate, meta)
                if results is not None and not self._writes[meta.transport, key]:
                    return results
            writes = self._writes[meta.transport, key]
        declared = {i for i, name in enumerate(work.names) if name in mutates} if mutates else set()
        work.writes = [*writes, *map(Write, sorted(declared - {write.operand for write in writes}))]
        if work.writes:
            return self._with_writes(work, tensors, differentiate)
        return (per_shard.apply if differentiate else per_shard.run)(work, tensors)

    def _trial(
        self, work: UserCall, tensors: Sequence[Tensor], needs: Sequence[bool], differentiate: bool, meta: TensorMeta
    ) -> tuple[Sequence[Tensor] | None, list[Write]]:
        """Run on copies. Gives the results, if they can be used, and the writes that any rank made."""
        work.trial, results, run = [], None, per_shard.apply if differentiate else per_shard.run
        if _torch.saving_is_hooked():  # a checkpoint's second run must do just what its first did
            with unhooked(), _torch.without_modes(), torch.random.fork_rng([]):
                run(work, tensors)
        else:
            results = run(work, tensors)
        seen, work.trial = merged(work.trial), None
        what = f"the first call of {self.name}"
        writes = merged(meta.transport.reduce(meta.layout.mesh, what, seen, lambda a, b: merged([*a, *b])))
        # A shard may be contiguous where the whole tensor is not, and then `contiguous()` does not copy it.
        doubtful = {w.operand for w in writes if w.dispatched and not tensors[w.operand].is_contiguous()}
        if doubtful and (whole := work.one_device_writes(self.rule, tensors, needs)) is not None:
            temporary = doubtful - {write.operand for write in whole}
            writes = [write._replace(visible=write.operand not in temporary) for write in writes]
        return results, writes

    def _with_writes(self, work: UserCall, tensors: Sequence[Tensor], differentiate: bool) -> list[Tensor]:
        written, visible = [write.operand for write in work.writes], [write for write in work.writes if write.visible]
        for write, (other, tensor) in itertools.product(visible, enumerate(tensors)):
            if other != write.operand and may_overlap(tensors[write.operand], tensor):
                name, beside = work.names[write.operand], work.names[other]
                raise ShardingError(f"{self.name} writes to {name}, which shares memory with {beside}: clone one")
        work.op = self._writer(self.bound(_shapes_only(self, tensors)), written)
        if differentiate and any(map(is_transformed, tensors)):  # backward needs the values from before the write
            results = per_shard.apply(work, [t.clone() if i in written else t for i, t in enumerate(tensors)])
        else:
            results = per_shard.run(work, tensors)
        returned, values = list(results[: -len(written)]), dict(zip(written, results[-len(written) :], strict=True))
        for write in visible:
            with torch.set_grad_enabled(write.tracked):
                tensors[write.operand].copy_(values[write.operand])
            if write.result is not None:
                returned[write.result] = tensors[write.operand]
        return returned

    def _writer(self, binding: Binding, written: Sequence[int]) -> LocalOp:
        """The op that also returns these operands."""
        key = (binding.inputs, binding.outputs, binding.free, tuple(written))
        if key not in self._writers:
            terms = tuple(binding.inputs[i] for i in written)
            signature = Signature(binding.inputs, binding.outputs + terms, self.rule.signature.sizes)
            rule = attrs.evolve(self.rule, signature=signature, whole=signature.indices - splittable(binding, written))
            self._writers[key] = LocalOp(self.name, rule)
        return self._writers[key]

    def bound(self, call: Call) -> Binding:
        try:
            return bind(self.rule, call, strict=True)
        except ShardingError as error:
            raise ShardingError(f"{self.name}: {error}") from None

    def _rule(self, call: Call) -> Rule:
        """For those who search for layouts. A tape is one more result, and always whole."""
        signature = self.rule.signature
        if call.args[0].needs is None:
            return self.rule
        return attrs.evolve(self.rule, signature=attrs.evolve(signature, outputs=(*signature.outputs, None)))

    def _infer(self, call: Call) -> Any:
        """What the function returns on one device, from a run on fake tensors."""
        job, whole = call.args[0], _shapes_only(self.primitive, call.operands)
        site = Site(whole, next(place(self.bound(whole), whole, {})), 0)
        with contextlib.suppress(Exception), _torch.faking(), on_one_device(), job.work.callers_modes():
            fakes = [torch.empty(o.shape, dtype=o.dtype, device=o.device) for o in call.operands]
            tapes = [] if job.needs is None else [fakes[0].new_empty(0, dtype=torch.uint8)]
            found = map(Result.of, (*job.work.results_at(site, fakes), *tapes))
            return tuple(Result(r.shape, dense_stride(r.shape), r.dtype, r.device) for r in found)
        return NotImplemented


def _kind(value: Any) -> Any:
    """What may decide whether a function writes, of an argument that is not a tensor. A number changes too often."""
    if isinstance(value, str | enum.Enum):
        return value
    return bool(value) if isinstance(value, int | float) else type(value)


def _shapes_only(op: Any, tensors: Sequence[Any]) -> Call:
    layouts = [Layout.whole(t.shape, _ONE_RANK, t.dtype) for t in tensors]
    operands = tuple(Operand(layout, dense_stride(layout.shape), CPU) for layout in layouts)
    return Call(op, operands, {}, infers=False)


def sizes_of(rule: Rule, tensors: Sequence[Tensor]) -> dict[str, int]:
    return bind(rule, _shapes_only(None, tensors), strict=True).sizes


_ONE_RANK = Mesh(1)
_ONLY_RANK = Rank(Team("a call on plain tensors", _ONE_RANK, NO_DATA, CPU), 0, lambda axis: ())
