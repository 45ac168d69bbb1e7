"""The text of a spec: the printer and the parser.

    spec    = entry* ("+P" axes (":" reduction)?)*
    entry   = "R" | "S" axes | "..." | "(" factor ("*" factor)* ")"
    factor  = size | ("R" | "S" axes) (":" size)?
    axes    = digit+ | "{" (number | name) ("," (number | name))* "}"

Letter case, blanks, commas between entries and brackets around the list make no difference.
"""

from __future__ import annotations

import difflib
import re
from types import EllipsisType
from typing import NamedTuple, TypeAlias

from shardlang.core.errors import ShardingError, pointing
from shardlang.core.mesh import Mesh

MAX_TEXT = 4096
MAX_DIMS = 64
MAX_FACTORS = 32
MAX_DIGITS = 18
REDUCTIONS = ("sum", "max", "min")

Axis: TypeAlias = int | str


class Part(NamedTuple):
    """One factor of a dimension as it is written: its size may be left out, its axes may be names."""

    size: int | None
    axes: tuple[Axis, ...]


Entry: TypeAlias = tuple[Part, ...] | EllipsisType


def write(dims: tuple[Entry, ...], pending: tuple[Axis, ...], reduction: str) -> str:
    text = "".join(map(_write_entry, dims))
    if pending:
        text += "+P" + write_axes(pending) + ("" if reduction == "sum" else f":{reduction}")
    return text


def write_axes(axes: tuple[Axis, ...]) -> str:
    if all(isinstance(axis, int) and axis < 10 for axis in axes):
        return "".join(map(str, axes))
    return "{" + ",".join(map(str, axes)) + "}"


def _write_entry(entry: Entry) -> str:
    if isinstance(entry, EllipsisType):
        return "..."
    text = "*".join(map(_write_part, entry))
    return text if len(entry) == 1 and entry[0].size is None else f"({text})"


def _write_part(part: Part) -> str:
    if not part.axes:
        return "R" if part.size is None else str(part.size)
    return "S" + write_axes(part.axes) + ("" if part.size is None else f":{part.size}")


