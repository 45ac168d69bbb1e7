"""A traced function: its two passes as programs, and comparing two traces."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch

from shardlang.graph.program import Program, Value
from shardlang.jit import trees
from shardlang.jit.aliases import View
from shardlang.jit.captures import Captures
from shardlang.rules.call import substitute
from shardlang.tensor import checks

_ADDRESS = re.compile(" at 0x[0-9a-f]+")


@attrs.frozen(eq=False)
class Trace:
    """A function's two passes as programs, and what it takes to call them in its place.

    A call's *tensors* are its inputs, then forward's outputs, and then the `views` of those.
    """

    forward: Program  # its inputs are the distinct tensors among: the arguments, the captures, and `fixed`
    backward: Program  # from the outputs' gradients to those of `trained` and `inner`. It also reads forward's values.
    differentiable: tuple[int, ...]  # the outputs that have gradients
    trained: tuple[int, ...]  # the inputs that have
    inner: tuple[int, ...]  # the outputs that other outputs were computed from
    feeds: Mapping[int, set[int]]  # by input, the outputs whose gradients can reach it
    parameters: frozenset[Value]
    captures: Captures
    fixed: tuple[torch.Tensor, ...]  # tensors that the function reached by some other way
    rewritten: Mapping[int, int]  # the inputs that it writes to in autograd's sight, and the outputs that they become
    views: tuple[View, ...]
    read_inside: tuple[int, ...]  # the tensors whose gradients flow on inside the function, where no hook can see them
    skeleton: trees.Skeleton  # of what it returns, the values that it assigns, and its changes to its arguments
    places: tuple[int, ...]  # for each tensor in the skeleton, its place among the call's tensors
    assigned: tuple[tuple[Any, Any], ...]  # the home and the key of each such value
    optimizer_axes: Mapping[Value, tuple[int, ...]] = attrs.Factory(dict)  # by parameter, those of `shard_optimizer`
    accumulates: bool = False  # whether it is a part of a step that adds up the gradients of several backward passes
    defers: bool = False  # whether that step has a backward pass under `defer_gradients`

    @functools.cached_property
    def joint(self) -> Program:
        """Both passes as one program."""
        forward, backward = self.forward, self.backward
        return Program(
            forward.inputs + backward.inputs, forward.body + backward.body, forward.outputs + backward.outputs
        )

    @functools.cached_property
    def tangents(self) -> dict[int, Value]:
        """The outputs' gradients as they arrive, by output."""
        return dict(zip(self.differentiable, self.backward.inputs, strict=True))

    @functools.cached_property
    def grads(self) -> dict[int, Value]:
        """The inputs' gradients, by input."""
        return dict(zip(self.trained, self.backward.outputs, strict=False))

    @functools.cached_property
    def inner_grads(self) -> dict[int, Value]:
        """The whole gradients of the `inner` outputs, by output."""
        return dict(zip(self.inner, self.backward.outputs[len(self.trained) :], strict=True))

    @functools.cached_property
    def changing(self) -> set[Value]:
        """The memory that the function or its caller may write to."""
        return {value.memory for value in self.joint.outputs} | self.joint.written()

    @functools.cached_property
    def backward_writes(self) -> set[Value]:
        return self.backward.written()

    @property
    def reshapes_in_place(self) -> bool:
        """If so, a tensor's shape may differ from that of the value which it was made as."""
        return any(torch.Tag.inplace_view in getattr(step.op, "tags", ()) for step in self.joint.body)

    def lines(self) -> Iterator[tuple[str, str]]:
        """All that it does as text, with the user's lines."""
        numbers = self.joint.numbers()
        for step in self.joint.body:
            args, kwargs = step.arguments([f"v{numbers[value]}{list(value.meta.shape)}" for value in step.reads])
            text = repr(substitute((args, kwargs), torch.Tensor, checks.checksum))
            yield f"{step.op}{_ADDRESS.sub('', text)}", step.scope.line
        views = [(view.source, [step.other_arguments for step, _ in view.steps]) for view in self.views]
        constants = constants_text(self.skeleton)
        yield f"returning {[numbers[value] for value in self.joint.outputs]} {views} {self.places} {constants}", ""


def constants_text(skeleton: trees.Skeleton) -> str:
    return _ADDRESS.sub("", repr(list(trees.constants(skeleton))))


def first_difference(own: Iterable[tuple[str, str]], others: Iterable[tuple[str, str]]) -> str | None:
    """The first op, and its line, in which the `lines` of two traces differ; None if they do the same."""
    for (text, line), (other, _) in itertools.zip_longest(own, others, fillvalue=("nothing", "")):
        if text != other:
            return f"{text}{f' at {line}' if line else ''}\n  in the place of {other}"
    return None
