"""The text of a solution: `name = value` lines in sections. A spec file is the same with no header.

shardlang solution 1
mesh = dp=8,tp=8
[specs]
model.layers.*.mlp.up_proj.weight = S1R
[nodes]
model.layers.*.mlp.up_proj mm#0 = S0R x RS1

Format 2 adds one line to the header, `fully_sharded = dp`. Format 3 adds `compute_dtype = bfloat16`,
`reduce_dtype = float32`, and a budget: `memory = 50GiB`, with its `hardware` and `loss_only`.
A solution is written in the lowest format that can state it.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from shardlang.auto.step import Estimate
from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Link, Mesh
from shardlang.core.spec import Spec, resolve
from shardlang.core.text import read_bytes, read_mesh
from shardlang.nn.modules import Axes, axis_numbers
from shardlang.nn.precision import read_dtype
from shardlang.rules.costs import Hardware
from shardlang.rules.traits import Precision

MAX_BYTES = 8 << 20
_SECTIONS = ("specs", "inputs", "outputs", "nodes", "estimate")
_BUDGET = ("memory", "hardware", "loss_only")
_HEADERS = {"1": ("mesh", "ranks", "links"), "2": ("mesh", "ranks", "links", "fully_sharded")}  # by format
_HEADERS["3"] = (*_HEADERS["2"], *Precision._fields, *_BUDGET)
_NO_AXES = "()"
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_FOREIGN_COMMENT = re.compile(rf"""{_QUOTED}|'[^']*'|(^(?:;|--|%|<!--)(?=.*\w)|(?<![\w.*])(?://|/\*))""")
_LINE = re.compile(rf"({_QUOTED}|'[^']*'|[^=:,;\t{{]+)\s*[=:,;\t](.*)|(\S+)\s+(.*)")


def write(
    mesh: Mesh,
    sections: Mapping[str, Any],
    estimate: Estimate | None,
    gap: float | None,
    fully_sharded: Axes | None,
    options: list[str],
) -> str:
    """`options` are the lines of the header that format 3 adds."""
    version = "3" if options else "1" if fully_sharded is None else "2"
    axes = ",".join(f"{name}={size}" for name, size in zip(mesh.names or (), mesh.shape, strict=False))
    lines = [f"shardlang solution {version}", f"mesh = {axes or 'x'.join(map(str, mesh.shape))}"]
    if mesh.ranks_given:
        lines.append(f"ranks = {' '.join(map(str, mesh.ranks))}")
    lines += [
        f"links = {', '.join(f'{link.latency} {link.bandwidth}' for link in mesh.links)}  # seconds, bytes a second"
    ]
    if fully_sharded is not None:
        lines.append(f"fully_sharded = {', '.join(map(mesh.label, axis_numbers(fully_sharded, mesh))) or _NO_AXES}")
    lines += options
    if estimate:
        runs = (f"{len(list(same))}*{size}" for size, same in itertools.groupby(estimate.received))
        figures = attrs.asdict(estimate) | {"received": " ".join(runs)} | ({} if gap is None else {"gap": gap})
        sections = {**sections, "estimate": figures}
    for title, entries in sections.items():
        lines += ["", f"[{title}]"] if entries or (title == "nodes" and entries is not None) else []
        for name, value in (entries or {}).items():
            bare = re.fullmatch(r"[\w.* ]+(#[0-9]+)?", name) and name.lower() not in _HEADERS[version]
            lines.append(f"{name if bare else json.dumps(name)} = {value}")
    return "\n".join(lines) + "\n"


def write_precision(precision: Precision) -> list[str]:
    return [f"{name} = {str(dtype).removeprefix('torch.')}" for name, dtype in precision._asdict().items() if dtype]


def write_budget(memory: int | None, hardware: Hardware | None, loss_only: bool) -> list[str]:
    lines = [] if memory is None else [f"memory = {memory}"]
    if hardware is not None:
        figures = " ".join(str(float(figure)) for figure in attrs.astuple(hardware))
        lines.append(f"hardware = {figures}  # flops, bytes a second, optimizer states")
    if loss_only:
        lines.append("loss_only = true")
    return lines


