"""Whether a training step depends on a number that it changes, as in `if calls % 4 == 0: optimizer.step()`.

Two traces in a row would not show that. So it is traced once more, with each such number replaced by an object that
can only be added to and printed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardlang.jit.steps import Step


class _Count:
    def __add__(self, other: Any) -> Any:
        return self if isinstance(other, int | float | _Count) else NotImplemented

    __radd__ = __sub__ = __add__

    def __format__(self, spec: str) -> str:
        return "?"

    def __eq__(self, other: object) -> bool:
        raise TypeError("a count was compared")

    def __bool__(self) -> bool:
        raise TypeError("a count was tested")


def counter_read(step: Step, trace_again: Callable[[], Any]) -> str | None:
    """The names of the numbers that the `step` changes, if it also reads any of them."""
    places = [place for place in step.captures.changed if type(place.before) in (int, float)]
    if not places:
        return None
    for place in places:
        place.home[place.key] = _Count()
    try:
        trace_again().captures.undo_effects()
    except Exception:  # the same trace has just worked with numbers
        return " or ".join("a variable" if place.key == "cell_contents" else repr(place.key) for place in places)
    finally:
        for place in places:
            place.home[place.key] = place.before
    return None
