"""A Python function of shards as an op, and its gradient as another such op.

The gradient's signature is the function's, read backwards: operands and results' gradients in,
operands' gradients out. An operand that lacks a split index therefore gets a pending sum.
"""

from __future__ import annotations

import contextlib
import enum
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.core.stripes import Holding
from shardlang.rules.binding import Binding, bind
from shardlang.rules.call import Call, Operand, Result, dense_stride, leaves, leaves_of, substitute
from shardlang.rules.signature import Rule, Signature
from shardlang.rules.strategy import Site, place
from shardlang.rules.table import Definition
from shardlang.runtime.devices import generators
from shardlang.runtime.transport import NO_DATA, identity
from shardlang.spmd.writes import BeforeWrites, Write, changed, may_overlap, merged, splittable
from shardlang.tensor import observers
from shardlang.tensor.actions import Opaque
from shardlang.tensor.dispatch import Primitive, guard_plain
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta, in_order
from shardlang.tensor.sharded import ShardedTensor, is_differentiated, wrap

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


class UserCall(Opaque):
    """A call of the user's function, less its tensors. After its results come the operands in `writes`.

    In a `trial` it runs on copies of all its operands, and adds to that list the writes that it makes.
    """

    def __init__(
        self, name: str, fn: Callable[..., Any], bound: inspect.BoundArguments, takes_site: bool, device: str
    ) -> None:
        self.name, self.fn, self.signature, self.takes_site = name, fn, bound.signature, takes_site
        self.values = substitute(dict(bound.arguments), Tensor, lambda _: _TENSOR)
        casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        self.autocast = (device, torch.get_autocast_dtype(device)) if casting else None
        self.writes: Sequence[Write] = ()
        self.trial: list[Write] | None = None

    @property
    def names(self) -> list[str]:
        """The parameter that each operand is, or is in."""
        return [name for name, value in self.values.items() for _ in leaves_of(value, _Placeholder)]

    def call(self, where: Where, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        values = substitute(self.values, _Placeholder, lambda _: next(given))
        bound = inspect.BoundArguments(self.signature, {**values, **({"site": where} if self.takes_site else {})})
        with torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext():
            return self.fn(*bound.args, **bound.kwargs)

    def on(self, site: Site, shards: Sequence[Tensor]) -> Sequence[Tensor]:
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
            self.trial += [Write(i, dispatched=False) for i in rest if changed(given[i], shards[i])]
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
        with contextlib.suppress(Exception), _torch.faking(), _unhooked(), torch.set_grad_enabled(any(needs)):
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

        with BeforeWrites(tensors, notify):
            result = self.call(where, tensors)
        results = result if isinstance(result, list | tuple) else (result,)
        places = {id(out): place for place, out in enumerate(results)}
        writes = [Write(i, tensors[i].grad_fn is not histories[i], places.get(id(tensors[i]))) for i in sorted(written)]
        return results, writes


def _unhooked() -> contextlib.AbstractContextManager:
    """A block whose saved tensors a checkpoint around it does not count."""
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    return hooks if _torch.saving_is_hooked() else contextlib.nullcontext()


class _Placeholder:
    """Where a tensor goes in `UserCall`."""


_TENSOR = _Placeholder()


@attrs.define(eq=False)
class TapedCall(Opaque):
    """A call that keeps each rank's autograd graph, so that backward need not run it again."""

    inner: Any
    needs: Sequence[bool]
    tapes: dict[int, tuple[Site, list[Tensor], Sequence[Tensor]]] = attrs.Factory(dict)

    def on(self, site: Site, shards: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = [shard.detach().requires_grad_(need) for shard, need in zip(shards, self.needs, strict=True)]
        self.tapes[site.position] = site, inputs, ()
        with torch.enable_grad():
            outputs = self.inner.on(site, inputs)
        self.tapes[site.position] = site, inputs, outputs
        return outputs


@attrs.define(eq=False)
class GradientCall(Opaque):
    """The gradient of a call. After its operands come, for each result, a gradient and, for a max or a
    min, that result's final value. With `ties`, it gives which ranks attain that value."""

    inner: Any
    needs: Sequence[bool]
    results: int
    tapes: dict[int, tuple[Site, list[Tensor], Sequence[Tensor]]]
    ties: bool = False

    def on(self, site: Site, shards: Sequence[Tensor]) -> Sequence[Tensor]:
        count = len(self.needs)
        given, cotangents, best = shards[:count], shards[count:][: self.results], shards[count + self.results :]
        wanted = [shard for shard, need in zip(given, self.needs, strict=True) if need]
        if site.idle:
            return [torch.zeros_like(shard) for shard in (cotangents if self.ties else wanted)]
        nested = any(shard.requires_grad for shard in shards) and torch.is_grad_enabled()
        tape = self.tapes.get(site.position)
        with _torch.with_autograd():
            if tape and tape[0].placement.cuts == site.placement.cuts:
                _, inputs, outputs = tape
            else:
                pairs = zip(given, self.needs, strict=True)
                inputs = [s if nested and s.requires_grad else s.detach().requires_grad_(need) for s, need in pairs]
                outputs = self.inner.on(site, inputs)
            if best:
                hits = [(out == top).to(g.dtype) for out, top, g in zip(outputs, best, cotangents, strict=True)]
                if self.ties:
                    return hits
                cotangents = [g * hit for g, hit in zip(cotangents, hits, strict=True)]
            live = [(out, g) for out, g in zip(outputs, cotangents, strict=True) if out.requires_grad]
            if not live:
                return [torch.zeros_like(shard) for shard in wanted]
            leaves = [x for x, need in zip(inputs, self.needs, strict=True) if need]
            return torch.autograd.grad(
                [out for out, _ in live], leaves, [g for _, g in live], True, nested, materialize_grads=True
            )


class LocalOp:
    """The op for one rule. Its first argument is an `Opaque` whose `on(site, shards)` does the work."""

    def __init__(self, name: str, rule: Rule) -> None:
        self.name, self.rule = name, rule
        self.primitive = Primitive(name, Definition(rule=self._rule, value_blind=True), self._infer)
        self._gradients: dict[Any, LocalOp] = {}
        self._writers: dict[Any, LocalOp] = {}
        self._writes: dict[Any, list[Write]] = {}  # by the kind of call
        self._vetted = False

    def call(self, work: UserCall, tensors: Sequence[Tensor], mutates: Collection[str], differentiate: bool) -> Any:
        """The function's results. Its writes reach `tensors`."""
        needs = [differentiate and torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
        if _has_no_data(tensors):
            writes = work.one_device_writes(self.rule, tensors, needs) or []
        else:
            meta = leaves_of(tensors, ShardedTensor)[0]._local.meta
            kinds = [(tensor.dtype, tensor.is_contiguous()) for tensor in tensors]
            key = (meta.layout.mesh, meta.transport, work.autocast, *needs, *kinds, *map(_kind, leaves(work.values)))
            if key not in self._writes:
                results, self._writes[key] = self._trial(work, tensors, needs, meta)
                if results is not None and not self._writes[key]:
                    return results
            writes = self._writes[key]
        declared = {i for i, name in enumerate(work.names) if name in mutates} if mutates else set()
        work.writes = [*writes, *map(Write, sorted(declared - {write.operand for write in writes}))]
        if work.writes:
            return self._with_writes(work, tensors, any(needs))
        return self.apply(work, *tensors) if differentiate else self.run(work, tensors)

    def _trial(
        self, work: UserCall, tensors: Sequence[Tensor], needs: Sequence[bool], meta: TensorMeta
    ) -> tuple[Sequence[Tensor] | None, list[Write]]:
        """Run on copies. Gives the results, if they can be used, and the writes that any rank made."""
        work.trial, results = [], None
        if _torch.saving_is_hooked():  # a checkpoint's second run must do just what its first did
            with _unhooked(), _torch.without_modes(), torch.no_grad():
                self.run(TapedCall(work, needs), tensors)
        else:
            results = self.apply(work, *tensors) if any(needs) else self.run(work, tensors)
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
        op = self._writer(self._bound(_shapes_only(self, tensors)), written)
        if differentiate:  # backward needs the values from before the write
            results = op.apply(work, *(t.clone() if i in written else t for i, t in enumerate(tensors)))
        else:
            results = op.run(work, tensors)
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

    def apply(self, work: Any, *tensors: Tensor) -> Sequence[Tensor]:
        if any(map(is_differentiated, tensors)):
            guard_plain(tensors)
            return _Apply.apply(self, work, *tensors)
        return self.run(work, tensors)

    def run(self, work: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        # Without data, the results' shapes are inferred once per decision, so the arguments must be in its key.
        known = [repr(getattr(work, "values", None))] if _has_no_data(tensors) else []
        return self.primitive(work, *tensors, *known)

    def gradient(self, binding: Binding, needs: Sequence[bool], ties: bool) -> LocalOp:
        key = (binding.inputs, binding.outputs, binding.free, tuple(needs), ties)
        if key not in self._gradients:
            inputs = binding.inputs + binding.outputs * (1 if self.rule.reduction == "sum" else 2)
            outputs = binding.outputs if ties else tuple(itertools.compress(binding.inputs, needs))
            signature = Signature(inputs, outputs, self.rule.signature.sizes)
            rule = Rule(signature, signature.indices - set(binding.free), contiguous=self.rule.contiguous)
            self._gradients[key] = LocalOp(f"{self.name}_backward", rule)
        return self._gradients[key]

    def _bound(self, call: Call) -> Binding:
        try:
            return bind(self.rule, call, strict=True)
        except ShardingError as error:
            raise ShardingError(f"{self.name}: {error}") from None

    def _rule(self, call: Call) -> Rule:
        self._bound(call)
        return attrs.evolve(self.rule, kernel=self._kernel, always_kernel=True)

    def _infer(self, call: Call) -> Any:
        """With data, the results are read off the shards. Without, the function runs on fake tensors."""
        if any(meta.positions for meta in call.operands):  # type: ignore[attr-defined]
            return NotImplemented
        unknown = attrs.evolve(call, infers=False)
        self._rule(unknown)
        site = Site(unknown, next(place(bind(self.rule, unknown), unknown, {})), 0)
        return tuple(Result(r.shape, dense_stride(r.shape), r.dtype, r.device) for r in self._faked(call.args[0], site))

    def _faked(self, work: Any, site: Site) -> list[Result]:
        rows = zip(site.placement.inputs, site.call.operands, strict=True)
        with _torch.faking():
            shards = [torch.empty(layout.local_shape(0), dtype=o.dtype, device=o.device) for layout, o in rows]
            outputs = (work.inner if isinstance(work, TapedCall) else work).on(site, shards)
            return [Result.of(out) for out in self._checked(site, outputs)]

    def _kernel(self, site: Site, work: Any, *arguments: Any) -> Sequence[Tensor]:
        shards = arguments[: len(site.call.operands)]
        if site.idle:
            return self._idle(site, work, shards)
        # A thread that loads data may draw from the CPU's generator, so that one is only watched at first.
        sources = generators(shards[0].device)[1 if self._vetted else 0 :]
        states = [generator.get_state() for generator in sources]
        outputs = self._checked(site, work.on(site, shards))
        if not all(torch.equal(state, generator.get_state()) for state, generator in zip(states, sources, strict=True)):
            raise ShardingError(f"{self.name} draws random numbers, which would depend on the specs: pass them in")
        if not self._vetted:
            self._vet(work, site, outputs)
        # A result may be an operand, or another result: each needs memory of its own.
        taken, own = set(map(_torch.storage_id, shards)), []
        for out in outputs:
            own.append(out.detach().clone() if _torch.storage_id(out) in taken else out.detach())
            taken.add(_torch.storage_id(out))
        return own

    def _idle(self, site: Site, work: Any, shards: Sequence[Tensor]) -> list[Tensor]:
        """A rank with nothing to do runs the function only to learn its results' dtypes and whole sizes."""
        try:
            models = [Result.of(out) for out in work.on(site, shards)]
        except Exception:
            models = self._faked(work, Site(site.call, site.placement, 0))
        made = []
        for model, layout in zip(models, site.placement.outputs, strict=True):
            rows = zip(layout.cuts, layout.local_shape(site.position), model.shape, strict=True)
            shape = [own if any(factor.axes for factor in cut) else size for cut, own, size in rows]
            made.append(
                torch.full(shape, identity(layout.reduction, model.dtype), dtype=model.dtype, device=model.device)
            )
        return made

    def _checked(self, site: Site, outputs: Sequence[Any]) -> Sequence[Tensor]:
        binding = site.placement.binding
        if len(outputs) != len(binding.outputs) or not all(isinstance(out, Tensor) for out in outputs):
            got = ", ".join(type(out).__name__ for out in outputs)
            raise ShardingError(f"{self.name} returned ({got}), but its signature has {len(binding.outputs)} results")
        if any(isinstance(out, ShardedTensor) for out in outputs):
            raise ShardingError(f"{self.name} used a sharded tensor that it was not given: make that an operand")
        for i, (out, dims) in enumerate(zip(outputs, binding.outputs, strict=True)):
            sizes = [math.prod(map(site.length, d)) if d and binding.sizes.keys() >= set(d) else None for d in dims]
            if len(sizes) != out.ndim or any(n not in (None, m) for n, m in zip(sizes, out.shape, strict=True)):
                raise ShardingError(
                    f"result {i} of {self.name} has local shape {tuple(out.shape)}, where its signature gives "
                    f"{tuple(sizes)}.\n  Give a dimension whose size changes an index of its own, or write _."
                )
        return outputs

    def _vet(self, work: Any, site: Site, outputs: Sequence[Tensor]) -> None:
        """Refuse a hidden parameter, whose gradient would be wrong in silence."""
        own = work.tapes[site.position][1] if isinstance(work, TapedCall) else []
        nodes, seen = [out.grad_fn for out in outputs if not isinstance(work, GradientCall)], set()
        while nodes:
            node = nodes.pop()
            if node is not None and node not in seen:
                seen.add(node)
                nodes += [following for following, _ in node.next_functions]
                if hasattr(node, "variable") and not any(node.variable is leaf for leaf in own):
                    raise ShardingError(f"{self.name} reads a tensor that needs a gradient: make that an operand")
        self._vetted = torch.is_grad_enabled() or isinstance(work, TapedCall | GradientCall)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: LocalOp, work: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.op, ctx.work, ctx.needs = op, work, ctx.needs_input_grad[2:]
        # Checkpointing would run the whole forward pass again for each rank's graph, so it gets none.
        taped = None if _has_no_data(tensors) or _torch.saving_is_hooked() else TapedCall(work, ctx.needs)
        results = tuple(op.run(taped or work, tensors))
        ctx.tapes = taped.tapes if taped else {}
        ctx.save_for_backward(*tensors, *(() if op.rule.reduction == "sum" else results))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        op, saved, count = ctx.op, ctx.saved_tensors, len(ctx.needs)
        tensors, best, tapes = saved[:count], saved[count:], {} if torch.is_grad_enabled() else ctx.tapes
        if not _torch.keeps_graph():
            ctx.tapes = {}
        binding = bind(op.rule, _shapes_only(op, tensors))
        if tapes:
            tensors = _as_placed(tapes)

        def run(ties: bool, shares: Sequence[Tensor]) -> Sequence[Tensor]:
            work = GradientCall(ctx.work, ctx.needs, len(shares), tapes, ties)
            return op.gradient(binding, ctx.needs, ties).apply(work, *tensors, *shares, *best)

        if best:  # the ranks that attain a max share its gradient
            cotangents = tuple(torch.empty_like(top).copy_(g) for top, g in zip(best, cotangents, strict=True))
            ties = run(True, cotangents)
            cotangents = tuple(g / n.detach().clamp(min=1) for g, n in zip(cotangents, ties, strict=True))
        found = iter(run(False, cotangents))
        return None, None, *(next(found) if need else None for need in ctx.needs)


def _as_placed(tapes: dict[int, Any]) -> list[Tensor]:
    """The operands as the forward call had them, so that nothing is sent twice."""
    site = next(iter(tapes.values()))[0]
    placed: list[Tensor] = []
    for i, (given, layout) in enumerate(zip(site.call.operands, site.placement.inputs, strict=True)):
        meta = dense_meta(layout, given.device, given.transport, given.stride)
        shards = [in_order(tapes[p][1][i].detach(), s) for p, s in zip(meta.positions, meta.local_strides, strict=True)]
        placed.append(wrap(LocalShards(meta, shards)))
    return placed


def _kind(value: Any) -> Any:
    """What may decide whether a function writes, of an argument that is not a tensor. A number changes too often."""
    if isinstance(value, str | enum.Enum):
        return value
    return bool(value) if isinstance(value, int | float) else type(value)


def _has_no_data(tensors: Sequence[Tensor]) -> bool:
    return observers.tracing() or any(
        isinstance(t, ShardedTensor) and (t._local.meta.transport is NO_DATA or not t._local.shards) for t in tensors
    )


def _shapes_only(op: Any, tensors: Sequence[Tensor]) -> Call:
    operands = tuple(Operand(Layout.whole(t.shape, _ONE_RANK, t.dtype), t.stride(), t.device) for t in tensors)
    return Call(op, operands, {}, infers=False)


def sizes_of(rule: Rule, tensors: Sequence[Tensor]) -> dict[str, int]:
    return bind(rule, _shapes_only(None, tensors), strict=True).sizes


_ONE_RANK = Mesh(1)
