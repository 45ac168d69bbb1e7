"""What a function reads besides its arguments: modules, its closure and globals, and their lists and dicts of tensors.

A tensor there is an input, looked up at each call. Anything else is a constant, compared at each call.
"""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import nn

_MODULE_PARTS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


class _Any:
    """In a snapshot, it stands for any value of a kind."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __eq__(self, other: object) -> bool:
        return isinstance(other, self.kind)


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
        self._watched: list[Any] = []  # dicts and lists, each compared whole with its snapshot
        self._snapshots: list[Any] = []
        self._variables: list[tuple[Any, str, dict[str, Any]]] = []  # a home, a name, and a snapshot of that

    def add(self, value: Any, name: str = "") -> None:
        """Look into a module, a function or another callable, and into those that it holds."""
        if id(value) in self._seen or not callable(value) or isinstance(value, type):
            return
        self._seen[id(value)] = value
        if isinstance(value, nn.Module):
            for home in (*(vars(value)[part] for part in _MODULE_PARTS), vars(value)):
                self._watch(home, name)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self.add(part)
        elif inspect.isfunction(value):
            cells = _Cells(dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)))
            names: list[tuple[Any, str]] = [(cells, key) for key, cell in cells.cells.items() if _is_set(cell)]
            names += [(value.__globals__, key) for key in _names(value.__code__) if key in value.__globals__]
            for home, key in names:
                self._variables.append((home, key, {key: self._look(home, key, "")}))
                if getattr(home[key], "__globals__", None) is value.__globals__:
                    self.add(home[key])
        elif isinstance(owner := value.__self__ if inspect.ismethod(value) else value, nn.Module):
            self.add(owner)
        elif isinstance(getattr(owner, "__dict__", None), dict):
            self._watch(vars(owner), name)

    def tensors(self) -> list[torch.Tensor] | None:
        """The tensors as they are now; None if anything else has changed."""
        try:
            same = self._snapshots == self._watched and all(old == {k: h[k]} for h, k, old in self._variables)
        except (KeyError, RuntimeError, ValueError):  # it is gone, or is now an array
            return None
        return self.originals() if same else None

    def originals(self) -> list[torch.Tensor]:
        """The tensors as they are now, whatever else has changed."""
        return list(map(operator.getitem, self.homes, self.keys))

    def assignments(self, is_traced: Callable[[Any], bool]) -> list[tuple[Any, Any, torch.Tensor]]:
        """Where the function has put a traced tensor of its own, such as a buffer's new value."""
        twins = {(id(h), key): twin for h, key, (_, twin) in zip(self.homes, self.keys, self._swapped, strict=True)}
        found = [(home, key, home[key]) for home, key, _ in self._places() if is_traced(home[key])]
        return [(home, key, value) for home, key, value in found if twins.get((id(home), key)) is not value]

    def restore(self, is_traced: Callable[[Any], bool]) -> None:
        """Leave no traced tensor behind, and stop watching the numbers that the function itself counts with."""
        for home, key, (real, _) in zip(self.homes, self.keys, self._swapped, strict=True):
            home[key] = real
        for home, key, snapshot in self._places():
            old = snapshot[key] if key in _keys(snapshot) else None
            if is_traced(home[key]):
                home[key] = old
            elif isinstance(old, int | float) and not isinstance(old, bool) and home[key] is not old:
                snapshot[key] = _Any(object)
                if isinstance(home, dict) and "training" in home:
                    warnings.warn(
                        f"under jit, a module's forward changes {key} only while it is traced: make it a buffer",
                        stacklevel=7,
                    )
        self._swapped, self._stand_in = [], None

    def _places(self) -> list[tuple[Any, Any, Any]]:
        pairs = zip(self._watched, self._snapshots, strict=True)
        return [(home, key, snapshot) for home, snapshot in pairs for key in _keys(home)] + self._variables

    def _watch(self, home: Any, name: str) -> None:
        if id(home) not in self._seen:
            self._seen[id(home)] = home
            snapshot = {key: self._look(home, key, name) for key in _keys(home)}
            self._watched.append(home)
            self._snapshots.append(snapshot if isinstance(home, dict) else list(snapshot.values()))

    def _look(self, home: Any, key: Any, prefix: str) -> Any:
        value, name = home[key], f"{prefix}.{key}".lstrip(".")
        if isinstance(value, nn.Module):
            self.add(value, name)
        elif isinstance(value, dict | list) and any(
            isinstance(value[k], torch.Tensor | nn.Module) for k in _keys(value)
        ):
            self._watch(value, name)
        if not isinstance(value, torch.Tensor):
            return value
        twin = self._stand_in(value, name)
        if twin is not value:
            home[key] = twin
            self.homes.append(home)
            self.keys.append(key)
            self._swapped.append((value, twin))
        return _Any(torch.Tensor)


def _keys(home: Any) -> Any:
    return home if isinstance(home, dict) else range(len(home))


def _is_set(cell: Any) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False


def _names(code: Any) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
