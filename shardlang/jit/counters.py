"""Numbers that a function counts up, and that a trace would otherwise take for constants.

The function is traced once more, with a `Count` in the place of each. That can only be added to, printed and compared,
and notes its comparisons. This serves two ends:

- A function may depend on its own counter, as in `if calls % 4 == 0`. Two traces in a row would not show that.
- A sliding-window cache counts its tokens in an integer. One program serves for as long as the comparisons hold.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs

from shardlang.jit import effects, trees
from shardlang.jit.holders import Change, changes_in, holders_in, home_of
from shardlang.jit.traces import first_difference


class _Comparison(NamedTuple):
    compare: Callable[[Any, Any], bool]
    left: Any
    right: Any
    outcome: bool


class Count:
    """Counter `number` as it came, plus `offset`. `traced` has the counters' values in the call that is traced."""

    __slots__ = ("comparisons", "number", "offset", "traced")

    def __init__(self, number: int, traced: Sequence[float], comparisons: list[_Comparison], offset: float = 0) -> None:
        self.number, self.traced, self.comparisons, self.offset = number, traced, comparisons, offset

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return Count(self.number, self.traced, self.comparisons, self.offset + other)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, int | float) else NotImplemented

    def _compared(self, compare: Callable[[Any, Any], bool], other: Any) -> bool:
        if not isinstance(other, int | float | Count):
            raise TypeError(f"a count cannot be compared with a {type(other).__name__}")
        outcome = compare(_value(self, self.traced), _value(other, self.traced))
        self.comparisons.append(_Comparison(compare, self, other, outcome))
        return outcome

    __eq__ = functools.partialmethod(_compared, operator.eq)
    __ne__ = functools.partialmethod(_compared, operator.ne)
    __lt__ = functools.partialmethod(_compared, operator.lt)
    __le__ = functools.partialmethod(_compared, operator.le)
    __gt__ = functools.partialmethod(_compared, operator.gt)
    __ge__ = functools.partialmethod(_compared, operator.ge)

    def __bool__(self) -> bool:
        return self._compared(operator.ne, 0)

    def __format__(self, spec: str) -> str:
        return format(_value(self, self.traced), spec)

    def __repr__(self) -> str:
        return repr(_value(self, self.traced))


def _value(number: Any, counters: Sequence[float]) -> Any:
    return counters[number.number] + number.offset if isinstance(number, Count) else number


def counter_read(traced: Any, trace_again: Callable[[], Any]) -> str | None:
    """The names of the numbers that a `traced` function changes at every call, if it also reads any of them.

    If it reads none, its program will leave out those changes, which gets a warning.
    """
    names = _counters_read(traced, trace_again)
    if names is None:
        effects.warn_of_lost_effects(traced.captures)
    return names


def _counters_read(traced: Any, trace_again: Callable[[], Any]) -> str | None:
    places = [place for place in traced.captures.changed if type(place.before) in (int, float)]
    places = [place for place in places if not isinstance(place.home, types.MappingProxyType)]  # a class is read-only
    if not places:
        return None
    values, comparisons = [place.before for place in places], list[_Comparison]()
    for number, place in enumerate(places):
        place.home[place.key] = Count(number, values, comparisons)
    try:
        trace_again().captures.undo_effects()
        if not comparisons:
            return None
    except Exception:  # the same trace has just worked with numbers
        pass
    finally:
        for place in places:
            place.home[place.key] = place.before
    return " or ".join(map(effects.name_of, places))


@attrs.frozen(eq=False)
class ArgumentCounters:
    """The integers in a call's arguments that its program adds to, and what it assumes of them."""

    places: Sequence[tuple[int, Any]]  # a holder's number, and a key in it
    comparisons: Sequence[_Comparison]
    skeleton: trees.Skeleton  # of the arguments, with any integers in those places

    def hold(self, holders: Sequence[Any]) -> bool:
        values = self._values(holders)
        return all(c.compare(_value(c.left, values), _value(c.right, values)) == c.outcome for c in self.comparisons)

    def resolved(self, changes: Sequence[Change], holders: Sequence[Any]) -> Sequence[Change]:
        """A call's new `changes`, with numbers for their counts."""
        values = self._values(holders)
        for contents in (change.contents for change in changes if isinstance(change.contents, dict)):
            contents.update({key: _value(value, values) for key, value in contents.items()})
        return changes

    def _values(self, holders: Sequence[Any]) -> list[int]:
        return [home_of(holders[number])[key] for number, key in self.places]


def for_any_counts(
    traced: Any, args: tuple, kwargs: dict, trace_again: Callable[[tuple, dict], Any]
) -> tuple[Any, ArgumentCounters | None]:
    """A trace that does the same, and holds for other values of the integers that it changes in its arguments.

    If there is none, `traced` itself.
    """
    if not trees.has_known(traced.skeleton):
        return traced, None
    copies = trees.unflatten(*reversed(trees.flatten((args, kwargs))))
    holders = holders_in(copies)
    numbers = {id(holder): number for number, holder in enumerate(holders)}
    places = [
        (numbers[id(change.holder)], key)
        for change, key, value in _assignments(traced, holders)
        if type(value) is int and type(home_of(change.holder).get(key)) is int
    ]
    if not places:
        return traced, None
    values, comparisons = [home_of(holders[number])[key] for number, key in places], list[_Comparison]()
    for i, (number, key) in enumerate(places):
        home_of(holders[number])[key] = Count(i, values, comparisons)
    try:
        general = trace_again(*copies)
    except Exception:  # it computes with a count
        return traced, None
    general.captures.undo_effects()
    returned = sum(isinstance(constant, Count) for constant in trees.constants(general.skeleton))
    assigned = sum(isinstance(value, Count) for _, _, value in _assignments(general, holders))
    if returned != assigned or first_difference(general.lines(), traced.lines()):
        return traced, None
    for number, key in places:
        home_of(holders[number])[key] = trees.AnyInteger()
    return general, ArgumentCounters(places, comparisons, trees.flatten(copies)[1])


def _assignments(traced: Any, holders: Sequence[Any]) -> list[tuple[Change, Any, Any]]:
    changes = [change for change in changes_in(traced.skeleton, holders) if isinstance(change.contents, dict)]
    return [(change, key, value) for change in changes for key, value in change.contents.items()]
