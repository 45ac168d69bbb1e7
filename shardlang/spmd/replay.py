"""The aten ops and collectives that one rank runs, recorded on fake tensors. They give its costs, and can run again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardlang import _torch
from shardlang.core.layout import Layout
from shardlang.core.mesh import Mesh
from shardlang.rules.call import leaves, leaves_of
from shardlang.rules.costs import Work
from shardlang.rules.schemas import is_view
from shardlang.rules.table import TABLE
from shardlang.tensor.abstract import profiled
from shardlang.tensor.actions import LocalCall
from shardlang.tensor.random_keys import draws

Tensor = torch.Tensor
_ONE_RANK = Mesh(1)


class _Line(NamedTuple):
    call: LocalCall
    reads: list[int]
    makes: dict[int, int]  # by place among the leaves of what it returns


class Recording(_torch.TorchDispatchMode):
    """Tensors are known by number, the `inputs` first. A backward pass also reads those of its `forward` recording."""

    def __init__(self, inputs: Sequence[Tensor], forward: Recording | None) -> None:
        super().__init__()
        self.forward, self.count = forward, len(inputs)
        self.tensors, self.numbers = list(inputs), {id(tensor): i for i, tensor in enumerate(inputs)}
        self.lines: list[_Line] = []
        self.outputs: list[int] = []
        self.captured: list[int] = []  # the tensors that it was not given and did not make
        self.borrowed: dict[int, int] = {}  # the numbers that `forward` has for its own
        self.kept: set[int] = set()  # what backward borrows
        self.draws = self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with profiled(None):
            returned = op(*args, **kwargs or {})
            if self._is_paused or op.namespace in ("prim", "profiler"):
                return returned
            self.draws |= draws(op, args, kwargs or {})
            if op is torch.ops.aten.lift_fresh.default:  # `torch.tensor(data)`, whose data the line keeps
                self.add(LocalCall(torch.ops.aten.lift_fresh_copy.default, args), [], returned)
            elif returned is None or leaves_of(returned, Tensor):
                self.add(LocalCall.of(op, args, kwargs or {}, Tensor), leaves_of((args, kwargs), Tensor), returned)
            return returned

    def add(self, call: LocalCall, operands: Sequence[Tensor], returned: Any) -> None:
        reads, makes = list(map(self.number, operands)), {}
        for place, leaf in enumerate(leaves(returned)):
            if isinstance(leaf, Tensor) and id(leaf) not in self.numbers:
                makes[place] = self._new(leaf)
        self.lines.append(_Line(call, reads, makes))

    def number(self, tensor: Tensor) -> int:
        if id(tensor) not in self.numbers:
            number = self._new(tensor)
            if self.forward is not None and id(tensor) in self.forward.numbers:
                self.borrowed[number] = self.forward.numbers[id(tensor)]
                self.forward.kept.add(self.borrowed[number])
            else:
                self.captured.append(number)
        return self.numbers[id(tensor)]

    def _new(self, tensor: Tensor) -> int:
        self.numbers[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    @functools.cached_property
    def function(self) -> Callable[[Sequence[Tensor], Sequence[Tensor], Any], tuple[list[Tensor], dict[int, Tensor]]]:
        """`(inputs, captured, borrowed) -> (outputs, kept)`. It frees each value after its last use."""
        constants: dict[str, Any] = {"leaves": leaves}
        text = [f"[{_names(range(self.count))}] = inputs", f"[{_names(self.captured)}] = captured"]
        text += [f"v{own} = borrowed[{theirs}]" for own, theirs in self.borrowed.items()]
        for line, dead in zip(self.lines, self._last_uses(), strict=True):
            text.append(f"r = list(leaves({line.call.source([f'v{n}' for n in line.reads], constants)}))")
            text += [f"v{number} = r[{place}]" for place, number in line.makes.items()]
            text.append(f"del r, {_names(dead)}")
        text.append(f"return [{_names(self.outputs)}], {{{', '.join(f'{n}: v{n}' for n in self.kept)}}}")
        source = "\n    ".join(["def run(inputs, captured, borrowed):", *text])
        exec(compile(source, "<shardlang replay>", "exec"), constants)
        return constants["run"]

    def _last_uses(self) -> list[list[int]]:
        needed, found = {*self.outputs, *self.kept}, []
        for line in reversed(self.lines):
            found.append([n for n in dict.fromkeys([*line.reads, *line.makes.values()]) if n not in needed])
            needed.update(line.reads)
        return found[::-1]

    @functools.cached_property
    def work(self) -> Work:
        parts = []
        for line in self.lines:
            if isinstance(line.call.fn, _torch.OpOverload) and not is_view(line.call.fn):
                tensors = [self.tensors[number] for number in (*line.reads, *line.makes.values())]
                parts.append(
                    TABLE.lookup(line.call.fn).work([Layout.whole(t.shape, _ONE_RANK, t.dtype) for t in tensors])
                )
        return Work(sum(part.flops for part in parts), sum(part.traffic for part in parts))

    def peak_bytes(self) -> int:
        """The most memory that the tensors which it makes take at once."""
        outside = self._storages([*range(self.count), *self.captured, *self.borrowed])
        users: dict[int, set[int]] = {}
        now = peak = 0
        for line, dead in zip(self.lines, self._last_uses(), strict=True):
            for number in line.makes.values():
                ((storage, nbytes),) = self._storages([number]).items()
                if storage not in outside:
                    now += 0 if users.get(storage) else nbytes
                    users.setdefault(storage, set()).add(number)
            peak = max(peak, now)
            for number in dead:
                ((storage, nbytes),) = self._storages([number]).items()
                if number in users.get(storage, ()):
                    users[storage].remove(number)
                    now -= 0 if users[storage] else nbytes
        return peak

    def kept_bytes(self, moved: Sequence[int]) -> int:
        """The memory that it keeps for backward. An input counts if it is a copy that was `moved` for this call."""
        outside = self._storages([*(i for i in range(self.count) if i not in moved), *self.captured])
        return sum(nbytes for storage, nbytes in self._storages(list(self.kept)).items() if storage not in outside)

    def _storages(self, numbers: Sequence[int]) -> dict[int, int]:
        tensors = (self.tensors[number] for number in numbers)
        return {_torch.storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in tensors}


def _names(numbers: Any) -> str:
    return ", ".join(f"v{number}" for number in numbers)
