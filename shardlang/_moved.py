"""The modules of earlier releases that defined a public name, or that a pickle names. They still import."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any

# Each old module, and those that have its names now. All are inside `shardlang`.
MOVED = {
    "graph.auto": "auto",
    "graph.auto.search": "auto.search pipelines.pricing",
    "graph.auto.solution": "auto.solution",
    "graph.auto.step": "auto.step",
    "graph.costs": "rules.costs",
    "graph.jit": "jit",
    "graph.jit.jitted": "jit.jitted",
    "graph.measuring": "auto.measuring",
    "graph.strictness": "graph.recording",
    "interop.loading": "checkpoint.loading",
    "interop.saving": "checkpoint.saving",
    "rules.broadcast": "rules.binding",
    "tensor.boxes": "tensor.from_shards",
    "tensor.custom": "spmd.sharded_op",
    "tensor.grads": "tensor.gradients",
    "tensor.local_work": "spmd.local_ops",
    "tensor.modules": "nn.modules",
    "tensor.pieces": "tensor.from_shards",
    "tensor.state": "nn.modules",
}


class _OldPaths(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes an old module when it is imported, as a copy of the new one's names."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != "shardlang" or old not in MOVED:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=any(key.startswith(f"{old}.") for key in MOVED))

    def exec_module(self, module: types.ModuleType) -> None:
        for path in MOVED[module.__name__.partition(".")[2]].split():
            new = importlib.import_module(f"shardlang.{path}")
            vars(module).update({name: value for name, value in vars(new).items() if not name.startswith("__")})


def install() -> None:
    sys.meta_path.append(_OldPaths())
