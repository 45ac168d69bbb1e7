"""What a function reads besides its arguments: modules, and the variables of its own closure and globals.

A tensor there is an input, looked up at each call. Anything else is a constant, compared at each call.
"""

from __future__ import annotations

import dis
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import nn

_MODULE_PARTS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


class _AnyTensor:
    def __eq__(self, other: object) -> bool:
        return isinstance(other, torch.Tensor)


@attrs.frozen
class _Cells:
    """A closure, with a dict's indexing."""

    cells: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.cells[name].cell_contents

    def __setitem__(self, name: str, value: Any) -> None:
        self.cells[name].cell_contents = value


class Captures:
    """While a trace runs, each tensor that is found is replaced by `stand_in(tensor, name)`."""

    def __init__(self, stand_in: Callable[[torch.Tensor, str], torch.Tensor]) -> None:
        self.homes: list[Any] = []  # the tensors are `homes[i][keys[i]]`
        self.keys: list[Any] = []
        self._stand_in: Any = stand_in
        self._swapped: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._seen: dict[int, Any] = {}
        self._dicts: list[dict] = []
        self._snapshots: list[dict] = []
        self._variables: list[tuple[Any, str, Any]] = []

    def add(self, value: Any, name: str = "") -> None:
        """Look into a module or a function, and into those that it holds."""
        if id(value) in self._seen or not callable(value):
            return
        self._seen[id(value)] = value
        if isinstance(value, nn.Module):
            for home in (vars(value), *(vars(value)[part] for part in _MODULE_PARTS)):
                snapshot = {key: self._look(home, key, name) for key in home}
                self._dicts.append(home)
                self._snapshots.append(snapshot)
        elif inspect.ismethod(value):
            self.add(value.__self__)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self.add(part)
        elif inspect.isfunction(value):
            cells = _Cells(dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)))
            names: list[tuple[Any, str]] = [(cells, key) for key, cell in cells.cells.items() if cell != type(cell)()]
            names += [(value.__globals__, key) for key in _names(value.__code__) if key in value.__globals__]
            for home, key in names:
                self._variables.append((home, key, self._look(home, key, "")))
                if getattr(home[key], "__globals__", None) is value.__globals__:
                    self.add(home[key])

    def tensors(self) -> list[torch.Tensor] | None:
        """The tensors as they are now; None if anything else has changed."""
        try:
            same = self._snapshots == self._dicts and all(old is h[k] or old == h[k] for h, k, old in self._variables)
        except (KeyError, RuntimeError, ValueError):  # it is gone, or is now an array
            return None
        return self.originals() if same else None

    def originals(self) -> list[torch.Tensor]:
        """The tensors as they are now, whatever else has changed."""
        return list(map(operator.getitem, self.homes, self.keys))

    def assignments(self, is_traced: Callable[[Any], bool]) -> list[tuple[Any, Any, torch.Tensor]]:
        """Where the function has put a traced tensor of its own, such as a buffer's new value."""
        twins = {(id(h), key): twin for h, key, (_, twin) in zip(self.homes, self.keys, self._swapped, strict=True)}
        return [
            (h, key, h[key])
            for h, key, _ in self._places()
            if is_traced(h[key]) and twins.get((id(h), key)) is not h[key]
        ]

    def restore(self, is_traced: Callable[[Any], bool]) -> None:
        """Leave no traced tensor behind."""
        for home, key, (real, _) in zip(self.homes, self.keys, self._swapped, strict=True):
            home[key] = real
        for home, key, old in self._places():
            if is_traced(home[key]):
                home[key] = old
        self._swapped, self._stand_in = [], None

    def _places(self) -> list[tuple[Any, Any, Any]]:
        pairs = zip(self._dicts, self._snapshots, strict=True)
        return [(home, key, old.get(key)) for home, old in pairs for key in home] + self._variables

    def _look(self, home: Any, key: Any, prefix: str) -> Any:
        value, name = home[key], f"{prefix}.{key}".lstrip(".")
        if isinstance(value, nn.Module):
            self.add(value, name)
        if not isinstance(value, torch.Tensor):
            return value
        twin = self._stand_in(value, name)
        if twin is not value:
            home[key] = twin
            self.homes.append(home)
            self.keys.append(key)
            self._swapped.append((value, twin))
        return _AnyTensor()


def _names(code: Any) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
