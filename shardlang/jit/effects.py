"""What a traced function does to Python's state, where its program would not do the same."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from shardlang.core.errors import ShardingError
from shardlang.jit import trees
from shardlang.jit.captures import Captures, Place
from shardlang.jit.host_numbers import is_host_number
from shardlang.tensor.abstract import EscapedTensor


def name_of(place: Place) -> str:
    if isinstance(place.key, str):
        return "a variable" if place.key == "cell_contents" else repr(place.key)
    return f"an item of a {type(place.home).__name__}"


def numbers_at(places: Iterable[tuple[Any, Any]]) -> list[Place]:
    """Those of the places that now hold a Python number."""
    return [place for place in _as_they_are(places) if type(place.before) in (int, float)]


def keeps_traced(captures: Captures) -> bool:
    """Whether the finished trace has left its tensors or numbers, which have no values, inside some container."""
    values = [place.before for place in _as_they_are(place[:2] for place in captures.changed)]
    for container, before in captures.resized:
        old = set(map(id, _items(before)))
        values += [item for item in _items(container) if id(item) not in old]
    return any(map(_holds_traced, values))


def warn_of_lost_effects(captures: Captures) -> None:
    """`captures` are those of a second trace, so the function would make these changes at every call."""
    counters = [place for place in captures.changed if type(place.before) in (int, float)]
    # A module's own counter has a warning of its own, which says to make it a buffer.
    names = [name_of(place) for place in counters if not (isinstance(place.home, dict) and "training" in place.home)]
    names += [f"the length of a {type(container).__name__}" for container, _ in captures.resized]
    if names:
        text = f"under jit, the function changes {' and '.join(dict.fromkeys(names))} only while it is traced"
        warnings.warn(f"{text}: do that outside the function, or count in a tensor", stacklevel=7)


def generator_states() -> tuple:
    """Of Python's and NumPy's global random generators."""
    return random.getstate(), *(np.asarray(part).tobytes() for part in np.random.get_state())


def warn_of_draws(states_before: tuple) -> None:
    if generator_states() != states_before:
        text = "a traced function draws from Python's or NumPy's random generator, and its program keeps those numbers"
        warnings.warn(f"{text}: draw with PyTorch, or pass them in", stacklevel=1)


def _as_they_are(places: Iterable[tuple[Any, Any]]) -> list[Place]:
    found = []
    for home, key in places:
        if not isinstance(home, dict) or key in home:  # a `defaultdict` would make the item
            with contextlib.suppress(LookupError, AttributeError, ValueError):
                found.append(Place(home, key, home[key]))
    return found


def _items(container: Any) -> Iterable[Any]:
    if isinstance(container, np.ndarray):
        return ()
    return container.values() if isinstance(container, dict) else container


def _holds_traced(value: Any) -> bool:
    try:
        tensors, skeleton = trees.flatten(value)
    except ShardingError:  # it refers to itself
        return False
    return any(isinstance(x, EscapedTensor) for x in tensors) or any(map(is_host_number, trees.constants(skeleton)))
