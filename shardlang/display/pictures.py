"""`show`: which rank holds which block, and who sends what to whom."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from shardlang.core.cuts import axes_of
from shardlang.core.layout import Layout
from shardlang.core.stripes import Holding
from shardlang.core.text import format_bytes, format_seconds
from shardlang.display import schedules
from shardlang.pipelines.pipeline import Pipeline
from shardlang.pipelines.pricing import PipelinePrice
from shardlang.pipelines.schedules import Schedule
from shardlang.plans.collectives import CalledCollective
from shardlang.plans.routes import Route, size_of
from shardlang.plans.steps import Exchange, Plan, Step
from shardlang.tensor.sharded import ShardedTensor

MAX_RANKS = 64  # that are listed
MAX_CELLS = 12  # along a side of the picture
MAX_WIDE = 5  # cells across, past which it is turned or its labels are broken, to fit a terminal
MAX_SPANS = 64  # of a rank, along a dimension
_COLOURS = "#8ecae6 #ffb703 #a7c957 #f4978e #cdb4db #80ed99 #ffd6a5 #bde0fe #e9c46a #ffafcc".split()  # noqa: SIM905


def show(thing: ShardedTensor | Layout | Plan | Schedule | Pipeline | PipelinePrice) -> None:
    """Draw a layout, a plan or a schedule: in colour in a terminal, and as HTML in a notebook. It sends nothing."""
    thing = thing.schedule if isinstance(thing, Pipeline | PipelinePrice) else thing
    if isinstance(thing, Schedule):
        console = Console()
        return console.print(schedules.picture(thing, console.width))
    thing = thing.sharding if isinstance(thing, ShardedTensor) else thing
    if not isinstance(thing, Layout | Plan):
        raise TypeError(f"show takes a sharded tensor, a Layout, a Plan or a Schedule, not {type(thing).__name__}")
    Console().print(_layout(thing) if isinstance(thing, Layout) else _plan(thing))


def layout_data(layout: Layout, limit: int | None = None) -> dict[str, Any]:
    """The layout as JSON values. A rank's `indices` are [start, stop) pairs by dimension."""
    mesh = layout.mesh
    ranks = [
        {
            "rank": rank,
            "coords": mesh.coords(p),
            "shape": layout.local_shape(p),
            "indices": list(map(_spans, layout.holdings(p))),
        }
        for p, rank in enumerate(mesh.ranks[:limit])
    ]
    return {"shape": layout.shape, "spec": str(layout.spec), "mesh": mesh.shape, "names": mesh.names, "ranks": ranks}


def plan_data(plan: Plan, limit: int | None = None) -> dict[str, Any]:
    """The plan as JSON values, in bytes. The bound is for reshards with no reduction."""
    lacking = None
    if not plan.src.pending and not any(isinstance(step, CalledCollective) for step in plan.steps):
        lacking = (Route(plan.src, plan.dst).lacking * plan.dst.dtype.itemsize).ravel().tolist()
    steps = [
        {
            "step": s.kind,
            "axes": s.axes,
            "from": str(s.src.spec),
            "to": str(s.dst.spec),
            "received": s.received,
        }
        for s in plan.steps
    ]
    senders = [_senders(plan, position) for position in range(plan.dst.mesh.size)[:limit]]
    return {
        "steps": steps,
        "received": plan.received,
        "lower_bound": lacking,
        "seconds": plan.seconds,
        "senders": senders,
    }


def _spans(held: Holding) -> list[tuple[int, int]] | None:
    """None if there are too many to list."""
    return [(a, b) for a, b in held.intervals() if b > a] if held.count_intervals() <= MAX_SPANS else None


def _senders(plan: Plan, position: int) -> dict[int, int]:
    found: collections.Counter[int] = collections.Counter()
    for step in (step for step in plan.steps if step.communicates and step.dst.mesh == plan.dst.mesh):
        found.update(_shares(step, position))
    return {rank: size for rank, size in sorted(found.items()) if size and rank != plan.dst.mesh.ranks[position]}


