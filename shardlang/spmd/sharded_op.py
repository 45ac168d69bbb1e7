"""`sharded_op` and `register_rule`: the user's own ops."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import ShardingError
from shardlang.core.notation import REDUCTIONS
from shardlang.rules.binding import bind
from shardlang.rules.call import Call, Operand, leaves, leaves_of
from shardlang.rules.schemas import overloads, written_leaves
from shardlang.rules.signature import Rule, Signature, index_set
from shardlang.rules.table import TABLE
from shardlang.spmd.local_ops import LocalOp, UserCall, Where, on_one_device, sizes_of
from shardlang.spmd.writes import splittable
from shardlang.tensor.actions import LocalCall
from shardlang.tensor.sharded import ShardedTensor
from shardlang.tensor.wrappers import innermost

MAX_SIGNATURE = 4096
_NOT_TENSORS = {"int", "float", "bool", "str", "complex"}


def sharded_op(
    signature: str,
    *,
    whole: str | Iterable[str] = (),
    reduction: str = "sum",
    overrides: Any = None,
    mutates: str | Iterable[str] = (),
) -> Callable[[Callable[..., Any]], ShardedOp]:
    """Turn a function of local shards into one of sharded tensors.

    `signature` has a term for each tensor argument and each result, such as `"b d, d -> b d"`. The
    indices in `whole` are never split. A split index that a result lacks leaves `reduction` pending.
    A function with a parameter named `site` is given a `Where` for it. `overrides` is a torch function
    or an aten op that this op stands in for, on sharded tensors, until `restore()`. The function may write to
    its arguments; `mutates` names the parameters that it writes to only in some calls.
    """
    rule = _checked_rule(signature, whole, reduction)
    return lambda fn: ShardedOp(fn, rule, overrides, index_set(mutates))


def register_rule(op: Any, signature: str, *, whole: str | Iterable[str] = (), reduction: str = "sum") -> None:
    """Give a `torch.library` op a rule. Each rank then runs the op itself on its shards."""
    rule, found = _checked_rule(signature, whole, reduction), list(overloads(_torch.overload_of(op)))
    if not found or not all(isinstance(overload, _torch.OpOverload) for overload in found):
        raise TypeError(f"register_rule takes an op such as torch.ops.mylib.myop, not {op!r}: use sharded_op")
    for overload in found:
        takes = sum("Tensor" in str(argument.type) for argument in _torch.schema(overload).arguments)
        if takes != len(rule.signature.inputs):
            raise TypeError(f'{overload} takes {takes} tensors, but "{signature}" has {len(rule.signature.inputs)}')

    def build(call: Call) -> Rule:
        binding, numbered = bind(rule, call, strict=True), LocalCall.of(call.op, call.args, call.kwargs, Operand)
        written = [argument.number for argument in written_leaves(*numbered) if argument is not None]
        return attrs.evolve(rule, whole=rule.whole | (set(binding.free) - splittable(binding, written)))

    TABLE.define(found, rule=build, value_blind=False)


class ShardedOp:
    """A function of sharded tensors, made by `sharded_op`. Plain tensors pass straight through."""

    __name__: str

    def __init__(
        self, fn: Callable[..., Any], rule: Rule, overrides: Any, mutates: frozenset[str] = frozenset()
    ) -> None:
        self.__name__ = "sharded_op"
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._signature, self._mutates = fn, _parameters(fn), mutates
        if unknown := mutates - self._signature.parameters.keys():
            raise TypeError(
                f"mutates= names {', '.join(sorted(unknown))}, which {self.__name__}{self._signature} lacks"
            )
        self._takes_site = "site" in self._signature.parameters
        self.rule = Rule(rule.signature, rule.whole, rule.reduction, contiguous=self._takes_site)
        self._check_fit(len(rule.signature.inputs))
        self._variants: dict[tuple[int, ...], LocalOp] = {}
        self._undo = OVERRIDES.add(overrides, self) if overrides is not None else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = tuple(leaves_of((args, kwargs), torch.Tensor))
        if torch.overrides.has_torch_function(tensors):  # to a function mode, it is one op
            return torch.overrides.handle_torch_function(self, tensors, *args, **kwargs)
        return self.run(args, kwargs, differentiate=True)

    def run(self, args: tuple, kwargs: dict[str, Any], differentiate: bool) -> Any:
        """Call the op. Below autograd, PyTorch's own formula gives the gradient, so it need not `differentiate`."""
        sharded = any(isinstance(innermost(t), ShardedTensor) for t in leaves_of((args, kwargs), torch.Tensor))
        if not sharded and not self._takes_site:
            with on_one_device():
                return self._fn(*args, **kwargs)
        bound = self._signature.bind(*args, **kwargs, **({"site": None} if self._takes_site else {}))
        bound.apply_defaults()
        values = [leaf for name, value in bound.arguments.items() if name != "site" for leaf in leaves(value)]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        op = self._variant(values, len(tensors))
        arguments = UserCall(op, self._fn, bound, self._takes_site, tensors[0].device.type)
        if not sharded:
            with on_one_device():
                return arguments.call(Where(sizes_of(op.rule, tensors), {}), tensors)
        results = op.call(arguments, tensors, self._mutates, differentiate)
        return results[0] if len(self.rule.signature.outputs) == 1 else tuple(results)

    def with_rule(self, rule: Rule) -> ShardedOp:
        """The same function under another rule. It overrides nothing."""
        return ShardedOp(self._fn, rule, None, self._mutates)

    def restore(self) -> None:
        """Undo `overrides`."""
        if self._undo is not None:
            self._undo()
            self._undo = None

    def __getstate__(self) -> dict[str, Any]:
        """What it has learned belongs to this process's meshes, and so does an override."""
        return vars(self) | {"_variants": {}, "_undo": None}

    def __enter__(self) -> ShardedOp:
        return self

    def __exit__(self, *error: Any) -> None:
        self.restore()

    def _variant(self, values: list[Any], count: int) -> LocalOp:
        """The op for the tensors that are there: an optional one that is None drops its term."""
        terms = self.rule.signature.inputs
        optional = [value for value in values if value is None or isinstance(value, torch.Tensor)][: len(terms)]
        present = tuple(range(count) if count >= len(terms) else (i for i, v in enumerate(optional) if v is not None))
        if count > len(terms) or len(optional) < len(terms) or len(present) != count or not count:
            raise TypeError(f"{self.__name__} got {count} tensors, but its signature has {len(terms)} operands")
        if present not in self._variants:
            old = self.rule.signature
            signature = Signature(tuple(terms[i] for i in present), old.outputs, old.sizes)
            self._variants[present] = LocalOp(self.__name__, attrs.evolve(self.rule, signature=signature))
        return self._variants[present]

    def _check_fit(self, terms: int) -> None:
        formal = [p for name, p in self._signature.parameters.items() if name != "site" and p.kind != p.VAR_KEYWORD]
        kinds = [
            p.annotation if isinstance(p.annotation, str) else getattr(p.annotation, "__name__", "") for p in formal
        ]
        most = sum(kind not in _NOT_TENSORS for kind in kinds)
        least = sum(
            k.endswith("Tensor") and p.default is p.empty and p.kind != p.VAR_POSITIONAL
            for k, p in zip(kinds, formal, strict=True)
        )
        if terms < least or (terms > most and not any(p.kind == p.VAR_POSITIONAL for p in formal)):
            raise TypeError(
                f"the signature has {terms} operands, which does not fit {self.__name__}{self._signature}: "
                "write one term for each tensor parameter"
            )


