"""Changes that a function makes to the lists, dicts and objects among its arguments, such as filling a KV cache.

A trace runs on copies of those. What it changed in them counts among its results, and each call makes the same
changes to the caller's own.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardlang.jit import trees

_SEQUENCES = (list, collections.deque)
_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, *_SEQUENCES)


class Change(NamedTuple):
    holder: Any
    contents: Any  # all the items of a list; or the keys or attributes that have new values
    removed: tuple[Any, ...] = ()

    def apply(self) -> None:
        home = home_of(self.holder)
        if isinstance(home, _SEQUENCES):
            home.clear()
            home.extend(self.contents)
            return
        for key in self.removed:
            del home[key]
        for key, value in self.contents.items():
            home[key] = value


def holders_in(arguments: tuple[tuple, dict]) -> list[Any]:
    """The lists, dicts and objects among `(args, kwargs)`, in an order that depends only on their skeleton."""
    found, waiting = [], [*arguments[0], *arguments[1].values()]
    while waiting:
        value = waiting.pop()
        if isinstance(value, tuple):
            waiting += value
        elif type(value) in _CONTAINERS or trees.is_object(value):
            found.append(value)
            home = home_of(value)
            waiting += home if isinstance(home, _SEQUENCES) else home.values()
    return found


def changes_in(results: trees.Skeleton, holders: Sequence[Any]) -> list[Change]:
    """Those of a trace with these `results`, with None for each tensor."""
    return trees.unflatten(results, itertools.repeat(None), holders)[-1]


def changes_a_shared_holder(results: trees.Skeleton, holders: Sequence[Any]) -> bool:
    """Whether a trace with these `results` changes a holder that is there twice. It had a copy for each place."""
    counts = collections.Counter(map(id, holders))
    if len(counts) == len(holders):
        return False
    return any(counts[id(change.holder)] > 1 for change in changes_in(results, holders))


class Holders:
    """Those of a trace's arguments, and what they held before it."""

    def __init__(self, arguments: tuple[tuple, dict]) -> None:
        self.items = holders_in(arguments)
        self._before = [home_of(holder).copy() for holder in self.items]

    def take_changes(self) -> list[Change]:
        """What has changed since. The holders are then as they were."""
        changes = []
        for holder, before in zip(self.items, self._before, strict=True):
            now = home_of(holder)
            if isinstance(now, _SEQUENCES):
                if len(now) == len(before) and all(map(operator.is_, now, before)):
                    continue
                changes.append(Change(holder, list(now)))
                Change(holder, before).apply()
                continue
            new = {key: value for key, value in now.items() if key not in before or before[key] is not value}
            if new or len(now) != len(before):
                changes.append(Change(holder, new, tuple(key for key in before if key not in now)))
                now.clear()
                now.update(before)
        return changes


def call_on_copies(fn: Callable[..., Any], arguments: tuple[tuple, dict], copies: tuple[tuple, dict]) -> Any:
    """Call `fn` with `copies` of the `arguments`, which have the same skeleton, and pass on its changes to them."""
    holders = Holders(copies)
    result = fn(*copies[0], **copies[1])
    if changes := holders.take_changes():
        tensors, skeleton = trees.flatten((result, changes), holders.items)
        result, changes = trees.unflatten(skeleton, tensors, holders_in(arguments))
    for change in changes:
        change.apply()
    return result


def home_of(holder: Any) -> Any:
    return holder if isinstance(holder, (dict, *_SEQUENCES)) else vars(holder)
