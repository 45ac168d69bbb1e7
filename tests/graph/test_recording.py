"""`record` and `strict`."""

import gc
import weakref

import pytest
import torch
from torch import nn

import shardlang as sl

MESH = sl.Mesh(2)


def test_the_graph_has_each_op_with_its_neighbours_parameters_and_line():
    model = sl.shard_module(nn.Sequential(nn.Linear(4, 6), nn.ReLU()), {"0.weight": "RS0"}, MESH)
    x = sl.randn((3, 4), "RS0", MESH)
    with sl.record() as graph:
        model(x).sum().backward()
    addmm = next(node for node in graph.nodes if "addmm" in node.op)
    assert [node.id for node in graph.nodes] == list(range(len(graph.nodes)))
    assert (addmm.params, addmm.module, addmm.strategy.outputs) == (
        ("0.bias", "0.weight"),
        "0",
        (sl.Spec.parse("RR+P0"),),
    )
    assert [node.op for node in addmm.prev + addmm.post] == ["aten.t.default", "aten.relu.default"]
    assert any(node.backward and node.module == "0" for node in graph.nodes)
    assert graph.received == (3 * 6 * 4,) * 2
    assert "AllReduce" in str(graph) and "test_recording.py" in str(graph)


def test_it_nests_survives_an_exception_and_keeps_no_tensor():
    x = sl.ones((4,), "S0", MESH)
    with sl.record() as outer:
        y = x + 1
        with pytest.raises(ZeroDivisionError), sl.record() as inner:
            _ = y.exp(), 1 / 0
        memory = weakref.ref(y.sin()._local.shards[0])
        gc.collect()
        assert memory() is None
    x.cos()
    assert (len(outer.nodes), len(inner.nodes)) == (3, 1)


def test_strict_refuses_only_an_implicit_move():
    x = sl.ones((4, 4), "S0R", MESH)
    with sl.strict():
        assert (x.reshard("RS0").sum() + 1).item() == 17
        with pytest.raises(sl.ShardingError, match=r"test_recording\.py:\d+ would move"):
            x + x.t()
    assert torch.equal((x + x.t()).full(), torch.full((4, 4), 2.0))
