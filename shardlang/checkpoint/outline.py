"""The dicts and lists of a saved state, so that an object can be given back entries that it does not have now.

A checkpoint's paths spell every dict key as a string, leave out empty dicts, and do not tell a tuple from a list.
So the save of an object has one more value, under `KEY`. It describes each such container, by its path.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from shardlang.checkpoint.state_dict import KeyPath, key_of
from shardlang.checkpoint.storage import Reader
from shardlang.core.errors import ShardingError

KEY = "shardlang containers"
_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?"
_LITERAL = re.compile(rf"{_NUMBER}|\(({_NUMBER}, ?)+({_NUMBER})?\)|None|True|False")


def describe(containers: Mapping[KeyPath, Any]) -> dict[KeyPath, Any]:
    """What is saved under `KEY`. A dict is a list of `(spelling, key)`, or `(spelling,)` if the key is an object."""
    found: dict[KeyPath, Any] = {}
    for path, container in containers.items():
        if isinstance(container, tuple):
            found[path] = (None,) * len(container)
        elif isinstance(container, Mapping) and not _is_told_by_paths(container):
            found[path] = [(str(key), key) if _is_plain(key) else (str(key),) for key in container]
    return found


def _is_told_by_paths(mapping: Mapping) -> bool:
    """An item that is a container may hold no values, and then the paths do not show its place in the order."""
    return {type(key) for key in mapping} == {str} and not any(isinstance(x, Mapping | list) for x in mapping.values())


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if type(key) is tuple else type(key) in (str, int, float, bool, type(None))


class Outline:
    def __init__(self, reader: Reader) -> None:
        self.is_exact = KEY in reader.entries
        self._described: dict[KeyPath, Any] = reader.value(KEY) if self.is_exact else {}
        self.leaves = {tuple(path): key for key, path in reader.paths.items() if key != KEY}
        self.guessed: list[str] = []  # the entries whose keys may have been strings
        self._children: dict[KeyPath, dict[str | int, None]] = defaultdict(dict)
        for path in (*self.leaves, *self._described):
            for depth, name in enumerate(path):
                self._children[path[:depth]][name] = None

    def children(self, path: KeyPath) -> list[str | int] | None:
        """The names in the container at `path`, which are numbers in a list. None if there is no container."""
        described = self._described.get(path)
        if isinstance(described, list):
            return [spelling for spelling, *_ in described]
        return list(self._children[path]) if path in self._children else None

    def is_tuple(self, path: KeyPath) -> bool:
        return isinstance(self._described.get(path), tuple)

    def keys(self, path: KeyPath, known: Mapping[str, Any]) -> list[Any]:
        """The keys of the dict at `path`. Some are `known` by their spelling."""
        described = {spelling: key for spelling, *key in self._described.get(path, ())}
        keys = []
        for name in map(str, self.children(path) or ()):
            if described.get(name):
                keys.append(described[name][0])
            elif name in known:
                keys.append(known[name])
            elif name in described:
                raise ShardingError(
                    f'the key of "{key_of((*path, name))}" was an object, which could only be made by running '
                    "code: add that key to the state before loading"
                )
            elif not self.is_exact and _LITERAL.fullmatch(name):
                self.guessed.append(key_of((*path, name)))
                keys.append(ast.literal_eval(name))
            else:
                keys.append(name)
        return keys