def _read_budget(name: str, text: str) -> Any:
    if name == "memory":
        return read_bytes(text)
    if name == "hardware":
        return Hardware(*map(float, text.replace(",", " ").split()))
    if text.lower() not in ("true", "false"):
        raise ShardingError(f'loss_only is true or false, not "{text[:40]}"')
    return text.lower() == "true"


def write_node(inputs: Any, outputs: Any) -> str:
    sides = [" x ".join(str(layout.spec) or "()" for layout in side) for side in (inputs, outputs) if side]
    return " -> ".join(sides)


def read_node(text: str, mesh: Mesh | None = None) -> tuple[list[Spec], list[Spec]]:
    """The specs of an op's operands, and of its results if those do not follow."""
    sides = [re.split(r"\s+[xX×]\s+", side.strip()) if side else [] for side in text.partition("->")[::2]]
    inputs, outputs = ([resolve("" if part == "()" else part, mesh) for part in side] for side in sides)
    return inputs, outputs


def read_axes(text: str, mesh: Mesh) -> tuple[int, ...]:
    """Mesh axes by number or name, such as `0,1` or `dp`. `()` is none."""
    words = [] if text.strip() == _NO_AXES else text.replace(",", " ").split() or [text]
    return axis_numbers([int(word) if re.fullmatch("[0-9]{1,9}", word) else word for word in words], mesh)


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) <= MAX_BYTES:
            return data.decode("utf-8-sig")
    except OSError as error:
        raise ShardingError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ShardingError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    raise ShardingError(f"{path} is larger than {MAX_BYTES >> 20} MiB, which no spec file is: use patterns with *")


def read(text: str, source: str, mesh: Mesh | None) -> dict[str, Any]:
    """The fields of a `Solution`. `mesh` takes the place of the file's own."""
    sections = _sections(text, source)
    header, figures = sections.pop("header"), sections.pop("estimate", None)
    with _at(source, _first_line(header)):
        mesh = _mesh({name: entry.value for name, entry in header.items()}, mesh)
    fields: dict[str, Any] = {"mesh": mesh}
    if storage := header.get("fully_sharded"):
        with _at(source, storage.number):  # names are those of the file's own mesh, if that has any
            own = read_mesh(header["mesh"].value) if "mesh" in header else mesh
            fields["fully_sharded"] = read_axes(storage.value, own if own.names else mesh)
    for name in header.keys() & set(Precision._fields):
        with _at(source, header[name].number):
            fields[name] = read_dtype(header[name].value, name)
    for name in header.keys() & set(_BUDGET):
        with _at(source, header[name].number):
            fields[name] = _read_budget(name, header[name].value)
    for section, entries in sections.items():
        fields[section] = {}
        for name, (number, value) in entries.items():
            with _at(source, number):
                (read_node if section == "nodes" else resolve)(value, mesh)
            fields[section][name] = value if section == "nodes" else Spec.parse(value)
    if figures:
        with _at(source, _first_line(figures)):
            fields |= _estimate({name: entry.value for name, entry in figures.items()}, mesh)
    if not any(sections.values()):
        advice = "write lines like  *.weight = S0R"
        warnings.warn(f"{source} has no specs, so everything will be replicated: {advice}", stacklevel=3)
    return fields


class _Entry(NamedTuple):
    number: int  # of its line
    value: str


def _sections(text: str, source: str) -> dict[str, dict[str, _Entry]]:
    sections: dict[str, dict[str, _Entry]] = {"specs": {}, "header": {}}
    section, keys = "specs", _HEADERS["1"]
    for number, line in _lines(text, source):
        with _at(source, number):
            if version := re.fullmatch(r"shardlang\s+solution\s+(\S+)", line, re.I):
                if version[1] not in _HEADERS:
                    raise ShardingError(
                        f"the format is version {version[1][:20]}, and this release reads 1 to 3: upgrade shardlang"
                    )
                keys = _HEADERS[version[1]]
            elif title := re.fullmatch(r"\[\s*(\w+)\s*\]", line):
                if (section := title[1].lower()) not in _SECTIONS:
                    raise ShardingError(f"there is no section [{title[1][:40]}]: use one of {', '.join(_SECTIONS)}")
                sections.setdefault(section, {})
            elif match := _LINE.fullmatch(line):
                home, name, value = section, _unquoted(match[1] or match[3]), _unquoted(match[2] or match[4] or "")
                opening = section == "specs" and not sections["specs"]
                if opening and name.lower() in keys and line.lower().startswith(keys):  # quoted, it is a pattern
                    home, name = "header", name.lower()
                earlier = sections[home].setdefault(name, _Entry(number, value))
                if earlier.value != value:
                    raise ShardingError(f'"{name[:80]}" already has another value, on line {earlier.number}: keep one')
            else:
                raise ShardingError(f'"{line[:80]}" has no spec: write a line like  *.weight = S0R')
    return sections


