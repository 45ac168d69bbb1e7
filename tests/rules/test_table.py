"""An op is all in the table: its rule, its kernel and its cost are callables, declared in one place."""

import math

import torch
from helpers import same

import shardlang as sl
from shardlang.rules.signature import Rule
from shardlang.rules.table import TABLE, rule, rule_for

MESH = sl.Mesh((2, 3))
aten = torch.ops.aten


@torch.library.custom_op("table_test::weighted_sum", mutates_args=())
def weighted_sum(x: torch.Tensor, first: int = 0) -> torch.Tensor:
    return (x * torch.arange(first, first + x.shape[1])).sum(1)


@torch.library.custom_op("table_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


weighted_sum.register_fake(lambda x, first=0: x.sum(1))
doubled.register_fake(lambda x: 2 * x)


def from_this_shards_first_column(site, x, first=0):
    return weighted_sum(x, first + site.offset("column"))


@rule_for(torch.ops.table_test.weighted_sum, flops=lambda shapes: 1e9 * math.prod(shapes[0]))
def weighted_sum_rule(call):
    return Rule("row column -> row", kernel=from_this_shards_first_column, contiguous=True)


class Weighted(torch.nn.Module):
    def forward(self, x):
        return weighted_sum(x)


def test_one_declaration_serves_eager_execution_jit_and_price():
    x = torch.randn(5, 7)
    with sl.strict():
        for run in (weighted_sum, sl.jit(Weighted())):
            same(run(sl.shard(x, "S0S1", MESH)), weighted_sum(x))
    found = sl.price(Weighted(), x, MESH, {}, inputs={0: "S0S1"}, training=False, hardware=sl.Hardware(flops=1e9))
    assert found.compute_seconds == 3 * 3  # the elements of the largest shard


def test_a_new_rule_outdates_the_decisions_before_it(recwarn):
    x, fell_back = sl.ones((4,), "S0", MESH), []
    for _ in range(2):
        with sl.record() as graph:
            doubled(x)
        fell_back.append(graph.nodes[0].fallback)
        rule(torch.ops.table_test.doubled, "... -> ...")
    assert fell_back == [True, False]


def test_an_op_that_writes_takes_its_functional_twins_definition():
    functional, in_place, out = (TABLE.lookup(op) for op in (aten.addmm.default, aten.addmm_.default, aten.addmm.out))
    assert (in_place.rule, in_place.flops) == (functional.rule, functional.flops) != (None, None)
    assert out.rule is None
