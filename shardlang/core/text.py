"""Sizes, times and meshes as people type and read them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from shardlang.core.errors import ShardingError
from shardlang.core.mesh import Mesh

MAX_TEXT = 1024
_BETWEEN = r"\s*[x×*,;\s]\s*"
_SIZE = re.compile(r"([0-9][0-9_]*\.?[0-9]*(?:e[+-]?[0-9]{1,2})?|\.[0-9]+)\s*(?:([kmgtp])(i?))?(?:b|bytes?)?", re.I)


def read_shape(text: str, what: str = "shape") -> tuple[int, ...]:
    """`10,7`, `10x7`, `10 7` or `(10, 7)`."""
    inner = _stripped(text, what)
    parts = re.split(_BETWEEN, inner, flags=re.I) if inner else []
    if re.search(r"[0-9],0[0-9]", inner):
        raise ShardingError(f'{what} "{text}" is ambiguous: a comma parts sizes, so write 1024 for 1,024')
    if not all(re.fullmatch(r"[0-9]{1,18}", part.replace("_", "")) for part in parts):
        raise ShardingError(f'{what} "{text}" is not a list of whole numbers: write it like 2x4 or 2,4')
    return tuple(int(part.replace("_", "")) for part in parts)


def read_mesh(text: str) -> Mesh:
    """A shape, or names with sizes: `dp=2,tp=4`."""
    inner = _stripped(re.sub(r"^\s*mesh", "", text, flags=re.I), "mesh")
    if not re.search("[=:]", inner):
        return Mesh(read_shape(inner, "mesh"))
    axis = rf"(\w+)\s*[=:]\s*([0-9]{{1,18}})(?:{_BETWEEN}|$)"
    if re.sub(axis, "", inner):
        raise ShardingError(f'mesh "{text}" must name every axis or none: write it like dp=2,tp=4 or 2x4')
    names, sizes = zip(*re.findall(axis, inner), strict=True)
    return Mesh(list(map(int, sizes)), names)


def read_bytes(size: str | float) -> int:
    """A number of bytes, or text such as `80GB` (powers of 1000) or `80 GiB` (powers of 1024)."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(_stripped(size, "size"))):
        power = "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
        size = float(match[1].replace("_", "")) * (1024 if match[3] else 1000) ** power
    if isinstance(size, bool) or not isinstance(size, str | int | float):
        raise TypeError(f'a size is a number of bytes or text such as "80GB", not {size!r}')
    if isinstance(size, str) or not 0 < size < 1e30:
        raise ShardingError(f'size "{size}" is not a number of bytes above 0: write it like 80GB, 1.5 GiB or 4096')
    return int(size)


def _stripped(text: str, what: str) -> str:
    if len(text) > MAX_TEXT:
        raise ShardingError(f"a {what} has at most {MAX_TEXT} characters, not {len(text):,}")
    return text.strip("()[]{}\"', \t\r\n\ufeff")


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def format_seconds(seconds: float) -> str:
    if seconds >= 1 or seconds == 0:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of text as a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def some_of(names: Sequence[str], count: int = 4) -> str:
    return ", ".join(names[:count]) + (f" and {len(names) - count} more" if len(names) > count else "")
