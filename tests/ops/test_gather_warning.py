"""A rule that makes a large split operand whole warns. The gathers that a parallelism is made of do not."""

import pytest
import torch
from torch import nn

import shardlang as sl

MESH = sl.Mesh(4, simulate=True)
LARGE = 1 << 17  # elements of float32, in 512 KiB
pytestmark = pytest.mark.filterwarnings("error::shardlang.FallbackWarning")


@sl.sharded_op("b n -> b n", whole="n")
def centred(x):
    return x - x.mean(1, keepdim=True)


def test_it_names_the_op_the_dimension_and_the_line_once():
    with pytest.warns(sl.FallbackWarning) as caught:
        for columns in (LARGE // 4, LARGE):
            centred(sl.ones((1, 4 * columns), "RS0", MESH))
    (warning,) = caught
    assert warning.filename == __file__
    assert all(part in str(warning.message) for part in ("centred", "dimension 1", "512 KiB", "reshard"))


def test_it_warns_for_an_aten_op_under_jit_and_with_gradients():
    x = sl.ones((LARGE,), "S0", MESH)
    with pytest.warns(sl.FallbackWarning, match=r"searchsorted.*dimension 0"):
        sl.jit(lambda x: torch.searchsorted(x, x[:1]))(x)
    with pytest.warns(sl.FallbackWarning, match="centred"):
        centred(x.view(1, -1).requires_grad_())


def test_a_small_operand_a_traded_split_and_a_move_that_was_asked_for_are_quiet():
    centred(sl.ones((1, LARGE - 1), "RS0", MESH))
    assert str(centred(sl.ones((8, LARGE), "RS0", MESH)).sharding.spec) == "S0R"
    centred(sl.ones((1, LARGE), "RS0", MESH).reshard("RR"))


def test_the_gathers_of_a_parallelism_are_quiet():
    x = sl.ones((4, 8, 512), "S0RR", MESH)
    with sl.record() as graph:
        sl.shard_module(nn.Linear(512, 512), {"weight": "S0R", "bias": "S0"}, MESH)(x).sum().backward()
        sl.ones((512, 512), "S0R", MESH) @ sl.ones((512, 512), "RS0", MESH)
        sl.ones((8, LARGE), "S0R", MESH) * sl.ones((LARGE,), "S0", MESH)
    assert sum(max(plan.received) >= 3 * LARGE for node in graph.nodes for plan in node.plans if plan.moves) >= 3
