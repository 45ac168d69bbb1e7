"""How a traced function's results share memory with its inputs and with each other.

A jitted program is one autograd node, and PyTorch cannot see inside it. So the program returns only tensors that own
their memory, and the sharing is made again afterwards, by ordinary ops. A result that is a view of an input or of
another result is taken from that one. An input whose write autograd must know of is written to with `copy_`.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Hashable, Iterable, Mapping, Sequence

import attrs
import torch

from shardlang import _torch
from shardlang.core.errors import EagerOnlyError
from shardlang.graph.program import Apply, Value
from shardlang.rules.schemas import is_view
from shardlang.tensor.local_shards import LocalShards
from shardlang.tensor.sharded import ShardedTensor, wrap
from shardlang.tensor.write_through import current


@attrs.frozen(eq=False)
class View:
    """A result that is made from tensor `source`, counted as `Trace` counts a call's tensors."""

    source: int
    steps: tuple[tuple[Apply, int], ...]  # each op, and which of its results is taken
    detached: bool
    before_write: int  # how many of the steps came before the function's last write to its memory

    def taken(self, tensors: Sequence[torch.Tensor], count: int | None = None) -> torch.Tensor:
        """The view; or with `count`, what only its first steps give."""
        return _through(self.steps[:count], tensors[self.source].detach() if self.detached else tensors[self.source])

    def completed(self, early: torch.Tensor) -> torch.Tensor:
        """The view, from what the steps before the write gave."""
        # A view whose base has just come to need a gradient passes for a leaf until its node is asked for.
        with contextlib.suppress(RuntimeError):
            early.grad_fn  # noqa: B018
        return _through(self.steps[self.before_write :], early)


def _through(steps: Sequence[tuple[Apply, int]], tensor: torch.Tensor) -> torch.Tensor:
    for step, number in steps:
        args, kwargs = step.arguments([tensor])
        tensor = step.picked(step.op(*args, **kwargs))[number]
    return tensor


class Aliases:
    """Questions about the tensors of a finished forward pass. `tensors` has the one that each value was made as.

    If it is `detached`, no gradient will flow through the views.
    """

    def __init__(self, body: Sequence[Apply], tensors: Mapping[Value, torch.Tensor], detached: bool = False) -> None:
        self._detached = detached
        self._makers = {value: step for step in body for value in step.makes}
        self._tensors = tensors
        self._order = {step: i for i, step in enumerate(body)}
        self._last_write = {step.reads[w].memory: i for i, step in enumerate(body) for w in step.writes}
        self._reshaped = {step.reads[0].memory for step in body if _reshapes_in_place(step)}

    def outputs_and_views(
        self,
        latest: Mapping[int, tuple[torch.Tensor, Value]],
        inputs: Sequence[Value],
        returned: Sequence[torch.Tensor],
        last: Sequence[torch.Tensor] = (),
    ) -> tuple[list[torch.Tensor], list[tuple[torch.Tensor, View]]]:
        """The tensors that the program returns, ending with `last`; and the results that are taken from them.

        `latest` has each tensor and its latest value, by its id, in the order of making.
        """
        given, is_input = [self._tensors[value] for value in inputs], set(inputs).__contains__
        sharing: dict[Value, dict[int, torch.Tensor]] = collections.defaultdict(dict)
        for tensor in returned:
            value = latest[id(tensor)][1]
            if not self._detached and self.has_hooked_view(value):
                raise EagerOnlyError("it sets a hook on a view that it returns")
            sharing[self.owner(value)][id(tensor)] = tensor
        outputs: list[torch.Tensor] = []
        for owner, tensors in sharing.items():
            if not is_input(owner):
                outputs += tensors.values() if len(tensors) == 1 else [self._tensors[owner]]
        outputs += last
        places = {id(tensor): place for place, tensor in reversed(list(enumerate(given + outputs)))}
        views, wanted = list[tuple[torch.Tensor, View]](), set(map(id, returned)) - places.keys()
        for tensor, value in list(latest.values()):  # one may be a view of another
            if id(tensor) in wanted:
                views.append((tensor, self.view(value, places)))
                places[id(tensor)] = len(given) + len(outputs) + len(views) - 1
        return outputs, views

    def owner(self, value: Value) -> Value:
        """The value that made its memory. Autograd takes the result of an undeclared view for such a one."""
        while value.base is not None and not _torch.is_undeclared_view(self._makers[value].op):
            value = value.base
        return value

    def has_hooked_view(self, value: Value) -> bool:
        """Whether it, or a view that it was taken from, has a hook. A write by the caller would drop that hook."""
        owner = self.owner(value)
        while value is not owner and value.base is not None:
            tensor = self._tensors[value]
            if _torch.base_of(tensor) is not None and _torch.count_hooks(tensor):
                return True
            value = value.base
        return False

    def view(self, value: Value, places: Mapping[int, int]) -> View:
        """How to take the value's tensor again from the nearest that the caller has. Those have `places`, by id."""
        tensor, owner = self._tensors[value], self.owner(value)
        if owner.memory in self._reshaped:
            raise EagerOnlyError("it changes the shape of a tensor in place, and returns a view of that")
        steps: list[tuple[Apply, int]] = []
        detached = self._detached or not tensor.requires_grad
        between, node = [], None if detached else tensor.grad_fn
        while value is not owner and value.base is not None:
            step, own = self._makers[value], self._tensors[value]
            if steps and id(own) in places and node is not None and node is own.grad_fn:
                break
            if is_view(step.op):
                steps.append((step, step.makes.index(value)))
                between.append(own)
                node = node.next_functions[0][0] if node and node.next_functions else None
            value = value.base
        if not detached and not _is_plain_view(between, self._tensors[owner]):
            raise EagerOnlyError("it returns a view whose gradient does not simply go to its base")
        before_write = sum(self._order[step] < self._last_write.get(owner.memory, -1) for step, _ in steps)
        return View(places[id(self._tensors[value])], tuple(reversed(steps)), detached, before_write)


def share_memory(tensors: Sequence[torch.Tensor], written: Iterable[int]) -> bool:
    """Whether any of the `written` tensors shares its memory with another, also as a view that had to move."""
    owners = list(map(memory_of, tensors))
    counts = collections.Counter(owners)
    return any(tensors[i].numel() and counts[owners[i]] > 1 for i in written)


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same layout and strides, which autograd knows nothing of."""
    if isinstance(tensor, ShardedTensor):
        local = current(tensor._local)
        return wrap(LocalShards(local.meta, list(map(private_copy, local.shards))).with_past_of(local))
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


def memory_of(tensor: torch.Tensor) -> Hashable:
    if not isinstance(tensor, ShardedTensor):
        return _torch.storage_id(tensor)
    local = tensor._local
    while local.write_through is not None:
        local = local.write_through.source
    return local.memory if local.plain is None else _torch.storage_id(local.plain)


def _reshapes_in_place(step: Apply) -> bool:
    return torch.Tag.inplace_view in getattr(step.op, "tags", ())


def _is_plain_view(views: list[torch.Tensor], base: torch.Tensor) -> bool:
    """Whether autograd sees these as just views of `base`: with no hook, cut or custom function among them."""
    for view in views:
        if _torch.base_of(view) is not base or view.grad_fn is None:
            return False
        if _torch.count_hooks(view) or _torch.function_of(view.grad_fn):
            return False
    return True
