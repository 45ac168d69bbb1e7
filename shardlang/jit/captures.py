"""What a function reads besides its arguments: globals, closures and attributes, at any depth.

While the function is traced, each piece of code that starts to run says which names it mentions. Those names are
followed from the function and from every module that is called, through objects, lists and dicts. A tensor that is
found is an input: a stand-in takes its place during the trace, and it is looked up again at each call. Anything else
is a constant, and the trace holds only while it stays the same.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import dis
import functools
import itertools
import logging
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from shardlang import _torch
from shardlang.core.errors import ShardingError, is_library
from shardlang.tensor.abstract import EscapedTensor, profiled

MAX_ITEMS = 4096  # a longer list or dict is compared as a whole, and not looked into
MAX_ARRAY = 1 << 16  # elements. Of a larger NumPy array, only its identity is guarded.
MAX_DEPTH = 100
MAX_PLACES = 1 << 20
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
# What is read when something is called, by code that is not Python's.
_CALLED_THROUGH = ("__call__", "__func__", "__self__", "__wrapped__", "func", "args", "keywords")
_SCALARS = (int, float, complex, str, bytes, torch.device)
_MISSING = object()


class Place(NamedTuple):
    """`home[key]`, and what was there before the trace."""

    home: Any
    key: Any
    before: Any


@attrs.frozen(eq=False)
class _Slots:
    """The attributes of an object that keeps them outside a dict, such as a closure's cell."""

    owner: Any

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)


class Guards:
    """Says at each call, at the speed of a few loops in C, whether a trace's constants are still the same."""

    def __init__(
        self,
        tensors: list[Place],
        constants: list[Place],
        lengths: list[tuple[Any, int]],
        copies: list[tuple[Any, Any]],
    ) -> None:
        places = tensors + constants
        self._homes, self._keys, self._count = [p.home for p in places], [p.key for p in places], len(tensors)
        self._constants = [place.before for place in constants]
        self._empty = [container for container, length in lengths if not length]  # as most of a module's hooks are
        self._containers = [container for container, length in lengths if length]
        self._lengths = [length for _, length in lengths if length]
        self._copies = copies

    def tensors(self) -> list[torch.Tensor] | None:
        """The captured tensors as they are now; None if anything else has changed."""
        if any(self._empty) or list(map(len, self._containers)) != self._lengths:
            return None
        if not all(itertools.starmap(_equals, self._copies)):
            return None
        try:
            now: list[Any] = list(map(operator.getitem, self._homes, self._keys))
        except (LookupError, AttributeError, ValueError):
            return None
        tensors, constants = now[: self._count], now[self._count :]
        if any(map(operator.is_not, constants, self._constants)) and not all(map(_same, constants, self._constants)):
            return None
        return tensors if all(map(isinstance, tensors, itertools.repeat(torch.Tensor))) else None


