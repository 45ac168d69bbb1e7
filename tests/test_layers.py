"""The package's import boundaries."""

import ast

import pytest
from helpers import ROOT

LAYERS = [
    "_torch",
    "core",
    "recipes",
    "plans",
    "rules",
    "runtime",
    "tensor",
    "graph",
    "interop",
    "display",
    "testing",
    "cli",
]
FILES = [
    path.relative_to(ROOT)
    for path in sorted((ROOT / "shardlang").rglob("*.py"))
    if path.parent.name != "shardlang" or "__" not in path.name
]


def imports(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=str)
def test_a_file_keeps_to_its_layer(path):
    layer = path.parts[1].removesuffix(".py")
    for name in imports(path):
        parts = name.split(".")
        if parts[0] == "shardlang" and len(parts) > 1:
            assert LAYERS.index(parts[1]) <= LAYERS.index(layer), name
        if parts[0] == "torch" and layer != "_torch":
            assert not any(part.startswith("_") for part in parts), name
        assert not (name.startswith("torch.distributed") and layer in ("core", "plans", "rules")), name
        assert not (name.startswith("torch.distributed.tensor") and layer != "interop"), name