def _shares(step: Step, position: int) -> dict[int, int]:
    ranks = step.src.mesh.ranks
    if isinstance(step, Exchange):
        return {ranks[t.sender]: size_of(t.put) * step.dst.dtype.itemsize for t in step.route.incoming(position)}
    if isinstance(step, CalledCollective) and step.kind not in ("psum", "pmax", "pmin"):
        return {ranks[s]: math.prod(step.block(s, position)) * step.dst.dtype.itemsize for s in step.senders(position)}
    group = step.src.mesh.group(position, step.axes)
    return {ranks[peer]: step.received[position] // (len(group) - 1) for peer in group}


def _layout(layout: Layout) -> Group:
    data, mesh = layout_data(layout, MAX_RANKS), layout.mesh
    parts: list[Any] = [Text(f'{layout.shape} as "{layout.spec}" on {mesh}', "bold")]
    if grid := mesh.size <= MAX_RANKS and _grid(layout, data["ranks"]):
        parts.append(grid)
    if layout.pending:
        over = ", ".join(map(mesh.label, layout.pending))
        parts.append(Text(f"Pending: the value is the {layout.reduction} of the shards along mesh axis {over}."))
    table = Table("rank", "shard", "indices", box=box.SIMPLE_HEAD, show_edge=False)
    for row in data["ranks"]:
        where = ", ".join("many" if spans is None else _listed(spans) for spans in row["indices"])
        table.add_row(
            _badge([row["rank"]]), Text(str(row["shape"])), Text("nothing" if 0 in row["shape"] else f"[{where}]")
        )
    return Group(*parts, table, *_more(mesh.size))


def _grid(layout: Layout, ranks: list[dict[str, Any]]) -> Table | None:
    """Two dimensions, cut wherever any rank's part starts or ends; None if that would not fit."""
    split = [d for d, cut in enumerate(layout.cuts) if axes_of(cut)]
    dims = sorted(sorted(range(layout.ndim), key=lambda d: d not in split)[:2])
    if not dims or 0 in layout.shape or len(split) > 2 or any(r["indices"][d] is None for r in ranks for d in dims):
        return None
    sides = [_Side.of(d, [r["indices"][d] for r in ranks]) for d in dims]
    down, across = [_Side("", [[(0, 1)]] * len(ranks), [(0, 1)]), *sides][-2:]
    if max(len(down.pieces), len(across.pieces)) > MAX_CELLS:
        return None
    if len(across.pieces) > max(len(down.pieces), MAX_WIDE):
        down, across = across, down
    labels = [label.replace(":", ":\n") if len(across.pieces) > MAX_WIDE else label for label in across.labels]
    corner = " \\ ".join(side.name for side in (down, across) if side.name)
    table = Table(corner, *labels, box=box.SQUARE, show_lines=True)
    adds = layout.pending and layout.reduction == "sum" and not layout.replica_axes
    for row, label in zip(down.pieces, down.labels, strict=True):
        holders = (sorted(down.holders(row) & across.holders(column)) for column in across.pieces)
        table.add_row(label, *(_badge([ranks[p]["rank"] for p in cell], " + " if adds else ", ") for cell in holders))
    return table


class _Side(NamedTuple):
    """One dimension of a grid."""

    name: str
    spans: list[list[tuple[int, int]]]  # by mesh position
    pieces: list[tuple[int, int]]

    @staticmethod
    def of(dim: int, spans: list[list[tuple[int, int]]]) -> _Side:
        ends = sorted({end for own in spans for span in own for end in span})
        return _Side(f"dim {dim}", spans, list(itertools.pairwise(ends)))

    @property
    def labels(self) -> list[str]:
        return [_listed([piece]) if self.name else "" for piece in self.pieces]

    def holders(self, piece: tuple[int, int]) -> set[int]:
        return {position for position, own in enumerate(self.spans) if any(a <= piece[0] < b for a, b in own)}


def _plan(plan: Plan) -> Group:
    data, ranks = plan_data(plan, MAX_RANKS), plan.dst.mesh.ranks
    bound = data["lower_bound"]
    steps = [Text(f"  {i}. {step}") for i, step in enumerate(plan.steps, 1)] or [Text("  nothing to do")]
    total = f"{format_bytes(sum(plan.received))} received in all"
    total += (
        f", and the lower bound is {format_bytes(sum(bound))}"
        if bound
        else " (no lower bound applies to a reduction or a called collective)"
    )
    headers = ["receives", "lower bound"] if bound else ["receives"]
    table = Table("rank", *headers, "from", box=box.SIMPLE_HEAD, show_edge=False)
    for position, senders in enumerate(data["senders"]):
        sizes = [format_bytes(column[position]) for column in (plan.received, bound) if column]
        sources = [Text.assemble(_badge([rank]), f" {format_bytes(size)}") for rank, size in list(senders.items())[:8]]
        if len(senders) > 8:
            sources.append(Text("..."))
        table.add_row(_badge([ranks[position]]), *sizes, Text("  ").join(sources))
    return Group(
        Text(plan.title, "bold"),
        *steps,
        Text(f"{total}; about {format_seconds(plan.seconds)}"),
        table,
        *_more(len(ranks)),
    )


def _badge(ranks: Sequence[int], between: str = ", ") -> Text:
    label = between.join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
    return Text(f" {label} ", f"black on {_COLOURS[ranks[0] % len(_COLOURS)]}")


def _listed(spans: Sequence[tuple[int, int]]) -> str:
    return " ".join(f"{a}:{b}" for a, b in spans[:6]) + (" ..." if len(spans) > 6 else "")


def _more(count: int) -> list[Text]:
    return [Text(f"and {count - MAX_RANKS} more ranks")] if count > MAX_RANKS else []
