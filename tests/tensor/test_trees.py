"""`shard`, `reshard` and `unshard` of pytrees, and the matching of specs with values."""

import collections

import numpy as np
import pytest
import torch
from helpers import exact, numbered

import shardlang as sl
from shardlang.tensor.spec_trees import specs_for_leaves

MESH = sl.Mesh((2, 3))
Pair = collections.namedtuple("Pair", "first second")


def test_specs_match_by_key_and_position_and_may_stand_for_a_subtree():
    tree = {"a": Pair(1, {"x": 2, "y": 3}), "b": [4, [], 5]}
    assert specs_for_leaves({"b": sl.S0R, "a": ["R", None]}, tree, "specs") == [
        ("['a'][0]", 1, "R"),
        ("['a'][1]['x']", 2, None),
        ("['a'][1]['y']", 3, None),
        ("['b'][0]", 4, sl.S0R),
        ("['b'][2]", 5, sl.S0R),
    ]


def test_a_tree_is_sharded_resharded_and_gathered():
    x, kept = numbered((4, 6)), numbered((3,))
    tree = {"layers": [x, x], "pair": Pair(x, "text"), "kept": kept, "step": 3}
    found = sl.shard(tree, {"layers": "S0R", "pair": ("RS1", "R"), "kept": None, "step": "R"}, MESH)
    assert found["layers"][0] is found["layers"][1] and found["kept"] is kept
    assert (found["layers"][0].spec, found["pair"].first.spec) == (sl.S0R, sl.RS1)
    moved = sl.reshard(found, "S1...")
    assert moved["pair"].first.spec == sl.S1R and moved["kept"] is kept
    back = sl.unshard(moved)
    assert type(back["pair"].first) is torch.Tensor and (back["pair"].second, back["step"]) == ("text", 3)
    exact(back["layers"], tree["layers"])


def test_a_plain_tensor_passes_through():
    x = torch.ones(3)
    assert sl.reshard(x, "S0") is x and sl.unshard(x) is x and sl.layout_of(x) is None
    with pytest.raises(sl.ShardingError):
        sl.reshard(x, "Q")


@pytest.mark.parametrize(
    ("specs", "error", "message"),
    [
        ({"v": "R"}, sl.ShardingError, r"spec lacks the keys \['w'\], and has the keys \['v'\]"),
        ({"w": ["R"]}, sl.ShardingError, r"spec\['w'\] has length 1, but the list there has length 2"),
        ({"w": ["R", ["R"]]}, sl.ShardingError, r"spec\['w'\]\[1\] is a list, but the value there is a Tensor"),
        (["R"], sl.ShardingError, "spec is a list, but the value there is a dict"),
        ({"w": ["R", 0]}, TypeError, r"spec\['w'\]\[1\] must be a Spec"),
        ("S0", sl.ShardingError, r"the tensor at \['w'\]\[1\]: .*1 dimension"),
    ],
)
def test_a_mismatch_names_its_path_before_anything_moves(specs, error, message):
    with sl.record() as graph, pytest.raises(error, match=message):
        sl.shard({"w": [torch.ones(2), torch.ones(2, 2)]}, specs, MESH)
    assert not graph.nodes


@pytest.mark.parametrize("value", [np.ones(3), [1.0, 2.0], torch.nn.Identity()])
def test_what_is_neither_a_tensor_nor_a_tree_is_refused(value):
    with pytest.raises(TypeError, match="takes a torch.Tensor"):
        sl.shard(value, "S0", MESH)
