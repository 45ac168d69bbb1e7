"""How to run a call: by its rule, by its functional twin, by its decomposition, or whole."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.plans.steps import Plan
from shardlang.rules.binding import Binding, bind
from shardlang.rules.call import Call, Operand, Result, leaves, leaves_of, substitute
from shardlang.rules.choice import Want, choose
from shardlang.rules.costs import PRODUCTS, neutral_name
from shardlang.rules.determinism import always_varies
from shardlang.rules.lists import is_listwise, listwise
from shardlang.rules.lookup import builder_of, functional_twin, is_view, out_names, written_names
from shardlang.rules.signature import Rule
from shardlang.rules.strategy import Strategy, gathering
from shardlang.runtime.transport import DRY
from shardlang.tensor import watch
from shardlang.tensor.actions import move
from shardlang.tensor.execution import Decision, Expand, Run, like_results
from shardlang.tensor.gathers import drop_activation, note_cast
from shardlang.tensor.gradient_layouts import FORMS, note, value_form
from shardlang.tensor.held import Form, Held, plain_form
from shardlang.tensor.primitive import Primitive
from shardlang.tensor.registry import EXPANSIONS
from shardlang.tensor.sharded import wrap
from shardlang.tensor.writes import assign

_CAST = torch.ops.aten._to_copy.default


def decide(op: Any, args: tuple, kwargs: dict, operands: Sequence[Any], blind: bool, wants: Sequence[Want]) -> Decision:
    call = describe(op, args, kwargs, operands)
    plain = tuple(i for i, operand in enumerate(operands) if not isinstance(operand, Held))
    if not _depends_on_phase(call):
        return _decide(call, plain, blind, wants)
    in_phase = functools.cache(lambda phase: _decide(attrs.evolve(call, phase=phase), plain, blind, wants))
    return lambda *given: in_phase(watch.phase())(*given)


def _depends_on_phase(call: Call) -> bool:
    if len(call.operands) == 1:
        return bool(call.operands[0].layout.pending) and not is_view(call.op)
    weights = [operand for operand in call.operands if operand.traits.role]
    return len(weights) < len(call.operands) and any(weight.layout.split_axes for weight in weights)


def _decide(call: Call, plain: tuple[int, ...], blind: bool, wants: Sequence[Want]) -> Decision:
    op = call.op
    builder, twin = builder_of(op), functional_twin(op)
    if is_listwise(op):
        return Run(call, listwise(call), plain, blind)
    if builder is None and _torch.is_composite(op):
        return _calling(_torch.composite(op))
    if twin is not None and (out_names(op) or torch.Tag.nondeterministic_seeded in op.tags):
        return _by_twin(op, twin)
    if builder is None:
        _try_inference(call)
    rule = builder(call) if builder and (call.returned is not NotImplemented or isinstance(op, Primitive)) else None
    if rule is not None:
        in_place = twin is not None
        if not (in_place and (rule.kernel or rule.via or always_varies(call))):
            binding = bind(rule, call)
            strategy = choose(binding, call, wants, in_place)
            decision = _with_notes(call, strategy, _by_rule(call, rule, strategy, plain, blind))
            if wants or not (binding.makes_dimensions and isinstance(op, _torch.OpOverload)):
                return decision
            return _like_its_value(call, decision, lambda form: _decide(call, plain, blind, (form,)))
    if twin is not None:
        return _by_twin(op, twin)
    costly = not all(operand.layout.replicated for operand in call.operands)
    if costly and (parts := _decomposition(call)):
        return lambda args, kwargs, operands, scalars: like_results(call, parts(*args, **kwargs), operands)
    return Run(call, gathering(call), plain, blind, fallback=costly, learn=not is_view(op))


def describe(op: Any, args: tuple, kwargs: dict, operands: Sequence[Any]) -> Call:
    """The call, with a form for each tensor. `operands` has a `Held` or a plain tensor for each."""
    first, *others = [operand.form for operand in operands if isinstance(operand, Held)]
    for form in others:
        if (form.layout.mesh, form.transport) != (first.layout.mesh, first.transport):
            raise ShardingError(
                f"{op} got tensors on two meshes, {first.layout.mesh!r} and {form.layout.mesh!r}"
                f"{', of which only one is real' * (form.transport is not first.transport)}.\n"
                "  Move one of them first, with shard(x, spec, mesh)."
            )
    forms = (o.form if isinstance(o, Held) else plain_form(o, first) for o in operands)
    return Call(op, *substitute((tuple(args), kwargs), torch.Tensor, lambda _: next(forms)))


def binding_of(call: Call) -> Binding | None:
    """The call's own rule, bound to its shapes; None if it runs in some other way."""
    builder = None if is_listwise(call.op) else builder_of(call.op)
    rule = builder(call) if builder and call.returned is not NotImplemented else None
    return None if rule is None else bind(rule, call)