class Captures:
    """The state that one trace finds. `stand_in(tensor, name)` gives what takes a tensor's place.

    It does not look into an object that the tracer `takes_over`.
    """

    def __init__(
        self, stand_in: Callable[[torch.Tensor, str], torch.Tensor], takes_over: Callable[[Any], bool]
    ) -> None:
        self.tensors: list[Place] = []
        self.changed: list[Place] = []  # by the function itself, other than by assigning tensors
        self.resized: list[tuple[Any, Any]] = []  # containers that it changed otherwise, each with a copy from before
        self._stand_in: Any = stand_in
        self._takes_over: Any = takes_over
        self._depth = 0
        self._stand_ins: list[torch.Tensor] = []
        self._constants: list[Place] = []
        self._containers: list[tuple[Any, Any]] = []  # each with a copy. Their items are places.
        self._opaque: list[tuple[Any, Any]] = []  # the same for sets, arrays and long containers, whose items are not
        self._seen: dict[Hashable, Any] = {}
        self._names = set(_CALLED_THROUGH)
        self._unnamed: dict[str, list[tuple[Any, str]]] = collections.defaultdict(list)  # homes, until a name is met
        self._not_run: dict[Any, list[types.FunctionType]] = collections.defaultdict(list)  # by their code

    @property
    def has_effects(self) -> bool:
        return bool(self.changed or self.resized)

    @contextlib.contextmanager
    def following(self, roots: Iterable[Any]) -> Iterator[None]:
        """Follow what the code of this thread reads in the block, starting from `roots`."""
        for root in roots:
            self.add(root)
        with register_module_forward_pre_hook(lambda module, _: self.add(module)), profiled(self._on_event):
            yield

    def add(self, value: Any, path: str = "") -> None:
        """Look into a value. `path` names it from the outermost module or variable."""
        if isinstance(value, (*_SCALARS, torch.Tensor, logging.Logger, dataclasses.Field)) or value is None:
            return
        if self._depth < MAX_DEPTH and self._is_new(value) and not self._takes_over(value):
            self._depth += 1
            self._add_contents(value, path)
            self._add_attributes(value, path)
            self._depth -= 1

    def assignments(self, is_traced: Callable[[Any], bool]) -> list[tuple[Any, Any, torch.Tensor]]:
        """Where the function has put a traced tensor, such as a buffer's new value, and that tensor."""
        found, shifted = [], self._shifted()
        for place, expected in self._during():
            now = _read(place)
            if now is not expected and is_traced(now) and id(place.home) not in shifted:
                found.append((place.home, place.key, now))
        for container, before in self._containers:
            if isinstance(container, dict):
                others = [key for key in container if (id(container), key) not in self._seen]
                changed = [key for key in others if container[key] is not before.get(key)]
                found += [(container, key, container[key]) for key in changed if is_traced(container[key])]
        return found

    def finish(self, is_traced: Callable[[Any], bool], is_temporary: Callable[[Any], bool]) -> None:
        """Put the real tensors back, take the assigned ones out, and note the function's other effects."""
        copies, shifted = {id(container): before for container, before in self._containers}, self._shifted()
        for home, key, _ in self.assignments(is_traced):
            if isinstance(home, dict) and id(home) in copies and key not in copies[id(home)]:
                del home[key]
            elif id(home) in copies:
                home[key] = copies[id(home)][key]
        # A module that is first met inside `functional_call` holds the trace's own tensors for that call only.
        self._constants = [place for place in self._constants if not is_temporary(place.before)]
        real = {id(stand_in): place.before for place, stand_in in zip(self.tensors, self._stand_ins, strict=True)}
        for container in shifted.values():
            for i, item in enumerate(list(container)):
                container[i] = real.get(id(item), item)
        for place, expected in self._during():
            now = _read(place)
            if id(place.home) in shifted or now is place.before:
                continue
            if is_traced(now):
                place.home[place.key] = place.before
            elif not _same(now, expected):
                self.changed.append(place)
        self.resized = [pair for pair in self._containers if len(pair[0]) != len(pair[1])]
        self.resized += [pair for pair in self._opaque if not _equals(*pair)]
        self._stand_in, self._takes_over, self._stand_ins, self._seen = None, None, [], {}
        self._unnamed.clear()

    def undo_effects(self) -> None:
        for container, before in self.resized:
            if isinstance(container, np.ndarray):
                container[...] = before
            else:
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(before)
        for place in self.changed:
            with contextlib.suppress(TypeError):  # a class's dict cannot be written to
                place.home[place.key] = place.before

    def guards(self) -> Guards:
        """They leave out what the function itself changes, such as a counter."""
        own = {id(container) for container, _ in self.resized}
        changed = set(map(id, self.changed))
        constants = [p for p in self._constants if id(p) not in changed and (id(p.home) not in own or _has(p))]
        lengths = [(container, len(before)) for container, before in self._containers if id(container) not in own]
        return Guards(self.tensors, constants, lengths, [pair for pair in self._opaque if id(pair[0]) not in own])

    def release(self) -> None:
        """Keep none of the tensors that it found alive."""
        self.tensors, self.changed, self.resized, self._containers, self._opaque = [], [], [], [], []

    def _during(self) -> Iterator[tuple[Place, Any]]:
        """Each place, and what it held when the function could first read it."""
        yield from list(zip(self.tensors, self._stand_ins, strict=True))
        yield from [(place, place.before) for place in self._constants]

    def _shifted(self) -> dict[int, Any]:
        """The lists whose length has changed, so that their places mean nothing any more."""
        lists = (pair for pair in self._containers if not isinstance(pair[0], dict))
        return {id(container): container for container, before in lists if len(container) != len(before)}

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if event != "call" or code.co_filename == __file__ or not self._is_new(code):
            return
        for name in (*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))):
            self._mention(name)
        self._add_closures(code)
        if not is_library(code.co_filename):
            for step in dis.get_instructions(code):
                if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL") and step.argval in frame.f_globals:
                    self._look(frame.f_globals, step.argval, "")

    def _mention(self, name: str) -> None:
        self._names.add(name)
        for home, path in self._unnamed.pop(name, ()):
            self._look(home, name, path)

    def _add_contents(self, value: Any, path: str) -> None:
        if isinstance(value, nn.Module):  # first, so that parameters get their usual names
            for part in _MODULE_PARTS:
                self.add(vars(value)[part], path)
        if isinstance(value, tuple | frozenset):
            for item in value:
                self.add(item, path)
        elif _is_container(value) and len(value) <= MAX_ITEMS:
            self._containers.append((value, _snapshot(value)))
            for key in _keys(value):
                self._look(value, key, path)
        elif (
            _is_container(value)
            or isinstance(value, set | bytearray)
            or (isinstance(value, np.ndarray) and value.size <= MAX_ARRAY)
        ):
            self._opaque.append((value, _snapshot(value)))
        elif isinstance(value, types.FunctionType):
            self._not_run[value.__code__].append(value)
            if id(value.__code__) in self._seen:
                self._add_closures(value.__code__)

    def _add_closures(self, code: types.CodeType) -> None:
        for function in self._not_run.pop(code, ()):
            self.add(function.__defaults__)
            self.add(function.__kwdefaults__)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if self._is_new(cell):
                    self._look(_Slots(cell), "cell_contents", "", name)

    def _add_attributes(self, value: Any, path: str) -> None:
        kind: Any = type(value)
        if kind is collections.OrderedDict and not vars(value):  # every module has several, for its hooks
            return
        if isinstance(value, type | types.ModuleType):
            if _is_users(value):
                self._add_named(vars(value), vars(value), path)
                self.add(getattr(value, "__bases__", None))
            return
        if kind.__module__.startswith("shardlang."):  # of a jitted function, only what it wraps can change
            return self.add(getattr(value, "__wrapped__", None), path)
        self.add(kind)
        self._add_named(_Slots(value), _slot_names(kind), path)
        attributes = vars(value) if any("__dict__" in vars(base) for base in kind.__mro__) else None
        if isinstance(attributes, dict) and self._is_new(attributes):
            self._containers.append((attributes, dict(attributes)))
            computes_names = isinstance(kind.__getattribute__, types.FunctionType)  # as transformers' configurations do
            unread = _torch.MODULE_BOOKKEEPING if isinstance(value, nn.Module) else ()
            self._add_named(attributes, [name for name in attributes if name not in unread], path, computes_names)

    def _add_named(self, home: Any, names: Iterable[str], path: str, everything: bool = False) -> None:
        for name in list(names):
            if everything or name in self._names:
                self._look(home, name, path)
            else:
                self._unnamed[name].append((home, path))

    def _look(self, home: Any, key: Any, prefix: str, name: str = "") -> None:
        value = _read(Place(home, key, None))
        if value is _MISSING or (id(home), key) in self._seen:
            return
        self._seen[id(home), key] = home
        if len(self._seen) > MAX_PLACES:
            raise ShardingError(f"jit cannot guard more than {MAX_PLACES:,} values: pass in what the function reads")
        path = f"{prefix}.{name or key}".lstrip(".")
        is_input = isinstance(value, torch.Tensor) and not isinstance(value, EscapedTensor) and _is_writable(home)
        stand_in = self._stand_in(value, path) if is_input else value
        if stand_in is value:
            self._constants.append(Place(home, key, value))
        else:
            self.tensors.append(Place(home, key, value))
            self._stand_ins.append(stand_in)
            home[key] = stand_in
        if isinstance(value, str):  # it may be given to `getattr`
            self._mention(value)
        self.add(value, path)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new


