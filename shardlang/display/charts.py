"""The report's pictures, as inline SVG: memory over the step, and the timeline of compute and communication.

A picture has at most a fixed number of slices of time, so its size does not grow with the model. A slice of memory
shows the fullest moment in it. A slice of a lane is filled by the share of it that each activity takes.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from shardlang.core.text import format_bytes, format_seconds
from shardlang.display import recorded
from shardlang.graph.memory import MemoryUse
from shardlang.graph.nodes import Graph, block_of
from shardlang.graph.timeline import COMPUTE, WAITING, Span, Timeline

COLUMNS, LEFT, RIGHT = 1000, 110, 30  # the picture's width is their sum
MEMORY_HEIGHT, LANE_HEIGHT, LABEL_HEIGHT, GAP, AXIS_HEIGHT = 220, 36, 20, 8, 24
CHARACTER_WIDTH = 7
MANY_BLOCKS = 48  # past which a lane has one slice for each, as finer ones would only show a pattern of interference
STYLE = """
svg { display: block; width: 100%; min-width: 46rem; font-size: 12px } svg text { fill: currentColor }
svg line { stroke: var(--line) } svg .peak { stroke: currentColor; stroke-dasharray: 4 3 }
svg path { shape-rendering: crispEdges } svg .lane { fill: var(--soft) }
svg .module rect { fill: #8883 } svg .module:nth-of-type(odd) rect { fill: #8885 }
svg .module:hover rect { fill: #888a }
.legend { list-style: none; display: flex; flex-wrap: wrap; gap: .2rem 1.2rem; padding: 0; font-size: .88rem }
.legend i { display: inline-block; width: .8em; height: .8em; border-radius: .2em; margin-right: .4em }
"""


class _Series(NamedTuple):
    label: str
    colour: str  # one that shows on white and on black


_KINDS = {  # from the bottom up
    "parameters": _Series("parameters", "#3d7fc4"),
    "optimizer_state": _Series("optimizer state", "#9a7bd0"),
    "gradients": _Series("gradients", "#e0883a"),
    "activations": _Series("activations", "#3fa884"),
    "communication": _Series("gathered weights and messages", "#d9b92f"),
}
_ACTIVITIES = {
    "forward": _Series("forward", "#62aee0"),
    "backward": _Series("backward", "#3d6fc4"),
    "optimizer": _Series("optimizer", "#9a7bd0"),
    WAITING: _Series("waiting for communication", "#e0484d"),
    "gather": _Series("gathers and other moves", "#d9b92f"),
    "reduce": _Series("reductions", "#3fa884"),
}
_PRICED_MEMORY = "Each kind's figure is that at the peak. Point at the strip under a picture for a module's name."
_PRICED_TIME = "Estimated. Each mesh axis has a link, which works while the rank computes. Red is exposed."
_RECORDED_MEMORY = (
    "The parameters that the ops read, and each result until its last use. It leaves out inputs, finished gradients "
    "and optimizer state, which a recording cannot follow: price() gives the whole peak."
)
_RECORDED_TIME = (
    "Estimated for the default Hardware, with each collective before its op. A recording does not see what "
    "overlapped: price() does."
)


class _Window(NamedTuple):
    """The time that a picture shows."""

    start: float
    end: float

    def column(self, time: float) -> float:
        return min(max((time - self.start) / (self.end - self.start), 0), 1) * COLUMNS

    def columns(self, start: float, end: float) -> range:
        """Those that this time touches; at least one."""
        first = min(int(self.column(start)), COLUMNS - 1)
        return range(first, max(first + 1, math.ceil(self.column(end) - 1e-9)))


def drawn(graph: Graph) -> Iterator[tuple[str, str]]:
    """The title and the HTML of each picture."""
    times = graph.timeline or recorded.timeline_of(graph)
    if not times.seconds:
        return
    whole, uses = _Window(0, times.seconds), graph.memory or recorded.memory_of(graph)
    notes = (_PRICED_MEMORY, _PRICED_TIME) if graph.timeline else (_RECORDED_MEMORY, _RECORDED_TIME)
    yield "Memory over the step", f"<p>{notes[0]}</p>{_memory(times, uses, whole)}"
    yield "Compute and communication", f"<p>{notes[1]}</p>{_lanes(times, whole, _outer_name)}{_activity_legend(times)}"
    if close_ups := "".join(_close_ups(times)):
        yield "One block, close up", close_ups


def _outer_name(module: str) -> str:
    return block_of(module) or module


def _close_ups(times: Timeline) -> Iterator[str]:
    """The middle one of the repeated blocks, in forward and in backward."""
    blocks = list(dict.fromkeys(filter(None, (block_of(span.module) for span in times.spans))))
    if len(blocks) < 3:
        return
    block, runs = blocks[len(blocks) // 2], list(_runs(times.spans, _outer_name))
    for backward in (False, True):
        own = [run for run in runs if (run.module, run.backward) == (block, backward)]
        if own:
            longest = max(own, key=lambda run: run.seconds)
            window = _Window(longest.start - longest.seconds / 10, longest.end + longest.seconds / 10)
            picture = _lanes(times, window, lambda module: module.removeprefix(f"{block}."))
            yield f"<p>{escape(block)}, {'backward' if backward else 'forward'}</p>{picture}"


def _memory(times: Timeline, uses: Sequence[MemoryUse], window: _Window) -> str:
    columns = [MemoryUse()] * COLUMNS
    for start, end, use in zip((0.0, *times.ends), times.ends, uses, strict=False):
        for column in window.columns(start, end):
            columns[column] = max(columns[column], use, key=sum)
    peak, top = max(columns, key=sum), LABEL_HEIGHT
    scale, bottom = MEMORY_HEIGHT / (peak.total or 1), top + MEMORY_HEIGHT
    kinds = {kind: series for kind, series in _KINDS.items() if any(getattr(use, kind) for use in columns)}
    parts = _stacked(
        {series: [getattr(use, kind) * scale for use in columns] for kind, series in kinds.items()},
        range(COLUMNS + 1),
        bottom,
    )
    unit = 1024 ** int(math.log(peak.total or 1, 1024))
    for size in _ticks(peak.total / unit):
        y = round(bottom - size * unit * scale)
        parts += [
            f'<line x2="{COLUMNS}" y1="{y}" y2="{y}"/>',
            _text(-GAP, y + 4, format_bytes(round(size * unit)), "end"),
        ]
    x = columns.index(peak)
    parts.append(f'<line class="peak" x2="{COLUMNS}" y1="{top}" y2="{top}"/>')
    parts.append(_text(min(max(x, 50), COLUMNS - 50), top - 6, f"peak {format_bytes(peak.total)}", "middle"))
    parts += _footer(times, window, _outer_name, bottom + GAP)
    legend = _legend({series: format_bytes(getattr(peak, kind)) for kind, series in kinds.items()})
    return _svg("Memory over the step, by kind", parts, bottom + GAP) + legend


def _lanes(times: Timeline, window: _Window, name_of: Callable[[str], str]) -> str:
    edges = sorted({0, COLUMNS, *(window.column(run.end) for run in _runs(times.spans, name_of))})
    if not MANY_BLOCKS < len(edges) < COLUMNS:
        edges = list(range(COLUMNS + 1))
    shares: dict[str, dict[_Series, list[float]]] = {}
    for span in times.spans:
        left, right = window.column(span.start), window.column(span.end)
        if left < right:
            lane = shares.setdefault(span.lane, collections.defaultdict(lambda: [0.0] * (len(edges) - 1)))
            for i in range(bisect.bisect_right(edges, left) - 1, bisect.bisect_left(edges, right)):
                share = (min(right, edges[i + 1]) - max(left, edges[i])) / (edges[i + 1] - edges[i])
                lane[_activity(span)][i] += LANE_HEIGHT * share
    parts, top = [], 0
    for name, lane in sorted(shares.items(), key=lambda item: (item[0] != COMPUTE, item[0])):
        parts.append(f'<rect class="lane" y="{top}" width="{COLUMNS}" height="{LANE_HEIGHT}"/>')
        parts.append(_text(-GAP, top + LANE_HEIGHT // 2 + 4, _fitted(name, LEFT - GAP) or "link", "end"))
        in_order = {series: lane[series] for series in _ACTIVITIES.values() if series in lane}
        parts += _stacked(in_order, edges, top + LANE_HEIGHT)
        top += LANE_HEIGHT + GAP
    return _svg("Timeline of compute and communication", [*parts, *_footer(times, window, name_of, top)], top)


def _activity(span: Span) -> _Series:
    if span.lane == COMPUTE:
        return _ACTIVITIES[span.what]
    return _ACTIVITIES["reduce" if any(word in span.what.lower() for word in ("reduce", "psum")) else "gather"]


def _activity_legend(times: Timeline) -> str:
    totals: dict[_Series, float] = collections.defaultdict(float)
    for span in times.spans:
        totals[_activity(span)] += span.seconds
    return _legend({series: format_seconds(totals[series]) for series in _ACTIVITIES.values() if series in totals})


def _runs(spans: Sequence[Span], name_of: Callable[[str], str]) -> Iterator[Span]:
    """The stretches of compute that have one name, each with the wait before it, and with that name for its module."""
    computing, start = (span for span in spans if span.lane == COMPUTE and span.what != WAITING), 0.0
    for (name, _), group in itertools.groupby(computing, lambda span: (name_of(span.module), span.what)):
        *_, last = group
        yield last._replace(start=start, module=name)
        start = last.end


def _footer(times: Timeline, window: _Window, name_of: Callable[[str], str], top: int) -> list[str]:
    """The strip of modules, and the axis of time."""
    parts = []
    for run in _runs(times.spans, name_of):
        left, width = window.column(run.start), window.column(run.end) - window.column(run.start)
        if width >= 2:
            title = escape(", ".join(filter(None, [run.module, run.what, format_seconds(run.seconds)])))
            label = _fitted(run.module or run.what, width - 4)
            box = f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="{LABEL_HEIGHT}"/>'
            text = _text(round(left + width / 2), top + 14, label, "middle") if label else ""
            parts.append(f'<g class="module"><title>{title}</title>{box}{text}</g>')
    top += LABEL_HEIGHT
    for time in _ticks(window.end - window.start):
        x = round(window.column(window.start + time))
        parts += [f'<line x1="{x}" x2="{x}" y1="{top}" y2="{top + 5}"/>']
        parts += [_text(x, top + 18, format_seconds(time), "middle")]
    return parts


def _fitted(name: str, width: float) -> str:
    """As much of the end of a dotted name as fits; perhaps nothing."""
    words = name.split(".")
    endings = (".".join(words[skipped:]) for skipped in range(len(words)))
    return next((ending for ending in endings if len(ending) * CHARACTER_WIDTH <= width), "")


def _ticks(most: float) -> list[float]:
    """Three to six round numbers from 0 on."""
    if most <= 0:
        return [0]
    power = 10 ** math.floor(math.log10(most / 5))
    step = next(power * digit for digit in (1, 2, 5, 10) if most / (power * digit) < 6)
    return [count * step for count in range(int(most / step) + 1)]


def _stacked(heights: dict[_Series, list[float]], edges: Sequence[float], bottom: int) -> list[str]:
    """An area for each series, the first at the bottom. It has a height between each two `edges`."""
    paths, below = [], [0.0] * (len(edges) - 1)
    for series, own in heights.items():
        below = [under + height for under, height in zip(below, own, strict=True)]
        levels = [round(total) if height else 0 for total, height in zip(below, own, strict=True)]
        last_of_runs = (i for i, level in enumerate(levels) if levels[i + 1 : i + 2] != [level])
        steps = "".join(f"V{bottom - levels[i]}H{round(edges[i + 1], 1):g}" for i in last_of_runs)
        title = f"<title>{series.label}</title>"
        paths.append(f'<path fill="{series.colour}" d="M0 {bottom}{steps}V{bottom}z">{title}</path>')
    return paths[::-1]  # each is drawn over the taller ones


def _text(x: int, y: int, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(description: str, parts: list[str], footer_top: int) -> str:
    box = f"{-LEFT} 0 {LEFT + COLUMNS + RIGHT} {footer_top + LABEL_HEIGHT + AXIS_HEIGHT}"
    return f'<section><svg viewBox="{box}" role="img" aria-label="{description}">{"".join(parts)}</svg></section>'


def _legend(figures: dict[_Series, str]) -> str:
    items = (f'<li><i style="background: {s.colour}"></i>{s.label}: {figure}</li>' for s, figure in figures.items())
    return f'<ul class="legend">{"".join(items)}</ul>'
