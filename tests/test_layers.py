"""The package's import boundaries."""

import ast
import sys

import pytest
import torch
from helpers import ROOT

import shardlang as sl

# Each imports only from those before it.
LAYERS = [
    *("_torch", "_dynamo", "_moved", "core", "plans", "rules", "runtime", "tensor", "spmd", "ops", "nn", "recipes"),
    *("graph", "jit", "auto", "pipelines", "interop", "checkpoint", "hf", "display", "testing", "cli"),
]
SAVES_A_REPORT = {"shardlang/graph/nodes.py", "shardlang/auto/solution.py"}  # their `.save` loads `display`
FILES = [
    path.relative_to(ROOT)
    for path in sorted((ROOT / "shardlang").rglob("*.py"))
    if path.parent.name != "shardlang" or "__" not in path.name
]


def nodes(path):
    return list(ast.walk(ast.parse((ROOT / path).read_text("utf-8"))))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would hide its layer"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=str)
def test_a_file_keeps_to_its_layer(path):
    layer = path.parts[1].removesuffix(".py")
    for name in imports(path):
        top, *rest = name.split(".")
        if top == "shardlang" and not (name == "shardlang.display.save" and path.as_posix() in SAVES_A_REPORT):
            assert rest and rest[0] in LAYERS, f"{name} reaches every layer"
            assert LAYERS.index(rest[0]) <= LAYERS.index(layer), name
        if top == "torch" and layer not in ("_torch", "_dynamo"):
            assert not any(part.startswith("_") for part in rest), name
        assert not (name.startswith("torch.distributed") and layer in ("core", "plans", "rules")), name
        assert not (name.startswith("torch.distributed.tensor") and layer != "interop"), name
    assert not any(isinstance(node, ast.Global) for node in nodes(path)), "give this state an owner"


@pytest.mark.parametrize("specs", [("RR", "RR"), ("S0R", "RS1"), ("S0S1", "S1R")])
def test_a_warm_product_of_operands_in_place_passes_through_at_most_six_files(specs):
    x, w = (sl.ones((4, 4), spec, sl.Mesh((2, 2))) for spec in specs)
    first, files = x @ w, set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        second = x @ w
    finally:
        sys.setprofile(None)
    assert torch.equal(first.full(), second.full())
    assert 0 < len([name for name in files if name.startswith(str(ROOT / "shardlang"))]) <= 6