class Parser:
    """Reads one spec. Given a mesh, it also checks the axes and turns their names into numbers."""

    def __init__(self, text: str, mesh: Mesh | None) -> None:
        if len(text) > MAX_TEXT:
            raise ShardingError(f"a spec has at most {MAX_TEXT} characters, and this one has {len(text):,}")
        self.text, self.mesh, self.at = text, mesh, 0
        self.dims: list[Entry] = []
        self.uses: dict[Axis, str] = {}

    def parse(self) -> tuple[tuple[Entry, ...], tuple[Axis, ...], str]:
        opener = self.take(r"\[|\((?=(?:[^(){}]|\{[^{}]*\})*,)")
        while not self.sees(r"\Z|[+\])]"):
            self.dims.append(self.entry())
            self.take("[,;]")
            if len(self.dims) > MAX_DIMS:
                raise self.fail("is too long", "too many", f"A spec has at most {MAX_DIMS} dimensions.")
        closer = r"\]" if opener == "[" else r"\)"
        closed = not opener or self.take(closer)
        pending, reduction = self.pending()
        if not (closed or self.take(closer)):
            raise self.fail("is not closed", f"expected {closer[1]}", "Close the bracket, or leave it out.")
        if not self.sees(r"\Z"):
            raise self.fail("has text left over", "unexpected", 'Dimensions come first, as in "S0R+P1".')
        return tuple(self.dims), pending, reduction

    def entry(self) -> Entry:
        if self.sees(r"\.\.\.|…") and ... in self.dims:
            raise self.fail("has two ellipses", "the second one", "Keep one, and write R for the others.")
        if self.take(r"\.\.\.|…"):
            return ...
        if not self.take(r"\("):
            return (Part(None, self.split()),)
        parts: list[Part] = []
        while not parts or self.take("[*×x]"):
            self.sees("")
            start = self.at
            parts.append(self.part())
            if sum(part.size is None for part in parts) > 1:
                advice = 'All factors but one must state their size, as in "(S0:4*S1)".'
                raise self.fail("leaves two factor sizes open", "needs a size", advice, start)
            if len(parts) > MAX_FACTORS:
                raise self.fail("is too long", "too many", f"A dimension has at most {MAX_FACTORS} factors.")
        if not self.take(r"\)"):
            raise self.fail("has an unfinished dimension", "expected * or )", 'Write factors as "(3*S1*64)".')
        return tuple(parts)

    def part(self) -> Part:
        if self.sees("[0-9]"):
            return Part(self.size(), ())
        axes = self.split()
        return Part(self.size() if self.take(":") else None, axes)

    def size(self) -> int:
        digits = self.take("[0-9]+")
        if not digits or len(digits) > MAX_DIGITS or not int(digits):
            advice = f"A size is a whole number from 1, of at most {MAX_DIGITS} digits."
            raise self.fail("has a bad factor size", "expected a size", advice, self.at - len(digits))
        return int(digits)

    def split(self) -> tuple[Axis, ...]:
        if self.sees("shard|replicate|partial"):
            advice = 'Write an entry per tensor dimension, with mesh axes as digits: Shard(1) on axis 0 is "RS0".'
            raise self.fail("uses DTensor's notation", "expected R or S", advice)
        if self.take("r"):
            return ()
        if self.take("s"):
            return self.axes("S", f"already splits dimension {len(self.dims)}")
        advice = 'Each dimension is R (whole), S and its mesh axes, or factors in parentheses: try "S0R".'
        if self.sees("p"):
            advice = 'A pending reduction follows the dimensions after a plus, as in "RR+P0".'
        raise self.fail("has no such entry", "expected R, S, ... or (", advice)

    def pending(self) -> tuple[tuple[Axis, ...], str]:
        axes: tuple[Axis, ...] = ()
        reduction = "sum"
        while self.take(r"\+"):
            if not self.take("p"):
                raise self.fail("has no P after its plus", "expected P", 'Write it as in "RR+P0".')
            more = self.axes("P", "already has a pending reduction")
            word = self.take(r"\w*") if self.take(":") else None
            kind, start = "sum" if word is None else word.lower(), self.at - len(word or "")
            if kind not in REDUCTIONS:
                raise self.fail("has an unknown reduction", "unknown", "Use sum, max or min.", start)
            if axes and kind != reduction:
                advice = "A spec has one kind: finish one reduction first."
                raise self.fail(f"mixes {reduction} and {kind}", "a second kind", advice, start)
            axes, reduction = axes + more, kind
        return axes, reduction

    def axes(self, letter: str, use: str) -> tuple[Axis, ...]:
        if digits := self.take("[0-9]+"):
            return tuple(self.axis(d, self.at - len(digits) + i, use) for i, d in enumerate(digits))
        advice = f'Give axes by number, "{letter}0", or by name, "{letter}{{dp}}".'
        if not self.take(r"\{"):
            raise self.fail(f"has no mesh axis after {letter}", "expected a digit or {", advice)
        axes: list[Axis] = []
        while not axes or self.take(","):
            word = self.take(r"[^\s,{}]*")
            if not (word.isidentifier() or re.fullmatch("[0-9]{1,9}", word)):
                raise self.fail("has a bad axis", "expected a name or a number", advice, self.at - len(word))
            axes.append(self.axis(word, self.at - len(word), use))
        if not self.take(r"\}"):
            raise self.fail("is not closed", "expected }", advice)
        return tuple(axes)

    def axis(self, word: str, start: int, use: str) -> Axis:
        axis: Axis = word if word.isidentifier() else int(word)
        if self.mesh is not None:
            names = self.mesh.names or ()
            if axis in names:
                axis = names.index(word)
            elif isinstance(axis, str) or axis >= self.mesh.ndim:
                problem = f"uses mesh axis {word}, which {self.mesh} lacks"
                raise self.fail(problem, "no such axis", self.suggest(word, start), start)
        if axis in self.uses:
            raise self.fail(f"uses mesh axis {word} twice", self.uses[axis], self.suggest(word, start), start)
        self.uses[axis] = use
        return axis

    def suggest(self, word: str, start: int) -> str:
        """Advice for a wrong axis: the same text with a free axis in its place, if that parses."""
        mesh = self.mesh
        free = [a for a in range(mesh.ndim if mesh else 10) if a not in self.uses]
        if mesh and word.isidentifier():
            free.sort(key=lambda a: -difflib.SequenceMatcher(None, word.lower(), mesh.label(a).lower()).ratio())
        for axis in free:
            label = mesh.label(axis) if mesh and word.isidentifier() else str(axis)
            fixed = self.text[:start] + label + self.text[start + len(word) :]
            if _parses(fixed, mesh):
                named = f" ({mesh.label(axis)})" if mesh and mesh.names else ""
                return f'{mesh or "This spec"} has axis {axis}{named} free: try "{fixed}".'
        known = f"{mesh} has axes 0 to {mesh.ndim - 1}, and each" if mesh else "Each mesh axis"
        return f"{known} can be used once: write R for a dimension that is left whole."

    def sees(self, pattern: str) -> re.Match[str] | None:
        while self.at < len(self.text) and (self.text[self.at].isspace() or self.text[self.at] == "\ufeff"):
            self.at += 1
        return re.compile(pattern, re.IGNORECASE).match(self.text, self.at)

    def take(self, pattern: str) -> str:
        match = self.sees(pattern)
        if match is None:
            return ""
        self.at = match.end()
        return match.group()

    def fail(self, problem: str, label: str, advice: str, at: int | None = None) -> ShardingError:
        shown = " ".join(self.text[:120].split())
        return pointing(f'spec "{shown}" {problem}', self.text, self.at if at is None else at, label, advice)


class _Trial(Parser):
    def suggest(self, word: str, start: int) -> str:
        return ""


def _parses(text: str, mesh: Mesh | None) -> bool:
    try:
        _Trial(text, mesh).parse()
    except ShardingError:
        return False
    return True
