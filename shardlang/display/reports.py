"""Report files: a self-contained page, the op graph, or the data."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

from shardlang.auto.solution import Solution
from shardlang.core.errors import ShardingError
from shardlang.core.text import format_bytes
from shardlang.display import charts, tables
from shardlang.display.summary import graph_of, nodes_of, summarise
from shardlang.graph.nodes import Graph

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: #8881 }
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; padding: 0 1rem; max-width: 78rem }
h1 { margin-bottom: 0 } summary { font-size: 1.2rem; font-weight: 600; margin-top: 1.6rem; cursor: pointer }
p { opacity: .75; margin: .3rem 0 } section { overflow-x: auto }
dl { display: flex; flex-wrap: wrap; gap: .6rem }
dl div { background: var(--soft); padding: .6rem 1rem; border-radius: .5rem }
dd { margin: 0; font-size: 1.4rem; font-weight: 600 } dt { opacity: .75; font-size: .85rem }
table { border-collapse: collapse; width: 100%; font-size: .88rem; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid var(--line) }
th, td:first-child { white-space: nowrap } tbody tr:hover { background: var(--soft) }
"""


def save(subject: Graph | Solution, path: str | os.PathLike[str], more: dict[str, Any] | None = None) -> None:
    """Write `.html`, `.dot` or `.json`, by the path's ending. `more` is added to the subject's summary."""
    Path(path).write_text(writer_for(path, more or {})(subject), "utf-8", "backslashreplace")


def writer_for(path: str | os.PathLike[str], more: dict[str, Any]) -> Callable[[Graph | Solution], str]:
    match Path(path).suffix.lower():
        case ".html" | ".htm":
            return lambda subject: _page(summarise(subject) | more, graph_of(subject))
        case ".dot":
            return lambda subject: _dot(nodes_of(graph_of(subject)))
        case ".json":
            return lambda subject: json.dumps(summarise(subject) | more | {"nodes": nodes_of(graph_of(subject))})
    raise ShardingError(f"cannot tell what to write to {path}: end its name with .html, .dot or .json")


def _page(data: dict[str, Any], graph: Graph) -> str:
    figures = "".join(
        f"<div><dd>{escape(value)}</dd><dt>{escape(name)}</dt></div>" for name, value in tables.headlines(data).items()
    )
    parts = [*itertools.starmap(_details, charts.drawn(graph)), *map(_section, tables.sections(data))]
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>shardlang report</title><style>{_STYLE}{charts.STYLE}</style>\n<h1>What this program costs</h1>"
        f"<p>{escape(', '.join(data['meshes']))}. Bytes and memory are those of the busiest rank.</p>"
        f"<dl>{figures}</dl>\n{''.join(parts)}</html>\n"
    )


def _details(title: str, body: str) -> str:
    return f"<details open><summary>{escape(title)}</summary>{body}</details>\n"


def _section(section: tables.Section) -> str:
    def row(cells: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>\n"

    rows = "".join(row(cells, "td") for cells in section.rows)
    table = f"<table><thead>{row(section.header, 'th')}</thead><tbody>{rows}</tbody></table>"
    body = f"<p>{escape(section.note)}</p><section>{table}</section>" if section.rows else "<p>None.</p>"
    return _details(section.title, body)


def _dot(nodes: list[dict[str, Any]]) -> str:
    lines = ["digraph shardlang {", '  node [shape=box, fontname="Helvetica", style=filled, fillcolor=white];']
    for node in nodes:
        parts = [
            node["op"],
            node["module"],
            *node["params"],
            node["strategy"],
            node["bytes"] and f"receives {format_bytes(node['bytes'])}",
        ]
        label = "\\n".join(_quoted(part) for part in parts if part)
        colour = (
            "salmon" if node["fallback"] else "gold" if node["bytes"] else "gray92" if node["backward"] else "white"
        )
        lines.append(f'  n{node["id"]} [label="{label}", fillcolor={colour}];')
        lines += [f"  n{earlier} -> n{node['id']};" for earlier in node["prev"]]
    return "\n".join([*lines, "}", ""])


def _quoted(text: str) -> str:
    """Graphviz reads backslashes, quotes and HTML entities in a label."""
    text = "".join(c if c.isprintable() else " " for c in text)
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
