"""Names for the ops of a trace that hold on any device, and patterns that fold repeated blocks."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardlang.graph.program import Apply
from shardlang.jit.tracing import Trace


def neutral_name(op: Any) -> str:
    """An op's name on any device: `attention` for all its kernels, and no overload."""
    name = str(op).removeprefix("aten.")
    if "_attention" in name:
        return "attention_backward" if "backward" in name else "attention"
    return name.partition(".")[0].replace("cudnn_", "native_") if str(op).startswith("aten.") else name


def node_names(traced: Trace) -> dict[Apply, str]:
    """Such as `layers.0.mlp.up backward mm#1`: the module, the pass, the op, and which such op it is there."""
    counts: collections.Counter[str] = collections.Counter()
    names = {}
    for step in traced.joint.body:
        name = f"{step.scope.module or '.'} {'backward ' if step.backward else ''}{neutral_name(step.op)}"
        names[step] = f"{name}#{counts[name]}"
        counts[name] += 1
    return names


def starred(name: str) -> str:
    """`name`, with `*` for the first number in its path, which counts the repeated blocks."""
    return re.sub(r"(?<![^.])[0-9]+(?=[. ])", "*", name, count=1)


def folded(values: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """`values`, with one pattern for each set of numbered `names` that all have the same value."""
    families = collections.defaultdict(set)
    for name in names:
        families[starred(name)].add(values.get(name))
    return {starred(name) if len(families[starred(name)]) == 1 else name: value for name, value in values.items()}