def _parameters(fn: Callable[..., Any]) -> inspect.Signature:
    if not callable(fn):
        raise TypeError(f"sharded_op decorates a function, not {type(fn).__name__}")
    try:
        return inspect.signature(fn)
    except ValueError:  # a builtin that does not say
        return inspect.signature(lambda *args, **kwargs: None)


def _checked_rule(signature: str, whole: str | Iterable[str], reduction: str) -> Rule:
    if not isinstance(signature, str):
        raise TypeError('the first argument is a signature, as in @sharded_op("b d, d -> b d")')
    if len(signature) > MAX_SIGNATURE:
        raise ShardingError(f"an op's signature has at most {MAX_SIGNATURE} characters, not {len(signature):,}")
    rule = Rule(signature, whole, reduction)
    if unknown := rule.whole - rule.signature.indices:
        known = ", ".join(sorted(rule.signature.indices))
        raise ShardingError(f'whole= names {", ".join(sorted(unknown))}, which "{signature}" lacks: it has {known}')
    if reduction not in REDUCTIONS:
        raise ShardingError(f'reduction="{reduction}" cannot be left pending: use sum, max or min')
    return rule


class _Overrides:
    """The `ShardedOp`s that stand in for torch functions and aten ops, on sharded tensors only."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stacks: dict[Any, list[ShardedOp]] = {}  # by target; the last one wins
        self._displaced: dict[Any, Any] = {}  # the aten ops' own implementations

    def __contains__(self, target: Any) -> bool:
        return target in self._stacks

    def add(self, target: Any, op: ShardedOp) -> Callable[[], None]:
        """Make `op` stand in for `target`. Calling the result undoes that."""
        if not callable(target):
            raise TypeError(f"overrides= takes a torch function or an aten op, not {target!r}")
        found = list(overloads(_torch.overload_of(target)))
        overridable = torch.overrides.get_overridable_functions().values()
        if not isinstance(found[0], _torch.OpOverload) and not any(target in fns for fns in overridable):
            raise TypeError(f"{target!r} is not a function that PyTorch lets a tensor subclass override")
        with self._lock:
            for key in found:
                if isinstance(key, _torch.OpOverload) and key not in self._stacks:
                    self._displaced[key] = TABLE.lookup(key).implementation
                    TABLE.define(key, implementation=self._below_autograd)
                self._stacks.setdefault(key, []).append(op)
            self._update_function_hook()
        return functools.partial(self._remove, found, op)

    def _remove(self, targets: list[Any], op: ShardedOp) -> None:
        with self._lock:
            for key in targets:
                self._stacks[key].remove(op)
                if not self._stacks[key]:
                    del self._stacks[key]
                    if key in self._displaced:
                        TABLE.define(key, implementation=self._displaced.pop(key))
            self._update_function_hook()

    def _update_function_hook(self) -> None:
        """While no function is overridden, PyTorch skips `__torch_function__` altogether."""
        hooked = any(not isinstance(key, _torch.OpOverload) for key in self._stacks)
        kind: Any = ShardedTensor
        kind.__torch_function__ = classmethod(self._above_autograd) if hooked else _torch.no_torch_function
        TABLE.changed()  # so that `jit` traces again

    def _below_autograd(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return self._stacks[op][-1].run(args, kwargs, differentiate=False)

    def _above_autograd(self, cls: Any, fn: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with _torch.without_subclass_functions():
            untouched = fn not in self._stacks or isinstance(fn, _torch.OpOverload)
            return (fn if untouched else self._stacks[fn][-1])(*args, **(kwargs or {}))


OVERRIDES = _Overrides()
