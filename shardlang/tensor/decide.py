"""How to run a call. It is decided once for each op, operands' metas and other arguments, in this order:

1. by the op's own `decision` or `strategy`, if it has one;
2. by its rule: `rules.choice` picks a strategy, and the op, its kernel or its decomposition runs under that,
   unless the rule has a shortcut;
3. if it writes to an operand, by its functional twin and a copy;
4. by PyTorch's decomposition, if all of its parts have rules;
5. whole on every rank, with a `FallbackWarning`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.cuts import axes_of
from shardlang.core.errors import ShardingError
from shardlang.plans.planner import plan
from shardlang.plans.steps import Plan
from shardlang.rules.binding import Binding, bind
from shardlang.rules.call import Call, Operand, Result, leaves, leaves_of, substitute
from shardlang.rules.choice import Want, choose
from shardlang.rules.schemas import functional_twin, is_view, out_names, written_leaves, written_names
from shardlang.rules.signature import Rule
from shardlang.rules.strategy import Strategy, gathering
from shardlang.rules.table import TABLE
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import observers
from shardlang.tensor.abstract import abstract_tensor, without_data
from shardlang.tensor.actions import move
from shardlang.tensor.direct import direct
from shardlang.tensor.execution import Decision, ExpandedRun, LocalRun, like_results
from shardlang.tensor.gathers import drop_activation, note_cast
from shardlang.tensor.gradient_layouts import METAS, note, value_meta
from shardlang.tensor.local_shards import LocalShards, TensorMeta, dense_meta, plain_meta
from shardlang.tensor.replicas import always_varies
from shardlang.tensor.sharded import ShardedTensor, local_of, rebind, wrap
from shardlang.tensor.slices import across_slices
from shardlang.tensor.write_through import current

_CAST = torch.ops.aten._to_copy.default


def decide(op: Any, args: tuple, kwargs: dict, operands: Sequence[Any], wants: Sequence[Want]) -> Decision:
    if across := across_slices(op, args, kwargs, operands):
        return across
    call = describe(op, args, kwargs, operands)
    plain = tuple(i for i, operand in enumerate(operands) if not isinstance(operand, LocalShards))
    if not _depends_on_phase(call):
        return _decide(call, plain, wants)
    # Such as a product with a split weight, which moves the other operand only where no backward pass follows.
    decision_in = functools.cache(lambda phase: _decide(attrs.evolve(call, phase=phase), plain, wants))
    return lambda *given: decision_in(observers.phase())(*given)


def _depends_on_phase(call: Call) -> bool:
    if len(call.operands) == 1:
        return bool(call.operands[0].layout.pending) and not is_view(call.op)
    weights = [operand for operand in call.operands if operand.traits.role]
    return len(weights) < len(call.operands) and any(weight.layout.split_axes for weight in weights)


def _decide(call: Call, plain: tuple[int, ...], wants: Sequence[Want]) -> Decision:
    op, definition, twin = call.op, TABLE.lookup(call.op), functional_twin(call.op)
    if getattr(op, "namespace", None) == "c10d":  # they write to their operands, and later, without saying so
        raise ShardingError(
            f"torch.distributed's {op} got a sharded tensor, whose value is that of all ranks already.\n"
            "  Use unshard(x) in the place of a gather or a reduce, or pass x.local to send this rank's shard."
        )
    if definition.decision is not None:
        return definition.decision(call, plain, wants)
    if definition.strategy is not None:
        return _counting_writes(op, LocalRun(call, definition.strategy(call), plain))
    if definition.rule is None and _torch.is_composite(op):
        return _calling(_torch.composite(op))
    if twin is not None and (out_names(op) or torch.Tag.nondeterministic_seeded in op.tags):
        return _by_twin(op, twin)
    if definition.rule is None:
        call = _inferred_if_possible(call)
    rule, in_place = _rule_of(call), twin is not None
    if rule is not None and not (in_place and (rule.kernel or rule.via or rule.shortcut or always_varies(call))):
        binding = bind(rule, call)
        strategy = choose(binding, call, wants, in_place)
        decision = _by_rule(call, rule, strategy, plain)
        if rule.shortcut and (shortcut := rule.shortcut(call, strategy, wants)):
            decision = _by_shortcut(call, strategy, shortcut, decision)
        decision = _with_notes(call, strategy, decision)
        if wants or not (binding.makes_dimensions and isinstance(op, _torch.OpOverload)):
            return decision
        return _like_its_value(call, decision, lambda meta: _decide(call, plain, (meta,)))
    if twin is not None:
        return _by_twin(op, twin)
    costly = not all(operand.layout.replicated for operand in call.operands)
    if costly and (parts := _decomposition(call)):
        return lambda args, kwargs, operands, scalars: like_results(call, parts(*args, **kwargs), operands)
    return direct(LocalRun(call, gathering(call), plain, fallback=costly, learn=not is_view(op)))


def describe(op: Any, args: tuple, kwargs: dict, operands: Sequence[Any]) -> Call:
    """The call, with a `TensorMeta` for each tensor. `operands` has a `LocalShards` or a plain tensor for each."""
    first, *others = [operand.meta for operand in operands if isinstance(operand, LocalShards)]
    for meta in others:
        if (meta.layout.mesh, meta.transport) != (first.layout.mesh, first.transport):
            raise ShardingError(
                f"{op} got tensors on two meshes, {first.layout.mesh!r} and {meta.layout.mesh!r}"
                f"{', of which only one is real' * (meta.transport is not first.transport)}.\n"
                "  Move one of them first, with shard(x, spec, mesh)."
            )
    metas = (o.meta if isinstance(o, LocalShards) else plain_meta(o, first) for o in operands)
    return Call(op, *substitute((tuple(args), kwargs), torch.Tensor, lambda _: next(metas)))


def binding_of(call: Call) -> Binding | None:
    """The call's own rule, bound to its shapes; None if it runs in some other way."""
    rule = _rule_of(call)
    return None if rule is None or call.returned is NotImplemented else bind(rule, call)


