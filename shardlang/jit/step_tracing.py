"""Tracing a whole training step into the segments and calls of `steps.py`.

Ops gather in an open segment, which the next call closes. A backward pass is traced where the function asks for it,
through all of autograd's graph, and belongs to the segment that it closes. A call that no op of the open segment can
depend on or affect, such as `zero_grad()` between forward and backward, goes before that segment and leaves it open.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn

from shardlang import _torch
from shardlang.core.errors import EagerOnlyError, NeedsDataError, ShardingError, user_line
from shardlang.core.layout import Layout
from shardlang.graph.program import Apply, Program, Value
from shardlang.jit import effects, host_numbers, optimizers, trees
from shardlang.jit.aliases import Aliases, memory_of, share_memory
from shardlang.jit.captures import Place
from shardlang.jit.host_numbers import HostNumber, is_host_number
from shardlang.jit.simplify import simplify
from shardlang.jit.steps import Call, Segment, Step, group_sizes
from shardlang.jit.traces import Trace, constants_text
from shardlang.jit.tracing import Tracer, reached_from, trace_with, what_needs_data
from shardlang.rules.call import dense_stride
from shardlang.runtime.transport import NO_DATA
from shardlang.tensor import gradients, padding
from shardlang.tensor.abstract import AbstractValue, abstract_tensor, abstract_value
from shardlang.tensor.sharded import ShardedTensor


class NotAStepError(Exception):
    """With these arguments, the function is only a forward pass."""


def trace_step(fn: Callable[..., Any], args: tuple, kwargs: dict) -> Step:
    """If it assigns a `HostNumber` where a number was, as `total += loss.item()` does, each call reads that."""
    step = trace_with(functools.partial(_StepTracer, ()), fn, args, kwargs)
    if totals := effects.numbers_at(step.assigned_numbers):
        step.captures.undo_effects()
        step = trace_with(functools.partial(_StepTracer, totals), fn, args, kwargs)
    if effects.keeps_traced(step.captures):
        step.captures.undo_effects()
        raise EagerOnlyError("it keeps a result in a list, a tuple or a new dict: return it, and keep it outside")
    return step


class _Backward(NamedTuple):
    losses: Sequence[torch.Tensor] = ()  # copies of the tensors that it starts from, which nothing else reads
    tangents: Sequence[Value] = ()
    grads: Mapping[Value, Value] = {}  # by input


class _Closed(NamedTuple):
    """A segment that does not yet know which of its tensors will be needed later."""

    inputs: list[Value]
    body: list[Apply]
    latest: dict[int, tuple[torch.Tensor, Value]]
    backward: _Backward


@attrs.define
class _Gradient:
    """What the trace knows of a leaf's `.grad`."""

    exists: bool
    tensor: torch.Tensor | None = None  # what the function has got or set
    is_current: bool = False  # whether the step's program has that tensor as it now is


