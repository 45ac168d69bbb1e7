"""What a graph or a solution costs, as JSON values. Bytes are those of each move's busiest rank."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import attrs

from shardlang.auto.comparison import Compared
from shardlang.auto.solution import Solution
from shardlang.auto.step import starred
from shardlang.core.errors import ShardingError
from shardlang.display.advice import Adviser
from shardlang.graph.nodes import Graph, Node
from shardlang.pipelines.pricing import PipelinePrice
from shardlang.plans.steps import busiest_bytes

VERSION = 1
MAX_FINDINGS = 12
LEAST_SHARE = 0.01  # of all the bytes, for a move to be worth advice


def graph_of(subject: Graph | Solution) -> Graph:
    graph = subject.graph if isinstance(subject, Solution) else subject
    if graph is None:
        raise ShardingError("a loaded solution has no graph to report: pass it to price() with its model first")
    return graph


def summarise(subject: Graph | Solution) -> dict[str, Any]:
    graph = graph_of(subject)
    meshes = {layout.mesh for node in graph.nodes for layout in node.inputs}
    data = {
        "version": VERSION,
        "meshes": sorted(map(str, meshes)),
        "ops": len(graph.nodes),
        "received": graph.received,
        "communication_seconds": graph.seconds,
        "findings": _findings(graph),
        "modules": _modules(graph),
        "collectives": _collectives(graph),
    }
    if isinstance(subject, Solution) and subject.estimate:
        data |= attrs.asdict(subject.estimate) | {"gap": subject.gap, "specs": subject.specs, "inputs": subject.inputs}
        data["communication_seconds"] = graph.timeline.communication_seconds if graph.timeline else graph.seconds
        data |= {"exposed_seconds": subject.exposed_seconds, "memory": subject.memory}
    if isinstance(subject, PipelinePrice):
        stages = list(map(attrs.asdict, subject.stages))
        data["pipeline"] = attrs.asdict(subject.schedule) | {"idle_share": subject.idle_share, "stages": stages}
        data["meshes"] = [str(subject.mesh)]
    if graph.memory:
        data["peak_by_kind"] = max(graph.memory, key=sum)._asdict()
    return data


def recipes_data(rows: Sequence[Compared], budget: int | None) -> list[dict[str, Any]]:
    return [
        {
            "recipe": name,
            "seconds": estimate.seconds,
            "compute_seconds": estimate.compute_seconds,
            "exposed_seconds": estimate.exposed_seconds,
            "peak": estimate.peak,
            "bytes": max(estimate.received),
            "fits": None if budget is None else estimate.peak <= budget,
            "recomputes": recomputes,
        }
        for name, estimate, recomputes in rows
    ]


def nodes_of(graph: Graph) -> list[dict[str, Any]]:
    def described(node: Node) -> dict[str, Any]:
        fields = {
            name: getattr(node, name) for name in ("id", "op", "module", "line", "backward", "params", "fallback")
        }
        links = {"prev": [n.id for n in node.prev], "post": [n.id for n in node.post]}
        return fields | links | {"strategy": node.strategy.name, "bytes": _sent(node)}

    return list(map(described, graph.nodes))


def _sent(node: Node) -> int:
    return busiest_bytes(node.plans)


def _module(node: Node) -> str:
    return starred(f"{node.module}.")[:-1]


def _findings(graph: Graph) -> list[dict[str, Any]]:
    """Fallbacks, and the moves that a change of spec was seen to avoid; the largest first."""
    groups = collections.defaultdict(list)
    for node in graph.nodes:
        if node.op != "reduce_gradients" and not node.explicit and (node.fallback or any(p.moves for p in node.plans)):
            groups[_module(node), node.op, node.line, node.fallback, node.backward].append(node)
    findings, adviser = [], Adviser(graph) if groups else None
    least = LEAST_SHARE * sum(map(_sent, graph.nodes))
    ordered = sorted(groups.items(), key=lambda pair: (not pair[0][3], -sum(map(_sent, pair[1]))))
    for i, ((module, op, line, fallback, _), nodes) in enumerate(ordered):
        matters = fallback or sum(map(_sent, nodes)) >= least
        change = adviser.change_for(nodes) if adviser and matters and i < MAX_FINDINGS else None
        if change or fallback:
            row = {"module": module, "op": op, "line": line, "fallback": fallback, "times": len(nodes)}
            advice = change and {
                "tensor": change.tensor,
                "from": str(change.old.spec),
                "to": str(change.new.spec),
                "bytes_before": change.before,
                "bytes_after": change.after,
            }
            findings.append(row | {"bytes": sum(map(_sent, nodes)), "change": advice})
    return findings


def _modules(graph: Graph) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    for node in graph.nodes:
        blank = {"copies": set(), "axes": collections.Counter(), "seconds": 0.0, "allocated": 0, "parameters": {}}
        row = rows.setdefault(_module(node), {"module": _module(node), **blank})
        row["copies"].add(node.module)
        row["seconds"] += node.compute_seconds + sum(route.seconds for route in node.plans)
        row["allocated"] += node.allocated * (not node.backward)
        row["parameters"] |= {value.name: value.nbytes for value in node.step.reads if value.name}
        for step in (step for route in node.plans for step in route.steps if step.communicates):
            row["axes"][",".join(map(step.dst.mesh.label, step.axes))] += max(step.received)
    for row in rows.values():
        row |= {
            "copies": len(row["copies"]),
            "parameters": sum(row["parameters"].values()),
            "bytes": row["axes"].total(),
        }
    return sorted(rows.values(), key=lambda row: (-row["bytes"], -row["seconds"]))


def _collectives(graph: Graph) -> list[dict[str, Any]]:
    rows: dict[tuple, dict[str, Any]] = {}
    for node in graph.nodes:
        for route, step in [(p, s) for p in node.plans for s in p.steps if s.communicates]:
            row = {
                "collective": step.kind,
                "axes": ",".join(map(step.dst.mesh.label, step.axes)),
                "shape": step.src.shape,
                "from": str(step.src.spec),
                "to": str(step.dst.spec),
                "cause": node.cause(route),
                "op": node.op,
                "backward": node.backward,
                "module": _module(node),
                "line": node.line,
            }
            total = rows.setdefault(tuple(row.values()), row | {"times": 0, "bytes": 0, "seconds": 0.0})
            total |= {
                "times": total["times"] + 1,
                "bytes": total["bytes"] + max(step.received),
                "seconds": total["seconds"] + step.seconds,
            }
    return sorted(rows.values(), key=lambda row: -row["bytes"])