def _first_line(entries: dict[str, _Entry]) -> int:
    return min((entry.number for entry in entries.values()), default=1)


@contextlib.contextmanager
def _at(source: str, number: int) -> Iterator[None]:
    """Errors in the block name the file and the line."""
    try:
        yield
    except ShardingError as error:
        raise ShardingError(f"{source}, line {number}: {error}") from None
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise ShardingError(
            f"{source}, from line {number}: a figure is missing or malformed ({error}): correct or delete it"
        ) from None


def _lines(text: str, source: str) -> list[tuple[int, str]]:
    """Without comments, or the braces and commas of a dict in JSON or Python."""
    lines = [re.sub(rf"({_QUOTED})|(?:^|\s)#.*", r"\1", line).strip() for line in text.splitlines()]
    for number, line in enumerate(lines, 1):
        if mark := next(filter(None, _FOREIGN_COMMENT.findall(line)), None):
            raise ShardingError(
                f"{source}, line {number}: a comment cannot start with {mark}: delete it, or start it with #"
            )
    entries = [(number, line) for number, line in enumerate(lines, 1) if line]
    if entries and entries[0][1].startswith("{"):
        if any(re.search(r'"\s*:\s*\{', line) for _, line in entries):
            raise ShardingError(
                f'{source} is nested JSON, as a report is, and not a dict like {{"*.weight": "S0R"}}: '
                "flatten it, or save the solution under a name that does not end in .json"
            )
        entries[0] = entries[0][0], entries[0][1].removeprefix("{")
        entries[-1] = entries[-1][0], entries[-1][1].removesuffix("}")
        comma = r"""(?<=["'])[ \t]*,[ \t]*(?=["'][^\s,:])"""
        entries = [(number, part) for number, line in entries for part in re.split(comma, line)]
    entries = [(number, line.strip().rstrip(",;")) for number, line in entries]
    return [(number, line) for number, line in entries if line not in ("", "{", "}")]


def _unquoted(text: str) -> str:
    text = text.strip()
    return json.loads(text) if re.fullmatch(_QUOTED, text) else text.strip("'")


def _mesh(header: dict[str, str], given: Mesh | None) -> Mesh:
    if "mesh" not in header:
        if given is None:
            raise ShardingError("the file does not say its mesh: add a first line like  mesh = 2x4, or pass one")
        return given
    mesh = read_mesh(header["mesh"])
    if given is not None and given.ndim != mesh.ndim:
        raise ShardingError(f"the specs are for {mesh}, and {given} has another number of axes")
    ranks = list(map(int, header["ranks"].replace(",", " ").split())) if "ranks" in header else None
    links = [Link(*map(float, pair.split())) for pair in header["links"].split(",")] if "links" in header else None
    return given or Mesh(mesh.shape, mesh.names, ranks=ranks, links=links)


def _estimate(figures: dict[str, str], mesh: Mesh) -> dict[str, Any]:
    runs = [tuple(map(int, run.split("*"))) for run in figures["received"].split()]
    if sum(abs(count) for count, _ in runs) != mesh.size:
        return {}  # the figures are for another mesh
    received = tuple(size for count, size in runs for _ in range(count))
    seconds, compute = float(figures["seconds"]), float(figures["compute_seconds"])
    estimate = Estimate(seconds, compute, int(figures["peak"]), int(figures["state"]), received)
    return {"estimate": estimate, "gap": float(figures["gap"]) if "gap" in figures else None}