class _StepTracer(Tracer):
    """`body` and `values` are the open segment's. The numbers at the places `totals` are no constants."""

    def __init__(self, totals: Sequence[Place], drop_masks: bool, buffer_layouts: Mapping[int, Layout]) -> None:
        super().__init__(abstract_value, drop_masks, buffer_layouts)
        self.totals, self.numbers = totals, list[HostNumber]()
        self.accumulates = self.defers = False  # as in `Trace`
        self.trains = False  # whether it has used a gradient, an optimizer or a schedule
        self.parts: list[_Closed | Call] = []
        self.earlier: dict[int, Value] = {}  # by a traced tensor's id, its first value in a closed segment
        self.slots: dict[int, Value] = {}  # by the same, its value in the step's program
        self.gradients: dict[int, _Gradient] = {}  # by the real leaf's id
        self.gradient_tensors: set[int] = set()
        self.found_gradients: dict[int, bool] = {}  # by the stand-in's id
        self.optimizers: list[tuple[Any, list[int]]] = []
        self.spent: set[Any] = set()  # the nodes of autograd's graph that no backward pass can use again
        self.written: set[Any] = set()
        self.earlier_keys: set[int] = set()
        self._taken_over = contextlib.ExitStack()
        self._rows: dict[int, Any] = {}

    def run(self, fn: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        try:
            with self._taken_over, optimizers.noting_calls(), gradients.deferring(False):
                for home, key, before in self.totals:
                    home[key] = self.number(repr(key), type(before), functools.partial(operator.getitem, home, key))
                    self._taken_over.callback(operator.setitem, home, key, before)
                return super().run(fn, args, kwargs)
        except (*_torch.NEEDS_DATA, NeedsDataError) as error:
            if self.trains:
                raise EagerOnlyError(f"{what_needs_data(error)}, at {user_line(error)}") from error
            raise
        except Exception as error:
            if self.numbers and not self.trains:
                raise NotAStepError from error
            if self.numbers and not isinstance(error, ShardingError):  # if it is a real error, the call will raise it
                reason = f"it may need the value of {self.numbers[-1].source}, at {user_line(error)}"
                raise EagerOnlyError(reason) from error
            raise

    def is_traced(self, value: Any) -> bool:
        return id(value) in self.values or id(value) in self.earlier or is_host_number(value)

    def wraps_traced(self, value: Any) -> bool:
        return is_host_number(value) or super().wraps_traced(value)

    def item(self, tensor: torch.Tensor) -> Any:
        """It is read when it is needed, from a copy, so that forward and backward stay in one segment."""
        if tensor.numel() != 1 or self.in_backward or tensor.is_complex() or tensor.dtype is torch.bool:
            return tensor.item()
        with contextlib.suppress(*_torch.NEEDS_DATA, NeedsDataError):
            return tensor.item()  # of a constant
        kind = float if tensor.is_floating_point() else int
        return HostNumber(self.numbers, "item()", kind, "item", lambda copy: copy.item(), tensor.detach().clone())

    def number(self, source: str, kind: type, read: Callable[[], Any]) -> HostNumber:
        number = HostNumber(self.numbers, source, kind, source, read)
        self._slot(number)
        self.trains = True
        return number

    def _flatten(self, value: Any, known: Sequence[Any]) -> tuple[list[Any], trees.Skeleton]:
        with self._aside():
            found, skeleton = host_numbers.flatten(value, known, self.numbers)
        return [item if is_host_number(item) else self._traced(item) for item in found], skeleton

    def takes_over(self, value: Any) -> bool:
        if issubclass(type(value), torch.optim.Optimizer):
            self.optimizers.append((value, group_sizes(value)))
        return optimizers.take_over(value, self, self._taken_over)

    def follow(self, parameters: list[torch.Tensor]) -> None:
        self.captures.add(parameters, "params")

    def later(self, name: str, fn: Any, *args: Any, **kwargs: Any) -> None:
        tensors, skeleton = self._flatten((args, kwargs), ())

        def call(*given: torch.Tensor) -> None:
            args, kwargs = trees.unflatten(skeleton, given)
            fn(*args, **kwargs)

        self._close()
        self._call(f"{name}{constants_text(skeleton)}".removesuffix("[]"), call, tensors)

    def updated(self, parameters: list[torch.Tensor]) -> None:
        """Autograd then refuses a backward pass that needs their old values, as it would on one device."""
        for parameter in parameters:
            row, known = self._row(parameter), self.gradients.get(id(self._real(parameter)))
            if row is not None and (known.exists if known else gradients.has_gradient(row.real)):
                torch.autograd.graph.increment_version(row.stand_in)
            if known is not None:
                known.is_current = False

    def zero_grad(self, fn: Any, parameters: list[torch.Tensor], set_to_none: bool) -> None:
        if not set_to_none and self.gradient_tensors:
            self._close()
        self._call(f"zero_grad[{set_to_none}]", functools.partial(fn, set_to_none=set_to_none), ())
        for parameter in parameters if set_to_none else ():
            self.gradients[id(self._real(parameter))] = _Gradient(False)

    def read_gradient(self, tensor: torch.Tensor) -> torch.Tensor | None:
        row = self._leaf(tensor)
        with self._aside():
            if id(row.real) not in self.gradients:
                self.found_gradients[id(row.stand_in)] = exists = gradients.has_gradient(row.real)
                self.gradients[id(row.real)] = _Gradient(exists)
            known = self.gradients[id(row.real)]
            if known.exists and known.tensor is None:
                known.tensor = abstract_tensor(_gradient_meta(row.real))
                if isinstance(known.tensor, ShardedTensor):
                    known.tensor = padding.carry(row.real, known.tensor)
                self._bind(known.tensor)
        if known.tensor is not None and not known.is_current:
            self.gradient_tensors.add(id(known.tensor))
            self._call("grad", _gradient_of, [row.stand_in], [known.tensor])
            known.is_current = True
        return known.tensor

    def write_gradient(self, tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
        row = self._leaf(tensor)
        known = self.gradients.get(id(row.real))
        if grad is not None and known is not None and known.tensor is grad:  # as `p.grad *= 2` does
            return
        if grad is not None:
            grad = self._traced(grad)
            self.gradient_tensors.add(id(grad))
            self._close()
        self._call("set grad", _set_gradient, [row.stand_in] if grad is None else [row.stand_in, grad])
        self.gradients[id(row.real)] = _Gradient(grad is not None, grad, is_current=True)

    def backward(
        self,
        roots: Any,
        gradient: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
        grad_tensors: Any = None,
    ) -> None:
        """It takes the arguments of `Tensor.backward` or of `torch.autograd.backward`."""
        roots, given = _listed(roots), _listed(grad_tensors if gradient is None else gradient)
        given = [tangent if tangent is None else self._traced(tangent) for tangent in given or [None] * len(roots)]
        if create_graph or _torch.backward_node() is not self.outer_node or _torch.in_transform():
            raise EagerOnlyError(f"its backward() at {user_line()} is differentiated or nested")
        if not all(isinstance(root, torch.Tensor) and root.requires_grad for root in roots):
            raise EagerOnlyError(f"its backward() at {user_line()} starts from what has no gradient")
        with torch.enable_grad():
            losses = [root.clone() for root in roots]
        nodes = reached_from(losses)
        reached = [node.variable for node in nodes if hasattr(node, "variable")]
        if any(_torch.count_hooks(leaf) for leaf in reached if self._row(leaf) is None):
            raise EagerOnlyError("it sets a hook on a leaf that it makes")
        rows = list(filter(None, map(self._row, reached)))
        if wanted := {id(self._leaf(tensor).real) for tensor in _listed(inputs)}:
            rows = [row for row in rows if id(row.real) in wanted]
        leaves = dict(enumerate(row.leaf for row in rows))
        tangents, grads, _ = self._backward(losses, leaves, [], nodes, bool(retain_graph))
        self.in_backward = False
        if not self.earlier_keys.isdisjoint(key for step in self.body for key in step.keys):
            raise EagerOnlyError("a checkpoint replays dropout from before an earlier backward() or optimizer step")
        if not retain_graph:
            self.spent.update(node for node in nodes if not hasattr(node, "variable"))
            self.spent.difference_update(row.history for row in rows)
        by_input = {self._input_value(rows[i].stand_in): grad for i, grad in grads.items()}
        self._close(_Backward(losses, list(tangents.values()), by_input))
        present = [tangent is not None for tangent in given]
        run = functools.partial(_run_backward, present, gradients.is_deferring())
        self.defers |= gradients.is_deferring()
        name = "backward, deferring" if gradients.is_deferring() else "backward"
        self._call(name, run, [*losses, *(tangent for tangent in given if tangent is not None)])
        self._reached([rows[i] for i in grads])

    def _reached(self, rows: list[Any]) -> None:
        """A backward pass has added to their gradients."""
        for row in rows:
            known = self.gradients.setdefault(id(row.real), _Gradient(False))
            self.accumulates |= known.exists and isinstance(row.real, nn.Parameter)
            known.exists, known.is_current = True, False
        if any(row.history is not None or _torch.count_hooks(row.real) for row in rows):
            self.read_gradient = _unknown_gradient  # type: ignore[method-assign]

    def _value(self, tensor: torch.Tensor) -> Value:
        if id(tensor) not in self.values:
            self._bind(tensor, name=self.earlier[id(tensor)].name)
        return super()._value(tensor)

    def _input_value(self, tensor: torch.Tensor) -> Value:
        """The value of an input of the open segment, from before the segment's writes."""
        return self._value(tensor).memory

    def _row(self, tensor: torch.Tensor) -> Any:
        """The input that it is, stands in for, or takes the gradient of. None if there is none."""
        if id(tensor) not in self._rows:
            rows = (*self.fixed.values(), *self.inputs.values())
            self._rows = {id(t): row for row in rows for t in (row.real, row.stand_in, row.leaf) if t is not None}
        return self._rows.get(id(tensor))

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._row(tensor).real if self.is_traced(tensor) and self._row(tensor) else tensor

    def _leaf(self, tensor: torch.Tensor) -> Any:
        if self.busy or self.in_backward:
            raise EagerOnlyError(f"it uses .grad inside an op or a backward pass, at {user_line()}")
        row = self._row(tensor) or self._row(self._traced(tensor))
        if row is None or row.history is not None:
            raise EagerOnlyError(f"it uses the .grad of a computed tensor, at {user_line()}")
        return row

    def _slot(self, item: Any) -> Value:
        """Of a tensor; or of a `HostNumber`, which is then computed here."""
        if id(item) not in self.slots and is_host_number(item):
            reads, self.slots[id(item)] = tuple(map(self._slot, item.operands)), Value(None)
            self.parts.append(Call(reads, (self.slots[id(item)],), item.name, item.fn, user_line()))
        elif id(item) not in self.slots:
            self.slots[id(item)] = Value(abstract_value(item))
        return self.slots[id(item)]

    def _call(self, name: str, fn: Any, reads: Iterable[Any], makes: Iterable[torch.Tensor] = ()) -> None:
        self.trains = True
        with self._aside():
            self.parts.append(Call(tuple(map(self._slot, reads)), tuple(map(self._slot, makes)), name, fn, user_line()))

    def _close(self, backward: _Backward = _Backward()) -> None:  # noqa: B008
        self._check_reshapes()
        made = {*backward.tangents, *(value for step in self.body for value in step.makes)}
        read = (*(value for step in self.body for value in step.reads), *backward.grads)
        inputs = [value for value in dict.fromkeys(read) if value not in made]
        changed = {memory for step in self.body for memory in step.written}
        written = [i for i, value in enumerate(inputs) if value in changed]
        with self._aside():
            if share_memory([self.tensors[value] for value in inputs], written):
                raise EagerOnlyError("it writes to a tensor that shares memory with another from before a backward()")
            self.written.update(memory_of(self.tensors[inputs[i]]) for i in written)
        if self.body:
            self.parts.append(_Closed(inputs, list(self.body), dict(self.values), backward))
        self.earlier_keys.update(key for step in self.body for key in step.keys)
        for key, (_, value) in self.values.items():
            self.earlier.setdefault(key, value.memory)
        self.body.clear()
        self.values.clear()
        self.masks.restart()

    def _finish(self, returned: list[torch.Tensor], skeleton: trees.Skeleton, assigned: tuple) -> Step:
        if not self.trains:
            raise NotAStepError
        self._close()
        rows = [*self.inputs.values(), *self.fixed.values()]
        with self._aside():
            rewritten = [row for row in rows if row.stand_in.grad_fn is not row.history]
            computed = [tensor for tensor in returned if not is_host_number(tensor) and self._row(tensor) is None]
            if any(row.history for row in rewritten) or self._has_live_graph(
                [*computed, *(r.stand_in for r in rewritten)]
            ):
                raise EagerOnlyError("it calls backward(), and also leaves its caller a graph to differentiate")
            if any(tensor.retains_grad for tensor in self.tensors.values()):
                raise EagerOnlyError("it calls retain_grad()")
            inputs, outputs = tuple(self._slot(row.stand_in) for row in rows), tuple(map(self._slot, returned))
            needed, body = set(outputs), []
            for part in reversed(self.parts):
                body.append(part if isinstance(part, Call) else self._segment(part, needed))
                needed.update(body[-1].reads)
            written = [i for i, row in enumerate(rows) if memory_of(row.stand_in) in self.written]
        places = {id(row.stand_in): i for i, row in enumerate(rows)}
        return Step(
            Program(inputs, tuple(reversed(body)), outputs),
            self.captures,
            fixed=tuple(row.real for row in self.fixed.values()),
            skeleton=skeleton,
            assigned=assigned,
            assigned_numbers=tuple((home, key) for home, key in assigned if is_host_number(home[key])),
            written=tuple(written),
            found_gradients=tuple((places[key], exists) for key, exists in self.found_gradients.items()),
            optimizers=tuple(self.optimizers),
        )

    def _has_live_graph(self, tensors: list[torch.Tensor]) -> bool:
        """Whether a backward pass from one of them could still work. A sum of spent losses does not count."""
        graphs = (reached_from([tensor]) for tensor in tensors if tensor.requires_grad)
        return any(self.spent.isdisjoint(nodes) for nodes in graphs)

    def _segment(self, closed: _Closed, needed: set[Value]) -> Segment:
        """The segment that makes those of its tensors that are `needed` in the step's program."""
        inputs, body, latest, backward = closed
        given, losses = [self.tensors[value] for value in inputs], list(backward.losses)
        made = {id(self.tensors[value]) for step in body for value in step.makes} - set(map(id, given + losses))
        wanted = [tensor for key, (tensor, _) in latest.items() if key in made and self.slots.get(key) in needed]
        aliases = Aliases(body, self.tensors, detached=True)
        outputs, views = aliases.outputs_and_views(latest, inputs, losses + wanted)
        tensors = [*given, *outputs, *(tensor for tensor, _ in views)]
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        values = tuple(latest[id(tensor)][1] for tensor in outputs)
        later = {value for step in body if step.backward for value in (*step.makes, *step.written)}
        if not later.isdisjoint(value.memory for value in values):
            raise EagerOnlyError("it keeps a tensor that a hook makes or changes in its backward pass")
        trained = {i: backward.grads[value] for i, value in enumerate(inputs) if value in backward.grads}
        body = self.masks.without_repeats({*values, *trained.values()}, body)
        trace = Trace(
            Program(tuple(inputs), tuple(step for step in body if not step.backward), values),
            Program(tuple(backward.tangents), tuple(step for step in body if step.backward), tuple(trained.values())),
            differentiable=tuple(range(len(losses))),
            trained=tuple(trained),
            inner=(),
            feeds={i: set(range(len(losses))) for i in trained},
            parameters=frozenset(
                v for v, t in zip(inputs, given, strict=True) if isinstance(self._real(t), nn.Parameter)
            ),
            captures=self.captures,
            fixed=(),
            rewritten={},
            views=tuple(view for _, view in views),
            read_inside=(),
            skeleton=trees.flatten(None)[1],
            places=tuple(places[id(tensor)] for tensor in losses + wanted),
            assigned=(),
            optimizer_axes={
                v: getattr(self._real(t), "_gradient_axes", ()) for v, t in zip(inputs, given, strict=True)
            },
            accumulates=self.accumulates and bool(losses),
            defers=self.accumulates and self.defers and bool(losses),
        )
        on_gradients = not losses and not self.gradient_tensors.isdisjoint(map(id, given))
        return Segment(
            tuple(map(self._slot, given)), tuple(map(self._slot, losses + wanted)), simplify(trace), on_gradients
        )


def _listed(tensors: Any) -> list[Any]:
    if isinstance(tensors, torch.Tensor):
        return [tensors]
    return list(tensors.values() if isinstance(tensors, Mapping) else tensors or ())


def _gradient_meta(leaf: torch.Tensor) -> AbstractValue:
    if isinstance(leaf, ShardedTensor):
        return gradients.gradient_meta(leaf, leaf.dtype).on(NO_DATA)
    meta: Any = abstract_value(leaf)
    return meta._replace(stride=dense_stride(meta.shape, meta.stride), dtype=leaf.grad_dtype or leaf.dtype)


def _unknown_gradient(tensor: torch.Tensor) -> None:
    raise EagerOnlyError(f"it reads .grad at {user_line()}, after a backward pass that left the function or ran hooks")


def _gradient_of(leaf: torch.Tensor) -> torch.Tensor:
    if (grad := leaf.grad) is None:
        raise ShardingError("a jitted step reads a .grad that an optimizer or a hook has removed: read it earlier")
    return grad


def _set_gradient(leaf: torch.Tensor, grad: torch.Tensor | None = None) -> None:
    leaf.grad = grad


def _run_backward(present: list[bool], defers: bool, *tensors: torch.Tensor) -> None:
    """`tensors` are the losses, and then the gradients of those for which one is `present`."""
    given = iter(tensors[len(present) :])
    with gradients.deferring(defers or gradients.is_deferring()), _torch.without_autocast():
        torch.autograd.backward(tensors[: len(present)], [next(given) if has else None for has in present])