def _by_rule(call: Call, rule: Rule, strategy: Strategy, plain: tuple[int, ...], blind: bool) -> Decision:
    assert strategy.placement is not None
    if rule.via and strategy.placement.split & strategy.placement.binding.rule.across:
        return Expand(call, strategy, plain, EXPANSIONS[rule.via])
    run = Run(call, strategy, plain, blind, learn=call.returned is NotImplemented)
    if strategy.after:
        return _then_moved(run, *strategy.after)
    if run.written or not (rule.instead and any(plan.communicates for plan in strategy.plans)):
        return run
    instead = EXPANSIONS[rule.instead]

    def attempt(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        result = instead(*args, **kwargs)
        return (
            run(args, kwargs, operands, scalars) if result is NotImplemented else like_results(call, result, operands)
        )

    return attempt


def _then_moved(run: Run, plan: Plan) -> Decision:
    def decision(*given: Any) -> Any:
        held = run(*given)._held
        drop_activation(held.form)
        return wrap(move(held, plan))

    return decision


def _with_notes(call: Call, strategy: Strategy, decision: Decision) -> Decision:
    """Also note what later ops need to know: the source of a cast, or the form of a tensor that is reduced."""
    first = call.operands[0]
    if not first.layout.split_axes or not isinstance(call.op, _torch.OpOverload) or not strategy.results:
        return decision

    def casting(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        result = decision(args, kwargs, operands, scalars)
        # A weight's cast holds on to the weight, which is free only if autograd does too.
        if not first.traits.role or watch.replayer() or (args[0].requires_grad and torch.is_grad_enabled()):
            note_cast(result._held, operands[0])
        return result

    def reducing(args: tuple, kwargs: dict, operands: list[Any], scalars: list[Any]) -> Any:
        note(leaves_of((args, kwargs), torch.Tensor)[0], FORMS, first)
        return decision(args, kwargs, operands, scalars)

    if call.op is _CAST:
        return casting if not first.layout.pending and first.device == call.results[0].device else decision
    shrinks = math.prod(strategy.results[0].shape) < math.prod(first.shape) and not is_view(call.op)
    looks_up = strategy.placement is not None and strategy.placement.binding.rule.lookup
    return reducing if looks_up or (shrinks and neutral_name(call.op) not in PRODUCTS) else decision


def _like_its_value(call: Call, usual: Decision, toward: Callable[[Form], Decision]) -> Decision:
    """If the op makes a gradient, split that as its value was."""
    toward = functools.cache(toward)

    def decision(*given: Any) -> Any:
        form = value_form(call)
        return (usual if form is None else toward(form))(*given)

    return decision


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
            assign(target, value, resizes)
        return None if not _torch.schema(op).returns else targets[0] if len(targets) == 1 else tuple(targets)

    return _calling(run)


def _try_inference(call: Call) -> None:
    """Shape inference for rare ops has gaps. Where it fails, the op itself will say what is wrong."""
    try:
        call.returned  # noqa: B018
    except Exception:
        if isinstance(call.operands[0], Form) and call.operands[0].transport is DRY:
            raise
        object.__setattr__(call, "returned", NotImplemented)


@attrs.frozen
class _Trial(watch.Observer):
    """Stops the trial of `op`'s decomposition at the first part that has no rule."""

    op: Any

    def fell_back(self, op: Any) -> None:
        raise NotImplementedError


def _decomposition(call: Call) -> Callable[..., Any] | None:
    """PyTorch's decomposition of the op, if a run without data shows that all its parts have rules."""
    parts = _torch.decomposition(call.op)
    if parts is None or is_view(call.op) or written_names(call.op) or call.returned is NotImplemented:
        return None
    trials = [observer for observer in watch.observers() if isinstance(observer, _Trial)]
    if torch.Tag.nondeterministic_seeded in call.op.tags or _Trial(call.op) in trials:
        return None

    def dry(form: Any) -> torch.Tensor:
        return wrap(Held(form.on(DRY), []))

    try:
        with watch.watching(*trials, _Trial(call.op), alone=True), _torch.without_modes():
            args, kwargs = substitute((call.args, call.kwargs), Operand, dry)
            found = list(leaves(parts(*args, **kwargs)))
    except Exception:
        return None
    pairs = itertools.zip_longest(leaves(call.returned), found)
    fits = all(getattr(got, "shape", None) == wanted.shape for wanted, got in pairs if isinstance(wanted, Result))
    return parts if fits else None