def _read(place: Place) -> Any:
    try:
        return place.home[place.key]
    except (LookupError, AttributeError, ValueError):
        return _MISSING


def _has(place: Place) -> bool:
    return _read(place) is place.before


def _same(first: Any, second: Any) -> bool:
    """Equal scalars count as one, but 1 is not 1.0, and 0.0 is not -0.0."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is tuple:
        return len(first) == len(second) and all(map(_same, first, second))
    return isinstance(first, _SCALARS) and repr(first) == repr(second)


def _equals(container: Any, before: Any) -> bool:
    if isinstance(container, np.ndarray):
        return container.shape == before.shape and np.asarray(container).tobytes() == np.asarray(before).tobytes()
    if isinstance(container, dict):
        return container.keys() == before.keys() and all(map(operator.is_, container.values(), before.values()))
    if isinstance(container, set | bytearray):
        return container == before
    return len(container) == len(before) and all(map(operator.is_, container, before))


def _is_container(value: Any) -> bool:
    """A list, a deque or a dict, unless it computes its items."""
    kinds = list | dict | collections.deque
    return isinstance(value, kinds) and not isinstance(type(value).__getitem__, types.FunctionType)


def _snapshot(container: Any) -> Any:
    """`copy.copy` would fill a dict's subclass through its `__setitem__`, which may change the keys."""
    return dict(container) if isinstance(container, dict) else copy.copy(container)


def _keys(container: Any) -> list[Any]:
    return list(container if isinstance(container, dict) else range(len(container)))


def _is_writable(home: Any) -> bool:
    """A tensor elsewhere is guarded like a constant, and the tracer meets it as an operand."""
    return _is_container(home) or (isinstance(home, _Slots) and isinstance(home.owner, types.CellType))


def _is_users(value: type | types.ModuleType) -> bool:
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    return not is_library(vars(module).get("__file__") or "<frozen")


@functools.lru_cache(maxsize=1024)
def _slot_names(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    names = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
    return [name for name in names if not name.startswith("__") or name in _CALLED_THROUGH]
