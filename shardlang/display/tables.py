"""A summary as headline figures and tables of text, for the page and for the terminal alike."""

from __future__ import annotations

import collections
import os
from typing import Any, NamedTuple

from shardlang.core.text import format_bytes, format_seconds


class Section(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]


def headlines(data: dict[str, Any]) -> dict[str, str]:
    found = {"received by the busiest rank": format_bytes(max(data["received"], default=0))}
    found["communication, estimated"] = format_seconds(data["communication_seconds"])
    if "peak" in data:
        found |= {
            "of it exposed": format_seconds(data["exposed_seconds"]),
            "a step, estimated": format_seconds(data["seconds"]),
            "peak memory a rank": format_bytes(data["peak"]),
        }
    if data.get("memory"):
        verdict = "fits" if data["peak"] <= data["memory"] else "does not fit"
        found[f"the budget of {format_bytes(data['memory'])}"] = verdict
    if pipeline := data.get("pipeline"):
        how = f"{pipeline['name']} with {pipeline['microbatches']} micro-batches"
        found[f"of the pipeline idle, under {how}"] = f"{pipeline['idle_share']:.1%}"
    return found | {"collectives": f"{sum(row['times'] for row in data['collectives']):,}", "ops": f"{data['ops']:,}"}


def sections(data: dict[str, Any]) -> list[Section]:
    axes: dict[str, Any] = collections.defaultdict(collections.Counter)
    for row in data["collectives"]:
        axes[row["axes"]].update({key: row[key] for key in ("times", "bytes", "seconds")})
    found = [
        Section(
            "Fallbacks and avoidable moves",
            "Each change was checked by running the same ops again, without data, under the new spec.",
            ["bytes", "times", "op", "where", "what to do"],
            [[format_bytes(r["bytes"]), str(r["times"]), r["op"], _where(r), _advice(r)] for r in data["findings"]],
        ),
        Section(
            "By mesh axis",
            "",
            ["bytes", "time", "collectives", "over"],
            [
                [format_bytes(t["bytes"]), format_seconds(t["seconds"]), str(t["times"]), name]
                for name, t in axes.items()
            ],
        ),
        Section(
            "By module",
            "Repeated blocks are added up. Activations are all that the forward pass allocates, kept or not.",
            ["module", "copies", *(f"over {name}" for name in axes), "time", "parameters", "activations"],
            [
                [
                    r["module"] or "(outermost)",
                    str(r["copies"]),
                    *(format_bytes(r["axes"].get(name, 0)) for name in axes),
                    format_seconds(r["seconds"]),
                    format_bytes(r["parameters"]),
                    format_bytes(r["allocated"]),
                ]
                for r in data["modules"]
            ],
        ),
        Section(
            "Collectives",
            "",
            ["bytes", "times", "collective", "specs", "cause", "where"],
            [
                [
                    format_bytes(r["bytes"]),
                    str(r["times"]),
                    f"{r['collective']} over {r['axes']}",
                    f"{list(r['shape'])} {r['from'] or '()'} -> {r['to'] or '()'}",
                    f"{r['cause']}: {'backward ' * r['backward']}{r['op']}",
                    _where(r),
                ]
                for r in data["collectives"]
            ],
        ),
    ]
    if "pipeline" in data:
        header = ["stage", "forward", "backward", "peak a rank", "modules"]
        rows = [_stage_row(i, stage) for i, stage in enumerate(data["pipeline"]["stages"])]
        note = "Times are for one micro-batch. The tables below add up all stages."
        found.insert(0, Section("Stages", note, header, rows))
    specs = [
        *data.get("specs", {}).items(),
        *((f"input {name}", spec) for name, spec in data.get("inputs", {}).items()),
    ]
    if specs:
        found.append(Section("Specs", "", ["tensor", "spec"], list(map(list, specs))))
    if data.get("recipes"):
        found.append(_recipes(data["recipes"]))
    return found


def _recipes(recipes: list[dict[str, Any]]) -> Section:
    header, rows = ["recipe", "a step", "exposed", "peak", "received"], []
    for recipe in recipes:
        times = [format_seconds(recipe["seconds"]), format_seconds(recipe["exposed_seconds"])]
        rows.append([recipe["recipe"], *times, format_bytes(recipe["peak"]), format_bytes(recipe["bytes"])])
        if recipe["fits"] is not None:
            rows[-1].append("no" if not recipe["fits"] else "by recomputing" if recipe["recomputes"] else "yes")
    note = "For the same batch. Exposed is the time spent waiting for communication."
    return Section("Standard recipes", note, header if recipes[0]["fits"] is None else [*header, "fits"], rows)


def _stage_row(number: int, stage: dict[str, Any]) -> list[str]:
    times = map(format_seconds, (stage["forward_seconds"], stage["backward_seconds"]))
    ends = dict.fromkeys([*stage["modules"][:1], *stage["modules"][-1:]])
    return [str(number), *times, format_bytes(stage["peak"]), " to ".join(ends)]


def _where(row: dict[str, Any]) -> str:
    return " ".join(filter(None, [row["module"], os.path.basename(row["line"])]))


def _advice(row: dict[str, Any]) -> str:
    text = "It has no rule, so it gathers: give it one with sharded_op. " if row["fallback"] else ""
    if change := row["change"]:
        sizes = f"{format_bytes(change['bytes_before'])} to {format_bytes(change['bytes_after'])}"
        text += f'Shard {change["tensor"]} as "{change["to"]}", not "{change["from"]}": the total falls from {sizes}.'
    return text.strip()