def _rule_of(call: Call) -> Rule | None:
    """An aten op's rule may read its results' shapes, so it has none if only the data can tell those."""
    build = TABLE.lookup(call.op).rule
    if build is None or (call.returned is NotImplemented and isinstance(call.op, _torch.OpOverload)):
        return None
    return build(call)


def _by_rule(call: Call, rule: Rule, strategy: Strategy, plain: tuple[int, ...]) -> Decision:
    assert strategy.placement is not None
    if rule.windowed and strategy.placement.split & rule.stretched:
        windowed = ExpandedRun(call, strategy, plain, rule.windowed(call, strategy))
        return _then_moved(windowed, *strategy.after) if strategy.after else windowed
    if rule.via and strategy.placement.split & strategy.placement.binding.rule.across:
        return ExpandedRun(call, strategy, plain, rule.via)
    run = LocalRun(call, strategy, plain, learn=call.returned is NotImplemented)
    if strategy.after:
        return _then_moved(run, *strategy.after)
    instead = rule.instead
    if instead is None or run.written or not any(plan.communicates for plan in strategy.plans):
        return direct(run)

    def attempt(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        result = instead(*args, **kwargs)
        return (
            run(args, kwargs, operands, scalars) if result is NotImplemented else like_results(call, result, operands)
        )

    return attempt


def _by_shortcut(call: Call, strategy: Strategy, shortcut: Callable[..., Any], usual: Decision) -> Decision:
    """Under `strict`, a strategy that moves nothing stays, even if the shortcut's moves would cost less."""
    is_in_place = not any(route.moves for route in strategy.plans)

    def decision(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        declines = is_in_place and any(observer.forbids_moves for observer in observers.active())
        result = NotImplemented if declines else shortcut(*leaves_of((args, kwargs), torch.Tensor))
        if result is NotImplemented:
            return usual(args, kwargs, operands, scalars)
        return like_results(call, result, operands)

    return decision


def _then_moved(run: Decision, plan: Plan) -> Decision:
    def decision(*given: Any) -> Any:
        local = run(*given)._local
        drop_activation(local.meta)
        return wrap(move(local, plan))

    return decision


def _with_notes(call: Call, strategy: Strategy, decision: Decision) -> Decision:
    """Also note what later ops need to know: the source of a cast, or the meta of a tensor that is reduced or cut."""
    first = call.operands[0]
    if not first.layout.split_axes or not isinstance(call.op, _torch.OpOverload) or not strategy.results:
        return decision

    def casting(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        result = decision(args, kwargs, operands, scalars)
        # A weight's cast holds on to the weight, which is free only if autograd does too.
        if not first.traits.role or observers.evaluator() or (args[0].requires_grad and torch.is_grad_enabled()):
            note_cast(result._local, operands[0])
        return result

    def reducing(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        if torch.is_grad_enabled() or observers.differentiations():
            note(leaves_of((args, kwargs), torch.Tensor)[0], METAS, first)
        return decision(args, kwargs, operands, scalars)

    if call.op is _CAST:
        return casting if not first.layout.pending and first.device == call.results[0].device else decision
    shrinks = math.prod(strategy.results[0].shape) < math.prod(first.shape) and not is_view(call.op)
    looks_up = strategy.placement is not None and strategy.placement.binding.rule.lookup
    is_noted = looks_up or (shrinks and not TABLE.lookup(call.op).is_product) or _cuts_across_factors(call, strategy)
    return reducing if is_noted else decision


def _cuts_across_factors(call: Call, strategy: Strategy) -> bool:
    """Whether a view takes a part of a dimension with factors, which the gradients of the parts could not restore."""
    source, part = call.operands[0].layout, strategy.results[0]
    if not is_view(call.op) or source.ndim != part.ndim or math.prod(part.shape) >= math.prod(source.shape):
        return False
    pairs = zip(source.cuts, part.cuts, strict=True)
    return any(len(cut) > 1 and cut != own and (len(own) > 1 or not axes_of(own)) for cut, own in pairs)


def _like_its_value(call: Call, usual: Decision, toward: Callable[[TensorMeta], Decision]) -> Decision:
    """If the op makes a gradient, split that as its value was."""
    toward = functools.cache(toward)

    def decision(*given: Any) -> Any:
        meta = value_meta(call)
        return (usual if meta is None else toward(meta))(*given)

    return decision


def _counting_writes(op: Any, decision: Decision) -> Decision:
    """PyTorch leaves it to the kernel to raise the versions of a list of tensors, and a shard's kernel cannot."""

    def counting(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        result = decision(args, kwargs, operands, scalars)
        torch.autograd.graph.increment_version([t for t in written_leaves(op, args, kwargs) if t is not None])
        return result

    return counting if written_names(op) else decision


def _calling(fn: Callable[..., Any]) -> Decision:
    return lambda args, kwargs, operands, scalars: fn(*args, **kwargs)


def _by_twin(op: Any, twin: Any) -> Decision:
    """Compute the result, then write it to the target."""
    names, resizes = out_names(op), bool(out_names(op))

    def run(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(name) for name in names] or [args[0]]
        if resizes and kwargs.get("dtype") is None and any(a.name == "dtype" for a in _torch.schema(twin).arguments):
            kwargs["dtype"] = targets[0].dtype  # an `out=` reduction works in the dtype of `out`
        for target, value in zip(leaves(targets), leaves(twin(*args, **kwargs)), strict=True):
            _assign(target, value, resizes)
        return None if not _torch.schema(op).returns else targets[0] if len(targets) == 1 else tuple(targets)

    return _calling(run)


def _inferred_if_possible(call: Call) -> Call:
    """Shape inference for rare ops has gaps. Where it fails, the op itself will say what is wrong."""
    try:
        call.returned  # noqa: B018
    except Exception:
        if isinstance(call.operands[0], TensorMeta) and call.operands[0].transport is NO_DATA:
            raise
        return attrs.evolve(call, infers=False)
    return call


@attrs.frozen
class _Trial(observers.Observer):
    """Stops the trial of `op`'s decomposition at the first part that has no rule."""

    op: Any

    def fell_back(self, op: Any) -> None:
        raise NotImplementedError


def _decomposition(call: Call) -> Callable[..., Any] | None:
    """PyTorch's decomposition of the op, if a run without data shows that all its parts have rules."""
    parts = _torch.decomposition(call.op)
    if parts is None or is_view(call.op) or written_names(call.op) or call.returned is NotImplemented:
        return None
    trials = [observer for observer in observers.active() if isinstance(observer, _Trial)]
    if torch.Tag.nondeterministic_seeded in call.op.tags or _Trial(call.op) in trials:
        return None

    try:
        with without_data(*trials, _Trial(call.op)):
            args, kwargs = substitute((call.args, call.kwargs), Operand, lambda meta: abstract_tensor(meta.on(NO_DATA)))
            found = list(leaves(parts(*args, **kwargs)))
    except Exception:
        return None
    pairs = itertools.zip_longest(leaves(call.returned), found)
    fits = all(getattr(got, "shape", None) == wanted.shape for wanted, got in pairs if isinstance(wanted, Result))
    return parts if fits else None


def _assign(target: torch.Tensor, value: torch.Tensor, resizes: bool) -> None:
    """Give `target` the result of an op. An `out=` tensor of another shape is resized."""
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(f"result type {value.dtype} can't be cast to the desired output type {target.dtype}")
    if target.shape != value.shape:
        if not resizes:
            raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the result's {list(value.shape)}")
        if not isinstance(target, ShardedTensor):
            target.resize_(value.shape)
        else:
            source = current(local_of(value, target._local.meta))
            own, layout = source.meta, source.meta.layout.reduced()
            fresh = wrap(move(source, plan(own.layout, layout), dense_meta(layout, own.device, own.transport)))
            rebind(target, (fresh if fresh.dtype == target.dtype else _CAST(fresh, dtype=target.dtype))._local)
            return
    target.copy_(value)
