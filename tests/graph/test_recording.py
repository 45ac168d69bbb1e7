"""`record` and `strict`."""

import gc
import re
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


@pytest.mark.parametrize(
    ("fn", "specs", "advice"),
    [
        (lambda x: x[1:], ["S0S1"], {0: "RS1"}),
        (lambda x: x.flip(1), ["S0S1"], {0: "S0R"}),
        (lambda x, y: x.add_(y), ["S0R", "RS0"], {1: "S0R"}),
        (lambda x, y: torch.cat([x, y]), ["S0R", "RS0"], None),
        (sl.sharded_op("n d -> n d", whole="n")(lambda x: x.cumsum(0)), ["S0R"], {0: "RS0"}),
        (torch.mm, ["S0S1", "S1S0"], None),
        (lambda x: x.cumprod_(0), ["S0R"], {}),
    ],
)
def test_strict_advises_only_reshards_that_help(fn, specs, advice):
    plain = [torch.randn(4, 4) for _ in specs]
    tensors = [sl.shard(x, spec, sl.Mesh((2, 2))) for x, spec in zip(plain, specs, strict=True)]
    with sl.strict():
        with pytest.raises(sl.ShardingError, match="would move") as caught:
            fn(*tensors)
        given = {int(i): spec for i, spec in re.findall(r'operand (\d).*?reshard\("(\w+)"\)', str(caught.value))}
        assert given == advice if advice is not None else given
        if given:
            assert all(spec != specs[i] for i, spec in given.items())
            found = fn(*(x.reshard(given[i]) if i in given else x for i, x in enumerate(tensors)))
            torch.testing.assert_close(found.full(), fn(*plain))


def test_strict_gives_no_advice_for_a_backward_op_or_a_jitted_one():
    x = sl.ones((4, 4), "S0R", MESH, requires_grad=True)
    for refused in (x[1:].sum().backward, lambda: sl.jit(lambda x: x[1:] * 2)(x)):
        with sl.strict(), pytest.raises(sl.ShardingError, match="would move") as caught:
            refused()
        assert "reshard(" not in str(caught.value)
